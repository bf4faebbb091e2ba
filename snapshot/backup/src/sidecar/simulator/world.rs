//! The truth of one history: what etcd has committed, what the stores hold, and what is broken just now.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use keelson_format::changes::{Entry, Revision};
use keelson_format::mvcc;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

pub const HOSTS: usize = 3;
/// The stores: one that all share, and one of the first host.
pub const BUCKET: usize = 0;
pub const DIRECTORY: usize = 1;
/// Keys are attached to leases of these IDs, so many that new ones keep coming. Each has a TTL of a thousand seconds
/// times its ID.
pub const KEY_LEASES: std::ops::RangeInclusive<i64> = 1..=100;
const EPOCH_MS: i64 = 1_600_000_000_000;

/// Keys and their values.
pub type Data = BTreeMap<Vec<u8>, Vec<u8>>;

/// Each names its host or its store.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trouble {
    /// The host's sidecars get no answer from anything, while their timers run on.
    Frozen(usize),
    MemberDown(usize),
    MemberFrozen(usize),
    WatchLags(usize),
    /// The host's member is slow to tell a key's lease.
    SlowLeases(usize),
    NoLeader,
    NoRouteToBucket(usize),
    Hangs(usize),
    /// For the next request to the bucket only.
    HangsOnce,
    Refuses(usize),
    Full(usize),
    /// Writes land, and are answered with an error.
    LosesAnswers(usize),
    CutsListings(usize),
    /// Listings lack their end or a page, and do not say so.
    ShortensListings(usize),
}

pub struct Commit {
    /// Its time is the true one.
    pub revision: Revision,
    pub data: Data,
}

#[derive(Clone, Copy)]
pub struct Grant {
    pub ttl: i64,
    pub ends: i64,
}

#[derive(Clone, Default)]
pub struct Cluster {
    pub id: u64,
    /// Places in [`State::commits`], one for each revision in a row.
    pub log: Vec<usize>,
    pub compacted: i64,
    pub leases: BTreeMap<i64, Grant>,
}

pub struct Stored {
    pub bytes: Bytes,
    /// The commit that a record or segment reaches.
    pub commit: Option<usize>,
}

#[derive(Default)]
pub struct State {
    pub story: Vec<String>,
    pub violations: Vec<String>,
    /// Of every history that etcd has had.
    pub commits: Vec<Commit>,
    pub cluster: Cluster,
    pub version: &'static str,
    /// Goes up when etcd is replaced, which ends its watches.
    pub generation: u32,
    /// etcd as it was at each snapshot, by name.
    pub snapshots: BTreeMap<String, Cluster>,
    pub stores: [BTreeMap<String, Stored>; 2],
    /// When each ends.
    pub troubles: BTreeMap<Trouble, i64>,
    pub clock_errors: [i64; HOSTS],
    pub has_lost_object: bool,
}

pub struct World {
    state: Mutex<State>,
    start: Instant,
    /// Wakes the watches.
    pub changed: Notify,
}

