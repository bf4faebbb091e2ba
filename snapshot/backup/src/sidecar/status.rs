//! What the sidecar tells of itself, as health and as metrics.

use std::sync::atomic::AtomicU64;
use std::time::Duration;

use jiff::Timestamp;
use keelson_core::{Code, Finding, units};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::Schedule;
use super::own::Facts;
use super::recording::{Halt, Log};
use super::schedule::plus;

/// For the snapshot that is being taken just now.
const GRACE: Duration = Duration::from_secs(60);
/// A store that is further behind etcd than this is unhealthy.
pub const MOST_LAG: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Default)]
pub(crate) struct Status {
    pub started: Timestamp,
    pub stores: Vec<StoreStatus>,
    /// Why the last snapshot is less than a good backup, though it was stored.
    pub flaws: Vec<Finding>,
    /// Of the last snapshot that a store took.
    pub duration: Option<Duration>,
    /// When a restore was last rehearsed, and whether it worked.
    pub rehearsal: Option<(Timestamp, bool)>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct StoreStatus {
    pub location: String,
    /// Another sidecar writes to it, and reports on it.
    pub standby: bool,
    /// The time and size of this cluster's newest good snapshot there.
    pub newest: Option<(Timestamp, u64)>,
    pub failures: u64,
    /// Why the last attempt failed, if it did.
    pub failing: Option<Finding>,
    /// Why nothing is written to it at all.
    pub refusal: Option<Finding>,
    /// Local snapshots that wait to be uploaded to it.
    pub owed: usize,
    pub log: Log,
    /// The age of the oldest change that it lacks, while this sidecar is to record them.
    pub lag: Option<Duration>,
}

impl StoreStatus {
    fn fault(&self) -> Option<&Finding> {
        let of_log = match &self.log.failing {
            Some(Halt::Failed(finding)) => Some(finding),
            _ => None,
        };
        self.refusal.as_ref().or(self.failing.as_ref()).or(of_log)
    }

