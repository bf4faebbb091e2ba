//! A port here that leads to a port on a host's loopback.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bollard::exec::StartExecResults;
use bollard::models::ExecConfig;
use keelson_core::Finding;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};

use crate::Host;
use crate::attached::stdout_of;
use crate::transport::Stream;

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

    pub(super) fn direct(port: u16) -> Self {
        Self { address: (Ipv4Addr::LOCALHOST, port).into(), task: None }
    }

    pub(super) async fn tunnel(host: &Host, container: &str, port: u16) -> Result<Self, Finding> {
        let failed = |error: io::Error| {
            Finding::error("tunnel-failed", format!("cannot open a local port for the host's port {port}"))
                .host(host.name())
                .caused_by(&error)
                .remedy("keelson needs a loopback interface and free file descriptors (`ulimit -n`) where it runs.")
        };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(failed)?;
        let address = listener.local_addr().map_err(failed)?;
        let far_end = Arc::new(FarEnd { host: host.clone(), container: container.into(), port });
        Ok(Self { address, task: Some(tokio::spawn(accept(listener, far_end)).abort_handle()) })
    }
}

impl Drop for Forward {
    fn drop(&mut self) {
        if let Some(task) = &self.task {
            task.abort();
        }
    }
}

async fn accept(listener: TcpListener, far_end: Arc<FarEnd>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((near, _)) = listener.accept().await else {
            // Out of descriptors: some will be closed soon.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        let far_end = far_end.clone();
        connections.spawn(async move {
            if let Err(error) = far_end.relay(near).await {
                tracing::debug!(host = far_end.host.name(), port = far_end.port, %error, "tunnel closed");
            }
        });
    }
}

struct FarEnd {
    host: Host,
    container: String,
    port: u16,
}

impl FarEnd {
    async fn relay(&self, mut near: TcpStream) -> io::Result<()> {
        near.set_nodelay(true)?;
        let forwarded = match self.host.link() {
            Some(link) => link.port_stream(self.port).await?,
            None => None,
        };
        let mut far = match forwarded {
            Some(stream) => stream,
            None => self.dial_from_probe().await?,
        };
        tokio::io::copy_bidirectional_with_sizes(&mut near, &mut far, BUFFER, BUFFER).await.map(drop)
    }

    async fn dial_from_probe(&self) -> io::Result<Stream> {
        let command = ExecConfig {
            cmd: Some(vec![
                "/usr/local/bin/keelson".into(),
                "node".into(),
                "dial".into(),
                self.port.to_string(),
            ]),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let docker = self.host.docker();
        let exec = docker.create_exec(&self.container, command).await.map_err(io::Error::other)?;
        match docker.start_exec(&exec.id, None).await.map_err(io::Error::other)? {
            StartExecResults::Attached { output, input } => {
                Ok(Box::new(tokio::io::join(stdout_of(output, Arc::default()), input)))
            }
            StartExecResults::Detached => Err(io::Error::other("Docker did not attach")),
        }
    }
}
