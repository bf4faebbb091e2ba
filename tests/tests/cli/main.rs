//! The binary against real servers on loopback. One module per topic.

#![allow(clippy::unwrap_used, clippy::print_stderr)]

mod bundle;
mod config;
mod manual;
mod outputs;
mod restore;
mod snapshot;
mod usage;
mod wrapper;
