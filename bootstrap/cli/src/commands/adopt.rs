use keelson_cluster::adopt::{self, NodeReport, Report};
use keelson_cluster::{Access, Fleet, files};
use keelson_core::Failure;
use keelson_core::text::some_of;
use keelson_plan::goals::Aim;
use serde_json::json;

use super::up::Bundles;
use super::{fleet, preview};
use crate::mounts;
use crate::session::Session;
use crate::table::table;

const PREVIEW: &str = "adopt is a preview: it has been run on a stand-in for RKE, and never on RKE itself. The stand-in has \
    no pods in Docker, and no Calico, Weave or flanneld.";

#[derive(clap::Args)]
pub struct Args {
    /// Report what runs, what would restart or differ, and what blocks; change nothing
    #[arg(long)]
    dry_run: bool,
    /// After etcd and the control planes, move only this node's pods
    #[arg(long, value_name = "NAME", conflicts_with_all = ["undo", "commit"])]
    node: Option<String>,
    /// Give the cluster back to RKE, with all that was written meanwhile
    #[arg(long, conflicts_with = "commit")]
    undo: bool,
    /// End the way back: replace RKE's keys, and delete its containers and objects
    #[arg(long)]
    commit: bool,
    #[command(flatten)]
    bundles: Bundles,
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let aim = match args {
        Args { undo: true, .. } => Aim::GiveBack,
        Args { commit: true, .. } => Aim::Commit,
        Args { node, .. } => Aim::TakeOver { only: node.as_deref().map(str::to_lowercase) },
    };
    if !args.dry_run {
        mounts::check_output(session.directory()).map_err(Failure::bad_input)?;
    }
    session.events().step(PREVIEW);
    let mut fleet =
        fleet::open_with(session, Access::Adopt { dry_run: args.dry_run }, args.bundles.verified()?).await?;
    let outcome = if args.dry_run {
        dry_run(&mut fleet, aim, session).await
    } else {
        change(&mut fleet, aim, session).await
    };
    fleet.close().await;
    outcome
}

async fn dry_run(fleet: &mut Fleet, aim: Aim, session: &Session) -> Result<(), Failure> {
    let (report, planned) = Box::pin(adopt::dry_run(fleet, aim)).await?;
    let Some(report) = report else { return preview::show(planned, session) };
    preview::show_after(json!(report), &text(&report), planned, session)
}

async fn change(fleet: &mut Fleet, aim: Aim, session: &Session) -> Result<(), Failure> {
    Box::pin(adopt::adopt(fleet, aim.clone(), &session.agreement())).await?;
    let open = fleet.state().and_then(|state| state.open_adoption()).filter(|_| aim != Aim::GiveBack);
    let left = open.map(|open| Aim::Commit.moves(&fleet.cluster.nodes, open)).unwrap_or_default();
    let left: Vec<_> = left.iter().map(|it| &it.node.name).collect();
    let (phase, text) = match aim {
        Aim::GiveBack => (
            "undone",
            "keelson runs nothing on these hosts. Its snapshots and recovery.key are kept.".to_owned(),
        ),
        Aim::Commit => {
            let kubeconfig = files::kubeconfig_path(session.config_path());
            (
                "committed",
                format!("The cluster is keelson's for good. Its new kubeconfig is {}.", kubeconfig.display()),
            )
        }
        _ if left.is_empty() => (
            "adopted",
            "keelson runs every node. `keelson adopt --commit` ends the way back, and `--undo` takes it."
                .to_owned(),
        ),
        _ => (
            "mixed",
            format!(
                "RKE still runs the pods of {}. `keelson adopt` goes on, and `--undo` goes back.",
                some_of(&left)
            ),
        ),
    };
    session.show(&json!({"phase": phase, "nodes_left": left}), || text);
    Ok(())
}

fn text(report: &Report) -> String {
    let known = |version: &Option<String>| version.clone().unwrap_or_else(|| "of no one version".to_owned());
    let row = |node: &NodeReport| {
        let count = |pods: &[String]| if node.is_moved { pods.len().to_string() } else { "-".to_owned() };
        [
            node.name.clone(),
            node.roles.join(","),
            count(&node.evicted_pods),
            count(&node.pods_restarted_in_place),
        ]
    };
    let list = |title: &str, lines: &[String]| match lines {
        [] => format!("{title}: none.\n"),
        _ => format!("{title}:\n{}", String::from_iter(lines.iter().map(|line| format!("  - {line}\n")))),
    };
    format!(
        "RKE runs Kubernetes {}, etcd {} and the network plugin {}.\n\n{}\n\n{}\n{}\n",
        known(&report.kubernetes_version),
        known(&report.etcd_version),
        report.network_plugin.unwrap_or("of an addon"),
        table(["NODE", "ROLES", "PODS EVICTED", "RESTARTED IN PLACE"], report.nodes.iter().map(row)),
        list("Afterwards", &report.differences),
        list("Pods that mount Docker's socket or directory", &report.tied_to_docker),
    )
}
