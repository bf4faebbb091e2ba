//! Which node has which pod addresses. Everything else about the network is derived from this.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1;
use keelson_core::node::{AgentConfig, FLANNEL_ADDRESS, FLANNEL_DATA};
use serde::{Deserialize, Serialize};

use crate::files;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Node {
    pub name: String,
    pub address: Option<Ipv4Addr>,
    pub pods: Option<Ipv4Net>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub flannel: Option<TunnelEnd>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct TunnelEnd {
    pub address: Ipv4Addr,
    /// `None` where flannel routes directly.
    pub mac: Option<[u8; 6]>,
}

impl TunnelEnd {
    fn of_flannel(annotations: &BTreeMap<String, String>) -> Option<Self> {
        let data: serde_json::Value = serde_json::from_str(annotations.get(FLANNEL_DATA)?).ok()?;
        let mac =
            data["VtepMAC"].as_str().and_then(|mac| hex::decode(mac.replace(':', "")).ok()?.try_into().ok());
        Some(Self { address: annotations.get(FLANNEL_ADDRESS)?.parse().ok()?, mac })
    }
}

impl Node {
    /// Outside an adoption, flannel's annotations are left over from one, or from RKE's snapshot.
    pub(crate) fn flannel_end(&self, config: &AgentConfig) -> Option<TunnelEnd> {
        let is_beside_flannel = config.network.as_ref().is_some_and(|network| network.is_beside_flannel);
        self.flannel.filter(|_| is_beside_flannel)
    }
}

impl From<v1::Node> for Node {
    fn from(node: v1::Node) -> Self {
        let (spec, status) = (node.spec.unwrap_or_default(), node.status.unwrap_or_default());
        let mut ranges = spec.pod_cidrs.into_iter().flatten().chain(spec.pod_cidr);
        let mut addresses =
            status.addresses.into_iter().flatten().filter(|entry| entry.type_ == "InternalIP");
        Self {
            flannel: node.metadata.annotations.as_ref().and_then(TunnelEnd::of_flannel),
            name: node.metadata.name.unwrap_or_default(),
            address: addresses.find_map(|entry| entry.address.parse().ok()),
            pods: ranges.find_map(|range| range.parse().ok()),
        }
    }
}

/// One node's part of the pod range. Its first three addresses are the node's own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Share(Ipv4Net);

impl Share {
    fn of(node: &Node, pod_range: Ipv4Net) -> Result<Self, String> {
        let name = &node.name;
        match node.pods {
            None => Err(format!("kube-controller-manager has not given node {name} a pod range yet")),
            Some(pods) if !pod_range.contains(&pods) => {
                Err(format!("node {name} has the pod range {pods}, outside the cluster's {pod_range}"))
            }
            Some(pods) if pods.prefix_len() > 29 => {
                Err(format!("node {name}'s pod range {pods} has no room for a pod"))
            }
            Some(pods) => Ok(Self(pods.trunc())),
        }
    }

    pub(crate) fn range(self) -> Ipv4Net {
        self.0
    }

    fn nth(self, index: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.0.network().to_bits() + index)
    }

    pub(crate) fn tunnel(self) -> Ipv4Addr {
        self.nth(0)
    }

    pub(crate) fn gateway(self) -> Ipv4Addr {
        self.nth(1)
    }

    pub(crate) fn canary(self) -> Ipv4Addr {
        self.nth(2)
    }

    pub(crate) fn first_pod(self) -> Ipv4Addr {
        self.nth(3)
    }

    pub(crate) fn tunnel_mac(self) -> [u8; 6] {
        keelson_core::node::tunnel_mac(self.0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Peer {
    pub address: Ipv4Addr,
    pub share: Share,
    pub mac: [u8; 6],
    /// It has no canary.
    pub runs_flannel: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Topology {
    pub own: Share,
    /// By name, each with the reason if it cannot be routed to.
    pub peers: Vec<(String, Result<Peer, String>)>,
}

impl Topology {
    pub(crate) fn new(nodes: &[Node], config: &AgentConfig) -> Result<Self, String> {
        let (own_name, pod_range) = (config.node.as_str(), config.pod_range);
        let own = nodes.iter().find(|node| node.name == own_name);
        let own = own.ok_or_else(|| format!("the kubelet has not registered node {own_name} yet"))?;
        let own = Share::of(own, pod_range)?;
        let peer = |node: &Node| {
            let share = Share::of(node, pod_range)?;
            if share.0.contains(&own.0) || own.0.contains(&share.0) {
                return Err(format!("node {}'s pod range {} overlaps this node's", node.name, share.0));
            }
            let address = node.address.ok_or_else(|| format!("node {} has no InternalIP yet", node.name))?;
            // An adopted node has the annotations too, for flannel's sake.
            Ok(match node.flannel_end(config).filter(|end| end.mac != Some(share.tunnel_mac())) {
                Some(end) => Peer {
                    address: end.address,
                    share,
                    mac: end.mac.unwrap_or(share.tunnel_mac()),
                    runs_flannel: true,
                },
                None => Peer { address, share, mac: share.tunnel_mac(), runs_flannel: false },
            })
        };
        let others = nodes.iter().filter(|node| node.name != own_name);
        let mut peers: Vec<_> = others.map(|node| (node.name.clone(), peer(node))).collect();
        peers.sort_by(|left, right| left.0.cmp(&right.0));
        Ok(Self { own, peers })
    }

    pub(crate) fn routable(&self) -> impl Iterator<Item = Peer> {
        self.peers.iter().filter_map(|(_, peer)| peer.as_ref().ok().copied())
    }
}

/// The nodes as last seen, from which the network is rebuilt while the API server is away.
#[derive(Serialize, Deserialize)]
struct Remembered {
    version: u32,
    nodes: Vec<Node>,
}

fn path(data_dir: &Path) -> PathBuf {
    data_dir.join("agent/nodes.json")
}

pub(crate) fn remember(data_dir: &Path, nodes: &[Node]) -> Result<()> {
    let json = serde_json::to_vec(&Remembered { version: 1, nodes: nodes.to_vec() })
        .context("cannot record the nodes")?;
    files::write(&path(data_dir), &json, 0o600)
}

/// A file that is damaged or from a later version counts as none: the API server has the truth.
pub(crate) fn recall(data_dir: &Path) -> Option<Vec<Node>> {
    let remembered: Remembered = serde_json::from_slice(&std::fs::read(path(data_dir)).ok()?).ok()?;
    (remembered.version == 1).then_some(remembered.nodes)
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub(crate) fn share(range: &str) -> Share {
        Share(range.parse().unwrap())
    }

    fn node(name: &str, address: &str, pods: &str) -> Node {
        Node { name: name.into(), address: address.parse().ok(), pods: pods.parse().ok(), flannel: None }
    }

    pub(crate) fn config(node: &str, is_beside_flannel: bool) -> AgentConfig {
        let config = serde_json::json!({
            "node": node, "address": "192.0.2.1", "data_dir": "", "proxy_to": [], "pod_range": "10.42.0.0/16",
            "service_range": "10.43.0.0/16", "dns_address": "10.43.0.10", "dns_domain": "",
            "network": {"enforce_policy": true, "is_beside_flannel": is_beside_flannel},
        });
        serde_json::from_value(config).unwrap()
    }

    #[test]
    fn a_flannel_node_is_reached_as_it_says_but_only_during_an_adoption() {
        let annotated = |number: u8, mac: &str| {
            let annotations = serde_json::json!({
                FLANNEL_DATA: format!(r#"{{"VNI":1,"VtepMAC":"{mac}"}}"#), FLANNEL_ADDRESS: format!("198.51.100.{number}"),
            });
            let flannel = TunnelEnd::of_flannel(&serde_json::from_value(annotations).unwrap());
            Node {
                flannel,
                ..node(&format!("n{number}"), &format!("192.0.2.{number}"), &format!("10.42.{number}.0/24"))
            }
        };
        let nodes = [annotated(1, "x"), annotated(2, "aa:bb:cc:00:11:22"), annotated(3, "0e:6c:0a:2a:03:00")];
        let ends = |is_beside_flannel| {
            let topology = Topology::new(&nodes, &config("n1", is_beside_flannel)).unwrap();
            Vec::from_iter(
                topology.routable().map(|peer| (peer.address.octets()[0], peer.mac[0], peer.runs_flannel)),
            )
        };
        assert_eq!(ends(true), [(198, 0xaa, true), (192, 0x0e, false)]);
        assert_eq!(ends(false), [(192, 0x0e, false); 2]);
    }

    #[test]
    fn a_node_with_a_wrong_range_gets_no_route_and_does_not_stop_the_others() {
        let nodes = [
            node("own", "192.0.2.1", "10.42.0.0/24"),
            node("good", "192.0.2.2", "10.42.1.0/24"),
            node("new", "192.0.2.3", ""),
            node("outside", "192.0.2.4", "0.0.0.0/0"),
            node("overlapping", "192.0.2.5", "10.42.0.0/23"),
            node("tiny", "192.0.2.6", "10.42.255.255/32"),
            node("unaddressed", "", "10.42.7.0/24"),
        ];
        let topology = Topology::new(&nodes, &config("own", false)).unwrap();
        let share = share("10.42.1.0/24");
        let good = Peer {
            address: "192.0.2.2".parse().unwrap(),
            share,
            mac: share.tunnel_mac(),
            runs_flannel: false,
        };
        assert_eq!((topology.routable().collect::<Vec<_>>(), topology.peers.len()), (vec![good], 6));
        assert!(
            Topology::new(&nodes, &config("new", false)).unwrap_err().contains("kube-controller-manager")
        );
        assert!(Topology::new(&nodes, &config("absent", false)).unwrap_err().contains("kubelet"));
    }

    /// Nodes of different versions must agree on these during an upgrade.
    #[test]
    fn derived_addresses_never_change() {
        let share = share("10.42.3.128/25");
        let addresses = [share.tunnel(), share.gateway(), share.canary(), share.first_pod()];
        assert_eq!(addresses.map(|address| address.octets()[3]), [128, 129, 130, 131]);
        assert_eq!(share.tunnel_mac(), [0x0e, 0x6c, 10, 42, 3, 128]);
    }

    #[test]
    fn the_first_stored_format_is_still_read_and_written() {
        let frozen = r#"{"version":1,"nodes":[{"name":"a","address":"192.0.2.1","pods":"10.42.0.0/24"}]}"#;
        let (temp, nodes) = (tempfile::tempdir().unwrap(), [node("a", "192.0.2.1", "10.42.0.0/24")]);
        remember(temp.path(), &nodes).unwrap();
        assert_eq!(std::fs::read_to_string(path(temp.path())).unwrap(), frozen);
        assert_eq!(recall(temp.path()).unwrap(), nodes);
        std::fs::write(path(temp.path()), &frozen[..20]).unwrap();
        assert_eq!(recall(temp.path()), None);
    }
}
