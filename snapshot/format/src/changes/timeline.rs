//! Joins the snapshots and chains of a store's listing into windows. Pure.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::window::moment;
use super::{Name, Stored, Window};
use crate::{BUMP, Origin, Record, naming, tip};

/// How far a snapshot's date may lie behind the log's time for the next revision.
const IN_STEP: SignedDuration = SignedDuration::from_secs(5);

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Gap {
    pub from: Timestamp,
    pub until: Timestamp,
    pub reason: String,
}

/// One cluster's windows in one store, oldest first. A snapshot without changes is a window of one moment.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Timeline {
    pub windows: Vec<Window>,
}

impl Timeline {
    /// `records` are the store's own, oldest first.
    pub fn of_cluster(records: &[Record], segments: &[Name], cluster_id: &str) -> Self {
        let own = records.iter().filter(|record| record.summary.cluster_id == cluster_id);
        let is_own = |name: &&Name| !naming::is_another_clusters(&name.snapshot, cluster_id);
        Self::new(own, segments.iter().filter(is_own).cloned().collect())
    }

    pub fn new<'a>(records: impl IntoIterator<Item = &'a Record>, segments: Vec<Name>) -> Self {
        let mut chains: BTreeMap<String, Vec<Name>> = BTreeMap::new();
        for segment in segments {
            chains.entry(segment.snapshot.clone()).or_default().push(segment);
        }
        let (scheduled, manual): (Vec<_>, Vec<_>) =
            records.into_iter().partition(|record| record.summary.origin == Origin::Scheduled);
        let mut with_base: Vec<_> = (scheduled.into_iter())
            .map(|record| Window::of(record, chains.remove(&record.summary.name).unwrap_or_default()))
            .collect();
        order_by_revision(&mut with_base);
        let mut orphans: Vec<_> = chains.into_values().filter_map(Window::of_orphan).collect();
        orphans.sort_by_key(|orphan| (orphan.first_revision, orphan.from));

        let mut windows: Vec<Window> = Vec::new();
        let mut with_base = with_base.into_iter().peekable();
        while let Some(next) = with_base.next() {
            match windows.last_mut() {
                Some(window) if window.leads_into(&next) => window.join(next),
                _ => windows.push(next),
            }
            if let Some(window) = windows.last_mut() {
                window.adopt(&mut orphans, with_base.peek().map(|next| next.from));
            }
        }
        for record in manual {
            let created = record.summary.created;
            let belongs = |window: &&mut Window| {
                window.surrounds(record) || window.ends_with(record) || window.has_misdated(record)
            };
            // Its date may be from a fast clock, and is not taken for the log's.
            if let Some(window) = windows.iter_mut().find(|window| window.went_on_through(record)) {
                window.bases.push(record.clone());
                continue;
            }
            match windows.iter_mut().find(belongs) {
                Some(window) => {
                    window.until = window.until.max(created);
                    window.bases.push(record.clone());
                }
                None => windows.push(Window::of(record, Vec::new())),
            }
        }
        windows.extend(orphans);
        for window in &mut windows {
            window.bases.sort_by_key(|record| (record.summary.revision, record.summary.created));
        }
        windows.sort_by_key(|window| window.from);
        Self { windows }
    }

    /// As if one store held all that these do.
    pub(crate) fn joined(timelines: &[Timeline]) -> Self {
        let windows = || timelines.iter().flat_map(|timeline| &timeline.windows);
        let mut records: Vec<&Record> = windows().flat_map(|window| &window.bases).collect();
        records.sort_by_key(|record| (record.summary.created, record.summary.revision, &record.summary.name));
        records.dedup_by_key(|record| &record.summary.name);
        Self::new(records, windows().flat_map(Window::all_segments).cloned().collect())
    }

    /// What the next save comes after.
    pub fn stored(&self) -> Vec<Stored> {
        let of =
            |window: &Window| Stored::of(window.bases.iter().map(|base| &base.summary), window.known_end());
        self.windows.iter().map(of).collect()
    }

    /// Those in which changes were recorded.
    pub fn windows(&self) -> impl Iterator<Item = &Window> {
        (self.windows.iter())
            .filter(|window| !window.bases.is_empty())
            .filter(|window| !window.segments.is_empty() || window.stranded.is_some())
    }

    pub fn gaps(&self) -> Vec<Gap> {
        let windows: Vec<_> = self.windows().collect();
        let gap = |(place, window): (usize, &&Window)| {
            let next = windows.get(place + 1);
            let until = next
                .map(|next| next.from)
                .or(window.stranded.as_ref().map(|(_, last)| moment(last.until)))?;
            let reason = match (window.missing(), next) {
                (Some(missing), _) => missing,
                (_, Some(next))
                    if !next.is_on_etcd_of(window)
                        || next.first_revision.saturating_sub(window.last_revision) >= BUMP / 2 =>
                {
                    "etcd was restored, and a new history starts".to_owned()
                }
                (_, Some(next)) if next.first_revision < window.last_revision => {
                    "etcd was restored or came back empty, and a new history starts".to_owned()
                }
                _ => "changes were not recorded, or went with their snapshot".to_owned(),
            };
            // Two hosts' clocks may have dated its ends.
            Some(Gap { from: window.until, until: until.max(window.until), reason })
        };
        windows.iter().enumerate().filter_map(gap).collect()
    }
}

