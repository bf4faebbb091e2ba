//! Which snapshot and segments lead to a point in time. Pure.

use std::cmp::Reverse;

use jiff::{SignedDuration, Timestamp};
use keelson_core::Finding;

use super::{Name, Timeline, Window};
use crate::Record;

/// A snapshot holds what was written up to a moment after its time, which is taken before the stream starts.
const SETTLING: SignedDuration = SignedDuration::from_secs(1);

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
pub(crate) struct Route {
    /// The place of its store among the timelines.
    pub store: usize,
    pub base: Record,
    pub segments: Vec<Name>,
    /// A time or a revision: the replay stops before the first change that is later.
    pub stop: Point,
    /// Set if the time falls where changes have no times.
    pub untimed: Option<(Timestamp, Timestamp)>,
}

/// Every store's way to `point`, best first and never none. `base` names the snapshot to start from.
pub(crate) fn routes(
    timelines: &[Timeline],
    base: Option<&str>,
    point: Point,
) -> Result<Vec<Route>, Finding> {
    let is_base = |record: &Record| base.is_none_or(|name| record.summary.name == name);
    let mut windows: Vec<(usize, &Window)> = (timelines.iter().enumerate())
        .flat_map(|(store, timeline)| timeline.windows.iter().map(move |window| (store, window)))
        .filter(|(_, window)| window.bases.iter().any(is_base))
        .collect();
    // A revision may occur in several histories, and then the newest is meant.
    windows.sort_by_key(|(_, window)| Reverse(window.known_end()));
    let stop = match (point, windows.first()) {
        // Hosts' clocks differ, so within the newest history only revisions tell which store has the most.
        (Point::End, Some((_, newest))) => {
            let alike = windows.iter().filter(|(_, window)| window.shares_history_with(newest));
            Point::Revision(
                alike.map(|(_, window)| window.known_end().1).fold(newest.known_end().1, i64::max),
            )
        }
        _ => point,
    };
    let Some(&(_, wanted)) = windows.iter().find(|(_, window)| window.reaches(stop, window.known_end()))
    else {
        return Err(outside(&windows, point));
    };
    let mut routes: Vec<_> = (windows.iter())
        .filter(|(_, window)| {
            window.shares_history_with(wanted) && window.reaches(stop, (window.until, window.last_revision))
        })
        .filter_map(|(store, window)| window.route(*store, stop, is_base))
        .collect();
    routes.sort_by_key(|route| route.untimed.is_some());
    match wanted.missing() {
        _ if !routes.is_empty() => Ok(routes),
        Some(missing) => {
            Err(Finding::error("changes-missing", format!("the change log has a gap before {point}"))
                .evidence(missing)
                .remedy(format!(
                    "Restore up to the gap with --revision {}, or use another store.",
                    wanted.last_revision
                )))
        }
        None => Err(outside(&windows, point)),
    }
}

impl Window {
    /// Whether it went on into the time of `newer`, on the same etcd.
    fn shares_history_with(&self, newer: &Window) -> bool {
        self.etcd_cluster_id() == newer.etcd_cluster_id() && self.until >= newer.from
    }

    fn reaches(&self, stop: Point, (until, last): (Timestamp, i64)) -> bool {
        match stop {
            Point::Time(time) => (self.from..=until).contains(&time),
            Point::Revision(revision) => (self.first_revision..=last).contains(&revision),
            Point::End => false,
        }
    }

    fn route(&self, store: usize, stop: Point, is_base: impl Fn(&Record) -> bool) -> Option<Route> {
        let precedes = |record: &&Record, margin| match stop {
            Point::Time(time) => time.duration_since(record.summary.created) >= margin,
            Point::Revision(revision) => record.summary.revision <= revision,
            Point::End => false,
        };
        let bases = || self.bases.iter().filter(|record| is_base(record));
        let settled = bases().rfind(|record| precedes(record, SETTLING));
        let base = settled.or_else(|| bases().find(|record| precedes(record, SignedDuration::ZERO)))?;
        let is_needed = |name: &&Name| match stop {
            Point::Time(time) => name.from <= time.as_millisecond(),
            Point::Revision(revision) => name.first <= revision && base.summary.revision < revision,
            Point::End => false,
        };
        let changes =
            self.segments.iter().filter(|name| name.first <= name.last && name.last > base.summary.revision);
        let untimed = self
            .untimed
            .iter()
            .find(|(from, until)| matches!(stop, Point::Time(time) if *from < time && time < *until));
        let segments = changes.take_while(is_needed).cloned().collect();
        Some(Route { store, base: base.clone(), segments, stop, untimed: untimed.copied() })
    }
}

fn outside(windows: &[(usize, &Window)], point: Point) -> Finding {
    let line = |(_, window): &(usize, &Window)| {
        let Window { from, until, first_revision, last_revision, .. } = window;
        format!("{from} to {until}, revisions {first_revision} to {last_revision}")
    };
    let lines: Vec<_> = windows.iter().take(10).map(line).collect();
    Finding::error("outside-window", format!("{point} is outside every restorable window"))
        .evidence(if lines.is_empty() {
            "no changes are recorded beside this snapshot".to_owned()
        } else {
            lines.join("\n")
        })
        .remedy("Choose a point from `keelson snapshot list`. `latest --at end` is the last recorded change.")
}

#[cfg(test)]
mod tests {
    use super::super::window::moment;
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
            .map_or_else(|finding| finding.code.to_owned(), |routes| describe(&routes[0]))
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
}
