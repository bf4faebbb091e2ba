//! Loopback ports for the servers that tests start.

use std::net::TcpListener;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// Below the ephemeral range, so that no outgoing connection takes a port before its server does.
const PORTS: Range<u16> = 11_000..30_000;

/// Ports are given in turn, since one looks free until its server has started, and again while that restarts.
/// The start is random, to keep apart from other test programs.
static NEXT: LazyLock<AtomicUsize> = LazyLock::new(|| fastrand::usize(..PORTS.len()).into());

pub fn free_port() -> u16 {
    let next = || PORTS.start + (NEXT.fetch_add(1, Ordering::Relaxed) % PORTS.len()) as u16;
    let is_free = |port: &u16| TcpListener::bind(("127.0.0.1", *port)).is_ok();
    std::iter::repeat_with(next).take(PORTS.len()).find(is_free).expect("a free port")
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    #[test]
    fn no_port_is_given_twice() {
        let ports: BTreeSet<u16> = std::iter::repeat_with(super::free_port).take(1000).collect();
        assert_eq!(ports.len(), 1000);
    }
}
