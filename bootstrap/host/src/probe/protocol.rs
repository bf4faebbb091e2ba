//! What `keelson` and its probe say to each other.
//!
//! A frame is two big-endian `u32` lengths, a JSON header and a body of bytes. Replies come in any
//! order, each with its request's `id`. The probe speaks first, with a [`Hello`] under id 0.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::selinux::{Access, Selinux};

pub const VERSION: u32 = 1;
pub const HEARTBEAT: Duration = Duration::from_secs(5);
/// A probe that hears nothing for this long exits, which frees the lock of a run that was cut off.
pub const SILENCE: Duration = Duration::from_secs(45);
/// Larger files go by `read_range` and `append`.
pub const LARGEST_BODY: usize = 1 << 30;
const LARGEST_HEADER: usize = 16 << 20;

pub fn frame(header: &impl Serialize, body: &[u8]) -> io::Result<Vec<u8>> {
    let header = serde_json::to_vec(header)?;
    check_lengths(header.len(), body.len())?;
    let lengths = [header.len(), body.len()].map(|length| (length as u32).to_be_bytes());
    Ok([&lengths[0][..], &lengths[1][..], &header, body].concat())
}

/// The lengths of the header and the body that follow these bytes.
pub fn lengths(prefix: [u8; 8]) -> io::Result<(usize, usize)> {
    let both = u64::from_be_bytes(prefix);
    check_lengths((both >> 32) as usize, (both & 0xffff_ffff) as usize)
}

fn check_lengths(header: usize, body: usize) -> io::Result<(usize, usize)> {
    if header > LARGEST_HEADER || body > LARGEST_BODY {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the message is too large, or is no frame"));
    }
    Ok((header, body))
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope<T> {
    pub id: u64,
    pub content: T,
}

pub type Reply = Result<serde_json::Value, Fault>;

#[derive(Debug, Serialize, Deserialize)]
pub struct Fault {
    pub message: String,
    pub disk_full: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub version: u32,
    pub network_namespace: Option<String>,
}

/// Equal in two processes that share a loopback interface.
pub fn network_namespace() -> Option<String> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(format!("{} {}", boot.trim(), std::fs::read_link("/proc/self/ns/net").ok()?.display()))
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    Heartbeat,
    Exit,
    Read {
        path: String,
    },
    ReadRange {
        path: String,
        offset: u64,
        length: u64,
    },
    Append {
        path: String,
    },
    Write {
        path: String,
    },
    /// The body holds the files one after another; these are their names and lengths.
    WriteDir {
        path: String,
        files: Vec<(String, usize)>,
    },
    List {
        path: String,
    },
    Exists {
        path: String,
    },
    MakeDir {
        path: String,
    },
    Rename {
        from: String,
        to: String,
    },
    /// Answers `false`, and changes nothing, if `to` exists.
    TakeDir {
        from: String,
        to: String,
    },
    GiveDir {
        path: String,
        uid: u32,
        gid: u32,
    },
    ReturnDir {
        from: String,
        to: String,
    },
    RenameIfFree {
        from: String,
        to: String,
    },
    Remove {
        path: String,
    },
    Disk {
        path: String,
    },
    FsyncLatency {
        path: String,
    },
    Lock {
        holder: String,
    },
    Facts,
    MissingModules {
        names: Vec<String>,
    },
    PortOwner {
        port: Port,
    },
    Resolve {
        name: String,
        limit: Duration,
    },
    HttpGet {
        port: u16,
        path: String,
    },
    Listen {
        address: Ipv4Addr,
        ports: Vec<Port>,
    },
    StopListening,
    Reach {
        targets: Vec<Target>,
        limit: Duration,
    },
    /// Answered by the MAC address that claims it, if any.
    WhoHas {
        address: Ipv4Addr,
        link: String,
    },
    /// For all peers at once. Answered by those that were heard.
    ExchangeVrrp {
        own: Ipv4Addr,
        peers: BTreeSet<Ipv4Addr>,
        limit: Duration,
    },
    Filtering {
        flows: Vec<Flow>,
    },
    Label {
        path: String,
    },
    Denied {
        accesses: Vec<Access>,
    },
    /// Answered by [`Opened`].
    ReceiveImages {
        data_dir: String,
        docker_socket: String,
    },
    /// The body lists blobs of this host's store, which one other host may fetch. Answered by [`Offer`].
    OfferBlobs {
        data_dir: String,
        address: Ipv4Addr,
    },
    /// The body is the same list. Answered by the sizes of those that the store lacked.
    FetchBlobs {
        data_dir: String,
        from: Ipv4Addr,
        offer: Offer,
        /// How far the other host may fall behind the slowest rate that is put up with.
        grace: Duration,
    },
}

pub type Pass = [u8; 32];

/// A port on the host's loopback that serves one connection, which begins with `pass`.
#[derive(Serialize, Deserialize)]
pub struct Opened {
    pub port: u16,
    pub pass: Pass,
}

/// A port on the host's cluster address that serves one TLS connection, which begins with `pass`.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    pub port: u16,
    /// Made for this connection alone. In DER.
    pub certificate: Vec<u8>,
    pub pass: Pass,
}

impl std::fmt::Debug for Offer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Offer").field("port", &self.port).finish_non_exhaustive()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub is_dir: bool,
    pub size: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lock {
    Held,
    Busy { holder: String },
}

