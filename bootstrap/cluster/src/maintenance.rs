//! `node drain`, `node uncordon` and `node reboot`.

use keelson_core::text::some_of;
use keelson_core::{Agreement, Code, Failure, Finding};
use keelson_plan::goals::{Goal, Maintenance, Work};

use crate::hosts::{Host, Platform};
use crate::{Fleet, Preview, engine};

/// Gives the node whose reboot is about to end this command, if there is one.
pub async fn maintain<H: Platform>(
    fleet: &mut Fleet<H>,
    work: Work,
    nodes: &[String],
    agreement: &Agreement<'_>,
) -> Result<Option<String>, Failure> {
    let maintenance = in_turn(fleet, work, nodes)?;
    let own_host = maintenance.own_host.clone();
    Box::pin(engine::pursue(fleet, &Goal::Maintain(maintenance), agreement, None)).await?;
    Ok(own_host)
}

pub async fn dry_run<H: Platform>(
    fleet: &mut Fleet<H>,
    work: Work,
    nodes: &[String],
) -> Result<Preview, Failure> {
    let maintenance = in_turn(fleet, work, nodes)?;
    let later = maintenance.nodes.iter().skip(1).flat_map(|node| maintenance.steps(node));
    let later = later.map(|step| step.to_string()).collect();
    Ok(Preview { later, ..Box::pin(engine::preview(fleet, &Goal::Maintain(maintenance))).await? })
}

fn in_turn<H: Platform>(fleet: &Fleet<H>, work: Work, named: &[String]) -> Result<Maintenance, Failure> {
    let mut nodes = Vec::new();
    for name in named {
        let node = standing_node(fleet, name)?;
        if !nodes.contains(&node) {
            nodes.push(node);
        }
    }
    let is_own =
        |name: &String| work == Work::Reboot && fleet.machines.get(name).is_some_and(|it| it.host.is_local());
    nodes.sort_by_key(is_own);
    Ok(Maintenance { work, own_host: nodes.last().cloned().filter(is_own), nodes })
}

/// The name of the node that has this name or address, and is both in the file and in the cluster.
pub(crate) fn standing_node<H: Platform>(fleet: &Fleet<H>, given: &str) -> Result<String, Failure> {
    let state = fleet.standing()?;
    let nodes = || fleet.cluster.nodes.iter().filter(|node| state.nodes.contains_key(&node.name));
    let found =
        nodes().find(|node| [&node.name, &node.address].iter().any(|it| it.eq_ignore_ascii_case(given)));
    found.map(|node| node.name.clone()).ok_or_else(|| {
        Failure::bad_input(
            Finding::error(Code::Usage, format!("the cluster has no node {}", given.escape_debug()))
                .evidence(format!("it has {}", some_of(nodes().map(|node| &node.name))))
                .remedy("Name a node as `keelson status` does."),
        )
    })
}
