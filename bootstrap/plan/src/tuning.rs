//! Timeouts that keep a slow disk from toppling the control plane.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Three wide steps, kept in the state and only ever raised, so that settings do not flap between runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tuning {
    #[default]
    Normal,
    Slow,
    VerySlow,
}

/// Fewer fsyncs than this would let the writes of a start-up decide.
const LEAST_FSYNCS: u32 = 1000;
/// etcd syncs its log one write after another, so a busy spell adds at most its own length to their total.
const BUSY_SPELL: Duration = Duration::from_secs(180);
/// A disk that syncs faster than this meets etcd's guidance.
const HEALTHY_FSYNC: Duration = Duration::from_millis(10);

impl Tuning {
    /// The mean of a running etcd's fsyncs, without what one busy spell can have added. `None` if there are too few.
    pub fn lasting_fsync(total: Duration, count: u32) -> Option<Duration> {
        (count >= LEAST_FSYNCS).then(|| total.saturating_sub(BUSY_SPELL) / count)
    }

    /// Whether a probe bears out a slow past. Its load is lighter than etcd's, so it is held to a lower limit.
    pub fn is_still_slow(probed_fsync: Duration) -> bool {
        probed_fsync >= HEALTHY_FSYNC
    }

    /// A heartbeat waits behind an fsync, so it must be several fsyncs long.
    pub fn for_fsync(typical: Duration) -> Self {
        match typical.as_millis() {
            0..40 => Self::Normal,
            40..400 => Self::Slow,
            _ => Self::VerySlow,
        }
    }

    /// etcd's heartbeat and election timeout, in milliseconds.
    pub fn raft(self) -> (u32, u32) {
        match self {
            Self::Normal => (100, 1000),
            Self::Slow => (500, 5000),
            Self::VerySlow => (2000, 20_000),
        }
    }

    /// A controller's lease duration, renewal deadline and retry period, in seconds.
    pub fn lease(self) -> (u32, u32, u32) {
        match self {
            Self::Normal => (15, 10, 2),
            Self::Slow => (60, 40, 5),
            Self::VerySlow => (120, 90, 10),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn level(total_seconds: u64, count: u32) -> Option<Tuning> {
        Tuning::lasting_fsync(Duration::from_secs(total_seconds), count).map(Tuning::for_fsync)
    }

    #[test]
    fn a_busy_spell_raises_no_level_and_a_slow_disk_does() {
        // A young etcd with a mean of 47 ms, and one whose disk stood still for three minutes.
        assert_eq!([level(56, 1200), level(182, 1000)], [Some(Tuning::Normal); 2]);
        // Means of 100 ms and of 800 ms, for twenty minutes or so.
        assert_eq!([level(360, 3600), level(1200, 1500)], [Some(Tuning::Slow), Some(Tuning::VerySlow)]);
        assert_eq!([level(900, 999), level(0, 0)], [None, None]);
    }
}
