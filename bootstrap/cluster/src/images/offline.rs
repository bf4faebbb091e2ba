//! What a run makes sure of when its hosts may be unable to pull anything.

use keelson_addons::Addon;
use keelson_core::{Failure, Finding};
use keelson_images::same_image;

use super::{for_node, members, target, targets};
use crate::api::{items, text};
use crate::{Machine, Site, all_ok, each};

/// Names every host that cannot run the bundles' images, and every image that nothing at hand has.
pub(crate) async fn check(site: &Site, addons: &[Addon]) -> Result<(), Failure> {
    let has_bundle = site.images.given > 0;
    let has_way_out = |it: &Machine| it.facts.routes.iter().any(|route| route.destination.prefix_len() == 0);
    let pulls = !site.cluster.system_images.is_empty() || addons.iter().any(|it| !it.images().is_empty());
    if !has_bundle && (!pulls || members(site).any(has_way_out)) {
        return Ok(());
    }
    let system = &site.standing()?.images;
    let lacking =
        async |it: &Machine| site.images.lacking(it, &for_node(&site.cluster, &it.node, system)).await;
    let lacking = all_ok(each(members(site).map(lacking)).await)?;
    let pulled = on_nodes(site).await;
    let names: Vec<_> = (addons.iter().flat_map(Addon::images))
        .filter(|name| !pulled.iter().any(|other| same_image(name, other)))
        .chain(lacking.into_iter().flat_map(|names| [names.docker, names.pods].concat()))
        .collect();
    let mut errors = Vec::new();
    match site.images.library.check_available(&names, &targets(site)).await {
        Ok(()) => {}
        // A host with no default route may still reach a registry on its own network.
        Err(absent) if !has_bundle || site.cluster.waived_checks.contains(absent.code) => {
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
        site.missing_hosts().into_iter().filter(|finding| finding.code == "wrong-architecture");
    members(site).filter_map(check).chain(took_no_seed).collect()
}

/// What the kubelets say that containerd has, from whatever source.
async fn on_nodes(site: &Site) -> Vec<String> {
    let nodes = async { site.ready_api().await.ok()?.list("/api/v1/nodes").await.ok() };
    let nodes = nodes.await.unwrap_or_default();
    let images = nodes.iter().flat_map(|node| items(&node["status"]["images"]));
    images.flat_map(|image| items(&image["names"])).map(|name| text(name).to_owned()).collect()
}

/// Waits until every node's containerd has the chosen application images. Returns why some have not.
pub(crate) async fn await_applications(site: &Site, chosen: impl Fn(&str) -> bool) -> Vec<Finding> {
    let names: Vec<_> = match site.images.applications(site).await {
        Ok(names) => names.iter().filter(|name| chosen(name)).cloned().collect(),
        Err(finding) => return vec![finding],
    };
    if names.is_empty() {
        return Vec::new();
    }
    let imported =
        async |it: &Machine| keelson_airgap::await_kept(&target(it), &names, &site.events).await.err();
    each(members(site).map(imported)).await.into_iter().flatten().collect()
}
