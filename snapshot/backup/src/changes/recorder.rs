//! Keeps one store's change log. All that it needs to go on is in the store, so any sidecar can take over.
//!
//! Two recorders may write to one store at once: their segments overlap, and a reader takes either.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use keelson_core::{Code, Finding};
use keelson_etcd::{Cause, Error};
use keelson_format::changes::Proof;
use keelson_format::tip::TipKey;
use keelson_format::{MacKey, Record, Summary};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::chain::{Chain, Outlet, SEGMENT_BYTES};
use super::ends::{self, End};
use super::feed::{Arrival, Feed, Position, Source};
use super::hedged::Hedged;
use super::tail::Tail;
use super::witness;
use crate::Destination;
use crate::surroundings::Surroundings;

const FLUSH_EVERY: Duration = Duration::from_secs(1);
/// How long the first change after a pause waits for others.
const GATHER: Duration = Duration::from_millis(50);
const RETRY_AFTER: Duration = Duration::from_millis(500);
/// A snapshot that another process uploads is found by looking.
const LOOK_EVERY: Duration = Duration::from_secs(15);
const LOOK_WITHOUT_CHAIN: Duration = Duration::from_secs(2);
/// Changes wait for it, and the old witness still serves.
const WITNESS_PATIENCE: Duration = Duration::from_millis(500);
const LAST_CATCH_UP: Duration = Duration::from_secs(2);

/// What the recorder tells its sidecar.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Report {
    /// It does not know yet how much of etcd's present history the store holds.
    Beginning,
    /// The store holds every change up to this revision.
    Stored(i64),
    /// The log cannot go on from what the store has, for this reason.
    NeedsSnapshot(&'static str),
    /// Changes wait for a request that gets no answer.
    Stalled,
    /// It will try again.
    Failed(Finding),
    /// Small segments could not be merged.
    Untidy(Finding),
}

pub struct Recorder {
    surroundings: Surroundings,
    outlet: Outlet,
    /// Whose snapshots to follow. `None` is etcd's own cluster ID.
    cluster_id: Option<String>,
    /// The last good snapshot that this process took for the store. It also changes when an older one is uploaded.
    saved: watch::Receiver<Option<Summary>>,
    report: Arc<dyn Fn(Report) + Send + Sync>,
}

/// What lasts as long as one watch.
struct Session {
    source: Source,
    etcd_cluster_id: String,
    cluster_id: String,
    began: Timestamp,
    feed: Feed,
    tail: Tail,
    /// `None` while there is no snapshot to go on from.
    chain: Option<Chain>,
    /// A snapshot of this history, whose chain starts once the present one has reached it.
    next: Option<Summary>,
    considered: BTreeSet<String>,
    /// The date of the newest of those.
    newest: Option<Timestamp>,
    flush_at: Option<Instant>,
    flushed: Option<Instant>,
    is_failing: bool,
}

/// A watch that is proven to go on from a chain's end.
struct Resumed {
    feed: Feed,
    chain: Chain,
    next: Option<Summary>,
}

enum Wake {
    Stop,
    Saved,
    Flush,
    Look,
    Found(Result<Vec<Record>, Finding>),
    Arrived(Result<Arrival, Error>),
}

#[derive(PartialEq, Eq)]
enum Course {
    GoOn,
    BeginAgain,
}

impl Recorder {
    pub fn new(
        surroundings: Surroundings,
        to: &Destination,
        cluster_id: Option<String>,
        mac_key: Option<MacKey>,
        saved: watch::Receiver<Option<Summary>>,
        report: Arc<dyn Fn(Report) + Send + Sync>,
    ) -> Self {
        let reporting = report.clone();
        let stalled = Arc::new(move || reporting(Report::Stalled));
        let outlet = Outlet {
            store: Arc::new(Hedged { store: to.store.clone(), stalled }),
            unhurried: Arc::new(Hedged { store: to.store.clone(), stalled: Arc::new(|| ()) }),
            recipients: to.recipients.clone(),
            tip_key: TipKey::new(mac_key.as_ref(), &to.recipients),
            mac_key,
        };
        Self { surroundings, outlet, cluster_id, saved, report }
    }

    /// Records until `stop`, and then stores what it still holds.
    pub async fn run(mut self, stop: CancellationToken) {
        while !stop.is_cancelled() {
            let outcome = match stop.run_until_cancelled(Box::pin(self.begin())).await {
                Some(Ok(mut session)) => Box::pin(self.follow(&mut session, &stop)).await,
                Some(Err(finding)) => Err(finding),
                None => return,
            };
            let pause = if outcome.is_ok() { GATHER } else { RETRY_AFTER };
            if let Err(finding) = outcome {
                (self.report)(Report::Failed(finding));
            }
            stop.run_until_cancelled(sleep(pause)).await;
        }
    }

