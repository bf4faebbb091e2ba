//! Servers that live for one command. etcd listens only on sockets in a private directory.

use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use keelson_core::{Events, Finding, Pace, Progress, Wait};
use keelson_etcd::{Connection, Member};
use keelson_format::scratch_failed;
use tempfile::TempDir;
use tokio::process::{Child, Command};

use super::{Membership, program};

/// etcd takes a socket's name in the form of a host and a port, and makes it in its working directory.
const CLIENT_SOCKET: &str = "localhost:1";
const PEER_URL: &str = "unix://localhost:2";
const ABSENT_PEER_URL: &str = "unix://localhost:3";

/// A place to unpack into, under `TMPDIR`. It goes when dropped.
pub fn private_directory() -> Result<TempDir, Finding> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("keelson-").permissions(PermissionsExt::from_mode(0o700));
    builder.tempdir().map_err(|error| scratch_failed(&error))
}

/// Killed when dropped.
pub(super) struct Server {
    name: &'static str,
    child: Mutex<Child>,
    log: PathBuf,
}

impl Server {
    pub fn start(name: &'static str, mut command: Command, directory: &Path) -> Result<Self, Finding> {
        let log = directory.join(format!("{name}.log"));
        let spawn = File::create(&log)
            .and_then(|file| command.current_dir(directory).stdout(file.try_clone()?).stderr(file).spawn());
        Ok(Self {
            name,
            child: spawn.map_err(|error| program::failed(name, &error.to_string()))?.into(),
            log,
        })
    }

    /// Tries until it works, or the server has exited.
    pub async fn until<T, F>(
        &self,
        attempt: impl Fn() -> F,
        floor: Duration,
        events: &Events,
    ) -> Result<T, Finding>
    where
        F: Future<Output = Result<T, String>>,
    {
        let look = || async {
            match attempt().await {
                Ok(value) => Progress::Done(value),
                Err(_) if self.has_exited() => Progress::Failed(program::failed(
                    self.name,
                    &std::fs::read_to_string(&self.log).unwrap_or_default(),
                )),
                Err(why) => Progress::Pending(why),
            }
        };
        Wait::new(format!("a scratch {}", self.name), &Pace::default(), events).floor(floor).until(look).await
    }

    /// Returns once it has let go of its files.
    pub async fn stop(self) -> Result<(), Finding> {
        if self.has_exited() {
            return Ok(());
        }
        let mut child = self.child.into_inner().unwrap_or_else(PoisonError::into_inner);
        child.kill().await.map_err(|error| program::failed(self.name, &error.to_string()))
    }

    fn has_exited(&self) -> bool {
        !matches!(self.child.lock().unwrap_or_else(PoisonError::into_inner).try_wait(), Ok(None))
    }
}

pub(crate) struct Etcd {
    pub member: Member,
    _server: Server,
}

impl Etcd {
    pub fn membership() -> Membership {
        Membership {
            name: "scratch".into(),
            initial_advertise_peer_urls: PEER_URL.into(),
            initial_cluster: format!("scratch={PEER_URL}"),
            initial_cluster_token: "scratch".into(),
        }
    }

    /// With one more member, which never starts.
    pub fn membership_without_quorum() -> Membership {
        Membership {
            initial_cluster: format!("scratch={PEER_URL},absent={ABSENT_PEER_URL}"),
            ..Self::membership()
        }
    }

    pub fn command(data_dir: &Path, size: u64) -> Result<Command, Finding> {
        let mut command = program::command("etcd")?;
        command.arg("--data-dir").arg(data_dir).arg("--name=scratch");
        command.args(
            ["listen-client-urls", "advertise-client-urls"]
                .map(|flag| format!("--{flag}=unix://{CLIENT_SOCKET}")),
        );
        command.args(
            ["listen-peer-urls", "initial-advertise-peer-urls"].map(|flag| format!("--{flag}={PEER_URL}")),
        );
        command.arg(format!("--initial-cluster=scratch={PEER_URL}"));
        command.arg(format!("--quota-backend-bytes={}", size + (2 << 30)));
        command.args(["--max-request-bytes=33554432", "--enable-grpc-gateway=false"]);
        // A lone member has nobody to lose an election to.
        command.args(["--heartbeat-interval=10", "--election-timeout=100"]);
        Ok(command)
    }

    /// `size` is the database's, which etcd reads whole before it serves.
    pub async fn start(
        directory: &Path,
        data_dir: &Path,
        size: u64,
        events: &Events,
    ) -> Result<Self, Finding> {
        let server = Server::start("etcd", Self::command(data_dir, size)?, directory)?;
        let endpoint = format!("unix://{}", directory.join(CLIENT_SOCKET).display());
        let member = Member::connect(&endpoint, &Connection::default()).await?;
        let serves = || async { member.revision().await.map_err(|error| error.to_string()) };
        server.until(serves, Duration::from_secs(size >> 20), events).await?;
        Ok(Self { member: member.with_timeout(Duration::from_secs(120)), _server: server })
    }
}
