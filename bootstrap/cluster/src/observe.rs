//! Looks at the hosts, etcd and the API. It changes nothing.

use std::collections::BTreeMap;

use futures::future::join_all;
use keelson_addons::Addon;
use keelson_core::{Failure, Finding};
use keelson_plan::labels::{CORDONED, Marks, OWNED};
use keelson_plan::{ApiSeen, Component, ContainerSeen, EtcdMember, HostSeen, Seen, Wanted, access};
use keelson_spec::Taint;
use serde_json::Value;

use crate::api::{Api, items, text};
use crate::containers::{self, previous_name};
use crate::{Machine, Site, all_ok, each};

pub struct Observation {
    pub seen: Seen,
    /// The addon changes that need consent, in words.
    pub addon_consents: Vec<String>,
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
        tokio::time::sleep(std::time::Duration::from_millis(u64::from(site.standing()?.tuning.raft().1) * 2))
            .await;
    }
    look(site, wanted, addons).await
}

async fn look(site: &Site, wanted: &Wanted, addons: &[Addon]) -> Result<Observation, Failure> {
    let hosts = each(site.machines.values().map(|machine| host(site, machine, wanted)));
    let (hosts, etcd) = tokio::join!(hosts, etcd(site));
    etcd.split.clone().map_or(Ok(()), Err)?;
    let mut hosts: BTreeMap<_, _> = all_ok(hosts)?.into_iter().collect();
    for (name, host) in &mut hosts {
        if let Some(container) = host.containers.get_mut(&Component::Etcd) {
            container.works &= etcd.answering.contains(name);
        }
    }
    let serving =
        hosts.iter().find(|(_, host)| host.containers.get(&Component::ApiServer).is_some_and(|it| it.works));
    let (api, addon_consents) = match serving.and_then(|(name, _)| site.api_on(name)) {
        Some(api) => cluster(api, addons).await.map(|(seen, consents)| (Some(seen), consents))?,
        None => (None, Vec::new()),
    };
    Ok(Observation { seen: Seen { hosts, etcd: etcd.members, api }, addon_consents })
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
    let state_generation = state.map(|state| state.map_or(0, |state| state.generation));
    Ok((
        machine.name().to_owned(),
        HostSeen { containers, missing_images, state_generation, has_etcd_data, has_runtime },
    ))
}

impl Machine {
    pub(crate) async fn has_etcd_data(&self) -> Result<bool, Finding> {
        self.probe.exists(&self.path("etcd/member/wal")).await
    }
}

#[derive(Default)]
pub struct EtcdView {
    /// `None` without quorum.
    pub members: Option<Vec<EtcdMember>>,
    /// The nodes whose member has quorum.
    pub answering: Vec<String>,
    pub leader: Option<u64>,
    /// Set when the members that answer are not of one cluster.
    pub split: Option<Finding>,
}

pub async fn etcd(site: &Site) -> EtcdView {
    let asked = site.etcd_members().map(async |(name, member)| {
        let status =
            member.status().await.ok().filter(|status| !status.learner && status.leader.is_some())?;
        member.has_quorum().await.then_some((name, member, status))
    });
    let healthy: Vec<_> = join_all(asked).await.into_iter().flatten().collect();
    let Some((_, member, status)) = healthy.first() else { return EtcdView::default() };
    let convert = |peer: keelson_etcd::Peer| EtcdMember {
        healthy: healthy.iter().any(|(.., status)| status.member_id == peer.id),
        peer_url: peer.peer_urls.first().cloned().unwrap_or_default(),
        id: peer.id,
        name: peer.name,
        learner: peer.learner,
        started: peer.started,
    };
    let split = healthy.iter().any(|(.., other)| other.cluster_id != status.cluster_id).then(|| {
let describe = |(name, _, status): &(&str, _, keelson_etcd::Status)| format!("{name}: cluster {:x}, revision {}", status.cluster_id, status.revision);
Finding::error("etcd-split", "the etcd hosts do not hold one and the same cluster")
.evidence(healthy.iter().map(describe).collect::<Vec<_>>().join("\n"))
.remedy("On the host whose data is wrong, remove keelson-etcd and move its etcd/member away; then run `keelson up`.")
});
    EtcdView {
        split,
        members: member.members().await.ok().map(|peers| peers.into_iter().map(convert).collect()),
        answering: healthy.iter().map(|(name, ..)| (*name).to_owned()).collect(),
        leader: status.leader,
    }
}

async fn cluster(api: &Api, addons: &[Addon]) -> Result<(ApiSeen, Vec<String>), Finding> {
    let (objects, digest) = access::objects();
    let granted = |kind| {
        format!("/apis/rbac.authorization.k8s.io/v1/{kind}?labelSelector={}%3D{digest}", access::LABEL)
    };
    let (roles, bindings) = (granted("clusterroles"), granted("clusterrolebindings"));
    let lists = async {
        let lists = tokio::try_join!(api.list("/api/v1/nodes"), api.list(&roles), api.list(&bindings));
        lists.map_err(|error| error.finding("list the Nodes"))
    };
    let ((nodes, roles, bindings), changes) =
        tokio::try_join!(lists, keelson_addons::pending(&api.client, addons))?;
    let name = |node: &Value| text(&node["metadata"]["name"]).to_owned();
    let seen = ApiSeen {
        nodes: nodes.iter().map(|node| (name(node), marks(node))).collect(),
        cordoned: nodes
            .iter()
            .filter(|node| node["metadata"]["annotations"][CORDONED].is_string())
            .map(name)
            .collect(),
        access_granted: roles.len() + bindings.len() == objects.len(),
        addon_changes: changes.iter().map(ToString::to_string).collect(),
    };
    Ok((seen, changes.iter().filter(|change| change.needs_consent()).map(ToString::to_string).collect()))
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
