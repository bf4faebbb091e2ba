//! May a member stop or leave? Asked when planning, and again just before acting.

use keelson_core::{Code, Finding};

use crate::EtcdMember;

/// Refuses unless the other voters that are known to be healthy are a majority of all.
///
/// One or two members cannot restart one without a pause, so there it is enough that all are healthy.
pub fn may_restart(members: &[EtcdMember], peer_url: &str) -> Result<(), Finding> {
    let (voters, healthy_others) = count(members, peer_url);
    if healthy_others > voters / 2 || healthy_others + 1 == voters {
        return Ok(());
    }
    Err(refusal(members, &format!("restarting the etcd member at {peer_url}")))
}

/// For a host that may be away for minutes. The others have to be a healthy majority, however few the members are.
pub fn may_go_down(members: &[EtcdMember], node: &str) -> Result<(), Finding> {
    let Some(own) = members.iter().find(|member| member.is_on(node) && !member.learner) else {
        return Ok(());
    };
    let (voters, healthy_others) = count(members, &own.peer_url);
    if healthy_others > voters / 2 {
        return Ok(());
    }
    let finding = refusal(members, "rebooting this host").host(node);
    Err(match voters {
        ..=2 => finding
            .remedy("Give etcd three members. Or accept that the API is away, and reboot the host by hand."),
        _ => finding,
    })
}

/// Refuses unless the voters that stay have a healthy majority.
pub fn may_remove(members: &[EtcdMember], peer_url: &str) -> Result<(), Finding> {
    let (voters, healthy_others) = count(members, peer_url);
    let votes = members.iter().any(|member| member.peer_url == peer_url && !member.learner);
    if !votes || healthy_others > (voters - 1) / 2 {
        return Ok(());
    }
    Err(refusal(members, &format!("removing the etcd member at {peer_url}")))
}

fn count(members: &[EtcdMember], peer_url: &str) -> (usize, usize) {
    let voters = || members.iter().filter(|member| !member.learner);
    (voters().count(), voters().filter(|member| member.healthy && member.peer_url != peer_url).count())
}

fn refusal(members: &[EtcdMember], doing: &str) -> Finding {
    let describe = |member: &EtcdMember| {
        let health = if member.healthy { "healthy" } else { "not answering" };
        format!("{} ({}): {health}", member.name, member.peer_url)
    };
    Finding::error(Code::QuorumAtRisk, format!("{doing} would cost etcd its quorum"))
        .evidence(members.iter().map(describe).collect::<Vec<_>>().join("\n"))
        .remedy("Bring back the members that do not answer, or take them out of the file first.")
}
