//! What retention deletes from a store. Pure.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;

use crate::catalog::Listing;
use crate::changes::Name;
use crate::safeguard::Safeguard;
use crate::store::Object;
use crate::{Origin, Record, Retention, naming};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Verdict {
    pub name: String,
    pub created: Timestamp,
    pub keep: bool,
    pub reasons: Vec<String>,
    /// In the order in which they are deleted.
    #[serde(skip)]
    pub objects: Vec<String>,
    /// Its archive, if it goes because the listing showed no usable record.
    #[serde(skip)]
    pub orphan: Option<Object>,
}

/// What retention would do to one store. Deciding touches nothing.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Pruning {
    /// Oldest first.
    pub verdicts: Vec<Verdict>,
    /// The archive of the newest good snapshot, on the strength of which the others go.
    pub successor: Option<String>,
    /// Snapshots that are gone already, and whose chains follow now.
    pub spent_chains: BTreeSet<String>,
}

/// What remains of a scheduled snapshot that has no usable record.
struct Remnant<'a> {
    created: Timestamp,
    /// None, if only its chain is left.
    archives: Vec<&'a Object>,
}

impl Pruning {
    /// Only the scheduled snapshots of `cluster_id` are counted, and only they can go.
    pub fn decide(
        listing: &Listing,
        mut segments: Vec<Name>,
        cluster_id: &str,
        retention: &Retention,
        now: Timestamp,
    ) -> Self {
        segments.retain(|name| naming::scheduled_at(&name.snapshot, cluster_id).is_some());
        let (own, others): (Vec<&Record>, Vec<&Record>) = (listing.records.iter()).partition(|record| {
            record.summary.cluster_id == cluster_id && record.summary.origin == Origin::Scheduled
        });
        let summaries: Vec<_> = own.iter().map(|record| &record.summary).collect();
        let all =
            listing.records.iter().map(|record| &record.summary).filter(|it| it.cluster_id == cluster_id);
        let safeguard = Safeguard::new(&all.collect::<Vec<_>>(), &segments, now);
        let judged = own.iter().zip(safeguard.judge(&summaries, retention, now));
        let mut verdicts: Vec<_> = judged.map(|(record, why)| Verdict::of(record, why)).collect();
        verdicts.extend(others.into_iter().map(|record| {
            let why = if record.summary.cluster_id == cluster_id { "manual" } else { "another cluster's" };
            Verdict::of(record, vec![why.to_owned()])
        }));

        // A remnant is left by a kill, or is all that there is of a good snapshot or of the newest changes. So it
        // displaces nothing, and goes only when it would have gone anyway and a good snapshot is newer.
        let good: Vec<_> = own.iter().filter(|record| !record.summary.corrupt).collect();
        let successor = good.iter().rfind(|record| record.summary.created <= now);
        let newest = successor.map(|record| record.summary.created);
        let mut remnants = remnants(listing, &segments, cluster_id);
        remnants.retain(|_, remnant| Some(remnant.created) < newest);
        let mut times: Vec<_> = good.iter().map(|record| record.summary.created).collect();
        times.extend(remnants.values().map(|remnant| remnant.created));
        let mut spent_chains = BTreeSet::new();
        for ((name, remnant), why) in remnants.into_iter().zip(&retention.reasons(&times, now)[good.len()..])
        {
            if why.is_empty() && safeguard.reasons(name, remnant.created).is_empty() {
                let orphans = remnant.archives.iter();
                verdicts.extend(orphans.map(|archive| Verdict::of_orphan(name, remnant.created, archive)));
                if remnant.archives.is_empty() {
                    spent_chains.insert(name.to_owned());
                }
            }
        }
        verdicts.sort_by_key(|verdict| verdict.created);
        Self { verdicts, successor: successor.map(|record| record.archive()), spent_chains }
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
}

/// By the snapshot's name.
fn remnants<'a>(
    listing: &'a Listing,
    segments: &'a [Name],
    cluster_id: &str,
) -> BTreeMap<&'a str, Remnant<'a>> {
    let listed: BTreeSet<_> = listing.records.iter().map(|record| record.summary.name.as_str()).collect();
    let archives = listing.unlisted.iter().filter_map(|it| Some((naming::of_archive(&it.name)?, Some(it))));
    let chains = segments.iter().map(|name| (name.snapshot.as_str(), None));
    let mut remnants = BTreeMap::new();
    for (name, archive) in archives.chain(chains).filter(|(name, _)| !listed.contains(name)) {
        if let Some(created) = naming::scheduled_at(name, cluster_id) {
            remnants
                .entry(name)
                .or_insert(Remnant { created, archives: Vec::new() })
                .archives
                .extend(archive);
        }
    }
    remnants
}

impl Verdict {
    fn of_orphan(name: &str, created: Timestamp, archive: &Object) -> Self {
        Self {
            name: name.to_owned(),
            created,
            keep: false,
            reasons: vec!["it has no usable record, and no rule keeps it".to_owned()],
            objects: vec![naming::record(name), archive.name.clone()],
            orphan: Some(archive.clone()),
        }
    }

    fn of(record: &Record, reasons: Vec<String>) -> Self {
        let (name, keep) = (record.summary.name.clone(), !reasons.is_empty());
        Self {
            objects: vec![naming::record(&name), record.archive()],
            orphan: None,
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
        let pruning = Pruning::decide(
            listing,
            Vec::new(),
            "ours",
            &rules.parse().unwrap(),
            Timestamp::from_second(1000).unwrap(),
        );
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

    fn segment_of(record: &Record) -> Name {
        Name { snapshot: record.summary.name.clone(), first: 1, history: "h".into(), ..Name::default() }
    }

    #[test]
    fn a_chain_whose_snapshot_was_deleted_by_hand_lasts_as_long_as_it_would_have() {
        let [old, recent, newest] = [1, 5, 9].map(|second| record(second, Origin::Scheduled, "ours"));
        let foreign = record(1, Origin::Scheduled, "theirs");
        let segments = [&old, &recent, &newest, &foreign].map(segment_of).into();
        let records = vec![record(4, Origin::Scheduled, "ours"), record(7, Origin::Scheduled, "ours")];
        let (listing, rules) = (Listing { records, ..Listing::default() }, "last=2".parse().unwrap());
        let pruning =
            Pruning::decide(&listing, segments, "ours", &rules, Timestamp::from_second(1000).unwrap());
        assert_eq!(Vec::from_iter(pruning.spent_chains), [old.summary.name]);
    }

    #[test]
    fn the_first_snapshot_after_a_fall_from_a_manual_one_stays() {
        let at = |second, origin, revision| {
            let mut record = record(second, origin, "ours");
            record.summary.revision = revision;
            record
        };
        let scheduled =
            [(2, 1), (3, 20), (4, 41)].map(|(second, revision)| at(second, Origin::Scheduled, revision));
        let records = [&[at(1, Origin::Manual, 31)], &scheduled[..]].concat();
        assert_eq!(doomed(&Listing { records, ..Listing::default() }, "last=1"), [3]);
    }
}
