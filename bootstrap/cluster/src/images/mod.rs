//! Which images a run has at hand, and getting them to the hosts.

mod load;
mod manifests;
mod offline;
mod record;

use bollard::query_parameters::ListImagesOptions;
use keelson_airgap::{Bundle, Library, Target, Wanted as Names};
use keelson_core::{Code, Events, Finding};
use keelson_host::Host;
use keelson_images::{Role, SystemImages};
use keelson_plan::{Component, State};
use keelson_spec::{Cluster, Node, Registry};
use tokio::sync::OnceCell;

pub use self::load::{Loaded, load};
pub(crate) use self::manifests::{keep_manifests, manifests};
pub(crate) use self::offline::{await_applications, check};
pub(crate) use self::record::next_record;
use self::record::{HostStore, Record};
use crate::{Fleet, Machine};

const SEED: &str = "localhost/keelson/seed:";

pub(crate) struct Images {
    library: Library,
    /// The appliance's own if there is one, since its probe speaks this binary's protocol.
    seed: Option<String>,
    /// How many of the library's bundles the operator gave. They come first.
    given: usize,
    /// As they were before this run sent anything.
    stores: OnceCell<Vec<HostStore>>,
}

impl Images {
    /// `bundles` are preferred to the appliance's own.
    pub fn new(mut bundles: Vec<Bundle>, registries: &[Registry], events: &Events) -> Result<Self, Finding> {
        let given = bundles.len();
        bundles.extend(Bundle::own()?);
        let seed = bundles.iter().rev().find_map(|bundle| bundle.system_images()?.names.remove(&Role::Seed));
        Ok(Self { library: Library::new(bundles, registries, events), seed, given, stores: OnceCell::new() })
    }

    /// The preferred first. Only a bundle that was given takes a cluster off another publisher's images.
    pub fn system_images(&self, running: Option<&SystemImages>) -> Vec<SystemImages> {
        let offer = |(position, bundle): (usize, &Bundle)| match running.filter(|_| position >= self.given) {
            Some(running) => Some(bundle.system_images()?.keeping_foreign(running)),
            None => bundle.system_images(),
        };
        self.library.bundles().iter().enumerate().filter_map(offer).collect()
    }

    fn bundled_applications(&self) -> Vec<String> {
        self.library.bundles().iter().flat_map(Bundle::other_images).collect()
    }

    /// Makes sure that the host has an image to run a probe in, and names it.
    pub async fn seed(&self, host: &Host, events: &Events) -> Result<String, Finding> {
        if let Some(seed) = &self.seed {
            self.library.seed(host, seed, events).await?;
            return Ok(seed.clone());
        }
        let listed = host.docker().list_images(None::<ListImagesOptions>).await;
        let images = listed.map_err(|error| host.error("list images", &error))?;
        choose_seed(images.into_iter().flat_map(|image| image.repo_tags)).ok_or_else(|| {
            Finding::error(
                Code::NoBundle,
                "this binary carries no images, and the host has none of keelson's",
            )
            .host(host.name())
            .evidence("Docker lists no localhost/keelson/seed image")
            .remedy("Run the keelson image instead, or give --bundle FILE.")
        })
    }
}

pub(crate) async fn missing(fleet: &Fleet, state: &State, machine: &Machine) -> Result<Vec<String>, Finding> {
    let missing = lacking(fleet, state, machine, &Record::of(fleet, Some(state)).await?).await?;
    Ok([missing.docker, missing.pods].concat())
}

pub(crate) async fn deliver(fleet: &Fleet, state: &State, machine: &Machine) -> Result<(), Finding> {
    let record = Record::of(fleet, Some(state)).await?;
    let missing = lacking(fleet, state, machine, &record).await?;
    let unbundled =
        missing.docker.iter().chain(&missing.pods).filter(|name| !fleet.hosts.images.library.has(name));
    let likely: Vec<_> =
        record.likely_sources(fleet, unbundled).await.into_iter().map(|it| target(fleet, it)).collect();
    let (own, library) = (target(fleet, machine), &fleet.hosts.images.library);
    let from = async |peers: &[Target]| {
        Box::pin(library.deliver(&own, &missing, &record.digests, peers, &fleet.events)).await
    };
    let has_other_sources = !likely.is_empty() && likely.len() < fleet.machines.len();
    match from(&likely).await {
        Err(fault) if fault.code == Code::ImageSourceDamaged && has_other_sources => {
            from(&targets(fleet)).await
        }
        outcome => outcome,
    }
    .map(drop)
}

async fn lacking(fleet: &Fleet, state: &State, machine: &Machine, record: &Record) -> Result<Names, Finding> {
    let mut names = for_node(&fleet.cluster, &machine.node, &state.images);
    names.pods.extend(record.supply(fleet).await?.at_hand);
    fleet.hosts.images.library.missing(&target(fleet, machine), &names, &record.digests).await
}

/// Among a host's images. One of this release speaks this binary's protocol for certain.
fn choose_seed(tags: impl Iterator<Item = String>) -> Option<String> {
    let own = format!("{SEED}{}-", env!("CARGO_PKG_VERSION"));
    tags.filter(|tag| tag.starts_with(SEED)).max_by_key(|tag| tag.starts_with(&own))
}

/// The system images of a node's roles. Unlike a plan, this needs no state.
fn for_node(cluster: &Cluster, node: &Node, system: &SystemImages) -> Names {
    let components = Component::run_on(cluster, node);
    let is_needed = |role| match role {
        Role::Pause | Role::Agent => true,
        Role::CoreDns => cluster.dns.built_in,
        // Its selector may match labels that the file does not give.
        Role::Traefik => cluster.ingress.is_some() && node.has(keelson_spec::Role::Worker),
        _ => components.iter().any(|component| component.image() == role),
    };
    let mut names = Names::default();
    for (role, name) in system.clone().overridden(&cluster.system_images).names {
        if is_needed(role) {
            if role.runs_in_pods() { &mut names.pods } else { &mut names.docker }.push(name);
        }
    }
    names.docker.sort();
    names.docker.dedup();
    names
}

fn targets(fleet: &Fleet) -> Vec<Target<'_>> {
    fleet.machines.values().map(|machine| target(fleet, machine)).collect()
}

fn target<'a>(fleet: &Fleet, machine: &'a Machine) -> Target<'a> {
    Target {
        host: &machine.host.connection,
        probe: &machine.host.probe,
        address: fleet.addresses.get(machine.name()).copied(),
        data_dir: &machine.data_dir,
        docker_socket: &machine.node.docker_socket,
        holds_state: machine.holds_state(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seed_of_this_release_is_preferred_to_any_other() {
        let choose = |tags: &[&String]| choose_seed(tags.iter().map(|tag| (*tag).clone()));
        let [own, other] =
            [env!("CARGO_PKG_VERSION"), "99.0.0"].map(|version| format!("{SEED}{version}-abc"));
        let node = "localhost/keelson/node:1".to_owned();
        assert_eq!(choose(&[&other, &own, &other, &node]), Some(own));
        assert_eq!((choose(&[&node, &other]), choose(&[&node])), (Some(other), None));
    }
}
