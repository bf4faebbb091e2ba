//! Whether etcd has quorum. A call that fails shows only that the call failed.

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use futures::future::join_all;
use keelson_core::{Code, Finding, Progress, Wait};
use keelson_etcd::{Error, Member, Peer, Status};
use keelson_host::protocol::{Outcome, Target};
use keelson_plan::{EtcdMember, EtcdSeen};
use keelson_spec::Role;

use crate::diagnose::HostLookout;
use crate::{Machine, Site};

const METRICS_PORT: u16 = 2381;

pub struct EtcdView {
    pub seen: EtcdSeen,
    /// The nodes whose member has quorum.
    pub answering: Vec<String>,
    pub leader: Option<u64>,
    /// Set when the members that answer are not of one cluster.
    pub split: Option<Finding>,
}

/// What one member showed.
enum Answer {
    HasQuorum(Status),
    /// It is stopped, has no leader, or serves nobody.
    Down,
    /// It has a leader, or nothing shows that it has none, and a call to it failed.
    Unclear(String),
}

pub async fn etcd(site: &Site) -> EtcdView {
    let asked =
        site.etcd_members().map(async |(node, member)| (node, ask(site.machines.get(node), member).await));
    let answers = join_all(asked).await;
    let mut peers = Err("no member was asked".to_owned());
    for (node, _) in healthy(&answers) {
        if let Some(member) = site.etcd_on(node).filter(|_| peers.is_err()) {
            peers = member.members().await.map_err(|error| format!("{node}: {}", error.detail));
        }
    }
    conclude(&answers, peers)
}

/// Waits while etcd is neither seen to work nor to be down, as during an election or on a stalled disk.
pub async fn etcd_when_known(site: &Site) -> Result<EtcdView, Finding> {
    let unknown = RefCell::new(None);
    let look = async || {
        let view = etcd(site).await;
        let Err(finding) = view.seen.check_known() else { return Progress::Done(view) };
        unknown.replace(Some(finding));
        Progress::Pending("a member that may have quorum does not answer".to_owned())
    };
    let _lookout = site.pace.watch_with(HostLookout::new(site));
    let known = Wait::new("etcd's members", &site.pace, &site.events).until(&look).await;
    known.map_err(|stall| unknown.take().unwrap_or(stall))
}

async fn ask(machine: Option<&Machine>, member: &Member) -> Answer {
    let status = match member.status().await {
        Ok(status) => status,
        Err(error) => return after_failed_status(machine, &error).await,
    };
    if status.leader.is_none() {
        return Answer::Down;
    }
    if status.learner {
        return Answer::Unclear("it is a learner, and has a leader".to_owned());
    }
    match member.revision().await {
        Ok(_) => Answer::HasQuorum(status),
        Err(error) => Answer::Unclear(error.detail),
    }
}

/// A member that starts without quorum answers no call, but its metrics say that it has no leader.
async fn after_failed_status(machine: Option<&Machine>, error: &Error) -> Answer {
    // A worker could make up its metrics.
    let machine = machine.filter(|machine| machine.holds_state() || machine.node.has(Role::Etcd));
    // With an expired certificate it serves nobody, leader or not, and only a restart mends that.
    let Some(machine) = machine.filter(|_| !error.is_certificate_expired()) else { return Answer::Down };
    let has_leader = async {
        if let Ok((_, metrics)) = machine.probe.http_get(METRICS_PORT, "/metrics").await? {
            return Ok(Some(metrics.lines().any(|line| line == "etcd_server_has_leader 1")));
        }
        let port = Target::Tcp(SocketAddrV4::new(Ipv4Addr::LOCALHOST, METRICS_PORT));
        let is_stopped = machine.probe.reach(vec![port], Duration::from_secs(1)).await? == [Outcome::Refused];
        Ok::<_, Finding>(is_stopped.then_some(false))
    };
    match has_leader.await {
        Ok(Some(false)) => Answer::Down,
        Ok(Some(true) | None) => Answer::Unclear(error.detail.clone()),
        Err(finding) => Answer::Unclear(finding.message),
    }
}

fn healthy<'a>(answers: &'a [(&'a str, Answer)]) -> impl Iterator<Item = (&'a str, &'a Status)> {
    answers.iter().filter_map(|(node, answer)| match answer {
        Answer::HasQuorum(status) => Some((*node, status)),
        Answer::Down | Answer::Unclear(_) => None,
    })
}

/// `peers` is the member list from one that has quorum, or why there is none.
fn conclude(answers: &[(&str, Answer)], peers: Result<Vec<Peer>, String>) -> EtcdView {
    let convert = |peer: Peer| EtcdMember {
        healthy: healthy(answers).any(|(_, status)| status.member_id == peer.id),
        peer_url: peer.peer_urls.first().cloned().unwrap_or_default(),
        id: peer.id,
        name: peer.name,
        learner: peer.learner,
        started: peer.started,
    };
    let unclear = answers.iter().filter_map(|(node, answer)| match answer {
        Answer::Unclear(why) => Some(format!("{node}: {why}")),
        Answer::HasQuorum(_) | Answer::Down => None,
    });
    let unclear: Vec<_> = unclear.collect();
    let first = healthy(answers).next().map(|(_, status)| status);
    let seen = match (first, peers) {
        (Some(_), Ok(peers)) => EtcdSeen::Quorum(peers.into_iter().map(convert).collect()),
        (Some(_), Err(why)) => EtcdSeen::Unknown(why),
        (None, _) if unclear.is_empty() => EtcdSeen::NoQuorum,
        (None, _) => EtcdSeen::Unknown(unclear.join("\n")),
    };
    let is_split =
        healthy(answers).any(|(_, status)| Some(status.cluster_id) != first.map(|it| it.cluster_id));
    EtcdView {
        seen,
        answering: healthy(answers).map(|(node, _)| node.to_owned()).collect(),
        leader: first.and_then(|status| status.leader),
        split: is_split.then(|| split(answers)),
    }
}

fn split(answers: &[(&str, Answer)]) -> Finding {
    let describe = |(node, status): (&str, &Status)| {
        format!("{node}: cluster {:x}, revision {}", status.cluster_id, status.revision)
    };
    Finding::error(Code::EtcdSplit, "the etcd hosts do not hold one and the same cluster")
        .evidence(healthy(answers).map(describe).collect::<Vec<_>>().join("\n"))
        .remedy(
            "On the host whose data is wrong, remove keelson-etcd and move its etcd/member away; \
             then run `keelson up`.",
        )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_call_is_never_taken_for_a_lost_quorum() {
        let seen = |answers: [Answer; 2], peers| {
            conclude(&Vec::from_iter(["a", "b"].into_iter().zip(answers)), peers).seen
        };
        let (quorum, failed) = (|| Answer::HasQuorum(Status::default()), || Err("reset".to_owned()));
        assert_eq!(seen([quorum(), Answer::Down], Ok(Vec::new())), EtcdSeen::Quorum(Vec::new()));
        assert_eq!(seen([Answer::Down, Answer::Down], failed()), EtcdSeen::NoQuorum);
        assert_eq!(seen([quorum(), quorum()], failed()), EtcdSeen::Unknown("reset".into()));
        let silent = Answer::Unclear("no answer".into());
        assert_eq!(seen([Answer::Down, silent], failed()), EtcdSeen::Unknown("b: no answer".into()));
    }
}
