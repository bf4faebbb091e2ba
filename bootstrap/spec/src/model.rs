//! A cluster as its file asks for it, with every default filled in.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use ipnet::Ipv4Net;
use keelson_core::Secret;
use keelson_images::VersionRequirement;
use serde_json::{Map, Value};

use crate::{Chart, Ingress};

#[derive(Debug, Clone, PartialEq)]
pub struct Cluster {
    pub name: String,
    /// `None` keeps the running version.
    pub kubernetes_version: Option<VersionRequirement>,
    /// A balancer or DNS name in front of the API servers, as `host` or `host:port`.
    pub api_address: Option<String>,
    /// Follows a working API server.
    pub virtual_address: Option<Ipv4Addr>,
    /// `None` unless the file asks for Traefik.
    pub ingress: Option<Ingress>,
    pub nodes: Vec<Node>,
    pub bastion: Option<Bastion>,
    /// Absolute, without a trailing slash: empty for the root.
    pub prefix_path: String,
    pub network: Network,
    pub dns: Dns,
    pub etcd: Extras,
    /// `None` is root.
    pub etcd_account: Option<Account>,
    /// `profile: cis`. What other keys can ask for too has been set under those.
    pub is_cis: bool,
    /// The agent relays the components' metrics to those who may read them.
    pub exposes_metrics: bool,
    pub api_server: ApiServer,
    pub controller_manager: Extras,
    pub scheduler: Extras,
    pub kubelet: Kubelet,
    pub kube_proxy: Extras,
    pub containerd: Containerd,
    /// `None` when snapshots are switched off.
    pub backup: Option<Backup>,
    pub addons: Addons,
    /// Images that replace keelson's own, by role: `etcd`, `kube-apiserver`, `kube-controller-manager`,
    /// `kube-scheduler`, `kube-proxy`, `coredns`, `pause`.
    pub system_images: BTreeMap<String, String>,
    pub registries: Vec<Registry>,
    pub upgrade: UpgradeStrategy,
    pub external_cloud_provider: bool,
    /// Codes of preflight findings that do not stop a run.
    pub waived_checks: BTreeSet<String>,
    pub lines: Lines,
}

impl Cluster {
    pub fn nodes_with(&self, role: Role) -> impl Iterator<Item = &Node> {
        self.nodes.iter().filter(move |node| node.has(role))
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| node.name == name)
    }

    /// Whether the file has a login for this registry, and does not let it travel without verified TLS.
    pub fn guards_login_of(&self, host: &str) -> bool {
        let is_guarded = |it: &Registry| it.host() == host && it.login.is_some() && !it.plain_http;
        self.registries.iter().any(is_guarded)
            && !self.containerd.registries.iter().any(|it| it.host == host && it.skip_verify)
    }

    /// Where keelson keeps its data on every host.
    pub fn data_dir(&self) -> String {
        format!("{}/var/lib/keelson", self.prefix_path)
    }
}

/// The line of each key, by dotted path: `services.kube-api.extra_args.v`, `nodes.0.address`.
#[derive(Debug, Clone, Default)]
pub struct Lines(pub BTreeMap<String, usize>);

impl Lines {
    pub fn of(&self, path: &str) -> Option<usize> {
        self.0.get(path).copied()
    }
}

/// Layout is not meaning: two files that say the same give equal clusters.
impl PartialEq for Lines {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    ControlPlane,
    Etcd,
    Worker,
}

impl Role {
    pub const ALL: [Role; 3] = [Role::ControlPlane, Role::Etcd, Role::Worker];

