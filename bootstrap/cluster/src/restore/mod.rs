//! Replaces the whole cluster's data: from a snapshot, from before the last restore, or from a survivor.
//!
//! All three verify and stage first, and then go through the one [`swap`], which can always be taken back.

mod identity;
mod journal;
mod loss;
mod salvage;
mod stage;
mod swap;

use jiff::Timestamp;
use keelson_backup::restore::{
    Fetched, Provenance, Shape, Source, fetch, private_directory, require_etcdutl,
};
use keelson_core::{Agreement, Code, Consent, Failure, Finding, Secret, units};
use keelson_format::{BUMP, MacKey, Verified};
use keelson_plan::state::holds_state;
use keelson_plan::{State, Wanted};
use keelson_spec::Role;
use serde::Serialize;

pub use self::identity::Allow;
pub(crate) use self::journal::note_ended;
use self::journal::{BEFORE, Journal, RETRIED};
pub use self::loss::Loss;
pub use self::salvage::{Recovered, recover_quorum, undo};
use crate::up::UserAddons;
use crate::{Machine, Site, addons, all_ok, each, up};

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

/// The state of the keelson cluster that a snapshot is from.
pub fn state_in(snapshot: &Verified) -> Result<Option<State>, Finding> {
    snapshot.state().map(State::parse).transpose()
}

/// The API servers' EncryptionConfiguration as of a snapshot.
pub fn encryption_config(snapshot: &Verified) -> Result<Option<Secret>, Finding> {
    Ok(state_in(snapshot)?.map(|state| state.encryption_config()))
}

pub async fn restore(
    site: &mut Site,
    mut source: Source,
    allow: Allow,
    terms: Terms<'_>,
) -> Result<(), Failure> {
    members(site)?;
    if let Some(state) = site.state() {
        source.keyring = source.keyring.with_mac_key(MacKey::new(&state.recovery.mac_key));
    }
    let scratch = private_directory()?;
    // Before the old cluster runs again, whose sidecars could change what `latest` means.
    let fetched = Box::pin(fetch(&source, scratch.path(), &site.events)).await;
    let unfinished = swap::take_back_unfinished(site, terms).await?;
    let fetched = fetched?;
    let theirs = state_in(&fetched.snapshot)?;
    site.check_orphans_are_of(theirs.as_ref())?;
    check_old_data_is_kept(site).await?;
    identity::check(&identity::Claims::of(&fetched.snapshot), site.state(), allow)?;
    let next = identity::merge(
        site.state(),
        theirs.as_ref(),
        &site.cluster,
        &site.images.system_images(site.state().map(|state| &state.images)),
    )?;
    let known = source.known(&fetched.snapshot).await?;
    // Standing members' own stores have seen every revision that the bucket has.
    if site.state().is_none() && !known.failures.is_empty() {
        let refusal =
            Finding::error(Code::BumpUnknown, "a store that may know of later revisions cannot be listed")
                .evidence("the restored etcd could start below a revision that its clients have seen")
                .remedy("Mend that store, or name the stores that count with --from.");
        return Err([vec![refusal], known.failures].concat().into());
    }
    let highest = known.highest.max(unfinished.map_or(0, |journal| journal.revision));
    let now = Timestamp::now();
    let is_retry = salvage::cut_off_after_swap(site, now).await?.is_some();
    let kept = journal::kept_name(if is_retry { RETRIED } else { BEFORE }, now);
    Box::pin(replace(site, Replacement { fetched, next, highest, kept }, terms)).await
}

/// Only the new members keep their old data. A host that gives up the role loses its own.
async fn check_old_data_is_kept(site: &Site) -> Result<(), Failure> {
    let on_record = site.holders().filter(|machine| machine.recorded_roles.contains(&Role::Etcd));
    let with_data =
        async |machine: &'_ Machine| Ok(machine.has_etcd_data().await?.then(|| machine.name().to_owned()));
    let with_data: Vec<_> = on_each(on_record, with_data).await?.into_iter().flatten().collect();
    let stays = |name: &String| site.cluster.node(name).is_some_and(|node| node.has(Role::Etcd));
    if with_data.is_empty() || with_data.iter().any(stays) {
        return Ok(());
    }
    let refusal = Finding::error(Code::RestoreNeedsMembers, "this restore would leave no copy of the data that it replaces")
        .evidence(format!("the data is on {}, and the file gives the etcd role only to others", with_data.join(", ")))
        .remedy("Leave one of them its etcd role until after the restore. If that data is not needed, move etcd/member away there.");
    Err(refusal.into())
}

struct Replacement {
    fetched: Fetched,
    /// Before it has followed the file.
    next: State,
    /// The highest revision that a client may have seen, besides the running members'.
    highest: i64,
    kept: String,
}

