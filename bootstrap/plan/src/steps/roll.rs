//! Replaces and removes what works, a few hosts at a time. A failure stops all that comes after it.

use keelson_core::Consent;
use keelson_spec::Role;

use super::etcd_version::MemberRewrite;
use super::membership::Formed;
use super::startup::Api;
use super::{Gap, Id, Planner, Step};
use crate::state::holds_state;
use crate::{Component, peer_url, quorum};

/// The nodes' clients, and those that call only their own host's API server.
const ALL_CLIENTS: [Component; 4] =
    [Component::ControllerManager, Component::Scheduler, Component::Kubelet, Component::Proxy];

impl<'a> Planner<'a> {
    /// etcd, the control plane, its nodes, and then the other nodes. Gives the task that ends the roll,
    /// or `None` if a part of it is not safe.
    pub(super) fn roll(&mut self, etcd: &Formed, api: &Api) -> Option<Id> {
        let serving = &api.serving;
        // What starts on the control plane can then take over from what is replaced.
        let mut before: Vec<_> = self
            .hosts_with(Role::ControlPlane)
            .filter_map(|(name, ..)| self.started.get(&(name, Component::ApiServer)))
            .copied()
            .collect();
        before.extend(&etcd.changes);
        let stale = |(name, ..): &(&str, _, _)| Component::ALL.iter().any(|it| self.is_stale(name, *it));
        let stale: Vec<_> = self.hosts().filter(stale).collect();
        before.extend(stale.iter().flat_map(|(name, ..)| self.prepared(name)));
        let mut last = self.gather(before);
        last = self.drain_leaving(last, serving);
        last = self.roll_etcd(etcd, last)?;
        let (control, others): (Vec<_>, Vec<_>) =
            self.hosts().partition(|(_, node, _)| node.roles.contains(&Role::ControlPlane));
        let [mut control, others] =
            [control, others].map(|hosts| hosts.into_iter().map(|(name, ..)| name).collect::<Vec<_>>());
        // However the strategy counts, one API server stays. One whose replacement was cut off has to be back first.
        let is_steady = |name: &&str| {
            self.seen.hosts.get(*name).is_some_and(|host| {
                let server = host.containers.get(&Component::ApiServer);
                server.is_some_and(|it| it.works && !it.unsettled)
                    && !host.crashing.contains(&Component::ApiServer)
            })
        };
        let is_serving =
            |name: &&str| is_steady(name) || self.started.contains_key(&(*name, Component::ApiServer));
        control.sort_by_key(|name| (is_serving(name), self.works(name, Component::ApiServer)));
        // One that has only just started, or that answers between its crashes, is no spare.
        let spare_servers = control.iter().copied().filter(is_steady).count().saturating_sub(1);
        let at_once = self.wanted.upgrade.control_planes.of(control.len()).min(spare_servers.max(1));
        let workers_at_once = self.wanted.upgrade.workers.of(others.len());
        let mut control_plane = Component::CONTROL_PLANE;
        if self.wanted.clients_go_first {
            last = self.replace(&others, &Component::NODE_CLIENTS, workers_at_once, last);
            last = self.replace(&control, &Component::NODE_CLIENTS, at_once, last);
            control_plane.reverse();
        }
        last = self.replace(&control, &control_plane, at_once, last);
        last = self.demote(&others, last);
        if self.has_older_api_server() {
            self.start_nodes(api, Some(last));
        }
        last = self.replace(&control, &Component::NODE, at_once, last);
        last = self.replace(&others, &Component::NODE, workers_at_once, last);
        let all = [control, others].concat();
        last = self.replace(&all, &[Component::Snapshots], all.len().max(1), last);
        last = self.roll_virtual_addresses(&all, last);
        for name in all {
            if self.seen.api.as_ref().is_some_and(|api| api.cordoned.contains(name)) {
                self.add(Step::Uncordon { node: name.into() }, [last], serving);
            }
        }
        self.plan.held_back.is_empty().then_some(last)
    }

    /// One member at a time. `None` if the next one would cost the quorum.
    fn roll_etcd(&mut self, etcd: &Formed, mut last: Id) -> Option<Id> {
        let stale = self.hosts_with(Role::Etcd).filter(|(name, ..)| self.is_stale(name, Component::Etcd));
        let mut stale: Vec<_> = stale.collect();
        // One that answers between its crashes is no spare for the others.
        stale.sort_by_key(|(.., host)| !host.crashing.contains(&Component::Etcd));
        let mut rewrite = self.member_rewrite().filter(|_| !stale.is_empty());
        for (name, node, _) in stale {
            if let Err(risk) = quorum::may_restart(&etcd.members, &peer_url(node.address)) {
                self.plan.held_back.push(risk.host(name));
                return None;
            }
            if rewrite.take_if(|when| *when == MemberRewrite::Before).is_some() {
                last = self.add(Step::RewriteMembers, [last], &[]);
            }
            last = self.replace(&[name], &[Component::Etcd], 1, last);
        }
        if rewrite == Some(MemberRewrite::After) {
            last = self.add(Step::RewriteMembers, [last], &[]);
        }
        Some(last)
    }

