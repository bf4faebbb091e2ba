//! Runs kubectl with the cluster's kubeconfig, on a control plane that answers.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::Duration;

use futures::future::select_ok;
use keelson_cluster::files;
use keelson_core::{Code, Failure, Finding};
use serde::Deserialize;
use tokio::net::TcpStream;

use super::kubeconfig;
use crate::session::Session;

const CONNECT: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Args {
    /// kubectl's arguments
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    args: Vec<OsString>,
}

/// kubectl writes the file back as YAML.
#[derive(Deserialize)]
struct Kubeconfig {
    #[serde(rename = "current-context")]
    current: String,
    clusters: Vec<NamedCluster>,
}

/// keelson gives each a context of the same name.
#[derive(Deserialize)]
struct NamedCluster {
    name: String,
    cluster: Server,
}

#[derive(Deserialize)]
struct Server {
    server: String,
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let mut path = files::kubeconfig_path(session.config_path());
    if !path.exists() {
        path = kubeconfig::write_administrators(session).await?;
    }
    let mut kubectl = std::process::Command::new("kubectl");
    let names_server = |arg: &OsString| {
        let flag = arg.to_str().and_then(|arg| arg.split('=').next());
        matches!(flag, Some("--context" | "--cluster" | "--server" | "-s" | "--kubeconfig"))
    };
    if !args.args.iter().take_while(|arg| *arg != "--").any(names_server)
        && let Some(other) = other_cluster(&path).await
    {
        session.events().step(format!("the usual API server does not answer, so this goes to {other}"));
        kubectl.arg(format!("--cluster={other}"));
    }
    // The API is reached directly, as by every other command.
    kubectl.env("KUBECONFIG", path).env_remove("HTTPS_PROXY").env_remove("https_proxy");
    let error = kubectl.args(&args.args).exec();
    Err(Finding::error(Code::KubectlMissing, "cannot run kubectl")
        .caused_by(&error)
        .remedy("Use the keelson image, or put kubectl on PATH: https://kubernetes.io/releases/download")
        .into())
}

/// `None` if the current one answers, or if none does. A file that is not as keelson wrote it is left to kubectl.
async fn other_cluster(path: &Path) -> Option<String> {
    let file: Kubeconfig = serde_saphyr::from_str(&keelson_core::text::read(path).ok()?).ok()?;
    let (current, others): (Vec<_>, Vec<_>) = file.clusters.iter().partition(|it| it.name == file.current);
    if others.is_empty() || answers(current.first()?).await.is_ok() {
        return None;
    }
    select_ok(others.into_iter().map(|it| Box::pin(answers(it)))).await.ok().map(|(name, _)| name)
}

async fn answers(named: &NamedCluster) -> std::io::Result<String> {
    let address = named.cluster.server.trim_start_matches("https://");
    tokio::time::timeout(CONNECT, TcpStream::connect(address)).await?.map(|_| named.name.clone())
}
