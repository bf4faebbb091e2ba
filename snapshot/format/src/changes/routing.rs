//! Chooses among the windows of all stores those that lead to a point. Pure.

use std::cmp::Reverse;

use keelson_core::{Code, Finding};

use super::{Point, Route, Timeline, Window};
use crate::{BUMP, Record};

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
    use super::super::Name;
    use super::super::samples::{segment, snapshot};
    use super::super::window::moment;
    use super::*;

    fn timeline(chain: &[(&str, i64, i64)]) -> Timeline {
        let segments = chain.iter().map(|(base, first, last)| segment(base, *first, *last, "h"));
        Timeline::new(&[snapshot("a", 10, 10), snapshot("b", 20, 20)], segments.collect())
    }

    /// The store, the snapshot and the number of segments of the best route, or the refusal.
    fn best(timelines: &[Timeline], base: Option<&str>, point: Point) -> String {
        let describe = |route: &Route| {
            format!("{} {} {}", route.store.unwrap(), route.base.summary.name, route.segments.len())
        };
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
}
