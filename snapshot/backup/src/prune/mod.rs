//! Applies retention to a store.

mod stores;

use std::collections::BTreeSet;

use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;
use keelson_core::{Code, Finding};
use keelson_format::catalog::Listing;
use keelson_format::{LARGEST_RECORD, Pruning, Record, Retention, Verdict, naming};

pub use self::stores::{Plans, plan_all};
use crate::changes;
use crate::owed::Sparing;
use crate::store::{Store, listing_incomplete};

const DELETES_AT_ONCE: usize = 8;

/// Lists the store's segments, and deletes nothing. `listing` is the store's.
pub(crate) async fn plan(
    store: &dyn Store,
    listing: &Listing,
    cluster_id: &str,
    retention: &Retention,
    sparing: Sparing<'_>,
    now: Timestamp,
) -> Result<Pruning, Finding> {
    let segments = changes::segments(store).await?;
    let mut pruning = Pruning::decide(listing, segments, cluster_id, retention, now);
    for name in sparing.names(listing, cluster_id, now) {
        pruning.spare(&name, "not uploaded yet");
    }
    Ok(pruning)
}

pub async fn apply(pruning: &Pruning, store: &dyn Store) -> Result<(), Finding> {
    let mut gone = pruning.spent_chains.clone();
    gone.extend(pruning.doomed().map(|verdict| verdict.name.clone()));
    if gone.is_empty() {
        return Ok(());
    }
    if let Some(archive) = &pruning.successor
        && !store.has(archive).await?
    {
        let why = format!("it shows {archive}, the newest snapshot, which is not there");
        return Err(listing_incomplete(&store.location(), why));
    }
    let deletes: Vec<_> = pruning.doomed().map(|verdict| carry_out(verdict, store).boxed()).collect();
    // One snapshot that cannot be deleted must not make the store grow by all the others.
    let outcomes: Vec<_> = stream::iter(deletes).buffer_unordered(DELETES_AT_ONCE).collect().await;
    let chains = changes::prune(store, gone).await;
    outcomes.into_iter().chain([chains]).collect::<Result<(), Finding>>()?;
    confirm(pruning, store).await
}

/// S3 reports success for deleting a key that is not there, so only a fresh listing shows that it worked.
async fn confirm(pruning: &Pruning, store: &dyn Store) -> Result<(), Finding> {
    let deleted: BTreeSet<_> = pruning.doomed().flat_map(|verdict| &verdict.objects).collect();
    if deleted.is_empty() {
        return Ok(());
    }
    match store.list("").await?.iter().find(|object| deleted.contains(&object.name)) {
        None => Ok(()),
        Some(left) => Err(Finding::error(Code::PruneIneffective, "a deleted snapshot is still in the store")
            .evidence(store.locate(&left.name))
            .remedy("Check the bucket's policy and object lock. Until then the store grows.")),
    }
}

async fn carry_out(verdict: &Verdict, store: &dyn Store) -> Result<(), Finding> {
    if let Some(archive) = &verdict.orphan {
        let json = store.get_bytes(&naming::record(&verdict.name), LARGEST_RECORD).await?;
        // One that does not parse is as unusable as the listing said.
        let record = json.and_then(|json| Record::from_json(&json).ok());
        if record.is_some_and(|record| record.archive() == archive.name && record.size == archive.size) {
            let why = format!("it lacks the record of {}, which is there", verdict.name);
            return Err(listing_incomplete(&store.location(), why));
        }
    }
    for object in &verdict.objects {
        store.delete(object).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use keelson_format::changes::Name;
    use keelson_format::store::Object;
    use keelson_format::tip::TipKey;
    use keelson_format::{Origin, Recipients, Summary};

    use super::*;
    use crate::store::Directory;

    /// Stores a scheduled snapshot of one byte, with one segment.
    async fn stored(store: &dyn Store, second: i64) -> Record {
        let (created, origin) = (Timestamp::from_second(second).unwrap(), Origin::Scheduled);
        let name = naming::generate(created, origin, "ours");
        let segment = Name { snapshot: name.clone(), first: 1, history: "h".into(), ..Name::default() };
        let summary = Summary { name, created, origin, cluster_id: "ours".into(), ..Summary::default() };
        let record = Record::new(summary, 1, false, &TipKey::new(None, &Recipients::default()));
        store.put_bytes(&record.archive(), "x").await.unwrap();
        crate::catalog::write_record(store, &record).await.unwrap();
        store.put_bytes(&segment.to_string(), "x").await.unwrap();
        record
    }

    #[tokio::test]
    async fn nothing_goes_on_the_word_of_a_listing_that_is_wrong() {
        let folder = tempfile::tempdir().unwrap();
        let store: &dyn Store = &Directory::new(folder.path());
        let (old, new) = (stored(store, 1).await, stored(store, 2).await);
        let elsewhere = tempfile::tempdir().unwrap();
        let phantom = stored(&Directory::new(elsewhere.path()), 3).await;
        let now = Timestamp::from_second(100).unwrap();
        let archive = Object { name: old.archive(), size: 1, modified: Timestamp::default() };
        for (records, unlisted, outcome) in [
            (vec![new.clone()], vec![], Ok(())),
            (vec![new.clone()], vec![archive], Err("listing-incomplete")),
            (vec![old, new, phantom], vec![], Err("listing-incomplete")),
        ] {
            let listing = Listing { records, unlisted, ..Listing::default() };
            let pruning = plan(store, &listing, "ours", &"last=1".parse().unwrap(), Sparing::EveryDebt, now)
                .await
                .unwrap();
            assert_eq!(apply(&pruning, store).await.map_err(|finding| finding.code.as_str()), outcome);
            assert_eq!(store.list("").await.unwrap().len(), 4);
            assert_eq!(changes::segments(store).await.unwrap().len(), 2);
        }
    }
}
