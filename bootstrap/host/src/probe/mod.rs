//! The client of the probe: one container per host and run, which works in the host's own file system.

mod connection;
mod forward;
mod inlet;
pub mod protocol;
pub mod selinux;
mod tunnel;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::net::SocketAddrV4;
use std::sync::Arc;
use std::time::Duration;

use bollard::query_parameters::WaitContainerOptions;
use connection::Connection;
pub use forward::Forward;
use futures::StreamExt;
pub use inlet::Inlet;
use keelson_core::Finding;
use protocol::{
    Disk, Entry, Facts, Filtering, Flow, FsyncLatency, Lock, Offer, Outcome, Port, Request, Target,
};
use selinux::{Access, Labelled};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::timeout;

use crate::Host;

/// Two tries at a name server that is down, as glibc makes.
const RESOLVE: Duration = Duration::from_secs(12);
const GOODBYE: Duration = Duration::from_secs(2);
const REMOVAL: Duration = Duration::from_secs(20);

/// Ends, with its lock, when the last clone is dropped or the connection is lost. Paths are absolute.
#[derive(Clone)]
pub struct Probe {
    connection: Arc<Connection>,
    container: Option<(Host, String)>,
}

impl Probe {
    /// `seed_image` is on the host already.
    pub async fn start(host: &Host, seed_image: &str) -> Result<Self, Finding> {
        let starting = host.run_attached(seed_image, "probe", &["probe"]);
        let attached = tokio::join!(starting, host.discard_abandoned()).0?;
        let opening =
            Connection::open(host.name(), Some(host), attached.output, attached.input, attached.stderr);
        Ok(Self { connection: Arc::new(opening.await?), container: Some((host.clone(), attached.container)) })
    }

    /// A probe that is served on this machine, at the other end of these streams.
    pub async fn over(
        name: &str,
        replies: impl AsyncRead + Send + 'static,
        requests: impl AsyncWrite + Send + 'static,
    ) -> Result<Self, Finding> {
        let opening = Connection::open(name, None, Box::pin(replies), Box::pin(requests), Arc::default());
        Ok(Self { connection: Arc::new(opening.await?), container: None })
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        doing: String,
        request: Request,
        body: &[u8],
    ) -> Result<T, Finding> {
        Ok(self.connection.call(&doing, request, body).await?.0)
    }

    /// `None` if there is no such file.
    pub async fn read(&self, path: &str) -> Result<Option<Vec<u8>>, Finding> {
        let request = Request::Read { path: path.into() };
        let (found, bytes): (bool, _) = self.connection.call(&format!("read {path}"), request, &[]).await?;
        Ok(found.then_some(bytes))
    }

    /// Shorter than `length` only at the end of the file.
    pub async fn read_range(&self, path: &str, offset: u64, length: u64) -> Result<Vec<u8>, Finding> {
        let request = Request::ReadRange { path: path.into(), offset, length };
        let ((), bytes) = self.connection.call(&format!("read {path}"), request, &[]).await?;
        Ok(bytes)
    }

    /// Creates the file and its parents if need be. Durable once it is renamed.
    pub async fn append(&self, path: &str, bytes: &[u8]) -> Result<(), Finding> {
        self.ask(format!("write {path}"), Request::Append { path: path.into() }, bytes).await
    }

    /// Atomic and durable. The file has mode 0600, and new parents 0700.
    pub async fn write(&self, path: &str, bytes: &[u8]) -> Result<(), Finding> {
        self.ask(format!("write {path}"), Request::Write { path: path.into() }, bytes).await
    }

    /// The whole directory appears at once, unless it is there already. Names may hold slashes.
    pub async fn write_dir(&self, path: &str, files: &BTreeMap<String, Vec<u8>>) -> Result<(), Finding> {
        let body = files.values().map(Vec::as_slice).collect::<Vec<_>>().concat();
        let files = files.iter().map(|(name, bytes)| (name.clone(), bytes.len())).collect();
        self.ask(format!("write {path}"), Request::WriteDir { path: path.into(), files }, &body).await
    }

    /// Sorted by name, and empty if there is no such directory.
    pub async fn list(&self, path: &str) -> Result<Vec<Entry>, Finding> {
        self.ask(format!("list {path}"), Request::List { path: path.into() }, &[]).await
    }

    pub async fn exists(&self, path: &str) -> Result<bool, Finding> {
        self.ask(format!("look for {path}"), Request::Exists { path: path.into() }, &[]).await
    }

    /// With its parents, mode 0700.
    pub async fn make_dir(&self, path: &str) -> Result<(), Finding> {
        self.ask(format!("create {path}"), Request::MakeDir { path: path.into() }, &[]).await
    }