/// The file system that holds a path, or will once it is made.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Disk {
    /// Equal for paths on one file system.
    pub device: u64,
    pub free: u64,
    pub total: u64,
    pub free_inodes: u64,
    /// Zero where the file system has no fixed number.
    pub total_inodes: u64,
    pub read_only: bool,
    pub no_exec: bool,
}

/// What small appends cost when each is followed by `fdatasync`, as in etcd's log.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FsyncLatency {
    pub mean: Duration,
    pub worst: Duration,
    pub samples: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Facts {
    pub hostname: String,
    /// Empty if the host has none.
    pub machine_id: String,
    /// Differs after every reboot.
    #[serde(default)]
    pub boot: String,
    /// Without those that have no IPv4 address.
    pub interfaces: Vec<Interface>,
    /// The main table's, but for those into keelson's own tunnel.
    pub routes: Vec<Route>,
    /// From `/etc/resolv.conf`.
    pub nameservers: Vec<String>,
    /// From `/run/systemd/resolve/resolv.conf`: what systemd-resolved itself asks.
    pub resolved_nameservers: Vec<String>,
    /// The `search`, `domain` and `options` lines of `/etc/resolv.conf`.
    #[serde(default)]
    pub resolver_settings: Vec<String>,
    pub systemd: bool,
    /// Whether a process can lower its OOM score and raise its hard limits.
    pub cap_sys_resource: bool,
    /// Whether `nf_conntrack_max` can be set, which it cannot inside a network namespace.
    pub initial_network_namespace: bool,
    /// Bytes of swap that are switched on.
    pub swap: u64,
    /// IPVS has virtual servers, and they are not kube-proxy's.
    pub balances_load: bool,
    pub listening: BTreeSet<Port>,
    pub cgroup_controllers: BTreeSet<String>,
    /// By registry, the names of the files in its directory under `/etc/docker/certs.d`.
    #[serde(default)]
    pub docker_certificates: BTreeMap<String, Vec<String>>,
    /// `/etc/hosts` is absent, or gives `localhost` no loopback address.
    #[serde(default)]
    pub lacks_localhost: bool,
    /// Where fapolicyd enforces, the directories from which it lets any program run.
    #[serde(default)]
    pub fapolicyd_allows: Option<Vec<String>>,
    #[serde(default)]
    pub selinux: Option<Selinux>,
}

impl Facts {
    pub fn interface_with(&self, address: Ipv4Addr) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.addresses.iter().any(|net| net.addr() == address))
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    /// Each address with its prefix length.
    pub addresses: Vec<Ipv4Net>,
    pub mtu: u32,
    pub driver: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub destination: Ipv4Net,
    pub gateway: Option<Ipv4Addr>,
    pub interface: String,
    pub metric: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Port {
    Tcp(u16),
    Udp(u16),
    /// A protocol of its own, with no ports.
    Vrrp,
}

pub const VRRP: u8 = 112;

impl Port {
    pub fn number(self) -> u16 {
        match self {
            Port::Tcp(number) | Port::Udp(number) => number,
            Port::Vrrp => 0,
        }
    }

    /// As the IP header has it.
    pub fn protocol(self) -> u8 {
        match self {
            Port::Tcp(_) => 6,
            Port::Udp(_) => 17,
            Port::Vrrp => VRRP,
        }
    }
}

impl std::fmt::Display for Port {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Port::Tcp(number) => write!(f, "TCP {number}"),
            Port::Udp(number) => write!(f, "UDP {number}"),
            Port::Vrrp => write!(f, "VRRP (IP protocol {VRRP})"),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    Tcp(SocketAddrV4),
    /// Another probe listens there. `tag` is what it reports having heard; `mtu` is the packet size to try.
    Udp {
        to: SocketAddrV4,
        tag: u32,
        mtu: u32,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Open,
    /// Open, but not to packets of the size tried. `signalled` if the path says so by ICMP.
    Narrow {
        mtu: u32,
        signalled: bool,
    },
    Refused,
    /// No answer of any kind.
    Dropped,
    /// The kernel's words: no route, or a firewall that rejects.
    Unreachable(String),
}

/// New connections that will arrive at a host. Their links and addresses need not exist yet.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flow {
    pub sources: Vec<Ipv4Addr>,
    pub destination: Ipv4Addr,
    pub port: Port,
    /// `None` if they are the host's own.
    pub in_link: Option<String>,
    /// `None` if they are for the host itself.
    pub out_link: Option<String>,
    /// Whether the destination has replaced a Service's address.
    pub through_service: bool,
}

/// What a host's firewall would do to some flows.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Filtering {
    pub blocks: Vec<Block>,
    /// ufw is on, and may keep its rules in legacy iptables, which are not read.
    pub legacy_ufw: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Block {
    /// An index into the flows that were asked about.
    pub flow: usize,
    pub sources: Vec<Ipv4Addr>,
    pub firewall: Firewall,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Firewall {
    Ufw,
    /// With the zone that the host's own incoming traffic fell into.
    Firewalld {
        zone: Option<String>,
        /// A zone claimed it for its source address, and so may come before `trusted`.
        by_source: bool,
    },
    Iptables,
    /// With the family, table and name of the chain on the hook.
    Nftables {
        chain: String,
    },
}

impl std::fmt::Display for Firewall {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Firewall::Ufw => f.write_str("ufw"),
            Firewall::Firewalld { .. } => f.write_str("firewalld"),
            Firewall::Iptables => f.write_str("iptables"),
            Firewall::Nftables { chain } => write!(f, "the nftables chain `{chain}`"),
        }
    }
}
