//! The route to a point within one window. Pure.

use jiff::{SignedDuration, Timestamp};
use keelson_core::Finding;

use super::route::{clock_jumped, holds_later_writes, one_between, untimed};
use super::window::moment;
use super::{Name, Point, Route, Window};
use crate::Record;

/// A record of format 1 was dated before etcd had been reached, which the deadlines of those calls let take this long.
const DATED_EARLY: SignedDuration = SignedDuration::from_mins(2);

/// How far a window's log had got by some time.
struct Reading<'a> {
    /// The segments that were complete by then.
    passed: &'a [Name],
    /// The next one, if it had begun. Only its content tells how far.
    begun: Option<&'a Name>,
}

impl Reading<'_> {
    /// The highest revision that the names alone show to have been reached.
    fn reached(&self) -> Option<i64> {
        self.passed.iter().map(|name| name.last).chain(self.begun.map(|name| name.first)).max()
    }
}

impl Window {
    pub(crate) fn reaches(&self, stop: Point, until: Timestamp, last: i64) -> bool {
        match stop {
            Point::Time(time) => (self.from..=until).contains(&time),
            Point::Revision(revision) => (self.first_revision..=last).contains(&revision),
            Point::End => false,
        }
    }

    pub(super) fn route_to_revision(
        &self,
        store: usize,
        revision: i64,
        is_base: impl Fn(&Record) -> bool,
    ) -> Option<Route> {
        let usable =
            self.bases.iter().filter(|record| is_base(record) && record.summary.revision <= revision);
        let base = usable.max_by_key(|record| record.summary.revision)?;
        let is_needed = |name: &&Name| name.first <= revision && base.summary.revision < revision;
        let changes = self.segments.iter().filter(|name| goes_beyond(name, base));
        Some(Route {
            store: Some(store),
            base: base.clone(),
            segments: changes.take_while(is_needed).cloned().collect(),
            stop: Point::Revision(revision),
            sure_until: revision,
            rests_on_date: false,
        })
    }

    /// The log turns the time into a revision, and that chooses the base. A snapshot's date may be too early.
    pub(super) fn route_to_time(
        &self,
        store: usize,
        time: Timestamp,
        is_base: impl Fn(&Record) -> bool,
    ) -> Result<Option<Route>, Finding> {
        let (reading, stop) = (self.reading_at(time)?, Point::Time(time));
        let reached = reading.reached();
        // Users and roles are not in the log, so a later snapshot of the same revision would not do.
        let dated = || self.bases.iter().filter(|record| is_base(record) && record.summary.created <= time);
        let place = |record: &&Record| (record.summary.revision, record.summary.created);
        let sure = dated().filter(|record| Some(record.summary.revision) <= reached).max_by_key(place);
        let Some(base) = sure.or_else(|| dated().min_by_key(place)) else { return Ok(None) };
        let summary = &base.summary;
        let rests_on_date = sure.is_none() && summary.revision <= self.first_revision;
        if rests_on_date && base.format == 1 && time.duration_since(summary.created) < DATED_EARLY {
            return Err(untimed(stop)
                .evidence(format!(
                    "{} was dated {} before etcd had been reached, and no change log covers that moment",
                    summary.name, summary.created
                ))
                .remedy(format!(
                    "To take it all the same, give --revision {} in place of --at.",
                    summary.revision
                )));
        }
        // The replay finds the time of a base that lies inside the segment that had begun.
        if sure.is_none() && !rests_on_date && reading.begun.is_none_or(|name| !goes_beyond(name, base)) {
            return Err(holds_later_writes(base, stop));
        }
        let needed = reading.passed.iter().chain(reading.begun).filter(|name| goes_beyond(name, base));
        Ok(Some(Route {
            store: Some(store),
            base: base.clone(),
            segments: needed.cloned().collect(),
            stop,
            sure_until: reached.unwrap_or(self.first_revision),
            rests_on_date,
        }))
    }

    /// Refuses a time at which nothing watched etcd while it changed, or that a jump of the clock has blurred.
    fn reading_at(&self, time: Timestamp) -> Result<Reading<'_>, Finding> {
        if let Some(&(from, until)) = self.untimed.iter().find(|(from, until)| *from < time && time < *until)
        {
            // Not by the snapshots' dates, which a clock that was set back may have put earlier.
            let first = self.segments.iter().find(|name| name.late && moment(name.until) > from);
            let (before, after) =
                (first.map_or(self.first_revision, |name| name.first - 1), self.reached_by(until));
            return Err(untimed(Point::Time(time))
                .evidence(format!(
                    "it had revision {before} at {from} and revision {after} at {until}, and nothing watched it between"
                ))
                .remedy(one_between(before, after)));
        }
        let is_misdated = |name: &Name| time <= self.horizon && moment(name.until) > self.horizon;
        let has_begun = |name: &Name| moment(name.from) <= time;
        // A clock that was far ahead for a while must not hide all that came after.
        // Only a segment that starts beyond a misdated one shows that to be over. Another writer's may overlap it.
        let furthest_start = self.segments.iter().filter(|name| has_begun(name)).map(|name| name.first).max();
        let is_passed = |name: &&Name| {
            moment(name.until) <= time || (is_misdated(name) && Some(name.last) < furthest_start)
        };
        let (passed, rest) = self.segments.split_at(self.segments.iter().take_while(is_passed).count());
        let Some((next, later)) = rest.split_first() else { return Ok(Reading { passed, begun: None }) };
        let reading =
            Reading { passed, begun: Some(next).filter(|name| has_begun(name) && name.first <= name.last) };
        let again = later.iter().rfind(|name| has_begun(name) && name.first > next.last);
        match again.or(Some(next).filter(|name| is_misdated(name))) {
            Some(name) => Err(clock_jumped(
                Point::Time(time),
                reading.reached().unwrap_or(self.first_revision),
                name.last,
            )),
            None => Ok(reading),
        }
    }

    /// Whether it watched etcd at `time`, and saw it reach `revision` only later.
    pub(super) fn saw_after(&self, revision: i64, time: Timestamp) -> bool {
        let shows_it = |name: &Name| {
            let is_later = time < moment(name.from) && moment(name.until) <= self.horizon;
            is_later && !name.late && name.first <= name.last.min(revision)
        };
        self.from <= time && self.segments.iter().any(shows_it)
    }
}

/// Whether the segment has a change that the snapshot lacks.
fn goes_beyond(name: &Name, base: &Record) -> bool {
    name.first <= name.last && name.last > base.summary.revision
}
