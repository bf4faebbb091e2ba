//! The benchmarks. Each times keelson beside a peer in the same run, and prints the ratio.
//!
//! `bench` runs every topic, and `bench TOPIC…` those named.

#![allow(clippy::print_stdout, clippy::print_stderr)]

mod addons;
mod adopt;
mod agent;
mod airgap;
mod applications;
mod catch_up;
mod history;
mod lag;
mod measure;
mod policy;
mod population;
mod report;
mod requests;
mod restore;
mod scale;
mod sidecar;
mod snapshot;
mod up;

use std::process::ExitCode;

const TOPICS: &[(&str, fn())] = &[
    ("up", up::control_planes),
    ("up-workers", up::workers),
    ("upgrade", up::upgrade),
    ("airgap", airgap::run),
    ("spread", airgap::spread),
    ("addons", addons::run),
    ("applications", applications::run),
    ("adopt", adopt::run),
    ("scale", scale::run),
    ("thousand", scale::simulated),
    ("agent", agent::run),
    ("policy", policy::run),
    ("restore", restore::one_member),
    ("recording", restore::change_log),
    ("restore-cluster", restore::cluster),
    ("history", history::a_million_revisions),
    ("lag", lag::run),
    ("catch-up", catch_up::run),
    ("s3-requests", requests::run),
    ("snapshot", snapshot::run),
    ("snapshot-memory", snapshot::memory),
];

fn main() -> ExitCode {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let names: Vec<&str> = TOPICS.iter().map(|(name, _)| *name).collect();
    if let Some(unknown) = wanted.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("There is no topic {unknown}. There are: {}.", names.join(", "));
        return ExitCode::from(2);
    }
    for (name, run) in TOPICS {
        if wanted.is_empty() || wanted.iter().any(|topic| topic == name) {
            println!("\n## {name}\n");
            report::heading();
            run();
        }
    }
    ExitCode::SUCCESS
}
