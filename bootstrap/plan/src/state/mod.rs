//! The cluster's state: what was generated once and must never be generated again.
//!
//! It is one JSON document on every etcd and control-plane host. It is written to a majority before
//! anything uses it, and of the copies that can be believed the highest generation wins. A format newer than
//! ours is refused.

mod adoption;
mod belief;
mod certificates;
mod evolve;
mod exposure;
mod recorded;
mod restored;
mod rke;
mod rotation;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

pub use adoption::{Adoption, NodePart, OpenAdoption, Owner, rke_container};
pub use belief::{StateCopy, believe};
pub use certificates::{ADMIN_LIFETIME, API_SERVICE, Identity, Issuer, Leaf, Trust, api_names};
pub(crate) use evolve::backup_stores;
pub use evolve::{Inputs, Recovery};
pub use exposure::{FormerHolder, KeyKind};
use ipnet::Ipv4Net;
use keelson_core::{Code, Finding, Secret};
use keelson_images::SystemImages;
use keelson_pki::SigningKey;
use keelson_spec::{Credential, Login, Node, Role};
pub use recorded::{Recorded, check_majority};
pub use restored::{forget_lost_hosts, merge};
pub use rke::RkeIdentity;
pub use rotation::{CaRotation, EncryptionKey, KeyRotation, Rotation, TokenKeyRotation};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::Tuning;

/// Format 1 lacks the fields that have a default, and is otherwise the same.
pub const FORMAT: u32 = 2;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub format: u32,
    pub generation: u64,
    pub cluster_id: String,
    pub cluster_name: String,
    /// etcd has had quorum. From then on, an empty data directory never founds a cluster.
    pub established: bool,
    pub pod_range: Ipv4Net,
    pub service_range: Ipv4Net,
    pub images: SystemImages,
    /// What ran before a change of version that has not reached every host.
    pub upgrading_from: Option<SystemImages>,
    /// A restore went back to an earlier version, and may not have reached every host's kubelet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_have_newer_clients: bool,
    /// The digest of each image, by name. Hosts take no other content under these names from each other.
    #[serde(default)]
    pub image_digests: BTreeMap<String, String>,
    /// The images that every node keeps for pods, besides system images. `None` until they are first recorded.
    #[serde(default)]
    pub application_images: Option<BTreeSet<String>>,
    pub tuning: Tuning,
    /// A node stays here until its removal is finished.
    pub nodes: BTreeMap<String, RecordedNode>,
    /// Removed nodes, whose certificates are still valid and so are refused by name.
    pub revoked: BTreeSet<String>,
    /// By node: hosts that held the state, and from which it has not been seen to go.
    #[serde(default)]
    pub former_holders: BTreeMap<String, FormerHolder>,
    pub host_keys: BTreeMap<String, String>,
    /// The cluster file without its credentials. Inline addons may still hold Secrets.
    pub applied_file: Secret,
    /// The backup stores of the applied file.
    pub backup_stores: BTreeSet<String>,
    pub recovery: Recovery,
    #[serde(rename = "kubernetes_authority")]
    pub kubernetes_ca: Trust,
    #[serde(rename = "etcd_authority")]
    pub etcd_ca: Trust,
    #[serde(rename = "front_proxy_authority")]
    pub front_proxy_ca: Trust,
    #[serde(rename = "authority_rotation")]
    pub ca_rotation: Option<CaRotation>,
    /// By `<node>/<identity>`.
    pub leaves: BTreeMap<String, Leaf>,
    pub service_account: SigningKey,
    #[serde(default)]
    pub token_key_rotation: Option<TokenKeyRotation>,
    /// The public halves of earlier service-account keys, by which the cluster knows its older snapshots.
    #[serde(default)]
    pub earlier_token_keys: Vec<String>,
    /// The first encrypts; all decrypt.
    pub encryption_keys: Vec<EncryptionKey>,
    pub custom_encryption: Option<Secret>,
    pub key_rotation: Option<KeyRotation>,
    /// Names the keys that came from an RKE cluster, and reveals none.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub rke_keys: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adoption: Option<Adoption>,
    /// People whose certificates are still valid, and who are refused by name. Each has the serial number of the last CA
    /// that may have signed for them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub revoked_users: BTreeMap<String, String>,
    /// The API servers and kubelets offer only ciphers with forward secrecy. So in all new clusters.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_strong_ciphers: bool,
}

