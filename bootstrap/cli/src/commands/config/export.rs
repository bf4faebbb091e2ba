//! `config export`

use std::path::PathBuf;

use keelson_backup::{Authenticity, Unpack};
use keelson_cluster::local_state;
use keelson_cluster::restore::state_in;
use keelson_core::{Failure, Finding};
use keelson_plan::State;
use serde_json::json;

use crate::commands::snapshot::source::SnapshotArgs;
use crate::commands::snapshot::stores::StoreFlags;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// A path, an s3:// URL, a name from `snapshot list`, or `latest` [default: this host's cluster]
    snapshot: Option<String>,
    /// An age identity that opens it; may be repeated [default: recovery.key beside the cluster file]
    #[arg(long, short, value_name = "FILE", requires = "snapshot")]
    identity: Vec<PathBuf>,
    /// This host's Docker socket
    #[arg(long, default_value = "/var/run/docker.sock", value_name = "PATH", conflicts_with = "snapshot")]
    docker_socket: String,
    #[command(flatten)]
    stores: StoreFlags,
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let state = match args.snapshot.clone() {
        Some(snapshot) => {
            let args =
                SnapshotArgs { snapshot, identity: args.identity.clone(), stores: args.stores.clone() };
            from_snapshot(&args, session).await?
        }
        None => local_state(&args.docker_socket, &session.events()).await?,
    };
    let file = state.applied_file.expose();
    let result = json!({ "file": file, "cluster_id": state.cluster_id, "kubernetes_version": state.images.kubernetes });
    session.show(&result, || file.to_owned());
    Ok(())
}

async fn from_snapshot(args: &SnapshotArgs, session: &Session) -> Result<State, Failure> {
    let snapshot = args.open(Unpack::Temporary, session).await?;
    let state = state_in(&snapshot)?.ok_or_else(|| {
        Finding::error("snapshot-without-state", "the snapshot holds no cluster file")
            .evidence("it was not taken from a keelson cluster")
            .remedy("Name a snapshot that the cluster's sidecars, or `snapshot save` with its cluster file, took.")
    })?;
    if snapshot.authenticity != Authenticity::Authentic {
        session.events().warn(
            Finding::warning("snapshot-unauthenticated", "nothing proves who wrote this snapshot")
                .evidence("its MAC could not be checked")
                .remedy("Give the cluster's recovery key with --identity, or read the file with care before you use it."),
        );
    }
    Ok(state)
}
