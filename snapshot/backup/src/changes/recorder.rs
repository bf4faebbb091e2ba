//! Keeps one store's change log. All that it needs to go on is in the store, so any sidecar can take over.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use keelson_core::{Code, Finding};
use keelson_etcd::{Cause, Connection, Member};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::chain::{Chain, SEGMENT_BYTES};
use super::feed::{Arrival, Feed, Position};
use super::{FOLDER, Window};
use crate::tip::TipKey;
use crate::{Destination, MacKey, Origin, Record, catalog};

const FLUSH_EVERY: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// A snapshot that another process uploads is found by looking.
const LOOK_EVERY: Duration = Duration::from_secs(60);
/// Revisions stay in memory a while, so that a new snapshot's chain can start behind the watch.
const REMEMBERED_BYTES: usize = 8 << 20;

/// What the recorder tells its sidecar.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Report {
    /// The store holds every change up to this revision.
    Stored(i64),
    /// The log cannot go on from what the store has, for this reason.
    NeedsSnapshot(&'static str),
    /// It will try again.
    Failed(Finding),
}

pub struct Recorder {
    pub etcd: Connection,
    pub to: Destination,
    /// Whose snapshots to follow. `None` is etcd's own cluster ID.
    pub cluster_id: Option<String>,
    pub mac_key: Option<MacKey>,
    /// Changes whenever a snapshot has been put into a store.
    pub saved: watch::Receiver<()>,
    pub report: Arc<dyn Fn(Report) + Send + Sync>,
}

impl Recorder {
    /// Records until `stop`, and then stores what it still holds.
    pub async fn run(mut self, stop: CancellationToken) {
        while !stop.is_cancelled() {
            let outcome = match stop.run_until_cancelled(Box::pin(self.begin())).await {
                Some(Ok(mut session)) => Box::pin(self.follow(&mut session, &stop)).await,
                Some(Err(finding)) => Err(finding),
                None => return,
            };
            if let Err(finding) = outcome {
                (self.report)(Report::Failed(finding));
                stop.run_until_cancelled(sleep(RETRY_AFTER)).await;
            }
        }
    }

    async fn begin(&mut self) -> Result<Session, Finding> {
        let (member, now) = self.etcd.member_with_quorum().await?;
        let status = member.status().await?;
        // etcd lists its alarms among these. It takes no writes under this one, so waiting misses nothing.
        if let Some(alarm) = status.errors.iter().find(|error| error.contains("CORRUPT")) {
            return Err(Finding::error(
                Code::EtcdCorrupt,
                "etcd has found a corrupt member, so no changes are recorded",
            )
            .evidence(alarm.trim())
            .remedy(
                "Replace that member and disarm the alarm, or restore. `keelson etcd status` names it.",
            ));
        }
        let etcd_cluster_id = format!("{:x}", status.cluster_id);
        let newest = self.newest(&etcd_cluster_id).await?;
        let mut resumed = None;
        if let Some(record) =
            newest.as_ref().filter(|record| record.summary.etcd_cluster_id == etcd_cluster_id)
        {
            let name = &record.summary.name;
            let window =
                Window::of(record, super::list(self.to.store.as_ref(), &format!("{FOLDER}/{name}")).await?);
            let (shown, key) = (window.tip(), self.tip_key());
            let found = Feed::resume(&member, window.last_revision, shown.as_deref(), &key).await?;
            resumed = found.map(|(feed, stored)| (feed, Some(self.chain(name, window.history(), stored))));
        }
        let (feed, chain) = match resumed {
            Some(resumed) => resumed,
            None => {
                self.ask_for_snapshot(newest.is_some());
                (Feed::start(&member, now, now).await?, None)
            }
        };
        let start =
            chain.as_ref().map_or(Position { revision: now, tip: None }, |chain| chain.stored.clone());
        let known = newest.map(|record| record.summary.name);
        Ok(Session {
            member,
            etcd_cluster_id,
            feed,
            chain,
            known,
            start,
            seen_at_start: None,
            tail: VecDeque::new(),
            unflushed: 0,
        })
    }

    fn ask_for_snapshot(&self, has_one: bool) {
        if self.saved.has_changed().unwrap_or(false) {
            return;
        }
        (self.report)(Report::NeedsSnapshot(match has_one {
            true => {
                "etcd was restored, has compacted changes that are not recorded, or the recipients have changed"
            }
            false => "the change log has no snapshot to start from",
        }));
    }

