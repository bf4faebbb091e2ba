//! Sorts what the stores hold into etcd's histories, and finds the way through each by revision. Pure.

use std::cmp::Reverse;

use jiff::Timestamp;
use keelson_format::changes::{Name, Place, Timeline, Window};
use keelson_format::{BUMP, Record, misdated};
use serde::Serialize;

/// A revision, and a time at which etcd had it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Mark {
    pub revision: i64,
    pub time: Timestamp,
}

impl std::fmt::Display for Mark {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "revision {} of {:.3}", self.revision, self.time)
    }
}

/// One store's copy of something.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Held<T> {
    /// The store's place among the stores.
    pub store: usize,
    pub item: T,
}

/// How far a lineage has been read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Position {
    pub revision: i64,
    /// A snapshot has been read, and every change since, so every object's state is known.
    pub is_whole: bool,
}

/// What to read next. A gap lies before it if it starts beyond the position.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) enum Leg {
    Snapshot(Box<Held<Record>>),
    /// Segments that follow each other, to be read up to the revision `through`.
    Changes {
        segments: Vec<Held<Name>>,
        through: i64,
    },
}

/// One history of etcd, from all stores together. A restore or a wipe starts the next.
#[derive(Debug, Clone, Default)]
pub(super) struct Lineage {
    windows: Vec<Window>,
    pub snapshots: Vec<Held<Record>>,
    pub segments: Vec<Held<Name>>,
}

/// One store's windows, and with them the changes beyond a missing segment, which can be read but not restored.
pub(super) fn windows(records: &[Record], segments: &[Name], cluster_id: &str) -> Vec<Window> {
    let (mut pending, mut all) = (Timeline::of_cluster(records, segments, cluster_id).windows, Vec::new());
    while let Some(window) = pending.pop() {
        if let Some((next, _)) = &window.stranded {
            let beyond = segments.iter().filter(|it| it.snapshot == next.snapshot && it.first >= next.first);
            pending.extend(Timeline::new(std::iter::empty(), beyond.cloned().collect()).windows);
        }
        all.push(window);
    }
    all
}

/// Oldest first.
pub(super) fn lineages(mut windows: Vec<Held<Window>>, now: Timestamp) -> Vec<Lineage> {
    let ends: Vec<_> = windows.iter().map(|held| (held.item.until, held.item.last_revision)).collect();
    let is_misdated = misdated::among(ends.into_iter(), now);
    let spans: Vec<_> = windows.iter().map(|held| (held.item.from, held.item.last_revision)).collect();
    let bases = windows.iter().flat_map(|held| &held.item.bases).map(|base| &base.summary);
    let followers: Vec<_> = bases.filter(|it| !it.follows.is_empty()).cloned().collect();
    let is_placed = |window: &Window| {
        let saw_fall = |base: &Record| base.summary.fell_from().is_some();
        let is_followed = |base: &Record| followers.iter().any(|later| later.found(&base.summary).is_some());
        window.bases.iter().any(|base| saw_fall(base) || is_followed(base))
    };
    // Unless a save has placed it, what a clock far ahead has dated goes before the first window that got further.
    let start = |window: &Window| match is_misdated((window.until, window.last_revision)) {
        true if !is_placed(window) => spans
            .iter()
            .filter(|(_, last)| *last > window.last_revision)
            .map(|(from, _)| Place::at(*from))
            .min(),
        _ => Some(window.place()),
    };
    windows.sort_by_cached_key(|held| (start(&held.item), held.item.first_revision, held.store));

    let mut lineages: Vec<Lineage> = Vec::new();
    for held in windows {
        let (count, window) = (lineages.len(), &held.item);
        let own = (0..count).rfind(|&place| {
            let lineage = &lineages[place];
            let is_alive = place + 1 == count || window.from <= lineage.end().time;
            lineage.shares_recording_with(window) || (is_alive && lineage.goes_on_in(window))
        });
        if own.is_none() {
            lineages.push(Lineage::default());
        }
        lineages[own.unwrap_or(count)].add(held);
    }
    lineages
}

impl Lineage {
    fn add(&mut self, Held { store, item: window }: Held<Window>) {
        let sound = window.bases.iter().filter(|record| !record.summary.corrupt);
        self.snapshots.extend(sound.map(|record| Held { store, item: record.clone() }));
        self.segments.extend(window.segments.iter().map(|name| Held { store, item: name.clone() }));
        self.windows.push(window);
    }

