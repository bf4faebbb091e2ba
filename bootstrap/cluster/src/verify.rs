//! The proof that a cluster works: its nodes are Ready, and pods reach each other, the API and DNS.

use std::cell::{Cell, OnceCell};
use std::time::{Duration, Instant};

use keelson_core::node::{AGENT_PORT, API_PORT, NetworkReport, Reach};
use keelson_core::{Code, Finding, Progress, Wait};
use keelson_plan::Component;
use keelson_spec::Backend;
use serde_json::Value;

use crate::api::{self, condition, node_path, text};
use crate::{Machine, Site, diagnose, each, preflight};

/// Routes and Service rules follow a Ready node or pod within a second or two. After this, they will not.
const SETTLING: Duration = Duration::from_secs(12);

/// After the API was away, DNS may wait for a controller's lease to lapse, for the watches of the kubelet and
/// kube-proxy to come out of their back-off, and for a new pod.
const DNS_SETTLING: Duration = Duration::from_secs(75);

/// `dns` says whether the cluster's DNS should answer.
pub async fn cluster(site: &Site, dns: bool) -> Vec<Finding> {
    let machines = site.cluster.nodes.iter().filter_map(|node| site.machines.get(&node.name));
    let checked = each(machines.map(async |machine| (machine, node_ready(site, machine).await))).await;
    let mut findings: Vec<_> = checked.iter().filter_map(|(_, ready)| ready.clone().err()).collect();
    let ready: Vec<_> =
        checked.iter().filter(|(_, ready)| ready.is_ok()).map(|(machine, _)| *machine).collect();
    findings.extend(
        each(ready.iter().map(|machine| network(site, machine, &ready, dns)))
            .await
            .into_iter()
            .filter_map(Result::err),
    );
    if findings.iter().any(may_be_firewall) {
        let instructions = preflight::firewall_instructions(site).await;
        name_firewalls(&mut findings, instructions.as_deref());
    }
    findings
}

fn may_be_firewall(finding: &Finding) -> bool {
    [Code::PodTrafficBlocked, Code::ApiServiceUnreachable, Code::ClusterDnsFails].contains(&finding.code)
}

/// Puts the commands for the firewalls that are in the way before the remedies of what they may explain.
pub(crate) fn name_firewalls(findings: &mut [Finding], instructions: Option<&str>) {
    let Some(instructions) = instructions else { return };
    for finding in findings.iter_mut().filter(|finding| may_be_firewall(finding)) {
        finding.remedy = format!("{instructions}\nIf that does not mend it: {}", finding.remedy);
    }
}

async fn node(site: &Site, name: &str) -> Result<Value, String> {
    let found = site.ready_api().await?.get(&node_path(name)).await.map_err(|error| error.text)?;
    found.ok_or_else(|| "it is not registered".to_owned())
}

/// And under no pressure, which a replacement could neither cause nor cure.
pub async fn is_node_ready(site: &Site, name: &str) -> bool {
    node(site, name).await.is_ok_and(|node| api::is_ready(&node) && diagnose::node_trouble(&node).is_none())
}

pub async fn node_ready(site: &Site, machine: &Machine) -> Result<(), Finding> {
    let inspected = Cell::new(Instant::now());
    let look = async || {
        let state = match node(site, machine.name()).await {
            Ok(node) => match diagnose::node_trouble(&node) {
                Some(trouble) => return Progress::Failed(trouble),
                None if api::is_ready(&node) => return Progress::Done(()),
                None => condition(&node, "Ready")
                    .map_or("it has no status yet", |it| text(&it["message"]))
                    .to_owned(),
            },
            Err(reason) => reason,
        };
        if inspected.get().elapsed() > Duration::from_secs(2) {
            inspected.set(Instant::now());
            for component in Component::NODE {
                if let Ok(Some(crash)) | Err(crash) =
                    diagnose::crash(site, machine, component, i64::MAX).await
                {
                    return Progress::Failed(crash);
                }
            }
        }
        Progress::Pending(state)
    };
    // The controller manager starts its controllers, some eighty writes, before it gives out pod ranges.
    let wait = Wait::new("the node to be Ready", &site.pace, &site.events.on(machine.name())).objects(80);
    match wait.until(&look).await {
        Err(finding) if finding.component.is_none() => {
            Err(diagnose::with_log(finding, machine, Component::Kubelet).await)
        }
        outcome => outcome,
    }
}

async fn network(site: &Site, machine: &Machine, ready: &[&Machine], dns: bool) -> Result<(), Finding> {
    let failing_since = OnceCell::new();
    let look = async || {
        let report = match report(machine, dns).await {
            Ok(report) => report,
            Err(reason) => return Progress::Pending(reason),
        };
        let Some(finding) = judge(site, &report, |peer| ready.iter().any(|machine| machine.name() == peer))
        else {
            return Progress::Done(report);
        };
        let needs_watches = [Code::ClusterDnsFails, Code::ServiceRulesMissing, Code::ApiServiceUnreachable]
            .contains(&finding.code);
        let settling = if needs_watches { DNS_SETTLING } else { SETTLING };
        let is_overdue =
            failing_since.get_or_init(Instant::now).elapsed() > settling + site.pace.get().commit * 20;
        match is_overdue && !site.pace.is_starved(Some(machine.name())).await {
            true => Progress::Failed(finding.host(machine.name())),
            false => Progress::Pending(finding.message),
        }
    };
    let events = site.events.on(machine.name());
    Wait::new("the pod network", &site.pace, &events).floor(DNS_SETTLING * 2).until(&look).await.map(drop)
}

pub(crate) async fn report(machine: &Machine, dns: bool) -> Result<NetworkReport, String> {
    let path = if dns { "/network" } else { "/network?dns=0" };
    let (_, body) = machine.probe.http_get(AGENT_PORT, path).await.map_err(|finding| finding.message)??;
    serde_json::from_str(&body).map_err(|error| format!("the agent's report cannot be read: {error}"))
}

/// The first thing wrong in a report. Peers that do not `count` have findings of their own.
pub(crate) fn judge(site: &Site, report: &NetworkReport, counts: impl Fn(&str) -> bool) -> Option<Finding> {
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
        let remedy = match site.cluster.network.built_in.as_ref().map(|network| network.backend) {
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
        return Some(crate::doctor::network::no_services(why));
    } else if let Some(why) = &report.api_error {
        Finding::error(Code::ApiServiceUnreachable, "pods on this node cannot reach the `kubernetes` Service")
            .evidence(why)
            .remedy(format!(
                "Allow TCP {API_PORT} to the control planes from every node and from {}. See also `kubectl get endpointslice kubernetes`, and `docker logs keelson-kube-proxy`.",
                site.cluster.network.pod_range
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
