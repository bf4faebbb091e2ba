//! Starts what does not run. Each component waits only for what it needs, on its own host.

use keelson_spec::Role;

use super::membership::Formed;
use super::{Gap, Id, Planner, Step};
use crate::Component;

impl<'a> Planner<'a> {
    /// Gives the tasks of which one makes the API answer: none, when it does already.
    pub(super) fn start_components(&mut self, etcd: &Formed) -> Vec<Id> {
        let mut serving = Vec::new();
        for (name, _, host) in self.hosts_with(Role::ControlPlane) {
            // On a worker that becomes a control plane, the agent's proxy holds the API server's port.
            let was_worker = !host.containers.contains_key(&Component::ApiServer);
            let agent = (was_worker && self.gap(name, Component::Agent) == Gap::Replace).then(|| {
                let id = self.add(
                    Step::Start { node: name.into(), component: Component::Agent },
                    self.prepared(name),
                    &[],
                );
                self.started.insert((name, Component::Agent), id);
                id
            });
            // A new API server lists the etcd members that are joining, and a learner would refuse its requests.
            let joined =
                if self.seen.etcd.is_some() && was_worker { etcd.changes.clone() } else { Vec::new() };
            serving.extend(self.start(
                name,
                Component::ApiServer,
                joined.into_iter().chain(agent),
                &etcd.quorum,
            ));
        }
        if self.seen.api.is_some() {
            serving.clear();
        }
        let granted = self.seen.api.as_ref().is_some_and(|api| api.access_granted);
        let access = (!granted).then(|| self.add(Step::GrantAccess, [], &serving));
        for (name, node, _) in self.hosts() {
            let own = |planner: &Self, component| planner.started.get(&(name, component)).copied();
            let api = own(self, Component::ApiServer);
            self.start(name, Component::ControllerManager, api, &[]);
            self.start(name, Component::Scheduler, api, &[]);
            let runtime = self.start(name, Component::Containerd, [], &[]);
            let agent = self.start(name, Component::Agent, [], &[]);
            let marks = self.seen.api.as_ref().and_then(|api| api.nodes.get(name));
            let marked = marks
                .is_none_or(|marks| marks.following(&node.marks) != *marks)
                .then(|| self.add(Step::MarkNode { node: name.into() }, self.prepared(name), &serving));
            let reaches_api = [api, agent, marked, access];
            self.start(
                name,
                Component::Kubelet,
                reaches_api.into_iter().chain([runtime]).flatten(),
                &serving,
            );
            self.start(name, Component::Proxy, reaches_api.into_iter().flatten(), &serving);
        }
        serving
    }

    fn start(
        &mut self,
        node: &'a str,
        component: Component,
        after: impl IntoIterator<Item = Id>,
        any: &[Id],
    ) -> Option<Id> {
        if self.gap(node, component) == Gap::Start {
            let after: Vec<_> = self.prepared(node).into_iter().chain(after).collect();
            let id = self.add(Step::Start { node: node.into(), component }, after, any);
            self.started.insert((node, component), id);
        }
        self.started.get(&(node, component)).copied()
    }

    /// Addons, once no API server is still to be replaced or removed; and the snapshot sidecars, whose first snapshot would slow all else.
    pub(super) fn apply_addons(&mut self, serving: &[Id], settled: Option<Id>) {
        let changes = self.seen.api.as_ref().map(|api| api.addon_changes.clone());
        if changes.as_ref().is_none_or(|changes| !changes.is_empty()) {
            let kubelets = self.starting_kubelets();
            let none_runs = kubelets.len() == self.hosts().count();
            let step = Step::ApplyAddons { changes: changes.unwrap_or_default() };
            self.add(step, settled, if none_runs { &kubelets } else { serving });
        }
        for (name, ..) in self.hosts_with(Role::Etcd) {
            let own = [Component::Etcd, Component::Kubelet].map(|it| self.started.get(&(name, it)).copied());
            self.start(name, Component::Snapshots, own.into_iter().flatten(), &[]);
        }
    }
}
