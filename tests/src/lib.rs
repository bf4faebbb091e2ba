//! What the scenarios and benchmarks stand on: the binary, outside programs, and the lab's hosts.
//!
//! Whatever goes wrong here panics with the evidence, which fails the test. Methods named `try_…` return
//! an [`Outcome`] instead.

// What is printed here is a test's log.
#![allow(clippy::print_stderr)]

pub mod front;
mod host;
pub mod hosted;
pub mod images;
mod lab;
pub mod manifests;
mod minio;
mod process;
mod relay;
pub mod remedy;
pub mod rke;
mod runbook;
pub mod shop;
mod workload;

use std::fmt::Display;
use std::time::{Duration, Instant};

pub use host::Host;
pub use keelson_etcd_fixture::free_port;
pub use lab::{EVERY_ROLE, Lab, cluster_file};
pub use minio::Minio;
pub use process::{Outcome, Running, keelson, run, tool};
pub use relay::{Fault, Relay};
pub use runbook::runbook;
pub use workload::fill_etcd;

/// Busybox with all its applets. [`Host::load_workload`] puts it on a node.
pub const WORKLOAD_IMAGE: &str = "localhost/lab/busybox:1";

/// Tries until it works, and fails with the last error after `seconds`.
#[track_caller]
pub fn eventually<T, E: Display>(what: &str, seconds: u64, mut attempt: impl FnMut() -> Result<T, E>) -> T {
    let start = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(error) if start.elapsed().as_secs() >= seconds => {
                panic!("not seen within {seconds} s: {what}\n{error}")
            }
            // Attempts start programs, on a machine that is busy with what they wait for.
            Err(_) => std::thread::sleep((start.elapsed() / 4).clamp(QUICKEST_RETRY, SLOWEST_RETRY)),
        }
    }
}

const QUICKEST_RETRY: Duration = Duration::from_millis(100);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);
