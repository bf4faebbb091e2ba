//! Takes in what `etcdctl snapshot save` writes, a bbolt file and then its SHA-256, and checks both.

use std::fs::File;
use std::io::{Read, Write};
use std::sync::mpsc;

use aws_lc_rs::digest::{Context, SHA256};
use keelson_core::{Code, Finding, units};

use super::{damaged, oversized, truncated, undecodable};
use crate::bolt::{Database, META_LENGTH, Meta, Sieve};
use crate::mvcc::{self, Contents};
use crate::scratch_failed;

/// Large enough to make hand-overs between threads cheap, small enough to stay in a core's cache.
pub const PIECE: usize = 512 << 10;
const HASH: usize = 32;

pub struct Intake {
    file: File,
    sieve: Option<Sieve>,
    stated: Option<u64>,
    taken: u64,
    head: Vec<u8>,
    hash: Context,
    /// The last bytes so far, which are not hashed unless more follow.
    tail: Vec<u8>,
}

pub struct Checked {
    pub database: Database,
    pub contents: Contents,
    pub size: u64,
    pub sha256: String,
}

impl Intake {
    pub fn new(file: File) -> Self {
        let (head, tail) = (Vec::new(), Vec::new());
        Self { file, sieve: None, stated: None, taken: 0, head, hash: Context::new(&SHA256), tail }
    }

    /// Checks all, and keeps of the changes before `revision` little more than the tree above them.
    /// The contents come out right for a database that has reached that revision.
    pub fn keeping_from(file: File, revision: i64) -> Self {
        let is_old =
            move |key: &[u8], value: &[u8]| mvcc::decode(key, value).is_ok_and(|it| it.revision < revision);
        Self { sieve: Some(Sieve::new(is_old)), ..Self::new(file) }
    }

    /// Holds the input to a size that its container states. The disk is often etcd's own, and must not fill.
    pub fn expect(&mut self, size: u64) -> Result<(), Finding> {
        if let Some(stated) = self.stated.filter(|stated| size > *stated) {
            return Err(oversized(format!(
                "its record states a database of {stated} bytes, and it holds {size}"
            )));
        }
        self.stated = Some(size);
        let disk = nix::sys::statvfs::fstatvfs(&self.file).ok().filter(|disk| disk.blocks() > 0);
        match disk.map(|disk| disk.blocks_available().saturating_mul(disk.fragment_size())) {
            Some(free) if free < size && self.sieve.is_none() => {
                let why =
                    format!("the database has {}, and {} is free", units::bytes(size), units::bytes(free));
                Err(scratch_failed(&std::io::Error::new(std::io::ErrorKind::StorageFull, why)))
            }
            _ => Ok(()),
        }
    }

    pub fn take(&mut self, piece: &[u8]) -> Result<(), Finding> {
        self.taken += piece.len() as u64;
        if let Some(stated) = self.stated.filter(|stated| self.taken > *stated) {
            return Err(oversized(format!("the database goes on after its stated {stated} bytes")));
        }
        self.head.extend(piece.iter().take(META_LENGTH - self.head.len()));
        if self.head.len() == META_LENGTH && !Meta::has_magic(&self.head) {
            return Err(damaged("what should be etcd's database does not start like one"));
        }
        let (body, end) = piece.split_at(piece.len().saturating_sub(HASH));
        self.tail.extend_from_slice(end);
        let released = self.tail.len().saturating_sub(HASH);
        self.hash.update(self.tail.drain(..released).as_slice());
        self.hash.update(body);
        let kept = match &mut self.sieve {
            Some(sieve) => sieve.take(piece, &self.file),
            None => self.file.write_all(piece),
        };
        kept.map_err(|error| scratch_failed(&error))
    }

    /// Reads on this thread, which decrypts and decompresses, while another hashes and writes.
    pub fn take_all(&mut self, input: &mut dyn Read) -> Result<(), Finding> {
        let (full, to_take) = mpsc::sync_channel::<(Vec<u8>, usize)>(4);
        let (emptied, spare) = mpsc::channel();
        std::thread::scope(|scope| {
            let taker = scope.spawn(move || {
                to_take.into_iter().try_for_each(|(buffer, length)| {
                    self.take(&buffer[..length]).map(|()| drop(emptied.send(buffer)))
                })
            });
            let read = loop {
                let mut buffer = spare.try_recv().unwrap_or_else(|_| vec![0; PIECE]);
                match fill(input, &mut buffer) {
                    Ok(length) if length > 0 && full.send((buffer, length)).is_ok() => {}
                    other => break other.map(drop).map_err(undecodable),
                }
            };
            drop(full);
            taker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(read)
        })
    }

    pub fn finish(self) -> Result<Checked, Finding> {
        let pages = Meta::parse(&self.head).map_or(0, |meta| meta.size());
        if self.taken < pages.max(META_LENGTH as u64) {
            return Err(truncated(format!("the database ends after {} of {pages} bytes", self.taken)));
        }
        if self.taken.is_multiple_of(512) {
            return Err(Finding::error(
                Code::SnapshotWithoutHash,
                "it lacks etcd's SHA-256, so cannot be verified",
            )
            .evidence("it is truncated, or is a copy of member/snap/db and not a snapshot")
            .remedy(
                "Use another snapshot. `etcdutl snapshot restore --skip-hash-check` takes a copied db.",
            ));
        }
        if self.taken < pages + HASH as u64 {
            return Err(truncated("the database ends inside etcd's SHA-256"));
        }
        let (computed, stored) = (hex::encode(self.hash.finish()), hex::encode(&self.tail));
        if computed != stored {
            return Err(damaged(format!(
                "SHA-256 checksum mismatch: etcd wrote {stored}, the data has {computed}"
            )));
        }
        let database = match self.sieve {
            Some(sieve) => sieve.finish(self.file, self.taken)?,
            None => Database::open(self.file)?,
        };
        Ok(Checked { contents: mvcc::check(&database)?, database, size: self.taken, sha256: stored })
    }
}

fn fill(input: &mut dyn Read, buffer: &mut [u8]) -> std::io::Result<usize> {
    let mut length = 0;
    while length < buffer.len() {
        match input.read(&mut buffer[length..])? {
            0 => break,
            more => length += more,
        }
    }
    Ok(length)
}
