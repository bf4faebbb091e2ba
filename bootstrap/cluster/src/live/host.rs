//! One real host: its Docker engine, and the probe that runs there.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bollard::errors::Error;
use bollard::models::ContainerUpdateBody;
use bollard::query_parameters::{
    CreateContainerOptions, ListContainersOptions, LogsOptions, RemoveContainerOptions,
    RenameContainerOptions, StopContainerOptions,
};
use futures::StreamExt;
use keelson_core::node::{API_PORT, Handover};
use keelson_core::{Code, Finding, cause_chain};
use keelson_etcd::{Connection, Member, Tls};
use keelson_host::protocol::{Outcome, Target};
use keelson_host::{Engine, Entry, Facts, Forward, Lock, Probe};
use keelson_spec::Account;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use serde::Deserialize;
use tokio::io::AsyncReadExt;
use tokio::sync::OnceCell;

use super::api::LiveApi;
use super::docker::{self, REMOVAL, has_status};
use crate::hosts::{CLEANER, ContainerStatus, Host, Listed, NewContainer};

const ETCD_PORT: u16 = 2379;
const HANDSHAKE: Duration = Duration::from_secs(10);
const REBOOT_REPORT: Duration = Duration::from_secs(2);
const REMOVAL_POLL: Duration = Duration::from_millis(50);

pub struct LiveHost {
    pub connection: keelson_host::Host,
    pub probe: Probe,
    /// The image that its probe runs.
    seed: String,
    pub(super) alias: Option<Alias>,
    to_etcd: OnceCell<Forward>,
    to_api: OnceCell<Forward>,
}

/// A node's address that only `~/.ssh/config` may know.
pub(super) struct Alias {
    pub name: String,
    pub host_name: String,
}

#[derive(Deserialize)]
struct CleanerReport {
    #[serde(default)]
    findings: Vec<CleanerFinding>,
}

#[derive(Deserialize)]
struct CleanerFinding {
    message: String,
    #[serde(default)]
    evidence: String,
}

impl LiveHost {
    pub(super) async fn open(connection: keelson_host::Host, seed: String) -> Result<Self, Finding> {
        let probe = Probe::start(&connection, &seed).await?;
        Ok(Self { connection, probe, seed, alias: None, to_etcd: OnceCell::new(), to_api: OnceCell::new() })
    }

    /// `failure` gets what the cleaner reports as its evidence.
    async fn run_cleaner(&self, args: &[&str], failure: Finding) -> Result<(), Finding> {
        let mut cleaner = self.connection.run_attached(&self.seed, CLEANER, args).await?;
        let mut output = String::new();
        let read = cleaner.output.read_to_string(&mut output).await;
        // It removes itself; this only keeps a container of ours from outliving the command.
        let _ = self.delete(&cleaner.container).await;
        let problems: Vec<_> =
            match serde_json::from_str::<CleanerReport>(&output).ok().filter(|_| read.is_ok()) {
                Some(report) => {
                    report.findings.iter().map(|it| format!("{}: {}", it.message, it.evidence)).collect()
                }
                None => vec![format!(
                    "the cleaner gave no report: {}",
                    cleaner.stderr.lock().map(|it| it.clone()).unwrap_or_default()
                )],
            };
        if problems.is_empty() {
            Ok(())
        } else {
            Err(failure.host(self.connection.name()).evidence(problems.join("\n")))
        }
    }

    fn failed(&self, doing: &str, name: &str, error: &Error) -> Finding {
        self.connection.error(&format!("{doing} {name}"), error)
    }

    fn unless_absent(&self, doing: &str, name: &str, result: Result<(), Error>) -> Result<(), Finding> {
        match result {
            Err(error) if !has_status(&error, 404) => Err(self.failed(doing, name, &error)),
            _ => Ok(()),
        }
    }
}

impl Host for LiveHost {
    type Etcd = Member;
    type Api = LiveApi;

    fn engine(&self) -> &Engine {
        self.connection.engine()
    }

    fn is_local(&self) -> bool {
        self.connection.is_local()
    }

    async fn facts(&self) -> Result<Facts, Finding> {
        self.probe.facts().await
    }

    async fn lock(&self, holder: &str) -> Result<Lock, Finding> {
        self.probe.lock(holder).await
    }

    async fn close(&self, wait: bool) {
        if wait { self.probe.close_and_wait().await } else { self.probe.close().await }
    }

    async fn read(&self, path: &str) -> Result<Option<Vec<u8>>, Finding> {
        self.probe.read(path).await
    }

    async fn write(&self, path: &str, bytes: &[u8]) -> Result<(), Finding> {
        self.probe.write(path, bytes).await
    }

