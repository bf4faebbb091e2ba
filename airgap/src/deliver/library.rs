//! The images at hand, and getting each to a host from the first of its sources that can give it.

use std::collections::VecDeque;
use std::sync::Arc;

use keelson_core::{Code, Events, Finding, units};
use keelson_host::Host;
use keelson_images::{OWN_PREFIX, Platform, Reference};
use keelson_spec::Registry;
use tokio::sync::Semaphore;

use super::pull::Puller;
use super::relay::Relay;
use super::send::{Meter, Origin, Parcel, Unsent, send};
use super::source::{Need, Source, sources};
use super::stores::{Listing, Stores};
use super::{Delivered, Digests, Target, Wanted, lacking, read_index};
use crate::bundle::{Bundle, damaged};
use crate::engine::{self, Link, Reads};
use crate::image::{Image, distinct};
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
    relay: Relay,
    sending: Semaphore,
    seeding: Semaphore,
}

/// One image of a delivery.
struct Order<'a> {
    name: Reference,
    digest: Option<&'a str>,
    docker: bool,
    untried: VecDeque<Source>,
    /// Of the first source that failed.
    fault: Option<Finding>,
}

impl Library {
    /// Where several bundles have a name, the first counts.
    pub fn new(bundles: Vec<Bundle>, registries: &[Registry], events: &Events) -> Self {
        let (sending, seeding) = (Semaphore::new(HOSTS_AT_ONCE), Semaphore::new(SEEDS_AT_ONCE));
        let (puller, relay) = (Puller::new(registries, events), Relay::default());
        Self(Arc::new(Shelves { bundles, puller, relay, sending, seeding }))
    }

    pub fn bundles(&self) -> &[Bundle] {
        &self.0.bundles
    }

    /// Whether a bundle has it.
    pub fn has(&self, name: &str) -> bool {
        name.parse().is_ok_and(|name| self.find(&name).is_some())
    }

