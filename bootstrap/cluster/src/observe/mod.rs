//! Looks at the hosts, etcd and the API, as far as a goal needs. It changes nothing.

pub mod restores;

use std::collections::BTreeMap;
use std::time::Duration;

use k8s_openapi::api::core::v1::{self, Node};
use keelson_core::{Code, Failure, Finding};
use keelson_images::PartVersion;
use keelson_plan::goals::{AddonScope, Looks};
use keelson_plan::labels::{CORDONED, Marks, OWNED};
use keelson_plan::{ApiSeen, Component, ContainerSeen, HostSeen, Seen, State};
use keelson_spec::Taint;
use kube::ResourceExt;

use crate::fleet::RKE_LABEL;
use crate::health::components::uptime;
use crate::health::etcd::{self, EtcdView};
use crate::health::log::{self, LOG_LINES};
use crate::hosts::{Api, ApiOf, Host, Hosts, Platform};
use crate::{Fleet, Machine, each};

/// `state` is the one that the goal works from. A worker that stops answering is left out from here on.
pub async fn observe<H: Platform>(
    fleet: &mut Fleet<H>,
    looks: Looks,
    state: Option<&State>,
) -> Result<Seen, Failure> {
    let (found, restores, view) = {
        let fleet = &*fleet;
        let look = async |machine: &Machine<H>| {
            (machine.name().to_owned(), Box::pin(host(fleet, machine, looks, state)).await)
        };
        let restores =
            async { if looks.restores { restores::observe(fleet).await } else { Ok(Default::default()) } };
        let view = async { if looks.etcd { Some(Box::pin(etcd::view(fleet)).await) } else { None } };
        tokio::join!(each(fleet.machines.values().map(look)), Box::pin(restores), view)
    };
    let (mut hosts, mut failures) = (BTreeMap::new(), Vec::new());
    for (name, seen) in found {
        match seen {
            Ok(seen) => drop(hosts.insert(name, seen)),
            Err(why) if fleet.machines.get(&name).is_some_and(Machine::is_worker) => {
                fleet.leave_out(&name, why)
            }
            Err(why) => failures.push(why),
        }
    }
    if !failures.is_empty() {
        return Err(failures.into());
    }
    let mut seen = Seen {
        hosts,
        unreachable: fleet.unreachable.clone(),
        restores: restores?,
        stored_version: fleet.state().map(|state| state.images.kubernetes),
        version_being_left: fleet.state().and_then(|state| Some(state.upgrading_from.as_ref()?.kubernetes)),
        ..Seen::default()
    };
    let Some(view) = view else { return Ok(seen) };
    for (name, host) in &mut seen.hosts {
        host.containers.entry(Component::Etcd).and_modify(|it| it.works &= view.answering.contains(name));
        let tagged = || PartVersion::of_etcd_image(&host.containers.get(&Component::Etcd)?.image);
        host.etcd_version = view.versions.get(name).copied().or_else(tagged);
    }
    if let Some((state, addons)) = state.zip(looks.cluster) {
        let serves = |host: &HostSeen| host.containers.get(&Component::ApiServer).is_some_and(|it| it.works);
        let api = seen.hosts.iter().find(|(_, host)| serves(host)).and_then(|(name, _)| fleet.api_on(name));
        let in_api = async {
            match api {
                Some(api) => Box::pin(cluster(fleet, api, state, addons)).await.map(Some),
                None => Ok(None),
            }
        };
        let (api, ()) = tokio::join!(in_api, Box::pin(note_etcd_data(fleet, &view, &mut seen)));
        seen.api = api?;
    }
    seen.etcd_fault = view.split.or(seen.etcd_fault);
    (seen.etcd, seen.etcd_leader) = (view.seen, view.leader);
    Ok(seen)
}

