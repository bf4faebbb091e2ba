//! Health at a glance.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1;
use keelson_backup::MOST_LAG;
use keelson_core::{Code, Failure, Finding};
use keelson_images::Part;
use keelson_plan::goals::AddonScope;
use keelson_plan::{Component, HostSeen, State};
use keelson_spec::Node;
use kube::ResourceExt;
use serde::Serialize;

use crate::health::components::{Patience, stays_up};
use crate::health::etcd::{self, EtcdView};
use crate::health::{api, certificates, network, nodes, virtual_addresses};
use crate::hosts::{Api, Host, Hosts, Platform};
use crate::preflight::SNAPSHOTS_PORT;
use crate::{Fleet, Machine, adopt, each, observe, recovery_key};

#[derive(Debug, Serialize)]
pub struct Status {
    pub name: String,
    pub id: String,
    pub kubernetes_version: String,
    pub parts: Vec<Part>,
    pub healthy: bool,
    pub etcd_members: usize,
    pub etcd_healthy: usize,
    pub nodes: Vec<NodeStatus>,
    pub findings: Vec<Finding>,
}

#[derive(Debug, Serialize)]
pub struct NodeStatus {
    pub name: String,
    pub address: String,
    pub roles: Vec<&'static str>,
    pub reachable: bool,
    /// `None` while no API server can say.
    pub ready: Option<bool>,
    /// It takes no new pods.
    pub cordoned: bool,
    pub version: Option<String>,
    pub running: Vec<Component>,
    pub down: Vec<Component>,
}

/// What one host of the file shows.
#[derive(Default)]
struct HostLook {
    running: Vec<Component>,
    down: Vec<Component>,
    findings: Vec<Finding>,
    seen: Option<HostSeen>,
}

impl<H: Hosts> Fleet<H> {
    /// What the state and the file give the hosts to run. A host that runs something else is a finding of `status`.
    pub fn parts(&self, state: &State) -> Vec<Part> {
        let today = self.hosts.now().to_zoned_datetime(jiff::tz::TimeZone::UTC).date();
        state.images.clone().overridden(&self.cluster.system_images).parts(today)
    }
}

pub async fn status<H: Platform>(fleet: &Fleet<H>) -> Result<Status, Failure> {
    let state = fleet.standing()?;
    let listed = async {
        let api = fleet.api().await?;
        tokio::try_join!(api.nodes(), api.has_access()).map_err(|error| error.finding("list the Nodes"))
    };
    let hosts = each(
        fleet.listed().map(async |machine| (machine.name(), Box::pin(host(fleet, state, machine)).await)),
    );
    let (view, listed, hosts, restores) = tokio::join!(
        Box::pin(etcd::view_after_election(fleet)),
        Box::pin(listed),
        hosts,
        Box::pin(observe::restores::observe(fleet))
    );
    let mut findings = fleet.missing_hosts();
    match restores {
        Ok(restores) => findings.extend(restores.check_none_under_way().err()),
        Err(failure) => findings.extend(failure.findings),
    }
    findings.extend(listed.as_ref().err().cloned());
    let mut in_api = listed.as_ref().ok().map(|(nodes, has_access)| observe::api_seen(nodes, *has_access));
    let objects =
        listed.ok().map(|(all, _)| BTreeMap::from_iter(all.into_iter().map(|node| (node.name_any(), node))));
    let (mut hosts, mut seen, mut nodes) = (BTreeMap::from_iter(hosts), BTreeMap::new(), Vec::new());
    for node in &fleet.cluster.nodes {
        let (look, object) =
            (hosts.remove(node.name.as_str()), objects.as_ref().map(|all| all.get(&node.name)));
        nodes.push(describe(node, look.as_ref(), object));
        let Some(look) = look else { continue };
        findings.extend(look.findings);
        // A node with a container down has its finding already, and one that has not joined gets one below.
        if let Some(object) = object
            .filter(|_| look.down.is_empty() && (!look.running.is_empty() || state.open_adoption().is_some()))
        {
            findings.extend(nodes::judge(&node.name, object));
        }
        seen.extend(look.seen.map(|host| (node.name.clone(), host)));
    }
    let of_etcd = Box::pin(etcd_findings(fleet, &view, &findings)).await;
    findings.extend(of_etcd);
    if let Some(open) = state.open_adoption() {
        let finding = Finding::warning(Code::AdoptionUnfinished, "this cluster is being adopted from RKE");
        findings.push(adopt::progress(&fleet.cluster, open, finding));
    } else {
        findings.extend(Box::pin(virtual_addresses::troubles(fleet)).await);
        if let Some(in_api) = &mut in_api {
            match Box::pin(addon_changes(fleet, state)).await {
                Ok(changes) => in_api.addon_changes = changes,
                Err(unknown) => findings.push(unknown),
            }
        }
        findings.extend(keelson_plan::drift(&fleet.cluster, state, &seen, in_api.as_ref()));
    }
    findings
        .extend(certificates::expiry(state, fleet.now()).into_iter().chain(recovery_key::reminder(state)));
    findings.extend(nodes.iter().filter(|node| node.cordoned).map(|node| cordoned(&node.name)));
    findings.extend(state.exposed_keys().into_iter().chain(rotation_under_way(state)));
    let findings = findings.into_iter().fold(Vec::new(), |mut once, finding| {
        if !once.contains(&finding) {
            once.push(finding);
        }
        once
    });
    let members = view.seen.members().unwrap_or_default();
    Ok(Status {
        name: state.cluster_name.clone(),
        id: state.cluster_id.clone(),
        kubernetes_version: state.images.kubernetes.to_string(),
        parts: fleet.parts(state),
        healthy: !findings.iter().any(Finding::is_error),
        etcd_members: members.len(),
        etcd_healthy: members.iter().filter(|member| member.healthy).count(),
        nodes,
        findings,
    })
}

