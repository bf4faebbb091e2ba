//! The planner. Create, join, remove, upgrade and repair are all one function of wanted and seen.

mod adoption_step;
mod etcd_version;
mod maintenance_step;
mod membership;
mod roll;
mod startup;
mod step;
mod swap_step;

use std::collections::BTreeMap;

pub use adoption_step::AdoptionStep;
use keelson_core::{Code, Consent, Finding};
use keelson_spec::Role;
pub use maintenance_step::MaintenanceStep;
pub use step::Step;
pub use swap_step::SwapStep;

use crate::state::holds_state;
use crate::{Component, HostSeen, Seen, VersionChange, Wanted, WantedNode};

/// A step, and the earlier tasks that it waits for, by index.
#[derive(Debug, Clone, PartialEq)]
pub struct Task {
    /// `None` only gathers other tasks, which keeps the number of edges linear in the hosts.
    pub step: Option<Step>,
    /// All of these must succeed.
    pub after: Vec<usize>,
    /// And one of these, unless there are none.
    pub after_any: Vec<usize>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan {
    pub tasks: Vec<Task>,
    pub consents: Vec<Consent>,
    /// Changes that are not safe now. The tasks are what is safe without them.
    pub held_back: Vec<Finding>,
}

impl Plan {
    /// Each step after the one before.
    pub fn in_order(steps: impl IntoIterator<Item = Step>) -> Self {
        Self::in_stages(steps.into_iter().map(|step| vec![step]))
    }

    /// The steps of a stage at once, and after all of the stage before.
    pub fn in_stages(stages: impl IntoIterator<Item = Vec<Step>>) -> Self {
        let mut tasks: Vec<Task> = Vec::new();
        for stage in stages {
            let (first, after) = (tasks.len(), Vec::from_iter(tasks.len().checked_sub(1)));
            let task = |step| Task { step: Some(step), after: after.clone(), after_any: Vec::new() };
            tasks.extend(stage.into_iter().map(task));
            if tasks.len() > first + 1 {
                tasks.push(Task { step: None, after: (first..tasks.len()).collect(), after_any: Vec::new() });
            }
        }
        Self { tasks, ..Self::default() }
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.tasks.iter().filter_map(|task| task.step.as_ref())
    }

    pub fn is_empty(&self) -> bool {
        self.steps().next().is_none()
    }
}

type Id = usize;

/// How a container stands to the one that is wanted.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Gap {
    None,
    /// It is absent or does not work, so there is nothing to lose by starting the wanted one.
    Start,
    /// Another one works, and is taken down with care.
    Replace,
}

struct Planner<'a> {
    wanted: &'a Wanted,
    seen: &'a Seen,
    plan: Plan,
    /// For each host that is wanted and answered: what must be done before anything starts there.
    prepared: BTreeMap<&'a str, Vec<Id>>,
    /// The tasks that start or replace a component, by node.
    started: BTreeMap<(&'a str, Component), Id>,
    /// The tasks that mark a Node. Each may restart that node's kubelet.
    marked: BTreeMap<&'a str, Id>,
    /// The snapshot before a change of version. Every task that is added after it waits for it.
    snapshot: Option<Id>,
    /// Writes the state, which may be the first to say that etcd is established.
    state_written: Option<Id>,
}

