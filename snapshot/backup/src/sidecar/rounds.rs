//! The sidecar's main loop: take what is due, prune, and upload what was missed.
//!
//! The loop itself waits for no store. It starts jobs, and each store does one at a time.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{LocalBoxFuture, join, join_all};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use keelson_core::{Failure, Finding, units};
use keelson_format::catalog::Listing;
use keelson_format::changes::{Sighting, Stored};
use keelson_format::{Included, Origin, Record, Summary, read_included};
use tokio::sync::{Mutex, MutexGuard, oneshot};
use tokio::time::{Instant, sleep};

use super::schedule::{Backoff, Turn, plus, targets};
use super::seat::{Holder, Seat};
use super::{Shared, debts};
use crate::owed::{Sparing, owed_to};
use crate::save::{Round, save_in};
use crate::{Destination, SaveRequest, Saved, catalog, changes, prune};

const TICK: Duration = Duration::from_millis(500);
const SHORTEST_TICK: Duration = Duration::from_millis(50);
/// `up` may write the state several times in a row.
const STATE_SETTLES: Duration = Duration::from_secs(2);
/// How soon a debt that `snapshot save` left in the directory is noticed.
const LOOK_FOR_DEBTS: Duration = Duration::from_secs(15);
/// A store that has been busy for less is waited for, so that one snapshot serves all.
const KEEP_IN_STEP: Duration = Duration::from_secs(3);

type Job<'a> = LocalBoxFuture<'a, ()>;

/// What the loop knows of one store.
#[derive(Clone, Copy, Default)]
struct Lane {
    turn: Turn,
    /// Whether it has been listed since this sidecar began to write to it.
    is_surveyed: bool,
    busy_since: Option<Instant>,
    /// The state's modification time as of its last snapshot.
    state_seen: Option<Timestamp>,
    debts: Backoff,
    is_paying: bool,
}

/// A store, for as long as one job has it.
struct Claim<'a> {
    index: usize,
    _gate: MutexGuard<'a, ()>,
}

pub(super) struct Rounds {
    shared: Arc<Shared>,
    cluster_id: RefCell<String>,
    lanes: Vec<Cell<Lane>>,
    gates: Vec<Mutex<()>>,
    /// For each store, where its windows are known to end.
    ends: RefCell<Vec<Vec<Stored>>>,
    /// Snapshots that some store is still taking. If it fails, they are owed to it.
    under_way: RefCell<BTreeSet<String>>,
}

impl Rounds {
    pub fn new(shared: Arc<Shared>, cluster_id: String) -> Self {
        let (stores, lane) =
            (shared.seats.len(), Lane { state_seen: shared.state_changed(), ..Lane::default() });
        Self {
            shared,
            cluster_id: RefCell::new(cluster_id),
            lanes: vec![Cell::new(lane); stores],
            gates: (0..stores).map(|_| Mutex::new(())).collect(),
            ends: RefCell::new(vec![Vec::new(); stores]),
            under_way: RefCell::default(),
        }
    }

    pub async fn run(&self) {
        let mut jobs: FuturesUnordered<Job<'_>> = FuturesUnordered::new();
        while !self.shared.stop.is_cancelled() {
            jobs.extend(self.new_jobs());
            let pause = self.pause();
            tokio::select! {
                biased;
                Some(()) = jobs.next() => {}
                () = self.shared.stop.cancelled() => {}
                () = sleep(pause) => {}
            }
        }
        // A save tidies up after itself.
        while jobs.next().await.is_some() {}
    }

    fn change(&self, index: usize, change: impl FnOnce(&mut Lane)) {
        let mut lane = self.lanes[index].get();
        change(&mut lane);
        self.lanes[index].set(lane);
    }

    fn cluster_id(&self) -> String {
        self.cluster_id.borrow().clone()
    }

    fn until_stop<'a>(&'a self, work: impl Future<Output = ()> + 'a) -> Job<'a> {
        self.shared.stop.run_until_cancelled(work).map(|_| ()).boxed_local()
    }

    fn pause(&self) -> Duration {
        let lanes =
            self.lanes.iter().map(Cell::get).filter(|lane| lane.is_surveyed && lane.busy_since.is_none());
        let next = lanes.map(|lane| lane.turn.due(&self.shared.settings.schedule)).min();
        let left = next.unwrap_or(Timestamp::MAX).duration_since(self.shared.now());
        Duration::try_from(left).unwrap_or_default().clamp(SHORTEST_TICK, TICK)
    }

