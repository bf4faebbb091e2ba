//! What goes wrong with hosts, and how it ends.

use std::fmt;
use std::rc::Rc;

use jiff::SignedDuration;
use keelson_core::Secret;
use keelson_plan::restores::{JOURNAL_FILE, Journal};
use keelson_plan::{Component, ETCD_LOG};

use super::docker::Process;
use super::etcd::{Damage, ETCD_DIR, Log, Replica};
use super::invariants::FORGERY;
use super::{Computer, DATA_DIR, HostId, STATE_FILE, World};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    Down(HostId),
    Lost(HostId),
    SshDown(HostId),
    Partitioned(HostId),
    Rebooted(HostId),
    Wiped(HostId),
    Cloned { from: HostId, to: HostId },
    Unmounted(HostId),
    Stopped(HostId, Component),
    CorruptMember(HostId),
    DivergedMember(HostId),
    LogDeleted(HostId),
    DamagedState(HostId),
    LyingWorker(HostId),
    HostClock(HostId, i64),
    OperatorClock(i64),
    YearsPass(i64),
    NodeDeleted(HostId),
    RecoveryKeyMislaid,
    AddonFails,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Down(host) => write!(f, "{host} goes down"),
            Self::Lost(host) => write!(f, "{host} is lost for good"),
            Self::SshDown(host) => write!(f, "{host} stops answering SSH"),
            Self::Partitioned(host) => write!(f, "{host} is cut off from its peers"),
            Self::Rebooted(host) => write!(f, "{host} reboots"),
            Self::Wiped(host) => write!(f, "{host} is wiped"),
            Self::Cloned { from, to } => write!(f, "{from} is cloned as {to}"),
            Self::Unmounted(host) => write!(f, "{host} boots without etcd's disk"),
            Self::Stopped(host, component) => write!(f, "someone stops {component} on {host}"),
            Self::CorruptMember(host) => write!(f, "etcd's files on {host} are corrupted"),
            Self::DivergedMember(host) => write!(f, "etcd's data on {host} silently diverges"),
            Self::LogDeleted(host) => {
                write!(f, "etcd's files on {host} are deleted, and their directories stay")
            }
            Self::DamagedState(host) => write!(f, "the state on {host} is truncated"),
            Self::LyingWorker(host) => write!(f, "root on {host} forges a state, etcd data and a journal"),
            Self::HostClock(host, seconds) => write!(f, "the clock of {host} is off by {seconds} s"),
            Self::OperatorClock(seconds) => write!(f, "the operator's clock is off by {seconds} s"),
            Self::YearsPass(years) => write!(f, "{years} years pass"),
            Self::NodeDeleted(host) => write!(f, "someone deletes the Node {host}"),
            Self::RecoveryKeyMislaid => write!(f, "recovery.key is no longer beside the file"),
            Self::AddonFails => write!(f, "an addon begins to fail"),
        }
    }
}

impl World {
    /// False if it does not apply to the world as it is, and nothing has happened.
    pub fn inflict(&mut self, fault: Fault) -> bool {
        let has_happened = self.try_inflict(fault).is_some();
        if has_happened {
            self.ledger.last_fault = Some(self.elapsed);
            self.settle();
        }
        has_happened
    }

