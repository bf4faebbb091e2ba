//! Reads a bbolt file that may be damaged: every offset is bounded, and no page is visited twice.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use keelson_core::Finding;

const MAGIC: u32 = 0xED0C_DAED;
const PAGE_HEADER: usize = 16;
const ELEMENT: usize = 16;
const BUCKET_HEADER: usize = 16;
const BRANCH: u16 = 1;
const LEAF: u16 = 2;
/// A page header and the meta record after it.
pub(crate) const META_LENGTH: usize = 80;
/// Every branch has two children or more, so no honest tree is this deep.
const DEEPEST: usize = 48;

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
            Error::Damaged(why) => Finding::error("database-damaged", "the etcd database is corrupt")
                .evidence(why)
                .remedy("Use an earlier snapshot. If new ones are corrupt too, replace the member that they come from."),
            Error::Read(error) => crate::scratch_failed(&error),
        }
    }
}

pub(crate) fn damaged<T>(why: impl Into<String>) -> Result<T, Error> {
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
}

struct Entry<'a> {
    key: &'a [u8],
    value: &'a [u8],
    is_bucket: bool,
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
        Ok(Self { file, meta })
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
    pub(crate) fn check(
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

type Visit<'a> = &'a mut dyn FnMut(Entry<'_>) -> Result<(), Error>;
type Bucket = (Vec<u8>, Vec<u8>);

struct Walk<'a> {
    database: &'a Database,
    /// One bit a page.
    seen: Vec<u64>,
    /// Buffers to use again, one for each level of the tree.
    spare: Vec<Vec<u8>>,
    /// Empty at the start of a bucket, since no key is.
    last_key: Vec<u8>,
}

impl<'a> Walk<'a> {
    fn new(database: &'a Database) -> Self {
        let seen = vec![0; database.meta.pages.div_ceil(64) as usize];
        Self { database, seen, spare: Vec::new(), last_key: Vec::new() }
    }

    fn buckets(&mut self) -> Result<Vec<Bucket>, Error> {
        let mut buckets = Vec::new();
        self.page(self.database.meta.root, b"", 0, &mut |entry| {
            if !entry.is_bucket || buckets.len() > 1000 {
                return damaged("its root is not a short list of buckets");
            }
            buckets.push((entry.key.to_vec(), entry.value.to_vec()));
            Ok(())
        })?;
        Ok(buckets)
    }

    fn bucket(&mut self, header: &[u8], visit: Visit<'_>) -> Result<(), Error> {
        self.last_key.clear();
        match u64_at(header, 0)? {
            // A small bucket's only page follows its header.
            0 => self.node(header.get(BUCKET_HEADER..).unwrap_or_default(), b"", DEEPEST, visit),
            root => self.page(root, b"", 0, visit),
        }
    }

    fn claim(&mut self, id: u64) -> Result<(), Error> {
        if !(2..self.database.meta.pages).contains(&id) {
            return damaged(format!("page {id} is outside the database"));
        }
        let (word, bit) = (&mut self.seen[(id / 64) as usize], 1 << (id % 64));
        if *word & bit != 0 {
            return damaged(format!("page {id} is used twice"));
        }
        *word |= bit;
        Ok(())
    }

    /// `floor` is the key by which the parent finds this page.
    fn page(&mut self, id: u64, floor: &[u8], depth: usize, visit: Visit<'_>) -> Result<(), Error> {
        self.claim(id)?;
        let (file, page_size) = (&self.database.file, self.database.meta.page_size);
        let mut buffer = self.spare.pop().unwrap_or_else(|| vec![0; page_size as usize]);
        file.read_exact_at(&mut buffer[..page_size as usize], id * page_size)?;
        if u64_at(&buffer, 0)? != id {
            return damaged(format!("page {id} calls itself page {}", u64_at(&buffer, 0)?));
        }
        let overflow = u32_at(&buffer, 12)? as u64;
        (1..=overflow).try_for_each(|extra| self.claim(id + extra))?;
        let length = ((1 + overflow) * page_size) as usize;
        if buffer.len() < length {
            buffer.resize(length, 0);
        }
        file.read_exact_at(&mut buffer[page_size as usize..length], (id + 1) * page_size)?;
        self.node(&buffer[..length], floor, depth, visit).map_err(|error| match error {
            Error::Damaged(why) if !why.starts_with("page ") => Error::Damaged(format!("page {id}: {why}")),
            other => other,
        })?;
        self.spare.push(buffer);
        Ok(())
    }

    fn node(&mut self, node: &[u8], floor: &[u8], depth: usize, visit: Visit<'_>) -> Result<(), Error> {
        let kind = u16::from_le_bytes(bytes_at(node, 8)?);
        let count = usize::from(u16::from_le_bytes(bytes_at(node, 10)?));
        if kind != LEAF && (kind != BRANCH || count == 0 || depth >= DEEPEST) {
            return damaged(format!("a page of type {kind:#x} with {count} entries does not belong here"));
        }
        let span = |start: usize, length: usize| match node.get(start..start.saturating_add(length)) {
            Some(bytes) => Ok(bytes),
            None => damaged("an entry lies outside its page"),
        };
        for at in (0..count).map(|index| PAGE_HEADER + index * ELEMENT) {
            // A leaf's element starts with flags; the position and length of the key follow in both.
            let fields = if kind == LEAF { at + 4 } else { at };
            let start = at.saturating_add(u32_at(node, fields)?);
            let key = span(start, u32_at(node, fields + 4)?)?;
            if key < floor || key <= self.last_key.as_slice() {
                return damaged("keys are out of order");
            }
            if kind == BRANCH {
                self.page(u64_at(node, at + 8)?, key, depth + 1, visit)?;
            } else {
                key.clone_into(&mut self.last_key);
                let value = span(start + key.len(), u32_at(node, at + 12)?)?;
                visit(Entry { key, value, is_bucket: u32_at(node, at)? & 1 != 0 })?;
            }
        }
        Ok(())
    }
}
