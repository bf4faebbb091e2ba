//! What a save notes of that which its stores hold already, so that readers need no clock to order the two. Pure.

use std::cmp::Reverse;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::{Sighting, Window};
use crate::misdated::SKEW;
use crate::{Origin, Summary};

/// A record is small. Beyond these, dates decide.
const MOST_FOLLOWED: usize = 64;

/// A snapshot that was stored before another was made. A name can be used again, so its date is part of it.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Predecessor {
    pub name: String,
    pub created: Timestamp,
    /// The revision that its history was known to have reached.
    pub reached: i64,
}

/// A window that a store held before a save began.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stored {
    pub end: Sighting,
    /// By revision.
    snapshots: Vec<Predecessor>,
}

impl Stored {
    pub fn of<'a>(snapshots: impl IntoIterator<Item = &'a Summary>, end: Sighting) -> Self {
        let named =
            |it: &Summary| Predecessor { name: it.name.clone(), created: it.created, reached: it.revision };
        Self { end, snapshots: snapshots.into_iter().map(named).collect() }
    }

    /// Whether its date or its revision would put it after a snapshot that was in fact made later.
    pub fn seems_later_than(&self, snapshot: Sighting) -> bool {
        self.end.time > snapshot.time || self.end.revision > snapshot.revision
    }

    fn newest_first(&self) -> impl Iterator<Item = Predecessor> {
        self.snapshots.iter().rev().map(|it| Predecessor { reached: self.end.revision, ..it.clone() })
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Precedence {
    pub created: Timestamp,
    pub follows: Vec<Predecessor>,
}

impl Precedence {
    /// For a snapshot that is `taken` just now.
    ///
    /// A lower revision proves that etcd went back, so a clock that is a little slow must not date the snapshot before
    /// the fall. A date that is far ahead is not taken over, since all later snapshots would then share it.
    pub fn after(stored: &[Stored], taken: Sighting, origin: Origin) -> Self {
        let higher = stored.iter().filter(|it| it.end.revision > taken.revision);
        let near = higher.map(|it| it.end.time).filter(|time| time.duration_since(taken.time) <= SKEW);
        let just_after = near.filter_map(|time| time.checked_add(SignedDuration::from_millis(1)).ok());
        let time = just_after.fold(taken.time, Timestamp::max);
        let created = Timestamp::from_millisecond(time.as_millisecond()).unwrap_or(time);

        let mut misleading: Vec<_> =
            stored.iter().filter(|it| it.seems_later_than(Sighting { time: created, ..taken })).collect();
        misleading.sort_by_key(|it| Reverse(it.end));
        let mut follows: Vec<_> =
            misleading.iter().flat_map(|it| it.newest_first()).take(MOST_FOLLOWED).collect();
        // No chain starts from a manual snapshot, so only this ties it to the log that was running.
        if origin == Origin::Manual {
            let last = stored.iter().filter(|it| it.end.time <= created).max_by_key(|it| it.end);
            follows.extend(last.and_then(|it| it.newest_first().next()));
        }
        follows.sort_by(|one, other| other.cmp(one));
        follows.dedup_by(|one, other| (&one.name, one.created) == (&other.name, other.created));
        Self { created, follows }
    }
}

/// Sorts by date, but each snapshot after those that it follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    date: Timestamp,
    is_moved: bool,
    created: Timestamp,
}

impl Place {
    pub fn at(date: Timestamp) -> Self {
        Self { date, is_moved: false, created: date }
    }
}

impl Summary {
    /// How far the history of `other` had got, if the save of this one found it stored.
    pub fn found(&self, other: &Summary) -> Option<i64> {
        let is_it = |it: &&Predecessor| it.name == other.name && it.created == other.created;
        self.follows.iter().find(is_it).map(|it| it.reached)
    }

    /// The revision that its save saw etcd to have gone back from.
    pub fn fell_from(&self) -> Option<i64> {
        self.follows.iter().map(|it| it.reached).filter(|reached| *reached > self.revision).max()
    }

    pub fn place(&self) -> Place {
        match self.follows.iter().map(|it| it.created).filter(|date| *date >= self.created).max() {
            Some(date) => Place { date, is_moved: true, created: self.created },
            None => Place::at(self.created),
        }
    }
}

impl Window {
    /// How far it had got, if the save of `snapshot` found it stored.
    pub(crate) fn found_by(&self, snapshot: &Summary) -> Option<i64> {
        if snapshot.follows.is_empty() || self.bases.iter().any(|base| base.summary == *snapshot) {
            return None;
        }
        self.bases.iter().filter_map(|base| snapshot.found(&base.summary)).max()
    }

    /// Whether it is known to have begun after `other`, whatever their dates.
    pub fn follows(&self, other: &Window) -> bool {
        self.bases.first().is_some_and(|first| other.found_by(&first.summary).is_some())
    }

    /// Whether the save that it began with found `other` at a higher revision.
    pub fn is_seen_to_fall_from(&self, other: &Window) -> bool {
        let reached = self.bases.first().and_then(|first| other.found_by(&first.summary));
        reached.is_some_and(|reached| reached.min(other.known_end().revision) > self.first_revision)
    }

    pub(crate) fn has_ended_before(&self, other: &Window) -> bool {
        self.known_end().time < other.from || other.is_seen_to_fall_from(self)
    }

    pub fn place(&self) -> Place {
        let moved = self.bases.first().map(|first| first.summary.place()).filter(|place| place.is_moved);
        moved.unwrap_or(Place::at(self.from))
    }
}

#[cfg(test)]
mod tests {
    use super::super::samples::snapshot;
    use super::super::window::moment;
    use super::*;

    #[test]
    fn only_a_lower_revision_moves_the_date_and_only_what_would_mislead_is_named() {
        let at = |second: i64, revision| Sighting { time: moment(second * 1000), revision };
        let stored = [Stored::of([&snapshot("a", 20, 900).summary], at(909, 30))];
        let after = |taken, origin| {
            let Precedence { created, follows } = Precedence::after(&stored, taken, origin);
            (created.as_millisecond(), follows.first().map(|it| it.reached))
        };
        assert_eq!(after(at(905, 1), Origin::Scheduled), (909_001, Some(30)));
        assert_eq!(after(at(5, 1), Origin::Scheduled), (5000, Some(30)));
        assert_eq!(after(at(905, 30), Origin::Scheduled), (905_000, Some(30)));
        assert_eq!(after(at(910, 30), Origin::Scheduled), (910_000, None));
        assert_eq!(after(at(910, 30), Origin::Manual), (910_000, Some(30)));
    }
}
