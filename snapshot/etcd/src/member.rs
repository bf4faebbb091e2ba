//! One member of an etcd cluster. Every call has a deadline.

use std::time::Duration;

use etcd_client::{
    AlarmAction, AlarmOptions, AlarmType, Channel, Client, CompactionOptions, ConnectOptions, GetOptions,
    SnapshotResponse, SnapshotStreaming,
};
use keelson_core::units;
use serde::Serialize;

use crate::{Cause, Connection, Error};

/// Above etcd's own limit on a request (7 s by default), so that its reason arrives first.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// For calls that read or rewrite the whole database.
const UPKEEP_TIMEOUT: Duration = Duration::from_secs(1800);
const STREAM_STALL: Duration = Duration::from_secs(60);
const NO_LOGIN: [&str; 2] = ["authentication is not enabled", "not supported for learner"];

/// Cheap to clone. It never goes through a proxy.
#[derive(Clone)]
pub struct Member {
    url: String,
    client: Client,
    led: Client,
    http: reqwest::Client,
    timeout: Duration,
}

/// What a member says of itself. It needs no quorum, and so may be stale.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Status {
    pub cluster_id: u64,
    pub member_id: u64,
    pub version: String,
    pub revision: i64,
    pub leader: Option<u64>,
    pub learner: bool,
    pub db_size: u64,
    pub db_in_use: u64,
    pub raft_term: u64,
    pub raft_index: u64,
    pub applied_index: u64,
    pub errors: Vec<String>,
}

impl Status {
    pub fn is_leader(&self) -> bool {
        self.leader == Some(self.member_id)
    }
}

