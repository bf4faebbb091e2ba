//! The one way to change a cluster: observe, plan, apply, until nothing is left.

use std::collections::BTreeSet;
use std::time::Duration;

use keelson_addons::Addon;
use keelson_backup::RecoveryKey;
use keelson_core::{Failure, Finding, Secret, units};
use keelson_plan::state::{Inputs, KeyRotation, Recovery, holds_state};
use keelson_plan::{Plan, State, Step, Tuning, Wanted, plan, version};
use keelson_spec::Role;

use crate::apply::{Run, rewrite_secrets};
use crate::observe::observe;
use crate::preflight::preflight;
use crate::{Consent, Site, addons, each, files, now, verify};

/// What `up` would do first. Later plans may add what depends on etcd or the API answering.
pub async fn dry_run(site: &mut Site) -> Result<Plan, Failure> {
    let own = addons::load(site).await?;
    let mut consents = follow_file(site, Keep::Nothing).await?;
    crate::images::check(site, &own).await?;
    let mut round = Round::plan(site, &own).await?;
    consents.append(&mut round.plan.consents);
    Ok(Plan { consents, ..round.plan })
}

/// Makes the hosts match the file, and proves that the cluster works.
pub async fn up(site: &mut Site, consent: Consent<'_>) -> Result<(), Failure> {
    up_with(site, consent, |_| Ok(())).await
}

/// The same, with one more change to the state, such as the start of a rotation.
pub(crate) async fn up_with(
    site: &mut Site,
    consent: Consent<'_>,
    change: impl FnOnce(&mut State) -> Result<(), Finding>,
) -> Result<(), Failure> {
    let own = addons::load(site).await?;
    check_no_restore(site).await?;
    site.check_majority()?;
    let consents = follow_file(site, Keep::RecoveryKey).await?;
    crate::images::check(site, &own).await?;
    check_hosts(site).await?;
    site.adopt(site.standing()?.changed(change)?).await?;
    let converged = converge(site, &own, consents, consent).await;
    let mut findings = converged.as_ref().err().map(|failure| failure.findings.clone()).unwrap_or_default();
    if converged.as_ref().is_err_and(|failure| failure.bad_input) {
        return converged;
    }
    findings.extend(crate::images::keep_manifests(site).await);
    if site.ready_api().await.is_ok() {
        site.write_kubeconfig()?;
    }
    if converged.is_ok() {
        findings.extend(prove(site, &own).await);
        findings.extend(crate::images::await_applications(site, |_| true).await);
    }
    findings.splice(0..0, site.missing_hosts());
    if !findings.is_empty() {
        return Err(findings.into());
    }
    site.recovery_reminder().into_iter().for_each(|reminder| site.events.warn(reminder));
    Ok(())
}

/// A worker that fails its checks is left out, so that it does not keep the others down.
pub(crate) async fn check_hosts(site: &mut Site) -> Result<(), Failure> {
    let findings = preflight(&site.cluster, &site.subjects().await?, &site.events).await;
    let (errors, warnings): (Vec<_>, Vec<_>) = findings.into_iter().partition(Finding::is_error);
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
                "restore-unfinished",
                "a restore was cut off, and etcd's data may be half swapped",
            )
            .host(machine.name())
            .evidence(format!("{marker} is there"))
            .remedy("Run the same `keelson snapshot restore` again, or with --undo."));
        }
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keep {
    Nothing,
    RecoveryKey,
}

/// Adopts the state that the file asks for, and gives what in that needs consent. Nothing is written to a host.
pub(crate) async fn follow_file(site: &mut Site, keep: Keep) -> Result<Vec<String>, Failure> {
    if site.state().is_none() {
        site.check_majority()?;
    }
    let cluster = &site.cluster;
    let images = version::choose(
        cluster.kubernetes_version.as_deref(),
        site.state(),
        &site.images.system_images(site.state().map(|state| &state.images)),
    );
    let images =
        images.map_err(|finding| Failure::bad_input(finding.line(cluster.lines.of("kubernetes_version"))))?;
    let inputs = Inputs {
        cluster,
        images,
        applied_file: Secret::new(keelson_spec::without_credentials(&site.file).unwrap_or_default()),
        addresses: site.addresses.clone(),
        tuning: tuning(site).await,
        host_keys: site.dialer.host_keys(),
        now: now(),
    };
    let (next, consents) = match site.state() {
        Some(state) => {
            let next = state.follow(&inputs).map_err(Failure::bad_input)?;
            let consents = state.consents_for(&next);
            (next, consents)
        }
        None => {
            let founded = State::found(&inputs, recovery(site, keep)?).map_err(Finding::from)?;
            (founded.follow(&inputs).map_err(Failure::bad_input)?, Vec::new())
        }
    };
    site.adopt(next).await?;
    Ok(consents)
}