    /// On the way back to an earlier version, an API server that is down or new would start ahead of the roll. So a plan
    /// of its own takes the clients back first, and stops those that have no server to report to. True if this is one.
    pub(super) fn clear_way_for_older_api_server(&mut self, etcd: &Formed) -> bool {
        if !self.wanted.clients_go_first {
            return false;
        }
        let starting: Vec<_> = self
            .hosts()
            .map(|(name, ..)| name)
            .filter(|name| self.gap(name, Component::ApiServer) == Gap::Start)
            .collect();
        let may_be_newer = |name: &&'a str| {
            let components =
                if starting.contains(name) { &ALL_CLIENTS[..] } else { &Component::NODE_CLIENTS };
            components.iter().any(|it| self.is_stale(name, *it) && self.works(name, *it))
        };
        let stale: Vec<_> = self.hosts().map(|(name, ..)| name).filter(may_be_newer).collect();
        if stale.is_empty() || starting.is_empty() {
            return false;
        }
        let (stranded, served): (Vec<_>, Vec<_>) =
            stale.iter().partition(|name| self.seen.api.is_none() || starting.contains(name));
        let prepared: Vec<_> = stale.iter().flat_map(|name| self.prepared(name)).collect();
        let mut last = self.gather([prepared, etcd.changes.clone()].concat());
        if !stranded.is_empty() {
            let nodes = stranded.into_iter().map(str::to_owned).collect();
            last = self.add(Step::Halt { nodes, components: ALL_CLIENTS.into() }, [last], &[]);
        }
        self.replace(
            &served,
            &Component::NODE_CLIENTS,
            self.wanted.upgrade.workers.of(served.len()).max(1),
            last,
        );
        true
    }

    /// A keepalived claims its address when the holder does not tell it otherwise. So those that are no longer wanted
    /// stop before the others forget them, and new ones start once all the others know of them.
    fn roll_virtual_addresses(&mut self, nodes: &[&'a str], mut last: Id) -> Id {
        let keepalived = Component::Keepalived;
        for (name, host) in &self.seen.hosts {
            let is_wanted =
                self.wanted.nodes.get(name).is_some_and(|it| it.containers.contains_key(&keepalived));
            if host.containers.contains_key(&keepalived) && !is_wanted {
                last = self.add(Step::Stop { node: name.clone(), components: vec![keepalived] }, [last], &[]);
            }
        }
        last = self.replace(nodes, &[keepalived], 1, last);
        for name in nodes {
            self.start(name, keepalived, [last], &[]);
        }
        last
    }

    /// Before the roll, after which the API servers refuse these nodes' kubelets; and after new nodes can take their pods.
    fn drain_leaving(&mut self, mut last: Id, serving: &[Id]) -> Id {
        for name in &self.wanted.leaving {
            let kubelet = self.seen.hosts.get(name).and_then(|host| host.containers.get(&Component::Kubelet));
            // Pods on a host whose kubelet is gone cannot be stopped, so a drain would never end.
            if kubelet.is_some_and(|kubelet| kubelet.works) {
                let after = [self.starting_kubelets(), vec![last]].concat();
                last = self.add(Step::Drain { node: name.clone() }, after, serving);
            }
        }
        last
    }

    fn is_stale(&self, node: &'a str, component: Component) -> bool {
        !self.started.contains_key(&(node, component)) && self.gap(node, component) == Gap::Replace
    }

    fn replace(&mut self, nodes: &[&'a str], among: &[Component], at_once: usize, mut last: Id) -> Id {
        let stale = |node: &'a str| {
            let own = Vec::from_iter(among.iter().copied().filter(|it| self.is_stale(node, *it)));
            // A client that goes ahead of its node cannot come up on what a run that was cut off left stopped.
            let has_client = own.iter().any(|it| Component::NODE_CLIENTS.contains(it));
            let is_stopped =
                |it: &Component| !own.contains(it) && self.is_stale(node, *it) && !self.works(node, *it);
            let needed = [Component::Containerd, Component::Agent]
                .into_iter()
                .filter(|it| has_client && is_stopped(it));
            Vec::from_iter(needed.chain(own.iter().copied()))
        };
        let work: Vec<_> =
            nodes.iter().map(|node| (*node, stale(node))).filter(|(_, all)| !all.is_empty()).collect();
        for batch in work.chunks(at_once) {
            let mut ids = Vec::new();
            for (node, components) in batch {
                let drain = self.wanted.upgrade.drain && components.contains(&Component::Kubelet);
                let step = Step::Replace { node: node.to_string(), components: components.clone(), drain };
                let marked =
                    self.marked.get(node).copied().filter(|_| components.contains(&Component::Kubelet));
                let id = self.add(step, [last].into_iter().chain(marked), &[]);
                self.started.extend(components.iter().map(|component| ((*node, *component), id)));
                ids.push(id);
            }
            last = self.gather(ids);
        }
        last
    }

    /// Stops the control plane on hosts that stay as workers, and at once has their agents take over
    /// the API's port: those hosts' other components could not come back without it.
    fn demote(&mut self, others: &[&'a str], mut last: Id) -> Id {
        let serves = |name: &&str| {
            self.seen.hosts.get(*name).is_some_and(|host| host.containers.contains_key(&Component::ApiServer))
        };
        let (demoted, workers): (Vec<_>, Vec<_>) = others.iter().copied().partition(serves);
        // A host that leaves is cleaned last, which in an upgrade is too late for its API server.
        let leaving = self.wanted.leaving.iter().map(String::as_str).filter(serves);
        let leaving: Vec<_> = leaving.filter(|_| self.has_older_api_server()).collect();
        if !demoted.is_empty() || !leaving.is_empty() {
            // The workers' proxies must know the servers that stay before these stop.
            last = self.replace(
                &workers,
                &[Component::Agent],
                self.wanted.upgrade.workers.of(others.len()),
                last,
            );
        }
        for name in leaving {
            let components = Component::CONTROL_PLANE.to_vec();
            last = self.add(Step::Stop { node: name.into(), components }, [last], &[]);
        }
        for (name, node, host) in
            self.hosts().filter(|(_, node, _)| !node.roles.contains(&Role::ControlPlane))
        {
            let components = Vec::from_iter(
                Component::CONTROL_PLANE.into_iter().filter(|it| host.containers.contains_key(it)),
            );
            if !components.is_empty() && !node.containers.is_empty() {
                last = self.add(Step::Stop { node: name.into(), components }, [last], &[]);
                last = self.add(Step::Start { node: name.into(), component: Component::Agent }, [last], &[]);
                self.started.insert((name, Component::Agent), last);
            }
        }
        last
    }

    /// Takes away what is no longer wanted, once etcd has let its members go.
    pub(super) fn retire(&mut self, mut last: Id, serving: &[Id]) -> Id {
        if !self.plan.held_back.is_empty() {
            return last;
        }
        for (name, node, host) in self.hosts() {
            let unwanted = |it: &Component| {
                let present =
                    host.containers.contains_key(it) || (*it == Component::Etcd && host.has_etcd_data);
                present && !node.containers.contains_key(it)
            };
            let components =
                Vec::from_iter([Component::Snapshots, Component::Etcd].into_iter().filter(unwanted));
            if !components.is_empty() {
                last = self.add(Step::Stop { node: name.into(), components }, [last], &[]);
            }
            if host.state_generation.is_some() && !holds_state(&node.roles) {
                last = self.add(Step::RemoveState { node: name.into() }, [last], &[]);
            }
        }
        let Some(api) = &self.seen.api else { return last };
        let strays = api
            .nodes
            .iter()
            .filter(|(name, marks)| marks.owned.is_some() && !self.wanted.nodes.contains_key(*name));
        let leaving: std::collections::BTreeSet<_> =
            strays.map(|(name, _)| name).chain(&self.wanted.leaving).collect();
        for name in leaving {
            let node = || name.clone();
            let registered = api.nodes.contains_key(name);
            let host = self.seen.hosts.get(name);
            if host.is_some_and(|host| {
                !host.containers.is_empty() || host.state_generation.is_some() || host.has_runtime
            }) {
                last = self.add(Step::CleanHost { node: node() }, [last], &[]);
            }
            if registered {
                last = self.add(Step::DeleteNode { node: node() }, [last], serving);
            }
            if !self.wanted.leaving.contains(name) {
                self.plan.consents.push(Consent::DeleteNode { node: node() });
            }
        }
        last
    }
}
