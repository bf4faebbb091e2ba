//! Whether etcd has quorum, and whether its members agree. A call that fails shows only that the call failed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use futures::future::join_all;
use keelson_core::{Code, Finding, Progress, Wait};
use keelson_etcd::{Calls, Cause, Error, Peer, Status, Survey, survey_members};
use keelson_host::protocol::{Outcome, Target};
use keelson_images::PartVersion;
use keelson_plan::{Component, EtcdMember, EtcdSeen};
use keelson_spec::Role;
use tokio::time::{Instant, sleep};

use super::components::crash;
use crate::hosts::{EtcdOf, Host, Hosts};
use crate::{Fleet, Machine};

pub const METRICS_PORT: u16 = 2381;

pub struct EtcdView {
    pub seen: EtcdSeen,
    /// The nodes whose member has quorum.
    pub answering: Vec<String>,
    /// Of those members.
    pub versions: BTreeMap<String, PartVersion>,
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

pub async fn view<H: Hosts>(fleet: &Fleet<H>) -> EtcdView {
    let asked = fleet.etcd_members().map(async |(node, member)| (node, ask(fleet, node, member).await));
    let answers = join_all(asked).await;
    let mut peers = Err("no member was asked".to_owned());
    for (node, _) in healthy(&answers) {
        if let Some(member) = fleet.etcd_on(node).filter(|_| peers.is_err()) {
            peers = member.members().await.map_err(|error| format!("{node}: {}", error.detail));
        }
    }
    conclude(&answers, peers)
}

/// For a verdict. During an election no member has a leader, and that is no lost quorum.
pub async fn view_after_election<H: Hosts>(fleet: &Fleet<H>) -> EtcdView {
    const LONGEST_WAIT: Duration = Duration::from_secs(6);
    let election_ms = fleet.state().map_or(0, |state| state.raft().election_ms);
    let deadline = Instant::now() + LONGEST_WAIT.min(Duration::from_millis(u64::from(election_ms) * 3));
    loop {
        let view = view(fleet).await;
        if view.seen != EtcdSeen::NoQuorum || Instant::now() >= deadline {
            return view;
        }
        sleep(Duration::from_millis(250)).await;
    }
}

/// Waits while etcd is neither seen to work nor to be down, as during an election or on a stalled disk.
pub async fn await_known<H: Hosts>(fleet: &Fleet<H>) -> Result<(), Finding> {
    let unknown = RefCell::new(None);
    let look = async || {
        let Err(finding) = view(fleet).await.seen.check_known() else { return Progress::Done(()) };
        unknown.replace(Some(finding));
        Progress::Pending("a member that may have quorum does not answer".to_owned())
    };
    let known = Wait::new("etcd's members", &fleet.pace, &fleet.events).until(&look).await;
    known.map_err(|stall| unknown.take().unwrap_or(stall))
}

async fn ask<H: Hosts>(fleet: &Fleet<H>, node: &str, member: &EtcdOf<H>) -> Answer {
    let status = match member.status().await {
        Ok(status) => status,
        // Until it has a certificate from the new CA it serves nobody, whatever it makes of ours.
        Err(error) if error.cause == Cause::Tls && fleet.is_replacing_ca() => return Answer::Down,
        Err(error) => return after_failed_status(fleet.machines.get(node), &error).await,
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
async fn after_failed_status<H: Hosts>(machine: Option<&Machine<H>>, error: &Error) -> Answer {
    // A worker could make up its metrics.
    let machine = machine.filter(|machine| machine.holds_state() || machine.node.has(Role::Etcd));
    // With an expired certificate it serves nobody, leader or not, and only a restart mends that.
    let Some(machine) = machine.filter(|_| !error.is_certificate_expired()) else { return Answer::Down };
    let has_leader = async {
        if let Ok((_, metrics)) = machine.host.http_get(METRICS_PORT, "/metrics").await? {
            return Ok(Some(metrics.lines().any(|line| line == "etcd_server_has_leader 1")));
        }
        let port = Target::Tcp(SocketAddrV4::new(Ipv4Addr::LOCALHOST, METRICS_PORT));
        let is_stopped = machine.host.reach(vec![port], Duration::from_secs(1)).await? == [Outcome::Refused];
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
        versions: healthy(answers)
            .filter_map(|(node, it)| Some((node.to_owned(), PartVersion::parse(&it.version)?)))
            .collect(),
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

/// Why no etcd member has quorum.
pub async fn why_no_quorum<H: Hosts>(fleet: &Fleet<H>) -> Finding {
    let mut seen = Vec::new();
    for node in fleet.cluster.nodes_with(Role::Etcd) {
        let Some((machine, member)) = fleet.machines.get(&node.name).zip(fleet.etcd_on(&node.name)) else {
            seen.push(format!("{}: the host did not answer", node.name));
            continue;
        };
        match crash(fleet, machine, Component::Etcd, i64::MAX).await {
            // Only a quorum could give it data, so starting it is no remedy.
            Ok(Some(crash))
                if crash.code == Code::ComponentMissing && machine.has_etcd_data().await == Ok(false) =>
            {
                seen.push(format!("{}: it has no etcd data", node.name));
                continue;
            }
            Ok(Some(crash)) => return crash,
            Ok(None) | Err(_) => {}
        }
        seen.push(format!(
            "{}: {}",
            node.name,
            member.status().await.map_or_else(|error| error.detail, |_| "it has no leader".into())
        ));
    }
    quorum_lost(&seen.join("\n"))
}

pub fn quorum_lost(evidence: &str) -> Finding {
    Finding::error(Code::EtcdQuorumLost, "etcd has no quorum, and so the API cannot work")
        .component(Component::Etcd.as_str())
        .evidence(evidence)
        .remedy("Bring back most of the etcd hosts and run `keelson up`. If they are lost, run `keelson etcd recover`.")
}

/// A founder waits for the very hosts that it was first started with.
pub fn never_formed() -> Finding {
    Finding::error(Code::EtcdQuorumLost, "etcd has not had quorum yet")
        .component(Component::Etcd.as_str())
        .evidence("the first `up` of this cluster did not get that far, so it holds no data")
        .remedy(
            "With every etcd host reachable, run `keelson up`. If the file's etcd hosts are no longer those of that \
             first run, start again with `keelson remove`.",
        )
}

/// Where the members are not the file's etcd nodes.
pub fn strays<H: Hosts>(fleet: &Fleet<H>, members: &[EtcdMember]) -> Vec<Finding> {
    let wanted = || fleet.cluster.nodes_with(Role::Etcd).map(|node| node.name.as_str());
    let odd = members.iter().filter(|member| member.learner || !wanted().any(|name| member.is_on(name))).map(
        |member| {
            let why = if member.learner {
                "it is a learner that was never promoted"
            } else {
                "no etcd node of the file has its name"
            };
            let name = if member.name.is_empty() { format!("{:x}", member.id) } else { member.name.clone() };
            Finding::error(Code::EtcdMemberStray, format!("etcd's member {name} does not belong as it is"))
                .evidence(format!("{why}: {}", member.peer_url))
        },
    );
    let absent =
        wanted().filter(|name| !members.is_empty() && members.iter().all(|member| !member.is_on(name)));
    let absent = absent.map(|name| {
        Finding::error(Code::EtcdMemberStray, "this etcd node is no member")
            .host(name)
            .evidence("etcd does not list it")
    });
    let remedy = "Run `keelson up`, which makes the members match the file.";
    odd.chain(absent).map(|finding| finding.component(Component::Etcd.as_str()).remedy(remedy)).collect()
}

/// Of the members on these nodes, with their data compared.
pub async fn survey<H: Hosts>(fleet: &Fleet<H>, nodes: &[String]) -> Survey {
    survey_members(&Vec::from_iter(nodes.iter().filter_map(|node| fleet.etcd_on(node)))).await
}

/// The nodes whose members hold other data than most.
pub fn outvoted<H: Hosts>(fleet: &Fleet<H>, survey: &Survey) -> Vec<String> {
    let endpoints = survey.outvoted();
    let odd = fleet.etcd_members().filter(|(_, member)| endpoints.contains(&member.endpoint()));
    odd.map(|(node, _)| node.to_owned()).collect()
}

/// A survey knows members by their tunnels, which mean nothing to the reader. These name the nodes, and this cluster's
/// own remedies.
pub fn findings<H: Hosts>(fleet: &Fleet<H>, survey: &Survey) -> Vec<Finding> {
    let by_node = |mut finding: Finding| {
        for (node, member) in fleet.etcd_members() {
            if finding.host.as_deref() == Some(member.endpoint()) {
                finding.host = Some(node.to_owned());
            }
            finding.message = finding.message.replace(member.endpoint(), node);
            finding.evidence = finding.evidence.replace(member.endpoint(), node);
        }
        if finding.code == Code::EtcdDiverged {
            finding.remedy = match outvoted(fleet, survey).join(", ") {
                odd if odd.is_empty() => {
                    "No majority says which is right. Run `keelson snapshot restore latest --at end`."
                        .to_owned()
                }
                odd => format!(
                    "Run `keelson up`: it sets aside the data of {odd}, and fetches a copy from the others."
                ),
            };
        }
        finding.component(Component::Etcd.as_str())
    };
    survey.findings_by_endpoint().into_iter().map(by_node).collect()
}

/// What is wrong with the data of members that have quorum.
pub fn data_faults<H: Hosts>(fleet: &Fleet<H>, survey: &Survey) -> Vec<Finding> {
    let codes = [Code::EtcdDiverged, Code::EtcdCorrupt, Code::EtcdNoSpace];
    findings(fleet, survey).into_iter().filter(|finding| codes.contains(&finding.code)).collect()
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
