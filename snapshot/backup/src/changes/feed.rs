//! One unbroken watch of the whole keyspace. It never resumes by itself: a new one must prove its history.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt, stream};
use keelson_etcd::{Cause, Error};
use keelson_format::changes::{Proof, Revision};
use keelson_format::tip::TipKey;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::dates::Dates;
use crate::surroundings::{Answer, Change, Clock, Member, Message, Watch, within};

/// How much may wait for a store that is slow or down. Then reading stops, and etcd holds the rest.
const BACKLOG: usize = 16 << 20;
/// What was missed has lost its time already, so reading far ahead gains nothing. It counts so many times its size.
const WEIGHT_OF_MISSED: usize = 3;
/// Messages that are there already are taken together up to this size, and share their questions to etcd.
const BATCH: usize = 1 << 20;
/// After this much silence, a linearizable read shows whether the watch has been left behind.
const QUIET: Duration = Duration::from_secs(1);
/// A member that takes longer is given up, so that another can be tried while the store is still nearly current.
const PATIENCE: Duration = Duration::from_millis(1500);
/// etcd reads a thousand revisions from disk before it sends the first, and may answer nothing meanwhile.
const PATIENCE_CATCHING_UP: Duration = Duration::from_secs(300);
/// For the changes of a revision that etcd may have none left of.
const PATIENCE_FOR_TIP: Duration = Duration::from_secs(5);
/// After this long without news, as when the process was frozen, what arrives may be much older than it seems.
const UNWATCHED: Duration = Duration::from_secs(3);
const LOOKUPS_AT_ONCE: usize = 64;
const MOST_TTLS: usize = 100_000;
/// For a lease that ended before it could be asked about.
const TTL_OF_GONE: i64 = 60;

/// A revision, and its plain fingerprint unless that is compacted away.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Position {
    pub revision: i64,
    pub tip: Option<String>,
}

pub(super) struct Arrival {
    pub revision: Arc<Revision>,
    /// The TTL of each lease that it names.
    pub leases: BTreeMap<i64, i64>,
    /// It was made while nothing watched, or just after the clock was set back, so its time is too late.
    pub late: bool,
    /// Its share of the backlog, until it is stored.
    pub room: Option<OwnedSemaphorePermit>,
}

/// The member that is watched.
#[derive(Clone)]
pub(super) struct Source {
    pub member: Arc<dyn Member>,
    pub version: String,
    pub clock: Arc<dyn Clock>,
}

/// Reads on a task of its own, so that a slow store does not delay the times.
pub(super) struct Feed {
    arrivals: mpsc::UnboundedReceiver<Result<Arrival, Error>>,
    backlog: Arc<Semaphore>,
    task: JoinHandle<()>,
}

impl Feed {
    /// Goes on from `revision`, whose tip a store shows as `shown`, if the revisions since the witness are those
    /// of `proof`. `None` if etcd has compacted them, or has others.
    pub async fn resume(
        source: &Source,
        revision: i64,
        shown: Option<&str>,
        proof: &Proof,
        key: &TipKey,
    ) -> Result<Option<(Self, Position)>, Error> {
        let now = source.member.revision().await?;
        if !(proof.since..=now).contains(&revision) || source.member.has_compacted(proof.since).await? {
            return Ok(None);
        }
        // Starting at a revision that is known shows its changes, and avoids etcd's loss of deletes at a compaction.
        let mut feed = Self::start(source, proof.since, now).await?;
        let Some(shown) = shown else {
            return Ok((proof.since == revision).then_some((feed, Position { revision, tip: None })));
        };
        let patience =
            if revision == now && proof.since == now { PATIENCE_FOR_TIP } else { PATIENCE_CATCHING_UP };
        let mut found = Proof::at(&proof.witness, proof.since);
        loop {
            let next = match timeout(patience, feed.next()).await {
                Ok(Ok(arrival)) => arrival.revision,
                Ok(Err(error)) if error.cause != Cause::Compacted => return Err(error),
                _ => return Ok(None),
            };
            if next.number > proof.since {
                found.extend(&next, key);
            }
            if next.number >= revision {
                let tip = next.tip();
                let is_same = next.number == revision && found == *proof && key.matches(shown, &tip);
                return Ok(is_same.then_some((feed, Position { revision, tip: Some(tip) })));
            }
        }
    }

