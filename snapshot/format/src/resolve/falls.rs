//! Finds where etcd came back empty, by a fall of its revision. Pure.

use jiff::Timestamp;
use keelson_core::{Code, Finding};

use crate::BUMP;
use crate::changes::{Point, Window};
use crate::misdated::{SKEW, is_near};
use crate::{Origin, Record};

/// Starts the name of a manual snapshot by which an operator says that what came before is given up.
const STARTED_ANEW: &str = "started-anew";

/// One cluster's windows, from every store, sorted into those that `latest` may mean and those that it may not.
pub(super) struct Falls<'a> {
    sound: Vec<&'a Window>,
    falls: Vec<Fall<'a>>,
}

pub(super) struct Fall<'a> {
    before: Vec<&'a Window>,
    /// All that the empty etcd has left, however far its revision has climbed since.
    after: Vec<&'a Window>,
}

impl<'a> Falls<'a> {
    pub fn among(mut windows: Vec<&'a Window>) -> Self {
        let bases = windows.iter().flat_map(|window| &window.bases).map(|record| &record.summary);
        let declarations =
            bases.filter(|it| it.origin == Origin::Manual && it.name.starts_with(STARTED_ANEW));
        let anew = declarations.map(|summary| summary.created).max();
        windows.retain(|window| Some(window.until) >= anew);
        let all = windows.clone();
        windows.sort_by_cached_key(|window| place_among(&all, window));

        let (mut sound, mut falls) = (Vec::<&Window>::new(), Vec::<Fall>::new());
        let mut is_fallen = false;
        for window in windows {
            // Only a restore's bump, or years of writes, takes an etcd this far.
            let is_established = window.first_revision >= BUMP;
            let falls_now = sound.iter().any(|earlier| fell(earlier, window));
            // One member may come back empty while the others go on.
            let goes_on_from_fall = is_fallen && sound.iter().all(|earlier| earlier.until < window.from);
            if is_established || !(falls_now || goes_on_from_fall) {
                is_fallen = false;
                sound.push(window);
            } else if let Some(fall) = falls.last_mut().filter(|_| is_fallen) {
                fall.after.push(window);
            } else {
                is_fallen = true;
                falls.push(Fall { before: sound.clone(), after: vec![window] });
            }
        }
        Self { sound, falls }
    }

    /// The fall that `latest` would land in. `None` is the newest snapshot as it is.
    pub fn at(&self, point: Option<Point>) -> Option<&Fall<'a>> {
        let newest = self.sound.iter().flat_map(|window| &window.bases).map(|it| it.summary.created).max();
        let is_meant = |window: &&Window| match point {
            None => window.bases.iter().any(|record| Some(record.summary.created) >= newest),
            Some(Point::End) => Some(window.known_end().time) >= newest,
            Some(point) => holds(window, point),
        };
        // A fast clock must not keep a fall the newest, once etcd has been restored and saved.
        let is_over = |window: &&Window| {
            let is_restored = |later: &&Window| later.first_revision >= BUMP && later.follows(window);
            point.is_none_or(|point| point == Point::End) && self.sound.iter().any(is_restored)
        };
        self.falls.iter().rfind(|fall| fall.after.iter().any(|window| is_meant(window) && !is_over(window)))
    }
}

/// Sorts by date, but each window after those that it is known to follow.
fn place_among(all: &[&Window], window: &Window) -> impl Ord + use<> {
    let has_predecessors = window.bases.first().is_some_and(|first| !first.summary.follows.is_empty());
    let others = if has_predecessors { all } else { &[] };
    let misleading: Vec<_> =
        others.iter().filter(|other| other.from >= window.from && window.follows(other)).collect();
    let date = misleading.iter().map(|other| other.from).fold(window.from, Timestamp::max);
    (date, misleading.len(), window.from, window.first_revision)
}

fn holds(window: &Window, point: Point) -> bool {
    let end = window.known_end();
    window.reaches(point, end.time, end.revision)
}

/// Whether `later` starts below where `earlier` had been by then.
///
/// Clocks differ and saves overlap, so a slightly lower revision a little later is no fall. Nor is a start that
/// draws level with `earlier` while that is still being recorded. What a save has seen for itself is beyond doubt.
fn fell(earlier: &Window, later: &Window) -> bool {
    let start = later.first_revision;
    if earlier.known_end().revision <= start || earlier.has_history_of(later) {
        return false;
    }
    let was_seen_higher = |base: &Record| {
        base.summary.revision > start
            && later.bases.first().is_some_and(|first| first.summary.follows.contains(&base.summary.name))
    };
    if earlier.bases.iter().any(was_seen_higher) {
        return true;
    }
    let last_shared = later.sightings().filter(|seen| seen.time <= earlier.until).max();
    let kept_up = last_shared.is_some_and(|seen| is_near(seen.revision, earlier.reached_by(seen.time)));
    let mut higher = earlier.sightings().filter(|seen| seen.time <= later.from && seen.revision > start);
    !kept_up
        && higher.any(|seen| later.from.duration_since(seen.time) > SKEW || !is_near(start, seen.revision))
}

impl Fall<'_> {
    pub fn refusal(&self, point: Option<Point>, now: Timestamp) -> Finding {
        let old =
            self.before.iter().map(|window| window.known_end()).max_by_key(|end| (end.revision, end.time));
        let new = self.after.iter().map(|window| window.known_end()).max();
        let mut evidence = Vec::new();
        evidence.extend(
            old.map(|end| format!("the old history reached revision {} at {}", end.revision, end.time)),
        );
        evidence.extend(self.after.first().zip(new).map(|(first, end)| {
            format!(
                "the new history started at revision {} at {}, and reached {} at {}",
                first.first_revision, first.from, end.revision, end.time
            )
        }));
        let mut remedy = Vec::new();
        remedy.extend(arguments(&self.before, point).map(|it| format!("For the old history, give `{it}`.")));
        remedy.extend(arguments(&self.after, point).map(|it| format!("For the new history, give `{it}`.")));
        remedy.push(format!(
            "If you started anew on purpose, `keelson snapshot save --name {STARTED_ANEW}-{}` into the same stores \
             makes `latest` mean the new history.",
            now.strftime("%Y%m%dT%H%M%SZ")
        ));
        Finding::error(
            Code::LatestAfterWipe,
            "etcd's revision fell, so `latest` may mean an etcd that came back empty",
        )
        .evidence(evidence.join("\n"))
        .remedy(remedy.join("\n"))
    }
}

/// What to give in place of `latest` for `point` in this history, or else for its end.
fn arguments(history: &[&Window], point: Option<Point>) -> Option<String> {
    let by_point = point.and_then(|point| {
        let bases = history.iter().filter(|window| holds(window, point)).flat_map(|window| &window.bases);
        let exactly = |record: &Record| {
            let summary = &record.summary;
            match point {
                Point::Time(time) if summary.created <= time => Some(format!("{} --at {time}", summary.name)),
                Point::Revision(revision) if summary.revision <= revision => {
                    Some(format!("{} --revision {revision}", summary.name))
                }
                _ => None,
            }
        };
        bases.rev().find_map(exactly)
    });
    by_point.or_else(|| {
        let window = history
            .iter()
            .filter(|window| !window.bases.is_empty())
            .max_by_key(|window| (window.last_revision, window.until))?;
        let base = window.bases.iter().rfind(|record| !record.summary.corrupt).or(window.bases.last())?;
        Some(format!("{}{}", base.summary.name, if point.is_some() { " --at end" } else { "" }))
    })
}
