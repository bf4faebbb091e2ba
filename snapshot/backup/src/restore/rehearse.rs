//! A restore into a scratch etcd, to learn before the day that it works.

use std::time::Instant;

use aws_lc_rs::digest::{Context, SHA256};
use etcd_client::GetOptions;
use keelson_core::{Code, Events, Finding};
use keelson_etcd::Member;
use keelson_format::BUMP;
use serde::Serialize;

use super::scratch::{Etcd, private_directory};
use super::{Provenance, Shape, Source, fetch, program, require_etcdutl};
use crate::blocking;

const PAGE: i64 = 256;

#[derive(Debug, Clone, Serialize)]
pub struct Rehearsal {
    #[serde(flatten)]
    pub provenance: Provenance,
    pub keys: u64,
    pub seconds: f64,
}

/// Restores as a cluster restore would, starts etcd, compares every key with the source, and writes one.
pub async fn rehearse(source: &Source, events: &Events) -> Result<Rehearsal, Finding> {
    let (started, directory) = (Instant::now(), private_directory()?);
    let fetched = Box::pin(fetch(source, directory.path(), events)).await?;
    require_etcdutl().and(program::find("etcd"))?;
    let (fetched, wanted) = blocking(move || {
        let mut sum = Sum::default();
        fetched.for_each_key(|it| {
            sum.add(it.key, it.value, [it.create_revision, it.revision, it.version, it.lease])
        })?;
        Ok((fetched, sum))
    })
    .await?;
    let prepared =
        fetched.prepare(Shape { bump: BUMP, without_auth: true, ..Shape::default() }, events).await?;
    let (provenance, revision, size) = (prepared.provenance.clone(), prepared.revision, prepared.size);
    let data_dir = prepared.into_data_dir(&Etcd::membership()).await?;
    let etcd = Etcd::start(directory.path(), &data_dir, size, events).await?;
    events.status(format!("comparing {} keys", wanted.keys));
    let found = Sum::of(&etcd.member, revision).await?;
    if found != wanted {
        return Err(Finding::error(Code::RehearsalDiffers, "etcd does not serve what the snapshot holds")
            .evidence(format!("it holds {wanted:x?}, and etcd serves {found:x?}"))
            .remedy("Take a new snapshot and rehearse that. Use the etcd version that the cluster runs."));
    }
    etcd.member.call(etcd.member.client().put("/keelson/rehearsal", "", None)).await?;
    Ok(Rehearsal { provenance, keys: found.keys, seconds: started.elapsed().as_millis() as f64 / 1e3 })
}

/// A digest of all six fields of every key, in any order. etcd's own hash changes with a bump.
#[derive(Debug, Default, PartialEq, Eq)]
struct Sum {
    keys: u64,
    digest: u128,
}

impl Sum {
    fn add(&mut self, key: &[u8], value: &[u8], numbers: [i64; 4]) {
        let mut hash = Context::new(&SHA256);
        for part in [&key.len().to_be_bytes(), key, value, numbers.map(i64::to_be_bytes).as_flattened()] {
            hash.update(part);
        }
        let hash = hash.finish().as_ref().first_chunk().copied().unwrap_or_default();
        (self.keys, self.digest) = (self.keys + 1, self.digest.wrapping_add(u128::from_be_bytes(hash)));
    }

    /// At a fixed revision, because leases expire meanwhile.
    async fn of(member: &Member, revision: i64) -> Result<Self, Finding> {
        let mut client = member.client().kv_client().max_decoding_message_size(usize::MAX);
        let (mut sum, mut from) = (Self::default(), vec![0]);
        loop {
            let options = GetOptions::new().with_from_key().with_revision(revision).with_limit(PAGE);
            let page = member.call(client.get(from, Some(options))).await?;
            for kv in page.kvs() {
                sum.add(
                    kv.key(),
                    kv.value(),
                    [kv.create_revision(), kv.mod_revision(), kv.version(), kv.lease()],
                );
            }
            match page.kvs().last() {
                Some(last) if page.more() => from = [last.key(), &[0]].concat(),
                _ => return Ok(sum),
            }
        }
    }
}
