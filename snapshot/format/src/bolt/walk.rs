//! Visits a database's trees in the order of their keys, checking each page on the way.

use std::os::unix::fs::FileExt;

use super::{
    BRANCH, Database, Entry, Error, LEAF, Outline, damaged, elements, kind_and_count, leaf_entry, span,
    u32_at, u64_at,
};

const BUCKET_HEADER: usize = 16;
/// Every branch has two children or more, so no honest tree is this deep.
const DEEPEST: usize = 48;

type Visit<'a> = &'a mut dyn FnMut(Entry<'_>) -> Result<(), Error>;
pub(super) type Bucket = (Vec<u8>, Vec<u8>);

pub(super) struct Walk<'a> {
    database: &'a Database,
    /// One bit a page.
    seen: Vec<u64>,
    /// Buffers to use again, one for each level of the tree.
    spare: Vec<Vec<u8>>,
    /// Empty at the start of a bucket, since no key is.
    last_key: Vec<u8>,
}

impl<'a> Walk<'a> {
    pub fn new(database: &'a Database) -> Self {
        let seen = vec![0; database.meta.pages.div_ceil(64) as usize];
        Self { database, seen, spare: Vec::new(), last_key: Vec::new() }
    }

    pub fn buckets(&mut self) -> Result<Vec<Bucket>, Error> {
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

    pub fn bucket(&mut self, header: &[u8], visit: Visit<'_>) -> Result<(), Error> {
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
        let outlines = &self.database.outlines;
        if let Ok(place) = outlines.binary_search_by_key(&id, |leaf| leaf.id) {
            return self.outline(&outlines[place], floor, visit);
        }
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
        let (kind, count) = kind_and_count(node)?;
        if kind != LEAF && (kind != BRANCH || count == 0 || depth >= DEEPEST) {
            return damaged(format!("a page of type {kind:#x} with {count} entries does not belong here"));
        }
        for at in elements(count) {
            if kind == BRANCH {
                let key = span(node, at.saturating_add(u32_at(node, at)?), u32_at(node, at + 4)?)?;
                self.check_order(key, floor)?;
                self.page(u64_at(node, at + 8)?, key, depth + 1, visit)?;
            } else {
                let entry = leaf_entry(node, at)?;
                self.check_order(entry.key, floor)?;
                entry.key.clone_into(&mut self.last_key);
                visit(entry)?;
            }
        }
        Ok(())
    }

    fn outline(&mut self, leaf: &Outline, floor: &[u8], visit: Visit<'_>) -> Result<(), Error> {
        (1..=u64::from(leaf.overflow)).try_for_each(|extra| self.claim(leaf.id + extra))?;
        self.check_order(leaf.first.bytes(), floor)?;
        leaf.last.bytes().clone_into(&mut self.last_key);
        visit(Entry { key: leaf.last.bytes(), value: b"", is_bucket: false })
    }

    fn check_order(&self, key: &[u8], floor: &[u8]) -> Result<(), Error> {
        if key < floor || key <= self.last_key.as_slice() { damaged("keys are out of order") } else { Ok(()) }
    }
}
