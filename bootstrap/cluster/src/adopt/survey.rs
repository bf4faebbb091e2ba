//! What an RKE cluster really runs, as plain data. It changes nothing.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use k8s_openapi::api::core::v1::{self, Pod};
use keelson_core::node::CNI_CONFIG_DIR;
use keelson_core::{Code, Finding, Secret};
use keelson_images::PartVersion;
use keelson_plan::state::rke_container::*;
use keelson_plan::{EtcdMember, EtcdSeen};
use keelson_spec::{Node, Role};
use serde_json::Value;

use super::volumes::{MOUNT_HELPERS, MountHelper};
use super::{ENCRYPTION_FILE, key_directory};
use crate::fleet::RKE_LABEL;
use crate::health::etcd;
use crate::hosts::{Api, ApiError, ContainerStatus, Host, Hosts, Kind, Pods};
use crate::{Fleet, Machine};

const KEY_FILES: [&str; 7] = [
    "kube-ca.pem",
    "kube-ca-key.pem",
    "kube-apiserver.pem",
    "kube-apiserver-requestheader-ca.pem",
    "kube-apiserver-requestheader-ca-key.pem",
    "kube-service-account-token-key.pem",
    ENCRYPTION_FILE,
];
pub const ADMISSION_FILE: &str = "admission.yaml";

#[derive(Debug, Clone)]
pub struct RkeHost {
    pub node: Node,
    pub address: Option<Ipv4Addr>,
    pub containers: BTreeMap<&'static str, ContainerStatus>,
    /// What an update of RKE's that broke off has left.
    pub half_replaced: Vec<String>,
    /// By name. Only a control plane's are read.
    pub files: BTreeMap<&'static str, Secret>,
    pub cni_files: Vec<String>,
    /// Those of [`MOUNT_HELPERS`] that the host does not have.
    pub lacking_programs: Vec<&'static str>,
    pub has_keelsons_etcd_data: bool,
}

impl RkeHost {
    pub async fn look<H: Hosts>(fleet: &Fleet<H>, machine: &Machine<H>) -> Result<Self, Finding> {
        let (host, cluster) = (&machine.host, &fleet.cluster);
        let (mut containers, mut files) = (BTreeMap::new(), BTreeMap::new());
        for name in [ETCD, API_SERVER, CONTROLLER_MANAGER, SCHEDULER, API_PROXY, KUBELET, PROXY] {
            containers.extend(
                host.inspect(name).await?.filter(|it| it.labels.contains_key(RKE_LABEL)).map(|it| (name, it)),
            );
        }
        let admission = (ADMISSION_FILE, format!("{}/etc/kubernetes/{ADMISSION_FILE}", cluster.prefix_path));
        let paths = KEY_FILES
            .map(|name| (name, format!("{}/{name}", key_directory(cluster))))
            .into_iter()
            .chain([admission]);
        for (name, path) in paths.filter(|_| machine.node.has(Role::ControlPlane)) {
            let text =
                host.read(&path).await?.map(|bytes| keelson_core::text::decode(&bytes).trim().to_owned());
            files.extend(text.filter(|text| !text.is_empty()).map(|text| (name, Secret::new(text + "\n"))));
        }
        let mut lacking_programs = Vec::new();
        for MountHelper { program, .. } in MOUNT_HELPERS {
            let mut is_there = false;
            for directory in ["/sbin", "/usr/sbin", "/usr/bin"] {
                is_there |= host.exists(&format!("{directory}/{program}")).await?;
            }
            lacking_programs.extend((!is_there).then_some(program));
        }
        let listed = host.containers().await?.into_iter().filter(|it| it.labels.contains_key(RKE_LABEL));
        Ok(Self {
            node: machine.node.clone(),
            address: fleet.addresses.get(machine.name()).copied(),
            containers,
            lacking_programs,
            half_replaced: listed.map(|it| it.name).filter(|name| name.starts_with("old-")).collect(),
            files,
            cni_files: host.list(CNI_CONFIG_DIR).await?.into_iter().map(|file| file.name).collect(),
            has_keelsons_etcd_data: machine.has_etcd_data().await?,
        })
    }

