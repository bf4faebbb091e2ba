//! The hosts are the record: locking them, and reading the state on them.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use keelson_core::node::{API_PORT, AgentConfig};
use keelson_core::{Code, Failure, Finding};
use keelson_host::Lock;
use keelson_host::protocol::{Outcome, Target};
use keelson_plan::state::{Recorded, RecordedNode, check_majority, holds_state};
use keelson_plan::{AGENT_FILE, Component, State};

use super::ownership::{self, Claim, FOREIGN_FILES, Holding};
use super::{Access, Fleet, Machine};
use crate::hosts::{Host, Hosts};
use crate::{all_ok, each};

pub const STATE: &str = "state/state.json";
pub const FACTS: &str = "state/facts.json";
/// The highest generation that a run has set out to write, in decimal.
pub const RESERVED: &str = "state/reserved";
/// Addon manifests from bundles. They may hold Secrets and are applied as an administrator, so no worker keeps or
/// gives them.
pub const MANIFESTS: &str = "state/addon-manifests";

impl<H: Hosts> Machine<H> {
    /// This host's copy of the state. The outer error is the host's, the inner the copy's.
    pub(crate) async fn read_state(&self) -> Result<Option<Result<State, Finding>>, Finding> {
        let bytes = self.host.read(&self.path(STATE)).await?;
        Ok(bytes.map(|bytes| State::parse(&bytes).map_err(|finding| finding.host(self.name()))))
    }

    async fn foreign_files(&self) -> Result<Vec<&'static str>, Finding> {
        let look = async |path: &'static str| Ok(self.host.exists(path).await?.then_some(path));
        let found = futures::future::try_join_all(FOREIGN_FILES.map(|(path, ..)| look(path))).await;
        found.map(|paths| paths.into_iter().flatten().collect())
    }
}

impl<H: Hosts> Fleet<H> {
    async fn holding(&self, machine: &Machine<H>) -> Result<Holding, Finding> {
        let reserved = machine.path(RESERVED);
        let (copy, reserved, containers, foreign_files) = tokio::try_join!(
            machine.read_state(),
            machine.host.read(&reserved),
            machine.host.containers(),
            machine.foreign_files()
        )?;
        let (state, unreadable) = match copy.transpose() {
            Ok(state) => (state, None),
            Err(finding) => (None, Some(finding)),
        };
        Ok(Holding {
            node: machine.name().to_owned(),
            is_local: machine.host.is_local(),
            should_hold: holds_state(&machine.node.roles),
            changed_host_keys: state.iter().flat_map(|it| self.hosts.changed_hosts(&it.host_keys)).collect(),
            state,
            reserved: reserved
                .and_then(|bytes| String::from_utf8(bytes).ok()?.trim().parse::<u32>().ok())
                .map_or(0, u64::from),
            unreadable,
            containers,
            foreign_files,
        })
    }

    /// In the order of their names, so that of two runs one gets them all.
    pub(super) async fn lock(&self, access: Access) -> Result<(), Finding> {
        let command = match access {
            Access::Read
            | Access::Preview
            | Access::Adopt { dry_run: true }
            | Access::Restore { dry_run: true }
            | Access::Remove { dry_run: true } => {
                return Ok(());
            }
            Access::Restore { dry_run: false } => "snapshot restore",
            Access::Adopt { dry_run: false } => "adopt",
            Access::Change(command) => command,
            Access::Remove { dry_run: false } => "remove",
        };
        let here = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let holder = format!("`keelson {command}` on {}, started {:.0}", here.trim(), self.hosts.now());
        for machine in self.machines.values().filter(|machine| holds_state(&machine.node.roles)) {
            if let Lock::Busy { holder } = machine.host.lock(&holder).await? {
                return Err(Finding::error(Code::ClusterLocked, "another run is changing this cluster")
                    .host(machine.name())
                    .evidence(format!("the lock is held by {holder}"))
                    .remedy("Wait for that run, or end it: its lock goes with its connection."));
            }
        }
        Ok(())
    }

