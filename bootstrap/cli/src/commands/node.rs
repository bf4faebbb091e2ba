//! What keelson's containers run on a node. These start before any thread does.

use keelson_core::Failure;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Serve one run's requests on standard input and output
    Probe,
    /// Join standard input and output to a port on the loopback
    Dial { port: u16 },
}

pub fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Probe => Ok(keelson_agent::probe::serve()?),
        Command::Dial { port } => Ok(keelson_agent::probe::dial(port)?),
    }
}
