//! A cluster that is being taken over from RKE: who runs each part of each node.

use std::collections::BTreeMap;
use std::fmt;

use keelson_core::{Code, Finding};
use keelson_pki::{Ca, Keys, PkiError};
use keelson_spec::{Cluster, Node, Role};
use serde::{Deserialize, Serialize};

use super::{Issuer, KeyRotation, RkeIdentity, Rotation, State, Trust};
use crate::tuning::Raft;
use crate::{Component, Tuning};

/// The components that change hands together, in the order in which they are taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodePart {
    Etcd,
    ControlPlane,
    Pods,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Owner {
    Rke,
    /// A move has begun, in either direction, and has not been seen to work.
    Changing,
    Keelson,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "phase", rename_all = "kebab-case")]
pub enum Adoption {
    /// The way back is open, so keelson's components do nothing that RKE's could not follow.
    Open(OpenAdoption),
    /// RKE's keys are being replaced. Its containers and files go after that.
    Committed,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OpenAdoption {
    /// By node. What is not here is RKE's.
    pub owners: BTreeMap<String, BTreeMap<NodePart, Owner>>,
    /// RKE's API servers store Secrets unencrypted.
    pub writes_plain: bool,
    /// The built-in network takes flannel's place.
    pub replaces_network: bool,
}

/// The names of RKE's containers.
pub mod rke_container {
    pub const ETCD: &str = "etcd";
    pub const SNAPSHOTS: &str = "etcd-rolling-snapshots";
    pub const API_SERVER: &str = "kube-apiserver";
    pub const CONTROLLER_MANAGER: &str = "kube-controller-manager";
    pub const SCHEDULER: &str = "kube-scheduler";
    pub const API_PROXY: &str = "nginx-proxy";
    pub const KUBELET: &str = "kubelet";
    pub const PROXY: &str = "kube-proxy";
}

impl NodePart {
    pub fn of_node(node: &Node) -> impl Iterator<Item = Self> + use<> {
        let etcd = node.has(Role::Etcd).then_some(Self::Etcd);
        let control_plane = node.has(Role::ControlPlane).then_some(Self::ControlPlane);
        etcd.into_iter().chain(control_plane).chain([Self::Pods])
    }

    /// keelson's, in the order in which they start.
    pub fn components(self) -> &'static [Component] {
        match self {
            Self::Etcd => &[Component::Etcd, Component::Snapshots],
            Self::ControlPlane => &Component::CONTROL_PLANE,
            Self::Pods => &Component::NODE,
        }
    }

    /// Those without which RKE cannot run this part, likewise.
    pub fn rke_containers(self, node: &Node) -> &'static [&'static str] {
        use rke_container::*;
        match self {
            Self::Etcd => &[ETCD],
            Self::ControlPlane => &[API_SERVER, CONTROLLER_MANAGER, SCHEDULER],
            Self::Pods if node.has(Role::ControlPlane) => &[KUBELET, PROXY],
            Self::Pods => &[API_PROXY, KUBELET, PROXY],
        }
    }
}

impl fmt::Display for NodePart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Etcd => "etcd",
            Self::ControlPlane => "the control plane",
            Self::Pods => "the kubelet and its pods",
        })
    }
}

impl Component {
    /// The container that does its work under RKE.
    pub fn rke_counterpart(self) -> Option<&'static str> {
        use rke_container::*;
        match self {
            Self::Etcd => Some(ETCD),
            Self::ApiServer => Some(API_SERVER),
            Self::ControllerManager => Some(CONTROLLER_MANAGER),
            Self::Scheduler => Some(SCHEDULER),
            Self::Kubelet => Some(KUBELET),
            Self::Proxy => Some(PROXY),
            Self::Containerd | Self::Agent | Self::Snapshots | Self::Keepalived => None,
        }
    }
}