    async fn begin(&mut self) -> Result<Session, Finding> {
        (self.report)(Report::Beginning);
        let member = self.surroundings.etcd.connect().await?;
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
        let cluster_id = self.cluster_id.clone().unwrap_or_else(|| etcd_cluster_id.clone());
        let source = Source { member, version: status.version, clock: self.surroundings.clock.clone() };
        self.saved.mark_unchanged();
        let (store, mut considered) = (self.outlet.store.as_ref(), BTreeSet::new());
        let recent = ends::recent(store, &cluster_id, source.clock.now(), &considered).await?;
        considered.extend(recent.iter().map(|record| record.summary.name.clone()));

        let (feed, start, chain, next) = match self.resume(&source, &etcd_cluster_id, &recent).await? {
            Some(Resumed { feed, chain, next }) => (feed, chain.stored.clone(), Some(chain), next),
            None => {
                let now = source.member.revision().await?;
                (Feed::start(&source, now, now).await?, Position { revision: now, tip: None }, None, None)
            }
        };
        let session = Session {
            began: source.clock.now(),
            source,
            etcd_cluster_id,
            cluster_id,
            feed,
            tail: Tail::after(start),
            chain,
            next,
            considered,
            newest: recent.last().map(|record| record.summary.created),
            flush_at: None,
            flushed: None,
            is_failing: false,
        };
        self.report_standing(&session);
        Ok(session)
    }

    /// Goes on with the newest snapshot's chain. If that has not begun, the chain before it is first brought up to
    /// it, and hands its history on.
    async fn resume(
        &self,
        source: &Source,
        etcd_cluster_id: &str,
        recent: &[Record],
    ) -> Result<Option<Resumed>, Finding> {
        let Some((newest, earlier)) = recent.split_last() else { return Ok(None) };
        if newest.summary.etcd_cluster_id != etcd_cluster_id {
            return Ok(None);
        }
        let mut end = End::of(self.outlet.store.as_ref(), newest).await?;
        if end.history.is_none()
            && self.is_witnessed(source, &newest.summary.name).await?
            && let Some(before) = self.end_before(&newest.summary, earlier).await?
            && let Some(resumed) = self.resume_at(source, before).await?
        {
            if resumed.chain.stored.revision <= newest.summary.revision {
                return Ok(Some(Resumed { next: Some(newest.summary.clone()), ..resumed }));
            }
            end.history = Some(resumed.chain.history.clone());
        }
        self.resume_at(source, end).await
    }

    /// The last chain that has begun, or else the snapshot just before.
    async fn end_before(&self, newest: &Summary, earlier: &[Record]) -> Result<Option<End>, Finding> {
        let mut nearest = None;
        for record in earlier.iter().rev() {
            if record.summary.etcd_cluster_id != newest.etcd_cluster_id
                || record.summary.revision > newest.revision
            {
                break;
            }
            let end = End::of(self.outlet.store.as_ref(), record).await?;
            if end.history.is_some() {
                return Ok(Some(end));
            }
            nearest = nearest.or(Some(end));
        }
        Ok(nearest)
    }

    async fn resume_at(&self, source: &Source, end: End) -> Result<Option<Resumed>, Finding> {
        let End { base, revision, shown, history, proof } = end;
        let Some(proof) = proof else { return Ok(None) };
        if !self.is_witnessed(source, &proof.witness).await? {
            return Ok(None);
        }
        let found = Feed::resume(source, revision, shown.as_deref(), &proof, &self.outlet.tip_key).await?;
        Ok(found.map(|(feed, stored)| Resumed {
            feed,
            chain: Chain::new(base, history, stored, proof, self.outlet.clone()),
            next: None,
        }))
    }

    async fn is_witnessed(&self, source: &Source, name: &str) -> Result<bool, Error> {
        witness::exists(source.member.as_ref(), name, &self.outlet.recipients).await
    }

    fn report_standing(&self, session: &Session) {
        match &session.chain {
            Some(chain) => (self.report)(Report::Stored(chain.stored.revision)),
            None if session.next.is_some() || self.saved.has_changed().unwrap_or(false) => {}
            None => (self.report)(Report::NeedsSnapshot(match session.newest {
                Some(_) => {
                    "etcd was wiped or restored, has compacted changes that are not recorded, was not recorded for \
                     an hour, or the recipients have changed"
                }
                None => "the change log has no snapshot to start from",
            })),
        }
    }