    pub fn as_str(self) -> &'static str {
        match self {
            Role::ControlPlane => "controlplane",
            Role::Etcd => "etcd",
            Role::Worker => "worker",
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Node {
    /// The Kubernetes Node's name: lower case, a valid DNS subdomain.
    pub name: String,
    /// Where SSH connects: an IP address or a DNS name. A loopback address means this host.
    pub address: String,
    /// Where cluster traffic goes, if not to `address`.
    pub internal_address: Option<String>,
    pub roles: BTreeSet<Role>,
    pub login: Login,
    pub docker_socket: String,
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
}

impl Node {
    pub fn has(&self, role: Role) -> bool {
        self.roles.contains(&role)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Login {
    /// May be missing for the host that keelson runs on.
    pub user: Option<String>,
    pub port: u16,
    /// Otherwise `~/.ssh/config` may name another.
    pub is_port_given: bool,
    /// `None` tries the agent and the usual files in `~/.ssh`.
    pub key: Option<Credential>,
    pub certificate: Option<Credential>,
    pub agent: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Credential {
    Inline(Secret),
    /// As written: may start with `~/`.
    Path(String),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Bastion {
    pub address: String,
    pub login: Login,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Network {
    pub pod_range: Ipv4Net,
    /// The prefix length of each node's share of `pod_range`.
    pub node_prefix: u8,
    pub service_range: Ipv4Net,
    pub node_ports: (u16, u16),
    /// `None` leaves the pod network to an addon.
    pub built_in: Option<PodNetwork>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PodNetwork {
    pub backend: Backend,
    pub interface: Option<String>,
    /// The pods' MTU. `None` takes it from the link.
    pub mtu: Option<u32>,
    pub enforce_policy: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    Vxlan { port: u16, vni: u32 },
    HostGateway,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Dns {
    /// False for `dns.provider: none`.
    pub built_in: bool,
    pub domain: String,
    pub address: Ipv4Addr,
    pub upstreams: Vec<String>,
    pub reverse_ranges: Vec<String>,
    pub stub_domains: BTreeMap<String, Vec<String>>,
    pub node_selector: BTreeMap<String, String>,
    pub tolerations: Vec<Value>,
}

/// A user and group of the host's, which need not have names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
}

impl Account {
    pub const ROOT: Self = Self { uid: 0, gid: 0 };

    /// From Docker's `uid:gid`.
    pub fn parse(text: &str) -> Option<Self> {
        let (uid, gid) = text.split_once(':')?;
        Some(Self { uid: uid.parse().ok()?, gid: gid.parse().ok()? })
    }
}

impl std::fmt::Display for Account {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.uid, self.gid)
    }
}

/// What every service accepts.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Extras {
    /// Flag names without dashes. They replace keelson's own.
    pub args: BTreeMap<String, String>,
    /// Flags given once per value, besides any single flag of that name.
    pub repeated_args: BTreeMap<String, Vec<String>>,
    pub binds: Vec<String>,
    /// `NAME=value`.
    pub env: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct ApiServer {
    pub extras: Extras,
    pub sans: Vec<String>,
    /// False for `authorization.mode: none`.
    pub rbac: bool,
    pub always_pull_images: bool,
    /// `None` when the file switches it off.
    pub audit: Option<Audit>,
    pub restricted_pods: bool,
    /// An AdmissionConfiguration. Its plugins win over `restricted_pods` and `event_rate_limit`.
    pub admission: Option<Value>,
    /// The EventRateLimit plugin's Configuration.
    pub event_rate_limit: Option<Value>,
    /// An EncryptionConfiguration as JSON text, in place of the generated one.
    pub custom_encryption: Option<Secret>,
    pub webhook: Option<Webhook>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Audit {
    /// On the host, before `prefix_path`; `-` is standard output.
    pub path: String,
    pub format: String,
    pub max_age_days: u32,
    pub max_backups: u32,
    pub max_size_mb: u32,
    pub policy: Option<Value>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Webhook {
    pub kubeconfig: Secret,
    pub cache_timeout: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Kubelet {
    pub extras: Extras,
    pub fail_swap_on: bool,
    /// Fields of a KubeletConfiguration, merged over keelson's.
    pub config: Map<String, Value>,
    pub registration: Registration,
}

/// What the kubelet's flags ask for on a Node when it is created.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Registration {
    pub labels: BTreeMap<String, String>,
    pub taints: Vec<Taint>,
    pub provider_id: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Containerd {
    pub runtimes: Vec<Runtime>,
    pub default_runtime: String,
    pub cdi: bool,
    pub registries: Vec<RegistryHost>,
    /// The user's own configuration as JSON text, merged over keelson's.
    pub config: Option<Secret>,
    /// `NAME=value`. A proxy's address may hold a password.
    pub env: Vec<Secret>,
}

/// The `runtime_type` of runc, and of the programs that stand in for it.
pub const RUNC_TYPE: &str = "io.containerd.runc.v2";
/// The section of containerd's configuration that serves the kubelet.
pub const CRI_PLUGIN: &str = "io.containerd.grpc.v1.cri";

#[derive(Debug, Clone, PartialEq)]
pub struct Runtime {
    /// A RuntimeClass's `handler`.
    pub name: String,
    pub runtime_type: String,
    /// A program of the host's, in place of runc.
    pub binary_name: Option<String>,
}

/// How pods reach one registry.
#[derive(Debug, Clone, PartialEq)]
pub struct RegistryHost {
    /// `host[:port]`, as in images' names.
    pub host: String,
    pub plain_http: bool,
    pub skip_verify: bool,
    /// PEM.
    pub custom_ca: Option<String>,
    /// Asked in this order, before the registry itself.
    pub mirrors: Vec<Location>,
}

/// A place in a registry.
#[derive(Debug, Clone, PartialEq)]
pub struct Location {
    /// `host[:port]`.
    pub host: String,
    /// What comes before the repositories: empty, or starting with a slash.
    pub path: String,
    pub plain_http: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Backup {
    pub every: Duration,
    /// Replaces `every`.
    pub cron: Option<String>,
    /// On each etcd host. `None` is `snapshots/` in the data directory.
    pub directory: Option<String>,
    pub retention: Retention,
    pub s3: Option<S3>,
    /// age recipients, besides the recovery key.
    pub recipients: Vec<String>,
    /// False for `encryption: none`.
    pub encrypt: bool,
    /// Record changes between snapshots.
    pub record_changes: bool,
}

/// A snapshot stays while any rule keeps it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Retention {
    pub last: Option<u32>,
    pub within: Option<Duration>,
    pub hourly: Option<u32>,
    pub daily: Option<u32>,
    pub weekly: Option<u32>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct S3 {
    pub bucket: String,
    /// Without slashes at either end; may be empty.
    pub folder: String,
    /// With its scheme. `None` is AWS.
    pub endpoint: Option<String>,
    pub region: Option<String>,
    /// Access key and secret key. `None` asks for the profile or the instance's role.
    pub keys: Option<(Secret, Secret)>,
    /// PEM.
    pub custom_ca: Option<String>,
    /// `None` decides from the endpoint.
    pub path_style: Option<bool>,
    /// `AES256` or `aws:kms`.
    pub server_side_encryption: Option<String>,
    pub kms_key_id: Option<String>,
    pub retention: Retention,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Addons {
    /// The text of `addons`, which may hold Secrets. Its first line follows `lines.of("addons")`.
    pub inline: Option<Secret>,
    /// Files, directories and URLs, as written.
    pub include: Vec<String>,
    pub charts: Vec<Chart>,
    /// `addon_job_timeout`: the least that an addon is given. Zero when unset.
    pub floor: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Registry {
    /// `host[:port][/path]`, without a scheme.
    pub url: String,
    /// The file says `http://`.
    pub plain_http: bool,
    pub login: Option<(String, Secret)>,
    pub is_default: bool,
    /// PEM.
    pub custom_ca: Option<String>,
}

impl Registry {
    /// `host[:port]`.
    pub fn host(&self) -> &str {
        self.url.split('/').next().unwrap_or_default()
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct UpgradeStrategy {
    pub workers: Unavailable,
    pub control_planes: Unavailable,
    pub drain: bool,
    pub drain_options: Drain,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unavailable {
    Count(u32),
    Percent(u32),
}

impl Unavailable {
    /// How many of `total` hosts may be down at once: rounded down, but never below one.
    pub fn of(self, total: usize) -> usize {
        match self {
            Unavailable::Count(count) => count as usize,
            Unavailable::Percent(percent) => total * percent as usize / 100,
        }
        .max(1)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Drain {
    /// Also evict pods that no controller would make again.
    pub force: bool,
    pub delete_local_data: bool,
    /// `None` is each pod's own.
    pub grace_period: Option<Duration>,
    pub timeout: Duration,
}
