//! The probe's server: answers one run's requests, in the host's own file system.

mod disk;
mod facts;
mod files;
mod firewall;
mod inlet;
mod kernel;
mod lending;
mod lock;
mod lookups;
mod neighbours;
mod ports;
mod reach;
mod selinux;

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddrV4, TcpStream};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use keelson_core::{Code, Finding, cause_chain};
use keelson_host::protocol::{self, Envelope, Fault, Hello, Reply, Request};
use nix::sched::{CloneFlags, setns, unshare};
use serde::Serialize;

/// Beside `/run/keelson`, which `keelson-seed clean` removes while the lock is held.
const LOCK_FILE: &str = "/run/keelson.lock";

/// `keelson-seed probe`. Returns when its input ends or falls silent.
pub fn serve() -> Result<(), Finding> {
    // `docker exec` joins the main thread's mount namespace, and must find the image's files there.
    let serving = thread::spawn(|| {
        let (input, output) = standard_streams()?;
        let host = File::open("/proc/1/ns/mnt")?;
        unshare(CloneFlags::CLONE_FS)?;
        setns(host, CloneFlags::CLONE_NEWNS)?;
        serve_on(input, output, Path::new(LOCK_FILE), protocol::SILENCE)
    });
    serving.join().unwrap_or_else(|_| Err(io::Error::other("it panicked"))).map_err(|error| {
        Finding::error(Code::ProbeFailed, "the probe cannot work in the host's file system")
            .caused_by(&error)
            .remedy("It needs a privileged container in the host's PID namespace, and a Docker that runs as root.")
    })
}

/// Serves in the caller's own file system, until `input` ends or brings nothing for `silence`.
pub fn serve_on(
    input: impl Read + Send + 'static,
    output: impl Write + Send + 'static,
    lock_file: &Path,
    silence: Duration,
) -> io::Result<()> {
    let server = Arc::new(Server {
        output: Mutex::new(Box::new(output)),
        lock: lock::RunLock::at(lock_file),
        listeners: Mutex::default(),
    });
    let hello = Hello { version: protocol::VERSION, network_namespace: protocol::network_namespace() };
    server.reply(0, plain(hello))?;
    let (signs_of_life, watched) = mpsc::channel();
    let reader = server.clone();
    thread::spawn(move || reader.read_requests(BufReader::new(Watched { input, signs_of_life })));
    while watched.recv_timeout(silence).is_ok() {}
    server.lock.release();
    Ok(())
}

/// `keelson-seed dial`: joins standard input and output to a port of the host.
pub fn dial(to: SocketAddrV4) -> Result<(), Finding> {
    let relay = || {
        let (mut input, mut output) = standard_streams()?;
        let mut from_port = TcpStream::connect(to)?;
        from_port.set_nodelay(true)?;
        let mut to_port = from_port.try_clone()?;
        thread::spawn(move || {
            pump(&mut input, &mut to_port).ok();
            to_port.shutdown(Shutdown::Write)
        });
        pump(&mut from_port, &mut output)
    };
    relay().map_err(|error| {
        Finding::error(Code::TunnelFailed, format!("cannot relay to {to}"))
            .caused_by(&error)
            .remedy("Check that the component which serves this port is running.")
    })
}

/// Not `io::copy`: its `splice` holds a pipe's lock while it waits on the socket, which stalls the other end.
fn pump(from: &mut impl Read, to: &mut impl Write) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count])?,
        }
    }
}

/// Without the standard library's line buffering.
fn standard_streams() -> io::Result<(File, File)> {
    Ok((io::stdin().as_fd().try_clone_to_owned()?.into(), io::stdout().as_fd().try_clone_to_owned()?.into()))
}

/// Any bytes count as a heartbeat, since real ones queue behind a large write on a slow link.
struct Watched<R> {
    input: R,
    signs_of_life: Sender<()>,
}

impl<R: Read> Read for Watched<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.input.read(buffer)?;
        // Once the lock is given up, nothing more may be done in its name.
        self.signs_of_life.send(()).map_err(io::Error::other)?;
        Ok(count)
    }
}

struct Server {
    output: Mutex<Box<dyn Write + Send>>,
    lock: lock::RunLock,
    listeners: Mutex<ports::Listeners>,
}

type Answer = io::Result<(serde_json::Value, Vec<u8>)>;

fn plain(value: impl Serialize) -> Answer {
    with_body(value, Vec::new())
}

