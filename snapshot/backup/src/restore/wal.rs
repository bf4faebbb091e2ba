//! etcd's write-ahead log: what a member's log holds, and records to append to another. Pure.
//!
//! A file is a row of frames and then zeros. A frame is eight bytes that give a length, the protobuf message
//! `walpb.Record`, and padding to eight. A record's CRC-32C covers its data and that of all records before it.

const METADATA: u64 = 1;
const ENTRY: u64 = 2;
const STATE: u64 = 3;
const CRC: u64 = 4;
const SNAPSHOT: u64 = 5;
/// The field of `InternalRaftRequest` that every request of the v3 API has.
const HEADER: u64 = 100;
/// From this field on, requests are about members and versions.
const CLUSTER_REQUESTS: u64 = 1300;
const ALARM_REQUEST: u64 = 10;
const SECTOR: usize = 512;

/// Ordered as raft orders the ends of logs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    pub term: u64,
    pub index: u64,
}

#[derive(Debug)]
struct Entry {
    position: Position,
    /// Only of those that the database lacks, and that are not about the cluster's members.
    request: Option<Vec<u8>>,
}

#[derive(Debug, Default)]
pub(super) struct Log {
    pub cluster_id: u64,
    /// The last of raft's snapshots that it notes.
    pub snapshot: Position,
    /// Where the records of the last file end.
    pub length: usize,
    /// The last entry that the database has.
    applied: u64,
    /// Without a gap.
    entries: Vec<Entry>,
    crc: u32,
}

/// Of a folder's names, in order, those files that may hold the entry `applied` or a later one.
pub(super) fn files_from(mut names: Vec<String>, applied: u64) -> Vec<String> {
    let first_index =
        |name: &str| u64::from_str_radix(name.strip_suffix(".wal")?.split_once('-')?.1, 16).ok();
    names.retain(|name| first_index(name).is_some());
    names.sort();
    let start = names.iter().rposition(|name| first_index(name) <= Some(applied)).unwrap_or(0);
    names.split_off(start)
}

/// Whether the start of a file reaches beyond its last frame.
pub(super) fn has_end(bytes: &[u8]) -> bool {
    let mut at = 0;
    loop {
        match frame(bytes, at) {
            Frame::Record { next, .. } => at = next,
            Frame::End => return at < bytes.len(),
            Frame::Cut => return false,
        }
    }
}

impl Log {
    pub fn after(applied: u64) -> Self {
        Self { applied, ..Self::default() }
    }

    /// Takes the next file. A crash may have torn the last write to the last one, which was then never acknowledged.
    pub fn read(&mut self, bytes: &[u8], is_last: bool) -> Result<(), String> {
        self.length = 0;
        loop {
            match frame(bytes, self.length) {
                Frame::End => return Ok(()),
                Frame::Cut if is_last => return Ok(()),
                Frame::Cut => return Err(format!("it ends inside the record at byte {}", self.length)),
                Frame::Record { record, next } => match self.take(record) {
                    Some(()) => self.length = next,
                    None if is_last && is_torn(record, self.length + 8) => return Ok(()),
                    None => return Err(format!("the record at byte {} is corrupt", self.length)),
                },
            }
        }
    }

    fn take(&mut self, record: &[u8]) -> Option<()> {
        let record = Message::parse(record)?;
        let (kind, stated) = (record.number(1), u32::try_from(record.number(2)).ok()?);
        // A file starts with the CRC that the one before ended with.
        let crc = if kind == CRC && self.crc == 0 { stated } else { crc32c(self.crc, record.bytes(3)) };
        let data = Message::parse(record.bytes(3)).filter(|_| crc == stated)?;
        match kind {
            METADATA => self.cluster_id = data.number(2),
            ENTRY => self.take_entry(&data)?,
            SNAPSHOT => self.take_snapshot(Position { index: data.number(1), term: data.number(2) }),
            STATE | CRC => {}
            _ => return None,
        }
        self.crc = crc;
        Some(())
    }

    fn take_entry(&mut self, entry: &Message<'_>) -> Option<()> {
        let position = Position { term: entry.number(2), index: entry.number(3) };
        let is_wanted = position.index > self.applied && entry.number(1) == 0 && {
            let fields = Message::parse(entry.bytes(4))?.0;
            fields.iter().any(|field| field.id == HEADER)
                && fields.iter().all(|field| field.id < CLUSTER_REQUESTS)
        };
        // A new leader overwrites what an old one had not committed.
        self.entries.truncate(self.entries.partition_point(|it| it.position.index < position.index));
        if self.entries.last().is_some_and(|last| last.position.index + 1 != position.index) {
            self.entries.clear();
        }
        self.entries.push(Entry { position, request: is_wanted.then(|| entry.bytes(4).to_vec()) });
        Some(())
    }