    /// Durable. Makes the parents of `to`.
    pub async fn rename(&self, from: &str, to: &str) -> Result<(), Finding> {
        self.ask(format!("rename {from} to {to}"), Request::Rename { from: from.into(), to: to.into() }, &[])
            .await
    }

    /// Moves a directory. One that is a disk of its own stays there, and `to` becomes a link to it.
    pub async fn take_dir(&self, from: &str, to: &str) -> Result<(), Finding> {
        self.ask(format!("move {from} to {to}"), Request::TakeDir { from: from.into(), to: to.into() }, &[])
            .await
    }

    /// Changes the owner of a directory, and of all that it holds.
    pub async fn give_dir(&self, path: &str, uid: u32, gid: u32) -> Result<(), Finding> {
        self.ask(format!("give {path} to user {uid}"), Request::GiveDir { path: path.into(), uid, gid }, &[])
            .await
    }

    /// Undoes [`Probe::take_dir`], and gives all that the directory holds to its owner.
    pub async fn return_dir(&self, from: &str, to: &str) -> Result<(), Finding> {
        self.ask(
            format!("move {from} back to {to}"),
            Request::ReturnDir { from: from.into(), to: to.into() },
            &[],
        )
        .await
    }

    /// For a file. `false` if `to` exists, and then both stay as they are.
    pub async fn rename_if_free(&self, from: &str, to: &str) -> Result<bool, Finding> {
        let request = Request::RenameIfFree { from: from.into(), to: to.into() };
        self.ask(format!("rename {from} to {to}"), request, &[]).await
    }

    /// With all that it holds. What is absent already is fine.
    pub async fn remove(&self, path: &str) -> Result<(), Finding> {
        self.ask(format!("remove {path}"), Request::Remove { path: path.into() }, &[]).await
    }

    /// Where `path` is or would be.
    pub async fn disk(&self, path: &str) -> Result<Disk, Finding> {
        self.ask(format!("measure the disk of {path}"), Request::Disk { path: path.into() }, &[]).await
    }

    /// Where `path` is or would be. Leaves nothing behind.
    pub async fn fsync_latency(&self, path: &str) -> Result<FsyncLatency, Finding> {
        /// An fsync on a frozen volume never returns, so it is counted as this long.
        const FROZEN: Duration = Duration::from_secs(15);
        let asked =
            self.ask(format!("time the disk of {path}"), Request::FsyncLatency { path: path.into() }, &[]);
        timeout(FROZEN, asked).await.unwrap_or(Ok(FsyncLatency { mean: FROZEN, worst: FROZEN, samples: 1 }))
    }

    /// Takes the host's one lock for as long as this probe lives. `holder` is what others are told.
    pub async fn lock(&self, holder: &str) -> Result<Lock, Finding> {
        self.ask("take the lock".into(), Request::Lock { holder: holder.into() }, &[]).await
    }

    pub async fn facts(&self) -> Result<Facts, Finding> {
        self.ask("look at the host".into(), Request::Facts, &[]).await
    }

    /// Those that the kernel neither has nor can load. None where that cannot be told.
    pub async fn missing_modules(&self, names: &[&str]) -> Result<Vec<String>, Finding> {
        let names = names.iter().map(|name| (*name).to_owned()).collect();
        self.ask("look for kernel modules".into(), Request::MissingModules { names }, &[]).await
    }

    /// The name and id of the process that listens.
    pub async fn port_owner(&self, port: Port) -> Result<Option<String>, Finding> {
        self.ask(format!("find what uses {port}"), Request::PortOwner { port }, &[]).await
    }

    /// As the host resolves it. Empty if it does not.
    pub async fn resolve(&self, name: &str) -> Result<Vec<Ipv4Addr>, Finding> {
        self.resolve_within(name, RESOLVE).await
    }

    pub async fn resolve_within(&self, name: &str, limit: Duration) -> Result<Vec<Ipv4Addr>, Finding> {
        self.ask(format!("resolve {name}"), Request::Resolve { name: name.into(), limit }, &[]).await
    }

    /// Plain HTTP on the host's loopback: the status and body, or why there was no answer.
    pub async fn http_get(&self, port: u16, path: &str) -> Result<Result<(u16, String), String>, Finding> {
        let request = Request::HttpGet { port, path: path.into() };
        let (status, body): (Result<u16, String>, _) =
            self.connection.call(&format!("ask port {port} for {path}"), request, &[]).await?;
        Ok(status.map(|status| (status, String::from_utf8_lossy(&body).into_owned())))
    }

    /// Stands in for components that do not run yet, until [`Probe::stop_listening`]. Returns the
    /// ports that it could take.
    pub async fn listen(&self, address: Ipv4Addr, ports: Vec<Port>) -> Result<BTreeSet<Port>, Finding> {
        self.ask("listen for the port check".into(), Request::Listen { address, ports }, &[]).await
    }

