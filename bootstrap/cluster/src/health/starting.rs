//! Whether a component that was just started works yet, and what would keep it from ever working.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use keelson_core::node::{AGENT_PORT, API_PORT, CONTAINERD_SOCKET};
use keelson_core::{Code, Finding, Progress};
use keelson_etcd::Calls;
use keelson_host::protocol::{Outcome, Target};
use keelson_plan::{Component, Container};
use keelson_spec::Role;

use super::api::{all_closed, etcd_out_of_reach};
use super::log::{self, LOG_LINES};
use super::waiting::{api_unready, etcd_failed};
use crate::hosts::{Api, Host, Hosts};
use crate::{Fleet, Machine};

/// By then, a peer that was started at the same time listens, and a kubelet has tried three times.
const START_UP: Duration = Duration::from_secs(10);

/// Whether the component works, or why not yet. A kubelet must have renewed its lease since `old_lease`.
pub async fn works<H: Hosts>(
    fleet: &Fleet<H>,
    machine: &Machine<H>,
    container: &Container,
    old_lease: Option<&str>,
) -> Progress<()> {
    let node = machine.name();
    let port = |flag, default| container.flag(flag).and_then(|port| port.parse().ok()).unwrap_or(default);
    let problem = match container.component {
        Component::Etcd => return etcd_works(fleet, node).await,
        Component::ApiServer => {
            let Some(api) = fleet.api_on(node) else { return Progress::Done(()) };
            return api.ready().await.map_or_else(api_unready, Progress::Done);
        }
        Component::ControllerManager => listening(machine, container, port("secure-port", 10257)).await,
        Component::Scheduler => listening(machine, container, port("secure-port", 10259)).await,
        Component::Containerd => match machine.host.exists(CONTAINERD_SOCKET).await {
            Ok(true) => None,
            _ => Some("its socket is not there".to_owned()),
        },
        Component::Agent => answering(machine, AGENT_PORT, "/healthz").await,
        Component::Kubelet => match lease(fleet, node).await {
            Ok(renewed) if renewed.is_some() && renewed.as_deref() != old_lease => None,
            Ok(_) => Some("it has not reported to the API server".to_owned()),
            Err(reason) => Some(reason),
        },
        Component::Proxy => {
            let port =
                container.flag("healthz-bind-address").and_then(|it| it.rsplit_once(':')?.1.parse().ok());
            answering(machine, port.unwrap_or(10256), "/livez").await
        }
        Component::Snapshots | Component::Keepalived => None,
    };
    problem.map_or(Progress::Done(()), Progress::Pending)
}

pub async fn etcd_works<H: Hosts>(fleet: &Fleet<H>, node: &str) -> Progress<()> {
    let Some(member) = fleet.etcd_on(node) else { return Progress::Done(()) };
    // A read that arrives before the first leader waits out etcd's retry of half a second.
    match member.status().await {
        Ok(status) if status.leader.is_none() => Progress::Pending("it has no leader".to_owned()),
        Ok(_) => member.revision().await.map_or_else(etcd_failed, |_| Progress::Done(())),
        Err(error) => etcd_failed(error),
    }
}

pub async fn lease<H: Hosts>(fleet: &Fleet<H>, node: &str) -> Result<Option<String>, String> {
    fleet.ready_api().await.map_err(|why| why.reason)?.lease_renewal(node).await.map_err(|error| error.text)
}

async fn listening<H: Hosts>(machine: &Machine<H>, container: &Container, port: u16) -> Option<String> {
    let bound = container
        .flag("bind-address")
        .and_then(|it| it.parse::<Ipv4Addr>().ok())
        .filter(|it| !it.is_unspecified());
    let target = Target::Tcp(SocketAddrV4::new(bound.unwrap_or(Ipv4Addr::LOCALHOST), port));
    let outcomes = machine.host.reach(vec![target], Duration::from_secs(1)).await.unwrap_or_default();
    (port != 0 && outcomes != [Outcome::Open]).then(|| format!("nothing listens on port {port}"))
}

async fn answering<H: Hosts>(machine: &Machine<H>, port: u16, path: &str) -> Option<String> {
    match machine.host.http_get(port, path).await {
        Ok(Ok((200, _))) => None,
        Ok(Ok((status, _))) => Some(format!("{path} on port {port} says {status}")),
        Ok(Err(reason)) => Some(reason),
        Err(finding) => Some(finding.message),
    }
}

/// A cause that time cannot cure, for a component that has run for `age` and does not work yet.
pub async fn blocked<H: Hosts>(
    fleet: &Fleet<H>,
    machine: &Machine<H>,
    container: &Container,
    age: Duration,
) -> Option<Finding> {
    let others = |role, port| -> Vec<_> {
        let nodes = fleet.cluster.nodes_with(role).filter(|node| node.name != machine.name());
        nodes.filter_map(|node| Some(SocketAddrV4::new(*fleet.addresses.get(&node.name)?, port))).collect()
    };
    let finding = match container.component {
        Component::ApiServer => etcd_out_of_reach(fleet, machine, container.flag("etcd-servers")?).await?,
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
            let log = machine.host.log_tail(&Component::Kubelet.container_name(), LOG_LINES).await;
            let refused = log::last_with(&log, &["Unable to register node", "Failed to ensure lease exists"]);
            let refused = refused.filter(|_| !fleet.pace.get().is_slow() && age > START_UP + START_UP / 2);
            let may_be_late = closed.is_none() && refused.as_deref().is_some_and(log::is_about_lateness);
            if may_be_late && fleet.pace.is_starved(Some(machine.name())).await {
                return None;
            }
            let evidence = closed.or(refused)?;
            let blamed = log::blamed_key(&fleet.cluster, Component::Kubelet, &evidence);
            Finding::error(Code::KubeletCannotRegister, "the kubelet cannot register with the API server")
                .line(blamed.and_then(|key| fleet.cluster.lines.of(&key)))
                .evidence(evidence)
                .remedy("Open TCP 6443 from this host to the control plane, or mend what the kubelet names.")
        }
        _ => return None,
    };
    Some(finding.host(machine.name()).component(container.component.as_str()))
}
