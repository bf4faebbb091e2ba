//! What a commit costs: timed from outside, and as the members' own disk histograms have it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use etcd_client::{Compare, CompareOp, Txn, TxnOp};
use futures::future::join_all;
use keelson_core::{Code, Finding, Latency, units};

use crate::histogram::{Histogram, WAL_FSYNC};
use crate::{Cause, Error, Member};

const PROBE_KEY: &str = "/keelson/latency";
const WAL_GUIDANCE: Duration = Duration::from_millis(10);
const BACKEND_GUIDANCE: Duration = Duration::from_millis(25);
const BACKEND_COMMIT: &str = "etcd_disk_backend_commit_duration_seconds";

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Timing {
    pub samples: u64,
    pub mean: Duration,
    pub p99: Duration,
}

/// One member over the meter's window. A part without samples is `None`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Reading {
    pub endpoint: String,
    pub commit: Option<Timing>,
    pub wal_fsync: Option<Timing>,
    pub backend_commit: Option<Timing>,
    /// Why the last timed commit failed.
    pub error: Option<Error>,
}

impl Reading {
    /// Whether the disk meets etcd's guidance. `None` if the member's metrics cannot be read.
    pub fn within_guidance(&self) -> Option<bool> {
        let backend = self.backend_commit.unwrap_or_default();
        Some(self.wal_fsync?.p99 < WAL_GUIDANCE && backend.p99 < BACKEND_GUIDANCE)
    }

    /// A warning if the disk does not.
    pub fn finding(&self) -> Option<Finding> {
        let [wal, backend] =
            [self.wal_fsync, self.backend_commit].map(|part| units::duration(part.unwrap_or_default().p99));
        (!self.within_guidance()?).then(|| {
            Finding::warning(Code::EtcdDiskSlow, format!("the disk of etcd at {} is slow", self.endpoint))
                .evidence(format!("at p99, WAL fsync takes {wal} and backend commit {backend}"))
                .remedy("Give etcd an SSD of its own. It wants under 10 ms and 25 ms.")
        })
    }

    /// The larger of the two views: a light probe under-reads a disk that is slow under load.
    pub fn latency(&self) -> Latency {
        let [commit, wal, backend] =
            [self.commit, self.wal_fsync, self.backend_commit].map(Option::unwrap_or_default);
        Latency {
            commit: commit.mean.max(wal.mean + backend.mean),
            commit_p99: commit.p99.max(wal.p99).max(backend.p99),
        }
    }
}

/// Call [`Meter::sample`] every few seconds. It changes no key and makes no revision.
pub struct Meter {
    gauges: Vec<Gauge>,
    window: Duration,
}

struct Gauge {
    member: Member,
    commits: VecDeque<(Instant, Duration)>,
    scrapes: VecDeque<(Instant, [Histogram; 2])>,
    error: Option<Error>,
}

impl Meter {
    pub fn new(members: impl IntoIterator<Item = Member>) -> Self {
        let gauge =
            |member| Gauge { member, commits: VecDeque::new(), scrapes: VecDeque::new(), error: None };
        Self { gauges: members.into_iter().map(gauge).collect(), window: Duration::from_secs(15) }
    }

    /// How far back readings reach.
    pub fn with_window(self, window: Duration) -> Self {
        Self { window, ..self }
    }

    /// Times one commit on each member and reads its histograms. Returns the slowest member's latency,
    /// or `None` while no member has answered.
    pub async fn sample(&mut self) -> Option<Latency> {
        join_all(self.gauges.iter_mut().map(|gauge| gauge.sample(self.window))).await;
        let readings = self.readings();
        let measured = readings.iter().map(Reading::latency).filter(|latency| !latency.commit.is_zero());
        measured.reduce(|a, b| Latency {
            commit: a.commit.max(b.commit),
            commit_p99: a.commit_p99.max(b.commit_p99),
        })
    }

    pub fn readings(&self) -> Vec<Reading> {
        self.gauges.iter().map(Gauge::reading).collect()
    }
}

impl Gauge {
    async fn sample(&mut self, window: Duration) {
        match self.time_commit().await {
            Ok(took) => {
                self.commits.push_back((Instant::now(), took));
                self.error = None;
            }
            Err(error) => self.error = Some(error),
        }
        if let Ok(metrics) = self.member.get("/metrics").await
            && let (Some(wal), Some(backend)) =
                (Histogram::parse(&metrics, WAL_FSYNC), Histogram::parse(&metrics, BACKEND_COMMIT))
        {
            self.scrapes.push_back((Instant::now(), [wal, backend]));
        }
        while self.commits.front().is_some_and(|(at, _)| at.elapsed() > window) {
            self.commits.pop_front();
        }
        // The newest scrape from before the window stays, as the baseline.
        while self.scrapes.get(1).is_some_and(|(at, _)| at.elapsed() > window) {
            self.scrapes.pop_front();
        }
    }

    /// A commit that fails is not counted: a lost quorum must not pass for a slow disk.
    async fn time_commit(&self) -> Result<Duration, Error> {
        if self.commits.is_empty() || self.error.is_some() {
            // Connecting is not part of a commit.
            self.member.revision().await?;
        }
        // A transaction that could write goes through the log and its fsync, even if it then does nothing.
        let never = Compare::version(PROBE_KEY, CompareOp::Less, 0);
        let txn = Txn::new().when([never]).and_then([TxnOp::delete(PROBE_KEY, None)]);
        let started = Instant::now();
        match self.member.call(self.member.client_requiring_leader().txn(txn)).await {
            Err(error) if error.cause != Cause::NoSpace => Err(error),
            _ => Ok(started.elapsed()),
        }
    }

    fn reading(&self) -> Reading {
        let disk = |part: usize| {
            let ((_, first), (_, last)) = (self.scrapes.front()?, self.scrapes.back()?);
            last[part].since(&first[part]).timing()
        };
        Reading {
            endpoint: self.member.endpoint().to_owned(),
            commit: timing(self.commits.iter().map(|(_, took)| *took).collect()),
            wal_fsync: disk(0),
            backend_commit: disk(1),
            error: self.error.clone(),
        }
    }
}

fn timing(mut samples: Vec<Duration>) -> Option<Timing> {
    samples.sort();
    let count = u32::try_from(samples.len()).ok()?;
    let mean = samples.iter().sum::<Duration>().checked_div(count)?;
    Some(Timing { samples: count.into(), mean, p99: *samples.get((samples.len() * 99).div_ceil(100) - 1)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(millis: &[u64]) -> Option<Timing> {
        timing(millis.iter().copied().map(Duration::from_millis).collect())
    }

    #[test]
    fn the_slower_view_sets_the_latency() {
        let mut reading = Reading {
            commit: of(&[20, 40]),
            wal_fsync: of(&[100]),
            backend_commit: of(&[300]),
            ..Reading::default()
        };
        assert_eq!(reading.latency().commit, Duration::from_millis(400));
        reading.commit = of(&[1000, 200]);
        assert_eq!(
            reading.latency(),
            Latency { commit: Duration::from_millis(600), commit_p99: Duration::from_secs(1) }
        );
        assert_eq!(of(&[]), None);
    }
}
