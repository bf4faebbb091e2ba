//! Windows whose dates make them look newer than they are. Pure.

use jiff::Timestamp;

use crate::Origin;
use crate::changes::Window;
use crate::misdated::{SKEW, is_near};

/// It ends in the future, and another that does not has gone further since. The time alone would not do, since it
/// may be this clock that is wrong.
pub(super) fn is_misdated(window: &Window, all: &[&Window], now: Timestamp) -> bool {
    let (end, horizon) = (window.known_end(), now + SKEW);
    if end.time <= horizon {
        return false;
    }
    let last_sound = window.sightings().map(|seen| seen.time).filter(|time| *time <= horizon).max();
    let mut higher = all.iter().filter(|other| other.known_end().revision > end.revision);
    // Where a save has seen the order, no clock is asked.
    let is_placed = all.iter().any(|other| other.follows(window) || window.is_seen_to_fall_from(other));
    let is_sound_and_later = |time| time <= horizon && Some(time) >= last_sound;
    !is_placed && higher.any(|other| is_sound_and_later(other.known_end().time))
}

/// Gives the test for whether one of `all` has been left behind by a snapshot with an earlier date.
pub(super) fn overtaken<'a>(all: &'a [&'a Window]) -> impl Fn(&Window) -> bool + 'a {
    let bases = all.iter().flat_map(|window| &window.bases);
    let followers: Vec<_> = bases.filter(|base| !base.summary.follows.is_empty()).collect();
    let newest = all.iter().map(|window| window.from).max().unwrap_or(Timestamp::MIN);
    let recent: Vec<_> = all.iter().filter(|it| newest.duration_since(it.until) <= SKEW).collect();
    move |window| {
        let end = window.known_end();
        let is_followed = followers.iter().any(|later| {
            let summary = &later.summary;
            let has_ended = |reached| reached >= end.revision || summary.revision > end.revision;
            // At an equal revision, either will do.
            summary.revision != end.revision
                && summary.created < end.time
                && window.found_by(summary).is_some_and(has_ended)
        });
        is_followed || recent.iter().any(|other| lags_by_a_clock(window, other))
    }
}

/// Two hosts that save by hand, each into its own store, cannot know of each other.
fn lags_by_a_clock(window: &Window, other: &Window) -> bool {
    let is_manual =
        window.segments.is_empty() && window.bases.iter().all(|it| it.summary.origin == Origin::Manual);
    is_manual
        && other.until <= window.from
        && other.last_revision > window.last_revision
        && is_near(window.last_revision, other.last_revision)
        && window.is_on_etcd_of(other)
        && !window.follows(other)
}
