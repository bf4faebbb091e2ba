//! The frozen archives of format 1, and what damage does to them.

use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use proptest::prelude::*;
use proptest::sample::Index;

use super::*;
use crate::{
    Authenticity, Expected, IncludedFile, Keyring, MacKey, Manifest, Record, RecoveryKey, Unpack, Verified,
};

const PLAIN: &[u8] = include_bytes!("../../fixtures/format-1/snapshot.tar.zst");
const ENCRYPTED: &[u8] = include_bytes!("../../fixtures/format-1/snapshot.tar.zst.age");
const RECORD: &[u8] = include_bytes!("../../fixtures/format-1/snapshot.json");
const KEY: &str = include_str!("../../fixtures/format-1/identity.txt");

static TAR: LazyLock<Vec<u8>> = LazyLock::new(|| zstd::decode_all(PLAIN).unwrap());
static BARE: LazyLock<Vec<u8>> =
    LazyLock::new(|| TAR[512..][..record().summary.database_size as usize].to_vec());
static KEYRING: LazyLock<Keyring> =
    LazyLock::new(|| Keyring::default().with_recovery_key(&RecoveryKey::parse(KEY).unwrap()));

fn record() -> Record {
    Record::from_json(RECORD).unwrap()
}

fn open_as(bytes: &[u8], record: Option<Record>) -> Result<Verified, Finding> {
    let folder = tempfile::tempdir().unwrap();
    let (expected, target) =
        (Expected { location: "file".into(), record, is_latest: false }, folder.path().join("db"));
    let opened = crate::verify(&expected, bytes, &KEYRING, Unpack::To(target.clone()));
    assert_eq!(target.exists(), opened.is_ok(), "a refused database is removed");
    opened
}

fn open(bytes: &[u8]) -> Result<Verified, Finding> {
    open_as(bytes, None)
}

fn refusal(bytes: &[u8]) -> &'static str {
    open(bytes).unwrap_err().code.as_str()
}

fn zip(database: &[u8]) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(std::io::Cursor::new(Vec::new()));
    zip.start_file("/backup/name", zip::write::SimpleFileOptions::default()).unwrap();
    zip.write_all(database).unwrap();
    zip.finish().unwrap().into_inner()
}

/// What anyone can do: the checksums need no key.
fn seal(tar: &[u8]) -> Vec<u8> {
    let frame = zstd::encode_all(tar, 1).unwrap();
    [&frame[..], &SEAL_HEADER, digest(&SHA256, &frame).as_ref()].concat()
}

fn rehash(mut database: Vec<u8>) -> Vec<u8> {
    database.truncate(database.len() - 32);
    [&database[..], digest(&SHA256, &database).as_ref()].concat()
}

fn pack(database: &[u8], files: &[IncludedFile], manifest: &[u8]) -> Vec<u8> {
    let mut archive = Vec::new();
    let mut writer = ArchiveWriter::new(&mut archive, database.len() as u64, Default::default()).unwrap();
    writer.database(database).and_then(|()| writer.finish(files, manifest)).unwrap();
    archive
}

#[test]
fn format_1_stays_readable() {
    for (bytes, encrypted) in [(PLAIN, false), (ENCRYPTED, true)] {
        let snapshot = open_as(bytes, Some(record())).unwrap();
        assert_eq!((snapshot.encrypted, snapshot.authenticity), (encrypted, Authenticity::Authentic));
        assert_eq!(snapshot.state(), Some(&b"{\"generation\": 2}\n"[..]));
        assert_eq!(
            (snapshot.contents.revision, snapshot.contents.tip.as_deref()),
            (43, Some("0a6811dffb9286fe"))
        );
        assert_eq!(crate::inspect(&snapshot.database).unwrap().keys, 40);
    }
}

