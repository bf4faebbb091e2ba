//! Why a component does not work: its own last words, and behind them the root cause.

mod log;
mod lookout;
mod threads;
mod waiting;

use std::net::SocketAddrV4;
use std::time::Duration;

use keelson_core::node::API_PORT;
use keelson_core::{Code, Finding};
use keelson_host::protocol::{Outcome, Target};
use keelson_plan::{Component, Container, ETCD_LOG, EtcdSeen};
use keelson_spec::Role;
pub use log::extras;
pub use lookout::HostLookout;
use serde_json::Value;
pub use waiting::{api_failed, api_unready, etcd_failed};

use crate::api::{condition, text};
use crate::{Machine, Site, observe};

/// etcd follows a bad flag with its whole usage text.
const LOG_LINES: usize = 600;
/// By then, a peer that was started at the same time listens, and a kubelet has tried three times.
const START_UP: Duration = Duration::from_secs(10);

/// A finding if the component is not running, or has been restarted more than `restarts` times.
pub async fn crash(
    site: &Site,
    machine: &Machine,
    component: Component,
    restarts: i64,
) -> Result<Option<Finding>, Finding> {
    let name = component.container_name();
    let Some(life) = machine.life(&name).await? else {
        let finding = Finding::error(Code::ComponentMissing, format!("{component} has no container"));
        return Ok(Some(
            finding
                .host(machine.name())
                .component(component.as_str())
                .evidence(format!("Docker knows no {name}"))
                .remedy("Run `keelson up`."),
        ));
    };
    if life.running && life.restarts <= restarts {
        return Ok(None);
    }
    // Docker records why it could not start a container, and a founder that crashes by itself has no data either.
    if component == Component::Etcd && !life.error.is_empty() && !machine.has_etcd_data().await? {
        return Ok(Some(data_missing(machine)));
    }
    let fatal = match life.error.as_str() {
        _ if life.out_of_memory => "the kernel killed it for lack of memory".to_owned(),
        "" => log::fatal_line(&machine.log_tail(&name, LOG_LINES).await),
        error => error.to_owned(),
    };
    let blamed = log::blamed_key(&site.cluster, component, &fatal);
    if blamed.is_none()
        && Component::CONTROL_PLANE.contains(&component)
        && observe::etcd(site).await.seen == EtcdSeen::NoQuorum
    {
        return Ok(Some(Box::pin(why_no_quorum(site)).await));
    }
    let how = if life.exit_code == 0 {
        "exited".to_owned()
    } else {
        format!("exited with code {}", life.exit_code)
    };
    let finding = match blamed {
        Some(key) => Finding::error(Code::ComponentCrashed, format!("{component} {how}, because of {key}"))
            .line(site.cluster.lines.of(&key))
            .remedy("Correct that setting, and run `keelson up` again."),
        None => Finding::error(Code::ComponentCrashed, format!("{component} {how}")).remedy(format!(
            "Mend what it names, and run `keelson up`. `docker logs {name}` on the host has more."
        )),
    };
    Ok(Some(finding.host(machine.name()).component(component.as_str()).evidence(fatal)))
}

/// How often Docker has restarted a component, if it gave up on a timeout of its own while a host is starved.
pub async fn restarts_for_starvation(site: &Site, machine: &Machine, component: Component) -> Option<i64> {
    let name = component.container_name();
    let life = machine.life(&name).await.ok()?.filter(|life| life.error.is_empty() && !life.out_of_memory)?;
    let fatal = log::fatal_line(&machine.log_tail(&name, LOG_LINES).await);
    let may_be_late =
        log::is_about_lateness(&fatal) && log::blamed_key(&site.cluster, component, &fatal).is_none();
    (may_be_late && site.pace.is_starved(Some(machine.name())).await).then_some(life.restarts)
}

fn data_missing(machine: &Machine) -> Finding {
    Finding::error(Code::EtcdDataMissing, "etcd's data is gone from this host, so it was not started")
        .host(machine.name())
        .component(Component::Etcd.as_str())
        .evidence(format!("{} has no log of etcd's", machine.path(ETCD_LOG)))
        .remedy(
            "Mount its disk, and run `keelson up`. If the data is lost, `keelson up` has it join the other members \
             afresh; without them, run `keelson snapshot restore latest --at end`.",
        )
}

