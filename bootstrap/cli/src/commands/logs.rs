use std::time::Duration;

use keelson_cluster::Access;
use keelson_cluster::logs::{self, Line, Query};
use keelson_core::{Code, Failure, Finding};
use keelson_plan::Component;

use super::fleet;
use super::maintenance::duration;
use crate::session::Session;

#[derive(clap::Args)]
#[command(allow_missing_positional = true)]
pub struct Args {
    /// A node's name or address [default: every node that runs the component]
    node: Option<String>,
    /// etcd, kube-apiserver, kube-controller-manager, kube-scheduler, containerd, agent, kubelet, kube-proxy, snapshots or keepalived
    component: String,
    /// Go on showing new lines
    #[arg(long, short)]
    follow: bool,
    /// Only what is younger than this
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    since: Option<Duration>,
    /// Only so many of each log's last lines
    #[arg(long, value_name = "LINES")]
    tail: Option<u64>,
}

pub async fn run(args: &Args, session: &Session) -> Result<(), Failure> {
    let query = Query {
        node: args.node.as_deref(),
        component: component(&args.component)?,
        follow: args.follow,
        since: args.since,
        tail: args.tail,
    };
    let fleet = fleet::open(session, Access::Read).await?;
    let show = |line: Line| {
        session.show_one_of_many(&line, || match query.node {
            Some(_) => line.text.clone(),
            None => format!("{}: {}", line.node, line.text),
        });
    };
    let outcome = logs::read(&fleet, &query, show).await;
    fleet.leave().await;
    outcome
}

/// Also by its container's name, or by its key in the cluster file.
fn component(given: &str) -> Result<Component, Failure> {
    let name = given.trim_start_matches("keelson-");
    Component::ALL.into_iter().find(|it| it.as_str() == name || it.service_key() == Some(name)).ok_or_else(|| {
        Failure::bad_input(
            Finding::error(Code::Usage, format!("there is no component {}", given.escape_debug()))
                .evidence(format!("there are {}", Component::ALL.map(Component::as_str).join(", ")))
                .remedy("Name the node first, if any, and then the component. For a pod, use `keelson kubectl logs`."),
        )
    })
}