async fn addon_changes<H: Platform>(fleet: &Fleet<H>, state: &State) -> Result<Vec<String>, Finding> {
    let changes = H::addon_changes(fleet, state, AddonScope::All).await.map_err(|failure| {
        Finding::error(Code::AddonsDiffer, "the addons could not be compared with the file's")
            .evidence(failure.to_string())
            .remedy("Run `keelson status` beside the addons' files, and mend what it names.")
    })?;
    Ok(changes.into_iter().map(|change| change.description).collect())
}

/// `object` is `None` while no API server can say.
fn describe(node: &Node, look: Option<&HostLook>, object: Option<Option<&v1::Node>>) -> NodeStatus {
    let version =
        |object: &v1::Node| object.status.as_ref()?.node_info.as_ref().map(|it| it.kubelet_version.clone());
    NodeStatus {
        name: node.name.clone(),
        address: node.address.clone(),
        roles: node.roles.iter().map(|role| role.as_str()).collect(),
        reachable: look.is_some(),
        ready: object.map(|object| object.is_some_and(nodes::is_ready)),
        cordoned: object.flatten().and_then(|it| it.spec.as_ref()?.unschedulable) == Some(true),
        version: object.flatten().map(|object| version(object).unwrap_or_default()),
        running: look.map(|look| look.running.clone()).unwrap_or_default(),
        down: look.map(|look| look.down.clone()).unwrap_or_default(),
    }
}

async fn host<H: Hosts>(fleet: &Fleet<H>, state: &State, machine: &Machine<H>) -> HostLook {
    // The file may have roles and backups that were never applied, and so have no containers to look for.
    let (roles, mut look) = (&machine.node.roles & &machine.recorded_roles, HostLook::default());
    let mut expected =
        Component::run_by(&roles, fleet.cluster.backup.is_some() && !state.backup_stores.is_empty());
    expected.extend(
        Component::run_on(&fleet.cluster, &machine.node)
            .into_iter()
            .filter(|it| *it == Component::Keepalived),
    );
    expected.retain(|component| !fleet.is_rkes(machine.name(), *component));
    if let Some(open) = state.open_adoption() {
        look.findings = adopt::troubles(open, machine).await;
    }
    let ask = |component: &Component| Box::pin(stays_up(fleet, machine, *component, Patience::default()));
    let (answers, containers) =
        tokio::join!(futures::future::join_all(expected.iter().map(ask)), observe::containers(machine));
    for (component, answer) in expected.into_iter().zip(answers) {
        if answer.is_ok() { &mut look.running } else { &mut look.down }.push(component);
        look.findings.extend(answer.err());
    }
    if look.down.is_empty() && !fleet.is_rkes(machine.name(), Component::Agent) {
        look.findings.extend(network::missing_rules(fleet, machine).await);
    }
    if look.running.contains(&Component::ApiServer) {
        look.findings.extend(api::unready_beside_others(fleet, machine.name()).await);
    }
    if look.running.contains(&Component::Snapshots) {
        look.findings.extend(stores_behind(machine).await);
    }
    match containers {
        Ok(containers) => {
            look.seen = Some(HostSeen { containers, traits: machine.traits(), ..HostSeen::default() })
        }
        Err(finding) => look.findings.push(finding),
    }
    look
}

