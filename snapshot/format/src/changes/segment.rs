//! A segment: two lines of JSON, then revisions, compressed and perhaps encrypted.
//!
//! The first line is the header, with the payload's SHA-256 and a [`Proof`]. The second seals the first. The payload
//! is big-endian: the length and text of the previous revision's tip, a count and (ID, TTL) of leases, then
//! for each revision its time, a count, and (deleted, length, bytes) of entries.
//!
//! Format 1 has the previous tip in the header instead, and a plain tip in its name.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Read};
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use keelson_core::{Code, Finding};
use serde::{Deserialize, Serialize};

use super::FOLDER;
use super::proof::Proof;
use super::revision::{Entry, Revision};
use crate::{Authenticity, Keyring, Mac, MacKey, Recipients};

const FORMAT: u32 = 2;
const PURPOSE: &str = "change segment";
const NO_TIP: &str = "none";
const ROOM_FOR_HEADERS: usize = 8 << 10;
/// A segment is cut at a few MiB, but never inside a revision, and one revision can delete every key.
pub const LARGEST_SEGMENT: usize = 1 << 30;

/// What a listing shows of a segment: `changes/SNAPSHOT/FIRST-LAST-FROM-UNTIL-HISTORY-TIP[-late].seg`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Name {
    pub snapshot: String,
    /// One more than `last` in a segment that only notes that nothing changed `until`.
    pub first: i64,
    pub last: i64,
    /// The times of the first and last revision, in Unix milliseconds.
    pub from: i64,
    pub until: i64,
    /// Shared by chains that were recorded without a break.
    pub history: String,
    /// The fingerprint of `last`, as [`crate::tip`] shows it.
    pub tip: Option<String>,
    /// Its changes were made while nothing watched, at some time since the segment before.
    pub late: bool,
}

impl Name {
    pub fn parse(object: &str) -> Option<Self> {
        let (snapshot, file) = object.strip_prefix(FOLDER)?.strip_prefix('/')?.split_once('/')?;
        let parts: Vec<_> = file.strip_suffix(".seg")?.split('-').collect();
        let (&[first, last, from, until, history, tip], flags) = parts.split_first_chunk()?;
        let number = |text: &str| text.parse().ok().filter(|number| *number < 1 << 62);
        let name = Self {
            snapshot: snapshot.to_owned(),
            first: number(first)?,
            last: number(last)?,
            from: number(from)?,
            until: number(until)?,
            history: history.to_owned(),
            tip: (tip != NO_TIP).then(|| tip.to_owned()),
            late: flags == ["late"],
        };
        (name.to_string() == object && name.first <= name.last + 1 && !file.contains('/')).then_some(name)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { snapshot, first, last, from, until, history, .. } = self;
        let (tip, late) = (self.tip.as_deref().unwrap_or(NO_TIP), if self.late { "-late" } else { "" });
        write!(f, "{FOLDER}/{snapshot}/{first:012}-{last:012}-{from}-{until}-{history}-{tip}{late}.seg")
    }
}

#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    name: String,
    /// Only format 1 has it here.
    #[serde(default, skip_serializing)]
    previous: Option<String>,
    /// Only a recorder reads it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    proof: Option<Proof>,
    encrypted: bool,
    /// Of the payload once it is unpacked.
    size: usize,
    sha256: String,
}

#[derive(Serialize, Deserialize)]
struct Seal {
    sha256: String,
    mac: Option<Mac>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Segment {
    pub name: Name,
    /// The plain fingerprint of the revision before the first.
    pub previous: Option<String>,
    /// The TTL of each lease that its revisions name.
    pub leases: BTreeMap<i64, i64>,
    pub revisions: Vec<Arc<Revision>>,
}

impl Segment {
    #[cfg(test)]
    pub fn seal(&self, recipients: &Recipients, key: Option<&MacKey>) -> io::Result<Vec<u8>> {
        self.seal_with(None, recipients, key)
    }

    pub fn seal_with(
        &self,
        proof: Option<Proof>,
        recipients: &Recipients,
        key: Option<&MacKey>,
    ) -> io::Result<Vec<u8>> {
        let plain = self.encode();
        let mut packed = zstd::stream::read::Encoder::with_buffer(plain.as_slice(), 1)?;
        packed.set_pledged_src_size(Some(plain.len() as u64))?;
        // With room for all that is added, no large buffer is copied: an allocator keeps those long after.
        let mut payload = Vec::with_capacity(plain.len() + plain.len() / 128 + ROOM_FOR_HEADERS);
        recipients.encrypt(&mut io::BufReader::new(packed), &mut payload)?;
        let header = serde_json::to_vec(&Header {
            format: FORMAT,
            name: self.name.to_string(),
            previous: None,
            proof,
            encrypted: !recipients.is_empty(),
            size: plain.len(),
            sha256: sha256(&payload),
        })?;
        let seal = Seal { sha256: sha256(&header), mac: key.map(|key| key.sign(PURPOSE, &header)) };
        payload.splice(..0, [header, serde_json::to_vec(&seal)?, Vec::new()].join(&b'\n'));
        Ok(payload)
    }

