//! From any form of snapshot to a verified database.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use keelson_core::{Code, Consent, Finding};
use serde::Serialize;

use crate::archive::{self, Checked, Extras, Intake, undecodable};
use crate::bolt::{self, Database, Meta};
use crate::mvcc::{self, Contents};
use crate::{Authenticity, IncludedFile, Keyring, Manifest, Record, STATE_FILE, scratch_failed};

/// Enough to tell every form.
pub const HEAD: usize = 40;
const ARMOR: &[u8] = b"-----BEGIN AGE ENCRYPTED FILE-----";

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Form {
    /// keelson's own.
    Archive,
    /// From `etcdctl snapshot save`, k3s, RKE2 or an early RKE.
    Bare,
    /// From RKE, or from k3s or RKE2 with compression.
    Zip,
    /// One of the others, in an age file. No verified snapshot has this form.
    Encrypted,
}

impl Form {
    pub fn of(head: &[u8]) -> Option<Self> {
        match head {
            [0x28, 0xB5, 0x2F, 0xFD, ..] => Some(Form::Archive),
            [b'P', b'K', 3, 4, ..] => Some(Form::Zip),
            _ if head.starts_with(b"age-encryption.org/") || head.starts_with(ARMOR) => Some(Form::Encrypted),
            _ => Meta::has_magic(head).then_some(Form::Bare),
        }
    }
}

impl std::fmt::Display for Form {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Form::Archive => "keelson archive",
            Form::Bare => "bare etcd snapshot",
            Form::Zip => "zip",
            Form::Encrypted => "age file",
        })
    }
}

/// Where the database goes: etcd's own snapshot file, with the hash at its end. It is not synced.
#[derive(Debug, Clone)]
pub enum Unpack {
    /// A file without a name, under `TMPDIR`.
    Temporary,
    /// A new file of mode 0600, which is removed again if the snapshot is refused.
    To(PathBuf),
}

/// What is known of a snapshot before it is read.
#[derive(Debug, Clone)]
pub struct Expected {
    pub location: String,
    /// What the archive must turn out to be. A path, a URL and other tools' files have none.
    pub record: Option<Record>,
    /// keelson chose it for `latest`, so it is refused if it carries the alarm CORRUPT.
    pub is_latest: bool,
}

/// Only [`verify`] and [`Verified::from_member`] make one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Verified {
    pub location: String,
    pub form: Form,
    pub encrypted: bool,
    /// Only keelson's own archives have one.
    pub manifest: Option<Manifest>,
    pub authenticity: Authenticity,
    pub files: Vec<IncludedFile>,
    /// Its file is open for writing too.
    pub database: Database,
    pub contents: Contents,
}

/// The risk in restoring data that carries the alarm CORRUPT.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CorruptAlarm {
    pub location: String,
}

impl CorruptAlarm {
    pub fn consent(&self) -> Consent {
        Consent::RestoreCorruptData { location: self.location.clone() }
    }

    pub fn finding(&self) -> Finding {
        Finding::error(
            Code::SnapshotHadCorrupt,
            "etcd had found a corrupt member when this snapshot was taken",
        )
        .evidence(format!("{} carries the alarm CORRUPT, and may be from that member", self.location))
        .remedy(
            "Name a snapshot from before the alarm, from `keelson snapshot list`. `latest --at end` starts \
                 from such a one if the change log goes on from it. This one is taken only by its name.",
        )
    }
}

impl Verified {
    /// From a copy of a stopped member's `member/snap/db`, which has no hash: only its structure is checked.
    pub fn from_member(copy: &Path, location: String) -> Result<Self, Finding> {
        let file = File::options().read(true).write(true).open(copy).map_err(bolt::Error::from)?;
        let database = Database::open(file)?;
        Ok(Self {
            location,
            form: Form::Bare,
            encrypted: false,
            manifest: None,
            authenticity: Authenticity::Unsigned,
            files: Vec::new(),
            contents: mvcc::check(&database)?,
            database,
        })
    }

    /// What a restore of it needs consent to, if anything.
    pub fn corrupt_alarm(&self) -> Option<CorruptAlarm> {
        let is_noted = self.manifest.as_ref().is_some_and(|manifest| manifest.summary.corrupt);
        (is_noted || self.contents.corrupt).then(|| CorruptAlarm { location: self.location.clone() })
    }

    /// The state of the keelson cluster that it is from.
    pub fn state(&self) -> Option<&[u8]> {
        self.files.iter().find(|file| file.path == STATE_FILE).map(|file| &file.bytes[..])
    }
}

