//! The binary against real servers on loopback. One module per topic.

#![allow(clippy::unwrap_used, clippy::print_stderr)]

mod config;
mod usage;
