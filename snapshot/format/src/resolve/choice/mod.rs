//! Which snapshot `latest` is, and which routes lead to a point. It never settles for an older one. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keelson_core::{Code, Finding};

use super::falls::Falls;
use super::{not_found, outdated};
use crate::catalog::Unusable;
use crate::changes::{Point, Route, Timeline, Window, routes};
use crate::open::CorruptAlarm;
use crate::{Record, Summary, misdated, naming};

/// What the stores hold of one cluster.
pub struct Choice {
    /// One for each store.
    timelines: Vec<Timeline>,
    /// Snapshots of which no store has a usable copy.
    unusable: Vec<Unusable>,
    /// Where etcd was when they were made, for those whose record tells.
    traces: Vec<Window>,
    now: Timestamp,
}

impl Choice {
    pub fn new(timelines: Vec<Timeline>, unusable: Vec<Unusable>, now: Timestamp) -> Self {
        let records = unusable.iter().filter_map(|it| it.record.as_ref());
        let traces =
            records.map(|record| Window::at(record.summary.created, record.summary.revision)).collect();
        Self { timelines, unusable, traces, now }
    }

    /// The newest snapshot.
    pub fn latest(&self) -> Result<&Record, Finding> {
        self.refuse_fall(None)?;
        let last_made = self.last_made().ok_or_else(|| not_found("any snapshot", "none is usable"))?;
        let newest = self.furthest_in_history_of(last_made);
        let summary = &newest.summary;
        if let Some(newer) = self.unusable.iter().find(|it| it.may_follow(summary)) {
            return Err(in_the_way(newer, &summary.name));
        }
        if let Some(lost) = self.lost_after(summary) {
            return Err(Finding::error(Code::LatestUnusable, format!("the newest snapshot, {lost}, is gone"))
                .evidence("only its changes are left")
                .remedy(format!(
                    "Add a store that has it with --from, or give `latest --at end`. To do without what it held, give `{}`.",
                    summary.name
                )));
        }
        if summary.corrupt {
            let refusal = CorruptAlarm { location: summary.name.clone() }.finding();
            let clean = self.records().filter(|record| !record.summary.corrupt);
            return Err(match clean.max_by_key(|record| by_date(record)) {
                Some(clean) => {
                    let remedy =
                        format!("{} The newest before it is {}.", refusal.remedy, clean.summary.name);
                    refusal.remedy(remedy)
                }
                None => refusal,
            });
        }
        Ok(newest)
    }

    /// The ways to `point`, best first and never none. `base` names the snapshot to start from; without it,
    /// `corrupt` names those that were found to carry the alarm, though their records do not say so.
    pub fn routes(
        &self,
        base: Option<&str>,
        point: Point,
        corrupt: &[String],
    ) -> Result<Vec<Route>, Finding> {
        let mut timelines = self.timelines.clone();
        match base {
            Some(name) => lend(&mut timelines, name),
            None => {
                self.refuse_fall(Some(point))?;
                self.drop_outdated(&mut timelines, point);
            }
        }
        let search = |mut timelines: Vec<Timeline>| {
            for window in timelines.iter_mut().flat_map(|timeline| &mut timeline.windows) {
                window.horizon = self.now + misdated::SKEW;
            }
            match base {
                Some(_) => routes(&timelines, base, point),
                None => routes_from_sound_bases(timelines, point, corrupt),
            }
        };
        let found = match search(timelines.clone()) {
            Err(gap) if matches!(gap.code, Code::ChangesMissing | Code::ChangesOutOfReach) => {
                through_all_stores(&timelines, point, gap, search)?
            }
            found => found?,
        };
        if let (Point::End, Some(Route { base, stop: Point::Revision(end), .. })) = (point, found.first()) {
            self.refuse_unusable_after(*end, base)?;
        }
        Ok(found)
    }

    /// Whether the newest that the stores hold is from an etcd that came back empty.
    pub fn came_back_empty(&self) -> bool {
        self.falls().at(Some(Point::End)).is_some()
    }

