//! Looks at the hosts, etcd and the API. It changes nothing.

mod etcd;

use std::collections::BTreeMap;

use keelson_addons::{Addon, Change};
use keelson_core::{Failure, Finding};
use keelson_plan::labels::{CORDONED, Marks, OWNED};
use keelson_plan::{ApiSeen, Component, ContainerSeen, ETCD_LOG, HostSeen, Seen, Wanted, access};
use keelson_spec::Taint;
use serde_json::Value;

pub use self::etcd::{etcd, etcd_when_known};
use crate::api::{Api, ApiError, items, text};
use crate::containers::{self, previous_name};
use crate::{Machine, Site, all_ok, each};

pub struct Observation {
    pub seen: Seen,
    /// What applying the addons would change. Empty while no API server can say.
    pub addon_changes: Vec<Change>,
}

/// An election takes a second or two, and what is taken for down is restarted all at once.
const LOOKS_BEFORE_DOWN: usize = 4;

pub async fn observe(site: &Site, wanted: &Wanted, addons: &[Addon]) -> Result<Observation, Failure> {
    for _ in 1..LOOKS_BEFORE_DOWN {
        let observed = look(site, wanted, addons).await?;
        let is_at_risk = |(name, host): (&String, &HostSeen)| {
            let wanted = wanted.nodes.get(name).into_iter().flat_map(|node| &node.containers);
            wanted.filter(|(component, _)| matches!(component, Component::Etcd | Component::ApiServer)).any(
                |(component, wanted)| {
                    host.containers
                        .get(component)
                        .is_some_and(|seen| !seen.works && seen.hash != wanted.hash())
                },
            )
        };
        if !observed.seen.hosts.iter().any(is_at_risk) {
            return Ok(observed);
        }
        await_election(site).await?;
    }
    look(site, wanted, addons).await
}

/// Gives etcd the time that it may need to elect a leader.
pub async fn await_election(site: &Site) -> Result<(), Failure> {
    let (_, election_timeout) = site.standing()?.tuning.raft();
    tokio::time::sleep(std::time::Duration::from_millis(u64::from(election_timeout) * 2)).await;
    Ok(())
}

async fn look(site: &Site, wanted: &Wanted, addons: &[Addon]) -> Result<Observation, Failure> {
    let hosts = each(site.machines.values().map(|machine| host(site, machine, wanted)));
    let (hosts, etcd) = tokio::join!(hosts, etcd_when_known(site));
    let etcd = etcd?;
    if let Some(split) = etcd.split {
        return Err(split.into());
    }
    let mut hosts: BTreeMap<_, _> = all_ok(hosts)?.into_iter().collect();
    for (name, host) in &mut hosts {
        if let Some(container) = host.containers.get_mut(&Component::Etcd) {
            container.works &= etcd.answering.contains(name);
        }
    }
    let serving =
        hosts.iter().find(|(_, host)| host.containers.get(&Component::ApiServer).is_some_and(|it| it.works));
    let (api, addon_changes) = match serving.and_then(|(name, _)| site.api_on(name)) {
        Some(api) => cluster(api, addons).await.map(|(seen, changes)| (Some(seen), changes))?,
        None => (None, Vec::new()),
    };
    let stored_version = site.stored_state().map(|state| state.images.kubernetes);
    Ok(Observation { seen: Seen { hosts, etcd: etcd.seen, api, stored_version }, addon_changes })
}

async fn host(site: &Site, machine: &Machine, wanted: &Wanted) -> Result<(String, HostSeen), Finding> {
    let missing = async {
        match wanted.nodes.get(machine.name()) {
            Some(node) => site.images.missing(site, machine, node).await,
            None => Ok(Vec::new()),
        }
    };
    let (listed, state, has_etcd_data, missing_images) = tokio::try_join!(
        containers::list(&machine.host),
        machine.read_state(),
        machine.has_etcd_data(),
        missing
    )?;
    let mut containers = BTreeMap::new();
    for component in Component::ALL {
        let named = |name: String| listed.iter().find(|container| container.name == name);
        let (current, previous) = (named(component.container_name()), named(previous_name(component)));
        let mut works = current.is_some_and(|container| container.running);
        if let Some(api) = site.api_on(machine.name()).filter(|_| works && component == Component::ApiServer)
        {
            works = api.ready().await.is_ok();
        }
        if current.or(previous).is_some() {
            let hash = current.map_or("", |container| container.hash()).to_owned();
            containers.insert(component, ContainerSeen { hash, works, unsettled: previous.is_some() });
        }
    }
    let has_runtime = machine.probe.exists(&machine.path("runtime")).await?;
    // Two runs that were cut off can each have written their own state under one number.
    let is_wanted = |copy: &keelson_plan::State| Some(copy) == site.state();
    let state_generation = state.map(|copy| copy.ok().filter(is_wanted).map_or(0, |copy| copy.generation));
    Ok((
        machine.name().to_owned(),
        HostSeen { containers, missing_images, state_generation, has_etcd_data, has_runtime },
    ))
}

impl Machine {
    /// The directory alone is there before a member first starts.
    pub(crate) async fn has_etcd_data(&self) -> Result<bool, Finding> {
        Ok(self.probe.list(&self.path(ETCD_LOG)).await?.iter().any(|file| file.name.ends_with(".wal")))
    }
}

async fn cluster(api: &Api, addons: &[Addon]) -> Result<(ApiSeen, Vec<Change>), Finding> {
    let lists = async {
        let lists = tokio::try_join!(api.list("/api/v1/nodes"), has_access(api));
        lists.map_err(|error| error.finding("list the Nodes"))
    };
    let ((nodes, access_granted), changes) =
        tokio::try_join!(lists, keelson_addons::pending(&api.client, addons))?;
    let name = |node: &Value| text(&node["metadata"]["name"]).to_owned();
    let seen = ApiSeen {
        nodes: nodes.iter().map(|node| (name(node), marks(node))).collect(),
        cordoned: nodes
            .iter()
            .filter(|node| node["metadata"]["annotations"][CORDONED].is_string())
            .map(name)
            .collect(),
        access_granted,
        addon_changes: changes.iter().map(ToString::to_string).collect(),
    };
    Ok((seen, changes))
}

/// Whether the cluster has all of the components' rights, as this release writes them.
pub async fn has_access(api: &Api) -> Result<bool, ApiError> {
    let (objects, digest) = access::objects();
    let [roles, bindings] = ["clusterroles", "clusterrolebindings"].map(|kind| {
        format!("/apis/rbac.authorization.k8s.io/v1/{kind}?labelSelector={}%3D{digest}", access::LABEL)
    });
    let (roles, bindings) = tokio::try_join!(api.list(&roles), api.list(&bindings))?;
    Ok(roles.len() + bindings.len() == objects.len())
}

pub fn marks(node: &Value) -> Marks {
    let labels = node["metadata"]["labels"].as_object().into_iter().flatten();
    Marks {
        labels: labels.map(|(key, value)| (key.clone(), text(value).to_owned())).collect(),
        taints: items(&node["spec"]["taints"]).map(taint).collect(),
        owned: node["metadata"]["annotations"][OWNED].as_str().map(str::to_owned),
    }
}

pub fn taint(taint: &Value) -> Taint {
    let field = |name: &str| text(&taint[name]).to_owned();
    Taint { key: field("key"), value: field("value"), effect: field("effect") }
}
