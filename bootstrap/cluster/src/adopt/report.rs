//! What `adopt --dry-run` tells of a cluster that RKE still runs. Pure.

use std::path::Path;

use k8s_openapi::api::core::v1::Pod;
use keelson_core::Consent;
use keelson_core::text::some_of;
use keelson_images::SystemImages;
use keelson_plan::goals::Aim;
use keelson_spec::{Cluster, Role};
use kube::ResourceExt;
use serde::Serialize;

use super::OWN_SECRETS;
use super::judge;
use super::survey::{RkeApi, RkeHost};
use crate::pods;

#[derive(Debug, Clone, Serialize)]
pub struct Report {
    /// What RKE runs, where that could be told.
    pub kubernetes_version: Option<String>,
    pub etcd_version: Option<String>,
    pub network_plugin: Option<&'static str>,
    pub nodes: Vec<NodeReport>,
    /// What will be otherwise afterwards, in words.
    pub differences: Vec<String>,
    /// The pods that mount Docker's socket or its directory.
    pub tied_to_docker: Vec<String>,
}

#[derive(Debug, Clone, Serialize)]
pub struct NodeReport {
    pub name: String,
    pub roles: Vec<&'static str>,
    /// RKE's.
    pub containers: Vec<&'static str>,
    /// Whether this command moves its pods.
    pub is_moved: bool,
    pub evicted_pods: Vec<String>,
    /// DaemonSets' pods, and those that have no controller.
    pub pods_restarted_in_place: Vec<String>,
}

fn is_tied_to_docker(pod: &Pod) -> bool {
    let is_dockers = |path: &str| {
        ["docker.sock", "dockershim.sock", "cri-dockerd.sock"].iter().any(|socket| path.ends_with(socket))
            || Path::new(path).components().any(|part| part.as_os_str() == "docker")
    };
    pods::host_paths(pod).any(is_dockers)
}

impl Report {
    pub(super) fn new(
        cluster: &Cluster,
        hosts: &[RkeHost],
        api: &RkeApi,
        images: Option<&SystemImages>,
        aim: &Aim,
    ) -> Self {
        let live = || api.pods.iter().filter(|pod| pods::is_live(pod));
        let node = |host: &RkeHost| {
            let name = &host.node.name;
            let (staying, evicted): (Vec<_>, Vec<_>) = live()
                .filter(|pod| pods::node(pod) == Some(name))
                .partition(|pod| matches!(pods::controller(pod), None | Some("DaemonSet" | "Node")));
            NodeReport {
                name: name.clone(),
                roles: host.node.roles.iter().map(|role| role.as_str()).collect(),
                containers: host.containers.keys().copied().collect(),
                is_moved: !matches!(aim, Aim::TakeOver { only: Some(only) } if only != name),
                evicted_pods: evicted.into_iter().map(pods::name).collect(),
                pods_restarted_in_place: staying.into_iter().map(pods::name).collect(),
            }
        };
        let mut nodes: Vec<_> = hosts.iter().map(node).collect();
        nodes.sort_by(|one, other| one.name.cmp(&other.name));
        Self {
            kubernetes_version: judge::kubernetes_version(hosts, api).ok().map(|version| version.to_string()),
            etcd_version: api.etcd_versions.values().min().map(ToString::to_string),
            network_plugin: api.network(),
            nodes,
            differences: differences(cluster, api, images),
            tied_to_docker: live().filter(|pod| is_tied_to_docker(pod)).map(pods::name).collect(),
        }
    }

    pub(super) fn consent(&self) -> Consent {
        let nodes = self.nodes.iter().filter(|node| node.is_moved).map(|node| node.name.clone()).collect();
        Consent::Adopt { nodes, tied_to_docker: self.tied_to_docker.clone() }
    }
}

fn differences(cluster: &Cluster, api: &RkeApi, images: Option<&SystemImages>) -> Vec<String> {
    let pods_where = |is_one: fn(&Pod) -> bool| {
        Some(some_of(api.pods.iter().filter(|pod| pods::is_live(pod) && is_one(pod)).map(pods::name)))
            .filter(|names| !names.is_empty())
    };
    let shaped = pods_where(|pod| {
        pod.annotations().keys().any(|key| key.starts_with("kubernetes.io/") && key.ends_with("-bandwidth"))
    });
    let final_pods = pods_where(|pod| {
        pods::controller(pod).is_none()
            && pod.spec.as_ref().and_then(|it| it.restart_policy.as_deref()) == Some("Never")
    });
    let is_alone = |role| cluster.nodes_with(role).count() < if role == Role::Etcd { 3 } else { 2 };
    let ours = cluster.network.built_in.as_ref();
    let has_own_zones = api.corefile.as_ref().is_some_and(|text| {
        text.lines().filter(|line| line.ends_with('{') && !line.starts_with([' ', '\t'])).count() > 1
    });
    [
        images.map(|images| format!("Kubernetes is {}, and keelson's containers take the place of RKE's.", images.kubernetes)),
        Some("Pods run in keelson's containerd. `docker ps` does not list them, and their logs are no longer JSON.".to_owned()),
        Some("Nothing deletes Docker's unused images any more, and pods do not see images that are loaded into Docker.".to_owned()),
        (is_alone(Role::Etcd) || is_alone(Role::ControlPlane)).then(|| "The API pauses while its one server, or one of under three etcd members, restarts.".to_owned()),
        Some(match ours {
            Some(_) => "The built-in network takes flannel's place, node by node.".to_owned(),
            None => "The pod network stays as it is, and is yours to upgrade.".to_owned(),
        }),
        ours.filter(|it| it.enforce_policy && api.network() == Some("flannel")).map(|_| "NetworkPolicies, which flannel ignores, are enforced.".to_owned()),
        ours.and(shaped).map(|names| format!("The bandwidth of {names} is no longer limited.")),
        final_pods.map(|names| format!("{names} will end, since nothing starts them again.")),
        Some(match &cluster.backup {
            Some(_) => "keelson takes the snapshots, in its own format. Those that RKE took stay.".to_owned(),
            None => "No more snapshots are taken.".to_owned(),
        }),
        cluster.dns.built_in.then(|| {
            let zones = if has_own_zones { " Its Corefile has further zones: put them in `dns.stubdomains`." } else { "" };
            format!("The commit replaces CoreDNS and its Corefile, and deletes its autoscaler.{zones}")
        }),
        Some("The commit replaces the CAs, the key that signs tokens and a generated key to Secrets, which ends RKE's kubeconfigs.".to_owned()),
Some(format!("Any node could read RKE's state. After the commit, {OWN_SECRETS}")),
        Some("Ingress, metrics-server and your addons stay as they are. The first `up` applies the file's addons.".to_owned()),
    ]
    .into_iter()
    .flatten()
    .collect()
}
