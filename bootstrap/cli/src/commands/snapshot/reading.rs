//! The flags of the commands that read objects out of the backups.

use std::path::PathBuf;

use super::source::SnapshotArgs;
use super::stores::StoreFlags;

#[derive(clap::Args)]
pub(super) struct ReadingFlags {
    /// The API server's own, for objects that are encrypted at rest [default: the one in the snapshots]
    #[arg(long, value_name = "FILE")]
    pub encryption_provider_config: Option<PathBuf>,
    /// An age identity that opens the backups; may be repeated [default: recovery.key beside the cluster file]
    #[arg(long, short, value_name = "FILE")]
    pub identity: Vec<PathBuf>,
    #[command(flatten)]
    pub stores: StoreFlags,
}

impl ReadingFlags {
    pub fn naming(&self, snapshot: String) -> SnapshotArgs {
        SnapshotArgs { snapshot, identity: self.identity.clone(), stores: self.stores.clone() }
    }
}