impl Window {
    fn leads_into(&self, next: &Window) -> bool {
        let histories = self.history().zip(next.history());
        // A sidecar that writes format 2 names a new history only where it could not prove the old one.
        let is_renamed = next.bases[0].format > 1 && histories.is_some_and(|(ours, theirs)| ours != theirs);
        let meets = !is_renamed
            && self.last_revision == next.first_revision
            && tip::may_agree(self.tip.as_deref(), next.bases[0].summary.tip.as_deref());
        // After a clock was set back, `next` may be the older one, and this log does not lead on from its snapshot.
        let overlaps = (self.first_revision..self.last_revision).contains(&next.first_revision)
            && histories.is_some_and(|(ours, theirs)| ours == theirs);
        // Uploaded after an outage, when a later snapshot had taken the chain over.
        let is_inside = next.segments.is_empty() && self.stranded.is_none() && self.surrounds(&next.bases[0]);
        self.is_on_etcd_of(next)
            && (meets || overlaps || is_inside || (!is_renamed && self.ran_alongside(next)))
    }

    /// A sidecar of format 1 that takes over at a snapshot without a chain may give the history a new name. It is still one
    /// history if this log was being kept, at the snapshot's revision, when the snapshot was taken.
    fn ran_alongside(&self, next: &Window) -> bool {
        let Some(base) = next.bases.first().filter(|base| self.surrounds(base)) else { return false };
        let summary = &base.summary;
        let was_past_it = self.segments.iter().any(|name| {
            name.last > summary.revision && summary.created.duration_since(moment(name.until)) > IN_STEP
        });
        let theirs = next.segments.iter().map(|name| (name.last, &name.tip));
        let theirs: BTreeMap<_, _> = theirs.chain([(summary.revision, &summary.tip)]).collect();
        let differs = |name: &Name| match (&name.tip, theirs.get(&name.last)) {
            (Some(ours), Some(Some(theirs))) => !tip::may_agree(Some(ours.as_str()), Some(theirs.as_str())),
            _ => false,
        };
        self.last_revision > next.first_revision && !was_past_it && !self.segments.iter().any(differs)
    }

    fn join(&mut self, next: Window) {
        self.until = self.until.max(next.from);
        self.continue_with(next);
    }

    /// Takes the orphans, sorted by revision, that go on from its end. A replay checks each link by its hash.
    fn adopt(&mut self, orphans: &mut Vec<Window>, next_snapshot: Option<Timestamp>) {
        for orphan in std::mem::take(orphans) {
            let is_unbroken = self.has_history_of(&orphan);
            // A chain without segments has no history to share.
            let meets = orphan.first_revision == self.last_revision
                && orphan.from >= self.from
                && next_snapshot.is_none_or(|next| orphan.from <= next);
            if meets
                || (is_unbroken && orphan.first_revision <= self.last_revision && orphan.until >= self.from)
            {
                self.continue_with(orphan);
            } else {
                orphans.push(orphan);
            }
        }
    }

