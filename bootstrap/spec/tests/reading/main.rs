//! Files in, clusters and findings out.

#![allow(clippy::unwrap_used)]

mod faults;
mod limits;
mod meaning;
mod migration;
mod properties;
mod protection;
mod runtime;
mod saved;

use keelson_core::Finding;
use keelson_images::KubernetesVersion;
use keelson_spec::{Cluster, Reading};

const WIZARD: &str = include_str!("../files/wizard.yml");
const FULL: &str = include_str!("../files/full.yml");
/// Two lines, so what follows it starts on line 3.
const ONE_NODE: &str = "nodes:\n  - {address: 192.0.2.1, user: admin, role: [controlplane, etcd, worker]}\n";

fn at_hand() -> Vec<KubernetesVersion> {
    vec![KubernetesVersion::new(1, 34, 3)]
}

fn read(file: impl AsRef<[u8]>) -> Reading {
    keelson_spec::read(file.as_ref(), &at_hand())
}

#[track_caller]
fn cluster(file: impl AsRef<[u8]>) -> Cluster {
    let reading = read(file);
    assert!(reading.cluster.is_some(), "{:#?}", reading.findings);
    reading.cluster.unwrap()
}

fn with(rest: &str) -> String {
    format!("{ONE_NODE}{rest}\n")
}

fn codes(findings: &[Finding]) -> Vec<(&'static str, usize)> {
    findings.iter().map(|finding| (finding.code.as_str(), finding.line.unwrap())).collect()
}

/// Asserts that the file draws this finding and no other.
#[track_caller]
fn only(file: impl AsRef<[u8]>, code: &str, line: usize) -> Finding {
    let mut reading = read(&file);
    let text = String::from_utf8_lossy(file.as_ref()).chars().take(600).collect::<String>();
    assert_eq!(codes(&reading.findings), [(code, line)], "{text}\n{:#?}", reading.findings);
    let finding = reading.findings.remove(0);
    assert_eq!(reading.cluster.is_none(), finding.is_error());
    finding
}
