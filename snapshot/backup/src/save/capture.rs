//! From etcd's stream to a verified archive in the spool.
//!
//! This task receives, a thread hashes and checks the pages, and zstd's threads compress.

use std::sync::{Arc, Mutex, PoisonError};

use futures::FutureExt;
use keelson_core::body::{Body, body_from};
use keelson_core::{Code, Events, Finding, units};
use keelson_etcd::{Chunk, Connection, Member, SnapshotStream};
use keelson_format::archive::{ArchiveWriter, Intake, PIECE};
use keelson_format::mvcc::Contents;
use keelson_format::{
    IncludedFile, Keyring, MANIFEST_FORMAT, Manifest, Recipients, Summary, Unpack, scratch_failed,
};
use tokio::sync::mpsc;

use super::spool::Spool;
use super::{Archive, Begun, Capture, SaveRequest};
use crate::store::Reply;
use crate::{Located, blocking, open};

const HASH: u64 = 32;

impl Capture for Connection {
    fn begin<'a>(&'a self, request: &'a SaveRequest) -> Reply<'a, Begun> {
        async move {
            let spool = Spool::new(request.scratch_file()?);
            let (member, revision) = self.member_with_quorum().await?;
            let status = member.status().await?;
            let mut stream = member.snapshot().await?;
            let Some(first) = stream.next().await? else {
                return Err(cut(&member, "it was empty".to_owned()));
            };
            let archive =
                Spooled { member: member.clone(), opening: Mutex::new(Some((stream, first))), spool };
            Ok(Begun { member: Arc::new(member), status, revision, archive: Box::new(archive) })
        }
        .boxed()
    }

    fn verify<'a>(&'a self, copy: &'a Located) -> Reply<'a, Option<String>> {
        async move {
            let keyring = Keyring::default();
            Ok(open(copy, &keyring, Unpack::Temporary).await?.contents.tip)
        }
        .boxed()
    }
}

struct Spooled {
    member: Member,
    /// The stream and its first chunk, until they are read.
    opening: Mutex<Option<(SnapshotStream, Chunk)>>,
    spool: Arc<Spool>,
}

impl Archive for Spooled {
    fn fill<'a>(&'a self, summary: Summary, request: &'a SaveRequest, events: &'a Events) -> Reply<'a, ()> {
        let opening = self.opening.lock().unwrap_or_else(PoisonError::into_inner).take();
        async move {
            let Some((stream, first)) = opening else { return Ok(()) };
            capture(&self.member, stream, first, summary, request, &self.spool, events).await
        }
        .boxed()
    }

    fn body(&self, recipients: &Recipients) -> Body {
        let (mut input, recipients) = (self.spool.follow(), recipients.clone());
        body_from(move |output| recipients.encrypt(&mut input, output))
    }

    fn summary(&self) -> Option<Summary> {
        self.spool.summary()
    }

    fn abandon(&self) {
        self.spool.fail();
    }
}

/// However the save ends, no thread goes on waiting for the spool.
impl Drop for Spooled {
    fn drop(&mut self) {
        self.spool.fail();
    }
}

async fn capture(
    member: &Member,
    mut stream: SnapshotStream,
    first: Chunk,
    summary: Summary,
    request: &SaveRequest,
    spool: &Arc<Spool>,
    events: &Events,
) -> Result<(), Finding> {
    let size = first.remaining().saturating_add(first.len() as u64 + HASH);

    let (sender, receiver) = mpsc::channel(4);
    let (request, spool) = (request.clone(), spool.clone());
    let packing =
        blocking(move || pack(receiver, Summary { database_size: size, ..summary }, &request, &spool));
    let receiving = async move {
        let (mut piece, mut received) = (first.to_vec(), first.len() as u64);
        let so_far = |received| format!("{} of {}", units::bytes(received), units::bytes(size));
        loop {
            let next = stream.next().await;
            let next = next.map_err(|error| cut(member, format!("after {}: {error}", so_far(received))))?;
            if let Some(chunk) = &next {
                received += chunk.len() as u64;
                piece.extend_from_slice(chunk);
            }
            if piece.len() >= PIECE || next.is_none() {
                // If packing has stopped, it says why.
                if sender.send(std::mem::replace(&mut piece, Vec::with_capacity(PIECE))).await.is_err() {
                    return Ok(());
                }
                events.transfer("saving the snapshot", received, size);
            }
            if next.is_none() {
                return if received < size {
                    Err(cut(member, format!("after {}", so_far(received))))
                } else {
                    Ok(())
                };
            }
        }
    };
    let (packed, received) = tokio::join!(packing, receiving);
    received.and(packed)
}

