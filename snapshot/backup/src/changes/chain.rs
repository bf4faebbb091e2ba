//! Appends to one snapshot's chain of segments.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt, stream};
use keelson_core::Finding;
use keelson_etcd::Member;

use super::feed::Position;
use super::revision::Revision;
use super::{Name, Segment};
use crate::tip::TipKey;
use crate::{Destination, MacKey, blocking, scratch_failed};

/// Segments are cut at this size, and small ones are merged up to it.
pub(super) const SEGMENT_BYTES: usize = 4 << 20;
/// Two minutes of flushes become one object, which keeps listings and restores short.
const MERGE_COUNT: usize = 60;
const LOOKUP_TIME: Duration = Duration::from_secs(1);
/// For a lease that ended before it could be asked about.
const TTL_OF_GONE: i64 = 60;
/// For one that etcd did not answer for. A key that stays too long does less harm than one that goes early.
const TTL_OF_UNKNOWN: i64 = 3600;

pub(super) struct Chain {
    pub snapshot: String,
    pub history: String,
    /// What is in the store.
    pub stored: Position,
    to: Destination,
    mac_key: Option<MacKey>,
    tip_key: TipKey,
    ttls: BTreeMap<i64, i64>,
    unmerged: Vec<Segment>,
}

impl Chain {
    pub fn new(
        snapshot: &str,
        history: Option<&str>,
        stored: Position,
        to: &Destination,
        mac_key: Option<&MacKey>,
    ) -> Self {
        Self {
            snapshot: snapshot.to_owned(),
            history: history.map_or_else(|| format!("{:08x}", fastrand::u32(..)), str::to_owned),
            stored,
            to: to.clone(),
            mac_key: mac_key.cloned(),
            tip_key: TipKey::new(mac_key, &to.recipients),
            ttls: BTreeMap::new(),
            unmerged: Vec::new(),
        }
    }

    /// `revisions` follow what is stored, and are not none.
    pub async fn append(
        &mut self,
        revisions: Vec<Arc<Revision>>,
        late: bool,
        member: &Member,
    ) -> Result<(), Finding> {
        let (Some(first), Some(last)) = (revisions.first(), revisions.last()) else { return Ok(()) };
        let tip = last.tip();
        let name = Name {
            last: last.number,
            until: last.time,
            tip: Some(self.tip_key.conceal(&tip)),
            late,
            ..self.mark_at(first.time)
        };
        let leases = self.leases(&revisions, member).await;
        let segment = Segment { name, previous: self.stored.tip.clone(), leases, revisions };
        self.put(&segment).await?;
        self.stored = Position { revision: segment.name.last, tip: Some(tip) };
        let size =
            |segment: &Segment| segment.revisions.iter().map(|revision| revision.size()).sum::<usize>();
        // Merging a large one would compress every byte of a busy cluster twice.
        let stands_alone = late || size(&segment) >= SEGMENT_BYTES / 2;
        if !stands_alone {
            self.unmerged.push(segment);
        }
        let bytes: usize = self.unmerged.iter().map(size).sum();
        if stands_alone || bytes >= SEGMENT_BYTES || self.unmerged.len() >= MERGE_COUNT {
            self.merge().await?;
        }
        Ok(())
    }

    /// Notes that nothing changed between the last stored revision and `time`.
    pub async fn mark(&self, time: i64) -> Result<(), Finding> {
        let previous = self.stored.tip.clone();
        self.put(&Segment {
            name: self.mark_at(time),
            previous,
            leases: BTreeMap::new(),
            revisions: Vec::new(),
        })
        .await
    }

    fn mark_at(&self, time: i64) -> Name {
        Name {
            snapshot: self.snapshot.clone(),
            first: self.stored.revision + 1,
            last: self.stored.revision,
            from: time,
            until: time,
            history: self.history.clone(),
            tip: self.stored.tip.as_deref().map(|tip| self.tip_key.conceal(tip)),
            late: false,
        }
    }

    /// The small ones go only once the merged one is stored. A reader takes either.
    async fn merge(&mut self) -> Result<(), Finding> {
        let small = std::mem::take(&mut self.unmerged);
        let names: Vec<_> = small.iter().map(|segment| segment.name.clone()).collect();
        let merged = small.into_iter().reduce(|mut whole, next| {
            whole.leases.extend(next.leases);
            whole.revisions.extend(next.revisions);
            Segment { name: Name { first: whole.name.first, from: whole.name.from, ..next.name }, ..whole }
        });
        let Some(merged) = merged.filter(|_| names.len() > 1) else { return Ok(()) };
        self.put(&merged).await?;
        super::delete(self.to.store.as_ref(), &names).await
    }

    async fn put(&self, segment: &Segment) -> Result<(), Finding> {
        let (copy, recipients, key) = (segment.clone(), self.to.recipients.clone(), self.mac_key.clone());
        let sealed =
            blocking(move || copy.seal(&recipients, key.as_ref()).map_err(|error| scratch_failed(&error)));
        self.to.store.put_bytes(&segment.name.to_string(), sealed.await?).await
    }

    /// Events name a lease but not its TTL, so etcd is asked once for each.
    async fn leases(&mut self, revisions: &[Arc<Revision>], member: &Member) -> BTreeMap<i64, i64> {
        let named: BTreeSet<i64> = revisions.iter().flat_map(|revision| revision.leases()).collect();
        if self.ttls.len() > 100_000 {
            self.ttls.clear();
        }
        let ask = |id: i64| {
            let mut client = member.client_requiring_leader();
            async move { Some((id, client.lease_time_to_live(id, None).await.ok()?.granted_ttl())) }.boxed()
        };
        let questions: Vec<_> =
            named.iter().copied().filter(|id| !self.ttls.contains_key(id)).map(ask).collect();
        let answers =
            stream::iter(questions).buffer_unordered(32).take_until(tokio::time::sleep(LOOKUP_TIME));
        for (id, ttl) in answers.collect::<Vec<_>>().await.into_iter().flatten() {
            self.ttls.insert(id, if ttl > 0 { ttl } else { TTL_OF_GONE });
        }
        named.into_iter().map(|id| (id, self.ttls.get(&id).copied().unwrap_or(TTL_OF_UNKNOWN))).collect()
    }
}
