//! Observes a cluster's hosts and changes them.
//!
//! Every change goes through one loop, in `engine`, and reaches a host only through the traits of [`hosts`].

pub mod addons;
pub mod adopt;
mod apply;
pub mod certs;
pub mod doctor;
mod engine;
pub mod files;
mod fleet;
mod health;
pub mod hosts;
pub mod images;
mod ingress;
pub mod kubeconfig;
mod live;
pub mod logs;
pub mod maintenance;
mod observe;
mod pods;
pub mod preflight;
pub mod recovery_key;
pub mod remove;
pub mod restore;
mod rke;
mod selinux;
pub mod snapshots;
pub mod status;
pub mod timeline;
pub mod up;
pub mod users;

pub use engine::Preview;
pub use fleet::{Access, Fleet, Machine};
use futures::{StreamExt, stream};
use keelson_core::{Failure, Finding};
pub use live::{Live, SnapshotRequest, local_state};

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

/// Does `work` for all at once, and gives every failure.
async fn on_each<I, T>(
    items: impl IntoIterator<Item = I>,
    work: impl AsyncFn(I) -> Result<T, Finding>,
) -> Result<Vec<T>, Failure> {
    all_ok(each(items.into_iter().map(|item| work(item))).await)
}
