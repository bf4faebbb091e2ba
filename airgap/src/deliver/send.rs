//! The sending end of a delivery.

mod unpacking;

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use keelson_core::{Code, Events, Finding, Pace, Progress, Wait, units};
use keelson_host::Inlet;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWrite, AsyncWriteExt, BufReader};

pub(super) use self::unpacking::Unpacking;
use super::wire::{self, Reply, Request};
use super::{Delivered, Target};
use crate::digest::{CHUNK, Digest};
use crate::engine::Reads;
use crate::files::Files;
use crate::image::{Image, distinct};
use crate::oci::{Descriptor, key};
use crate::{blocking, store};

/// A read from a peer costs a round trip, so it is larger than one from a file.
const PEER_CHUNK: u64 = 1 << 20;

/// Where an image's blobs are read from.
#[derive(Clone)]
pub enum Origin<'a> {
    Local { files: Arc<Files>, label: String },
    Peer(Target<'a>),
}

pub struct Parcel<'a> {
    pub image: Image,
    pub origin: Origin<'a>,
    /// Whether it is for the host's Docker rather than for pods.
    pub docker: bool,
}

/// Why a delivery stopped.
pub struct Unsent {
    pub finding: Finding,
    /// The position of the parcel whose origin is at fault. `None` if the receiver is.
    pub parcel: Option<usize>,
}

impl Origin<'_> {
    /// At least one byte of the blob from `offset` on, and at most a chunk.
    pub async fn read(&self, blob: &Descriptor, offset: u64) -> Result<Vec<u8>, Finding> {
        let bytes = match self {
            Origin::Local { files, .. } => {
                let (files, blob) = (files.clone(), blob.clone());
                blocking(move || files.blob(&blob)?.after(offset).peek(CHUNK as u64)).await
            }
            Origin::Peer(peer) => {
                let path = format!("{}/{}", store::directory(peer.data_dir), blob.digest.path());
                Ok(peer.probe.read_range(&path, offset, PEER_CHUNK.min(blob.size - offset)).await?)
            }
        };
        match bytes {
            Ok(bytes) if bytes.is_empty() => {
                Err(self.damaged(&format!("{} ends after {offset} bytes", blob.digest)))
            }
            // The receiver would take what follows a blob for the sender's next request.
            Ok(bytes) if bytes.len() as u64 > blob.size - offset => {
                Err(self.damaged(&format!("{} is longer than {} bytes", blob.digest, blob.size)))
            }
            Ok(bytes) => Ok(bytes),
            Err(error) => Err(self.damaged(&error.to_string())),
        }
    }

    pub fn damaged(&self, evidence: &str) -> Finding {
        let place = match self {
            Origin::Local { label, .. } => label.clone(),
            Origin::Peer(peer) => format!("the store of {}", peer.host.name()),
        };
        Finding::error(Code::ImageSourceDamaged, format!("an image is damaged in {place}"))
            .evidence(evidence)
            .remedy("Get the bundle again, and run `keelson bundle load` with it: that also mends the hosts' stores.")
    }
}

/// How far a transfer is. The wait that shows it also calls a stall.
#[derive(Default)]
pub struct Meter {
    pub sent: Arc<AtomicU64>,
    /// `None` while the host looks at what it has; it stays so where the amount is not known.
    pub total: std::sync::OnceLock<u64>,
    pace: Pace,
}

impl Meter {
    pub async fn watch<T>(
        &self,
        what: &str,
        size: u64,
        events: &Events,
        work: impl Future<Output = Result<T, Finding>>,
    ) -> Result<T, Finding> {
        // A quiet host may be hashing or unpacking all of it, on a disk of 10 MB/s.
        let wait = Wait::new(what, &self.pace, events).floor(Duration::from_secs(120 + size / 10_000_000));
        tokio::select! {
            outcome = work => outcome,
            outcome = wait.until(|| std::future::ready(self.look(events))) => outcome,
        }
    }

    fn look<T>(&self, events: &Events) -> Progress<T> {
        let sent = self.sent.load(Ordering::Relaxed);
        if let Some(total) = self.total.get().filter(|total| sent < **total) {
            events.transfer("sending images", sent, *total);
        }
        Progress::Pending(match self.total.get() {
            None if sent == 0 => "comparing layers".to_owned(),
            None => format!("{} sent", units::bytes(sent)),
            Some(&total) if sent >= total => "unpacking".to_owned(),
            Some(&total) => format!("{} of {} sent", units::bytes(sent), units::bytes(total)),
        })
    }
}

enum Fault {
    Corrupt(Digest),
    /// What the receiver gave as its reason.
    Receiver(String),
    /// The stream to it broke, and it gave none.
    Stream(String),
    Origin {
        parcel: usize,
        finding: Finding,
    },
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Fault::Stream(keelson_core::cause_chain(&error))
    }
}

