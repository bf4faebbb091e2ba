//! Dates for the change log, which never go back although the clock may. Pure.

use jiff::Timestamp;
use tokio::time::Instant;

/// Two clocks are not read at the same instant, so a smaller step is not told from that.
const LEAST_STEP_MS: i64 = 500;

/// All times are Unix milliseconds.
pub(super) struct Dates {
    clock: i64,
    read_at: Instant,
    current: i64,
}

impl Dates {
    pub fn new(clock: Timestamp, now: Instant) -> Self {
        Self { clock: clock.as_millisecond(), read_at: now, current: clock.as_millisecond() }
    }

    /// After a step back, dates stay at what the clock would have shown, until it gets there. Any earlier date would
    /// put a write before a time that was noted before the step.
    pub fn read(&mut self, clock: Timestamp, now: Instant) {
        let elapsed = i64::try_from(now.duration_since(self.read_at).as_millis()).unwrap_or(i64::MAX);
        let expected = self.clock.saturating_add(elapsed);
        (self.clock, self.read_at) = (clock.as_millisecond(), now);
        let was_set_back = expected.saturating_sub(self.clock) > LEAST_STEP_MS;
        self.current = self.current.max(if was_set_back { expected } else { self.clock });
    }

    pub fn current(&self) -> i64 {
        self.current
    }

    /// Whether the date is waiting for the clock, and so tells only that a write had been made by then.
    pub fn is_held_back(&self) -> bool {
        self.current - self.clock > LEAST_STEP_MS
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_write_after_a_step_back_is_dated_after_the_step_and_marked() {
        let (start, at) = (Instant::now(), |second| Timestamp::from_second(second).unwrap());
        let mut dates = Dates::new(at(100), start);
        let mut read = |elapsed, clock| {
            dates.read(at(clock), start + Duration::from_secs(elapsed));
            (dates.current() / 1000, dates.is_held_back())
        };
        assert_eq!(read(1, 101), (101, false));
        assert_eq!(read(5, 95), (105, true));
        assert_eq!(read(10, 100), (105, true));
        assert_eq!(read(16, 106), (106, false));
        assert_eq!(read(17, 500), (500, false));
    }
}