/// Reads a snapshot once, and checks every checksum, the MAC and the database's structure.
pub fn verify(
    snapshot: &Expected,
    input: impl BufRead,
    keyring: &Keyring,
    unpack: Unpack,
) -> Result<Verified, Finding> {
    match unpack {
        Unpack::Temporary => read(snapshot, input, keyring, &std::env::temp_dir(), None),
        Unpack::To(path) => {
            let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(&path);
            let file = file.map_err(|error| scratch_failed(&error))?;
            read(snapshot, input, keyring, path.parent().unwrap_or(&path), Some(file))
                .inspect_err(|_| drop(std::fs::remove_file(&path)))
        }
    }
}

fn read(
    snapshot: &Expected,
    input: impl BufRead,
    keyring: &Keyring,
    scratch: &Path,
    target: Option<File>,
) -> Result<Verified, Finding> {
    let temporary = || tempfile::tempfile_in(scratch).map_err(|error| scratch_failed(&error));
    let mut intake = Intake::new(target.map_or_else(temporary, Ok)?);
    if let Some(record) = &snapshot.record {
        intake.expect(record.summary.database_size)?;
    }
    let (mut form, mut input) = recognise(Box::new(input))?;
    let encrypted = form == Form::Encrypted;
    if encrypted {
        (form, input) = recognise(Box::new(BufReader::with_capacity(64 << 10, keyring.decrypt(input)?)))?;
    }
    let (mut manifest, mut authenticity) = (None, Authenticity::Unsigned);
    let (Checked { database, contents, .. }, files) = match form {
        Form::Archive => {
            let (checked, extras) = archive::read_archive(&mut input, intake, keyring)?;
            let Extras { files, .. } = extras;
            (manifest, authenticity) = (Some(extras.manifest), extras.authenticity);
            (checked, files)
        }
        Form::Bare => {
            intake.take_all(&mut input)?;
            (intake.finish()?, Vec::new())
        }
        Form::Zip => archive::read_zip(seekable(&mut input, temporary()?)?, intake)?,
        Form::Encrypted => return Err(not_a_snapshot("it is encrypted twice over")),
    };
    // Anyone who can write to the store could put an older, authentic archive under a newer one's name.
    if let Some(record) = &snapshot.record
        && !manifest.as_ref().is_some_and(|manifest| record.describes(&manifest.summary))
    {
        return Err(Finding::error(
            Code::SnapshotMismatch,
            "it is not the snapshot that its record describes",
        )
        .evidence(format!("{}.json and the archive's manifest differ", record.summary.name))
        .remedy("To use the archive all the same, give its path or URL in place of the name."));
    }
    let location = snapshot.location.clone();
    let verified = Verified { location, form, encrypted, manifest, authenticity, files, database, contents };
    match verified.corrupt_alarm() {
        Some(alarm) if snapshot.is_latest => Err(alarm.finding()),
        _ => Ok(verified),
    }
}

/// A zip is read from its end.
fn seekable(input: &mut dyn BufRead, mut file: File) -> Result<File, Finding> {
    loop {
        let piece = input.fill_buf().map_err(undecodable)?;
        let length = piece.len();
        if length == 0 {
            return file.rewind().map(|()| file).map_err(|error| scratch_failed(&error));
        }
        io::Write::write_all(&mut file, piece).map_err(|error| scratch_failed(&error))?;
        input.consume(length);
    }
}

fn recognise<'a>(mut input: Box<dyn BufRead + 'a>) -> Result<(Form, Box<dyn BufRead + 'a>), Finding> {
    let mut head = Vec::new();
    input.by_ref().take(HEAD as u64).read_to_end(&mut head).map_err(undecodable)?;
    let Some(form) = Form::of(&head) else {
        return Err(not_a_snapshot(match head.as_slice() {
            [] => "the file is empty",
            [0x1F, 0x8B, ..] => "it is compressed with gzip; run gunzip on it first",
            _ if head.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace()) => {
                "it is a text file"
            }
            _ => "its format is unknown, or its start is corrupt or truncated",
        }));
    };
    let is_armored = head.starts_with(ARMOR);
    let whole = io::Cursor::new(head).chain(input);
    if is_armored {
        return Ok((form, Box::new(age::armor::ArmoredReader::new(whole))));
    }
    Ok((form, Box::new(whole)))
}

fn not_a_snapshot(why: &str) -> Finding {
    Finding::error(Code::NotASnapshot, format!("not a snapshot: {why}"))
        .evidence("it does not start like a zstd, age, zip or bbolt file")
        .remedy("Give an archive of keelson's, a file from `etcdctl snapshot save`, or a zip of RKE, k3s or RKE2.")
}
