//! Giving space back: defragmenting, and clearing a full quota.

use keelson_core::{Code, Events, Failure, Finding, Pace, Progress, Wait, units};
use serde::Serialize;

use crate::{AlarmKind, Connection, Member, Status, Survey, survey};

/// When a member is worth the pause that defragmenting costs. The default is always.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Threshold {
    pub free_bytes: u64,
    pub free_percent: u64,
}

impl Threshold {
    /// For unattended use.
    pub const ROUTINE: Self = Self { free_bytes: 100 << 20, free_percent: 50 };

    pub fn is_reached(&self, status: &Status) -> bool {
        let free = status.db_size.saturating_sub(status.db_in_use);
        free >= self.free_bytes
            && free.saturating_mul(100) >= status.db_size.saturating_mul(self.free_percent)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Defragmented {
    pub endpoint: String,
    pub name: String,
    pub bytes_before: u64,
    pub bytes_after: u64,
}

/// One member at a time, the leader last. Each must serve again before the next is touched.
pub async fn defragment(
    connection: &Connection,
    threshold: Threshold,
    events: &Events,
) -> Result<Vec<Defragmented>, Failure> {
    let seen = healthy(connection).await?;
    let mut done = Vec::new();
    for (endpoint, status) in order(&seen).into_iter().filter(|(_, status)| threshold.is_reached(status)) {
        let name = seen.name_of(status.member_id);
        events.status(format!("defragmenting {name}"));
        let member = Member::connect(endpoint, connection).await?;
        member.defragment().await?;
        let serves = || async {
            let read = if status.learner { Ok(0) } else { member.revision().await };
            match read.and(member.status().await) {
                Ok(status) => Progress::Done(status.db_size),
                Err(error) => Progress::Pending(error.to_string()),
            }
        };
        let bytes_after =
            Wait::new(format!("{name} to serve again"), &Pace::default(), events).until(serves).await?;
        events.step(format!(
            "defragmented {name}: {} to {}",
            units::bytes(status.db_size),
            units::bytes(bytes_after)
        ));
        done.push(Defragmented {
            endpoint: endpoint.to_owned(),
            name,
            bytes_before: status.db_size,
            bytes_after,
        });
    }
    Ok(done)
}

/// Drops all history, defragments, and disarms NOSPACE if the data then fits.
pub async fn clear_quota(connection: &Connection, events: &Events) -> Result<Vec<Defragmented>, Failure> {
    let before = healthy(connection).await?;
    let (member, revision) = connection.member_with_quorum().await?;
    member.compact(revision).await?;
    // The others compact in the background. Asked again, each answers only once it has caught up.
    for (report, _) in before.answering().filter(|(_, status)| !status.learner) {
        Member::connect(&report.endpoint, connection).await?.compact(revision).await?;
    }
    events.step(format!("compacted history up to revision {revision}"));
    let done = defragment(connection, Threshold::default(), events).await?;
    let quota_of = |endpoint: &str| before.members.iter().find(|report| report.endpoint == endpoint)?.quota;
    for member in &done {
        if let Some(quota) = quota_of(&member.endpoint).filter(|quota| member.bytes_after >= *quota) {
            let [size, quota] = [member.bytes_after, quota].map(units::bytes);
            return Err(Finding::error(Code::EtcdStillFull, "the live data alone fills etcd's quota")
                .evidence(format!("{} holds {size} without any history, and its quota is {quota}", member.name))
                .remedy(
                    "Raise quota-backend-bytes, or delete keys (`keelson snapshot inspect` shows what is large). \
                     Then run this again.",
                )
                .into());
        }
    }
    for alarm in member.alarms().await?.into_iter().filter(|alarm| alarm.kind == AlarmKind::NoSpace) {
        member.disarm(alarm).await?;
    }
    events.step("disarmed the NOSPACE alarm");
    Ok(done)
}

/// Pausing a member while another is down could cost the quorum.
async fn healthy(connection: &Connection) -> Result<Survey, Failure> {
    connection.validate()?;
    let seen = survey(connection).await;
    let mut faults = seen.findings();
    faults.retain(|finding| finding.is_error() && finding.code != Code::EtcdNoSpace);
    if faults.is_empty() { Ok(seen) } else { Err(faults.into()) }
}

/// Each member once, however many endpoints lead to it.
fn order(seen: &Survey) -> Vec<(&str, &Status)> {
    let mut members: Vec<_> =
        seen.answering().map(|(report, status)| (report.endpoint.as_str(), status)).collect();
    members.sort_by_key(|(_, status)| (status.is_leader(), status.member_id));
    members.dedup_by_key(|(_, status)| status.member_id);
    members
}
