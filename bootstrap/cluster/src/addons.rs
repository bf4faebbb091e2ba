//! The addons that a cluster should have: its DNS, its ingress controller, and the user's.

use std::time::Duration;

use keelson_addons::{Addon, Options, Sources};
use keelson_core::{Failure, Finding};
use keelson_plan::State;
use keelson_plan::goals::AddonScope;
use tokio::time::{sleep, timeout};

use crate::Fleet;
use crate::health::nodes::is_ready;
use crate::hosts::Api;

/// An etcd that needs longer is measured as the addons go.
const FIRST_SAMPLE: Duration = Duration::from_secs(3);

/// The user's addons within this scope. They are read and checked once.
pub(crate) async fn own(fleet: &Fleet, scope: AddonScope) -> Result<&[Addon], Failure> {
    let load = async || {
        let directory = crate::files::directory_of(&fleet.hosts.path);
        let (fetched, kubernetes) = (crate::images::manifests(fleet).await?, fleet.next_kubernetes());
        let sources = Sources { fetched, kubernetes, ..Sources::new(&fleet.cluster, directory) };
        let addons = keelson_addons::load(&sources).await.map_err(Failure::bad_input)?;
        addons.iter().flat_map(Addon::warnings).for_each(|warning| fleet.events.warn(warning.clone()));
        Ok::<_, Failure>(addons)
    };
    match scope {
        AddonScope::All => Ok(fleet.hosts.addons.get_or_try_init(|| Box::pin(load())).await?),
        AddonScope::BuiltIn => Ok(&[]),
    }
}

/// All within this scope, DNS first.
pub async fn wanted(fleet: &Fleet, state: &State, scope: AddonScope) -> Result<Vec<Addon>, Failure> {
    let (own, image) = (own(fleet, scope).await?, keelson_plan::dns_image(&fleet.cluster, state)?);
    let has_upstream = fleet.machines.values().all(|machine| machine.traits().resolver.has_upstream());
    let has_built_in = fleet.cluster.dns.built_in || fleet.cluster.ingress.is_some();
    let mut built_in = Vec::new();
    if has_built_in && expects_network(fleet, own).await? {
        built_in.extend(
            fleet.cluster.dns.built_in.then(|| keelson_addons::coredns(&fleet.cluster, &image, has_upstream)),
        );
        built_in.extend(Box::pin(crate::ingress::addon(fleet, state, own)).await?);
    }
    Ok([&built_in, own].concat())
}

/// False when the file leaves the pod network to the user, who has not brought one yet. Only the API can say so.
pub(crate) async fn expects_network(fleet: &Fleet, own: &[Addon]) -> Result<bool, Finding> {
    if fleet.cluster.network.built_in.is_some() || !own.is_empty() {
        return Ok(true);
    }
    let api = fleet.await_api().await?;
    // DNS that is installed stays, even while every node is down.
    let recorded = keelson_addons::list(&api.client, &[]).await?;
    let has_dns = recorded.iter().any(|addon| addon.name == "coredns" && addon.timing.is_some());
    let nodes = api.nodes().await.map_err(|error| error.finding("list the Nodes"))?;
    Ok(has_dns || nodes.iter().any(is_ready))
}

pub fn options(fleet: &Fleet) -> Options {
    Options {
        pace: fleet.pace.clone(),
        floor: fleet.cluster.addons.floor,
        selinux: crate::selinux::enforcing(fleet),
        ..Options::default()
    }
}

/// Call it while [`Fleet::measuring`].
pub async fn apply(fleet: &Fleet, state: &State, addons: &[Addon], options: Options) -> Result<(), Failure> {
    // On a standing cluster this is the first step, and a deadline should say what it rests on.
    let measured = async {
        while fleet.pace.get().commit.is_zero() && options.joined.is_open() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    let used: Vec<_> = addons.iter().flat_map(Addon::images).collect();
    let is_used = |name: &str| used.iter().any(|image| keelson_images::same_image(&image.name, name));
    let imported = crate::images::await_applications(fleet, state, is_used);
    let (api, _, late) = tokio::join!(fleet.await_api(), timeout(FIRST_SAMPLE, measured), imported);
    // One node's trouble does not hold the addons back.
    late.into_iter().for_each(|finding| fleet.events.warn(finding));
    let api = api?;
    Box::pin(crate::ingress::check_nothing_is_exposed(fleet, addons)).await?;
    let options = Options { kubeconfig: api.kubeconfig.clone(), ..options };
    keelson_addons::apply(&api.client, addons, &options, &fleet.events).await
}
