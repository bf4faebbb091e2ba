//! Masquerading and the guards of the pod network, in a table of our own, and a way through the host's `FORWARD` chain.
//!
//! Docker sets that chain's policy to DROP, which an accept in another table cannot overrule.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::net::Ipv4Addr;

use anyhow::Result;
use ipnet::Ipv4Net;
use keelson_core::node::{AgentConfig, AgentNetwork, Vxlan};

use super::topology::Node;
use super::{BRIDGE, TUNNEL};
use crate::launch::tune_kernel;
use crate::policy::{JUDGED, PASS};
use crate::tools::{Tools, iptables_backends};

pub(crate) const TABLE: &str = "ip keelson";
/// Where iptables keeps its filter table.
const FILTER: &str = "ip filter";
const CHAIN: &str = "KEELSON-FORWARD";

pub(super) struct Firewall {
    tools: Tools,
    /// The table as it was listed after we last wrote it.
    written: Option<String>,
    /// The addresses from which VXLAN is taken.
    nodes: BTreeSet<Ipv4Addr>,
    nodes_changed: bool,
}

impl Firewall {
    pub(super) fn new(tools: Tools) -> Self {
        Self { tools, written: None, nodes: BTreeSet::new(), nodes_changed: false }
    }

    /// Takes effect with the next repair, and says whether one is needed. A node counts before it has a pod
    /// range, so it is admitted by the time that it can send.
    pub(super) fn admit<'a>(&mut self, nodes: impl Iterator<Item = &'a Node>, config: &AgentConfig) -> bool {
        let ends = nodes.flat_map(|node| [node.address, node.flannel_end(config).map(|end| end.address)]);
        let addresses: BTreeSet<_> = ends.flatten().collect();
        self.nodes_changed |= addresses != self.nodes;
        self.nodes = addresses;
        self.nodes_changed
    }

    pub(super) async fn repair(&mut self, config: &AgentConfig) -> Result<()> {
        let kernel = tune_kernel(&self.tools);
        let (table, forward) =
            (self.repair_table(config).await, self.repair_forward(config.pod_range.trunc()).await);
        // An addon's network may have no bridge, and says itself what it lacks.
        table.and(forward).and(if config.network.is_some() { kernel } else { Ok(()) })
    }

    async fn repair_table(&mut self, config: &AgentConfig) -> Result<()> {
        let Some(network) = &config.network else { return self.tools.delete_nft_table(TABLE).await };
        let intact = self.written.is_some() && self.tools.nft_table(TABLE).await? == self.written;
        if intact && !self.nodes_changed {
            return Ok(());
        }
        // A table that is in use is not made again: a packet could slip between its two sets of hooks.
        let mut script = if intact { String::new() } else { table(config.pod_range.trunc(), network) };
        script += &fill_nodes(&self.nodes);
        self.tools.nft(&script).await?;
        self.nodes_changed = false;
        self.written = self.tools.nft_table(TABLE).await?;
        Ok(())
    }

    /// A packet must pass both backends, and Docker may use either.
    async fn repair_forward(&self, pods: Ipv4Net) -> Result<()> {
        let mut outcome = Ok(());
        for backend in iptables_backends("ip") {
            let repair = async {
                let Some(script) = forward_repair(&self.list_filter(&backend).await?, pods) else {
                    return Ok(());
                };
                self.tools.run(&format!("{backend}-restore"), &["-w", "--noflush"], &script).await.map(drop)
            };
            outcome = outcome.and(repair.await);
        }
        outcome
    }

    /// iptables does not list a table that holds rules written with `nft`, though it can add to one.
    async fn list_filter(&self, backend: &str) -> Result<String> {
        let listed = self.tools.run(backend, &["-w", "-S"], "").await;
        if listed.is_ok() || backend.ends_with("legacy") || self.tools.nft_outline(FILTER).await?.is_none() {
            return listed;
        }
        let forward = self.tools.nft_chain(FILTER, "FORWARD").await?.unwrap_or_default();
        // If our chain cannot be listed it is written again, and a failure shows then.
        let ours = self.tools.run(backend, &["-w", "-S", CHAIN], "").await.unwrap_or_default();
        Ok(as_iptables(&forward) + &ours)
    }
}

