//! The nftables table that enforces policies, and the script that puts it in place.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use aws_lc_rs::digest::{SHA256, digest};

use super::model::Protocol;
use super::spans::Spans;
use crate::network::BRIDGE;

pub(crate) const NAME: &str = "inet keelson-policy";
/// The bit of the packet mark that says that this table has let a packet through. Without it, the firewall's
/// table drops the packet.
pub(crate) const JUDGED: u32 = 0x1000_0000;
/// nftables refuses a longer comment.
const LONGEST_COMMENT: usize = 120;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Egress,
    Ingress,
}

pub(super) enum Ports {
    /// Any protocol, too.
    Any,
    Numbered(Protocol, Spans),
    /// Each receiver with its own number.
    Named(Protocol, BTreeSet<(Ipv4Addr, u16)>),
}

pub(super) struct Allow {
    pub why: String,
    /// The node's own pods that this is about.
    pub pods: Spans,
    /// `None` is anyone.
    pub peers: Option<Spans>,
    pub ports: Ports,
}

/// The default lets no pod talk.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Table {
    /// A set is named for its content, so that equal ones are shared and an unchanged one is not sent again.
    sets: BTreeMap<String, String>,
    egress: Vec<String>,
    ingress: Vec<String>,
}

impl Table {
    pub(super) fn allow(&mut self, direction: Direction, allow: Allow) {
        let (own, other) =
            if direction == Direction::Egress { ("saddr", "daddr") } else { ("daddr", "saddr") };
        let addresses =
            |field, spans: &Spans| (format!("ip {field}"), INTERVALS, spans.elements(Ipv4Addr::from_bits));
        let mut matches = vec![addresses(own, &allow.pods)];
        matches.extend(allow.peers.iter().map(|peers| addresses(other, peers)));
        matches.extend(match allow.ports {
            Ports::Any => None,
            Ports::Numbered(protocol, ports) => {
                Some((port_field(protocol).into(), PORTS, ports.elements(|port| port)))
            }
            Ports::Named(protocol, targets) => {
                let targets = targets.iter().map(|(address, port)| format!("{address} . {port}")).collect();
                Some((format!("ip daddr . {}", port_field(protocol)), TARGETS, targets))
            }
        });
        self.add_rule(direction, matches, &allow.why);
    }

    /// A pod's connection to itself shows here when it goes through a Service, and no policy blocks it.
    pub(super) fn allow_itself(&mut self, direction: Direction, pods: impl Iterator<Item = Ipv4Addr>) {
        let pairs = pods.map(|address| format!("{address} . {address}")).collect();
        self.add_rule(direction, vec![("ip saddr . ip daddr".into(), PAIRS, pairs)], "a pod to itself");
    }

    /// Each match is a field, the kind of set it is looked up in, and the set's elements.
    fn add_rule(&mut self, direction: Direction, matches: Vec<(String, &str, Vec<String>)>, why: &str) {
        if matches.iter().any(|(_, _, elements)| elements.is_empty()) {
            return;
        }
        let mut rule = String::new();
        for (field, kind, elements) in matches {
            let set = format!("{kind} elements = {{ {} }}", elements.join(", "));
            let name = format!("s{}", hex::encode(&digest(&SHA256, set.as_bytes()).as_ref()[..15]));
            rule += &format!("{field} @{name} ");
            self.sets.insert(name, set);
        }
        let plain = |letter: &char| letter.is_ascii_alphanumeric() || " ./-".contains(*letter);
        let why: String = why.chars().filter(plain).take(LONGEST_COMMENT).collect();
        let chain = if direction == Direction::Egress { &mut self.egress } else { &mut self.ingress };
        chain.push(format!("{rule}return comment \"{why}\""));
    }

    /// One transaction that turns the table that `nft --terse list table` showed as `outline` into this one.
    ///
    /// The table is not deleted and made again: a packet could slip between its two hooks.
    pub fn script(&self, outline: &str) -> String {
        let present: BTreeSet<_> =
            outline.lines().filter_map(|line| line.trim().strip_prefix("set ")?.split(' ').next()).collect();
        let mut script = format!("add table {NAME}\nflush table {NAME}\ntable {NAME} {{\n");
        for (name, set) in self.sets.iter().filter(|(name, _)| !present.contains(name.as_str())) {
            script += &format!("  set {name} {{ {set} }}\n");
        }
        for (name, rules) in [("from-pod", &self.egress), ("to-pod", &self.ingress)] {
            script += &format!("  chain {name} {{\n");
            script.extend(rules.iter().map(|rule| format!("    {rule}\n")));
            script += "    drop\n  }\n";
        }
        // Forwarded packets only, so a pod and its own node always get through. This comes after kube-proxy
        // has put a pod's address in place of a Service's, or has refused the packet.
        script += &format!(
            "  chain forward {{
    type filter hook forward priority filter + 5; policy accept;
    ct state established,related accept
    iifname \"{BRIDGE}\" jump from-pod
    oifname \"{BRIDGE}\" jump to-pod
  }}
}}
"
        );
        script += &mark_judged();
        let unused = present.iter().filter(|name| !self.sets.contains_key(**name));
        script.extend(unused.map(|name| format!("delete set {NAME} {name}\n")));
        script
    }
}

/// A chain of its own, so that it can be added to a former agent's rules.
pub(super) fn mark_judged() -> String {
    format!(
        "table {NAME} {{
  chain judged {{
    type filter hook forward priority filter + 6; policy accept;
    iifname \"{BRIDGE}\" meta mark set meta mark | {JUDGED:#x}
    oifname \"{BRIDGE}\" meta mark set meta mark | {JUDGED:#x}
  }}
}}
"
    )
}

// Older versions of `nft` crash on a set that a newer one has declared with `type`. A set's name follows its
// declaration, so those of a former agent are replaced.
const INTERVALS: &str = "typeof ip saddr; flags interval;";
const PORTS: &str = "typeof th dport; flags interval;";
const PAIRS: &str = "typeof ip saddr . ip daddr;";
const TARGETS: &str = "typeof ip daddr . th dport;";

fn port_field(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "tcp dport",
        Protocol::Udp => "udp dport",
        Protocol::Sctp => "sctp dport",
    }
}
