//! The pod network and DNS, from what each node's agent has just tried.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use keelson_core::Finding;
use keelson_core::node::{NetworkReport, Reach};
use keelson_core::text::some_of;
use keelson_plan::Component;
use keelson_plan::state::holds_state;

use super::{Look, count};
use crate::health::network::{self, silent_agent};
use crate::preflight::{self};
use crate::{Fleet, Machine, each};

type Report<'a> = (&'a Machine, Result<NetworkReport, String>);

pub(super) struct Reports<'a> {
    of_agents: Vec<Report<'a>>,
    /// The commands for the hosts' firewalls, if an agent has met a failure and one of them is in the way.
    firewall_instructions: Option<String>,
}

pub(super) async fn reports(fleet: &Fleet) -> Reports<'_> {
    let mut asking = Vec::new();
    for machine in fleet.listed().filter(|machine| !fleet.is_rkes(machine.name(), Component::Agent)) {
        asking.push(async move { (machine, network::report(machine, fleet.cluster.dns.built_in).await) });
    }
    let of_agents = each(asking).await;
    let any_fails = of_agents.iter().filter_map(|(_, report)| report.as_ref().ok()).any(|report| {
        report.api_error.is_some()
            || report.dns_error.is_some()
            || report.peers.iter().any(|peer| peer.reach != Reach::Works)
    });
    let firewall_instructions = if any_fails { preflight::firewall_instructions(fleet).await } else { None };
    Reports { of_agents, firewall_instructions }
}

/// The pod network, and DNS. A node that is cut off fails every pair that it is in, and is named once.
pub(super) fn judge(fleet: &Fleet, reports: &Reports, broken: &BTreeSet<String>) -> (Look, Look) {
    let mut findings = Vec::new();
    let mut blamed: BTreeSet<&str> =
        broken.iter().chain(fleet.unreachable.keys()).map(String::as_str).collect();
    let mut heard = Vec::new();
    for (machine, report) in reports.of_agents.iter().filter(|(machine, _)| !broken.contains(machine.name()))
    {
        match report {
            Ok(report) => heard.push((*machine, report)),
            Err(why) => {
                blamed.insert(machine.name());
                findings.push(silent_agent(machine, why));
            }
        }
    }
    let mut failures = BTreeMap::<&str, usize>::new();
    for (machine, report) in &heard {
        for peer in report.peers.iter().filter(|peer| peer.reach != Reach::Works) {
            [machine.name(), &peer.node].into_iter().for_each(|end| *failures.entry(end).or_default() += 1);
        }
    }
    heard.sort_by_key(|(machine, _)| {
        (Reverse(failures.get(machine.name())), holds_state(&machine.node.roles))
    });
    for (machine, report) in &heard {
        let traffic = NetworkReport { api_error: None, dns_error: None, ..(*report).clone() };
        if let Some(finding) = network::judge(fleet, &traffic, |peer| !blamed.contains(peer)) {
            blamed.insert(machine.name());
            findings.push(finding.host(machine.name()));
        }
    }
    // Its API servers may be on any node that is at fault.
    if blamed.is_empty() {
        findings.extend(once_for_all(fleet, &heard, |report| report.api_error.is_some()));
    }
    let all_well = blamed.is_empty() && findings.is_empty();
    let pairs = heard.iter().map(|(_, report)| report.peers.len()).sum();
    let well = match fleet.cluster.network.built_in {
        Some(_) => format!("full-sized packets pass on {}", count(pairs, "path")),
        None => "left to an addon".to_owned(),
    };
    let mut dns = if !fleet.cluster.dns.built_in {
        Look::new("left to an addon", [])
    } else if all_well {
        let finding = once_for_all(fleet, &heard, |report| report.dns_error.is_some());
        Look::new(format!("answers on {}", count(heard.len(), "node")), finding)
    } else {
        // Its pods may be on any node.
        Look::default()
    };
    for findings in [&mut findings, &mut dns.findings] {
        network::name_firewalls(findings, reports.firewall_instructions.as_deref());
    }
    (Look { well: all_well.then_some(well), findings }, dns)
}

/// One finding for a Service, however many nodes it fails on.
fn once_for_all(
    fleet: &Fleet,
    heard: &[(&Machine, &NetworkReport)],
    fails: fn(&NetworkReport) -> bool,
) -> Option<Finding> {
    let failing: Vec<_> = heard.iter().filter(|(_, report)| fails(report)).collect();
    let (machine, report) = failing.first()?;
    let finding = network::judge(fleet, report, |_| false)?.host(machine.name());
    let nodes = some_of(failing.iter().map(|(machine, _)| machine.name()));
    Some(Finding { evidence: format!("{}\nit fails on {nodes}", finding.evidence), ..finding })
}
