//! From bundles, peers and registries to a host's store, and from there to its Docker.
//!
//! The host's probe receives the blobs. The agent feeds containerd from the same store.

mod kept;
mod library;
mod pull;
mod receive;
mod send;
mod wire;

use keelson_core::Finding;
use keelson_host::{Host, Probe};
use keelson_images::{Reference, engine_name};
use serde::Serialize;

pub use self::kept::{KEPT_REPORT, Kept, KeptReport, await_kept};
pub use self::library::Library;
pub use self::receive::receive;
use crate::oci::{Descriptor, Index};
use crate::{engine, parse_name, store};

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
    pub data_dir: &'a str,
    /// As the host itself sees it.
    pub docker_socket: &'a str,
}

/// What went over the wire to one host's store.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Delivered {
    pub blobs: usize,
    pub bytes: u64,
}

/// What a host's store holds, system images aside.
pub async fn stored(host: &Host, probe: &Probe, data_dir: &str) -> Result<Vec<String>, Finding> {
    let index = read_index(host, probe, data_dir).await?;
    let others = index.manifests.iter().filter(|entry| entry.is_for_pods() && entry.is_application());
    Ok(others.filter_map(Descriptor::name).map(|name| name.to_string()).collect())
}

/// `bundled` finds an image in the bundles at hand.
async fn lacking<'a>(
    host: &Host,
    probe: &Probe,
    data_dir: &str,
    wanted: &Wanted,
    bundled: impl Fn(&Reference) -> Option<&'a Descriptor>,
) -> Result<Wanted, Finding> {
    let listing =
        async { engine::names(host.docker()).await.map_err(|error| host.error("list images", &error)) };
    let (in_docker, index) = tokio::try_join!(listing, read_index(host, probe, data_dir))?;
    let is_stale =
        |name: &Reference, stored: &Descriptor| bundled(name).is_some_and(|it| it.digest != stored.digest);
    let mut lacking = Wanted::default();
    for text in &wanted.docker {
        let name = parse_name(text)?;
        let is_lacking = match (index.entry(&name), bundled(&name)) {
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
        if !index.entry(&name).is_some_and(|entry| entry.is_for_pods() && !is_stale(&name, entry)) {
            lacking.pods.push(text.clone());
        }
    }
    Ok(lacking)
}

async fn read_index(host: &Host, probe: &Probe, data_dir: &str) -> Result<Index, Finding> {
    let directory = store::directory(data_dir);
    let Some(bytes) = probe.read(&format!("{directory}/index.json")).await? else {
        return Ok(Index::new(Vec::new()));
    };
    store::parse_index(&bytes).map_err(|error| {
        Finding::error("image-store-unreadable", format!("cannot read the list of images in {directory}"))
            .host(host.name())
            .caused_by(&error)
            .remedy("If a newer keelson wrote it, use that. Otherwise delete its index.json and run the command again.")
    })
}
