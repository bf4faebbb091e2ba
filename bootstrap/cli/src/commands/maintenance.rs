//! `node drain`, `node uncordon` and `node reboot`.

use std::time::Duration;

use keelson_cluster::{Access, Fleet, maintenance};
use keelson_core::{Failure, units};
use keelson_plan::goals::Work;
use serde_json::json;

use super::{fleet, node, preview};
use crate::session::Session;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Move the nodes' pods away within their disruption budgets, and keep new ones off
    Drain(Draining),
    /// Let the nodes take pods again
    Uncordon(Nodes),
    /// Drain each node, reboot it, and wait until the cluster works again
    Reboot(Draining),
    #[command(flatten)]
    Own(node::Command),
}

#[derive(clap::Args)]
pub struct Nodes {
    /// The nodes' names or addresses
    #[arg(required = true, value_name = "NODE")]
    nodes: Vec<String>,
    /// Print the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
pub struct Draining {
    #[command(flatten)]
    nodes: Nodes,
    /// Also evict pods that no controller would make again
    #[arg(long)]
    force: bool,
    /// Also evict pods that have data in an emptyDir
    #[arg(long)]
    delete_emptydir_data: bool,
    /// How long a node's pods may take to leave [default: the cluster file's, or 2m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    units::parse_duration(text).filter(|span| span.as_secs() > 0).ok_or("give a duration such as 10m or 30d")
}

pub async fn run(command: Command, session: &Session) -> Result<(), Failure> {
    let (work, name, nodes, draining) = match &command {
        Command::Drain(args) => (Work::Drain, "node drain", &args.nodes, Some(args)),
        Command::Reboot(args) => (Work::Reboot, "node reboot", &args.nodes, Some(args)),
        Command::Uncordon(nodes) => (Work::Uncordon, "node uncordon", nodes, None),
        Command::Own(_) => unreachable!("`main` runs these before any thread starts"),
    };
    let mut fleet =
        fleet::open(session, if nodes.dry_run { Access::Preview } else { Access::Change(name) }).await?;
    if let Some(draining) = draining {
        let options = &mut fleet.cluster.upgrade.drain_options;
        options.force |= draining.force;
        options.delete_local_data |= draining.delete_emptydir_data;
        options.timeout = draining.timeout.unwrap_or(options.timeout);
    }
    let outcome = maintain(&mut fleet, work, nodes, session).await;
    fleet.leave().await;
    outcome
}

async fn maintain(
    fleet: &mut Fleet,
    work: Work,
    Nodes { nodes, dry_run }: &Nodes,
    session: &Session,
) -> Result<(), Failure> {
    if *dry_run {
        return preview::show(Box::pin(maintenance::dry_run(fleet, work, nodes)).await?, session);
    }
    let own_host = Box::pin(maintenance::maintain(fleet, work, nodes, &session.agreement())).await?;
    let listed = nodes.join(", ");
    session.show(&json!({"nodes": nodes, "about_to_reboot": own_host}), || match (work, &own_host) {
        (Work::Drain, _) => format!("Drained: {listed}. Run `keelson node uncordon` when the work is done."),
        (Work::Uncordon, _) => format!("Taking pods again: {listed}."),
        (Work::Reboot, None) => format!("Rebooted: {listed}. The cluster works."),
        (Work::Reboot, Some(own)) => {
            format!("This host, {own}, reboots in a few seconds. Run `keelson status` once it is back.")
        }
    });
    Ok(())
}