/// As much of `iptables -S FORWARD` as [`forward_repair`] looks at, given `nft`'s listing of that chain.
fn as_iptables(chain: &str) -> String {
    let mut listing = String::new();
    let mut lines = chain.lines().map(str::trim).skip_while(|line| !line.starts_with("type "));
    if lines.next().is_some_and(|declaration| declaration.contains("policy drop")) {
        listing += "-P FORWARD DROP\n";
    }
    for rule in lines.take_while(|line| *line != "}") {
        let words: Vec<_> = rule.split_whitespace().collect();
        let uncounted = match &words[..] {
            ["counter", "packets", _, "bytes", _, rest @ ..] => rest,
            all => all,
        };
        let _ = match uncounted {
            ["jump", target] => writeln!(listing, "-A FORWARD -j {target}"),
            ["drop" | "reject", ..] => writeln!(listing, "-A FORWARD -j DROP"),
            _ => writeln!(listing, "-A FORWARD -m other"),
        };
    }
    listing
}

/// The set is declared with `typeof`, since older versions of `nft` crash on one that ours declares with `type`.
fn table(pods: Ipv4Net, network: &AgentNetwork) -> String {
    let tunnel = network.vxlan.map(|vxlan| tunnel_guards(pods, vxlan)).unwrap_or_default();
    let policy = if network.enforce_policy { policy_guard() } else { String::new() };
    format!(
        "add table {TABLE}
delete table {TABLE}
table {TABLE} {{
  set nodes {{ typeof ip saddr; }}
  chain postrouting {{
    type nat hook postrouting priority srcnat + 5; policy accept;
    ip saddr {pods} ip daddr != {pods} ip daddr != 224.0.0.0/3 masquerade fully-random
  }}
{tunnel}{policy}}}
"
    )
}

/// Whoever gets a packet into the tunnel can pose as any pod. So it must come from a node, and not from a pod
/// or a container that a node would masquerade. Nor may a pod's address arrive beside the tunnel.
///
/// The host may have other VXLAN networks on the same port, so the rules look at the network's identifier.
fn tunnel_guards(pods: Ipv4Net, Vxlan { port, vni }: Vxlan) -> String {
    let ours = format!("udp dport {port} @th,96,24 {vni}");
    format!(
        "  chain input {{
    type filter hook input priority filter - 5; policy accept;
    udp dport {port} ip saddr {pods} drop
    {ours} ip saddr != @nodes drop
    {ours} iifname \"{BRIDGE}\" drop
    {ours} iifname \"{TUNNEL}\" drop
  }}
  chain forward {{
    type filter hook forward priority filter - 5; policy accept;
    {ours} iifname \"{BRIDGE}\" ip daddr != {pods} drop
    {ours} ip saddr != @nodes ip daddr @nodes drop
    ip saddr {pods} oifname \"{BRIDGE}\" iifname != \"{BRIDGE}\" iifname != \"{TUNNEL}\" drop
  }}
"
    )
}

/// Keeps pods shut when the policy table alone is deleted or emptied. Our marks have then done their work, and
/// must not reach the host's other rules.
fn policy_guard() -> String {
    let others = !(JUDGED | PASS);
    format!(
        "  chain only-judged {{
    meta mark & {JUDGED:#x} == 0 drop
    meta mark set meta mark & {others:#x}
  }}
  chain after-policy {{
    type filter hook forward priority filter + 7; policy accept;
    iifname \"{BRIDGE}\" goto only-judged
    oifname \"{BRIDGE}\" goto only-judged
  }}
"
    )
}

fn fill_nodes(nodes: &BTreeSet<Ipv4Addr>) -> String {
    let mut script = format!("flush set {TABLE} nodes\n");
    script.extend(nodes.iter().map(|node| format!("add element {TABLE} nodes {{ {node} }}\n")));
    script
}

