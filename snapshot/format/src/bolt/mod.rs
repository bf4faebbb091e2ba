//! Reads a bbolt file that may be damaged: every offset is bounded, and no page is visited twice.

mod sieve;
mod walk;

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use keelson_core::{Code, Finding};

use self::sieve::Outline;
pub(crate) use self::sieve::Sieve;
use self::walk::{Bucket, Walk};

const MAGIC: u32 = 0xED0C_DAED;
const PAGE_HEADER: usize = 16;
const ELEMENT: usize = 16;
const BRANCH: u16 = 1;
const LEAF: u16 = 2;
/// A page header and the meta record after it.
pub(crate) const META_LENGTH: usize = 80;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Damaged(String),
    #[error("cannot read the database")]
    Read(#[from] io::Error),
}

impl From<Error> for Finding {
    fn from(error: Error) -> Self {
        match error {
            Error::Damaged(why) => Finding::error(Code::DatabaseDamaged, "the etcd database is corrupt")
                .evidence(why)
                .remedy("Use an earlier snapshot. If new ones are corrupt too, replace the member that they come from."),
            Error::Read(error) => crate::scratch_failed(&error),
        }
    }
}

pub fn damaged<T>(why: impl Into<String>) -> Result<T, Error> {
    Err(Error::Damaged(why.into()))
}

fn bytes_at<const N: usize>(bytes: &[u8], at: usize) -> Result<[u8; N], Error> {
    match bytes.get(at..).and_then(<[u8]>::first_chunk) {
        Some(field) => Ok(*field),
        None => damaged("a field lies outside its page"),
    }
}

fn u32_at(bytes: &[u8], at: usize) -> Result<usize, Error> {
    Ok(u32::from_le_bytes(bytes_at(bytes, at)?) as usize)
}

fn u64_at(bytes: &[u8], at: usize) -> Result<u64, Error> {
    Ok(u64::from_le_bytes(bytes_at(bytes, at)?))
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Meta {
    page_size: u64,
    root: u64,
    pages: u64,
    transaction: u64,
}

impl Meta {
    pub(crate) fn has_magic(page: &[u8]) -> bool {
        page.get(PAGE_HEADER..PAGE_HEADER + 4) == Some(&MAGIC.to_le_bytes())
    }

    pub(crate) fn parse(page: &[u8]) -> Result<Self, Error> {
        let record: [u8; META_LENGTH - PAGE_HEADER] = bytes_at(page, PAGE_HEADER)?;
        let fnv = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
        if !Self::has_magic(page)
            || record[..56].iter().fold(0xcbf2_9ce4_8422_2325, fnv) != u64_at(&record, 56)?
        {
            return damaged("a meta page fails its checksum");
        }
        let (version, page_size) = (u32_at(&record, 4)?, u32_at(&record, 8)? as u64);
        let meta = Self {
            page_size,
            root: u64_at(&record, 16)?,
            pages: u64_at(&record, 40)?,
            transaction: u64_at(&record, 48)?,
        };
        if version != 2 {
            return damaged(format!("bbolt format {version} is not known"));
        }
        if !page_size.is_power_of_two() || !(512..=1 << 20).contains(&page_size) || meta.pages > 1 << 36 {
            return damaged(format!("{} pages of {page_size} bytes cannot be", meta.pages));
        }
        Ok(meta)
    }

    pub(crate) fn size(&self) -> u64 {
        self.pages * self.page_size
    }
}

#[derive(Debug)]
pub struct Database {
    file: File,
    meta: Meta,
    /// The leaves that a [`Sieve`] left out of the file, by page.
    outlines: Vec<Outline>,
}

struct Entry<'a> {
    key: &'a [u8],
    value: &'a [u8],
    is_bucket: bool,
}

fn kind_and_count(node: &[u8]) -> Result<(u16, u16), Error> {
    Ok((u16::from_le_bytes(bytes_at(node, 8)?), u16::from_le_bytes(bytes_at(node, 10)?)))
}