/// Of a member's keys up to a revision. Two can be compared only if they start from the same compaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hash {
    pub value: u32,
    pub compacted: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Alarm {
    pub member_id: u64,
    pub kind: AlarmKind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum AlarmKind {
    NoSpace,
    Corrupt,
}

impl Member {
    /// Reaches the member only if there is a user to log in as. Otherwise the first call does.
    pub async fn connect(endpoint: &str, connection: &Connection) -> Result<Self, Error> {
        let url = connection.url(endpoint)?;
        let channel = connection.channel(&url)?;
        let client = |options: ConnectOptions| {
            let connecting = Client::from_channel(Channel::Tonic(channel.clone()), Some(options));
            within(&url, CALL_TIMEOUT, connecting)
        };
        let mut options = ConnectOptions::new();
        if let Some(user) = &connection.user {
            options = options.with_user(&user.name, user.password.expose()).with_auto_token_refresh(true);
        }
        let plain = match client(options.clone()).await {
            // As etcdctl does: the same flags work before and after `auth enable`. A learner lets nobody log in,
            // and tells its status without.
            Err(error) if NO_LOGIN.iter().any(|text| error.detail.contains(text)) => {
                options = ConnectOptions::new();
                client(options.clone()).await?
            }
            other => other?,
        };
        let led = client(options.with_require_leader(true)).await?;
        Ok(Self { http: connection.http(&url)?, url, client: plain, led, timeout: CALL_TIMEOUT })
    }

    /// The same member, with another deadline for ordinary calls.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub fn endpoint(&self) -> &str {
        &self.url
    }

    /// The bare client. Pass its calls through [`Member::call`] for a deadline and a typed error.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// A client whose calls and watches end at once when the member has no leader.
    pub fn client_requiring_leader(&self) -> Client {
        self.led.clone()
    }

    pub async fn call<T>(
        &self,
        call: impl Future<Output = Result<T, etcd_client::Error>>,
    ) -> Result<T, Error> {
        match within(&self.url, self.timeout, call).await {
            // TLS 1.3 rejects a client certificate after the handshake, and HTTP/2 then often reports
            // only a closed connection. A plain request gets to read the alert.
            Err(error) if error.cause == Cause::Unreachable && !error.detail.contains("connect error") => {
                Err(self
                    .get("/version")
                    .await
                    .err()
                    .filter(|plain| plain.cause == Cause::Tls)
                    .unwrap_or(error))
            }
            other => other,
        }
    }

    pub async fn status(&self) -> Result<Status, Error> {
        let answer = self.call(self.client().status()).await?;
        let header = answer.header();
        Ok(Status {
            cluster_id: header.map_or(0, |header| header.cluster_id()),
            member_id: header.map_or(0, |header| header.member_id()),
            version: answer.version().to_owned(),
            revision: header.map_or(0, |header| header.revision()),
            leader: Some(answer.leader()).filter(|id| *id != 0),
            learner: answer.is_learner(),
            db_size: answer.db_size().unsigned_abs(),
            db_in_use: answer.raft_used_db_size().unsigned_abs(),
            raft_term: answer.raft_term(),
            raft_index: answer.raft_index(),
            applied_index: answer.raft_applied_index(),
            errors: answer.errors().to_vec(),
        })
    }

    /// The cluster's revision by a linearizable read, which only a member with quorum can answer.
    pub async fn revision(&self) -> Result<i64, Error> {
        let options = GetOptions::new().with_count_only();
        let answer = self.call(self.client_requiring_leader().get("health", Some(options))).await?;
        Ok(answer.header().map_or(0, |header| header.revision()))
    }

    /// [`Member::revision`] says why not.
    pub async fn has_quorum(&self) -> bool {
        self.revision().await.is_ok()
    }

    pub async fn alarms(&self) -> Result<Vec<Alarm>, Error> {
        let mut client = self.client_requiring_leader();
        let answer = self.call(client.alarm(AlarmAction::Get, AlarmType::None, None)).await?;
        let alarms = answer.alarms().iter().filter_map(|alarm| {
            let kind = match alarm.alarm() {
                AlarmType::Nospace => AlarmKind::NoSpace,
                AlarmType::Corrupt => AlarmKind::Corrupt,
                AlarmType::None => return None,
            };
            Some(Alarm { member_id: alarm.member_id(), kind })
        });
        Ok(alarms.collect())
    }

    /// Clears an alarm under the ID that it is stored with, which after a restore is no member's.
    pub async fn disarm(&self, alarm: Alarm) -> Result<(), Error> {
        let mut options = AlarmOptions::new();
        options.with_member(alarm.member_id);
        let kind = if alarm.kind == AlarmKind::NoSpace { AlarmType::Nospace } else { AlarmType::Corrupt };
        self.call(self.client().alarm(AlarmAction::Deactivate, kind, Some(options))).await.map(drop)
    }

    /// Returns once this member has dropped the history before `revision`.
    pub async fn compact(&self, revision: i64) -> Result<(), Error> {
        let options = CompactionOptions::new().with_physical();
        match within(&self.url, UPKEEP_TIMEOUT, self.client().compact(revision, Some(options))).await {
            Err(error) if error.cause != Cause::Compacted => Err(error),
            _ => Ok(()),
        }
    }

    /// The member serves nothing meanwhile.
    pub async fn defragment(&self) -> Result<(), Error> {
        within(&self.url, UPKEEP_TIMEOUT, self.client().defragment()).await.map(drop)
    }

    pub async fn hash(&self, revision: i64) -> Result<Hash, Error> {
        let answer = within(&self.url, self.timeout * 8, self.client().hash_kv(revision)).await?;
        Ok(Hash { value: answer.hash(), compacted: answer.compact_version() })
    }

    /// The member's database and then its SHA-256, unchecked. A member without quorum sends a stale one.
    pub async fn snapshot(&self) -> Result<SnapshotStream, Error> {
        let stream = within(&self.url, STREAM_STALL, self.client().snapshot()).await?;
        Ok(SnapshotStream { url: self.url.clone(), stream })
    }

    /// `--quota-backend-bytes`, where the member's metrics can be read.
    pub async fn quota(&self) -> Option<u64> {
        let metrics = self.get("/metrics").await.ok()?;
        let value = metrics.lines().find_map(|line| line.strip_prefix("etcd_server_quota_backend_bytes "))?;
        value.parse::<f64>().ok().filter(|bytes| *bytes > 0.0).map(|bytes| bytes as u64)
    }

    pub(crate) async fn get(&self, path: &str) -> Result<String, Error> {
        let fetch = async {
            self.http.get(format!("{}{path}", self.url)).send().await?.error_for_status()?.text().await
        };
        fetch.await.map_err(|error| Error::from_http(&self.url, &error))
    }
}

async fn within<T>(
    url: &str,
    limit: Duration,
    call: impl Future<Output = Result<T, etcd_client::Error>>,
) -> Result<T, Error> {
    match tokio::time::timeout(limit, call).await {
        Ok(answer) => answer.map_err(|error| Error::from_client(url, &error)),
        Err(_) => Err(Error::new(url, Cause::Silent, format!("no answer within {}", units::duration(limit)))),
    }
}

pub struct SnapshotStream {
    url: String,
    stream: SnapshotStreaming,
}

impl SnapshotStream {
    pub async fn next(&mut self) -> Result<Option<Chunk>, Error> {
        Ok(within(&self.url, STREAM_STALL, self.stream.message()).await?.map(Chunk))
    }
}

pub struct Chunk(SnapshotResponse);

impl Chunk {
    /// Bytes of the database that follow this chunk, without the 32 of the hash.
    pub fn remaining(&self) -> u64 {
        self.0.remaining_bytes()
    }
}

impl std::ops::Deref for Chunk {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.blob()
    }
}