/// What `iptables-restore` must be told, given the output of `iptables -S`.
fn forward_repair(listing: &str, pods: Ipv4Net) -> Option<String> {
    let rules_of = |chain: &str| {
        let prefix = format!("-A {chain} ");
        listing.lines().filter_map(|line| line.strip_prefix(&prefix)).collect::<Vec<_>>()
    };
    let forward = rules_of("FORWARD");
    if forward.is_empty() && !listing.lines().any(|line| line == "-P FORWARD DROP") {
        return None;
    }
    let wanted = [
        format!("-s {pods} -j ACCEPT"),
        format!("-d {pods} -j ACCEPT"),
        // kube-proxy's mark: a NodePort whose pod uses another node's own network, and the replies.
        "-m mark --mark 0x4000/0x4000 -j ACCEPT".to_owned(),
        "-m conntrack --ctstate DNAT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT".to_owned(),
    ];
    let mut script = String::new();
    if rules_of(CHAIN) != wanted {
        let _ = writeln!(script, ":{CHAIN} - [0:0]");
        script.extend(wanted.iter().map(|rule| format!("-A {CHAIN} {rule}\n")));
    }
    // As late as can be, so that Docker's isolation and the host's own rules have their say first.
    let jump = format!("-j {CHAIN}");
    let catch_all =
        forward.iter().position(|rule| rule.starts_with("-j DROP") || rule.starts_with("-j REJECT"));
    if !forward[..catch_all.unwrap_or(forward.len())].contains(&jump.as_str()) {
        let _ = match catch_all {
            Some(index) => writeln!(script, "-I FORWARD {} {jump}", index + 1),
            None => writeln!(script, "-A FORWARD {jump}"),
        };
    }
    (!script.is_empty()).then(|| format!("*filter\n{script}COMMIT\n"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::topology::tests::config as node_config;

    const DOCKER: &str = "-P FORWARD DROP\n-A FORWARD -j DOCKER-USER\n-A FORWARD -i docker0 -j ACCEPT\n";

    fn repair(listing: &str) -> Option<String> {
        forward_repair(listing, "10.42.0.0/16".parse().unwrap())
    }

    #[test]
    fn pods_are_accepted_after_dockers_rules_and_only_once() {
        let script = repair(DOCKER).unwrap();
        assert!(script.contains("-A KEELSON-FORWARD -s 10.42.0.0/16 -j ACCEPT\n"));
        assert!(script.ends_with("-A FORWARD -j KEELSON-FORWARD\nCOMMIT\n"));
        assert_eq!(repair(&format!("{DOCKER}{script}")), None);
    }

    #[test]
    fn the_jump_goes_before_a_rule_that_rejects_everything() {
        let listing = format!("{DOCKER}-A FORWARD -j REJECT --reject-with icmp-host-prohibited\n");
        assert!(repair(&listing).unwrap().contains("-I FORWARD 3 -j KEELSON-FORWARD\n"));
    }

    #[test]
    fn a_chain_that_only_nft_can_list_gets_the_jump_too() {
        let chain = |jump: &str| {
            as_iptables(&format!(
                "table ip filter {{\n\tchain FORWARD {{\n\t\ttype filter hook forward priority filter; policy drop;\n\
                 \t\ttcp dport {{ 22, 80 }} accept\n{jump}\t\tcounter packets 0 bytes 0 reject\n\t}}\n}}\n"
            ))
        };
        let script = repair(&chain("")).unwrap();
        assert!(script.contains("-I FORWARD 2 -j KEELSON-FORWARD\n"), "{script}");
        assert_eq!(repair(&(chain("\t\tcounter packets 1 bytes 60 jump KEELSON-FORWARD\n") + &script)), None);
        assert_eq!(repair(&as_iptables("")), None);
    }

    #[test]
    fn a_node_is_admitted_as_soon_as_it_has_an_address_and_until_it_leaves() {
        let node = |address: &str| Node {
            name: String::new(),
            address: address.parse().ok(),
            pods: None,
            flannel: None,
        };
        let mut firewall = Firewall::new(Tools { home: "/nowhere".into() });
        assert!(!firewall.admit([node("")].iter(), &node_config("a", false)));
        assert!(firewall.admit([node("192.0.2.1"), node("192.0.2.2")].iter(), &node_config("a", false)));
        assert!(firewall.admit([node("192.0.2.2")].iter(), &node_config("a", false)));
        let script = "flush set ip keelson nodes\nadd element ip keelson nodes { 192.0.2.2 }\n";
        assert_eq!(fill_nodes(&firewall.nodes), script);
    }

    #[test]
    fn a_backend_that_filters_nothing_is_left_empty() {
        assert_eq!(repair("-P INPUT ACCEPT\n-P FORWARD ACCEPT\n"), None);
    }
}
