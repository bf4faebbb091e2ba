//! Stop, swap and start; and the way back.
//!
//! No API server is started while the journal is on the hosts. So no client has seen the new data, and going
//! back is only renaming. But Docker starts stopped containers when a host boots: then the new data is kept too.

use std::time::{Duration, Instant};

use bollard::query_parameters::StopContainerOptions;
use keelson_core::{Code, Consent, Failure, Finding, Progress, Wait, units};
use keelson_etcd::{Cause, survey};
use keelson_plan::state::holds_state;
use keelson_plan::{Component, State, Wanted, version};

use super::journal::{self, Journal};
use super::stage::STAGED;
use super::{Terms, members, on_each};
use crate::containers::previous_name;
use crate::{Machine, Site, diagnose, each};

/// In the order in which they stop, with the seconds that each gets. The sidecar needs its to store the last
/// changes. The others would only wait for watches that never end, or for peers that are stopping too.
const STOPS: [(&[Component], i32); 3] =
    [(&Component::CONTROL_PLANE, 0), (&[Component::Snapshots], 6), (&[Component::Etcd], 1)];
/// They reach the API with credentials that another cluster's authority would not accept.
const CLIENTS: [Component; 3] = [Component::Agent, Component::Kubelet, Component::Proxy];

/// Gives the API's downtime, unless its servers have to be made anew.
pub(super) async fn swap(
    site: &mut Site,
    wanted: &Wanted,
    journal: &Journal,
    before: Option<State>,
) -> Result<Option<Duration>, Failure> {
    on_each(members(site)?, async |machine| journal.begin(machine).await).await?;
    if let Some(before) = &before {
        let stays =
            |machine: &&Machine| site.cluster.node(machine.name()).is_some_and(|it| holds_state(&it.roles));
        on_each(servers(site).filter(stays), async |machine| journal.keep_state(machine, before).await)
            .await?;
    }
    let mut stopped = Instant::now();
    let forward = async {
        on_each(members(site)?, async |machine| journal.mark(machine).await).await?;
        site.events.step("stopping the API servers and etcd");
        stopped = Instant::now();
        stop_everywhere(site).await?;
        on_each(members(site)?, async |machine| move_in(machine, journal).await).await?;
        site.write_state().await?;
        site.events.step("swapped the data; starting etcd");
        let cluster_id = &site.standing()?.cluster_id;
        on_each(members(site)?, async |machine| start_etcd(machine, wanted, cluster_id).await).await?;
        await_agreement(site, journal).await?;
        on_each(members(site)?, Journal::unmark).await
    };
    if let Err(Failure { mut findings, .. }) = Box::pin(forward).await {
        match take_back(site, journal).await {
            Ok(()) => findings.push(
                Finding::warning(
                    Code::RestoreTakenBack,
                    "the restore failed, and the hosts are as they were",
                )
                .evidence("the old data is in place again, and what ran before has been started")
                .remedy("Mend the cause above, and run the restore again."),
            ),
            Err(failure) => findings.extend(failure.findings.into_iter().chain([unfinished(journal)])),
        }
        return Err(findings.into());
    }
    site.events.step(format!("every member serves the restored data, at revision {}", journal.revision));
    let state = site.standing()?;
    let new_authority = before.iter().any(|old| old.kubernetes_authority != state.kubernetes_authority);
    let older_version =
        before.iter().any(|old| version::is_older(&state.images.kubernetes, &old.images.kubernetes));
    let clients: &[Component] = match (new_authority, older_version) {
        (true, _) => &CLIENTS,
        // They must not be newer than the API servers. Pods run on without them.
        (false, true) => &[Component::Kubelet, Component::Proxy],
        (false, false) => &[],
    };
    let halt_clients =
        async |machine: &Machine| Some((machine.name().to_owned(), halt(machine, clients, 1).await.err()?));
    for (name, why) in each(site.machines.values().map(halt_clients)).await.into_iter().flatten() {
        site.leave_out(&name, why);
    }
    if !on_each(servers(site), async |machine| resume(machine, wanted).await).await?.contains(&true) {
        return Ok(None);
    }
    let look = async || site.ready_api().await.map_or_else(Progress::Pending, |_| Progress::Done(()));
    // If it does not come, converging finds out why.
    let ready = site.measuring(Wait::new("the API", &site.pace, &site.events).until(&look)).await;
    let downtime = ready.ok().map(|()| stopped.elapsed());
    downtime
        .iter()
        .for_each(|span| site.events.step(format!("the API is back after {}", units::duration(*span))));
    Ok(downtime)
}

