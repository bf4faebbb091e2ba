//! Drains, uncordons or reboots nodes, one at a time. The cluster is seen to work before the next host goes down.

use keelson_core::{Code, Consent, Failure, Finding};
use keelson_spec::Role;

use super::{Awaited, Decision, Past, Round, Situation};
use crate::{Component, MaintenanceStep, Plan, Step, quorum};

#[derive(Debug, Clone)]
pub struct Maintenance {
    pub work: Work,
    /// In their turn.
    pub nodes: Vec<String>,
    /// The one that this command runs on. It comes last, since the command does not outlive its reboot.
    pub own_host: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Work {
    Drain,
    Uncordon,
    Reboot,
}

impl Maintenance {
    /// The first round for a node.
    pub fn steps(&self, node: &str) -> Vec<Step> {
        let node = || node.to_owned();
        match self.work {
            Work::Drain => vec![
                Step::Drain { node: node() },
                Step::Maintenance(MaintenanceStep::KeepDrained { node: node() }),
            ],
            Work::Uncordon => vec![Step::Maintenance(MaintenanceStep::EndDrain { node: node() })],
            Work::Reboot => vec![
                Step::Drain { node: node() },
                Step::Maintenance(MaintenanceStep::Reboot { node: node() }),
            ],
        }
    }
}

impl Past {
    /// The node whose reboot was the last thing done.
    pub fn just_rebooted(&self) -> Option<&str> {
        match &self.done.last()?.step {
            Step::Maintenance(MaintenanceStep::Reboot { node }) => Some(node),
            _ => None,
        }
    }
}

pub(super) fn decide(maintenance: &Maintenance, situation: &Situation) -> Result<Decision, Failure> {
    let past = situation.past;
    let act = |plan| Ok(Round { plan, ..Round::default() }.into());
    if let Some(node) = past.just_rebooted() {
        return if maintenance.own_host.as_deref() == Some(node) {
            Ok(Decision::Done)
        } else if past.times_awaited(Awaited::Return) == 0 {
            Ok(Decision::Wait(Awaited::Return))
        } else {
            let back = Step::Maintenance(MaintenanceStep::AwaitComponents { node: node.to_owned() });
            act(Plan::in_order([back, Step::Uncordon { node: node.to_owned() }]))
        };
    }
    let is_reboot = maintenance.work == Work::Reboot;
    if is_reboot && !past.rounds.is_empty() && past.times_awaited(Awaited::Health) == 0 {
        return Ok(Decision::Wait(Awaited::Health));
    }
    let is_due = |node: &&String| !maintenance.steps(node).iter().all(|step| past.has_done(step));
    let due: Vec<_> = maintenance.nodes.iter().filter(is_due).collect();
    let Some(next) = due.first() else { return Ok(Decision::Done) };
    situation.seen.restores.check_none_under_way()?;
    if let Some(wait) = situation.await_known_etcd()? {
        return Ok(wait);
    }
    // All of them, so that a command which cannot finish does not begin.
    due.iter().try_for_each(|node| check(maintenance.work, node, situation))?;
    let consents = Vec::from_iter(is_reboot.then(|| Consent::Reboot { nodes: maintenance.nodes.clone() }));
    act(Plan { consents, ..Plan::in_order(maintenance.steps(next)) })
}

fn check(work: Work, node: &str, situation: &Situation) -> Result<(), Finding> {
    let Situation { cluster, seen, .. } = *situation;
    let members = seen.etcd.members().ok_or_else(|| {
        Finding::error(Code::EtcdQuorumLost, "etcd has no quorum, so no node was touched")
            .evidence("pods can be moved only through the API")
            .remedy("Run `keelson doctor`.")
    })?;
    if let Some(why) = seen.unreachable.get(node).filter(|_| work != Work::Uncordon) {
        return Err(why.clone());
    }
    match work {
        Work::Uncordon => Ok(()),
        // A host is drained in order to be taken down.
        Work::Drain => members.iter().filter(|member| member.is_on(node)).try_for_each(|member| {
            quorum::may_restart(members, &member.peer_url).map_err(|risk| risk.host(node))
        }),
        Work::Reboot => {
            quorum::may_go_down(members, node)?;
            let serves = |name: &str| {
                let server = seen.hosts.get(name).and_then(|host| host.containers.get(&Component::ApiServer));
                server.is_some_and(|it| it.works)
            };
            let has_other =
                cluster.nodes_with(Role::ControlPlane).any(|other| other.name != node && serves(&other.name));
            (has_other || !serves(node)).then_some(()).ok_or_else(|| {
                Finding::error(Code::ApiAtRisk, "rebooting this host would leave no API server")
                    .host(node)
                    .evidence("no other control plane of the file runs one")
                    .remedy("Add a control plane, or bring one back. Or accept that the API is away, and reboot the host by hand.")
            })
        }
    }
}
