//! Applies retention to a store.

use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use keelson_core::Finding;
use serde::Serialize;

use crate::catalog::Listing;
use crate::store::Store;
use crate::{Origin, Record, Retention, naming};

const DELETES_AT_ONCE: usize = 8;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Verdict {
    pub name: String,
    pub created: Timestamp,
    pub keep: bool,
    pub reasons: Vec<String>,
    /// In the order in which they are deleted.
    #[serde(skip)]
    objects: Vec<String>,
}

/// What retention would do to one store. Deciding touches nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pruning {
    /// Oldest first.
    pub verdicts: Vec<Verdict>,
}

impl Pruning {
    /// Only the scheduled snapshots of `cluster_id` are counted, and only they can go.
    pub fn decide(listing: &Listing, cluster_id: &str, retention: &Retention, now: Timestamp) -> Self {
        let (own, others): (Vec<_>, Vec<_>) = (listing.records.iter()).partition(|record| {
            record.summary.cluster_id == cluster_id && record.summary.origin == Origin::Scheduled
        });
        let mut times: Vec<_> = own.iter().map(|record| record.summary.created).collect();
        let mut verdicts: Vec<_> = own
            .iter()
            .zip(retention.reasons(&times, now))
            .map(|(record, why)| Verdict::of(record, why))
            .collect();
        verdicts.extend(others.into_iter().map(|record| {
            let why = if record.summary.cluster_id == cluster_id { "manual" } else { "another cluster's" };
            Verdict::of(record, vec![why.to_owned()])
        }));

        // An archive without a record is left by a kill, or is all that remains of a good snapshot. So it
        // displaces nothing, and goes only when it would have gone anyway and a listed one is newer.
        let newest = times.iter().copied().max();
        let orphans: Vec<_> = (listing.unlisted.iter())
            .filter_map(|object| Some((&object.name, naming::scheduled_at(&object.name, cluster_id)?)))
            .filter(|(_, time)| Some(*time) < newest)
            .collect();
        times.extend(orphans.iter().map(|(_, time)| *time));
        for ((archive, created), why) in orphans.into_iter().zip(&retention.reasons(&times, now)[own.len()..])
        {
            if why.is_empty() {
                let name = naming::of_archive(archive).unwrap_or(archive).to_owned();
                let reasons = vec!["it has no usable record, and no rule keeps it".to_owned()];
                let objects = vec![naming::record(&name), archive.clone()];
                verdicts.push(Verdict { name, created, keep: false, reasons, objects });
            }
        }
        verdicts.sort_by_key(|verdict| verdict.created);
        Self { verdicts }
    }

    /// Keeps a snapshot after all.
    pub fn spare(&mut self, name: &str, why: &str) {
        for verdict in self.verdicts.iter_mut().filter(|verdict| verdict.name == name && !verdict.keep) {
            (verdict.keep, verdict.reasons) = (true, vec![why.to_owned()]);
        }
    }

    pub fn doomed(&self) -> impl Iterator<Item = &Verdict> {
        self.verdicts.iter().filter(|verdict| !verdict.keep)
    }

    pub async fn apply(&self, store: &dyn Store) -> Result<(), Finding> {
        let deletes = self.doomed().map(|verdict| {
            async move {
                for object in &verdict.objects {
                    store.delete(object).await?;
                }
                Ok::<_, Finding>(())
            }
            .boxed()
        });
        stream::iter(deletes.collect::<Vec<_>>())
            .buffer_unordered(DELETES_AT_ONCE)
            .try_collect::<()>()
            .await?;
        self.confirm(store).await?;
        crate::changes::prune(store).await
    }

    /// S3 reports success for deleting a key that is not there, so only a fresh listing shows that it worked.
    async fn confirm(&self, store: &dyn Store) -> Result<(), Finding> {
        let deleted: std::collections::BTreeSet<_> =
            self.doomed().flat_map(|verdict| &verdict.objects).collect();
        if deleted.is_empty() {
            return Ok(());
        }
        match store.list("").await?.iter().find(|object| deleted.contains(&object.name)) {
            None => Ok(()),
            Some(left) => {
                Err(Finding::error("prune-ineffective", "a deleted snapshot is still in the store")
                    .evidence(store.locate(&left.name))
                    .remedy("Check the bucket's policy and object lock. Until then the store grows."))
            }
        }
    }
}

impl Verdict {
    fn of(record: &Record, reasons: Vec<String>) -> Self {
        let (name, keep) = (record.summary.name.clone(), !reasons.is_empty());
        Self {
            objects: vec![naming::record(&name), record.archive()],
            name,
            created: record.summary.created,
            keep,
            reasons: if keep { reasons } else { vec!["no rule keeps it".to_owned()] },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Summary;
    use crate::store::Object;

    fn record(second: i64, origin: Origin, cluster_id: &str) -> Record {
        let created = Timestamp::from_second(second).unwrap();
        let name = naming::generate(created, origin, cluster_id);
        let summary = Summary { name, created, origin, cluster_id: cluster_id.into(), ..Summary::default() };
        Record { format: 1, summary, size: 1, encrypted: false, owed_to: Vec::new() }
    }

    fn orphan(second: i64, origin: Origin, cluster_id: &str) -> Object {
        Object { name: record(second, origin, cluster_id).archive(), size: 1, modified: Timestamp::default() }
    }

    fn doomed(listing: &Listing, rules: &str) -> Vec<i64> {
        let pruning = Pruning::decide(listing, "ours", &rules.parse().unwrap(), Timestamp::now());
        pruning.doomed().map(|verdict| verdict.created.as_second()).collect()
    }

    #[test]
    fn manual_and_foreign_snapshots_neither_go_nor_count() {
        let records = vec![
            record(1, Origin::Manual, "ours"),
            record(2, Origin::Scheduled, "theirs"),
            record(3, Origin::Scheduled, "ours"),
            record(4, Origin::Scheduled, "ours"),
            record(5, Origin::Manual, "ours"),
            record(6, Origin::Scheduled, "theirs"),
        ];
        assert_eq!(doomed(&Listing { records, ..Listing::default() }, "last=1"), [3]);
    }

    #[test]
    fn archives_without_records_displace_nothing_and_last_as_long_as_they_would_have() {
        let mut unlisted = vec![orphan(1, Origin::Manual, "ours"), orphan(2, Origin::Scheduled, "theirs")];
        unlisted.extend([3, 5, 6, 9].map(|second| orphan(second, Origin::Scheduled, "ours")));
        let mut listing = Listing { unlisted, ..Listing::default() };
        assert_eq!(doomed(&listing, "last=1"), [0; 0]);
        listing.records = vec![record(4, Origin::Scheduled, "ours"), record(7, Origin::Scheduled, "ours")];
        assert_eq!(doomed(&listing, "last=2"), [3, 5]);
    }
}
