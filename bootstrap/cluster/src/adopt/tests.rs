//! What keeps a cluster from being adopted.

use std::collections::BTreeMap;

use keelson_core::{Code, Finding};
use keelson_images::PartVersion;
use keelson_plan::EtcdMember;
use keelson_plan::state::rke_container::*;
use keelson_spec::Cluster;
use serde_json::json;

use super::judge;
use super::survey::{RkeApi, RkeHost};
use crate::hosts::ContainerStatus;

/// One node under Canal, as RKE leaves it.
struct Rke {
    cluster: Cluster,
    hosts: [RkeHost; 1],
    api: RkeApi,
}

fn node(name: &str, system: &str) -> k8s_openapi::api::core::v1::Node {
    let mut node: k8s_openapi::api::core::v1::Node = serde_json::from_value(json!({
        "metadata": {"name": name, "labels": {"kubernetes.io/os": system}},
        "status": {"conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {}},
    }))
    .unwrap();
    node.status.as_mut().unwrap().node_info.as_mut().unwrap().kubelet_version = "v1.32.6".into();
    node
}

impl Rke {
    fn new(more: &str) -> Self {
        let file = format!(
            "nodes: [{{address: 192.0.2.1, hostname_override: a, role: [controlplane, etcd, worker]}}]\n{more}"
        );
        let cluster = keelson_spec::read(file.as_bytes(), &[]).cluster.unwrap();
        let container = ContainerStatus { running: true, ..Default::default() };
        let host = RkeHost {
            node: cluster.nodes[0].clone(),
            address: "192.0.2.1".parse().ok(),
            containers: [ETCD, API_SERVER, CONTROLLER_MANAGER, SCHEDULER, KUBELET, PROXY]
                .map(|name| (name, container.clone()))
                .into(),
            half_replaced: Vec::new(),
            files: BTreeMap::new(),
            cni_files: vec!["10-canal.conflist".into()],
            lacking_programs: vec!["mount.nfs"],
            has_keelsons_etcd_data: false,
        };
        let member = EtcdMember {
            id: 1,
            name: "etcd-a".into(),
            peer_url: "https://192.0.2.1:2380".into(),
            learner: false,
            started: true,
            healthy: true,
        };
        let api = RkeApi {
            members: vec![member],
            etcd_versions: [("a".to_owned(), PartVersion::new(3, 5, 16))].into(),
            nodes: vec![node("a", "linux")],
            daemon_sets: vec!["kube-system/canal".into()],
            ..RkeApi::default()
        };
        let mut rke = Self { cluster, hosts: [host], api };
        rke.hosts[0]
            .containers
            .get_mut(ETCD)
            .unwrap()
            .binds
            .push("/var/lib/etcd:/var/lib/rancher/etcd/:z".into());
        rke.flag(ETCD, "--data-dir=/var/lib/rancher/etcd/");
        rke.flag(API_SERVER, "--authorization-mode=Node,RBAC");
        rke
    }

    fn flag(&mut self, container: &str, flag: &str) {
        self.hosts[0].containers.get_mut(container).unwrap().arguments.push(flag.into());
    }

    fn findings(&self) -> Vec<Finding> {
        let Self { cluster, hosts, api } = self;
        [judge::absent_containers(hosts), judge::hosts(cluster, hosts), judge::cluster(cluster, hosts, api)]
            .concat()
    }
}

#[track_caller]
fn refused(change: impl FnOnce(&mut Rke), code: Code, way_forward: &str) {
    let mut rke = Rke::new("");
    change(&mut rke);
    let findings = rke.findings();
    assert!(
        matches!(&findings[..], [only] if only.code == code && only.remedy.contains(way_forward)),
        "{findings:#?}"
    );
}

#[test]
fn each_obstacle_has_one_finding_with_its_way_forward() {
    assert_eq!(Rke::new("").findings(), []);
    refused(
        |rke| rke.api.daemon_sets.push("cattle-system/cattle-node-agent".into()),
        Code::RkeUnsupported,
        "snapshot restore",
    );
    refused(
        |rke| rke.flag(KUBELET, "--cloud-provider=aws"),
        Code::RkeUnsupported,
        "cloud controller manager",
    );
    refused(|rke| rke.api.nodes.push(node("w", "windows")), Code::RkeUnsupported, "remove it with RKE");
    refused(
        |rke| rke.flag(API_SERVER, "--service-cluster-ip-range=10.43.0.0/16,fd98::/108"),
        Code::RkeUnsupported,
        "new cluster",
    );
    refused(|rke| rke.api.members[0].healthy = false, Code::RkeUnhealthy, "Bring it back");
    refused(|rke| rke.api.nodes.push(node("b", "linux")), Code::RkeFileDiffers, "Add its host");
    refused(|rke| drop(rke.hosts[0].containers.remove(PROXY)), Code::RkeNotFound, "List RKE's hosts");
}

#[test]
fn what_runs_outranks_the_file() {
    refused(
        |rke| rke.flag(CONTROLLER_MANAGER, "--cluster-cidr=10.99.0.0/16"),
        Code::RkeFileDiffers,
        "10.99.0.0/16",
    );
    refused(
        |rke| rke.flag(API_SERVER, "--enable-admission-plugins=AlwaysPullImages"),
        Code::RkeFileDiffers,
        "true",
    );
    refused(|rke| rke.flag(KUBELET, "--max-pods=250"), Code::RkeFlagDropped, "services.kubelet.extra_args");
    for file in ["services: {kubelet: {extra_args: {max-pods: 250}}}", "waived_checks: [rke-flag-dropped]"] {
        let mut rke = Rke::new(file);
        rke.flag(KUBELET, "--max-pods=250");
        assert_eq!(rke.findings(), []);
    }
}

#[test]
fn under_calico_or_weave_the_network_stays_theirs() {
    for plugin in ["kube-system/calico-node", "kube-system/weave-net"] {
        refused(
            |rke| rke.api.daemon_sets = vec![plugin.into()],
            Code::RkeFileDiffers,
            "network.plugin: none",
        );
        let mut rke = Rke::new("network: {plugin: none}");
        rke.api.daemon_sets = vec![plugin.into()];
        assert_eq!(rke.findings(), []);
    }
}

#[test]
fn a_minor_version_without_a_bundle_is_refused() {
    let Rke { cluster, hosts, api } = Rke::new("");
    let refusal = judge::images(&cluster, &hosts, &api, &[]).unwrap_err();
    assert!(refusal.code == Code::VersionNotAtHand && refusal.remedy.contains("1.32"), "{refusal}");
}

#[test]
fn a_cluster_whose_hosts_lack_the_cas_key_is_refused() {
    let Rke { cluster, hosts, .. } = Rke::new("");
    let Err(refusal) = super::identity::import(&cluster, &hosts, &keelson_pki::SystemKeys) else {
        panic!("it was taken")
    };
    assert!(refusal.code == Code::RkeUnsupported && refusal.message.contains("kube-ca"), "{refusal}");
}

#[test]
fn volumes_that_need_rkes_kubelet_container_are_refused_until_the_host_has_them() {
    let with_volume = |rke: &mut Rke, mut source: serde_json::Value| {
        let pod = json!({"metadata": {"name": "db", "namespace": "shop"}, "spec": {
            "nodeName": "a",
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
            "containers": [{"name": "db", "volumeMounts": [{"name": "data", "mountPath": "/data", "subPath": "mysql"}]}],
        }});
        rke.api.pods.push(serde_json::from_value(pod).unwrap());
        source["claimRef"] = json!({"name": "data", "namespace": "shop"});
        rke.api.persistent_volumes.push(json!({ "spec": source }));
    };
    let local = json!({"hostPath": {"path": "/opt/volumes/pvc-1"}});
    refused(|rke| with_volume(rke, local.clone()), Code::RkeUnsupported, "docker cp");
    refused(|rke| with_volume(rke, json!({"nfs": {"server": "files"}})), Code::RkeUnsupported, "nfs-common");
    let mut rke = Rke::new("");
    with_volume(&mut rke, local);
    rke.hosts[0].containers.get_mut(KUBELET).unwrap().binds.push("/opt/volumes:/opt/volumes".into());
    assert_eq!(rke.findings(), []);
}
