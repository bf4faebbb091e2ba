//! Where each image comes from: a bundle, else a host's store, else a registry.

use std::sync::Arc;

use keelson_core::{Events, Finding, units};
use keelson_host::{Host, Probe};
use keelson_images::{OWN_PREFIX, Platform, Reference};
use keelson_spec::Registry;
use tokio::sync::Semaphore;

use super::pull::Puller;
use super::send::{Meter, Origin, Parcel, send};
use super::{Delivered, Target, Wanted, lacking, read_index};
use crate::bundle::{Bundle, damaged};
use crate::digest::{Digest, expect_digest};
use crate::engine::{self, Link, Reads};
use crate::image::Image;
use crate::oci::{Descriptor, Index, LARGEST_DOCUMENT};
use crate::parse_name;

/// Each holds a few megabytes, and the appliance's memory must not grow with the cluster.
const HOSTS_AT_ONCE: usize = 16;
/// A seed for Docker 20.10 is compressed anew for each host.
const SEEDS_AT_ONCE: usize = 6;

/// All the images at hand. Cheap to clone.
#[derive(Clone)]
pub struct Library(Arc<Shelves>);

struct Shelves {
    bundles: Vec<Bundle>,
    puller: Puller,
    sending: Semaphore,
    seeding: Semaphore,
}

impl Library {
    /// Where several bundles have a name, the first counts.
    pub fn new(bundles: Vec<Bundle>, registries: &[Registry]) -> Self {
        let (sending, seeding) = (Semaphore::new(HOSTS_AT_ONCE), Semaphore::new(SEEDS_AT_ONCE));
        Self(Arc::new(Shelves { bundles, puller: Puller::new(registries), sending, seeding }))
    }

    pub fn bundles(&self) -> &[Bundle] {
        &self.0.bundles
    }

    /// Whether a bundle has it.
    pub fn has(&self, name: &str) -> bool {
        name.parse().is_ok_and(|name| self.find(&name).is_some())
    }

    /// Whether one of `private_registries` can be asked for it.
    pub fn is_served(&self, name: &str) -> bool {
        name.parse().is_ok_and(|name| self.0.puller.is_private(&name))
    }

    fn find(&self, name: &Reference) -> Option<(&Bundle, &Image)> {
        self.0.bundles.iter().find_map(|bundle| Some((bundle, bundle.image(name)?)))
    }

    /// Refuses a host that cannot run the bundles' images. `architecture` is Go's name or the kernel's.
    pub fn check_architecture(&self, host: &str, architecture: &str) -> Result<(), Finding> {
        let own = Platform::linux(architecture);
        let foreign =
            |bundle: &&Bundle| !["", own.architecture.as_str()].contains(&bundle.architecture().as_str());
        self.0.bundles.iter().find(foreign).map_or(Ok(()), |bundle| {
            Err(Finding::error("wrong-architecture", format!("the host is {own}, and the images are not"))
                .host(host)
                .evidence(format!("{} is for linux/{}", bundle.path().display(), bundle.architecture()))
                .remedy(format!(
                    "Use an appliance and a bundle for {own}, or take the host out of the file."
                )))
        })
    }

    /// Makes sure that Docker has the seed image, which probes and deliveries run in.
    pub async fn seed(&self, host: &Host, name: &str, events: &Events) -> Result<(), Finding> {
        let reference = parse_name(name)?;
        let found = engine::inspect(host.docker(), name).await;
        if found.map_err(|error| host.error("look for the seed image", &error))?.is_some() {
            return Ok(());
        }
        let (bundle, image) =
            self.find(&reference).ok_or_else(|| absent(&[name.to_owned()]).host(host.name()))?;
        self.check_architecture(host.name(), &host.engine().arch)?;
        let _turn = self.0.seeding.acquire().await;
        let (docker, meter) = (host.docker_for_first_upload().await?, Meter::default());
        let link = if host.is_local() { Link::Socket } else { Link::Network };
        let loading = async {
            let (images, reads) = (std::slice::from_ref(image), Reads::of(host.engine()));
            let loaded = engine::load(&docker, bundle.files(), images, reads, link, &meter.sent).await;
            loaded.map_err(|error| match image.blobs().find_map(|blob| bundle.files().check(blob).err()) {
                Some(error) => damaged(bundle.path(), name, &error),
                None => Finding::error("image-delivery-failed", "Docker did not take the seed image")
                    .host(host.name())
                    .caused_by(&error)
                    .remedy(
                        "Check the free space under Docker's data directory, then run the command again.",
                    ),
            })
        };
        meter.watch("the seed image", image.size(), &events.on(host.name()), loading).await
    }

    /// Which of these the host lacks, or has in another version than a bundle.
    pub async fn missing(
        &self,
        host: &Host,
        probe: &Probe,
        data_dir: &str,
        wanted: &Wanted,
    ) -> Result<Wanted, Finding> {
        lacking(host, probe, data_dir, wanted, |name| self.find(name).map(|(_, image)| &image.entry)).await
    }

