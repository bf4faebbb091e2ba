//! All that the engine can do to the world. Real hosts stand behind it, and so does the simulator.
//!
//! [`Host`] is low on purpose: every step is written above it, so the simulator runs the code that ships.

#![allow(async_fn_in_trait, reason = "a command runs on one thread, so no future has to be Send")]

mod api;
mod containers;
mod services;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::time::Duration;

use jiff::Timestamp;
use keelson_core::node::Handover;
use keelson_core::{Events, Finding, Secret};
use keelson_etcd::{Calls, Tls};
use keelson_host::protocol::{Outcome, Target};
use keelson_host::{Engine, Entry, Facts, Lock};
use keelson_pki::Keys;
use keelson_plan::state::Recovery;
use keelson_spec::{Account, Node};

pub use self::api::{Api, ApiError, Kind, Object, Pods, SecretName, SecretPage, Unready};
pub use self::containers::{CLEANER, CLUSTER_LABEL, ContainerStatus, Listed, NewContainer};
pub use self::services::{
    AddonChange, AddonRun, Comparison, Dataset, Delivery, ImageRecord, Loss, Platform, Prepared, Streams,
};
use crate::Fleet;

/// The way to the hosts, and the machine that the command runs on.
pub trait Hosts: Sized {
    type Host: Host;

    async fn connect(&self, node: &Node, events: &Events) -> Result<Self::Host, Finding>;

    /// The SSH host keys that were shown, as the state records them.
    fn host_keys(&self) -> BTreeMap<String, String>;
    /// The nodes that showed other keys than these.
    fn changed_hosts(&self, recorded: &BTreeMap<String, String>) -> BTreeSet<String>;
    /// The same, as refusals.
    fn review_host_keys(&self, recorded: &BTreeMap<String, String>) -> Vec<Finding>;

    fn now(&self) -> Timestamp;
    fn keys(&self) -> &dyn Keys;

    /// What the recovery key beside the file gives, if it is there.
    fn recovery(&self) -> Result<Option<Recovery>, Finding>;
    /// Makes a recovery key, and with `keep` writes it beside the file.
    fn create_recovery(&self, keep: bool) -> Result<Recovery, Finding>;
    /// A key that is there already may open an earlier cluster's snapshots, so it is used and never replaced.
    fn recovery_for_new_cluster(&self, keep: bool) -> Result<Recovery, Finding> {
        self.recovery()?.map_or_else(|| self.create_recovery(keep), Ok)
    }
    fn save_kubeconfig(&self, text: &Secret) -> Result<(), Finding>;

    /// Keeps the fleet's pace current, and lets waits look at the hosts' load, until it is dropped.
    async fn measure(fleet: &Fleet<Self>) -> Infallible;
}

/// One host. Paths are absolute, and the file calls are as [`keelson_host::Probe`] has them.
pub trait Host {
    type Etcd: Calls;
    type Api: Api;

    fn engine(&self) -> &Engine;
    fn is_local(&self) -> bool;
    async fn facts(&self) -> Result<Facts, Finding>;
    /// Takes the host's one lock, until the connection ends.
    async fn lock(&self, holder: &str) -> Result<Lock, Finding>;
    /// Ends the connection. With `wait`, nothing of it is left on the host afterwards.
    async fn close(&self, wait: bool);

    async fn read(&self, path: &str) -> Result<Option<Vec<u8>>, Finding>;
    async fn write(&self, path: &str, bytes: &[u8]) -> Result<(), Finding>;
    async fn write_dir(&self, path: &str, files: &BTreeMap<String, Vec<u8>>) -> Result<(), Finding>;
    async fn list(&self, path: &str) -> Result<Vec<Entry>, Finding>;
    async fn exists(&self, path: &str) -> Result<bool, Finding>;
    async fn make_dir(&self, path: &str) -> Result<(), Finding>;
    async fn rename(&self, from: &str, to: &str) -> Result<(), Finding>;
    async fn take_dir(&self, from: &str, to: &str) -> Result<(), Finding>;
    async fn return_dir(&self, from: &str, to: &str) -> Result<(), Finding>;
    async fn remove(&self, path: &str) -> Result<(), Finding>;
    async fn free_space(&self, path: &str) -> Result<u64, Finding>;
    async fn mean_fsync(&self, path: &str) -> Result<Duration, Finding>;
    /// Takes pods, mounts, links, firewall rules and the data directory off the host, but for the paths in `keep`.
    async fn erase(&self, data_dir: &str, keep: &[&str]) -> Result<(), Finding>;
    /// It needs keelson's runtime on the host.
    async fn hand_over(&self, data_dir: &str, handover: &Handover) -> Result<(), Finding>;

    /// Gives a directory and all that it holds to an account.
    async fn give_dir(&self, path: &str, owner: Account) -> Result<(), Finding>;
    /// Has the host shut down in good order and start again. The call may end before that begins.
    async fn reboot(&self, after: Duration) -> Result<(), Finding>;

    /// Everyone's.
    async fn containers(&self) -> Result<Vec<Listed>, Finding>;
    /// The container that this connection itself needs on the host.
    fn own_container(&self) -> Option<&str>;
    async fn inspect(&self, name: &str) -> Result<Option<ContainerStatus>, Finding>;
    /// Fails if the name is taken.
    async fn create(&self, container: &NewContainer<'_>) -> Result<(), Finding>;
    /// Fails if it is absent. One that runs stays as it is.
    async fn start(&self, name: &str) -> Result<(), Finding>;
    /// Kills it after so many seconds. One that is absent counts as stopped.
    async fn stop(&self, name: &str, seconds: i32) -> Result<(), Finding>;
    /// Kills it if it runs. One that is absent counts as deleted.
    async fn delete(&self, name: &str) -> Result<(), Finding>;
    async fn rename_container(&self, from: &str, to: &str) -> Result<(), Finding>;
    /// Whether Docker starts it after a crash and at boot, even if it was stopped. One that is absent is passed over.
    async fn set_restart(&self, name: &str, always: bool) -> Result<(), Finding>;
    /// Empty if it cannot be read.
    async fn log_tail(&self, name: &str, lines: usize) -> String;

    /// As the host resolves it. Empty if it does not.
    async fn resolve(&self, name: &str) -> Result<Vec<Ipv4Addr>, Finding>;
    /// Plain HTTP on the host's loopback: the status and body, or why there was no answer.
    async fn http_get(&self, port: u16, path: &str) -> Result<Result<(u16, String), String>, Finding>;
    async fn reach(&self, targets: Vec<Target>, limit: Duration) -> Result<Vec<Outcome>, Finding>;
    /// The serial number of the certificate on a port of the host's loopback, or why there is none that is `trusted`.
    async fn served_serial(&self, port: u16, trusted: &str) -> Result<Result<String, String>, Finding>;

    /// A client of the member that listens at this address of the host's. Only its first call reaches that.
    async fn etcd(&self, tls: &Tls, address: Ipv4Addr) -> Result<Self::Etcd, Finding>;
    /// Likewise. The server's certificate must be for `name`, or else for the loopback.
    async fn api(&self, tls: &Tls, name: Option<&str>) -> Result<Self::Api, Finding>;
}

pub type EtcdOf<H> = <<H as Hosts>::Host as Host>::Etcd;
pub type ApiOf<H> = <<H as Hosts>::Host as Host>::Api;
