//! etcd's members, quorum and replication. Each member has its own copy of the log, and nothing else knows the data.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::rc::Rc;
use std::time::Duration;

use keelson_etcd::Peer;
use keelson_plan::{Component, peer_url};

use super::docker::{Spec, host_of_url};
use super::kubernetes::Data;
use super::{HostId, Invariant, World};

pub const ETCD_DIR: &str = "/var/lib/keelson/etcd";
const ELECTION: Duration = Duration::from_millis(400);

#[derive(Clone, Default)]
pub struct Log {
    pub cluster_id: u64,
    /// 0 until the cluster has had a leader.
    pub index: u64,
    pub peers: Vec<Peer>,
    pub removed: Vec<u64>,
    pub data: Data,
}

impl Log {
    /// IDs follow from the URLs and the token, so founding twice gives the same ones.
    pub fn founding(initial_cluster: &str, token: &str) -> Self {
        let id = |text: &str| {
            let mut hasher = DefaultHasher::new();
            [text, token].hash(&mut hasher);
            hasher.finish()
        };
        let members = initial_cluster.split(',').filter_map(|entry| entry.split_once('='));
        let peers = members.map(|(_, url)| new_peer(id(url), url, false)).collect();
        Self { cluster_id: id(initial_cluster), peers, ..Self::default() }
    }

    pub fn peer(&self, id: u64) -> Option<&Peer> {
        self.peers.iter().find(|peer| peer.id == id)
    }

    pub fn peer_on(&self, host: HostId) -> Option<&Peer> {
        self.peers.iter().find(|peer| host_of(peer) == Some(host))
    }

    pub fn voters(&self) -> impl Iterator<Item = &Peer> {
        self.peers.iter().filter(|peer| !peer.learner)
    }
}

pub fn new_peer(id: u64, url: &str, learner: bool) -> Peer {
    Peer {
        id,
        name: String::new(),
        peer_urls: vec![url.to_owned()],
        client_urls: Vec::new(),
        learner,
        started: false,
    }
}