async fn host<H: Platform>(
    fleet: &Fleet<H>,
    machine: &Machine<H>,
    looks: Looks,
    state: Option<&State>,
) -> Result<HostSeen, Finding> {
    let mut seen = HostSeen {
        address: fleet.addresses.get(machine.name()).copied(),
        traits: machine.traits(),
        is_holder: machine.holds_state(),
        ..HostSeen::default()
    };
    let is_adopting = state.is_some_and(|state| state.open_adoption().is_some());
    if is_adopting && looks.containers {
        let running = machine
            .host
            .containers()
            .await?
            .into_iter()
            .filter(|it| it.running && it.labels.contains_key(RKE_LABEL));
        seen.running_for_rke = running.map(|it| it.name).collect();
    }
    let containers = async { if looks.containers { containers(machine).await } else { Ok(BTreeMap::new()) } };
    let missing = async {
        let needs_images = looks.images && (looks.cluster.is_some() || !machine.is_worker() || is_adopting);
        match state.filter(|_| needs_images && fleet.cluster.node(machine.name()).is_some()) {
            Some(state) => H::missing_images(fleet, state, machine).await,
            None => Ok(Vec::new()),
        }
    };
    let Some(state) = state.filter(|_| looks.cluster.is_some()) else {
        (seen.containers, seen.missing_images) = tokio::try_join!(containers, missing)?;
        return Ok(seen);
    };
    let runtime = machine.path("runtime");
    let copy;
    (seen.containers, seen.missing_images, copy, seen.has_etcd_data, seen.has_runtime) = tokio::try_join!(
        containers,
        missing,
        machine.read_state(),
        machine.has_etcd_data(),
        machine.host.exists(&runtime)
    )?;
    seen.state_generation =
        copy.map(|copy| copy.ok().filter(|copy| copy == state).map_or(0, |copy| copy.generation));
    if let Some((server, api)) =
        seen.containers.get_mut(&Component::ApiServer).zip(fleet.api_on(machine.name()))
    {
        server.works = server.works && api.ready().await.is_ok();
        if has_just_crashed(fleet, machine, Component::ApiServer).await {
            seen.crashing.insert(Component::ApiServer);
        }
    }
    if state.former_holders.contains_key(machine.name()) {
        let snapshots = machine.host.list(&keelson_plan::snapshot_directory(&fleet.cluster)).await?;
        seen.keeps_snapshots = snapshots.iter().any(|entry| !entry.is_dir);
    }
    Ok(seen)
}

/// Each that runs counts as working.
pub async fn containers<H: Hosts>(
    machine: &Machine<H>,
) -> Result<BTreeMap<Component, ContainerSeen>, Finding> {
    let listed = machine.host.containers().await?;
    let named = |name: String| listed.iter().find(|container| container.name == name);
    let seen = |component: Component| {
        let (current, previous) = (named(component.container_name()), named(component.previous_name()));
        let image = current.or(previous)?.image.clone();
        let (hash, works) = current.map_or(("", false), |container| (container.hash(), container.running));
        Some((
            component,
            ContainerSeen { hash: hash.to_owned(), image, works, unsettled: previous.is_some() },
        ))
    };
    Ok(Component::ALL.into_iter().filter_map(seen).collect())
}

/// Only a quorum can say that one member's data is at fault, and give it other data.
async fn note_etcd_data<H: Platform>(fleet: &Fleet<H>, view: &EtcdView, seen: &mut Seen) {
    if view.seen.members().is_none() || view.split.is_some() {
        return;
    }
    let mut damaged = Vec::new();
    if view.answering.len() > 1 {
        let survey = etcd::survey(fleet, &view.answering).await;
        damaged = etcd::outvoted(fleet, &survey);
        let diverged =
            etcd::data_faults(fleet, &survey).into_iter().find(|finding| finding.code == Code::EtcdDiverged);
        seen.etcd_fault = diverged.filter(|_| damaged.is_empty());
    }
    for (name, host) in &mut seen.hosts {
        let is_down =
            host.has_etcd_data && host.containers.get(&Component::Etcd).is_some_and(|member| !member.works);
        host.is_etcd_data_damaged = damaged.contains(name);
        if let Some(machine) = fleet.machines.get(name).filter(|_| is_down) {
            host.is_etcd_data_damaged =
                blames_its_data(machine).await || has_other_founders_data(fleet, machine, view).await;
        }
        if let Some(machine) = fleet.machines.get(name).filter(|_| host.has_etcd_data)
            && has_just_crashed(fleet, machine, Component::Etcd).await
        {
            host.crashing.insert(Component::Etcd);
        }
    }
}

