//! The hosts are the record: reading, locking and writing the state on them.

use keelson_core::{Code, Events, Failure, Finding};
use keelson_host::{Host, Lock, Probe};
use keelson_plan::State;
use keelson_plan::state::holds_state;

use super::ownership::{self, Claim, FOREIGN_FILES, Holding};
use super::{Access, Machine, Site};
use crate::{all_ok, containers, each, files};

const STATE: &str = "state/state.json";
const FACTS: &str = "state/facts.json";

impl Machine {
    /// This host's copy of the state. The outer error is the host's, the inner the copy's.
    pub(crate) async fn read_state(&self) -> Result<Option<Result<State, Finding>>, Finding> {
        let bytes = self.probe.read(&self.path(STATE)).await?;
        Ok(bytes.map(|bytes| State::parse(&bytes).map_err(|finding| finding.host(self.name()))))
    }

    async fn foreign_files(&self) -> Result<Vec<&'static str>, Finding> {
        let look = async |path: &'static str| Ok(self.probe.exists(path).await?.then_some(path));
        let found = futures::future::try_join_all(FOREIGN_FILES.map(|(path, ..)| look(path))).await;
        found.map(|paths| paths.into_iter().flatten().collect())
    }
}

impl Site {
    async fn holding(&self, machine: &Machine) -> Result<Holding, Finding> {
        let (copy, containers, foreign_files) =
            tokio::try_join!(machine.read_state(), containers::list(&machine.host), machine.foreign_files())?;
        let (state, unreadable) = match copy.transpose() {
            Ok(state) => (state, None),
            Err(finding) => (None, Some(finding)),
        };
        Ok(Holding {
            node: machine.name().to_owned(),
            is_local: machine.host.is_local(),
            should_hold: holds_state(&machine.node.roles),
            changed_host_keys: state.iter().flat_map(|it| self.dialer.changed_hosts(&it.host_keys)).collect(),
            state,
            unreadable,
            containers,
            foreign_files,
        })
    }

    /// In the order of their names, so that of two runs one gets them all.
    pub(super) async fn lock(&self, access: Access) -> Result<(), Finding> {
        let command = match access {
            Access::Read | Access::Restore { dry_run: true } => return Ok(()),
            Access::Restore { dry_run: false } => "snapshot restore",
            Access::Change(command) => command,
            Access::Remove => "remove",
        };
        let here = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let holder = format!("`keelson {command}` on {}, started {:.0}", here.trim(), jiff::Timestamp::now());
        for machine in self.machines.values().filter(|machine| holds_state(&machine.node.roles)) {
            if let Lock::Busy { holder } = machine.probe.lock(&holder).await? {
                return Err(Finding::error(Code::ClusterLocked, "another run is changing this cluster")
                    .host(machine.name())
                    .evidence(format!("the lock is held by {holder}"))
                    .remedy("Wait for that run, or end it: its lock goes with its connection."));
            }
        }
        Ok(())
    }

    pub(super) async fn read_state(&mut self, access: Access) -> Result<Option<State>, Failure> {
        let look = async |machine: &Machine| (machine.node.clone(), self.holding(machine).await);
        let mut found = Vec::new();
        for (node, holding) in each(self.machines.values().map(look)).await {
            match holding {
                Err(why) if !holds_state(&node.roles) => self.leave_out(&node.name, why),
                holding => found.push(holding),
            }
        }
        let mut holdings = all_ok(found)?;
        holdings.sort_by(|a, b| a.node.cmp(&b.node));
        let writes = matches!(access, Access::Change(_) | Access::Restore { dry_run: false });
        if let Some(finding) = holdings.iter().find_map(Holding::being_erased).filter(|_| writes) {
            return Err(finding.into());
        }
        let is_restore = matches!(access, Access::Restore { .. });
        let claim = Claim {
            cluster_name: &self.cluster.name,
            takes_orphans: is_restore || (matches!(access, Access::Remove) && self.unreachable.is_empty()),
            mac_key: files::read_recovery_key(&self.path)?.map(|key| key.mac_key()),
            holders: self.cluster.nodes.iter().filter(|node| holds_state(&node.roles)).count(),
        };
        let ours = ownership::judge(&holdings, &claim).map_err(|refusals| {
            // What would show the hosts to be ours may be on one that did not answer, or whose key has changed.
            let doubting = holdings.iter().find(|it| it.should_hold && !it.changed_host_keys.is_empty());
            let recorded = doubting.and_then(|holding| holding.state.as_ref());
            let changed_keys = recorded.map(|state| self.dialer.review_host_keys(&state.host_keys));
            [self.missing_hosts(), changed_keys.unwrap_or_default(), refusals].concat()
        })?;
        if ours.is_none() {
            let labelled =
                holdings.iter().filter_map(|it| Some((it.node.clone(), it.cluster_id()?.to_owned())));
            self.orphans = labelled.collect();
        }
        holdings.into_iter().filter_map(|holding| holding.unreadable).for_each(|why| self.events.warn(why));
        Ok(ours)
    }

    /// Refuses hosts that run a cluster whose state is gone, unless `state` is that cluster's.
    pub(crate) fn check_orphans_are_of(&self, state: Option<&State>) -> Result<(), Failure> {
        let foreign =
            self.orphans.iter().filter(|(_, id)| state.is_none_or(|state| state.cluster_id != **id));
        let refusals: Vec<_> = foreign.map(|(node, id)| ownership::other_cluster(node, None, id)).collect();
        if refusals.is_empty() { Ok(()) } else { Err(refusals.into()) }
    }