    /// Returns without an error to stop, or to begin again at once.
    async fn follow(&mut self, session: &mut Session, stop: &CancellationToken) -> Result<(), Finding> {
        // Looking is a task of its own, so that no change waits for a listing.
        let mut looks: JoinSet<Result<Vec<Record>, Finding>> = JoinSet::new();
        let mut look_at = session.next_look();
        while self.roll_over(session) == Course::GoOn {
            let flush_at = session.flush_at;
            let wake = tokio::select! {
                biased;
                () = stop.cancelled() => Wake::Stop,
                Ok(()) = self.saved.changed() => Wake::Saved,
                () = sleep_until(flush_at.unwrap_or(look_at)), if flush_at.is_some() => Wake::Flush,
                () = sleep_until(look_at), if looks.is_empty() => Wake::Look,
                Some(Ok(found)) = looks.join_next() => Wake::Found(found),
                arrival = session.feed.next() => Wake::Arrived(arrival),
            };
            let course = match wake {
                Wake::Stop => return self.close(session).await,
                Wake::Arrived(Ok(arrival)) => {
                    session.take(arrival);
                    Course::GoOn
                }
                Wake::Arrived(Err(error)) => return self.end(session, error).await,
                Wake::Flush => {
                    if let Err(error) = session.take_ready() {
                        return self.end(session, error).await;
                    }
                    // The watch stays open through a store's outage, so that nothing is lost to a compaction.
                    self.flush(session).await.unwrap_or_else(|finding| {
                        (self.report)(Report::Failed(finding));
                        (session.is_failing, session.flush_at) = (true, Some(Instant::now() + RETRY_AFTER));
                        Course::GoOn
                    })
                }
                Wake::Saved => {
                    look_at = Instant::now();
                    let saved = self.saved.borrow_and_update().clone();
                    self.consider(session, saved, true).await?
                }
                Wake::Look => {
                    self.look(session, &mut looks);
                    Course::GoOn
                }
                Wake::Found(Ok(mut records)) => {
                    look_at = session.next_look();
                    let newest = records.pop().map(|record| record.summary);
                    let newer = newest.filter(|summary| Some(summary.created) >= session.newest);
                    let course = self.consider(session, newer, false).await?;
                    session.considered.extend(records.into_iter().map(|record| record.summary.name));
                    if course == Course::GoOn && !session.is_failing {
                        self.report_standing(session);
                    }
                    course
                }
                Wake::Found(Err(finding)) => {
                    look_at = Instant::now() + LOOK_WITHOUT_CHAIN;
                    (self.report)(Report::Failed(finding));
                    Course::GoOn
                }
            };
            if course == Course::BeginAgain {
                break;
            }
        }
        // What is held has its times, which a new watch would not know.
        self.flush(session).await.map(drop)
    }

    fn look(&self, session: &Session, looks: &mut JoinSet<Result<Vec<Record>, Finding>>) {
        let store =
            if session.chain.is_some() { self.outlet.unhurried.clone() } else { self.outlet.store.clone() };
        let (cluster_id, known) = (session.cluster_id.clone(), session.considered.clone());
        let now = session.source.clock.now();
        looks.spawn(async move { ends::recent(store.as_ref(), &cluster_id, now, &known).await });
    }

    /// Makes a new snapshot the next one, if it is of the history that is being watched.
    async fn consider(
        &self,
        session: &mut Session,
        snapshot: Option<Summary>,
        is_own: bool,
    ) -> Result<Course, Finding> {
        let Some(snapshot) = snapshot else { return Ok(Course::GoOn) };
        if !session.considered.insert(snapshot.name.clone()) {
            return Ok(Course::GoOn);
        }
        session.newest = session.newest.max(Some(snapshot.created));
        if snapshot.etcd_cluster_id != session.etcd_cluster_id {
            return Ok(Course::BeginAgain);
        }
        // An own one from while this watch was open needs no witness, which a full etcd does not grant.
        let is_watched = is_own && snapshot.created >= session.began && session.feed.is_flowing();
        if !is_watched && !self.is_witnessed(&session.source, &snapshot.name).await? {
            return Ok(Course::BeginAgain);
        }
        let present = session.next.as_ref().or(session.chain.as_ref().map(|chain| &chain.base));
        if present.is_none_or(|present| present.revision <= snapshot.revision) {
            session.next = Some(snapshot);
        }
        Ok(Course::GoOn)
    }

