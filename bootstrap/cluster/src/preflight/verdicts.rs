//! From many failed paths to the few hosts that are to blame.

use std::collections::{BTreeMap, BTreeSet};

use keelson_core::text::some_of;
use keelson_core::{Code, Finding, units};
use keelson_host::protocol::{Outcome, Port};
use keelson_plan::state::holds_state;
use keelson_spec::Cluster;

use super::firewall::{self, Need};
use super::paths::{Listener, Purpose, SILENCE, Tried};
use super::ports;
use super::survey::Survey;

const VXLAN_OVERHEAD: u32 = 50;
const EVIDENCE_LINES: usize = 8;

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Unreachable,
    Dropped,
    Refused,
    Narrow,
}

fn fault(tried: &Tried) -> Option<Fault> {
    match tried.outcome {
        Outcome::Open => None,
        Outcome::Narrow { .. } => Some(Fault::Narrow),
        _ if tried.path.purpose == Purpose::MtuOnly => None,
        Outcome::Refused => (tried.path.listener != Listener::Nobody).then_some(Fault::Refused),
        Outcome::Dropped => Some(Fault::Dropped),
        Outcome::Unreachable(_) => Some(Fault::Unreachable),
    }
}

pub fn on_paths(cluster: &Cluster, hosts: &[Survey], tried: &[Tried]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let working = tried.iter().filter(|tried| tried.outcome == Outcome::Open).flat_map(ends).collect();
    for kind in [Fault::Unreachable, Fault::Dropped, Fault::Refused, Fault::Narrow] {
        let mut failed: Vec<_> = tried.iter().filter(|tried| fault(tried) == Some(kind)).collect();
        while let Some(culprit) = culprit(hosts, &failed, &working) {
            let its;
            (its, failed) =
                failed.into_iter().partition(|tried| [tried.path.from, tried.path.to].contains(&culprit));
            let finding = match kind {
                Fault::Narrow => narrow(cluster, hosts, &its),
                _ => Some(closed(kind, cluster, hosts, &its)),
            };
            findings.extend(finding.map(|finding| finding.host(&hosts[culprit].node.name)));
        }
    }
    findings
}

/// A host, a port, and whether the host is the receiver.
type End = (usize, Port, bool);

fn ends(tried: &Tried) -> [End; 2] {
    [(tried.path.from, tried.path.port, false), (tried.path.to, tried.path.port, true)]
}

/// The host with the most failures at an end that works with nobody. Between equals: the one that most failures
/// share, then one that the cluster can do without, then the receiver, where firewalls mostly are.
fn culprit(hosts: &[Survey], failed: &[&Tried], working: &BTreeSet<End>) -> Option<usize> {
    let mut scores = BTreeMap::<usize, [usize; 4]>::new();
    for end @ (host, _, receives) in failed.iter().flat_map(|tried| ends(tried)) {
        let signs = [!working.contains(&end), true, !holds_state(&hosts[host].node.roles), receives];
        for (score, sign) in scores.entry(host).or_default().iter_mut().zip(signs) {
            *score += usize::from(sign);
        }
    }
    scores.into_iter().max_by_key(|(_, score)| *score).map(|(host, _)| host)
}

fn use_of(purpose: Purpose) -> &'static str {
    match purpose {
        Purpose::Api => "the API server",
        Purpose::Kubelet => "the kubelet",
        Purpose::EtcdClients => "etcd's clients",
        Purpose::EtcdPeers => "etcd's peers",
        Purpose::Overlay | Purpose::MtuOnly => "the pod network",
    }
}

/// "from a, b to c".
fn between(hosts: &[Survey], failed: &[&Tried]) -> String {
    let names = |end: fn(&Tried) -> usize| {
        some_of(failed.iter().map(|tried| &hosts[end(tried)].node.name).collect::<BTreeSet<_>>())
    };
    format!("from {} to {}", names(|tried| tried.path.from), names(|tried| tried.path.to))
}

fn evidence(hosts: &[Survey], failed: &[&Tried]) -> String {
    let line = |Tried { path, outcome }: &&Tried| {
        let (from, to) = (&hosts[path.from], &hosts[path.to]);
        let seen = match outcome {
            Outcome::Open => "open".to_owned(),
            Outcome::Dropped => format!("{}: no answer in {}", path.port, units::duration(SILENCE)),
            Outcome::Refused => format!("{}: refused, although the port is listened on", path.port),
            Outcome::Unreachable(why) => format!("{}: {why}", path.port),
            Outcome::Narrow { mtu, signalled } => format!(
                "packets over {mtu} bytes {}; the links' MTUs are {} and {}",
                if *signalled { "draw \"fragmentation needed\"" } else { "vanish" },
                path.mtu,
                to.link_mtu().map_or_else(|| "unknown".into(), |mtu| mtu.to_string()),
            ),
        };
        format!("{} ({}) -> {} ({}), {seen}", from.node.name, from.address, to.node.name, to.address)
    };
    let mut lines: Vec<_> = failed.iter().take(EVIDENCE_LINES).map(line).collect();
    lines.extend(
        (failed.len() > EVIDENCE_LINES).then(|| format!("and {} more", failed.len() - EVIDENCE_LINES)),
    );
    lines.join("\n")
}