fn unfinished(journal: &Journal) -> Finding {
    Finding::error(Code::RestoreUnfinished, "a restore was cut off, and etcd's data may be half swapped")
        .evidence(format!(
            "its members are {}, and the old data is kept in etcd/{}",
            journal.members.join(", "),
            journal.kept
        ))
        .remedy("With those hosts in the file and reachable, run the restore again, or with --undo.")
}

/// The hosts that run etcd or an API server, or are to. A worker's fault must not keep those stopped.
pub(super) fn servers(site: &Site) -> impl Iterator<Item = &Machine> + Clone {
    site.machines.values().filter(|machine| machine.holds_state() || holds_state(&machine.node.roles))
}

async fn stop<'a>(machines: impl Iterator<Item = &'a Machine> + Clone) -> Result<(), Failure> {
    for (components, seconds) in STOPS {
        on_each(machines.clone(), async |machine| halt(machine, components, seconds).await).await?;
    }
    Ok(())
}

/// A worker may still have an API server or a member, if the run that demoted it was cut off. One that cannot be
/// asked must not fail the swap; converging looks at it again.
async fn stop_everywhere(site: &Site) -> Result<(), Failure> {
    let workers = site.machines.values().filter(|it| servers(site).all(|server| server.name() != it.name()));
    let (stopped, _) = tokio::join!(stop(servers(site)), stop(workers));
    stopped
}

pub(super) async fn halt(machine: &Machine, components: &[Component], seconds: i32) -> Result<(), Finding> {
    let halt = async |name: String| {
        if machine.life(&name).await?.is_none() {
            return Ok(());
        }
        let options = StopContainerOptions { t: Some(seconds), ..Default::default() };
        let stopped = machine.host.docker().stop_container(&name, Some(options)).await;
        stopped.map_err(|error| machine.host.error(&format!("stop {name}"), &error))
    };
    futures::future::try_join_all(components.iter().map(|it| halt(it.container_name()))).await.map(drop)
}

/// The old directory is moved even if it is empty: that it has moved shows that `member/` is the new data.
async fn move_in(machine: &Machine, journal: &Journal) -> Result<(), Finding> {
    let data = machine.path("etcd/member");
    machine.probe.make_dir(&data).await?;
    machine.probe.rename(&data, &journal.old_data(machine)).await?;
    machine.probe.rename(&machine.path(&format!("{STAGED}/member")), &data).await?;
    machine.probe.remove(&machine.path(STAGED)).await
}

async fn start_etcd(machine: &Machine, wanted: &Wanted, cluster_id: &str) -> Result<(), Finding> {
    let (name, container) =
        (Component::Etcd.container_name(), &wanted.nodes[machine.name()].containers[&Component::Etcd]);
    match machine.life(&name).await? {
        Some(life) if life.hash == container.hash() => return machine.start_container(&name).await,
        Some(_) if machine.life(&previous_name(Component::Etcd)).await?.is_none() => {
            machine.set_aside(Component::Etcd).await?
        }
        _ => {}
    }
    machine.run(container, cluster_id, &[]).await
}

