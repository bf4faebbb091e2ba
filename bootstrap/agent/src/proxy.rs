//! `127.0.0.1:6443` on a node without an API server. It passes bytes on; TLS stays end to end.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kube::{Client, Config};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::api::retry_pause;

const CHECK_EVERY: Duration = Duration::from_secs(1);
const CHECK_LIMIT: Duration = Duration::from_secs(3);
/// A server that is shutting down, or has lost etcd, gets this long to finish what it serves.
const UNREADY_GRACE: Duration = Duration::from_secs(15);
/// How long one server may keep a connection waiting before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(200);
/// While no server is up, a client is kept waiting, since a refused one backs off for seconds. Go gives up
/// on a TLS handshake after ten.
const HOLD: Duration = Duration::from_secs(8);

/// Best first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Ready,
    Unready,
    LongUnready,
    Silent,
}

/// Ready servers in turn, then the others: a check may be a second out of date.
fn order(health: &[Health], turn: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..health.len()).collect();
    order.sort_by_key(|server| health[*server]);
    let best = order.iter().filter(|server| health[**server] == health[order[0]]).count();
    order[..best].rotate_left(turn % best.max(1));
    order
}

/// A watch on a dead server would hang for minutes. It is cut, but only if there is somewhere better to go.
fn should_leave(health: &[Health], server: usize) -> bool {
    match health[server] {
        Health::Ready | Health::Unready => false,
        Health::LongUnready => health.contains(&Health::Ready),
        Health::Silent => health.iter().any(|other| *other != Health::Silent),
    }
}

pub(crate) fn start(listener: TcpListener, servers: Vec<SocketAddr>, config: &Config) -> Result<()> {
    let health = watch::Sender::new(vec![Health::Unready; servers.len()]);
    for (index, server) in servers.iter().enumerate() {
        let mut config = config.clone();
        // The name that the proxy's clients will check.
        config.tls_server_name = config.cluster_url.host().map(str::to_owned);
        config.cluster_url =
            format!("https://{server}").parse::<http::Uri>().context("cannot name an API server")?;
        config.connect_timeout = Some(CHECK_LIMIT);
        let client = Client::try_from(config).context("cannot make a client for health checks")?;
        tokio::spawn(check(client, *server, index, health.clone()));
    }
    tokio::spawn(serve(listener, servers.into(), health.subscribe()));
    Ok(())
}

async fn check(client: Client, server: SocketAddr, index: usize, health: watch::Sender<Vec<Health>>) {
    let ask = async |path: &'static str| {
        let request = http::Request::get(path).body(kube::client::Body::empty()).ok()?;
        Some(timeout(CHECK_LIMIT, client.send(request)).await.ok()?.ok()?.status())
    };
    let mut last_ready = Instant::now();
    let mut last_silent = last_ready;
    loop {
        let asked = Instant::now();
        let ready = ask("/readyz").await;
        // A slow etcd holds up /readyz, but not this.
        let answers = ready.is_some() || asked.elapsed() >= CHECK_LIMIT && ask("/livez/ping").await.is_some();
        let now = if ready.is_some_and(|status| status.is_success()) {
            last_ready = Instant::now();
            Health::Ready
        } else if !answers {
            last_silent = Instant::now();
            Health::Silent
        } else if last_ready.max(last_silent).elapsed() < UNREADY_GRACE {
            Health::Unready
        } else {
            Health::LongUnready
        };
        if health.send_if_modified(|health| std::mem::replace(&mut health[index], now) != now) {
            tracing::info!("API server {server}: {now:?}");
        }
        sleep(if now == Health::Silent { retry_pause(last_ready.elapsed()) } else { CHECK_EVERY }).await;
    }
}

async fn serve(listener: TcpListener, servers: Arc<[SocketAddr]>, health: watch::Receiver<Vec<Health>>) {
    // Nodes begin at different servers, or every kubelet's one connection would go to the first.
    for turn in fastrand::usize(..1 << 16).. {
        match listener.accept().await {
            Ok((client, _)) => drop(tokio::spawn(relay(client, servers.clone(), health.clone(), turn))),
            Err(error) => {
                tracing::warn!("the API proxy cannot accept a connection: {error}");
                sleep(HEAD_START).await;
            }
        }
    }
}

