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
        let place = |record: &Record| (record.summary.created, record.summary.revision);
        let all: Vec<_> = self.windows().collect();
        let is_overtaken = outdated::overtaken(&all);
        let mut records: Vec<&Record> = all.iter().flat_map(|window| &window.bases).collect();
        records.sort_by_key(|record| place(record));
        let followed: BTreeSet<_> = records.iter().flat_map(|record| &record.summary.follows).collect();
        let candidates = all.iter().filter(|window| !is_overtaken(window)).flat_map(|window| &window.bases);
        let candidates: Vec<_> =
            candidates.filter(|record| !followed.contains(&record.summary.name)).collect();
        let is_misdated = misdated::among(candidates.iter().map(|record| place(record)), self.now);
        let sound = candidates.iter().copied().filter(|record| !is_misdated(place(record)));
        let last_dated = sound
            .max_by_key(|record| place(record))
            .ok_or_else(|| not_found("any snapshot", "none is usable"))?;
        let newest = self.furthest_in_history_of(last_dated);
        let summary = &newest.summary;
        if let Some(newer) = self.unusable.iter().find(|it| it.may_be_after(summary.created)) {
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
            return Err(match records.iter().rfind(|record| !record.summary.corrupt) {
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
            None => self.refuse_fall(Some(point))?,
        }
        if base.is_none() && point == Point::End {
            let all: Vec<_> = self.windows().collect();
            let is_overtaken = outdated::overtaken(&all);
            let counts =
                |window: &Window| !outdated::is_misdated(window, &all, self.now) && !is_overtaken(window);
            timelines.iter_mut().for_each(|timeline| timeline.windows.retain(counts));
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

    /// A snapshot that was made after `newest`, and of which no store has more than its chain.
    fn lost_after(&self, newest: &Summary) -> Option<&str> {
        let listed = self.windows().flat_map(|window| &window.bases).map(|it| &it.summary.name);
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
        let ending = self.windows().filter(|window| window.last_revision == end);
        let ended = ending.map(|window| window.until).max().unwrap_or(base.summary.created);
        let has_chain =
            |name: &str| self.windows().flat_map(|window| &window.segments).any(|it| it.snapshot == name);
        let may_hold_more = |it: &&Unusable| {
            it.may_be_after(ended)
                && it.record.as_ref().is_none_or(|record| record.summary.revision != end)
                && !has_chain(&it.name)
        };
        match self.unusable.iter().find(may_hold_more) {
            Some(newer) => Err(in_the_way(newer, &format!("{} --revision {end}", base.summary.name))),
            None => Ok(()),
        }
    }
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
        let alike =
            timelines.iter().flat_map(|timeline| &timeline.windows).filter(|it| it.is_on_etcd_of(&base));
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
mod tests {
    use super::*;
    use crate::BUMP;
    use crate::Origin;
    use crate::changes::Name;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn saved(name: &str, second: i64, revision: i64) -> Record {
        let origin = if name.starts_with("started-anew") { Origin::Manual } else { Origin::Scheduled };
        let summary =
            Summary { name: name.into(), created: at(second), origin, revision, ..Summary::default() };
        Record { format: 2, summary, size: 0, encrypted: false, owed_to: Vec::new() }
    }

    fn changes(snapshot: &str, first: i64, last: i64, second: i64) -> Name {
        let (snapshot, history, time) = (snapshot.to_owned(), "h".to_owned(), second * 1000);
        Name { snapshot, first, last, from: time, until: time, history, ..Name::default() }
    }

    fn choice(records: &[Record], segments: Vec<Name>, unusable: Vec<Unusable>) -> Choice {
        Choice::new(vec![Timeline::new(records, segments)], unusable, at(100_000))
    }

    fn latest(choice: &Choice) -> &str {
        choice.latest().map_or_else(|finding| finding.code.as_str(), |record| record.summary.name.as_str())
    }

    fn base(choice: &Choice, named: Option<&str>, point: Point) -> String {
        let routes = choice.routes(named, point, &[]);
        routes.map_or_else(
            |finding| finding.code.as_str().to_owned(),
            |routes| routes[0].base.summary.name.clone(),
        )
    }

    #[test]
    fn latest_never_means_an_etcd_that_came_back_empty() {
        let wiped = [saved("old", 10, 30), saved("empty", 20, 1), saved("passed", 30, 50)];
        let then = |more: &[Record]| choice(&[wiped.as_slice(), more].concat(), Vec::new(), Vec::new());
        assert_eq!(latest(&then(&[])), "latest-after-wipe");
        assert_eq!(base(&then(&[]), None, Point::End), "latest-after-wipe");
        assert_eq!(base(&then(&[]), None, Point::Time(at(10))), "old");
        assert_eq!(base(&then(&[]), Some("old"), Point::End), "old");
        let remedy = then(&[]).routes(None, Point::End, &[]).unwrap_err().remedy;
        assert!(remedy.contains("`old --at end`") && remedy.contains("`passed --at end`"), "{remedy}");

        let restored = || saved("restored", 40, BUMP + 30);
        assert_eq!(latest(&then(&[restored()])), "restored");
        assert_eq!(base(&then(&[restored()]), None, Point::Revision(50)), "latest-after-wipe");
        assert_eq!(latest(&then(&[restored(), saved("again", 50, 1)])), "latest-after-wipe");

        let anew = || saved("started-anew-1", 40, 60);
        assert_eq!(latest(&then(&[anew(), saved("next", 50, 70)])), "next");
        assert_eq!(latest(&then(&[anew(), saved("again", 50, 1)])), "latest-after-wipe");
    }

    #[test]
    fn a_clock_that_was_set_back_neither_hides_the_newest_nor_looks_like_a_wipe() {
        for step in [120, 3600] {
            let records = [saved("second", 5000 - step, 105), saved("first", 5000, 11)];
            let log = vec![changes("first", 12, 105, 5001), changes("second", 106, 106, 5001 - step)];
            let choice = choice(&records, log, Vec::new());
            assert_eq!(latest(&choice), "second");
            assert_eq!(choice.routes(None, Point::End, &[]).unwrap()[0].stop, Point::Revision(106));
        }
    }

    #[test]
    fn the_chain_of_a_later_snapshot_that_is_gone_is_in_the_way() {
        let with_chain_of = |second| {
            let gone = naming::generate(at(second), Origin::Scheduled, "");
            choice(&[saved("a", 10, 10)], vec![changes(&gone, 11, 12, second)], Vec::new())
        };
        assert_eq!(latest(&with_chain_of(20)), "latest-unusable");
        assert_eq!(base(&with_chain_of(20), None, Point::End), "a");
        assert_eq!(latest(&with_chain_of(10)), "a");
    }

    #[test]
    fn the_fall_may_show_only_in_the_log_or_in_another_store() {
        let logged = Timeline::new(&[saved("old", 10, 1)], vec![changes("old", 2, 30, 15)]);
        let other = Timeline::new(&[saved("empty", 20, 3)], Vec::new());
        assert_eq!(latest(&Choice::new(vec![logged, other], Vec::new(), at(99))), "latest-after-wipe");
    }

    #[test]
    fn clocks_that_differ_and_a_second_restore_are_no_fall() {
        let of = |records: &[Record]| choice(records, Vec::new(), Vec::new());
        assert_eq!(latest(&of(&[saved("a", 10, 5020), saved("b", 12, 5000)])), "b");
        assert_eq!(latest(&of(&[saved("a", 10, 5020), saved("b", 9000, 5000)])), "latest-after-wipe");
        assert_eq!(latest(&of(&[saved("a", 10, 2 * BUMP), saved("b", 9000, BUMP + 7)])), "b");

        let first = Timeline::new(&[saved("a", 10, 40)], vec![changes("a", 41, 900, 61)]);
        let in_another_store = Name { history: "other".into(), ..changes("b", 21, 890, 60) };
        let second = Timeline::new(&[saved("b", 11, 20)], vec![in_another_store]);
        assert_eq!(latest(&Choice::new(vec![first, second], Vec::new(), at(99))), "b");
    }

    #[test]
    fn manual_snapshots_in_two_stores_are_ordered_by_revision_where_clocks_may_differ() {
        let in_a_store = |name, second, revision| {
            let mut record = saved(name, second, revision);
            record.summary.origin = Origin::Manual;
            Timeline::new(&[record], Vec::new())
        };
        let choice =
            Choice::new(vec![in_a_store("a", 10, 5020), in_a_store("b", 70, 5000)], Vec::new(), at(99));
        assert_eq!((latest(&choice), base(&choice, None, Point::End).as_str()), ("a", "a"));
    }

    fn following(name: &str, mut record: Record) -> Record {
        record.summary.follows.push(name.into());
        record
    }

    #[test]
    fn a_fall_that_a_fast_clock_has_dated_is_a_fall_until_a_restore() {
        let mut records = vec![saved("old", 10, 30), following("old", saved("lower", 200_000, 29))];
        let fallen = choice(&records, Vec::new(), Vec::new());
        assert_eq!(latest(&fallen), "latest-after-wipe");
        assert_eq!(base(&fallen, None, Point::End), "latest-after-wipe");

        records.insert(1, following("lower", saved("restored", 20, BUMP + 30)));
        let restored = choice(&records, Vec::new(), Vec::new());
        assert_eq!((latest(&restored), base(&restored, None, Point::End).as_str()), ("restored", "restored"));
    }

    #[test]
    fn a_newer_snapshot_that_is_unusable_is_in_the_way_unless_the_log_goes_past_it() {
        let lost = |made: Option<i64>| {
            let (name, made) = ("lost".to_owned(), made.map(at));
            vec![Unusable { location: name.clone(), name, fault: String::new(), record: None, made }]
        };
        let with = |made, segments| choice(&[saved("a", 10, 10)], segments, lost(made));
        assert_eq!(latest(&with(Some(5), Vec::new())), "a");
        assert_eq!(latest(&with(Some(20), Vec::new())), "latest-unusable");
        assert_eq!(latest(&with(None, Vec::new())), "latest-unusable");
        for (segment, wanted) in [
            (changes("a", 11, 15, 15), "latest-unusable"),
            (changes("a", 11, 15, 25), "a"),
            (changes("lost", 11, 15, 20), "a"),
        ] {
            assert_eq!(base(&with(Some(20), vec![segment]), None, Point::End), wanted);
        }
    }

    #[test]
    fn a_snapshot_with_the_alarm_corrupt_is_gone_round_or_refused() {
        let mut records = [saved("a", 10, 10), saved("b", 20, 20)];
        let logged = |records: &[Record]| choice(records, vec![changes("a", 11, 20, 15)], Vec::new());
        let unmarked = logged(&records).routes(None, Point::End, &["b".to_owned()]).unwrap();
        assert_eq!(unmarked[0].base.summary.name, "a");

        records[1].summary.corrupt = true;
        assert_eq!(latest(&logged(&records)), "snapshot-had-corrupt");
        assert_eq!(base(&logged(&records), None, Point::End), "a");
        assert_eq!(base(&logged(&records), Some("b"), Point::End), "b");
        assert_eq!(base(&choice(&records, Vec::new(), Vec::new()), None, Point::End), "snapshot-had-corrupt");
    }

    #[test]
    fn a_named_snapshot_is_carried_to_the_end_in_whichever_store_has_the_most() {
        let behind = Timeline::new(&[saved("a", 20, 20)], vec![changes("a", 21, 25, 25)]);
        let ahead = Timeline::new(&[saved("b", 10, 10)], vec![changes("b", 11, 30, 30)]);
        let routes = Choice::new(vec![behind, ahead], Vec::new(), at(99)).routes(Some("a"), Point::End, &[]);
        let best = routes.unwrap().remove(0);
        assert_eq!((best.store, best.stop), (Some(1), Point::Revision(30)));
    }
}
