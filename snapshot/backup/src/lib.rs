//! Snapshots of etcd: archives, stores, retention, the schedule, the change log and restores.

mod archive;
pub mod bolt;
pub mod catalog;
pub mod changes;
pub mod history;
mod include;
mod inspect;
mod keys;
pub mod kubernetes;
mod manifest;
mod misdated;
pub mod mvcc;
mod naming;
mod open;
mod prune;
mod resolve;
pub mod restore;
mod retention;
mod safeguard;
mod save;
mod sidecar;
pub mod store;
mod surroundings;
mod tip;

use std::io;

use keelson_core::{Code, Finding};

pub use include::{Included, IncludedFile, STATE_FILE, read_included};
pub use inspect::{Inspection, KeyUsage, KindUsage, NamespaceUsage, inspect};
pub use keys::{Authenticity, Keyring, Mac, MacKey, Recipients, RecoveryKey};
pub use manifest::{FileEntry, Manifest, Origin, Record, Summary};
pub use naming::check_snapshot_name;
pub use open::{Form, Unpack, Verified, open, open_any};
pub use prune::{Pruning, Verdict};
pub use resolve::{Located, resolve};
pub use retention::Retention;
pub use save::{Delivery, Destination, SaveRequest, Saved, save};
pub use sidecar::{MOST_LAG, OwnCluster, RefusedStore, Schedule, Sidecar};

/// Runs file or CPU work off the runtime's threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Finding> + Send + 'static,
) -> Result<T, Finding> {
    // Another thread would make a seed's trace vary.
    #[cfg(test)]
    if sidecar::simulator::is_running() {
        return work();
    }
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| {
        Err(Finding::error(Code::Internal, "a worker thread ended early")
            .caused_by(&error)
            .remedy("Report this."))
    })
}

pub(crate) fn scratch_failed(error: &io::Error) -> Finding {
    let why =
        if error.kind() == io::ErrorKind::StorageFull { ": no space left, the disk is full" } else { "" };
    Finding::error(Code::ScratchFailed, format!("cannot use a working copy of the database{why}"))
        .caused_by(error)
        .remedy("Free some space, or point TMPDIR at a writable directory with room for twice the database.")
}

/// Property tests are the same on every run. `PROPTEST_CASES` and `PROPTEST_RNG_SEED` turn them into a fuzzer.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
