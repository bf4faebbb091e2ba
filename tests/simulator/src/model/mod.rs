//! The world as data. Nothing here is async: [`World::settle`] works out what follows from each change.

pub mod disk;
pub mod docker;
pub mod etcd;
mod faults;
mod health;
mod invariants;
pub mod kubernetes;
pub mod pki;
pub mod rke;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::Ipv4Addr;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use keelson_core::Consent;
use keelson_plan::state::Recovery;
use keelson_plan::{Component, State};

use self::disk::Disk;
use self::docker::Container;
use self::etcd::Quorum;
pub use self::faults::Fault;
use self::invariants::Ledger;
pub use self::invariants::{Invariant, Violation};
use self::kubernetes::Data;

/// In a history.
pub const HOSTS: usize = 6;
const FIRST_ADDRESS: u32 = Ipv4Addr::new(192, 0, 2, 1).to_bits();
pub const DATA_DIR: &str = "/var/lib/keelson";
pub const STATE_FILE: &str = "/var/lib/keelson/state/state.json";
pub const EPOCH: i64 = 1_800_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostId(pub usize);

impl HostId {
    /// Those of a history.
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        (0..HOSTS).map(Self)
    }

    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::from_bits(FIRST_ADDRESS + self.0 as u32)
    }

    pub fn at(address: Ipv4Addr) -> Option<Self> {
        address.to_bits().checked_sub(FIRST_ADDRESS).map(|position| Self(position as usize))
    }

    pub fn named(name: &str) -> Option<Self> {
        let number: usize = name.strip_prefix('n')?.parse().ok()?;
        number.checked_sub(1).map(Self)
    }
}

impl fmt::Display for HostId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "n{}", self.0 + 1)
    }
}

#[derive(Clone, Default)]
pub struct Computer {
    pub is_down: bool,
    /// It is down, and will never be back.
    pub is_lost: bool,
    /// The operator cannot reach it. Its peers can.
    pub is_ssh_down: bool,
    /// Its peers cannot reach it. The operator can.
    pub is_partitioned: bool,
    /// Goes up whenever its connections break.
    pub connection_epoch: u32,
    pub boots: u32,
    pub clock_skew: SignedDuration,
    pub disk: Disk,
    /// What is on etcd's own disk, while that is not mounted.
    pub unmounted: Option<Disk>,
    pub containers: BTreeMap<String, Container>,
    pub images: BTreeSet<String>,
    pub lock: Option<HeldLock>,
}

#[derive(Clone)]
pub struct HeldLock {
    pub connection: u64,
    pub holder: String,
}

impl Computer {
    pub fn answers_operator(&self) -> bool {
        !self.is_down && !self.is_ssh_down
    }

    /// Under whichever name.
    pub fn running(&self, component: Component) -> Option<&Container> {
        self.containers.values().find(|it| it.spec.component == component && it.running_since().is_some())
    }

    pub fn has_state(&self) -> bool {
        self.disk.exists(STATE_FILE)
    }

    pub fn is_lying(&self) -> bool {
        self.disk.replica().is_some_and(|replica| replica.log.data.is_forged)
    }

    pub fn state(&self) -> Option<State> {
        State::parse(self.disk.read(STATE_FILE)?).ok()
    }
}

#[derive(Clone)]
pub struct Snapshot {
    pub data: Data,
    pub state: State,
}

#[derive(Clone)]
pub struct World {
    /// Since the history began.
    pub elapsed: Duration,
    pub years_skipped: i64,
    pub rng: fastrand::Rng,
    pub computers: Vec<Computer>,
    pub quorums: Vec<Quorum>,
    /// Until then, clients see no leader.
    pub election_ends: Duration,
    /// By host: when the kubelet that last renewed its lease had started.
    pub leases: BTreeMap<HostId, Duration>,
    /// A bucket, which no fault reaches. Oldest first.
    pub snapshots: Vec<Snapshot>,
    pub operator_clock_skew: SignedDuration,
    pub recovery_key: Option<Recovery>,
    pub is_recovery_key_mislaid: bool,
    pub is_addon_failing: bool,
    /// Given during the command that runs now.
    pub consents: Vec<Consent>,
    pub ledger: Ledger,
    pub violation: Option<Violation>,
    /// When something next happens by itself.
    due: Duration,
    serial: u64,
}

impl World {
    pub fn new(seed: u64) -> Self {
        Self {
            elapsed: Duration::ZERO,
            years_skipped: 0,
            rng: fastrand::Rng::with_seed(seed),
            computers: vec![Computer::default(); HOSTS],
            quorums: Vec::new(),
            election_ends: Duration::ZERO,
            leases: BTreeMap::new(),
            snapshots: Vec::new(),
            operator_clock_skew: SignedDuration::ZERO,
            recovery_key: None,
            is_recovery_key_mislaid: false,
            is_addon_failing: false,
            consents: Vec::new(),
            ledger: Ledger::default(),
            violation: None,
            due: Duration::MAX,
            serial: 0,
        }
    }

    pub fn hosts(&self) -> impl Iterator<Item = HostId> + Clone + use<> {
        (0..self.computers.len()).map(HostId)
    }

    pub fn computer(&self, host: HostId) -> &Computer {
        &self.computers[host.0]
    }

    pub fn computer_mut(&mut self, host: HostId) -> &mut Computer {
        &mut self.computers[host.0]
    }

    /// The true time, `elapsed` into the history.
    pub fn time_at(&self, elapsed: Duration) -> Timestamp {
        Timestamp::constant(EPOCH + self.years_skipped * 365 * 86_400, 0) + elapsed
    }

    pub fn unix_time(&self) -> i64 {
        EPOCH + self.years_skipped * 365 * 86_400 + self.elapsed.as_secs() as i64
    }

    pub fn unique(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn can_talk(&self, one: HostId, other: HostId) -> bool {
        let is_connected = |host| !self.computer(host).is_down && !self.computer(host).is_partitioned;
        one == other || (is_connected(one) && is_connected(other))
    }

    /// Lets all happen that is due by then.
    pub fn advance_to(&mut self, elapsed: Duration) {
        while self.due <= elapsed {
            self.elapsed = self.due;
            self.settle();
        }
        self.elapsed = elapsed;
    }

    pub fn settle(&mut self) {
        self.supervise_containers();
        self.elect();
        self.run_kubernetes();
        self.check_data();
        let containers = self.computers.iter().flat_map(|computer| computer.containers.values());
        self.due = containers.filter_map(|it| it.next_event(self.elapsed)).min().unwrap_or(Duration::MAX);
    }

    /// As a sidecar does, if one can.
    pub fn take_snapshot(&mut self) {
        let Some(quorum) = self.quorums.first() else { return };
        let with_sidecar = quorum.hosts.iter().map(|host| self.computer(*host));
        let state =
            with_sidecar.filter(|it| it.running(Component::Snapshots).is_some()).find_map(Computer::state);
        self.snapshots.extend(state.map(|state| Snapshot { data: quorum.log.data.clone(), state }));
    }
}