/// Where each element of a node starts.
fn elements(count: u16) -> impl Iterator<Item = usize> {
    (0..usize::from(count)).map(|index| PAGE_HEADER + index * ELEMENT)
}

fn span(node: &[u8], start: usize, length: usize) -> Result<&[u8], Error> {
    match node.get(start..start.saturating_add(length)) {
        Some(bytes) => Ok(bytes),
        None => damaged("an entry lies outside its page"),
    }
}

/// Its element has flags, the key's distance and length, and the length of the value that follows the key.
fn leaf_entry(node: &[u8], at: usize) -> Result<Entry<'_>, Error> {
    let start = at.saturating_add(u32_at(node, at + 4)?);
    let key = span(node, start, u32_at(node, at + 8)?)?;
    let value = span(node, start + key.len(), u32_at(node, at + 12)?)?;
    Ok(Entry { key, value, is_bucket: u32_at(node, at)? & 1 != 0 })
}

impl Database {
    /// Takes the newer of the valid meta pages, as bbolt does. Whatever follows the last page is ignored.
    pub fn open(file: File) -> Result<Self, Error> {
        let length = file.metadata()?.len();
        let meta_at = |offset: u64| {
            let mut page = [0; META_LENGTH];
            if length < offset + META_LENGTH as u64 {
                return damaged("it ends inside its meta pages");
            }
            file.read_exact_at(&mut page, offset)?;
            Meta::parse(&page)
        };
        let first = meta_at(0);
        let meta = match (meta_at(first.as_ref().map_or(4096, |meta| meta.page_size)), first) {
            (Ok(second), Ok(first)) if second.transaction > first.transaction => second,
            (Ok(second), Err(_)) => second,
            (_, first) => first?,
        };
        if meta.size() > length {
            return damaged(format!("it is truncated: {length} of {} bytes", meta.size()));
        }
        Ok(Self { file, meta, outlines: Vec::new() })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn page_size(&self) -> u64 {
        self.meta.page_size
    }

    /// The id of the last transaction.
    pub fn transaction(&self) -> u64 {
        self.meta.transaction
    }

    /// The name and raw value of each top-level bucket.
    pub fn buckets(&self) -> Result<Vec<Bucket>, Error> {
        Walk::new(self).buckets()
    }

    /// The bytes of its pages, used or free.
    pub fn size(&self) -> u64 {
        self.meta.size()
    }

    /// Calls `visit` with each key and value of a top-level bucket, in order. A missing bucket is empty.
    pub fn for_each(
        &self,
        bucket: &str,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut walk = Walk::new(self);
        for (_, header) in walk.buckets()?.iter().filter(|(name, _)| name == bucket.as_bytes()) {
            walk.bucket(header, &mut |entry| visit(entry.key, entry.value))?;
        }
        Ok(())
    }

    /// One value of a small bucket.
    pub fn get(&self, bucket: &str, key: &str) -> Result<Option<Vec<u8>>, Error> {
        let mut found = None;
        self.for_each(bucket, |candidate, value| {
            if candidate == key.as_bytes() {
                found = Some(value.to_vec());
            }
            Ok(())
        })?;
        Ok(found)
    }

    /// Checks every page in use, and shows `visit` each bucket's name, keys and values. Gives the names.
    pub fn check(
        &self,
        mut visit: impl FnMut(&[u8], &[u8], &[u8]) -> Result<(), Error>,
    ) -> Result<Vec<Vec<u8>>, Error> {
        let mut walk = Walk::new(self);
        let buckets = walk.buckets()?;
        for (name, header) in &buckets {
            walk.bucket(header, &mut |entry| match entry.is_bucket {
                true => damaged("it has nested buckets, which etcd never makes"),
                false => visit(name, entry.key, entry.value),
            })?;
        }
        Ok(buckets.into_iter().map(|(name, _)| name).collect())
    }
}
