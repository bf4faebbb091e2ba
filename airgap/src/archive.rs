//! Writes tar streams: for `docker load`, for `ctr images import`, and the bundle itself.

use std::io::{self, BufReader, Read, Write};

use crate::digest::{CHUNK, copy, invalid};
use crate::files::{Files, Section};
use crate::image::{Image, distinct};
use crate::oci::{self, Descriptor, DockerEntry, Index};

/// Records no owner and no time, so that the same members give the same bytes.
pub struct TarWriter<W: Write>(tar::Builder<W>);

impl<W: Write> TarWriter<W> {
    pub fn new(to: W) -> Self {
        Self(tar::Builder::new(to))
    }

    pub fn file(&mut self, name: &str, size: u64, content: impl Read) -> io::Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_path(name)?;
        header.set_entry_type(tar::EntryType::Regular);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        header.set_size(size);
        header.set_cksum();
        let mut content = BufReader::with_capacity(CHUNK, content.take(size));
        self.0.append(&header, &mut content)?;
        match content.into_inner().limit() {
            0 => Ok(()),
            lacking => Err(invalid(format!("{name} ended after {} of {size} bytes", size - lacking))),
        }
    }

    pub fn bytes(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.file(name, bytes.len() as u64, bytes)
    }

    pub fn blob(&mut self, files: &Files, blob: &Descriptor) -> io::Result<()> {
        self.file(&blob.digest.path(), blob.size, files.blob(blob)?)
    }

    pub fn finish(self) -> io::Result<W> {
        let mut to = self.0.into_inner()?;
        to.flush().map(|()| to)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Compression {
    None,
    Gzip,
    Zstd,
}

impl Compression {
    /// By content, as engines decide it: media types are not always true.
    pub fn of(section: &Section) -> io::Result<Self> {
        Ok(match section.peek(4)?[..] {
            [0x1f, 0x8b, ..] => Self::Gzip,
            [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => Self::Zstd,
            _ => Self::None,
        })
    }

    pub fn media_type(self) -> String {
        match self {
            Self::None => oci::LAYER.to_owned(),
            Self::Gzip => format!("{}+gzip", oci::LAYER),
            Self::Zstd => format!("{}+zstd", oci::LAYER),
        }
    }
}

pub fn decompress(section: Section) -> io::Result<Box<dyn Read>> {
    Ok(match Compression::of(&section)? {
        Compression::None => Box::new(section),
        Compression::Gzip => Box::new(flate2::read::MultiGzDecoder::new(section)),
        Compression::Zstd => Box::new(zstd::Decoder::new(section)?),
    })
}

/// An OCI layout of these images, under these index entries.
pub fn write_oci(files: &Files, images: &[(Descriptor, &Image)], to: impl Write) -> io::Result<()> {
    let mut tar = TarWriter::new(to);
    tar.bytes("oci-layout", oci::LAYOUT_MARK)?;
    tar.bytes(
        "index.json",
        &oci::json(&Index::new(images.iter().map(|(entry, _)| entry.clone()).collect()))?,
    )?;
    for blob in distinct(images.iter().flat_map(|(_, image)| image.blobs())) {
        tar.blob(files, blob)?;
    }
    tar.finish().map(drop)
}

pub fn docker_entry(image: &Image) -> DockerEntry {
    DockerEntry {
        config: image.config.digest.path(),
        repo_tags: Some(vec![keelson_images::engine_name(&image.name.to_string())]),
        layers: image.layers.iter().map(|layer| layer.digest.path()).collect(),
    }
}

/// An archive for `docker load`.
pub fn write_docker(files: &Files, images: &[Image], reads_zstd: bool, to: impl Write) -> io::Result<()> {
    let mut tar = TarWriter::new(to);
    tar.bytes("manifest.json", &oci::json(&images.iter().map(docker_entry).collect::<Vec<_>>())?)?;
    for blob in distinct(images.iter().flat_map(|image| image.layers.iter().chain([&image.config]))) {
        let section = files.blob(blob)?;
        if reads_zstd || Compression::of(&section)? != Compression::Zstd {
            tar.blob(files, blob)?;
        } else {
            // A tar header comes first and needs the length. Decompressing twice is cheaper than a spool file.
            let size = copy(decompress(section.clone())?, io::sink())?;
            tar.file(&blob.digest.path(), size, decompress(section)?)?;
        }
    }
    tar.finish().map(drop)
}
