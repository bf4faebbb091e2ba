use std::io::IsTerminal;
use std::time::Duration;

use keelson_cluster::Access;
use keelson_cluster::status::{NodeStatus, Status, status};
use keelson_core::{Failure, Finding};
use serde_json::json;

use super::fleet;
use super::version::parts_table;
use crate::session::Session;
use crate::table::table;

const WATCH_PAUSE: Duration = Duration::from_secs(5);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    /// Look again every few seconds, until interrupted
    #[arg(long, short)]
    watch: bool,
}

/// It connects anew each time, and so sees the hosts that have come back and the state that others have written.
async fn look(session: &Session) -> Result<Status, Failure> {
    let fleet = fleet::open(session, Access::Read).await?;
    let status = Box::pin(status(&fleet)).await;
    fleet.close().await;
    status
}

async fn watch(session: &Session) -> Result<(), Failure> {
    let clear = if std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "" };
    loop {
        let (result, text, findings) = match look(session).await {
            Ok(status) => (json!(status), text(&status), status.findings),
            Err(failure) if failure.bad_input => return Err(failure),
            Err(Failure { findings, .. }) => {
                (json!({"healthy": false, "findings": findings}), String::new(), findings)
            }
        };
        let findings =
            String::from_iter(findings.iter().map(|finding| format!("{}\n", finding.to_string().trim_end())));
        session.show_one_of_many(&result, || {
            format!("{clear}{:.0}\n{}\n{findings}", jiff::Timestamp::now(), text.trim_end())
        });
        tokio::time::sleep(WATCH_PAUSE).await;
    }
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    if args.watch {
        return watch(session).await;
    }
    let status = look(session).await?;
    session.show(&status, || text(&status));
    let (errors, warnings): (Vec<_>, Vec<_>) = status.findings.into_iter().partition(Finding::is_error);
    warnings.into_iter().for_each(|warning| session.events().warn(warning));
    if errors.is_empty() { Ok(()) } else { Err(errors.into()) }
}

fn text(status: &Status) -> String {
    let etcd = match status.etcd_members {
        0 => "etcd has no quorum".to_owned(),
        members => format!("{} of {members} etcd members healthy", status.etcd_healthy),
    };
    let health = if status.healthy { "healthy" } else { "NOT healthy" };
    let nodes =
        table(["NODE", "ADDRESS", "ROLES", "STATUS", "VERSION", "COMPONENTS"], status.nodes.iter().map(row));
    format!(
        "Cluster {} is {health}: Kubernetes {}, {etcd}.\n\n{}\n\n{}",
        status.name,
        status.kubernetes_version,
        nodes.trim_end(),
        parts_table(&status.parts)
    )
}

fn row(node: &NodeStatus) -> [String; 6] {
    let ready = node.ready.map_or("Unknown", |ready| if ready { "Ready" } else { "NotReady" });
    let down: Vec<_> = node.down.iter().map(|component| component.as_str()).collect();
    let components = match node.reachable {
        false => "host unreachable".to_owned(),
        true if down.is_empty() => format!("{} running", node.running.len()),
        true => format!("down: {}", down.join(", ")),
    };
    let version = node.version.clone().unwrap_or_else(|| "-".to_owned());
    [
        node.name.clone(),
        node.address.clone(),
        node.roles.join(","),
        format!("{ready}{}", if node.cordoned { ",cordoned" } else { "" }),
        version,
        components,
    ]
}
