//! The change log: every revision between snapshots, in segments under `changes/<snapshot>/`.
//!
//! Each scheduled snapshot has a chain of segments that starts at its revision and runs on at least to
//! the next snapshot's. A chain goes when retention drops its snapshot, so what stays is always whole.
//! A chain is continued only on an etcd that is proven to descend from the one that it is of: see [`witness`].

mod chain;
mod dates;
mod ends;
mod feed;
mod fetch;
mod hedged;
mod recorder;
mod tail;
pub(crate) mod witness;

use std::collections::BTreeSet;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use keelson_core::Finding;
use keelson_format::changes::{FOLDER, Name, Timeline};
use keelson_format::{Record, naming};

pub(crate) use self::fetch::fetch_segment;
pub(crate) use self::recorder::{Recorder, Report};
use crate::store::Store;

const DELETES_AT_ONCE: usize = 16;

/// Every segment of every cluster.
pub(crate) async fn segments(store: &dyn Store) -> Result<Vec<Name>, Finding> {
    list(store, FOLDER).await
}

/// One cluster's windows in a store. `records` are the store's own, oldest first.
pub async fn timeline(store: &dyn Store, records: &[Record], cluster_id: &str) -> Result<Timeline, Finding> {
    Ok(Timeline::of_cluster(records, &segments(store).await?, cluster_id))
}

/// Deletes the chains of these snapshots, each only if the store itself answers that its archive is gone.
pub(crate) async fn prune(store: &dyn Store, snapshots: BTreeSet<String>) -> Result<(), Finding> {
    if snapshots.is_empty() {
        return Ok(());
    }
    let all = segments(store).await?;
    for snapshot in snapshots {
        let chain: Vec<_> = all.iter().filter(|name| name.snapshot == snapshot).cloned().collect();
        if !chain.is_empty() && !has_archive(store, &snapshot).await? {
            delete(store, &chain).await?;
        }
    }
    Ok(())
}

async fn has_archive(store: &dyn Store, snapshot: &str) -> Result<bool, Finding> {
    let (plain, encrypted) = (naming::archive(snapshot, false), naming::archive(snapshot, true));
    Ok(store.has(&plain).await? || store.has(&encrypted).await?)
}

async fn list(store: &dyn Store, folder: &str) -> Result<Vec<Name>, Finding> {
    Ok(store.list(folder).await?.iter().filter_map(|object| Name::parse(&object.name)).collect())
}

async fn delete(store: &dyn Store, segments: &[Name]) -> Result<(), Finding> {
    let deletes = segments.iter().map(|name| async move { store.delete(&name.to_string()).await }.boxed());
    stream::iter(deletes.collect::<Vec<_>>()).buffer_unordered(DELETES_AT_ONCE).try_collect().await
}
