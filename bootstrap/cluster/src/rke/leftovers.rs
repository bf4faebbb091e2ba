//! The objects that must be gone before an API server or a kubelet starts on RKE's data.
//!
//! They are left out of the database, so that there is no moment at which they could run or grant anything.

use std::collections::BTreeSet;

use keelson_backup::rke::Object;
use keelson_format::kubernetes::Place;
use keelson_spec::Cluster;

use crate::hosts::{self, Kind};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    /// RKE's state, and the rights by which any of its nodes could read that.
    Access,
    Network,
    /// The Service `kube-dns` stays, since its address is recorded as taken.
    Dns,
    /// Of a cluster that Rancher provisioned. Its agents would start RKE's containers on these hosts.
    Rancher,
    /// What the old servers said of themselves. The new ones write it again.
    Presence,
    /// The CAs that aggregated API servers trust.
    Trust,
}

struct Leftover {
    part: Part,
    kind: Kind,
    namespace: Option<&'static str>,
    names: &'static [&'static str],
}

const fn entry(
    part: Part,
    kind: Kind,
    namespace: Option<&'static str>,
    names: &'static [&'static str],
) -> Leftover {
    Leftover { part, kind, namespace, names }
}

const SYSTEM: Option<&str> = Some("kube-system");
const CATTLE: Option<&str> = Some("cattle-system");
const FLEET: Option<&str> = Some("cattle-fleet-system");
const NODE_AGENT: &str = "cattle-node-agent";
const NETWORK_BINDINGS: &[&str] = &[
    "canal-flannel",
    "canal-calico",
    "calico-node",
    "calico-cni-plugin",
    "calico-kube-controllers",
    "flannel",
    "weave-net",
];

const LEFTOVERS: [Leftover; 22] = {
    use Part::*;
    [
        entry(Access, Kind::SECRETS, SYSTEM, &["full-cluster-state"]),
        entry(Access, Kind::CONFIG_MAPS, SYSTEM, &["full-cluster-state", "cluster-state"]),
        entry(Access, Kind::SERVICE_ACCOUNTS, SYSTEM, &["rke-job-deployer"]),
        entry(Access, Kind::CLUSTER_ROLES, None, &["proxy-clusterrole-kubeapiserver"]),
        // The API server makes `system:node` again, with no subject.
        entry(
            Access,
            Kind::CLUSTER_ROLE_BINDINGS,
            None,
            &["system:node", "job-deployer", "proxy-role-binding-kubernetes-master"],
        ),
        entry(Network, Kind::DAEMON_SETS, SYSTEM, &["canal", "kube-flannel", "calico-node", "weave-net"]),
        entry(Network, Kind::DEPLOYMENTS, SYSTEM, &["calico-kube-controllers"]),
        entry(Network, Kind::DISRUPTION_BUDGETS, SYSTEM, &["calico-kube-controllers"]),
        entry(Network, Kind::CLUSTER_ROLE_BINDINGS, None, NETWORK_BINDINGS),
        entry(Network, Kind::SERVICE_ACCOUNTS, SYSTEM, &["canal", "flannel", "calico-kube-controllers"]),
        entry(
            Network,
            Kind::CONFIG_MAPS,
            SYSTEM,
            &["canal-config", "kube-flannel-cfg", "rke-network-plugin"],
        ),
        entry(
            Dns,
            Kind::DEPLOYMENTS,
            SYSTEM,
            &["coredns", "coredns-autoscaler", "kube-dns", "kube-dns-autoscaler"],
        ),
        entry(Dns, Kind::CONFIG_MAPS, SYSTEM, &["coredns", "coredns-autoscaler"]),
        entry(
            Dns,
            Kind::CLUSTER_ROLE_BINDINGS,
            None,
            &["system:coredns-autoscaler", "system:kube-dns-autoscaler"],
        ),
        entry(Rancher, Kind::DAEMON_SETS, CATTLE, &[NODE_AGENT, "kube-api-auth"]),
        entry(Rancher, Kind::DEPLOYMENTS, CATTLE, &["cattle-cluster-agent"]),
        entry(Rancher, Kind::DEPLOYMENTS, FLEET, &["fleet-agent"]),
        entry(Rancher, Kind::STATEFUL_SETS, FLEET, &["fleet-agent"]),
        // Pods would be sent to the old API servers, which accept their tokens.
        entry(Presence, Kind::new("", "endpoints"), Some("default"), &["kubernetes"]),
        entry(Presence, Kind::new("discovery.k8s.io", "endpointslices"), Some("default"), &["kubernetes"]),
        entry(Presence, Kind::LEASES, SYSTEM, &["kube-controller-manager", "kube-scheduler"]),
        // An API server adds its front proxy's CA to those that are there, and drops none.
        entry(Trust, Kind::CONFIG_MAPS, SYSTEM, &["extension-apiserver-authentication"]),
    ]
};

