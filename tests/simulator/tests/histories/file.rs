//! The cluster file, and how operators edit it.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use keelson_simulator::HostId;
use keelson_spec::Cluster;

pub const ALL: &str = "controlplane, etcd, worker";
pub const ROLES: [&str; 6] = [ALL, ALL, "worker", "etcd", "controlplane", "controlplane, worker"];
pub const SERVICES: [&str; 3] = ["etcd", "kube-api", "kubelet"];
const OLDEST: u32 = 32;
const NEWEST: u32 = 34;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flag {
    Harmless(u8),
    Unknown,
    CrashesLate,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Edit {
    Roles(HostId, &'static str),
    TakeOut(HostId),
    NextMinor,
    PreviousMinor,
    Flag(&'static str, Flag),
    DropBadFlags,
    RollFaster,
}

impl fmt::Display for Edit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Roles(host, roles) => write!(f, "gives {host} the roles [{roles}]"),
            Self::TakeOut(host) => write!(f, "takes {host} out of the file"),
            Self::NextMinor => write!(f, "raises the version"),
            Self::PreviousMinor => write!(f, "lowers the version"),
            Self::Flag(service, Flag::Harmless(_)) => write!(f, "changes a flag of {service}"),
            Self::Flag(service, Flag::Unknown) => write!(f, "gives {service} a flag that it does not know"),
            Self::Flag(service, Flag::CrashesLate) => {
                write!(f, "gives {service} a flag on which it crashes late")
            }
            Self::RollFaster => write!(f, "lets two control planes be unavailable at once"),
            Self::DropBadFlags => write!(f, "takes the bad flags out"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct File {
    pub nodes: BTreeMap<HostId, &'static str>,
    pub minor: u32,
    flags: BTreeMap<&'static str, Flag>,
    rolls_faster: bool,
}

impl File {
    pub fn new(roles: &[&'static str]) -> Self {
        Self {
            nodes: HostId::all().zip(roles.iter().copied()).collect(),
            minor: OLDEST,
            flags: BTreeMap::new(),
            rolls_faster: false,
        }
    }

    /// False if it changes nothing, or would leave no cluster. Then it is not made.
    pub fn edit(&mut self, edit: Edit) -> bool {
        let mut next = self.clone();
        match edit {
            Edit::Roles(host, roles) => drop(next.nodes.insert(host, roles)),
            Edit::TakeOut(host) => drop(next.nodes.remove(&host)),
            Edit::NextMinor => next.minor = NEWEST.min(self.minor + 1),
            Edit::PreviousMinor => next.minor = OLDEST.max(self.minor - 1),
            Edit::Flag(service, flag) => drop(next.flags.insert(service, flag)),
            Edit::RollFaster => next.rolls_faster = true,
            Edit::DropBadFlags => next.flags.retain(|_, flag| matches!(flag, Flag::Harmless(_))),
        }
        let has = |role| next.nodes.values().any(|roles| roles.contains(role));
        let is_made = ["etcd", "controlplane", "worker"].into_iter().all(has) && next != *self;
        if is_made {
            *self = next;
        }
        is_made
    }

    pub fn has_bad_flags(&self) -> bool {
        self.flags.values().any(|flag| !matches!(flag, Flag::Harmless(_)))
    }

    pub fn holders(&self) -> impl Iterator<Item = HostId> {
        self.nodes.iter().filter(|(_, roles)| **roles != "worker").map(|(host, _)| *host)
    }

    pub fn text(&self) -> String {
        let mut text = format!("kubernetes_version: v1.{}.0\nnodes:\n", self.minor);
        for (host, roles) in &self.nodes {
            let address = host.address();
            writeln!(text, "- {{address: {address}, hostname_override: {host}, user: u, role: [{roles}]}}")
                .unwrap();
        }
        if self.rolls_faster {
            text += "upgrade_strategy: {max_unavailable_controlplane: 2, drain: true}\n";
        }
        let service = |(name, flag): (&&str, &Flag)| match flag {
            Flag::Harmless(value) => format!("{name}: {{extra_args: {{setting: '{value}'}}}}"),
            Flag::Unknown => format!("{name}: {{extra_args: {{no-such-flag: '1'}}}}"),
            Flag::CrashesLate => format!("{name}: {{extra_args: {{late-crash: '1'}}}}"),
        };
        text + &format!("services: {{{}}}\n", Vec::from_iter(self.flags.iter().map(service)).join(", "))
    }

    pub fn cluster(&self) -> Cluster {
        let reading = keelson_spec::read(self.text().as_bytes(), &[]);
        reading.cluster.unwrap_or_else(|| panic!("{:?}", reading.findings))
    }
}

impl fmt::Display for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let nodes = Vec::from_iter(self.nodes.iter().map(|(host, roles)| format!("{host} [{roles}]")));
        write!(f, "1.{} on {}", self.minor, nodes.join(", "))
    }
}
