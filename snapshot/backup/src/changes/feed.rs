//! One unbroken watch of the whole keyspace. It never resumes by itself: a new one must prove its history.

use std::sync::Arc;
use std::time::Duration;

use etcd_client::{WatchOptions, WatchStream};
use jiff::Timestamp;
use keelson_etcd::{Cause, Error, Member};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::revision::{Entry, Revision};
use crate::tip::TipKey;

/// How much may wait for a store that is slow or down. Then reading stops, and etcd holds the rest.
const BACKLOG: usize = 24 << 20;
/// After this much silence, a linearizable read shows whether the watch has been left behind.
const QUIET: Duration = Duration::from_secs(10);

/// A revision, and its plain fingerprint unless that is compacted away.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Position {
    pub revision: i64,
    pub tip: Option<String>,
}

pub(super) struct Arrival {
    pub revision: Arc<Revision>,
    /// It was made before anything watched, so its time is too late.
    pub late: bool,
    /// Its share of the backlog, until it is stored.
    pub room: Option<OwnedSemaphorePermit>,
}

/// Reads on a task of its own, so that a slow store does not delay the times.
pub(super) struct Feed {
    arrivals: mpsc::UnboundedReceiver<Result<Arrival, Error>>,
    task: JoinHandle<()>,
}

impl Feed {
    /// Goes on from `revision`, whose tip a store shows as `shown`. `None` if etcd has compacted it, or has
    /// another history there.
    pub async fn resume(
        member: &Member,
        revision: i64,
        shown: Option<&str>,
        key: &TipKey,
    ) -> Result<Option<(Self, Position)>, Error> {
        let now = member.revision().await?;
        if now < revision {
            return Ok(None);
        }
        // Starting at the revision itself shows its changes, and avoids etcd's loss of deletes at a compaction.
        let mut feed = Self::start(member, revision, now).await?;
        let Some(shown) = shown else {
            // This history has no change left at that revision, so one that shows a change there is another.
            let is_other = now > revision && {
                let mut look = Self::start(member, revision, now).await?;
                match timeout(QUIET * 3, look.next()).await {
                    Ok(Ok(first)) => first.revision.number == revision,
                    Ok(Err(error)) if error.cause != Cause::Compacted => return Err(error),
                    // The feed meets the same compaction or silence, and ends in it.
                    _ => false,
                }
            };
            return Ok((!is_other).then_some((feed, Position { revision, tip: None })));
        };
        // A restore can land on this very revision, with no change at it to show.
        let Ok(first) = timeout(QUIET * 3, feed.next()).await else { return Ok(None) };
        match first {
            Ok(Arrival { revision: first, .. }) => {
                let tip = first.tip();
                let is_same = first.number == revision && key.matches(shown, &tip);
                Ok(is_same.then_some((feed, Position { revision, tip: Some(tip) })))
            }
            Err(error) if error.cause == Cause::Compacted => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Starts with the changes of `from`, if etcd still has any.
    pub async fn start(member: &Member, from: i64, now: i64) -> Result<Self, Error> {
        // The client cannot tell a fragment from a whole message, so whole ones of any size are taken.
        let mut client =
            member.client_requiring_leader().watch_client().max_decoding_message_size(usize::MAX);
        let options = WatchOptions::new().with_all_keys().with_start_revision(from);
        let stream = member.call(client.watch("", Some(options))).await?;
        let (sender, arrivals) = mpsc::unbounded_channel();
        let mut reader =
            Reader { member: member.clone(), stream, from, last: None, late_until: now, time: 0 };
        let task = tokio::spawn(async move {
            let Err(error) = reader.read(&sender).await;
            let _ = sender.send(Err(error));
        });
        Ok(Self { arrivals, task })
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
}

impl Drop for Feed {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Reader {
    member: Member,
    stream: WatchStream,
    from: i64,
    last: Option<i64>,
    late_until: i64,
    time: i64,
}

impl Reader {
    async fn read(
        &mut self,
        to: &mpsc::UnboundedSender<Result<Arrival, Error>>,
    ) -> Result<std::convert::Infallible, Error> {
        let backlog = Arc::new(Semaphore::new(BACKLOG));
        loop {
            for revision in self.batch().await? {
                let share = revision.size().min(BACKLOG / 2);
                let is_full = backlog.available_permits() < share;
                let room = backlog.clone().acquire_many_owned(share as u32).await.ok();
                let late = revision.number <= self.late_until;
                let _ = to.send(Ok(Arrival { revision: Arc::new(revision), late, room }));
                if is_full && !late {
                    self.late_until = self.member.revision().await?;
                }
            }
        }
    }

    async fn batch(&mut self) -> Result<Vec<Revision>, Error> {
        let endpoint = self.member.endpoint().to_owned();
        let ended = |cause, why: String| Error::new(&endpoint, cause, why);
        let mut owed = false;
        let answer = loop {
            match timeout(QUIET, self.stream.message()).await {
                Ok(answer) => break answer.map_err(|error| Error::from_client(&endpoint, &error))?,
                Err(_) if owed => {
                    return Err(ended(Cause::Silent, "the watch lags behind the cluster".into()));
                }
                Err(_) => owed = self.member.revision().await? > self.last.unwrap_or(self.from),
            }
        };
        let answer = answer.ok_or_else(|| ended(Cause::Unreachable, "it closed the watch".into()))?;
        if answer.compact_revision() != 0 {
            return Err(ended(
                Cause::Compacted,
                format!("a compaction at {} overtook the watch", answer.compact_revision()),
            ));
        } else if answer.canceled() {
            return Err(ended(
                Cause::Rejected,
                format!("it cancelled the watch: {}", answer.cancel_reason()),
            ));
        }
        // A clock that is set back must not reorder the log.
        self.time = self.time.max(Timestamp::now().as_millisecond());
        let mut revisions: Vec<Revision> = Vec::new();
        for (kv, entry) in answer.events().iter().filter_map(|event| event.kv().zip(Entry::of(event))) {
            let number = kv.mod_revision();
            match revisions.last_mut() {
                Some(revision) if revision.number == number => revision.entries.push(entry),
                _ if number == self.last.unwrap_or(self.from) + 1
                    || (self.last.is_none() && number == self.from) =>
                {
                    self.last = Some(number);
                    revisions.push(Revision { number, time: self.time, entries: vec![entry] });
                }
                _ => return Err(ended(Cause::Compacted, format!("the watch skipped to revision {number}"))),
            }
        }
        Ok(revisions)
    }
}