    fn new_jobs(&self) -> Vec<Job<'_>> {
        let (now, mut jobs, mut free, mut busy) = (self.shared.now(), Vec::new(), Vec::new(), Vec::new());
        for index in 0..self.lanes.len() {
            let holder = self.shared.seats[index].as_ref().map_or(Holder::Us, Seat::holder);
            self.note_standby(index, holder == Holder::Another);
            if holder == Holder::Another {
                self.change(index, |lane| (lane.is_surveyed, lane.busy_since) = (false, None));
                continue;
            }
            let gate = self.gates[index].try_lock().ok().filter(|_| holder != Holder::Undecided);
            match gate.map(|gate| Claim { index, _gate: gate }) {
                Some(claim) if self.lanes[index].get().is_surveyed => {
                    self.change(index, |lane| lane.busy_since = None);
                    self.note_wishes(index, now);
                    free.push(claim);
                }
                unsurveyed => {
                    jobs.extend(unsurveyed.map(|claim| self.until_stop(self.survey(claim))));
                    self.change(index, |lane| lane.busy_since = lane.busy_since.or(Some(Instant::now())));
                    busy.push(index);
                }
            }
        }

        let turns: Vec<_> = self.lanes.iter().map(|lane| lane.get().turn).collect();
        let open: Vec<_> = free.iter().map(|claim| claim.index).collect();
        let due = targets(&turns, &open, &self.shared.settings.schedule, now);
        let is_nearly_free = |index: &usize| {
            self.lanes[*index].get().busy_since.is_some_and(|since| since.elapsed() < KEEP_IN_STEP)
        };
        if !due.is_empty() && !busy.iter().any(is_nearly_free) {
            let is_retry = due.iter().all(|index| turns[*index].backoff.failures > 0);
            free.retain(|claim| due.contains(&claim.index));
            busy.retain(|index| !is_retry && self.shared.seats[*index].is_some());
            for index in due {
                self.change(index, |lane| lane.busy_since = Some(Instant::now()));
            }
            jobs.push(self.take(free, busy).boxed_local());
        }

