//! From a registry into a store, byte for byte.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};

use futures::{StreamExt, TryStreamExt};
use keelson_core::{Events, Finding, units};
use keelson_images::{Platform, Reference};
use oci_client::client::BlobResponse;

use super::{Fault, REQUESTS_AT_ONCE, Registries, retrying, wire_name};
use crate::blocking;
use crate::digest::{Digest, expect_digest, invalid};
use crate::image::{Image, total_size};
use crate::oci::{self, Descriptor, Index};
use crate::store::Store;

const ACCEPTED: [&str; 4] = [oci::INDEX, oci::DOCKER_INDEX, oci::MANIFEST, oci::DOCKER_MANIFEST];

impl Registries {
    /// Stores the documents of the image `name`, which is to be had at `from`. Its layers are left.
    pub(crate) async fn resolve(
        &self,
        name: &Reference,
        from: &Reference,
        platform: &Platform,
        store: &Store,
    ) -> Result<Image, Finding> {
        let resolve = async {
            let (root, bytes) = self.document(from, from.digest(), store).await?;
            let (manifest, bytes) = match root.is_index() {
                true => {
                    let chosen =
                        oci::parse::<Index>("its index", &bytes).and_then(|index| index.choose(platform));
                    self.document(from, Some(chosen.map_err(Fault::Unusable)?.digest.as_str()), store).await?
                }
                false => (root.clone(), bytes),
            };
            // A tag needs no index, and without one the image can be pushed anywhere.
            let entry = if name.digest().is_some() { root } else { manifest.clone() };
            let entry = Descriptor { platform: Some(platform.clone()), ..entry }.named(&name.to_string());
            let image = Image::new(&entry, manifest, &bytes).map_err(Fault::Unusable)?;
            retrying(|| self.blob(from, &image.config, store, &|_| {})).await?;
            let own = image.read_config(store.files()).map_err(Fault::Unusable)?.platform;
            // The index is the better witness of the variant: many configurations leave it out.
            match (&own.os, &own.architecture) == (&platform.os, &platform.architecture) {
                true => Ok(image),
                false => Err(Fault::Unusable(invalid(format!("it has no {platform} image, only: {own}")))),
            }
        };
        resolve.await.map_err(|fault: Fault| fault.finding(&format!("fetch {name}"), from))
    }

    /// The same for the other platforms of an image that is pinned by its index.
    pub(crate) async fn resolve_siblings(
        &self,
        image: &Image,
        from: &Reference,
        store: &Store,
    ) -> Result<Vec<Image>, Finding> {
        let resolve = async {
            let mut siblings = Vec::new();
            for listed in image.sibling_manifests(store.files()).map_err(Fault::Unusable)? {
                let (manifest, bytes) = self.document(from, Some(listed.digest.as_str()), store).await?;
                let sibling = Image::new(&image.entry, manifest, &bytes).map_err(Fault::Unusable)?;
                retrying(|| self.blob(from, &sibling.config, store, &|_| {})).await?;
                siblings.push(sibling);
            }
            Ok(siblings)
        };
        resolve.await.map_err(|fault: Fault| {
            fault.finding(&format!("fetch the other platforms of {}", image.name), from)
        })
    }

    /// A manifest or an index. One that is asked for by digest may come from the store.
    async fn document(
        &self,
        from: &Reference,
        digest: Option<&str>,
        store: &Store,
    ) -> Result<(Descriptor, Vec<u8>), Fault> {
        let digest = digest.and_then(|digest| Digest::try_from(digest.to_owned()).ok());
        let stored = digest.as_ref().and_then(|digest| store.files().document(&digest.path()).ok());
        let bytes = match stored.filter(|bytes| Some(Digest::of(bytes)) == digest) {
            Some(bytes) => bytes,
            None => {
                let connection = self.connect(from).await?;
                let name = wire_name(from);
                let name =
                    digest.as_ref().map_or(name.clone(), |digest| name.clone_with_digest(digest.to_string()));
                let ask = || async {
                    Ok(connection.client.pull_manifest_raw(&name, &connection.auth, &ACCEPTED).await?)
                };
                retrying(ask).await?.0.to_vec()
            }
        };
        digest
            .map_or(Ok(()), |digest| expect_digest(&digest, &Digest::of(&bytes)))
            .map_err(Fault::Transfer)?;
        let media_type = oci::media_type(&bytes).map_err(Fault::Unusable)?;
        Ok((store.put(&media_type, &bytes).map_err(Fault::Disk)?, bytes))
    }

    /// Stores the layers of these images, each from its place. Returns how many bytes had to be fetched.
    pub(crate) async fn download(
        &self,
        images: &[(Image, Reference)],
        store: &Store,
        events: &Events,
    ) -> Result<u64, Finding> {
        let total = units::bytes(total_size(images.iter().flat_map(|(image, _)| layers(image))));
        let fetched = AtomicU64::new(0);
        let count = |bytes: u64| {
            let before = fetched.fetch_add(bytes, Ordering::Relaxed);
            if before >> 20 != (before + bytes) >> 20 {
                events.status(format!("fetched {} of at most {total}", units::bytes(before + bytes)));
            }
        };
        let (mut seen, mut downloads) = (HashSet::new(), Vec::new());
        for (image, from) in images {
            for layer in layers(image) {
                let count = &count;
                if seen.insert(&layer.digest) {
                    downloads.push(async move {
                        let outcome = retrying(|| self.blob(from, layer, store, count)).await;
                        outcome.map_err(|fault| fault.finding(&format!("fetch {}", image.name), from))
                    });
                }
            }
        }
        futures::stream::iter(downloads).buffer_unordered(REQUESTS_AT_ONCE).try_collect::<()>().await?;
        Ok(fetched.load(Ordering::Relaxed))
    }

    async fn blob(
        &self,
        from: &Reference,
        blob: &Descriptor,
        store: &Store,
        count: &(dyn Fn(u64) + Sync),
    ) -> Result<(), Fault> {
        let (own_store, own_blob) = (store.clone(), blob.clone());
        if blocking(move || Ok(own_store.has(&own_blob))).await.map_err(Fault::Disk)? {
            return Ok(());
        }
        let offset = store.partial_length(blob);
        let client = self.connect(from).await?.client;
        let (offset, mut body) = match client
            .pull_blob_stream_partial(&wire_name(from), blob.digest.as_str(), offset, None)
            .await?
        {
            BlobResponse::Full(body) => (0, body),
            BlobResponse::Partial(body) => (offset, body),
        };
        let (own_store, own_blob) = (store.clone(), blob.clone());
        let mut incoming =
            blocking(move || own_store.resume(&own_blob, offset)).await.map_err(Fault::Disk)?;
        let classify = |error: io::Error| match error.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => Fault::Transfer(error),
            _ => Fault::Disk(error),
        };
        while let Some(bytes) = body.try_next().await.map_err(Fault::Transfer)? {
            incoming.write_all(&bytes).map_err(classify)?;
            count(bytes.len() as u64);
        }
        blocking(move || incoming.finish()).await.map_err(classify)
    }
}

fn layers(image: &Image) -> Vec<&Descriptor> {
    image.family().flat_map(|image| &image.layers).collect()
}
