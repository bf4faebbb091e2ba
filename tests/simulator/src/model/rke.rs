//! An RKE cluster on the hosts, and what must hold while it is adopted.

use std::collections::HashMap;
use std::rc::Rc;

use keelson_images::KubernetesVersion;
use keelson_plan::{Component, peer_url};
use keelson_spec::{Cluster, Node, Role};
use serde_json::json;

use super::docker::{Container, Process, Spec};
use super::etcd::{Log, Replica};
use super::kubernetes::Data;
use super::pki::Credentials;
use super::{DATA_DIR, HostId, Invariant, World};

pub const RKE_ETCD_DIR: &str = "/var/lib/etcd";
pub const CANAL: &str = "daemonsets/kube-system/canal";
const KEY_DIR: &str = "/etc/kubernetes/ssl";
const CA: &str = "rke-ca";
const VERSION: &str = "v1.32.0";
const ENCRYPTION: &str = "resources: [{resources: [secrets], providers: [{aescbc: {keys: [{name: key-rke, secret: YQ==}]}}, {identity: {}}]}]";

fn containers_of(node: &Node) -> Vec<(&'static str, Component)> {
    let mut containers = vec![("kubelet", Component::Kubelet), ("kube-proxy", Component::Proxy)];
    if node.has(Role::Etcd) {
        containers.extend([("etcd", Component::Etcd), ("etcd-rolling-snapshots", Component::Snapshots)]);
    }
    match node.has(Role::ControlPlane) {
        true => containers.extend(Component::CONTROL_PLANE.map(|component| (component.as_str(), component))),
        // It holds the same port.
        false => containers.push(("nginx-proxy", Component::Agent)),
    }
    containers
}

fn host_of_node(node: &Node) -> HostId {
    HostId::named(&node.name).expect("the file lists simulated hosts")
}

fn spec(name: &str, component: Component, host: HostId, members: &[HostId], is_encrypted: bool) -> Spec {
    let url = peer_url(host.address());
    let flags = match component {
        Component::Etcd => format!(
            "--name=etcd-{host} --data-dir=/var/lib/rancher/etcd/ --listen-peer-urls={url} --initial-advertise-peer-urls={url}"
        ),
        Component::ApiServer if is_encrypted => {
            format!("--authorization-mode=Node,RBAC --encryption-provider-config={KEY_DIR}/encryption.yaml")
        }
        Component::ApiServer => "--authorization-mode=Node,RBAC".to_owned(),
        _ => String::new(),
    };
    let label = ("io.rancher.rke.container.name".to_owned(), name.to_owned());
    let credentials = Credentials::parse(&format!("rke {CA} {}", i64::MAX), CA);
    Spec {
        component,
        is_rkes: true,
        image: format!("rancher/hyperkube:{VERSION}-rancher1"),
        version: KubernetesVersion::new(1, 32, 0),
        command: [name].into_iter().chain(flags.split_whitespace()).map(str::to_owned).collect(),
        env: Vec::new(),
        binds: vec![
            format!("{RKE_ETCD_DIR}:/var/lib/rancher/etcd/:z"),
            "/etc/kubernetes:/etc/kubernetes:z".to_owned(),
        ],
        labels: HashMap::from_iter((component != Component::Snapshots).then_some(label)),
        files_directory: KEY_DIR.to_owned(),
        required_directory: None,
        etcd_credentials: credentials.clone(),
        credentials,
        etcd_servers: members.to_vec(),
        encryption_keys: is_encrypted
            .then_some("key-rke")
            .into_iter()
            .chain(["identity"])
            .map(str::to_owned)
            .collect(),
        has_unknown_flag: false,
        crashes_late: false,
    }
}

impl World {
    pub fn install_rke(&mut self, cluster: &Cluster, is_encrypted: bool) {
        let members: Vec<_> = cluster.nodes_with(Role::Etcd).map(host_of_node).collect();
        let founders =
            Vec::from_iter(members.iter().map(|host| format!("etcd-{host}={}", peer_url(host.address()))));
        let node = |node: &Node| {
            let status = json!({"addresses": [{"type": "InternalIP", "address": node.address}], "nodeInfo": {"kubeletVersion": VERSION}});
            let object = serde_json::from_value(json!({"metadata": {"name": node.name}, "status": status}))
                .expect("it is a Node");
            (node.name.clone(), Rc::new(object))
        };
        let canal =
            (CANAL.to_owned(), Rc::new(json!({"metadata": {"namespace": "kube-system", "name": "canal"}})));
        let data = Data {
            nodes: cluster.nodes.iter().map(node).collect(),
            objects: [canal].into(),
            is_from_rke: true,
            ..Data::default()
        };
        let log = Rc::new(Log { index: 1, data, ..Log::founding(&founders.join(","), "etcd-cluster-1") });
        self.ledger.rkes_keys =
            Some(spec("", Component::ApiServer, HostId(0), &[], is_encrypted).encryption_keys);

        for node in &cluster.nodes {
            let host = host_of_node(node);
            let computer = self.computer_mut(host);
            let mut files = vec![("kube-ca.pem", CA)];
            if node.has(Role::ControlPlane) {
                let secrets = [
                    "kube-ca-key.pem",
                    "kube-apiserver-requestheader-ca.pem",
                    "kube-apiserver-requestheader-ca-key.pem",
                    "kube-service-account-token-key.pem",
                ];
                files.extend(
                    secrets
                        .map(|name| (name, name))
                        .into_iter()
                        .chain(is_encrypted.then_some(("encryption.yaml", ENCRYPTION))),
                );
            }
            files
                .iter()
                .for_each(|(name, text)| computer.disk.write(&format!("{KEY_DIR}/{name}"), text.as_bytes()));
            if let Some(peer) = log.peer_on(host) {
                computer.disk.write_replica(
                    RKE_ETCD_DIR,
                    Replica { member_id: peer.id, log: log.clone(), damage: None },
                );
            }
            for (name, component) in containers_of(node) {
                let container = Container::new(spec(name, component, host, &members, is_encrypted));
                computer.containers.insert(name.to_owned(), Container { was_started: true, ..container });
            }
            self.boot(host);
        }
        self.settle();
    }

