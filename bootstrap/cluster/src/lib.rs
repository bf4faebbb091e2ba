//! Observes a cluster's hosts and changes them.

pub mod addons;
mod api;
mod apply;
pub mod certs;
mod containers;
mod diagnose;
pub mod doctor;
pub mod files;
pub mod images;
mod observe;
pub mod preflight;
pub mod remove;
pub mod restore;
mod selinux;
mod site;
pub mod snapshots;
pub mod status;
pub mod up;
mod verify;

use futures::{StreamExt, stream};
use keelson_core::{Failure, Finding};
pub use site::{Access, Machine, Request, Site, local_state};

/// Bounds open files and memory on large clusters, and is still every host of a small one.
const HOSTS_AT_ONCE: usize = 50;

/// Runs the futures a bounded number at a time, and gives every result, in no order.
async fn each<T>(work: impl IntoIterator<Item = impl Future<Output = T>>) -> Vec<T> {
    stream::iter(work).buffer_unordered(HOSTS_AT_ONCE).collect().await
}

/// Fails with every host's finding, not only the first.
fn all_ok<T>(results: Vec<Result<T, Finding>>) -> Result<Vec<T>, Failure> {
    let findings: Vec<_> = results.iter().filter_map(|result| result.as_ref().err().cloned()).collect();
    if findings.is_empty() { Ok(results.into_iter().flatten().collect()) } else { Err(findings.into()) }
}

fn now() -> i64 {
    jiff::Timestamp::now().as_second()
}