    /// Moves to the next snapshot's chain, once the old chain has reached that snapshot.
    fn roll_over(&self, session: &mut Session) -> Course {
        let reached = session.chain.as_ref().map_or(session.tail.last(), |chain| chain.stored.revision);
        let Some(base) = session.next.take_if(|next| next.revision <= reached) else { return Course::GoOn };
        let Some(mut stored) = session.tail.position_at(base.revision) else { return Course::BeginAgain };
        if let Some(shown) = &base.tip {
            stored.tip = stored.tip.or_else(|| session.tail.seen_at_start.clone());
            if !stored.tip.as_deref().is_some_and(|tip| self.outlet.tip_key.matches(shown, tip)) {
                return Course::BeginAgain;
            }
        }
        if session.tail.last() > base.revision {
            session.flush_at = Some(Instant::now());
        }
        let history = session.chain.take().map(|chain| chain.history);
        let proof = Proof::at(&base.name, base.revision);
        session.chain = Some(Chain::new(base, history, stored, proof, self.outlet.clone()));
        self.report_standing(session);
        Course::GoOn
    }

    async fn flush(&self, session: &mut Session) -> Result<Course, Finding> {
        session.flushed = Some(Instant::now());
        loop {
            if self.roll_over(session) == Course::BeginAgain {
                return Ok(Course::BeginAgain);
            }
            let Some(chain) = &mut session.chain else { break };
            let Some(batch) = session.tail.batch_after(chain.stored.revision) else { break };
            let mut witness = None;
            if session.feed.is_flowing() && chain.take_witness_turn() {
                let (name, member) = (format!("{:016x}", fastrand::u64(..)), session.source.member.as_ref());
                let is_granted =
                    witness::grant(member, &name, &self.outlet.recipients, WITNESS_PATIENCE).await;
                // If the watch has broken meanwhile, it may be another etcd that granted it.
                witness = (is_granted && session.feed.is_flowing()).then_some(name);
            }
            if let Some(finding) = chain.merge_failure() {
                (self.report)(Report::Untidy(finding));
            }
            chain.append(batch, witness).await?;
            (self.report)(Report::Stored(chain.stored.revision));
        }
        session.tail.release();
        (session.is_failing, session.flush_at) = (false, None);
        Ok(Course::GoOn)
    }

    /// Stores what a watch brought before it ended.
    async fn end(&self, session: &mut Session, error: Error) -> Result<(), Finding> {
        self.flush(session).await?;
        if error.cause != Cause::Compacted {
            return Err(error.into());
        }
        // Beginning again finds that a snapshot is needed.
        sleep(RETRY_AFTER).await;
        Ok(())
    }

    /// Stores all that etcd had committed when the stop came, and then that there was no more.
    async fn close(&self, session: &mut Session) -> Result<(), Finding> {
        let time = session.source.clock.now().as_millisecond();
        let caught_up = matches!(timeout(LAST_CATCH_UP, session.catch_up()).await, Ok(Ok(())));
        if self.flush(session).await? == Course::BeginAgain {
            self.flush(session).await?;
        }
        match &mut session.chain {
            Some(chain) if caught_up => chain.mark(time).await,
            _ => Ok(()),
        }
    }
}

impl Session {
    fn next_look(&self) -> Instant {
        Instant::now() + if self.chain.is_some() { LOOK_EVERY } else { LOOK_WITHOUT_CHAIN }
    }

    fn take(&mut self, arrival: Arrival) {
        let (is_late, now) = (arrival.late, Instant::now());
        if !self.tail.push(arrival) || self.is_failing {
            return;
        }
        let due = match self.flushed {
            _ if self.tail.unflushed >= SEGMENT_BYTES => now,
            Some(flushed) if !is_late => (now + GATHER).max(flushed + FLUSH_EVERY),
            _ => now + GATHER,
        };
        self.flush_at = Some(self.flush_at.map_or(due, |planned| planned.min(due)));
    }

    fn take_ready(&mut self) -> Result<(), Error> {
        while let Some(arrival) = self.feed.ready() {
            self.take(arrival?);
        }
        Ok(())
    }

    async fn catch_up(&mut self) -> Result<(), Error> {
        self.take_ready()?;
        let now = self.source.member.revision().await?;
        while self.tail.last() < now {
            let arrival = self.feed.next().await?;
            self.take(arrival);
        }
        Ok(())
    }
}
