//! A snapshot, and the point in time to which it is carried forward.

use keelson_backup::restore::Source;
use keelson_core::{Code, Failure, Finding};
use keelson_format::changes::Point;

use super::source::{SnapshotArgs, require_all};
use super::stop_on_signal;
use super::stores::Stores;
use crate::session::Session;

#[derive(clap::Args, Clone, Default)]
pub struct PointFlags {
    /// Go on to this time, such as 2026-01-02T03:04:05Z or "10 minutes ago"; `end` is the last recorded change
    #[arg(long, value_name = "TIME", value_parser = str::parse::<Point>, conflicts_with = "revision")]
    at: Option<Point>,
    /// Go on to this revision
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i64).range(1..))]
    revision: Option<i64>,
}

impl PointFlags {
    /// As if `point` had been given by a flag.
    pub fn at(point: Option<Point>) -> Self {
        Self { at: point, revision: None }
    }

    pub async fn source(&self, args: &SnapshotArgs, session: &Session) -> Result<Source, Failure> {
        // A path needs no store to be found in, but the stores that are given know of later revisions.
        let stores = match args.stores.from.is_empty() {
            true => args.open_stores(session).await?,
            false => args.stores.open(session).await?,
        };
        self.source_in(args, &stores, session)
    }

    pub fn source_in(
        &self,
        args: &SnapshotArgs,
        stores: &Stores,
        session: &Session,
    ) -> Result<Source, Failure> {
        let address = args.address()?;
        if args.is_latest() || self.at == Some(Point::End) {
            require_all(stores)?;
        }
        Ok(Source {
            snapshot: args.snapshot.clone(),
            point: self.at.or(self.revision.map(Point::Revision)),
            stores: stores.all(),
            cluster_id: stores.cluster_id.clone(),
            s3: args.stores.s3.settings(&address, session)?,
            keyring: args.keyring(stores, session)?,
        })
    }
}

/// Drops `work` at a signal, which ends its scratch servers and removes its plain copies of the data.
pub async fn tidily<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    stop_on_signal()?.run_until_cancelled(Box::pin(work)).await.unwrap_or_else(|| {
        Err(Finding::error(Code::RestoreInterrupted, "interrupted")
            .evidence("a signal asked keelson to stop")
            .remedy("Run the command again.")
            .into())
    })
}
