//! Plans the pruning of several stores at once, for one cluster.

use std::sync::Arc;

use jiff::Timestamp;
use keelson_core::{Events, Failure, Finding};
use keelson_format::catalog::whose;
use keelson_format::{Origin, Pruning, Record};

use super::plan;
use crate::owed::Sparing;
use crate::store::Store;
use crate::{Destination, catalog};

pub struct Plans {
    pub cluster_id: String,
    pub stores: Vec<(Arc<dyn Store>, Pruning)>,
    /// Of the stores that could not be listed. They do not keep the others from being pruned.
    pub failures: Vec<Finding>,
}

/// Deletes nothing. `clock` is read after the listings, so that no snapshot in them seems to be from the future.
pub async fn plan_all(
    destinations: &[Destination],
    cluster_id: Option<&str>,
    clock: fn() -> Timestamp,
    events: &Events,
) -> Result<Plans, Failure> {
    let (mut listings, mut failures) = (Vec::new(), Vec::new());
    for destination in destinations {
        match catalog::list(destination.store.as_ref()).await {
            Ok(listing) => listings.push((destination, listing)),
            Err(finding) => failures.push(finding),
        }
    }
    let records: Vec<&Record> = listings.iter().flat_map(|(_, listing)| &listing.records).collect();
    let cluster_id = cluster_to_prune(&records, cluster_id).map_err(Failure::bad_input)?;

    let mut stores = Vec::new();
    for (Destination { store, retention, .. }, listing) in &listings {
        listing.warnings.iter().for_each(|warning| events.warn(warning.clone()));
        match plan(store.as_ref(), listing, &cluster_id, retention, Sparing::EveryDebt, clock()).await {
            Ok(pruning) => stores.push((Arc::clone(store), pruning)),
            Err(finding) => failures.push(finding),
        }
    }
    Ok(Plans { cluster_id, stores, failures })
}

fn cluster_to_prune(records: &[&Record], given: Option<&str>) -> Result<String, Finding> {
    let scheduled = records.iter().map(|it| &it.summary).filter(|it| it.origin == Origin::Scheduled);
    // With no scheduled snapshot there is nothing to prune, and the id only words the reasons.
    let any = || records.first().map(|it| it.summary.cluster_id.clone());
    Ok(whose(scheduled, given)?.or_else(any).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use keelson_core::Code;
    use keelson_format::Summary;

    use super::*;

    fn record(cluster_id: &str, origin: Origin) -> Record {
        let summary = Summary { cluster_id: cluster_id.into(), origin, ..Summary::default() };
        Record { format: 1, summary, size: 1, encrypted: false, owed_to: Vec::new() }
    }

    #[test]
    fn only_scheduled_snapshots_make_the_cluster_ambiguous() {
        let manual = record("a", Origin::Manual);
        let (b, c) = (record("b", Origin::Scheduled), record("c", Origin::Scheduled));
        assert_eq!(cluster_to_prune(&[], None).unwrap(), "");
        assert_eq!(cluster_to_prune(&[&manual], None).unwrap(), "a");
        assert_eq!(cluster_to_prune(&[&manual, &b], None).unwrap(), "b");
        assert_eq!(cluster_to_prune(&[&b, &c], Some("c")).unwrap(), "c");
        assert_eq!(cluster_to_prune(&[&b, &c], None).unwrap_err().code, Code::ClusterAmbiguous);
    }
}
