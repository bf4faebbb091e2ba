//! What was observed. It is always a little old, and what is missing from it is unknown, not absent.

use std::collections::{BTreeMap, BTreeSet};

use crate::Component;
use crate::labels::Marks;

#[derive(Debug, Clone, Default)]
pub struct Seen {
    /// Only the hosts that answered.
    pub hosts: BTreeMap<String, HostSeen>,
    /// etcd's members, as told by one that has quorum. `None` when none has.
    pub etcd: Option<Vec<EtcdMember>>,
    /// `None` when no API server is ready.
    pub api: Option<ApiSeen>,
}

#[derive(Debug, Clone, Default)]
pub struct HostSeen {
    pub containers: BTreeMap<Component, ContainerSeen>,
    pub missing_images: Vec<String>,
    pub state_generation: Option<u64>,
    pub has_etcd_data: bool,
    /// It has a runtime of ours, which goes last when a host is cleaned.
    pub has_runtime: bool,
}

#[derive(Debug, Clone, Default)]
pub struct ContainerSeen {
    pub hash: String,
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
}