async fn replace(site: &mut Site, replacement: Replacement, terms: Terms<'_>) -> Result<(), Failure> {
    let Replacement { fetched, next, highest, kept } = replacement;
    require_etcdutl()?;
    let live = loss::most_advanced(site).await;
    let (provenance, corrupt_alarm) = (fetched.provenance(), fetched.snapshot.corrupt_alarm());
    let highest = highest.max(provenance.revision).max(live.as_ref().map_or(0, |(_, revision)| *revision));
    let (fetched, changes) = loss::compare(fetched, live.map(|(member, _)| member)).await?;
    let (fetched, mut stray_nodes) = loss::nodes_in(fetched).await?;
    stray_nodes.retain(|name| site.cluster.node(name).is_none());
    let shape = Shape { bump: highest - provenance.revision + BUMP, shrink: true, ..Shape::default() };
    let prepared = fetched.prepare(shape, &site.events).await?;

    let before = site.state().cloned();
    let mut consents = adopt(site, next).await?;
    let removed = consents.clone();
    let strays = stray_nodes.into_iter().map(|node| Consent::DeleteNode { node });
    consents.extend(strays.filter(|stray| !removed.iter().any(|consent| consent.covers(stray))));
    consents.extend(corrupt_alarm.map(|alarm| alarm.consent()));
    if !terms.dry_run {
        // What a killed restore staged would count against the room.
        stage::clear(site).await?;
    }
    stage::check_room(site, prepared.size).await?;
    crate::images::check(site, &[]).await?;
    check_new_hosts(site, before.as_ref()).await?;
    let names: Vec<_> = members(site)?.iter().map(|machine| machine.name().to_owned()).collect();
    let journal = Journal::new(&kept, names, prepared.revision, before.is_none());
    let kept = format!("{}/etcd/{kept}", site.cluster.data_dir());
    let steps = steps(&journal, prepared.size, &kept, &consents);
    let mut outline =
        Outline { provenance, new_revision: prepared.revision, steps, changes, kept, downtime_seconds: None };
    if terms.dry_run {
        (terms.report)(&outline);
        return Ok(());
    }
    let (source, changes) = (outline.provenance.to_string(), outline.changes.as_deref().map(loss::totals));
    consents.insert(0, Consent::ReplaceData { source, changes });
    terms.agreement.require(&consents)?;

    let traits = site.machines.iter().map(|(name, machine)| (name.clone(), machine.traits())).collect();
    let wanted = Wanted::render(&site.cluster, site.standing()?, &traits)?;
    stage::stage(site, &wanted, &prepared).await?;
    let downtime = swap::swap(site, &wanted, &journal, before).await?;
    outline.downtime_seconds = downtime.map(|span| span.as_millis() as f64 / 1e3);
    (terms.report)(&outline);
    converge(site, terms.agreement).await
}

/// A fault of a host that is in the cluster already is no reason to withhold its data, or to leave its API down.
async fn check_new_hosts(site: &mut Site, before: Option<&State>) -> Result<(), Failure> {
    let is_of_new_host = |finding: &Finding| match (before, &finding.host) {
        (None, _) => true,
        (Some(state), Some(host)) => !state.nodes.contains_key(host),
        (Some(_), None) => false,
    };
    // An earlier part of this command may have stopped containers.
    site.refresh_facts().await?;
    up::check_hosts(site, is_of_new_host).await
}

/// Works from the state that the restored cluster will have, and gives what in that needs consent.
async fn adopt(site: &mut Site, next: State) -> Result<Vec<Consent>, Failure> {
    let mut next = up::with_replaced_holders(site, &next).await?;
    // A host that is gone and no longer in the file must not count towards any majority.
    let mut reached = site.cluster.clone();
    let departed =
        site.machines.values().filter(|it| site.state().is_some() && site.cluster.node(it.name()).is_none());
    reached.nodes.extend(departed.map(|machine| machine.node.clone()));
    let recorded: Vec<_> = next.nodes.keys().cloned().collect();
    next.forget_departed(&reached);
    if site.state().is_none() {
        next.nodes.clear();
    }
    let gone = recorded.iter().filter(|name| site.cluster.node(name).is_none());
    let mut consents: Vec<_> = gone.map(|node| Consent::RemoveNode { node: node.clone() }).collect();
    let holders = site.cluster.nodes.iter().filter(|node| holds_state(&node.roles));
    site.recorded_holders = holders.map(|node| node.name.clone()).collect();
    site.check_majority()?;
    let version = site.state().map(|state| state.images.kubernetes.clone());
    if let Some(from) = version.filter(|from| *from != next.images.kubernetes) {
        consents.push(Consent::ChangeVersion { from, to: next.images.kubernetes.clone() });
    }
    let chosen = next.images.kubernetes.clone();
    site.adopt(next).await?;
    consents.extend(up::follow_file(site, up::Keep::Nothing).await?);
    let asked = &site.standing()?.images.kubernetes;
    if *asked != chosen {
        let refusal =
            Finding::error(Code::VersionSkew, format!("a restore cannot also change Kubernetes to {asked}"))
                .evidence("every API server would change at once, with no snapshot to go back to")
                .line(site.cluster.lines.of("kubernetes_version"))
                .remedy(format!("Set `kubernetes_version: {chosen}` for now, and upgrade afterwards."));
        return Err(Failure::bad_input(refusal));
    }
    Ok(consents)
}