    /// Refuses, naming them all, images that are in no bundle, in no host's store and in no private registry.
    pub async fn check_available(&self, names: &[String], hosts: &[Target<'_>]) -> Result<(), Finding> {
        let mut lacking: Vec<_> =
            names.iter().filter(|name| !self.has(name) && !self.is_served(name)).cloned().collect();
        for host in hosts {
            if lacking.is_empty() {
                break;
            }
            let index = read_index(host.host, host.probe, host.data_dir).await?;
            lacking.retain(|name| !name.parse().is_ok_and(|name| index.entry(&name).is_some()));
        }
        lacking.sort();
        lacking.dedup();
        if lacking.is_empty() { Ok(()) } else { Err(absent(&lacking)) }
    }

    /// Takes every image but these out of the host's store. Its agent then unpins them.
    pub async fn prune(&self, target: &Target<'_>, keep: &[String], events: &Events) -> Result<(), Finding> {
        let _turn = self.0.sending.acquire().await;
        send(target, &[], Some(keep), &events.on(target.host.name())).await.map(drop)
    }

    /// Gives the host these images, sending only the blobs that its store lacks or has damaged.
    pub async fn deliver(
        &self,
        target: &Target<'_>,
        wanted: &Wanted,
        peers: &[Target<'_>],
        events: &Events,
    ) -> Result<Delivered, Finding> {
        let events = events.on(target.host.name());
        let mut stores = None;
        let mut parcels = Vec::new();
        for (names, docker) in [(&wanted.docker, true), (&wanted.pods, false)] {
            for name in names {
                let name = parse_name(name)?;
                if let Some((bundle, image)) = self.find(&name) {
                    let label = bundle.path().display().to_string();
                    let origin = Origin::Local { files: bundle.files().clone(), label };
                    parcels.push(Parcel { image: image.clone(), origin, docker });
                    continue;
                }
                if stores.is_none() {
                    stores = Some(read_stores(target, peers).await);
                }
                match from_stores(&name, stores.as_deref().unwrap_or_default()).await {
                    Some((image, origin)) => parcels.push(Parcel { image, origin, docker }),
                    None if name.to_string().starts_with(OWN_PREFIX) => {
                        return Err(absent(&[name.to_string()]).host(target.host.name()));
                    }
                    None if docker => self.0.puller.for_docker(target, &name, &events).await?,
                    None => {
                        let (image, origin) = self.0.puller.for_pods(target.host, &name, &events).await?;
                        parcels.push(Parcel { image, origin, docker });
                    }
                }
            }
        }
        if parcels.is_empty() {
            return Ok(Delivered::default());
        }
        let _turn = self.0.sending.acquire().await;
        let delivered = send(target, &parcels, None, &events).await?;
        let count = parcels.len();
        events.step(format!(
            "has {count} image{} ({} sent)",
            if count == 1 { "" } else { "s" },
            units::bytes(delivered.bytes)
        ));
        Ok(delivered)
    }
}

/// The host's own store comes last: what it has intact is not sent anyway, and what it has damaged a peer can mend.
async fn read_stores<'a>(target: &Target<'a>, peers: &[Target<'a>]) -> Vec<(Target<'a>, Index)> {
    let mut hosts: Vec<_> =
        peers.iter().filter(|peer| peer.host.name() != target.host.name()).copied().collect();
    hosts.push(*target);
    let mut reads = Vec::new();
    for host in hosts {
        reads.push(async move { Some((host, read_index(host.host, host.probe, host.data_dir).await.ok()?)) });
    }
    futures::future::join_all(reads).await.into_iter().flatten().collect()
}

async fn from_stores<'a>(name: &Reference, stores: &[(Target<'a>, Index)]) -> Option<(Image, Origin<'a>)> {
    for (host, index) in stores {
        let origin = Origin::Peer(*host);
        if let Some(entry) = index.entry(name)
            && let Some(image) = read_image(&origin, entry).await
        {
            return Some((image, origin));
        }
    }
    None
}

async fn read_image(origin: &Origin<'_>, entry: &Descriptor) -> Option<Image> {
    let manifest = Image::manifest_of(entry, &read_document(origin, entry).await?).ok()?;
    let bytes = read_document(origin, &manifest).await?;
    Image::new(entry, manifest, &bytes).ok()
}

async fn read_document(origin: &Origin<'_>, blob: &Descriptor) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    while (bytes.len() as u64) < blob.size.min(LARGEST_DOCUMENT) {
        bytes.extend(origin.read(blob, bytes.len() as u64).await.ok()?);
    }
    expect_digest(&blob.digest, &Digest::of(&bytes)).ok().map(|()| bytes)
}

fn absent(names: &[String]) -> Finding {
    let what = match names {
        [name] => format!("{name} is"),
        _ => format!("{} images are", names.len()),
    };
    Finding::error("image-absent", format!("{what} in no bundle and on no host"))
        .evidence(names.join("\n"))
        .remedy("Run `keelson bundle create` with this cluster file where the images can be had, and give the result to --bundle.")
}
