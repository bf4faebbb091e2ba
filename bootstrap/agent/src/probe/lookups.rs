//! Names and loopback HTTP, as the host sees them.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

/// Health endpoints answer within 5 s even when what they check hangs.
const HTTP_SILENCE: Duration = Duration::from_secs(10);
const LARGEST_REPLY: u64 = 32 << 20;

pub fn resolve(name: String, limit: Duration) -> Vec<Ipv4Addr> {
    if let Ok(address) = name.parse() {
        return vec![address];
    }
    let (sender, answer) = mpsc::channel();
    std::thread::spawn(move || sender.send(by_getent(&name).unwrap_or_else(|| by_own_library(&name))));
    let mut addresses = answer.recv_timeout(limit).unwrap_or_default();
    addresses.dedup();
    addresses
}

/// The host's own program, since its NSS modules were built for its C library and not for ours.
fn by_getent(name: &str) -> Option<Vec<Ipv4Addr>> {
    let mut getent = Command::new("/usr/bin/getent");
    let output = getent.args(["--", "ahostsv4", name]).stdin(Stdio::null()).output().ok()?;
    let first_word = |line: &str| line.split_whitespace().next()?.parse().ok();
    // 2 is "not found".
    matches!(output.status.code(), Some(0 | 2))
        .then(|| String::from_utf8_lossy(&output.stdout).lines().filter_map(first_word).collect())
}

fn by_own_library(name: &str) -> Vec<Ipv4Addr> {
    let found = (name, 0).to_socket_addrs().into_iter().flatten();
    found
        .filter_map(|found| if let IpAddr::V4(address) = found.ip() { Some(address) } else { None })
        .collect()
}

/// HTTP/1.0, so that the body is never chunked and ends with the connection.
pub fn http_get(port: u16, path: &str) -> io::Result<(u16, Vec<u8>)> {
    if !path.starts_with('/') || !path.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(io::Error::new(ErrorKind::InvalidInput, "not a path of a URL"));
    }
    let mut stream =
        TcpStream::connect_timeout(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)), HTTP_SILENCE)?;
    stream.set_read_timeout(Some(HTTP_SILENCE))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\nHost: 127.0.0.1:{port}\r\n\r\n").as_bytes())?;
    let mut reply = Vec::new();
    stream.take(LARGEST_REPLY).read_to_end(&mut reply).map_err(|error| match error.kind() {
        ErrorKind::WouldBlock => io::Error::other(format!("connected, but no answer in {HTTP_SILENCE:?}")),
        _ => error,
    })?;
    let parsed = reply.windows(4).position(|bytes| bytes == b"\r\n\r\n").and_then(|end| {
        let head = String::from_utf8_lossy(&reply[..end]);
        let status = head.strip_prefix("HTTP/")?.split_whitespace().nth(1)?.parse().ok()?;
        Some((status, reply[end + 4..].to_vec()))
    });
    parsed.ok_or_else(|| io::Error::other("the answer is not HTTP"))
}
