//! How far a restore moves the revision, so that no client takes its cache for current.

use std::time::Duration;

use keelson_core::{Code, Finding};
use keelson_format::{BUMP, Verified};

use super::Source;
use crate::resolve::{Holdings, interpret};

const PATIENCE: Duration = Duration::from_secs(30);

/// What the stores know of the revisions that clients have seen.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Known {
    /// Of any cluster in them: a restored etcd may have come back under another ID.
    pub highest: i64,
    /// The snapshot's etcd came back empty, and nothing has been restored since.
    pub came_back_empty: bool,
    /// Of the stores that could not be listed, which may know of more.
    pub failures: Vec<Finding>,
}

impl Source {
    /// `snapshot` is the one that was fetched from this source.
    pub async fn known(&self, snapshot: &Verified) -> Result<Known, Finding> {
        let cluster_id = snapshot.manifest.as_ref().map(|manifest| manifest.summary.cluster_id.as_str());
        let stores = match cluster_id {
            Some(_) => self.stores_with(&interpret(&self.snapshot, &self.stores, &self.s3).await?),
            // The directory of another tool's file is no store.
            None => self.stores.clone(),
        };
        let holdings = Holdings::read_within(&stores, PATIENCE).await;
        Ok(Known {
            highest: holdings.highest_revision(),
            came_back_empty: cluster_id.is_some_and(|id| holdings.choice_of(id).came_back_empty()),
            failures: holdings.failures().cloned().collect(),
        })
    }
}

impl Known {
    /// The bump for one member that is restored to `revision`. `asked` is the operator's own.
    ///
    /// Members may read different stores, or one store at different times. So only a member that is alone follows
    /// the store; the others take [`BUMP`] or what they are told.
    pub(super) fn bump(&self, revision: i64, asked: Option<i64>, is_alone: bool) -> Result<i64, Finding> {
        let behind = self.highest.saturating_sub(revision).max(0);
        // Clients have seen more than was stored, so this leaves at least half a bump to spare.
        let enough = (behind / (BUMP / 2) + 3) / 2;
        let enough = enough.saturating_mul(BUMP);
        let refuse = |why: String| {
            Finding::error(Code::BumpTooLow, "the restored etcd would start at too low a revision")
                .evidence(why)
                .remedy(format!(
                    "Restore every member with --bump-revision {enough}, also those that are done already."
                ))
        };
        let starts_at = revision.saturating_add(asked.unwrap_or(BUMP));
        let too_low = || {
            refuse(format!("it would start at {starts_at}, and clients have seen {} or more", self.highest))
        };
        match (asked, self.failures.first()) {
            (Some(_), _) if starts_at <= self.highest => Err(too_low()),
            (Some(_), _) if self.came_back_empty && starts_at < BUMP => Err(refuse(format!(
                "etcd came back empty, and at revision {starts_at} the restored etcd could not be told from that one"
            ))),
            (Some(asked), _) => Ok(asked),
            (None, Some(failure)) => Err(Finding::error(
                Code::BumpUnknown,
                "a store that may know of later revisions cannot be listed",
            )
            .evidence(format!("{}: {}", failure.message, failure.evidence))
            .remedy(format!(
                "Mend the store, or give every member the same --bump-revision: {enough} is enough unless that \
                 store knows of a later restore."
            ))),
            (None, None) if is_alone || enough == BUMP => Ok(enough),
            (None, None) => Err(too_low()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bump_is_enough_and_the_same_on_every_member_or_is_refused() {
        let known = |highest| Known { highest, ..Known::default() };
        let wiped = Known { came_back_empty: true, ..known(500) };
        let blind = Known { failures: vec![Finding::error(Code::S3Unreachable, "down")], ..known(500) };
        for (known, asked, is_alone, wanted) in [
            (known(0), None, false, Ok(BUMP)),
            (known(90_000), None, false, Ok(BUMP)),
            (known(BUMP + 50), None, true, Ok(2 * BUMP)),
            (known(2 * BUMP + 500), None, true, Ok(3 * BUMP)),
            (known(BUMP + 50), None, false, Err("bump-too-low")),
            (known(BUMP + 500), Some(2 * BUMP), false, Ok(2 * BUMP)),
            (known(500), Some(400), true, Err("bump-too-low")),
            (known(500), Some(401), true, Ok(401)),
            (wiped, Some(401), true, Err("bump-too-low")),
            (blind.clone(), None, true, Err("bump-unknown")),
            (blind, Some(BUMP), true, Ok(BUMP)),
        ] {
            let bump = known.bump(100, asked, is_alone).map_err(|finding| finding.code.as_str());
            assert_eq!(bump, wanted, "{known:?} {asked:?} {is_alone}");
        }
    }
}