/// Why no etcd member has quorum.
pub async fn why_no_quorum(site: &Site) -> Finding {
    let mut seen = Vec::new();
    for node in site.cluster.nodes_with(Role::Etcd) {
        let Some((machine, member)) = site.machines.get(&node.name).zip(site.etcd_on(&node.name)) else {
            seen.push(format!("{}: the host did not answer", node.name));
            continue;
        };
        if let Ok(Some(crash)) = crash(site, machine, Component::Etcd, i64::MAX).await {
            return crash;
        }
        seen.push(format!(
            "{}: {}",
            node.name,
            member.status().await.map_or_else(|error| error.detail, |_| "it has no leader".into())
        ));
    }
    Finding::error(Code::EtcdQuorumLost, "etcd has no quorum, and so the API cannot work")
        .component(Component::Etcd.as_str())
        .evidence(seen.join("\n"))
        .remedy("Bring back most of the etcd hosts and run `keelson up`. If they are lost, run `keelson etcd recover`.")
}

/// Why no API server is ready, given the last one's own `reason`.
pub async fn why_no_api(site: &Site, reason: &str) -> Finding {
    let etcd = observe::etcd(site).await.seen;
    if etcd == EtcdSeen::NoQuorum {
        return why_no_quorum(site).await;
    }
    for machine in site.machines.values().filter(|machine| machine.node.has(Role::ControlPlane)) {
        if let Ok(Some(crash)) = crash(site, machine, Component::ApiServer, i64::MAX).await {
            return crash;
        }
        let command = machine
            .life(&Component::ApiServer.container_name())
            .await
            .ok()
            .flatten()
            .unwrap_or_default()
            .command;
        let servers = command.iter().rev().find_map(|argument| argument.strip_prefix("--etcd-servers="));
        if let Some(finding) = etcd_out_of_reach(site, machine, servers.unwrap_or_default()).await {
            return finding;
        }
    }
    Finding::error(Code::ApiNotReady, "etcd works, and no API server is ready")
        .component(Component::ApiServer.as_str())
        .evidence(reason)
        .remedy("Run `keelson up`, which also renews expired certificates; or see `docker logs keelson-kube-apiserver`.")
}

/// A cause that time cannot cure, for a component that has run for `age` and does not work yet.
pub async fn blocked(
    site: &Site,
    machine: &Machine,
    container: &Container,
    age: Duration,
) -> Option<Finding> {
    let others = |role, port| -> Vec<_> {
        let nodes = site.cluster.nodes_with(role).filter(|node| node.name != machine.name());
        nodes.filter_map(|node| Some(SocketAddrV4::new(*site.addresses.get(&node.name)?, port))).collect()
    };
    let finding = match container.component {
        Component::ApiServer => etcd_out_of_reach(site, machine, container.flag("etcd-servers")?).await?,
        // A slow disk delays a peer's first listening, which refuses and does not drop.
        Component::Etcd if age > START_UP => {
            let evidence = all_closed(machine, &others(Role::Etcd, 2380), false).await?;
            Finding::error(Code::EtcdPeersUnreachable, "this etcd member cannot reach any other")
                .evidence(evidence)
                .remedy("Bring the other etcd hosts back, or open TCP 2380 between them.")
        }
        Component::Kubelet if age > START_UP => {
            let closed = match machine.node.has(Role::ControlPlane) {
                true => None,
                false => all_closed(machine, &others(Role::ControlPlane, API_PORT), true).await,
            };
            let log = machine.log_tail(&Component::Kubelet.container_name(), LOG_LINES).await;
            let refused = log::last_with(&log, &["Unable to register node", "Failed to ensure lease exists"]);
            let refused = refused.filter(|_| !site.pace.get().is_slow() && age > START_UP + START_UP / 2);
            let may_be_late = closed.is_none() && refused.as_deref().is_some_and(log::is_about_lateness);
            if may_be_late && site.pace.is_starved(Some(machine.name())).await {
                return None;
            }
            let evidence = closed.or(refused)?;
            let blamed = log::blamed_key(&site.cluster, Component::Kubelet, &evidence);
            Finding::error(Code::KubeletCannotRegister, "the kubelet cannot register with the API server")
                .line(blamed.and_then(|key| site.cluster.lines.of(&key)))
                .evidence(evidence)
                .remedy("Open TCP 6443 from this host to the control plane, or mend what the kubelet names.")
        }
        _ => return None,
    };
    Some(finding.host(machine.name()).component(container.component.as_str()))
}

