//! How long to wait, as a pure function of etcd's latency and the amount of work.

use std::sync::{Arc, PoisonError, RwLock, Weak};
use std::time::Duration;

use crate::{Effort, Lookout, Subject, units};

/// What etcd's disk costs, on the slowest member.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Latency {
    /// Mean WAL fsync plus mean backend commit, or the mean of timed commits if that is more.
    pub commit: Duration,
    pub commit_p99: Duration,
}

impl Latency {
    /// From here on the disk, not the CPU, sets the pace of an apply.
    pub fn is_slow(&self) -> bool {
        self.commit >= Duration::from_millis(50)
    }
}

/// What every wait goes by: etcd's latency, which one task renews, and a way to look at the hosts.
#[derive(Debug, Clone, Default)]
pub struct Pace {
    latency: Arc<RwLock<Latency>>,
    lookouts: Arc<RwLock<Vec<Weak<dyn Lookout>>>>,
}

impl Pace {
    pub fn get(&self) -> Latency {
        *self.latency.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set(&self, latency: Latency) {
        *self.latency.write().unwrap_or_else(PoisonError::into_inner) = latency;
    }

    /// Waits ask it for as long as the result is kept, unless an earlier one is still there.
    #[must_use]
    pub fn watch_with(&self, lookout: impl Lookout + 'static) -> Arc<dyn Lookout> {
        let lookout: Arc<dyn Lookout> = Arc::new(lookout);
        let mut lookouts = self.lookouts.write().unwrap_or_else(PoisonError::into_inner);
        lookouts.retain(|earlier| earlier.strong_count() > 0);
        lookouts.push(Arc::downgrade(&lookout));
        lookout
    }

    fn lookout(&self) -> Option<Arc<dyn Lookout>> {
        self.lookouts.read().unwrap_or_else(PoisonError::into_inner).iter().find_map(Weak::upgrade)
    }

    pub(crate) async fn effort(&self, subject: &Subject) -> Effort {
        /// A lookout that hangs must not keep a wait from ending.
        const LIMIT: Duration = Duration::from_secs(40);
        let Some(lookout) = self.lookout() else { return Effort::default() };
        let effort = tokio::time::timeout(LIMIT, lookout.look(subject)).await;
        effort.unwrap_or_else(|_| Effort {
            unseen: vec!["the hosts do not say what they are doing".to_owned()],
            ..Effort::default()
        })
    }

    /// Whether a host that matters to this one, or with `None` any host, is seen to lack processor time. It takes
    /// seconds, so ask only before giving up on something that may merely be late.
    pub async fn is_starved(&self, host: Option<&str>) -> bool {
        let subject = Subject { host: host.map(str::to_owned), container: None };
        !self.effort(&subject).await.starved.is_empty()
    }
}

/// Covers what no disk speeds up: scheduling, a sandbox, a readiness probe, a controller's resync.
const BASE: Duration = Duration::from_secs(45);
/// Commits that any wait may need besides its objects: a Job's or rollout's status updates, doubled.
const FIXED_COMMITS: u32 = 40;
/// A serial apply costs up to 1.45 commits an object on a throttled disk; this doubles that.
const COMMITS_PER_OBJECT: u32 = 3;

/// How long a wait may go without progress, and why.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Deadline {
    pub limit: Duration,
    pub latency: Latency,
    pub objects: u32,
}

/// `45 s + (40 + 3 × objects) × commit latency`, and never below `floor`.
pub fn deadline(latency: Latency, objects: u32, floor: Duration) -> Deadline {
    let commits = objects.saturating_mul(COMMITS_PER_OBJECT).saturating_add(FIXED_COMMITS);
    let limit = BASE.saturating_add(latency.commit.saturating_mul(commits)).max(floor);
    Deadline { limit, latency, objects }
}

impl Deadline {
    /// Where a wait ends although it still shows progress.
    pub fn ceiling(&self) -> Duration {
        self.limit.saturating_mul(10).max(Duration::from_secs(3600))
    }
}

impl std::fmt::Display for Deadline {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "deadline {}: ", units::duration(self.limit))?;
        match self.latency.commit_p99 {
            Duration::ZERO => write!(f, "etcd is not measured yet")?,
            p99 => write!(f, "etcd commits take {} at p99", units::duration(p99))?,
        }
        write!(f, ", {} object{}", self.objects, if self.objects == 1 { "" } else { "s" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn latency(millis: u64) -> Latency {
        Latency { commit: Duration::from_millis(millis), commit_p99: Duration::from_millis(millis) }
    }

    #[test]
    fn covers_a_serial_apply_on_throttled_disks() {
        // (commit latency in ms, seconds that 102 objects and a Job needed)
        for (millis, needed) in [(2, 5), (80, 12), (480, 55), (760, 93), (890, 115), (1780, 282)] {
            let given = deadline(latency(millis), 102, Duration::ZERO).limit;
            assert!(given >= Duration::from_secs(2 * needed), "{millis} ms: {given:?}");
        }
    }

    #[test]
    fn a_stall_on_a_healthy_disk_is_called_within_a_minute() {
        assert!(deadline(latency(5), 500, Duration::ZERO).limit < Duration::from_secs(60));
    }

    #[test]
    fn the_floor_raises_and_never_lowers() {
        assert_eq!(deadline(latency(2), 1, Duration::from_secs(5000)).limit, Duration::from_secs(5000));
        assert!(deadline(latency(900), 100, Duration::from_secs(30)).limit > Duration::from_secs(300));
    }

    #[test]
    fn says_why() {
        let text = deadline(latency(310), 104, Duration::ZERO).to_string();
        assert_eq!(text, "deadline 2m34s: etcd commits take 310 ms at p99, 104 objects");
    }
}
