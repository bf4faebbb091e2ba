//! The appliance on the lab's hosts. One module per topic; scenarios take turns.

#![allow(clippy::unwrap_used, clippy::print_stderr)]

mod addons;
mod adopt;
mod airgap;
mod appliance;
mod applications;
mod bootstrap;
mod daily;
mod emulated;
mod engine;
mod faults;
mod lifecycle;
mod network;
mod outside;
mod released;
mod restore;
mod runtime;
mod safety;
mod slow_disk;
mod snapshots;
mod starved;
mod tutorial;
mod upgrade;