    async fn write_dir(&self, path: &str, files: &BTreeMap<String, Vec<u8>>) -> Result<(), Finding> {
        self.probe.write_dir(path, files).await
    }

    async fn list(&self, path: &str) -> Result<Vec<Entry>, Finding> {
        self.probe.list(path).await
    }

    async fn exists(&self, path: &str) -> Result<bool, Finding> {
        self.probe.exists(path).await
    }

    async fn make_dir(&self, path: &str) -> Result<(), Finding> {
        self.probe.make_dir(path).await
    }

    async fn rename(&self, from: &str, to: &str) -> Result<(), Finding> {
        self.probe.rename(from, to).await
    }

    async fn remove(&self, path: &str) -> Result<(), Finding> {
        self.probe.remove(path).await
    }

    async fn free_space(&self, path: &str) -> Result<u64, Finding> {
        Ok(self.probe.disk(path).await?.free)
    }

    async fn mean_fsync(&self, path: &str) -> Result<Duration, Finding> {
        Ok(self.probe.fsync_latency(path).await?.mean)
    }

    async fn erase(&self, data_dir: &str, keep: &[&str]) -> Result<(), Finding> {
        let mut args = vec!["clean", "--data-dir", data_dir];
        args.extend(keep.iter().flat_map(|path| ["--keep", path]));
        let finding = Finding::error(Code::HostNotCleaned, "some of keelson's things are still on this host");
        self.run_cleaner(&args, finding.remedy("Stop what holds them, and run the command again.")).await
    }

    async fn hand_over(&self, data_dir: &str, handover: &Handover) -> Result<(), Finding> {
        let order = format!("{data_dir}/handover.json");
        self.write(&order, serde_json::json!(handover).to_string().as_bytes()).await?;
        let finding = Finding::error(
            Code::HandoverFailed,
            match handover {
                Handover::CopyImages { .. } => "the pods' images could not be copied from Docker",
                Handover::FromRke { .. } => "this host could not be cleared of RKE's pods and rules",
                Handover::ToRke { .. } => "this host could not be cleared of keelson's pods and rules",
            },
        );
        let finding = finding.remedy("Mend what the evidence names, and run the command again.");
        self.run_cleaner(&["hand-over", "--data-dir", data_dir, &order], finding).await?;
        self.remove(&order).await
    }

    async fn give_dir(&self, path: &str, owner: Account) -> Result<(), Finding> {
        self.probe.give_dir(path, owner.uid, owner.gid).await
    }

    async fn reboot(&self, after: Duration) -> Result<(), Finding> {
        let args = ["reboot", "--after", &after.as_secs().to_string()];
        let mut program = self.connection.run_attached(&self.seed, "reboot", &args).await?;
        // It reports at once what is in its way. Silence, or a connection that breaks, is as it should be.
        let mut output = String::new();
        let _ = tokio::time::timeout(REBOOT_REPORT, program.output.read_to_string(&mut output)).await;
        let report = serde_json::from_str::<CleanerReport>(&output).ok();
        report.and_then(|it| it.findings.into_iter().next()).map_or(Ok(()), |refusal| {
            Err(Finding::error(Code::RebootFailed, refusal.message)
                .host(self.connection.name())
                .evidence(refusal.evidence)
                .remedy("Mend that, or use `keelson node drain` and reboot the host by hand."))
        })
    }

    async fn take_dir(&self, from: &str, to: &str) -> Result<(), Finding> {
        self.probe.take_dir(from, to).await
    }

    async fn return_dir(&self, from: &str, to: &str) -> Result<(), Finding> {
        self.probe.return_dir(from, to).await
    }

    async fn containers(&self) -> Result<Vec<Listed>, Finding> {
        let all = ListContainersOptions { all: true, ..Default::default() };
        let listed = self.connection.docker().list_containers(Some(all)).await;
        Ok(listed
            .map_err(|error| self.failed("list", "containers", &error))?
            .into_iter()
            .map(docker::listed)
            .collect())
    }

    fn own_container(&self) -> Option<&str> {
        self.probe.container()
    }

    async fn inspect(&self, name: &str) -> Result<Option<ContainerStatus>, Finding> {
        match self.connection.docker().inspect_container(name, None).await {
            Ok(found) => Ok(Some(docker::status(found))),
            Err(error) => self.unless_absent("inspect", name, Err(error)).map(|()| None),
        }
    }

    async fn create(&self, container: &NewContainer<'_>) -> Result<(), Finding> {
        let options = CreateContainerOptions { name: Some(container.name.clone()), ..Default::default() };
        let created = self
            .connection
            .docker()
            .create_container(Some(options), docker::body(&self.connection, container))
            .await;
        created.map(drop).map_err(|error| self.failed("create", &container.name, &error))
    }

