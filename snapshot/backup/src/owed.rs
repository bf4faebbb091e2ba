//! Which local snapshots a shared store still waits for, and so which of them pruning has to spare.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keelson_format::catalog::Listing;
use keelson_format::safeguard::Safeguard;
use keelson_format::{Origin, Record};

use crate::Destination;

/// Which snapshots stay, whatever their own store's retention says, because they are not uploaded yet.
#[derive(Clone, Copy)]
pub(crate) enum Sparing<'a> {
    /// For whoever does not upload, and so cannot tell which debts will be paid.
    EveryDebt,
    /// For the uploader: what its stores would keep, and what may yet become a debt.
    Wanted { by: &'a [Destination], under_way: &'a BTreeSet<String> },
}

impl Sparing<'_> {
    pub(crate) fn names(self, local: &Listing, cluster_id: &str, now: Timestamp) -> BTreeSet<String> {
        let name = |record: &Record| record.summary.name.clone();
        match self {
            Self::EveryDebt => local.records.iter().filter(|it| !it.owed_to.is_empty()).map(name).collect(),
            Self::Wanted { by, under_way } => {
                let owed = by.iter().flat_map(|to| owed_to(local, to, cluster_id, now));
                let wanted = owed.filter(|(_, wanted)| *wanted).map(|(record, _)| name(record));
                wanted.chain(under_way.iter().cloned()).collect()
            }
        }
    }
}

/// The records in `local` that `to` is owed, newest first, each with whether its retention would keep it.
pub(crate) fn owed_to<'a>(
    local: &'a Listing,
    to: &Destination,
    cluster_id: &str,
    now: Timestamp,
) -> Vec<(&'a Record, bool)> {
    let location = to.store.location();
    let is_owed =
        |record: &&Record| record.summary.cluster_id == cluster_id && record.owed_to.contains(&location);
    let (scheduled, manual): (Vec<_>, Vec<_>) =
        local.records.iter().filter(is_owed).partition(|record| record.summary.origin == Origin::Scheduled);
    let summaries = local.records.iter().map(|record| &record.summary);
    let history: Vec<_> =
        summaries.filter(|it| it.cluster_id == cluster_id && it.origin == Origin::Scheduled).collect();
    let waiting = Vec::from_iter(scheduled.iter().map(|record| &record.summary));
    let reasons = Safeguard::new(&history, &[], now).judge(&waiting, &to.retention, now);
    let kept = reasons.into_iter().map(|reasons| !reasons.is_empty());
    let mut all: Vec<_> =
        scheduled.into_iter().zip(kept).chain(manual.into_iter().map(|it| (it, true))).collect();
    all.sort_by_key(|(record, _)| std::cmp::Reverse(record.summary.created));
    all
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::sync::Arc;

    use keelson_format::Summary;

    use super::*;
    use crate::store::Directory;

    fn record(second: i64, creditors: &[&str]) -> Record {
        let summary = Summary {
            name: second.to_string(),
            created: Timestamp::from_second(second).unwrap(),
            origin: Origin::Scheduled,
            cluster_id: "ours".into(),
            ..Summary::default()
        };
        let owed_to = creditors.iter().map(|it| it.to_string()).collect();
        Record { format: 1, summary, size: 1, encrypted: false, owed_to }
    }

    #[test]
    fn only_the_uploader_lets_a_debt_go() {
        let mut to = Destination::new(Arc::new(Directory::new(Path::new("/shared"))));
        to.retention = "last=1".parse().unwrap();
        let location = to.store.location();
        let shared = [location.as_str()];
        let records = vec![record(1, &["gone"]), record(2, &shared), record(3, &shared), record(4, &[])];
        let local = Listing { records, ..Listing::default() };
        let now = Timestamp::from_second(100).unwrap();
        assert_eq!(Vec::from_iter(Sparing::EveryDebt.names(&local, "ours", now)), ["1", "2", "3"]);
        let (by, under_way) = ([to], BTreeSet::from(["4".to_owned()]));
        let sparing = Sparing::Wanted { by: &by, under_way: &under_way };
        assert_eq!(Vec::from_iter(sparing.names(&local, "ours", now)), ["3", "4"]);
    }
}