    fn tip_key(&self) -> TipKey {
        TipKey::new(self.mac_key.as_ref(), &self.to.recipients)
    }

    fn chain(&self, snapshot: &str, history: Option<&str>, stored: Position) -> Chain {
        (self.report)(Report::Stored(stored.revision));
        Chain::new(snapshot, history, stored, &self.to, self.mac_key.as_ref())
    }

    async fn newest(&mut self, etcd_cluster_id: &str) -> Result<Option<Record>, Finding> {
        self.saved.mark_unchanged();
        let cluster_id = self.cluster_id.as_deref().unwrap_or(etcd_cluster_id);
        let records = catalog::list(self.to.store.as_ref()).await?.records;
        // One from a clock that was far ahead would stay the newest, and no later one could start a window.
        let horizon = Timestamp::now() + crate::misdated::SKEW;
        Ok(records.into_iter().rfind(|Record { summary, .. }| {
            summary.origin == Origin::Scheduled
                && summary.cluster_id == cluster_id
                && summary.created <= horizon
                && !summary.corrupt
        }))
    }

    /// Returns without an error to stop, or to begin again at once.
    async fn follow(&mut self, session: &mut Session, stop: &CancellationToken) -> Result<(), Finding> {
        let (mut flush_at, mut look_at) = (Instant::now() + FLUSH_EVERY, Instant::now() + LOOK_EVERY);
        let mut is_failing = false;
        loop {
            let mut look = false;
            let ended = tokio::select! {
                () = stop.cancelled() => return self.close(session).await,
                Ok(()) = self.saved.changed() => { look = true; None }
                () = sleep_until(flush_at) => None,
                arrival = session.feed.next() => match arrival.map(|arrival| session.take(arrival)) {
                    Ok(()) if session.unflushed < SEGMENT_BYTES || is_failing => continue,
                    other => other.err(),
                },
            };
            let ended = ended.or_else(|| session.take_ready().err());
            flush_at = Instant::now() + FLUSH_EVERY;
            let mut outcome = self.flush(session).await;
            if let Some(error) = ended {
                // After a compaction, beginning again finds that a snapshot is needed.
                return if error.cause == Cause::Compacted {
                    self.overtaken(session).await
                } else {
                    Err(error.into())
                };
            }
            if look || look_at <= Instant::now() {
                look_at = Instant::now();
                outcome = match self.roll_over(session).await {
                    Ok(Rollover::Later) => outcome,
                    Ok(Rollover::BeginAgain) => return Ok(()),
                    Ok(Rollover::Done) => {
                        look_at += LOOK_EVERY;
                        self.flush(session).await
                    }
                    Err(finding) => Err(finding),
                };
            }
            // The watch stays open through a store's outage, so that nothing is lost to a compaction meanwhile.
            is_failing = outcome.map_err(|finding| (self.report)(Report::Failed(finding))).is_err();
        }
    }

    /// Beginning again cannot notice a compaction where there is no fingerprint to wait for.
    async fn overtaken(&mut self, session: &Session) -> Result<(), Finding> {
        self.ask_for_snapshot(session.known.is_some());
        let _ = timeout(RETRY_AFTER * 2, self.saved.changed()).await;
        Ok(())
    }

    async fn flush(&self, session: &mut Session) -> Result<(), Finding> {
        while let Some(chain) = &mut session.chain {
            let pending =
                session.tail.iter().skip_while(|arrival| arrival.revision.number <= chain.stored.revision);
            let Some(late) = pending.clone().next().map(|arrival| arrival.late) else { break };
            let mut bytes = 0;
            let fits = |arrival: &&Arrival| {
                bytes += arrival.revision.size();
                arrival.late == late && bytes - arrival.revision.size() < SEGMENT_BYTES
            };
            let revisions = pending.take_while(fits).map(|arrival| arrival.revision.clone()).collect();
            chain.append(revisions, late, &session.member).await?;
            (self.report)(Report::Stored(chain.stored.revision));
        }
        session.forget();
        Ok(())
    }

