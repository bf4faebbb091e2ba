//! Checks a database that streams by without keeping the whole of it.
//!
//! Nearly all pages are leaves that can be judged alone, and of those the walk of the tree needs only the
//! first and last key. The other pages go to their places in a sparse file. Which pages are free is known
//! only at the end, so every page that bears its own number is taken for the start of a node.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::{Database, Error, LEAF, META_LENGTH, Meta, elements, kind_and_count, leaf_entry, u32_at, u64_at};

/// A longer leaf is kept, so that it need not be held in memory.
const LONGEST_LEAF: u64 = 4 << 20;
/// That of a revision in etcd's bucket `key`.
const LONGEST_KEY: usize = 18;

type IsSpare = Box<dyn Fn(&[u8], &[u8]) -> bool + Send>;

pub(crate) struct Sieve {
    is_spare: IsSpare,
    meta: Option<Meta>,
    /// What has come from the start of page `next`.
    pending: Vec<u8>,
    next: u64,
    /// The end of the last node that is kept.
    keep_until: u64,
    outlines: Vec<Outline>,
}

/// A sound leaf that was not kept.
#[derive(Debug)]
pub(super) struct Outline {
    pub id: u64,
    pub overflow: u32,
    pub first: Key,
    pub last: Key,
}

#[derive(Debug)]
pub(super) struct Key([u8; LONGEST_KEY], u8);

impl Key {
    fn new(key: &[u8]) -> Option<Self> {
        let mut bytes = [0; LONGEST_KEY];
        bytes.get_mut(..key.len())?.copy_from_slice(key);
        Some(Self(bytes, key.len() as u8))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0[..usize::from(self.1)]
    }
}

impl Sieve {
    /// A leaf is left out if `is_spare` accepts each of its keys and values.
    pub fn new(is_spare: impl Fn(&[u8], &[u8]) -> bool + Send + 'static) -> Self {
        let is_spare = Box::new(is_spare);
        Self { is_spare, meta: None, pending: Vec::new(), next: 0, keep_until: 2, outlines: Vec::new() }
    }

    pub fn take(&mut self, piece: &[u8], file: &File) -> io::Result<()> {
        self.pending.extend_from_slice(piece);
        if self.meta.is_none() && self.pending.len() >= META_LENGTH {
            // Without a page size nothing can be left out, and no page counts as in use.
            let unknown = Meta { page_size: 4096, root: 0, pages: 0, transaction: 0 };
            let parsed = Meta::parse(&self.pending);
            self.keep_until = if parsed.is_ok() { 2 } else { u64::MAX };
            self.meta = Some(parsed.unwrap_or(unknown));
        }
        let Some(Meta { page_size, pages, .. }) = self.meta else { return Ok(()) };
        let mut rest = self.pending.as_slice();
        while let Some((page, after)) = rest.split_at_checked(page_size as usize) {
            let id = self.next;
            if u64_at(page, 0).is_ok_and(|own| own == id) {
                let overflow = u32_at(page, 12).unwrap_or_default() as u32;
                let (end, length) = (id + 1 + u64::from(overflow), (1 + u64::from(overflow)) * page_size);
                let is_leaf = kind_and_count(page).is_ok_and(|(kind, _)| kind == LEAF);
                let mut keys = None;
                if is_leaf && end <= pages && length <= LONGEST_LEAF {
                    let Some(leaf) = rest.get(..length as usize) else { break };
                    keys = outer_keys(leaf, &self.is_spare);
                }
                match keys {
                    Some((first, last)) => self.outlines.push(Outline { id, overflow, first, last }),
                    None => self.keep_until = self.keep_until.max(end),
                }
            }
            if id < self.keep_until {
                file.write_all_at(page, id * page_size)?;
            }
            (self.next, rest) = (id + 1, after);
        }
        let done = self.pending.len() - rest.len();
        self.pending.drain(..done);
        Ok(())
    }

    /// Of each leaf that was left out, the database shows only the last key, and no value.
    pub fn finish(self, file: File, length: u64) -> Result<Database, Error> {
        file.set_len(length)?;
        Ok(Database { outlines: self.outlines, ..Database::open(file)? })
    }
}

/// The first and last key of a sound leaf that has only spare entries.
fn outer_keys(leaf: &[u8], is_spare: &IsSpare) -> Option<(Key, Key)> {
    let (mut first, mut last): (_, &[u8]) = (None, b"");
    for at in elements(kind_and_count(leaf).ok()?.1) {
        let entry = leaf_entry(leaf, at).ok()?;
        if entry.is_bucket || entry.key <= last || !is_spare(entry.key, entry.value) {
            return None;
        }
        last = entry.key;
        first.get_or_insert(last);
    }
    Some((Key::new(first?)?, Key::new(last)?))
}
