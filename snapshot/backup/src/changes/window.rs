//! What a store's listing says can be restored. Pure, but for [`Timeline::of`].

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelson_core::Finding;
use serde::Serialize;

use super::{FOLDER, Name};
use crate::store::Store;
use crate::{Origin, Record};

/// A break in watching that is shorter than this is within what a restore by time promises anyway.
const BLINK_MS: i64 = 5000;

/// A span within which every revision can be restored.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Window {
    pub from: Timestamp,
    pub until: Timestamp,
    pub first_revision: i64,
    pub last_revision: i64,
    /// Spans whose changes were read only afterwards. They can be restored by revision, but have no times.
    pub untimed: Vec<(Timestamp, Timestamp)>,
    /// Oldest first.
    #[serde(skip)]
    pub(crate) bases: Vec<Record>,
    #[serde(skip)]
    pub(crate) segments: Vec<Name>,
    /// The next segment and the last, if one is missing after this window's end.
    #[serde(skip)]
    pub(crate) stranded: Option<(Name, Name)>,
    #[serde(skip)]
    tip: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Gap {
    pub from: Timestamp,
    pub until: Timestamp,
    pub reason: String,
}

/// One cluster's windows in one store, oldest first. A snapshot without changes is a window of one moment.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Timeline {
    pub(crate) windows: Vec<Window>,
}

impl Timeline {
    /// `records` are the store's own, oldest first.
    pub async fn of(store: &dyn Store, records: &[Record], cluster_id: &str) -> Result<Self, Finding> {
        let own = records.iter().filter(|record| record.summary.cluster_id == cluster_id);
        Ok(Self::new(own, super::list(store, FOLDER).await?))
    }

    pub(crate) fn new<'a>(records: impl IntoIterator<Item = &'a Record>, segments: Vec<Name>) -> Self {
        let mut chains: BTreeMap<String, Vec<Name>> = BTreeMap::new();
        for segment in segments {
            chains.entry(segment.snapshot.clone()).or_default().push(segment);
        }
        let (scheduled, manual): (Vec<_>, Vec<_>) =
            records.into_iter().partition(|record| record.summary.origin == Origin::Scheduled);
        let mut windows: Vec<Window> = Vec::new();
        for record in scheduled {
            let next = Window::of(record, chains.remove(&record.summary.name).unwrap_or_default());
            match windows.last_mut() {
                Some(window) if window.leads_into(&next) => window.join(next),
                _ => windows.push(next),
            }
        }
        for record in manual {
            match windows.iter_mut().find(|window| window.surrounds(record)) {
                Some(window) => window.bases.push(record.clone()),
                None => windows.push(Window::of(record, Vec::new())),
            }
        }
        windows.iter_mut().for_each(|window| window.bases.sort_by_key(|record| record.summary.created));
        windows.sort_by_key(|window| window.from);
        Self { windows }
    }

    /// Those in which changes were recorded.
    pub fn windows(&self) -> impl Iterator<Item = &Window> {
        self.windows.iter().filter(|window| !window.segments.is_empty() || window.stranded.is_some())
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
                    if next.etcd_cluster_id() != window.etcd_cluster_id()
                        || next.first_revision < window.last_revision =>
                {
                    "etcd was restored, and a new history starts".to_owned()
                }
                _ => "changes were not recorded, or went with their snapshot".to_owned(),
            };
            Some(Gap { from: window.until, until, reason })
        };
        windows.iter().enumerate().filter_map(gap).collect()
    }

    /// The highest revision that any client of any history here can have seen.
    pub(crate) fn highest_revision(&self) -> i64 {
        self.windows.iter().map(|window| window.known_end().1).max().unwrap_or(0)
    }
}

impl Window {
    /// A snapshot and its chain. Segments overlap after a merge or a takeover, and the longest wins.
    pub(crate) fn of(record: &Record, mut chain: Vec<Name>) -> Self {
        let summary = &record.summary;
        let mut window = Self {
            from: summary.created,
            until: summary.created,
            first_revision: summary.revision,
            last_revision: summary.revision,
            untimed: Vec::new(),
            bases: vec![record.clone()],
            segments: Vec::new(),
            stranded: None,
            tip: summary.tip.clone(),
        };
        chain.sort_by_key(|name| (name.first, name.first <= name.last, -name.last, name.until));
        for name in &chain {
            if name.first > window.last_revision + 1 {
                window.stranded =
                    chain.iter().max_by_key(|name| name.last).map(|last| (name.clone(), last.clone()));
                break;
            }
            if name.last > window.last_revision || name.first == window.last_revision + 1 {
                window.extend(name);
            }
        }
        window
    }

