//! Finds and verifies all that a restore needs.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use aws_lc_rs::digest::{SHA256, digest};
use jiff::Timestamp;
use keelson_core::{Code, Events, Finding};
use keelson_format::changes::{Name, Point, Route};
use keelson_format::mvcc::{self, Change};
use keelson_format::resolve::not_found;
use keelson_format::{Keyring, Summary, Unpack, Verified, bolt, naming};
use serde::Serialize;

use super::replay::{Replay, Sources};
use crate::resolve::{Holdings, LATEST, Meaning, interpret, look_up};
use crate::store::{S3Settings, Store};
use crate::{Located, blocking, open_any, resolve};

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
    let fetched = match source.point {
        None => {
            let cluster_id = source.cluster_id.as_deref();
            let copies = resolve(&source.snapshot, &source.stores, cluster_id, &source.s3, events).await?;
            open(source, &copies, &path, events).await?
        }
        Some(point) => match fetch_until(source, point, &path, events).await {
            Err(finding) if finding.code == Code::ChangesMoved => {
                fetch_until(source, point, &path, events).await?
            }
            outcome => outcome?,
        },
    };
    if let Some(alarm) = fetched.snapshot.corrupt_alarm() {
        events.warn(alarm.finding().into_warning());
    }
    Ok(fetched)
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
    let meaning = interpret(&source.snapshot, &source.stores, &source.s3).await?;
    let all = source.stores_with(&meaning);
    let (object, stores) = match meaning {
        Meaning::Name { name, stores } if name == LATEST => (None, stores),
        Meaning::Name { name, stores } => {
            // Stores that fail are reported below.
            let copies = look_up(&name, &stores, &Events::discard()).await?;
            (copies.first().map(|copy| copy.object.clone()), all)
        }
        Meaning::Object(copy) => (Some(copy.object), all),
    };
    let base = object.as_deref().map(|object| naming::of_archive(object).unwrap_or(object));
    let mut holdings = Holdings::read(&stores).await;
    let choice = match base {
        Some(name) => holdings.choice_for(name)?,
        None => holdings.choice_for_latest(source.cluster_id.as_deref(), events)?,
    };

    // Records of an earlier keelson do not tell the alarm, so it may be found only in the archive.
    let mut corrupt: Vec<String> = Vec::new();
    let name_failures = |_: &Finding| holdings.failures().for_each(|finding| events.warn(finding.clone()));
    let mut routes = choice.routes(base, point, &corrupt).inspect_err(name_failures)?;
    match routes.first() {
        Some(best) if base.is_none() || point == Point::End => holdings.require_all(&exactly(best))?,
        _ => holdings.failures().for_each(|finding| events.warn(finding.clone())),
    }
    let (mut refusal, damaged) = (None, Mutex::default());
    while !routes.is_empty() {
        refusal.take().into_iter().for_each(|finding| events.warn(finding));
        let route = routes.remove(0);
        match follow(source, &holdings, &route, base.is_none(), path, &damaged, events).await {
            Ok(fetched) => return Ok(fetched),
            Err(finding) if finding.code == Code::SnapshotHadCorrupt => {
                corrupt.push(route.base.summary.name.clone());
                routes = choice.routes(base, point, &corrupt)?;
            }
            Err(finding) => refusal = Some(finding),
        }
        // Each store's own changes have failed. What is sound of them may still lead to the same point.
        if routes.is_empty() && stores.len() > 1 {
            let found = std::mem::take(&mut *damaged.lock().unwrap_or_else(PoisonError::into_inner));
            if holdings.forget(&found) {
                let Summary { name, cluster_id, .. } = &route.base.summary;
                routes =
                    holdings.choice_of(cluster_id).routes(Some(name), route.stop, &[]).unwrap_or_default();
            }
        }
    }
    Err(refusal.unwrap_or_else(|| not_found("the snapshot", "it has no copy")))
}

/// The arguments that ask for this route and no other.
fn exactly(route: &Route) -> String {
    let name = &route.base.summary.name;
    match route.stop {
        Point::Time(time) => format!("{name} --at {time}"),
        Point::Revision(revision) => format!("{name} --revision {revision}"),
        Point::End => format!("{name} --at end"),
    }
}

async fn follow(
    source: &Source,
    holdings: &Holdings,
    route: &Route,
    is_latest: bool,
    path: &Path,
    damaged: &Mutex<Vec<Name>>,
    events: &Events,
) -> Result<Fetched, Finding> {
    let stores = holdings.stores_of(route);
    let mut copies = holdings.copies(&route.base.summary.name, is_latest);
    copies.sort_by_key(|copy| stores.iter().all(|store| store.location() != copy.store.location()));
    let fetched = open(source, &copies, path, events).await?;
    let scratch = path.parent().unwrap_or(path);
    let sources = Sources { stores, keyring: &source.keyring, damaged };
    let replay = Replay::read(&sources, route, &fetched.snapshot, scratch, events).await?;
    Ok(Fetched { replay: replay.time.map(|_| replay), ..fetched })
}

impl Source {
    /// Its stores, and the one that a path or URL lies in.
    pub(crate) fn stores_with(&self, meaning: &Meaning) -> Vec<Arc<dyn Store>> {
        let more = match meaning {
            Meaning::Object(copy) => std::slice::from_ref(&copy.store),
            Meaning::Name { stores, .. } => stores.as_slice(),
        };
        let is_new =
            |store: &&Arc<dyn Store>| self.stores.iter().all(|own| own.location() != store.location());
        self.stores.iter().chain(more.iter().filter(is_new)).cloned().collect()
    }
}

impl Fetched {
    /// From a copy of a stopped member's `member/snap/db`, which has no hash: only its structure is checked.
    /// The copy is edited in place.
    pub async fn from_member(copy: &Path, location: &str) -> Result<Self, Finding> {
        let (path, location) = (copy.to_owned(), location.to_owned());
        blocking(move || {
            let snapshot = Verified::from_member(&path, location)?;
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

    /// Tells apart the data of other revisions and histories. Users and roles have a revision of their own.
    pub(super) fn fingerprint(&self) -> Result<String, Finding> {
        let tip = self.replay.as_ref().map_or(&self.snapshot.contents.tip, |replay| &replay.tip);
        let users = self.snapshot.database.get("auth", "authRevision")?.unwrap_or_default();
        Ok(format!("{}-{}-{}", self.revision(), tip.as_deref().unwrap_or_default(), hex::encode(users)))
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
