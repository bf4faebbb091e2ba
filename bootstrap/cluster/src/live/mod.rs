//! Real hosts, reached through Docker and SSH.

mod accounts;
mod api;
mod delivery;
mod docker;
mod host;
mod lookout;
mod loss;
mod rke;
mod salvage;
mod stage;
mod streams;
mod threads;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use keelson_addons::Addon;
use keelson_airgap::Bundle;
use keelson_core::{Code, Events, Failure, Finding, Secret};
use keelson_etcd::{Connection, Meter};
use keelson_format::RecoveryKey;
use keelson_host::Dialer;
use keelson_pki::{Keys, SystemKeys};
use keelson_plan::state::Recovery;
use keelson_plan::{Component, State};
use keelson_spec::{Cluster, Node};
use tokio::sync::OnceCell;

pub(crate) use self::api::LiveApi;
use self::host::LiveHost;
use self::lookout::HostLookout;
pub use self::streams::SnapshotRequest;
use crate::fleet::STATE;
use crate::hosts::{Host, Hosts};
use crate::images::Images;
use crate::{Fleet, files};

const MEASURE_EVERY: Duration = Duration::from_secs(2);

pub struct Live {
    /// Of the cluster file.
    pub(crate) path: PathBuf,
    pub(crate) images: Images,
    /// The user's, once they are read.
    pub(crate) addons: OnceCell<Vec<Addon>>,
    dialer: Dialer,
}

impl Live {
    /// `bundles` has the preferred first. The appliance's own is added to them.
    pub fn new(
        cluster: &Cluster,
        path: PathBuf,
        bundles: Vec<Bundle>,
        events: &Events,
    ) -> Result<Self, Failure> {
        keelson_host::open_files::make_room_for(cluster.nodes.len())?;
        Ok(Self {
            path,
            images: Images::new(bundles, &cluster.registries, events).map_err(Failure::bad_input)?,
            addons: OnceCell::new(),
            dialer: Dialer::new(cluster.bastion.as_ref(), BTreeMap::new(), events)
                .reviewing_host_keys_later(),
        })
    }
}

fn recovery_of(key: &RecoveryKey) -> Recovery {
    Recovery { recipient: key.recipient(), mac_key: key.mac_key(), confirmed: false }
}

impl Hosts for Live {
    type Host = LiveHost;

    async fn connect(&self, node: &Node, events: &Events) -> Result<LiveHost, Finding> {
        let connection = self.dialer.connect(node).await?;
        let seed = self.images.seed(&connection, events).await?;
        let mut host = LiveHost::open(connection, seed).await?;
        host.alias = self
            .dialer
            .host_name(node)
            .map(|host_name| host::Alias { name: node.address.clone(), host_name });
        Ok(host)
    }

    fn host_keys(&self) -> BTreeMap<String, String> {
        self.dialer.host_keys()
    }

    fn changed_hosts(&self, recorded: &BTreeMap<String, String>) -> BTreeSet<String> {
        self.dialer.changed_hosts(recorded).into_iter().collect()
    }

    fn review_host_keys(&self, recorded: &BTreeMap<String, String>) -> Vec<Finding> {
        self.dialer.review_host_keys(recorded)
    }

    fn now(&self) -> Timestamp {
        Timestamp::now()
    }

    fn keys(&self) -> &dyn Keys {
        &SystemKeys
    }

    fn recovery(&self) -> Result<Option<Recovery>, Finding> {
        Ok(files::read_recovery_key(&self.path)?.as_ref().map(recovery_of))
    }

    fn create_recovery(&self, keep: bool) -> Result<Recovery, Finding> {
        let key = RecoveryKey::generate();
        if keep {
            files::write_private(&files::recovery_key_path(&self.path), &key.expose())?;
        }
        Ok(recovery_of(&key))
    }

    fn save_kubeconfig(&self, text: &Secret) -> Result<(), Finding> {
        files::write_private(&files::kubeconfig_path(&self.path), text)
    }

    async fn measure(fleet: &Fleet) -> Infallible {
        let _lookout = fleet.pace.watch_with(HostLookout::new(fleet));
        let mut meter = Meter::new(fleet.etcd_members().map(|(_, member)| member.clone()));
        loop {
            if let Some(latency) = meter.sample().await {
                fleet.pace.set(latency);
            }
            tokio::time::sleep(MEASURE_EVERY).await;
        }
    }
}

impl Fleet {
    /// All of etcd's members as one connection, for as long as the cluster keeps its CAs.
    pub fn etcd_connection(&self) -> Connection {
        let endpoints = self.etcd_members().map(|(_, member)| member.endpoint().to_owned()).collect();
        Connection { endpoints, tls: self.etcd_tls().cloned(), user: None }
    }

    /// Of a survey of that connection, in the nodes' names.
    pub fn etcd_findings(&self, survey: &keelson_etcd::Survey) -> Vec<Finding> {
        crate::health::etcd::findings(self, survey)
    }

    pub async fn kube_client(&self) -> Result<kube::Client, Finding> {
        Ok(self.await_api().await?.client.clone())
    }
}

/// The state on the host that this runs on, found without a cluster file.
pub async fn local_state(socket: &str, events: &Events) -> Result<State, Finding> {
    let connection = keelson_host::Host::local(socket).await?;
    let absent = Finding::error(Code::NoCluster, "this host holds no cluster state")
        .host(connection.name())
        .evidence("it runs neither keelson's etcd nor its API server")
        .remedy("Run this on an etcd or control-plane host, or name a snapshot.");
    // The agent was told the data directory.
    let agent = match connection.docker().inspect_container(&Component::Agent.container_name(), None).await {
        Err(error) if docker::has_status(&error, 404) => return Err(absent),
        found => found.map_err(|error| connection.error("inspect the agent", &error))?,
    };
    let Some(data_dir) = agent.args.into_iter().flatten().skip_while(|it| it != "--data-dir").nth(1) else {
        return Err(absent);
    };
    let seed = Images::new(Vec::new(), &[], events)?.seed(&connection, events).await?;
    let host = LiveHost::open(connection, seed).await?;
    let bytes = host.read(&format!("{data_dir}/{STATE}")).await;
    host.close(false).await;
    State::parse(&bytes?.ok_or(absent)?)
}
