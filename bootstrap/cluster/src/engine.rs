//! The one loop through which a cluster is changed: observe, decide, and then act or wait.

use keelson_core::{Agreement, Consent, Failure, Finding};
use keelson_plan::Step;
use keelson_plan::goals::{AddonScope, Awaited, Decision, Goal, Past, Situation, decide};

use crate::apply::{Outcome, Run};
use crate::hosts::Platform;
use crate::observe::observe;
use crate::{Fleet, health};

/// What a command would do.
#[derive(Debug, Default)]
pub struct Preview {
    /// Its first round, exactly.
    pub steps: Vec<Step>,
    /// The phases after that, in words.
    pub later: Vec<String>,
    pub consents: Vec<Consent>,
    /// Why it would not get all the way.
    pub obstacles: Vec<Finding>,
}

/// Gives what was done. `database` is the new data of a swap.
pub(crate) async fn pursue<H: Platform>(
    fleet: &mut Fleet<H>,
    goal: &Goal,
    agreement: &Agreement<'_>,
    database: Option<&H::Database>,
) -> Result<Past, Failure> {
    let mut past = Past::default();
    loop {
        match Box::pin(next(fleet, goal, &past)).await {
            Decision::Done => return Ok(past),
            Decision::Blocked(failure) => return Err(failure),
            Decision::Wait(awaited) => {
                let began = fleet.timeline.elapsed();
                let outcome = Box::pin(wait(fleet, goal, &past, awaited)).await;
                fleet.timeline.note_wait(began, awaited);
                outcome?;
                past.note_wait(awaited);
            }
            Decision::Act(round) => {
                let asked = agreement.require(&round.plan.consents);
                asked.map_err(|refusal| Failure { bad_input: !fleet.was_changed, ..refusal })?;
                fleet.was_changed = true;
                let began = fleet.timeline.elapsed();
                let run = Run::new(fleet, &round, addon_scope(goal), database);
                let Outcome { done, failed, attempts, recorded } = fleet.measuring(run.apply()).await;
                fleet.recorded = recorded;
                fleet.timeline.note_round(began, &attempts);
                if failed.is_empty() {
                    round.warnings.iter().for_each(|warning| fleet.events.warn(warning.clone()));
                }
                past.note_round(*round, done, failed);
            }
        }
    }
}

/// The same loop, up to where it would first act.
pub(crate) async fn preview<H: Platform>(fleet: &mut Fleet<H>, goal: &Goal) -> Result<Preview, Failure> {
    let mut past = Past::default();
    loop {
        match Box::pin(next(fleet, goal, &past)).await {
            Decision::Done => return Ok(Preview::default()),
            Decision::Blocked(failure) => return Err(failure),
            Decision::Wait(awaited @ (Awaited::Health | Awaited::TokenOverlap(_)))
                if fleet.missing_hosts().is_empty() =>
            {
                past.note_wait(awaited);
            }
            Decision::Wait(Awaited::Health) => return Ok(Preview::default()),
            Decision::Wait(awaited) => {
                Box::pin(wait(fleet, goal, &past, awaited)).await?;
                past.note_wait(awaited);
            }
            Decision::Act(round) => {
                let (steps, plan) = (round.plan.steps().cloned().collect(), round.plan);
                return Ok(Preview {
                    steps,
                    later: Vec::new(),
                    consents: plan.consents,
                    obstacles: plan.held_back,
                });
            }
        }
    }
}

async fn next<H: Platform>(fleet: &mut Fleet<H>, goal: &Goal, past: &Past) -> Decision {
    let state = goal.working_state(&fleet.recorded).cloned();
    let seen = async {
        if let Some(state) = &state {
            fleet.use_keys_of(state).await?;
        }
        observe(fleet, goal.looks(past), state.as_ref()).await
    };
    match seen.await {
        Err(unseen) if past.failed.is_empty() => Decision::Blocked(unseen),
        Err(unseen) => Decision::Blocked(goal.give_up(past, unseen.findings)),
        Ok(seen) => {
            let (cluster, recorded, keys) = (&fleet.cluster, &fleet.recorded, fleet.hosts.keys());
            decide(goal, &Situation { cluster, recorded, seen: &seen, past, now: fleet.now(), keys })
        }
    }
}

async fn wait<H: Platform>(
    fleet: &mut Fleet<H>,
    goal: &Goal,
    past: &Past,
    awaited: Awaited,
) -> Result<(), Failure> {
    match awaited {
        Awaited::Return => {
            if let Some(node) = past.just_rebooted() {
                Box::pin(fleet.await_return(node)).await?
            }
        }
        Awaited::EtcdKnown => fleet.measuring(health::etcd::await_known(fleet)).await?,
        Awaited::Election(span) => {
            fleet.events.status("waiting to see whether etcd elects a leader");
            tokio::time::sleep(span).await;
        }
        Awaited::TokenOverlap(span) => {
            fleet.events.step(format!("pods get {} s to read their new tokens", span.as_secs()));
            tokio::time::sleep(span).await;
        }
        Awaited::Health => {
            fleet.measuring(health::proof::prove(fleet, fleet.standing()?, addon_scope(goal))).await?
        }
    }
    Ok(())
}

fn addon_scope(goal: &Goal) -> AddonScope {
    match goal {
        Goal::Match(target) => target.addons,
        _ => AddonScope::BuiltIn,
    }
}
