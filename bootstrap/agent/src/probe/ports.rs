//! Who listens on the host, and listening in place of components that do not run yet.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::net::{Ipv4Addr, Shutdown, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use keelson_host::protocol::Port;
use socket2::{Domain, SockRef, Socket, Type};

use super::facts::text;
use super::reach::Datagram;

/// Nothing accepts: the kernel completes each handshake into this queue.
const BACKLOG: i32 = 4096;
const WAKE_UP: Duration = Duration::from_millis(50);

/// Each port with its socket's inode.
pub fn listening() -> Vec<(Port, u64)> {
    let mut found = Vec::new();
    for table in ["tcp", "tcp6", "udp", "udp6"] {
        let is_tcp = table.starts_with("tcp");
        found.extend(text(format!("/proc/net/{table}")).lines().filter_map(|line| listener(line, is_tcp)));
    }
    found
}

fn listener(line: &str, is_tcp: bool) -> Option<(Port, u64)> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let number = u16::from_str_radix(fields.get(1)?.rsplit_once(':')?.1, 16).ok()?;
    // The kernel's states: LISTEN, and for UDP, CLOSE, which is bound but not connected.
    let (port, state) = if is_tcp { (Port::Tcp(number), "0A") } else { (Port::Udp(number), "07") };
    (*fields.get(3)? == state).then_some((port, fields.get(9)?.parse().ok()?))
}

pub fn owner(port: Port) -> Option<String> {
    let socket = format!("socket:[{}]", listening().into_iter().find(|(other, _)| *other == port)?.1);
    fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        let pid: u32 = process.file_name().to_str()?.parse().ok()?;
        let mut descriptors = fs::read_dir(process.path().join("fd")).ok()?.flatten();
        descriptors
            .any(|descriptor| fs::read_link(descriptor.path()).is_ok_and(|link| link.as_os_str() == &*socket))
            .then(|| format!("{} (process {pid})", text(process.path().join("comm"))))
    })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listening_sockets_count() {
        let line = |state| format!("0: 0100007F:094B 00000000:0000 {state} 0:0 00:0 0 0 0 4711 1");
        assert_eq!(listener(&line("0A"), true), Some((Port::Tcp(2379), 4711)));
        assert_eq!(listener(&line("07"), false), Some((Port::Udp(2379), 4711)));
        assert_eq!(listener(&line("01"), true), None);
    }
}
