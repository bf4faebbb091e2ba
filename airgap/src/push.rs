//! From a bundle to a site's registry.

use std::collections::HashMap;
use std::io;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use keelson_core::{Code, Events, Finding, units};
use keelson_images::Reference;
use oci_client::RegistryOperation;
use serde::Serialize;

use crate::blocking;
use crate::bundle::Bundle;
use crate::digest::Digest;
use crate::files::Section;
use crate::image::{Image, distinct};
use crate::oci::Descriptor;
use crate::registry::{Connection, Fault, REQUESTS_AT_ONCE, Registries, moved, retrying, wire_name};

/// One request's worth. Some registries refuse smaller chunks.
const UPLOAD_CHUNK: u64 = 8 << 20;

#[derive(Debug, Clone, Serialize)]
pub struct Pushed {
    /// In the bundle.
    pub name: String,
    /// What it can be pulled by.
    pub pushed_as: String,
    pub digest: Digest,
    pub bytes_sent: u64,
}

/// Pushes every image to `to`, a `host[:port][/path]`, under its own repository and tag, as a mirror has them.
pub async fn push(
    bundle: &Bundle,
    to: &str,
    registries: &Registries,
    events: &Events,
) -> Result<Vec<Pushed>, Finding> {
    let places = places(bundle.images(), to)?;
    let mut pushed = Vec::new();
    let mut holders = HashMap::new();
    for (image, place) in bundle.images().iter().zip(&places) {
        events.status(format!("pushing {place}"));
        let outcome = push_image(bundle, image, place, &holders, registries, events).await;
        let outcome = outcome.map_err(|fault| fault.finding(&format!("push {place}"), place))?;
        events.step(format!("pushed {} ({} sent)", outcome.pushed_as, units::bytes(outcome.bytes_sent)));
        holders.extend(image.layers.iter().map(|layer| (&layer.digest, place)));
        pushed.push(outcome);
    }
    Ok(pushed)
}

/// The registry's own name is dropped, so two images may ask for one place.
fn places(images: &[Image], to: &str) -> Result<Vec<Reference>, Finding> {
    let mut taken: HashMap<String, &Image> = HashMap::new();
    let mut places = Vec::new();
    for image in images {
        let place = moved(&image.name, to)?;
        if let Some(other) = taken.insert(place.canonical(), image)
            && other.entry.digest != image.entry.digest
        {
            return Err(Finding::error(Code::PushNameClash, format!("two images would become {place}"))
                .evidence(format!("{}\n{}", other.name, image.name))
                .remedy("Put them in two bundles, and push those under different paths."));
        }
        places.push(place);
    }
    Ok(places)
}

async fn push_image(
    bundle: &Bundle,
    image: &Image,
    place: &Reference,
    holders: &HashMap<&Digest, &Reference>,
    registries: &Registries,
    events: &Events,
) -> Result<Pushed, Fault> {
    let connection = &registries.connect(place).await?;
    let name = &wire_name(place);
    retrying(|| async { Ok(connection.client.auth(name, &connection.auth, RegistryOperation::Push).await?) })
        .await?;
    let mut uploads = Vec::new();
    for blob in distinct(image.family().flat_map(|image| image.layers.iter().chain([&image.config]))) {
        let holder = holders.get(&blob.digest).copied();
        uploads.push(retrying(move || push_blob(bundle, connection, name, blob, holder)));
    }
    let sent: Vec<u64> =
        futures::stream::iter(uploads).buffer_unordered(REQUESTS_AT_ONCE).try_collect().await?;

    let by_digest = |document: &Descriptor| name.clone_with_digest(document.digest.to_string());
    let by_tag = |document: &Descriptor| {
        let (registry, repository) = (place.registry().to_owned(), place.repository().to_owned());
        oci_client::Reference::with_tag(registry, repository, tag_for(place, document))
    };
    push_document(bundle, connection, &by_tag(&image.manifest), &image.manifest).await?;
    let mut pushed_as = place.canonical();
    for sibling in &image.siblings {
        push_document(bundle, connection, &by_digest(&sibling.manifest), &sibling.manifest).await?;
    }
    if image.entry.is_index() {
        match push_document(bundle, connection, &by_tag(&image.entry), &image.entry).await {
            Err(fault) if fault.status() == Some(400) => {
                pushed_as = format!("{}/{}@{}", place.registry(), place.repository(), image.manifest.digest);
                events.warn(
                    Finding::warning(Code::PushIndexRefused, format!("{} cannot be pulled from the registry by that digest", image.name))
                        .evidence(format!("the digest is an index's, and the registry wants its other platforms than {} too", image.platform()))
                        .remedy(format!("Make the bundle with --all-platforms, or give it to the nodes with `keelson bundle load`, or use {pushed_as}.")),
                );
            }
            outcome => outcome?,
        }
    }
    Ok(Pushed {
        name: image.name.to_string(),
        pushed_as,
        digest: image.manifest.digest.clone(),
        bytes_sent: sent.iter().sum(),
    })
}

/// Registries collect what has no tag, and a pinned image's own tag may be another image's by now.
///
/// So each of its documents gets a tag. That cannot be `sha256-HEX`, which lists the digest's signatures.
fn tag_for(place: &Reference, document: &Descriptor) -> String {
    match place.digest() {
        Some(_) => format!("pinned-{}", document.digest.hex()),
        None => place.tag().unwrap_or("latest").to_owned(),
    }
}

/// Returns the bytes sent. `holder` is a repository of this registry that has the blob.
async fn push_blob(
    bundle: &Bundle,
    connection: &Connection,
    name: &oci_client::Reference,
    blob: &Descriptor,
    holder: Option<&Reference>,
) -> Result<u64, Fault> {
    let (client, digest) = (&connection.client, blob.digest.as_str());
    if client.blob_exists(name, digest).await? {
        return Ok(0);
    }
    if let Some(holder) = holder
        && client.mount_blob(name, &wire_name(holder), digest).await.is_ok()
        && client.blob_exists(name, digest).await?
    {
        return Ok(0);
    }
    let chunks = futures::stream::try_unfold(
        bundle.files().blob(blob).map_err(Fault::Disk)?,
        |section: Section| async {
            let read = blocking(move || Ok((section.peek(UPLOAD_CHUNK)?, section.after(UPLOAD_CHUNK))));
            let (bytes, rest) = read.await?;
            Ok((!bytes.is_empty()).then(|| (Bytes::from(bytes), rest)))
        },
    );
    client.push_blob_stream(name, chunks, digest, Some(blob.size)).await?;
    Ok(blob.size)
}

async fn push_document(
    bundle: &Bundle,
    connection: &Connection,
    name: &oci_client::Reference,
    document: &Descriptor,
) -> Result<(), Fault> {
    let bytes = Bytes::from(bundle.files().read(document).map_err(Fault::Disk)?);
    let kind = http::HeaderValue::from_str(&document.media_type)
        .map_err(|error| Fault::Unusable(io::Error::other(error)))?;
    retrying(|| async { Ok(connection.client.push_manifest_raw(name, bytes.clone(), kind.clone()).await?) })
        .await
        .map(drop)
}
