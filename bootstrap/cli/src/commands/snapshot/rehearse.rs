//! `keelson snapshot rehearse`

use keelson_backup::restore::rehearse;
use keelson_core::Failure;

use super::point::{PointFlags, tidily};
use super::source::SnapshotArgs;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    point: PointFlags,
    #[command(flatten)]
    snapshot: SnapshotArgs,
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let source = args.point.source(&args.snapshot, session).await?;
    let done = tidily(async { Ok(rehearse(&source, &session.events()).await?) }).await?;
    session.show(&done, || {
        format!(
            "Rehearsed {}.\netcd served all {} keys as they were, and took a write.",
            done.provenance, done.keys
        )
    });
    Ok(())
}
