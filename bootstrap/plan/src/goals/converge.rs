//! Makes the hosts match the file: plans until nothing is left, moves on to the next phase, and asks for proof.

use keelson_core::{Code, Consent, Failure, Finding};

use super::{Awaited, Decision, Round, Situation, phases};
use crate::{Component, HostSeen, Plan, Seen, State, Step, SwapStep, Wanted, plan};

#[derive(Debug, Clone)]
pub struct Target {
    /// It has followed the file, and is numbered.
    pub state: State,
    /// For what the state's own change does. They are asked for with the first plan's.
    pub consents: Vec<Consent>,
    pub addons: AddonScope,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AddonScope {
    All,
    /// The user's stay as the cluster has them.
    BuiltIn,
}

pub(super) fn decide(target: &Target, situation: &Situation) -> Result<Decision, Failure> {
    let Situation { seen, past, recorded, .. } = *situation;
    seen.restores.check_none_under_way()?;
    if past.is_proved {
        return conclude(situation);
    }
    let stored = recorded.state.as_ref().filter(|state| state.generation >= target.state.generation);
    let mut state = stored.unwrap_or(&target.state).clone();
    seen.etcd_fault.clone().map_or(Ok(()), Err)?;
    if let Some(wait) = situation.await_known_etcd()? {
        return Ok(wait);
    }
    if !state.established && seen.shows_established() {
        state = recorded.number(state.once_established());
    }
    let wanted = situation.render(&state)?;
    if let Some(wait) = situation.await_election(&state).filter(|_| would_restart_at_once(&wanted, seen)) {
        return Ok(wait);
    }
    let mut plan = plan(&wanted, seen)?;
    if plan.is_empty() {
        if !plan.held_back.is_empty() {
            return Err(plan.held_back.into());
        }
        return Ok(phases::advance(&state, situation)?.unwrap_or(Decision::Wait(Awaited::Health)));
    }
    if past.times_tried(state.generation, &plan) > 1 {
        return Err(does_not_hold(&plan).into());
    }
    if past.rounds.is_empty() {
        plan.consents.splice(..0, target.consents.iter().cloned());
    }
    Ok(Round { plan, state: Some(state), wanted: Some(wanted), ..Round::default() }.into())
}

/// An etcd or API server that is taken for down gets its new settings on all hosts together, with no way back.
fn would_restart_at_once(wanted: &Wanted, seen: &Seen) -> bool {
    let is_down_and_stale = |name: &str, host: &HostSeen, component| {
        let wanted = wanted.nodes.get(name).and_then(|node| node.containers.get(&component));
        host.containers
            .get(&component)
            .zip(wanted)
            .is_some_and(|(seen, wanted)| !seen.works && seen.hash != wanted.hash())
    };
    let servers = [Component::Etcd, Component::ApiServer];
    seen.hosts.iter().any(|(name, host)| servers.iter().any(|it| is_down_and_stale(name, host, *it)))
}

/// Once the hosts that answered are seen to work.
fn conclude(situation: &Situation) -> Result<Decision, Failure> {
    let missing = situation.missing_hosts();
    if !missing.is_empty() {
        return Err(missing.into());
    }
    let is_noted =
        situation.past.find_done(|step| matches!(step, Step::Swap(SwapStep::NoteFinished { .. }))).is_some();
    if is_noted || !situation.seen.restores.swaps.has_unfinished() {
        return Ok(Decision::Done);
    }
    let nodes = situation.hosts_where(|name| situation.will_hold(name));
    Ok(Round { plan: Plan::in_order([Step::Swap(SwapStep::NoteFinished { nodes })]), ..Round::default() }
        .into())
}

pub(super) fn does_not_hold(plan: &Plan) -> Finding {
    let steps: Vec<_> = plan.steps().map(Step::to_string).collect();
    Finding::error(Code::ChangeDoesNotHold, "the same steps succeeded twice and are needed again")
        .evidence(steps.join("\n"))
        .remedy(
            "Something else undoes them, or a component fails soon after it starts. Run `keelson doctor`.",
        )
}

pub(super) fn addons_pending() -> Finding {
    Finding::warning(Code::AddonsPending, "the cluster itself is up; its addons are not finished")
        .evidence("etcd, the API and the nodes' components started, and the kubeconfig is written")
        .remedy("Mend the cause above. The next `keelson up` goes on from here.")
}
