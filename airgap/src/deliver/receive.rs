//! The host's end of a delivery.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::mpsc;

use keelson_core::cause_chain;

use super::wire::{self, Reply, Request};
use crate::digest::{CHUNK, copy, invalid};
use crate::engine::{self, Link, Reads};
use crate::image::Image;
use crate::oci;
use crate::store::Store;

/// Takes blobs into the store, and loads images from there into Docker. The sender is told of any failure.
///
/// The caller is in the host's file system.
pub fn receive(data_dir: &Path, docker_socket: &str, input: impl Read, mut output: impl Write) {
    let input = BufReader::with_capacity(CHUNK, input);
    let served = catch_unwind(AssertUnwindSafe(|| {
        let store = Store::of_host(data_dir)?;
        serve(&store, input, &mut output, |images, reads| load(&store, images, reads, docker_socket))
    }));
    if let Err(error) = served.unwrap_or_else(|_| Err(io::Error::other("the receiver panicked"))) {
        let _ = reply(&mut output, &Reply::Failed(cause_chain(&error)));
    }
}

fn load(store: &Store, images: &[Image], reads: Reads, socket: &str) -> io::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let docker = engine::connect(socket).await.map_err(io::Error::other)?;
        engine::load(&docker, store.files(), images, reads, Link::Socket, &Default::default()).await
    })
}

fn serve(
    store: &Store,
    mut input: impl BufRead,
    output: &mut dyn Write,
    load: impl Fn(&[Image], Reads) -> io::Result<()> + Send,
) -> io::Result<()> {
    let _lock = store.lock()?;
    let reads = answer_offer(store, &mut input, output)?;
    let (queue, queued) = mpsc::channel();
    // Docker unpacks one image while the next is still on its way.
    let (taken, loaded) = std::thread::scope(|scope| {
        let loader = scope.spawn(move || {
            while let Ok(first) = queued.recv() {
                load(&Vec::from_iter(std::iter::once(first).chain(queued.try_iter())), reads)?;
            }
            Ok(())
        });
        // The disk works meanwhile too.
        let taken = take(store, input, output, queue)
            .and_then(|(images, removed)| store.sync(&images).map(|()| (images, removed)));
        (taken, loader.join().unwrap_or_else(|_| Err(io::Error::other("the loader panicked"))))
    });
    let (images, mut former) = loaded.and(taken)?;
    former.extend(store.record(&images)?);
    store.release(&former)?;
    reply(output, &Reply::Done)
}

/// Says which of the blobs the store lacks.
fn answer_offer(store: &Store, input: &mut impl BufRead, output: &mut dyn Write) -> io::Result<Reads> {
    match next_request(input)? {
        Request::Offer { version: wire::VERSION, blobs, reads } => {
            let have = blobs.iter().map(|blob| (!store.has(blob)).then(|| store.partial_length(blob)));
            reply(output, &Reply::Have(have.collect())).map(|()| reads)
        }
        Request::Offer { version, .. } => {
            Err(invalid(format!("the seed image speaks version {}, not {version}", wire::VERSION)))
        }
        _ => Err(invalid("the sender did not begin with an offer")),
    }
}

/// Returns the images that came, and those that were taken off the list.
fn take(
    store: &Store,
    mut input: impl BufRead,
    output: &mut dyn Write,
    queue: mpsc::Sender<Image>,
) -> io::Result<(Vec<Image>, Vec<oci::Descriptor>)> {
    let (mut images, mut removed) = (Vec::new(), Vec::new());
    loop {
        match next_request(&mut input)? {
            Request::Offer { .. } => return Err(invalid("a second offer")),
            Request::Blob { blob, offset } => {
                let mut incoming = store.resume(&blob, offset)?;
                copy((&mut input).take(blob.size.saturating_sub(offset)), &mut incoming)?;
                if let Err(error) = incoming.finish() {
                    if error.kind() == io::ErrorKind::InvalidData {
                        reply(output, &Reply::Corrupt(blob.digest))?;
                    }
                    return Err(error);
                }
            }
            Request::Image { entry, docker } => {
                let image = Image::read(store.files(), &entry)?;
                if docker {
                    queue.send(image.clone()).map_err(|_| io::Error::other("the loader has stopped"))?;
                }
                images.push(image);
            }
            Request::Retain(names) => removed.extend(store.retain(&names)?),
            Request::End => return Ok((images, removed)),
        }
    }
}

