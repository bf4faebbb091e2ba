//! etcd's calls, with its own refusals.

use std::rc::Rc;
use std::time::Duration;

use keelson_core::Consent;
use keelson_etcd::{Alarm, Calls, Cause, Error, Hash, Peer, Status};
use keelson_plan::Component;
use tokio::time::sleep;

use super::{Broken, Link};
use crate::World;
use crate::model::etcd::{Damage, Replica, host_of, new_peer};
use crate::model::pki::Credentials;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);

pub struct SimulatedEtcd {
    link: Rc<Link>,
    credentials: Credentials,
    endpoint: String,
}

impl SimulatedEtcd {
    pub(super) fn new(link: Rc<Link>, credentials: Credentials) -> Self {
        Self { endpoint: format!("https://tunnel-to-{}", link.host), link, credentials }
    }

    fn error(&self, cause: Cause, detail: &str) -> Error {
        Error::new(&self.endpoint, cause, detail)
    }

    fn connect<'a>(&self, world: &'a World) -> Result<&'a Replica, Error> {
        let host = self.link.host;
        let member =
            world.up(host, Component::Etcd).ok_or_else(|| self.error(Cause::Tls, "tls handshake eof"))?;
        let handshake = self.credentials.handshake(&member.spec.credentials, world.unix_time());
        handshake.map_err(|why| self.error(Cause::Tls, why))?;
        // A member answers nothing until it has had a leader.
        let replica = world.computer(host).disk.replica().filter(|_| member.has_served);
        replica.ok_or_else(|| self.error(Cause::Silent, "no answer"))
    }

    /// The quorum's place, for a call that needs one.
    fn quorum(&self, world: &World) -> Result<usize, Error> {
        self.connect(world)?;
        let place = world.quorum_with(self.link.host).filter(|_| world.election_ends <= world.elapsed);
        let place = place.ok_or_else(|| self.error(Cause::NoQuorum, "etcdserver: no leader"))?;
        let is_voter = world.quorums[place].has_voter_on(self.link.host);
        is_voter
            .then_some(place)
            .ok_or_else(|| self.error(Cause::NotReady, "etcdserver: rpc not supported for learner"))
    }

    /// A member that is silent keeps the call waiting, and answers if it finds a leader meanwhile.
    async fn ask<T>(&self, ask: impl Fn(&World) -> Result<T, Error>) -> Result<T, Error> {
        let (mut waited, mut pause) = (Duration::ZERO, Duration::from_millis(100));
        loop {
            self.link.simulation.round_trip().await;
            match self.link.look(|world| ask(world)) {
                Err(Broken) => return Err(self.error(Cause::Unreachable, "connection reset")),
                Ok(Err(error)) if error.cause == Cause::Silent && waited < CALL_TIMEOUT => sleep(pause).await,
                Ok(answer) => return answer,
            }
            waited += pause;
            pause = (pause * 2).min(CALL_TIMEOUT.saturating_sub(waited));
        }
    }

    async fn change<T>(
        &self,
        call: impl Fn() -> String,
        act: impl FnOnce(&mut World, usize) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let outcome =
            self.link.change(call, |world| self.quorum(world).and_then(|place| act(world, place))).await;
        outcome.unwrap_or_else(|Broken| Err(self.error(Cause::Unreachable, "connection reset")))
    }

    fn peer(&self, world: &World, place: usize, id: u64) -> Result<Peer, Error> {
        let peer = world.quorums[place].log.peer(id).cloned();
        peer.ok_or_else(|| self.error(Cause::Rejected, "etcdserver: member not found"))
    }
}

fn is_connected(world: &World, place: usize, peer: &Peer) -> bool {
    host_of(peer).is_some_and(|host| world.quorums[place].hosts.contains(&host))
}

impl Calls for SimulatedEtcd {
    fn endpoint(&self) -> &str {
        &self.endpoint
    }

    async fn status(&self) -> Result<Status, Error> {
        let status = |world: &World| {
            let Replica { member_id, log, .. } = self.connect(world)?;
            let quorum = world.quorum_with(self.link.host).filter(|_| world.election_ends <= world.elapsed);
            Ok(Status {
                cluster_id: log.cluster_id,
                member_id: *member_id,
                revision: log.data.revision,
                leader: quorum.and_then(|place| log.peer_on(world.quorums[place].leader)).map(|peer| peer.id),
                learner: log.peer(*member_id).is_some_and(|peer| peer.learner),
                raft_index: log.index,
                applied_index: log.index,
                ..Status::default()
            })
        };
        self.ask(status).await
    }

    async fn revision(&self) -> Result<i64, Error> {
        self.ask(|world| Ok(world.quorums[self.quorum(world)?].log.data.revision)).await
    }

