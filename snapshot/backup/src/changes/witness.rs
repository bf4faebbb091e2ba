//! Proof that the etcd of now descends from the one that a snapshot or segment was taken of.
//!
//! Equal revisions and cluster IDs prove nothing: a wiped etcd has them again. So a lease without keys, the witness,
//! is granted after some revision. Raft orders it behind that revision, so an etcd that has the lease has all that
//! came before. One that was wiped, or restored to an earlier point, lacks it. What was recorded since the witness
//! is read again and compared.
//!
//! The lease's ID depends on the recipients too, so that a chain is never continued for other keys than its snapshot's.

use std::time::Duration;

use keelson_etcd::Error;
use serde::{Deserialize, Serialize};

use super::Revision;
use crate::Recipients;
use crate::surroundings::{Member, lease_id, within};
use crate::tip::TipKey;

/// Witnesses are left to expire. A sidecar that finds none takes a snapshot.
const TTL: i64 = 3600;

/// A segment's header has it, in the clear, for the sidecar that goes on from there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Proof {
    /// The witness's name. That of a snapshot is the snapshot's.
    pub witness: String,
    /// The last revision that the witness vouches for.
    pub since: i64,
    /// A keyed hash of the revisions after it.
    digest: String,
}

impl Proof {
    pub fn at(witness: &str, since: i64) -> Self {
        Self { witness: witness.to_owned(), since, digest: String::new() }
    }

    pub fn extend(&mut self, revision: &Revision, key: &TipKey) {
        self.digest = key.conceal(&format!("{}{}", revision.tip(), self.digest));
    }
}

fn id(name: &str, recipients: &Recipients) -> i64 {
    let mac = recipients.as_key().sign("witness", name.as_bytes());
    lease_id(&hex::decode(mac.hmac_sha256).unwrap_or_default())
}

/// Whether it was granted. A full etcd grants none, and is recorded all the same.
pub(crate) async fn grant(member: &dyn Member, name: &str, recipients: &Recipients, limit: Duration) -> bool {
    within(member, limit, member.grant(id(name, recipients), TTL)).await.is_ok()
}

pub(super) async fn exists(member: &dyn Member, name: &str, recipients: &Recipients) -> Result<bool, Error> {
    Ok(member.lease(id(name, recipients)).await?.is_some())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RecoveryKey;
    use crate::changes::Entry;

    #[test]
    fn a_proof_covers_every_revision_and_a_witness_one_set_of_recipients() {
        let nobody = Recipients::default();
        let proof = |values: [&str; 2]| {
            let mut proof = Proof::at("w", 1);
            for (number, value) in (2..).zip(values) {
                let entries = vec![Entry { deleted: false, stored: value.into() }];
                proof.extend(&Revision { number, time: 0, entries }, &TipKey::new(None, &nobody));
            }
            proof
        };
        assert_eq!(proof(["old", "ready"]), proof(["old", "ready"]));
        assert_ne!(proof(["old", "ready"]), proof(["new", "ready"]));
        let somebody = Recipients::parse(&[RecoveryKey::generate().recipient()]).unwrap();
        assert_ne!(id("w", &nobody), id("w", &somebody));
    }
}
