//! What was observed. It is always a little old, and what is missing from it is unknown, not absent.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use keelson_core::{Code, Consent, Finding};
use keelson_images::{KubernetesVersion, PartVersion};

use crate::labels::Marks;
use crate::restores::Restores;
use crate::{Component, HostTraits};

#[derive(Debug, Clone, Default)]
pub struct Seen {
    /// Only the hosts that answered.
    pub hosts: BTreeMap<String, HostSeen>,
    /// Why hosts of the file or of the record are not among them.
    pub unreachable: BTreeMap<String, Finding>,
    pub etcd: EtcdSeen,
    /// The ID of the member that leads it.
    pub etcd_leader: Option<u64>,
    /// What is wrong with etcd's data, and no step can mend.
    pub etcd_fault: Option<Finding>,
    pub restores: Restores,
    /// `None` when no API server is ready.
    pub api: Option<ApiSeen>,
    /// The Kubernetes version in the state that the hosts hold, if they hold one.
    pub stored_version: Option<KubernetesVersion>,
    /// The one that it is changing from, if that change is not finished.
    pub version_being_left: Option<KubernetesVersion>,
}

impl Seen {
    /// Whether etcd has had quorum, whatever the state says. A controller manager starts only once the API works.
    pub fn shows_established(&self) -> bool {
        let has_served =
            |host: &HostSeen| host.is_holder && host.containers.contains_key(&Component::ControllerManager);
        self.etcd.members().is_some() || self.hosts.values().any(has_served)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum EtcdSeen {
    /// The members, as told by one that has quorum.
    Quorum(Vec<EtcdMember>),
    /// Each member that could be looked at is stopped, has no leader, or serves a certificate that nobody accepts.
    #[default]
    NoQuorum,
    /// etcd may be working, and a call to it failed. This says how.
    Unknown(String),
}

impl EtcdSeen {
    pub fn members(&self) -> Option<&[EtcdMember]> {
        match self {
            Self::Quorum(members) => Some(members),
            Self::NoQuorum | Self::Unknown(_) => None,
        }
    }

    /// Refuses to let a decision rest on an etcd of which too little is known.
    pub fn check_known(&self) -> Result<(), Finding> {
        let Self::Unknown(why) = self else { return Ok(()) };
        Err(Finding::error(Code::EtcdStateUnknown, "etcd may have quorum, but does not answer keelson")
            .component(Component::Etcd.as_str())
            .evidence(why)
            .remedy(
                "No member was restarted. Run the command again, or `keelson doctor`. \
                 If a member hangs, run `docker restart keelson-etcd` on its host.",
            ))
    }
}

#[derive(Debug, Clone, Default)]
pub struct HostSeen {
    pub address: Option<Ipv4Addr>,
    pub traits: HostTraits,
    /// It is on record as holding the state. What any other host shows decides nothing about the rest.
    pub is_holder: bool,
    pub containers: BTreeMap<Component, ContainerSeen>,
    /// The names of RKE's containers that run. Known only during an adoption.
    pub running_for_rke: BTreeSet<String>,
    pub missing_images: Vec<String>,
    /// 0 for a copy that is damaged, or that differs from the wanted state.
    pub state_generation: Option<u64>,
    pub has_etcd_data: bool,
    /// What its member says, or else the tag of that container's image.
    pub etcd_version: Option<PartVersion>,
    /// Its member cannot use that data, or holds other data than the rest.
    pub is_etcd_data_damaged: bool,
    /// What has lately exited by itself. Known only of API servers and etcd.
    pub crashing: BTreeSet<Component>,
    /// Known only of former holders. Each snapshot has the state of its time.
    pub keeps_snapshots: bool,
    /// It has a runtime of ours, which goes last when a host is cleaned.
    pub has_runtime: bool,
}

#[derive(Debug, Clone, Default)]
pub struct ContainerSeen {
    pub hash: String,
    pub image: String,
    /// Running and, for etcd and the API server, answering.
    pub works: bool,
    /// A replacement was cut off: the previous container is still there.
    pub unsettled: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EtcdMember {
    pub id: u64,
    pub name: String,
    pub peer_url: String,
    pub learner: bool,
    /// It has run at least once, so it has or had data.
    pub started: bool,
    /// It answered. One that could not be asked is not healthy.
    pub healthy: bool,
}

#[derive(Debug, Clone, Default)]
pub struct ApiSeen {
    pub nodes: BTreeMap<String, Marks>,
    /// Nodes that keelson cordoned.
    pub cordoned: BTreeSet<String>,
    pub access_granted: bool,
    /// What applying the addons would change, in words.
    pub addon_changes: Vec<String>,
    pub addon_consents: Vec<Consent>,
}

impl EtcdMember {
    /// Under keelson's name or RKE's.
    pub fn is_on(&self, node: &str) -> bool {
        self.name == node || self.name.strip_prefix("etcd-") == Some(node)
    }
}