async fn relay(
    mut client: TcpStream,
    servers: Arc<[SocketAddr]>,
    mut health: watch::Receiver<Vec<Health>>,
    turn: usize,
) {
    let connecting = async {
        loop {
            let order = order(&health.borrow(), turn);
            match connect(&servers, order).await {
                Some(connected) => break connected,
                None => sleep(Duration::from_millis(40)).await,
            }
        }
    };
    let Ok((server, mut upstream)) = timeout(HOLD, connecting).await else { return };
    let _ = (client.set_nodelay(true), upstream.set_nodelay(true));
    // Having just connected, we know more than the last check did.
    health.mark_unchanged();
    let abandoned = async {
        while health.changed().await.is_ok() && !should_leave(&health.borrow_and_update(), server) {}
    };
    tokio::select! {
        _ = tokio::io::copy_bidirectional(&mut client, &mut upstream) => {}
        () = abandoned => {}
    }
}

async fn connect(servers: &[SocketAddr], order: Vec<usize>) -> Option<(usize, TcpStream)> {
    let mut untried = order.into_iter();
    let mut attempts = FuturesUnordered::new();
    loop {
        if let Some(server) = untried.next() {
            // Bounded, so that a host that is down does not keep us from asking the others again.
            let attempt = timeout(CHECK_LIMIT, TcpStream::connect(servers[server]));
            attempts.push(async move { (server, attempt.await) });
        }
        match timeout(HEAD_START, attempts.next()).await {
            Ok(Some((server, Ok(Ok(stream))))) => return Some((server, stream)),
            Ok(None) => return None,
            Ok(Some(_)) | Err(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::Health::*;
    use super::*;

    #[test]
    fn ready_servers_take_turns_and_the_rest_come_after() {
        let health = [Ready, Silent, Ready, Unready];
        assert_eq!(order(&health, 0), [0, 2, 3, 1]);
        assert_eq!(order(&health, 1), [2, 0, 3, 1]);
        assert_eq!(order(&[Silent, Silent], 3), [1, 0]);
    }

    #[test]
    fn connections_are_cut_only_for_something_better() {
        assert!(should_leave(&[Silent, Unready], 0));
        assert!(should_leave(&[LongUnready, Ready], 0));
        assert!(!should_leave(&[Unready, Ready], 0));
        assert!(!should_leave(&[LongUnready, LongUnready], 0));
        assert!(!should_leave(&[Silent, Silent], 0));
    }

    async fn listen() -> (TcpListener, SocketAddr) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        (listener, address)
    }

    /// Holds a port that refuses connections until it is told to listen.
    fn closed_port() -> (tokio::net::TcpSocket, SocketAddr) {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let address = socket.local_addr().unwrap();
        (socket, address)
    }

    #[tokio::test]
    async fn a_client_waits_for_the_first_server_to_come_up_and_is_cut_off_when_it_dies() {
        let ((proxy, front), (_never, first), (late, second)) =
            (listen().await, closed_port(), closed_port());
        let health = watch::Sender::new(vec![Ready, Silent]);
        tokio::spawn(serve(proxy, [first, second].into(), health.subscribe()));
        let mut client = TcpStream::connect(front).await.unwrap();
        client.write_u8(7).await.unwrap();
        sleep(Duration::from_millis(100)).await;

        let (mut served, _) = late.listen(8).unwrap().accept().await.unwrap();
        assert_eq!(served.read_u8().await.unwrap(), 7);
        health.send_replace(vec![Silent, Ready]);
        served.write_u8(8).await.unwrap();
        assert_eq!(client.read_u8().await.unwrap(), 8);

        health.send_replace(vec![Ready, Silent]);
        assert!(timeout(Duration::from_secs(5), client.read_u8()).await.unwrap().is_err());
    }
}