fn next_request(input: &mut impl BufRead) -> io::Result<Request> {
    let mut line = Vec::new();
    if input.take(oci::LARGEST_DOCUMENT).read_until(b'\n', &mut line)? == 0 {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the sender went away"));
    }
    oci::parse("a request", &line)
}

fn reply(output: &mut dyn Write, reply: &Reply) -> io::Result<()> {
    output.write_all(&wire::line(reply)?)?;
    output.flush()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::oci::{Descriptor, Manifest, key};

    /// The requests that deliver a one-layer image for pods, with the layer sent from `offset`.
    fn delivery(layer: &[u8], offset: usize) -> (Vec<u8>, Descriptor) {
        let (config, blob) = (Descriptor::of(oci::CONFIG, b"{}"), Descriptor::of(oci::LAYER, layer));
        let manifest = Manifest {
            schema_version: 2,
            media_type: oci::MANIFEST.into(),
            config: config.clone(),
            layers: vec![blob.clone()],
        };
        let manifest = oci::json(&manifest).unwrap();
        let entry = Descriptor::of(oci::MANIFEST, &manifest);
        let mut bytes = wire::line(&Request::Offer {
            version: wire::VERSION,
            blobs: vec![blob.clone()],
            reads: Reads::Zstd,
        })
        .unwrap();
        for (blob, offset, content) in
            [(&entry, 0, &manifest[..]), (&config, 0, b"{}"), (&blob, offset, layer)]
        {
            bytes.extend(wire::line(&Request::Blob { blob: blob.clone(), offset: offset as u64 }).unwrap());
            bytes.extend(&content[offset..]);
        }
        let entry = entry.named("example.test/app:1").annotated(key::PODS, "true");
        bytes.extend(wire::line(&Request::Image { entry, docker: false }).unwrap());
        bytes.extend(wire::line(&Request::End).unwrap());
        (bytes, blob)
    }

    fn replies(store: &Store, input: &[u8]) -> Vec<Reply> {
        let mut output = Vec::new();
        let _ = serve(store, input, &mut output, |_, _| Ok(()));
        output.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
    }

    fn position(bytes: &[u8], part: &[u8]) -> usize {
        bytes.windows(part.len()).position(|window| window == part).unwrap()
    }

    #[test]
    fn a_cut_delivery_lists_no_image_and_goes_on_from_the_cut() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        let (whole, _) = delivery(b"the first layer", 0);
        assert_eq!(replies(&store, &whole[..position(&whole, b"first")]), [Reply::Have(vec![Some(0)])]);
        assert_eq!(store.pod_images().unwrap(), []);
        let rest = delivery(b"the first layer", 4).0;
        assert_eq!(replies(&store, &rest), [Reply::Have(vec![Some(4)]), Reply::Done]);
        assert_eq!(store.pod_images().unwrap()[0].name, "example.test/app:1");
        assert_eq!(replies(&store, &whole)[0], Reply::Have(vec![None]));
    }

    #[test]
    fn a_corrupt_blob_is_named_and_a_moved_tag_frees_its_old_layers() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::open(directory.path()).unwrap();
        let ((first, old), (second, new)) = (delivery(b"old layer", 0), delivery(b"new layer", 0));
        replies(&store, &first);
        let mut flipped = second.clone();
        flipped[position(&second, b"new layer")] ^= 1;
        assert_eq!(replies(&store, &flipped)[1], Reply::Corrupt(new.digest.clone()));
        assert!(store.has(&old) && !store.has(&new));
        replies(&store, &second);
        assert!(!store.has(&old) && store.has(&new));
        assert_eq!(store.pod_images().unwrap().len(), 1);
    }
}
