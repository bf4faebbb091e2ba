//! Whether pods reach each other, the API and DNS, from what a node's agent has just tried.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::time::Duration;

use keelson_core::node::{AGENT_PORT, API_PORT, NetworkReport, Reach};
use keelson_core::{Code, Finding, Progress, Wait};
use keelson_plan::Component;
use keelson_spec::Backend;
use tokio::time::Instant;

use crate::hosts::{Host, Hosts};
use crate::{Fleet, Machine};

/// Routes and Service rules follow a Ready node or pod within a second or two. After this, they will not.
const SETTLING: Duration = Duration::from_secs(12);

/// After the API was away, DNS may wait for a controller's lease to lapse, for the watches of the kubelet and
/// kube-proxy to come out of their back-off, and for a new pod.
const DNS_SETTLING: Duration = Duration::from_secs(75);
/// Of the firewalls' commands, which are long, and the same for every node that fails.
const MOST_REPEATS: usize = 5;

pub fn may_be_firewall(finding: &Finding) -> bool {
    [Code::PodTrafficBlocked, Code::ApiServiceUnreachable, Code::ClusterDnsFails].contains(&finding.code)
}

/// Puts the commands for the firewalls that are in the way before the remedies of what they may explain.
pub fn name_firewalls(findings: &mut [Finding], instructions: Option<&str>) {
    let Some(instructions) = instructions else { return };
    for finding in findings.iter_mut().filter(|finding| may_be_firewall(finding)).take(MOST_REPEATS) {
        finding.remedy = format!("{instructions}\nIf that does not mend it: {}", finding.remedy);
    }
}

pub async fn await_working<H: Hosts>(
    fleet: &Fleet<H>,
    machine: &Machine<H>,
    ready: &BTreeSet<&str>,
    dns: bool,
) -> Result<(), Finding> {
    let failing_since = OnceCell::new();
    let look = async || {
        let report = match report(machine, dns).await {
            Ok(report) => report,
            Err(reason) => return Progress::Pending(reason),
        };
        let Some(finding) = judge(fleet, &report, |peer| ready.contains(peer)) else {
            return Progress::Done(report);
        };
        let needs_watches = [Code::ClusterDnsFails, Code::ServiceRulesMissing, Code::ApiServiceUnreachable]
            .contains(&finding.code);
        let settling = if needs_watches { DNS_SETTLING } else { SETTLING };
        let is_overdue =
            failing_since.get_or_init(Instant::now).elapsed() > settling + fleet.pace.get().commit * 20;
        match is_overdue && !fleet.pace.is_starved(Some(machine.name())).await {
            true => Progress::Failed(finding.host(machine.name())),
            false => Progress::Pending(finding.message),
        }
    };
    let events = fleet.events.on(machine.name());
    Wait::new("the pod network", &fleet.pace, &events).floor(DNS_SETTLING * 2).until(&look).await.map(drop)
}

pub async fn report<H: Hosts>(machine: &Machine<H>, dns: bool) -> Result<NetworkReport, String> {
    let path = if dns { "/network" } else { "/network?dns=0" };
    let (_, body) = machine.host.http_get(AGENT_PORT, path).await.map_err(|finding| finding.message)??;
    serde_json::from_str(&body).map_err(|error| format!("the agent's report cannot be read: {error}"))
}

/// The first thing wrong in a report. Peers that do not `count` have findings of their own.
pub fn judge<H: Hosts>(
    fleet: &Fleet<H>,
    report: &NetworkReport,
    counts: impl Fn(&str) -> bool,
) -> Option<Finding> {
    let peers = || report.peers.iter().filter(|peer| counts(&peer.node));
    let failed = peers().filter_map(|peer| match &peer.reach {
        Reach::Fails(why) => Some(format!("{}: {why}", peer.node)),
        _ => None,
    });
    let failed: Vec<_> = failed.collect();
    let narrow: Vec<_> =
        peers().filter(|peer| peer.reach == Reach::SmallPacketsOnly).map(|peer| peer.node.as_str()).collect();
    let finding = if let Some(why) = &report.not_ready {
        Finding::error(Code::PodNetworkNotReady, "the pod network is not set up on this node")
            .evidence(why)
            .remedy("See `docker logs keelson-agent` on the host.")
    } else if !failed.is_empty() {
        let remedy = match fleet.cluster.network.built_in.as_ref().map(|network| network.backend) {
            Some(Backend::Vxlan { port, .. }) => format!(
                "Open UDP {port} between the hosts. On VMware's vmxnet3, also turn off the VXLAN link's checksum offload."
            ),
            _ => "host-gw needs the hosts on one link that forwards the pod range; otherwise use vxlan."
                .to_owned(),
        };
        Finding::error(Code::PodTrafficBlocked, "pods here cannot reach pods on other nodes")
            .evidence(failed.join("\n"))
            .remedy(remedy)
    } else if !narrow.is_empty() {
        Finding::error(Code::PodPacketsTooLarge, "full-sized packets between pods are lost")
            .evidence(format!("only small ones reach {}", narrow.join(", ")))
            .remedy("A link on the way has a smaller MTU. Set `network.mtu` to that MTU less 50.")
    } else if let Some(why) = &report.services_error {
        return Some(no_services(why));
    } else if let Some(why) = &report.api_error {
        Finding::error(Code::ApiServiceUnreachable, "pods on this node cannot reach the `kubernetes` Service")
            .evidence(why)
            .remedy(format!(
                "Allow TCP {API_PORT} to the control planes from every node and from {}. See also `kubectl get endpointslice kubernetes`, and `docker logs keelson-kube-proxy`.",
                fleet.cluster.network.pod_range
            ))
    } else if let Some(why) = &report.dns_error {
        Finding::error(Code::ClusterDnsFails, "the cluster's DNS does not answer pods on this node")
            .evidence(why)
            .remedy("If CoreDNS was deleted or edited, run `keelson addons apply --repair`. Otherwise see its pods in kube-system, and `docker logs keelson-kube-proxy`.")
    } else {
        Finding::error(Code::PolicyNotEnforced, "this node cannot enforce NetworkPolicy")
            .evidence(report.policy_error.as_ref()?)
            .remedy("Mend what the agent names, or switch enforcement off in the file.")
    };
    Some(finding.component(Component::Agent.as_str()))
}

/// Whether a node whose containers all run also has the rules that they are there to keep.
pub async fn missing_rules<H: Hosts>(fleet: &Fleet<H>, machine: &Machine<H>) -> Option<Finding> {
    match report(machine, false).await {
        Ok(NetworkReport { services_error, policy_error, .. }) => {
            let rules = NetworkReport { services_error, policy_error, ..NetworkReport::default() };
            Some(judge(fleet, &rules, |_| false)?.host(machine.name()))
        }
        Err(why) => Some(silent_agent(machine, &why)),
    }
}

fn no_services(why: &str) -> Finding {
    Finding::error(Code::ServiceRulesMissing, "Services and the cluster's DNS do not work on this node")
        .component(Component::Proxy.as_str())
        .evidence(why)
        .remedy(
            "The agent restarts kube-proxy for this, once an API server answers. If it lasts, see \
             `docker logs keelson-kube-proxy` on the host, and `docker restart keelson-kube-proxy`.",
        )
}

pub fn silent_agent<H: Hosts>(machine: &Machine<H>, why: &str) -> Finding {
    Finding::error(Code::AgentSilent, "the agent runs, and gives no report on the pod network")
        .host(machine.name())
        .component(Component::Agent.as_str())
        .evidence(why)
        .remedy("See `docker logs keelson-agent` on the host, and `docker restart keelson-agent`.")
}
