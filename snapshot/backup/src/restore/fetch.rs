//! Finds and verifies all that a restore needs.

use std::collections::HashMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use futures::future::join_all;
use jiff::Timestamp;
use keelson_core::{Events, Finding};
use serde::Serialize;

use super::replay::Replay;
use crate::changes::{Point, Route, Timeline, routes};
use crate::mvcc::{self, Change};
use crate::store::{S3Settings, Store};
use crate::{
    Authenticity, Form, Keyring, Located, Unpack, Verified, blocking, bolt, catalog, naming, open_any,
    resolve,
};

/// What to restore.
#[derive(Clone)]
pub struct Source {
    /// A SNAPSHOT argument.
    pub snapshot: String,
    /// `None` is the snapshot as it is.
    pub point: Option<Point>,
    pub stores: Vec<Arc<dyn Store>>,
    /// Whose `latest` is meant.
    pub cluster_id: Option<String>,
    pub s3: S3Settings,
    pub keyring: Keyring,
}

/// Where restored data comes from.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Provenance {
    pub snapshot: String,
    /// The source's revision that the data equals.
    pub revision: i64,
    pub time: Option<Timestamp>,
    /// How many revisions came from the change log.
    pub replayed: i64,
}

impl std::fmt::Display for Provenance {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "revision {}", self.revision)?;
        self.time.map_or(Ok(()), |time| write!(f, " of {time}"))?;
        write!(f, ", from {}", self.snapshot)?;
        if self.replayed > 0 { write!(f, " and {} recorded revisions", self.replayed) } else { Ok(()) }
    }
}

/// A verified snapshot, and the verified changes up to the point.
#[derive(Debug)]
pub struct Fetched {
    pub snapshot: Verified,
    pub(super) path: PathBuf,
    pub(super) replay: Option<Replay>,
}

/// Unpacks into `scratch`, a private directory that outlives the result.
pub async fn fetch(source: &Source, scratch: &Path, events: &Events) -> Result<Fetched, Finding> {
    let path = scratch.join("snapshot.db");
    let Some(point) = source.point else {
        return open(source, &source.copies(events).await?, &path, events).await;
    };
    match fetch_until(source, point, &path, events).await {
        Err(finding) if finding.code == "changes-moved" => fetch_until(source, point, &path, events).await,
        outcome => outcome,
    }
}

async fn open(source: &Source, copies: &[Located], path: &Path, events: &Events) -> Result<Fetched, Finding> {
    let _ = std::fs::remove_file(path);
    let snapshot = open_any(copies, &source.keyring, Unpack::To(path.to_owned()), events).await?;
    Ok(Fetched { snapshot, path: path.to_owned(), replay: None })
}

async fn fetch_until(
    source: &Source,
    point: Point,
    path: &Path,
    events: &Events,
) -> Result<Fetched, Finding> {
    let copies = source.copies(events).await?;
    let named = copies.first().filter(|_| source.snapshot.rsplit('/').next() != Some("latest"));
    let base = named.map(|copy| naming::of_archive(&copy.object).unwrap_or(&copy.object));
    let mut stores = source.stores.clone();
    for copy in &copies {
        if !stores.iter().any(|store| store.location() == copy.store.location()) {
            stores.push(copy.store.clone());
        }
    }
    let cluster_id = copies.iter().find_map(|copy| Some(copy.record.as_ref()?.summary.cluster_id.as_str()));
    let answers = join_all(stores.iter().map(|store| timeline(store.as_ref(), cluster_id, base))).await;
    let mut timelines: Vec<_> = answers
        .into_iter()
        .map(|answer| answer.map_err(|finding| events.warn(finding)).unwrap_or_default())
        .collect();
    if point == Point::End && base.is_none() {
        let ends = timelines.iter().flat_map(|timeline| &timeline.windows).map(|window| window.known_end());
        let is_misdated =
            crate::misdated::among(ends.collect::<Vec<_>>().into_iter(), jiff::Timestamp::now());
        timelines.iter_mut().for_each(|it| it.windows.retain(|window| !is_misdated(window.known_end())));
    }

    let mut refusal = None;
    for route in routes(&timelines, base, point)? {
        refusal.take().into_iter().for_each(|finding| events.warn(finding));
        match follow(source, &stores[route.store], &route, path, events).await {
            Ok(fetched) => return Ok(fetched),
            Err(finding) => refusal = Some(finding),
        }
    }
    Err(refusal.unwrap_or_else(|| crate::resolve::not_found("the snapshot", "it has no copy")))
}

/// That of `cluster_id`, or else of the cluster that the snapshot `base` is from.
async fn timeline(
    store: &dyn Store,
    cluster_id: Option<&str>,
    base: Option<&str>,
) -> Result<Timeline, Finding> {
    let records = catalog::list(store).await?.records;
    let named = records.iter().find(|record| Some(record.summary.name.as_str()) == base);
    match cluster_id.or(named.map(|record| record.summary.cluster_id.as_str())) {
        Some(cluster_id) => Timeline::of(store, &records, cluster_id).await,
        None => Ok(Timeline::default()),
    }
}

