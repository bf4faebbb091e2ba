use keelson_cluster::{Access, files, remove};
use keelson_core::{Consent, Failure};
use serde_json::json;

use super::site;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// The same as --yes
    #[arg(long)]
    force: bool,
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let (_, cluster) = site::read_cluster(session)?;
    let names: Vec<_> = cluster.nodes.iter().map(|node| node.name.clone()).collect();
    if !args.force {
        session.confirm(&[Consent::DestroyCluster { name: cluster.name.clone(), nodes: names.clone() }])?;
    }
    let site = site::open(session, Access::Remove).await?;
    let outcome = Box::pin(remove::remove(&site)).await;
    site.close().await;
    outcome?;
    // It opens nothing any more, so it does not matter if it stays.
    let _ = std::fs::remove_file(files::kubeconfig_path(session.config_path()));
    session.show(&json!({ "removed": names }), || {
        format!("Cluster {} is removed. Its snapshots and recovery.key are kept.", cluster.name)
    });
    Ok(())
}
