//! Writes bbolt buckets: whole trees from sorted entries, after the pages that a file already has.
//!
//! No freelist is written. etcd keeps none either, and finds the free pages when it opens the file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const PAGE_HEADER: usize = 16;
const ELEMENT: usize = 16;
const BRANCH: u16 = 1;
const LEAF: u16 = 2;
const META: u16 = 4;
/// A leaf spans several pages, so that the unused end of its last one counts for little.
const LEAF_BYTES: usize = 32 << 10;
/// Keys of etcd's largest bucket fill one page of 4 KiB at this many.
const FAN_OUT: usize = 110;

/// Each bucket's name, and the header by which the root finds it.
pub(super) type Buckets = BTreeMap<Vec<u8>, Vec<u8>>;
pub(super) type Entries = BTreeMap<Vec<u8>, Vec<u8>>;

pub(super) struct Pages<'a> {
    file: &'a File,
    page_size: u64,
    next: u64,
}

impl<'a> Pages<'a> {
    /// Leaves the first `size` bytes as they are.
    pub fn after(file: &'a File, page_size: u64, size: u64) -> Self {
        Self { file, page_size, next: (size / page_size).max(2) }
    }

    pub fn tree(&mut self) -> Tree<'_, 'a> {
        Tree { pages: self, flags: 0, node: Node::default(), leaves: Vec::new() }
    }

    pub fn bucket(&mut self, entries: &Entries) -> io::Result<Vec<u8>> {
        let mut tree = self.tree();
        entries.iter().try_for_each(|(key, value)| tree.push(key, value))?;
        tree.finish()
    }

    /// Makes these buckets the file's whole content. It is not synced.
    pub fn commit(mut self, buckets: &Buckets) -> io::Result<()> {
        let mut root = Tree { flags: 1, ..self.tree() };
        buckets.iter().try_for_each(|(name, header)| root.push(name, header))?;
        let root = root.finish()?;
        for id in 0..2u64 {
            let mut meta = [0xED0C_DAED, 2, self.page_size as u32, 0].map(u32::to_le_bytes).concat();
            meta.extend(&root);
            let (no_freelist, transaction) = (u64::MAX, 2 + id);
            meta.extend([no_freelist, self.next, transaction].map(u64::to_le_bytes).concat());
            let fnv = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
            meta.extend(meta.iter().fold(0xcbf2_9ce4_8422_2325, fnv).to_le_bytes());
            self.write(id, META, 0, &[&meta])?;
        }
        self.file.set_len(self.next * self.page_size)
    }

    fn append(&mut self, kind: u16, node: &Node) -> io::Result<u64> {
        let (id, count) = (self.next, node.elements.len());
        let mut table = Vec::with_capacity(count * ELEMENT);
        for (place, element) in node.elements.iter().enumerate() {
            let position = ((count - place) * ELEMENT + element.start) as u32;
            if kind == LEAF {
                table.extend(
                    [element.flags, position, element.key, element.rest as u32]
                        .map(u32::to_le_bytes)
                        .as_flattened(),
                );
            } else {
                table.extend([position, element.key].map(u32::to_le_bytes).as_flattened());
                table.extend(element.rest.to_le_bytes());
            }
        }
        self.next += self.write(id, kind, count as u16, &[&table, &node.data])?;
        Ok(id)
    }

    /// Gives the number of pages that it took.
    fn write(&self, id: u64, kind: u16, count: u16, parts: &[&[u8]]) -> io::Result<u64> {
        let length = PAGE_HEADER + parts.iter().map(|part| part.len()).sum::<usize>();
        let pages = (length as u64).div_ceil(self.page_size);
        let mut page = Vec::with_capacity((pages * self.page_size) as usize);
        page.extend(id.to_le_bytes());
        page.extend([kind, count].map(u16::to_le_bytes).as_flattened());
        page.extend((pages as u32 - 1).to_le_bytes());
        parts.iter().for_each(|part| page.extend_from_slice(part));
        page.resize((pages * self.page_size) as usize, 0);
        self.file.write_all_at(&page, id * self.page_size).map(|()| pages)
    }
}

#[derive(Default)]
struct Node {
    elements: Vec<Element>,
    data: Vec<u8>,
}

struct Element {
    flags: u32,
    start: usize,
    key: u32,
    /// The value's length in a leaf, the child's page in a branch.
    rest: u64,
}

impl Node {
    fn push(&mut self, flags: u32, key: &[u8], rest: u64) {
        self.elements.push(Element { flags, start: self.data.len(), key: key.len() as u32, rest });
        self.data.extend_from_slice(key);
    }

    fn first_key(&self) -> Vec<u8> {
        self.elements.first().map_or(Vec::new(), |first| self.data[..first.key as usize].to_vec())
    }
}

pub(super) struct Tree<'p, 'a> {
    pages: &'p mut Pages<'a>,
    flags: u32,
    node: Node,
    /// The first key and the page of each.
    leaves: Vec<(Vec<u8>, u64)>,
}

impl Tree<'_, '_> {
    /// Keys must come in order.
    pub fn push(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        let count = self.node.elements.len();
        if count > 0
            && PAGE_HEADER + (count + 1) * ELEMENT + self.node.data.len() + key.len() + value.len()
                > LEAF_BYTES
        {
            self.close_leaf()?;
        }
        self.node.push(self.flags, key, value.len() as u64);
        self.node.data.extend_from_slice(value);
        Ok(())
    }

    fn close_leaf(&mut self) -> io::Result<()> {
        self.leaves.push((self.node.first_key(), self.pages.append(LEAF, &self.node)?));
        self.node.elements.clear();
        self.node.data.clear();
        Ok(())
    }

    /// Gives the bucket's header.
    pub fn finish(mut self) -> io::Result<Vec<u8>> {
        self.close_leaf()?;
        let mut level = self.leaves;
        while level.len() > 1 {
            // Even shares, because bbolt panics at a branch with one child.
            let (parents, mut above) = (level.len().div_ceil(FAN_OUT), Vec::new());
            for parent in 0..parents {
                let mut node = Node::default();
                for (key, page) in
                    &level[level.len() * parent / parents..level.len() * (parent + 1) / parents]
                {
                    node.push(0, key, *page);
                }
                above.push((node.first_key(), self.pages.append(BRANCH, &node)?));
            }
            level = above;
        }
        Ok([level[0].1, 0].map(u64::to_le_bytes).concat())
    }
}

#[cfg(test)]
mod tests {
    use keelson_format::bolt::Database;

    use super::*;

    #[test]
    fn trees_of_every_height_are_read_back() {
        for (count, length) in [(0, 0), (1, 100_000), (3000, 5), (FAN_OUT as u32 + 1, LEAF_BYTES)] {
            let entries: Entries =
                (0..count).map(|key| (key.to_be_bytes().to_vec(), vec![key as u8; length])).collect();
            let file = tempfile::tempfile().unwrap();
            let mut pages = Pages::after(&file, 4096, 0);
            let buckets = [(b"b".to_vec(), pages.bucket(&entries).unwrap())].into();
            pages.commit(&buckets).unwrap();
            let mut found = Entries::new();
            let database = Database::open(file).unwrap();
            database
                .check(|_, key, value| {
                    found.insert(key.to_vec(), value.to_vec());
                    Ok(())
                })
                .unwrap();
            assert!(found == entries, "{count} entries of {length} bytes");
        }
    }
}