async fn follow(
    source: &Source,
    store: &Arc<dyn Store>,
    route: &Route,
    path: &Path,
    events: &Events,
) -> Result<Fetched, Finding> {
    let fetched = open(source, &[Located::of(store, &route.base)], path, events).await?;
    let scratch = path.parent().unwrap_or(path);
    let replay =
        Replay::read(store.as_ref(), route, &fetched.snapshot, &source.keyring, scratch, events).await?;
    if let Some((from, until)) = route.untimed {
        events.warn(
            Finding::warning(
                "changes-untimed",
                format!("the data is as of {from}, earlier than was asked for"),
            )
            .evidence(format!("nothing watched etcd until {until}, so the changes between have no times"))
            .remedy("To get some of them, give --revision."),
        );
    }
    Ok(Fetched { replay: replay.time.map(|_| replay), ..fetched })
}

impl Source {
    async fn copies(&self, events: &Events) -> Result<Vec<Located>, Finding> {
        resolve(&self.snapshot, &self.stores, self.cluster_id.as_deref(), &self.s3, events).await
    }

    /// The highest revision of the cluster in any history that the stores know. A store that is down knows none.
    pub async fn highest_revision(&self, cluster_id: &str) -> i64 {
        let ask =
            |store| tokio::time::timeout(Duration::from_secs(30), timeline(store, Some(cluster_id), None));
        let timelines = join_all(self.stores.iter().map(|store| ask(store.as_ref()))).await;
        timelines
            .into_iter()
            .flatten()
            .flatten()
            .map(|timeline| timeline.highest_revision())
            .max()
            .unwrap_or(0)
    }
}

impl Fetched {
    /// From a copy of a stopped member's `member/snap/db`, which has no hash: only its structure is checked.
    /// The copy is edited in place.
    pub async fn from_member(copy: &Path, location: &str) -> Result<Self, Finding> {
        let (path, location) = (copy.to_owned(), location.to_owned());
        blocking(move || {
            let file = File::options().read(true).write(true).open(&path).map_err(bolt::Error::from)?;
            let database = bolt::Database::open(file)?;
            let snapshot = Verified {
                location,
                form: Form::Bare,
                encrypted: false,
                manifest: None,
                authenticity: Authenticity::Unsigned,
                files: Vec::new(),
                contents: mvcc::check(&database)?,
                database,
            };
            Ok(Self { snapshot, path, replay: None })
        })
        .await
    }

    pub fn provenance(&self) -> Provenance {
        let summary = self.snapshot.manifest.as_ref().map(|manifest| &manifest.summary);
        let replayed_time =
            self.replay.as_ref().and_then(|replay| Timestamp::from_millisecond(replay.time?).ok());
        Provenance {
            snapshot: self.snapshot.location.clone(),
            revision: self.revision(),
            time: replayed_time.or(summary.map(|summary| summary.created)),
            replayed: self.revision() - self.snapshot.contents.revision,
        }
    }

    pub(super) fn revision(&self) -> i64 {
        self.replay.as_ref().map_or(self.snapshot.contents.revision, |replay| replay.revision)
    }

    /// Every key that exists at the point, oldest change first. It reads all data twice, and blocks.
    pub fn for_each_key(&self, mut visit: impl FnMut(Change<'_>)) -> Result<(), Finding> {
        Ok(self.for_each_live(|key, stored| mvcc::decode(key, stored).map(&mut visit))?)
    }

    pub(super) fn for_each_entry(
        &self,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<(), bolt::Error>,
    ) -> Result<(), bolt::Error> {
        self.snapshot.database.for_each("key", &mut visit)?;
        self.replay.as_ref().map_or(Ok(()), |replay| replay.for_each(visit))
    }

    pub(super) fn for_each_live(
        &self,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<(), bolt::Error>,
    ) -> Result<(), bolt::Error> {
        // Keys are held as hashes, so that memory does not depend on their length.
        let (mut latest, mut count) = (HashMap::<[u8; 16], usize>::new(), 0);
        self.for_each_entry(|key, stored| {
            let change = mvcc::decode(key, stored)?;
            let hash = digest(&SHA256, change.key).as_ref().first_chunk().copied().unwrap_or_default();
            // The empty key is what etcdutl leaves of a bump.
            match change.deleted || change.key.is_empty() {
                true => latest.remove(&hash),
                false => latest.insert(hash, count),
            };
            count += 1;
            Ok(())
        })?;
        let mut is_live = vec![false; count];
        latest.into_values().for_each(|place| is_live[place] = true);
        let mut is_live = is_live.into_iter();
        self.for_each_entry(
            |key, stored| if is_live.next() == Some(true) { visit(key, stored) } else { Ok(()) },
        )
    }
}
