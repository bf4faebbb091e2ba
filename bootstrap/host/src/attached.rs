//! Short-lived containers that are talked to over their standard input and output.

use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use bollard::container::LogOutput;
use bollard::errors::Error;
use bollard::models::{ContainerCreateBody, HostConfig, HostConfigCgroupnsModeEnum, HostConfigLogConfig};
use bollard::query_parameters::{
    AttachContainerOptions, CreateContainerOptions, ListContainersOptions, RemoveContainerOptions,
};
use futures::{Stream, StreamExt, future};
use keelson_core::Finding;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::io::StreamReader;

use crate::{Host, locked};

/// On every container that lasts only as long as a run's connection. Its value is the purpose.
pub const SHORT_LIVED_LABEL: &str = "io.keelson.short-lived";
/// Enough for a panic or a loader's complaint.
const STDERR_KEPT: usize = 4096;
/// A container that was created this long ago and never started belongs to a run that was killed.
const ABANDONED_SECONDS: i64 = 60;

/// `keelson-seed` running on a host. Its input closes when this is dropped, and Docker removes it when it exits.
pub struct Attached {
    pub container: String,
    pub input: Pin<Box<dyn AsyncWrite + Send>>,
    pub output: Pin<Box<dyn AsyncRead + Send>>,
    /// The start of its standard error, as far as `output` has been read.
    pub stderr: Arc<Mutex<String>>,
}

impl Host {
    /// Runs `image`'s entry point with `args`, privileged and in the host's namespaces, as
    /// `keelson-<purpose>-<random>`.
    pub async fn run_attached(&self, image: &str, purpose: &str, args: &[&str]) -> Result<Attached, Finding> {
        let mut started = self.start_attached(image, purpose, args).await;
        if started.as_ref().is_err_and(is_capability_refusal) {
            self.note_privileged_refused();
            started = self.start_attached(image, purpose, args).await;
        }
        started.map_err(|error| self.error(&format!("start the {purpose} container"), &error))
    }

    async fn start_attached(&self, image: &str, purpose: &str, args: &[&str]) -> Result<Attached, Error> {
        let docker = self.docker();
        let container = format!("keelson-{purpose}-{:08x}", fastrand::u32(..));
        let host_config = self.privileged(HostConfig {
            auto_remove: Some(true),
            network_mode: Some("host".into()),
            pid_mode: Some("host".into()),
            uts_mode: Some("host".into()),
            ipc_mode: Some("host".into()),
            cgroupns_mode: Some(HostConfigCgroupnsModeEnum::HOST),
            security_opt: Some(vec!["label=disable".into()]),
            // Keys pass through its output, which must not reach a log.
            log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
            ..Default::default()
        });
        let body = ContainerCreateBody {
            image: Some(image.into()),
            cmd: Some(args.iter().map(|arg| (*arg).to_owned()).collect()),
            labels: Some(HashMap::from([(SHORT_LIVED_LABEL.into(), purpose.into())])),
            open_stdin: Some(true),
            stdin_once: Some(true),
            attach_stdin: Some(true),
            attach_stdout: Some(true),
            attach_stderr: Some(true),
            host_config: Some(host_config),
            ..Default::default()
        };
        let name = CreateContainerOptions { name: Some(container.clone()), ..Default::default() };
        docker.create_container(Some(name), body).await?;
        let all = AttachContainerOptions {
            stream: true,
            stdin: true,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        let started = async {
            let streams = docker.attach_container(&container, Some(all)).await?;
            docker.start_container(&container, None).await.map(|()| streams)
        };
        match started.await {
            Ok(streams) => {
                let stderr = Arc::default();
                let output = stdout_of(streams.output, Arc::clone(&stderr));
                Ok(Attached { container, input: streams.input, output, stderr })
            }
            Err(error) => {
                self.discard(&container).await;
                Err(error)
            }
        }
    }

    /// Best effort: Docker may be removing it already.
    pub(crate) async fn discard(&self, container: &str) {
        let force = RemoveContainerOptions { force: true, ..Default::default() };
        if let Err(error) = self.docker().remove_container(container, Some(force)).await {
            tracing::debug!(host = self.name(), container, %error, "not removed");
        }
    }

    /// Docker's auto-removal only acts on containers that have run. A young one may be another command's.
    pub(crate) async fn discard_abandoned(&self) {
        let filters = HashMap::from([
            ("label".to_owned(), vec![SHORT_LIVED_LABEL.to_owned()]),
            ("status".to_owned(), vec!["created".to_owned()]),
        ]);
        let options = ListContainersOptions { all: true, filters: Some(filters), ..Default::default() };
        let now = jiff::Timestamp::now().as_second() + self.engine().clock_offset.as_secs();
        for container in self.docker().list_containers(Some(options)).await.unwrap_or_default() {
            if let (Some(id), Some(created)) = (container.id, container.created)
                && now - created > ABANDONED_SECONDS
            {
                self.discard(&id).await;
            }
        }
    }
}

/// runc says "apply caps: operation not permitted", or "unable to apply caps: …".
fn is_capability_refusal(error: &Error) -> bool {
    matches!(error, Error::DockerResponseServerError { message, .. } if message.contains("apply caps"))
}

pub(crate) fn stdout_of(
    frames: impl Stream<Item = Result<LogOutput, Error>> + Send + 'static,
    stderr: Arc<Mutex<String>>,
) -> Pin<Box<dyn AsyncRead + Send>> {
    Box::pin(StreamReader::new(frames.filter_map(move |frame| {
        future::ready(match frame {
            Ok(LogOutput::StdOut { message }) => Some(Ok(message)),
            Ok(other) => {
                let mut kept = locked(&stderr);
                if kept.len() < STDERR_KEPT {
                    kept.push_str(&other.to_string());
                }
                None
            }
            Err(error) => Some(Err(io::Error::other(error))),
        })
    })))
}
