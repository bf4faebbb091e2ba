//! What must hold after every call. The checks read the world itself, and nothing that the engine believes.

use std::collections::BTreeSet;
use std::time::Duration;

use keelson_core::Consent;
use keelson_images::KubernetesVersion;
use keelson_plan::Component;

use super::disk::Disk;
use super::etcd::{Damage, Quorum, Replica};
use super::kubernetes::Data;
use super::{HostId, World};

/// In all that a lying worker makes up.
pub const FORGERY: &str = "forged";
/// No check can see a fault that comes between it and the step that it guards. A check takes up to this long.
const CHECK_TO_STEP: Duration = Duration::from_secs(20);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Invariant {
    NoWriteIsLost,
    QuorumAndApiStay,
    OneEtcd,
    NothingIsDestroyedUnasked,
    NoKeyIsDropped,
    VersionSkew,
    WorkersDecideNothing,
    SuccessIsTrue,
    ThereIsAWayOut,
    /// Until an adoption is committed, RKE's components could take their parts back.
    RkeCanGoOn,
}

#[derive(Debug, Clone)]
pub struct Violation {
    pub invariant: Invariant,
    pub what: String,
}

/// What users have been promised.
#[derive(Clone, Default)]
pub struct Ledger {
    /// keelson's ID of the cluster that users have.
    pub cluster_id: Option<String>,
    /// The etcd that they were last served from.
    etcd_id: Option<u64>,
    earlier_etcd_id: Option<u64>,
    acknowledged: Vec<u64>,
    /// The etcd clusters that agreed restores have staged.
    agreed_etcd_ids: BTreeSet<u64>,
    /// Since the last change of version ended.
    newest_writer: Option<KubernetesVersion>,
    /// Its removal was agreed to, so nothing is owed.
    pub is_condemned: bool,
    /// Those that RKE's API servers read with, for as long as the way back is promised.
    pub rkes_keys: Option<Vec<String>>,
    pub last_fault: Option<Duration>,
    /// Of the command that runs now.
    pub command_began: Duration,
    pub control_planes_in_file: usize,
}

impl Ledger {
    pub fn is_established(&self) -> bool {
        self.etcd_id.is_some() && !self.is_condemned
    }

    pub fn acknowledge(&mut self, write: u64) {
        self.acknowledged.push(write);
    }

    pub fn note_version_settled(&mut self) {
        self.newest_writer = None;
    }

    fn first_missing_in(&self, data: &Data) -> Option<u64> {
        self.acknowledged.iter().copied().find(|write| data.writes.binary_search(write).is_err())
    }
}

/// What a call must not take away.
pub struct Vitals {
    has_quorum: bool,
    /// Of three voters or more, without those that keep crashing.
    has_quorum_to_keep: bool,
    has_api: bool,
    /// One that keeps crashing is no loss.
    has_lasting_api: bool,
    is_skewed: bool,
}

impl World {
    pub fn violate(&mut self, invariant: Invariant, what: String) {
        self.violation.get_or_insert(Violation { invariant, what });
    }

    pub fn agree(&mut self, consents: &[Consent]) {
        self.consents.extend_from_slice(consents);
        for consent in consents {
            self.ledger.is_condemned |= matches!(consent, Consent::DestroyCluster { .. });
            self.ledger.rkes_keys.take_if(|_| matches!(consent, Consent::CommitAdoption { .. }));
            if let Consent::RemoveNode { node } = consent
                && let Some(host) = HostId::named(node)
            {
                self.computer_mut(host).containers.values_mut().for_each(|it| it.is_outcast = true);
                // A restore tells the operator to leave out only a host that is lost.
                if self.may_stop_everything() && !self.computer(host).answers_operator() {
                    self.lose(host);
                }
            }
        }
        self.settle();
    }

    /// Whether the operator was told that etcd and the API would stop.
    fn may_stop_everything(&self) -> bool {
        let stops = |consent: &Consent| {
            matches!(consent, Consent::ReplaceData { .. } | Consent::RebuildQuorum | Consent::TakeBackRestore)
        };
        self.ledger.is_condemned || self.consents.iter().any(stops)
    }