#[test]
fn a_record_of_format_2_stays_readable_and_shows_no_plain_hash() {
    let frozen = Record::from_json(include_bytes!("../../fixtures/format-2/snapshot.json")).unwrap();
    let mac_key = MacKey::new(&RecoveryKey::parse(KEY).unwrap().mac_key());
    let key = crate::tip::TipKey::new(Some(&mac_key), &Default::default());
    assert_eq!(Record::new(record().summary, ENCRYPTED.len() as u64, true, &key), frozen);
    assert_eq!(open_as(ENCRYPTED, Some(frozen.clone())).unwrap().authenticity, Authenticity::Authentic);

    let mut another = frozen;
    another.summary.revision += 1;
    assert_eq!(open_as(ENCRYPTED, Some(another)).unwrap_err().code.as_str(), "snapshot-mismatch");
}

#[test]
fn what_expands_past_its_stated_size_is_refused() {
    let manifest = open(PLAIN).unwrap().manifest.unwrap();
    let longer = rehash([&BARE[..], &[0; 4096]].concat());
    assert_eq!(refusal(&pack(&longer, &[], &manifest.to_json(None).unwrap())), "snapshot-oversized");
    assert_eq!(refusal(&seal(&[&TAR[..], &[0; 1 << 20]].concat())), "snapshot-oversized");
    assert_eq!(refusal(&pack(&BARE, &[IncludedFile::state(vec![0; 49 << 20])], b"{}")), "snapshot-oversized");

    let mut smaller = record();
    smaller.summary.database_size -= 1;
    assert_eq!(open_as(PLAIN, Some(smaller)).unwrap_err().code.as_str(), "snapshot-oversized");

    let (mut lying, size) = (zip(&BARE), (BARE.len() as u32).to_le_bytes());
    while let Some(at) = lying.windows(4).position(|field| field == size) {
        lying[at..at + 4].copy_from_slice(&4096u32.to_le_bytes());
    }
    assert_eq!(refusal(&lying), "snapshot-oversized");
}

#[test]
fn without_the_mac_key_nobody_can_make_an_authentic_archive() {
    let Verified { manifest, files, .. } = open(PLAIN).unwrap();
    let (honest, theirs) = (manifest.unwrap(), [IncludedFile::state("their keys")]);
    let json = |manifest: &Manifest| serde_json::to_vec(manifest).unwrap();
    assert_eq!(open(&pack(&BARE, &files, &json(&honest))).unwrap().authenticity, Authenticity::Authentic);
    assert_eq!(refusal(&pack(&BARE, &theirs, &json(&honest))), "snapshot-damaged");

    let forged = Manifest { files: vec![theirs[0].entry()], ..honest };
    assert_eq!(refusal(&pack(&BARE, &theirs, &json(&forged))), "snapshot-forged");
    let their_key = MacKey::new(&RecoveryKey::generate().mac_key());
    for (key, verdict) in [(None, Authenticity::Unsigned), (Some(&their_key), Authenticity::UnknownKey)] {
        assert_eq!(open(&pack(&BARE, &theirs, &forged.to_json(key).unwrap())).unwrap().authenticity, verdict);
    }

    let mut another = record();
    another.summary.name = "newer".into();
    assert_eq!(open_as(PLAIN, Some(another)).unwrap_err().code.as_str(), "snapshot-mismatch");
}

#[test]
fn a_corrupt_tree_under_a_good_hash_is_refused() {
    let kind = |page: &usize| BARE[page * 4096 + 8];
    let branches: Vec<_> = (2..BARE.len() / 4096).filter(|page| kind(page) == 1).collect();
    // Freed pages keep their headers, so every branch is changed, to be sure of the live one.
    let with_first_child = |child: &dyn Fn(usize) -> usize| {
        let mut database = BARE.clone();
        for page in &branches {
            database[page * 4096 + 24..][..8].copy_from_slice(&(child(*page) as u64).to_le_bytes());
        }
        open(&rehash(database)).unwrap_err()
    };
    assert!(with_first_child(&|page| page).evidence.contains("used twice"));
    assert!(with_first_child(&|_| usize::MAX).evidence.contains("outside the database"));
}

