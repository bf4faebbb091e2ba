//! `config export`

use std::path::PathBuf;

use keelson_cluster::local_state;
use keelson_cluster::snapshots::state_in;
use keelson_core::{Code, Failure, Finding};
use keelson_format::{Authenticity, Unpack};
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
    /// Print the file from a snapshot whose MAC cannot be checked
    #[arg(long, requires = "snapshot")]
    allow_unverified: bool,
    /// This host's Docker socket
    #[arg(long, default_value = keelson_spec::DEFAULT_DOCKER_SOCKET, value_name = "PATH", conflicts_with = "snapshot")]
    docker_socket: String,
    #[command(flatten)]
    stores: StoreFlags,
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let state = match args.snapshot.clone() {
        Some(snapshot) => {
            let source =
                SnapshotArgs { snapshot, identity: args.identity.clone(), stores: args.stores.clone() };
            from_snapshot(&source, args.allow_unverified, session).await?
        }
        None => local_state(&args.docker_socket, &session.events()).await?,
    };
    let file = state.applied_file.expose();
    let result = json!({ "file": file, "cluster_id": state.cluster_id, "kubernetes_version": state.images.kubernetes });
    session.show(&result, || file.to_owned());
    Ok(())
}

async fn from_snapshot(
    args: &SnapshotArgs,
    allow_unverified: bool,
    session: &Session,
) -> Result<State, Failure> {
    let snapshot = args.open(Unpack::Temporary, session).await?;
    let state = state_in(&snapshot)?.ok_or_else(|| {
        Finding::error(Code::SnapshotWithoutState, "the snapshot holds no cluster file")
            .evidence("it was not taken from a keelson cluster")
            .remedy("Name a snapshot that the cluster's sidecars, or `snapshot save` with its cluster file, took.")
    })?;
    let doubt = match snapshot.authenticity {
        Authenticity::Authentic => None,
        Authenticity::Unsigned => {
            Some("it has no MAC, so anyone who can write to its store could have forged it")
        }
        Authenticity::UnknownKey => {
            Some("its MAC is from a key that is not in hand: another cluster's, or a forger's")
        }
    };
    match doubt {
        // A cluster file says which hosts get the cluster's keys, and what runs on them.
        Some(why) if !allow_unverified => Err(Finding::error(
            Code::SnapshotUnauthenticated,
            "nothing proves who wrote this snapshot",
        )
        .evidence(why)
        .remedy(
            "Give its cluster's recovery key with --identity. If you trust the file, add --allow-unverified.",
        )
        .into()),
        _ => Ok(state),
    }
}
