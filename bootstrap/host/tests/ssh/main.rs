//! Connecting to hosts, against real OpenSSH.

#![allow(clippy::unwrap_used, reason = "the rig is test code too")]

mod config;
mod host_keys;
mod like_openssh;
mod logins;
mod rig;
mod ways;
