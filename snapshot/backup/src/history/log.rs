//! One cluster's snapshots and recorded changes, from all stores.

use std::sync::Arc;

use futures::future::join_all;
use jiff::Timestamp;
use keelson_core::{Events, Finding};
use keelson_format::catalog::{Listing, whose};
use keelson_format::changes::Name;
use keelson_format::resolve::not_found;
use keelson_format::{Keyring, Record};
use serde::Serialize;

use super::at_rest::no_key;
use super::lineage::{self, Held, Lineage, Position};
use super::reader::Reader;
use super::{AtRestKeys, Mark, Row, Scope};
use crate::store::Store;
use crate::{catalog, changes};

pub struct Log {
    pub(super) stores: Vec<Arc<dyn Store>>,
    pub(super) keyring: Keyring,
    /// Oldest first, and never none.
    pub(super) lineages: Vec<Lineage>,
    /// Of the stores that cannot be listed. What they hold is missing here.
    pub failures: Vec<Finding>,
}

/// Where the record starts and ends.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Span {
    pub from: Mark,
    pub until: Mark,
}

impl std::fmt::Display for Span {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "from {} to {}", self.from, self.until)
    }
}

struct Listed {
    listing: Listing,
    segments: Vec<Name>,
}

async fn list(store: &Arc<dyn Store>) -> Result<Listed, Finding> {
    Ok(Listed {
        listing: catalog::list(store.as_ref()).await?,
        segments: changes::segments(store.as_ref()).await?,
    })
}

impl Log {
    /// With `snapshot`, only the history that the snapshot of that name is in.
    pub async fn list(
        stores: Vec<Arc<dyn Store>>,
        cluster_id: Option<&str>,
        snapshot: Option<&str>,
        keyring: Keyring,
        events: &Events,
    ) -> Result<Self, Finding> {
        let (mut listed, mut failures) = (Vec::new(), Vec::new());
        for (store, answer) in join_all(stores.iter().map(list)).await.into_iter().enumerate() {
            match answer {
                Ok(item) => listed.push(Held { store, item }),
                Err(finding) => failures.push(finding),
            }
        }
        let warnings = listed.iter().flat_map(|held| &held.item.listing.warnings);
        warnings.for_each(|warning| events.warn(warning.clone()));
        let records: Vec<&Record> = listed.iter().flat_map(|held| &held.item.listing.records).collect();
        let named = records.iter().find(|record| Some(record.summary.name.as_str()) == snapshot);
        let cluster_id = named.map(|record| record.summary.cluster_id.as_str()).or(cluster_id);
        let cluster_id = whose(records.iter().map(|record| &record.summary), cluster_id)?;

        let mut windows = Vec::new();
        if let Some(cluster_id) = &cluster_id {
            for Held { store, item } in &listed {
                let own = lineage::windows(&item.listing.records, &item.segments, cluster_id);
                windows.extend(own.into_iter().map(|item| Held { store: *store, item }));
            }
        }
        #[allow(clippy::disallowed_methods, reason = "only commands read the history")]
        let mut lineages = lineage::lineages(windows, Timestamp::now());
        lineages.retain(|lineage| snapshot.is_none_or(|name| lineage.has_snapshot(name)));
        if lineages.is_empty() {
            let what = snapshot
                .map_or("any snapshot".to_owned(), |name| format!("the record of the snapshot {name}"));
            let places: Vec<_> = stores.iter().map(|store| store.location()).collect();
            let absent = not_found(&what, format!("looked in [{}]", places.join(", ")));
            return Err(failures.into_iter().next().unwrap_or(absent));
        }
        Ok(Self { stores, keyring, lineages, failures })
    }

    /// Gives `show` the changes of the object that `scope` names and the gaps between them, oldest first, as they are
    /// read. It holds a few segments at a time, however long the log is.
    pub async fn history(
        &self,
        scope: &Scope,
        keys: AtRestKeys,
        events: &Events,
        show: &mut dyn FnMut(&[Row]),
    ) -> Result<Span, Finding> {
        let mut reader = Reader::new(self, scope, keys, events);
        for lineage in 0..self.lineages.len() {
            reader.read(lineage, Position::default(), show).await?;
        }
        reader.require_object()?;
        if reader.lacks_key {
            events.warn(
                no_key(scope, "its managers and the start of its deletion are not shown").into_warning(),
            );
        }
        Ok(reader.span())
    }
}
