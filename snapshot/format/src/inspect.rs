//! What fills a snapshot.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use crate::bolt::{Database, Error};
use crate::{kubernetes, mvcc};

const LARGEST: usize = 10;

/// Counts are of live keys, and bytes are of their values. Lists have the most bytes first.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Inspection {
    pub keys: u64,
    pub bytes: u64,
    /// Overwritten and deleted values, which the next compaction frees.
    pub history_bytes: u64,
    pub database_size: u64,
    pub kinds: Vec<KindUsage>,
    pub namespaces: Vec<NamespaceUsage>,
    pub largest: Vec<KeyUsage>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct KindUsage {
    pub kind: String,
    pub count: u64,
    pub bytes: u64,
    pub history_bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct NamespaceUsage {
    pub namespace: String,
    pub count: u64,
    pub bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct KeyUsage {
    pub key: String,
    pub bytes: u64,
}

#[derive(Default)]
struct Versions {
    live: Option<u64>,
    history: u64,
}

/// Reads the whole database, and blocks.
pub fn inspect(database: &Database) -> Result<Inspection, Error> {
    let mut keys: HashMap<Box<[u8]>, Versions> = HashMap::new();
    mvcc::for_each_change(database, |change| {
        let versions = keys.entry(change.key.into()).or_default();
        versions.history += versions.live.unwrap_or(0);
        versions.live = (!change.deleted).then_some(change.value.len() as u64);
    })?;

    let (mut kinds, mut namespaces) = (BTreeMap::new(), BTreeMap::new());
    for (key, versions) in &keys {
        let kubernetes::Place { kind, namespace, .. } = kubernetes::classify(key);
        let usage =
            kinds.entry(kind.clone()).or_insert(KindUsage { kind, count: 0, bytes: 0, history_bytes: 0 });
        usage.history_bytes += versions.history;
        let Some(bytes) = versions.live else { continue };
        usage.count += 1;
        usage.bytes += bytes;
        if let Some(namespace) = namespace {
            let usage = namespaces.entry(namespace.clone()).or_insert(NamespaceUsage {
                namespace,
                count: 0,
                bytes: 0,
            });
            usage.count += 1;
            usage.bytes += bytes;
        }
    }
    let mut kinds: Vec<_> = kinds.into_values().collect();
    kinds.sort_by_key(|usage| Reverse(usage.bytes));
    let mut namespaces: Vec<_> = namespaces.into_values().collect();
    namespaces.sort_by_key(|usage| Reverse(usage.bytes));
    let mut live: Vec<_> =
        keys.iter().filter_map(|(key, versions)| Some((Reverse(versions.live?), key))).collect();
    live.sort_unstable();

    Ok(Inspection {
        keys: live.len() as u64,
        bytes: kinds.iter().map(|usage| usage.bytes).sum(),
        history_bytes: kinds.iter().map(|usage| usage.history_bytes).sum(),
        database_size: database.size(),
        kinds,
        namespaces,
        largest: (live.into_iter().take(LARGEST))
            .map(|(Reverse(bytes), key)| KeyUsage { key: String::from_utf8_lossy(key).into_owned(), bytes })
            .collect(),
    })
}
