//! `up`: follows the file, converges, and proves that the cluster works.

mod follow;

use keelson_core::{Agreement, Failure, Finding};
use keelson_plan::State;
use keelson_plan::goals::{AddonScope, Goal, Target};
use keelson_plan::state::{Rotation, holds_state};

pub(crate) use self::follow::{Followed, Purpose, follow_file, with_replaced_holders};
use crate::hosts::Platform;
use crate::{Fleet, Preview, engine, kubeconfig, observe, recovery_key};

/// Makes the hosts match the file, with these rotations begun, and proves that the cluster works.
pub async fn up<H: Platform>(
    fleet: &mut Fleet<H>,
    rotations: &[Rotation],
    agreement: &Agreement<'_>,
) -> Result<(), Failure> {
    let target = Box::pin(target(fleet, rotations, Purpose::Change)).await?;
    check_hosts(fleet, |_| true).await?;
    bring_up(fleet, target, agreement).await
}

/// What [`up`] would do first. Later plans may add what depends on etcd or the API answering.
pub async fn dry_run<H: Platform>(fleet: &mut Fleet<H>, rotations: &[Rotation]) -> Result<Preview, Failure> {
    let target = Box::pin(target(fleet, rotations, Purpose::DryRun)).await?;
    let later = target.state.rotations_left().into_iter().map(str::to_owned).collect();
    let unfit = check_hosts(fleet, |_| true).await.err().map(|failure| failure.findings).unwrap_or_default();
    let preview = engine::preview(fleet, &Goal::Match(Box::new(target))).await;
    let preview = preview.map_err(|failure| with_missing_hosts(fleet, failure))?;
    let obstacles = with_missing_hosts(fleet, [unfit, preview.obstacles].concat().into()).findings;
    Ok(Preview { later, obstacles, ..preview })
}

/// All that can be refused before a host is looked at closely.
async fn target<H: Platform>(
    fleet: &mut Fleet<H>,
    rotations: &[Rotation],
    purpose: Purpose,
) -> Result<Target, Failure> {
    fleet.state().map_or(Ok(()), State::check_no_open_adoption)?;
    if !rotations.is_empty() {
        fleet.standing()?;
    }
    rotations.iter().try_for_each(|rotation| rotation.check(&fleet.cluster)).map_err(Failure::bad_input)?;
    H::load_addons(fleet).await?;
    observe::restores::observe(fleet).await?.check_none_under_way()?;
    fleet.check_majority()?;
    let Followed { state, consents } = follow_file(fleet, fleet.state(), rotations, purpose).await?;
    state.check_cas(fleet.now())?;
    H::check_images(fleet, &state, AddonScope::All).await?;
    Ok(Target { state, consents, addons: AddonScope::All })
}

/// Pursues the target, and leaves the operator a kubeconfig if the API answers.
pub(crate) async fn bring_up<H: Platform>(
    fleet: &mut Fleet<H>,
    target: Target,
    agreement: &Agreement<'_>,
) -> Result<(), Failure> {
    let outcome =
        Box::pin(engine::pursue(fleet, &Goal::Match(Box::new(target)), agreement, None)).await.map(drop);
    if outcome.as_ref().is_err_and(|failure| failure.bad_input) {
        return outcome;
    }
    let mut findings = outcome.err().map(|failure| failure.findings).unwrap_or_default();
    if findings.is_empty() || fleet.ready_api().await.is_ok() {
        findings
            .extend(kubeconfig::write(fleet).await.err().into_iter().flat_map(|failure| failure.findings));
    }
    findings.extend(H::keep_manifests(fleet).await);
    if !findings.is_empty() {
        return Err(with_missing_hosts(fleet, findings.into()));
    }
    let state = fleet.standing()?;
    state
        .exposed_keys()
        .into_iter()
        .chain(recovery_key::reminder(state))
        .for_each(|it| fleet.events.warn(it));
    Ok(())
}

/// They come first, since they may explain the rest.
fn with_missing_hosts<H: Platform>(fleet: &Fleet<H>, mut failure: Failure) -> Failure {
    let missing = fleet.missing_hosts();
    failure.findings.retain(|finding| !missing.contains(finding));
    failure.findings.splice(..0, missing);
    failure
}

/// Runs the preflight. Its errors that do not `count` are shown as warnings. A worker that fails its checks is left
/// out, so that it does not keep the others down; but no upgrade begins without it.
pub(crate) async fn check_hosts<H: Platform>(
    fleet: &mut Fleet<H>,
    counts: impl Fn(&Finding) -> bool,
) -> Result<(), Failure> {
    let findings = Box::pin(H::preflight(fleet)).await?;
    let (errors, warnings): (Vec<_>, Vec<_>) =
        findings.into_iter().partition(|finding| finding.is_error() && counts(finding));
    warnings.into_iter().for_each(|warning| fleet.events.warn(warning));
    // The control planes would go ahead to a version that such a worker cannot follow.
    let is_upgrade =
        fleet.state().is_some_and(|state| Some(state.images.kubernetes) < fleet.next_kubernetes());
    let worker = |finding: &Finding| {
        finding
            .host
            .clone()
            .filter(|_| !is_upgrade)
            .filter(|name| fleet.cluster.node(name).is_some_and(|node| !holds_state(&node.roles)))
    };
    let Some(workers) = errors.iter().map(worker).collect::<Option<Vec<_>>>() else {
        return Err([fleet.missing_hosts(), errors].concat().into());
    };
    for (name, finding) in workers.into_iter().zip(errors) {
        fleet.events.on(&name).step(format!("left out: {}", finding.message));
        fleet.leave_out(&name, finding);
    }
    Ok(())
}