/// A key that is there already may open an earlier cluster's snapshots, so it is used and never replaced.
fn recovery(site: &Site, keep: Keep) -> Result<Recovery, Finding> {
    let found = files::read_recovery_key(&site.path)?;
    let is_new = found.is_none();
    let key = found.unwrap_or_else(RecoveryKey::generate);
    if is_new && keep == Keep::RecoveryKey {
        files::write_private(&site.recovery_key_path(), &key.expose())?;
    }
    Ok(Recovery { recipient: key.recipient(), mac_key: key.mac_key(), confirmed: false })
}

/// From a running etcd's whole life, which one busy minute does not move; else from a short probe of its disks.
async fn tuning(site: &Site) -> Tuning {
    let typical = async |name: &str| match site.state() {
        Some(_) => {
            let (_, metrics) = site.machines.get(name)?.probe.http_get(2381, "/metrics").await.ok()?.ok()?;
            mean_fsync(&metrics)
        }
        None => Some(site.machines.get(name)?.probe.fsync_latency(&site.cluster.data_dir()).await.ok()?.mean),
    };
    let measured = each(site.cluster.nodes_with(Role::Etcd).map(|node| typical(&node.name))).await;
    let slowest = measured.into_iter().flatten().max().unwrap_or_default();
    let tuning = Tuning::for_fsync(slowest);
    if tuning > site.state().map_or(Tuning::Normal, |state| state.tuning) {
        site.pace.set(keelson_core::Latency { commit: slowest * 2, commit_p99: slowest });
        let (took, (_, election), (lease, ..)) = (units::duration(slowest), tuning.raft(), tuning.lease());
        site.events.step(format!(
            "etcd's disk is slow, an fsync takes {took}: election timeout {election} ms, leases {lease} s"
        ));
    }
    tuning
}

fn mean_fsync(metrics: &str) -> Option<Duration> {
    /// Fewer would let the writes of a start-up decide.
    const LEAST_SAMPLES: f64 = 1000.0;
    let value = |part: &str| {
        let name = format!("etcd_disk_wal_fsync_duration_seconds_{part} ");
        metrics.lines().find_map(|line| line.strip_prefix(&name)?.parse::<f64>().ok())
    };
    Duration::try_from_secs_f64(value("sum")? / value("count").filter(|count| *count >= LEAST_SAMPLES)?).ok()
}

struct Round {
    wanted: Wanted,
    addons: Vec<Addon>,
    plan: Plan,
    /// The plan's consents include some for addons.
    removes_addons: bool,
}

impl Round {
    async fn plan(site: &mut Site, own: &[Addon]) -> Result<Self, Failure> {
        let traits = site.machines.iter().map(|(name, machine)| (name.clone(), machine.traits())).collect();
        let mut wanted = Wanted::render(&site.cluster, site.standing()?, &traits)?;
        let addons = addons::with_built_in(site, &wanted.dns_image, own).await;
        let observed = observe(site, &wanted, &addons).await?;
        if observed.seen.etcd.is_some() && !wanted.established {
            let established = site.standing()?.changed(|state| {
                state.established = true;
                Ok::<_, Finding>(())
            })?;
            (wanted.established, wanted.state_generation) = (true, established.generation);
            site.adopt(established).await?;
        }
        let mut plan = plan(&wanted, &observed.seen)
            .map_err(|refusal| [site.missing_hosts(), vec![refusal]].concat())?;
        let removes_addons = !observed.addon_consents.is_empty();
        plan.consents.extend(observed.addon_consents);
        Ok(Self { wanted, addons, plan, removes_addons })
    }
}

