//! The two hosts' ends of a transfer between them.
//!
//! Both have the list of blobs from keelson. The taker sends the pass and, for each blob, a byte that is 1 if it lacks
//! it. The giver answers with those blobs, one after another.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aws_lc_rs::constant_time::verify_slices_are_equal;
use keelson_host::protocol::{Offer, Pass};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned};
use socket2::SockRef;

use crate::digest::copy;
use crate::oci::{self, Descriptor};
use crate::store::Store;

/// The taker trusts one certificate, so its name says nothing.
const NAME: &str = "keelson";
/// A firewall that drops costs this much. One lost SYN does not.
const CONNECTING: Duration = Duration::from_secs(2);
const SILENCE: Duration = Duration::from_secs(20);
/// In bytes a second. A slower giver is given up, and what came from it is kept.
pub const SLOWEST: u64 = 1_000_000;

/// Listens until the taker has come, or has not for a while. The caller is in the host's file system.
pub fn offer_blobs(data_dir: &Path, address: Ipv4Addr, list: &[u8]) -> io::Result<Offer> {
    let (store, blobs): (_, Vec<Descriptor>) =
        (Store::of_host(data_dir)?, oci::parse("the list of blobs", list)?);
    let identity = rcgen::generate_simple_self_signed([NAME.to_owned()]).map_err(io::Error::other)?;
    let tls = ServerConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .and_then(|tls| {
            tls.with_no_client_auth()
                .with_single_cert(vec![identity.cert.der().clone()], identity.signing_key.into())
        });
    let tls = Arc::new(tls.map_err(io::Error::other)?);
    let mut pass = Pass::default();
    aws_lc_rs::rand::fill(&mut pass).map_err(io::Error::other)?;
    let listener = TcpListener::bind((address, 0))?;
    // Linux applies it to `accept` too.
    SockRef::from(&listener).set_read_timeout(Some(SILENCE))?;
    let port = listener.local_addr()?.port();
    std::thread::Builder::new().spawn(move || {
        let taker = loop {
            // A stranger can only delay the taker, which then gets its images from keelson.
            if let Ok(taker) = admit(listener.accept()?.0, &tls, &pass) {
                break taker;
            }
        };
        drop(listener);
        give(&store, &blobs, taker)
    })?;
    Ok(Offer { port, certificate: identity.cert.der().to_vec(), pass })
}

fn admit(stream: TcpStream, tls: &Arc<ServerConfig>, pass: &Pass) -> io::Result<impl Read + Write + use<>> {
    let connection = ServerConnection::new(tls.clone()).map_err(io::Error::other)?;
    let (mut stream, mut given) =
        (StreamOwned::new(connection, Timed::new(stream, SILENCE)?), Pass::default());
    stream.read_exact(&mut given)?;
    verify_slices_are_equal(&given, pass).map_err(|_| io::ErrorKind::PermissionDenied)?;
    Ok(stream)
}

fn give(store: &Store, blobs: &[Descriptor], mut taker: impl Read + Write) -> io::Result<()> {
    let mut lacks = vec![0; blobs.len()];
    taker.read_exact(&mut lacks)?;
    for (blob, _) in blobs.iter().zip(lacks).filter(|(_, lacks)| *lacks == 1) {
        copy(store.files().blob(blob)?, &mut taker)?;
    }
    taker.flush()
}

/// Gives the sizes of the blobs that came. The store takes none that does not hash to its name.
pub fn fetch_blobs(
    data_dir: &Path,
    from: Ipv4Addr,
    offer: &Offer,
    list: &[u8],
    grace: Duration,
) -> io::Result<Vec<u64>> {
    let (store, blobs): (_, Vec<Descriptor>) =
        (Store::of_host(data_dir)?, oci::parse("the list of blobs", list)?);
    let _lock = store.lock()?;
    // The delivery that follows hashes what is here, and mends it.
    let lacks = |blob: &&Descriptor| !store.files().has(&blob.digest.path());
    let lacking: Vec<_> = blobs.iter().filter(lacks).collect();
    if lacking.is_empty() {
        return Ok(Vec::new());
    }
    let mut giver = connect(from, offer, grace)?;
    let request = offer.pass.into_iter().chain(blobs.iter().map(|blob| u8::from(lacks(&blob))));
    giver.write_all(&Vec::from_iter(request))?;
    for blob in &lacking {
        let mut incoming = store.resume(blob, 0)?;
        copy((&mut giver).take(blob.size), &mut incoming)?;
        incoming.finish()?;
    }
    Ok(lacking.iter().map(|blob| blob.size).collect())
}

