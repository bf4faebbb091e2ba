//! What a clock that was far ahead has dated would stay the newest for ever. Pure.

use jiff::{SignedDuration, Timestamp};

/// What honest clocks may differ by.
pub const SKEW: SignedDuration = SignedDuration::from_mins(5);

/// Whether clocks that differ by [`SKEW`] could have put these revisions in the wrong order.
pub(crate) fn is_near(low: i64, high: i64) -> bool {
    high.saturating_sub(low) <= high / 10
}

/// Gives the test for one of `all`, each a time and a revision: it lies in the future, and one that does not has
/// gone further. The time alone would not do, since it may be this clock that is wrong.
pub fn among<All: Iterator<Item = (Timestamp, i64)>>(
    all: All,
    now: Timestamp,
) -> impl Fn((Timestamp, i64)) -> bool + use<All> {
    let horizon = now + SKEW;
    let reached = all.filter(|(time, _)| *time <= horizon).map(|(_, revision)| revision).max();
    move |(time, revision)| time > horizon && Some(revision) < reached
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_in_the_future_is_wrong_only_if_the_present_has_gone_further() {
        let at = |hour: i64, revision| (Timestamp::from_second(hour * 3600).unwrap(), revision);
        let all = [at(1, 10), at(900, 20), at(3, 30), at(901, 40)];
        assert_eq!(all.map(among(all.into_iter(), at(4, 0).0)), [false, true, false, false]);
        // This clock is behind them all.
        assert_eq!(all.map(among(all.into_iter(), at(0, 0).0)), [false; 4]);
    }
}
