//! What a save makes of that which its stores hold already, so that readers need no clock to order the two. Pure.

use std::cmp::Reverse;

use jiff::{SignedDuration, Timestamp};

use super::Sighting;

/// A record is small. Beyond these, dates decide, and a doubt is refused as a fall.
const MOST_FOLLOWED: usize = 64;

/// A window that a store held before a save began.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stored {
    pub end: Sighting,
    /// The names of its snapshots, by revision.
    pub snapshots: Vec<String>,
}

impl Stored {
    /// Whether its date or its revision would put it after a snapshot that was in fact made later.
    pub fn seems_later_than(&self, snapshot: Sighting) -> bool {
        self.end.time > snapshot.time || self.end.revision > snapshot.revision
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Precedence {
    pub created: Timestamp,
    pub follows: Vec<String>,
}

impl Precedence {
    /// For a snapshot of `revision` that is taken `now`.
    ///
    /// A lower revision proves that etcd went back, so a slow clock must not date the snapshot before the fall.
    pub fn after(stored: &[Stored], revision: i64, now: Timestamp) -> Self {
        let higher = stored.iter().filter(|it| it.end.revision > revision);
        let just_after = |it: &Stored| it.end.time.checked_add(SignedDuration::from_millis(1)).ok();
        let time = higher.filter_map(just_after).fold(now, Timestamp::max);
        let created = Timestamp::from_millisecond(time.as_millisecond()).unwrap_or(time);

        let mut misleading: Vec<_> =
            stored.iter().filter(|it| it.seems_later_than(Sighting { time: created, revision })).collect();
        misleading.sort_by_key(|it| Reverse(it.end));
        let names = misleading.iter().flat_map(|it| it.snapshots.iter().rev());
        let mut follows: Vec<String> = names.take(MOST_FOLLOWED).cloned().collect();
        follows.sort();
        follows.dedup();
        Self { created, follows }
    }
}

#[cfg(test)]
mod tests {
    use super::super::window::moment;
    use super::*;

    #[test]
    fn only_a_lower_revision_moves_the_date_and_only_what_would_mislead_is_named() {
        let stored =
            [Stored { end: Sighting { time: moment(9000), revision: 30 }, snapshots: vec!["a".into()] }];
        let after = |revision, now| {
            let Precedence { created, follows } = Precedence::after(&stored, revision, moment(now));
            (created.as_millisecond(), follows.concat())
        };
        assert_eq!(after(1, 5000), (9001, "a".into()));
        assert_eq!(after(1, 9500), (9500, "a".into()));
        assert_eq!(after(30, 5000), (5000, "a".into()));
        assert_eq!(after(30, 9500), (9500, String::new()));
    }
}