fn connect(to: Ipv4Addr, offer: &Offer, grace: Duration) -> io::Result<impl Read + Write + use<>> {
    let mut trusted = RootCertStore::empty();
    trusted.add(offer.certificate.clone().into()).map_err(io::Error::other)?;
    let tls =
        ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    let tls = tls.map_err(io::Error::other)?.with_root_certificates(trusted).with_no_client_auth();
    let name = NAME.try_into().map_err(io::Error::other)?;
    let connection = ClientConnection::new(Arc::new(tls), name).map_err(io::Error::other)?;
    let stream = TcpStream::connect_timeout(&(to, offer.port).into(), CONNECTING)?;
    Ok(StreamOwned::new(connection, Timed::new(stream, grace)?))
}

/// A connection that ends when the other host falls silent, or falls behind the slowest rate by more than `grace`.
struct Timed {
    stream: TcpStream,
    deadline: Instant,
}

impl Timed {
    fn new(stream: TcpStream, grace: Duration) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(SILENCE.min(grace)))?;
        stream.set_write_timeout(Some(SILENCE))?;
        Ok(Self { stream, deadline: Instant::now() + grace })
    }
}

impl Read for Timed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let too_slow = || io::Error::new(io::ErrorKind::TimedOut, "the other host is silent or too slow");
        match self.stream.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(too_slow()),
            Ok(_) if Instant::now() > self.deadline => Err(too_slow()),
            outcome => outcome
                .inspect(|count| self.deadline += Duration::from_secs_f64(*count as f64 / SLOWEST as f64)),
        }
    }
}

impl Write for Timed {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    const HERE: Ipv4Addr = Ipv4Addr::LOCALHOST;

    struct Hosts {
        giver: TempDir,
        taker: TempDir,
        blobs: [Descriptor; 2],
    }

    impl Hosts {
        fn new() -> Self {
            let [giver, taker] = [(); 2].map(|()| TempDir::new().unwrap());
            let store = Store::of_host(giver.path()).unwrap();
            let blobs = [vec![1; 300_000], vec![2; 5]].map(|bytes| store.put(oci::LAYER, &bytes).unwrap());
            Self { giver, taker, blobs }
        }

        fn offer(&self) -> Offer {
            offer_blobs(self.giver.path(), HERE, &oci::json(&self.blobs).unwrap()).unwrap()
        }

        fn fetch(&self, offer: &Offer) -> io::Result<Vec<u64>> {
            fetch_blobs(
                self.taker.path(),
                HERE,
                offer,
                &oci::json(&self.blobs).unwrap(),
                Duration::from_secs(3),
            )
        }

        fn taken(&self) -> [bool; 2] {
            let store = Store::of_host(self.taker.path()).unwrap();
            self.blobs.each_ref().map(|blob| store.has(blob))
        }
    }

    #[test]
    fn only_what_is_lacking_comes_and_only_to_who_knows_the_pass_and_only_once() {
        let hosts = Hosts::new();
        Store::of_host(hosts.taker.path()).unwrap().put(oci::LAYER, &[2; 5]).unwrap();
        let offer = hosts.offer();
        let stranger = Offer { pass: Pass::default(), certificate: offer.certificate.clone(), ..offer };
        assert!(hosts.fetch(&stranger).is_err());
        assert!(hosts.fetch(&Offer { certificate: hosts.offer().certificate, ..offer }).is_err());
        assert_eq!(hosts.taken(), [false, true]);
        assert_eq!((hosts.fetch(&offer).unwrap(), hosts.taken()), (vec![300_000], [true, true]));
        assert!(Hosts::new().fetch(&offer).is_err());
    }

    #[test]
    fn a_blob_that_the_giver_has_changed_is_not_taken() {
        let hosts = Hosts::new();
        std::fs::write(hosts.giver.path().join("images").join(hosts.blobs[1].digest.path()), [3; 5]).unwrap();
        assert_eq!(hosts.fetch(&hosts.offer()).unwrap_err().kind(), io::ErrorKind::InvalidData);
        assert_eq!(hosts.taken(), [true, false]);
    }

    #[test]
    fn a_giver_that_trickles_is_given_up() {
        let listener = TcpListener::bind((HERE, 0)).unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        std::thread::spawn(move || {
            let mut giver = listener.accept().unwrap().0;
            while giver.write_all(&[0; 1000]).is_ok() {
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        let read = io::copy(&mut Timed::new(stream, Duration::from_millis(300)).unwrap(), &mut io::sink());
        assert_eq!(read.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[test]
    fn a_silent_giver_is_given_up() {
        let (hosts, silent) = (Hosts::new(), TcpListener::bind((HERE, 0)).unwrap());
        let offer = Offer { port: silent.local_addr().unwrap().port(), ..hosts.offer() };
        assert_eq!(hosts.fetch(&offer).unwrap_err().kind(), io::ErrorKind::TimedOut);
    }
}
