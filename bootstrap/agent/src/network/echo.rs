//! The canaries' conversation: a TCP echo, tried with a small message and then with full-sized packets.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use keelson_core::node::Reach;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout, timeout_at};

pub(crate) const PORT: u16 = 7;
/// A report is due within a second.
pub(super) const LIMIT: Duration = Duration::from_millis(950);
const SMALL_LIMIT: Duration = Duration::from_millis(550);
/// Fills several packets, even jumbo ones.
const LARGE: usize = 20_000;
/// Any pod can reach the echo, and must not be able to use up the agent's files.
const MOST_CLIENTS: usize = 256;

pub(super) async fn serve(listener: TcpListener) {
    let room = Arc::new(Semaphore::new(MOST_CLIENTS));
    while let Ok(place) = room.clone().acquire_owned().await {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        tokio::spawn(timeout(2 * LIMIT, async move {
            let (_place, _) = (place, stream.set_nodelay(true));
            let (reader, mut writer) = stream.split();
            tokio::io::copy(&mut reader.take(2 * LARGE as u64), &mut writer).await
        }));
    }
}

pub(crate) async fn reach(canary: SocketAddr) -> Reach {
    let deadline = Instant::now() + LIMIT;
    let small = first_answer(SMALL_LIMIT, || async {
        let mut stream = TcpStream::connect(canary).await?;
        stream.set_nodelay(true)?;
        exchange(&mut stream, 16).await.map(|()| stream)
    });
    let mut stream = match small.await {
        Some(Ok(stream)) => stream,
        Some(Err(error)) => return Reach::Fails(format!("{}: {error}", canary.ip())),
        None => {
            return Reach::Fails(format!("no answer from {} in {} ms", canary.ip(), SMALL_LIMIT.as_millis()));
        }
    };
    match timeout_at(deadline, exchange(&mut stream, LARGE)).await {
        Ok(Ok(())) => Reach::Works,
        Ok(Err(error)) => Reach::Fails(format!("{}: {error}", canary.ip())),
        Err(_) => Reach::SmallPacketsOnly,
    }
}

/// For a host with no canary. A refusal has travelled both ways too.
pub(crate) async fn answers(host: SocketAddr) -> Reach {
    match first_answer(SMALL_LIMIT, || TcpStream::connect(host)).await {
        Some(Err(error)) if error.kind() != io::ErrorKind::ConnectionRefused => {
            Reach::Fails(format!("{}: {error}", host.ip()))
        }
        Some(_) => Reach::Works,
        None => Reach::Fails(format!("no answer from {} in {} ms", host.ip(), SMALL_LIMIT.as_millis())),
    }
}

/// Whether anything takes a connection there. A refusal is tried again, since it may come from only one of a
/// Service's endpoints.
pub(crate) async fn accepts(service: SocketAddr) -> Result<(), String> {
    let refusal = OnceLock::new();
    let connected = first_answer(SMALL_LIMIT, || async {
        if let Err(error) = TcpStream::connect(service).await {
            refusal.get_or_init(|| error.to_string());
            std::future::pending::<()>().await;
        }
    });
    connected.await.ok_or_else(|| match refusal.get() {
        Some(refusal) => format!("{service}: {refusal}"),
        None => format!("no answer from {service} in {} ms", SMALL_LIMIT.as_millis()),
    })
}

async fn exchange(stream: &mut TcpStream, size: usize) -> io::Result<()> {
    let (mut sent, mut received) = (vec![0; size], vec![0; size]);
    fastrand::fill(&mut sent);
    let (mut reader, mut writer) = stream.split();
    tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut received))?;
    if sent == received { Ok(()) } else { Err(io::Error::other("the data came back changed")) }
}

/// Starts a fresh attempt every few moments until one has an outcome. A packet that is lost just before
/// the network is ready would otherwise cost a whole retransmission timeout.
pub(super) async fn first_answer<F: Future>(limit: Duration, attempt: impl Fn() -> F) -> Option<F::Output> {
    let mut attempts = FuturesUnordered::new();
    let keep_trying = async {
        loop {
            attempts.push(attempt());
            if let Ok(outcome) = timeout(Duration::from_millis(50), attempts.next()).await {
                break outcome;
            }
        }
    };
    timeout(limit, keep_trying).await.ok().flatten()
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn listen() -> (TcpListener, SocketAddr) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        (listener, address)
    }

    #[tokio::test]
    async fn a_service_that_refuses_says_so() {
        let (listener, address) = listen().await;
        assert_eq!(accepts(address).await, Ok(()));
        drop(listener);
        assert!(accepts(address).await.unwrap_err().contains("refused"));
    }

    #[tokio::test]
    async fn an_echo_works_and_silence_fails() {
        let ((echo, working), (_mute, silent)) = (listen().await, listen().await);
        tokio::spawn(serve(echo));
        assert_eq!(reach(working).await, Reach::Works);
        assert_eq!(reach(silent).await, Reach::Fails("no answer from 127.0.0.1 in 550 ms".into()));
    }
}
