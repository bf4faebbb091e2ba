//! What keelson's containers run on a node. These start before any thread does.

use std::ffi::OsString;
use std::path::PathBuf;

use keelson_core::Failure;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Become containerd or the kubelet, in the host's file system
    Run {
        #[arg(long)]
        data_dir: PathBuf,
        program: Program,
        #[arg(last = true)]
        args: Vec<OsString>,
    },
    /// Keep the API proxy, the pod network and NetworkPolicy
    Agent {
        #[arg(long)]
        data_dir: PathBuf,
    },
    /// Remove the cluster's pods, mounts, links, rules and files from this host
    Clean {
        #[arg(long)]
        data_dir: PathBuf,
        /// A directory to leave as it is
        #[arg(long, value_name = "DIR")]
        keep: Vec<PathBuf>,
    },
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

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Program {
    Containerd,
    Kubelet,
}

pub fn run(command: Command) -> Result<(), Failure> {
    match command {
        Command::Run { data_dir, program, args } => {
            let program = match program {
                Program::Containerd => keelson_agent::Program::Containerd,
                Program::Kubelet => keelson_agent::Program::Kubelet,
            };
            match keelson_agent::run(&data_dir, program, &args)? {}
        }
        Command::Agent { data_dir } => Ok(keelson_agent::run_agent(&data_dir)?),
        Command::Clean { data_dir, keep } => keelson_agent::clean(&data_dir, &keep),
        Command::Probe => Ok(keelson_agent::probe::serve()?),
        Command::Dial { port } => Ok(keelson_agent::probe::dial(port)?),
        Command::Load { data_dir, docker_socket } => {
            Ok(keelson_agent::keeper::load(&data_dir, &docker_socket)?)
        }
    }
}