    /// From a segment's first line. `None` if it has none, or is damaged.
    pub fn proof(name: &Name, head: &[u8]) -> Option<Proof> {
        let line = head.split(|byte| *byte == b'\n').next().unwrap_or_default();
        let header = serde_json::from_slice::<Header>(line).ok();
        header.filter(|header| header.name == name.to_string()).and_then(|header| header.proof)
    }

    pub fn open(name: Name, bytes: &[u8], keyring: &Keyring) -> Result<(Self, Authenticity), Finding> {
        let mut parts = bytes.splitn(3, |byte| *byte == b'\n');
        let (Some(line), Some(seal), Some(payload)) = (parts.next(), parts.next(), parts.next()) else {
            return Err(damaged("it ends before its payload"));
        };
        let seal: Seal = serde_json::from_slice(seal).map_err(damaged)?;
        if seal.sha256 != sha256(line) {
            return Err(damaged("its header fails its SHA-256 checksum"));
        }
        let authenticity = keyring.check(PURPOSE, line, seal.mac.as_ref())?;
        let header: serde_json::Value = serde_json::from_slice(line).map_err(damaged)?;
        if !header["format"].as_u64().is_some_and(|format| (1..=u64::from(FORMAT)).contains(&format)) {
            return Err(Finding::error(Code::ChangesTooNew, "it was written by a newer keelson")
                .evidence(format!(
                    "it has format {}, and this keelson reads up to {FORMAT}",
                    header["format"]
                ))
                .remedy("Use that keelson, or restore the snapshot without --at or --revision."));
        }
        let header = Header::deserialize(header).map_err(damaged)?;
        if header.name != name.to_string() {
            return Err(damaged(format!("it was written as {}", header.name)));
        }
        if header.sha256 != sha256(payload) {
            return Err(damaged("its payload fails its SHA-256 checksum"));
        }
        let packed: Box<dyn Read> =
            if header.encrypted { Box::new(keyring.decrypt(payload)?) } else { Box::new(payload) };
        let mut plain = Vec::new();
        let limit = header.size.min(LARGEST_SEGMENT) as u64 + 1;
        zstd::Decoder::new(packed)
            .and_then(|input| input.take(limit).read_to_end(&mut plain))
            .map_err(damaged)?;
        if plain.len() != header.size {
            return Err(damaged("it does not unpack to its stated size"));
        }
        let segment = match header.format {
            1 => Self::decode_format_1(name, header.previous, &plain),
            _ => Self::decode(name, &plain),
        };
        Ok((segment.ok_or_else(|| damaged("it does not hold the revisions that it names"))?, authenticity))
    }

    fn encode(&self) -> Vec<u8> {
        let count = |count: usize| (count as u32).to_be_bytes();
        let previous = self.previous.as_deref().unwrap_or_default().as_bytes();
        let mut plain = [&count(previous.len())[..], previous, &count(self.leases.len())[..]].concat();
        let entries = self.revisions.iter().flat_map(|revision| &revision.entries);
        let entry_bytes: usize = entries.map(|entry| 5 + entry.stored.len()).sum();
        plain.reserve_exact(16 * self.leases.len() + 12 * self.revisions.len() + entry_bytes);
        for (id, ttl) in &self.leases {
            plain.extend([id.to_be_bytes(), ttl.to_be_bytes()].concat());
        }
        for revision in &self.revisions {
            plain.extend(revision.time.to_be_bytes());
            plain.extend(count(revision.entries.len()));
            for entry in &revision.entries {
                plain.push(entry.deleted.into());
                plain.extend(count(entry.stored.len()));
                plain.extend_from_slice(&entry.stored);
            }
        }
        plain
    }

    fn decode(name: Name, plain: &[u8]) -> Option<Self> {
        let mut input = Input(plain);
        let length = input.count()?;
        let previous = str::from_utf8(input.0.split_off(..length)?).ok()?;
        Self::decode_changes(name, (length > 0).then(|| previous.to_owned()), input)
    }