impl World {
    pub fn new(version: &'static str) -> Arc<Self> {
        let state = Mutex::new(State { version, ..State::default() });
        let world = Arc::new(Self { state, start: Instant::now(), changed: Notify::new() });
        world.start_etcd_at(1, Data::new());
        world
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The true time, in Unix milliseconds.
    pub fn now(&self) -> i64 {
        EPOCH_MS + self.start.elapsed().as_millis() as i64
    }

    pub fn tell(&self, text: impl std::fmt::Display) {
        let line = format!("{:7.3} {text}", self.start.elapsed().as_secs_f64());
        self.state().story.push(line);
    }

    pub fn violate(&self, text: String) {
        self.tell(format!("VIOLATION: {text}"));
        self.state().violations.push(text);
    }

    pub fn has(&self, trouble: Trouble) -> bool {
        self.state().troubles.get(&trouble).is_some_and(|ends| *ends > self.now())
    }

    pub fn cause(&self, trouble: Trouble, millis: i64) {
        self.state().troubles.insert(trouble, self.now() + millis);
        self.changed.notify_waiters();
    }

    pub async fn wait_out(&self, troubles: &[Trouble]) {
        while troubles.iter().any(|trouble| self.has(*trouble)) {
            sleep(Duration::from_millis(100)).await;
        }
    }

    /// A new etcd that has nothing before `number`, and no leases.
    pub fn start_etcd_at(&self, number: i64, data: Data) {
        let mut state = self.state();
        state
            .commits
            .push(Commit { revision: Revision { number, time: self.now(), entries: Vec::new() }, data });
        let (id, log) = (state.cluster.id, vec![state.commits.len() - 1]);
        let compacted = if number > 1 { number } else { 0 };
        state.cluster = Cluster { id, log, compacted, leases: BTreeMap::new() };
        state.generation += 1;
        self.changed.notify_waiters();
    }

    pub fn commit(&self, entries: Vec<Entry>) {
        let mut state = self.state();
        let revision = Revision { number: state.revision() + 1, time: self.now(), entries };
        let mut data = state.head().data.clone();
        apply(&mut data, &revision);
        let place = state.commits.len();
        state.cluster.log.push(place);
        state.commits.push(Commit { revision, data });
        self.changed.notify_waiters();
    }

    /// A put of a value that nothing else has.
    pub fn any_put(&self) -> Entry {
        let (key, value) = (format!("k{}", fastrand::u8(..4)), self.state().commits.len().to_string());
        put(&key, &value, if fastrand::u8(..4) == 0 { fastrand::i64(KEY_LEASES) } else { 0 })
    }

    /// How far behind etcd a store is, in milliseconds.
    pub fn lag(&self, store: usize) -> i64 {
        let state = self.state();
        let reached = state.reached(store);
        let mut log = state.cluster.log.iter().map(|place| &state.commits[*place].revision);
        log.find(|revision| revision.number > reached).map_or(0, |oldest| self.now() - oldest.time)
    }
}

impl State {
    pub fn head_of(&self, cluster: &Cluster) -> &Commit {
        &self.commits[*cluster.log.last().unwrap()]
    }

    pub fn head(&self) -> &Commit {
        self.head_of(&self.cluster)
    }

    pub fn revision(&self) -> i64 {
        self.head().revision.number
    }

    /// The commit of a revision of the present history.
    pub fn place_of(&self, number: i64) -> Option<usize> {
        let first = self.commits[self.cluster.log[0]].revision.number;
        self.cluster.log.get(usize::try_from(number - first).ok()?).copied()
    }

    /// The highest revision of the present history that a record or segment in the store shows.
    pub fn reached(&self, store: usize) -> i64 {
        let present = |place: usize| {
            let number = self.commits[place].revision.number;
            (self.place_of(number) == Some(place)).then_some(number)
        };
        self.stores[store].values().filter_map(|object| present(object.commit?)).max().unwrap_or(0)
    }
}

pub fn date(unix_ms: i64) -> Timestamp {
    Timestamp::from_millisecond(unix_ms).unwrap()
}

pub fn put(key: &str, value: &str, lease: i64) -> Entry {
    let mut stored = delete(key.as_bytes()).stored;
    stored.extend([0x2a, value.len() as u8]);
    stored.extend(value.as_bytes());
    stored.extend([0x30, lease as u8]);
    Entry { deleted: false, stored }
}

pub fn delete(key: &[u8]) -> Entry {
    Entry { deleted: true, stored: [&[0x0a, key.len() as u8][..], key].concat() }
}

pub fn apply(data: &mut Data, revision: &Revision) {
    for (key, entry) in revision.keyed() {
        let change = mvcc::decode(&key, &entry.stored).unwrap();
        if change.deleted {
            data.remove(change.key);
        } else {
            data.insert(change.key.to_vec(), change.value.to_vec());
        }
    }
}

/// What any request takes.
pub async fn latency() {
    sleep(Duration::from_millis(fastrand::u64(1..15))).await;
}