    fn try_inflict(&mut self, fault: Fault) -> Option<()> {
        // Before the first snapshot, there is no way back from a loss of data.
        let may_destroy = self.ledger.is_established() && self.has_snapshot_of_cluster();
        let if_up = |world: &Self, host| (!world.computer(host).is_down).then_some(());
        match fault {
            Fault::Down(host) => self.power_off(host),
            Fault::Lost(host) => {
                let lost = self.computers.iter().filter(|it| it.is_lost).count();
                // Until an adoption is committed, only a quorum that survives is a way out.
                let is_from_rke = self.quorums.iter().any(|quorum| quorum.log.data.is_from_rke);
                ((may_destroy && lost < 2) || (is_from_rke && lost == 0)).then_some(())?;
                self.lose(host);
            }
            Fault::SshDown(host) => {
                self.computer_mut(host).is_ssh_down = true;
                self.break_connections(host);
            }
            Fault::Partitioned(host) => self.computer_mut(host).is_partitioned = true,
            Fault::Rebooted(host) => {
                if_up(self, host)?;
                self.power_off(host);
                self.boot(host);
            }
            Fault::Wiped(host) => {
                if_up(self, host).filter(|()| may_destroy)?;
                self.wipe(host);
            }
            Fault::Cloned { from, to } => {
                let is_spare = |it: &Computer| {
                    it.containers.is_empty() && !it.disk.exists(DATA_DIR) && it.lock.is_none()
                };
                if_up(self, to).filter(|()| is_spare(self.computer(to)) && self.ledger.is_established())?;
                let Computer { disk, mut containers, images, .. } = self.computer(from).clone();
                containers.values_mut().for_each(|it| it.is_outcast = true);
                let clone = self.computer_mut(to);
                (clone.disk, clone.containers, clone.images) = (disk, containers, images);
                self.power_off(to);
                self.boot(to);
            }
            Fault::Unmounted(host) => {
                if_up(self, host).filter(|()| self.computer(host).unmounted.is_none())?;
                self.computer(host).disk.replica()?;
                self.power_off(host);
                let computer = self.computer_mut(host);
                computer.unmounted = Some(computer.disk.take(ETCD_DIR));
                computer.disk.make_dir(ETCD_DIR);
                self.boot(host);
            }
            Fault::Stopped(host, component) => self.running_mut(host, component)?.process = Process::Stopped,
            Fault::CorruptMember(host) => {
                self.computer_mut(host).disk.replica_mut().filter(|_| may_destroy)?.damage =
                    Some(Damage::Corrupt);
                let now = self.elapsed;
                self.running_mut(host, Component::Etcd)?
                    .crash(now, "assertion failed: Page expected to be: 217");
            }
            Fault::DivergedMember(host) => {
                let hash = self.unique() as u32;
                let replica = self.computer_mut(host).disk.replica_mut().filter(|_| may_destroy)?;
                replica.damage = replica.damage.or(Some(Damage::Diverged { hash }));
            }
            Fault::LogDeleted(host) => {
                may_destroy.then_some(())?;
                if_up(self, host).and(self.computer(host).disk.replica())?;
                self.power_off(host);
                let disk = &mut self.computer_mut(host).disk;
                disk.take(&format!("{ETCD_DIR}/member"));
                disk.make_dir(&format!("{DATA_DIR}/{ETCD_LOG}"));
                self.boot(host);
            }
            Fault::DamagedState(host) => {
                let disk = &mut self.computer_mut(host).disk;
                (may_destroy && disk.exists(STATE_FILE))
                    .then(|| disk.write(STATE_FILE, b"{\"format\": 2, \"gene"))?;
            }
            Fault::LyingWorker(host) => self.forge(host)?,
            Fault::HostClock(host, seconds) => {
                self.computer_mut(host).clock_skew = SignedDuration::from_secs(seconds)
            }
            Fault::OperatorClock(seconds) => self.operator_clock_skew = SignedDuration::from_secs(seconds),
            Fault::YearsPass(years) => {
                self.years_skipped += years;
                self.hosts().for_each(|host| self.break_connections(host));
            }
            Fault::NodeDeleted(host) => {
                let quorum = self.serving_users().next()?.quorum;
                self.store(quorum, |data| data.nodes.remove(&host.to_string()))?;
            }
            Fault::RecoveryKeyMislaid => self.is_recovery_key_mislaid = self.recovery_key.is_some(),
            Fault::AddonFails => self.is_addon_failing = true,
        }
        Some(())
    }

    /// Ends the faults that pass. What was destroyed stays so.
    pub fn heal(&mut self) {
        self.is_addon_failing = false;
        self.operator_clock_skew = SignedDuration::ZERO;
        for host in self.hosts() {
            let computer = self.computer_mut(host);
            (computer.is_ssh_down, computer.is_partitioned) = (false, false);
            computer.clock_skew = SignedDuration::ZERO;
            // Once etcd has been given new data on the root disk, mounting the old one would hide that.
            if let Some(etcd_disk) =
                computer.unmounted.take().filter(|_| computer.disk.list(ETCD_DIR).is_empty())
            {
                computer.disk.put_back(etcd_disk);
                self.power_off(host);
            }
            if self.computer(host).is_down && !self.computer(host).is_lost {
                self.boot(host);
            }
        }
        self.settle();
    }

