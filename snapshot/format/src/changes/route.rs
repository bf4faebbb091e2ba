//! A point in time, and the snapshot and segments that lead to it. Pure.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelson_core::{Code, Finding};

use super::Name;
use crate::Record;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Point {
    Time(Timestamp),
    Revision(i64),
    /// The last recorded change.
    End,
}

impl std::fmt::Display for Point {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Point::Time(time) => write!(f, "{time}"),
            Point::Revision(revision) => write!(f, "revision {revision}"),
            Point::End => f.write_str("the last recorded change"),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Route {
    /// The place of its store among the timelines. `None` if its segments lie in several.
    pub store: Option<usize>,
    pub base: Record,
    pub segments: Vec<Name>,
    /// A time or a revision: the replay stops before the first change that is later.
    pub stop: Point,
    /// Up to this revision, all is known to lie before the stop.
    pub(super) sure_until: i64,
    /// Nothing but the snapshot's own date says that it lies before the stop.
    pub(super) rests_on_date: bool,
}

impl Route {
    pub(crate) fn through_any_store(self) -> Self {
        Self { store: None, ..self }
    }

    /// Whether a revision that was seen at `unix_ms` lies beyond the stop.
    pub fn is_beyond(&self, revision: i64, unix_ms: i64) -> bool {
        match self.stop {
            Point::Time(time) => revision > self.sure_until && unix_ms > time.as_millisecond(),
            Point::Revision(last) => revision > last,
            Point::End => false,
        }
    }

    /// The segments that go beyond `revision`, with each that has been merged since replaced by what `listed` has for it.
    pub fn rest_among(&self, listed: &[Name], revision: i64) -> Vec<Name> {
        let mut chains: BTreeMap<&str, Vec<&Name>> = BTreeMap::new();
        for name in listed.iter().filter(|name| name.last > revision) {
            chains.entry(name.snapshot.as_str()).or_default().push(name);
        }
        let mut rest: Vec<Name> = Vec::new();
        for planned in self.segments.iter().filter(|name| name.last > revision) {
            if rest.last().is_some_and(|name| name.last >= planned.last) {
                continue;
            }
            let covers = |name: &&Name| {
                name.history == planned.history && name.first <= planned.first && name.last >= planned.last
            };
            let chain = chains.get(planned.snapshot.as_str()).into_iter().flatten().copied();
            rest.push(
                chain.filter(covers).max_by_key(|name| name.last - name.first).unwrap_or(planned).clone(),
            );
        }
        rest
    }

    /// Refuses a replay that ended at `revision`, before what the names of the segments promised.
    pub fn check_reached(&self, revision: i64) -> Result<(), Finding> {
        if revision >= self.sure_until {
            return Ok(());
        }
        Err(Finding::error(Code::ChangesMissing, format!("the change log has a gap before {}", self.stop))
            .evidence(format!("from {} it leads only to revision {revision}", self.base.summary.name))
            .remedy(format!("Restore up to the gap with --revision {revision}, or use another store.")))
    }

    /// The refusal of a base whose revision turns out to lie beyond the stop.
    pub fn overshot(&self) -> Finding {
        holds_later_writes(&self.base, self.stop)
    }

    /// The refusal of a stop that the log passes more than once, between these revisions.
    pub fn passed_twice(&self, before: i64, after: i64) -> Finding {
        clock_jumped(self.stop, before, after)
    }
}

pub(super) fn untimed(stop: Point) -> Finding {
    Finding::error(Code::ChangesUntimed, format!("it is not known which revision etcd had at {stop}"))
}

pub(super) fn one_between(before: i64, after: i64) -> String {
    format!("Give --revision {before}, --revision {after}, or one between, in place of --at.")
}

pub(super) fn clock_jumped(stop: Point, before: i64, after: i64) -> Finding {
    untimed(stop)
        .evidence(format!("the clock that dated the changes jumped between revisions {before} and {after}"))
        .remedy(one_between(before, after))
}

pub(super) fn holds_later_writes(base: &Record, stop: Point) -> Finding {
    let summary = &base.summary;
    Finding::error(Code::OutsideWindow, format!("{} holds writes from after {stop}", summary.name))
        .evidence(format!(
            "it is dated {}, but the change log saw its revision {} only after that time",
            summary.created, summary.revision
        ))
        .remedy("Give `latest`, or an earlier snapshot, as the one to start from.")
}

#[cfg(test)]
mod tests {
    use super::super::samples::{segment, snapshot};
    use super::super::{Timeline, routes};
    use super::*;

    #[test]
    fn segments_that_were_merged_meanwhile_are_found_again() {
        let chain = [21, 23, 25, 27].map(|first| segment("b", first, first + 1, "h"));
        let small = Timeline::new(&[snapshot("b", 20, 20)], chain.into());
        let route = routes(&[small], None, Point::End).unwrap().remove(0);
        let listed = [segment("b", 21, 26, "h"), segment("b", 25, 26, "h"), segment("b", 21, 40, "other")];
        assert_eq!(route.rest_among(&listed, 22), [listed[0].clone(), segment("b", 27, 28, "h")]);
    }
}
