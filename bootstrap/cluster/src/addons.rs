//! The addons that a cluster should have: its DNS, and the user's.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use keelson_addons::{Addon, Options};
use keelson_core::{Code, Failure, Finding};
use keelson_plan::Wanted;
use tokio::time::{sleep, timeout};

use crate::Site;
use crate::api::is_ready;

/// An etcd that needs longer is measured as the addons go.
const FIRST_SAMPLE: Duration = Duration::from_secs(3);

/// The user's addons, read and checked before anything changes.
pub async fn load(site: &Site) -> Result<Vec<Addon>, Failure> {
    let directory =
        site.path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    keelson_addons::load(&site.cluster, directory, &crate::images::manifests(site).await?)
        .await
        .map_err(Failure::bad_input)
}

/// Every addon of a standing cluster.
pub async fn wanted(site: &Site) -> Result<Vec<Addon>, Failure> {
    let own = load(site).await?;
    let dns_image = Wanted::render(&site.cluster, site.standing()?, &BTreeMap::new())?.dns_image;
    site.kube_client().await?;
    let has_network = expects_network(site, &own).await?;
    Ok(with_built_in(site, &dns_image, &own, has_network))
}

/// All of them. `dns_image` is what CoreDNS runs.
pub(crate) fn with_built_in(site: &Site, dns_image: &str, own: &[Addon], has_network: bool) -> Vec<Addon> {
    let has_upstream = site.machines.values().all(|machine| machine.traits().resolver.has_upstream());
    let dns = (site.cluster.dns.built_in && has_network)
        .then(|| keelson_addons::coredns(&site.cluster, dns_image, has_upstream));
    dns.into_iter().chain(own.iter().cloned()).collect()
}

/// Whether the file itself brings a pod network, or addons of which one may be that.
pub(crate) fn file_brings_network(site: &Site, own: &[Addon]) -> bool {
    site.cluster.network.built_in.is_some() || !own.is_empty()
}

/// False when the file leaves the pod network to the user, who has not brought one yet. Only the API can say so.
pub(crate) async fn expects_network(site: &Site, own: &[Addon]) -> Result<bool, Finding> {
    if file_brings_network(site, own) {
        return Ok(true);
    }
    let api = site.api().await?;
    // DNS that is installed stays, even while every node is down.
    let recorded = keelson_addons::list(&api.client, &[]).await?;
    let has_dns = recorded.iter().any(|addon| addon.name == "coredns" && addon.timing.is_some());
    let nodes = api.list("/api/v1/nodes").await.map_err(|error| error.finding("list the Nodes"))?;
    Ok(has_dns || nodes.iter().any(is_ready))
}

pub fn options(site: &Site) -> Options {
    Options {
        pace: site.pace.clone(),
        floor: site.cluster.addons.floor,
        selinux: crate::selinux::enforcing(site),
        ..Options::default()
    }
}

/// Call it while [`Site::measuring`].
pub async fn apply(site: &Site, addons: &[Addon], options: Options) -> Result<(), Failure> {
    // On a standing cluster this is the first step, and a deadline should say what it rests on.
    let measured = async {
        while site.pace.get().commit.is_zero() && options.joined.is_open() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    let used: Vec<_> = addons.iter().flat_map(Addon::images).collect();
    let is_used = |name: &str| used.iter().any(|image| keelson_images::same_image(image, name));
    let imported = crate::images::await_applications(site, is_used);
    let (client, _, late) = tokio::join!(site.kube_client(), timeout(FIRST_SAMPLE, measured), imported);
    // One node's trouble does not hold the addons back.
    late.into_iter().for_each(|finding| site.events.warn(finding));
    keelson_addons::apply(&client?, addons, &options, &site.events).await
}

pub(crate) fn pending_note() -> Finding {
    Finding::warning(Code::AddonsPending, "the cluster itself is up; its addons are not finished")
        .evidence("etcd, the API and the nodes' components started, and the kubeconfig is written")
        .remedy("Mend the cause above. The next `keelson up` goes on from here.")
}