    /// Frees the ports, and returns the tags of the datagrams that arrived.
    pub async fn stop_listening(&self) -> Result<BTreeSet<u32>, Finding> {
        self.ask("end the port check".into(), Request::StopListening, &[]).await
    }

    /// Tries the targets, hundreds at once, from the host's network. Silence for `limit` counts as dropped.
    pub async fn reach(&self, targets: Vec<Target>, limit: Duration) -> Result<Vec<Outcome>, Finding> {
        self.ask("try the other hosts' ports".into(), Request::Reach { targets, limit }, &[]).await
    }

    /// Asks by ARP. Gives the MAC address that answers.
    pub async fn who_has(&self, address: Ipv4Addr, link: &str) -> Result<Option<String>, Finding> {
        self.ask(format!("ask who has {address}"), Request::WhoHas { address, link: link.into() }, &[]).await
    }

    /// Gives the peers whose packets arrive. They must be asked the same meanwhile.
    pub async fn exchange_vrrp(
        &self,
        own: Ipv4Addr,
        peers: BTreeSet<Ipv4Addr>,
        limit: Duration,
    ) -> Result<BTreeSet<Ipv4Addr>, Finding> {
        self.ask("try VRRP".into(), Request::ExchangeVrrp { own, peers, limit }, &[]).await
    }

    /// Works out from the host's rules which of these its firewall would stop. Nothing is sent.
    pub async fn filtering(&self, flows: Vec<Flow>) -> Result<Filtering, Finding> {
        self.ask("read the firewall's rules".into(), Request::Filtering { flows }, &[]).await
    }

    /// Only where SELinux is on.
    pub async fn label(&self, path: &str) -> Result<Labelled, Finding> {
        self.ask(format!("read the label of {path}"), Request::Label { path: path.into() }, &[]).await
    }

    /// Those that the SELinux policy refuses, each with only the permissions that it refuses.
    pub async fn denied(&self, accesses: Vec<Access>) -> Result<Vec<Access>, Finding> {
        self.ask("ask the SELinux policy".into(), Request::Denied { accesses }, &[]).await
    }

    /// Lets one other host fetch these blobs from the store under `data_dir`. `address` is this host's.
    pub async fn offer_blobs(
        &self,
        data_dir: &str,
        address: Ipv4Addr,
        list: &[u8],
    ) -> Result<Offer, Finding> {
        self.ask("offer images".into(), Request::OfferBlobs { data_dir: data_dir.into(), address }, list)
            .await
    }

    /// Gives the sizes of the blobs that came.
    pub async fn fetch_blobs(
        &self,
        data_dir: &str,
        from: Ipv4Addr,
        offer: Offer,
        list: &[u8],
        grace: Duration,
    ) -> Result<Vec<u64>, Finding> {
        let request = Request::FetchBlobs { data_dir: data_dir.into(), from, offer, grace };
        self.ask(format!("fetch images from {from}"), request, list).await
    }

    /// An address here that leads to this one of the host's.
    pub async fn forward(&self, to: SocketAddrV4) -> Result<Forward, Finding> {
        // Servers' certificates are sure to name only the loopback, which is where a tunnel begins.
        match if to.ip().is_loopback() { self.beyond_loopback() } else { self.container.as_ref() } {
            Some((host, container)) => Forward::tunnel(host, container, to).await,
            None => Ok(Forward::direct(to)),
        }
    }

    /// The probe's host and container, unless its loopback is ours. A container started without `--net=host`
    /// has the host's socket but a loopback of its own.
    fn beyond_loopback(&self) -> Option<&(Host, String)> {
        self.container.as_ref().filter(|(host, _)| !(host.is_local() && self.connection.shares_loopback()))
    }

    /// The name of the container that it runs in.
    pub fn container(&self) -> Option<&str> {
        self.container.as_ref().map(|(_, name)| name.as_str())
    }

    /// Frees the lock and ends the probe, for all clones. Docker removes the container a moment later.
    pub async fn close(&self) {
        timeout(GOODBYE, self.ask::<()>("end the probe".into(), Request::Exit, &[])).await.ok();
    }

    /// Like [`Probe::close`], but returns only when the container is gone.
    pub async fn close_and_wait(&self) {
        self.close().await;
        if let Some((host, container)) = &self.container {
            let removed = WaitContainerOptions { condition: "removed".into() };
            let mut waiting = std::pin::pin!(host.docker().wait_container(container, Some(removed)));
            if timeout(REMOVAL, waiting.next()).await.is_err() {
                host.discard(container).await;
            }
        }
    }
}

impl std::fmt::Debug for Probe {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Probe").field(&self.container).finish()
    }
}