    /// Starts with the changes of `from`, if etcd still has any. `now` is etcd's revision.
    pub async fn start(source: &Source, from: i64, now: i64) -> Result<Self, Error> {
        let mut reader = Reader {
            stream: source.member.watch(from).await?,
            source: source.clone(),
            from,
            last: None,
            unfinished: None,
            late_until: now,
            heard: Instant::now(),
            dates: Dates::new(source.clock.now(), Instant::now()),
            ttls: BTreeMap::new(),
        };
        let (sender, arrivals) = mpsc::unbounded_channel();
        let backlog = Arc::new(Semaphore::new(BACKLOG));
        let room = backlog.clone();
        let task = tokio::spawn(async move {
            let Err(error) = reader.read(&sender, &room).await;
            let _ = sender.send(Err(error));
        });
        Ok(Self { arrivals, backlog, task })
    }

    pub async fn next(&mut self) -> Result<Arrival, Error> {
        self.arrivals
            .recv()
            .await
            .unwrap_or_else(|| Err(Error::new("", Cause::Unreachable, "the watch has ended")))
    }

    /// What has arrived by now.
    pub fn ready(&mut self) -> Option<Result<Arrival, Error>> {
        self.arrivals.try_recv().ok()
    }

    /// Whether the watch is open and being read, so that the member is still the etcd that it began with.
    pub fn is_flowing(&self) -> bool {
        !self.task.is_finished() && self.backlog.available_permits() > BACKLOG / 2
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Reader {
    source: Source,
    stream: Watch,
    from: i64,
    last: Option<i64>,
    /// The last revision of a fragment.
    unfinished: Option<Revision>,
    late_until: i64,
    /// When the watch was last known to be current.
    heard: Instant,
    dates: Dates,
    ttls: BTreeMap<i64, i64>,
}

impl Reader {
    async fn read(
        &mut self,
        to: &mpsc::UnboundedSender<Result<Arrival, Error>>,
        backlog: &Arc<Semaphore>,
    ) -> Result<Infallible, Error> {
        let member = self.source.member.clone();
        loop {
            let revisions = self.batch().await?;
            let Some(first) = revisions.first().map(|revision| revision.number) else { continue };
            if self.heard.elapsed() > UNWATCHED {
                self.late_until = member.revision().await?;
            }
            self.heard = Instant::now();
            let patience = self.patience_for(first);
            let before = (first - 1).max(self.from);
            if loses_deletes(&self.source.version)
                && within(member.as_ref(), patience, member.has_compacted(before)).await?
            {
                let why =
                    format!("a compaction may have taken deletes out of revision {first} or a later one");
                return Err(self.ended(Cause::Compacted, why));
            }
            self.learn_ttls(&revisions, patience).await?;
            for revision in revisions {
                let leases = self.ttls_of(&revision);
                let is_missed = revision.number <= self.late_until;
                let weight = if is_missed { WEIGHT_OF_MISSED } else { 1 };
                let share = (revision.size() * weight).min(BACKLOG / 2);
                let is_full = backlog.available_permits() < share;
                let room = backlog.clone().acquire_many_owned(share as u32).await.ok();
                let late = is_missed || self.dates.is_held_back();
                let _ = to.send(Ok(Arrival { revision: Arc::new(revision), leases, late, room }));
                if is_full && !late {
                    self.late_until = member.revision().await?;
                }
            }
        }
    }

    fn ended(&self, cause: Cause, why: impl Into<String>) -> Error {
        Error::new(self.source.member.endpoint(), cause, why)
    }

    fn patience_for(&self, revision: i64) -> Duration {
        if revision <= self.late_until { PATIENCE_CATCHING_UP } else { PATIENCE }
    }

    /// Whole revisions, perhaps none.
    async fn batch(&mut self) -> Result<Vec<Revision>, Error> {
        let mut message = self.message().await?;
        let (mut revisions, mut bytes) = (Vec::from_iter(self.unfinished.take()), 0);
        loop {
            self.dates.read(self.source.clock.now(), Instant::now());
            let is_fragment = message.is_fragment;
            for change in message.changes {
                bytes += change.entry.stored.len();
                self.add(change, &mut revisions)?;
            }
            let more = if bytes < BATCH { self.stream.next().now_or_never().flatten() } else { None };
            message = match more {
                Some(Ok(next)) => next,
                other => {
                    // What came before an error is good, so the error waits its turn.
                    if let Some(error) = other {
                        self.stream = stream::iter([error]).boxed();
                    }
                    if is_fragment {
                        self.unfinished = revisions.pop();
                    }
                    return Ok(revisions);
                }
            };
        }
    }

    fn add(&mut self, change: Change, revisions: &mut Vec<Revision>) -> Result<(), Error> {
        let Change { revision: number, entry } = change;
        if let Some(revision) = revisions.last_mut().filter(|revision| revision.number == number) {
            revision.entries.push(entry);
        } else if number == self.last.unwrap_or(self.from) + 1 || (self.last.is_none() && number == self.from)
        {
            self.last = Some(number);
            revisions.push(Revision { number, time: self.dates.current(), entries: vec![entry] });
        } else {
            return Err(self.ended(Cause::Compacted, format!("the watch skipped to revision {number}")));
        }
        Ok(())
    }

    async fn message(&mut self) -> Result<Message, Error> {
        let (member, reached) = (self.source.member.clone(), self.last.unwrap_or(self.from));
        let patience = self.patience_for(reached + 1);
        let mut owed_since = None;
        loop {
            let probe = async {
                sleep(QUIET).await;
                within(member.as_ref(), patience, member.revision()).await
            };
            let revision = tokio::select! {
                biased;
                message = self.stream.next() => {
                    return message.unwrap_or_else(|| Err(self.ended(Cause::Unreachable, "it closed the watch")));
                }
                revision = probe => revision?,
            };
            if revision < reached {
                return Err(self.ended(Cause::Unreachable, "its revision has fallen below the watch's"));
            } else if revision == reached {
                self.heard = Instant::now();
            } else if owed_since.get_or_insert_with(Instant::now).elapsed() >= patience {
                return Err(self.ended(Cause::Silent, "the watch lags behind the cluster"));
            }
        }
    }

    /// Events name a lease but not its TTL. A revision is not passed on until etcd has told it: a guess would end
    /// a key early or keep it too long, and the next watch reads that revision again.
    async fn learn_ttls(&mut self, revisions: &[Revision], patience: Duration) -> Result<(), Error> {
        if self.ttls.len() > MOST_TTLS {
            self.ttls.clear();
        }
        let member = self.source.member.clone();
        let mut answers =
            stream::iter(self.questions(&member, revisions, patience)).buffered(LOOKUPS_AT_ONCE);
        while let Some(answer) = answers.next().await {
            let (id, ttl) = answer?;
            self.ttls.insert(id, ttl);
        }
        Ok(())
    }

    fn questions(
        &self,
        member: &Arc<dyn Member>,
        revisions: &[Revision],
        patience: Duration,
    ) -> Vec<Answer<'static, (i64, i64)>> {
        let named: BTreeSet<i64> = revisions.iter().flat_map(Revision::leases).collect();
        let ask = |id: i64| {
            let member = member.clone();
            async move {
                let lease = within(member.as_ref(), patience, member.lease(id)).await?;
                Ok::<_, Error>((id, lease.map_or(TTL_OF_GONE, |lease| lease.granted)))
            }
            .boxed()
        };
        named.into_iter().filter(|id| !self.ttls.contains_key(id)).map(ask).collect()
    }

    fn ttls_of(&self, revision: &Revision) -> BTreeMap<i64, i64> {
        revision.leases().filter_map(|id| Some((id, *self.ttls.get(&id)?))).collect()
    }
}

/// Before 3.4.34 and 3.5.16, a compaction drops the deletes of its own revision, and a watch that goes on from
/// exactly there is sent the rest as if it were whole.
fn loses_deletes(version: &str) -> bool {
    let numbers: Vec<u32> = version.split(['.', '-', '+']).map_while(|part| part.parse().ok()).collect();
    match numbers[..] {
        [3, 4, patch, ..] => patch < 34,
        [major, minor, patch, ..] => (major, minor, patch) < (3, 5, 16),
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_versions_that_are_known_to_keep_deletes_are_trusted() {
        for version in ["3.4.34", "3.5.16", "3.5.21-k3s1", "3.6.0", "4.0.0"] {
            assert!(!loses_deletes(version), "{version}");
        }
        for version in ["3.4.23", "3.5.15", "3.5", "3.3.99", "", "unknown"] {
            assert!(loses_deletes(version), "{version}");
        }
    }
}
