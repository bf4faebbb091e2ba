//! What runs on a node.

mod api;
mod clean;
mod daemon;
mod files;
mod keepalived;
pub mod keeper;
mod launch;
mod metrics;
mod mirror;
mod mounts;
mod network;
#[doc(hidden)]
pub mod policy;
pub mod probe;
mod proxy;
mod reboot;
mod report;
mod tools;
mod trouble;

pub use clean::{clean, hand_over};
pub use daemon::run_agent;
pub use keepalived::run_keepalived;
pub use launch::{Program, run};
pub use reboot::reboot;
