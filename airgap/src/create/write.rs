//! The bundle's file. Documents come first, so that a truncated copy can still name the images that it lost.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use keelson_core::{Code, Events, Finding};

use super::{Created, Part, Recipe, cannot_write};
use crate::archive::{TarWriter, docker_entry};
use crate::bundle::{Bundle, CHECKSUMS, checksums};
use crate::digest::{CHUNK, Hashing, expect_digest, invalid};
use crate::image::{Image, total_size};
use crate::inventory::Inventory;
use crate::oci::{self, Descriptor, Index, key};
use crate::signature::signature_path;

pub(super) fn write(
    parts: &[Part],
    recipe: &Recipe,
    out: &Path,
    events: &Events,
) -> Result<Created, Finding> {
    events.status(format!("writing {}", out.display()));
    let partial = out.with_added_extension("partial");
    let failed = |error: io::Error| match error.kind() {
        io::ErrorKind::InvalidData => {
            Finding::error(Code::ImageSourceDamaged, "an image is damaged in its source")
                .caused_by(&error)
                .remedy("Get the archive or the bundle that it came from again.")
        }
        _ => cannot_write(out, &error),
    };
    let write = || {
        let created = write_file(parts, recipe, &partial, events).map_err(failed)?;
        // The reader has the limits, so only it can say that the site will be able to open this.
        Bundle::open(&partial)?;
        publish(created, recipe, out, events).map_err(failed)
    };
    write().inspect_err(|_| _ = fs::remove_file(&partial))
}

/// Reports how much of the bundle is written.
struct Shown<'a> {
    file: &'a File,
    written: u64,
    total: u64,
    events: &'a Events,
}

impl Write for Shown<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.file.write(bytes)?;
        self.written += count as u64;
        self.events.transfer("writing the bundle", self.written, self.total);
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

fn write_file(parts: &[Part], recipe: &Recipe, path: &Path, events: &Events) -> io::Result<Created> {
    let file = File::create(path)?;
    let total = total_size(parts.iter().flat_map(|part| part.image.family().flat_map(|image| &image.layers)));
    let shown = Shown { file: &file, written: 0, total, events };
    let mut tar = TarWriter::new(Hashing::new(BufWriter::with_capacity(CHUNK, shown)));
    let inventory = write_members(&mut tar, parts, recipe)?;
    let written = tar.finish()?;
    file.sync_all()?;
    let (size, sha256) = (written.length, written.digest().hex().to_owned());
    Ok(Created { file: path.to_owned(), size, sha256, signature: None, bytes_fetched: 0, inventory })
}

/// Gives the file its name, with its checksum and signature beside it.
fn publish(created: Created, recipe: &Recipe, out: &Path, events: &Events) -> io::Result<Created> {
    let signature = recipe.sign_with.as_ref().map(|key| key.sign(File::open(&created.file)?)).transpose()?;
    // They speak of the file that is being replaced, so they go first.
    remove_if_there(&out.with_added_extension("sha256"))?;
    if remove_if_there(&signature_path(out))? && signature.is_none() {
        events.step(format!("removed {}, which signed the former bundle", signature_path(out).display()));
    }
    fs::rename(&created.file, out)?;

    let name = out.file_name().unwrap_or_default().to_string_lossy();
    fs::write(out.with_added_extension("sha256"), format!("{}  {name}\n", created.sha256))?;
    let signature = signature
        .map(|text| fs::write(signature_path(out), text).map(|()| signature_path(out)))
        .transpose()?;
    Ok(Created { file: out.to_owned(), signature, ..created })
}

/// Returns whether it was there.
fn remove_if_there(path: &Path) -> io::Result<bool> {
    match fs::remove_file(path) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error),
    }
}

fn write_members(tar: &mut TarWriter<impl Write>, parts: &[Part], recipe: &Recipe) -> io::Result<Inventory> {
    let images: Vec<Image> = parts.iter().map(|part| part.image.clone()).collect();
    let manifests: BTreeMap<_, _> = recipe
        .manifests
        .iter()
        .map(|(url, bytes)| (url, Descriptor::of("application/yaml", bytes)))
        .collect();
    let mut index = Index::new(images.iter().map(|image| image.entry.clone()).collect());
    index.annotations.insert(key::CHECKSUMS.to_owned(), CHECKSUMS.to_owned());
    index.annotations.extend(
        recipe.system.iter().map(|system| (key::KUBERNETES.to_owned(), system.kubernetes.to_string())),
    );
    if !manifests.is_empty() {
        index.annotations.insert(key::ADDON_MANIFESTS.to_owned(), serde_json::to_string(&manifests)?);
    }
    if !recipe.skipped.is_empty() {
        index.annotations.insert(key::SKIPPED.to_owned(), Vec::from_iter(recipe.skipped.clone()).join(","));
    }
    let inventory = Inventory::of(&index, &images, &recipe.manifests);

    let mut documents = vec![
        ("oci-layout", oci::LAYOUT_MARK.to_vec()),
        ("index.json", oci::json(&index)?),
        ("inventory.json", serde_json::to_vec_pretty(&inventory)?),
    ];
    if let Some(appliance) = images.iter().find(|image| image.entry.annotation(key::APPLIANCE).is_some()) {
        documents.push(("manifest.json", oci::json(&[docker_entry(appliance)])?));
    }
    for (name, bytes) in &documents {
        tar.bytes(name, bytes)?;
    }
    tar.bytes(CHECKSUMS, checksums(&documents).as_bytes())?;

    let mut written = HashSet::new();
    for (blob, bytes) in manifests.values().zip(recipe.manifests.values()) {
        if written.insert(&blob.digest) {
            tar.bytes(&blob.digest.path(), bytes)?;
        }
    }
    let all = || parts.iter().flat_map(|part| part.image.family().map(move |image| (part, image)));
    let documents = all().flat_map(|(part, image)| image.documents().map(move |blob| (part, blob)));
    let layers = all().flat_map(|(part, image)| image.layers.iter().map(move |blob| (part, blob)));
    for (part, blob) in documents.chain(layers).filter(|(_, blob)| written.insert(&blob.digest)) {
        copy_blob(tar, part, blob).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData | io::ErrorKind::NotFound => {
                invalid(format!("{}: {error}", part.image.name))
            }
            _ => error,
        })?;
    }
    Ok(inventory)
}

fn copy_blob(tar: &mut TarWriter<impl Write>, part: &Part, blob: &Descriptor) -> io::Result<()> {
    let (files, path) =
        part.blobs.get(&blob.digest).ok_or_else(|| invalid(format!("{} is missing", blob.digest)))?;
    let mut content = Hashing::new(files.member(path)?);
    tar.file(&blob.digest.path(), blob.size, &mut content)?;
    expect_digest(&blob.digest, &content.digest())
}
