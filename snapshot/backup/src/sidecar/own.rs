//! The sidecar of a cluster that keelson built: the settings that `up` writes, and the state beside it.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use keelson_core::{Code, Finding, Secret};
use keelson_etcd::{Connection, Tls};
use keelson_format::{IncludedFile, MacKey, Recipients, Retention, STATE_FILE};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Schedule, Sidecar};
use crate::store::{Directory, S3, S3Settings};
use crate::{Destination, SaveRequest};

/// Written by the same release that reads it, so it has no version.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SettingsFile {
    cluster_id: String,
    cluster_name: String,
    mac_key: Secret,
    state_directory: PathBuf,
    etcd: EtcdSettings,
    every: Duration,
    cron: Option<String>,
    directory: PathBuf,
    retention: Retention,
    bucket: Option<Bucket>,
    record_changes: bool,
    listen: Vec<SocketAddr>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EtcdSettings {
    endpoint: String,
    ca: String,
    cert: String,
    key: Secret,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Bucket {
    name: String,
    folder: String,
    settings: S3Settings,
    recipients: Vec<String>,
    retention: Retention,
}

#[derive(Debug, Clone)]
pub struct OwnCluster {
    name: String,
    pub(crate) mac_key: MacKey,
    state_directory: PathBuf,
}

/// `facts.json`: what the sidecar may know of the state, which it otherwise treats as opaque.
#[derive(Debug, Clone, Deserialize)]
pub(super) struct Facts {
    pub recovery_key_confirmed: bool,
    pub kubernetes_version: String,
    pub certificates: Vec<Expiry>,
}

#[derive(Debug, Clone, Deserialize)]
pub(super) struct Expiry {
    pub name: String,
    pub not_after: i64,
}

fn unreadable(path: &Path, why: String) -> Finding {
    Finding::error(Code::SidecarSettingsUnreadable, format!("cannot read {}", path.display()))
        .evidence(why)
        .remedy("Run `keelson up`, which writes it.")
}

impl Sidecar {
    pub fn from_settings(path: &Path) -> Result<Self, Finding> {
        let json = std::fs::read(path).map_err(|error| unreadable(path, error.to_string()))?;
        // serde's own text can quote a value, which may be a key.
        let file: SettingsFile = serde_json::from_slice(&json).map_err(|error| {
            unreadable(path, format!("{:?} error at line {}", error.classify(), error.line()))
        })?;
        // Copies on the hosts are in the clear, like etcd's own data there: rehearsals must open them.
        let local = Destination::new(Arc::new(Directory::new(&file.directory)));
        let mut destinations = vec![Destination { retention: file.retention, ..local }];
        if let Some(bucket) = file.bucket {
            destinations.push(Destination {
                store: Arc::new(S3::new(&bucket.name, &bucket.folder, &bucket.settings)?),
                recipients: Recipients::parse(&bucket.recipients)?,
                retention: bucket.retention,
            });
        }
        let EtcdSettings { endpoint, ca, cert, key } = file.etcd;
        let mac_key = MacKey::new(&file.mac_key);
        Ok(Self {
            etcd: Connection { endpoints: vec![endpoint], tls: Some(Tls { ca, cert, key }), user: None },
            destinations,
            refused: Vec::new(),
            schedule: file.cron.as_deref().map_or_else(|| Schedule::every(file.every), Schedule::cron)?,
            include: Vec::new(),
            cluster_id: Some(file.cluster_id),
            record_changes: file.record_changes,
            listen: file.listen,
            own: Some(OwnCluster { name: file.cluster_name, mac_key, state_directory: file.state_directory }),
        })
    }
}

impl OwnCluster {
    pub(super) fn state_changed(&self) -> Option<Timestamp> {
        std::fs::metadata(self.state_directory.join(STATE_FILE)).ok()?.modified().ok()?.try_into().ok()
    }

    pub(super) fn facts(&self) -> Option<Facts> {
        serde_json::from_slice(&std::fs::read(self.state_directory.join("facts.json")).ok()?).ok()
    }

    /// Without a whole state, a snapshot could not bring the cluster back, and must not displace one that can.
    pub(super) fn complete(&self, request: &mut SaveRequest) -> Result<(), Finding> {
        let path = self.state_directory.join(STATE_FILE);
        let state = std::fs::read(&path).map_err(|error| unreadable(&path, error.to_string()))?;
        if let Err(error) = serde_json::from_slice::<IgnoredAny>(&state) {
            return Err(Finding::error(Code::StateDamaged, format!("{} is damaged", path.display()))
                .evidence(format!("{:?} error at line {}", error.classify(), error.line()))
                .remedy("Run `keelson up`, which writes it from another host's copy. With no other, restore a snapshot."));
        }
        request.files.push(IncludedFile::state(state));
        request.cluster_name = Some(self.name.clone());
        request.kubernetes_version = self.facts().map(|facts| facts.kubernetes_version);
        request.mac_key = Some(self.mac_key.clone());
        Ok(())
    }
}
