//! What `up` and the programs on a node agree on: paths, ports and the agent's files.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

pub const API_PORT: u16 = 6443;
/// The agent answers `GET /healthz` and `GET /network` here, on loopback.
pub const AGENT_PORT: u16 = 10247;
/// The agent answers `GET /metrics/COMPONENT` here, over TLS on the node's address.
pub const METRICS_PORT: u16 = 10246;
/// The agent serves the node's images to containerd here, on loopback. Only root can listen on so low a port, so
/// nobody else can answer in the agent's place.
pub const MIRROR_PORT: u16 = 290;
/// containerd looks for a registry's settings here first. The agent writes those that name its mirror.
pub const MIRROR_HOSTS: &str = "/run/keelson/mirror";

pub const RUN_DIR: &str = "/run/keelson";
pub const CONTAINERD_SOCKET: &str = "/run/keelson/containerd.sock";
pub const CONTAINERD_STATE: &str = "/run/keelson/containerd";
/// Shims move here, out of the `containerd` container's cgroup, so that pods outlive it.
pub const SHIM_CGROUP: &str = "/keelson-shims";
pub const KUBELET_DIR: &str = "/var/lib/kubelet";
pub const CNI_CONFIG_DIR: &str = "/etc/cni/net.d";
pub const CNI_BIN_DIR: &str = "/opt/cni/bin";

/// Names the host directory that holds a container's files. It is outside the hash, which is part of it.
pub const FILES_VARIABLE: &str = "KEELSON_FILES";

/// Where a component that runs in the host's file system finds its files: a link to [`FILES_VARIABLE`].
pub fn files_link(component: &str) -> String {
    format!("{RUN_DIR}/files/{component}")
}

/// `agent.json`. Beside it lies `kubeconfig`, for the agent's read-only identity.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentConfig {
    pub node: String,
    pub address: Ipv4Addr,
    pub data_dir: String,
    /// What `127.0.0.1:6443` is spread over. Empty on a node with an API server of its own.
    pub proxy_to: Vec<Ipv4Addr>,
    pub pod_range: Ipv4Net,
    pub service_range: Ipv4Net,
    /// `None` leaves the pod network to an addon.
    pub network: Option<AgentNetwork>,
    pub dns_address: Ipv4Addr,
    pub dns_domain: String,
    /// Kernel modules that kube-proxy needs, and cannot load from its container.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub proxy_modules: Vec<String>,
    /// What it relays on [`METRICS_PORT`]: the URL on loopback, by component.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub metrics: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AgentNetwork {
    /// `None` routes directly.
    pub vxlan: Option<Vxlan>,
    pub interface: Option<String>,
    pub mtu: Option<u32>,
    pub enforce_policy: bool,
    /// Some nodes may still run flannel, and say on their Node where their tunnel ends.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_beside_flannel: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vxlan {
    pub port: u16,
    pub vni: u32,
}

/// What keepalived labels its addresses with. Programs that list interfaces show it as one.
pub const VIRTUAL_LABEL: &str = "keelson-virtual";

/// An entry of `addresses.json`, from which a node runs keepalived.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub address: Ipv4Addr,
    /// The cluster addresses of all nodes that may hold it, this one's among them.
    pub holders: Vec<Ipv4Addr>,
    /// Where this node's ingress controller answers. `None` follows its API server.
    pub ingress_port: Option<u16>,
}

/// The answer to `GET /network`: what was just tried from inside this node's pod network.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkReport {
    /// Why this node's pod network is not set up.
    pub not_ready: Option<String>,
    pub peers: Vec<PeerReport>,
    /// Why this node has no Services: kube-proxy's rules are missing, or could not be looked for.
    pub services_error: Option<String>,
    /// Why no API server answered at the `kubernetes` Service's address. The first release's agents do not try.
    #[serde(default)]
    pub api_error: Option<String>,
    /// Why the `kubernetes` Service's name did not resolve through the cluster's DNS address.
    pub dns_error: Option<String>,
    /// Why NetworkPolicy is not enforced although it should be.
    pub policy_error: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerReport {
    pub node: String,
    pub reach: Reach,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reach {
    Works,
    /// Small packets pass and full-sized ones do not.
    SmallPacketsOnly,
    Fails(String),
}

/// On a Node, flannel's annotation with its tunnel's VNI and MAC address.
pub const FLANNEL_DATA: &str = "flannel.alpha.coreos.com/backend-data";
/// The one with the address to which other nodes send the tunnel's packets.
pub const FLANNEL_ADDRESS: &str = "flannel.alpha.coreos.com/public-ip";

/// Derived from a node's pod range, so that no node has to publish its own.
pub fn tunnel_mac(pods: Ipv4Net) -> [u8; 6] {
    let [a, b, c, d] = pods.network().octets();
    [0x0e, 0x6c, a, b, c, d]
}

/// What `keelson-seed hand-over` is to do on a node that passes between RKE and keelson.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Handover {
    /// Gives keelson's containerd those of these images that Docker has.
    CopyImages { docker_socket: String, images: Vec<String> },
    /// Ends what RKE's pods and kube-proxy left. `replaces_network` also takes flannel's and Calico's part away.
    FromRke { kubelet_root: String, replaces_network: bool },
    /// Ends what keelson's left.
    ToRke { kubelet_root: String },
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_releases_report_is_understood() {
        let report =
            r#"{"not_ready":null,"peers":[],"services_error":null,"dns_error":null,"policy_error":null}"#;
        assert_eq!(serde_json::from_str::<NetworkReport>(report).unwrap(), NetworkReport::default());
    }
}
