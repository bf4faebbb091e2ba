//! One look at a standing cluster, from the hosts up, which needs neither etcd nor the API to work.

mod components;
mod network;
mod report;
mod resolvers;
mod scrub;
mod upkeep;
mod workloads;

use std::collections::BTreeSet;
use std::time::Duration;

use keelson_core::text::some_of;
use keelson_core::{Code, Finding, units};
use keelson_images::Part;
pub use report::{is_report, write_report};
use serde::Serialize;

use crate::preflight::{self, Depth};
use crate::{Fleet, HOSTS_AT_ONCE};

/// What does not answer in this time is at fault, or stands on something that is.
const PATIENCE: Duration = Duration::from_secs(12);

#[derive(Debug, Clone, Serialize)]
pub struct Examination {
    pub checks: Vec<Check>,
    /// Empty unless a standing cluster was examined.
    pub parts: Vec<Part>,
    /// Errors first, and among them causes before their effects.
    pub findings: Vec<Finding>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Check {
    pub name: &'static str,
    /// `ok`, `warning`, `failed` or `unknown`.
    pub state: &'static str,
    pub detail: String,
}

/// What one check saw.
#[derive(Default)]
struct Look {
    /// What was seen to be well. `None` if nothing could be seen.
    well: Option<String>,
    findings: Vec<Finding>,
}

impl Look {
    fn new(well: impl Into<String>, findings: impl IntoIterator<Item = Finding>) -> Self {
        Self { well: Some(well.into()), findings: findings.into_iter().collect() }
    }

    fn failed(finding: Finding) -> Self {
        Self { well: None, findings: vec![finding] }
    }

    /// Without what is only to be expected on hosts whose faults are known.
    fn sparing(mut self, broken: &BTreeSet<String>) -> Self {
        let before = self.findings.len();
        self.findings.retain(|finding| finding.host.as_ref().is_none_or(|host| !broken.contains(host)));
        Self { well: self.well.filter(|_| self.findings.len() == before), ..self }
    }

    fn broken_hosts(&self) -> impl Iterator<Item = String> {
        self.findings.iter().filter(|finding| finding.is_error()).filter_map(|finding| finding.host.clone())
    }
}

async fn in_time(what: &str, look: impl Future<Output = Look>) -> Look {
    within(PATIENCE, what, look).await
}

async fn within(patience: Duration, what: &str, look: impl Future<Output = Look>) -> Look {
    tokio::time::timeout(patience, look).await.unwrap_or_else(|_| {
        Look::failed(
            Finding::error(Code::CheckUnanswered, format!("no answer came from {what}"))
                .evidence(format!("the request was taken, and nothing followed in {}", units::duration(patience)))
                .remedy("Mend the findings above first. If there are none, see the hosts' load, and `keelson etcd latency`."),
        )
    })
}

/// Preflight alone, with the measurements that are too slow for every `up`.
pub async fn check(fleet: &Fleet) -> Examination {
    conclude(vec![("hosts", hosts(fleet, Depth::Thorough).await)])
}

pub async fn doctor(fleet: &Fleet) -> Examination {
    let state = match fleet.standing() {
        Ok(state) => state,
        Err(failure) => {
            let cluster = Look { well: None, findings: failure.findings };
            return conclude(vec![("hosts", hosts(fleet, Depth::Bystander).await), ("cluster", cluster)]);
        }
    };
    let turns = u32::try_from(fleet.machines.len().div_ceil(HOSTS_AT_ONCE)).unwrap_or(u32::MAX);
    let for_all_hosts = PATIENCE.saturating_mul(turns.max(1));
    let (hosts, components, etcd, (api, nodes, addons), reports, resolvers, backups) = tokio::join!(
        Box::pin(hosts(fleet, Depth::Bystander)),
        Box::pin(within(for_all_hosts, "the hosts' Docker engines", components::containers(fleet))),
        Box::pin(in_time("etcd", components::etcd(fleet))),
        Box::pin(workloads::through_the_api(fleet)),
        network::reports(fleet),
        Box::pin(within(for_all_hosts, "the hosts' files", resolvers::check(fleet))),
        Box::pin(in_time("the snapshot sidecars", upkeep::backups(fleet))),
    );
    let mut broken: BTreeSet<_> = components.broken_hosts().collect();
    let (etcd, backups) = (etcd.sparing(&broken), backups.sparing(&broken));
    broken.extend(hosts.broken_hosts());
    let (api, nodes) = (api.sparing(&broken), nodes.sparing(&broken));
    broken.extend(nodes.broken_hosts());
    let (network, dns) = network::judge(fleet, &reports, &broken);
    let looks = vec![
        ("hosts", hosts),
        ("certificates", upkeep::certificates(fleet, state)),
        ("components", components),
        ("etcd", etcd),
        ("api", api),
        ("nodes", nodes),
        ("pod network", network),
        ("resolvers", resolvers),
        ("dns", dns),
        ("addons", addons.sparing(&broken)),
        ("backups", backups),
    ];
    Examination { parts: fleet.parts(state), ..conclude(looks) }
}

async fn hosts(fleet: &Fleet, depth: Depth) -> Look {
    let subjects = match preflight::subjects(fleet).await {
        Ok(subjects) => subjects,
        Err(failure) => {
            return Look { well: None, findings: [fleet.missing_hosts(), failure.findings].concat() };
        }
    };
    let found = preflight::run(&fleet.cluster, &subjects, depth, &fleet.events).await;
    let well = format!("ports, disks, clocks, kernels and addresses of {}", count(subjects.len(), "host"));
    Look::new(well, [fleet.missing_hosts(), found].concat())
}

fn conclude(looks: Vec<(&'static str, Look)>) -> Examination {
    let check = |(name, look): &(&'static str, Look)| {
        let codes: BTreeSet<_> = look.findings.iter().map(|finding| finding.code).collect();
        let (state, detail) = match &look.well {
            _ if look.findings.iter().any(Finding::is_error) => ("failed", some_of(codes)),
            _ if !codes.is_empty() => ("warning", some_of(codes)),
            Some(well) => ("ok", well.clone()),
            None => ("unknown", "hidden by another fault".to_owned()),
        };
        Check { name, state, detail }
    };
    let checks = looks.iter().map(check).collect();
    let findings = looks.into_iter().flat_map(|(_, look)| look.findings).collect();
    Examination { checks, parts: Vec::new(), findings: preflight::in_order(findings) }
}

fn count(number: usize, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}
