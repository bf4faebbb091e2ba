//! What a run makes sure of when its hosts may be unable to pull anything.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use keelson_addons::{Addon, Certainty, FoundImage};
use keelson_core::{Code, Failure, Finding};
use keelson_images::{Reference, same_image};
use keelson_plan::State;
use keelson_spec::Role;
use kube::ResourceExt;

use super::manifests::skipped_images;
use super::record::Record;
use super::{for_node, target, targets};
use crate::hosts::Api;
use crate::{Fleet, Machine, all_ok, each};

/// Names every host that cannot run the bundles' images, and every image that nothing at hand has.
pub(crate) async fn check(fleet: &Fleet, state: &State, addons: &[Addon]) -> Result<(), Failure> {
    let record = Record::of(fleet, Some(state)).await?;
    let lost = record.supply(fleet).await?.lost;
    if !lost.is_empty() {
        fleet.events.warn(
            Finding::warning(Code::ImageLost, "no host has these application images as they were loaded")
                .evidence(lost.join("\n"))
                .remedy("Run `keelson bundle load` with their bundle, or with --prune and a bundle of those still needed."),
        );
    }
    let (library, has_bundle) = (&fleet.hosts.images.library, fleet.hosts.images.given > 0);
    let has_way_out = |it: &Machine| it.facts.routes.iter().any(|route| route.destination.prefix_len() == 0);
    if !has_bundle && fleet.listed().any(has_way_out) {
        return Ok(());
    }
    let skipped = if addons.is_empty() { Default::default() } else { skipped_images(fleet).await? };
    let is_needed = |image: &FoundImage| match image.certainty {
        Certainty::Certain => true,
        Certainty::Likely => {
            image.name.parse().is_ok_and(|name: Reference| !skipped.contains(&name.canonical()))
        }
        Certainty::Possible => false,
    };
    let of_addons: Vec<_> =
        addons.iter().flat_map(Addon::images).filter(is_needed).map(|it| it.name).collect();
    if !has_bundle && of_addons.is_empty() && fleet.cluster.system_images.is_empty() {
        return Ok(());
    }
    let system = &state.images;
    let lacking = async |it: &Machine| {
        let names = for_node(&fleet.cluster, &it.node, system);
        fleet.hosts.images.library.missing(&target(fleet, it), &names, &record.digests).await
    };
    let lacking = all_ok(each(fleet.listed().map(lacking)).await)?;
    let pulled = on_nodes(fleet).await;
    let names = (of_addons.into_iter())
        .filter(|name| !is_pulled(name, &pulled))
        .chain(lacking.into_iter().flat_map(|names| [names.docker, names.pods].concat()));
    let is_waived = fleet.cluster.waived_checks.contains(Code::ImageAbsent.as_str());
    let (doubtful, required): (Vec<_>, Vec<_>) =
        names.partition(|name| is_waived || (!has_bundle && may_be_near(fleet, name)));
    let (hosts, mut errors) = (targets(fleet), Vec::new());
    errors.extend(library.check_available(&required, &record.digests, &hosts).await.err());
    if let Err(absent) = library.check_available(&doubtful, &record.digests, &hosts).await {
        fleet.events.warn(absent);
    }
    errors.extend(wrong_architectures(fleet));
    if errors.is_empty() { Ok(()) } else { Err(errors.into()) }
}

/// Whether a host with no default route could pull it: from its own network, or by a proxy or mirror there.
fn may_be_near(fleet: &Fleet, name: &str) -> bool {
    let Ok(name) = name.parse::<Reference>() else { return false };
    let host = name.registry().split(':').next().unwrap_or_default();
    let is_local = !host.contains('.') || host.parse::<Ipv4Addr>().is_ok();
    let is_configured = |it: &Machine| {
        let (traits, registry) = (it.traits(), name.registry());
        let docker = &traits.docker_registries;
        !traits.proxy_env.is_empty()
            || docker.insecure.contains(registry)
            || docker.certificates.contains_key(registry)
            || (registry == "docker.io" && !docker.mirrors.is_empty())
    };
    let containerd = &fleet.cluster.containerd;
    is_local
        || !containerd.env.is_empty()
        || containerd.registries.iter().any(|it| it.host == name.registry())
        || fleet.listed().any(is_configured)
}

pub(super) fn wrong_architectures(fleet: &Fleet) -> Vec<Finding> {
    let check = |it: &Machine| {
        fleet.hosts.images.library.check_architecture(it.name(), &it.host.connection.engine().arch).err()
    };
    let took_no_seed =
        fleet.missing_hosts().into_iter().filter(|finding| finding.code == Code::WrongArchitecture);
    fleet.listed().filter_map(check).chain(took_no_seed).collect()
}

/// What a node's kubelet says that containerd has, from whatever source.
struct Pulled {
    holds_state: bool,
    runs_workloads: bool,
    names: Vec<String>,
}

/// One for each node of the file. Without an API nothing counts as pulled, which can only make the check stricter.
async fn on_nodes(fleet: &Fleet) -> Vec<Pulled> {
    let nodes = async { fleet.ready_api().await.ok()?.nodes().await.ok() };
    let nodes: BTreeMap<_, _> = nodes.await.into_iter().flatten().map(|it| (it.name_any(), it)).collect();
    let mut pulled = Vec::new();
    for node in &fleet.cluster.nodes {
        let own = nodes.get(&node.name).into_iter();
        let images = own.flat_map(|it| it.status.iter().flat_map(|status| status.images.iter().flatten()));
        pulled.push(Pulled {
            holds_state: fleet.machines.get(&node.name).is_some_and(|machine| machine.holds_state()),
            runs_workloads: node.has(Role::Worker),
            names: images.flat_map(|image| image.names.iter().flatten().cloned()).collect(),
        });
    }
    pulled
}

/// A worker speaks only for itself, so an image that no host with the state has must be on every worker.
fn is_pulled(name: &str, nodes: &[Pulled]) -> bool {
    let has_it = |node: &Pulled| node.names.iter().any(|other| same_image(name, other));
    let workers = || nodes.iter().filter(|node| node.runs_workloads);
    nodes.iter().any(|node| node.holds_state && has_it(node))
        || (workers().count() > 0 && workers().all(has_it))
}

/// Waits until every node's containerd has the chosen application images. Returns why some have not.
pub(crate) async fn await_applications(
    fleet: &Fleet,
    state: &State,
    chosen: impl Fn(&str) -> bool,
) -> Vec<Finding> {
    let supply = async { Record::of(fleet, Some(state)).await?.supply(fleet).await };
    let names: Vec<_> = match supply.await {
        Ok(supply) => supply.at_hand.into_iter().filter(|name| chosen(name)).collect(),
        Err(finding) => return vec![finding],
    };
    if names.is_empty() {
        return Vec::new();
    }
    let imported = async |it: &Machine| {
        keelson_airgap::await_kept(&target(fleet, it), &names, &fleet.events).await.err()
    };
    each(fleet.listed().map(imported)).await.into_iter().flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_workers_word_does_not_pass_an_image_for_the_others() {
        let node = |holds_state: bool, name: &str| Pulled {
            holds_state,
            runs_workloads: !holds_state,
            names: vec![name.to_owned()],
        };
        assert!(!is_pulled("app:1", &[node(true, "other"), node(false, "app:1"), node(false, "other")]));
        assert!(!is_pulled("app:1", &[node(true, "other")]));
        assert!(is_pulled("app:1", &[node(true, "other"), node(false, "app:1"), node(false, "app:1")]));
        assert!(is_pulled("app:1", &[node(true, "docker.io/library/app:1"), node(false, "other")]));
    }
}