    fn shares_recording_with(&self, window: &Window) -> bool {
        window.history().is_some() && self.windows.iter().any(|own| own.history() == window.history())
    }

    fn goes_on_in(&self, window: &Window) -> bool {
        let (start, end) = (window.first_revision, self.end());
        let reached = self.windows.iter().map(|own| own.reached_by(window.from)).max().unwrap_or(0);
        // Clocks differ, so another host's window, or a snapshot taken by hand, may seem to start a little behind.
        let is_concurrent = window.from <= end.time
            || (window.segments.is_empty() && window.from.duration_since(end.time) <= misdated::SKEW);
        let slack = if is_concurrent { reached / 10 } else { 0 };
        self.windows.iter().all(|own| own.is_on_etcd_of(window) && !window.is_seen_to_fall_from(own))
            && start >= reached - slack
            && start.saturating_sub(end.revision) < BUMP / 2
    }

    pub fn end(&self) -> Mark {
        let ends =
            self.windows.iter().map(|window| Mark { revision: window.last_revision, time: window.until });
        ends.max_by_key(|end| (end.revision, end.time)).unwrap_or_default()
    }

    /// The same revision, at the last time at which etcd is known to have had it.
    pub fn last_seen(&self, mark: Mark) -> Mark {
        let ending = self.windows.iter().filter(|window| window.last_revision == mark.revision);
        Mark { time: ending.map(|window| window.until).fold(mark.time, Timestamp::max), ..mark }
    }

    pub fn has_snapshot(&self, name: &str) -> bool {
        self.windows.iter().flat_map(|window| &window.bases).any(|record| record.summary.name == name)
    }

    /// The newest snapshot from which one store's changes lead to `revision`.
    pub fn base_for(&self, revision: i64) -> Option<&str> {
        let reaching = self.windows.iter().filter(|window| revision <= window.last_revision);
        let bases = reaching.flat_map(|window| &window.bases).map(|record| &record.summary);
        let usable = bases.filter(|summary| summary.revision <= revision && !summary.corrupt);
        usable.max_by_key(|summary| summary.revision).map(|summary| summary.name.as_str())
    }

    /// A snapshot is read only where changes do not lead to it from another, so an unbroken log costs one.
    pub fn next_leg(&self, at: Position) -> Option<Leg> {
        let lowest = if at.is_whole { at.revision.saturating_add(1) } else { at.revision };
        let ahead = self.snapshots.iter().filter(|held| held.item.summary.revision >= lowest);
        let snapshot = ahead.min_by_key(|held| (held.item.summary.revision, held.store));
        let snapshot_at = snapshot.map_or(i64::MAX, |held| held.item.summary.revision);

        let mut unread: Vec<_> = self.segments.iter().collect();
        unread.retain(|held| held.item.first <= held.item.last && held.item.last > at.revision);
        unread.sort_by_key(|held| held.item.first);
        let start = unread.first().map_or(i64::MAX, |held| at.revision.max(held.item.first - 1));
        if snapshot_at <= start {
            return snapshot.map(|held| Leg::Snapshot(Box::new(held.clone())));
        }

        let stop = if at.is_whole && start == at.revision { i64::MAX } else { snapshot_at };
        let (mut unread, mut segments, mut reached) = (unread.into_iter().peekable(), Vec::new(), start);
        while reached < stop {
            let adjoining = std::iter::from_fn(|| unread.next_if(|held| held.item.first <= reached + 1));
            let longest = adjoining.max_by_key(|held| (held.item.last, Reverse(held.store)));
            let Some(next) = longest.filter(|held| held.item.last > reached) else { break };
            reached = next.item.last;
            segments.push(next.clone());
        }
        Some(Leg::Changes { segments, through: reached.min(stop) })
    }

    /// The last snapshot that a reading of all of it would open.
    pub fn last_start(&self) -> Position {
        let (mut at, mut start) = (Position::default(), Position::default());
        while let Some(leg) = self.next_leg(at) {
            at = match leg {
                Leg::Snapshot(held) => {
                    start.revision = held.item.summary.revision;
                    Position { revision: start.revision, is_whole: true }
                }
                Leg::Changes { segments, through } => {
                    let follows = segments.first().is_some_and(|held| held.item.first <= at.revision + 1);
                    Position { revision: through, is_whole: at.is_whole && follows }
                }
            };
        }
        start
    }
}

