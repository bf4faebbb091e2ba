//! Which snapshot and segments lead to a point in time. Pure.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use keelson_core::{Code, Finding};

use super::window::moment;
use super::{Name, Timeline, Window};
use crate::BUMP;
use crate::Record;

/// A record of format 1 was dated before etcd had been reached, which the deadlines of those calls let take this long.
const DATED_EARLY: SignedDuration = SignedDuration::from_mins(2);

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
    /// The place of its store among the timelines.
    pub store: usize,
    pub base: Record,
    pub segments: Vec<Name>,
    /// A time or a revision: the replay stops before the first change that is later.
    pub stop: Point,
    /// Up to this revision, all is known to lie before the stop.
    sure_until: i64,
    /// Nothing but the snapshot's own date says that it lies before the stop.
    rests_on_date: bool,
}

impl Route {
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

/// Every store's way to `point`, best first and never none. `base` names the snapshot to start from.
pub(crate) fn routes(
    timelines: &[Timeline],
    base: Option<&str>,
    point: Point,
) -> Result<Vec<Route>, Finding> {
    let is_base = |record: &Record| base.is_none_or(|name| record.summary.name == name);
    let all: Vec<(usize, &Window)> = (timelines.iter().enumerate())
        .flat_map(|(store, timeline)| timeline.windows.iter().map(move |window| (store, window)))
        .collect();
    let mut windows = all.clone();
    windows.retain(|(_, window)| base.is_none() || window.bases.iter().any(is_base));
    // A revision may occur in several histories, and then the newest is meant.
    windows.sort_by_key(|(_, window)| Reverse(window.known_end()));
    let stop = match (point, windows.first()) {
        // Hosts' clocks differ, so within the newest history only revisions tell which store has the most.
        (Point::End, Some((_, newest))) => {
            let alike = windows.iter().filter(|(_, window)| window.shares_history_with(newest));
            let ends = alike.map(|(_, window)| window.known_end().revision);
            let end = ends.fold(newest.known_end().revision, i64::max);
            match base.and_then(|_| going_further(&all, newest, end)) {
                Some(further) => return Err(out_of_reach(further, Some(end))),
                None => Point::Revision(end),
            }
        }
        _ => point,
    };
    let is_recorded = |window: &Window| {
        let end = window.known_end();
        window.reaches(stop, end.time, end.revision)
    };
    let Some(&(_, wanted)) = windows.iter().find(|(_, window)| is_recorded(window)) else {
        return Err(outside(&windows, point));
    };
    let (mut routes, mut refusal) = (Vec::<Route>::new(), None);
    for (store, window) in &windows {
        if window.shares_history_with(wanted) && window.reaches(stop, window.until, window.last_revision) {
            let found = match stop {
                Point::Time(time) => window.route_to_time(*store, time, is_base),
                Point::Revision(revision) => Ok(window.route_to_revision(*store, revision, is_base)),
                Point::End => Ok(None),
            };
            match found {
                Ok(route) => routes.extend(route),
                Err(finding) => refusal = refusal.or(Some(finding)),
            }
        }
    }
    if let Point::Time(time) = stop {
        // Another store's log, or the one before a gap, may know better than the date.
        let is_refuted = |route: &Route| {
            let mut logs = all.iter().filter(|(_, window)| window.is_on_etcd_of(wanted));
            route.rests_on_date && logs.any(|(_, window)| window.saw_after(route.base.summary.revision, time))
        };
        refusal = refusal.or(routes.iter().find(|route| is_refuted(route)).map(Route::overshot));
        routes.retain(|route| !is_refuted(route));
        routes.sort_by_key(|route| route.rests_on_date);
    }
    if !routes.is_empty() {
        return Ok(routes);
    }
    Err(match (refusal, wanted.missing()) {
        (Some(refusal), _) => refusal,
        _ if wanted.bases.is_empty() => {
            let before =
                windows.iter().find(|(_, window)| !window.bases.is_empty() && window.from <= wanted.from);
            out_of_reach(wanted, before.map(|(_, window)| window.last_revision))
        }
        (_, Some(missing)) => {
            let alike = windows
                .iter()
                .filter(|(_, window)| !window.bases.is_empty() && window.shares_history_with(wanted));
            let furthest = alike.map(|(_, window)| window.last_revision).fold(wanted.last_revision, i64::max);
            Finding::error(Code::ChangesMissing, format!("the change log has a gap before {point}"))
                .evidence(missing)
                .remedy(format!("Restore up to the gap with --revision {furthest}, or use another store."))
        }
        _ => outside(&windows, point),
    })
}

/// The window that takes the history of `own` furthest beyond `end`. A restore or a fall of the revision ends a history.
fn going_further<'a>(all: &[(usize, &'a Window)], own: &Window, end: i64) -> Option<&'a Window> {
    let mut later: Vec<&Window> = all.iter().map(|(_, window)| *window).collect();
    later.retain(|window| window.known_end().time >= own.from);
    later.sort_by_key(|window| window.from);
    let (mut until, mut reached, mut furthest) = (own.known_end().time, end, None);
    for window in later {
        let is_concurrent = window.from <= until;
        let goes_on = window.is_on_etcd_of(own)
            && window.first_revision.saturating_sub(reached) < BUMP / 2
            && (is_concurrent || window.first_revision >= reached);
        if goes_on {
            let known = window.known_end();
            until = until.max(known.time);
            if known.revision > reached {
                (reached, furthest) = (known.revision, Some(window));
            }
        } else if !is_concurrent {
            break;
        }
    }
    furthest
}

