//! Streams to one host's Docker socket and loopback ports, by whatever its sshd allows.

use std::io;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use keelson_core::shell::quote;
use keelson_core::{Code, Finding};
use russh::client::Msg;
use russh::{Channel, ChannelMsg, ChannelOpenFailure};
use tokio::time::timeout;

use super::client::{Connection, Sharing};
use super::{Client, Hop, Route};
use crate::host::{no_permission, stopped};
use crate::transport::Stream;

/// For a login shell and the docker command to start.
const TRIAL: Duration = Duration::from_secs(15);
const NO_SOCKET: u32 = 71;
const NOT_WRITABLE: u32 = 72;

pub(crate) struct Link {
    client: Arc<Client>,
    route: Route,
    socket: String,
    first: Connection,
    /// False where sshd forbids forwarding, and each stream is a `docker system dial-stdio`.
    forwards: bool,
    /// sshd runs `MaxSessions` commands on a connection, 10 by default. More go here.
    overflow: tokio::sync::Mutex<Vec<Connection>>,
}

impl Link {
    pub(crate) async fn open(client: Arc<Client>, route: Route, socket: &str) -> Result<Arc<Self>, Finding> {
        let first = client.connect(&route, Sharing::SharedBastion).await?;
        // sshd gives the same answer for a ban, a socket's mode and a stopped daemon. A command tells them apart.
        let forwards = match first.session.channel_open_direct_streamlocal(socket).await {
            Ok(channel) => channel.close().await.is_ok(),
            Err(_) => false,
        };
        if !forwards {
            let mut trial = Trial::default();
            match timeout(TRIAL, trial.run(&first, socket)).await {
                Ok(Ok(())) => {}
                Ok(Err(error)) => trial.stderr.push_str(&error.to_string()),
                Err(_) => trial.stderr.push_str("the command gave no answer"),
            }
            trial.judge(&route.end, socket)?;
        }
        Ok(Arc::new(Self {
            client,
            route,
            socket: socket.into(),
            first,
            forwards,
            overflow: Default::default(),
        }))
    }

    /// The same host, over connections that nothing else uses.
    pub(crate) async fn another(&self) -> Result<Arc<Self>, Finding> {
        Ok(Arc::new(Self {
            client: self.client.clone(),
            route: self.route.clone(),
            socket: self.socket.clone(),
            first: self.client.connect(&self.route, Sharing::OwnBastion).await?,
            forwards: self.forwards,
            overflow: Default::default(),
        }))
    }

    pub(crate) fn has_bastion(&self) -> bool {
        self.route.has_jumps()
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.first.session.is_closed()
    }

    pub(crate) async fn docker_stream(&self) -> io::Result<Stream> {
        let channel = if self.forwards {
            self.first
                .session
                .channel_open_direct_streamlocal(&self.socket)
                .await
                .map_err(io::Error::other)?
        } else {
            let channel = self.command_channel().await?;
            channel.exec(false, dial_command(&self.socket)).await.map_err(io::Error::other)?;
            channel
        };
        Ok(Box::new(channel.into_stream()))
    }

    async fn command_channel(&self) -> io::Result<Channel<Msg>> {
        match self.first.session.channel_open_session().await {
            Err(russh::Error::ChannelOpenFailure(_)) => {}
            opened => return opened.map_err(io::Error::other),
        }
        let mut overflow = self.overflow.lock().await;
        for connection in overflow.iter() {
            if let Ok(channel) = connection.session.channel_open_session().await {
                return Ok(channel);
            }
        }
        let connecting = Box::pin(self.client.connect(&self.route, Sharing::SharedBastion));
        let connection = connecting.await.map_err(io::Error::other)?;
        let channel = connection.session.channel_open_session().await.map_err(io::Error::other)?;
        overflow.push(connection);
        Ok(channel)
    }

    /// A stream to `127.0.0.1:port` on the host. `None` if sshd forbids it.
    pub(crate) async fn port_stream(&self, to: SocketAddrV4) -> io::Result<Option<Stream>> {
        match self
            .first
            .session
            .channel_open_direct_tcpip(to.ip().to_string(), to.port().into(), "127.0.0.1", 0)
            .await
        {
            Ok(channel) => Ok(Some(Box::new(channel.into_stream()))),
            Err(russh::Error::ChannelOpenFailure(why))
                if !self.forwards || !matches!(why, ChannelOpenFailure::ConnectFailed) =>
            {
                Ok(None)
            }
            Err(error) => Err(io::Error::other(error)),
        }
    }
}

fn dial_command(socket: &str) -> String {
    format!("docker -H {} system dial-stdio", quote(&format!("unix://{socket}")))
}

/// What came of one request through `dial-stdio`.
#[derive(Default)]
struct Trial {
    stdout: String,
    stderr: String,
    status: Option<u32>,
}

impl Trial {
    async fn run(&mut self, connection: &Connection, socket: &str) -> Result<(), russh::Error> {
        let (path, dial) = (quote(socket), dial_command(socket));
        let mut channel = connection.session.channel_open_session().await?;
        let command =
            format!("test -e {path} || exit {NO_SOCKET}; test -w {path} || exit {NOT_WRITABLE}; {dial}");
        channel.exec(true, command).await?;
        // A command that has failed already takes no input; what it said is still to be read.
        channel.data(&b"GET /_ping HTTP/1.0\r\n\r\n"[..]).await.ok();
        while let Some(message) = channel.wait().await {
            match message {
                ChannelMsg::Data { data } => self.stdout.push_str(&String::from_utf8_lossy(&data)),
                ChannelMsg::ExtendedData { data, .. } => {
                    self.stderr.push_str(&String::from_utf8_lossy(&data))
                }
                ChannelMsg::ExitStatus { exit_status } => self.status = Some(exit_status),
                ChannelMsg::Failure => return Err(russh::Error::RequestDenied),
                _ => {}
            }
            if self.stdout.contains("HTTP/1.") || self.stdout.len() + self.stderr.len() > 4096 {
                break;
            }
        }
        channel.close().await.ok();
        Ok(())
    }

    fn judge(&self, hop: &Hop, socket: &str) -> Result<(), Finding> {
        if self.stdout.starts_with("HTTP/1.") {
            return Ok(());
        }
        let user = hop.login.user.as_deref().unwrap_or_default();
        let said = format!("{}\n{}", self.stdout.trim(), self.stderr.trim()).trim().to_owned();
        let says = |text: &str| said.to_lowercase().contains(text);
        Err(match self.status {
            Some(NO_SOCKET) => stopped(socket).evidence(format!("SSH works; {socket} does not exist")),
            Some(NOT_WRITABLE) => {
                no_permission(Some(user), socket).evidence(format!("SSH works; {socket} is not writable for {user}"))
            }
            _ if says("connect: permission denied") => no_permission(Some(user), socket).evidence(said),
            _ if says("connection refused") || says("is the docker daemon running") => {
                stopped(socket).evidence(said)
            }
            _ => Finding::error(Code::SshDockerForbidden, format!("SSH to {hop} works, but does not lead to Docker"))
                .evidence(format!("sshd does not forward to {socket}, and `docker system dial-stdio` gave: {said}"))
                .remedy(
                    "Check that Docker runs. Then set `AllowStreamLocalForwarding yes` and `AllowTcpForwarding local` \
                     in sshd_config, or give the user a shell that prints nothing and has `docker` in its PATH.",
                ),
        })
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_socket_path_stays_one_word() {
        assert_eq!(super::dial_command("/a b/it's"), r"docker -H 'unix:///a b/it'\''s' system dial-stdio");
    }
}