/// The revision and its fingerprint, or the refusal's code.
fn taken(intake: impl FnOnce(File) -> Intake, bytes: &[u8], piece: usize) -> Verdict {
    let mut intake = intake(tempfile::tempfile().unwrap());
    let checked = bytes.chunks(piece).try_for_each(|piece| intake.take(piece)).and_then(|()| intake.finish());
    checked.map(|it| (it.contents.revision, it.contents.tip)).map_err(|finding| finding.code.as_str())
}

type Verdict = Result<(i64, Option<String>), &'static str>;

fn checksummed_forms() -> impl Strategy<Value = &'static [u8]> {
    (0..3usize).prop_map(|form| [PLAIN, ENCRYPTED, &BARE[..]][form])
}

/// Where the structure is: the start of a page, or of a tar block.
fn edits(block: usize, reach: usize) -> impl Strategy<Value = Vec<(Index, usize, u8)>> {
    let byte = prop_oneof![Just(0), Just(1), Just(0xff), b'0'..=b'7', any::<u8>()];
    prop::collection::vec((any::<Index>(), 0..reach.min(block), byte), 1..6)
}

fn edit(mut bytes: Vec<u8>, block: usize, edits: &[(Index, usize, u8)]) -> Vec<u8> {
    for (which, offset, byte) in edits {
        let at = which.index(bytes.len() / block) * block + offset;
        bytes[at] = *byte;
    }
    bytes
}

proptest! {
    #![proptest_config(crate::seeded(400))]

    #[test]
    fn a_flipped_bit_anywhere_is_refused(bytes in checksummed_forms(), at: Index, bit in 0..8u8) {
        let mut bytes = bytes.to_vec();
        *at.get_mut(&mut bytes) ^= 1 << bit;
        prop_assert!(open(&bytes).is_err());
    }

    #[test]
    fn a_cut_anywhere_is_refused(bytes in checksummed_forms(), at: Index, near_the_end: bool) {
        let cut = if near_the_end { at.index(64) } else { at.index(bytes.len()) };
        prop_assert!(open(&bytes[..bytes.len() - 1 - cut]).is_err());
    }

    #[test]
    fn a_damaged_zip_gives_the_true_database_or_none(edits in edits(1, 1)) {
        static ZIP: LazyLock<Vec<u8>> = LazyLock::new(|| zip(&BARE));
        if let Ok(snapshot) = open(&edit(ZIP.clone(), 1, &edits)) {
            prop_assert_eq!(snapshot.contents.tip, record().summary.tip);
        }
    }

    #[test]
    fn the_database_reader_survives_any_pages(edits in edits(4096, 128)) {
        if let Ok(snapshot) = open(&rehash(edit(BARE.clone(), 4096, &edits))) {
            prop_assert!(crate::inspect(&snapshot.database).is_ok(), "what was verified can be read");
        }
    }

    #[test]
    fn a_sieved_database_is_judged_as_a_whole_one(edits in edits(4096, 128), piece in 1..20_000usize) {
        let bytes = rehash(edit(BARE.clone(), 4096, &edits));
        let whole = taken(Intake::new, &bytes, piece);
        let revision = whole.as_ref().map_or(record().summary.revision, |(revision, _)| *revision);
        prop_assert_eq!(taken(|file| Intake::keeping_from(file, revision), &bytes, piece), whole);
    }

    #[test]
    fn the_archive_reader_survives_any_headers(header in 0..3usize, edits in edits(512, 160)) {
        let after_database = 512 + BARE.len().next_multiple_of(512);
        let at = [0, after_database, after_database + 1024][header];
        let mut edited = tar::Header::from_byte_slice(&edit(TAR[at..at + 512].to_vec(), 512, &edits)).clone();
        edited.set_cksum();
        if let Ok(snapshot) = open(&seal(&[&TAR[..at], edited.as_bytes(), &TAR[at + 512..]].concat())) {
            prop_assert_eq!(snapshot.manifest.map(|manifest| manifest.summary), Some(record().summary));
        }
    }
}
