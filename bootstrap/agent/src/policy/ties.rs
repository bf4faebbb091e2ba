//! The nftables table that ties each pod's addresses to its own link, so that policies can trust them.
//!
//! Only the bridge family sees which port a frame came in by. The table also marks the frames that may pass
//! the [gates](super::gates): untagged IPv4 and ARP, and to a pod only what is addressed to it.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

use super::gates::PASS;
use crate::network::leases::Tie;
use crate::network::topology::Share;
use crate::network::{BRIDGE_MAC, CANARY_LINK, CANARY_MAC};

pub(crate) const NAME: &str = "bridge keelson-links";

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Ties {
    range: Ipv4Net,
    gateway: Ipv4Addr,
    all: Vec<Tie>,
}

struct Set {
    name: &'static str,
    /// For `typeof`. Older versions of `nft` crash on a set that ours declares with `type`.
    key: &'static str,
    elements: Vec<String>,
}

impl Ties {
    pub(super) fn new(own: Share, mut pods: Vec<Tie>) -> Self {
        pods.push(Tie { address: own.canary(), link: CANARY_LINK.to_owned(), mac: CANARY_MAC });
        pods.sort();
        Self { range: own.range(), gateway: own.gateway(), all: pods }
    }

    pub(super) fn has(&self, link: &str) -> bool {
        self.all.iter().any(|tie| tie.link == link)
    }

    fn sets(&self) -> [Set; 5] {
        let set = |name, key, element: fn(&Tie) -> String| Set {
            name,
            key,
            elements: self.all.iter().map(element).collect(),
        };
        let mut macs = set("macs", "ether saddr", |tie| mac(tie.mac));
        macs.elements.push(mac(BRIDGE_MAC));
        let mut addresses = set("addresses", "ip saddr", |tie| tie.address.to_string());
        addresses.elements.push(self.gateway.to_string());
        [
            macs,
            addresses,
            set("links", "iifname", |tie| format!("\"{}\"", tie.link)),
            set("link-macs", "iifname . ether saddr", |tie| format!("\"{}\" . {}", tie.link, mac(tie.mac))),
            set("link-addresses", "iifname . ip saddr", |tie| format!("\"{}\" . {}", tie.link, tie.address)),
        ]
    }

    /// Turns whatever is there into this table, with no moment between.
    ///
    /// Not every kernel can tell a frame's bridge, so no rule may touch what is not the pods'. A pod whose
    /// link is not tied yet may use only addresses that are nobody's, to which the policies allow nothing.
    pub(super) fn script(&self) -> String {
        let mut script = format!("add table {NAME}\nflush table {NAME}\n");
        for Set { name, key, elements } in self.sets() {
            script += &format!("add set {NAME} {name} {{ typeof {key}; }}\nflush set {NAME} {name}\n");
            script += &format!("add element {NAME} {name} {{ {} }}\n", elements.join(", "));
        }
        let (range, pass) = (self.range, format!("meta mark set meta mark | {PASS:#x}"));
        script += &format!(
            "table {NAME} {{
  chain tied {{
    iifname . ether saddr != @link-macs drop
    ether type ip iifname . ip saddr @link-addresses accept
    ether type arp iifname . arp saddr ip @link-addresses accept
    drop
  }}
  chain untied {{
    ether saddr @macs drop
    ip saddr @addresses drop
    arp saddr ip @addresses drop
  }}
  chain prerouting {{
    type filter hook prerouting priority filter; policy accept;
    iifname @links goto tied
    iifname \"veth*\" goto untied
  }}
  chain input {{
    type filter hook input priority filter; policy accept;
    ether type ip ip saddr {range} {pass}
    ether type arp arp saddr ip {range} {pass}
  }}
  chain forward {{
    type filter hook forward priority filter; policy accept;
    oifname @links ip saddr != {range} drop
  }}
  chain postrouting {{
    type filter hook postrouting priority filter; policy accept;
    ether type ip oifname . ip daddr @link-addresses {pass}
    ether type arp oifname @links {pass}
  }}
}}
"
        );
        script
    }
}

fn mac(bytes: [u8; 6]) -> String {
    bytes.map(|byte| format!("{byte:02x}")).join(":")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::topology::tests::share;

    #[test]
    fn each_address_belongs_to_one_link_and_the_gateways_to_none() {
        let pod =
            Tie { address: Ipv4Addr::new(10, 42, 1, 3), link: "veth1".into(), mac: [2, 0, 0, 0, 0, 10] };
        let script = Ties::new(share("10.42.1.0/24"), vec![pod]).script();
        for elements in [
            r#"link-addresses { "keelson-canary" . 10.42.1.2, "veth1" . 10.42.1.3 }"#,
            r#"link-macs { "keelson-canary" . 0e:6b:00:00:00:02, "veth1" . 02:00:00:00:00:0a }"#,
            "addresses { 10.42.1.2, 10.42.1.3, 10.42.1.1 }",
        ] {
            assert!(script.contains(&format!("add element {NAME} {elements}\n")), "{script}");
        }
        assert!(script.lines().filter(|line| line.starts_with("add set")).all(|set| set.contains("typeof")));
    }
}
