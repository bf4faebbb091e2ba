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

    pub fn raft(self) -> Raft {
        match self {
            Self::Normal => Raft { heartbeat_ms: 100, election_ms: 1000 },
            Self::Slow => Raft { heartbeat_ms: 500, election_ms: 5000 },
            Self::VerySlow => Raft { heartbeat_ms: 2000, election_ms: 20_000 },
        }
    }

    pub fn leader_lease(self) -> LeaderLease {
        match self {
            Self::Normal => LeaderLease { duration: 15, renew_deadline: 10, retry_period: 2 },
            Self::Slow => LeaderLease { duration: 60, renew_deadline: 40, retry_period: 5 },
            Self::VerySlow => LeaderLease { duration: 120, renew_deadline: 90, retry_period: 10 },
        }
    }
}

/// etcd's timeouts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Raft {
    pub heartbeat_ms: u32,
    pub election_ms: u32,
}

/// A controller's, in seconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LeaderLease {
    pub duration: u32,
    pub renew_deadline: u32,
    pub retry_period: u32,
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
