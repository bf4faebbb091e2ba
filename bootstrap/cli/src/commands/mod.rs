//! One module for each command. A module parses flags, calls a library and shows the result.

pub mod node;
mod wrapper;

use keelson_core::Failure;

use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a shell script that runs the image like a local command
    Wrapper(wrapper::Args),
    /// What keelson's containers run on a node
    #[command(subcommand, hide = true)]
    Node(node::Command),
}

pub async fn run(command: Command, session: &Session) -> Result<(), Failure> {
    match command {
        Command::Wrapper(args) => wrapper::run(&args, session),
        Command::Node(command) => node::run(command),
    }
}