/// The steps that make the hosts match. It may take several plans: what depends on etcd's members
/// is left for a plan that can see them.
pub fn plan(wanted: &Wanted, seen: &Seen) -> Result<Plan, Finding> {
    seen.etcd.check_known()?;
    let consents = wanted.leaving.iter().map(|node| Consent::RemoveNode { node: node.clone() }).collect();
    let mut planner = Planner {
        wanted,
        seen,
        plan: Plan { consents, ..Plan::default() },
        prepared: BTreeMap::new(),
        started: BTreeMap::new(),
        marked: BTreeMap::new(),
        snapshot: None,
        state_written: None,
    };
    planner.check_upgrade()?;
    planner.prepare_hosts()?;
    let etcd = planner.form_etcd()?;
    if planner.must_see_api_servers_first() || planner.clear_way_for_older_api_server(&etcd) {
        return Ok(planner.plan);
    }
    let api = planner.start_api_servers(&etcd);
    if !planner.has_older_api_server() {
        planner.start_nodes(&api, None);
    }
    let settled = seen.etcd.members().and_then(|_| planner.roll(&etcd, &api));
    let serving = api.serving;
    let settled = settled.map(|rolled| {
        let removed = planner.remove_members(&etcd, rolled);
        planner.retire(removed, &serving)
    });
    planner.apply_addons(&serving, settled);
    planner.plan.consents.extend(seen.api.iter().flat_map(|api| api.addon_consents.clone()));
    match planner.plan.held_back.first() {
        // Half a removal would drain and shut out a node that then has to stay.
        Some(risk) if !wanted.leaving.is_empty() => Err(risk.clone()),
        _ => Ok(planner.plan),
    }
}

impl<'a> Planner<'a> {
    fn add(&mut self, step: Step, after: impl IntoIterator<Item = Id>, after_any: &[Id]) -> Id {
        self.plan.tasks.push(Task {
            step: Some(step),
            after: after.into_iter().chain(self.snapshot).collect(),
            after_any: after_any.to_vec(),
        });
        self.plan.tasks.len() - 1
    }

    fn gather(&mut self, after: impl IntoIterator<Item = Id>) -> Id {
        self.plan.tasks.push(Task { step: None, after: Vec::from_iter(after), after_any: Vec::new() });
        self.plan.tasks.len() - 1
    }

