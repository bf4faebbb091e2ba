//! Components' logs, read from Docker, so that they do not depend on the API.

use std::time::Duration;

use bollard::query_parameters::LogsOptions;
use futures::StreamExt;
use futures::future::join_all;
use keelson_core::{Code, Failure, Finding};
use keelson_plan::Component;
use serde::Serialize;

use crate::hosts::Host;
use crate::{Fleet, Machine};

pub struct Query<'a> {
    /// `None` is every node that runs the component.
    pub node: Option<&'a str>,
    pub component: Component,
    pub follow: bool,
    pub since: Option<Duration>,
    pub tail: Option<u64>,
}

#[derive(Debug, Serialize)]
pub struct Line<'a> {
    pub node: &'a str,
    pub text: String,
}

/// One node after another, or all at once when following. A host that fails does not stop the others.
pub async fn read(fleet: &Fleet, query: &Query<'_>, show: impl Fn(Line)) -> Result<(), Failure> {
    let nodes = match query.node {
        Some(given) => vec![crate::maintenance::standing_node(fleet, given)?],
        None => {
            let running = fleet
                .cluster
                .nodes
                .iter()
                .filter(|node| Component::run_on(&fleet.cluster, node).contains(&query.component));
            running.map(|node| node.name.clone()).collect()
        }
    };
    if nodes.is_empty() {
        return Err(absent(query.component, "the file gives it to no node".to_owned()).into());
    }
    let reads = nodes.iter().map(async |node| read_on(fleet, fleet.machine(node)?, query, &show).await);
    let outcomes = match query.follow {
        true => {
            nodes.iter().filter_map(|node| fleet.machine(node).err()).for_each(|why| fleet.events.warn(why));
            join_all(reads).await
        }
        false => futures::stream::iter(reads).then(|read| read).collect().await,
    };
    crate::all_ok(outcomes).map(drop)
}

fn absent(component: Component, evidence: String) -> Finding {
    Finding::error(Code::ComponentMissing, format!("{component} has no container"))
        .evidence(evidence)
        .remedy("`keelson status` shows the nodes' roles, and what is down.")
}

async fn read_on(
    fleet: &Fleet,
    machine: &Machine,
    query: &Query<'_>,
    show: &impl Fn(Line),
) -> Result<(), Finding> {
    let (node, component) = (machine.name(), query.component);
    let rkes = component.rke_counterpart().filter(|_| fleet.is_rkes(node, component));
    let name = rkes.map_or_else(|| component.container_name(), str::to_owned);
    if machine.host.inspect(&name).await?.is_none() {
        return Err(absent(component, format!("Docker knows no {name}")).host(node));
    }
    let hosts_time = fleet.now() + machine.host.engine().clock_offset.as_secs();
    let since =
        query.since.and_then(|span| hosts_time.checked_sub_unsigned(span.as_secs())?.max(0).try_into().ok());
    let options = LogsOptions {
        stdout: true,
        stderr: true,
        follow: query.follow,
        since: since.unwrap_or(0),
        tail: query.tail.map_or("all".to_owned(), |lines| lines.to_string()),
        ..Default::default()
    };
    let connection = &machine.host.connection;
    let mut frames = std::pin::pin!(connection.docker().logs(&name, Some(options)));
    while let Some(frame) = frames.next().await {
        let frame = frame.map_err(|error| connection.error(&format!("read the log of {name}"), &error))?;
        frame.to_string().lines().for_each(|line| show(Line { node, text: printable(line) }));
    }
    Ok(())
}

/// A log holds what pods and clients sent, which must not steer the operator's terminal.
fn printable(line: &str) -> String {
    line.chars().map(|c| if c.is_control() && c != '\t' { char::REPLACEMENT_CHARACTER } else { c }).collect()
}
