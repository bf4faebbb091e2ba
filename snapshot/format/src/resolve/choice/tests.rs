use super::*;
use crate::BUMP;
use crate::Origin;
use crate::changes::{Name, Precedence, Sighting};

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

fn saved(name: &str, second: i64, revision: i64) -> Record {
    let origin = if name.starts_with("started-anew") { Origin::Manual } else { Origin::Scheduled };
    let summary = Summary { name: name.into(), created: at(second), origin, revision, ..Summary::default() };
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
    routes
        .map_or_else(|finding| finding.code.as_str().to_owned(), |routes| routes[0].base.summary.name.clone())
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
    let choice = Choice::new(vec![in_a_store("a", 10, 5020), in_a_store("b", 70, 5000)], Vec::new(), at(99));
    assert_eq!((latest(&choice), base(&choice, None, Point::End).as_str()), ("a", "a"));
}

/// Saves into one store, each after all that is there.
#[derive(Default)]
struct Saves {
    records: Vec<Record>,
    log: Vec<Name>,
}

impl Saves {
    fn then(mut self, name: &str, second: i64, revision: i64) -> Self {
        let mut record = saved(name, second, revision);
        record.summary.origin =
            if name.starts_with("scheduled") { Origin::Scheduled } else { Origin::Manual };
        let stored = Timeline::new(&self.records, self.log.clone()).stored();
        let made = Precedence::after(&stored, Sighting { time: at(second), revision }, record.summary.origin);
        (record.summary.created, record.summary.follows) = (made.created, made.follows);
        self.records.push(record);
        self.records.sort_by_key(|record| record.summary.created);
        self
    }

    fn logging(mut self, name: Name) -> Self {
        self.log.push(name);
        self
    }

    /// `latest`, which `--at end` must start from too, both now and when no date lies in the future.
    #[track_caller]
    fn gives(self, wanted: &str) -> Self {
        for now in [2000, 100_000] {
            let choice =
                Choice::new(vec![Timeline::new(&self.records, self.log.clone())], Vec::new(), at(now));
            assert_eq!(
                (latest(&choice), base(&choice, None, Point::End).as_str()),
                (wanted, wanted),
                "at {now}"
            );
        }
        self
    }
}

const REFUSED: &str = "latest-after-wipe";

#[test]
fn no_clock_hides_a_fall_or_its_end() {
    let errors = [-900, -120, 0, 120, 9000];
    for (start, old, empty, anew) in errors.into_iter().flat_map(|old| {
        errors.into_iter().flat_map(move |empty| {
            errors.into_iter().flat_map(move |anew| [0, BUMP].map(|start| (start, old, empty, anew)))
        })
    }) {
        println!("from {start}, with clocks wrong by {old}, {empty} and {anew} s");
        let fallen = || {
            let saves = Saves::default().then("old", 1000 + old, start + 30);
            let saves = saves.then("empty", 1010 + empty, start + 1).gives(REFUSED);
            saves.then("passed", 1020, start + 41).gives(REFUSED)
        };
        fallen().then("restored", 1030 + anew, start + 41 + BUMP).gives("restored");
        let saves = fallen().then("started-anew", 1030 + anew, start + 50).gives("started-anew");
        saves.then("next", 1040, start + 60).gives("next").then("again", 1050, start + 2).gives(REFUSED);
    }
}

#[test]
fn a_name_that_is_used_again_is_another_snapshot() {
    let mut saves = Saves::default().then("nightly", 10, 31).then("started-anew", 20, 1);
    saves.records.remove(0);
    saves.then("nightly", 30, 51).gives("nightly");
}

#[test]
fn a_manual_save_sees_how_far_the_log_has_got() {
    let logged = || Saves::default().then("scheduled", 10, 101).logging(changes("scheduled", 102, 109, 15));
    logged().then("rolled-back", 20, 102).gives(REFUSED);
    let beside = logged().then("fast", 1500, 110).logging(changes("scheduled", 110, 120, 25));
    beside.then("scheduled-2", 30, 120).gives("scheduled-2");
}

#[test]
fn a_damaged_snapshot_is_in_the_way_although_its_date_is_earlier() {
    let mut records = Saves::default().then("first", 40, 54).then("second", 20, 56).records;
    let record = Some(records.remove(0));
    let damaged =
        Unusable { name: "second".into(), location: String::new(), fault: String::new(), record, made: None };
    let choice = choice(&records, Vec::new(), vec![damaged]);
    assert_eq!(
        (latest(&choice), base(&choice, None, Point::End).as_str()),
        ("latest-unusable", "latest-unusable")
    );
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