    /// One that a leader sent replaces the log. The member's own lies within it, or before it.
    fn take_snapshot(&mut self, snapshot: Position) {
        let is_before = self.entries.first().is_some_and(|first| snapshot.index < first.position.index);
        if !is_before && !self.entries.iter().any(|entry| entry.position == snapshot) {
            self.entries.clear();
        }
        self.snapshot = self.snapshot.max(snapshot);
    }

    pub fn end(&self) -> Position {
        self.entries.last().map_or(self.snapshot, |last| last.position)
    }

    /// All that follow the entry `applied`, also those that it does not know to be committed. A member learns of a
    /// commit only after the client has, so these may well have been acknowledged.
    pub fn requests_after(self, applied: u64) -> Result<Vec<Vec<u8>>, String> {
        let last_lacking =
            self.entries.first().map_or(self.snapshot.index, |first| first.position.index.saturating_sub(1));
        if last_lacking > applied {
            return Err(format!(
                "the database ends at entry {applied}, and the log lacks those up to {last_lacking}"
            ));
        }
        let later = self.entries.into_iter().filter(|entry| entry.position.index > applied);
        Ok(later.filter_map(|entry| entry.request).collect())
    }

    /// The frames that put `requests` after its end, as committed.
    pub fn continuation(&self, requests: &[Vec<u8>]) -> Vec<u8> {
        let Position { term, mut index } = self.end();
        let (mut frames, mut crc) = (Vec::new(), self.crc);
        for request in requests {
            index += 1;
            push_record(
                &mut frames,
                &mut crc,
                ENTRY,
                &[number(2, term), number(3, index), bytes(4, request)].concat(),
            );
        }
        push_record(&mut frames, &mut crc, STATE, &[number(1, term), number(3, index)].concat());
        frames
    }
}

/// The request that raises NOSPACE for this member. It passes any other alarm, and needs no user.
pub(super) fn alarm_request(member_id: u64) -> Vec<u8> {
    let (activate, no_space) = (number(1, 1), number(3, 1));
    [bytes(ALARM_REQUEST, &[activate, number(2, member_id), no_space].concat()), bytes(HEADER, &number(1, 1))]
        .concat()
}

enum Frame<'a> {
    Record { record: &'a [u8], next: usize },
    End,
    Cut,
}

fn frame(bytes: &[u8], at: usize) -> Frame<'_> {
    let rest = bytes.get(at..).unwrap_or_default();
    let Some((head, body)) = rest.split_first_chunk::<8>() else {
        return if rest.iter().all(|byte| *byte == 0) { Frame::End } else { Frame::Cut };
    };
    let head = u64::from_le_bytes(*head);
    let (length, padding) = ((head & ((1 << 56) - 1)) as usize, (head >> 56) as usize & 7);
    match body.get(..length + padding) {
        _ if head == 0 => Frame::End,
        Some(padded) => Frame::Record { record: &padded[..length], next: at + 8 + padded.len() },
        None => Frame::Cut,
    }
}

/// As etcd tells it: a sector of the record, which starts at byte `at` of its file, never reached the disk.
fn is_torn(record: &[u8], at: usize) -> bool {
    let (first, rest) = record.split_at((SECTOR - at % SECTOR).min(record.len()));
    std::iter::once(first).chain(rest.chunks(SECTOR)).any(|sector| sector.iter().all(|byte| *byte == 0))
}

fn push_record(frames: &mut Vec<u8>, crc: &mut u32, kind: u64, data: &[u8]) {
    *crc = crc32c(*crc, data);
    let record = [number(1, kind), number(2, u64::from(*crc)), bytes(3, data)].concat();
    let padding = record.len().next_multiple_of(8) - record.len();
    let flags = if padding == 0 { 0 } else { 0x80 | padding as u64 };
    frames.extend((record.len() as u64 | (flags << 56)).to_le_bytes());
    frames.extend(record);
    frames.resize(frames.len() + padding, 0);
}

fn crc32c(so_far: u32, data: &[u8]) -> u32 {
    static TABLE: std::sync::LazyLock<[u32; 256]> = std::sync::LazyLock::new(|| {
        let shift = |crc: u32, _: u8| (crc >> 1) ^ if crc & 1 == 1 { 0x82F6_3B78 } else { 0 };
        std::array::from_fn(|byte| (0..8).fold(byte as u32, shift))
    });
    let table = &*TABLE;
    !data.iter().fold(!so_far, |crc, byte| table[usize::from(crc as u8 ^ *byte)] ^ (crc >> 8))
}

/// A protobuf message of numbers and byte strings.
struct Message<'a>(Vec<Field<'a>>);

struct Field<'a> {
    id: u64,
    number: u64,
    bytes: &'a [u8],
}