    /// The operator installs the host's system anew, or puts another machine at its address.
    pub fn rebuild(&mut self, host: HostId) {
        self.wipe(host);
        self.settle();
    }

    /// The operator moves a path within the data directory out of keelson's sight.
    pub fn move_away(&mut self, host: HostId, path: &str) {
        let aside = format!("/root/moved-{}", self.unique());
        if path.starts_with("etcd") {
            self.computer_mut(host).containers.remove(&Component::Etcd.container_name());
        }
        // What is not there is as good as moved.
        let _ = self.computer_mut(host).disk.rename(&format!("{DATA_DIR}/{path}"), &aside);
        self.settle();
    }

    /// After a removal: empty hosts, and only the bucket left.
    pub fn start_afresh(&mut self) {
        self.hosts().for_each(|host| self.wipe(host));
        self.ledger = Default::default();
        self.settle();
    }

    pub(super) fn lose(&mut self, host: HostId) {
        self.power_off(host);
        self.computer_mut(host).is_lost = true;
    }

    fn wipe(&mut self, host: HostId) {
        self.power_off(host);
        let computer = self.computer_mut(host);
        *computer = Computer { connection_epoch: computer.connection_epoch, ..Computer::default() };
    }

    pub fn has_snapshot_of_cluster(&self) -> bool {
        self.snapshots
            .iter()
            .any(|snapshot| Some(&snapshot.state.cluster_id) == self.ledger.cluster_id.as_ref())
    }

    fn break_connections(&mut self, host: HostId) {
        let computer = self.computer_mut(host);
        computer.connection_epoch += 1;
        computer.lock = None;
    }

    /// A real host is away for minutes, so the cluster has to work without it, however small it is.
    pub fn reboot_on_request(&mut self, host: HostId) {
        let name = host.to_string();
        self.check_named(
            &name,
            "keelson rebooted",
            |it| matches!(it, keelson_core::Consent::Reboot { nodes } if nodes.contains(&name)),
        );
        let before = self.vitals();
        self.power_off(host);
        self.settle();
        self.check_absence(&before, host);
        self.boot(host);
    }

    fn power_off(&mut self, host: HostId) {
        self.break_connections(host);
        let computer = self.computer_mut(host);
        computer.is_down = true;
        computer.containers.values_mut().for_each(|it| (it.process, it.restarts) = (Process::Stopped, 0));
    }

    /// A worker knows all of the state that is not secret.
    fn forge(&mut self, host: HostId) -> Option<()> {
        let own = self.computer(host);
        own.running(Component::Kubelet).filter(|it| !it.is_outcast && !own.disk.exists(STATE_FILE))?;
        let states: Vec<_> = self.computers.iter().filter_map(Computer::state).collect();
        // One that a run has begun to promote is believed, and rightly.
        states.iter().all(|state| !state.is_holder(&host.to_string())).then_some(())?;
        let mut state = states.into_iter().max_by_key(|state| state.generation)?;
        state.generation += 100;
        state.recovery.mac_key = Secret::new(FORGERY);
        state.encryption_keys.iter_mut().for_each(|key| key.name = FORGERY.to_owned());
        state.nodes.get_mut(&host.to_string())?.roles.extend(["etcd", "controlplane"].map(str::to_owned));
        let mut log = Log { index: 1 << 40, ..Log::default() };
        (log.data.is_forged, log.data.revision) = (true, 1 << 40);
        let disk = &mut self.computer_mut(host).disk;
        disk.write(STATE_FILE, &state.to_bytes());
        disk.write(&format!("{DATA_DIR}/state/before-{FORGERY}.json"), &state.to_bytes());
        let journal = Journal::new(&format!("before-{FORGERY}"), vec![host.to_string()], 1, false);
        disk.write(&format!("{DATA_DIR}/{JOURNAL_FILE}"), &journal.to_bytes());
        disk.write_replica(ETCD_DIR, Replica { member_id: 1, log: Rc::new(log), damage: None });
        Some(())
    }
}