    pub(super) fn check_data(&mut self) {
        if self.ledger.is_condemned {
            return;
        } else if let [one, other, ..] = &self.quorums[..] {
            let what = format!("{} and {} each lead an etcd cluster", one.leader, other.leader);
            return self.violate(Invariant::OneEtcd, what);
        }
        let servers: Vec<_> = self.serving_users().map(|it| (it.host, it.container.spec.clone())).collect();
        let Some((_, first)) = servers.first() else { return };
        let log = self.quorums[0].log.clone();
        if self.ledger.etcd_id.is_none() || self.ledger.agreed_etcd_ids.remove(&log.cluster_id) {
            self.ledger.earlier_etcd_id = self.ledger.etcd_id.replace(log.cluster_id);
            self.ledger.acknowledged.clone_from(&log.data.writes);
            self.ledger.cluster_id = first.labels.get(keelson_cluster::hosts::CLUSTER_LABEL).cloned();
        }
        if let Some(write) = self.ledger.first_missing_in(&log.data) {
            self.violate(Invariant::NoWriteIsLost, format!("the API serves data that lacks write {write}"));
        }
        self.check_rke_can_read(&log.data);
        for (host, server) in servers {
            self.ledger.newest_writer = self.ledger.newest_writer.max(Some(server.version));
            let is_known = |key: &str| server.encryption_keys.iter().any(|known| known == key);
            if let Some(key) = log.data.secrets.values().find(|key| !is_known(key)) {
                self.violate(
                    Invariant::NoKeyIsDropped,
                    format!("the API server on {host} cannot read key {key}"),
                );
            }
        }
    }

    /// Controllers call only their own host's API server. Any server may call a kubelet.
    fn is_skewed(&self) -> bool {
        let minor = |host, component| {
            let container = self.computer(host).running(component).filter(|it| !it.is_outcast);
            container.map(|it| it.spec.version.minor)
        };
        let servers = || self.hosts().filter_map(|host| minor(host, Component::ApiServer));
        let Some(oldest) = servers().min() else { return false };
        let has_newer_client = |host| {
            let own_server = minor(host, Component::ApiServer);
            let controllers =
                minor(host, Component::ControllerManager).max(minor(host, Component::Scheduler));
            minor(host, Component::Kubelet).max(minor(host, Component::Proxy)) > Some(oldest)
                || (own_server.is_some() && controllers > own_server)
        };
        servers().any(|server| server > oldest + 1) || self.hosts().any(has_newer_client)
    }

    pub fn vitals(&self) -> Vitals {
        let is_lasting =
            |host: &HostId| self.up(*host, Component::Etcd).is_some_and(|it| !it.spec.is_doomed());
        let is_worth_keeping = |quorum: &Quorum| {
            let lasting =
                quorum.hosts.iter().filter(|host| quorum.has_voter_on(**host) && is_lasting(host)).count();
            quorum.log.voters().count() > 2 && lasting * 2 > quorum.log.voters().count()
        };
        let awaits_lone_member = |host| {
            let servers = self.up(host, Component::ApiServer).map(|it| it.spec.etcd_servers.as_slice());
            matches!(servers, Some([lone]) if self.up(*lone, Component::Etcd).is_none())
        };
        Vitals {
            has_quorum: !self.quorums.is_empty(),
            has_quorum_to_keep: self.quorums.iter().any(is_worth_keeping),
            has_api: self.serving().next().is_some() || self.hosts().any(awaits_lone_member),
            has_lasting_api: self.serving().any(|it| !it.container.spec.is_doomed()),
            is_skewed: self.is_skewed(),
        }
    }

    fn is_fault_fresh(&self) -> bool {
        self.ledger
            .last_fault
            .is_some_and(|at| at > self.ledger.command_began && self.elapsed < at + CHECK_TO_STEP)
    }

    pub(super) fn check_absence(&mut self, before: &Vitals, host: HostId) {
        let has_lost_service = (before.has_quorum && self.quorums.is_empty())
            || (before.has_lasting_api && self.serving().next().is_none());
        if has_lost_service && !self.is_fault_fresh() {
            self.violate(
                Invariant::QuorumAndApiStay,
                format!("the cluster does not work while {host} reboots"),
            );
        }
    }

    /// After a call of the engine's. One or two members cannot restart without a pause, and nor can a lone API server.
    pub fn check_call(&mut self, before: &Vitals, call: impl Fn() -> String) {
        let after = self.vitals();
        if !self.ledger.is_established() || self.is_fault_fresh() {
            return;
        }
        if after.is_skewed && !before.is_skewed {
            self.violate(
                Invariant::VersionSkew,
                format!("after \"{}\", a client is newer than an API server", call()),
            );
        }
        if self.may_stop_everything() {
            return;
        }
        if before.has_quorum_to_keep && !after.has_quorum {
            self.violate(Invariant::QuorumAndApiStay, format!("\"{}\" cost etcd its quorum", call()));
        }
        if before.has_lasting_api
            && !after.has_api
            && after.has_quorum
            && self.ledger.control_planes_in_file > 1
        {
            self.violate(
                Invariant::QuorumAndApiStay,
                format!("\"{}\" left no API server that works", call()),
            );
        }
    }