    async fn start(&self, name: &str) -> Result<(), Finding> {
        self.connection
            .docker()
            .start_container(name, None)
            .await
            .map_err(|error| self.failed("start", name, &error))
    }

    async fn stop(&self, name: &str, seconds: i32) -> Result<(), Finding> {
        let options = StopContainerOptions { t: Some(seconds), ..Default::default() };
        self.unless_absent("stop", name, self.connection.docker().stop_container(name, Some(options)).await)
    }

    /// Also waits for a removal that is under way: Docker goes on with one that a killed run asked for.
    async fn delete(&self, name: &str) -> Result<(), Finding> {
        let started = Instant::now();
        loop {
            let options = RemoveContainerOptions { force: true, v: true, ..Default::default() };
            match self.connection.docker().remove_container(name, Some(options)).await {
                Err(error) if has_status(&error, 409) && started.elapsed() < REMOVAL => {
                    tokio::time::sleep(REMOVAL_POLL).await
                }
                outcome => return self.unless_absent("remove", name, outcome),
            }
        }
    }

    async fn rename_container(&self, from: &str, to: &str) -> Result<(), Finding> {
        let renamed =
            self.connection.docker().rename_container(from, RenameContainerOptions { name: to.into() }).await;
        renamed.map_err(|error| self.failed("rename", from, &error))
    }

    async fn set_restart(&self, name: &str, always: bool) -> Result<(), Finding> {
        let update = ContainerUpdateBody {
            restart_policy: Some(docker::restart_policy(always)),
            ..Default::default()
        };
        self.unless_absent("update", name, self.connection.docker().update_container(name, update).await)
    }

    async fn log_tail(&self, name: &str, lines: usize) -> String {
        let options =
            LogsOptions { stdout: true, stderr: true, tail: lines.to_string(), ..Default::default() };
        let frames: Vec<_> = self.connection.docker().logs(name, Some(options)).collect().await;
        frames.into_iter().flatten().map(|frame| frame.to_string()).collect()
    }

    async fn resolve(&self, name: &str) -> Result<Vec<Ipv4Addr>, Finding> {
        let addresses = self.probe.resolve(name).await?;
        match self
            .alias
            .as_ref()
            .filter(|alias| alias.name == name && addresses.iter().all(Ipv4Addr::is_loopback))
        {
            Some(alias) => self.probe.resolve(&alias.host_name).await,
            None => Ok(addresses),
        }
    }

    async fn http_get(&self, port: u16, path: &str) -> Result<Result<(u16, String), String>, Finding> {
        self.probe.http_get(port, path).await
    }

    async fn reach(&self, targets: Vec<Target>, limit: Duration) -> Result<Vec<Outcome>, Finding> {
        self.probe.reach(targets, limit).await
    }

    async fn served_serial(&self, port: u16, trusted: &str) -> Result<Result<String, String>, Finding> {
        let forward = self.probe.forward(SocketAddrV4::new(Ipv4Addr::LOCALHOST, port)).await?;
        Ok(match tokio::time::timeout(HANDSHAKE, handshake(forward.address(), trusted)).await {
            Ok(served) => served.map(Option::unwrap_or_default).map_err(|error| cause_chain(&error)),
            Err(_) => Err("it accepts connections and does not answer".to_owned()),
        })
    }

    async fn etcd(&self, tls: &Tls, address: Ipv4Addr) -> Result<Member, Finding> {
        let forward = self
            .to_etcd
            .get_or_try_init(|| self.probe.forward(SocketAddrV4::new(address, ETCD_PORT)))
            .await?;
        let connection = Connection { endpoints: Vec::new(), tls: Some(tls.clone()), user: None };
        Ok(Member::connect(&format!("https://{}", forward.address()), &connection).await?)
    }

    async fn api(&self, tls: &Tls, name: Option<&str>) -> Result<LiveApi, Finding> {
        let forward = self
            .to_api
            .get_or_try_init(|| self.probe.forward(SocketAddrV4::new(Ipv4Addr::LOCALHOST, API_PORT)))
            .await?;
        LiveApi::new(forward.address(), tls, name).map_err(|error| error.finding("make an API client"))
    }
}

async fn handshake(address: SocketAddr, trusted: &str) -> std::io::Result<Option<String>> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(trusted.as_bytes()).flatten());
    let config =
        rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .map_err(std::io::Error::other)?
            .with_root_certificates(roots)
            .with_no_client_auth();
    let stream = tokio::net::TcpStream::connect(address).await?;
    let stream = tokio_rustls::TlsConnector::from(Arc::new(config))
        .connect(ServerName::from(address.ip()), stream)
        .await?;
    Ok(stream.get_ref().1.peer_certificates().and_then(|chain| keelson_pki::serial_of(chain.first()?)))
}