    fn extend(&mut self, name: &Name) {
        if name.late && name.until - self.until.as_millisecond() > BLINK_MS {
            self.untimed.push((self.until, moment(name.until)));
        }
        (self.last_revision, self.tip) = (name.last, name.tip.clone());
        self.until = self.until.max(moment(name.until));
        self.segments.push(name.clone());
    }

    fn leads_into(&self, next: &Window) -> bool {
        let histories = self.history().zip(next.history());
        let meets = self.last_revision == next.first_revision && self.tip == next.bases[0].summary.tip;
        let overlaps = self.last_revision > next.first_revision
            && histories.is_some_and(|(ours, theirs)| ours == theirs);
        // Uploaded after an outage, when a later snapshot had taken the chain over.
        let is_inside = next.segments.is_empty() && self.stranded.is_none() && self.surrounds(&next.bases[0]);
        self.etcd_cluster_id() == next.etcd_cluster_id() && (meets || overlaps || is_inside)
    }

    fn join(&mut self, next: Window) {
        self.until = self.until.max(next.from);
        for name in &next.segments {
            if name.last > self.last_revision || name.first == self.last_revision + 1 {
                self.extend(name);
            }
        }
        self.bases.extend(next.bases);
        self.stranded = next.stranded.filter(|(first, _)| first.first > self.last_revision + 1);
    }

    /// Whether a snapshot with no chain seems to be of this history. A replay checks it.
    fn surrounds(&self, record: &Record) -> bool {
        let summary = &record.summary;
        (self.from..=self.until).contains(&summary.created)
            && (self.first_revision..=self.last_revision).contains(&summary.revision)
            && summary.etcd_cluster_id == self.etcd_cluster_id()
    }

    pub(crate) fn etcd_cluster_id(&self) -> &str {
        &self.bases[0].summary.etcd_cluster_id
    }

    pub(crate) fn history(&self) -> Option<&str> {
        self.segments.last().map(|name| name.history.as_str())
    }

    pub(crate) fn tip(&self) -> Option<String> {
        self.tip.clone()
    }

    /// The time and revision of the last change that was recorded, whether or not it can be reached.
    pub(crate) fn known_end(&self) -> (Timestamp, i64) {
        self.stranded
            .as_ref()
            .map_or((self.until, self.last_revision), |(_, last)| (moment(last.until), last.last))
    }

    pub(crate) fn missing(&self) -> Option<String> {
        let (next, _) = self.stranded.as_ref()?;
        Some(format!("a segment is missing: revisions {} to {}", self.last_revision + 1, next.first - 1))
    }
}

pub(crate) fn moment(unix_ms: i64) -> Timestamp {
    Timestamp::from_millisecond(unix_ms).unwrap_or(Timestamp::MAX)
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::Summary;

    /// In these, revision N happens at second N, unless a time is given.
    pub fn snapshot(name: &str, revision: i64, second: i64) -> Record {
        let summary = Summary {
            name: name.into(),
            origin: if name == "manual" { Origin::Manual } else { Origin::Scheduled },
            created: moment(second * 1000),
            revision,
            tip: Some(format!("{name}{revision}")),
            ..Summary::default()
        };
        Record { format: 1, summary, size: 0, encrypted: false, owed_to: Vec::new() }
    }

    pub fn segment(snapshot: &str, first: i64, last: i64, history: &str) -> Name {
        let (snapshot, history) = (snapshot.to_owned(), history.to_owned());
        Name { snapshot, first, last, from: first * 1000, until: last * 1000, history, ..Name::default() }
    }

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
    fn a_restore_that_reuses_revisions_starts_another_window() {
        let records = [snapshot("a", 10, 10), snapshot("b", 15, 40)];
        let timeline =
            Timeline::new(&records, vec![segment("a", 11, 30, "old"), segment("b", 16, 50, "new")]);
        assert_eq!(spans(&timeline), [(10, 30), (15, 50)]);
        assert!(timeline.gaps()[0].reason.contains("restored"));
    }

    #[test]
    fn a_missing_segment_and_an_unwatched_span_are_shown() {
        let late = Name { late: true, ..segment("a", 13, 25, "h") };
        let timeline = Timeline::new(
            &[snapshot("a", 10, 10)],
            vec![segment("a", 11, 12, "h"), late, segment("a", 31, 40, "h")],
        );
        assert_eq!((spans(&timeline), timeline.highest_revision()), (vec![(10, 25)], 40));
        assert_eq!(timeline.windows[0].untimed, [(moment(12_000), moment(25_000))]);
        assert_eq!(timeline.gaps()[0].reason, "a segment is missing: revisions 26 to 30");
    }
}
