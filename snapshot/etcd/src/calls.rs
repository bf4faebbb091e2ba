//! The calls that are needed to judge a cluster and to change its members. A model of etcd can stand behind them.

use crate::{Alarm, Error, Hash, Member, Peer, Status};

/// Each is as [`Member`]'s method of the same name.
#[allow(async_fn_in_trait, reason = "callers are generic, and see for themselves whether a future is Send")]
pub trait Calls {
    fn endpoint(&self) -> &str;
    async fn status(&self) -> Result<Status, Error>;
    async fn revision(&self) -> Result<i64, Error>;
    async fn hash(&self, revision: i64) -> Result<Hash, Error>;
    async fn alarms(&self) -> Result<Vec<Alarm>, Error>;
    async fn quota(&self) -> Option<u64>;
    async fn members(&self) -> Result<Vec<Peer>, Error>;
    async fn add_learner(&self, peer_url: &str) -> Result<u64, Error>;
    async fn promote(&self, id: u64) -> Result<(), Error>;
    async fn remove(&self, id: u64) -> Result<(), Error>;
    async fn move_leader(&self, id: u64) -> Result<(), Error>;
    async fn update_peer_url(&self, id: u64, peer_url: &str) -> Result<(), Error>;
}

impl Calls for Member {
    fn endpoint(&self) -> &str {
        self.endpoint()
    }

    async fn status(&self) -> Result<Status, Error> {
        self.status().await
    }

    async fn revision(&self) -> Result<i64, Error> {
        self.revision().await
    }

    async fn hash(&self, revision: i64) -> Result<Hash, Error> {
        self.hash(revision).await
    }

    async fn alarms(&self) -> Result<Vec<Alarm>, Error> {
        self.alarms().await
    }

    async fn quota(&self) -> Option<u64> {
        self.quota().await
    }

    async fn members(&self) -> Result<Vec<Peer>, Error> {
        self.members().await
    }

    async fn add_learner(&self, peer_url: &str) -> Result<u64, Error> {
        self.add_learner(peer_url).await
    }

    async fn promote(&self, id: u64) -> Result<(), Error> {
        self.promote(id).await
    }

    async fn remove(&self, id: u64) -> Result<(), Error> {
        self.remove(id).await
    }

    async fn move_leader(&self, id: u64) -> Result<(), Error> {
        self.move_leader(id).await
    }

    async fn update_peer_url(&self, id: u64, peer_url: &str) -> Result<(), Error> {
        self.update_peer_url(id, peer_url).await
    }
}
