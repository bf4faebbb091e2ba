//! One module for each command. A module parses flags, calls a library and shows the result.

mod addons;
mod adopt;
mod bundle;
mod cert;
mod completion;
mod config;
mod doctor;
mod etcd;
mod fleet;
mod images;
mod kubeconfig;
mod kubectl;
mod logs;
pub mod maintenance;
pub mod node;
mod preview;
mod programs;
mod recovery_key;
mod remove;
mod snapshot;
mod status;
mod up;
mod version;
mod wrapper;

use keelson_core::Failure;

use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make the hosts match the cluster file
    Up(up::Args),
    /// Show the cluster's health at a glance
    Status(status::Args),
    /// Show a component's log, even with the API down
    Logs(logs::Args),
    /// Drain, uncordon or reboot nodes, one at a time
    #[command(subcommand)]
    Node(maintenance::Command),
    /// Check that the hosts can be this cluster, and change nothing
    Check,
    /// Find out what is wrong with the cluster, even with its API down
    Doctor(doctor::Args),
    /// Write a kubeconfig for the administrator or for someone else, or revoke a user
    Kubeconfig(kubeconfig::Args),
    /// Run kubectl on this cluster
    Kubectl(kubectl::Args),
    /// Tear the cluster down, keeping its snapshots
    Remove(remove::Args),
    /// Take over the RKE cluster on the file's hosts, with a way back (a preview)
    Adopt(adopt::Args),
    /// The manifests that `up` applies
    #[command(subcommand)]
    Addons(addons::Command),
    /// Certificates' ends, and their renewal
    #[command(subcommand)]
    Cert(cert::Command),
    /// The key that opens the cluster's snapshots
    #[command(subcommand)]
    RecoveryKey(recovery_key::Command),
    /// What a cluster needs
    #[command(subcommand)]
    Images(images::Command),
    /// One file that carries images to a site with no network
    #[command(subcommand)]
    Bundle(bundle::Command),
    /// Start, check, migrate or describe the cluster file
    #[command(subcommand)]
    Config(config::Command),
    /// Take, check and restore snapshots of etcd
    #[command(subcommand)]
    Snapshot(Box<snapshot::Command>),
    /// Look after the cluster's etcd, or any other
    #[command(subcommand)]
    Etcd(etcd::Command),
    /// Show keelson's version, and its parts' versions and ends of life
    Version(version::Args),
    /// Print a shell script that runs the image like a local command
    Wrapper(wrapper::Args),
    /// Print a script that completes keelson's commands in a shell
    Completion(completion::Args),
}

pub async fn run(command: Command, session: &Session) -> Result<(), Failure> {
    match command {
        Command::Up(args) => up::run(&args, session).await,
        Command::Status(args) => status::run(&args, session).await,
        Command::Logs(args) => logs::run(&args, session).await,
        Command::Check => doctor::check(session).await,
        Command::Doctor(args) => doctor::run(&args, session).await,
        Command::Kubeconfig(args) => kubeconfig::run(&args, session).await,
        Command::Kubectl(args) => kubectl::run(&args, session).await,
        Command::Remove(args) => remove::run(&args, session).await,
        Command::Adopt(args) => adopt::run(&args, session).await,
        Command::Addons(command) => addons::run(&command, session).await,
        Command::Cert(command) => cert::run(command, session).await,
        Command::RecoveryKey(command) => recovery_key::run(command, session).await,
        Command::Images(command) => images::run(command, session).await,
        Command::Bundle(command) => bundle::run(command, session).await,
        Command::Config(command) => config::run(command, session).await,
        Command::Snapshot(command) => snapshot::run(*command, session).await,
        Command::Etcd(command) => etcd::run(command, session).await,
        Command::Version(args) => version::run(&args, session),
        Command::Wrapper(args) => wrapper::run(&args, session),
        Command::Node(command) => maintenance::run(command, session).await,
        Command::Completion(args) => completion::run(&args, session),
    }
}