/// Members that were given different data would form a cluster all the same.
async fn await_agreement(site: &Site, journal: &Journal) -> Result<(), Failure> {
    let mut connection = site.etcd_connection();
    let clients = journal.members.iter().filter_map(|name| site.etcd_on(name));
    connection.endpoints = clients.map(|member| member.endpoint().to_owned()).collect();
    let look = async || {
        for name in &journal.members {
            let (Ok(machine), Some(member)) = (site.machine(name), site.etcd_on(name)) else { continue };
            let Err(error) = member.clone().with_timeout(Duration::from_secs(3)).revision().await else {
                continue;
            };
            let crashes =
                on_each(journal.members.iter().filter_map(|name| site.machines.get(name)), async |it| {
                    diagnose::crash(site, it, Component::Etcd, 0).await
                });
            return match crashes.await.unwrap_or_default().into_iter().flatten().next() {
                Some(crash) => Progress::Failed(crash),
                None => Progress::pending(
                    format!("{}: {}", machine.name(), error.detail),
                    error.cause == Cause::Silent,
                ),
            };
        }
        Progress::Done(())
    };
    // etcd reads its whole database before it serves.
    let size = on_each(members(site)?, async |it| it.probe.list(&it.path("etcd/member/snap")).await).await?;
    let floor =
        Duration::from_secs(size.iter().flatten().map(|file| file.size >> 20).max().unwrap_or(0) + 120);
    let wait = Wait::new("the restored etcd", &site.pace, &site.events).floor(floor);
    site.measuring(wait.until(&look)).await?;
    let faults: Vec<_> =
        site.etcd_findings(&survey(&connection).await).into_iter().filter(Finding::is_error).collect();
    if faults.is_empty() { Ok(()) } else { Err(faults.into()) }
}

/// Starts the stopped containers that are still the wanted ones. True if an API server is among them.
///
/// Those that are not fit for the new data go, since Docker would start them at boot.
async fn resume(machine: &Machine, wanted: &Wanted) -> Result<bool, Finding> {
    let Some(node) = wanted.nodes.get(machine.name()) else { return Ok(false) };
    let mut serves = false;
    for component in Component::CONTROL_PLANE.into_iter().chain([Component::Snapshots]) {
        let name = component.container_name();
        let Some((life, container)) = machine.life(&name).await?.zip(node.containers.get(&component)) else {
            continue;
        };
        if life.hash == container.hash() {
            machine.start_container(&name).await?;
            serves |= component == Component::ApiServer;
        } else if !machine.can_stand_in(&life, container).await? {
            machine.kill_container(&name).await?;
            machine.tidy(component, None).await?;
        }
    }
    if let Some(etcd) = node.containers.get(&Component::Etcd) {
        machine.tidy(Component::Etcd, Some(&etcd.hash())).await?;
    }
    Ok(serves)
}

/// The journal of a swap that was cut off. Unless it is a dry run, the operator has agreed to take that back.
pub(super) async fn find_unfinished(site: &Site, terms: Terms<'_>) -> Result<Option<Journal>, Failure> {
    let Some(journal) = Journal::find(site).await? else { return Ok(None) };
    if terms.dry_run {
        site.events.warn(unfinished(&journal));
    } else {
        terms.agreement.require(&[Consent::TakeBackRestore])?;
        site.events.step("an earlier restore was cut off; putting the old data back first");
    }
    Ok(Some(journal))
}

/// Puts the hosts back as they were before a swap that was cut off, and gives its journal.
pub(super) async fn take_back_unfinished(
    site: &mut Site,
    terms: Terms<'_>,
) -> Result<Option<Journal>, Failure> {
    let unfinished = find_unfinished(site, terms).await?;
    if let Some(journal) = unfinished.as_ref().filter(|_| !terms.dry_run) {
        take_back(site, journal).await?;
    }
    Ok(unfinished)
}

