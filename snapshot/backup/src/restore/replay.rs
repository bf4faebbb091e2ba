//! Reads segments, checks that each follows from the one before, and spools their changes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use futures::{FutureExt, StreamExt, stream};
use keelson_core::{Code, Events, Finding};
use keelson_format::changes::{Name, Route, Segment};
use keelson_format::resolve::not_found;
use keelson_format::{Authenticity, Keyring, Verified, bolt, scratch_failed};

use crate::changes;
use crate::store::Store;

const READS_AT_ONCE: usize = 3;

/// The entries that follow a snapshot's own in the `key` bucket.
#[derive(Debug)]
pub(super) struct Replay {
    spool: File,
    pub revision: i64,
    /// Of the last revision, in Unix milliseconds.
    pub time: Option<i64>,
    pub leases: BTreeMap<i64, i64>,
    pub tip: Option<String>,
}

/// Where a route's segments are read from.
pub(super) struct Sources<'a> {
    pub stores: Vec<&'a dyn Store>,
    pub keyring: &'a Keyring,
    /// Gets each segment that turns out to be damaged.
    pub damaged: &'a Mutex<Vec<Name>>,
}

impl Replay {
    pub async fn read(
        sources: &Sources<'_>,
        route: &Route,
        base: &Verified,
        scratch: &Path,
        events: &Events,
    ) -> Result<Self, Finding> {
        let spool = tempfile::tempfile_in(scratch).map_err(|error| scratch_failed(&error))?;
        let (revision, tip) = (base.contents.revision, base.contents.tip.clone());
        let mut replay = Self { spool, revision, time: None, leases: BTreeMap::new(), tip };
        let mut names = route.segments.clone();
        // The sidecar goes on merging while the snapshot and the segments are downloaded.
        while let Err(finding) = replay.read_from(sources, &names, route, base, events).await {
            if finding.code != Code::ChangesMoved {
                return Err(finding);
            }
            let mut listed = Vec::new();
            for store in &sources.stores {
                listed.extend(changes::segments(*store).await?);
            }
            let rest = route.rest_among(&listed, replay.revision);
            if rest.first().is_none_or(|next| names.contains(next)) {
                return Err(finding);
            }
            names = rest;
        }
        route.check_reached(replay.revision)?;
        Ok(replay)
    }

    async fn read_from(
        &mut self,
        sources: &Sources<'_>,
        names: &[Name],
        route: &Route,
        base: &Verified,
        events: &Events,
    ) -> Result<(), Finding> {
        let reads: Vec<_> = names.iter().map(|name| sources.fetch(name).boxed()).collect();
        let mut segments = stream::iter(reads).buffered(READS_AT_ONCE);
        while let Some(Found { segment, authenticity, location }) = segments.next().await.transpose()? {
            if base.authenticity == Authenticity::Authentic && authenticity != Authenticity::Authentic {
                return Err(Finding::error(
                    Code::ChangesForged,
                    "a segment of the change log was altered or forged",
                )
                .evidence(format!("{location} lacks the MAC that its snapshot has"))
                .remedy("Restore to a revision before it, and find out who can write to the store."));
            }
            self.apply(segment, route)?;
            events.status(format!("reading changes: revision {}", self.revision));
        }
        Ok(())
    }

    fn apply(&mut self, segment: Segment, route: &Route) -> Result<(), Finding> {
        let Ok(known) = usize::try_from(self.revision + 1 - segment.name.first) else {
            return Err(other_history(&segment.name, self.revision));
        };
        let theirs = match known.checked_sub(1) {
            None => segment.previous.clone(),
            Some(place) => segment.revisions.get(place).map(|revision| revision.tip()),
        };
        if matches!((&self.tip, &theirs), (Some(ours), Some(theirs)) if ours != theirs) {
            return Err(other_history(&segment.name, self.revision));
        }
        let within = segment.revisions.iter().take_while(|it| !route.is_beyond(it.number, it.time)).count();
        if within < known.min(segment.revisions.len()) {
            return Err(route.overshot());
        }
        let (wanted, beyond) = segment.revisions.split_at(within);
        if let Some((first, again)) =
            beyond.first().zip(beyond.iter().rfind(|it| !route.is_beyond(it.number, it.time)))
        {
            return Err(route.passed_twice(first.number - 1, again.number));
        }
        let wanted = wanted.iter().skip(known);
        let (mut spool, mut last) = (BufWriter::with_capacity(256 << 10, &self.spool), None);
        let write = || {
            for revision in wanted {
                for (key, entry) in revision.keyed() {
                    spool.write_all(&[key.len() as u8])?;
                    spool.write_all(&(entry.stored.len() as u32).to_be_bytes())?;
                    spool.write_all(&key)?;
                    spool.write_all(&entry.stored)?;
                }
                last = Some(revision);
            }
            spool.flush()
        };
        write().map_err(|error| scratch_failed(&error))?;
        if let Some(last) = last {
            (self.revision, self.time, self.tip) = (last.number, Some(last.time), Some(last.tip()));
        }
        self.leases.extend(&segment.leases);
        Ok(())
    }

    pub fn for_each(
        &self,
        mut visit: impl FnMut(&[u8], &[u8]) -> Result<(), bolt::Error>,
    ) -> Result<(), bolt::Error> {
        (&self.spool).rewind()?;
        let (mut input, mut buffer) = (BufReader::with_capacity(256 << 10, &self.spool), Vec::new());
        while !input.fill_buf()?.is_empty() {
            let key_length = read_entry(&mut input, &mut buffer)?;
            visit(&buffer[..key_length], &buffer[key_length..])?;
        }
        Ok(())
    }
}

struct Found {
    segment: Segment,
    authenticity: Authenticity,
    location: String,
}

impl Sources<'_> {
    async fn fetch(&self, name: &Name) -> Result<Found, Finding> {
        let mut refusal = not_found(&name.to_string(), "no store was given");
        for store in &self.stores {
            match changes::fetch_segment(*store, name, self.keyring).await {
                Ok((segment, authenticity)) => {
                    return Ok(Found { segment, authenticity, location: store.locate(&name.to_string()) });
                }
                Err(absent) if absent.code == Code::ChangesMoved => refusal = absent,
                Err(finding) => {
                    if finding.code == Code::ChangesDamaged {
                        self.damaged.lock().unwrap_or_else(PoisonError::into_inner).push(name.clone());
                    }
                    return Err(finding);
                }
            }
        }
        Err(refusal)
    }
}

fn read_entry(input: &mut impl Read, buffer: &mut Vec<u8>) -> io::Result<usize> {
    let mut lengths = [0; 5];
    input.read_exact(&mut lengths)?;
    let [key, stored @ ..] = lengths;
    buffer.resize(usize::from(key) + u32::from_be_bytes(stored) as usize, 0);
    input.read_exact(buffer).map(|()| key.into())
}

fn other_history(segment: &Name, revision: i64) -> Finding {
    Finding::error(Code::ChangesOtherHistory, "the recorded changes do not follow from this snapshot")
        .evidence(format!("{segment} is of another history at revision {revision}"))
        .remedy(
            "etcd was restored in between. Give `latest`, or a scheduled snapshot, as the one to start from.",
        )
}