fn with_body(value: impl Serialize, body: Vec<u8>) -> Answer {
    Ok((serde_json::to_value(value)?, body))
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Server {
    fn read_requests(self: Arc<Self>, mut input: impl Read) -> io::Result<()> {
        loop {
            let mut prefix = [0; 8];
            input.read_exact(&mut prefix)?;
            let (header, body) = protocol::lengths(prefix)?;
            let (mut header, mut body) = (vec![0; header], vec![0; body]);
            input.read_exact(&mut header)?;
            input.read_exact(&mut body)?;
            let Envelope { id, content } = serde_json::from_slice::<Envelope<serde_json::Value>>(&header)?;
            match serde_json::from_value(content) {
                Ok(Request::Heartbeat) => {}
                Ok(Request::Exit) => return self.reply(id, self.answer(Request::Exit, &[])),
                Ok(request) => {
                    let server = self.clone();
                    thread::Builder::new().spawn(move || server.reply(id, server.answer(request, &body)))?;
                }
                Err(error) => self.reply(id, Err(error.into()))?,
            }
        }
    }

    fn reply(&self, id: u64, answer: Answer) -> io::Result<()> {
        let frame = answer
            .and_then(|(value, body)| protocol::frame(&Envelope { id, content: Reply::Ok(value) }, &body))
            .or_else(|error| {
                let disk_full = matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded);
                let fault = Fault { message: error.to_string(), disk_full };
                protocol::frame(&Envelope { id, content: Reply::Err(fault) }, &[])
            })?;
        let mut output = locked(&self.output);
        output.write_all(&frame)?;
        output.flush()
    }

    fn answer(&self, request: Request, body: &[u8]) -> Answer {
        use files::checked;
        match request {
            Request::Heartbeat => plain(()),
            Request::Exit => {
                self.lock.release();
                plain(())
            }
            Request::Read { path } => {
                let bytes = files::read(checked(&path)?)?;
                with_body(bytes.is_some(), bytes.unwrap_or_default())
            }
            Request::ReadRange { path, offset, length } => {
                with_body((), files::read_range(checked(&path)?, offset, length)?)
            }
            Request::Append { path } => plain(files::append(checked(&path)?, body)?),
            Request::Write { path } => plain(files::write(checked(&path)?, body)?),
            Request::WriteDir { path, files } => plain(files::write_dir(checked(&path)?, &files, body)?),
            Request::List { path } => plain(files::list(checked(&path)?)?),
            Request::Exists { path } => plain(files::exists(checked(&path)?)?),
            Request::MakeDir { path } => plain(files::make_dir(checked(&path)?)?),
            Request::Rename { from, to } => plain(files::rename(checked(&from)?, checked(&to)?)?),
            Request::TakeDir { from, to } => plain(lending::take(checked(&from)?, checked(&to)?)?),
            Request::GiveDir { path, uid, gid } => plain(lending::give(checked(&path)?, uid, gid)?),
            Request::ReturnDir { from, to } => plain(lending::give_back(checked(&from)?, checked(&to)?)?),
            Request::RenameIfFree { from, to } => {
                plain(files::rename_if_free(checked(&from)?, checked(&to)?)?)
            }
            Request::Remove { path } => plain(files::remove(checked(&path)?)?),
            Request::Disk { path } => plain(disk::describe(checked(&path)?)?),
            Request::FsyncLatency { path } => plain(disk::fsync_latency(checked(&path)?)?),
            Request::Lock { holder } => plain(self.lock.take(&holder)?),
            Request::Facts => plain(facts::gather()?),
            Request::MissingModules { names } => plain(kernel::missing_modules(names)),
            Request::PortOwner { port } => plain(ports::owner(port)),
            Request::Resolve { name, limit } => plain(lookups::resolve(name, limit)),
            Request::HttpGet { port, path } => match lookups::http_get(port, &path) {
                Ok((status, body)) => with_body(Ok::<u16, String>(status), body),
                Err(error) => plain(Err::<u16, String>(cause_chain(&*error))),
            },
            Request::Listen { address, ports } => plain(locked(&self.listeners).listen(address, &ports)),
            Request::StopListening => plain(std::mem::take(&mut *locked(&self.listeners)).stop()),
            Request::Reach { targets, limit } => plain(reach::all(&targets, limit)),
            Request::WhoHas { address, link } => plain(neighbours::who_has(address, &link)?),
            Request::ExchangeVrrp { own, peers, limit } => {
                plain(neighbours::exchange_vrrp(own, &peers, limit)?)
            }
            Request::Filtering { flows } => plain(firewall::judge(&flows)?),
            Request::Label { path } => plain(selinux::label(checked(&path)?)?),
            Request::Denied { accesses } => plain(selinux::denied(accesses)?),
            Request::OfferBlobs { data_dir, address } => {
                plain(keelson_airgap::offer_blobs(checked(&data_dir)?, address, body)?)
            }
            Request::FetchBlobs { data_dir, from, offer, grace } => {
                plain(keelson_airgap::fetch_blobs(checked(&data_dir)?, from, &offer, body, grace)?)
            }
            Request::ReceiveImages { data_dir, docker_socket } => {
                let data_dir = checked(&data_dir)?.to_owned();
                plain(inlet::open(move |stream| {
                    keelson_airgap::receive(&data_dir, &docker_socket, stream, stream)
                })?)
            }
        }
    }
}

#[cfg(test)]
mod tests;