    pub fn flag(&self, container: &str, name: &str) -> Option<&str> {
        self.containers.get(container)?.flag(name)
    }
}

#[derive(Debug, Clone, Default)]
pub struct RkeApi {
    pub members: Vec<EtcdMember>,
    pub etcd_versions: BTreeMap<String, PartVersion>,
    pub etcd_faults: Vec<Finding>,
    pub nodes: Vec<v1::Node>,
    pub pods: Vec<Pod>,
    pub persistent_volumes: Vec<Value>,
    /// As `namespace/name`.
    pub daemon_sets: Vec<String>,
    pub calico_policies: Vec<String>,
    /// The `Backend` of flannel's net-conf.json.
    pub flannel_backend: Option<Value>,
    pub corefile: Option<String>,
}

fn name(object: &Value) -> String {
    let parts = ["namespace", "name"].map(|field| object["metadata"][field].as_str());
    Vec::from_iter(parts.into_iter().flatten()).join("/")
}

impl RkeApi {
    pub async fn look<H: Hosts>(fleet: &Fleet<H>) -> Result<Self, Finding> {
        let unhealthy = |what: &str, why: String| {
            Finding::error(Code::RkeUnhealthy, format!("RKE's {what} does not work, so nothing was changed"))
                .evidence(why)
                .remedy("Mend it first. A cluster that is beyond that comes back with `keelson snapshot restore RKE.zip`, on empty hosts.")
        };
        let view = etcd::view_after_election(fleet).await;
        let members = match view.seen {
            EtcdSeen::Quorum(members) => members,
            EtcdSeen::Unknown(why) => return Err(unhealthy("etcd", why)),
            EtcdSeen::NoQuorum => {
                return Err(unhealthy("etcd", "no member answers with a leader".to_owned()));
            }
        };
        let etcd_faults = etcd::data_faults(fleet, &etcd::survey(fleet, &view.answering).await)
            .into_iter()
            .chain(view.split);
        let api = fleet.ready_api().await.map_err(|why| unhealthy("API", why.reason))?;
        let read = async {
            let mut seen = Self {
                members,
                etcd_versions: view.versions,
                etcd_faults: etcd_faults.collect(),
                ..Self::default()
            };
            (seen.nodes, seen.pods) = tokio::try_join!(api.nodes(), api.pods(Pods::All))?;
            seen.persistent_volumes = api.objects(Kind::new("", "persistentvolumes")).await?;
            seen.daemon_sets = api.objects(Kind::DAEMON_SETS).await?.iter().map(name).collect();
            for plural in ["globalnetworkpolicies", "networkpolicies"] {
                seen.calico_policies
                    .extend(api.objects(Kind::new("crd.projectcalico.org", plural)).await?.iter().map(name));
            }
            let text = async |map: &str, key: &str| {
                Ok::<_, ApiError>(
                    api.object(Kind::CONFIG_MAPS.in_system(map))
                        .await?
                        .and_then(|it| Some(it["data"][key].as_str()?.to_owned())),
                )
            };
            let flannel =
                text("canal-config", "net-conf.json")
                    .await?
                    .or(text("kube-flannel-cfg", "net-conf.json").await?);
            seen.flannel_backend = flannel
                .and_then(|text| serde_json::from_str::<Value>(&text).ok())
                .map(|it| it["Backend"].clone());
            seen.corefile = text("coredns", "Corefile").await?;
            Ok::<_, ApiError>(seen)
        };
        read.await.map_err(|error| error.finding("read RKE's objects"))
    }

    /// What RKE's file calls its network plugin.
    pub fn network(&self) -> Option<&'static str> {
        let plugins = [
            ("canal", "canal"),
            ("kube-flannel", "flannel"),
            ("calico-node", "calico"),
            ("weave-net", "weave"),
        ];
        plugins
            .into_iter()
            .find(|(set, _)| self.daemon_sets.contains(&format!("kube-system/{set}")))
            .map(|(_, plugin)| plugin)
    }

    pub fn has_daemon_set(&self, name: &str) -> bool {
        self.daemon_sets.iter().any(|set| set.rsplit('/').next() == Some(name))
    }
}
