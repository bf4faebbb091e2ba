//! The planner. Create, join, remove, upgrade and repair are all one function of wanted and seen.

mod membership;
mod roll;
mod startup;
mod step;

use std::collections::BTreeMap;

use keelson_core::Finding;
use keelson_spec::Role;
pub use step::Step;

use crate::state::holds_state;
use crate::{Component, HostSeen, Seen, Wanted, WantedNode};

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
    /// What the plan does that needs consent. Each completes "This will …".
    pub consents: Vec<String>,
    /// Changes that are not safe now. The tasks are what is safe without them.
    pub held_back: Vec<Finding>,
}

impl Plan {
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
    /// The tasks that start a component, by node.
    started: BTreeMap<(&'a str, Component), Id>,
}

/// The steps that make the hosts match. It may take several plans: what depends on etcd's members
/// is left for a plan that can see them.
pub fn plan(wanted: &Wanted, seen: &Seen) -> Result<Plan, Finding> {
    let mut planner =
        Planner { wanted, seen, plan: Plan::default(), prepared: BTreeMap::new(), started: BTreeMap::new() };
    planner.check_upgrade()?;
    planner
        .plan
        .consents
        .extend(wanted.leaving.iter().map(|name| format!("remove node {name} from the cluster")));
    planner.prepare_hosts();
    let etcd = planner.form_etcd()?;
    let serving = planner.start_components(&etcd);
    let settled = match &seen.etcd {
        Some(_) => planner.roll(&etcd, &serving),
        None => None,
    };
    let settled = settled.map(|rolled| {
        let removed = planner.remove_members(&etcd, rolled);
        planner.retire(removed, &serving)
    });
    planner.apply_addons(&serving, settled);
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
            after: Vec::from_iter(after),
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
            .filter(|((_, component), _)| *component == Component::Kubelet)
            .map(|(_, id)| *id)
            .collect()
    }

    fn gap(&self, name: &str, component: Component) -> Gap {
        let wanted = self.wanted.nodes.get(name).and_then(|node| node.containers.get(&component));
        let Some((wanted, host)) = wanted.zip(self.seen.hosts.get(name)) else { return Gap::None };
        match host.containers.get(&component) {
            // A roll may need the API, so the only server cannot wait for one.
            Some(_) if component == Component::ApiServer && self.seen.api.is_none() => Gap::Start,
            Some(seen) if seen.unsettled && self.seen.etcd.is_some() => Gap::Replace,
            Some(seen) if seen.works && seen.hash == wanted.hash() => Gap::None,
            Some(seen) if seen.works => Gap::Replace,
            _ => Gap::Start,
        }
    }

    /// A kubelet must never be newer than an API server, so none may be left behind.
    fn check_upgrade(&self) -> Result<(), Finding> {
        let mut holders = self.wanted.nodes.iter().filter(|(_, node)| holds_state(&node.roles));
        match holders.find(|(name, _)| self.wanted.upgrading && !self.seen.hosts.contains_key(*name)) {
            Some((name, _)) => Err(Finding::error(
                "upgrade-needs-host",
                "an upgrade needs every etcd and control-plane host",
            )
            .host(name)
            .evidence("this one did not answer")
            .remedy("Bring it back, or take it out of the file.")),
            None => Ok(()),
        }
    }

    fn prepare_hosts(&mut self) {
        let generation = Some(self.wanted.state_generation);
        let behind = self
            .hosts()
            .filter(|(_, node, host)| holds_state(&node.roles) && host.state_generation != generation);
        let nodes: Vec<_> = behind.map(|(name, ..)| name.to_owned()).collect();
        let state = (!nodes.is_empty()).then(|| self.add(Step::WriteState { nodes }, [], &[]));
        for (name, _, host) in self.hosts() {
            let images = host.missing_images.clone();
            let sent = (!images.is_empty())
                .then(|| self.add(Step::SendImages { node: name.into(), images }, [], &[]));
            self.prepared.insert(name, state.into_iter().chain(sent).collect());
        }
    }
}