    /// Whether a later snapshot shows that nothing has changed since the last segment.
    fn ends_with(&self, record: &Record) -> bool {
        let summary = &record.summary;
        !self.segments.is_empty()
            && summary.created > self.until
            && summary.revision == self.last_revision
            && summary.tip.is_some()
            && summary.tip == self.tip
            && self.etcd_cluster_id.as_ref() == Some(&summary.etcd_cluster_id)
    }

    /// Whether the snapshot's save found the log behind it, and the log has passed it since.
    fn went_on_through(&self, record: &Record) -> bool {
        let summary = &record.summary;
        self.found_by(summary).is_some_and(|reached| reached <= summary.revision)
            && summary.revision < self.last_revision
            && self.etcd_cluster_id.as_ref() == Some(&summary.etcd_cluster_id)
    }

    /// Whether the log holds the snapshot's last write, though the snapshot is dated before the log began.
    fn has_misdated(&self, record: &Record) -> bool {
        let summary = &record.summary;
        let ends_there = |name: &Name| name.last == summary.revision && name.tip == summary.tip;
        summary.created < self.from
            && summary.revision > self.first_revision
            && summary.tip.is_some()
            && self.etcd_cluster_id.as_ref() == Some(&summary.etcd_cluster_id)
            && self.segments.iter().any(ends_there)
    }
}

/// Takes one snapshot's window each, by date. Those of one history take each other's places by revision, since a
/// clock may have been set back between them.
fn order_by_revision(windows: &mut [Window]) {
    let ends: BTreeMap<_, _> = (windows.iter().flat_map(|window| &window.segments))
        .filter_map(|name| Some(((name.last, name.tip.as_deref()?), name.history.as_str())))
        .collect();
    let mut places: BTreeMap<String, Vec<usize>> = BTreeMap::new();
    let mut lowest_later: BTreeMap<&str, i64> = BTreeMap::new();
    for (place, window) in windows.iter().enumerate().rev() {
        // A snapshot without a chain is known only by its last write, which an emptied etcd may repeat. So that
        // can move it later, but never earlier.
        let by_tip = window.tip.as_deref().and_then(|tip| ends.get(&(window.first_revision, tip)).copied());
        let is_overtaken =
            |history: &&str| lowest_later.get(history).is_some_and(|it| *it < window.first_revision);
        let Some(history) = window.history().or(by_tip.filter(is_overtaken)) else { continue };
        let lowest = lowest_later.entry(history).or_insert(i64::MAX);
        *lowest = window.first_revision.min(*lowest);
        places.entry(history.to_owned()).or_default().push(place);
    }
    for mut places in places.into_values() {
        places.reverse();
        let mut own: Vec<Window> = places.iter().map(|place| windows[*place].clone()).collect();
        own.sort_by_key(|window| window.first_revision);
        places.into_iter().zip(own).for_each(|(place, window)| windows[place] = window);
    }
}

#[cfg(test)]
mod tests {
    use super::super::samples::{segment, snapshot};
    use super::*;

    fn spans(timeline: &Timeline) -> Vec<(i64, i64)> {
        timeline.windows().map(|window| (window.first_revision, window.last_revision)).collect()
    }

    #[test]
    fn chains_of_one_history_make_one_window_despite_overlaps() {
        let records = [snapshot("a", 10, 10), snapshot("manual", 15, 15), snapshot("b", 20, 20)];
        let chain = [("a", 11, 12), ("a", 11, 18), ("a", 13, 18), ("a", 17, 22), ("b", 21, 30)];
        let timeline =
            Timeline::new(&records, chain.map(|(base, first, last)| segment(base, first, last, "h")).into());
        assert_eq!((spans(&timeline), timeline.gaps()), (vec![(10, 30)], vec![]));
        assert_eq!((timeline.windows[0].segments.len(), timeline.windows[0].bases.len()), (3, 3));
    }