impl Window {
    /// Whether that was proved, or it went on into the time of `newer` on the same etcd.
    fn shares_history_with(&self, newer: &Window) -> bool {
        self.has_history_of(newer) || (self.is_on_etcd_of(newer) && self.until >= newer.from)
    }

    pub(crate) fn reaches(&self, stop: Point, until: Timestamp, last: i64) -> bool {
        match stop {
            Point::Time(time) => (self.from..=until).contains(&time),
            Point::Revision(revision) => (self.first_revision..=last).contains(&revision),
            Point::End => false,
        }
    }

    fn route_to_revision(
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
            store,
            base: base.clone(),
            segments: changes.take_while(is_needed).cloned().collect(),
            stop: Point::Revision(revision),
            sure_until: revision,
            rests_on_date: false,
        })
    }

    /// The log turns the time into a revision, and that chooses the base. A snapshot's date may be too early.
    fn route_to_time(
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
            store,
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
        let last_begun = self.segments.iter().rposition(has_begun);
        let is_passed = |(place, name): &(usize, &Name)| {
            moment(name.until) <= time || (is_misdated(name) && Some(*place) < last_begun)
        };
        let (passed, rest) =
            self.segments.split_at(self.segments.iter().enumerate().take_while(is_passed).count());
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
    fn saw_after(&self, revision: i64, time: Timestamp) -> bool {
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

fn untimed(stop: Point) -> Finding {
    Finding::error(Code::ChangesUntimed, format!("it is not known which revision etcd had at {stop}"))
}

fn one_between(before: i64, after: i64) -> String {
    format!("Give --revision {before}, --revision {after}, or one between, in place of --at.")
}

fn clock_jumped(stop: Point, before: i64, after: i64) -> Finding {
    untimed(stop)
        .evidence(format!("the clock that dated the changes jumped between revisions {before} and {after}"))
        .remedy(one_between(before, after))
}

fn holds_later_writes(base: &Record, stop: Point) -> Finding {
    let summary = &base.summary;
    Finding::error(Code::OutsideWindow, format!("{} holds writes from after {stop}", summary.name))
        .evidence(format!(
            "it is dated {}, but the change log saw its revision {} only after that time",
            summary.created, summary.revision
        ))
        .remedy("Give `latest`, or an earlier snapshot, as the one to start from.")
}

/// `reachable` is the last revision before `window` that can be restored.
fn out_of_reach(window: &Window, reachable: Option<i64>) -> Finding {
    let (first, last) = (window.first_revision, window.known_end().revision);
    let (why, remedy) = match (window.bases.last(), window.segments.first()) {
        (Some(record), _) => (
            "no changes lead there from the snapshot that was named".to_owned(),
            format!("Give `{} --at end`.", record.summary.name),
        ),
        (None, segment) => (
            format!(
                "their snapshot {} is missing or unusable, and no changes lead there from an earlier one",
                segment.map_or("", |name| name.snapshot.as_str())
            ),
            "Add a store that has that snapshot and its record with --from, or copy both files in."
                .to_owned(),
        ),
    };
    let less = reachable.map(|last| format!(" To do without those revisions, give --revision {last}."));
    Finding::error(
        Code::ChangesOutOfReach,
        format!("the stores know of revision {last}, which cannot be reached"),
    )
    .evidence(format!("they hold revisions {first} to {last}, but {why}"))
    .remedy(remedy + &less.unwrap_or_default())
}

fn outside(windows: &[(usize, &Window)], point: Point) -> Finding {
    let line = |(_, window): &(usize, &Window)| {
        let Window { from, until, first_revision, last_revision, .. } = window;
        format!("{from} to {until}, revisions {first_revision} to {last_revision}")
    };
    let lines: Vec<_> =
        windows.iter().filter(|(_, window)| !window.bases.is_empty()).take(10).map(line).collect();
    Finding::error(Code::OutsideWindow, format!("{point} is outside every restorable window"))
        .evidence(if lines.is_empty() {
            "no changes are recorded beside this snapshot".to_owned()
        } else {
            lines.join("\n")
        })
        .remedy("Choose a point from `keelson snapshot list`. `latest --at end` is the last recorded change.")
}

#[cfg(test)]
mod tests {
    use super::super::window::tests::{segment, snapshot};
    use super::*;

    fn timeline(chain: &[(&str, i64, i64)]) -> Timeline {
        let segments = chain.iter().map(|(base, first, last)| segment(base, *first, *last, "h"));
        Timeline::new(&[snapshot("a", 10, 10), snapshot("b", 20, 20)], segments.collect())
    }

    /// The store, the snapshot and the number of segments of the best route, or the refusal.
    fn best(timelines: &[Timeline], base: Option<&str>, point: Point) -> String {
        let describe =
            |route: &Route| format!("{} {} {}", route.store, route.base.summary.name, route.segments.len());
        routes(timelines, base, point)
            .map_or_else(|finding| finding.code.as_str().to_owned(), |routes| describe(&routes[0]))
    }

    #[test]
    fn the_newest_snapshot_before_the_point_is_the_base_unless_one_is_named() {
        let whole = [timeline(&[("a", 11, 15), ("a", 16, 22), ("b", 21, 25), ("b", 26, 30)])];
        for (base, point, wanted) in [
            (None, Point::Revision(10), "0 a 0"),
            (None, Point::Revision(19), "0 a 2"),
            (None, Point::Revision(20), "0 b 0"),
            (None, Point::Time(moment(20_500)), "0 a 2"),
            (None, Point::Time(moment(25_500)), "0 b 2"),
            (None, Point::End, "0 b 3"),
            (Some("a"), Point::End, "0 a 4"),
            (Some("b"), Point::Revision(19), "outside-window"),
            (None, Point::Revision(9), "outside-window"),
            (None, Point::Revision(31), "outside-window"),
            (None, Point::Time(moment(30_001)), "outside-window"),
        ] {
            assert_eq!(best(&whole, base, point), wanted, "{base:?} {point}");
        }
    }

    #[test]
    fn a_time_at_which_nothing_watched_is_refused_however_short_the_break() {
        let late = |first, last| Name { late: true, ..segment("a", first, last, "h") };
        let chain = vec![segment("a", 11, 12, "h"), late(13, 14), late(15, 16), segment("a", 17, 20, "h")];
        let timelines = [Timeline::new(&[snapshot("a", 10, 10)], chain)];
        for time in [12_001, 14_000, 15_999] {
            let refusal = routes(&timelines, None, Point::Time(moment(time))).unwrap_err();
            assert_eq!(refusal.code.as_str(), "changes-untimed");
            assert!(refusal.remedy.contains("--revision 12, --revision 16"), "{refusal}");
        }
        assert_eq!(best(&timelines, None, Point::Time(moment(12_000))), "0 a 1");
        assert_eq!(best(&timelines, None, Point::Time(moment(16_000))), "0 a 3");
    }

    #[test]
    fn the_end_is_refused_where_its_history_goes_on_out_of_reach() {
        let own = || segment("a", 11, 15, "h");
        let orphaned = || Timeline::new(&[snapshot("a", 10, 10)], vec![own(), segment("b", 21, 30, "i")]);
        assert_eq!(best(&[orphaned()], None, Point::End), "changes-out-of-reach");
        assert_eq!(best(&[orphaned()], Some("a"), Point::End), "changes-out-of-reach");
        assert_eq!(best(&[orphaned()], None, Point::Revision(15)), "0 a 1");
        assert_eq!(best(&[orphaned(), timeline(&[("b", 21, 30)])], None, Point::End), "1 b 1");

        let then =
            |revision| [Timeline::new(&[snapshot("a", 10, 10), snapshot("b", revision, 20)], vec![own()])];
        assert_eq!(best(&then(20), Some("a"), Point::End), "changes-out-of-reach");
        // After a wipe or a restore, what follows is another history.
        assert_eq!(best(&then(1), Some("a"), Point::End), "0 a 1");
        assert_eq!(best(&then(12 + BUMP), Some("a"), Point::End), "0 a 1");
    }

    #[test]
    fn a_fast_clock_or_a_late_reader_does_not_choose_the_store() {
        let of = |segment: Name| Timeline::new(&[snapshot("a", 10, 10)], vec![segment]);
        let whole = || of(segment("a", 11, 40, "h"));
        let ahead = of(Name { until: 70_000, ..segment("a", 11, 30, "h") });
        assert_eq!(routes(&[ahead, whole()], None, Point::End).unwrap()[0].stop, Point::Revision(40));
        let late = of(Name { late: true, until: 41_000, ..segment("a", 11, 40, "h") });
        assert_eq!(best(&[late, whole()], None, Point::Time(moment(25_000))), "1 a 1");
    }

    #[test]
    fn the_end_is_never_cut_short_by_a_missing_segment_or_a_store_that_lags() {
        let holed = || timeline(&[("a", 11, 22), ("b", 21, 24), ("b", 28, 30)]);
        let (lagging, whole) = (timeline(&[("a", 11, 22), ("b", 21, 26)]), timeline(&[("b", 21, 30)]));
        assert_eq!(best(&[holed()], None, Point::Revision(24)), "0 b 2");
        assert_eq!(best(&[holed()], None, Point::Revision(29)), "changes-missing");
        assert_eq!(best(&[lagging, holed()], None, Point::End), "changes-missing");
        assert_eq!(best(&[holed(), whole], None, Point::End), "1 b 1");
    }

    #[test]
    fn the_log_and_not_a_date_says_which_snapshot_lies_before_a_time() {
        let records = [snapshot("a", 10, 10), snapshot("manual", 18, 12)];
        let early = [Timeline::new(
            &records,
            vec![segment("a", 11, 15, "h"), segment("a", 16, 22, "h"), segment("a", 23, 30, "h")],
        )];
        let at = |second: i64| Point::Time(moment(second * 1000));
        assert_eq!(best(&early, None, at(15)), "0 a 1");
        assert_eq!(best(&early, None, at(17)), "0 a 2");
        assert_eq!(best(&early, None, at(22)), "0 manual 1");
        assert_eq!(best(&early, Some("manual"), at(15)), "outside-window");
        let unsure = routes(&early, Some("manual"), at(17)).unwrap().remove(0);
        assert!(unsure.segments.len() == 1 && unsure.is_beyond(18, 18_000) && !unsure.is_beyond(17, 17_000));
    }

    #[test]
    fn a_date_counts_only_where_it_is_sound_and_no_log_knows_better() {
        let first = |format| {
            let record = Record { format, ..snapshot("b", 20, 12) };
            Timeline::new(
                &[record],
                vec![Name { from: 500_000, until: 500_000, ..segment("b", 21, 21, "h") }],
            )
        };
        let at = |second: i64| Point::Time(moment(second * 1000));
        assert_eq!(best(&[first(1)], None, at(15)), "changes-untimed");
        assert_eq!(best(&[first(1)], None, at(400)), "0 b 0");
        assert_eq!(best(&[first(2)], None, at(15)), "0 b 0");
        let other = || {
            Timeline::new(
                &[snapshot("a", 10, 10)],
                vec![segment("a", 11, 15, "h"), segment("a", 16, 20, "h")],
            )
        };
        assert_eq!(best(&[first(2), other()], None, at(15)), "1 a 1");
        assert_eq!(best(&[first(2), other()], Some("b"), at(15)), "outside-window");
    }

    #[test]
    fn a_time_that_a_jump_of_the_clock_has_blurred_is_refused() {
        let seen_at = |seconds: [i64; 4]| {
            let dated = |(revision, second): (i64, i64)| Name {
                from: second * 1000,
                until: second * 1000,
                ..segment("a", revision, revision, "h")
            };
            let mut timeline =
                Timeline::new(&[snapshot("a", 10, 10)], (11..).zip(seconds).map(dated).collect());
            timeline.windows[0].horizon = moment(1_000_000);
            [timeline]
        };
        let at = |second: i64| Point::Time(moment(second * 1000));
        let set_back = seen_at([20, 40, 30, 50]);
        assert_eq!(best(&set_back, None, at(25)), "0 a 1");
        assert_eq!(best(&set_back, None, at(35)), "changes-untimed");
        assert_eq!(best(&set_back, None, at(45)), "0 a 3");
        let far_ahead = seen_at([20, 9000, 30, 50]);
        assert_eq!(best(&far_ahead, None, at(25)), "changes-untimed");
        assert_eq!(best(&far_ahead, None, at(45)), "0 a 3");
    }

    #[test]
    fn segments_that_were_merged_meanwhile_are_found_again() {
        let small = timeline(&[("b", 21, 22), ("b", 23, 24), ("b", 25, 26), ("b", 27, 28)]);
        let route = routes(&[small], None, Point::End).unwrap().remove(0);
        let listed = [segment("b", 21, 26, "h"), segment("b", 25, 26, "h"), segment("b", 21, 40, "other")];
        assert_eq!(route.rest_among(&listed, 22), [listed[0].clone(), segment("b", 27, 28, "h")]);
    }
}
