//! Why the API does not answer.

use std::net::SocketAddrV4;
use std::time::Duration;

use keelson_core::{Code, Finding};
use keelson_host::protocol::{Outcome, Target};
use keelson_plan::{Component, EtcdSeen};
use keelson_spec::Role;

use super::components::crash;
use super::etcd::{self, why_no_quorum};
use crate::hosts::{Api, Host, Hosts};
use crate::{Fleet, Machine};

/// Why no API server is ready, given the last one's own `reason`.
pub async fn why_none<H: Hosts>(fleet: &Fleet<H>, reason: &str) -> Finding {
    let etcd = etcd::view_after_election(fleet).await.seen;
    if etcd == EtcdSeen::NoQuorum {
        return why_no_quorum(fleet).await;
    }
    for machine in fleet.machines.values().filter(|machine| machine.node.has(Role::ControlPlane)) {
        if let Ok(Some(crash)) = crash(fleet, machine, Component::ApiServer, i64::MAX).await {
            return crash;
        }
        let arguments =
            machine.status(Component::ApiServer).await.ok().flatten().unwrap_or_default().arguments;
        let servers = keelson_plan::flag(&arguments, "etcd-servers");
        if let Some(finding) = etcd_out_of_reach(fleet, machine, servers.unwrap_or_default()).await {
            return finding;
        }
    }
    Finding::error(Code::ApiNotReady, "etcd works, and no API server is ready")
        .component(Component::ApiServer.as_str())
        .evidence(reason)
        .remedy("Run `keelson up`, which also renews expired certificates; or see `docker logs keelson-kube-apiserver`.")
}

pub(super) async fn etcd_out_of_reach<H: Hosts>(
    fleet: &Fleet<H>,
    machine: &Machine<H>,
    servers: &str,
) -> Option<Finding> {
    let targets: Option<Vec<_>> =
        servers.split(',').map(|url| url.rsplit('/').next()?.parse().ok()).collect();
    let finding = Finding::error(Code::ApiCannotReachEtcd, "the API server cannot reach etcd")
        .evidence(all_closed(machine, &targets?, true).await?)
        .line(fleet.cluster.lines.of("services.kube-api.extra_args.etcd-servers"))
        .remedy("Open TCP 2379 from the control plane to the etcd hosts, and check any `etcd-servers` in the file.");
    Some(finding.host(machine.name()).component(Component::ApiServer.as_str()))
}

/// What happens to a connection to each target, if none gets through.
pub(super) async fn all_closed<H: Hosts>(
    machine: &Machine<H>,
    targets: &[SocketAddrV4],
    refusal_counts: bool,
) -> Option<String> {
    let tried =
        machine.host.reach(targets.iter().copied().map(Target::Tcp).collect(), Duration::from_secs(2)).await;
    let describe = |(target, outcome): (&SocketAddrV4, Outcome)| match outcome {
        Outcome::Dropped => Some(format!("packets to {target} are dropped")),
        Outcome::Refused if refusal_counts => Some(format!("{target} refuses connections")),
        Outcome::Unreachable(why) => Some(format!("{target}: {why}")),
        _ => None,
    };
    let lines: Option<Vec<_>> = targets.iter().zip(tried.ok()?).map(describe).collect();
    lines.filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n"))
}

/// If the server on this node is not ready, though another is.
pub async fn unready_beside_others<H: Hosts>(fleet: &Fleet<H>, node: &str) -> Option<Finding> {
    let why = fleet.api_on(node)?.ready().await.err()?;
    fleet.ready_api().await.ok()?;
    Some(
        Finding::error(Code::ApiNotReady, "this API server is not ready, though another is")
            .host(node)
            .component(Component::ApiServer.as_str())
            .evidence(why.reason)
            .remedy("See `docker logs keelson-kube-apiserver` on the host."),
    )
}
