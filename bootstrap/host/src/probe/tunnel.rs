//! A stream to a port of a host: through sshd where it forwards, else through the probe's container.

use std::io;
use std::net::SocketAddrV4;
use std::sync::{Arc, Mutex};

use bollard::Docker;
use bollard::exec::StartExecResults;
use bollard::models::ExecConfig;

use crate::attached::stdout_of;
use crate::ssh::Link;
use crate::transport::Stream;

pub(super) struct Tunnel {
    pub link: Option<Arc<Link>>,
    /// Over `link`, if there is one.
    pub docker: Docker,
    pub container: String,
    pub to: SocketAddrV4,
    /// Where the relay in the container says why it gave up.
    pub stderr: Arc<Mutex<String>>,
}

impl Tunnel {
    pub async fn open(&self) -> io::Result<Stream> {
        let forwarded = match &self.link {
            Some(link) => link.port_stream(self.to).await?,
            None => None,
        };
        match forwarded {
            Some(stream) => Ok(stream),
            None => self.dial_from_probe().await,
        }
    }

    async fn dial_from_probe(&self) -> io::Result<Stream> {
        let command = ExecConfig {
            cmd: Some(vec!["/usr/local/bin/keelson-seed".into(), "dial".into(), self.to.to_string()]),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            ..Default::default()
        };
        let exec = self.docker.create_exec(&self.container, command).await.map_err(io::Error::other)?;
        match self.docker.start_exec(&exec.id, None).await.map_err(io::Error::other)? {
            StartExecResults::Attached { output, input } => {
                Ok(Box::new(tokio::io::join(stdout_of(output, self.stderr.clone()), input)))
            }
            StartExecResults::Detached => Err(io::Error::other("Docker did not attach")),
        }
    }
}
