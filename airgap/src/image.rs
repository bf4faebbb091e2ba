//! One named image for one platform, and the blobs that it is made of.

use std::collections::BTreeMap;
use std::io;

use keelson_images::{Platform, Reference};

use crate::digest::invalid;
use crate::files::Files;
use crate::oci::{self, Config, Descriptor, Index, Manifest, key};

#[derive(Debug, Clone)]
pub struct Image {
    pub name: Reference,
    /// Its line in a layout's index. For a name pinned by the digest of an index, this is that index.
    pub entry: Descriptor,
    pub manifest: Descriptor,
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
    /// That index's other platforms, as far as they are at hand. Hosts never get them; a registry asks for them.
    pub siblings: Vec<Image>,
}

impl Image {
    pub fn read(files: &Files, entry: &Descriptor) -> io::Result<Self> {
        let manifest = Self::manifest_of(entry, &files.read(entry)?)?;
        let bytes = files.read(&manifest)?;
        Self::new(entry, manifest, &bytes)
    }

    /// `bytes` is the blob that `entry` names.
    pub fn manifest_of(entry: &Descriptor, bytes: &[u8]) -> io::Result<Descriptor> {
        match entry.is_index() {
            true => {
                oci::parse::<Index>("its index", bytes)?.choose(&entry.platform.clone().unwrap_or_default())
            }
            false => Ok(Descriptor::new(&entry.media_type, entry.digest.clone(), entry.size)),
        }
    }

    /// `bytes` is the blob that `manifest` names.
    pub fn new(entry: &Descriptor, manifest: Descriptor, bytes: &[u8]) -> io::Result<Self> {
        let name = entry.name().ok_or_else(|| invalid(format!("{} has no valid name", entry.digest)))?;
        if name.digest().is_some_and(|pin| pin != entry.digest.as_str()) {
            return Err(invalid(format!("its name is pinned to another digest than {}", entry.digest)));
        }
        let Manifest { config, layers, .. } = oci::parse("its manifest", bytes)?;
        Ok(Self { name, entry: entry.clone(), manifest, config, layers, siblings: Vec::new() })
    }

    /// With those of its siblings whose manifests are among the files.
    pub fn with_siblings(mut self, files: &Files) -> io::Result<Self> {
        for manifest in
            self.sibling_manifests(files)?.into_iter().filter(|manifest| files.has(&manifest.digest.path()))
        {
            let bytes = files.read(&manifest)?;
            self.siblings.push(Self::new(&self.entry, manifest, &bytes)?);
        }
        Ok(self)
    }

    pub fn sibling_manifests(&self, files: &Files) -> io::Result<Vec<Descriptor>> {
        if !self.entry.is_index() {
            return Ok(Vec::new());
        }
        let index: Index = oci::parse("its index", &files.read(&self.entry)?)?;
        Ok(index.manifests.into_iter().filter(|manifest| manifest.digest != self.manifest.digest).collect())
    }

    /// Whether every platform of its index is among its siblings. An index that cannot be read shows none to be.
    pub fn has_all_platforms(&self, files: &Files) -> bool {
        self.sibling_manifests(files).is_ok_and(|listed| listed.len() == self.siblings.len())
    }

    /// Itself and its siblings.
    pub fn family(&self) -> impl Iterator<Item = &Image> {
        std::iter::once(self).chain(&self.siblings)
    }

    pub fn platform(&self) -> Platform {
        self.entry.platform.clone().unwrap_or_default()
    }

    /// The index, if any, the manifest and the configuration.
    pub fn documents(&self) -> impl Iterator<Item = &Descriptor> {
        self.entry.is_index().then_some(&self.entry).into_iter().chain([&self.manifest, &self.config])
    }

    pub fn blobs(&self) -> impl Iterator<Item = &Descriptor> {
        self.documents().chain(&self.layers)
    }

    pub fn size(&self) -> u64 {
        total_size(self.blobs())
    }

    pub fn read_config(&self, files: &Files) -> io::Result<Config> {
        let config: Config = oci::parse("its configuration", &files.read(&self.config)?)?;
        match config.rootfs.diff_ids.len() == self.layers.len() {
            true => Ok(config),
            false => Err(invalid("its manifest and its configuration count different layers")),
        }
    }

    /// The versions of what was packaged into a system image.
    pub fn components(&self) -> BTreeMap<String, String> {
        let listed = self.entry.annotation(key::COMPONENTS).unwrap_or_default().split(',');
        listed
            .filter_map(|part| part.split_once('='))
            .map(|(name, version)| (name.into(), version.into()))
            .collect()
    }
}

/// Each blob once, in order of first appearance.
pub fn distinct<'a>(blobs: impl IntoIterator<Item = &'a Descriptor>) -> Vec<&'a Descriptor> {
    let mut seen = std::collections::HashSet::new();
    blobs.into_iter().filter(|blob| seen.insert(&blob.digest)).collect()
}

pub fn total_size<'a>(blobs: impl IntoIterator<Item = &'a Descriptor>) -> u64 {
    distinct(blobs).iter().fold(0, |sum, blob| sum.saturating_add(blob.size))
}
