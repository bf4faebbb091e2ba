//! From bundles, peers and registries to a host's store, and from there to its Docker.
//!
//! The host's probe receives the blobs. The agent feeds containerd from the same store.

mod kept;
mod library;
mod pull;
mod receive;
mod relay;
mod send;
mod source;
mod stores;
mod wire;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use keelson_core::{Code, Finding};
use keelson_host::{Host, Probe};
use keelson_images::{Reference, engine_name};
use serde::Serialize;

pub use self::kept::{KEPT_REPORT, Kept, KeptReport, await_kept};
pub use self::library::Library;
pub use self::receive::receive;
pub use self::relay::{fetch_blobs, offer_blobs};
use crate::oci::{Descriptor, Index};
use crate::{engine, parse_name, store};

/// The `sha256:…` digest that each image must have, by its canonical name.
pub type Digests = BTreeMap<String, String>;

/// Image names, by the engine that runs them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Wanted {
    pub docker: Vec<String>,
    pub pods: Vec<String>,
}

impl Wanted {
    pub fn is_empty(&self) -> bool {
        self.docker.is_empty() && self.pods.is_empty()
    }
}

/// A host that takes images, or has some to give.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub host: &'a Host,
    pub probe: &'a Probe,
    /// Where the other hosts reach it.
    pub address: Option<Ipv4Addr>,
    pub data_dir: &'a str,
    /// As the host itself sees it.
    pub docker_socket: &'a str,
    /// Only such a host is believed about what a name means.
    pub holds_state: bool,
}

/// What went over the wire to one host's store.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Delivered {
    pub blobs: usize,
    pub bytes: u64,
}

/// What a host's store says of one image.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stored {
    pub digest: String,
    pub is_application: bool,
}

/// What a host's store lists, by canonical name.
pub async fn stored(target: &Target<'_>) -> Result<BTreeMap<String, Stored>, Finding> {
    let index = read_index(target.host, target.probe, target.data_dir).await?;
    let describe = |entry: &Descriptor| {
        let is_application = entry.is_for_pods() && entry.is_application();
        Some((entry.name()?.canonical(), Stored { digest: entry.digest.to_string(), is_application }))
    };
    Ok(index.manifests.iter().filter_map(describe).collect())
}

/// `bundled` finds an image in the bundles at hand.
async fn lacking<'a>(
    target: &Target<'_>,
    wanted: &Wanted,
    recorded: &Digests,
    bundled: impl Fn(&Reference) -> Option<&'a Descriptor>,
) -> Result<Wanted, Finding> {
    let Target { host, probe, data_dir, .. } = *target;
    let listing =
        async { engine::names(host.docker()).await.map_err(|error| host.error("list images", &error)) };
    let (in_docker, index) = tokio::try_join!(listing, try_read_index(probe, data_dir))?;
    // The delivery to this host then fails and says why, and the other hosts are not held up.
    let Ok(entries) = index.map(Index::by_name) else { return Ok(wanted.clone()) };
    let is_stale = |name: &Reference, stored: &Descriptor| match bundled(name) {
        Some(entry) => entry.digest != stored.digest,
        None => recorded.get(&name.canonical()).is_some_and(|digest| digest != stored.digest.as_str()),
    };
    let mut lacking = Wanted::default();
    for text in &wanted.docker {
        let name = parse_name(text)?;
        let is_lacking = match (entries.get(&name.canonical()), bundled(&name)) {
            _ if !in_docker.contains(&engine_name(&name.to_string())) => true,
            (Some(stored), _) => is_stale(&name, stored),
            // Docker gets an image before the store lists it, and peers can take only what is listed.
            (None, Some(entry)) => {
                probe.exists(&format!("{}/{}", store::directory(data_dir), entry.digest.path())).await?
            }
            (None, None) => false,
        };
        if is_lacking {
            lacking.docker.push(text.clone());
        }
    }
    for text in &wanted.pods {
        let name = parse_name(text)?;
        if !entries.get(&name.canonical()).is_some_and(|entry| entry.is_for_pods() && !is_stale(&name, entry))
        {
            lacking.pods.push(text.clone());
        }
    }
    Ok(lacking)
}

/// The outer error is the host's, the inner the file's.
async fn try_read_index(probe: &Probe, data_dir: &str) -> Result<std::io::Result<Index>, Finding> {
    let bytes = probe.read(&format!("{}/index.json", store::directory(data_dir))).await?;
    Ok(bytes.map_or_else(|| Ok(Index::new(Vec::new())), |bytes| store::parse_index(&bytes)))
}

async fn read_index(host: &Host, probe: &Probe, data_dir: &str) -> Result<Index, Finding> {
    let directory = store::directory(data_dir);
    try_read_index(probe, data_dir).await?.map_err(|error| {
        Finding::error(Code::ImageStoreUnreadable, format!("cannot read the list of images in {directory}"))
            .host(host.name())
            .caused_by(&error)
            .remedy("If a newer keelson wrote it, use that. Otherwise delete its index.json and run the command again.")
    })
}
