//! Reads `cluster.yml` into a validated [`Cluster`], with line numbers.
//!
//! `yaml` turns bytes into a tree, `stray` finds the protection that it asks for in the wrong place, `shape`
//! checks it against the table in `keys` and drops what is unset or ignored, and `build` gives the rest its
//! meaning. No stage stops at its first finding.

mod applications;
mod build;
mod cursor;
mod keys;
mod migrate;
mod model;
mod protection;
mod report;
mod schema;
mod shape;
mod stray;
mod yaml;

use keelson_core::{Code, Finding};
use keelson_images::KubernetesVersion;
use serde::Serialize;

pub use applications::{Chart, ChartSource, Ingress, Served, VirtualAddress};
pub use migrate::{Change, Migration, migrate, without_credentials};
pub use model::*;
pub use schema::schema;

use report::{MissingUser, OnLoss, Report};
use yaml::Item;

/// The largest file that is read. A caller need not load more than one byte beyond it.
pub const MAX_FILE_BYTES: usize = 16 << 20;

pub const DEFAULT_DOCKER_SOCKET: &str = "/var/run/docker.sock";

/// All that one pass over a file found.
#[derive(Debug, Clone, Default)]
pub struct Reading {
    /// `None` when any finding is an error.
    pub cluster: Option<Cluster>,
    /// The nodes that were understood, even in an invalid file.
    pub nodes: Vec<NodeSummary>,
    /// In the order of their lines.
    pub findings: Vec<Finding>,
    missing_users: Vec<MissingUser>,
    /// What an invalid file means, as far as it was understood.
    draft: Option<Cluster>,
}

impl Reading {
    /// Withdraws the findings about nodes with no `user`, where SSH knows one for their address.
    pub fn with_ssh_users(mut self, has_user: impl Fn(&str) -> bool) -> Self {
        self.missing_users.retain(|missing| has_user(&missing.address));
        self.findings.retain(|finding| self.missing_users.iter().all(|missing| missing.finding != *finding));
        if !self.findings.iter().any(Finding::is_error) {
            self.cluster = self.cluster.or(self.draft.take());
        }
        self
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct NodeSummary {
    pub name: String,
    pub address: String,
    pub roles: Vec<String>,
}

/// Reads a cluster file. With no `versions_at_hand`, the version need only be one that keelson knows.
pub fn read(bytes: &[u8], versions_at_hand: &[KubernetesVersion]) -> Reading {
    read_into(Report::default(), bytes, versions_at_hand)
}

/// For a command that goes on to the hosts. If the file names no version, [`removed_in`] judges its flags later.
pub fn read_for_hosts(bytes: &[u8]) -> Reading {
    read_into(Report::default().for_hosts(), bytes, &[])
}

/// The flags and feature gates of a file that this version no longer has.
pub fn removed_in(bytes: &[u8], version: KubernetesVersion) -> Vec<Finding> {
    let mut findings = read(bytes, &[version]).findings;
    findings.retain(|finding| finding.code == Code::ConfigRemovedFlag && finding.is_error());
    findings
}

/// For commands that only look at a standing cluster, or remove it. Protection that the file asks for and does
/// not get is a warning, and the cluster is the one without it, so nothing may be built from it.
pub fn read_leniently(bytes: &[u8]) -> Reading {
    read_into(Report::new(OnLoss::Warn).for_hosts(), bytes, &[])
}

fn read_into(mut report: Report, bytes: &[u8], versions_at_hand: &[KubernetesVersion]) -> Reading {
    let (tree, cluster) = match load(bytes, &mut report) {
        Ok(tree) => {
            let cluster = build::checked(&tree, versions_at_hand, &mut report);
            let cluster = Cluster { lines: tree.lines(), ..cluster };
            (tree, Some(cluster))
        }
        Err(part) => (part, None),
    };
    let (cluster, draft) = if report.has_errors() { (None, cluster) } else { (cluster, None) };
    let missing_users = std::mem::take(&mut report.missing_users);
    Reading {
        cluster,
        draft,
        missing_users,
        nodes: build::summaries(&tree),
        findings: report.into_findings(),
    }
}

/// The keys that are set and in use. The error is what could be read of a file that is broken as a whole.
fn load(bytes: &[u8], report: &mut Report) -> Result<Item, Item> {
    match yaml::parse(bytes, report) {
        Ok(mut tree) if shape::is_cluster_file(&tree, report) => {
            stray::settle(&mut tree, report);
            Ok(shape::normalise(&tree, report))
        }
        // What is missing from a broken file may only be unread, so nothing more is said of it.
        Ok(part) | Err(part) => Err(shape::normalise(&part, &mut Report::default())),
    }
}
