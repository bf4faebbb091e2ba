//! Docker's HTTP API over a Unix socket or SSH channels. No proxy variable is looked at.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bollard::{API_DEFAULT_VERSION, BollardRequest, Docker};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::UnixStream;

use crate::ssh::Link;

/// Until the reply's headers. Stopping a container or a slow disk can take this long.
pub(crate) const REQUEST_SECONDS: u64 = 120;
/// A year: in effect none, but safe to add to a clock.
pub(crate) const NO_TIMEOUT: u64 = 365 * 86_400;
/// Idle connections count against sshd's `MaxSessions` when each is a `dial-stdio` process.
const IDLE_CONNECTIONS: usize = 4;

pub(crate) trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}
pub(crate) type Stream = Box<dyn Duplex>;

#[derive(Clone)]
pub(crate) enum Transport {
    Socket(String),
    Ssh(Arc<Link>),
}

impl Transport {
    async fn open(self) -> io::Result<Io> {
        let stream: Stream = match self {
            Transport::Socket(path) => Box::new(UnixStream::connect(path).await?),
            Transport::Ssh(link) => link.docker_stream().await?,
        };
        Ok(Io(TokioIo::new(stream)))
    }

    pub(crate) fn docker(&self, timeout_seconds: u64) -> Result<Docker, bollard::errors::Error> {
        let transport = self.clone();
        let connector = tower::service_fn(move |_: http::Uri| Box::pin(transport.clone().open()));
        let client =
            Client::builder(TokioExecutor::new()).pool_max_idle_per_host(IDLE_CONNECTIONS).build(connector);
        let send = move |request: BollardRequest| {
            let reply = client.request(request);
            async move { reply.await.map_err(bollard::errors::Error::from) }
        };
        Docker::connect_with_custom_transport(
            send,
            Some("http://docker"),
            timeout_seconds,
            API_DEFAULT_VERSION,
        )
    }
}

struct Io(TokioIo<Stream>);

impl Connection for Io {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl hyper::rt::Read for Io {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: hyper::rt::ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl hyper::rt::Write for Io {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(context)
    }
}
