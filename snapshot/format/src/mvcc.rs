//! What etcd keeps in a bbolt file: in the bucket `key`, one entry for each change since the last compaction.

use aws_lc_rs::digest::{Context, SHA256};

use crate::bolt::{Database, Error, damaged};

/// A put or a delete. A delete has only its revision and key.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Change<'a> {
    pub revision: i64,
    pub deleted: bool,
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub create_revision: i64,
    pub version: i64,
    pub lease: i64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Contents {
    /// The revision at which a server would start from this file.
    pub revision: i64,
    /// What `etcdutl` reports, and bumps from. It is lower when the last changes were compacted away.
    pub last_key_revision: i64,
    /// The revision of the last compaction, finished or not; 0 if there was none.
    pub compacted: i64,
    /// A fingerprint of the changes at `revision`, which tells histories apart. `None` if they are compacted.
    pub tip: Option<String>,
    /// It carries the alarm CORRUPT.
    pub corrupt: bool,
}

/// How an alarm's key, the protobuf message `AlarmMember`, ends if it is CORRUPT.
const CORRUPT: &[u8] = b"\x10\x02";

/// Oldest first.
pub fn for_each_change(database: &Database, mut visit: impl FnMut(Change<'_>)) -> Result<(), Error> {
    database.for_each("key", |revision, stored| decode(revision, stored).map(&mut visit))
}

/// Checks the structure of every page in use and every change, and finds the true revision.
pub fn check(database: &Database) -> Result<Contents, Error> {
    let (mut tip, mut compacted, mut corrupt) = (Tip::default(), 0, false);
    let buckets = database.check(|bucket, key, value| {
        match (bucket, key) {
            (b"key", _) => tip.add(decode(key, value)?.revision, key, value),
            (b"meta", b"finishedCompactRev" | b"scheduledCompactRev") => {
                compacted = main_revision(value)?.max(compacted);
            }
            (b"alarm", _) => corrupt |= key.ends_with(CORRUPT),
            _ => {}
        }
        Ok(())
    })?;
    if !["key", "meta"].iter().all(|wanted| buckets.iter().any(|name| name == wanted.as_bytes())) {
        return damaged("it is a bbolt file, but without etcd's buckets `key` and `meta`");
    }
    let last_key_revision = tip.revision;
    let tip = (last_key_revision > compacted).then(|| tip.finish());
    Ok(Contents {
        revision: last_key_revision.max(compacted).max(1),
        last_key_revision,
        compacted,
        tip,
        corrupt,
    })
}

/// Hashes the entries of the last revision. Most are not the last, so they are only held, unless they are many.
#[derive(Default)]
struct Tip {
    revision: i64,
    held: Vec<u8>,
    hash: Option<Context>,
}

impl Tip {
    fn add(&mut self, revision: i64, key: &[u8], value: &[u8]) {
        if revision != self.revision {
            (self.revision, self.hash) = (revision, None);
            self.held.clear();
        } else if self.held.len() > 2 << 20 {
            self.hash.get_or_insert_with(|| Context::new(&SHA256)).update(&self.held);
            self.held.clear();
        }
        self.held.extend_from_slice(key);
        self.held.extend_from_slice(value);
    }

    fn finish(self) -> String {
        let mut hash = self.hash.unwrap_or_else(|| Context::new(&SHA256));
        hash.update(&self.held);
        hex::encode(&hash.finish().as_ref()[..8])
    }
}

/// Eight bytes of revision, `_`, eight of position within it, and `t` for a delete.
fn main_revision(bytes: &[u8]) -> Result<i64, Error> {
    match (bytes.first_chunk(), bytes.get(8), bytes.get(17..)) {
        (Some(main), Some(b'_'), Some(b"" | b"t")) if main[0] < 0x80 => Ok(i64::from_be_bytes(*main)),
        _ => damaged("a revision is malformed"),
    }
}

pub fn decode<'a>(revision: &[u8], stored: &'a [u8]) -> Result<Change<'a>, Error> {
    let change =
        Change { revision: main_revision(revision)?, deleted: revision.len() == 18, ..Change::default() };
    match fill(change, stored) {
        Some(change) => Ok(change),
        None => damaged(format!("the change at revision {} is malformed", change.revision)),
    }
}

/// Reads the protobuf message `mvccpb.KeyValue` in place.
fn fill<'a>(mut change: Change<'a>, mut rest: &'a [u8]) -> Option<Change<'a>> {
    while !rest.is_empty() {
        let (tag, number) = (varint(&mut rest)?, varint(&mut rest)?);
        match (tag >> 3, tag & 7) {
            (field, 2) => {
                let bytes = rest.split_off(..usize::try_from(number).ok()?)?;
                match field {
                    1 => change.key = bytes,
                    5 => change.value = bytes,
                    _ => {}
                }
            }
            (2, 0) => change.create_revision = number as i64,
            (4, 0) => change.version = number as i64,
            (6, 0) => change.lease = number as i64,
            (_, 0) => {}
            _ => return None,
        }
    }
    Some(change)
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let mut number = 0;
    for shift in (0..64).step_by(7) {
        let byte = *rest.split_off_first()?;
        number |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(number);
        }
    }
    None
}
