//! The addons that a cluster should have: its DNS, and the user's.

use std::path::Path;

use keelson_addons::{Addon, Gate, Options};
use keelson_core::{Failure, Finding};

use crate::Site;
use crate::api::is_ready;

/// The user's addons, read and checked before anything changes.
pub async fn load(site: &Site) -> Result<Vec<Addon>, Failure> {
    let directory =
        site.path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    keelson_addons::load(&site.cluster, directory, &site.images.manifests()).await.map_err(Failure::bad_input)
}

/// All of them. `dns_image` is what CoreDNS runs.
pub async fn with_built_in(site: &Site, dns_image: &str, own: &[Addon]) -> Vec<Addon> {
    let wanted = site.cluster.dns.built_in && expects_network(site, own).await;
    let has_upstream = site.machines.values().all(|machine| machine.traits().resolver.has_upstream());
    let dns = wanted.then(|| keelson_addons::coredns(&site.cluster, dns_image, has_upstream));
    dns.into_iter().chain(own.iter().cloned()).collect()
}

/// False when the file leaves the pod network to the user, who has not brought one yet.
pub(crate) async fn expects_network(site: &Site, own: &[Addon]) -> bool {
    let some_node_is_ready =
        async { Some(site.ready_api().await.ok()?.list("/api/v1/nodes").await.ok()?.iter().any(is_ready)) };
    site.cluster.network.built_in.is_some() || !own.is_empty() || some_node_is_ready.await == Some(true)
}

pub fn options(site: &Site) -> Options {
    let enforcing = site.machines.values().filter(|machine| machine.facts.selinux_enforcing);
    Options {
        pace: site.pace.clone(),
        floor: site.cluster.addons.floor,
        selinux_enforcing: enforcing.map(|machine| machine.name().to_owned()).collect(),
        ..Options::default()
    }
}

pub(crate) async fn apply(
    site: &Site,
    addons: &[Addon],
    consent: bool,
    joined: &Gate,
) -> Result<(), Failure> {
    let options = Options { consent, joined: joined.clone(), ..options(site) };
    keelson_addons::apply(&site.kube_client().await?, addons, &options, &site.events).await
}

pub(crate) fn pending_note() -> Finding {
    Finding::warning("addons-pending", "the cluster itself is up; its addons are not finished")
        .evidence("etcd, the API and the nodes' components started, and the kubeconfig is written")
        .remedy("Mend the cause above. The next `keelson up` goes on from here.")
}
