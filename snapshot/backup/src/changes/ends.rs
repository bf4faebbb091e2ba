//! Where a store's change log can go on. It takes a few requests, however much the store holds.

use std::collections::BTreeSet;

use futures::FutureExt;
use futures::future::try_join_all;
use jiff::Timestamp;
use keelson_core::{Code, Finding};
use keelson_format::changes::{FOLDER, Proof, Window};
use keelson_format::misdated::SKEW;
use keelson_format::store::Object;
use keelson_format::{LARGEST_RECORD, Record, Summary, naming};

use super::fetch::fetch_proof;
use crate::store::Store;

const RECENT: usize = 4;

/// The cluster's last few good scheduled snapshots, oldest first, but for those that are `known`.
pub(super) async fn recent(
    store: &dyn Store,
    cluster_id: &str,
    now: Timestamp,
    known: &BTreeSet<String>,
) -> Result<Vec<Record>, Finding> {
    let objects = store.list("").await?;
    let mut reads = Vec::new();
    for name in last_names(&objects, cluster_id, now) {
        if !known.contains(name) {
            reads.push(read(store, name).boxed());
        }
    }
    let mut records: Vec<Record> = try_join_all(reads).await?.into_iter().flatten().collect();
    records.retain(|record| {
        let archive = record.archive();
        let is_whole = objects.iter().any(|object| object.name == archive && object.size == record.size);
        is_whole && record.summary.cluster_id == cluster_id && !record.summary.corrupt
    });
    records.sort_by_key(|record| (record.summary.created, record.summary.revision));
    Ok(records)
}

fn last_names<'a>(objects: &'a [Object], cluster_id: &str, now: Timestamp) -> Vec<&'a str> {
    let mut names: Vec<_> = objects.iter().filter_map(|object| naming::of_record(&object.name)).collect();
    // A generated name starts with its time.
    names.sort_unstable();
    // One from a clock that was far ahead would stay the newest, and no later one could start a window.
    let is_ours = |name: &&str| naming::scheduled_at(name, cluster_id).is_some_and(|time| time <= now + SKEW);
    names.into_iter().rev().filter(is_ours).take(RECENT).collect()
}

/// `None` if no restore by this user could start from it.
async fn read(store: &dyn Store, name: &str) -> Result<Option<Record>, Finding> {
    let json = match store.get_bytes(&naming::record(name), LARGEST_RECORD).await {
        Err(finding) if matches!(finding.code, Code::S3Denied | Code::StoreDenied | Code::ObjectTooLarge) => {
            None
        }
        answer => answer?,
    };
    Ok(json.and_then(|json| Record::from_json(&json).ok()).filter(|record| record.summary.name == name))
}

/// How far one snapshot's chain reaches without a hole.
pub(super) struct End {
    pub base: Summary,
    pub revision: i64,
    /// The tip there, as the store shows it.
    pub shown: Option<String>,
    /// `None` if the chain has no segment yet.
    pub history: Option<String>,
    /// `None` if the last segment has none.
    pub proof: Option<Proof>,
}

impl End {
    pub async fn of(store: &dyn Store, record: &Record) -> Result<Self, Finding> {
        let base = record.summary.clone();
        let chain = super::list(store, &format!("{FOLDER}/{}", base.name)).await?;
        let window = Window::of(record, chain.clone());
        let (revision, shown) = (window.last_revision, window.tip());
        let last = chain.into_iter().filter(|name| name.last == revision).max_by_key(|name| name.until);
        let proof = match &last {
            Some(name) => fetch_proof(store, name).await?,
            None => Some(Proof::at(&base.name, revision)),
        };
        Ok(Self { base, revision, shown, history: last.map(|name| name.history), proof })
    }
}