    /// Takes a newer state from a holder that left the file, and leaves alone a host that is now someone else's.
    pub(super) async fn admit_departed(&mut self, state: &mut State) {
        let departed = self.machines.values().filter(|machine| self.cluster.node(machine.name()).is_none());
        let look = async |machine: &Machine| (machine.name().to_owned(), self.holding(machine).await);
        let changed_keys = self.dialer.changed_hosts(&state.host_keys);
        for (name, found) in each(departed.map(look)).await {
            let is_believed = state.is_holder(&name) && !changed_keys.contains(&name);
            match found {
                Ok(holding) if holding.cluster_id().is_some_and(|id| id != state.cluster_id) => {
                    let finding =
                        Finding::warning(Code::HostNotCleaned, "this host now belongs to another cluster");
                    self.leave_out(
                        &name,
                        finding.host(&name).evidence("it is left as it is").remedy("Nothing."),
                    );
                }
                Ok(Holding { state: Some(newer), .. })
                    if is_believed && newer.generation > state.generation =>
                {
                    *state = newer
                }
                Ok(_) => {}
                Err(finding) => self.leave_out(&name, finding),
            }
        }
    }

    /// Refuses unless enough hosts answered for their state to be the newest, and for ours to be found again.
    ///
    /// That is a majority of the hosts that will hold it, and half of those that did: so one of two can be removed.
    pub(crate) fn check_majority(&self) -> Result<(), Failure> {
        let wanted: Vec<_> = self
            .cluster
            .nodes
            .iter()
            .filter(|node| holds_state(&node.roles))
            .map(|node| node.name.clone())
            .collect();
        let answered =
            |names: &[String]| names.iter().filter(|name| self.machines.contains_key(*name)).count();
        let recorded = &self.recorded_holders;
        let (enough, evidence) = match self.state() {
            None => (
                answered(&wanted) == wanted.len(),
                "no host that answered holds a cluster, and one that did not answer may".to_owned(),
            ),
            Some(_) => (
                answered(&wanted) * 2 > wanted.len() && answered(recorded) * 2 >= recorded.len(),
                format!(
                    "{} of the {} in the file answered, and {} of the {} on record",
                    answered(&wanted),
                    wanted.len(),
                    answered(recorded),
                    recorded.len()
                ),
            ),
        };
        if enough {
            return Ok(());
        }
        let finding = Finding::error(
            Code::TooFewHosts,
            "too few etcd and control-plane hosts answered, so nothing was changed",
        )
        .evidence(evidence)
        .remedy(
            "Bring them back. If they are lost, see `keelson etcd recover` and `keelson snapshot restore`.",
        );
        Err(self.unreachable.values().cloned().chain([finding]).collect::<Vec<_>>().into())
    }

    /// Writes the adopted state to every host that holds it and answered.
    pub async fn write_state(&self) -> Result<(), Failure> {
        self.store(self.standing()?).await
    }

    /// The hosts on record get it before the newcomers, whose copies are believed only once those name them. And
    /// before that, a newcomer loses any copy that it had, which would be believed too.
    pub(crate) async fn store(&self, state: &State) -> Result<(), Failure> {
        let stored = self.stored_state();
        let holds = |machine: &&Machine| {
            self.cluster.node(machine.name()).is_some_and(|node| holds_state(&node.roles))
        };
        let is_on_record = |machine: &&Machine| stored.as_ref().is_none_or(|it| it.is_holder(machine.name()));
        let (on_record, newcomers): (Vec<_>, Vec<_>) =
            self.machines.values().filter(holds).partition(is_on_record);
        let clear = async |machine: &&Machine| machine.probe.remove(&machine.path(STATE)).await;
        all_ok(each(newcomers.iter().map(clear)).await)?;
        crate::images::clear_newcomers(self).await?;
        for machines in [on_record, newcomers] {
            write(machines, state).await?;
        }
        self.note_stored(Some(state.clone()));
        Ok(())
    }

    /// Only to the hosts that hold the state already, for a command that does not follow the file's roles.
    pub(crate) async fn store_on_holders(&self, state: &State) -> Result<(), Failure> {
        write(self.holders().collect(), state).await?;
        self.note_stored(Some(state.clone()));
        Ok(())
    }
}

async fn write(machines: Vec<&Machine>, state: &State) -> Result<(), Failure> {
    let (bytes, facts) = (state.to_bytes(), state.facts());
    let write = async |machine: &Machine| {
        machine.probe.write(&machine.path(FACTS), &facts).await?;
        machine.probe.write(&machine.path(STATE), &bytes).await
    };
    all_ok(each(machines.into_iter().map(write)).await).map(drop)
}

/// The state on the host that this runs on, found without a cluster file.
pub async fn local_state(socket: &str, events: &Events) -> Result<State, Finding> {
    let host = Host::local(socket).await?;
    let absent = || {
        Finding::error(Code::NoCluster, "this host holds no cluster state")
            .host(host.name())
            .evidence("it runs neither keelson's etcd nor its API server")
            .remedy("Run this on an etcd or control-plane host, or name a snapshot.")
    };
    let data_dir = containers::data_dir(&host).await?.ok_or_else(absent)?;
    let seed = crate::images::Images::new(Vec::new(), &[])?.seed(&host, events).await?;
    let probe = Probe::start(&host, &seed).await?;
    let bytes = probe.read(&format!("{data_dir}/{STATE}")).await;
    probe.close().await;
    State::parse(&bytes?.ok_or_else(absent)?)
}
