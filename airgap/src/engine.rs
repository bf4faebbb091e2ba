//! Feeds a Docker engine, in the form that its version and its image store can read.

use std::collections::HashSet;
use std::io::{self, BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error;
use bollard::models::ImageInspect;
use bollard::query_parameters::{ImportImageOptions, ListImagesOptions};
use bytes::Bytes;
use futures::TryStreamExt;
use keelson_images::{OWN_PREFIX, Reference, engine_name};
use tokio::sync::mpsc;

use crate::archive::{self, DockerStore};
use crate::digest::{CHUNK, Digest};
use crate::files::Files;
use crate::image::Image;

/// The client's timeout covers the upload. Stalls are for the caller's wait to call.
pub const NO_TIMEOUT: Duration = Duration::from_secs(7 * 86_400);
/// That of Docker 23, the first to read zstd.
const ZSTD_API: (u32, u32) = (1, 42);

/// How far the engine is.
#[derive(Clone, Copy, PartialEq)]
pub enum Link {
    Socket,
    /// What has to be decompressed for an old engine is worth compressing again with gzip.
    Network,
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
    let Some(store) = docker_store(docker).await.map_err(io::Error::other)? else {
        return upload(docker, sent, move |to| {
            let entry = |image: &Image| image.manifest.clone().named(&engine_name(&image.name.to_string()));
            archive::write_oci(
                &files,
                &lacking.iter().map(|image| (entry(image), image)).collect::<Vec<_>>(),
                to,
            )
        })
        .await;
    };
    let attempt = |store: DockerStore| {
        let (files, images) = (files.clone(), lacking.clone());
        upload(docker, sent, move |to| match link == Link::Network && !store.reads_zstd {
            true => {
                let mut gzip = flate2::write::GzEncoder::new(to, flate2::Compression::fast());
                archive::write_docker(&files, &images, &store, &mut gzip)?;
                gzip.finish()?.flush()
            }
            false => archive::write_docker(&files, &images, &store, to),
        })
    };
    match attempt(store.clone()).await {
        // A layer that was left out may have been pruned since.
        Err(_) if !store.stacks.is_empty() => attempt(DockerStore { stacks: Vec::new(), ..store }).await,
        outcome => outcome,
    }
}

/// `None` if the engine keeps its images in containerd.
async fn docker_store(docker: &Docker) -> Result<Option<DockerStore>, Error> {
    let (info, version, names) = tokio::try_join!(docker.info(), docker.version(), names(docker))?;
    if info.driver_status.iter().flatten().flatten().any(|cell| cell.starts_with("io.containerd.snapshotter"))
    {
        return Ok(None);
    }
    let mut stacks = Vec::new();
    for name in &names {
        if name.starts_with(OWN_PREFIX) {
            stacks.extend(inspect(docker, name).await?.map(layers));
        }
    }
    Ok(Some(DockerStore { reads_zstd: reads_zstd(&version.api_version.unwrap_or_default()), stacks }))
}

fn reads_zstd(api_version: &str) -> bool {
    let number = |text: &str| text.parse::<u32>().unwrap_or(0);
    api_version.split_once('.').is_some_and(|(major, minor)| (number(major), number(minor)) >= ZSTD_API)
}

async fn upload(
    docker: &Docker,
    sent: &Arc<AtomicU64>,
    write: impl FnOnce(BufWriter<Pipe>) -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    let (sender, mut receiver) = mpsc::channel(2);
    let pipe = Pipe { sender: sender.clone(), sent: sent.clone() };
    let writing = tokio::task::spawn_blocking(move || {
        // Ending the body with an error keeps the engine from taking half an archive for a whole one.
        write(BufWriter::with_capacity(CHUNK, pipe))
            .inspect_err(|error| drop(sender.blocking_send(Err(io::Error::from(error.kind())))))
    });
    let body = futures::stream::poll_fn(move |context| receiver.poll_recv(context));
    let options = ImportImageOptions { quiet: true, ..Default::default() };
    let docker = docker.clone().with_timeout(NO_TIMEOUT);
    let loaded = docker.import_image_stream(options, body, None).try_collect::<Vec<_>>().await;
    // An engine that has refused may leave the writer blocked, and then the refusal is the cause.
    let patience = Duration::from_millis(200);
    match (loaded, tokio::time::timeout(patience, writing).await) {
        (_, Ok(Ok(Err(error)))) if error.kind() != io::ErrorKind::BrokenPipe => Err(error),
        (Err(Error::DockerStreamError { error }), _) => {
            Err(io::Error::other(format!("Docker says: {error}")))
        }
        (loaded, _) => loaded.map(drop).map_err(io::Error::other),
    }
}

/// From a blocking writer to a request's body.
struct Pipe {
    sender: mpsc::Sender<io::Result<Bytes>>,
    sent: Arc<AtomicU64>,
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.sender
            .blocking_send(Ok(Bytes::copy_from_slice(bytes)))
            .map_err(|_| io::ErrorKind::BrokenPipe)?;
        self.sent.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn zstd_is_sent_only_to_engines_known_to_read_it() {
        for (version, reads) in
            [("1.41", false), ("1.42", true), ("1.100", true), ("1.5", false), ("", false)]
        {
            assert_eq!(super::reads_zstd(version), reads, "{version}");
        }
    }
}
