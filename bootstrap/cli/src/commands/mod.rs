//! One module for each command. A module parses flags, calls a library and shows the result.

mod bundle;
mod config;
mod images;
pub mod node;
mod wrapper;

use keelson_core::Failure;

use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// What a cluster needs
    #[command(subcommand)]
    Images(images::Command),
    /// One file that carries images to a site with no network
    #[command(subcommand)]
    Bundle(bundle::Command),
    /// Check, migrate or describe the cluster file
    #[command(subcommand)]
    Config(config::Command),
    /// Print a shell script that runs the image like a local command
    Wrapper(wrapper::Args),
    /// What keelson's containers run on a node
    #[command(subcommand, hide = true)]
    Node(node::Command),
}

pub async fn run(command: Command, session: &Session) -> Result<(), Failure> {
    match command {
        Command::Images(command) => images::run(command, session).await,
        Command::Bundle(command) => bundle::run(command, session).await,
        Command::Config(command) => config::run(command, session).await,
        Command::Wrapper(args) => wrapper::run(&args, session),
        Command::Node(command) => node::run(command),
    }
}
