//! Appends to one snapshot's chain of segments.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use keelson_core::Finding;
use keelson_format::changes::{Name, Proof, Revision, Segment};
use keelson_format::tip::TipKey;
use keelson_format::{MacKey, Recipients, Summary, scratch_failed};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::feed::Position;
use crate::blocking;
use crate::store::Store;

/// Segments are cut at this size, and small ones are merged up to it.
pub(super) const SEGMENT_BYTES: usize = 4 << 20;
/// Two minutes of flushes become one object, which keeps listings and restores short. Simulated histories are shorter.
const MERGE_COUNT: usize = if cfg!(test) { 5 } else { 120 };
/// These bound what a successor has to read again, and keep it ahead of Kubernetes' compactions.
const WITNESS_EVERY: Duration = Duration::from_secs(60);
const WITNESS_BYTES: usize = 16 << 20;
const WITNESS_RETRY: Duration = Duration::from_secs(5);

/// Where segments go, and under which keys.
#[derive(Clone)]
pub(super) struct Outlet {
    pub store: Arc<dyn Store>,
    /// The same store, for requests that no change waits for.
    pub unhurried: Arc<dyn Store>,
    pub recipients: Recipients,
    pub mac_key: Option<MacKey>,
    pub tip_key: TipKey,
}

/// Revisions in a row, for one segment.
pub(super) struct Batch {
    pub revisions: Vec<Arc<Revision>>,
    pub leases: BTreeMap<i64, i64>,
    pub late: bool,
}

pub(super) struct Chain {
    pub base: Summary,
    pub history: String,
    /// What is in the store.
    pub stored: Position,
    proof: Proof,
    witness_due: Instant,
    unwitnessed_bytes: usize,
    outlet: Outlet,
    unmerged: Vec<(Segment, Proof)>,
    merging: JoinSet<Result<(), Finding>>,
}

impl Chain {
    /// `proof` is for `stored`. Without a `history`, a new one starts.
    pub fn new(
        base: Summary,
        history: Option<String>,
        stored: Position,
        proof: Proof,
        outlet: Outlet,
    ) -> Self {
        Self {
            base,
            history: history.unwrap_or_else(|| format!("{:08x}", fastrand::u32(..))),
            stored,
            proof,
            witness_due: Instant::now(),
            unwitnessed_bytes: 0,
            outlet,
            unmerged: Vec::new(),
            merging: JoinSet::new(),
        }
    }

    /// Whether to try for a new witness now. A yes counts as a try.
    pub fn take_witness_turn(&mut self) -> bool {
        let is_due = self.witness_due <= Instant::now() || self.unwitnessed_bytes >= WITNESS_BYTES;
        if is_due {
            (self.witness_due, self.unwitnessed_bytes) = (Instant::now() + WITNESS_RETRY, 0);
        }
        is_due
    }

    /// `batch` follows what is stored. `witness` was granted after all of it.
    pub async fn append(&mut self, batch: Batch, witness: Option<String>) -> Result<(), Finding> {
        let Batch { revisions, leases, late } = batch;
        let (Some(first), Some(last)) = (revisions.first(), revisions.last()) else { return Ok(()) };
        let (tip, key) = (last.tip(), &self.outlet.tip_key);
        let name = Name {
            last: last.number,
            until: last.time,
            tip: Some(key.conceal(&tip)),
            late,
            ..self.mark_at(first.time)
        };
        let proof = match &witness {
            Some(witness) => Proof::at(witness, last.number),
            None => {
                let mut proof = self.proof.clone();
                revisions.iter().for_each(|revision| proof.extend(revision, key));
                proof
            }
        };
        let segment = Segment { name, previous: self.stored.tip.clone(), leases, revisions };
        self.outlet.put(self.outlet.store.as_ref(), segment.clone(), proof.clone()).await?;
        self.stored = Position { revision: segment.name.last, tip: Some(tip) };
        self.proof = proof.clone();
        match witness {
            Some(_) => self.witness_due = Instant::now() + WITNESS_EVERY,
            None => self.unwitnessed_bytes += size(&segment),
        }

        // Merging a large one would compress every byte of a busy cluster twice.
        let stands_alone = late || size(&segment) >= SEGMENT_BYTES / 2;
        if !stands_alone {
            self.unmerged.push((segment, proof));
        }
        let bytes: usize = self.unmerged.iter().map(|(segment, _)| size(segment)).sum();
        if stands_alone || bytes >= SEGMENT_BYTES || self.unmerged.len() >= MERGE_COUNT {
            let small = std::mem::take(&mut self.unmerged);
            // While a merge hangs, later segments stay small and take no memory.
            if small.len() > 1 && self.merging.len() < 2 {
                self.merging.spawn(self.outlet.clone().merge(small));
            }
        }
        Ok(())
    }

    /// Why a merge has failed since the last call. Its small segments stay, so nothing is lost.
    pub fn merge_failure(&mut self) -> Option<Finding> {
        std::iter::from_fn(|| self.merging.try_join_next()).find_map(|ended| ended.ok()?.err())
    }

    /// Notes that nothing changed between the last stored revision and `time`.
    pub async fn mark(&mut self, time: i64) -> Result<(), Finding> {
        let (name, previous) = (self.mark_at(time), self.stored.tip.clone());
        let segment = Segment { name, previous, leases: BTreeMap::new(), revisions: Vec::new() };
        self.outlet.put(self.outlet.store.as_ref(), segment, self.proof.clone()).await
    }

    fn mark_at(&self, time: i64) -> Name {
        Name {
            snapshot: self.base.name.clone(),
            first: self.stored.revision + 1,
            last: self.stored.revision,
            from: time,
            until: time,
            history: self.history.clone(),
            tip: self.stored.tip.as_deref().map(|tip| self.outlet.tip_key.conceal(tip)),
            late: false,
        }
    }
}

fn size(segment: &Segment) -> usize {
    segment.revisions.iter().map(|revision| revision.size()).sum()
}

impl Outlet {
    /// The small ones go only once the merged one is stored. A reader takes either.
    async fn merge(self, small: Vec<(Segment, Proof)>) -> Result<(), Finding> {
        let names: Vec<_> = small.iter().map(|(segment, _)| segment.name.clone()).collect();
        let merged = small.into_iter().reduce(|(mut whole, _), (next, proof)| {
            whole.leases.extend(next.leases);
            whole.revisions.extend(next.revisions);
            whole.name = Name { first: whole.name.first, from: whole.name.from, ..next.name };
            (whole, proof)
        });
        let Some((merged, proof)) = merged else { return Ok(()) };
        self.put(self.unhurried.as_ref(), merged, proof).await?;
        super::delete(self.unhurried.as_ref(), &names).await
    }

    async fn put(&self, store: &dyn Store, segment: Segment, proof: Proof) -> Result<(), Finding> {
        let (name, recipients, key) =
            (segment.name.to_string(), self.recipients.clone(), self.mac_key.clone());
        let sealed = blocking(move || {
            segment.seal_with(Some(proof), &recipients, key.as_ref()).map_err(|error| scratch_failed(&error))
        });
        store.put_bytes(&name, sealed.await?).await
    }
}
