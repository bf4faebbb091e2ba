//! Which images a run has at hand, and getting them to the hosts.

use std::collections::BTreeMap;

use bollard::query_parameters::ListImagesOptions;
use keelson_airgap::{Bundle, Library, Target};
use keelson_core::{Events, Finding};
use keelson_host::Host;
use keelson_images::{Role, SystemImages};
use keelson_plan::{Wanted, WantedNode};
use keelson_spec::Registry;

use crate::{Machine, Site};

pub(crate) struct Images {
    library: Library,
    /// The appliance's own if there is one, since its probe speaks this binary's protocol.
    seed: Option<String>,
}

impl Images {
    /// `bundles` are preferred to the appliance's own.
    pub fn new(mut bundles: Vec<Bundle>, registries: &[Registry]) -> Result<Self, Finding> {
        bundles.extend(Bundle::own()?);
        let seed = bundles.iter().rev().find_map(|bundle| bundle.system_images()?.names.remove(&Role::Seed));
        Ok(Self { library: Library::new(bundles, registries), seed })
    }

    pub fn system_images(&self) -> Vec<SystemImages> {
        self.library.bundles().iter().filter_map(Bundle::system_images).collect()
    }

    /// Addon manifests that the bundles carry, by URL.
    pub fn manifests(&self) -> BTreeMap<String, Vec<u8>> {
        self.library.bundles().iter().rev().flat_map(Bundle::manifests).collect()
    }

    /// Makes sure that the host has an image to run a probe in, and names it.
    pub async fn seed(&self, host: &Host, events: &Events) -> Result<String, Finding> {
        if let Some(seed) = &self.seed {
            self.library.seed(host, seed, events).await?;
            return Ok(seed.clone());
        }
        let listed = host.docker().list_images(None::<ListImagesOptions>).await;
        let mut images = listed.map_err(|error| host.error("list images", &error))?;
        images.sort_by_key(|image| std::cmp::Reverse(image.created));
        let mut tags = images.into_iter().flat_map(|image| image.repo_tags);
        tags.find(|tag| tag.starts_with("localhost/keelson/seed:")).ok_or_else(|| {
            Finding::error("no-bundle", "this binary carries no images, and the host has none of keelson's")
                .host(host.name())
                .evidence("Docker lists no localhost/keelson/seed image")
                .remedy("Run the keelson image instead, or give --bundle FILE.")
        })
    }

    pub async fn missing(&self, machine: &Machine, node: &WantedNode) -> Result<Vec<String>, Finding> {
        let missing = self
            .library
            .missing(&machine.host, &machine.probe, &machine.data_dir, &self.wanted(node))
            .await?;
        Ok([missing.docker, missing.pods].concat())
    }

    pub async fn deliver(&self, site: &Site, name: &str, wanted: &Wanted) -> Result<(), Finding> {
        let Some(node) = wanted.nodes.get(name) else { return Ok(()) };
        let machine = site.machine(name)?;
        let missing = self
            .library
            .missing(&machine.host, &machine.probe, &machine.data_dir, &self.wanted(node))
            .await?;
        let peers: Vec<_> = site.machines.values().filter(|peer| peer.name() != name).map(target).collect();
        self.library.deliver(&target(machine), &missing, &peers, &site.events).await.map(drop)
    }

    fn wanted(&self, node: &WantedNode) -> keelson_airgap::Wanted {
        let others = self.library.bundles().iter().flat_map(Bundle::other_images);
        keelson_airgap::Wanted {
            docker: node.docker_images(),
            pods: node.pod_images.iter().cloned().chain(others).collect(),
        }
    }
}

fn target(machine: &Machine) -> Target<'_> {
    Target {
        host: &machine.host,
        probe: &machine.probe,
        data_dir: &machine.data_dir,
        docker_socket: &machine.node.docker_socket,
        seed: &machine.seed,
    }
}