    fn lag_complaint(&self) -> Option<String> {
        let lag = self.lag.filter(|lag| *lag > MOST_LAG)?;
        Some(format!("{}: {}: it is {} s behind etcd", self.location, Code::ChangesBehind, lag.as_secs()))
    }
}

type Labels = Vec<(&'static str, String)>;

impl Status {
    fn made(&self, store: &StoreStatus) -> Timestamp {
        store.newest.map_or(self.started, |(created, _)| created)
    }

    /// Whether two snapshots in a row were missed.
    fn is_overdue(&self, store: &StoreStatus, schedule: &Schedule, now: Timestamp) -> bool {
        !store.standby && now > plus(schedule.after(schedule.after(self.made(store))), GRACE)
    }

    /// Empty when all is well.
    pub(super) fn complaints(&self, schedule: &Schedule, now: Timestamp) -> Vec<String> {
        let complaint = |store: &StoreStatus| match store.fault() {
            Some(finding) => Some(format!("{}: {}: {}", store.location, finding.code, finding.message)),
            None => self.is_overdue(store, schedule, now).then(|| {
                let age = units::duration(now.duration_since(self.made(store)).unsigned_abs());
                format!("{}: no snapshot for {age}", store.location)
            }),
        };
        let lags = self.stores.iter().filter_map(StoreStatus::lag_complaint);
        let flaws = self.flaws.iter().map(|finding| format!("{}: {}", finding.code, finding.message));
        self.stores.iter().filter_map(complaint).chain(lags).chain(flaws).collect()
    }

    pub(super) fn metrics(&self, schedule: &Schedule, facts: Option<&Facts>, now: Timestamp) -> String {
        let mut registry = Registry::with_prefix("keelson");
        let label = |store: &StoreStatus| vec![("store", store.location.clone())];
        let mut per_store = |name, help, value: &dyn Fn(&StoreStatus) -> Option<f64>| {
            let values = self.stores.iter().filter_map(|store| Some((label(store), value(store)?)));
            gauges(&mut registry, name, help, values);
        };
        let newest = |store: &StoreStatus| store.newest.filter(|_| !store.standby);
        per_store("snapshot_age_seconds", "Since the last good snapshot, or the start if none", &|store| {
            (!store.standby).then(|| now.duration_since(self.made(store)).as_secs_f64())
        });
        per_store(
            "snapshot_last_success_timestamp_seconds",
            "When the last good snapshot was made",
            &|store| newest(store).map(|(created, _)| created.as_second() as f64),
        );
        per_store("snapshot_size_bytes", "Of the last good archive", &|store| Some(newest(store)?.1 as f64));
        per_store("snapshot_overdue", "1 if two snapshots in a row were missed", &|store| {
            Some(self.is_overdue(store, schedule, now).into())
        });
        per_store("snapshot_writer", "1 if this sidecar writes to the store", &|store| {
            Some((!store.standby && store.refusal.is_none()).into())
        });
        per_store("snapshot_uploads_pending", "Local snapshots to upload", &|store| Some(store.owed as f64));
        per_store("changes_recording", "1 while changes reach the store", &|StoreStatus { log, .. }| {
            (log.stored.is_some() || log.failing.is_some()).then(|| log.failing.is_none().into())
        });
        per_store("changes_stored_revision", "The last revision in the store", &|store| {
            Some(store.log.stored? as f64)
        });
        per_store("changes_lag_seconds", "The age of the oldest change that the store lacks", &|store| {
            Some(store.lag?.as_secs_f64())
        });
        let failures = Family::<Labels, Counter>::default();
        for store in &self.stores {
            failures.get_or_create(&label(store)).inc_by(store.failures);
        }
        registry.register("snapshot_failures", "Failed saves, uploads and prunings", failures);

        if let Some(duration) = self.duration {
            gauge(&mut registry, "snapshot_duration_seconds", "Of the last snapshot", duration.as_secs_f64());
        }
        if let Some((time, worked)) = self.rehearsal {
            gauge(
                &mut registry,
                "rehearsal_success",
                "1 if the last rehearsed restore worked",
                worked.into(),
            );
            gauge(&mut registry, "rehearsal_timestamp_seconds", "When that was", time.as_second() as f64);
        }
        if let Some(facts) = facts {
            let days = facts.certificates.iter().map(|certificate| {
                let seconds = certificate.not_after.saturating_sub(now.as_second());
                (vec![("name", certificate.name.clone())], seconds as f64 / 86_400.0)
            });
            gauges(&mut registry, "certificate_days_left", "Until the certificate expires", days);
            let help = "1 once a copy of the recovery key was shown to exist";
            gauge(&mut registry, "recovery_key_confirmed", help, facts.recovery_key_confirmed.into());
        }
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}

fn gauge(registry: &mut Registry, name: &str, help: &str, value: f64) {
    let gauge = Gauge::<f64, AtomicU64>::default();
    gauge.set(value);
    registry.register(name, help, gauge);
}

fn gauges(registry: &mut Registry, name: &str, help: &str, values: impl Iterator<Item = (Labels, f64)>) {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    for (labels, value) in values {
        family.get_or_create(&labels).set(value);
    }
    registry.register(name, help, family);
}

#[cfg(test)]
mod tests {
    use super::super::own::Expiry;
    use super::*;

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn status() -> (Status, Schedule) {
        let local =
            StoreStatus { location: "/a\"b".into(), newest: Some((at(1000), 7)), ..Default::default() };
        let shared = StoreStatus { location: "s3://b".into(), standby: true, ..Default::default() };
        let schedule = Schedule::every(Duration::from_secs(100)).unwrap();
        (Status { stores: vec![local, shared], ..Status::default() }, schedule)
    }

    #[test]
    fn two_missed_snapshots_are_unhealthy_but_not_in_a_store_that_another_writes_to() {
        let (status, schedule) = status();
        assert_eq!(status.complaints(&schedule, at(1200)), [""; 0]);
        assert_eq!(status.complaints(&schedule, at(1300)), ["/a\"b: no snapshot for 5m"]);
    }

    #[test]
    fn every_metric_that_the_docs_name_is_exported() {
        let (mut status, schedule) = status();
        (status.duration, status.stores[0].lag) = (Some(Duration::from_secs(2)), Some(Duration::ZERO));
        (status.rehearsal, status.stores[0].log.stored) = (Some((at(1000), false)), Some(9));
        let certificates = vec![Expiry { name: "ca".into(), not_after: 1030 + 86_400 }];
        let facts = Facts { recovery_key_confirmed: false, kubernetes_version: String::new(), certificates };
        let text = status.metrics(&schedule, Some(&facts), at(1030));
        for line in [
            "keelson_snapshot_age_seconds{store=\"/a\\\"b\"} 30.0",
            "keelson_snapshot_writer{store=\"s3://b\"} 0.0",
            "keelson_certificate_days_left{name=\"ca\"} 1.0",
            "keelson_recovery_key_confirmed 0.0",
            "keelson_rehearsal_success 0.0",
        ] {
            assert!(text.lines().any(|found| found == line), "{line} in {text}");
        }
        let docs = concat!(
            include_str!("../../../../docs/reference/snapshots.md"),
            include_str!("../../../../monitoring/alerts.yml")
        );
        let words = docs.split(|c: char| !c.is_ascii_lowercase() && c != '_');
        for name in words.filter(|word| word.starts_with("keelson_")) {
            assert!(text.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "{name}");
        }
    }
}
