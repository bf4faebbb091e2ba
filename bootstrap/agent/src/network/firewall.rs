//! Masquerading, in a table of our own, and a way through the host's `FORWARD` chain.
//!
//! Docker sets that chain's policy to DROP, which an accept in another table cannot overrule.

use std::fmt::Write;

use ipnet::Ipv4Net;
use keelson_core::node::{AgentConfig, Vxlan};

use super::BRIDGE;
use crate::error::Result;
use crate::launch::tune_kernel;
use crate::tools::{Tools, iptables_backends};

pub(crate) const TABLE: &str = "ip keelson";
const CHAIN: &str = "KEELSON-FORWARD";

pub(super) struct Firewall {
    tools: Tools,
    /// The table as it was listed after we last wrote it.
    written: Option<String>,
}

impl Firewall {
    pub(super) fn new(tools: Tools) -> Self {
        Self { tools, written: None }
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
        if self.written.is_none() || self.tools.nft_outline(TABLE).await != self.written {
            self.tools.nft(&table(config.pod_range.trunc(), network.vxlan)).await?;
            self.written = self.tools.nft_outline(TABLE).await;
        }
        Ok(())
    }

    /// A packet must pass both backends, and Docker may use either.
    async fn repair_forward(&self, pods: Ipv4Net) -> Result<()> {
        let mut outcome = Ok(());
        for backend in iptables_backends("ip") {
            let repair = async {
                let Some(script) = forward_repair(&self.tools.run(&backend, &["-w", "-S"], "").await?, pods)
                else {
                    return Ok(());
                };
                self.tools.run(&format!("{backend}-restore"), &["-w", "--noflush"], &script).await.map(drop)
            };
            outcome = outcome.and(repair.await);
        }
        outcome
    }
}

fn table(pods: Ipv4Net, vxlan: Option<Vxlan>) -> String {
    // A pod that sent our own VXLAN packets could pose as any other pod.
    let guards = vxlan.map(|Vxlan { port, vni }| {
        format!(
            "  chain input {{
    type filter hook input priority filter - 5; policy accept;
    udp dport {port} ip saddr {pods} drop
  }}
  chain forward {{
    type filter hook forward priority filter - 5; policy accept;
    udp dport {port} iifname \"{BRIDGE}\" ip daddr != {pods} @th,96,24 {vni} drop
  }}
"
        )
    });
    format!(
        "add table {TABLE}
delete table {TABLE}
table {TABLE} {{
  chain postrouting {{
    type nat hook postrouting priority srcnat + 5; policy accept;
    ip saddr {pods} ip daddr != {pods} ip daddr != 224.0.0.0/3 masquerade fully-random
  }}
{}}}
",
        guards.unwrap_or_default()
    )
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
    fn a_backend_that_filters_nothing_is_left_empty() {
        assert_eq!(repair("-P INPUT ACCEPT\n-P FORWARD ACCEPT\n"), None);
    }
}