async fn converge(
    site: &mut Site,
    own: &[Addon],
    mut consents: Vec<String>,
    consent: Consent<'_>,
) -> Result<(), Failure> {
    let mut agreed = BTreeSet::new();
    let mut history: Vec<(u64, Plan)> = Vec::new();
    loop {
        let Round { wanted, addons, plan, removes_addons } = Round::plan(site, own).await?;
        consents.extend(plan.consents.iter().cloned());
        let new: Vec<_> = consents.drain(..).filter(|what| agreed.insert(what.clone())).collect();
        if !new.is_empty() {
            consent(&new.join(", and "))
                .map_err(|refusal| Failure { bad_input: history.is_empty(), ..refusal })?;
        }
        if plan.is_empty() {
            if !plan.held_back.is_empty() {
                return Err(plan.held_back.into());
            }
            if advance(site).await? {
                continue;
            }
            return Ok(());
        }
        let this = (wanted.state_generation, plan.clone());
        if history.iter().filter(|earlier| **earlier == this).count() > 1 {
            return Err(does_not_hold(&plan).into());
        }
        history.push(this);
        let run = Run::new(site, site.standing()?, &wanted, &addons, removes_addons);
        let failed = site.measuring(run.apply(&plan)).await;
        if !failed.is_empty() {
            return Err(explain(failed));
        }
    }
}

/// Once every host matches the state, moves it on to its next phase. False if there is none.
async fn advance(site: &mut Site) -> Result<bool, Failure> {
    let state = site.standing()?;
    let complete = site.missing_hosts().is_empty();
    if complete && state.key_rotation == Some(KeyRotation::Writing) {
        site.measuring(rewrite_secrets(site)).await?;
    }
    let next = state.changed(|next| {
        next.forget_departed(&site.cluster);
        // A host that missed a phase would be locked out by the next one.
        if complete { next.advance(&site.cluster, now()) } else { Ok(()) }
    });
    let next = next.map_err(Finding::from)?;
    for name in state
        .nodes
        .keys()
        .filter(|name| !next.nodes.contains_key(*name) && !site.machines.contains_key(*name))
    {
        let warning = Finding::warning("host-not-cleaned", "this node was removed without reaching its host")
            .host(name);
        site.events.warn(warning.evidence(site.unreachable.get(name).map_or("", |why| &why.message)).remedy(
            "If it comes back, clear it with `keelson remove` and a file that lists it alone. \
             If it had the etcd or controlplane role it holds the authorities' keys: run `keelson cert rotate --ca`.",
        ));
    }
    let moved = next.generation != state.generation;
    site.adopt(next).await?;
    Ok(moved)
}

fn does_not_hold(plan: &Plan) -> Finding {
    let steps: Vec<_> = plan.steps().map(Step::to_string).collect();
    Finding::error("change-does-not-hold", "the same steps succeeded twice and are needed again")
        .evidence(steps.join("\n"))
        .remedy(
            "Something else undoes them, or a component fails soon after it starts. Run `keelson doctor`.",
        )
}

/// Each cause once, and those of the cluster before those of its addons, which they may explain.
fn explain(mut failed: Vec<(&Step, Failure)>) -> Failure {
    let is_addons = |step: &Step| matches!(step, Step::ApplyAddons { .. });
    failed.sort_by_key(|(step, _)| is_addons(step));
    let note = failed.iter().all(|(step, _)| is_addons(step)).then(addons::pending_note);
    let mut findings = Vec::new();
    for finding in failed.into_iter().flat_map(|(_, failure)| failure.findings).chain(note) {
        if !findings.contains(&finding) {
            findings.push(finding);
        }
    }
    findings.into()
}

async fn prove(site: &Site, own: &[Addon]) -> Vec<Finding> {
    if !addons::expects_network(site, own).await {
        let warning =
            Finding::warning("no-pod-network", "the nodes stay NotReady until a network plugin is installed")
                .evidence("`network.plugin` is none, and the file has no addons")
                .remedy("Install one, and run `keelson up` again for the cluster's DNS.");
        site.events.warn(warning);
        return Vec::new();
    }
    let findings = site.measuring(verify::cluster(site, site.cluster.dns.built_in)).await;
    if findings.is_empty() {
        site.events.step("the nodes are Ready, and their pod network is seen to work");
    }
    findings
}
