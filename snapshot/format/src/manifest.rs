//! What describes a snapshot: the manifest inside its archive, and the record beside it.
//!
//! A reader ignores fields that it does not know, so `format` changes only when old readers must refuse.

use std::fmt;

use jiff::Timestamp;
use keelson_core::{Code, Finding};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::archive::damaged;
use crate::changes::Predecessor;
use crate::tip::TipKey;
use crate::{Authenticity, Keyring, Mac, MacKey};

pub const FORMAT: u32 = 1;
/// A record of format 1 repeats the manifest's summary exactly. One of format 2 shows no plain hash of the data.
const RECORD_FORMAT: u32 = 2;
pub const LARGEST_RECORD: usize = 64 << 10;
const PURPOSE: &str = "manifest";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    /// Never pruned.
    #[default]
    Manual,
    Scheduled,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Origin::Manual { "manual" } else { "scheduled" })
    }
}

/// A record shows it in the clear, but for `tip` and `database_sha256`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    pub name: String,
    /// Taken just after its revision was fixed, so it holds no later write. Earlier releases took it just before.
    pub created: Timestamp,
    pub origin: Origin,
    /// Whose it is: a keelson cluster's id, or else `etcd_cluster_id`.
    pub cluster_id: String,
    pub cluster_name: Option<String>,
    /// In hex. With `tip`, it identifies the history: a restore by keelson changes it.
    pub etcd_cluster_id: String,
    pub revision: i64,
    /// See [`crate::mvcc::Contents::tip`]. A record has it keyed.
    pub tip: Option<String>,
    pub etcd_version: String,
    pub kubernetes_version: Option<String>,
    /// Of `snapshot.db`, with etcd's hash at its end.
    pub database_size: u64,
    /// That hash. It is empty in the record of an encrypted archive.
    pub database_sha256: String,
    /// etcd had raised the alarm CORRUPT, so the data may be a corrupt member's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub corrupt: bool,
    /// What its save found stored, where dates and revisions alone could put the two in the wrong order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub follows: Vec<Predecessor>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileEntry {
    pub path: String,
    pub size: u64,
    pub sha256: String,
}

/// `manifest.json`. Its `mac` covers the other fields as compact JSON with sorted keys.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    #[serde(flatten)]
    pub summary: Summary,
    /// Everything in the archive but the database and this.
    pub files: Vec<FileEntry>,
    pub mac: Option<Mac>,
}

impl Manifest {
    pub fn to_json(&self, key: Option<&MacKey>) -> serde_json::Result<Vec<u8>> {
        let signed = signed_part(serde_json::to_value(self)?);
        serde_json::to_vec_pretty(&Self { mac: key.map(|key| key.sign(PURPOSE, &signed)), ..self.clone() })
    }

    pub(crate) fn from_json(json: &[u8], keyring: &Keyring) -> Result<(Self, Authenticity), Finding> {
        let value = versioned(json, "manifest.json", FORMAT)?;
        let manifest =
            Self::deserialize(&value).map_err(|error| damaged(format!("manifest.json: {error}")))?;
        let authenticity = keyring.check(PURPOSE, &signed_part(value), manifest.mac.as_ref())?;
        Ok((manifest, authenticity))
    }
}

fn signed_part(mut manifest: Value) -> Vec<u8> {
    manifest.as_object_mut().map(|fields| fields.remove("mac"));
    manifest.sort_all_objects();
    manifest.to_string().into_bytes()
}

fn versioned(json: &[u8], what: &str, newest: u32) -> Result<Value, Finding> {
    let value: Value = serde_json::from_slice(json).map_err(|error| damaged(format!("{what}: {error}")))?;
    match value.get("format").and_then(Value::as_u64) {
        Some(format) if (1..=u64::from(newest)).contains(&format) => Ok(value),
        Some(format) => Err(Finding::error(Code::SnapshotTooNew, "it was written by a newer keelson")
            .evidence(format!("{what} has format {format}, and this keelson reads up to {newest}"))
            .remedy("Use that keelson, or unpack it with age, zstd and tar, and give its snapshot.db.")),
        None => Err(damaged(format!("{what} does not give its format"))),
    }
}

/// `NAME.json`. It is written after the archive and deleted before it: a snapshot exists when this does.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    #[serde(flatten)]
    pub summary: Summary,
    /// Of the archive in this store.
    pub size: u64,
    pub encrypted: bool,
    /// Shared stores that should have got it and did not. A sidecar uploads it to them later.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub owed_to: Vec<String>,
}

impl Record {
    pub fn new(summary: Summary, size: u64, encrypted: bool, key: &TipKey) -> Self {
        let tip = summary.tip.as_deref().map(|tip| key.conceal(tip));
        let database_sha256 = if encrypted { String::new() } else { summary.database_sha256.clone() };
        let summary = Summary { tip, database_sha256, ..summary };
        Self { format: RECORD_FORMAT, summary, size, encrypted, owed_to: Vec::new() }
    }

    /// Whether this is the record of the snapshot that has `other` in its manifest, or in another store's record.
    pub fn describes(&self, other: &Summary) -> bool {
        let is_hidden = self.summary.database_sha256.is_empty() || other.database_sha256.is_empty();
        let database_sha256 = if is_hidden { &self.summary.database_sha256 } else { &other.database_sha256 };
        let (tip, database_sha256) = (self.summary.tip.clone(), database_sha256.clone());
        self.summary == Summary { tip, database_sha256, ..other.clone() }
    }

    /// The archive's name in the store.
    pub fn archive(&self) -> String {
        crate::naming::archive(&self.summary.name, self.encrypted)
    }

    pub fn from_json(json: &[u8]) -> Result<Self, Finding> {
        Self::deserialize(versioned(json, "the record", RECORD_FORMAT)?)
            .map_err(|error| damaged(format!("the record: {error}")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RecoveryKey;

    #[test]
    fn the_mac_survives_layout_and_covers_fields_that_this_version_does_not_know() {
        let key = RecoveryKey::generate();
        let keyring = Keyring::default().with_recovery_key(&key);
        let manifest = Manifest { format: FORMAT, summary: Summary::default(), files: Vec::new(), mac: None };
        let json = manifest.to_json(Some(&MacKey::new(&key.mac_key()))).unwrap();
        let read = |field: &str, value: Value| {
            let mut changed: Value = serde_json::from_slice(&json).unwrap();
            changed[field] = value;
            let outcome = Manifest::from_json(changed.to_string().as_bytes(), &keyring);
            outcome.map(|(_, authenticity)| authenticity).map_err(|finding| finding.code.as_str())
        };
        assert_eq!(read("revision", 0.into()), Ok(Authenticity::Authentic));
        assert_eq!(read("revision", 7.into()), Err("snapshot-forged"));
        assert_eq!(read("novel", 7.into()), Err("snapshot-forged"));
        assert_eq!(read("mac", Value::Null), Ok(Authenticity::Unsigned));
        assert_eq!(read("format", 2.into()), Err("snapshot-too-new"));
    }
}
