//! What a store holds.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelson_core::{Code, Finding};

use crate::store::Object;
use crate::{Record, Summary};

#[derive(Debug, Clone, Default)]
pub struct Listing {
    /// The snapshots of every cluster, oldest first. Each was verified when made, and its archive is there.
    pub records: Vec<Record>,
    /// Everything else but records.
    pub unlisted: Vec<Object>,
    /// Records that cannot be read, or whose archive is missing or of another size.
    pub warnings: Vec<Finding>,
    /// The snapshots behind those warnings, and archives without a record.
    pub unusable: Vec<Unusable>,
}

/// A snapshot that was made, and that this store cannot vouch for.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Unusable {
    pub name: String,
    pub location: String,
    pub fault: String,
    /// If its record can be read.
    pub record: Option<Record>,
    /// To the second, by its name or else by its archive's date. `None` if neither tells.
    pub made: Option<Timestamp>,
}

impl Unusable {
    pub fn may_follow(&self, snapshot: &Summary) -> bool {
        match self.record.as_ref().map(|record| &record.summary) {
            Some(own) if own.found(snapshot).is_some() => true,
            Some(own) if snapshot.found(own).is_some() => false,
            _ => self.may_be_after(snapshot.created),
        }
    }

    pub fn may_be_after(&self, time: Timestamp) -> bool {
        match &self.record {
            Some(record) => record.summary.created > time,
            None => self.made.is_none_or(|made| made.as_second() >= time.as_second()),
        }
    }
}

/// The cluster that is meant: the one given, or else the only one that has snapshots here.
pub fn whose<'a>(
    snapshots: impl IntoIterator<Item = &'a Summary>,
    given: Option<&str>,
) -> Result<Option<String>, Finding> {
    let clusters: BTreeMap<_, _> =
        snapshots.into_iter().map(|summary| (&summary.cluster_id, summary)).collect();
    if given.is_some() || clusters.len() < 2 {
        return Ok(given.map(str::to_owned).or_else(|| clusters.into_keys().next().cloned()));
    }
    let describe = |summary: &Summary| {
        format!(
            "{} {} (such as {})",
            summary.cluster_id,
            summary.cluster_name.as_deref().unwrap_or("-"),
            summary.name
        )
    };
    Err(Finding::error(Code::ClusterAmbiguous, "there are snapshots of several clusters here")
        .evidence(clusters.into_values().map(describe).collect::<Vec<_>>().join("\n"))
        .remedy("Say which is meant with --cluster-id, or name a snapshot."))
}
