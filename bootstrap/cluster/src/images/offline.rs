//! What a run makes sure of when its hosts may be unable to pull anything.

use keelson_addons::Addon;
use keelson_core::{Code, Failure, Finding};
use keelson_images::same_image;
use keelson_spec::Role;

use super::record::Record;
use super::{for_node, members, target, targets};
use crate::api::{items, text};
use crate::{Machine, Site, all_ok, each};

/// Names every host that cannot run the bundles' images, and every image that nothing at hand has.
pub(crate) async fn check(site: &Site, addons: &[Addon]) -> Result<(), Failure> {
    let record = Record::of(site).await?;
    let lost = record.supply(site).await?.lost;
    if !lost.is_empty() {
        site.events.warn(
            Finding::warning(Code::ImageLost, "no host has these application images as they were loaded")
                .evidence(lost.join("\n"))
                .remedy("Run `keelson bundle load` with their bundle, or with --prune and a bundle of those still needed."),
        );
    }
    let has_bundle = site.images.given > 0;
    let has_way_out = |it: &Machine| it.facts.routes.iter().any(|route| route.destination.prefix_len() == 0);
    let pulls = !site.cluster.system_images.is_empty() || addons.iter().any(|it| !it.images().is_empty());
    if !has_bundle && (!pulls || members(site).any(has_way_out)) {
        return Ok(());
    }
    let system = &site.standing()?.images;
    let lacking = async |it: &Machine| {
        let names = for_node(&site.cluster, &it.node, system);
        site.images.library.missing(&target(it), &names, &record.digests).await
    };
    let lacking = all_ok(each(members(site).map(lacking)).await)?;
    let pulled = on_nodes(site).await;
    let names: Vec<_> = (addons.iter().flat_map(Addon::images))
        .filter(|name| !is_pulled(name, &pulled))
        .chain(lacking.into_iter().flat_map(|names| [names.docker, names.pods].concat()))
        .collect();
    let mut errors = Vec::new();
    match site.images.library.check_available(&names, &record.digests, &targets(site)).await {
        Ok(()) => {}
        // A host with no default route may still reach a registry on its own network.
        Err(absent) if !has_bundle || site.cluster.waived_checks.contains(absent.code.as_str()) => {
            site.events.warn(absent)
        }
        Err(absent) => errors.push(absent),
    }
    errors.extend(wrong_architectures(site));
    if errors.is_empty() { Ok(()) } else { Err(errors.into()) }
}

pub(super) fn wrong_architectures(site: &Site) -> Vec<Finding> {
    let check =
        |it: &Machine| site.images.library.check_architecture(it.name(), &it.host.engine().arch).err();
    let took_no_seed =
        site.missing_hosts().into_iter().filter(|finding| finding.code == Code::WrongArchitecture);
    members(site).filter_map(check).chain(took_no_seed).collect()
}

/// What a node's kubelet says that containerd has, from whatever source.
struct Pulled {
    holds_state: bool,
    runs_workloads: bool,
    names: Vec<String>,
}

/// One for each node of the file. Without an API nothing counts as pulled, which can only make the check stricter.
async fn on_nodes(site: &Site) -> Vec<Pulled> {
    let nodes = async { site.ready_api().await.ok()?.list("/api/v1/nodes").await.ok() };
    let nodes = nodes.await.unwrap_or_default();
    let mut pulled = Vec::new();
    for node in &site.cluster.nodes {
        let own = nodes.iter().filter(|it| text(&it["metadata"]["name"]) == node.name);
        let images = own.flat_map(|it| items(&it["status"]["images"]));
        pulled.push(Pulled {
            holds_state: site.machines.get(&node.name).is_some_and(|machine| machine.holds_state()),
            runs_workloads: node.has(Role::Worker),
            names: images
                .flat_map(|image| items(&image["names"]))
                .map(|name| text(name).to_owned())
                .collect(),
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
pub(crate) async fn await_applications(site: &Site, chosen: impl Fn(&str) -> bool) -> Vec<Finding> {
    let supply = async { Record::of(site).await?.supply(site).await };
    let names: Vec<_> = match supply.await {
        Ok(supply) => supply.at_hand.into_iter().filter(|name| chosen(name)).collect(),
        Err(finding) => return vec![finding],
    };
    if names.is_empty() {
        return Vec::new();
    }
    let imported =
        async |it: &Machine| keelson_airgap::await_kept(&target(it), &names, &site.events).await.err();
    each(members(site).map(imported)).await.into_iter().flatten().collect()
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
