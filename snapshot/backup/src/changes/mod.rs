//! The change log: every revision between snapshots, in segments under `changes/<snapshot>/`.
//!
//! Each scheduled snapshot has a chain of segments that starts at its revision and runs on at least to
//! the next snapshot's. A chain goes when its snapshot does, so what retention keeps is always whole.
//! Every link is checked by a fingerprint of one revision's changes, so two histories cannot be joined.

mod chain;
mod feed;
mod recorder;
mod revision;
mod route;
mod segment;
mod window;

use std::collections::BTreeSet;

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use keelson_core::Finding;

pub(crate) use self::recorder::{Recorder, Report};
pub(crate) use self::revision::{encode_lease, revision_key};
pub use self::route::Point;
pub(crate) use self::route::{Route, routes};
pub(crate) use self::segment::{Name, Segment};
pub use self::window::{Gap, Timeline, Window};
use crate::naming;
use crate::store::Store;

const FOLDER: &str = "changes";
const DELETES_AT_ONCE: usize = 16;

/// Deletes the changes of every snapshot that is gone. Call it after retention.
pub(crate) async fn prune(store: &dyn Store) -> Result<(), Finding> {
    // Segments first: one that is listed here was written after its snapshot.
    let mut segments = list(store, FOLDER).await?;
    let top = store.list("").await?;
    let snapshots: BTreeSet<_> = top.iter().filter_map(|object| naming::of_archive(&object.name)).collect();
    segments.retain(|segment| !snapshots.contains(segment.snapshot.as_str()));
    delete(store, &segments).await
}

async fn list(store: &dyn Store, folder: &str) -> Result<Vec<Name>, Finding> {
    Ok(store.list(folder).await?.iter().filter_map(|object| Name::parse(&object.name)).collect())
}

async fn delete(store: &dyn Store, segments: &[Name]) -> Result<(), Finding> {
    let deletes = segments.iter().map(|name| async move { store.delete(&name.to_string()).await }.boxed());
    stream::iter(deletes.collect::<Vec<_>>()).buffer_unordered(DELETES_AT_ONCE).try_collect().await
}