#[cfg(test)]
mod tests {
    use keelson_format::changes::Predecessor;
    use keelson_format::{Origin, Summary};

    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn snapshot(name: &str, revision: i64, second: i64) -> Record {
        let (name, origin, created) = (name.to_owned(), Origin::Scheduled, at(second));
        let summary = Summary { name, origin, created, revision, ..Summary::default() };
        Record { format: 1, summary, size: 0, encrypted: false, owed_to: Vec::new() }
    }

    /// Revision N happens at second N.
    fn segment(snapshot: &str, first: i64, last: i64) -> Name {
        let (snapshot, history) = (snapshot.to_owned(), snapshot.to_owned());
        Name { snapshot, first, last, from: first * 1000, until: last * 1000, history, ..Name::default() }
    }

    fn of(stores: &[(Vec<Record>, Vec<Name>)]) -> Vec<Lineage> {
        let held = stores.iter().enumerate().flat_map(|(store, (records, segments))| {
            windows(records, segments, "").into_iter().map(move |item| Held { store, item })
        });
        lineages(held.collect(), at(10_000))
    }

    fn leg(lineage: &Lineage, revision: i64, is_whole: bool) -> String {
        match lineage.next_leg(Position { revision, is_whole }) {
            Some(Leg::Snapshot(held)) => held.item.summary.name.clone(),
            Some(Leg::Changes { segments, through }) => {
                let firsts: Vec<_> = segments.iter().map(|held| held.item.first).collect();
                format!("{firsts:?} to {through}")
            }
            None => "end".to_owned(),
        }
    }

    #[test]
    fn one_store_fills_the_gap_of_another() {
        let holed = (vec![snapshot("a", 10, 10)], vec![segment("a", 11, 20), segment("a", 31, 40)]);
        let other = (vec![snapshot("b", 18, 18)], vec![segment("b", 19, 33)]);
        let [lineage] = <[Lineage; 1]>::try_from(of(&[holed, other])).unwrap();
        assert_eq!(leg(&lineage, 0, false), "a");
        assert_eq!(leg(&lineage, 10, true), "[11, 19, 31] to 40");
        assert_eq!(leg(&lineage, 40, true), "end");
        assert_eq!((lineage.base_for(30), lineage.base_for(35)), (Some("b"), None));
    }

    #[test]
    fn after_a_gap_the_changes_are_read_up_to_the_next_snapshot_and_then_that() {
        let records = vec![snapshot("a", 10, 10), snapshot("b", 35, 35)];
        let chains = vec![segment("a", 11, 20), segment("a", 31, 40), segment("b", 36, 50)];
        let [lineage] = <[Lineage; 1]>::try_from(of(&[(records, chains)])).unwrap();
        assert_eq!(leg(&lineage, 10, true), "[11] to 20");
        assert_eq!(leg(&lineage, 20, true), "[31] to 35");
        assert_eq!(leg(&lineage, 35, false), "b");
        assert_eq!(leg(&lineage, 35, true), "[36] to 50");
        assert_eq!(lineage.last_start(), Position { revision: 35, is_whole: false });
    }

    #[test]
    fn a_wipe_under_a_slow_clock_comes_after_what_its_save_found() {
        let (old, mut wiped) = (snapshot("a", 90, 5000), snapshot("b", 2, 20));
        wiped.summary.follows = vec![Predecessor { name: "a".into(), created: at(5000), reached: 90 }];
        let ends: Vec<_> = of(&[(vec![wiped, old], Vec::new())]).iter().map(|it| it.end().revision).collect();
        assert_eq!(ends, [90, 2]);
    }

    #[test]
    fn a_wipe_or_a_restore_starts_a_lineage_and_a_fast_clock_does_not() {
        let ends = |records: Vec<Record>| -> Vec<i64> {
            of(&[(records, Vec::new())]).iter().map(|lineage| lineage.end().revision).collect()
        };
        let (old, wiped, restored) =
            (snapshot("a", 90, 10), snapshot("b", 2, 20), snapshot("c", BUMP + 90, 30));
        assert_eq!(ends(vec![old.clone(), wiped, restored]), [90, 2, BUMP + 90]);
        assert_eq!(ends(vec![old, snapshot("d", 900, 30), snapshot("ahead", 200, 99_000)]), [900]);
    }
}
