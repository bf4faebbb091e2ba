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
use keelson_format::Recipients;

use crate::surroundings::{Member, lease_id, within};

/// Witnesses are left to expire. A sidecar that finds none takes a snapshot.
const TTL: i64 = 3600;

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
    use keelson_format::RecoveryKey;

    use super::*;

    #[test]
    fn a_witness_covers_one_set_of_recipients() {
        let nobody = Recipients::default();
        let somebody = Recipients::parse(&[RecoveryKey::generate().recipient()]).unwrap();
        assert_ne!(id("w", &nobody), id("w", &somebody));
    }
}
