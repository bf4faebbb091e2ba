//! The `keelson` binary: flags, progress, tables and exit codes.

mod commands;
mod mounts;
mod output;
mod progress;
#[cfg(test)]
mod reference;
mod session;
mod signals;
mod table;

use std::process::ExitCode;

use clap::Parser;
use keelson_core::{Code, Failure, Finding};
use tracing_subscriber::EnvFilter;

use crate::commands::Command;
use crate::session::{Common, Session};

/// Turns Docker hosts into a Kubernetes cluster, and keeps its etcd recoverable.
#[derive(Parser)]
#[command(name = "keelson", version)]
struct Cli {
    #[command(flatten)]
    common: Common,
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    // Fails only if a provider is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return session::report_usage(&error),
    };
    let filter = EnvFilter::try_from_env("KEELSON_LOG").unwrap_or_else(|_| EnvFilter::new("keelson=info"));
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false).with_writer(std::io::stderr).init();

    let session = Session::new(cli.common);
    let outcome = match cli.command {
        // These change namespaces, which only a process with one thread can do.
        Command::Node(commands::maintenance::Command::Own(command)) => commands::node::run(command),
        command => run(command, &session),
    };
    session.finish(outcome)
}

fn run(command: Command, session: &Session) -> Result<(), Failure> {
    let runtime = tokio::runtime::Runtime::new().map_err(|error| {
        Finding::error(Code::Internal, "cannot start threads")
            .caused_by(&error)
            .remedy("Raise the process limit.")
    })?;
    let outcome = runtime.block_on(async {
        signals::end_as_usual();
        commands::run(command, session).await
    });
    // A task may be blocked on a host that no longer answers.
    runtime.shutdown_background();
    outcome
}

#[cfg(test)]
mod tests {
    #[test]
    fn flags_do_not_clash() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