/// But for members whose hosts have `earlier` findings.
async fn etcd_findings<H: Hosts>(fleet: &Fleet<H>, view: &EtcdView, earlier: &[Finding]) -> Vec<Finding> {
    let mut findings = Vec::from_iter(view.seen.check_known().err().into_iter().chain(view.split.clone()));
    let members = view.seen.members().unwrap_or_default();
    for member in members.iter().filter(|member| !member.healthy) {
        if !earlier.iter().any(|finding| finding.host.as_ref() == Some(&member.name)) {
            let finding =
                Finding::error(Code::EtcdMemberDown, "this etcd member does not answer with quorum")
                    .host(&member.name);
            findings.push(finding.evidence(&member.peer_url).remedy("Run `keelson doctor`."));
        }
    }
    if view.split.is_none() {
        findings.extend(etcd::data_faults(fleet, &etcd::survey(fleet, &view.answering).await));
    }
    findings.extend(etcd::strays(fleet, members));
    findings
}

/// The stores that this host's sidecar records changes for, and that lack some for too long.
async fn stores_behind<H: Hosts>(machine: &Machine<H>) -> Option<Finding> {
    let finding = match machine.host.http_get(SNAPSHOTS_PORT, "/metrics").await {
        Ok(Ok((_, metrics))) => {
            let lines = Some(lags_in(&metrics)).filter(|lines| !lines.is_empty())?;
            Finding::error(Code::ChangesBehind, "a backup store lacks etcd's last changes")
                .evidence(lines.join("\n"))
        }
        Ok(Err(why)) => Finding::warning(Code::BackupFailing, "it is not known how current the backups are")
            .evidence(format!("the sidecar does not answer: {why}")),
        Err(finding) => return Some(finding),
    };
    Some(
        finding
            .host(machine.name())
            .component(Component::Snapshots.as_str())
            .remedy("Run `keelson doctor`, or read `docker logs keelson-snapshots`, and mend the store or the route to it."),
    )
}

fn lags_in(metrics: &str) -> Vec<String> {
    let complaint = |line: &str| {
        let (store, seconds) = line.strip_prefix("keelson_changes_lag_seconds{store=")?.rsplit_once("} ")?;
        let seconds: f64 = seconds.parse().ok()?;
        (seconds > MOST_LAG.as_secs_f64()).then(|| format!("{store} is {seconds:.0} s behind"))
    };
    metrics.lines().filter_map(complaint).collect()
}

fn cordoned(node: &str) -> Finding {
    Finding::warning(Code::NodeCordoned, "this node takes no new pods")
        .host(node)
        .evidence("it is cordoned")
        .remedy(format!("When its maintenance is over, run `keelson node uncordon {node}`."))
}

fn rotation_under_way(state: &State) -> Option<Finding> {
    let left = Some(state.rotations_left()).filter(|left| !left.is_empty())?;
    let finding =
        Finding::warning(Code::RotationUnfinished, "a rotation is not finished, so the old key still works");
    Some(finding.evidence(left.join("\n")).remedy("Run `keelson up`, with every host reachable."))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_store_that_is_over_fifteen_seconds_behind_is_named() {
        let metrics = "keelson_changes_lag_seconds{store=\"/a\"} 2.0\nkeelson_changes_lag_seconds{store=\"s3://b\"} 16.2\n";
        assert_eq!(lags_in(metrics), ["\"s3://b\" is 16 s behind"]);
    }
}
