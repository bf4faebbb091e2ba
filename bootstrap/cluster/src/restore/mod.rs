//! Replaces the whole cluster's data: from a snapshot, from before the last restore, or from a survivor.
//!
//! The data is chosen and verified here, outside the engine. All three then go through its one swap.

mod identity;
mod replace;
mod room;
mod survivors;

use keelson_backup::restore::Provenance;
use keelson_core::{Agreement, Code, Failure, Finding};
use keelson_etcd::AlarmKind;
use keelson_plan::State;
use keelson_plan::goals::Goal;
use keelson_plan::restores::{self, Journal, SwapKind, Undo};
use keelson_plan::state::merge;
use keelson_spec::Role;
use serde::Serialize;

pub use self::identity::Allow;
use self::replace::{Replacement, replace, resume};
use crate::health::etcd;
use crate::hosts::{Loss, Platform};
use crate::observe::restores::{observe, state_before};
use crate::{Fleet, Machine, engine, on_each};

/// What is done, or with a dry run would be.
#[derive(Debug, Clone, Serialize)]
pub struct Outline {
    #[serde(flatten)]
    pub provenance: Provenance,
    /// The revision at which etcd starts again.
    pub new_revision: i64,
    pub steps: Vec<String>,
    /// `None` if no member could say what it holds now.
    pub changes: Option<Vec<Loss>>,
    /// Where each member keeps its old data.
    pub kept: String,
    /// From stopping the API servers until one was ready again.
    pub downtime_seconds: Option<f64>,
}

/// What the caller decides, and is told.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub dry_run: bool,
    pub agreement: &'a Agreement<'a>,
    /// Called once the data is in place, or with a dry run once the plan is known. Converging may still fail.
    pub report: &'a dyn Fn(&Outline),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Undone {
    /// The data from before the last restore was put in place, or with a dry run would be.
    Swapped,
    /// The cluster had that data, or has it again now that a swap is taken back. A dry run gives the steps for that.
    NeededNoSwap { steps: Vec<String> },
}

/// What `etcd recover` did about etcd's quorum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recovered {
    NothingNeeded,
    /// etcd had quorum. What an earlier run had left stopped runs again.
    Resumed,
    Rebuilt,
}

/// A swap that was cut off.
#[derive(Default)]
struct TakenBack {
    journal: Option<Journal>,
    /// In a dry run, what taking it back would do.
    steps: Vec<String>,
}

impl TakenBack {
    /// Clients may have seen it.
    fn revision(&self) -> i64 {
        self.journal.as_ref().map_or(0, |journal| journal.revision)
    }
}

pub async fn restore<H: Platform>(
    fleet: &mut Fleet<H>,
    source: &H::Source,
    allow: Allow,
    terms: Terms<'_>,
) -> Result<(), Failure> {
    restores::check_members(&fleet.cluster, fleet.state(), &fleet.unreachable)?;
    // Before the old cluster runs again, whose sidecars could change what `latest` means.
    let snapshot = Box::pin(H::fetch(fleet, source)).await;
    let taken_back = take_back(fleet, false, terms).await?;
    let snapshot = snapshot?;
    fleet.check_orphans_are_of(snapshot.state.as_ref())?;
    if let Some(state) = fleet.state().or(snapshot.state.as_ref()) {
        restores::check_members(&fleet.cluster, Some(state), &fleet.unreachable)?;
        Box::pin(fleet.check_no_holder_is_left_out(state)).await?;
    }
    restores::check_old_data_is_kept(&fleet.cluster, &members_with_data(fleet).await?)?;
    identity::check(&snapshot, fleet.state(), allow)?;
    let next = merged(fleet, snapshot.state.as_ref())?;
    let known = H::known(source, &snapshot.data).await?;
    // Standing members' own stores have seen every revision that the bucket has.
    if fleet.state().is_none() && !known.failures.is_empty() {
        let refusal =
            Finding::error(Code::BumpUnknown, "a store that may know of later revisions cannot be listed")
                .evidence("the restored etcd could start below a revision that its clients have seen")
                .remedy("Mend that store, or name the stores that count with --from.");
        return Err([vec![refusal], known.failures].concat().into());
    }
    let live = survivors::most_advanced(fleet).await;
    let highest = known.highest.max(live.as_ref().map_or(0, |member| member.revision));
    let kind = observe(fleet).await?.swaps.kind_of_restore(highest);
    let replacement = Replacement {
        dataset: snapshot,
        next,
        highest,
        live,
        kind,
        kept: directory(fleet, kind),
        taken_back,
    };
    Box::pin(replace(fleet, replacement, terms)).await
}

/// Returns to the data that the last restore replaced. It is a restore like any other, so revisions only ever go up.
pub async fn undo<H: Platform>(fleet: &mut Fleet<H>, terms: Terms<'_>) -> Result<Undone, Failure> {
    restores::check_members(&fleet.cluster, fleet.state(), &fleet.unreachable)?;
    let taken_back = take_back(fleet, true, terms).await?;
    let undo = match taken_back.journal.as_ref().and_then(|journal| SwapKind::of_directory(&journal.kept)) {
        Some(SwapKind::Restore) => Undo::AlreadyDone,
        Some(_) => observe(fleet).await?.swaps.undo(),
        None => {
            fleet.check_orphans_are_of(None)?;
            observe(fleet).await?.swaps.undo()
        }
    };
    let (from, kept) = match undo {
        Undo::NothingKept => return Err(nothing_kept("no host keeps data from before a restore").into()),
        Undo::AlreadyDone => {
            if fleet.state().is_some() && !terms.dry_run {
                Box::pin(resume(fleet, terms.agreement)).await?;
            }
            return Ok(Undone::NeededNoSwap { steps: taken_back.steps });
        }
        Undo::Return { from, kept } => (from, kept),
    };
    let dataset = Box::pin(survivors::best_copy(fleet, &format!("etcd/{from}"), true)).await?;
    let dataset =
        dataset.ok_or_else(|| nothing_kept("the hosts had no usable etcd data before the last restore"))?;
    let next = merged(fleet, state_before(fleet, &from).await?.as_ref())?;
    let live = survivors::most_advanced(fleet).await;
    // If no member runs, their files say how far the restored data got. The bump is far more than a log can add.
    let highest = match &live {
        Some(member) => member.revision,
        None => Box::pin(survivors::best_copy(fleet, "etcd", false))
            .await?
            .map_or(0, |copy| copy.provenance.revision),
    };
    let replacement = Replacement { dataset, next, highest, live, kind: SwapKind::Undo, kept, taken_back };
    Box::pin(replace(fleet, replacement, terms)).await.map(|()| Undone::Swapped)
}