        for index in (0..self.lanes.len()).filter(|index| self.shared.seats[*index].is_some()) {
            let lane = self.lanes[index].get();
            if !lane.is_paying && lane.debts.is_over(now) {
                self.change(index, |lane| lane.is_paying = true);
                jobs.push(self.until_stop(self.catch_up(index)));
            }
        }
        jobs
    }

    fn note_standby(&self, index: usize, standby: bool) {
        let events = &self.shared.events;
        self.shared.change_store(index, |store| {
            match (std::mem::replace(&mut store.standby, standby), standby) {
                (false, true) => events.step(format!("another sidecar uploads to {}", store.location)),
                (true, false) => events.step(format!("taking over the uploads to {}", store.location)),
                _ => {}
            }
            if standby && store.owed == 0 {
                store.failing = None;
            }
        });
    }

    /// Learns from the store itself when it is next due, and clears what a predecessor left half done.
    async fn survey(&self, claim: Claim<'_>) {
        let (index, cluster_id) = (claim.index, self.cluster_id());
        let store = self.shared.settings.destinations[index].store.as_ref();
        self.change(index, |lane| lane.is_surveyed = true);
        let listed = async {
            let listing = catalog::list(store).await?;
            let ends = changes::timeline(store, &listing.records, &cluster_id).await?.stored();
            Ok((listing, ends))
        };
        match listed.await {
            Ok((listing, ends)) => {
                self.ends.borrow_mut()[index] = ends;
                let (newest, state) = (self.note_newest(index, &listing), self.shared.state_changed());
                // Only a new snapshot shows whether etcd has been mended since.
                let last = listing.records.iter().rfind(|it| it.summary.cluster_id == cluster_id);
                let wanted = state > newest || last.is_some_and(|record| record.summary.corrupt);
                self.change(index, |lane| {
                    (lane.turn.covered, lane.turn.wanted, lane.state_seen) = (newest, wanted, state);
                });
                store.sweep(&cluster_id).await.unwrap_or_else(|finding| self.shared.events.warn(finding));
            }
            Err(finding) => {
                // While a store is down its seat goes round, which must not cause a snapshot each time.
                let covered = self.lanes.iter().filter_map(|lane| lane.get().turn.covered).max();
                self.change(index, |lane| lane.turn.covered = covered);
                self.shared.failed(index, finding);
            }
        }
    }

    fn note_newest(&self, index: usize, listing: &Listing) -> Option<Timestamp> {
        let (now, cluster_id) = (self.shared.now(), self.cluster_id());
        let mut own = listing.records.iter().filter(|record| record.summary.cluster_id == cluster_id);
        let newest = own.rfind(|record| record.summary.created <= now && !record.summary.corrupt);
        let newest = newest.map(|record| (record.summary.created, record.size));
        self.shared.change_store(index, |store| store.newest = newest);
        newest.map(|(created, _)| created)
    }

    fn note_wishes(&self, index: usize, now: Timestamp) {
        let changed = self.shared.state_changed();
        let settled = changed.is_some_and(|changed| changed > now || plus(changed, STATE_SETTLES) <= now);
        let log_wants = self.shared.status().stores[index].log.take_wish(Instant::now());
        self.change(index, |lane| {
            if settled && changed != lane.state_seen {
                if index == 0 {
                    self.shared.events.step("the cluster state has changed");
                }
                (lane.state_seen, lane.turn.wanted) = (changed, true);
            }
            lane.turn.wanted |= log_wants;
            lane.turn.follow_clock(now);
        });
    }

    /// One snapshot for the claimed stores, which is owed to those that are `passed_over`.
    async fn take(&self, claims: Vec<Claim<'_>>, passed_over: Vec<usize>) {
        let due: Vec<_> = claims.iter().map(|claim| claim.index).collect();
        let (state, mut round, mut followers) = (self.shared.state_changed(), Round::default(), Vec::new());
        for claim in claims {
            self.change(claim.index, |lane| lane.state_seen = state);
            let (report, outcome) = oneshot::channel();
            round.reports.push(report);
            followers.push(self.follow_up(claim, outcome));
        }
        round.stored = Some(self.stored());
        round.passed_over = passed_over.iter().map(|index| self.location(*index)).collect();
        let saving = async {
            match self.save(&due, round).await {
                Ok(saved) => {
                    self.note_debts(&saved);
                    Ok(saved.summary.name)
                }
                Err(failure) => Err(failure),
            }
        };
        let (outcome, unreported) = join(saving, join_all(followers)).await;
        match outcome {
            Ok(name) => self.under_way.borrow_mut().retain(|other| *other != name),
            // It failed before it reached the stores.
            Err(Failure { findings, .. }) => {
                for (claim, finding) in unreported.into_iter().flatten().zip(findings.into_iter().cycle()) {
                    self.failed(claim.index, finding);
                }
            }
        }
    }

    /// What the stores are known to hold, with what the recorders have added since.
    fn stored(&self) -> Vec<Stored> {
        let mut ends = self.ends.borrow_mut();
        for (ends, store) in ends.iter_mut().zip(&mut self.shared.status().stores) {
            let Some(recorded) = store.log.furthest.take() else { continue };
            let below = ends.iter_mut().filter(|stored| stored.end.revision <= recorded);
            if let Some(continued) = below.max_by_key(|stored| stored.end.revision) {
                continued.end.revision = recorded;
            }
        }
        ends.concat()
    }

    fn location(&self, index: usize) -> String {
        self.shared.settings.destinations[index].store.location()
    }

    fn failed(&self, index: usize, finding: Finding) {
        if !self.shared.stop.is_cancelled() {
            self.change(index, |lane| lane.turn.backoff.fail(self.shared.now()));
            self.shared.failed(index, finding);
        }
    }

    /// Deals with one store's outcome, without waiting for the others'. It gives the claim back if there is none.
    async fn follow_up<'a>(
        &'a self,
        claim: Claim<'a>,
        outcome: oneshot::Receiver<Result<Record, Finding>>,
    ) -> Option<Claim<'a>> {
        let index = claim.index;
        let Record { summary, size, .. } = match outcome.await {
            Ok(Ok(record)) => record,
            Ok(Err(finding)) => {
                self.failed(index, finding);
                return None;
            }
            Err(_) => return Some(claim),
        };
        self.cluster_id.replace(summary.cluster_id.clone());
        self.under_way.borrow_mut().insert(summary.name.clone());
        self.cover(index, &summary);
        if !summary.corrupt {
            self.shared.saved[index].send_replace(Some(summary.clone()));
        }
        self.shared.change_store(index, |store| {
            (store.failing, store.log.wants_snapshot) = (None, false);
            if !summary.corrupt {
                store.newest = Some((summary.created, size));
            }
        });
        // Only where a new snapshot has just been verified can older ones go.
        if let Some(Err(finding)) = self.shared.stop.run_until_cancelled(self.prune(index)).await {
            self.shared.change_store(index, |store| store.failures += 1);
            self.shared.events.warn(finding);
        }
        None
    }

    fn cover(&self, index: usize, summary: &Summary) {
        self.change(index, |lane| lane.turn = Turn { covered: Some(summary.created), ..Turn::default() });
        let end = Sighting { time: summary.created, revision: summary.revision };
        let ends = &mut self.ends.borrow_mut()[index];
        ends.retain(|stored| stored.seems_later_than(end));
        ends.push(Stored::of([summary], end));
    }

    /// A store that is owed the snapshot needs no other, and is offered it soon.
    fn note_debts(&self, saved: &Saved) {
        let records = saved.deliveries.iter().flat_map(|delivery| &delivery.outcome);
        let owed: Vec<_> = records.flat_map(|record| &record.owed_to).collect();
        for index in 0..self.lanes.len() {
            let is_owed = owed.contains(&&self.location(index));
            if is_owed {
                self.cover(index, &saved.summary);
            }
            self.change(index, |lane| {
                if !is_owed || lane.debts.failures == 0 {
                    lane.debts = Backoff::default();
                }
            });
        }
    }

    async fn save(&self, due: &[usize], round: Round) -> Result<Saved, Failure> {
        let (Shared { settings, surroundings, events, stop, .. }, started) =
            (self.shared.as_ref(), Instant::now());
        let Included { files, missing } = read_included(&settings.include, events)?;
        let mut request = SaveRequest {
            origin: Origin::Scheduled,
            cluster_id: settings.cluster_id.clone(),
            files,
            cancel: stop.clone(),
            ..SaveRequest::default()
        };
        if let Some(own) = &settings.own {
            own.complete(&mut request)?;
        }
        let destinations: Vec<_> = due.iter().map(|index| settings.destinations[*index].clone()).collect();
        let saved = save_in(surroundings, &request, &destinations, round, events).await?;
        let flaws: Vec<_> = saved.corruption().into_iter().chain(missing).collect();
        flaws.iter().for_each(|finding| events.warn(finding.clone()));
        let (revision, took, places) =
            (saved.summary.revision, started.elapsed(), saved.locations().join(", "));
        self.shared.status().flaws = flaws;
        self.shared.status().duration = Some(took);
        events.step(format!("saved revision {revision} in {} to {places}", units::duration(took)));
        Ok(saved)
    }

    async fn prune(&self, index: usize) -> Result<(), Finding> {
        let (destinations, cluster_id) = (&self.shared.settings.destinations, self.cluster_id());
        let Destination { store, retention, .. } = &destinations[index];
        // These are noted before the listing, in which their debts may not show yet.
        let under_way = self.under_way.borrow().clone();
        let listing = catalog::list(store.as_ref()).await?;
        let now = self.shared.now();
        self.note_newest(index, &listing);
        listing.warnings.iter().for_each(|warning| self.shared.events.warn(warning.clone()));
        let sparing = Sparing::Wanted { by: destinations, under_way: &under_way };
        let pruning = prune::plan(store.as_ref(), &listing, &cluster_id, retention, sparing, now).await?;
        prune::apply(&pruning, store.as_ref()).await?;
        for verdict in pruning.doomed() {
            self.shared.events.step(format!(
                "pruned {}: {}",
                store.locate(&verdict.name),
                verdict.reasons.join(", ")
            ));
        }
        Ok(())
    }

    /// Uploads one snapshot that the store is owed, so that a backlog never delays the schedule much.
    async fn catch_up(&self, index: usize) {
        let outcome = self.pay_one(index).await;
        let now = self.shared.now();
        self.change(index, |lane| {
            lane.is_paying = false;
            match outcome {
                Ok(true) => lane.debts = Backoff::default(),
                Ok(false) => lane.debts = Backoff { until: plus(now, LOOK_FOR_DEBTS), failures: 0 },
                Err(_) => lane.debts.fail(now),
            }
        });
        if let Err(finding) = outcome {
            self.shared.failed(index, finding);
        }
    }

    /// Whether there was a debt.
    async fn pay_one(&self, index: usize) -> Result<bool, Finding> {
        let Shared { settings, surroundings, events, .. } = self.shared.as_ref();
        let to = &settings.destinations[index];
        for (from, gate) in settings.destinations.iter().zip(&self.gates) {
            if from.store.is_shared() {
                continue;
            }
            // A local store that cannot be listed is reported when a snapshot is due in it.
            let Ok(listing) = catalog::list(from.store.as_ref()).await else { continue };
            let owed = owed_to(&listing, to, &self.cluster_id(), self.shared.now());
            self.shared.change_store(index, |store| store.owed = owed.len());
            let Some((record, wanted)) = owed.first() else { continue };
            if *wanted {
                let _claim = self.gates[index].lock().await;
                let mac_key = settings.own.as_ref().map(|own| &own.mac_key);
                debts::pay(from, record, to, mac_key, surroundings.capture.as_ref(), events).await?;
                self.shared.saved[index].send_modify(|_| ());
                self.note_newest(index, &catalog::list(to.store.as_ref()).await?);
                self.shared.change_store(index, |store| store.failing = None);
            }
            let _claim = gate.lock().await;
            return debts::strike(from, record, to).await.map(|()| true);
        }
        Ok(false)
    }
}