/// Every step can run twice.
pub(super) async fn take_back(site: &mut Site, journal: &Journal) -> Result<(), Failure> {
    // One that is still in the file would come back half swapped. One that left it is lost.
    if journal
        .members
        .iter()
        .any(|name| site.cluster.node(name).is_some() && !site.machines.contains_key(name))
    {
        return Err([site.missing_hosts(), vec![unfinished(journal)]].concat().into());
    }
    if site.state().is_some() && journal.is_unknown_to_holders(site).await? {
        return take_back_on_newcomers(site, journal).await;
    }
    let before = journal::state_before(site, &journal.kept).await?;
    let is_member = |machine: &&Machine| journal.members.iter().any(|name| name == machine.name());
    // Marks may be half removed, and the next run must not take this for a finished swap.
    on_each(site.machines.values().filter(is_member), async |machine| journal.mark(machine).await).await?;
    if has_running_api(site).await? {
        for machine in site.machines.values().filter(is_member) {
            if machine.probe.exists(&journal.old_data(machine)).await? {
                machine.probe.make_dir(&journal.abandoned(machine)).await?;
            }
        }
    }
    stop_everywhere(site).await?;
    on_each(site.machines.values().filter(is_member), async |machine| move_out(machine, journal).await)
        .await?;
    match before {
        Some(before) => {
            let generation = site.state().map_or(0, |state| state.generation).max(before.generation) + 1;
            site.adopt(State { generation, ..before }).await?;
            site.write_state().await?;
        }
        None if !journal.founds => {}
        None => {
            on_each(servers(site), async |machine| machine.probe.remove(&machine.path("state")).await)
                .await?;
            site.forget_state();
        }
    }
    on_each(servers(site), start_again).await?;
    on_each(servers(site), Journal::unmark).await?;
    on_each(servers(site), async |machine| journal.forget(machine).await).await.map(drop)
}

/// The cluster on record took no part in this swap, so its data and its state stay as they are.
async fn take_back_on_newcomers(site: &Site, journal: &Journal) -> Result<(), Failure> {
    let newcomers = servers(site).filter(|machine| !machine.holds_state());
    stop(newcomers.clone()).await?;
    let take_back = async |machine: &Machine| {
        move_out(machine, journal).await?;
        Journal::unmark(machine).await?;
        journal.forget(machine).await
    };
    on_each(newcomers, take_back).await?;
    on_each(site.holders(), start_again).await?;
    on_each(site.holders(), Journal::unmark).await.map(drop)
}

async fn has_running_api(site: &Site) -> Result<bool, Finding> {
    for machine in servers(site) {
        if machine.life(&Component::ApiServer.container_name()).await?.is_some_and(|life| life.running) {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn move_out(machine: &Machine, journal: &Journal) -> Result<(), Finding> {
    let (data, old) = (machine.path("etcd/member"), journal.old_data(machine));
    if machine.probe.exists(&old).await? {
        let abandoned = journal.abandoned(machine);
        if machine.probe.exists(&abandoned).await? && machine.has_etcd_data().await? {
            machine.probe.rename(&data, &format!("{abandoned}/member-{}", crate::now())).await?;
        }
        machine.probe.remove(&data).await?;
        machine.probe.rename(&old, &data).await?;
    }
    machine.probe.remove(&machine.path(STAGED)).await?;
    if machine.life(&previous_name(Component::Etcd)).await?.is_some() {
        machine.put_back(Component::Etcd).await?;
    }
    if !machine.has_etcd_data().await? {
        machine.remove_container(&Component::Etcd.container_name()).await?;
    }
    Ok(())
}

pub(super) async fn start_again(machine: &Machine) -> Result<(), Finding> {
    for component in STOPS.iter().rev().flat_map(|(components, _)| *components) {
        // Without its data, etcd would found an empty cluster.
        let may_start = *component != Component::Etcd || machine.has_etcd_data().await?;
        if may_start && machine.life(&component.container_name()).await?.is_some() {
            machine.start_container(&component.container_name()).await?;
        }
    }
    Ok(())
}