pub(super) struct Leftovers {
    pub keys: BTreeSet<Vec<u8>>,
    /// Those that a consent has to name. Nodes have consents of their own, and a pod that has a controller comes back.
    pub named: Vec<String>,
}

impl Leftovers {
    pub fn find(objects: &[Object], cluster: &Cluster) -> Self {
        let is_provisioned =
            objects.iter().any(|it| it.place.kind == "daemonsets" && it.place.name == NODE_AGENT);
        let goes = |part: &Part| match part {
            Part::Access | Part::Presence | Part::Trust => true,
            Part::Network => cluster.network.built_in.is_some(),
            Part::Dns => cluster.dns.built_in,
            Part::Rancher => is_provisioned,
        };
        let listed: BTreeSet<_> = cluster.nodes.iter().map(|node| node.name.as_str()).collect();
        let (mut gone, mut named) = (Vec::new(), Vec::new());
        for object in objects {
            let Place { kind, name, .. } = &object.place;
            let part = part_of(&object.place).filter(goes);
            let node = if kind == "nodes" { Some(name) } else { object.node.as_ref() };
            let has_lost_its_host = node.is_some_and(|node| !listed.contains(node.as_str()));
            if part.is_some_and(|part| !matches!(part, Part::Presence | Part::Trust)) {
                named.push(format!("{kind}/{name}"));
            } else if has_lost_its_host && kind == "pods" && object.owners.is_empty() {
                named.push(object.place.to_string());
            }
            if part.is_some() || has_lost_its_host {
                gone.push(object);
            }
        }
        // A Deployment's ReplicaSets, and then their pods. A kubelet could start one before the garbage collector does.
        for _ in ["replicasets", "pods"] {
            let owners: BTreeSet<_> = gone.iter().filter_map(|object| object.uid.clone()).collect();
            gone.extend(objects.iter().filter(|it| it.owners.iter().any(|owner| owners.contains(owner))));
        }
        named.sort();
        Self { keys: gone.into_iter().map(|object| object.key.clone()).collect(), named }
    }
}

fn part_of(place: &Place) -> Option<Part> {
    let (kind, namespace, name) = (place.kind.as_str(), place.namespace.as_deref(), place.name.as_str());

    match kind {
        "masterleases" => Some(Part::Presence),
        "jobs" if namespace == SYSTEM && is_addon_job(name) => Some(Part::Access),
        _ => (LEFTOVERS.iter())
            .find(|it| it.kind.plural == kind && it.namespace == namespace && it.names.contains(&name))
            .map(|it| it.part),
    }
}

pub(crate) fn is_addon_job(name: &str) -> bool {
    name.starts_with("rke-") && (name.ends_with("-deploy-job") || name.ends_with("-delete-job"))
}

/// What a commit deletes from a running cluster. CoreDNS is replaced in place, so that names go on resolving.
pub(crate) fn of_adoption(cluster: &Cluster) -> Vec<hosts::Object<'static>> {
    let goes = |it: &&Leftover| match it.part {
        Part::Access | Part::Trust => true,
        Part::Network => cluster.network.built_in.is_some(),
        Part::Dns => cluster.dns.built_in,
        Part::Rancher | Part::Presence => false,
    };
    let objects = |it: &Leftover| {
        let Leftover { kind, namespace, names, .. } = *it;
        names.iter().map(move |name| hosts::Object { kind, namespace, name })
    };
    LEFTOVERS.iter().filter(goes).flat_map(objects).filter(|object| object.name != "coredns").collect()
}
