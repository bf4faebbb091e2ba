//! What would keep these hosts from being this cluster, found in one pass and before anything changes.
//!
//! `survey`, `paths` and `virtual_addresses` look; every other module only judges what they saw.

mod addresses;
mod clocks;
mod disks;
mod firewall;
mod flag_files;
mod identity;
mod paths;
mod ports;
mod proxy;
mod selinux;
mod survey;
mod system;
mod verdicts;
mod virtual_addresses;

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

pub(crate) use firewall::instructions_for_all as firewall_instructions;
use futures::{StreamExt, stream};
use keelson_core::{Events, Failure, Finding};
use keelson_host::{Facts, Host, Probe};
use keelson_images::KubernetesVersion;
use keelson_plan::Component;
use keelson_plan::state::rke_container;
use keelson_spec::{Cluster, Node};
pub(crate) use ports::SNAPSHOTS as SNAPSHOTS_PORT;
use survey::Survey;

use crate::fleet::RKE_LABEL;
use crate::hosts::Host as _;
use crate::{Fleet, HOSTS_AT_ONCE, Machine, all_ok, each};

/// A host that answered.
#[derive(Debug, Clone)]
pub struct Subject {
    pub node: Node,
    /// Where cluster traffic goes.
    pub address: Ipv4Addr,
    pub host: Host,
    pub probe: Probe,
    pub facts: Facts,
    /// The components that have a container there, running or not.
    pub installed: BTreeSet<Component>,
    /// RKE's kubelet runs there, and `adopt` will put its network's configuration aside.
    pub runs_rke: bool,
    /// The version that `up` would give it, if there is one.
    pub kubernetes: Option<KubernetesVersion>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Depth {
    /// Nothing that could keep healthy hosts waiting.
    Quick,
    Thorough,
    /// Thorough, but takes no port that a component needs, since a run may be starting it just now.
    Bystander,
}

/// The file's hosts that answered, as preflight takes them.
pub(crate) async fn subjects(fleet: &Fleet) -> Result<Vec<Subject>, Failure> {
    let kubernetes = fleet.next_kubernetes();
    let subject = async |machine: &Machine, address: &Ipv4Addr| {
        let listed = machine.host.containers().await?;
        // During an adoption, the ports and the pod network are in RKE's hands, and rightly.
        let is_rkes = |component: &Component| {
            let name = if *component == Component::Agent {
                Some(rke_container::KUBELET)
            } else {
                component.rke_counterpart()
            };
            listed.iter().any(|it| Some(it.name.as_str()) == name && it.labels.contains_key(RKE_LABEL))
        };
        let is_installed = |component: &Component| {
            is_rkes(component) || listed.iter().any(|it| it.name.starts_with(&component.container_name()))
        };
        Ok(Subject {
            node: machine.node.clone(),
            address: *address,
            host: machine.host.connection.clone(),
            probe: machine.host.probe.clone(),
            facts: machine.facts.clone(),
            runs_rke: listed.iter().any(|it| {
                it.running && it.name == rke_container::KUBELET && it.labels.contains_key(RKE_LABEL)
            }),
            installed: Component::ALL.into_iter().filter(is_installed).collect(),
            kubernetes,
        })
    };
    let hosts = fleet
        .cluster
        .nodes
        .iter()
        .filter_map(|node| fleet.machines.get(&node.name).zip(fleet.addresses.get(&node.name)));
    let mut subjects = all_ok(each(hosts.map(|(machine, address)| subject(machine, address))).await)?;
    subjects.sort_by(|a, b| a.node.name.cmp(&b.node.name));
    Ok(subjects)
}

/// The checks that `up` starts with. Errors come first, and each names the host that is to blame, if one is.
/// An error in `waived_checks` comes back as a warning.
pub async fn preflight(cluster: &Cluster, hosts: &[Subject], events: &Events) -> Vec<Finding> {
    run(cluster, hosts, Depth::Quick, events).await
}

pub(crate) async fn run(cluster: &Cluster, hosts: &[Subject], depth: Depth, events: &Events) -> Vec<Finding> {
    events.status("checking the hosts");
    let mut surveys: Vec<_> = hosts.iter().map(Survey::of).collect();
    let paths = paths::needed(cluster, &surveys, depth);
    let measuring = surveys.iter_mut().zip(hosts);
    let measuring = measuring.map(|(survey, subject)| survey.measure(cluster, subject, hosts, depth));
    let measuring = stream::iter(measuring).buffered(HOSTS_AT_ONCE).collect::<Vec<_>>();
    let (measured, (tried, lost), of_addresses) = tokio::join!(
        measuring,
        paths::try_all(hosts, paths),
        Box::pin(virtual_addresses::check(cluster, hosts))
    );
    let mut findings: Vec<_> = measured.into_iter().filter_map(Result::err).chain(lost).collect();
    findings.extend(judge(cluster, &surveys, &tried));
    findings.extend(of_addresses);
    findings.extend(proxy::captures_cluster(cluster, &surveys, |name| std::env::var(name).ok()));
    waive(cluster, findings)
}

/// What explains other findings comes before them.
fn judge(cluster: &Cluster, surveys: &[Survey], tried: &[paths::Tried]) -> Vec<Finding> {
    let each = |check: fn(&Cluster, &Survey) -> Vec<Finding>| {
        let of_host = move |survey: &Survey| {
            check(cluster, survey)
                .into_iter()
                .map(|finding| finding.host(&survey.node.name))
                .collect::<Vec<_>>()
        };
        surveys.iter().flat_map(of_host).collect::<Vec<_>>()
    };
    [
        identity::duplicates(surveys),
        each(addresses::check),
        addresses::direct_routes(cluster, surveys),
        verdicts::on_paths(cluster, surveys, tried),
        each(firewall::check),
        clocks::check(surveys),
        each(ports::in_use),
        each(ports::captured_by_ingress),
        each(firewall::check_vrrp),
        each(system::check),
        each(selinux::check),
        each(flag_files::check),
        each(disks::check),
        each(identity::names),
    ]
    .concat()
}

fn waive(cluster: &Cluster, findings: Vec<Finding>) -> Vec<Finding> {
    let waive = |finding: Finding| match (
        cluster.waived_checks.contains(finding.code.as_str()),
        finding.is_error(),
    ) {
        (false, _) => Some(finding),
        (true, true) => {
            Some(Finding { message: format!("{} (waived)", finding.message), ..finding.into_warning() })
        }
        (true, false) => None,
    };
    in_order(findings.into_iter().filter_map(waive).collect())
}

/// Drops repeats, and puts errors first.
pub(crate) fn in_order(mut findings: Vec<Finding>) -> Vec<Finding> {
    let mut said = BTreeSet::new();
    findings.retain(|finding| said.insert((finding.code, finding.host.clone(), finding.message.clone())));
    findings.sort_by_key(|finding| finding.severity);
    findings
}

#[cfg(test)]
mod tests;
