//! The cluster file, the state and the hosts' traits, rendered into containers.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use keelson_core::Finding;
use keelson_images::{KubernetesVersion, Role as Image};
use keelson_spec::{Cluster, Role, UpgradeStrategy};

use crate::components::{self, Peers, Setting};
use crate::labels::Marks;
use crate::{Component, Container, HostTraits, State};

pub fn peer_url(address: Ipv4Addr) -> String {
    format!("https://{address}:2380")
}

#[derive(Debug, Clone)]
pub struct Wanted {
    pub nodes: BTreeMap<String, WantedNode>,
    /// Recorded nodes that are no longer in the file.
    pub leaving: BTreeSet<String>,
    pub state_generation: u64,
    pub established: bool,
    pub kubernetes: KubernetesVersion,
    /// Until every host runs `kubernetes`.
    pub version_change: Option<VersionChange>,
    /// No client may be newer than an API server, so on the way back the clients go first.
    pub clients_go_first: bool,
    pub upgrade: UpgradeStrategy,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VersionChange {
    Upgrade,
    /// To an earlier patch, or back from an upgrade that was not finished.
    Downgrade,
}

#[derive(Debug, Clone)]
pub struct WantedNode {
    pub address: Ipv4Addr,
    pub roles: BTreeSet<Role>,
    /// Empty for a host whose traits are unknown.
    pub containers: BTreeMap<Component, Container>,
    pub marks: Marks,
}

impl Wanted {
    /// `state` must have followed `cluster`.
    pub fn render(
        cluster: &Cluster,
        state: &State,
        traits: &BTreeMap<String, HostTraits>,
    ) -> Result<Self, Finding> {
        let peers = Peers::of(cluster, state);
        let mut nodes = BTreeMap::new();
        for node in &cluster.nodes {
            let Some(address) = state.nodes.get(&node.name).map(|recorded| recorded.cluster_address) else {
                continue;
            };
            let containers = match traits.get(&node.name) {
                Some(traits) => {
                    Setting { cluster, state, node, address, traits, peers: &peers }.containers()?
                }
                None => Vec::new(),
            };
            let wanted = WantedNode {
                address,
                roles: node.roles.clone(),
                containers: containers
                    .into_iter()
                    .map(|container| (container.component, container))
                    .collect(),
                marks: Marks::wanted(node),
            };
            nodes.insert(node.name.clone(), wanted);
        }
        Ok(Self {
            leaving: state.nodes.keys().filter(|name| !nodes.contains_key(*name)).cloned().collect(),
            nodes,
            state_generation: state.generation,
            established: state.established,
            kubernetes: state.images.kubernetes,
            version_change: state.upgrading_from.as_ref().map(|before| {
                match state.images.kubernetes < before.kubernetes {
                    true => VersionChange::Downgrade,
                    false => VersionChange::Upgrade,
                }
            }),
            clients_go_first: state
                .upgrading_from
                .as_ref()
                .map_or(state.may_have_newer_clients, |before| state.images.kubernetes < before.kubernetes),
            upgrade: cluster.upgrade.clone(),
        })
    }

    pub fn with_role(&self, role: Role) -> impl Iterator<Item = (&String, &WantedNode)> {
        self.nodes.iter().filter(move |(_, node)| node.roles.contains(&role))
    }
}

/// The image that CoreDNS runs.
pub fn dns_image(cluster: &Cluster, state: &State) -> Result<String, Finding> {
    components::image(cluster, state, Image::CoreDns)
}

pub fn ingress_image(cluster: &Cluster, state: &State) -> Result<String, Finding> {
    components::image(cluster, state, Image::Traefik)
}
