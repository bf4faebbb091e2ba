//! `keelson snapshot …`: of the cluster file's cluster, or of any etcd.

mod deletion;
mod diff;
mod extract;
mod history;
mod inspect;
mod list;
mod object;
mod point;
mod prune;
mod reading;
mod rehearse;
pub mod restore;
pub mod save;
mod schedule;
pub mod source;
pub mod stores;
mod verify;

use keelson_core::{Code, Failure, Finding};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Take one verified snapshot
    Save(save::Args),
    /// Show the snapshots in the stores
    List(list::Args),
    /// Apply retention to this cluster's scheduled snapshots
    Prune(prune::Args),
    /// Check every checksum of a snapshot, and its database's structure
    Verify(source::SnapshotArgs),
    /// Show what fills a snapshot, by kind and by namespace
    Inspect(source::SnapshotArgs),
    /// List an object's recorded changes, with revision, time and field manager
    History(history::Args),
    /// Show what differs between two snapshots, revisions or times
    Diff(diff::Args),
    /// Run as a sidecar that takes, uploads and prunes snapshots
    Schedule(schedule::Args),
    /// Restore the whole cluster, or one member's directory for any etcd
    Restore(Box<restore::Args>),
    /// Print objects from a snapshot as YAML that `kubectl apply` takes
    Extract(extract::Args),
    /// Restore into a scratch etcd, and check it
    Rehearse(rehearse::Args),
}

pub async fn run(command: Command, session: &Session) -> Result<(), Failure> {
    match command {
        Command::Save(args) => save::run(&args, session).await,
        Command::List(args) => list::run(&args, session).await,
        Command::Prune(args) => prune::run(&args, session).await,
        Command::Verify(args) => verify::run(&args, session).await,
        Command::Inspect(args) => inspect::run(&args, session).await,
        Command::History(args) => Box::pin(history::run(&args, session)).await,
        Command::Diff(args) => diff::run(&args, session).await,
        Command::Restore(args) => Box::pin(restore::run(&args, session)).await,
        Command::Extract(args) => extract::run(&args, session).await,
        Command::Rehearse(args) => rehearse::run(&args, session).await,
        Command::Schedule(args) => schedule::run(&args, session).await,
    }
}

/// Cancelled by SIGTERM or SIGINT, which from now on no longer end the process.
fn stop_on_signal() -> Result<CancellationToken, Finding> {
    crate::signals::leave_to_command();
    let listen = |kind| {
        signal(kind).map_err(|error| {
            Finding::error(Code::Internal, "cannot listen for signals")
                .caused_by(&error)
                .remedy("Raise the limit on open files.")
        })
    };
    let (mut terminate, mut interrupt) = (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
    let stop = CancellationToken::new();
    let signalled = stop.clone();
    tokio::spawn(async move {
        tokio::select! {
            _ = terminate.recv() => signalled.cancel(),
            _ = interrupt.recv() => signalled.cancel(),
        }
    });
    Ok(stop)
}

fn usage(message: impl Into<String>, evidence: impl Into<String>, remedy: &str) -> Failure {
    Failure::bad_input(Finding::error(Code::Usage, message).evidence(evidence).remedy(remedy))
}

/// Keys and names from a snapshot are anyone's text, and must not drive the terminal.
fn printable(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { char::REPLACEMENT_CHARACTER } else { c }).collect()
}
