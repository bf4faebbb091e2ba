//! The sidecar's main loop: take what is due, prune, and upload what was missed.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use keelson_core::{Failure, Finding, units};

use super::schedule::{Backoff, Turn, plus, targets};
use super::seat::Holder;
use super::{Shared, debts};
use crate::catalog::{self, Listing};
use crate::{Destination, Included, Origin, Pruning, SaveRequest, Saved, read_included, save};

const TICK: Duration = Duration::from_millis(500);
/// `up` may write the state several times in a row.
const STATE_SETTLES: Duration = Duration::from_secs(2);
/// How soon a debt that `snapshot save` left in the directory is noticed.
const LOOK_FOR_DEBTS: Duration = Duration::from_secs(15);

pub(super) struct Rounds {
    shared: Arc<Shared>,
    cluster_id: String,
    turns: Vec<Turn>,
    /// Whether each store has been listed since this sidecar began to write to it.
    surveyed: Vec<bool>,
    /// The state's modification time as of the last snapshot.
    state_seen: Option<Timestamp>,
    debts: Backoff,
}

impl Rounds {
    pub fn new(shared: Arc<Shared>, cluster_id: String) -> Self {
        let stores = shared.settings.destinations.len();
        let (turns, surveyed) = (vec![Turn::default(); stores], vec![false; stores]);
        Self {
            state_seen: shared.state_changed(),
            shared,
            cluster_id,
            turns,
            surveyed,
            debts: Backoff::default(),
        }
    }

    pub async fn run(mut self) {
        let shared = self.shared.clone();
        while !shared.stop.is_cancelled() {
            let Some(open) = shared.stop.run_until_cancelled(self.open_stores()).await else { return };
            let now = Timestamp::now();
            self.note_wishes(now);
            let due = targets(&self.turns, &open, &shared.settings.schedule, now);
            if !due.is_empty() {
                self.take(&due).await;
            }
            let idle = async {
                if self.debts.until <= Timestamp::now() {
                    self.catch_up().await;
                }
                let next = open.iter().map(|index| self.turns[*index].due(&shared.settings.schedule)).min();
                let left = next.unwrap_or(Timestamp::MAX).duration_since(Timestamp::now());
                tokio::time::sleep(Duration::try_from(left).unwrap_or_default().min(TICK)).await;
            };
            shared.stop.run_until_cancelled(idle).await;
        }
    }

    /// The stores that this sidecar writes to just now.
    async fn open_stores(&mut self) -> Vec<usize> {
        let (shared, mut open) = (self.shared.clone(), Vec::new());
        for (index, seat) in shared.seats.iter().enumerate() {
            let standby = match seat {
                Some(seat) => seat.decided().await == Holder::Another,
                None => false,
            };
            shared.change_store(index, |store| {
                match (std::mem::replace(&mut store.standby, standby), standby) {
                    (false, true) => {
                        shared.events.step(format!("another sidecar uploads to {}", store.location))
                    }
                    (true, false) => {
                        shared.events.step(format!("taking over the uploads to {}", store.location))
                    }
                    _ => {}
                }
                if standby && store.owed == 0 {
                    store.failing = None;
                }
            });
            if !standby {
                if !self.surveyed[index] {
                    self.survey(index).await;
                }
                open.push(index);
            }
            self.surveyed[index] = !standby;
        }
        open
    }

    /// Learns from the store itself when it is next due, and clears what a predecessor left half done.
    async fn survey(&mut self, index: usize) {
        let store = self.shared.settings.destinations[index].store.clone();
        match catalog::list(store.as_ref()).await {
            Ok(listing) => {
                let newest = self.note_newest(index, &listing);
                let state_is_newer = self.shared.state_changed() > newest;
                // Only a new snapshot shows whether etcd has been mended since.
                let last = listing.records.iter().rfind(|it| it.summary.cluster_id == self.cluster_id);
                let wanted = state_is_newer || last.is_some_and(|record| record.summary.corrupt);
                self.turns[index] = Turn { covered: newest, wanted, ..self.turns[index] };
                store
                    .sweep(&self.cluster_id)
                    .await
                    .unwrap_or_else(|finding| self.shared.events.warn(finding));
            }
            Err(finding) => {
                // While a store is down its seat goes round, which must not cause a snapshot each time.
                self.turns[index].covered = self.turns.iter().filter_map(|turn| turn.covered).max();
                self.shared.failed(index, finding);
            }
        }
    }

    fn note_newest(&self, index: usize, listing: &Listing) -> Option<Timestamp> {
        let now = Timestamp::now();
        let mut own = listing.records.iter().filter(|record| record.summary.cluster_id == self.cluster_id);
        let newest = own.rfind(|record| record.summary.created <= now && !record.summary.corrupt);
        let newest = newest.map(|record| (record.summary.created, record.size));
        self.shared.change_store(index, |store| store.newest = newest);
        newest.map(|(created, _)| created)
    }

    fn note_wishes(&mut self, now: Timestamp) {
        let changed = self.shared.state_changed();
        let settled = changed.is_some_and(|changed| changed > now || plus(changed, STATE_SETTLES) <= now);
        let mut wanted = false;
        if changed != self.state_seen && settled {
            self.shared.events.step("the cluster state has changed");
            (self.state_seen, wanted) = (changed, true);
        }
        for (turn, store) in self.turns.iter_mut().zip(&mut self.shared.status().stores) {
            turn.wanted |= wanted | store.log.take_wish(Instant::now());
            turn.follow_clock(now);
        }
    }