/// A first run with other founders leaves a member that runs, and that the quorum never hears from.
async fn has_other_founders_data<H: Hosts>(fleet: &Fleet<H>, machine: &Machine<H>, view: &EtcdView) -> bool {
    const TIME_TO_REPORT: Duration = Duration::from_secs(30);
    let url = fleet.addresses.get(machine.name()).copied().map(keelson_plan::peer_url);
    let mut members = view.seen.members().unwrap_or_default().iter();
    if !members.any(|it| Some(&it.peer_url) == url.as_ref() && !it.started && !it.learner) {
        return false;
    }
    let Ok(Some(status)) = machine.status(Component::Etcd).await else { return false };
    status.running && uptime(fleet, machine, &status).is_some_and(|span| span > TIME_TO_REPORT)
}

async fn has_just_crashed<H: Hosts>(fleet: &Fleet<H>, machine: &Machine<H>, component: Component) -> bool {
    const LATELY: Duration = Duration::from_secs(60);
    let Ok(Some(status)) = machine.status(component).await else { return false };
    status.restarts > 0 && uptime(fleet, machine, &status).is_some_and(|span| span < LATELY)
}

/// The log of a member that was stopped says nothing of today, so that one is started first.
async fn blames_its_data<H: Hosts>(machine: &Machine<H>) -> bool {
    let is_trying = machine
        .status(Component::Etcd)
        .await
        .is_ok_and(|it| it.is_some_and(|it| it.running || it.restarting));
    is_trying
        && log::etcd_data_fault(&machine.host.log_tail(&Component::Etcd.container_name(), LOG_LINES).await)
            .is_some()
}

async fn cluster<H: Platform>(
    fleet: &Fleet<H>,
    api: &ApiOf<H>,
    state: &State,
    addons: AddonScope,
) -> Result<ApiSeen, Failure> {
    let lists = async {
        Ok(tokio::try_join!(api.nodes(), api.has_access())
            .map_err(|error| error.finding("list the Nodes"))?)
    };
    let ((nodes, access_granted), changes) = tokio::try_join!(lists, H::addon_changes(fleet, state, addons))?;
    Ok(ApiSeen {
        addon_consents: changes.iter().filter_map(|change| change.consent.clone()).collect(),
        addon_changes: changes.into_iter().map(|change| change.description).collect(),
        ..api_seen(&nodes, access_granted)
    })
}

/// But for the addons.
pub fn api_seen(nodes: &[Node], access_granted: bool) -> ApiSeen {
    let cordoned = nodes.iter().filter(|node| node.annotations().contains_key(CORDONED));
    ApiSeen {
        nodes: nodes.iter().map(|node| (node.name_any(), marks(node))).collect(),
        cordoned: cordoned.map(Node::name_any).collect(),
        access_granted,
        ..ApiSeen::default()
    }
}

pub fn marks(node: &Node) -> Marks {
    Marks {
        labels: node.labels().clone(),
        taints: taints(node).map(taint).collect(),
        owned: node.annotations().get(OWNED).cloned(),
    }
}

pub fn taints(node: &Node) -> impl Iterator<Item = &v1::Taint> {
    node.spec.iter().flat_map(|spec| spec.taints.iter().flatten())
}

pub fn taint(taint: &v1::Taint) -> Taint {
    Taint {
        key: taint.key.clone(),
        value: taint.value.clone().unwrap_or_default(),
        effect: taint.effect.clone(),
    }
}
