//! What a bundle holds, for people and scripts. It is stored in the bundle as `inventory.json`.

use std::collections::BTreeMap;

use keelson_images::Role;
use serde::Serialize;

use crate::digest::Digest;
use crate::image::{Image, total_size};
use crate::oci::{self, Index, key};

#[derive(Debug, Clone, Serialize)]
pub struct Inventory {
    pub format: &'static str,
    pub kubernetes: Option<String>,
    pub platform: Option<String>,
    /// Of all images, with shared layers counted once.
    pub bytes: u64,
    pub images: Vec<ImageRecord>,
    /// Addon manifests, by URL.
    pub manifests: BTreeMap<String, Digest>,
}

#[derive(Debug, Clone, Serialize)]
pub struct ImageRecord {
    pub name: String,
    /// Empty unless it is a system image.
    pub roles: Vec<Role>,
    /// Whether `docker load` of the bundle gives this image.
    pub appliance: bool,
    /// Of the platform's manifest.
    pub digest: Digest,
    /// Of the index that the name is pinned by.
    pub index_digest: Option<Digest>,
    pub bytes: u64,
    pub components: BTreeMap<String, String>,
}

impl Inventory {
    pub(crate) fn of(index: &Index, images: &[Image], manifests: &BTreeMap<String, Vec<u8>>) -> Self {
        let record = |image: &Image| ImageRecord {
            name: image.name.to_string(),
            roles: image.entry.roles(),
            appliance: image.entry.annotation(key::APPLIANCE).is_some(),
            digest: image.manifest.digest.clone(),
            index_digest: image.entry.is_index().then(|| image.entry.digest.clone()),
            bytes: image.size(),
            components: image.components(),
        };
        Self {
            format: oci::FORMAT,
            kubernetes: index.annotations.get(key::KUBERNETES).cloned(),
            platform: images.first().map(|image| image.platform().to_string()),
            bytes: total_size(images.iter().flat_map(Image::family).flat_map(Image::blobs)),
            images: images.iter().map(record).collect(),
            manifests: manifests.iter().map(|(url, bytes)| (url.clone(), Digest::of(bytes))).collect(),
        }
    }
}
