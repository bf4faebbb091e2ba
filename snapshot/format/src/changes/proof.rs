//! What lets a sidecar tell that the etcd of now descends from the one that a segment was recorded of.
//!
//! The witness is a lease without keys, which was granted after some revision.

use serde::{Deserialize, Serialize};

use super::Revision;
use crate::tip::TipKey;

/// A segment's header has it, in the clear, for the sidecar that goes on from there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proof {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Recipients;
    use crate::changes::Entry;

    #[test]
    fn a_proof_covers_every_revision() {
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
    }
}
