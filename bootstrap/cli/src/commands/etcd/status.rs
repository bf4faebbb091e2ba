//! `keelson etcd status`

use keelson_core::{Failure, Finding, units};
use keelson_etcd::{Connection, MemberReport, Status, Survey, survey};
use serde_json::{Value, json};

use super::Names;
use crate::session::Session;
use crate::table::table;

pub async fn run(
    connection: &Connection,
    missing: Vec<Finding>,
    names: &Names,
    session: &Session,
) -> Result<(), Failure> {
    let seen = survey(connection).await;
    let (errors, warnings): (Vec<_>, Vec<_>) =
        missing.into_iter().chain(seen.findings()).partition(Finding::is_error);
    let unasked: Vec<_> = seen.unseen().map(|peer| seen.name_of(peer.id)).collect();
    let alarms = seen
        .alarms
        .iter()
        .map(|alarm| json!({ "member": seen.name_of(alarm.member_id), "alarm": alarm.kind }));
    let result = json!({
        "healthy": errors.is_empty(),
        "quorum": seen.has_quorum(),
        "members": seen.members.iter().map(|report| member(&seen, report)).collect::<Vec<_>>(),
        "not_seen": unasked,
        "alarms": alarms.collect::<Vec<_>>(),
    });
    session.show(&result, || {
        let header =
            ["MEMBER", "ENDPOINT", "STATE", "VERSION", "REVISION", "SIZE", "IN USE", "QUOTA", "HASH"];
        let mut text = table(header, seen.members.iter().map(|report| row(&seen, report, names)));
        if !unasked.is_empty() && errors.is_empty() {
            text += &format!("\nNot asked: {}. Add --cluster to include them.", unasked.join(", "));
        }
        text
    });
    warnings.into_iter().for_each(|warning| session.events().warn(names.in_finding(warning)));
    if errors.is_empty() { Ok(()) } else { Err(errors.into()) }
}

fn member(seen: &Survey, report: &MemberReport) -> Value {
    let status = report.status.as_ref();
    json!({
        "endpoint": report.endpoint,
        "healthy": report.error.is_none(),
        "name": report.member_id().map(|id| seen.name_of(id)),
        "id": report.member_id().map(|id| format!("{id:x}")),
        "version": status.map(|status| &status.version),
        "leader": status.map(Status::is_leader),
        "learner": status.map(|status| status.learner).or(report.locked_learner.map(|_| true)),
        "revision": status.map(|status| status.revision),
        "db_size": status.map(|status| status.db_size),
        "db_in_use": status.map(|status| status.db_in_use),
        "quota": report.quota,
        "hash": report.hash.map(|hash| format!("{:08x}", hash.value)),
    })
}

fn row(seen: &Survey, report: &MemberReport, names: &Names) -> [String; 9] {
    let state = match &report.status {
        None if report.locked_learner.is_some() => "learner",
        None => "down",
        Some(_) if report.error.is_some() => "unhealthy",
        Some(status) if status.learner => "learner",
        Some(status) if status.is_leader() => "leader",
        Some(_) => "follower",
    };
    let status = report.status.as_ref();
    [
        report.member_id().map(|id| seen.name_of(id)),
        Some(names.of(&report.endpoint).to_owned()),
        Some(state.to_owned()),
        status.map(|status| status.version.clone()),
        status.map(|status| status.revision.to_string()),
        status.map(|status| units::bytes(status.db_size)),
        status.map(|status| units::bytes(status.db_in_use)),
        report.quota.map(units::bytes),
        report.hash.map(|hash| format!("{:08x}", hash.value)),
    ]
    .map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
}