/// With `retain`, all other images leave the store.
pub async fn send(
    target: &Target<'_>,
    parcels: &[Parcel<'_>],
    retain: Option<&[String]>,
    events: &Events,
) -> Result<Delivered, Unsent> {
    let size = crate::image::total_size(parcels.iter().flat_map(|parcel| parcel.image.blobs()));
    let mut suspect = None;
    loop {
        let meter = Meter::default();
        let _lookout = meter.pace.watch_with(Unpacking(target.probe.clone()));
        let attempt = async {
            let mut inlet = target.probe.receive_images(target.data_dir, target.docker_socket).await?;
            let outcome =
                converse(&mut inlet, Reads::of(target.host.engine()), parcels, retain, &meter).await;
            match outcome {
                Err(Fault::Stream(_)) => inlet.diagnose().await.map_or(Ok(outcome), Err),
                _ => Ok(outcome),
            }
        };
        let outcome = meter.watch("images", size, events, attempt).await;
        let (parcel, finding) = match outcome.map_err(|finding| Unsent { finding, parcel: None })? {
            Ok(delivered) => return Ok(delivered),
            // The fault may have been in the part that an earlier run left, which is gone now.
            Err(Fault::Corrupt(digest)) if suspect.as_ref() != Some(&digest) => {
                suspect = Some(digest);
                continue;
            }
            Err(Fault::Corrupt(digest)) => {
                let evidence = format!("{digest} did not hash to its name on arrival, twice");
                // A shared blob is read from the first parcel that has it.
                let has_it = |parcel: &Parcel<'_>| parcel.image.blobs().any(|blob| blob.digest == digest);
                match parcels.iter().enumerate().find(|(_, parcel)| has_it(parcel)) {
                    Some((position, parcel)) => {
                        (Some(position), of_image(parcel, parcel.origin.damaged(&evidence)))
                    }
                    None => (None, failed(&evidence)),
                }
            }
            Err(Fault::Origin { parcel, finding }) => (Some(parcel), finding),
            Err(Fault::Receiver(evidence) | Fault::Stream(evidence)) => (None, failed(&evidence)),
        };
        let host = finding.host.clone().or(Some(target.host.name().to_owned()));
        return Err(Unsent { finding: Finding { host, ..finding }, parcel });
    }
}

fn of_image(parcel: &Parcel<'_>, finding: Finding) -> Finding {
    Finding { message: format!("cannot send {}: {}", parcel.image.name, finding.message), ..finding }
}

fn failed(evidence: &str) -> Finding {
    Finding::error(Code::ImageDeliveryFailed, "the host did not take its images")
        .evidence(evidence)
        .remedy("Check the free space under keelson's and Docker's data directories, then run the command again: it goes on from here.")
}

async fn converse(
    inlet: &mut Inlet,
    reads: Reads,
    parcels: &[Parcel<'_>],
    retain: Option<&[String]>,
    meter: &Meter,
) -> Result<Delivered, Fault> {
    let (input, mut replies) = (&mut inlet.input, BufReader::new(&mut inlet.output));
    let blobs: Vec<_> =
        distinct(parcels.iter().flat_map(|parcel| parcel.image.blobs())).into_iter().cloned().collect();
    request(input, &Request::Offer { version: wire::VERSION, blobs: blobs.clone(), reads }).await?;
    let Reply::Have(offsets) = next_reply(&mut replies).await? else {
        return Err(Fault::Receiver("it did not say which layers it has".to_owned()));
    };
    if let Some(names) = retain {
        request(input, &Request::Retain(names.to_vec())).await?;
    }
    let mut delivered = Delivered::default();
    let mut lacking = HashMap::new();
    for (blob, offset) in blobs.into_iter().zip(offsets) {
        if let Some(offset) = offset {
            delivered.blobs += 1;
            delivered.bytes += blob.size.saturating_sub(offset);
            lacking.insert(blob.digest, offset);
        }
    }
    let _ = meter.total.set(delivered.bytes);
    let writing = async {
        match write_all(input, parcels, lacking, meter).await {
            // A receiver that has stopped reading says why.
            Ok(()) | Err(Fault::Stream(_)) => std::future::pending().await,
            Err(fault) => fault,
        }
    };
    tokio::select! {
        fault = writing => Err(fault),
        reply = next_reply(&mut replies) => reply.map(|_| delivered),
    }
}

type Input = Box<dyn AsyncWrite + Send + Unpin>;

async fn write_all(
    input: &mut Input,
    parcels: &[Parcel<'_>],
    mut lacking: HashMap<Digest, u64>,
    meter: &Meter,
) -> Result<(), Fault> {
    for (position, parcel) in parcels.iter().enumerate() {
        let blobs: Vec<_> = parcel.image.blobs().collect();
        for blob in blobs {
            let Some(mut offset) = lacking.remove(&blob.digest) else { continue };
            request(input, &Request::Blob { blob: blob.clone(), offset }).await?;
            while offset < blob.size {
                let bytes = parcel.origin.read(blob, offset).await;
                let bytes = bytes.map_err(|finding| Fault::Origin {
                    parcel: position,
                    finding: of_image(parcel, finding),
                })?;
                input.write_all(&bytes).await?;
                offset += bytes.len() as u64;
                meter.sent.fetch_add(bytes.len() as u64, Ordering::Relaxed);
            }
        }
        let mut entry = parcel.image.entry.clone();
        entry.annotations.retain(|name, _| name != key::PODS && name != key::PACKAGES);
        let entry = if parcel.docker { entry } else { entry.annotated(key::PODS, "true") };
        request(input, &Request::Image { entry, docker: parcel.docker }).await?;
    }
    Ok(request(input, &Request::End).await?)
}

async fn request(input: &mut Input, request: &Request) -> io::Result<()> {
    input.write_all(&wire::line(request)?).await?;
    input.flush().await
}

async fn next_reply(replies: &mut (impl AsyncBufRead + Unpin)) -> Result<Reply, Fault> {
    let mut line = Vec::new();
    if replies.read_until(b'\n', &mut line).await? == 0 {
        return Err(Fault::Stream("the connection to the receiver ended early".to_owned()));
    }
    match crate::oci::parse("its reply", &line)? {
        Reply::Corrupt(digest) => Err(Fault::Corrupt(digest)),
        Reply::Failed(why) => Err(Fault::Receiver(why)),
        reply => Ok(reply),
    }
}
