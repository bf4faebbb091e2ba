//! Trying other hosts' ports, and how large a packet gets there.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddrV4, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use keelson_host::protocol::{Outcome, Target};
use nix::errno::Errno;
use nix::sys::socket::{getsockopt, sockopt};

/// IPv4's and UDP's.
const HEADERS: u32 = 28;
/// A packet that every IPv4 path carries.
const SMALL: u32 = 576;
const RESEND: Duration = Duration::from_millis(100);
/// With small packets answered, this many lost large ones are not chance.
const LARGE_TRIES: u32 = 6;
/// Each takes a thread and a socket, and a container may be allowed only 1,024 open files.
const AT_ONCE: usize = 500;

pub struct Datagram {
    pub tag: u32,
    /// Of the whole IP packet.
    size: u32,
}

impl Datagram {
    pub const LENGTH: usize = 16;
    /// Its first byte lacks VXLAN's "valid" flag, so a real VXLAN device would drop it.
    const MAGIC: &[u8; 8] = b"\0keelson";

    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (tag, rest) = bytes.strip_prefix(Self::MAGIC)?.split_first_chunk()?;
        Some(Self { tag: u32::from_be_bytes(*tag), size: u32::from_be_bytes(*rest.first_chunk()?) })
    }

    fn bytes(&self) -> Vec<u8> {
        let mut bytes = [&Self::MAGIC[..], &self.tag.to_be_bytes(), &self.size.to_be_bytes()].concat();
        bytes.resize((self.size - HEADERS) as usize, 0);
        bytes
    }
}

pub fn all(targets: &[Target], limit: Duration) -> Vec<Outcome> {
    targets.chunks(AT_ONCE).flat_map(|targets| together(targets, limit)).collect()
}

fn together(targets: &[Target], limit: Duration) -> Vec<Outcome> {
    thread::scope(|scope| {
        let tries: Vec<_> = targets.iter().map(|target| scope.spawn(move || one(*target, limit))).collect();
        tries.into_iter().map(|attempt| attempt.join().unwrap_or(Outcome::Dropped)).collect()
    })
}

fn one(target: Target, limit: Duration) -> Outcome {
    let tried = match target {
        Target::Tcp(to) => TcpStream::connect_timeout(&to.into(), limit).map(|_| Outcome::Open),
        Target::Udp { to, tag, mtu } => udp(to, tag, mtu.clamp(SMALL, 65_535), limit),
    };
    tried.unwrap_or_else(|error| match error.kind() {
        ErrorKind::ConnectionRefused => Outcome::Refused,
        // A drop in this host's own output chain fails a UDP send with EPERM.
        ErrorKind::TimedOut | ErrorKind::PermissionDenied => Outcome::Dropped,
        _ => Outcome::Unreachable(error.to_string()),
    })
}

/// Linux forbids fragmenting what fits the MTU that it knows of, so these packets meet the path as TCP's do.
fn udp(to: SocketAddrV4, tag: u32, mtu: u32, limit: Duration) -> io::Result<Outcome> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect(to)?;
    let started = Instant::now();
    let round_trip = loop {
        let sent = Instant::now();
        if arrives(&socket, tag, SMALL, RESEND, 1)? {
            break sent.elapsed();
        }
        if started.elapsed() > limit {
            return Ok(Outcome::Dropped);
        }
    };
    if arrives(&socket, tag, mtu, RESEND, LARGE_TRIES)? {
        let known = u32::try_from(getsockopt(&socket, sockopt::IpMtu)?).unwrap_or(mtu);
        return Ok(if known < mtu { Outcome::Narrow { mtu: known, signalled: true } } else { Outcome::Open });
    }
    let pause = round_trip * 2 + Duration::from_millis(30);
    let (mut passes, mut lost) = (SMALL, mtu);
    while lost - passes > 1 {
        let size = passes.midpoint(lost);
        *(if arrives(&socket, tag, size, pause, 3)? { &mut passes } else { &mut lost }) = size;
    }
    Ok(Outcome::Narrow { mtu: passes, signalled: false })
}

fn arrives(socket: &UdpSocket, tag: u32, size: u32, pause: Duration, tries: u32) -> io::Result<bool> {
    // "Too large" is how the kernel passes on an ICMP message; the next packet is then fragmented.
    let passing = |error: &io::Error| {
        error.kind() == ErrorKind::WouldBlock
            || [Errno::EMSGSIZE, Errno::ENOBUFS]
                .iter()
                .any(|errno| error.raw_os_error() == Some(*errno as i32))
    };
    socket.set_read_timeout(Some(pause))?;
    for _ in 0..tries {
        let mut buffer = [0; Datagram::LENGTH];
        let mut step = socket.send(&Datagram { tag, size }.bytes());
        while step.is_ok() {
            step = socket.recv(&mut buffer);
            if step.is_ok() && Datagram::read(&buffer).is_some_and(|answer| answer.size == size) {
                return Ok(true);
            }
        }
        step.or_else(|error| if passing(&error) { Ok(0) } else { Err(error) })?;
    }
    Ok(false)
}