    pub(super) async fn read_state(
        &mut self,
        access: Access,
    ) -> Result<(Option<State>, Vec<Holding>), Failure> {
        let look = async |machine: &Machine<H>| (machine.node.clone(), self.holding(machine).await);
        let mut found = Vec::new();
        for (node, holding) in each(self.machines.values().map(look)).await {
            match holding {
                Err(why) if !holds_state(&node.roles) => self.leave_out(&node.name, why),
                holding => found.push(holding),
            }
        }
        let mut holdings = all_ok(found)?;
        holdings.sort_by(|a, b| a.node.cmp(&b.node));
        let would_write = !matches!(access, Access::Read | Access::Remove { .. });
        if let Some(finding) = holdings.iter().find_map(Holding::being_erased).filter(|_| would_write) {
            return Err(finding.into());
        }
        let is_restore = matches!(access, Access::Restore { .. });
        let claim = Claim {
            cluster_name: &self.cluster.name,
            takes_rke: matches!(access, Access::Adopt { .. }),
            takes_orphans: is_restore
                || (matches!(access, Access::Remove { .. }) && self.unreachable.is_empty()),
            mac_key: self.hosts.recovery()?.map(|recovery| recovery.mac_key),
            holders: self.cluster.nodes.iter().filter(|node| holds_state(&node.roles)).count(),
        };
        let ours = ownership::judge(&holdings, &claim).map_err(|refusals| {
            // What would show the hosts to be ours may be on one that did not answer, or whose key has changed.
            let doubting = holdings.iter().find(|it| it.should_hold && !it.changed_host_keys.is_empty());
            let recorded = doubting.and_then(|holding| holding.state.as_ref());
            let changed_keys = recorded.map(|state| self.hosts.review_host_keys(&state.host_keys));
            [self.missing_hosts(), changed_keys.unwrap_or_default(), refusals].concat()
        })?;
        if ours.is_none() {
            let labelled =
                holdings.iter().filter_map(|it| Some((it.node.clone(), it.cluster_id()?.to_owned())));
            self.orphans = labelled.collect();
        }
        holdings
            .iter()
            .filter_map(|holding| holding.unreadable.clone())
            .for_each(|why| self.events.warn(why));
        Ok((ours, holdings))
    }

    /// Refuses hosts that run a cluster whose state is gone, unless `state` is that cluster's.
    pub(crate) fn check_orphans_are_of(&self, state: Option<&State>) -> Result<(), Failure> {
        let foreign =
            self.orphans.iter().filter(|(_, id)| state.is_none_or(|state| state.cluster_id != **id));
        let refusals: Vec<_> = foreign.map(|(node, id)| ownership::other_cluster(node, None, id)).collect();
        if refusals.is_empty() { Ok(()) } else { Err(refusals.into()) }
    }

    /// With hosts that run a cluster whose state they have lost, refuses if a holder that the file leaves out still runs
    /// it. That one would go on as a cluster of its own. Hosts that never were that cluster's look at none of its own.
    /// What answers at such an address is sent no secret and can only cause a refusal, so its host key does not matter.
    pub(crate) async fn check_no_holder_is_left_out(&self, state: &State) -> Result<(), Failure> {
        let left_out = state.nodes.iter().filter(|(name, _)| {
            !self.orphans.is_empty() && state.is_holder(name) && self.cluster.node(name).is_none()
        });
        let holds_it = async |(name, recorded): (&String, &RecordedNode)| {
            let host =
                self.hosts.connect(&self.departed_node(name, recorded), &self.events.on(name)).await.ok()?;
            let containers = host.containers().await;
            host.close(false).await;
            let refuse = |message: &str, evidence: String| {
                Finding::error(Code::RestoreNeedsMembers, message).host(name).evidence(evidence).remedy(
                    "Put it back in the file, and run `keelson up`, which gives the other hosts its state if it has one.",
                )
            };
            match containers {
                Ok(listed) => listed.iter().any(|it| it.cluster() == Some(&state.cluster_id)).then(|| {
                    let evidence = format!("{} has its containers", recorded.address);
                    refuse("a host that the file leaves out still holds this cluster", evidence)
                }),
                Err(why) => {
                    Some(refuse("a host that the file leaves out may still hold this cluster", why.message))
                }
            }
        };
        let mut refusals: Vec<_> = each(left_out.map(holds_it)).await.into_iter().flatten().collect();
        if refusals.is_empty() {
            let orphans = self.orphans.keys().filter_map(|node| self.machines.get(node));
            refusals.extend(each(orphans.map(|it| self.served_from_outside(it))).await.into_iter().flatten());
        }
        if refusals.is_empty() { Ok(()) } else { Err(refusals.into()) }
    }

