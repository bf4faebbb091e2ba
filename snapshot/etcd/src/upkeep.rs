//! Giving space back: defragmenting, and clearing a full quota.

use keelson_core::{Code, Events, Failure, Finding, Pace, Progress, Wait, units};
use serde::Serialize;

use crate::{AlarmKind, Connection, Member, MemberReport, Status, Survey, survey};

/// etcd's default `--max-request-bytes`.
const LARGEST_WRITE: u64 = 3 << 19;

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

/// One voter at a time, the leader last. Each must serve again before the next is touched. etcd defragments no learner.
pub async fn defragment(
    connection: &Connection,
    threshold: Threshold,
    events: &Events,
) -> Result<Vec<Defragmented>, Failure> {
    let seen = healthy(connection).await?;
    let mut done = Vec::new();
    for (_, status) in seen.answering().filter(|(_, status)| status.learner) {
        events.step(format!("passed over {}: etcd defragments no learner", seen.name_of(status.member_id)));
    }
    for (endpoint, status) in order(&seen).into_iter().filter(|(_, status)| threshold.is_reached(status)) {
        let name = seen.name_of(status.member_id);
        events.status(format!("defragmenting {name}"));
        let member = Member::connect(endpoint, connection).await?;
        member.defragment().await?;
        let serves = || async {
            let read = member.revision().await;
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
    let full: Vec<_> =
        before.answering().filter_map(|(report, status)| full_learner(&before, report, status)).collect();
    if full.is_empty() { Ok(done) } else { Err(full.into()) }
}

/// A learner checks its own file against the quota at every write, and raises the alarm for the whole cluster.
fn full_learner(seen: &Survey, report: &MemberReport, status: &Status) -> Option<Finding> {
    let quota = report
        .quota
        .filter(|quota| status.learner && status.db_size.saturating_add(LARGEST_WRITE) >= *quota)?;
    let name = seen.name_of(status.member_id);
    let finding = Finding::error(
        Code::EtcdLearnerFull,
        format!("the voters have room again, but the learner {name} is full and will raise the alarm anew"),
    );
    Some(
        finding
            .evidence(format!(
                "its file has {} of a quota of {}, and etcd defragments no learner",
                units::bytes(status.db_size),
                units::bytes(quota)
            ))
            .remedy(format!(
                "Run `etcdctl member remove {:x}`, which costs no data and no vote, and then this command again. \
                 Add the learner anew with an empty data directory.",
                status.member_id
            )),
    )
}

/// Pausing a member while another is down could cost the quorum. So voters that were not named are asked too.
async fn healthy(connection: &Connection) -> Result<Survey, Failure> {
    connection.validate()?;
    let seen = survey(connection).await;
    refuse_faults(&seen)?;
    if !seen.has_quorum() {
        return Err(Finding::error(Code::EtcdSettings, "the endpoints lead only to learners")
            .evidence("etcd serves no upkeep on a learner")
            .remedy("Give a voting member in --endpoints.")
            .into());
    }
    if seen.unseen().any(|peer| !peer.learner) {
        let all = survey(&seen.widen(connection.clone())).await;
        refuse_faults(&all)?;
        if let Some(peer) = all.unseen().find(|peer| !peer.learner) {
            return Err(Finding::error(
                Code::EtcdUnreachable,
                format!("it is not known whether the member {} is healthy", all.name_of(peer.id)),
            )
            .evidence(match peer.client_urls.first() {
                Some(url) => format!("{url}, which it advertises, leads to another member"),
                None => "it has been added and has never started".to_owned(),
            })
            .remedy("Start or remove it, or give an address of every member in --endpoints.")
            .into());
        }
    }
    Ok(seen)
}

/// A learner has no vote, so it may be down.
fn refuse_faults(seen: &Survey) -> Result<(), Failure> {
    let learners = seen.peers.iter().filter(|peer| peer.learner).flat_map(|peer| &peer.client_urls);
    let learners: Vec<&String> = learners.collect();
    let mut relevant = seen.clone();
    relevant.members.retain(|report| report.status.is_some() || !learners.contains(&&report.endpoint));
    let mut faults = relevant.findings();
    faults.retain(|finding| finding.is_error() && finding.code != Code::EtcdNoSpace);
    if faults.is_empty() { Ok(()) } else { Err(faults.into()) }
}

/// Each voter once, however many endpoints lead to it.
fn order(seen: &Survey) -> Vec<(&str, &Status)> {
    let mut members: Vec<_> =
        seen.answering().map(|(report, status)| (report.endpoint.as_str(), status)).collect();
    members.retain(|(_, status)| !status.learner);
    members.sort_by_key(|(_, status)| (status.is_leader(), status.member_id));
    members.dedup_by_key(|(_, status)| status.member_id);
    members
}