    async fn hash(&self, _: i64) -> Result<Hash, Error> {
        let hash = |replica: &Replica| match replica.damage {
            Some(Damage::Diverged { hash }) => Hash { value: hash, compacted: 0 },
            Some(Damage::Corrupt) | None => Hash { value: 0, compacted: 0 },
        };
        self.ask(|world| self.connect(world).map(hash)).await
    }

    async fn alarms(&self) -> Result<Vec<Alarm>, Error> {
        self.ask(|world| self.quorum(world).map(|_| Vec::new())).await
    }

    async fn quota(&self) -> Option<u64> {
        None
    }

    async fn members(&self) -> Result<Vec<Peer>, Error> {
        let failing = &self.link.simulation.failing_member_lists;
        if failing.replace(failing.get().saturating_sub(1)) > 0 {
            return Err(self.error(Cause::Unreachable, "connection reset"));
        }
        self.ask(|world| Ok(self.connect(world)?.log.peers.clone())).await
    }

    async fn add_learner(&self, peer_url: &str) -> Result<u64, Error> {
        let add = |world: &mut World, place: usize| {
            let log = world.quorums[place].log.clone();
            if let Some(peer) = log.peers.iter().find(|peer| peer.peer_urls == [peer_url]) {
                return Ok(peer.id);
            } else if !log.voters().all(|peer| is_connected(world, place, peer)) {
                return Err(self.error(Cause::NotReady, "etcdserver: unhealthy cluster"));
            } else if log.peers.iter().any(|peer| peer.learner) {
                return Err(self.error(Cause::NotReady, "etcdserver: too many learner members in cluster"));
            }
            let id = world.unique();
            world.commit(place, |log| log.peers.push(new_peer(id, peer_url, true)));
            Ok(id)
        };
        self.change(|| format!("add the learner {peer_url}"), add).await
    }

    async fn promote(&self, id: u64) -> Result<(), Error> {
        let promote = |world: &mut World, place: usize| {
            let peer = self.peer(world, place, id)?;
            if peer.learner && !is_connected(world, place, &peer) {
                return Err(self.error(
                    Cause::NotReady,
                    "etcdserver: can only promote a learner member which is in sync",
                ));
            }
            world.commit(place, |log| log.peers.iter_mut().for_each(|peer| peer.learner &= peer.id != id));
            Ok(())
        };
        self.change(|| "promote the learner".to_owned(), promote).await
    }

    async fn remove(&self, id: u64) -> Result<(), Error> {
        let remove = |world: &mut World, place: usize| {
            let Ok(peer) = self.peer(world, place, id) else { return Ok(()) };
            let staying = || world.quorums[place].log.voters().filter(|other| other.id != id);
            if staying().filter(|other| is_connected(world, place, other)).count() * 2 <= staying().count() {
                return Err(self.error(Cause::NotReady, "etcdserver: unhealthy cluster"));
            }
            // A learner, and a member whose data is gone, have nothing to lose.
            let has_data =
                |host: &_| world.computer(*host).disk.replica().is_some_and(|it| it.member_id == id);
            if let Some(host) = host_of(&peer).filter(has_data).filter(|_| !peer.learner) {
                let is_named = |consent: &Consent| match consent {
                    Consent::RemoveEtcdMember { peer_url, .. } => peer.peer_urls.contains(peer_url),
                    Consent::ReplaceMemberData { node } => *node == host.to_string(),
                    _ => false,
                };
                world.check_named(&host.to_string(), "etcd lost its member on", is_named);
            }
            world.commit(place, |log| {
                log.peers.retain(|peer| peer.id != id);
                log.removed.push(id);
            });
            Ok(())
        };
        self.change(|| format!("remove the member {id:x}"), remove).await
    }

    async fn move_leader(&self, id: u64) -> Result<(), Error> {
        let hand_over = |world: &mut World, place: usize| {
            let successor = host_of(&self.peer(world, place, id)?);
            let quorum = &mut world.quorums[place];
            quorum.leader = successor.filter(|host| quorum.has_voter_on(*host)).unwrap_or(quorum.leader);
            Ok(())
        };
        self.change(|| "hand over the leadership".to_owned(), hand_over).await
    }

    async fn update_peer_url(&self, id: u64, peer_url: &str) -> Result<(), Error> {
        let update = |world: &mut World, place: usize| {
            self.peer(world, place, id)?;
            let set = |peer: &mut Peer| peer.peer_urls = vec![peer_url.to_owned()];
            world.commit(place, |log| log.peers.iter_mut().filter(|peer| peer.id == id).for_each(set));
            Ok(())
        };
        self.change(|| format!("move the member to {peer_url}"), update).await
    }
}
