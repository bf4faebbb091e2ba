//! The link that carries pod traffic between nodes, and the MTU that follows from it.

use std::net::Ipv4Addr;

use keelson_core::node::AgentNetwork;

use super::netlink::{Link, Route};

/// The outer IPv4, UDP and VXLAN headers, and the inner Ethernet one.
const VXLAN_OVERHEAD: u32 = 50;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Uplink {
    pub pod_mtu: u32,
    /// The node's address, unless it is translated somewhere outside the host.
    pub local: Option<Ipv4Addr>,
}

pub(super) fn holder(links: &[Link], address: Ipv4Addr) -> Option<&Link> {
    links.iter().find(|link| link.addresses.iter().any(|own| own.addr() == address))
}

pub(super) fn choose(
    network: &AgentNetwork,
    address: Ipv4Addr,
    links: &[Link],
    routes: &[Route],
) -> Result<Uplink, String> {
    let holder = holder(links, address);
    let real_holder = holder.filter(|link| !link.loopback);
    let link = match &network.interface {
        Some(name) => {
            let named = links.iter().find(|link| link.name == *name);
            let named = named.ok_or_else(|| format!("the host has no interface {name:?}"))?;
            // Peers send to the node's address, so traffic would quietly take another network than the one named.
            if let Some(holder) = real_holder.filter(|holder| holder.index != named.index) {
                return Err(format!(
                    "the pod network is to use {name}, but the node's address {address} is on {}: \
                     set the node's internal_address to its address on {name}",
                    holder.name
                ));
            }
            named
        }
        None => {
            let default = routes.iter().find(|route| route.to.prefix_len() == 0).and_then(|route| route.link);
            let link = real_holder.or_else(|| links.iter().find(|link| Some(link.index) == default));
            link.ok_or_else(|| {
                format!("no interface has the node's address {address}, and there is no default route")
            })?
        }
    };
    let overhead = if network.vxlan.is_some() { VXLAN_OVERHEAD } else { 0 };
    let pod_mtu = network.mtu.unwrap_or(link.mtu.saturating_sub(overhead));
    Ok(Uplink { pod_mtu, local: holder.map(|_| address) })
}

#[cfg(test)]
mod tests {
    use keelson_core::node::Vxlan;

    use super::*;

    fn chosen(network: &AgentNetwork, address: &str, routes: &[Route]) -> Result<(u32, bool), String> {
        let link = |index, name: &str, mtu, address: &str| Link {
            index,
            name: name.into(),
            mtu,
            loopback: name == "lo",
            addresses: vec![address.parse().unwrap()],
            ..Link::default()
        };
        let links = [
            link(1, "lo", 65536, "203.0.113.1/32"),
            link(2, "eth0", 1500, "198.51.100.1/24"),
            link(3, "eth1", 9000, "192.0.2.1/24"),
        ];
        choose(network, address.parse().unwrap(), &links, routes)
            .map(|link| (link.pod_mtu, link.local.is_some()))
    }

    fn vxlan() -> AgentNetwork {
        AgentNetwork {
            vxlan: Some(Vxlan { port: 8472, vni: 1 }),
            interface: None,
            mtu: None,
            enforce_policy: true,
            is_beside_flannel: false,
        }
    }

    #[test]
    fn the_mtu_comes_from_the_link_with_the_nodes_address() {
        assert_eq!(chosen(&vxlan(), "192.0.2.1", &[]), Ok((8950, true)));
        assert_eq!(chosen(&AgentNetwork { vxlan: None, ..vxlan() }, "192.0.2.1", &[]), Ok((9000, true)));
        assert_eq!(chosen(&AgentNetwork { mtu: Some(1300), ..vxlan() }, "192.0.2.1", &[]), Ok((1300, true)));
    }

    #[test]
    fn an_address_on_loopback_or_behind_nat_uses_the_default_routes_link() {
        let default = [Route { link: Some(2), ..Route::default() }];
        assert_eq!(chosen(&vxlan(), "203.0.113.1", &default), Ok((1450, true)));
        assert_eq!(chosen(&vxlan(), "203.0.113.9", &default), Ok((1450, false)));
        assert!(chosen(&vxlan(), "203.0.113.9", &[]).unwrap_err().contains("no default route"));
    }

    #[test]
    fn a_named_interface_must_be_the_one_that_peers_send_to() {
        let named =
            |name: &str| chosen(&AgentNetwork { interface: Some(name.into()), ..vxlan() }, "192.0.2.1", &[]);
        assert_eq!(named("eth1"), Ok((8950, true)));
        assert!(named("eth0").unwrap_err().contains("internal_address"));
        assert!(named("eth7").unwrap_err().contains("no interface"));
    }
}