async fn etcd_out_of_reach(site: &Site, machine: &Machine, servers: &str) -> Option<Finding> {
    let targets: Option<Vec<_>> =
        servers.split(',').map(|url| url.rsplit('/').next()?.parse().ok()).collect();
    let finding = Finding::error(Code::ApiCannotReachEtcd, "the API server cannot reach etcd")
        .evidence(all_closed(machine, &targets?, true).await?)
        .line(site.cluster.lines.of("services.kube-api.extra_args.etcd-servers"))
        .remedy("Open TCP 2379 from the control plane to the etcd hosts, and check any `etcd-servers` in the file.");
    Some(finding.host(machine.name()).component(Component::ApiServer.as_str()))
}

/// What happens to a connection to each target, if none gets through.
async fn all_closed(machine: &Machine, targets: &[SocketAddrV4], refusal_counts: bool) -> Option<String> {
    let tried =
        machine.probe.reach(targets.iter().copied().map(Target::Tcp).collect(), Duration::from_secs(2)).await;
    let describe = |(target, outcome): (&SocketAddrV4, Outcome)| match outcome {
        Outcome::Dropped => Some(format!("packets to {target} are dropped")),
        Outcome::Refused if refusal_counts => Some(format!("{target} refuses connections")),
        Outcome::Unreachable(why) => Some(format!("{target}: {why}")),
        _ => None,
    };
    let lines: Option<Vec<_>> = targets.iter().zip(tried.ok()?).map(describe).collect();
    lines.filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n"))
}

/// Adds a component's last errors to a finding about it.
pub async fn with_log(finding: Finding, machine: &Machine, component: Component) -> Finding {
    let log = machine.log_tail(&component.container_name(), LOG_LINES).await;
    let evidence = [vec![finding.evidence.clone()], log::last_errors(&log, 3)].concat().join("\n");
    finding.component(component.as_str()).evidence(evidence)
}

/// What a Node says of itself that keeps pods off it.
pub fn node_trouble(node: &Value) -> Option<Finding> {
    let pressure = |kind| {
        condition(node, kind)
            .filter(|it| it["status"] == "True")
            .map(|it| format!("{kind}: {}", text(&it["message"])))
    };
    let finding = if let Some(evidence) = pressure("DiskPressure") {
        Finding::error(Code::NodeDiskPressure, "this node is short of disk, so it takes no pods and evicts its own")
            .evidence(evidence)
            .remedy("Free space under /var/lib/kubelet and /var/lib/keelson. The condition clears five minutes later.")
    } else if let Some(evidence) = pressure("MemoryPressure").or_else(|| pressure("PIDPressure")) {
        Finding::error(Code::NodePressure, "this node is short of memory or process ids")
            .evidence(evidence)
            .remedy("Lighten its load.")
    } else if crate::api::is_ready(node)
        && !crate::api::items(&node["status"]["addresses"]).any(|it| it["type"] == "InternalIP")
    {
        Finding::error(Code::NodeHasNoAddress, "this node registered with no address, so logs and exec cannot reach it")
            .evidence("its status lists no InternalIP")
            .remedy("Check the kubelet's `node-ip` and `cloud-provider`: with `external`, a cloud controller must give the address.")
    } else {
        return None;
    };
    Some(finding.host(text(&node["metadata"]["name"])).component(Component::Kubelet.as_str()))
}