    fn windows(&self) -> impl Iterator<Item = &Window> {
        self.timelines.iter().flat_map(|timeline| &timeline.windows)
    }

    fn records(&self) -> impl Iterator<Item = &Record> {
        self.windows().flat_map(|window| &window.bases)
    }

    /// By date, among those that nothing shows to be older than their dates.
    fn last_made(&self) -> Option<&Record> {
        let all: Vec<_> = self.windows().collect();
        let is_overtaken = outdated::overtaken(&all);
        let predecessors = self.records().flat_map(|record| &record.summary.follows);
        let followed: BTreeSet<_> = predecessors.map(|it| (&it.name, it.created)).collect();
        let mut records: Vec<_> =
            self.windows().filter(|it| !is_overtaken(it)).flat_map(|it| &it.bases).collect();
        records.retain(|record| !followed.contains(&(&record.summary.name, record.summary.created)));
        let is_misdated = misdated::among(records.iter().map(|record| by_date(record)), self.now);
        records.iter().copied().filter(|record| !is_misdated(by_date(record))).max_by_key(|it| by_date(it))
    }

    /// A snapshot that was made after `newest`, and of which no store has more than its chain.
    fn lost_after(&self, newest: &Summary) -> Option<&str> {
        let listed = self.records().map(|it| &it.summary.name);
        let known: BTreeSet<&String> = listed.chain(self.unusable.iter().map(|it| &it.name)).collect();
        let chains = self.windows().flat_map(|window| &window.segments).map(|name| &name.snapshot);
        let is_later = |name: &&String| {
            naming::scheduled_at(name, &newest.cluster_id).is_some_and(|made| made > newest.created)
        };
        chains.filter(|name| !known.contains(name)).find(is_later).map(String::as_str)
    }

    /// Within one history, revisions tell which snapshot is the newest. A clock may have been set back.
    fn furthest_in_history_of<'a>(&'a self, record: &'a Record) -> &'a Record {
        let own: Vec<&Window> = self.windows().filter(|window| window.bases.contains(record)).collect();
        let alike = self.windows().filter(|window| own.iter().any(|own| own.has_history_of(window)));
        let further =
            alike.flat_map(|window| &window.bases).filter(|it| it.summary.revision > record.summary.revision);
        further.max_by_key(|it| (it.summary.revision, it.summary.created)).unwrap_or(record)
    }

    /// The newest history is meant, and a wrong date must not make another pass for it.
    fn drop_outdated(&self, timelines: &mut [Timeline], point: Point) {
        let all: Vec<_> = self.windows().collect();
        let is_overtaken = outdated::overtaken(&all);
        let counts =
            |window: &Window| !outdated::is_misdated(window, &all, self.now) && !is_overtaken(window);
        let can_do_without = match point {
            Point::End => true,
            Point::Revision(_) => {
                let restorable = all
                    .iter()
                    .filter(|it| !it.bases.is_empty() && it.reaches(point, it.until, it.last_revision));
                restorable.copied().any(counts)
            }
            Point::Time(_) => false,
        };
        if can_do_without {
            timelines.iter_mut().for_each(|timeline| timeline.windows.retain(counts));
        }
    }

    fn falls(&self) -> Falls<'_> {
        let all: Vec<_> = self.windows().collect();
        let windows = self.windows().chain(&self.traces);
        Falls::among(windows.filter(|window| !outdated::is_misdated(window, &all, self.now)).collect())
    }

    fn refuse_fall(&self, point: Option<Point>) -> Result<(), Finding> {
        self.falls().at(point).map_or(Ok(()), |fall| Err(fall.refusal(point, self.now)))
    }

    /// A snapshot that is unusable may hold more than the log, unless the log has its changes or went on after it.
    fn refuse_unusable_after(&self, end: i64, base: &Record) -> Result<(), Finding> {
        let ending = || self.windows().filter(|window| window.last_revision == end);
        let ended = ending().map(|window| window.until).max().unwrap_or(base.summary.created);
        let has_chain =
            |name: &str| self.windows().flat_map(|window| &window.segments).any(|it| it.snapshot == name);
        let may_hold_more = |it: &&Unusable| {
            let has_found_it =
                |record: &Record| ending().any(|window| window.found_by(&record.summary) == Some(end));
            (it.may_be_after(ended) || it.record.as_ref().is_some_and(has_found_it))
                && it.record.as_ref().is_none_or(|record| record.summary.revision != end)
                && !has_chain(&it.name)
        };
        match self.unusable.iter().find(may_hold_more) {
            Some(newer) => Err(in_the_way(newer, &format!("{} --revision {end}", base.summary.name))),
            None => Ok(()),
        }
    }
}

