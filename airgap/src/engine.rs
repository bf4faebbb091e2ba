//! Feeds a Docker engine, in the form that its version and its image store can read.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error;
use bollard::models::{BuildInfo, ImageInspect};
use bollard::query_parameters::{ImportImageOptions, ListImagesOptions};
use futures::TryStreamExt;
use keelson_core::body::body_from;
use keelson_host::{Engine, with_negotiated_api};
use keelson_images::{Reference, engine_name};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::archive;
use crate::digest::Digest;
use crate::files::Files;
use crate::image::Image;

/// The client's timeout covers the upload. Stalls are for the caller's wait to call.
pub const NO_TIMEOUT: Duration = Duration::from_secs(7 * 86_400);
const REQUEST_SECONDS: u64 = 120;
/// That of Docker 23, the first to read zstd.
const ZSTD_API: (u32, u32) = (1, 42);

/// What an engine can load.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reads {
    /// Docker's archive, with no zstd in it.
    Gzip,
    /// Docker's archive.
    Zstd,
    /// An OCI layout, since it keeps its images in containerd.
    Layout,
}

impl Reads {
    pub fn of(engine: &Engine) -> Self {
        match engine.api_version {
            _ if engine.images_in_containerd => Self::Layout,
            version if version >= ZSTD_API => Self::Zstd,
            _ => Self::Gzip,
        }
    }
}

/// How far the engine is.
#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Socket,
    /// What has to be decompressed for an old engine is worth compressing again with gzip.
    Network,
}

/// A client for the engine behind a socket of this machine.
pub async fn connect(socket: &str) -> Result<Docker, Error> {
    let docker = Docker::connect_with_unix(socket, REQUEST_SECONDS, bollard::API_DEFAULT_VERSION)?;
    let version = docker.version().await?;
    Ok(with_negotiated_api(docker, &version))
}

pub async fn inspect(docker: &Docker, name: &str) -> Result<Option<ImageInspect>, Error> {
    match docker.inspect_image(name).await {
        Ok(image) => Ok(Some(image)),
        Err(Error::DockerResponseServerError { status_code: 404, .. }) => Ok(None),
        Err(error) => Err(error),
    }
}

/// The digests of an image's uncompressed layers, from the bottom up.
pub fn layers(image: ImageInspect) -> Vec<Digest> {
    let layers = image.root_fs.and_then(|root| root.layers).unwrap_or_default();
    layers.into_iter().map_while(|layer| Digest::try_from(layer).ok()).collect()
}

/// The full names of all tagged images.
pub async fn names(docker: &Docker) -> Result<HashSet<String>, Error> {
    let images = docker.list_images(None::<ListImagesOptions>).await?;
    let tags = images.iter().flat_map(|image| &image.repo_tags);
    Ok(tags.filter_map(|tag| tag.parse::<Reference>().ok()).map(|name| name.to_string()).collect())
}

/// Loads those of the images that the engine lacks. `sent` counts bytes as they leave.
pub async fn load(
    docker: &Docker,
    files: &Arc<Files>,
    images: &[Image],
    reads: Reads,
    link: Link,
    sent: &Arc<AtomicU64>,
) -> io::Result<()> {
    let mut lacking = Vec::new();
    for image in images {
        let found = inspect(docker, &engine_name(&image.name.to_string())).await.map_err(io::Error::other)?;
        // Docker's own store identifies an image by its configuration, containerd's by its manifest.
        let id = found.and_then(|found| found.id).unwrap_or_default();
        if id != image.config.digest.as_str() && id != image.manifest.digest.as_str() {
            lacking.push(image.clone());
        }
    }
    if lacking.is_empty() {
        return Ok(());
    }
    let files = files.clone();
    if reads == Reads::Layout {
        return upload(docker, sent, move |to| {
            let entry = |image: &Image| image.manifest.clone().named(&engine_name(&image.name.to_string()));
            archive::write_oci(
                &files,
                &lacking.iter().map(|image| (entry(image), image)).collect::<Vec<_>>(),
                to,
            )
        })
        .await;
    }
    let reads_zstd = reads == Reads::Zstd;
    upload(docker, sent, move |to| match link == Link::Network && !reads_zstd {
        true => {
            let mut gzip = flate2::write::GzEncoder::new(to, flate2::Compression::fast());
            archive::write_docker(&files, &lacking, reads_zstd, &mut gzip)?;
            gzip.finish()?.flush()
        }
        false => archive::write_docker(&files, &lacking, reads_zstd, to),
    })
    .await
}

async fn upload(
    docker: &Docker,
    sent: &Arc<AtomicU64>,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let (sent, (report, mut own_fault)) = (sent.clone(), mpsc::unbounded_channel());
    let body = body_from(write)
        .inspect_ok(move |piece| {
            sent.fetch_add(piece.len() as u64, Ordering::Relaxed);
        })
        // Ending the body with an error keeps the engine from taking half an archive for a whole one.
        .map_err(move |error| {
            let kind = error.kind();
            let _ = report.send(error);
            io::Error::from(kind)
        });
    let options = ImportImageOptions { quiet: true, ..Default::default() };
    let docker = docker.clone().with_timeout(NO_TIMEOUT);
    let loaded = docker.import_image_stream(options, body, None).try_collect::<Vec<_>>().await;
    match (loaded, own_fault.try_recv()) {
        (_, Ok(error)) => Err(error),
        (Err(Error::DockerStreamError { error }), _) => {
            Err(io::Error::other(format!("Docker says: {error}")))
        }
        (loaded, _) => check_unpacked(&loaded.map_err(io::Error::other)?),
    }
}

/// With containerd's image store, Docker reports a failed unpacking as one more line of a load that succeeds.
fn check_unpacked(replies: &[BuildInfo]) -> io::Result<()> {
    let mut lines = replies.iter().filter_map(|reply| reply.stream.as_deref()).flat_map(str::lines);
    match lines.find(|line| line.starts_with("Error unpacking image")) {
        Some(line) => Err(io::Error::other(format!("Docker says: {line}"))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_load_whose_image_was_not_unpacked_has_failed() {
        let reply = |line: &str| BuildInfo { stream: Some(format!("{line}\n")), ..Default::default() };
        let replies =
            [reply("Loaded image: a:1"), reply("Error unpacking image a:1: no space left on device")];
        assert!(check_unpacked(&replies[..1]).is_ok());
        assert!(check_unpacked(&replies).unwrap_err().to_string().ends_with("no space left on device"));
    }

    #[test]
    fn zstd_is_sent_only_to_engines_known_to_read_it() {
        for (api_version, images_in_containerd, reads) in [
            ((1, 41), false, Reads::Gzip),
            ((1, 42), false, Reads::Zstd),
            ((1, 100), false, Reads::Zstd),
            ((1, 45), true, Reads::Layout),
        ] {
            assert_eq!(Reads::of(&Engine { api_version, images_in_containerd, ..Engine::default() }), reads);
        }
    }
}
