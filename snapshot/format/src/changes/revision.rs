//! One revision's changes, held exactly as etcd stores them, so that a replay needs no server.

use aws_lc_rs::digest::{Context, SHA256};

use crate::mvcc::Change;

/// An entry of etcd's `key` bucket, without its revision.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Entry {
    pub deleted: bool,
    /// The protobuf message `mvccpb.KeyValue`.
    pub stored: Vec<u8>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Revision {
    pub number: i64,
    /// When the recorder saw it, in Unix milliseconds. etcd's events carry no time.
    pub time: i64,
    pub entries: Vec<Entry>,
}

impl Entry {
    pub fn of(change: &Change<'_>) -> Self {
        let (deleted, mut stored) = (change.deleted, Vec::new());
        bytes_field(&mut stored, 1, change.key);
        if !deleted {
            number_field(&mut stored, 2, change.create_revision);
            number_field(&mut stored, 3, change.revision);
            number_field(&mut stored, 4, change.version);
            bytes_field(&mut stored, 5, change.value);
            number_field(&mut stored, 6, change.lease);
        }
        Self { deleted, stored }
    }
}

impl Revision {
    /// Each entry with its key in the bucket.
    pub fn keyed(&self) -> impl Iterator<Item = (Vec<u8>, &Entry)> {
        (0..)
            .zip(&self.entries)
            .map(|(place, entry)| (revision_key(self.number, place, entry.deleted), entry))
    }

    /// Equal to the [`crate::mvcc::Contents::tip`] of a snapshot taken at this revision.
    pub fn tip(&self) -> String {
        let mut hash = Context::new(&SHA256);
        for (key, entry) in self.keyed() {
            hash.update(&key);
            hash.update(&entry.stored);
        }
        hex::encode(&hash.finish().as_ref()[..8])
    }

    pub fn leases(&self) -> impl Iterator<Item = i64> {
        let lease =
            |(key, entry): (Vec<u8>, &Entry)| Some(crate::mvcc::decode(&key, &entry.stored).ok()?.lease);
        self.keyed().filter_map(lease).filter(|id| *id != 0)
    }

    /// Roughly the memory that it takes.
    pub fn size(&self) -> usize {
        self.entries.iter().map(|entry| entry.stored.len() + 64).sum::<usize>() + 128
    }
}

pub fn revision_key(revision: i64, place: i64, deleted: bool) -> Vec<u8> {
    let mark: &[u8] = if deleted { b"t" } else { b"" };
    [&revision.to_be_bytes()[..], b"_", &place.to_be_bytes(), mark].concat()
}

/// The protobuf message `leasepb.Lease`.
pub fn encode_lease(id: i64, ttl: i64) -> Vec<u8> {
    let mut stored = Vec::new();
    number_field(&mut stored, 1, id);
    number_field(&mut stored, 2, ttl);
    stored
}

fn number_field(message: &mut Vec<u8>, field: u8, number: i64) {
    if number != 0 {
        message.push(field << 3);
        varint(message, number as u64);
    }
}

fn bytes_field(message: &mut Vec<u8>, field: u8, bytes: &[u8]) {
    if !bytes.is_empty() {
        message.reserve(bytes.len() + 32);
        message.push(field << 3 | 2);
        varint(message, bytes.len() as u64);
        message.extend_from_slice(bytes);
    }
}

fn varint(message: &mut Vec<u8>, mut number: u64) {
    while number >= 0x80 {
        message.push(number as u8 | 0x80);
        number >>= 7;
    }
    message.push(number as u8);
}
