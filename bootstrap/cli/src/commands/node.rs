//! What keelson's containers run on a node. These start before any thread does.

use keelson_core::Failure;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Serve one run's requests on standard input and output
    Probe,
    /// Join standard input and output to a port on the loopback
    Dial { port: u16 },
    /// Take images from standard input into this host's store and its Docker
    Load {
        #[arg(long)]
        data_dir: std::path::PathBuf,
        #[arg(long)]
        docker_socket: String,
    },
}

pub fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Probe => Ok(keelson_agent::probe::serve()?),
        Command::Dial { port } => Ok(keelson_agent::probe::dial(port)?),
        Command::Load { data_dir, docker_socket } => {
            Ok(keelson_agent::keeper::load(&data_dir, &docker_socket)?)
        }
    }
}
