//! Who belongs to the cluster. A change that etcd finds unsafe for now fails with [`Cause::NotReady`].

use etcd_client::MemberAddOptions;

use crate::{Cause, Error, Member};

/// An entry of the member list.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Peer {
    pub id: u64,
    /// Empty until it has started.
    pub name: String,
    pub peer_urls: Vec<String>,
    pub client_urls: Vec<String>,
    pub learner: bool,
    pub started: bool,
}

impl From<&etcd_client::Member> for Peer {
    fn from(member: &etcd_client::Member) -> Self {
        Self {
            id: member.id(),
            name: member.name().to_owned(),
            peer_urls: member.peer_urls().to_vec(),
            client_urls: member.client_urls().to_vec(),
            learner: member.is_learner(),
            started: !member.client_urls().is_empty(),
        }
    }
}

impl Member {
    /// The list as this member knows it. It is fresh only after [`Member::has_quorum`].
    pub async fn members(&self) -> Result<Vec<Peer>, Error> {
        Ok(self.call(self.client().member_list()).await?.members().iter().map(Peer::from).collect())
    }

    /// Returns the new member's ID, or that of the member that already has this URL.
    pub async fn add_learner(&self, peer_url: &str) -> Result<u64, Error> {
        self.revision().await?;
        if let Some(peer) =
            self.members().await?.iter().find(|peer| peer.peer_urls.iter().any(|url| url == peer_url))
        {
            return Ok(peer.id);
        }
        let options = MemberAddOptions::new().with_is_learner();
        let answer = self.call(self.client().member_add([peer_url], Some(options))).await?;
        let missing = || Error::new(self.endpoint(), Cause::Rejected, "the answer names no new member");
        answer.member().map(etcd_client::Member::id).ok_or_else(missing)
    }

    /// Succeeds if it is a voter already.
    pub async fn promote(&self, id: u64) -> Result<(), Error> {
        // etcd first asks whether it has caught up, and so refuses a voter that lags by a few entries.
        if self.members().await?.iter().any(|peer| peer.id == id && !peer.learner) {
            return Ok(());
        }
        match self.call(self.client().member_promote(id)).await {
            Err(error) if !error.detail.ends_with("can only promote a learner member") => Err(error),
            _ => Ok(()),
        }
    }

    /// Succeeds if it is gone already.
    pub async fn remove(&self, id: u64) -> Result<(), Error> {
        match self.call(self.client().member_remove(id)).await {
            Err(error) if !error.detail.contains("member not found") => Err(error),
            _ => Ok(()),
        }
    }

    /// Only the leader takes this call.
    pub async fn move_leader(&self, id: u64) -> Result<(), Error> {
        self.call(self.client().move_leader(id)).await.map(drop)
    }

    pub async fn update_peer_url(&self, id: u64, peer_url: &str) -> Result<(), Error> {
        self.call(self.client().member_update(id, vec![peer_url.to_owned()])).await.map(drop)
    }
}
