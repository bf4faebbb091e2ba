//! Writes an archive while the database streams in.

use std::io::{self, BufWriter, Write};

use aws_lc_rs::digest::{Context, SHA256};
use jiff::Timestamp;
use zstd::stream::raw::CParameter;

use super::{DATABASE, MANIFEST, PIECE, SEAL_HEADER};
use crate::IncludedFile;

/// The fastest that beats zip on Kubernetes data. Negative levels leave base64 uncompressed.
const LEVEL: i32 = 1;
/// Together these bound the compressor's memory, whatever the size of the database.
const MOST_WORKERS: usize = 4;
const JOB_SIZE: u32 = 1 << 20;

pub struct ArchiveWriter<W: Write> {
    encoder: zstd::Encoder<'static, Hashing<BufWriter<W>>>,
    database_size: u64,
    created: Timestamp,
}

impl<W: Write> ArchiveWriter<W> {
    pub fn new(output: W, database_size: u64, created: Timestamp) -> io::Result<Self> {
        let output = Hashing { inner: BufWriter::with_capacity(PIECE, output), hash: Context::new(&SHA256) };
        let mut encoder = zstd::Encoder::new(output, LEVEL)?;
        encoder.include_checksum(true)?;
        encoder.multithread(
            std::thread::available_parallelism().map_or(1, usize::from).min(MOST_WORKERS) as u32
        )?;
        encoder.set_parameter(CParameter::JobSize(JOB_SIZE))?;

        let mut header = header(database_size, 0o600, created);
        header.set_path(DATABASE)?;
        header.set_cksum();
        encoder.write_all(header.as_bytes())?;
        Ok(Self { encoder, database_size, created })
    }

    pub fn database(&mut self, piece: &[u8]) -> io::Result<()> {
        self.encoder.write_all(piece)
    }

    pub fn finish(mut self, files: &[IncludedFile], manifest: &[u8]) -> io::Result<()> {
        let padding = self.database_size.next_multiple_of(512) - self.database_size;
        self.encoder.write_all(&[0; 512][..padding as usize])?;
        let mut tar = tar::Builder::new(self.encoder);
        let files = files.iter().map(|file| (file.path.as_str(), file.mode, &file.bytes[..]));
        for (path, mode, bytes) in files.chain([(MANIFEST, 0o600, manifest)]) {
            tar.append_data(&mut header(bytes.len() as u64, mode, self.created), path, bytes)?;
        }
        let Hashing { mut inner, hash } = tar.into_inner()?.finish()?;
        inner.write_all(&SEAL_HEADER)?;
        inner.write_all(hash.finish().as_ref())?;
        inner.flush()
    }
}

fn header(size: u64, mode: u32, created: Timestamp) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(tar::EntryType::Regular);
    header.set_size(size);
    header.set_mode(mode);
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(created.as_second().unsigned_abs());
    header
}

struct Hashing<W> {
    inner: W,
    hash: Context,
}

impl<W: Write> Write for Hashing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.inner.write(bytes)?;
        self.hash.update(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}