/// Without quorum, makes a new etcd cluster of the file's etcd hosts from the survivor whose log goes furthest.
pub async fn recover_quorum<H: Platform>(
    fleet: &mut Fleet<H>,
    terms: Terms<'_>,
) -> Result<Recovered, Failure> {
    fleet.standing()?.check_cas(fleet.now())?;
    let taken_back = take_back(fleet, false, terms).await?;
    let kept = directory(fleet, SwapKind::Restore);
    let reopen = Goal::Reopen { kept: kept.clone() };
    let stood_still =
        Box::pin(engine::pursue(fleet, &Goal::QuorumOrStandstill, terms.agreement, None)).await?;
    if stood_still.rounds.is_empty() {
        if taken_back.journal.is_none() && !has_swap_to_finish(fleet).await? {
            return Ok(Recovered::NothingNeeded);
        }
        return Box::pin(resume(fleet, terms.agreement)).await.map(|()| Recovered::Resumed);
    }
    let rebuilt = async {
        let dataset =
            Box::pin(survivors::best_copy(fleet, "etcd", true)).await?.ok_or_else(|| no_survivor(fleet))?;
        let next = merge(Some(fleet.standing()?), None, &fleet.cluster, &[])?;
        let replacement =
            Replacement { dataset, next, highest: 0, live: None, kind: SwapKind::Restore, kept, taken_back };
        Box::pin(replace(fleet, replacement, terms)).await
    };
    let Err(mut failure) = rebuilt.await else { return Ok(Recovered::Rebuilt) };
    if let Err(more) = Box::pin(engine::pursue(fleet, &reopen, terms.agreement, None)).await {
        failure.findings.extend(more.findings);
    }
    Err(failure)
}

/// Puts the hosts back as they were before a swap that was cut off, if there is one.
async fn take_back<H: Platform>(
    fleet: &mut Fleet<H>,
    is_undo: bool,
    terms: Terms<'_>,
) -> Result<TakenBack, Failure> {
    let Some(journal) = observe(fleet).await?.under_way.map(|under_way| under_way.journal) else {
        return Ok(TakenBack::default());
    };
    let (goal, mut steps) = (Goal::TakeBack { is_undo }, Vec::new());
    if terms.dry_run {
        fleet.events.warn(journal.unfinished());
        steps.extend(Box::pin(engine::preview(fleet, &goal)).await?.steps.iter().map(ToString::to_string));
    } else {
        fleet.events.step("an earlier restore was cut off, so the old data has to be put back first");
        Box::pin(engine::pursue(fleet, &goal, terms.agreement, None)).await?;
        fleet.trust_as_recorded().await?;
    }
    Ok(TakenBack { journal: Some(journal), steps })
}

fn merged<H: Platform>(fleet: &Fleet<H>, theirs: Option<&State>) -> Result<State, Finding> {
    merge(
        fleet.state(),
        theirs,
        &fleet.cluster,
        &fleet.hosts.system_images(fleet.state().map(|state| &state.images)),
    )
}

fn directory<H: Platform>(fleet: &Fleet<H>, kind: SwapKind) -> String {
    kind.directory(&fleet.hosts.now().strftime("%Y%m%dT%H%M%S%.3fZ").to_string())
}

async fn members_with_data<H: Platform>(fleet: &Fleet<H>) -> Result<Vec<String>, Failure> {
    let on_record = fleet.holders().filter(|machine| machine.recorded_roles.contains(&Role::Etcd));
    let with_data =
        async |machine: &Machine<H>| Ok(machine.has_etcd_data().await?.then(|| machine.name().to_owned()));
    Ok(on_each(on_record, with_data).await?.into_iter().flatten().collect())
}

/// Whether a swap was made and the cluster has not been seen to work since. A full etcd needs room first.
async fn has_swap_to_finish<H: Platform>(fleet: &Fleet<H>) -> Result<bool, Failure> {
    if !observe(fleet).await?.swaps.has_unfinished() {
        return Ok(false);
    }
    let alarms = Box::pin(etcd::survey(fleet, &etcd::view(fleet).await.answering)).await.alarms;
    Ok(alarms.iter().all(|alarm| alarm.kind != AlarmKind::NoSpace))
}

fn nothing_kept(why: &str) -> Finding {
    Finding::error(Code::NothingToUndo, "there is no restore to undo")
        .evidence(why)
        .remedy("Restore a snapshot instead.")
}

fn no_survivor<H: Platform>(fleet: &Fleet<H>) -> Finding {
    Finding::error(Code::EtcdNoSurvivor, "no host that answered has usable etcd data")
        .evidence(format!(
            "looked on the cluster's etcd hosts for {}/etcd/member/snap/db",
            fleet.cluster.data_dir()
        ))
        .remedy("Run `keelson snapshot restore latest --at end`.")
}
