//! What several stores hold, read once.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use keelson_core::{Code, Events, Finding};
use keelson_format::catalog::{Listing, whose};
use keelson_format::changes::{Name, Route, Timeline};
use keelson_format::resolve::Choice;
use keelson_format::{Record, naming};

use super::{Located, not_in};
use crate::store::Store;
use crate::{catalog, changes};

/// A save writes its record a moment after its archive.
const RECORD_FOLLOWS: Duration = Duration::from_secs(1);

struct Holding {
    store: Arc<dyn Store>,
    listing: Listing,
    segments: Vec<Name>,
}

pub(crate) struct Holdings {
    listed: Vec<Holding>,
    failures: Vec<Finding>,
}

impl Holding {
    async fn read(store: &Arc<dyn Store>) -> Result<Self, Finding> {
        let mut listing = catalog::list(store.as_ref()).await?;
        let newest = listing.records.last().map_or(Timestamp::MIN, |record| record.summary.created);
        if listing.unusable.iter().any(|it| it.record.is_none() && it.may_be_after(newest)) {
            tokio::time::sleep(RECORD_FOLLOWS).await;
            listing = catalog::list(store.as_ref()).await?;
        }
        let segments = changes::segments(store.as_ref()).await?;
        Ok(Self { store: store.clone(), listing, segments })
    }

    async fn read_within(store: &Arc<dyn Store>, limit: Duration) -> Result<Self, Finding> {
        tokio::time::timeout(limit, Self::read(store)).await.unwrap_or_else(|_| {
            Err(Finding::error(Code::StoreUnreadable, format!("cannot read {}", store.location()))
                .evidence(format!("its listing did not end within {} s", limit.as_secs()))
                .remedy("Check the connection, and try again."))
        })
    }
}

impl Holdings {
    pub async fn read(stores: &[Arc<dyn Store>]) -> Self {
        let reads: Vec<_> = stores.iter().map(Holding::read).collect();
        Self::of(join_all(reads).await)
    }

    pub async fn read_within(stores: &[Arc<dyn Store>], limit: Duration) -> Self {
        let reads: Vec<_> = stores.iter().map(|store| Holding::read_within(store, limit)).collect();
        Self::of(join_all(reads).await)
    }

    fn of(answers: Vec<Result<Holding, Finding>>) -> Self {
        let mut holdings = Self { listed: Vec::new(), failures: Vec::new() };
        for answer in answers {
            match answer {
                Ok(holding) => holdings.listed.push(holding),
                Err(finding) => holdings.failures.push(finding),
            }
        }
        holdings
    }

    pub fn failures(&self) -> impl Iterator<Item = &Finding> {
        self.failures.iter()
    }

    /// Refuses if a store did not answer. `instead` are the arguments for the best that the others have.
    pub fn require_all(&self, instead: &str) -> Result<(), Finding> {
        if self.failures.is_empty() {
            return Ok(());
        }
        let causes: Vec<_> =
            self.failures.iter().map(|it| format!("{}: {}", it.message, it.evidence)).collect();
        Err(Finding::error(Code::LatestUnknown, "a store that may hold something newer cannot be listed")
            .evidence(causes.join("\n"))
            .remedy(format!("Mend the store. To take the best that the others have, give `{instead}`.")))
    }

    /// Goes on as if no store had these. Gives whether there were any.
    pub fn forget(&mut self, segments: &[Name]) -> bool {
        self.listed.iter_mut().for_each(|holding| holding.segments.retain(|name| !segments.contains(name)));
        !segments.is_empty()
    }

    /// Those that hold a route's segments.
    pub fn stores_of(&self, route: &Route) -> Vec<&dyn Store> {
        let holdings = route.store.map_or(self.listed.as_slice(), |place| &self.listed[place..=place]);
        holdings.iter().map(|holding| holding.store.as_ref()).collect()
    }

    /// The usable copies of a snapshot, in the order of the stores.
    pub fn copies(&self, name: &str, is_latest: bool) -> Vec<Located> {
        let copy = |holding: &Holding| {
            let record = holding.listing.records.iter().find(|record| record.summary.name == name)?;
            Some(Located { is_latest, ..Located::of(&holding.store, record) })
        };
        self.listed.iter().filter_map(copy).collect()
    }

    fn usable(&self) -> impl Iterator<Item = &Record> {
        self.listed.iter().flat_map(|holding| &holding.listing.records)
    }

    /// Also those whose archive is damaged or gone.
    fn records(&self) -> impl Iterator<Item = &Record> {
        let unusable = self.listed.iter().flat_map(|holding| &holding.listing.unusable);
        self.usable().chain(unusable.filter_map(|it| it.record.as_ref()))
    }

    /// The highest revision that anything here shows, whether or not it can be restored.
    pub fn highest_revision(&self) -> i64 {
        let recorded = self.listed.iter().flat_map(|holding| &holding.segments).map(|name| name.last);
        self.records().map(|record| record.summary.revision).chain(recorded).max().unwrap_or(0)
    }

    /// Among the snapshots of `given`, or else of the only cluster here.
    pub fn choice_for_latest(&self, given: Option<&str>, events: &Events) -> Result<Choice, Finding> {
        let warnings = self.listed.iter().flat_map(|holding| &holding.listing.warnings);
        warnings.for_each(|warning| events.warn(warning.clone()));
        let cluster_id = whose(self.records().map(|record| &record.summary), given)?;
        match cluster_id.filter(|id| self.usable().any(|record| record.summary.cluster_id == *id)) {
            // With no cluster named, one whose record is lost may be the one that is meant.
            Some(cluster_id) => Ok(self.choice(&cluster_id, given.is_none())),
            None => {
                let places = self.listed.iter().map(|holding| holding.store.location()).collect();
                Err(self.failures.first().cloned().unwrap_or(not_in("any snapshot", places)))
            }
        }
    }

    /// Among the snapshots of the cluster that the snapshot `name` is from. Without its record there are none.
    pub fn choice_for(&self, name: &str) -> Result<Choice, Finding> {
        match (self.usable().find(|record| record.summary.name == name), self.failures.first()) {
            (Some(record), _) => Ok(self.choice_of(&record.summary.cluster_id)),
            (None, Some(failure)) => Err(failure.clone()),
            (None, None) => Ok(Choice::new(Vec::new(), Vec::new(), now())),
        }
    }

    pub fn choice_of(&self, cluster_id: &str) -> Choice {
        self.choice(cluster_id, false)
    }

    fn choice(&self, cluster_id: &str, with_strangers: bool) -> Choice {
        let timelines = (self.listed.iter())
            .map(|holding| Timeline::of_cluster(&holding.listing.records, &holding.segments, cluster_id));
        let unusable = (self.listed.iter())
            .flat_map(|holding| &holding.listing.unusable)
            .filter(|it| self.usable().all(|record| record.summary.name != it.name))
            .filter(|it| match &it.record {
                Some(record) => record.summary.cluster_id == cluster_id,
                None => with_strangers || !naming::is_another_clusters(&it.name, cluster_id),
            });
        Choice::new(timelines.collect(), unusable.cloned().collect(), now())
    }
}

#[allow(clippy::disallowed_methods, reason = "a restore, or its rehearsal, chooses by its host's clock")]
fn now() -> Timestamp {
    Timestamp::now()
}
