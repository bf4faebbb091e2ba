//! What goes wrong by time alone: certificates and backups.

use std::time::Duration;

use keelson_core::{Code, Finding, units};
use keelson_plan::{Component, State};
use keelson_spec::Role;

use super::{Look, count};
use crate::health::certificates::expiry;
use crate::preflight::SNAPSHOTS_PORT;
use crate::{Fleet, Machine, each};

fn span(seconds: i64) -> String {
    units::duration(Duration::from_secs(seconds.unsigned_abs()))
}

pub(super) fn certificates(fleet: &Fleet, state: &State) -> Look {
    let first = state.certificates().map(|(_, certificate)| certificate.not_after).min().unwrap_or_default();
    let all = count(state.certificates().count(), "certificate");
    Look::new(
        format!("{all}, the first to expire in {}", span(first - fleet.now())),
        expiry(state, fleet.now()),
    )
}

pub(super) async fn backups(fleet: &Fleet) -> Look {
    if fleet.cluster.backup.is_none() {
        return Look::new("switched off in the cluster file", []);
    }
    let asking: Vec<_> = fleet
        .listed()
        .filter(|machine| {
            machine.node.has(Role::Etcd) && !fleet.is_rkes(machine.name(), keelson_plan::Component::Snapshots)
        })
        .map(sidecar)
        .collect();
    let (mut newest, mut findings) = (None, Vec::new());
    for answer in each(asking).await {
        match answer {
            Ok(made) => newest = newest.max(made),
            Err(finding) => findings.push(finding),
        }
    }
    let well = newest.map_or("the first snapshot is being taken".to_owned(), |made| {
        format!("the newest snapshot is {} old", span(fleet.now() - made))
    });
    Look::new(well, findings)
}

/// When its newest snapshot was made.
async fn sidecar(machine: &Machine) -> Result<Option<i64>, Finding> {
    let get = |path| machine.host.probe.http_get(SNAPSHOTS_PORT, path);
    let (health, metrics) = tokio::try_join!(get("/healthz"), get("/metrics"))?;
    let evidence = match health {
        Ok((200, _)) => return Ok(metrics.ok().and_then(|(_, metrics)| last_success(&metrics))),
        Ok((_, complaints)) => complaints,
        Err(why) => format!("the sidecar does not answer: {why}"),
    };
    Err(Finding::error(Code::BackupFailing, "snapshots fail here, or are overdue")
        .host(machine.name())
        .component(Component::Snapshots.as_str())
        .evidence(evidence)
        .remedy(
            "Run `keelson snapshot save` to see the cause in full, or read `docker logs keelson-snapshots`.",
        ))
}

fn last_success(metrics: &str) -> Option<i64> {
    let lines =
        metrics.lines().filter(|line| line.starts_with("keelson_snapshot_last_success_timestamp_seconds"));
    lines.filter_map(|line| Some(line.rsplit(' ').next()?.parse::<f64>().ok()? as i64)).max()
}
