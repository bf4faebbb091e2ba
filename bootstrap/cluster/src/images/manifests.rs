//! Addon manifests that came in a bundle. The state's hosts keep them, so that `up` works when the bundle is gone.

use std::collections::BTreeMap;

use keelson_airgap::{Bundle, Digest};
use keelson_core::Finding;
use keelson_plan::state::holds_state;

use super::members;
use crate::{Machine, Site};

/// They may hold Secrets and are applied as an administrator, so no worker keeps or gives them.
pub(super) const DIRECTORY: &str = "state/addon-manifests";

fn path(machine: &Machine, url: &str) -> String {
    machine.path(&format!("{DIRECTORY}/{}", Digest::of(url.as_bytes()).hex()))
}

fn holders(site: &Site) -> impl Iterator<Item = &Machine> {
    members(site).filter(|machine| holds_state(&machine.node.roles))
}

/// The file's URLs that need not be downloaded: from the bundles, else as an earlier bundle had them.
pub(crate) async fn manifests(site: &Site) -> BTreeMap<String, Vec<u8>> {
    let bundled: BTreeMap<_, _> =
        site.images.library.bundles().iter().rev().flat_map(Bundle::manifests).collect();
    let mut found = BTreeMap::new();
    for url in keelson_addons::urls(&site.cluster) {
        found.extend(
            bundled.get(&keelson_addons::bundle_key(url)).map(|bytes| (url.to_owned(), bytes.clone())),
        );
        for machine in holders(site) {
            if found.contains_key(url) {
                break;
            }
            let kept = machine.probe.read(&path(machine, url)).await.ok().flatten();
            found.extend(kept.map(|bytes| (url.to_owned(), bytes)));
        }
    }
    found
}

/// Returns what went wrong.
pub(crate) async fn keep_manifests(site: &Site) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (url, bytes) in manifests(site).await {
        for machine in holders(site) {
            let path = path(machine, &url);
            if machine.probe.read(&path).await.ok().flatten().as_ref() != Some(&bytes) {
                findings.extend(machine.probe.write(&path, &bytes).await.err());
            }
        }
    }
    findings
}