/// For each receiver whose firewall explains a failure, all that it stops of other nodes' traffic: not every path is
/// tried, and one round of commands should do.
fn firewall_commands(cluster: &Cluster, hosts: &[Survey], failed: &[&Tried]) -> Vec<String> {
    let of_host = |to: usize| {
        let mut blocked = hosts[to].measured.obstacles.all();
        blocked.retain(|blocked| blocked.need == Need::FromNodes);
        let explained = failed.iter().filter(|tried| tried.path.to == to).any(|Tried { path, .. }| {
            blocked
                .iter()
                .any(|it| it.flow.port == path.port && it.flow.sources.contains(&hosts[path.from].address))
        });
        firewall::instructions(cluster, &hosts[to].node.name, &blocked).filter(|_| explained)
    };
    let receivers: BTreeSet<_> = failed.iter().map(|tried| tried.path.to).collect();
    receivers.into_iter().filter_map(of_host).collect()
}

fn closed(kind: Fault, cluster: &Cluster, hosts: &[Survey], failed: &[&Tried]) -> Finding {
    let ports: BTreeSet<_> =
        failed.iter().map(|tried| (tried.path.port, use_of(tried.path.purpose))).collect();
    let what = some_of(ports.iter().map(|(port, purpose)| format!("{port} ({purpose})")));
    let (verb, ends) = (if ports.len() == 1 { "is" } else { "are" }, between(hosts, failed));
    let allow = format!(
        "Allow {} between these hosts: in their own firewalls (`nft list ruleset`, firewalld, ufw) and in any \
         security group.",
        some_of(ports.iter().map(|(port, _)| port))
    );
    let finding = match kind {
        Fault::Dropped => {
            Finding::error(Code::PortDropped, format!("{what} {verb} dropped {ends}")).remedy(allow)
        }
        Fault::Refused => Finding::error(Code::PortRefused, format!("{what} {verb} rejected {ends}"))
            .remedy(format!("{allow} If no rule rejects it, another machine has that address.")),
        _ => Finding::error(Code::PortUnreachable, format!("{what} cannot be reached {ends}")).remedy(
            format!("Check `internal_address` and the routes. firewalld rejects in the same words. {allow}"),
        ),
    };
    let commands = firewall_commands(cluster, hosts, failed);
    let finding = if commands.is_empty() { finding } else { finding.remedy(commands.join("\n")) };
    finding.evidence(evidence(hosts, failed))
}

fn narrow(cluster: &Cluster, hosts: &[Survey], failed: &[&Tried]) -> Option<Finding> {
    let sizes = failed.iter().filter_map(|tried| match tried.outcome {
        Outcome::Narrow { mtu, signalled } => {
            // A driver may take a few bytes over its MTU, which nothing should rely on.
            Some((mtu.min(hosts[tried.path.to].link_mtu().unwrap_or(mtu)), signalled))
        }
        _ => None,
    });
    let (mtu, signalled) = sizes.reduce(|one, other| (one.0.min(other.0), one.1 && other.1))?;
    let for_pods = mtu.saturating_sub(ports::overlay(cluster).map_or(0, |_| VXLAN_OVERHEAD));
    let built_in = cluster.network.built_in.as_ref();
    let pods_fit = built_in.and_then(|network| network.mtu).is_some_and(|set| set <= for_pods);
    // TCP between the hosts adapts if it is told, by ICMP or by the other end's own link.
    let explained = |tried: &&Tried| hosts[tried.path.to].link_mtu() == Some(mtu);
    if pods_fit && (signalled || failed.iter().all(explained)) {
        return None;
    }
    let message = format!("the path {} carries packets of only {mtu} bytes", between(hosts, failed));
    let finding = Finding::error(Code::PathMtu, message).evidence(evidence(hosts, failed)).remedy(format!(
        "Give every host's link the path's MTU (`ip link set DEVICE mtu {mtu}`), or mend the path. \
         `network.mtu: {for_pods}` spares the pods alone."
    ));
    Some(if signalled || pods_fit || built_in.is_none() { finding.into_warning() } else { finding })
}
