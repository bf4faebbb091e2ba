//! Finds where etcd came back empty, by a fall of its revision. Pure.

use jiff::Timestamp;
use keelson_core::{Code, Finding};

use crate::BUMP;
use crate::changes::{Place, Point, Window};
use crate::misdated::{SKEW, is_near};
use crate::{Origin, Record, Summary};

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
        if let Some(anew) = declarations.max_by_key(|summary| summary.place()) {
            windows.retain(|window| goes_on_after(window, anew));
        }
        put_in_order(&mut windows);

        let (mut sound, mut falls) = (Vec::<&Window>::new(), Vec::<Fall>::new());
        let mut is_fallen = false;
        for window in windows {
            let fallen = falls.last().filter(|_| is_fallen).and_then(|fall| fall.after.last());
            // Only a restore's bump, or years of writes, takes an etcd this far.
            let is_established = window.first_revision >= BUMP
                && !sound.iter().any(|earlier| window.is_seen_to_fall_from(earlier))
                && fallen.is_none_or(|fallen| is_restored_since(window, fallen));
            let falls_now = sound.iter().any(|earlier| fell(earlier, window));
            // One member may come back empty while the others go on.
            let has_ended = |earlier: &&Window| earlier.until < window.from || has_not_moved(earlier, window);
            let goes_on_from_fall = is_fallen && sound.iter().all(has_ended);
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
        let is_meant = |window: &&Window| {
            let is_found =
                |summary: &&Summary| window.bases.iter().any(|it| it.summary.found(summary).is_some());
            let sound = self.sound.iter().flat_map(|sound| &sound.bases).map(|it| &it.summary);
            let newest = sound.filter(|summary| !is_found(summary)).map(|summary| summary.created).max();
            // A fast clock must not keep a fall the newest, once etcd has been restored and saved.
            let is_over =
                self.sound.iter().any(|later| later.first_revision >= BUMP && later.follows(window));
            match point {
                None => !is_over && window.bases.iter().any(|record| Some(record.summary.created) >= newest),
                Some(Point::End) => !is_over && Some(window.known_end().time) >= newest,
                Some(point) => holds(window, point),
            }
        };
        self.falls.iter().rfind(|fall| fall.after.iter().any(is_meant))
    }
}

fn put_in_order(windows: &mut [&Window]) {
    windows.sort_by_key(|window| (window.place(), window.first_revision));
    // Those that follow one date in the future share a place, and their own dates may be wrong as well.
    for index in (0..windows.len()).rev() {
        let (window, later) = (windows[index], &windows[index..]);
        let is_moved = window.place() != Place::at(window.from);
        if is_moved && let Some(last) = later.iter().rposition(|other| window.follows(other)) {
            windows[index..=index + last].rotate_left(1);
        }
    }
}

/// Whether anything of `window` is from after the snapshot `declaration`.
fn goes_on_after(window: &Window, declaration: &Summary) -> bool {
    let is_after = |base: &Record| base.summary == *declaration || base.summary.found(declaration).is_some();
    window.bases.iter().any(is_after)
        || (window.until >= declaration.created
            && window.found_by(declaration).is_none_or(|reached| reached < window.known_end().revision))
}

/// Whether `earlier` is still where the save that began `later` found it.
fn has_not_moved(earlier: &Window, later: &Window) -> bool {
    later.bases.first().and_then(|first| earlier.found_by(&first.summary))
        >= Some(earlier.known_end().revision)
}

fn is_restored_since(window: &Window, fallen: &Window) -> bool {
    !window.is_on_etcd_of(fallen) || window.first_revision.saturating_sub(fallen.last_revision) >= BUMP / 2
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
    if earlier.known_end().revision <= start || earlier.has_history_of(later) || earlier.follows(later) {
        return false;
    }
    if later.is_seen_to_fall_from(earlier) {
        return true;
    } else if is_passed_by(later, earlier) {
        return false;
    }
    let last_shared = later.sightings().filter(|seen| seen.time <= earlier.until).max();
    let kept_up = last_shared.is_some_and(|seen| is_near(seen.revision, earlier.reached_by(seen.time)));
    let mut higher = earlier.sightings().filter(|seen| seen.time <= later.from && seen.revision > start);
    !kept_up
        && higher.any(|seen| later.from.duration_since(seen.time) > SKEW || !is_near(start, seen.revision))
}

/// Whether `window` is a lone snapshot that a later save of `other` found stored, at a revision that it had left behind.
/// Then only a fast clock has put it last.
fn is_passed_by(window: &Window, other: &Window) -> bool {
    let [lone] = &window.bases[..] else { return false };
    let has_passed = |base: &Record| {
        base.summary.found(&lone.summary).is_some() && base.summary.revision > window.last_revision
    };
    window.segments.is_empty() && other.bases.iter().any(has_passed)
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
