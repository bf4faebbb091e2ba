//! A stream of its own into the probe, for images. Docker's attach stream would copy each byte four more times.

use std::io;
use std::net::Ipv4Addr;

use keelson_core::Finding;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Probe;
use super::protocol::{Opened, Request};
use super::tunnel::Tunnel;
use crate::transport::Stream;

pub struct Inlet {
    pub input: Box<dyn AsyncWrite + Send + Unpin>,
    pub output: Box<dyn AsyncRead + Send + Unpin>,
    /// An SSH channel does not keep its connection open.
    _tunnel: Option<Tunnel>,
}

impl Probe {
    /// Starts a receiver for the store under `data_dir` and the Docker on `docker_socket`, and connects to it.
    pub async fn receive_images(&self, data_dir: &str, docker_socket: &str) -> Result<Inlet, Finding> {
        let request =
            Request::ReceiveImages { data_dir: data_dir.into(), docker_socket: docker_socket.into() };
        let Opened { port, pass } = self.ask("listen for images".into(), request, &[]).await?;
        let tunnel = match self.beyond_loopback() {
            Some((host, container)) => {
                let (link, docker) = host.bulk().await?;
                Some(Tunnel { link, docker, container: container.clone(), port })
            }
            None => None,
        };
        let entering = async {
            let mut stream: Stream = match &tunnel {
                Some(tunnel) => tunnel.open().await?,
                None => {
                    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
                    stream.set_nodelay(true)?;
                    Box::new(stream)
                }
            };
            stream.write_all(&pass).await?;
            Ok(tokio::io::split(stream))
        };
        let (output, input) = entering.await.map_err(|error: io::Error| {
            Finding::error(
                "tunnel-failed",
                format!("cannot reach the receiver of images on 127.0.0.1:{port}"),
            )
            .host(self.connection.name())
            .caused_by(&error)
            .remedy(
                "See whether the host's Docker restarted, and that its firewall accepts all traffic on `lo`.",
            )
        })?;
        Ok(Inlet { input: Box::new(input), output: Box::new(output), _tunnel: tunnel })
    }
}