    /// Moves to the newest snapshot's chain, once the old chain has reached that snapshot.
    async fn roll_over(&mut self, session: &mut Session) -> Result<Rollover, Finding> {
        let newest = self.newest(&session.etcd_cluster_id).await?.map(|record| record.summary);
        let Some(summary) = newest.filter(|summary| Some(&summary.name) != session.known.as_ref()) else {
            if session.chain.is_none() {
                self.ask_for_snapshot(session.known.is_some());
            }
            return Ok(Rollover::Done);
        };
        let reached = session.chain.as_ref().map_or(session.last(), |chain| chain.stored.revision);
        if summary.etcd_cluster_id != session.etcd_cluster_id {
            return Ok(Rollover::BeginAgain);
        } else if reached < summary.revision && summary.revision <= session.member.revision().await? {
            return Ok(Rollover::Later);
        }
        let Some(mut stored) = session.position_at(summary.revision) else {
            return Ok(Rollover::BeginAgain);
        };
        if let Some(shown) = &summary.tip {
            stored.tip = stored.tip.or_else(|| session.seen_at_start.clone());
            if !stored.tip.as_deref().is_some_and(|tip| self.tip_key().matches(shown, tip)) {
                return Ok(Rollover::BeginAgain);
            }
        }
        let history = session.chain.take().map(|chain| chain.history);
        session.chain = Some(self.chain(&summary.name, history.as_deref(), stored));
        session.known = Some(summary.name);
        Ok(Rollover::Done)
    }

    /// Stores all that etcd had committed when the stop came, and then that there was no more.
    async fn close(&self, session: &mut Session) -> Result<(), Finding> {
        let time = Timestamp::now().as_millisecond();
        let caught_up = timeout(FLUSH_EVERY, session.catch_up()).await.is_ok_and(|outcome| outcome.is_ok());
        self.flush(session).await?;
        match &session.chain {
            Some(chain) if caught_up => chain.mark(time).await,
            _ => Ok(()),
        }
    }
}

enum Rollover {
    Done,
    Later,
    BeginAgain,
}

/// What lasts as long as one watch.
struct Session {
    member: Member,
    etcd_cluster_id: String,
    feed: Feed,
    /// `None` while there is no snapshot to go on from.
    chain: Option<Chain>,
    /// The newest snapshot that has been considered.
    known: Option<String>,
    /// The revision before the first of `tail`.
    start: Position,
    /// The tip of what the watch showed at the revision that it began with. A compaction there leaves out
    /// deletes, so it counts only where a snapshot agrees.
    seen_at_start: Option<String>,
    tail: VecDeque<Arrival>,
    unflushed: usize,
}

impl Session {
    fn last(&self) -> i64 {
        self.tail.back().map_or(self.start.revision, |arrival| arrival.revision.number)
    }

    fn take(&mut self, arrival: Arrival) {
        if arrival.revision.number > self.last() {
            self.unflushed += arrival.revision.size();
            self.tail.push_back(arrival);
        } else if arrival.revision.number == self.start.revision {
            self.seen_at_start = Some(arrival.revision.tip());
        }
    }

    fn take_ready(&mut self) -> Result<(), keelson_etcd::Error> {
        while let Some(arrival) = self.feed.ready() {
            self.take(arrival?);
        }
        Ok(())
    }

    async fn catch_up(&mut self) -> Result<(), keelson_etcd::Error> {
        self.take_ready()?;
        let now = self.member.revision().await?;
        while self.last() < now {
            let arrival = self.feed.next().await?;
            self.take(arrival);
        }
        Ok(())
    }

    fn position_at(&self, revision: i64) -> Option<Position> {
        if revision == self.start.revision {
            return Some(self.start.clone());
        }
        let arrival = self.tail.get(usize::try_from(revision - self.start.revision - 1).ok()?)?;
        Some(Position { revision, tip: Some(arrival.revision.tip()) })
    }

    /// Call when all of `tail` is stored, or there is nowhere to store it.
    fn forget(&mut self) {
        self.unflushed = 0;
        let mut bytes = 0;
        for arrival in &mut self.tail {
            bytes += arrival.revision.size();
            arrival.room = None;
        }
        let mut dropped = None;
        while let Some(arrival) = self.tail.pop_front_if(|_| bytes > REMEMBERED_BYTES) {
            bytes -= arrival.revision.size();
            dropped = Some(arrival.revision);
        }
        if let Some(revision) = dropped {
            self.start = Position { revision: revision.number, tip: Some(revision.tip()) };
        }
    }
}