pub fn host_of(peer: &Peer) -> Option<HostId> {
    host_of_url(peer.peer_urls.first()?)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Damage {
    /// etcd cannot open the files.
    Corrupt,
    /// It opens them, and they hold other values than the rest have.
    Diverged { hash: u32 },
}

/// One member's data directory.
#[derive(Clone)]
pub struct Replica {
    pub member_id: u64,
    pub log: Rc<Log>,
    pub damage: Option<Damage>,
}

/// Members that have a leader, and so the same log.
#[derive(Clone)]
pub struct Quorum {
    pub leader: HostId,
    pub hosts: Vec<HostId>,
    pub log: Rc<Log>,
}

impl Quorum {
    pub fn has_voter_on(&self, host: HostId) -> bool {
        self.hosts.contains(&host) && self.log.peer_on(host).is_some_and(|peer| !peer.learner)
    }
}

/// A member that runs.
struct Running {
    host: HostId,
    replica: Replica,
    spec: Rc<Spec>,
}

impl World {
    /// What etcd does before it listens. The error is what it exits with.
    pub(super) fn open_member(&mut self, host: HostId, spec: &Spec) -> Result<(), &'static str> {
        if spec.flag("listen-peer-urls") != Some(&peer_url(host.address())) {
            return Err("bind: cannot assign requested address");
        } else if let Some(replica) = self.computer(host).disk.replica() {
            let is_corrupt = replica.damage == Some(Damage::Corrupt);
            return if is_corrupt { Err("assertion failed: Page expected to be: 217") } else { Ok(()) };
        }
        let variable = |name| spec.variable(name).unwrap_or_default();
        let others = || self.quorums.iter().filter(|quorum| self.can_talk(host, quorum.leader));
        let log = if variable("ETCD_INITIAL_CLUSTER_STATE") == "new" {
            Log::founding(variable("ETCD_INITIAL_CLUSTER"), variable("ETCD_INITIAL_CLUSTER_TOKEN"))
        } else {
            let listed =
                variable("ETCD_INITIAL_CLUSTER").split(',').filter(|entry| !entry.is_empty()).count();
            let theirs = &others()
                .next()
                .filter(|_| listed > 0)
                .ok_or("cannot fetch cluster info from peer urls")?
                .log;
            if theirs.peers.len() != listed {
                return Err("error validating peerURLs: member count is unequal");
            }
            Log { cluster_id: theirs.cluster_id, peers: theirs.peers.clone(), ..Log::default() }
        };
        let member_id = log.peer_on(host).ok_or("error validating peerURLs: unmatched member")?.id;
        let knows_it_has_run = |peer: HostId| {
            let replica = self
                .up(peer, Component::Etcd)
                .filter(|_| self.can_talk(host, peer))
                .and(self.computer(peer).disk.replica());
            replica.and_then(|it| it.log.peer(member_id)).is_some_and(|it| it.started)
        };
        if variable("ETCD_INITIAL_CLUSTER_STATE") == "new" && self.hosts().any(knows_it_has_run) {
            return Err("member has already been bootstrapped");
        }
        self.computer_mut(host)
            .disk
            .write_replica(ETCD_DIR, Replica { member_id, log: Rc::new(log), damage: None });
        Ok(())
    }

    pub(super) fn elect(&mut self) {
        let running = |host| {
            let spec = self.up(host, Component::Etcd)?.spec.clone();
            Some(Running { host, replica: self.computer(host).disk.replica()?.clone(), spec })
        };
        let mut members: Vec<_> = self.hosts().filter_map(running).collect();
        let before = std::mem::take(&mut self.quorums);
        let has_led = |host| before.iter().any(|quorum| quorum.leader == host);
        members.sort_by_key(|it| (std::cmp::Reverse(it.replica.log.index), !has_led(it.host)));
        self.turn_away_strangers(&mut members);
        for candidate in &members {
            if self.quorums.iter().any(|quorum| quorum.hosts.contains(&candidate.host)) {
                continue;
            }
            if let Some(hosts) = self.followers_of(candidate, &members) {
                if !has_led(candidate.host) {
                    self.election_ends = self.elapsed + ELECTION;
                }
                self.lead(candidate, hosts);
            }
        }
    }

    fn are_linked(&self, one: &Running, other: &Running) -> bool {
        one.host == other.host
            || (self.can_talk(one.host, other.host)
                && one.spec.credentials.handshake(&other.spec.credentials, self.unix_time()).is_ok())
    }

    /// A member that was removed exits when it hears so. One of another cluster only complains.
    fn turn_away_strangers(&mut self, members: &mut Vec<Running>) {
        let (now, mut removed) = (self.elapsed, Vec::new());
        for member in members.iter() {
            let own = &member.replica;
            let is_heard =
                |other: &&Running| own.log.peer_on(other.host).is_some() && self.are_linked(member, other);
            let heard = || members.iter().filter(is_heard).map(|other| &other.replica.log);
            let is_removed = own.log.removed.contains(&own.member_id)
                || heard().any(|log| log.removed.contains(&own.member_id));
            let is_stranger = heard().any(|log| log.cluster_id != own.log.cluster_id);
            let Some(container) = self.running_mut(member.host, Component::Etcd) else { continue };
            if is_removed {
                container.crash(now, "the member has been permanently removed from the cluster");
                removed.push(member.host);
            } else if is_stranger {
                container.log = "request sent was ignored: cluster ID mismatch".to_owned();
            }
        }
        members.retain(|member| !removed.contains(&member.host));
    }

    /// `None` unless most voters would elect the candidate.
    fn followers_of(&self, candidate: &Running, members: &[Running]) -> Option<Vec<HostId>> {
        let log = &candidate.replica.log;
        let seat = |member: &Running| {
            log.peer(member.replica.member_id).filter(|peer| host_of(peer) == Some(member.host))
        };
        seat(candidate).filter(|peer| !peer.learner)?;
        let follows = |member: &&Running| {
            let theirs = &member.replica.log;
            theirs.cluster_id == log.cluster_id
                && theirs.index <= log.index
                && seat(member).is_some()
                && self.are_linked(candidate, member)
        };
        let followers = || members.iter().filter(follows);
        let votes = followers().filter_map(seat).filter(|peer| !peer.learner).count();
        (votes * 2 > log.voters().count()).then(|| followers().map(|member| member.host).collect())
    }

    fn lead(&mut self, leader: &Running, hosts: Vec<HostId>) {
        let log = leader.replica.log.clone();
        if log.index == 0 && self.ledger.is_established() {
            self.violate(Invariant::OneEtcd, format!("an empty etcd has formed on {}", leader.host));
        }
        // A member publishes its name whenever it starts.
        let new_name = |host: &HostId| {
            let name = self.up(*host, Component::Etcd)?.spec.flag("name")?;
            log.peer_on(*host)
                .filter(|peer| !peer.started || peer.name != name)
                .map(|_| (*host, name.to_owned()))
        };
        let newcomers: BTreeMap<_, _> = hosts.iter().filter_map(new_name).collect();
        for host in &hosts {
            // A new member is sent the leader's database as it is.
            let blank = self.computer_mut(*host).disk.replica_mut().filter(|replica| replica.log.index == 0);
            blank.into_iter().for_each(|replica| replica.damage = replica.damage.or(leader.replica.damage));
            self.running_mut(*host, Component::Etcd).into_iter().for_each(|it| it.has_served = true);
        }
        self.quorums.push(Quorum { leader: leader.host, hosts, log });
        let place = self.quorums.len() - 1;
        if newcomers.is_empty() {
            return self.replicate(place);
        }
        self.commit(place, |log| {
            for peer in &mut log.peers {
                if let Some(name) = host_of(peer).and_then(|host| newcomers.get(&host)) {
                    (peer.name, peer.started) = (name.clone(), true);
                }
            }
        });
    }

    /// `place` is that of the quorum in [`World::quorums`].
    pub fn commit<T>(&mut self, place: usize, change: impl FnOnce(&mut Log) -> T) -> T {
        let log = Rc::make_mut(&mut self.quorums[place].log);
        log.index += 1;
        let outcome = change(log);
        self.replicate(place);
        outcome
    }

    fn replicate(&mut self, place: usize) {
        let Quorum { hosts, log, .. } = &self.quorums[place];
        for host in hosts {
            self.computers[host.0]
                .disk
                .replica_mut()
                .into_iter()
                .for_each(|replica| replica.log = log.clone());
        }
    }

    pub fn quorum_with(&self, host: HostId) -> Option<usize> {
        self.quorums.iter().position(|quorum| quorum.hosts.contains(&host))
    }
}
