//! Names and loopback HTTP, as the host sees them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use bytes::Bytes;
use http::Request;
use http::header::HOST;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

/// Health endpoints answer within 5 s even when what they check hangs.
const HTTP_LIMIT: Duration = Duration::from_secs(10);
const LARGEST_REPLY: usize = 32 << 20;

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

pub fn http_get(port: u16, path: &str) -> Result<(u16, Vec<u8>)> {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let request = Request::get(path).header(HOST, address.to_string()).body(Empty::<Bytes>::new())?;
    let exchange = async {
        let stream = TcpStream::connect(address).await?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request).await?.into_parts();
        let body = Limited::new(body, LARGEST_REPLY).collect().await.map_err(Error::from_boxed)?;
        anyhow::Ok((head.status.as_u16(), body.to_bytes().to_vec()))
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    // A timer can only be made inside the runtime.
    let outcome = runtime.block_on(async { tokio::time::timeout(HTTP_LIMIT, exchange).await });
    outcome.map_err(|_| anyhow!("no answer in {HTTP_LIMIT:?}"))?
}
