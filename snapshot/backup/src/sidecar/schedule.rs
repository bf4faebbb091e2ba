//! When a snapshot is due. No I/O and no clock.

use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::Timestamp;
use jiff::tz::TimeZone;
use keelson_core::{Code, Finding, units};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const SLOWEST_RETRY: Duration = Duration::from_secs(300);

#[derive(Debug, Clone)]
pub struct Schedule(Rule);

#[derive(Debug, Clone)]
enum Rule {
    Every(Duration),
    Cron(Box<Cron>),
}

impl Schedule {
    pub fn every(interval: Duration) -> Result<Self, Finding> {
        match interval >= Duration::from_secs(1) {
            true => Ok(Self(Rule::Every(interval))),
            false => Err(invalid("the interval is under a second")),
        }
    }

    /// Five fields, or a name such as `@daily`, in UTC.
    pub fn cron(expression: &str) -> Result<Self, Finding> {
        let parser =
            CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true);
        let cron =
            parser.build().parse(expression).map_err(|error| invalid(format!("{expression:?}: {error}")))?;
        let schedule = Self(Rule::Cron(Box::new(cron)));
        if schedule.after(Timestamp::UNIX_EPOCH) == Timestamp::MAX {
            return Err(invalid(format!("{expression:?} matches no date")));
        }
        Ok(schedule)
    }

    /// When the next one is due, if the last was made at `last`.
    pub(super) fn after(&self, last: Timestamp) -> Timestamp {
        match &self.0 {
            Rule::Every(interval) => plus(last, *interval),
            Rule::Cron(cron) => {
                let last = Timestamp::from_second(last.as_second()).unwrap_or(last);
                let next = cron.find_next_occurrence(&last.to_zoned_datetime(TimeZone::UTC), false);
                next.map_or(Timestamp::MAX, |next| next.timestamp())
            }
        }
    }
}

impl std::fmt::Display for Schedule {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.0 {
            Rule::Every(interval) => write!(f, "every {}", units::duration(*interval)),
            Rule::Cron(cron) => write!(f, "at \"{}\" (UTC)", cron.as_str()),
        }
    }
}

fn invalid(why: impl Into<String>) -> Finding {
    Finding::error(Code::ScheduleInvalid, "the snapshot schedule cannot be used")
        .evidence(why)
        .remedy("Give an interval such as 1h, or a cron expression of five fields such as \"0 */6 * * *\".")
}

pub(super) fn plus(time: Timestamp, span: Duration) -> Timestamp {
    time.checked_add(span).unwrap_or(Timestamp::MAX)
}

/// Pauses that double with each failure in a row.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Backoff {
    pub failures: u32,
    pub until: Timestamp,
}

impl Backoff {
    pub fn fail(&mut self, now: Timestamp) {
        self.failures += 1;
        self.until = plus(now, self.pause());
    }

    fn pause(&self) -> Duration {
        FIRST_RETRY.saturating_mul(1 << self.failures.saturating_sub(1).min(16)).min(SLOWEST_RETRY)
    }

    /// A clock that is set back must not lengthen the pause by as much.
    pub fn is_over(&self, now: Timestamp) -> bool {
        self.until <= now || self.until > plus(now, SLOWEST_RETRY)
    }
}

/// One store's turn.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Turn {
    /// The last snapshot that it has, or is owed.
    pub covered: Option<Timestamp>,
    /// Something happened that calls for a snapshot ahead of the schedule.
    pub wanted: bool,
    pub backoff: Backoff,
}

impl Turn {
    pub fn due(&self, schedule: &Schedule) -> Timestamp {
        let planned = self.covered.filter(|_| !self.wanted).map(|last| schedule.after(last));
        planned.unwrap_or(Timestamp::UNIX_EPOCH).max(self.backoff.until)
    }

    /// A clock that is set back must not postpone snapshots by as much.
    pub fn follow_clock(&mut self, now: Timestamp) {
        self.covered = self.covered.map(|covered| covered.min(now));
        self.backoff.until = self.backoff.until.min(plus(now, self.backoff.pause()));
    }
}

/// Which of the `open` stores get a snapshot now. All get one that is taken by schedule, which keeps them in
/// step. A retry goes only where it is needed, so that it does not push others' history out.
pub(super) fn targets(turns: &[Turn], open: &[usize], schedule: &Schedule, now: Timestamp) -> Vec<usize> {
    let due: Vec<_> = open.iter().copied().filter(|index| turns[*index].due(schedule) <= now).collect();
    if due.iter().all(|index| turns[*index].backoff.failures > 0) { due } else { open.to_vec() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(time: &str) -> Timestamp {
        format!("2026-01-14T{time}Z").parse().unwrap()
    }

    fn covered(time: &str) -> Turn {
        Turn { covered: Some(at(time)), ..Turn::default() }
    }

    #[test]
    fn a_restart_takes_a_snapshot_only_if_one_is_overdue() {
        for schedule in [Schedule::every(Duration::from_secs(3600)), Schedule::cron("0 * * * *")] {
            let schedule = schedule.unwrap();
            let is_due = |turn: Turn| targets(&[turn], &[0], &schedule, at("12:30:00")) == [0];
            assert!(is_due(Turn::default()) && is_due(covered("11:00:00.2")), "{schedule}");
            assert!(!is_due(covered("12:00:00.2")), "{schedule}");
            assert!(is_due(Turn { wanted: true, ..covered("12:29:00") }), "{schedule}");
        }
    }

    #[test]
    fn a_retry_goes_only_to_the_store_that_failed() {
        let schedule = Schedule::every(Duration::from_secs(3600)).unwrap();
        let mut turns = [covered("12:00:00"), covered("11:00:00")];
        turns[1].backoff.fail(at("12:00:00"));
        assert_eq!(targets(&turns, &[0, 1], &schedule, at("12:00:01")), [0; 0]);
        assert_eq!(targets(&turns, &[0, 1], &schedule, at("12:00:02")), [1]);
        assert_eq!(targets(&turns, &[0, 1], &schedule, at("13:00:00")), [0, 1]);
        assert_eq!(targets(&turns, &[0], &schedule, at("13:00:00")), [0]);
    }

    #[test]
    fn a_clock_set_back_costs_at_most_one_interval() {
        let mut turn = covered("23:00:00");
        turn.follow_clock(at("01:00:00"));
        assert_eq!(turn.due(&Schedule::every(Duration::from_secs(3600)).unwrap()), at("02:00:00"));
    }

    #[test]
    fn a_schedule_that_would_never_or_always_fire_is_refused() {
        for expression in ["", "@every 1h", "* * * * * *", "61 * * * *", "0 0 30 2 *"] {
            assert!(Schedule::cron(expression).is_err(), "{expression}");
        }
        assert!(Schedule::every(Duration::ZERO).is_err());
        assert_eq!(
            Schedule::cron("@daily").unwrap().after(at("00:00:00")).to_string(),
            "2026-01-15T00:00:00Z"
        );
    }
}
