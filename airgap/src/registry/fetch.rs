//! From a registry into a store, byte for byte.

use std::collections::HashSet;
use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};

use futures::{StreamExt, TryStreamExt};
use keelson_core::{Events, Finding};
use keelson_images::{Platform, Reference};
use reqwest::header::{CONTENT_RANGE, RANGE};
use reqwest::{Method, Response};

use super::patience::Watch;
use super::{Access, Cause, Fault, REQUESTS_AT_ONCE, Registries, Repository};
use crate::blocking;
use crate::digest::{Digest, expect_digest, invalid};
use crate::image::{Image, total_size};
use crate::oci::{self, Descriptor};
use crate::search::{Listed, Search, Wanted};
use crate::store::Store;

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
            let repository = self.repository(from, Access::Pull)?;
            let reference = from.digest().or(from.tag()).unwrap_or("latest");
            let (root, bytes) = repository.store_document(reference, store).await?;
            let entry = Descriptor { platform: Some(platform.clone()), ..root }.named(&name.to_string());
            let image = repository.search(&entry, bytes, store).await?;
            repository.store_configuration(&image.config, store).await?;
            let own = image.read_config(store.files()).map_err(Fault::unusable)?.platform;
            // The index is the better witness of the variant: many configurations leave it out.
            if !platform.has_architecture_of(&own) {
                return Err(Fault::unusable(invalid(format!("it has no {platform} image, only: {own}"))));
            }
            Ok(if name.digest().is_some() { image } else { image.without_index() })
        };
        resolve.await.map_err(|fault: Fault| fault.finding(&format!("fetch {name}"), from))
    }

    /// The same for the other platforms of an image that is pinned by its index.
    pub(crate) async fn resolve_siblings(
        &self,
        image: Image,
        from: &Reference,
        store: &Store,
    ) -> Result<Image, Finding> {
        let doing = format!("fetch the other platforms of {}", image.name);
        let resolve = async {
            let repository = self.repository(from, Access::Pull)?;
            let (mut unread, mut count) = (vec![Listed::root(&image.entry)], 0);
            while let Some(listed) = unread.pop() {
                let (document, bytes) =
                    repository.store_document(listed.document.digest.as_str(), store).await?;
                if document.is_index() {
                    unread.extend(listed.children(&bytes, &mut count).map_err(Fault::unusable)?);
                }
            }
            let image = image.with_siblings(store.files()).map_err(Fault::unusable)?;
            for sibling in &image.siblings {
                repository.store_configuration(&sibling.config, store).await?;
            }
            Ok(image)
        };
        resolve.await.map_err(|fault: Fault| fault.finding(&doing, from))
    }

    /// Stores the layers of these images, each from its place. Returns how many bytes had to be fetched.
    pub(crate) async fn download(
        &self,
        images: &[(Image, Reference)],
        store: &Store,
        events: &Events,
    ) -> Result<u64, Finding> {
        let total = total_size(images.iter().flat_map(|(image, _)| layers(image)));
        let fetched = AtomicU64::new(0);
        let count = |bytes: u64| {
            let before = fetched.fetch_add(bytes, Ordering::Relaxed);
            if before >> 20 != (before + bytes) >> 20 {
                events.transfer("fetching images", before + bytes, total);
            }
        };
        let (mut seen, mut downloads) = (HashSet::new(), Vec::new());
        for (image, from) in images {
            for layer in layers(image) {
                let count = &count;
                if seen.insert(&layer.digest) {
                    downloads.push(async move {
                        let fetch = async {
                            self.repository(from, Access::Pull)?.store_blob(layer, store, count).await
                        };
                        fetch.await.map_err(|fault| fault.finding(&format!("fetch {}", image.name), from))
                    });
                }
            }
        }
        futures::stream::iter(downloads).buffer_unordered(REQUESTS_AT_ONCE).try_collect::<()>().await?;
        Ok(fetched.load(Ordering::Relaxed))
    }
}

impl Repository {
    /// `bytes` is the document that `entry` names.
    async fn search(&self, entry: &Descriptor, mut bytes: Vec<u8>, store: &Store) -> Result<Image, Fault> {
        let mut search = Search::new(entry);
        loop {
            if let Some(image) = search.give(Ok(bytes)).map_err(Fault::unusable)? {
                return Ok(image);
            }
            bytes = match search.wanted().map_err(Fault::unusable)? {
                Wanted::Document(blob) => self.store_document(blob.digest.as_str(), store).await?.1,
                Wanted::Configuration(blob) => {
                    self.store_configuration(&blob, store).await?;
                    store.files().read(&blob).map_err(Fault::disk)?
                }
            };
        }
    }

