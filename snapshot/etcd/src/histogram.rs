//! A Prometheus histogram of seconds, as etcd exports them.

use std::time::Duration;

use crate::Timing;

pub(crate) const WAL_FSYNC: &str = "etcd_disk_wal_fsync_duration_seconds";

/// Since the member started, from the text of its metrics.
pub fn wal_fsyncs(metrics: &str) -> Option<Timing> {
    Histogram::parse(metrics, WAL_FSYNC)?.timing()
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Histogram {
    /// Each upper bound, with the number of samples at or below it.
    buckets: Vec<(f64, f64)>,
    sum: f64,
    count: f64,
}

impl Histogram {
    pub fn parse(metrics: &str, name: &str) -> Option<Self> {
        let mut histogram = Self::default();
        for line in metrics.lines().filter_map(|line| line.strip_prefix(name)) {
            let (series, value) = line.rsplit_once(' ')?;
            let value = value.parse().ok()?;
            match series {
                "_sum" => histogram.sum = value,
                "_count" => histogram.count = value,
                _ => {
                    let bound = series.strip_prefix("_bucket{le=\"")?.strip_suffix("\"}")?;
                    histogram.buckets.push((bound.parse().ok()?, value));
                }
            }
        }
        (!histogram.buckets.is_empty()).then_some(histogram)
    }

    /// What was added after `earlier`. If the counters went back, the member restarted and all is new.
    pub fn since(&self, earlier: &Self) -> Self {
        if self.count < earlier.count || self.sum < earlier.sum || self.buckets.len() != earlier.buckets.len()
        {
            return self.clone();
        }
        let buckets = self.buckets.iter().zip(&earlier.buckets).map(|(now, then)| (now.0, now.1 - then.1));
        Self { buckets: buckets.collect(), sum: self.sum - earlier.sum, count: self.count - earlier.count }
    }

    /// `None` without samples. The p99 is interpolated within its bucket, as Prometheus does.
    pub fn timing(&self) -> Option<Timing> {
        if self.count < 1.0 {
            return None;
        }
        let (mean, rank) = (self.sum / self.count, self.count * 0.99);
        let (mut lower, mut below) = (0.0, 0.0);
        let mut p99 = None;
        for &(upper, count) in self.buckets.iter().filter(|bucket| bucket.0.is_finite()) {
            if count >= rank {
                p99 = Some(lower + (upper - lower) * (rank - below) / (count - below));
                break;
            }
            (lower, below) = (upper, count);
        }
        let seconds = |value: f64| Duration::try_from_secs_f64(value).ok();
        Some(Timing {
            samples: self.count as u64,
            mean: seconds(mean)?,
            p99: seconds(p99.unwrap_or(lower.max(mean)))?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn scrape(fast: u32, slow: u32, off_scale: u32, sum: f64) -> Histogram {
        let (second, all) = (fast + slow, fast + slow + off_scale);
        let text = format!(
            "# TYPE h histogram\nh_bucket{{le=\"0.01\"}} {fast}\nh_bucket{{le=\"1\"}} {second}\n\
             h_bucket{{le=\"+Inf\"}} {all}\nh_sum {sum}\nh_count {all}\n"
        );
        Histogram::parse(&text, "h").unwrap()
    }

    #[test]
    fn a_long_fast_past_does_not_hide_a_slow_present() {
        let (before, after) = (scrape(100_000, 0, 0, 100.0), scrape(100_000, 10, 0, 105.0));
        let timing = after.since(&before).timing().unwrap();
        assert_eq!((timing.samples, timing.mean), (10, Duration::from_millis(500)));
        assert_eq!(timing.p99.as_millis(), 990);
        assert_eq!(after.since(&after).timing(), None);
    }

    #[test]
    fn a_restart_and_samples_off_the_scale_are_read() {
        let timing = scrape(0, 0, 2, 40.0).since(&scrape(500, 0, 0, 1.0)).timing().unwrap();
        assert_eq!((timing.mean.as_secs(), timing.p99.as_secs()), (20, 20));
        assert_eq!(Histogram::parse("<html>", "h"), None);
    }
}