fn cut(member: &Member, why: String) -> Finding {
    Finding::error(Code::SnapshotStreamCut, format!("the snapshot stream from {} was cut", member.endpoint()))
        .evidence(why)
        .remedy("Nothing was stored. Check the member and the network, and try again.")
}

fn pack(
    mut pieces: mpsc::Receiver<Vec<u8>>,
    summary: Summary,
    request: &SaveRequest,
    spool: &Arc<Spool>,
) -> Result<(), Finding> {
    let scratch = |error| scratch_failed(&error);
    let mut intake = Intake::keeping_from(request.scratch_file()?, summary.revision);
    intake.expect(summary.database_size)?;
    let mut archive =
        ArchiveWriter::new(spool.writer(), summary.database_size, summary.created).map_err(scratch)?;
    while let Some(piece) = pieces.blocking_recv() {
        archive.database(&piece).map_err(scratch)?;
        intake.take(&piece)?;
    }
    let sent =
        |finding: Finding| Finding { message: format!("what etcd sent: {}", finding.message), ..finding };
    let checked = intake.finish().map_err(sent)?;
    if checked.size != summary.database_size {
        return Err(sent(keelson_format::archive::damaged("it is shorter than etcd announced")));
    }
    if checked.contents.revision < summary.revision {
        let (found, wanted) = (checked.contents.revision, summary.revision);
        return Err(Finding::error(
            Code::SnapshotStale,
            "the member sent a snapshot that lacks acknowledged writes",
        )
        .evidence(format!("the file is at revision {found}, and the cluster was at {wanted} before"))
        .remedy("Give each member's own endpoint, not a balancer's, and run `keelson etcd status`."));
    }
    let Contents { revision, tip, corrupt, .. } = checked.contents;
    let summary = Summary { revision, tip, corrupt, database_sha256: checked.sha256, ..summary };
    let files = request.files.iter().map(IncludedFile::entry).collect();
    let manifest = Manifest { format: MANIFEST_FORMAT, summary, files, mac: None };
    let json = manifest.to_json(request.mac_key.as_ref()).map_err(|error| scratch(error.into()))?;
    archive.finish(&request.files, &json).map_err(scratch)?;
    spool.complete(manifest.summary);
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::MetadataExt;

    use super::*;

    /// What the database holds, and the bytes of disk that finding it took.
    fn taken(intake: impl FnOnce(File) -> Intake, bytes: &[u8], piece: usize) -> (Contents, u64) {
        let file = tempfile::tempfile().unwrap();
        let mut intake = intake(file.try_clone().unwrap());
        bytes.chunks(piece).try_for_each(|piece| intake.take(piece)).unwrap();
        let contents = intake.finish().unwrap().contents;
        (contents, file.metadata().unwrap().blocks() * 512)
    }

    #[tokio::test]
    async fn a_save_checks_the_database_without_a_whole_copy() {
        let etcd = keelson_etcd_fixture::Etcd::start().await;
        let (member, _) = etcd.connection().member_with_quorum().await.unwrap();
        // Values of several pages, and compactions that leave freed ones among those in use.
        for number in 0..600 {
            etcd.put(format!("key-{}", number % 150), "v".repeat(number * 7919 % 30_000)).await;
            if number % 200 == 100 {
                let physical = etcd_client::CompactionOptions::new().with_physical();
                member.client().compact(member.revision().await.unwrap(), Some(physical)).await.unwrap();
            }
        }
        let (mut stream, mut bytes) = (member.snapshot().await.unwrap(), Vec::new());
        while let Some(chunk) = stream.next().await.unwrap() {
            bytes.extend_from_slice(&chunk);
        }
        let (whole, _) = taken(Intake::new, &bytes, PIECE);
        assert!(whole.revision == 601 && whole.tip.is_some(), "{whole:?}");
        let (sieved, disk) = taken(|file| Intake::keeping_from(file, 601), &bytes, 10_000);
        assert_eq!((sieved.revision, sieved.tip), (whole.revision, whole.tip));
        assert!(disk < bytes.len() as u64 / 4, "{disk} of {}", bytes.len());
    }
}
