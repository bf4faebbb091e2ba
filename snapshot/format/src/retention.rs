//! Which snapshots stay, and why. No I/O and no clock.

use std::time::Duration;

use jiff::Timestamp;
use keelson_core::units;
use serde::{Deserialize, Serialize};

const HOUR: i64 = 3600;
const DAY: i64 = 24 * HOUR;
/// The epoch was a Thursday, and weeks start on Monday.
const WEEK_OFFSET: i64 = 3 * DAY;

/// A snapshot stays while any rule keeps it. With no rule, all stay.
///
/// A tier keeps the newest snapshot of each of the last so many UTC hours, days or weeks that have one,
/// so an outage does not use it up.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Retention {
    pub last: Option<u32>,
    pub within: Option<Duration>,
    pub hourly: Option<u32>,
    pub daily: Option<u32>,
    pub weekly: Option<u32>,
}

impl Retention {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// For each of `times`, in any order, why it stays. One with no reason goes.
    pub(crate) fn reasons(&self, times: &[Timestamp], now: Timestamp) -> Vec<Vec<String>> {
        let mut reasons = vec![Vec::new(); times.len()];
        let mut newest_first: Vec<_> = (0..times.len()).rev().collect();
        newest_first.sort_by_key(|index| std::cmp::Reverse(times[*index]));
        // What a wrong clock dated in the future must not crowd out the true newest.
        let (future, past) = newest_first.split_at(newest_first.partition_point(|index| times[*index] > now));
        let mut keep = |index: &usize, why: String| reasons[*index].push(why);

        future.iter().for_each(|index| keep(index, "dated in the future".to_owned()));
        past.iter().take(1).for_each(|index| keep(index, "the newest".to_owned()));
        if self.is_empty() {
            past.iter().for_each(|index| keep(index, "no retention is set".to_owned()));
        }
        if let Some(last) = self.last {
            past.iter().take(last as usize).for_each(|index| keep(index, format!("one of the last {last}")));
        }
        if let Some(within) = self.within {
            let young =
                past.iter().filter(|index| now.duration_since(times[**index]).unsigned_abs() <= within);
            young.for_each(|index| keep(index, format!("younger than {}", units::duration(within))));
        }
        for (tier, count, length, offset) in [
            ("hourly", self.hourly, HOUR, 0),
            ("daily", self.daily, DAY, 0),
            ("weekly", self.weekly, 7 * DAY, WEEK_OFFSET),
        ] {
            let mut periods = past.to_vec();
            periods.dedup_by_key(|index| (times[*index].as_second() + offset).div_euclid(length));
            for (place, index) in (1..=count.unwrap_or(0)).zip(&periods) {
                keep(index, format!("{tier} {place}"));
            }
        }
        reasons
    }
}

/// Reads `last=24,within=48h,hourly=6,daily=7,weekly=4`, or any part of it.
impl std::str::FromStr for Retention {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut retention = Self::default();
        for rule in text.split(',').map(str::trim) {
            let invalid =
                || format!("{rule:?} is not a rule such as last=24, within=48h, hourly=6, daily=7, weekly=4");
            let (name, value) = rule.split_once('=').ok_or_else(invalid)?;
            let count = || value.parse().map(Some).map_err(|_| invalid());
            match name {
                "last" => retention.last = count()?,
                "hourly" => retention.hourly = count()?,
                "daily" => retention.daily = count()?,
                "weekly" => retention.weekly = count()?,
                "within" => retention.within = Some(units::parse_duration(value).ok_or_else(invalid)?),
                _ => return Err(invalid()),
            }
        }
        Ok(retention)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A Wednesday.
    const NOW: &str = "2026-01-14T12:30:00Z";

    fn kept(rules: &str, hours_ago: &[i64]) -> Vec<i64> {
        let now: Timestamp = NOW.parse().unwrap();
        let time = |hours: &i64| Timestamp::from_second(now.as_second() - hours * HOUR).unwrap();
        let reasons =
            rules.parse::<Retention>().unwrap().reasons(&Vec::from_iter(hours_ago.iter().map(time)), now);
        hours_ago.iter().zip(reasons).filter(|(_, why)| !why.is_empty()).map(|(hours, _)| *hours).collect()
    }

    #[test]
    fn each_rule_keeps_what_it_says_and_rules_add_up() {
        let hourly: Vec<_> = (0..500).collect();
        assert_eq!(kept("last=3", &hourly), [0, 1, 2]);
        assert_eq!(kept("within=2h", &hourly), [0, 1, 2]);
        assert_eq!(kept("hourly=2", &hourly), [0, 1]);
        assert_eq!(kept("daily=3", &hourly), [0, 13, 37]);
        assert_eq!(kept("weekly=3", &hourly), [0, 61, 229]);
        assert_eq!(kept("last=2,daily=2,weekly=2", &hourly), [0, 1, 13, 61]);
    }

    #[test]
    fn an_outage_longer_than_the_window_takes_neither_the_last_snapshot_nor_the_tiers() {
        assert_eq!(kept("within=1h", &[900, 901]), [900]);
        assert_eq!(kept("last=0", &[900, 901]), [900]);
        assert_eq!(kept("daily=2", &[900, 924, 948]), [900, 924]);
    }

    #[test]
    fn snapshots_from_a_wrong_clock_do_not_count() {
        assert_eq!(kept("last=1", &[-9000, 1, 2]), [-9000, 1]);
    }

    #[test]
    fn bad_rules_are_refused() {
        for text in ["", "last", "last=-1", "within=3", "monthly=1", "last=1,"] {
            assert!(text.parse::<Retention>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(128))]

        #[test]
        fn the_newest_stays_and_pruning_twice_changes_nothing(
            hours in prop::collection::btree_set(0..2000i64, 1..60),
            [last, within, hourly, daily, weekly] in prop::array::uniform5(0..6u32),
        ) {
            let rules = format!("last={last},within={within}h,hourly={hourly},daily={daily},weekly={weekly}");
            let hours = Vec::from_iter(hours);
            let once = kept(&rules, &hours);
            prop_assert_eq!(once[0], hours[0]);
            prop_assert_eq!(kept(&rules, &once), once);
        }
    }
}
