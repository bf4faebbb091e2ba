//! `bundle load`: images alone, to hosts with or without a cluster.

use keelson_airgap::{Delivered, Digests, Wanted as Names, await_kept};
use keelson_core::{Agreement, Failure, Finding};
use keelson_images::SystemImages;
use keelson_plan::Component;
use keelson_plan::goals::Goal;
use serde::Serialize;

use super::offline::wrong_architectures;
use super::record::after_load;
use super::{for_node, keep_manifests, target};
use crate::fleet::MANIFESTS;
use crate::hosts::Host;
use crate::{Fleet, Machine, each, engine};

#[derive(Debug, Clone, Serialize)]
pub struct Loaded {
    pub host: String,
    pub images: usize,
    #[serde(flatten)]
    pub sent: Delivered,
}

/// Returns the hosts that took their images, and why the others did not.
///
/// With `prune`, the stores keep only the bundles' images and those that the cluster itself runs.
pub async fn load(
    fleet: &mut Fleet,
    prune: bool,
    agreement: &Agreement<'_>,
) -> Result<(Vec<Loaded>, Vec<Finding>), Failure> {
    let foreign = wrong_architectures(fleet);
    if !foreign.is_empty() {
        return Err(foreign.into());
    }
    // A host that was left out would keep the images, and hand its manifests back to the others.
    if prune && !fleet.missing_hosts().is_empty() {
        return Err(fleet.missing_hosts().into());
    }
    let images = &fleet.hosts.images;
    let system =
        images.library.bundles().iter().take(images.given.max(1)).find_map(|bundle| bundle.system_images());
    let system = system.as_ref();
    let next = after_load(fleet, system, prune).await?;
    if next.is_some() {
        fleet.check_majority()?;
    }

    let (mut taken, mut findings) = (Vec::new(), fleet.missing_hosts());
    for outcome in each(fleet.listed().map(|machine| give(fleet, machine, system))).await {
        match outcome {
            Ok(host) => taken.push(host),
            Err(finding) => findings.push(finding),
        }
    }
    // The record names only what some host has, and nothing is pruned while the record still asks for it.
    if let Some(next) = next.filter(|_| !taken.is_empty()) {
        Box::pin(engine::pursue(fleet, &Goal::Record(Box::new(next)), agreement, None))
            .await
            .map_err(|failure| [findings.clone(), failure.findings].concat())?;
    }
    let mut loaded = Vec::new();
    for outcome in each(taken.into_iter().map(|host| finish(fleet, host, prune))).await {
        match outcome {
            Ok(host) => loaded.push(host),
            Err(finding) => findings.push(finding),
        }
    }
    loaded.sort_by(|a, b| a.host.cmp(&b.host));
    findings.extend(keep_manifests(fleet).await);
    Ok((loaded, findings))
}

/// A host whose store has the bundle's images.
struct Taken {
    node: String,
    names: Names,
    sent: Delivered,
}

async fn give(fleet: &Fleet, machine: &Machine, system: Option<&SystemImages>) -> Result<Taken, Finding> {
    let library = &fleet.hosts.images.library;
    let mut names =
        system.map_or_else(Names::default, |system| for_node(&fleet.cluster, &machine.node, system));
    names.pods.extend(fleet.hosts.images.bundled_applications());
    // What only a registry has is left to `up`. What the host has is offered too, so that damage is mended.
    names.docker.retain(|name| library.has(name));
    names.pods.retain(|name| library.has(name));
    let sent = library.deliver(&target(fleet, machine), &names, &Digests::new(), &[], &fleet.events).await?;
    Ok(Taken { node: machine.name().to_owned(), names, sent })
}

async fn finish(fleet: &Fleet, taken: Taken, prune: bool) -> Result<Loaded, Finding> {
    let Taken { node, names, sent } = taken;
    let machine = fleet.machine(&node)?;
    let (library, own) = (&fleet.hosts.images.library, target(fleet, machine));
    let all = [names.docker, names.pods.clone()].concat();
    if prune {
        let running =
            fleet.state().into_iter().flat_map(|state| [Some(&state.images), state.upgrading_from.as_ref()]);
        let running = running.flatten().map(|system| for_node(&fleet.cluster, &machine.node, system));
        let running = running.flat_map(|names| [names.docker, names.pods].concat());
        library.prune(&own, &running.chain(all.clone()).collect::<Vec<_>>(), &fleet.events).await?;
        machine.host.probe.remove(&machine.path(MANIFESTS)).await?;
    }
    let listed = machine.host.containers().await?;
    let runs = |part: Component| listed.iter().any(|it| it.running && it.name == part.container_name());
    if runs(Component::Agent) && runs(Component::Containerd) {
        await_kept(&own, &names.pods, &fleet.events).await?;
    }
    Ok(Loaded { host: machine.name().to_owned(), images: all.len(), sent })
}
