//! `keelson-seed`: what a run starts on a host for as long as it lasts.
//!
//! A program of its own, and a small one: a host must have it before anything can be asked of that host.

use std::io::{Write, stderr, stdout};
use std::net::SocketAddrV4;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use keelson_core::Failure;
use serde_json::json;

/// keelson starts these on hosts. They are not for use by hand.
#[derive(Parser)]
#[command(name = "keelson-seed", version)]
enum Command {
    /// Serve one run's requests on standard input and output
    Probe,
    /// Join standard input and output to a port of this host
    Dial { to: SocketAddrV4 },
    /// Remove the cluster's pods, mounts, links, rules and files from this host, and report in JSON
    Clean {
        #[arg(long)]
        data_dir: PathBuf,
        /// A directory to leave as it is
        #[arg(long, value_name = "DIR")]
        keep: Vec<PathBuf>,
    },
    /// Do a part of passing this node between RKE and keelson, and report in JSON
    HandOver {
        #[arg(long)]
        data_dir: PathBuf,
        /// The file that says which, in JSON
        order: PathBuf,
    },
    /// Reboot this host, and report in JSON
    Reboot {
        #[arg(long, value_name = "SECONDS")]
        after: u64,
    },
}

fn report(outcome: Result<(), Failure>) -> Result<(), Failure> {
    let findings = outcome.as_ref().err().map_or(&[][..], |failure| &failure.findings);
    let _ = writeln!(stdout(), "{}", json!({ "findings": findings }));
    outcome
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Probe => keelson_agent::probe::serve().map_err(Failure::from),
        Command::Dial { to } => keelson_agent::probe::dial(to).map_err(Failure::from),
        Command::Clean { data_dir, keep } => report(keelson_agent::clean(&data_dir, &keep)),
        Command::Reboot { after } => {
            report(keelson_agent::reboot(Duration::from_secs(after)).map_err(Failure::from))
        }
        Command::HandOver { data_dir, order } => report(keelson_agent::hand_over(&data_dir, &order)),
    };
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    for finding in failure.findings {
        let _ = writeln!(stderr(), "{finding}");
    }
    ExitCode::FAILURE
}