fn steps(journal: &Journal, size: u64, kept: &str, more: &[Consent]) -> Vec<String> {
    let mut steps = vec![
        format!("stage {} on {}", units::bytes(size), journal.members.join(", ")),
        "stop the API servers, controllers, snapshot sidecars and etcd".to_owned(),
        format!("keep the old data in {kept}, and move the staged data in"),
        format!("start etcd at revision {}, and compare the members", journal.revision),
        "start the rest, and make the hosts match the file but for its addons".to_owned(),
    ];
    steps.extend(more.iter().map(ToString::to_string));
    steps
}

/// Starts what an earlier run left stopped. As after any restore, the user's addons stay as the data has them.
async fn resume(site: &mut Site, agreement: &Agreement<'_>) -> Result<(), Failure> {
    let before = site.state().cloned();
    site.check_majority()?;
    let consents = up::follow_file(site, up::Keep::Nothing).await?;
    check_new_hosts(site, before.as_ref()).await?;
    Box::pin(up::bring_up(site, UserAddons::Leave, consents, agreement)).await?;
    warn_of_other_addons(site).await;
    Ok(())
}

/// Applying the file's addons could run again the very Job that the restore was to undo. That is left to `up`.
async fn warn_of_other_addons(site: &Site) {
    let compare = async {
        let wanted = addons::wanted(site).await?;
        Ok::<_, Failure>(keelson_addons::pending(&site.kube_client().await?, &wanted).await?)
    };
    let evidence = match compare.await {
        Ok(changes) if changes.is_empty() => return,
        Ok(changes) => Vec::from_iter(changes.iter().map(|change| format!("`up` would {change}"))).join("\n"),
        Err(failure) => format!("they could not be compared: {failure}"),
    };
    site.events.warn(
        Finding::warning(
            Code::AddonsDiffer,
            "the addons are as the restored data has them, not as in the file",
        )
        .evidence(evidence)
        .remedy("Take out of the file what this restore was to undo, and then run `keelson up`."),
    );
}

/// Brings the cluster up on the new data. A failure also says that the data is back.
async fn converge(site: &mut Site, agreement: &Agreement<'_>) -> Result<(), Failure> {
    let brought_up = Box::pin(up::bring_up(site, UserAddons::Leave, Vec::new(), agreement)).await;
    let Err(Failure { mut findings, .. }) = brought_up else {
        warn_of_other_addons(site).await;
        return Ok(());
    };
    let addons = findings.extract_if(.., |finding| finding.code == Code::AddonsPending).count() > 0;
    let note = match addons {
        true => Finding::warning(Code::RestoredAddonsPending, "data restored, addons pending"),
        false => {
            Finding::warning(Code::RestoredNotConverged, "data restored, but the cluster is not fully up")
        }
    };
    findings.push(note.evidence("every member serves the restored data").remedy(
        "Mend the cause above and run `keelson etcd recover`, which finishes this and leaves the addons alone. \
         `keelson snapshot restore --undo` goes back.",
    ));
    Err(findings.into())
}

/// The file's etcd hosts. One that is left out would come back with the old data, as a cluster of its own.
fn members(site: &Site) -> Result<Vec<&Machine>, Failure> {
    let found = site.cluster.nodes_with(Role::Etcd).map(|node| site.machine(&node.name));
    all_ok(found.collect()).map_err(|Failure { mut findings, .. }| {
        findings.push(
            Finding::error(
                Code::RestoreNeedsMembers,
                "every etcd host of the file must take part, so nothing was changed",
            )
            .evidence("a member that is left out would come back with the old data")
            .remedy(
                "Bring the host back. If it is lost, take it out of the file or put another in its place.",
            ),
        );
        findings.into()
    })
}

/// Does `work` on all at once, and gives every failure.
async fn on_each<'a, T>(
    machines: impl IntoIterator<Item = &'a Machine>,
    work: impl AsyncFn(&'a Machine) -> Result<T, Finding>,
) -> Result<Vec<T>, Failure> {
    all_ok(each(machines.into_iter().map(|machine| work(machine))).await)
}