fn by_date(record: &Record) -> (Timestamp, i64) {
    (record.summary.created, record.summary.revision)
}

/// Each host keeps its own snapshots, and the one that is named can start another store's changes too.
fn lend(timelines: &mut [Timeline], name: &str) {
    let mut bases = timelines.iter().flat_map(|timeline| &timeline.windows).flat_map(|window| &window.bases);
    let Some(record) = bases.find(|record| record.summary.name == name).cloned() else { return };
    for timeline in timelines {
        let has_it = |window: &Window| window.bases.iter().any(|base| base.summary.name == name);
        if !timeline.windows.iter().any(has_it)
            && let Some(window) = timeline.windows.iter_mut().find(|window| window.surrounds(&record))
        {
            window.bases.push(record.clone());
        }
    }
}

/// One store may have the changes that another has lost. The replay checks each link by its hash.
fn through_all_stores(
    timelines: &[Timeline],
    point: Point,
    gap: Finding,
    search: impl Fn(Vec<Timeline>) -> Result<Vec<Route>, Finding>,
) -> Result<Vec<Route>, Finding> {
    if timelines.len() < 2 {
        return Err(gap);
    }
    let stops_short = |route: &Route| {
        let base = Window::of(&route.base, Vec::new());
        let alike = timelines
            .iter()
            .flat_map(|timeline| &timeline.windows)
            .filter(|it| it.is_on_etcd_of(&base) && !it.has_ended_before(&base));
        point == Point::End
            && alike.map(|it| it.known_end().revision).max().map(Point::Revision) != Some(route.stop)
    };
    match search(vec![Timeline::joined(timelines)]) {
        Ok(found) if !found.iter().any(stops_short) => {
            Ok(found.into_iter().map(Route::through_any_store).collect())
        }
        Err(narrower) if narrower.code == Code::ChangesMissing => Err(narrower),
        _ => Err(gap),
    }
}

/// The change log leads round a snapshot that carries the alarm CORRUPT, if an earlier one is there.
fn routes_from_sound_bases(
    mut timelines: Vec<Timeline>,
    point: Point,
    corrupt: &[String],
) -> Result<Vec<Route>, Finding> {
    let is_corrupt = |record: &Record| record.summary.corrupt || corrupt.contains(&record.summary.name);
    let found = routes(&timelines, None, point)?;
    let Some(avoided) = found.iter().find(|route| is_corrupt(&route.base)) else { return Ok(found) };
    for window in timelines.iter_mut().flat_map(|timeline| &mut timeline.windows) {
        window.bases.retain(|record| !is_corrupt(record));
    }
    routes(&timelines, None, point)
        .map_err(|_| CorruptAlarm { location: avoided.base.summary.name.clone() }.finding())
}

/// `instead` are the arguments for the older point.
fn in_the_way(newer: &Unusable, instead: &str) -> Finding {
    Finding::error(Code::LatestUnusable, format!("{} may be the newest snapshot, and is unusable", newer.name))
        .evidence(format!("{}: {}", newer.location, newer.fault))
        .remedy(format!(
            "Add a store that has it whole with --from. If only its record is lost, give its name. If the change log \
             goes past it, give `latest --at end`. To do without what it holds, give `{instead}`."
        ))
}

#[cfg(test)]
mod tests;
