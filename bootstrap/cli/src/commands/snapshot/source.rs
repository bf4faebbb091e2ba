//! The SNAPSHOT argument, and the keys that open it.

use std::path::{Path, PathBuf};

use keelson_backup::store::Address;
use keelson_backup::{Located, SnapshotForm, open_any, resolve};
use keelson_core::{Code, Failure, Finding, Secret};
use keelson_format::{Keyring, Unpack, Verified};

use super::stores::{StoreFlags, Stores};
use crate::mounts;
use crate::session::Session;

#[derive(clap::Args, Clone)]
pub struct SnapshotArgs {
    /// A path, an s3:// URL, a name from `snapshot list`, or `latest`
    pub snapshot: String,
    /// An age identity that opens it; may be repeated [default: recovery.key beside the cluster file]
    #[arg(long, short, value_name = "FILE")]
    pub identity: Vec<PathBuf>,
    #[command(flatten)]
    pub stores: StoreFlags,
}

/// What is newest cannot be told while a host that keeps snapshots does not answer.
pub fn require_all(stores: &Stores) -> Result<(), Finding> {
    if stores.missing.is_empty() {
        return Ok(());
    }
    let cause = |it: &Finding| format!("{}: {}", it.host.as_deref().unwrap_or("the hosts"), it.message);
    Err(Finding::error(Code::LatestUnknown, "a store that may hold something newer cannot be listed")
        .evidence(stores.missing.iter().map(cause).collect::<Vec<_>>().join("\n"))
        .remedy(
            "Bring the host back, or take it out of the file if it is lost. Or give the stores that count with \
             --from, or a snapshot and a --revision from `keelson snapshot list`.",
        ))
}

impl SnapshotArgs {
    pub fn keyring(&self, stores: &Stores, session: &Session) -> Result<Keyring, Failure> {
        let mut paths = self.identity.clone();
        if paths.is_empty() {
            paths.extend(Some(session.directory().join("recovery.key")).filter(|path| path.exists()));
        }
        paths.iter().try_for_each(|path| mounts::check_input(path)).map_err(Failure::bad_input)?;
        let passphrase = std::env::var("KEELSON_IDENTITY_PASSPHRASE").ok().map(Secret::new);
        let keyring = Keyring::from_protected_files(&paths, passphrase.as_ref())?;
        Ok(stores.mac_key.iter().cloned().fold(keyring, Keyring::with_mac_key))
    }

    /// The stores in which a name is looked up. A path or URL needs none, and no host is reached for it.
    pub async fn open_stores(&self, session: &Session) -> Result<Stores, Failure> {
        let nowhere = self.stores.from.is_empty() && !session.config_path().exists();
        if self.form().is_direct() || nowhere {
            return Ok(Stores { cluster_id: self.stores.cluster_id.clone(), ..Stores::default() });
        }
        self.stores.open(session).await
    }

    fn form(&self) -> SnapshotForm {
        SnapshotForm::of(&self.snapshot, !self.stores.from.is_empty())
    }

    /// Refuses a path that was never mounted.
    pub fn address(&self) -> Result<Address, Failure> {
        let address = Address::parse(&self.snapshot).map_err(Failure::bad_input)?;
        if self.form().is_direct() && matches!(address, Address::Directory(_)) {
            mounts::check_input(Path::new(&self.snapshot)).map_err(Failure::bad_input)?;
        }
        Ok(address)
    }

    /// Whether it is the newest of all the stores, and not of one that a path or URL names.
    pub fn is_latest(&self) -> bool {
        self.snapshot == "latest"
    }

    /// Every copy of it.
    pub async fn locate(&self, stores: &Stores, session: &Session) -> Result<Vec<Located>, Failure> {
        let address = self.address()?;
        if self.is_latest() {
            require_all(stores)?;
        }
        let s3 = self.stores.s3.settings(&address, session)?;
        Ok(resolve(&self.snapshot, &stores.all(), stores.cluster_id.as_deref(), &s3, &session.events())
            .await?)
    }

    /// The first of its copies that is good.
    pub async fn open(&self, unpack: Unpack, session: &Session) -> Result<Verified, Failure> {
        let stores = self.open_stores(session).await?;
        let (keyring, copies) = (self.keyring(&stores, session)?, self.locate(&stores, session).await?);
        Ok(open_any(&copies, &keyring, unpack, &session.events()).await?)
    }
}
