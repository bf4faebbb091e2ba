use keelson_cluster::{Access, files, remove};
use keelson_core::{Agreement, Failure};
use keelson_plan::goals::Goal;
use serde_json::json;

use super::{fleet, preview};
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    /// The same as --yes
    #[arg(long)]
    force: bool,
    /// Print the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let (_, cluster) = fleet::read_cluster(session)?;
    let agreement = if args.force { Agreement::asking(|_| Ok(())) } else { session.agreement() };
    if !args.dry_run {
        // Before any host is reached, so that no lock is held while the operator thinks.
        agreement.require(&[Goal::consent_to_remove(&cluster)])?;
    }
    let mut fleet = fleet::open(session, Access::Remove { dry_run: args.dry_run }).await?;
    if args.dry_run {
        let planned = Box::pin(remove::dry_run(&mut fleet)).await;
        fleet.close().await;
        return preview::show(planned?, session);
    }
    let outcome = Box::pin(remove::remove(&mut fleet, &agreement)).await;
    fleet.close().await;
    outcome?;
    // It opens nothing any more, so it does not matter if it stays.
    let _ = std::fs::remove_file(files::kubeconfig_path(session.config_path()));
    let names: Vec<_> = cluster.nodes.iter().map(|node| &node.name).collect();
    session.show(&json!({ "removed": names }), || {
        format!("Cluster {} is removed. Its snapshots and recovery.key are kept.", cluster.name)
    });
    Ok(())
}
