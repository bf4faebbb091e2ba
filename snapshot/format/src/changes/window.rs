//! A span that can be restored, found by following segments from a snapshot. Pure.

use jiff::Timestamp;
use serde::Serialize;

use super::Name;
use crate::Record;

/// A span within which every revision can be restored.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Window {
    pub from: Timestamp,
    pub until: Timestamp,
    pub first_revision: i64,
    pub last_revision: i64,
    /// Spans whose changes were read only afterwards. They can be restored by revision, but have no times.
    pub untimed: Vec<(Timestamp, Timestamp)>,
    /// By revision. Changes whose snapshot is lost, and that follow from no other, have none.
    #[serde(skip)]
    pub bases: Vec<Record>,
    #[serde(skip)]
    pub segments: Vec<Name>,
    /// The next segment and the last, if one is missing after this window's end.
    #[serde(skip)]
    pub stranded: Option<(Name, Name)>,
    /// All segments after the missing one. Another snapshot's chain may close the gap.
    #[serde(skip)]
    cut_off: Vec<Name>,
    /// Times beyond this one are known to be wrong.
    #[serde(skip)]
    pub(crate) horizon: Timestamp,
    #[serde(skip)]
    pub(super) tip: Option<String>,
    /// Only a snapshot's record tells it.
    #[serde(skip)]
    pub(super) etcd_cluster_id: Option<String>,
}

/// etcd had reached this revision by this time, as some host's clock had it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sighting {
    pub time: Timestamp,
    pub revision: i64,
}

impl Window {
    /// A snapshot and its chain.
    pub fn of(record: &Record, chain: Vec<Name>) -> Self {
        let summary = &record.summary;
        let start = Self {
            bases: vec![record.clone()],
            tip: summary.tip.clone(),
            etcd_cluster_id: Some(summary.etcd_cluster_id.clone()),
            ..Self::at(summary.created, summary.revision)
        };
        start.with(chain)
    }

    /// A chain whose snapshot has no usable record.
    pub(super) fn of_orphan(chain: Vec<Name>) -> Option<Self> {
        let first = chain.iter().min_by_key(|name| (name.first, name.from))?;
        let start = Self::at(moment(first.from), first.first - 1);
        Some(start.with(chain))
    }

    /// One moment, and nothing to restore it from.
    pub(crate) fn at(time: Timestamp, revision: i64) -> Self {
        Self {
            from: time,
            until: time,
            first_revision: revision,
            last_revision: revision,
            untimed: Vec::new(),
            bases: Vec::new(),
            segments: Vec::new(),
            stranded: None,
            cut_off: Vec::new(),
            horizon: Timestamp::MAX,
            tip: None,
            etcd_cluster_id: None,
        }
    }

    fn with(mut self, chain: Vec<Name>) -> Self {
        self.follow(chain);
        self
    }

    /// Segments overlap after a merge or a takeover, and the longest wins.
    fn follow(&mut self, mut chain: Vec<Name>) {
        chain.sort_by_key(|name| (name.first, name.first <= name.last, -name.last, name.until));
        let mut chain = chain.into_iter().peekable();
        while let Some(name) = chain.next_if(|name| name.first <= self.last_revision + 1) {
            if name.last > self.last_revision || name.first == self.last_revision + 1 {
                self.extend(&name);
            }
        }
        self.cut_off = chain.collect();
        let last = self.cut_off.iter().max_by_key(|name| name.last);
        self.stranded = self.cut_off.first().cloned().zip(last.cloned());
    }

    fn extend(&mut self, name: &Name) {
        if name.late && moment(name.until) > self.until {
            match self.untimed.last_mut() {
                // A long catch-up takes several segments.
                Some((_, until)) if *until == self.until => *until = moment(name.until),
                _ => self.untimed.push((self.until, moment(name.until))),
            }
        }
        (self.last_revision, self.tip) = (name.last, name.tip.clone());
        self.until = self.until.max(moment(name.until));
        self.segments.push(name.clone());
    }

    pub(super) fn continue_with(&mut self, next: Window) {
        for name in &next.segments {
            if name.last > self.last_revision || name.first == self.last_revision + 1 {
                self.extend(name);
            }
        }
        self.bases.extend(next.bases);
        let cut_off = [std::mem::take(&mut self.cut_off), next.cut_off].concat();
        self.follow(cut_off);
    }

    /// Whether a snapshot with no chain seems to be of this history. A replay checks it.
    pub(crate) fn surrounds(&self, record: &Record) -> bool {
        let summary = &record.summary;
        (self.from..=self.until).contains(&summary.created)
            && (self.first_revision..=self.last_revision).contains(&summary.revision)
            && self.etcd_cluster_id.as_ref().is_none_or(|id| *id == summary.etcd_cluster_id)
    }

    /// Whether a sidecar proved both to be one history.
    pub(crate) fn has_history_of(&self, other: &Window) -> bool {
        self.history().is_some() && self.history() == other.history()
    }

    /// Those that lead from its snapshots, and those beyond a missing one.
    pub(super) fn all_segments(&self) -> impl Iterator<Item = &Name> {
        self.segments.iter().chain(&self.cut_off)
    }

    /// As far as is known.
    pub fn is_on_etcd_of(&self, other: &Window) -> bool {
        self.etcd_cluster_id
            .as_ref()
            .zip(other.etcd_cluster_id.as_ref())
            .is_none_or(|(ours, theirs)| ours == theirs)
    }

    pub fn history(&self) -> Option<&str> {
        self.segments.last().map(|name| name.history.as_str())
    }

    pub fn tip(&self) -> Option<String> {
        self.tip.clone()
    }

    /// The last change that was recorded, whether or not it can be reached.
    pub(crate) fn known_end(&self) -> Sighting {
        match &self.stranded {
            Some((_, last)) => Sighting { time: moment(last.until), revision: last.last },
            None => self.end(),
        }
    }

    /// The last change that can be reached.
    pub(crate) fn end(&self) -> Sighting {
        Sighting { time: self.until, revision: self.last_revision }
    }

    pub(crate) fn sightings(&self) -> impl Iterator<Item = Sighting> {
        let start = Sighting { time: self.from, revision: self.first_revision };
        let bases = (self.bases.iter())
            .map(|record| Sighting { time: record.summary.created, revision: record.summary.revision });
        let segments =
            self.segments.iter().map(|name| Sighting { time: moment(name.until), revision: name.last });
        [start, self.known_end()].into_iter().chain(bases).chain(segments)
    }

    /// The highest revision that it had been seen at by `time`.
    pub fn reached_by(&self, time: Timestamp) -> i64 {
        let seen = self.sightings().filter(|seen| seen.time <= time);
        seen.map(|seen| seen.revision).fold(self.first_revision, i64::max)
    }

    pub(crate) fn missing(&self) -> Option<String> {
        let (next, _) = self.stranded.as_ref()?;
        Some(format!("a segment is missing: revisions {} to {}", self.last_revision + 1, next.first - 1))
    }
}

pub(crate) fn moment(unix_ms: i64) -> Timestamp {
    Timestamp::from_millisecond(unix_ms).unwrap_or(Timestamp::MAX)
}
