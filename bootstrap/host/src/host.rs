//! A connected host.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bollard::Docker;
use bollard::errors::Error;
use bollard::models::{HostConfig, SystemVersion};
use jiff::Timestamp;
use keelson_core::{Code, Finding, cause_chain, units};
use tokio::net::UnixStream;
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use crate::engine::{Engine, supported_api, with_negotiated_api};
use crate::ssh::Link;
use crate::transport::{NO_TIMEOUT, REQUEST_SECONDS, Transport};

/// A healthy engine describes itself in milliseconds; one that is starting or wedged accepts and says nothing.
const FIRST_ANSWER: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Host(Arc<Inner>);

struct Inner {
    name: String,
    transport: Transport,
    docker: Docker,
    version: SystemVersion,
    engine: Engine,
    refuses_privileged: AtomicBool,
}

impl Host {
    /// The engine behind a socket of this machine, named as the engine names its host.
    pub async fn local(socket: &str) -> Result<Self, Finding> {
        Self::on_socket(None, socket).await
    }

    pub(crate) async fn on_socket(name: Option<&str>, socket: &str) -> Result<Self, Finding> {
        let opened = match UnixStream::connect(socket).await {
            Ok(_) => Self::open(name, Transport::Socket(socket.to_owned())).await,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                Err(no_permission(None, socket).caused_by(&error))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Err(socket_missing(socket)),
            Err(error) => Err(stopped(socket).caused_by(&error)),
        };
        opened.map_err(|finding| finding.host(name.unwrap_or("this host")))
    }

    pub(crate) async fn open(name: Option<&str>, transport: Transport) -> Result<Self, Finding> {
        let failed = |error: Error| docker_error("ask Docker for its version", &error);
        let docker = transport.docker(REQUEST_SECONDS).map_err(failed)?;
        let silent = |_: Elapsed| unresponsive("ask Docker for its version", FIRST_ANSWER);
        let version = timeout(FIRST_ANSWER, docker.version()).await.map_err(silent)?.map_err(failed)?;
        supported_api(&version)?;
        let docker = with_negotiated_api(docker, &version);
        let asked = Timestamp::now();
        let info = timeout(FIRST_ANSWER, docker.info()).await.map_err(silent)?.map_err(failed)?;
        let answered = Timestamp::now();
        let engine = Engine::from_replies(&version, &info, asked, answered)?;
        let name = name.map(str::to_owned).or(info.name).unwrap_or_else(|| "localhost".into());
        Ok(Self(Arc::new(Inner {
            name,
            transport,
            docker,
            version,
            engine,
            refuses_privileged: false.into(),
        })))
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn is_local(&self) -> bool {
        self.link().is_none()
    }

    pub fn docker(&self) -> &Docker {
        &self.0.docker
    }

    pub fn engine(&self) -> &Engine {
        &self.0.engine
    }

    /// A client for an upload that comes before all other work on the host. Behind a bastion it has a connection of
    /// its own, since there it would hold up the other hosts.
    pub async fn docker_for_first_upload(&self) -> Result<Docker, Finding> {
        match self.link().is_some_and(|link| link.has_bastion()) {
            true => Ok(self.bulk().await?.1),
            false => Ok(self.docker().clone()),
        }
    }

    /// A link of its own, and a client with no timeout over it: one slow SSH channel holds up all beside it.
    pub(crate) async fn bulk(&self) -> Result<(Option<Arc<Link>>, Docker), Finding> {
        let link = match self.link() {
            Some(link) => Some(link.another().await.map_err(|finding| finding.host(self.name()))?),
            None => None,
        };
        let transport = link.clone().map_or_else(|| self.0.transport.clone(), Transport::Ssh);
        let docker = transport.docker(NO_TIMEOUT).map_err(|error| self.error("connect to Docker", &error))?;
        Ok((link, with_negotiated_api(docker, &self.0.version)))
    }

    /// `doing` completes "cannot …".
    pub fn error(&self, doing: &str, error: &Error) -> Finding {
        let refused = matches!(error, Error::DockerResponseServerError { .. });
        let finding = if !refused && self.is_disconnected() {
            connection_lost(doing).caused_by(error)
        } else {
            docker_error(doing, error)
        };
        finding.host(self.name())
    }

    /// Whether this engine has refused `--privileged`, as Docker 20.10 does on a host that lacks
    /// `CAP_SYS_RESOURCE`. Known once a probe has started.
    pub fn refuses_privileged(&self) -> bool {
        self.0.refuses_privileged.load(Ordering::Relaxed)
    }

    /// `config`, made privileged in the way that this engine accepts.
    pub fn privileged(&self, mut config: HostConfig) -> HostConfig {
        config.userns_mode = Some("host".into());
        config.privileged = Some(!self.refuses_privileged());
        if self.refuses_privileged() {
            config.cap_add = Some(vec!["ALL".into()]);
            config.cap_drop = Some(vec!["SYS_RESOURCE".into()]);
            config.device_cgroup_rules = Some(vec!["a *:* rwm".into()]);
            config.masked_paths = Some(Vec::new());
            config.readonly_paths = Some(Vec::new());
            let unconfined = ["seccomp=unconfined".into(), "apparmor=unconfined".into()];
            config.security_opt.get_or_insert_default().extend(unconfined);
        }
        config
    }

    pub(crate) fn note_privileged_refused(&self) {
        self.0.refuses_privileged.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_disconnected(&self) -> bool {
        self.link().is_some_and(|link| link.is_closed())
    }

    pub(crate) fn link(&self) -> Option<&Arc<Link>> {
        match &self.0.transport {
            Transport::Ssh(link) => Some(link),
            Transport::Socket(_) => None,
        }
    }
}

impl std::fmt::Debug for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Host").field(&self.name()).finish()
    }
}

