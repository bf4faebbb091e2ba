//! `config`: work on the cluster file that changes no host.

mod export;
mod init;
mod migrate;
mod validate;

use std::path::PathBuf;

use keelson_airgap::Bundle;
use keelson_core::Failure;
use keelson_images::KubernetesVersion;

use crate::mounts;
use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Write a first cluster file, with comments
    Init(init::Args),
    /// Check the cluster file offline, and list its nodes
    Validate(Bundles),
    /// Print the shortest file that means the same and runs here, and say what changed
    Migrate(Bundles),
    /// Print a JSON Schema of the cluster file, for editors
    Schema,
    /// Print the applied file, from this host or from a snapshot
    Export(Box<export::Args>),
}

#[derive(clap::Args)]
pub struct Bundles {
    /// A bundle whose Kubernetes version is at hand too
    #[arg(long, value_name = "FILE")]
    bundle: Vec<PathBuf>,
}

impl Bundles {
    /// A plain binary that is given no bundle goes by the version that it was released with.
    fn versions(&self) -> Result<Vec<KubernetesVersion>, Failure> {
        let mut bundles = Vec::from_iter(Bundle::own()?);
        for path in &self.bundle {
            bundles.push(
                mounts::check_input(path).and_then(|()| Bundle::open(path)).map_err(Failure::bad_input)?,
            );
        }
        Ok(bundles.iter().filter_map(Bundle::system_images).map(|set| set.kubernetes).collect())
    }
}

pub async fn run(command: Command, session: &Session) -> Result<(), Failure> {
    match command {
        Command::Init(args) => init::run(&args, session),
        Command::Validate(bundles) => validate::run(&bundles.versions()?, session).await,
        Command::Migrate(bundles) => migrate::run(&bundles.versions()?, session).await,
        Command::Export(args) => export::run(&args, session).await,
        Command::Schema => {
            let schema = keelson_spec::schema();
            session.show(&schema, || format!("{schema:#}"));
            Ok(())
        }
    }
}
