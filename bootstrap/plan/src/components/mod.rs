//! Each component's container. One file for each; this one has what they share.

mod admission;
mod agent;
mod api_server;
mod bound;
mod builder;
mod containerd;
mod controllers;
mod etcd;
mod keepalived;
mod kubelet;
mod proxy;
mod snapshots;

use std::net::Ipv4Addr;

use keelson_core::{Code, Finding, Secret};
use keelson_images::{KubernetesVersion, Role as Image};
use keelson_pki::Certificate;
use keelson_spec::{Cluster, Node, Role};

pub use self::bound::bound_paths;
pub use self::snapshots::{snapshot_directory, snapshot_recipients};
use crate::state::Identity;
use crate::{CgroupDriver, Component, Container, HostTraits, State};

/// The addresses of the nodes with each role, sorted, so that reordering the file restarts nothing.
pub(crate) struct Peers {
    etcd: Vec<Ipv4Addr>,
    control_planes: Vec<Ipv4Addr>,
    all: Vec<Ipv4Addr>,
}

impl Peers {
    pub fn of(cluster: &Cluster, state: &State) -> Self {
        let addresses = |role: Option<Role>| {
            let nodes = cluster.nodes.iter().filter(|node| role.is_none_or(|role| node.has(role)));
            let mut all: Vec<_> =
                nodes.filter_map(|node| Some(state.nodes.get(&node.name)?.cluster_address)).collect();
            all.sort_unstable();
            all
        };
        Self {
            etcd: addresses(Some(Role::Etcd)),
            control_planes: addresses(Some(Role::ControlPlane)),
            all: addresses(None),
        }
    }
}

/// One node in its cluster.
pub(crate) struct Setting<'a> {
    pub cluster: &'a Cluster,
    pub state: &'a State,
    pub node: &'a Node,
    pub address: Ipv4Addr,
    pub traits: &'a HostTraits,
    pub peers: &'a Peers,
}

impl Setting<'_> {
    pub fn containers(&self) -> Result<Vec<Container>, Finding> {
        let render = |component| match component {
            Component::Etcd => Some(etcd::container(self)),
            Component::ApiServer => Some(api_server::container(self)),
            Component::ControllerManager => Some(controllers::manager(self)),
            Component::Scheduler => Some(controllers::scheduler(self)),
            Component::Containerd => Some(containerd::container(self)),
            Component::Agent => Some(agent::container(self)),
            Component::Kubelet => Some(kubelet::container(self)),
            Component::Proxy => Some(proxy::container(self)),
            Component::Keepalived => Some(keepalived::container(self)),
            Component::Snapshots => {
                self.cluster.backup.as_ref().map(|backup| snapshots::container(self, backup))
            }
        };
        Component::run_on(self.cluster, self.node).into_iter().filter_map(render).collect()
    }

    fn image(&self, role: Image) -> Result<String, Finding> {
        image(self.cluster, self.state, role)
    }

    /// The agent's is the node's, unless the cluster has a newer keelson than kubelet.
    fn image_of(&self, component: Component) -> Result<String, Finding> {
        let has_own = component == Component::Agent
            && self.state.images.names.contains_key(&Image::Agent)
            && !self.cluster.system_images.contains_key(Image::Node.as_str());
        self.image(if has_own { Image::Agent } else { component.image() })
    }

    /// Whether the cluster's Kubernetes is 1.`minor` or later.
    fn runs_at_least(&self, minor: u32) -> bool {
        self.state.images.kubernetes >= KubernetesVersion::new(1, minor, 0)
    }

    /// For TLS 1.2; those of 1.3 cannot be chosen. `None` leaves Go's own.
    fn ciphers(&self) -> Option<Vec<String>> {
        let ciphers = ["AES_128_GCM_SHA256", "AES_256_GCM_SHA384", "CHACHA20_POLY1305_SHA256"];
        let suites = ciphers
            .iter()
            .flat_map(|cipher| ["ECDSA", "RSA"].map(|key| format!("TLS_ECDHE_{key}_WITH_{cipher}")));
        (self.cluster.is_cis || self.state.has_strong_ciphers).then(|| suites.collect())
    }

    fn leaf(&self, identity: Identity) -> Result<&Certificate, Finding> {
        self.state.leaf(&self.node.name, identity).ok_or_else(|| {
            Finding::error(Code::Internal, format!("the state has no {} certificate", identity.name()))
                .host(&self.node.name)
                .remedy("Run `keelson up`, which issues it.")
        })
    }

    /// Every node reaches the API on loopback: its own server, or the agent's proxy.
    fn kubeconfig(&self, identity: Identity) -> Result<Secret, Finding> {
        let server = [("local".to_owned(), format!("https://127.0.0.1:{}", keelson_core::node::API_PORT))];
        let trusted = self.state.kubernetes_ca.bundle();
        Ok(keelson_pki::kubeconfig(&server, &trusted, identity.name(), self.leaf(identity)?))
    }

    /// One value for the kubelet and containerd, even when the file forces it.
    fn cgroup_driver(&self) -> CgroupDriver {
        match self.cluster.kubelet.extras.args.get("cgroup-driver").map(String::as_str) {
            Some("systemd") => CgroupDriver::Systemd,
            Some("cgroupfs") => CgroupDriver::Cgroupfs,
            _ => self.traits.cgroup_driver,
        }
    }
}

pub(crate) fn image(cluster: &Cluster, state: &State, role: Image) -> Result<String, Finding> {
    cluster.system_images.get(role.as_str()).or(state.images.names.get(&role)).cloned().ok_or_else(|| {
        Finding::error(Code::SystemImageUnknown, format!("the bundle has no {} image", role.as_str()))
            .evidence(format!("it is for Kubernetes {}", state.images.kubernetes))
            .remedy("Use a bundle that `keelson bundle create` made, or name the image in `system_images`.")
    })
}