    /// The hosts that are wanted and answered.
    fn hosts(&self) -> impl Iterator<Item = (&'a str, &'a WantedNode, &'a HostSeen)> + use<'a> {
        let seen = self.seen;
        self.wanted.nodes.iter().filter_map(|(name, node)| Some((name.as_str(), node, seen.hosts.get(name)?)))
    }

    fn hosts_with(
        &self,
        role: Role,
    ) -> impl Iterator<Item = (&'a str, &'a WantedNode, &'a HostSeen)> + use<'a> {
        self.hosts().filter(move |(_, node, _)| node.roles.contains(&role))
    }

    fn prepared(&self, node: &str) -> Vec<Id> {
        self.prepared.get(node).cloned().unwrap_or_default()
    }

    fn starting_kubelets(&self) -> Vec<Id> {
        self.started
            .iter()
            .filter(|((node, component), _)| {
                *component == Component::Kubelet && self.gap(node, *component) == Gap::Start
            })
            .map(|(_, id)| *id)
            .collect()
    }

    fn works(&self, name: &str, component: Component) -> bool {
        self.seen.hosts.get(name).and_then(|host| host.containers.get(&component)).is_some_and(|it| it.works)
    }

    fn gap(&self, name: &str, component: Component) -> Gap {
        let wanted = self.wanted.nodes.get(name).and_then(|node| node.containers.get(&component));
        let Some((wanted, host)) = wanted.zip(self.seen.hosts.get(name)) else { return Gap::None };
        match host.containers.get(&component) {
            // A roll may need the API, so the only server cannot wait for one.
            Some(_) if component == Component::ApiServer && self.seen.api.is_none() => Gap::Start,
            Some(seen) if seen.unsettled && self.seen.etcd.members().is_some() => Gap::Replace,
            Some(seen) if seen.works && seen.hash == wanted.hash() => Gap::None,
            Some(seen) if seen.works => Gap::Replace,
            _ => Gap::Start,
        }
    }

    /// Without quorum no API server works, and each would get its new settings at once. But they come back with etcd,
    /// and then they can be replaced in turn.
    fn must_see_api_servers_first(&self) -> bool {
        let is_stale = |(_, node, host): (&str, &WantedNode, &HostSeen)| {
            let both =
                host.containers.get(&Component::ApiServer).zip(node.containers.get(&Component::ApiServer));
            both.is_some_and(|(seen, wanted)| seen.hash != wanted.hash())
        };
        self.wanted.established && self.seen.etcd.members().is_none() && self.hosts().any(is_stale)
    }

    /// A kubelet must never be newer than an API server, so none may be left behind.
    fn check_upgrade(&self) -> Result<(), Finding> {
        let mut holders = self.wanted.nodes.iter().filter(|(_, node)| holds_state(&node.roles));
        let changes_version = self.wanted.version_change.is_some();
        match holders.find(|(name, _)| changes_version && !self.seen.hosts.contains_key(*name)) {
            Some((name, _)) => Err(Finding::error(
                Code::UpgradeNeedsHost,
                "an upgrade needs every etcd and control-plane host",
            )
            .host(name)
            .evidence("this one did not answer")
            .remedy("Bring it back, or take it out of the file.")),
            None => Ok(()),
        }
    }

    /// Whether an upgrade has yet to reach an API server. Until it has, no client of theirs may be the new version.
    fn has_older_api_server(&self) -> bool {
        let is_older = |(name, host): (&String, &HostSeen)| {
            let wanted = self.wanted.nodes.get(name).and_then(|it| it.containers.get(&Component::ApiServer));
            host.containers
                .get(&Component::ApiServer)
                .is_some_and(|seen| seen.unsettled || wanted.is_none_or(|wanted| wanted.hash() != seen.hash))
        };
        self.wanted.version_change == Some(VersionChange::Upgrade) && self.seen.hosts.iter().any(is_older)
    }

    fn prepare_hosts(&mut self) -> Result<(), Finding> {
        for (name, _, host) in self.hosts() {
            let images = host.missing_images.clone();
            let sent = (!images.is_empty())
                .then(|| self.add(Step::SendImages { node: name.into(), images }, [], &[]));
            self.prepared.insert(name, Vec::from_iter(sent));
        }
        let etcd_upgrade = self.check_etcd_version()?;
        let begins_etcd_upgrade = etcd_upgrade.is_some();
        self.plan.consents.extend(etcd_upgrade);
        self.snapshot =
            (self.needs_snapshot()? || begins_etcd_upgrade).then(|| self.add(Step::Snapshot, [], &[]));
        let generation = Some(self.wanted.state_generation);
        let behind = self
            .hosts()
            .filter(|(_, node, host)| holds_state(&node.roles) && host.state_generation != generation);
        let nodes: Vec<_> = behind.map(|(name, ..)| name.to_owned()).collect();
        if !nodes.is_empty() {
            let written = self.add(Step::WriteState { nodes }, [], &[]);
            self.prepared.values_mut().for_each(|tasks| tasks.push(written));
            self.state_written = Some(written);
        }
        Ok(())
    }

    /// The state names a new version before anything runs it. So a snapshot from before that write holds only the
    /// old version's data, and a change that is resumed takes none again.
    fn needs_snapshot(&self) -> Result<bool, Finding> {
        let Some(stored) =
            self.seen.stored_version.filter(|it| *it != self.wanted.kubernetes && self.wanted.established)
        else {
            return Ok(false);
        };
        let has_quorum = self.seen.etcd.members().is_some();
        if !has_quorum && self.wanted.version_change == Some(VersionChange::Upgrade) {
            return Err(Finding::error(
                Code::UpgradeNeedsQuorum,
                "an upgrade begins with a snapshot, and etcd has no quorum",
            )
            .evidence(format!("the cluster is on Kubernetes {stored}, and nothing was changed"))
            .remedy(format!("Run `keelson up` with `kubernetes_version: {stored}` first.")));
        }
        // An upgrade that was half taken back has its snapshot, and today's data may hold the new version's writes.
        let is_upgrade_again = stored < self.wanted.kubernetes && self.seen.version_being_left.is_some();
        Ok(has_quorum && !is_upgrade_again)
    }
}