    /// That of the first bundle that has it.
    pub fn digest(&self, name: &str) -> Option<String> {
        self.find(&name.parse::<Reference>().ok()?).map(|(_, image)| image.entry.digest.to_string())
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
            Err(Finding::error(Code::WrongArchitecture, format!("the host is {own}, and the images are not"))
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
                None => Finding::error(Code::ImageDeliveryFailed, "Docker did not take the seed image")
                    .host(host.name())
                    .caused_by(&error)
                    .remedy(
                        "Check the free space under Docker's data directory, then run the command again.",
                    ),
            })
        };
        meter.watch("the seed image", image.size(), &events.on(host.name()), loading).await
    }

    /// Which of these the host lacks, or has in another version than a bundle or the record.
    pub async fn missing(
        &self,
        target: &Target<'_>,
        wanted: &Wanted,
        recorded: &Digests,
    ) -> Result<Wanted, Finding> {
        lacking(target, wanted, recorded, |name| self.find(name).map(|(_, image)| &image.entry)).await
    }

    /// Refuses, naming them all, images that no bundle, no host's store and no private registry may give.
    pub async fn check_available(
        &self,
        names: &[String],
        recorded: &Digests,
        hosts: &[Target<'_>],
    ) -> Result<(), Finding> {
        let mut lacking: Vec<_> =
            names.iter().filter(|name| !self.has(name) && !self.is_served(name)).cloned().collect();
        if lacking.is_empty() {
            return Ok(());
        }
        let stores = Stores::read(hosts).await;
        let is_stored = |name: Reference| {
            let need = Need { digest: known_digest(&name, recorded), ..Need::default() };
            !sources(need, &stores.claims(&name, None)).is_empty()
        };
        lacking.retain(|name| !name.parse::<Reference>().is_ok_and(is_stored));
        lacking.sort();
        lacking.dedup();
        if lacking.is_empty() { Ok(()) } else { Err(stores.unread.unwrap_or_else(|| absent(&lacking))) }
    }

    /// Takes every image but these out of the host's store. Its agent then unpins them.
    pub async fn prune(&self, target: &Target<'_>, keep: &[String], events: &Events) -> Result<(), Finding> {
        let _turn = self.0.sending.acquire().await;
        let sent = send(target, &[], Some(keep), &events.on(target.host.name())).await;
        sent.map(drop).map_err(|unsent| unsent.finding)
    }

    /// Gives the host these images, sending only the blobs that its store lacks or has damaged. What no bundle has
    /// is looked for on `peers`.
    pub async fn deliver(
        &self,
        target: &Target<'_>,
        wanted: &Wanted,
        recorded: &Digests,
        peers: &[Target<'_>],
        events: &Events,
    ) -> Result<Delivered, Finding> {
        if wanted.is_empty() {
            return Ok(Delivered::default());
        }
        let (receiver, events) = (target.host.name(), events.on(target.host.name()));
        let index = read_index(target.host, target.probe, target.data_dir).await?;

        let peers: Vec<_> = peers.iter().filter(|peer| peer.host.name() != receiver).copied().collect();
        let mut stores = Stores::read(&peers).await;
        stores.listings.push(Listing { host: *target, entries: index.by_name() });

        let mut names = Vec::new();
        for (texts, docker) in [(&wanted.docker, true), (&wanted.pods, false)] {
            for text in texts {
                names.push((parse_name(text)?, docker));
            }
        }
        let (mut orders, mut parcels) = (Vec::new(), Vec::new());
        for (name, docker) in &names {
            let need = Need {
                is_bundled: self.find(name).is_some(),
                digest: known_digest(name, recorded),
                is_published: !name.to_string().starts_with(OWN_PREFIX),
                for_docker: *docker,
            };
            let untried = sources(need, &stores.claims(name, Some(receiver))).into();
            let mut order =
                Order { name: name.clone(), digest: need.digest, docker: *docker, untried, fault: None };
            if let Some(parcel) = self.pack(&mut order, target, &stores, &events).await? {
                orders.push(order);
                parcels.push(parcel);
            }
        }

        if parcels.is_empty() {
            return Ok(Delivered::default());
        }
        let blobs = distinct(parcels.iter().flat_map(|parcel| parcel.image.blobs()));
        let place = Box::pin(self.0.relay.prefetch(target, &blobs, &events)).await;
        let _turn = self.0.sending.acquire().await;
        while !parcels.is_empty() {
            match send(target, &parcels, None, &events).await {
                Ok(delivered) => {
                    let (count, bytes) = (parcels.len(), units::bytes(delivered.bytes));
                    events.step(format!(
                        "has {count} image{} ({bytes} sent)",
                        if count == 1 { "" } else { "s" }
                    ));
                    let Delivered { blobs, bytes } = place.fetched;
                    place.confirm();
                    return Ok(Delivered {
                        blobs: delivered.blobs + blobs,
                        bytes: delivered.bytes.saturating_add(bytes),
                    });
                }
                Err(Unsent { finding, parcel: None }) => return Err(finding),
                Err(Unsent { finding, parcel: Some(position) }) => {
                    orders[position].note(finding, &events);
                    match self.pack(&mut orders[position], target, &stores, &events).await? {
                        Some(parcel) => parcels[position] = parcel,
                        None => {
                            orders.remove(position);
                            parcels.remove(position);
                        }
                    }
                }
            }
        }
        Ok(Delivered::default())
    }

    /// Takes the image from its next source that works. `None` if the host's Docker has pulled it.
    async fn pack<'a>(
        &self,
        order: &mut Order<'_>,
        target: &Target<'_>,
        stores: &Stores<'a>,
        events: &Events,
    ) -> Result<Option<Parcel<'a>>, Finding> {
        while let Some(source) = order.untried.pop_front() {
            let outcome = Box::pin(self.pack_from(source, order, target, stores, events)).await;
            match outcome {
                Ok(parcel) => return Ok(parcel),
                Err(finding) => order.note(finding, events),
            }
        }
        let fault = order.fault.take().or_else(|| stores.unread.clone());
        let finding = fault.unwrap_or_else(|| absent(&[order.name.to_string()]));
        Err(if finding.host.is_some() { finding } else { finding.host(target.host.name()) })
    }

    async fn pack_from<'a>(
        &self,
        source: Source,
        order: &Order<'_>,
        target: &Target<'_>,
        stores: &Stores<'a>,
        events: &Events,
    ) -> Result<Option<Parcel<'a>>, Finding> {
        let (name, docker) = (&order.name, order.docker);
        match source {
            Source::Bundle => {
                let (bundle, image) = self.find(name).ok_or_else(|| absent(&[name.to_string()]))?;
                let label = bundle.path().display().to_string();
                let origin = Origin::Local { files: bundle.files().clone(), label };
                Ok(Some(Parcel { image: image.clone(), origin, docker }))
            }
            Source::Store(position) => {
                let listing = &stores.listings[position];
                let image = listing.image(name, Platform::linux(&target.host.engine().arch)).await?;
                Ok(Some(Parcel { image, origin: listing.origin(), docker }))
            }
            Source::Engine => {
                self.0.puller.for_docker(target, name, order.digest, events).await.map(|()| None)
            }
            Source::Registry => {
                let (image, origin) =
                    self.0.puller.for_store(target.host, name, order.digest, events).await?;
                Ok(Some(Parcel { image, origin, docker }))
            }
        }
    }
}

impl Order<'_> {
    fn note(&mut self, fault: Finding, events: &Events) {
        if !self.untried.is_empty() {
            events.step(format!("trying another source for {}: {}", self.name, fault.message));
        }
        self.fault.get_or_insert(fault);
    }
}

fn known_digest<'a>(name: &'a Reference, recorded: &'a Digests) -> Option<&'a str> {
    name.digest().or_else(|| recorded.get(&name.canonical()).map(String::as_str))
}

fn absent(names: &[String]) -> Finding {
    let what = match names {
        [name] => format!("{name} is"),
        _ => format!("{} images are", names.len()),
    };
    Finding::error(Code::ImageAbsent, format!("{what} in no bundle and on no host"))
        .evidence(names.join("\n"))
        .remedy("Run `keelson bundle create` with this cluster file where the images can be had, and give the result to --bundle. If the hosts can pull them after all, list their registry in `private_registries`, or put `image-absent` in `waived_checks`.")
}
