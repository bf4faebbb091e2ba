//! The one way to change a cluster: follow the file, converge, and prove that it works.

mod converge;
mod follow;

use keelson_core::{Agreement, Code, Consent, Failure, Finding};
use keelson_plan::state::holds_state;
use keelson_plan::{Plan, State};
use keelson_spec::Role;

pub(crate) use self::converge::UserAddons;
use self::converge::{Round, converge};
pub(crate) use self::follow::{Keep, follow_file, with_replaced_holders};
use crate::preflight::preflight;
use crate::{Site, addons, verify};

/// What `up` would do first. Later plans may add what depends on etcd or the API answering.
pub async fn dry_run(site: &mut Site) -> Result<Plan, Failure> {
    let own = addons::load(site).await?;
    check_no_restore(site).await?;
    site.check_majority()?;
    let mut consents = follow_file(site, Keep::Nothing).await?;
    crate::images::check(site, &own).await?;
    let mut round = Round::plan(site, UserAddons::Apply(&own)).await?;
    consents.append(&mut round.plan.consents);
    Ok(Plan { consents, ..round.plan })
}

/// Makes the hosts match the file, and proves that the cluster works.
pub async fn up(site: &mut Site, agreement: &Agreement<'_>) -> Result<(), Failure> {
    up_with(site, agreement, |_| Ok(())).await
}

/// The same, with one more change to the state, such as the start of a rotation.
pub(crate) async fn up_with(
    site: &mut Site,
    agreement: &Agreement<'_>,
    change: impl FnOnce(&mut State) -> Result<(), Finding>,
) -> Result<(), Failure> {
    let own = addons::load(site).await?;
    check_no_restore(site).await?;
    site.check_majority()?;
    let consents = follow_file(site, Keep::RecoveryKey).await?;
    crate::images::check(site, &own).await?;
    check_hosts(site, |_| true).await?;
    site.adopt(site.standing()?.changed(change)?).await?;
    bring_up(site, UserAddons::Apply(&own), consents, agreement).await
}

/// Converges on the adopted state, writes the kubeconfig, and proves the result.
pub(crate) async fn bring_up(
    site: &mut Site,
    user_addons: UserAddons<'_>,
    consents: Vec<Consent>,
    agreement: &Agreement<'_>,
) -> Result<(), Failure> {
    let converged = converge(site, user_addons, consents, agreement).await;
    let mut findings = converged.as_ref().err().map(|failure| failure.findings.clone()).unwrap_or_default();
    if converged.as_ref().is_err_and(|failure| failure.bad_input) {
        return converged;
    }
    findings.extend(crate::images::keep_manifests(site).await);
    if converged.is_ok() || site.ready_api().await.is_ok() {
        findings.extend(site.write_kubeconfig().await.err().into_iter().flat_map(|failure| failure.findings));
    }
    if converged.is_ok() {
        findings.extend(prove(site, user_addons).await);
        findings.extend(crate::images::await_applications(site, |_| true).await);
    }
    findings.splice(0..0, site.missing_hosts());
    if !findings.is_empty() {
        return Err(findings.into());
    }
    crate::restore::note_ended(site).await?;
    let reminders = site.standing()?.exposed_keys().into_iter().chain(site.recovery_reminder());
    reminders.for_each(|reminder| site.events.warn(reminder));
    Ok(())
}

/// Runs the preflight. Its errors that do not `count` are shown as warnings. A worker that fails its checks is left
/// out, so that it does not keep the others down.
pub(crate) async fn check_hosts(site: &mut Site, counts: impl Fn(&Finding) -> bool) -> Result<(), Failure> {
    let findings = preflight(&site.cluster, &site.subjects().await?, &site.events).await;
    let (errors, warnings): (Vec<_>, Vec<_>) =
        findings.into_iter().partition(|finding| finding.is_error() && counts(finding));
    warnings.into_iter().for_each(|warning| site.events.warn(warning));
    let worker = |finding: &Finding| {
        finding
            .host
            .clone()
            .filter(|name| site.cluster.node(name).is_some_and(|node| !holds_state(&node.roles)))
    };
    let Some(workers) = errors.iter().map(worker).collect::<Option<Vec<_>>>() else {
        return Err([site.missing_hosts(), errors].concat().into());
    };
    for (name, finding) in workers.into_iter().zip(errors) {
        site.events.on(&name).step(format!("left out: {}", finding.message));
        site.leave_out(&name, finding);
    }
    Ok(())
}

async fn check_no_restore(site: &Site) -> Result<(), Finding> {
    for machine in site.machines.values().filter(|machine| machine.node.has(Role::Etcd)) {
        let marker = machine.path("restore.json");
        if machine.probe.exists(&marker).await? {
            return Err(Finding::error(
                Code::RestoreUnfinished,
                "a restore was cut off, and etcd's data may be half swapped",
            )
            .host(machine.name())
            .evidence(format!("{marker} is there"))
            .remedy("Run the same `keelson snapshot restore` again, or with --undo."));
        }
    }
    Ok(())
}

async fn prove(site: &Site, user_addons: UserAddons<'_>) -> Vec<Finding> {
    match addons::expects_network(site, user_addons.to_apply()).await {
        Err(unknown) => return vec![unknown],
        Ok(true) => {}
        Ok(false) => {
            site.events.warn(
                Finding::warning(
                    Code::NoPodNetwork,
                    "the nodes stay NotReady until a network plugin is installed",
                )
                .evidence("`network.plugin` is none, and no addon brings one")
                .remedy("Install one, and run `keelson up` again for the cluster's DNS."),
            );
            return Vec::new();
        }
    }
    let findings = site.measuring(verify::cluster(site, site.cluster.dns.built_in)).await;
    if findings.is_empty() {
        site.events.step("the nodes are Ready, and their pod network is seen to work");
    }
    findings
}
