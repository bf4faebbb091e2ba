//! Starts what does not run. Each component waits only for what it needs, on its own host.

use keelson_spec::Role;

use super::membership::Formed;
use super::{Gap, Id, Planner, Step};
use crate::Component;

/// What the API's clients wait for.
pub(super) struct Api {
    /// One of these makes the API answer. Empty when it does already.
    pub serving: Vec<Id>,
    /// Gives the components their rights, unless they have them.
    access: Option<Id>,
}

impl<'a> Planner<'a> {
    pub(super) fn start_api_servers(&mut self, etcd: &Formed) -> Api {
        let mut serving = Vec::new();
        for (name, _, host) in self.hosts_with(Role::ControlPlane) {
            // On a worker that becomes a control plane, the agent's proxy holds the API server's port.
            let was_worker = !host.containers.contains_key(&Component::ApiServer);
            let agent = (was_worker && self.gap(name, Component::Agent) == Gap::Replace)
                .then(|| self.add_start(name, Component::Agent, [], &[]));
            // A new API server lists the etcd members that are joining, and a learner would refuse its requests.
            let is_joining = self.seen.etcd.members().is_some() && was_worker;
            let joined = if is_joining { etcd.changes.clone() } else { Vec::new() };
            // A founder's step may start this server early, and has to be done with it first.
            let founded = self.started.get(&(name, Component::Etcd)).filter(|_| !self.wanted.established);
            let after = joined.into_iter().chain(agent).chain(founded.copied());
            serving.extend(self.start(name, Component::ApiServer, after, &etcd.quorum));
        }
        if self.seen.api.is_some() {
            serving.clear();
        }
        let granted = self.seen.api.as_ref().is_some_and(|api| api.access_granted);
        let access = (!granted).then(|| self.add(Step::GrantAccess, self.before_api_writes(), &serving));
        Api { serving, access }
    }

    /// Nothing is stored in an etcd that a later run could still create anew. A server that is yet to start waits itself.
    fn before_api_writes(&self) -> Option<Id> {
        self.state_written.filter(|_| self.seen.api.is_some())
    }

    /// Everything but etcd, the API servers and the sidecars. None starts before `after`.
    pub(super) fn start_nodes(&mut self, api: &Api, after: Option<Id>) {
        for (name, node, _) in self.hosts() {
            let own_server = self.started.get(&(name, Component::ApiServer)).copied();
            for component in [Component::ControllerManager, Component::Scheduler] {
                self.start(name, component, own_server.into_iter().chain(after), &[]);
            }
            // A kubelet that is starting exits if the roll replaces containerd under it, so that comes first.
            let is_replaced_now = self.gap(name, Component::Kubelet) == Gap::Start
                && self.gap(name, Component::Containerd) == Gap::Replace
                && !self.started.contains_key(&(name, Component::Containerd));
            if is_replaced_now {
                self.add_start(name, Component::Containerd, after, &[]);
            }
            let runtime = self.start(name, Component::Containerd, after, &[]);
            let agent = self.start(name, Component::Agent, after, &[]);
            let marks = self.seen.api.as_ref().and_then(|api| api.nodes.get(name));
            let marked = marks
                .is_none_or(|marks| marks.following(&node.marks) != *marks)
                .then(|| self.add(Step::MarkNode { node: name.into() }, self.prepared(name), &api.serving));
            self.marked.extend(marked.map(|id| (name, id)));
            let reaches_api = [after, own_server, agent, marked, api.access].into_iter().flatten();
            self.start(name, Component::Kubelet, reaches_api.clone().chain(runtime), &api.serving);
            self.start(name, Component::Proxy, reaches_api, &api.serving);
        }
    }

    pub(super) fn start(
        &mut self,
        node: &'a str,
        component: Component,
        after: impl IntoIterator<Item = Id>,
        any: &[Id],
    ) -> Option<Id> {
        if self.gap(node, component) == Gap::Start && !self.started.contains_key(&(node, component)) {
            self.add_start(node, component, after, any);
        }
        self.started.get(&(node, component)).copied()
    }

    /// Also for one that runs, and cannot wait for the roll.
    fn add_start(
        &mut self,
        node: &'a str,
        component: Component,
        after: impl IntoIterator<Item = Id>,
        any: &[Id],
    ) -> Id {
        let after: Vec<_> = self.prepared(node).into_iter().chain(after).collect();
        let id = self.add(Step::Start { node: node.into(), component }, after, any);
        self.started.insert((node, component), id);
        id
    }

    /// Addons, once no API server is still to be replaced or removed; and the snapshot sidecars, whose first snapshot would slow all else.
    pub(super) fn apply_addons(&mut self, serving: &[Id], settled: Option<Id>) {
        let changes = self.seen.api.as_ref().map(|api| api.addon_changes.clone());
        // The nodes that the addons' pods need may not start before the next plan.
        let awaits_upgrade = settled.is_none() && self.has_older_api_server();
        if changes.as_ref().is_none_or(|changes| !changes.is_empty()) && !awaits_upgrade {
            let kubelets = self.starting_kubelets();
            let none_runs = kubelets.len() == self.hosts().count();
            let step = Step::ApplyAddons { changes: changes.unwrap_or_default() };
            self.add(
                step,
                settled.into_iter().chain(self.before_api_writes()),
                if none_runs { &kubelets } else { serving },
            );
        }
        for (name, ..) in self.hosts_with(Role::Etcd) {
            let own = [Component::Etcd, Component::Kubelet].map(|it| self.started.get(&(name, it)).copied());
            self.start(name, Component::Snapshots, own.into_iter().flatten(), &[]);
        }
    }
}
