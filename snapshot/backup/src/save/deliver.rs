//! Puts an archive into one store, and then its record.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures::{StreamExt, TryStreamExt};
use keelson_core::{Events, Finding};

use crate::archive::Spool;
use crate::manifest::FORMAT;
use crate::store::{Body, Store, UPLOAD_ABORTED, body_from};
use crate::{Recipients, Record, Retention, catalog, naming};

/// Every save of the cluster that starts meanwhile aborts an upload once.
const MOST_ATTEMPTS: u32 = 4;

/// A store, and what holds for the copies in it.
#[derive(Clone)]
pub struct Destination {
    pub store: Arc<dyn Store>,
    /// With none, copies here are not encrypted.
    pub recipients: Recipients,
    pub retention: Retention,
}

impl Destination {
    /// In the clear, and keeping everything.
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store, recipients: Recipients::default(), retention: Retention::default() }
    }

    /// A warning, if what goes here leaves the machine in the clear.
    pub fn exposure(&self) -> Option<Finding> {
        (self.store.is_shared() && self.recipients.is_empty()).then(|| {
            Finding::warning(
                "upload-unencrypted",
                format!("snapshots go to {} unencrypted", self.store.location()),
            )
            .evidence("no recipient is given, and a snapshot holds every Secret of the cluster")
            .remedy(
                "Make a key with age-keygen, keep it elsewhere, and give its public half with --recipient.",
            )
        })
    }

    pub(super) async fn deliver(
        &self,
        name: &str,
        cluster_id: &str,
        spool: &Arc<Spool>,
        events: &Events,
    ) -> Result<Record, Finding> {
        let swept = self.store.sweep(cluster_id).await;
        if let Some(down) = swept.as_ref().err().filter(|finding| finding.code == "s3-unreachable") {
            let message = format!("cannot write to {}: S3 does not answer", self.store.location());
            return Err(Finding { message, ..down.clone() });
        }
        let encrypted = !self.recipients.is_empty();
        let body = || {
            let (mut input, recipients) = (spool.follow(), self.recipients.clone());
            std::future::ready(Ok(body_from(move |output| recipients.encrypt(&mut input, output))))
        };
        let size = self.put_archive(&naming::archive(name, encrypted), body).await?;
        let summary = spool.summary().ok_or_else(|| {
            Finding::error("internal", format!("{} took an unfinished archive", self.store.location()))
                .evidence(name)
                .remedy("Report this.")
        })?;
        let record = Record { format: FORMAT, summary, size, encrypted, owed_to: Vec::new() };
        catalog::write_record(self.store.as_ref(), &record).await?;
        swept.unwrap_or_else(|finding| events.warn(finding));
        Ok(record)
    }

    /// Gives the archive's size in the store.
    pub(crate) async fn put_archive<F>(&self, object: &str, body: impl Fn() -> F) -> Result<u64, Finding>
    where
        F: Future<Output = Result<Body, Finding>>,
    {
        let mut attempt = 1;
        loop {
            let size = Arc::new(AtomicU64::new(0));
            let counter = size.clone();
            let counted = body().await?.inspect_ok(move |piece| {
                counter.fetch_add(piece.len() as u64, Ordering::Relaxed);
            });
            match self.store.put(object, counted.boxed()).await {
                Err(finding) if finding.code == UPLOAD_ABORTED && attempt < MOST_ATTEMPTS => attempt += 1,
                outcome => return outcome.map(|()| size.load(Ordering::Relaxed)),
            }
        }
    }
}