    /// A manifest or an index. One that is asked for by digest may come from the store.
    async fn store_document(&self, reference: &str, store: &Store) -> Result<(Descriptor, Vec<u8>), Fault> {
        let digest = Digest::try_from(reference.to_owned()).ok();
        let stored = digest.as_ref().and_then(|digest| store.files().document(&digest.path()).ok());
        let bytes = match stored.filter(|bytes| Some(Digest::of(bytes)) == digest) {
            Some(bytes) => bytes,
            None => self.document(reference).await?,
        };
        digest
            .map_or(Ok(()), |digest| expect_digest(&digest, &Digest::of(&bytes)))
            .map_err(garbled_or_disk)?;
        let media_type = oci::media_type(&bytes).map_err(Fault::unusable)?;
        Ok((store.put(&media_type, &bytes).map_err(Fault::disk)?, bytes))
    }

    async fn store_configuration(&self, blob: &Descriptor, store: &Store) -> Result<(), Fault> {
        oci::check_size("its configuration", blob.size).map_err(Fault::unusable)?;
        self.store_blob(blob, store, &|_| {}).await
    }

    /// `count` is told of the bytes that arrive.
    async fn store_blob(
        &self,
        blob: &Descriptor,
        store: &Store,
        count: &(dyn Fn(u64) + Sync),
    ) -> Result<(), Fault> {
        // Two images may share a configuration, and the store has one place for each blob on its way.
        let turn = store.turn_for(&blob.digest);
        let _turn = turn.lock().await;
        let (own_store, own_blob) = (store.clone(), blob.clone());
        if blocking(move || Ok(own_store.has(&own_blob))).await.map_err(Fault::disk)? {
            return Ok(());
        }
        self.persist(blob.size, |watch| async move { self.download(blob, store, count, &watch).await }).await
    }

    /// Goes on from what an earlier attempt has left.
    async fn download(
        &self,
        blob: &Descriptor,
        store: &Store,
        count: &(dyn Fn(u64) + Sync),
        watch: &Watch,
    ) -> Result<(), Fault> {
        let (url, kept) = (self.url(&format!("blobs/{}", blob.digest)), store.partial_length(blob));
        let rest = |it: reqwest::RequestBuilder| {
            if kept > 0 { it.header(RANGE, format!("bytes={kept}-")) } else { it }
        };
        let answer = match self.send(Method::GET, &url, watch, rest).await {
            Err(fault) if fault.status == Some(416) => self.send(Method::GET, &url, watch, |it| it).await?,
            answer => answer?,
        };
        let mut offset = first_byte(&answer).min(kept);
        let (own_store, own_blob) = (store.clone(), blob.clone());
        let mut incoming =
            blocking(move || own_store.resume(&own_blob, offset)).await.map_err(Fault::disk)?;
        watch.heard();
        watch.downloading(true);
        let mut body = answer.bytes_stream();
        while let Some(bytes) = body.try_next().await.map_err(Fault::transport)? {
            incoming.write_all(&bytes).map_err(garbled_or_disk)?;
            offset += bytes.len() as u64;
            watch.reached(offset);
            count(bytes.len() as u64);
        }
        incoming.finish().map_err(garbled_or_disk)
    }
}

/// A registry may answer a request for a range with the whole blob.
fn first_byte(answer: &Response) -> u64 {
    let range = answer
        .headers()
        .get(CONTENT_RANGE)
        .and_then(|it| it.to_str().ok())
        .filter(|_| answer.status() == 206);
    range.and_then(|it| it.strip_prefix("bytes ")?.split('-').next()?.parse().ok()).unwrap_or(0)
}

fn garbled_or_disk(error: io::Error) -> Fault {
    match error.kind() {
        io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => {
            Fault::new(Cause::Broken, error.to_string())
        }
        _ => Fault::disk(error),
    }
}

fn layers(image: &Image) -> Vec<&Descriptor> {
    image.family().flat_map(|image| &image.layers).collect()
}
