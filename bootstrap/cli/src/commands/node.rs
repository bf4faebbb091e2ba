//! What keelson's containers run on a node. These start before any thread does.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use keelson_core::Failure;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Become containerd or the kubelet, in the host's file system
    #[command(hide = true)]
    Run {
        #[arg(long)]
        data_dir: PathBuf,
        program: Program,
        #[arg(last = true)]
        args: Vec<OsString>,
    },
    /// Keep the API proxy, the pod network and NetworkPolicy
    #[command(hide = true)]
    Agent {
        #[arg(long)]
        data_dir: PathBuf,
    },
    /// Run keepalived for the virtual addresses that this node may hold
    #[command(hide = true)]
    Keepalived {
        #[arg(long)]
        files: PathBuf,
        #[arg(long)]
        own: Ipv4Addr,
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
        Command::Keepalived { files, own } => Ok(keelson_agent::run_keepalived(&files, own)?),
    }
}
