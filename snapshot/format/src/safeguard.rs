//! Keeps snapshots of a corrupt or emptied etcd from pushing out the good ones. No I/O and no clock.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::BUMP;
use crate::changes::Name;
use crate::misdated::is_near;
use crate::{Retention, Summary};

/// Two snapshots in a row, between which etcd's revision went back.
struct Fall<'a> {
    before: &'a Summary,
    after: &'a Summary,
    /// The highest revision that is known of the earlier history.
    reached: i64,
    /// The snapshot whose chain holds that revision. It can be older than `before`.
    logged_by: Option<&'a str>,
}

impl<'a> Fall<'a> {
    fn between(before: &'a Summary, after: &'a Summary, segments: &'a [Name]) -> Option<Self> {
        // A chain runs on a little past the next snapshot, so only what was recorded before that one counts.
        let span = before.created.as_millisecond() + 1..=after.created.as_millisecond();
        let recorded =
            segments.iter().filter(|name| span.contains(&name.until) && name.last > before.revision);
        let furthest = recorded.max_by_key(|name| name.last);
        // Every save sees a fall until etcd has climbed back, and only the first has to stay.
        let seen = after.fell_from().filter(|from| before == after || Some(*from) > before.fell_from());
        let reached = furthest.map_or(before.revision, |name| name.last).max(seen.unwrap_or(0));
        let logged_by = furthest.map(|name| name.snapshot.as_str());
        (after.revision < reached).then_some(Self { before, after, reached, logged_by })
    }

    /// Two hosts' clocks can explain a short fall, so passing the old revision makes up for it. An etcd that came
    /// back empty passes it too in time, without the data, so a long fall takes a restore.
    fn is_made_good_by(&self, later: &Summary) -> bool {
        let is_short = is_near(self.after.revision, self.reached);
        let is_restored = later.etcd_cluster_id != self.after.etcd_cluster_id
            || later.revision.saturating_sub(self.after.revision) >= BUMP / 2;
        later.revision >= self.reached && (is_short || is_restored)
    }

    fn reason(&self, name: &str, created: Timestamp) -> Option<String> {
        let fall = format!("etcd fell back from revision {} to {}", self.reached, self.after.revision);
        if name == self.after.name {
            // Without it, the store would forget the fall.
            return Some(format!("the first after {fall}"));
        }
        let is_last =
            name == self.before.name || (self.before.created..self.after.created).contains(&created);
        (is_last || self.logged_by == Some(name)).then(|| format!("the last before {fall}"))
    }
}

/// The falls that nothing has made good yet.
pub struct Safeguard<'a> {
    falls: Vec<Fall<'a>>,
}

impl<'a> Safeguard<'a> {
    /// From one cluster's snapshots, oldest first, and their segments.
    pub fn new(snapshots: &[&'a Summary], segments: &'a [Name], now: Timestamp) -> Self {
        let followed: BTreeSet<_> = snapshots.iter().flat_map(|it| &it.follows).map(|it| &it.name).collect();
        let has_place =
            |it: &Summary| it.created <= now || it.fell_from().is_some() || followed.contains(&it.name);
        let mut good: Vec<_> = snapshots.iter().copied().filter(|it| !it.corrupt && has_place(it)).collect();
        good.sort_by_key(|it| it.place());
        let falls = (0..good.len()).filter_map(|place| {
            // The first may have fallen from what another store holds.
            let fall = Fall::between(good[place.saturating_sub(1)], good[place], segments)?;
            (!good[place + 1..].iter().any(|later| fall.is_made_good_by(later))).then_some(fall)
        });
        Self { falls: falls.collect() }
    }

    /// Why a snapshot stays whatever the rules say.
    pub fn reasons(&self, name: &str, created: Timestamp) -> Vec<String> {
        self.falls.iter().filter_map(|fall| fall.reason(name, created)).collect()
    }

    /// For each of `snapshots`, why it stays. A corrupt one ages like any other, but takes no good one's place.
    pub fn judge(&self, snapshots: &[&Summary], retention: &Retention, now: Timestamp) -> Vec<Vec<String>> {
        let all: Vec<_> = snapshots.iter().map(|it| it.created).collect();
        let good: Vec<_> = snapshots.iter().filter(|it| !it.corrupt).map(|it| it.created).collect();
        let mut among_good = retention.reasons(&good, now).into_iter();
        let judged = snapshots.iter().zip(retention.reasons(&all, now)).map(|(snapshot, among_all)| {
            if snapshot.corrupt {
                return among_all;
            }
            let by_rule = among_good.next().into_iter().flatten();
            by_rule.chain(self.reasons(&snapshot.name, snapshot.created)).collect()
        });
        judged.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One a second, each named by its place.
    fn snapshots(revisions: &[i64]) -> Vec<Summary> {
        let snapshot = |(second, revision): (i64, &i64)| Summary {
            name: second.to_string(),
            created: Timestamp::from_second(second).unwrap(),
            revision: *revision,
            ..Summary::default()
        };
        (0..).zip(revisions).map(snapshot).collect()
    }

    fn kept(snapshots: &[Summary], segments: &[Name]) -> Vec<usize> {
        let (all, now) = (Vec::from_iter(snapshots), Timestamp::from_second(1000).unwrap());
        let reasons = Safeguard::new(&all, segments, now).judge(&all, &"last=1".parse().unwrap(), now);
        (0..all.len()).filter(|place| !reasons[*place].is_empty()).collect()
    }

    #[test]
    fn the_last_snapshot_before_a_wipe_stays_until_a_restore() {
        assert_eq!(kept(&snapshots(&[10, 30, 30, 40]), &[]), [3]);
        assert_eq!(kept(&snapshots(&[10, 30, 1, 5, 500]), &[]), [1, 2, 4]);
        assert_eq!(kept(&snapshots(&[51, 31, 60, 70]), &[]), [0, 1, 3]);
        assert_eq!(kept(&snapshots(&[30, 1, 9, 1, 2]), &[]), [0, 1, 2, 3, 4]);
        assert_eq!(kept(&snapshots(&[10, 30, 1, BUMP + 30]), &[]), [3]);
        assert_eq!(kept(&snapshots(&[BUMP + 30, 1, BUMP + 1]), &[]), [0, 1, 2]);
    }

    #[test]
    fn a_short_fall_is_over_when_the_revision_has_caught_up() {
        assert_eq!(kept(&snapshots(&[100, 98, 99]), &[]), [0, 1, 2]);
        assert_eq!(kept(&snapshots(&[100, 98, 101]), &[]), [2]);
    }

    #[test]
    fn a_fall_that_only_the_change_log_shows_counts_and_an_overlap_does_not() {
        let logged = |until| [Name { snapshot: "0".into(), last: 31, until, ..Name::default() }];
        assert_eq!(kept(&snapshots(&[1, 2, 40]), &logged(900)), [0, 1, 2]);
        assert_eq!(kept(&snapshots(&[1, 2, 3, 4]), &logged(1900)), [0, 1, 2, 3]);
        assert_eq!(kept(&snapshots(&[1, 2, 40]), &logged(1100)), [2]);
    }

    #[test]
    fn corrupt_snapshots_displace_no_good_one_and_go_in_their_turn() {
        let mut all = snapshots(&[10, 20, 20, 20, 30]);
        all[2..4].iter_mut().for_each(|snapshot| snapshot.corrupt = true);
        assert_eq!(kept(&all[..4], &[]), [1, 3]);
        assert_eq!(kept(&all, &[]), [4]);
    }
}