    /// The operator starts what was stopped and is not parked.
    pub fn start_rkes_containers(&mut self) {
        for host in self.hosts().filter(|host| !self.computer(*host).is_down).collect::<Vec<_>>() {
            let is_due =
                |it: &Container| it.spec.is_rkes && it.restarts_always && it.process == Process::Stopped;
            for name in Vec::from_iter(
                self.computer(host)
                    .containers
                    .iter()
                    .filter(|(_, it)| is_due(it))
                    .map(|(name, _)| name.clone()),
            ) {
                self.start_by_hand(host, &name).expect("it is there");
            }
        }
        self.settle();
    }

    /// What `rke up` does with a host that has left its file.
    pub fn remove_with_rke(&mut self, host: HostId) {
        if !self.quorums.is_empty() {
            self.commit(0, |log| {
                log.removed.extend(log.peer_on(host).map(|peer| peer.id));
                log.peers.retain(|peer| super::etcd::host_of(peer) != Some(host));
                log.data.nodes.remove(&host.to_string());
            });
        }
    }

    /// Before one of RKE's containers starts.
    pub(super) fn check_rkes_start(&mut self, host: HostId, spec: &Spec) {
        let computer = self.computer(host);
        if spec.component == Component::Etcd && computer.disk.replica_in(RKE_ETCD_DIR).is_none() {
            self.violate(Invariant::OneEtcd, format!("RKE's etcd starts on {host} without its data"));
        } else if computer
            .containers
            .values()
            .any(|it| !it.spec.is_rkes && it.spec.component == spec.component)
        {
            self.violate(
                Invariant::RkeCanGoOn,
                format!("RKE's {} returns on {host}, beside keelson's", spec.component),
            );
        }
    }

    pub(super) fn check_rke_can_read(&mut self, data: &Data) {
        let Some(keys) = &self.ledger.rkes_keys else { return };
        let issuer = |spec: &Spec| {
            spec.command.iter().find_map(|it| it.strip_prefix("--service-account-issuer=").map(str::to_owned))
        };
        let unreadable = data
            .secrets
            .values()
            .find(|key| !keys.iter().any(|known| **known == ***key))
            .map(|key| format!("a Secret is stored under {key}"));
        let foreign =
            self.serving().filter_map(|it| issuer(&it.container.spec)).find(|issuer| issuer != "rke");
        if let Some(what) = unreadable.or(foreign.map(|issuer| format!("tokens are issued by {issuer}"))) {
            self.violate(Invariant::RkeCanGoOn, format!("before the commit, {what}"));
        }
    }

    /// The first thing that is not as RKE had it.
    pub fn check_is_rkes(&self, cluster: &Cluster) -> Result<(), String> {
        let [quorum] = &self.quorums[..] else { return Err("etcd has no quorum".to_owned()) };
        let is_marked = |node: &Node| {
            json!(quorum.log.data.nodes.get(&node.name).map(|it| &it.metadata))
                .to_string()
                .contains("keelson")
        };
        if quorum.log.data.objects.get(CANAL).is_none_or(|canal| canal.to_string().contains("keelson"))
            || cluster.nodes.iter().any(is_marked)
        {
            return Err("Canal or a Node still has keelson's marks".to_owned());
        }
        for node in &cluster.nodes {
            let (host, computer) = (host_of_node(node), self.computer(host_of_node(node)));
            let works = |name: &str| {
                computer
                    .containers
                    .get(name)
                    .is_some_and(|it| it.restarts_always && it.running_since().is_some())
            };
            if let Some((name, _)) = containers_of(node)
                .into_iter()
                .find(|(name, component)| !works(name) && *component != Component::Snapshots)
            {
                return Err(format!("{host}: {name} does not run for good"));
            } else if computer.containers.values().any(|it| !it.spec.is_rkes)
                || computer.has_state()
                || computer.disk.list(DATA_DIR).iter().any(|it| it.name != "state")
            {
                return Err(format!("{host} still has keelson's containers or files"));
            } else if self.api_of_kubelet(host).is_none()
                || (node.has(Role::Etcd) && !quorum.has_voter_on(host))
            {
                return Err(format!("{host}: its kubelet or its member does not work"));
            }
        }
        Ok(())
    }

    pub fn check_rke_is_gone(&self, cluster: &Cluster) -> Result<(), String> {
        let has_traces = |host: &HostId| {
            let computer = self.computer(*host);
            let trusts_rke = |it: &Container| {
                it.spec.credentials.trusts(CA) || it.spec.encryption_keys.iter().any(|key| key == "key-rke")
            };
            computer.containers.values().any(|it| it.spec.is_rkes || trusts_rke(it))
                || !computer.disk.list(KEY_DIR).is_empty()
        };
        match cluster.nodes.iter().map(host_of_node).find(has_traces) {
            Some(host) => Err(format!("{host} still has RKE's containers or keys")),
            None if self.quorums.iter().any(|quorum| quorum.log.data.objects.contains_key(CANAL)) => {
                Err("Canal is still there".to_owned())
            }
            None => Ok(()),
        }
    }
}
