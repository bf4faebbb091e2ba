//! Who listens on the host, and listening in place of components that do not run yet.

use std::collections::BTreeSet;
use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use keelson_host::protocol::Port;
use procfs::net::{self, TcpState, UdpState};
use procfs::process::{FDTarget, all_processes};
use socket2::{Domain, SockRef, Socket, Type};

use super::facts::text;
use super::reach::Datagram;

/// Nothing accepts: the kernel completes each handshake into this queue.
const BACKLOG: i32 = 4096;
const WAKE_UP: Duration = Duration::from_millis(50);

/// Each port with its socket's inode.
pub fn listening() -> Vec<(Port, u64)> {
    // A host without IPv6 has no tables for it.
    let tcp = [net::tcp(), net::tcp6()].into_iter().flatten().flatten();
    let tcp = tcp.filter(|socket| socket.state == TcpState::Listen);
    // The kernel calls a UDP socket closed while it is bound but not connected.
    let udp = [net::udp(), net::udp6()].into_iter().flatten().flatten();
    let udp = udp.filter(|socket| socket.state == UdpState::Close);
    tcp.map(|socket| (Port::Tcp(socket.local_address.port()), socket.inode))
        .chain(udp.map(|socket| (Port::Udp(socket.local_address.port()), socket.inode)))
        .collect()
}

pub fn owner(port: Port) -> Option<String> {
    let (_, inode) = listening().into_iter().find(|(other, _)| *other == port)?;
    let owner = all_processes().ok()?.flatten().find(|process| {
        let mut descriptors = process.fd().into_iter().flatten().flatten();
        descriptors.any(|descriptor| matches!(descriptor.target, FDTarget::Socket(held) if held == inode))
    })?;
    Some(format!("{} (process {})", text(format!("/proc/{}/comm", owner.pid)), owner.pid))
}

#[derive(Default)]
pub struct Listeners {
    tcp: Vec<Socket>,
    udp: Vec<(Arc<UdpSocket>, JoinHandle<BTreeSet<u32>>)>,
    stopping: Arc<AtomicBool>,
}

impl Listeners {
    pub fn listen(&mut self, address: Ipv4Addr, ports: &[Port]) -> BTreeSet<Port> {
        // An address behind NAT is on no interface.
        let mut take =
            |port: Port| self.take(address, port).or_else(|_| self.take(Ipv4Addr::UNSPECIFIED, port));
        ports.iter().copied().filter(|port| take(*port).is_ok()).collect()
    }

    fn take(&mut self, address: Ipv4Addr, port: Port) -> io::Result<()> {
        let address = SocketAddr::from((address, port.number()));
        if let Port::Tcp(_) = port {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            socket.bind(&address.into())?;
            socket.listen(BACKLOG)?;
            self.tcp.push(socket);
        } else {
            let socket = Arc::new(UdpSocket::bind(address)?);
            socket.set_read_timeout(Some(WAKE_UP))?;
            let (shared, stopping) = (socket.clone(), self.stopping.clone());
            self.udp.push((socket, std::thread::Builder::new().spawn(move || answer(&shared, &stopping))?));
        }
        Ok(())
    }

    /// The tags that were heard. Every port is free when this returns.
    pub fn stop(self) -> BTreeSet<u32> {
        self.stopping.store(true, Ordering::Relaxed);
        let heard = |(socket, thread): (Arc<UdpSocket>, JoinHandle<BTreeSet<u32>>)| {
            // It fails on a socket that is not connected, but wakes the reader all the same.
            SockRef::from(&*socket).shutdown(Shutdown::Read).ok();
            thread.join().unwrap_or_default()
        };
        self.udp.into_iter().flat_map(heard).collect()
    }
}

/// Answers are small, so that each direction's MTU is tried on its own.
fn answer(socket: &UdpSocket, stopping: &AtomicBool) -> BTreeSet<u32> {
    let mut heard = BTreeSet::new();
    let mut buffer = [0; Datagram::LENGTH];
    while !stopping.load(Ordering::Relaxed) {
        // Through socket2, which copes with the nameless sender that a wake-up reports.
        let Ok(sender) = SockRef::from(socket).peek_sender() else { continue };
        if let (Ok(length), Some(sender)) = (socket.recv(&mut buffer), sender.as_socket())
            && let Some(datagram) = Datagram::read(&buffer[..length])
        {
            heard.insert(datagram.tag);
            socket.send_to(&buffer, sender).ok();
        }
    }
    heard
}
