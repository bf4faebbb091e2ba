//! Puts the hosts back as they were before a swap that failed or was cut off. Every step can run twice.

use keelson_core::{Consent, Failure};
use keelson_spec::Role;

use super::swap::{halt, halt_everywhere};
use super::{Decision, Round, Situation};
use crate::restores::{SwapKind, UnderWay};
use crate::state::Recorded;
use crate::{Plan, Step, SwapStep, Task};

pub(super) fn decide(is_undo: bool, situation: &Situation) -> Result<Decision, Failure> {
    let restores = &situation.seen.restores;
    let Some(under_way) = &restores.under_way else { return Ok(Decision::Done) };
    if !situation.past.rounds.is_empty() {
        return Err(under_way.journal.unfinished().into());
    }
    let mut round = round(under_way, situation)?;
    // Taking a swap back leaves no trace. Without this one, the same undo run again would go on to the restore before.
    let is_ours = under_way.is_known_to_holders || situation.recorded.state.is_none();
    if is_undo && is_ours && SwapKind::of_directory(&under_way.journal.kept) == Some(SwapKind::Restore) {
        let is_member = |name: &str| situation.cluster.node(name).is_some_and(|node| node.has(Role::Etcd));
        let note = Step::Swap(SwapStep::NoteUndone { nodes: situation.hosts_where(is_member) });
        let steps = round.plan.tasks.into_iter().filter_map(|Task { step, .. }| step);
        round.plan = Plan::in_order([note].into_iter().chain(steps));
        round.record = Some(restores.swaps.next_record(SwapKind::TakenBack, under_way.journal.revision));
    }
    round.plan.consents.push(Consent::TakeBackRestore);
    Ok(round.into())
}

pub(super) fn round(under_way: &UnderWay, situation: &Situation) -> Result<Round, Failure> {
    let UnderWay { journal, state_before, is_known_to_holders, .. } = under_way;
    let Situation { cluster, seen, recorded, .. } = *situation;
    // One that is still in the file would come back half swapped. One that left it is lost.
    if journal.members.iter().any(|name| cluster.node(name).is_some() && !seen.hosts.contains_key(name)) {
        return Err([situation.missing_hosts(), vec![journal.unfinished()]].concat().into());
    }
    let mut round = Round { journal: Some(journal.clone()), ..Round::default() };
    let servers = situation.servers();
    if recorded.state.is_some() && !is_known_to_holders {
        round.plan = Plan::in_order(on_newcomers(situation));
        return Ok(round);
    }
    let members = situation.hosts_where(|name| journal.members.iter().any(|member| member == name));
    let mut steps = vec![Step::Swap(SwapStep::BeginTakeBack { nodes: members.clone() })];
    steps.extend(halt_everywhere(situation));
    steps.push(Step::Swap(SwapStep::MoveOut { nodes: members }));
    match state_before {
        Some(before) => {
            // The swap's own state may be on any of the hosts.
            round.state = Some(Recorded { is_on_majority: false, ..recorded.clone() }.number(before.clone()));
            steps.push(situation.write_state());
        }
        None if journal.creates_cluster => {
            steps.extend(servers.iter().map(|node| Step::RemoveState { node: node.clone() }))
        }
        None => {}
    }
    steps.push(Step::Swap(SwapStep::StartAgain { nodes: servers.clone() }));
    steps.push(Step::Swap(SwapStep::EndTakeBack { nodes: servers.clone(), emptied: servers }));
    round.plan = Plan::in_order(steps);
    Ok(round)
}

/// The cluster on record took no part in this swap, so its data and its state stay as they are.
fn on_newcomers(situation: &Situation) -> Vec<Step> {
    let newcomers = situation.hosts_where(|name| situation.will_hold(name) && !situation.is_holder(name));
    let mut steps: Vec<_> = halt(&newcomers).collect();
    steps.extend(
        [
            SwapStep::MoveOut { nodes: newcomers.clone() },
            SwapStep::StartAgain { nodes: situation.holders() },
            SwapStep::EndTakeBack { nodes: situation.servers(), emptied: newcomers },
        ]
        .map(Step::Swap),
    );
    steps
}
