//! Health at a glance.

use keelson_backup::MOST_LAG;
use keelson_core::{Code, Failure, Finding};
use keelson_plan::{Component, State};
use serde::Serialize;
use serde_json::Value;

use crate::api::{self, condition, text};
use crate::preflight::SNAPSHOTS_PORT;
use crate::{Machine, Site, diagnose, each, now, observe};

/// `status` warns this long before a certificate ends.
const EXPIRY_NOTICE: i64 = 90 * 86_400;

#[derive(Debug, Serialize)]
pub struct Status {
    pub name: String,
    pub id: String,
    pub kubernetes_version: String,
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
    pub version: Option<String>,
    pub running: Vec<Component>,
    pub down: Vec<Component>,
}

pub async fn status(site: &Site) -> Result<Status, Failure> {
    let state = site.standing()?;
    let mut findings = site.missing_hosts();
    let listed = async {
        site.api().await?.list("/api/v1/nodes").await.map_err(|error| error.finding("list the Nodes"))
    };
    let (etcd, listed) = tokio::join!(observe::etcd(site), listed);
    findings.extend(listed.as_ref().err().cloned());
    let mut nodes = Vec::new();
    let looks = site.cluster.nodes.iter().map(async |node| {
        let Some(machine) = site.machines.get(&node.name) else { return Default::default() };
        // The file may have roles and backups that were never applied, and so have no containers to look for.
        let roles = &node.roles & &machine.recorded_roles;
        let has_backup = site.cluster.backup.is_some() && !state.backup_stores.is_empty();
        components(site, machine, &Component::run_by(&roles, has_backup)).await
    });
    let looks = futures::future::join_all(looks).await;
    // A node with a container down has its finding already.
    let whole = site.cluster.nodes.iter().zip(&looks).filter(|(_, (_, down))| down.is_empty());
    let whole = whole.filter_map(|(node, _)| site.machines.get(&node.name));
    let rules = each(whole.map(|machine| crate::doctor::network::missing_rules(site, machine))).await;
    let with_sidecar = site.cluster.nodes.iter().zip(&looks);
    let with_sidecar = with_sidecar.filter(|(_, (running, _))| running.contains(&Component::Snapshots));
    let with_sidecar: Vec<_> =
        with_sidecar.filter_map(|(node, _)| site.machines.get(&node.name)).map(stores_behind).collect();
    let behind = each(with_sidecar).await;
    for (node, (running, down)) in site.cluster.nodes.iter().zip(looks) {
        let object = listed
            .as_ref()
            .ok()
            .map(|all| all.iter().find(|it| it["metadata"]["name"] == node.name.as_str()));
        let reachable = site.machines.contains_key(&node.name);
        findings.extend(down.iter().map(|(_, finding)| finding.clone()));
        if let Some(object) = object.filter(|_| reachable && down.is_empty()) {
            findings.extend(node_finding(&node.name, object));
        }
        nodes.push(NodeStatus {
            name: node.name.clone(),
            address: node.address.clone(),
            roles: node.roles.iter().map(|role| role.as_str()).collect(),
            reachable,
            ready: object.map(|object| object.is_some_and(api::is_ready)),
            version: object
                .flatten()
                .map(|object| text(&object["status"]["nodeInfo"]["kubeletVersion"]).to_owned()),
            running,
            down: down.into_iter().map(|(component, _)| component).collect(),
        });
    }
    findings.extend(etcd.seen.check_known().err().into_iter().chain(etcd.split));
    let members = etcd.seen.members().unwrap_or_default();
    for member in members.iter().filter(|member| !member.healthy) {
        if !findings.iter().any(|finding| finding.host.as_ref() == Some(&member.name)) {
            let finding =
                Finding::error(Code::EtcdMemberDown, "this etcd member does not answer with quorum")
                    .host(&member.name);
            findings.push(finding.evidence(&member.peer_url).remedy("Run `keelson doctor`."));
        }
    }
    findings.extend(rules.into_iter().flatten());
    findings.extend(behind.into_iter().flatten());
    findings.extend(expiry(site).into_iter().chain(site.recovery_reminder()).chain(state.exposed_keys()));
    findings.extend(rotation_under_way(state));
    let mut seen = Vec::new();
    findings.retain(|finding| {
        !seen.contains(finding) && {
            seen.push(finding.clone());
            true
        }
    });
    Ok(Status {
        name: state.cluster_name.clone(),
        id: state.cluster_id.clone(),
        kubernetes_version: state.images.kubernetes.clone(),
        healthy: !findings.iter().any(Finding::is_error),
        etcd_members: members.len(),
        etcd_healthy: members.iter().filter(|member| member.healthy).count(),
        nodes,
        findings,
    })
}

/// Those that run, and the others with the reason.
async fn components(
    site: &Site,
    machine: &Machine,
    expected: &[Component],
) -> (Vec<Component>, Vec<(Component, Finding)>) {
    let look = async |component: &Component| {
        (*component, diagnose::crash(site, machine, *component, i64::MAX).await)
    };
    let mut looks = each(expected.iter().map(look)).await;
    looks.sort_by_key(|(component, _)| *component);
    let (mut running, mut down) = (Vec::new(), Vec::new());
    for (component, look) in looks {
        match look {
            Ok(None) => running.push(component),
            Ok(Some(finding)) | Err(finding) => down.push((component, finding)),
        }
    }
    (running, down)
}

/// The stores that this host's sidecar records changes for, and that lack some for too long.
async fn stores_behind(machine: &Machine) -> Option<Finding> {
    let finding = match machine.probe.http_get(SNAPSHOTS_PORT, "/metrics").await {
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

fn node_finding(name: &str, object: Option<&Value>) -> Option<Finding> {
    let evidence = match object {
        Some(object) if api::is_ready(object) => return diagnose::node_trouble(object),
        Some(object) => {
            condition(object, "Ready").map_or("it has no status", |ready| text(&ready["message"]))
        }
        None => "it is not registered",
    };
    Some(
        Finding::error(Code::NodeNotReady, "this node is not Ready")
            .host(name)
            .evidence(evidence)
            .remedy("Run `keelson doctor`."),
    )
}

fn rotation_under_way(state: &State) -> Option<Finding> {
    let left = Some(state.rotations_left()).filter(|left| !left.is_empty())?;
    let finding =
        Finding::warning(Code::RotationUnfinished, "a rotation is not finished, so the old key still works");
    Some(finding.evidence(left.join("\n")).remedy("Run `keelson up`, with every host reachable."))
}

/// About the certificate that ends first, if that is soon.
pub(crate) fn expiry(site: &Site) -> Option<Finding> {
    let (name, first) = site.state()?.certificates().min_by_key(|(_, certificate)| certificate.not_after)?;
    let finding = match first.not_after - now() {
        ..=0 => Finding::error(Code::CertificateExpired, format!("certificate {name} has expired")),
        left @ ..EXPIRY_NOTICE => Finding::warning(
            Code::CertificateExpiring,
            format!("certificate {name} ends in {} days", left / 86_400),
        ),
        _ => return None,
    };
    let end = jiff::Timestamp::from_second(first.not_after).ok()?;
    Some(
        finding
            .evidence(format!("it is valid until {end}"))
            .remedy("Run `keelson up`; for an authority, `keelson cert rotate --ca`."),
    )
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