impl OpenAdoption {
    pub fn owner(&self, node: &str, part: NodePart) -> Owner {
        self.owners.get(node).and_then(|parts| parts.get(&part)).copied().unwrap_or(Owner::Rke)
    }

    pub fn set_owner(&mut self, node: &str, part: NodePart, owner: Owner) {
        self.owners.entry(node.to_owned()).or_default().insert(part, owner);
    }

    pub fn has_moved_nothing(&self) -> bool {
        self.owners.values().flat_map(BTreeMap::values).all(|owner| *owner == Owner::Rke)
    }

    /// A virtual address comes only with the commit.
    pub fn is_rkes(&self, node: &str, component: Component) -> bool {
        let parts = [NodePart::Etcd, NodePart::ControlPlane, NodePart::Pods];
        let part = parts.into_iter().find(|part| part.components().contains(&component));
        part.is_none_or(|part| self.owner(node, part) == Owner::Rke)
    }
}

impl State {
    /// A new cluster's state, made fit to run beside RKE's components: one CA signs for etcd too, as it does there.
    pub fn adopting(self, identity: RkeIdentity, front_proxy_ca: Ca, adoption: OpenAdoption) -> Self {
        let mut state = self.with_rke_identity(identity);
        state.rke_keys.insert(front_proxy_ca.0.serial.clone());
        Self {
            established: true,
            etcd_ca: state.kubernetes_ca.clone(),
            front_proxy_ca: Trust { signer: front_proxy_ca, also_trusted: None, bridges: Vec::new() },
            key_rotation: None,
            adoption: Some(Adoption::Open(adoption)),
            ..state
        }
    }

    pub fn open_adoption(&self) -> Option<&OpenAdoption> {
        match &self.adoption {
            Some(Adoption::Open(open)) => Some(open),
            Some(Adoption::Committed) | None => None,
        }
    }

    /// Ends the way back, and begins to replace every key that RKE had.
    pub fn committed(&self, cluster: &Cluster, keys: &dyn Keys, now: i64) -> Result<Self, PkiError> {
        let mut next = Self {
            adoption: Some(Adoption::Committed),
            key_rotation: Some(KeyRotation::Writing),
            ..self.clone()
        };
        for rotation in [Rotation::Ca, Rotation::ServiceAccountKey] {
            next.begin(&rotation, cluster, keys, now)?;
        }
        next.issue_leaves(cluster, keys, now, false)?;
        Ok(next)
    }

    /// For a snapshot from an open adoption. It is restored as one of RKE's own is, with no way back.
    pub fn without_adoption(mut self, keys: &dyn Keys, now: i64) -> Result<Self, PkiError> {
        if self.open_adoption().is_some() {
            (self.adoption, self.key_rotation) = (None, Some(KeyRotation::Writing));
            for issuer in [Issuer::Etcd, Issuer::FrontProxy] {
                *self.trust_mut(issuer) = Trust::generate(issuer, keys, now)?;
            }
        }
        Ok(self)
    }

    /// Members must agree on these, and RKE's have those of a slow disk.
    pub fn raft(&self) -> Raft {
        let members = self.nodes.values().filter(|node| node.roles().contains(&Role::Etcd)).count();
        let has_rke_peers = self.open_adoption().is_some() && members > 1;
        self.tuning.max(if has_rke_peers { Tuning::Slow } else { Tuning::Normal }).raft()
    }

    /// Whatever else changes a cluster would end the way back, or fight RKE's containers.
    pub fn check_no_open_adoption(&self) -> Result<(), Finding> {
        self.open_adoption().map_or(Ok(()), |_| {
            Err(Finding::error(Code::AdoptionUnfinished, "this cluster is being adopted from RKE, so nothing was changed")
                .evidence("until the commit, it stays as RKE can take it back")
                .remedy(
                    "Finish with `keelson adopt` and `keelson adopt --commit`, or go back with `keelson adopt --undo`. \
                     If etcd is lost, restore a snapshot onto empty hosts.",
                ))
        })
    }
}