/// Enough of a node to reach it once it has left the file.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordedNode {
    pub address: String,
    pub cluster_address: Ipv4Addr,
    pub roles: BTreeSet<String>,
    pub user: Option<String>,
    pub port: u16,
    pub key_path: Option<String>,
    pub certificate_path: Option<String>,
    pub docker_socket: String,
}

impl RecordedNode {
    fn of(node: &Node, cluster_address: Ipv4Addr) -> Self {
        let path = |credential: &Option<Credential>| match credential {
            Some(Credential::Path(path)) => Some(path.clone()),
            _ => None,
        };
        Self {
            address: node.address.clone(),
            cluster_address,
            roles: node.roles.iter().map(|role| role.as_str().to_owned()).collect(),
            user: node.login.user.clone(),
            port: node.login.port,
            key_path: path(&node.login.key),
            certificate_path: path(&node.login.certificate),
            docker_socket: node.docker_socket.clone(),
        }
    }

    pub fn roles(&self) -> BTreeSet<Role> {
        Role::ALL.into_iter().filter(|role| self.roles.contains(role.as_str())).collect()
    }

    pub fn to_node(&self, name: &str) -> Node {
        Node {
            name: name.to_owned(),
            address: self.address.clone(),
            internal_address: Some(self.cluster_address.to_string()),
            roles: self.roles(),
            login: Login {
                user: self.user.clone(),
                port: self.port,
                is_port_given: self.port != 22,
                key: self.key_path.clone().map(Credential::Path),
                certificate: self.certificate_path.clone().map(Credential::Path),
                agent: false,
            },
            docker_socket: self.docker_socket.clone(),
            labels: BTreeMap::new(),
            taints: Vec::new(),
        }
    }
}

/// Whether a node with these roles keeps the state, and with it the authorities' keys.
pub fn holds_state(roles: &BTreeSet<Role>) -> bool {
    roles.contains(&Role::Etcd) || roles.contains(&Role::ControlPlane)
}

impl State {
    pub fn parse(bytes: &[u8]) -> Result<Self, Finding> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        // serde's own text can quote a value, which may be a key.
        let damaged = |error: serde_json::Error| {
            Finding::error(Code::StateDamaged, "the cluster state cannot be read")
                .evidence(format!(
                    "{:?} error at line {}, column {}",
                    error.classify(),
                    error.line(),
                    error.column()
                ))
                .remedy(
                    "Copy state/state.json from another etcd or control-plane host, or restore a snapshot.",
                )
        };
        match serde_json::from_slice::<Header>(bytes).map_err(damaged)?.format {
            1 | FORMAT => Ok(Self { format: FORMAT, ..serde_json::from_slice(bytes).map_err(damaged)? }),
            format => Err(Finding::error(Code::StateTooNew, "a later keelson wrote the cluster state")
                .evidence(format!("it has format {format}; this release reads {FORMAT}"))
                .remedy("Use that release of keelson, or a later one.")),
        }
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        format!("{:#}\n", json!(self)).into_bytes()
    }

    /// What the snapshot sidecar exports as metrics. It holds no secret.
    pub fn facts(&self) -> Vec<u8> {
        let certificates =
            self.certificates().map(|(name, cert)| json!({"name": name, "not_after": cert.not_after}));
        let facts = json!({
            "cluster_id": self.cluster_id,
            "kubernetes_version": self.images.kubernetes,
            "recovery_key_confirmed": self.recovery.confirmed,
            "certificates": certificates.collect::<Vec<_>>(),
        });
        format!("{facts:#}\n").into_bytes()
    }

    /// The nodes that are recorded as keeping the state.
    pub fn holders(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().filter(|(_, node)| holds_state(&node.roles())).map(|(name, _)| name.as_str())
    }

    pub fn is_holder(&self, node: &str) -> bool {
        self.nodes.get(node).is_some_and(|node| holds_state(&node.roles()))
    }

    /// This state, once etcd has had quorum.
    pub fn once_established(&self) -> Self {
        let generation = self.generation + u64::from(!self.established);
        Self { established: true, generation, ..self.clone() }
    }

    /// The next generation, if `change` changes anything.
    pub fn changed<E>(&self, change: impl FnOnce(&mut Self) -> Result<(), E>) -> Result<Self, E> {
        let mut next = self.clone();
        change(&mut next)?;
        if next != *self {
            next.generation = self.generation + 1;
        }
        Ok(next)
    }
}
