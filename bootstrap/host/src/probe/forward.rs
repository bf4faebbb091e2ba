//! A port here that leads to a port of a host.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::Duration;

use keelson_core::{Code, Finding};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};

use super::tunnel::Tunnel;
use crate::Host;

/// The size of an SSH packet.
const BUFFER: usize = 32 << 10;

/// Its connections end when it is dropped. A closed port on the host shows as a connection that ends at once.
#[derive(Debug)]
pub struct Forward {
    address: SocketAddr,
    task: Option<AbortHandle>,
}

impl Forward {
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub(super) fn direct(to: SocketAddrV4) -> Self {
        Self { address: to.into(), task: None }
    }

    pub(super) async fn tunnel(host: &Host, container: &str, to: SocketAddrV4) -> Result<Self, Finding> {
        let failed = |error: io::Error| {
            Finding::error(Code::TunnelFailed, format!("cannot open a local port for the host's {to}"))
                .host(host.name())
                .caused_by(&error)
                .remedy("keelson needs a loopback interface and free file descriptors (`ulimit -n`) where it runs.")
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        let (link, docker) = (host.link().cloned(), host.docker().clone());
        let tunnel =
            Arc::new(Tunnel { link, docker, container: container.into(), to, stderr: Arc::default() });
        Ok(Self { address, task: Some(tokio::spawn(accept(listener, host.clone(), tunnel)).abort_handle()) })
    }
}

impl Drop for Forward {
    fn drop(&mut self) {
        if let Some(task) = &self.task {
            task.abort();
        }
    }
}

async fn accept(listener: TcpListener, host: Host, tunnel: Arc<Tunnel>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((near, _)) = listener.accept().await else {
            // Out of descriptors: some will be closed soon.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let (host, tunnel) = (host.clone(), tunnel.clone());
        connections.spawn(async move {
            if let Err(error) = relay(near, &tunnel).await {
                tracing::debug!(host = host.name(), to = %tunnel.to, %error, "tunnel closed");
            }
        });
    }
}

async fn relay(mut near: TcpStream, tunnel: &Tunnel) -> io::Result<()> {
    near.set_nodelay(true)?;
    let mut far = tunnel.open().await?;
    tokio::io::copy_bidirectional_with_sizes(&mut near, &mut far, BUFFER, BUFFER).await.map(drop)
}