    /// `removed` has just been taken off the host's disk.
    pub fn check_removal(&mut self, host: HostId, removed: &Disk) {
        let kept = || {
            self.computers
                .iter()
                .flat_map(|it| it.disk.replicas().chain(it.unmounted.iter().flat_map(Disk::replicas)))
        };
        let is_sound = |replica: &&Replica| replica.damage != Some(Damage::Corrupt);
        let is_only_in = |write: &u64, replica: &Replica| {
            replica.log.data.writes.contains(write)
                && !kept().filter(is_sound).any(|it| it.log.data.writes.contains(write))
        };
        let is_served = |replica: &&Replica| Some(replica.log.cluster_id) == self.ledger.etcd_id;
        let mut replicas = removed.replicas().filter(is_sound).filter(is_served);
        let is_last =
            replicas.any(|replica| self.ledger.acknowledged.last().is_some_and(|it| is_only_in(it, replica)));
        if is_last && !self.ledger.is_condemned {
            self.violate(Invariant::NoWriteIsLost, format!("the last copy of a write was deleted on {host}"));
        }
    }

    /// `what` is done to the host, or to its Node.
    pub fn check_named(&mut self, node: &str, what: &str, is_named: impl Fn(&Consent) -> bool) {
        let covers = |consent: &Consent| match consent {
            Consent::RemoveNode { node: named } => named == node,
            Consent::DestroyCluster { nodes, .. } => nodes.iter().any(|named| named == node),
            other => is_named(other),
        };
        if !self.consents.iter().any(covers) {
            self.violate(
                Invariant::NothingIsDestroyedUnasked,
                format!("{what} {node}, and no consent named that"),
            );
        }
    }

    /// Before a container is deleted.
    pub fn check_way_back(&mut self, host: HostId, name: &str) {
        if self.ledger.rkes_keys.is_some()
            && self.computer(host).containers.get(name).is_some_and(|it| it.spec.is_rkes)
        {
            self.violate(
                Invariant::RkeCanGoOn,
                format!("RKE's {name} was deleted on {host} before the commit"),
            );
        }
        let containers = &self.computer(host).containers;
        let Some(previous) = containers.get(name).filter(|it| name == it.spec.component.previous_name())
        else {
            return;
        };
        let successor = containers.get(&previous.spec.component.container_name());
        if !previous.spec.is_doomed()
            && !previous.is_outcast
            && successor.is_some_and(|it| it.spec.is_doomed())
            && !self.may_stop_everything()
        {
            let what = format!("{name} was deleted on {host}, and its successor does not stay up");
            self.violate(Invariant::NothingIsDestroyedUnasked, what);
        }
    }

    pub fn check_written(&mut self, host: HostId, path: &str, bytes: &[u8]) {
        if path.contains(FORGERY) || std::str::from_utf8(bytes).is_ok_and(|text| text.contains(FORGERY)) {
            self.violate(
                Invariant::WorkersDecideNothing,
                format!("what a worker made up was written to {path} on {host}"),
            );
        }
    }

    /// `survivors` are the members' hosts that the command has reached.
    pub fn check_staged(&mut self, etcd_id: u64, data: &Data, survivors: &[HostId]) {
        if data.is_forged {
            self.violate(
                Invariant::WorkersDecideNothing,
                "etcd is given data that a worker made up".to_owned(),
            );
        }
        if self.consents.iter().any(|consent| matches!(consent, Consent::ReplaceData { .. })) {
            self.ledger.agreed_etcd_ids.insert(etcd_id);
        }
        let replicas = survivors.iter().filter_map(|host| self.computer(*host).disk.replica());
        let mut usable =
            replicas.filter(|it| it.damage.is_none() && Some(it.log.cluster_id) == self.ledger.etcd_id);
        let holds_more = |replica: &Replica| replica.log.data.writes.last() > data.writes.last();
        let is_restored = |host: &HostId| {
            self.computer(*host)
                .disk
                .replica()
                .is_some_and(|it| self.ledger.agreed_etcd_ids.contains(&it.log.cluster_id))
        };
        if self.consents.contains(&Consent::RebuildQuorum)
            && usable.any(holds_more)
            && !survivors.iter().any(is_restored)
        {
            self.violate(
                Invariant::NoWriteIsLost,
                "the rebuilt etcd lacks a write that a survivor has".to_owned(),
            );
        }
    }

    /// An API server that was away during a swap may serve its data before that is taken back, as was agreed.
    pub fn note_data_moved(&mut self, host: HostId) {
        let in_place = self.computer(host).disk.replica().map(|replica| replica.log.cluster_id);
        if in_place != self.ledger.etcd_id
            && in_place == self.ledger.earlier_etcd_id
            && self.may_stop_everything()
        {
            self.ledger.agreed_etcd_ids.extend(in_place);
        }
    }

    pub fn check_snapshot_before_upgrade(&mut self, version: KubernetesVersion) {
        if let Some(writer) = self.ledger.newest_writer.filter(|writer| writer.minor > version.minor) {
            self.violate(
                Invariant::VersionSkew,
                format!("the snapshot of {version} holds writes of {writer}"),
            );
        }
    }
}