    /// A control plane that joined after the snapshot is on no record but the agent's, on a worker.
    async fn served_from_outside(&self, machine: &Machine<H>) -> Option<Finding> {
        let agent = machine.status(Component::Agent).await.ok()??;
        let path = format!("{}/{}/{AGENT_FILE}", machine.files_dir(Component::Agent), agent.hash());
        let config: AgentConfig = serde_json::from_slice(&machine.host.read(&path).await.ok()??).ok()?;
        let is_listed = |server: &Ipv4Addr| self.addresses.values().any(|address| address == server);
        let servers = Vec::from_iter(config.proxy_to.into_iter().filter(|server| !is_listed(server)));
        let targets = servers.iter().map(|server| Target::Tcp(SocketAddrV4::new(*server, API_PORT)));
        let outcomes = machine.host.reach(targets.collect(), Duration::from_secs(2)).await.ok()?;
        let (server, _) = servers.iter().zip(outcomes).find(|(_, outcome)| *outcome == Outcome::Open)?;
        let message = "a control plane that the file leaves out still serves this host";
        Some(Finding::error(Code::RestoreNeedsMembers, message).host(machine.name()).evidence(format!("{server} answers on port {API_PORT}")).remedy(
            "The file may be out of date. Add that address to it as a control plane, and run `keelson up`. If that cluster is to go, remove it first.",
        ))
    }

    /// Takes a newer state from a holder that left the file, and leaves alone a host that is now someone else's.
    pub(super) async fn admit_departed(&mut self, state: &mut State) -> Vec<Holding> {
        let mut admitted = Vec::new();
        let departed = self.machines.values().filter(|machine| self.cluster.node(machine.name()).is_none());
        let look = async |machine: &Machine<H>| (machine.name().to_owned(), self.holding(machine).await);
        let changed_keys = self.hosts.changed_hosts(&state.host_keys);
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
                Ok(holding) => {
                    let newer =
                        holding.state.as_ref().filter(|it| is_believed && it.generation > state.generation);
                    newer.into_iter().for_each(|newer| state.clone_from(newer));
                    admitted.push(holding);
                }
                Err(finding) => self.leave_out(&name, finding),
            }
        }
        admitted
    }

    /// Refuses unless enough hosts answered for their state to be the newest, and for ours to be found again.
    pub(crate) fn check_majority(&self) -> Result<(), Failure> {
        self.check_majority_of(self.state().map(|state| Vec::from_iter(state.holders())).as_deref())
    }

    /// The same, where these take the place of the holders on record.
    pub(crate) fn check_majority_of(&self, holders: Option<&[&str]>) -> Result<(), Failure> {
        let checked = check_majority(&self.cluster, holders, |name| self.machines.contains_key(name));
        checked.map_err(|refusal| Vec::from_iter(self.unreachable.values().cloned().chain([refusal])).into())
    }
}

/// `state` is the copy that is believed. Only its holders count for the rest.
pub(super) fn recorded(state: Option<State>, holdings: &[Holding]) -> Recorded {
    let is_holder = |it: &&Holding| state.as_ref().map_or(it.should_hold, |state| state.is_holder(&it.node));
    let holders = || holdings.iter().filter(is_holder);
    let copies = holders().filter(|holding| holding.state == state).count();
    Recorded {
        reserved: holders().map(|holding| holding.reserved).max().unwrap_or(0),
        is_on_majority: state.as_ref().is_some_and(|state| copies * 2 > state.holders().count()),
        state,
    }
}