    fn decode_format_1(name: Name, previous: Option<String>, plain: &[u8]) -> Option<Self> {
        let segment = Self::decode_changes(name, previous, Input(plain))?;
        let tip = segment.revisions.last().map(|revision| revision.tip()).or(segment.previous.clone());
        (tip == segment.name.tip).then_some(segment)
    }

    fn decode_changes(name: Name, previous: Option<String>, mut input: Input<'_>) -> Option<Self> {
        let leases =
            (0..input.count()?).map(|_| Some((input.number()?, input.number()?))).collect::<Option<_>>()?;
        let revisions: Vec<_> = (name.first..=name.last)
            .map(|number| input.revision(number).map(Arc::new))
            .collect::<Option<_>>()?;
        input.0.is_empty().then_some(Self { name, previous, leases, revisions })
    }
}

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn number(&mut self) -> Option<i64> {
        self.take().map(i64::from_be_bytes)
    }

    fn count(&mut self) -> Option<usize> {
        self.take().map(|bytes| u32::from_be_bytes(bytes) as usize)
    }

    fn revision(&mut self, number: i64) -> Option<Revision> {
        let (time, count) = (self.number()?, self.count()?);
        let entry = |_| {
            let (deleted, length) = (self.take()? == [1], self.count()?);
            Some(Entry { deleted, stored: self.0.split_off(..length)?.to_vec() })
        };
        Some(Revision { number, time, entries: (0..count).map(entry).collect::<Option<_>>()? })
            .filter(|_| count > 0)
    }
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

fn damaged(why: impl ToString) -> Finding {
    Finding::error(Code::ChangesDamaged, "this segment of the change log is corrupt")
        .evidence(why.to_string())
        .remedy("Use another store's copy with --from, or restore to a revision before this segment's first.")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RecoveryKey;

    fn sample() -> Segment {
        let put =
            Entry { deleted: false, stored: b"\x0a\x01k\x10\x08\x18\x08\x20\x01\x2a\x01v\x30\x07".to_vec() };
        let delete = Entry { deleted: true, stored: b"\x0a\x01k".to_vec() };
        let revisions = vec![
            Arc::new(Revision { number: 8, time: 1000, entries: vec![put] }),
            Arc::new(Revision { number: 9, time: 2000, entries: vec![delete] }),
        ];
        let mut name =
            Name::parse("changes/base/000000000008-000000000009-1000-2000-0a0b0c0d-none.seg").unwrap();
        name.tip = Some(revisions[1].tip());
        Segment { name, previous: Some("0123456789abcdef".into()), leases: [(7, 60)].into(), revisions }
    }

    #[test]
    fn format_1_stays_readable() {
        let opened = Segment::open(sample().name, include_bytes!("format-1.seg"), &Keyring::default());
        assert_eq!(opened, Ok((sample(), Authenticity::Unsigned)));
    }

    #[test]
    fn format_2_stays_readable() {
        let name = Name { tip: Some("k0011223344556677".into()), ..sample().name };
        let opened = Segment::open(name.clone(), include_bytes!("format-2.seg"), &Keyring::default());
        assert_eq!(opened, Ok((Segment { name, ..sample() }, Authenticity::Unsigned)));
    }

    #[test]
    fn no_flipped_byte_cut_or_new_name_passes_for_authentic() {
        let key = RecoveryKey::generate();
        let (recipients, keyring) =
            (Recipients::parse(&[key.recipient()]).unwrap(), Keyring::default().with_recovery_key(&key));
        let sealed = sample().seal(&recipients, Some(&MacKey::new(&key.mac_key()))).unwrap();
        let passes = |name, bytes: &[u8]| {
            matches!(Segment::open(name, bytes, &keyring), Ok((_, Authenticity::Authentic)))
        };
        assert!(passes(sample().name, &sealed));
        assert!(!passes(Name { until: 3000, ..sample().name }, &sealed));
        for at in 0..sealed.len() {
            let mut flipped = sealed.clone();
            flipped[at] ^= 1;
            assert!(!passes(sample().name, &flipped) && !passes(sample().name, &sealed[..at]), "{at}");
        }
        let stranger = Keyring::default().with_recovery_key(&RecoveryKey::generate());
        assert_eq!(Segment::open(sample().name, &sealed, &stranger).unwrap_err().code.as_str(), "wrong-key");
    }

    #[test]
    fn counts_that_lie_are_refused() {
        let plain = sample().encode();
        for at in 0..plain.len() {
            assert_eq!(Segment::decode(sample().name, &plain[..at]), None);
        }
        assert_eq!(Segment::decode(Name { last: 1 << 61, ..sample().name }, &plain), None);
        assert_eq!(Segment::decode(sample().name, &[0xff; 64]), None);
    }
}
