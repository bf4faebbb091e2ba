//! The revisions that a recorder holds: those not stored yet, and the last that are. Pure.

use std::collections::{BTreeMap, VecDeque};

use super::chain::{Batch, SEGMENT_BYTES};
use super::feed::{Arrival, Position};

/// Revisions stay in memory a while, so that a new snapshot's chain can start behind the watch.
const REMEMBERED_BYTES: usize = 4 << 20;

pub(super) struct Tail {
    /// The revision before the first of `arrivals`.
    start: Position,
    /// The tip of what the watch showed at the revision that it began with. A compaction there leaves out
    /// deletes, so it counts only where a snapshot agrees.
    pub seen_at_start: Option<String>,
    arrivals: VecDeque<Arrival>,
    bytes: usize,
    /// Of what came since [`Tail::release`].
    pub unflushed: usize,
}

impl Tail {
    pub fn after(start: Position) -> Self {
        Self { start, seen_at_start: None, arrivals: VecDeque::new(), bytes: 0, unflushed: 0 }
    }

    pub fn last(&self) -> i64 {
        self.start.revision + self.arrivals.len() as i64
    }

    /// Whether it is new.
    pub fn push(&mut self, arrival: Arrival) -> bool {
        if arrival.revision.number <= self.last() {
            self.seen_at_start = Some(arrival.revision.tip());
            return false;
        }
        self.bytes += arrival.revision.size();
        self.unflushed += arrival.revision.size();
        self.arrivals.push_back(arrival);
        true
    }

    pub fn position_at(&self, revision: i64) -> Option<Position> {
        if revision == self.start.revision {
            return Some(self.start.clone());
        }
        let arrival = self.arrivals.get(usize::try_from(revision - self.start.revision - 1).ok()?)?;
        Some(Position { revision, tip: Some(arrival.revision.tip()) })
    }

    /// The next segment's worth after `stored`, if there is any.
    pub fn batch_after(&self, stored: i64) -> Option<Batch> {
        let place = usize::try_from(stored - self.start.revision).ok()?;
        let late = self.arrivals.get(place)?.late;
        let (mut batch, mut bytes) = (Batch { revisions: Vec::new(), leases: BTreeMap::new(), late }, 0);
        for arrival in self.arrivals.range(place..) {
            if arrival.late != late || bytes >= SEGMENT_BYTES {
                break;
            }
            bytes += arrival.revision.size();
            batch.revisions.push(arrival.revision.clone());
            batch.leases.extend(&arrival.leases);
        }
        Some(batch)
    }

    /// Call when all is stored, or there is nowhere to store it.
    pub fn release(&mut self) {
        self.unflushed = 0;
        let holding = self.arrivals.iter_mut().rev().take_while(|arrival| arrival.room.is_some());
        holding.for_each(|arrival| arrival.room = None);
        let mut dropped = None;
        while self.bytes > REMEMBERED_BYTES
            && let Some(arrival) = self.arrivals.pop_front()
        {
            self.bytes -= arrival.revision.size();
            dropped = Some(arrival.revision);
        }
        if let Some(revision) = dropped {
            self.start = Position { revision: revision.number, tip: Some(revision.tip()) };
        }
    }
}
