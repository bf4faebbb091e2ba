//! What an etcd needs in order to take writes again, judged from a survey of its members.

use keelson_core::{Code, Failure, Finding};
use keelson_etcd::{AlarmKind, Cause, Survey};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Recovery {
    /// It has quorum and room. [`require_sound`] tells whether that is enough.
    Needless,
    /// It has quorum, and has reached its quota.
    MakeRoom,
    /// It has lost its quorum.
    Rebuild(Survivor),
}

/// The member that has applied the most.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Survivor {
    pub endpoint: String,
    pub revision: i64,
}

impl Recovery {
    /// An error if the survey does not show what is wrong.
    pub fn decide(seen: &Survey) -> Result<Self, Failure> {
        seen.mixed_clusters().map_or(Ok(()), Err)?;
        let Some((survivor, status)) = seen.most_advanced() else { return Err(nobody_answers(seen)) };
        if seen.has_quorum() {
            return Ok(if is_full(seen)? { Self::MakeRoom } else { Self::Needless });
        }
        // A member that denies access has said nothing of its quorum.
        if survivor.error.as_ref().is_some_and(|error| !error.is_transient()) {
            return Err(seen.findings().into());
        }
        Ok(Self::Rebuild(Survivor { endpoint: survivor.endpoint.clone(), revision: status.revision }))
    }
}

impl Survivor {
    /// The refusal when there is no directory to rebuild in.
    pub fn needs_data_dir(&self) -> Finding {
        let Self { endpoint, revision } = self;
        Finding::error(Code::EtcdNoQuorum, "etcd has no quorum, and has to be rebuilt")
            .evidence(format!("{endpoint} is the most advanced survivor, at revision {revision}"))
            .remedy("Run this again with --data-dir NEW_DIRECTORY, --name and --initial-cluster, and start etcd on that.")
    }
}

/// Whether etcd has reached its quota. An error if no member could say.
pub fn is_full(seen: &Survey) -> Result<bool, Failure> {
    let has_alarm = seen.alarms.iter().any(|alarm| alarm.kind == AlarmKind::NoSpace);
    match has_alarm || (seen.has_quorum() && seen.unanswered.is_empty()) {
        true => Ok(has_alarm),
        false => Err(seen.findings().into()),
    }
}

/// Gives back the findings about an etcd that has quorum and room, if they are no more than warnings.
pub fn require_sound(findings: Vec<Finding>) -> Result<Vec<Finding>, Failure> {
    // Such an etcd has quorum, and yet takes no writes or gives wrong answers.
    match findings.iter().any(|finding| matches!(finding.code, Code::EtcdCorrupt | Code::EtcdDiverged)) {
        true => Err(findings.into()),
        false => Ok(findings),
    }
}

/// Without quorum nobody can log in, and a member that was restarted serves nothing. Only its files are left.
fn nobody_answers(seen: &Survey) -> Failure {
    let errors: Vec<_> = seen.members.iter().filter_map(|report| report.error.as_ref()).collect();
    let is_running = |error: &&keelson_etcd::Error| matches!(error.cause, Cause::NoQuorum | Cause::Silent);
    let way_out = "If a majority is gone for good, stop the survivor, and run this with --from-data-dir ITS_DIRECTORY, \
                   --data-dir NEW_DIRECTORY, --name and --initial-cluster.";
    if errors.iter().all(|error| error.is_transient()) && errors.iter().any(is_running) {
        return Finding::error(Code::EtcdNoQuorum, "etcd has no quorum, and no member says what it holds")
            .evidence(errors.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))
            .remedy(way_out)
            .into();
    }
    let explain = |error: &&keelson_etcd::Error| {
        let finding = Finding::from((*error).clone());
        let remedy = format!("{} {way_out}", finding.remedy);
        if error.is_transient() { finding.remedy(remedy) } else { finding }
    };
    errors.iter().map(explain).collect::<Vec<_>>().into()
}

#[cfg(test)]
mod tests {
    use keelson_etcd::{Alarm, Error, MemberReport, Status};

    use super::*;

    /// Each member has the revision that it tells, if it answers, and the cause of its error.
    fn seen(members: &[(Option<i64>, Option<Cause>)]) -> Survey {
        let members = members.iter().enumerate().map(|(index, &(revision, cause))| MemberReport {
            endpoint: format!("m{index}"),
            status: revision.map(|revision| Status { revision, ..Status::default() }),
            error: cause.map(|cause| Error::new("m", cause, "")),
            ..MemberReport::default()
        });
        Survey { members: members.collect(), ..Survey::default() }
    }

    fn decided(seen: &Survey) -> Result<Recovery, Code> {
        Recovery::decide(seen).map_err(|failure| failure.findings[0].code)
    }

    #[test]
    fn with_quorum_only_the_quota_is_recovered_from() {
        let mut survey = seen(&[(Some(5), None), (None, Some(Cause::Refused))]);
        assert_eq!(decided(&survey), Ok(Recovery::Needless));
        survey.unanswered.push(Error::new("m", Cause::Silent, ""));
        assert!(decided(&survey).is_err());
        survey.alarms.push(Alarm { member_id: 1, kind: AlarmKind::NoSpace });
        assert_eq!(decided(&survey), Ok(Recovery::MakeRoom));
    }

    #[test]
    fn a_lost_quorum_is_rebuilt_from_the_most_advanced_member() {
        let survey = seen(&[(Some(5), Some(Cause::NoQuorum)), (Some(7), Some(Cause::Silent))]);
        assert_eq!(decided(&survey), Ok(Recovery::Rebuild(Survivor { endpoint: "m1".into(), revision: 7 })));
    }

    #[test]
    fn nothing_is_rebuilt_on_a_guess() {
        assert_eq!(decided(&seen(&[(Some(5), Some(Cause::Auth))])), Err(Code::EtcdAuth));
        let mute = seen(&[(None, Some(Cause::Refused)), (None, Some(Cause::Silent))]);
        assert_eq!(decided(&mute), Err(Code::EtcdNoQuorum));
        let mut mixed = seen(&[(Some(5), None), (Some(5), None)]);
        mixed.members[1].status = Some(Status { cluster_id: 2, ..Status::default() });
        assert_eq!(decided(&mixed), Err(Code::EtcdMixedClusters));
    }

    #[test]
    fn quorum_and_room_do_not_make_up_for_wrong_data() {
        for (code, is_sound) in
            [(Code::EtcdNearQuota, true), (Code::EtcdCorrupt, false), (Code::EtcdDiverged, false)]
        {
            assert_eq!(require_sound(vec![Finding::error(code, "")]).is_ok(), is_sound);
        }
    }
}