fn docker_error(doing: &str, error: &Error) -> Finding {
    let evidence = cause_chain(error);
    match error {
        _ if evidence.to_lowercase().contains("no space left on device") => disk_full(doing).evidence(evidence),
        Error::RequestTimeoutError => unresponsive(doing, Duration::from_secs(REQUEST_SECONDS)),
        Error::HyperLegacyError { .. } | Error::HyperResponseError { .. } | Error::IOError { .. } => {
            Finding::error(Code::DockerConnectionLost, format!("cannot {doing}: Docker closed the connection"))
                .evidence(evidence)
                .remedy("See whether Docker stopped or restarted (`journalctl -u docker`), then run the command again.")
        }
        _ => Finding::error(Code::DockerFailed, format!("cannot {doing}"))
            .evidence(evidence)
            .remedy("Mend what Docker names, then run the command again."),
    }
}

fn unresponsive(doing: &str, waited: Duration) -> Finding {
    Finding::error(Code::DockerUnresponsive, format!("cannot {doing}: Docker does not answer"))
        .evidence(format!("it accepted the request and was silent for {}", units::duration(waited)))
        .remedy(
            "Docker is still starting, or is stuck on its disk. See `journalctl -u docker`, or restart it.",
        )
}

pub(crate) fn disk_full(doing: &str) -> Finding {
    Finding::error(Code::DiskFull, format!("cannot {doing}: the disk is full"))
        .remedy("Free space on the host (`df -h`, `docker system df`), then run the command again.")
}

pub(crate) fn connection_lost(doing: &str) -> Finding {
    Finding::error(Code::SshConnectionLost, format!("cannot {doing}: the SSH connection was lost"))
        .remedy("See whether the host restarted or left the network, then run the command again.")
}

/// `login` is `None` for the user who runs keelson.
pub(crate) fn no_permission(login: Option<&str>, socket: &str) -> Finding {
    let who = login.map_or("this user".to_owned(), |login| format!("the user {login}"));
    let user = login.map_or("\"$USER\"".to_owned(), |login| keelson_core::shell::quote(login).to_string());
    Finding::error(Code::DockerPermission, format!("{who} may not use Docker's socket {socket}"))
        .remedy(format!("Add the user to the docker group on that host: `sudo usermod -aG docker {user}`."))
}

pub(crate) fn stopped(socket: &str) -> Finding {
    Finding::error(Code::DockerStopped, format!("Docker is not running on {socket}"))
        .remedy("Start it (`sudo systemctl enable --now docker`), or set the node's `docker_socket`.")
}

pub(crate) fn socket_missing(socket: &str) -> Finding {
    Finding::error(Code::DockerSocketMissing, format!("Docker's socket {socket} is not here"))
        .evidence(format!("{socket}: no such file"))
        .remedy(format!(
            "In a container, add `-v {socket}:{socket}` to `docker run`. Otherwise start Docker."
        ))
}