    async fn take(&mut self, due: &[usize]) {
        let started = Instant::now();
        self.state_seen = self.shared.state_changed();
        let saved = match self.save(due).await {
            Ok(saved) => saved,
            Err(_) if self.shared.stop.is_cancelled() => return,
            Err(Failure { findings, .. }) => {
                // There is one finding for each store, or one for all.
                for (index, finding) in due.iter().zip(findings.into_iter().cycle()) {
                    self.turns[*index].backoff.fail(Timestamp::now());
                    self.shared.failed(*index, finding);
                }
                return;
            }
        };
        let (summary, took) = (&saved.summary, started.elapsed());
        self.shared.status().duration = Some(took);
        let (revision, places) = (summary.revision, saved.locations().join(", "));
        self.shared
            .events
            .step(format!("saved revision {revision} in {} to {places}", units::duration(took)));
        self.cluster_id.clone_from(&summary.cluster_id);

        let owed: Vec<_> =
            saved.deliveries.iter().flat_map(|it| &it.outcome).flat_map(|it| &it.owed_to).collect();
        for (index, delivery) in due.iter().copied().zip(&saved.deliveries) {
            match &delivery.outcome {
                Ok(record) => self.shared.change_store(index, |store| {
                    (store.failing, store.log.wants_snapshot) = (None, false);
                    if !summary.corrupt {
                        store.newest = Some((summary.created, record.size));
                    }
                }),
                Err(finding) => self.shared.failed(index, finding.clone()),
            }
            if delivery.outcome.is_ok() || owed.contains(&&delivery.store) {
                self.turns[index] = Turn { covered: Some(summary.created), ..Turn::default() };
            } else {
                self.turns[index].backoff.fail(Timestamp::now());
            }
        }
        if saved.deliveries.iter().all(|delivery| delivery.outcome.is_ok()) || self.debts.failures == 0 {
            self.debts = Backoff::default();
        }
        self.shared.saved.send_replace(());
        // Only where a new snapshot has just been verified can older ones go.
        for (index, _) in due.iter().zip(&saved.deliveries).filter(|(_, delivery)| delivery.outcome.is_ok()) {
            if let Some(Err(finding)) = self.shared.stop.run_until_cancelled(self.prune(*index)).await {
                self.shared.change_store(*index, |store| store.failures += 1);
                self.shared.events.warn(finding);
            }
        }
    }

    async fn save(&self, due: &[usize]) -> Result<Saved, Failure> {
        let Shared { settings, events, stop, .. } = self.shared.as_ref();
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
        let saved = save(&settings.etcd, &request, &destinations, events).await?;
        let flaws: Vec<_> = saved.corruption().into_iter().chain(missing).collect();
        flaws.iter().for_each(|finding| events.warn(finding.clone()));
        self.shared.status().flaws = flaws;
        Ok(saved)
    }

    async fn prune(&self, index: usize) -> Result<(), Finding> {
        let destinations = &self.shared.settings.destinations;
        let Destination { store, retention, .. } = &destinations[index];
        let listing = catalog::list(store.as_ref()).await?;
        self.note_newest(index, &listing);
        listing.warnings.iter().for_each(|warning| self.shared.events.warn(warning.clone()));
        let mut pruning = Pruning::of(store.as_ref(), &listing, &self.cluster_id, retention).await?;
        for (record, wanted) in destinations.iter().flat_map(|to| debts::owed(&listing, to, &self.cluster_id))
        {
            if wanted {
                pruning.spare(&record.summary.name, "not uploaded yet");
            }
        }
        pruning.apply(store.as_ref()).await?;
        for verdict in pruning.doomed() {
            self.shared.events.step(format!(
                "pruned {}: {}",
                store.locate(&verdict.name),
                verdict.reasons.join(", ")
            ));
        }
        Ok(())
    }

    /// Uploads one snapshot to each store that is owed some, so that a backlog never delays the schedule much.
    async fn catch_up(&mut self) {
        let (shared, mut more, mut failed) = (self.shared.clone(), false, false);
        for (index, to) in
            shared.settings.destinations.iter().enumerate().filter(|(_, to)| to.store.is_shared())
        {
            match self.pay_one(index, to).await {
                Ok(paid) => more |= paid,
                Err(finding) => {
                    failed = true;
                    shared.failed(index, finding);
                }
            }
        }
        let now = Timestamp::now();
        if failed {
            self.debts.fail(now);
        } else {
            self.debts = Backoff { until: if more { now } else { plus(now, LOOK_FOR_DEBTS) }, failures: 0 };
        }
    }

    /// Whether there was a debt.
    async fn pay_one(&self, index: usize, to: &Destination) -> Result<bool, Finding> {
        for from in self.shared.settings.destinations.iter().filter(|from| !from.store.is_shared()) {
            // A local store that cannot be listed is reported when a snapshot is due in it.
            let Ok(listing) = catalog::list(from.store.as_ref()).await else { continue };
            let owed = debts::owed(&listing, to, &self.cluster_id);
            self.shared.change_store(index, |store| store.owed = owed.len());
            let Some((record, wanted)) = owed.first() else { continue };
            if *wanted {
                let mac_key = self.shared.settings.own.as_ref().map(|own| &own.mac_key);
                debts::pay(from, record, to, mac_key, &self.shared.events).await?;
                self.shared.saved.send_replace(());
                self.note_newest(index, &catalog::list(to.store.as_ref()).await?);
                self.shared.change_store(index, |store| store.failing = None);
            }
            return debts::strike(from, record, to).await.map(|()| true);
        }
        Ok(false)
    }
}