    #[test]
    fn a_snapshot_that_never_got_a_chain_does_not_split_its_window() {
        let records = [snapshot("a", 10, 10), snapshot("b", 20, 20), snapshot("c", 30, 30)];
        let timeline = Timeline::new(&records, vec![segment("a", 11, 32, "h"), segment("c", 31, 40, "h")]);
        assert_eq!((spans(&timeline), timeline.gaps()), (vec![(10, 40)], vec![]));
    }

    #[test]
    fn snapshots_of_one_history_are_ordered_by_revision_whatever_their_dates() {
        let records = [snapshot("b", 15, 5), snapshot("a", 1, 10)];
        let timeline = Timeline::new(&records, vec![segment("a", 2, 16, "h"), segment("b", 16, 16, "h")]);
        assert_eq!(spans(&timeline), [(1, 16)]);
    }

    #[test]
    fn a_chain_that_lost_its_first_segment_goes_on_where_the_one_before_has_those_changes() {
        let records = [snapshot("a", 1, 1), snapshot("b", 13, 13)];
        let timeline = Timeline::new(&records, vec![segment("a", 2, 14, "h"), segment("b", 15, 19, "h")]);
        assert_eq!((spans(&timeline), timeline.gaps()), (vec![(1, 19)], vec![]));
    }

    #[test]
    fn a_restore_that_reuses_revisions_starts_another_window() {
        let records = [snapshot("a", 10, 10), snapshot("b", 15, 40)];
        let timeline =
            Timeline::new(&records, vec![segment("a", 11, 30, "old"), segment("b", 16, 50, "new")]);
        assert_eq!(spans(&timeline), [(10, 30), (15, 50)]);
        assert!(timeline.gaps()[0].reason.contains("restored"));
    }

    #[test]
    fn a_chain_without_its_snapshot_joins_the_window_that_it_goes_on_from() {
        let records = [snapshot("a", 10, 10)];
        let with = |chain: Vec<Name>| spans(&Timeline::new(&records, chain));
        let own = || segment("a", 11, 22, "h");
        assert_eq!(with(vec![own(), segment("b", 21, 30, "h"), segment("c", 31, 40, "h")]), [(10, 40)]);
        assert_eq!(with(vec![segment("b", 11, 30, "h")]), [(10, 30)]);
        assert_eq!(with(vec![own(), segment("b", 21, 30, "other")]), [(10, 22)]);
        assert_eq!(with(vec![own(), segment("b", 25, 30, "h")]), [(10, 22)]);
    }

    #[test]
    fn a_missing_segment_and_an_unwatched_span_are_shown() {
        let late = Name { late: true, ..segment("a", 13, 25, "h") };
        let timeline = Timeline::new(
            &[snapshot("a", 10, 10)],
            vec![segment("a", 11, 12, "h"), late, segment("a", 31, 40, "h")],
        );
        assert_eq!((spans(&timeline), timeline.windows[0].known_end().revision), (vec![(10, 25)], 40));
        assert_eq!(timeline.windows[0].untimed, [(moment(12_000), moment(25_000))]);
        assert_eq!(timeline.gaps()[0].reason, "a segment is missing: revisions 26 to 30");
    }

    #[test]
    fn a_takeover_that_renames_the_history_is_no_restore() {
        let records = [snapshot("a", 10, 10), snapshot("b", 20, 20)];
        let ending = |base, first, tip: &str, history| Name {
            tip: Some(tip.into()),
            ..segment(base, first, 22, history)
        };
        let with = |tip| {
            let chains =
                vec![ending("a", 11, "0a", "h"), ending("b", 21, tip, "i"), segment("b", 23, 30, "i")];
            Timeline::new(&records, chains)
        };
        assert_eq!((spans(&with("0a")), with("0a").gaps()), (vec![(10, 30)], vec![]));
        let gap = with("0b").gaps().remove(0);
        assert!(gap.reason.contains("restored") && gap.from <= gap.until, "{gap:?}");

        // By the snapshot's date, the log had long been beyond its revision.
        let records = [snapshot("a", 10, 10), snapshot("b", 12, 25)];
        let chains = vec![segment("a", 11, 15, "h"), segment("a", 16, 30, "h"), segment("b", 13, 40, "i")];
        assert_eq!(spans(&Timeline::new(&records, chains)), [(10, 30), (12, 40)]);
    }
}