impl<'a> Message<'a> {
    fn parse(mut rest: &'a [u8]) -> Option<Self> {
        let mut fields = Vec::new();
        while !rest.is_empty() {
            let (tag, number) = (read_varint(&mut rest)?, read_varint(&mut rest)?);
            let length = match tag & 7 {
                0 => 0,
                2 => usize::try_from(number).ok()?,
                _ => return None,
            };
            fields.push(Field { id: tag >> 3, number, bytes: rest.split_off(..length)? });
        }
        Some(Self(fields))
    }

    fn number(&self, id: u64) -> u64 {
        self.0.iter().find(|field| field.id == id).map_or(0, |field| field.number)
    }

    fn bytes(&self, id: u64) -> &'a [u8] {
        self.0.iter().find(|field| field.id == id).map(|field| field.bytes).unwrap_or_default()
    }
}

fn read_varint(rest: &mut &[u8]) -> Option<u64> {
    let length = rest.iter().take(10).position(|byte| *byte < 0x80)? + 1;
    Some(
        rest.split_off(..length)?.iter().rev().fold(0, |number, byte| (number << 7) | u64::from(byte & 0x7f)),
    )
}

fn varint(mut number: u64) -> Vec<u8> {
    let mut encoded = Vec::new();
    while number >= 0x80 {
        encoded.push(number as u8 | 0x80);
        number >>= 7;
    }
    encoded.push(number as u8);
    encoded
}

fn number(id: u64, number: u64) -> Vec<u8> {
    [varint(id << 3), varint(number)].concat()
}

fn bytes(id: u64, bytes: &[u8]) -> Vec<u8> {
    [varint((id << 3) | 2), varint(bytes.len() as u64), bytes.to_vec()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn put(name: u8) -> Vec<u8> {
        [bytes(4, &[name; 600]), bytes(HEADER, &[])].concat()
    }

    fn entry(term: u64, index: u64, request: &[u8]) -> (u64, Vec<u8>) {
        (ENTRY, [number(2, term), number(3, index), bytes(4, request)].concat())
    }

    fn snapshot(term: u64, index: u64) -> (u64, Vec<u8>) {
        (SNAPSHOT, [number(1, index), number(2, term)].concat())
    }

    fn file(records: &[(u64, Vec<u8>)]) -> Vec<u8> {
        let (mut frames, mut crc) = (Vec::new(), 0);
        records.iter().for_each(|(kind, data)| push_record(&mut frames, &mut crc, *kind, data));
        frames
    }

    fn pending(file: &[u8], applied: u64) -> Result<Vec<Vec<u8>>, String> {
        let mut log = Log::after(applied);
        log.read(file, true)?;
        log.requests_after(applied)
    }

    #[test]
    fn the_checksum_is_castagnolis_and_can_be_resumed() {
        assert_eq!(crc32c(crc32c(0, b"1234"), b"56789"), 0xE306_9283);
    }

    #[test]
    fn only_what_the_last_leader_left_of_the_clients_requests_is_pending() {
        let about_members = [bytes(HEADER, &[]), bytes(1301, &[])].concat();
        let log = file(&[
            entry(1, 1, &put(1)),
            entry(1, 2, &put(2)),
            entry(1, 3, &put(3)),
            entry(1, 4, &put(4)),
            entry(2, 3, &about_members),
            snapshot(1, 1),
        ]);
        assert_eq!(pending(&log, 1), Ok(vec![put(2)]));

        let replaced =
            file(&[entry(1, 1, &put(1)), entry(1, 2, &put(2)), entry(1, 3, &put(3)), snapshot(2, 2)]);
        assert_eq!(pending(&replaced, 2), Ok(vec![]));
        assert!(pending(&replaced, 1).unwrap_err().contains("lacks"));
    }

    #[test]
    fn a_torn_end_is_dropped_and_other_damage_is_refused() {
        let whole = file(&[entry(1, 1, &put(1)), entry(1, 2, &put(2))]);
        let (mut torn, mut flipped) = (whole.clone(), whole.clone());
        torn[1024..].fill(0);
        flipped[300] ^= 1;
        assert_eq!(pending(&torn, 0), Ok(vec![put(1)]));
        assert_eq!(pending(&whole[..1000], 0), Ok(vec![put(1)]));
        assert!(pending(&flipped, 0).is_err() && Log::after(0).read(&torn, false).is_err());
        assert!(!has_end(&whole) && has_end(&[whole, vec![0; 64]].concat()));
    }

    #[test]
    fn reading_starts_at_the_file_that_has_the_applied_entry() {
        let names = ["02-20.wal", "0.tmp", "00-00.wal", "01-10.wal"].map(String::from).to_vec();
        assert_eq!(files_from(names, 0x1f), ["01-10.wal", "02-20.wal"]);
    }
}
