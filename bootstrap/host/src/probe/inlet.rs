//! A stream of its own into the probe, for images. Docker's attach stream would copy each byte four more times.

use std::io;
use std::net::Ipv4Addr;
use std::net::SocketAddrV4;

use keelson_core::{Code, Finding};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

use super::Probe;
use super::protocol::{Opened, Request};
use super::tunnel::Tunnel;
use crate::locked;
use crate::transport::Stream;

pub struct Inlet {
    pub input: Box<dyn AsyncWrite + Send + Unpin>,
    pub output: Box<dyn AsyncRead + Send + Unpin>,
    /// An SSH channel does not keep its connection open.
    tunnel: Option<Tunnel>,
    probe: Probe,
}

impl Inlet {
    /// Why the stream broke, if the cause is the probe's end or the way to it.
    pub async fn diagnose(&self) -> Option<Finding> {
        let asked =
            self.probe.ask::<bool>("send images".into(), Request::Exists { path: "/proc".into() }, &[]);
        if let Err(finding) = asked.await {
            return Some(finding);
        }
        let said = locked(&self.tunnel.as_ref()?.stderr).clone();
        (!said.is_empty()).then(|| self.probe.no_way_in().evidence(said.trim()))
    }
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
                let to = SocketAddrV4::new(Ipv4Addr::LOCALHOST, port);
                Some(Tunnel { link, docker, container: container.clone(), to, stderr: Default::default() })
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
        let (output, input) =
            entering.await.map_err(|error: io::Error| self.no_way_in().caused_by(&error))?;
        Ok(Inlet { input: Box::new(input), output: Box::new(output), tunnel, probe: self.clone() })
    }

    fn no_way_in(&self) -> Finding {
        Finding::error(Code::TunnelFailed, "cannot reach the probe's port for images on 127.0.0.1")
            .host(self.connection.name())
            .remedy(
                "See whether the host's Docker restarted, and that its firewall accepts all traffic on `lo`.",
            )
    }
}
