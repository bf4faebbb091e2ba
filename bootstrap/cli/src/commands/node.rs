//! What keelson's containers run on a node. These start before any thread does.

use keelson_core::Failure;

#[derive(clap::Subcommand)]
pub enum Command {}

pub fn run(command: Command) -> Result<(), Failure> {
    match command {}
}
