//! Removes the rules of the agent, kube-proxy, the kubelet and the `portmap` plugin, and no others.

use anyhow::Result;

use super::tenancy::Database;
use crate::network::conflist;
use crate::tools::{Tools, iptables_backends};
use crate::{network, policy};

const TABLES: [&str; 5] =
    [network::firewall::TABLE, policy::TABLE, policy::TIES, network::services::TABLE, "ip6 kube-proxy"];
const CHAIN_PREFIXES: [&str; 2] = ["KEELSON-", "KUBE-"];
/// `portmap` has these once for all runtimes on the host, and a chain for each container.
const PORTMAP_SHARED: &str = "CNI-HOSTPORT-";
const PORTMAP_CONTAINER: &str = "CNI-DN-";

/// What Canal and Calico, flannel and Weave call their networks.
pub(super) const RKE_NETWORKS: [&str; 3] = ["k8s-pod-network", "cbr0", "weave"];

pub(super) async fn remove(tools: &Tools, database: &Database) -> Result<()> {
    // With no runtime left, the host's own `nft` is tried, and it need not have one.
    let has_nft = tools.home.join("bin/nft").exists() || tools.run("nft", &["--version"], "").await.is_ok();
    if has_nft {
        for table in TABLES {
            tools.delete_nft_table(table).await?;
        }
    }
    for family in ["ip", "ip6"] {
        for backend in iptables_backends(family) {
            // What cannot be listed, such as IPv6 on a kernel without it, could not be written either.
            let Ok(saved) = tools.run(&format!("{backend}-save"), &[], "").await else { continue };
            for removal in removals(&saved, |rule| database.has_id_in(rule)) {
                let table = format!("{family} {}", removal.name);
                let whole = has_nft
                    && removal.only_ours
                    && !backend.ends_with("legacy")
                    && tools.nft_outline(&table).await?.is_some_and(|listing| began_with_ours(&listing));
                tools.run(&format!("{backend}-restore"), &["-w", "--noflush"], &removal.script).await?;
                if whole {
                    tools.delete_nft_table(&table).await?;
                }
            }
        }
        // iptables does not list a table that also holds rules written with `nft`.
        for name in ["filter", "nat", "mangle"].into_iter().filter(|_| has_nft) {
            let table = format!("{family} {name}");
            let listing = tools.nft_handles(&table).await?;
            if let Some(script) = listing.and_then(|listing| native_removal(&table, &listing)) {
                tools.nft(&script).await?;
            }
        }
    }
    Ok(())
}

/// Removes the rules of RKE's kube-proxy and pods and, if its network goes too, those of flannel and Calico.
pub(super) async fn remove_rkes(tools: &Tools, with_network: bool) -> Result<()> {
    for backend in ["ip", "ip6"].into_iter().flat_map(iptables_backends) {
        let Ok(saved) = tools.run(&format!("{backend}-save"), &[], "").await else { continue };
        for removal in rkes_removals(&saved, with_network) {
            tools.run(&format!("{backend}-restore"), &["-w", "--noflush"], &removal.script).await?;
        }
    }
    Ok(())
}

fn rkes_removals(saved: &str, with_network: bool) -> Vec<Removal> {
    let names_pod =
        |rule: &str| RKE_NETWORKS.iter().any(|name| rule.contains(&format!("name: \\\"{name}\\\"")));
    removals_with(saved, names_pod, if with_network { &["FLANNEL-", "cali-"] } else { &[] })
}

fn is_always_ours(chain: &str) -> bool {
    CHAIN_PREFIXES.iter().any(|prefix| chain.starts_with(prefix))
}

/// `nft` lists chains in the order in which they were made. A table that began with another was there before.
fn began_with_ours(listing: &str) -> bool {
    let first = listing.lines().find_map(|line| line.trim().strip_prefix("chain "));
    first.is_some_and(|chain| is_always_ours(chain) || chain.starts_with(PORTMAP_SHARED))
}

/// For `nft -f`, given the output of `nft --handle list table`.
fn native_removal(table: &str, listing: &str) -> Option<String> {
    let (mut unlink, mut flush, mut delete, mut chain) = (String::new(), String::new(), String::new(), "");
    for line in listing.lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["chain", name, ..] => {
                chain = name;
                if is_always_ours(chain) {
                    flush += &format!("flush chain {table} {chain}\n");
                    delete += &format!("delete chain {table} {chain}\n");
                }
            }
            // Before its handle comes a rule's comment, if it has one.
            [ref rule @ .., "#", "handle", handle] if !is_always_ours(chain) => {
                let words: Vec<_> = rule.iter().take_while(|word| **word != "comment").collect();
                if words.windows(2).any(|pair| ["jump", "goto"].contains(pair[0]) && is_always_ours(pair[1]))
                {
                    unlink += &format!("delete rule {table} {chain} handle {handle}\n");
                }
            }
            _ => {}
        }
    }
    (!delete.is_empty()).then(|| format!("{unlink}{flush}{delete}"))
}

#[derive(Debug, PartialEq, Eq)]
struct Removal {
    name: String,
    /// For `iptables-restore --noflush`.
    script: String,
    /// The table has no other rule, chain or policy.
    only_ours: bool,
}

/// The chains that `portmap` made for the containers of Podman, nerdctl and the like. The jump to each has a
/// comment with the network's name and the container's ID.
fn others_port_chains<'a>(saved: &'a str, names_our_pod: &impl Fn(&str) -> bool) -> Vec<&'a str> {
    let our_network = format!("name: \\\"{}\\\"", conflist::NETWORK);
    let jumps = saved.lines().filter_map(|line| line.rsplit_once(" -j "));
    jumps
        .filter(|(_, target)| target.starts_with(PORTMAP_CONTAINER))
        .filter(|(rule, _)| !rule.contains(&our_network) && !names_our_pod(rule))
        .map(|(_, target)| target)
        .collect()
}

fn removals(saved: &str, names_our_pod: impl Fn(&str) -> bool) -> Vec<Removal> {
    removals_with(saved, names_our_pod, &[])
}

/// Also of the chains whose names start with one of `prefixes`.
fn removals_with(saved: &str, names_our_pod: impl Fn(&str) -> bool, prefixes: &[&str]) -> Vec<Removal> {
    // Calico also writes into the built-in chains, and marks each such rule.
    let is_calicos = |rule: &str| prefixes.contains(&"cali-") && rule.contains(" --comment \"cali:");
    let others = others_port_chains(saved, &names_our_pod);
    let ours = |chain: &str| {
        is_always_ours(chain)
            || prefixes.iter().any(|prefix| chain.starts_with(prefix))
            || chain.starts_with(PORTMAP_CONTAINER) && !others.contains(&chain)
            || chain.starts_with(PORTMAP_SHARED) && others.is_empty()
    };
    let removal = |section: &str| {
        let mut lines = section.lines().filter(|line| !line.starts_with('#') && !line.is_empty());
        let name = lines.next()?.strip_prefix('*')?;
        let (mut unlink, mut flush, mut delete, mut only_ours) =
            (String::new(), String::new(), String::new(), true);
        for line in lines {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["-A", chain, ..] if ours(chain) => {}
                // A jump has no options, so it comes last; a comment that reads like one ends in a quote.
                ["-A", .., "-j" | "-g", target] if ours(target) && !target.ends_with('"') => {
                    unlink += &format!("-D{}\n", &line[2..]);
                }
                ["-A", ..] if is_calicos(line) => unlink += &format!("-D{}\n", &line[2..]),
                [chain, "-", _] if chain.strip_prefix(':').is_some_and(ours) => {
                    flush += &format!("-F {}\n", &chain[1..]);
                    delete += &format!("-X {}\n", &chain[1..]);
                }
                [chain, "ACCEPT", _] if chain.starts_with(':') => {}
                _ => only_ours = false,
            }
        }
        let script = format!("*{name}\n{unlink}{flush}{delete}COMMIT\n");
        (!delete.is_empty()).then(|| Removal { name: name.to_owned(), script, only_ours })
    };
    saved.split("\nCOMMIT").filter_map(removal).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rkes_network_loses_its_rules_only_where_it_is_replaced() {
        let saved = "*filter\n:FORWARD DROP [0:0]\n:DOCKER - [0:0]\n:FLANNEL-FWD - [0:0]\n:KUBE-FORWARD - [0:0]\n\
            :cali-FORWARD - [0:0]\n-A FORWARD -j DOCKER\n-A FORWARD -j FLANNEL-FWD\n-A FORWARD -j KUBE-FORWARD\n\
            -A FORWARD -m comment --comment \"cali:wUHh\" -j cali-FORWARD\n\
            -A FORWARD -m comment --comment \"cali:S93h\" -m mark --mark 0x10000/0x10000 -j ACCEPT\nCOMMIT\n";
        let script = |with_network| rkes_removals(saved, with_network).remove(0).script;
        assert_eq!(
            script(false),
            "*filter\n-D FORWARD -j KUBE-FORWARD\n-F KUBE-FORWARD\n-X KUBE-FORWARD\nCOMMIT\n"
        );
        let all = script(true);
        assert_eq!((all.matches("\n-D ").count(), all.matches("\n-X ").count()), (4, 3), "{all}");
        assert!(!all.contains("DOCKER"));
    }

    #[test]
    fn our_chains_and_the_jumps_to_them_go_and_nothing_else() {
        let saved = r#"# Generated by iptables-save
*mangle
:PREROUTING ACCEPT [0:0]
:KUBE-IPTABLES-HINT - [0:0]
COMMIT
# Completed
*filter
:FORWARD DROP [0:0]
:DOCKER-USER - [0:0]
:KEELSON-FORWARD - [0:0]
-A FORWARD -j DOCKER-USER
-A FORWARD -m comment --comment "two words" -j KEELSON-FORWARD
-A FORWARD -s 192.0.2.1/32 -m comment --comment "like -j KUBE-FORWARD"
-A KEELSON-FORWARD -s 10.42.0.0/16 -j ACCEPT
COMMIT
*nat
:DOCKER - [0:0]
COMMIT
"#;
        let mangle = "*mangle\n-F KUBE-IPTABLES-HINT\n-X KUBE-IPTABLES-HINT\nCOMMIT\n";
        let filter = "*filter\n-D FORWARD -m comment --comment \"two words\" -j KEELSON-FORWARD\n\
                      -F KEELSON-FORWARD\n-X KEELSON-FORWARD\nCOMMIT\n";
        let removal = |name: &str, script: &str, only_ours| Removal {
            name: name.into(),
            script: script.into(),
            only_ours,
        };
        assert_eq!(
            removals(saved, |_| false),
            [removal("mangle", mangle, true), removal("filter", filter, false)]
        );
    }

    #[test]
    fn the_ports_of_another_runtimes_containers_stay() {
        let ours =
            r#"-A CNI-HOSTPORT-DNAT -m comment --comment "dnat name: \"keelson\" id: \"1\"" -j CNI-DN-a"#;
        let theirs =
            r#"-A CNI-HOSTPORT-DNAT -m comment --comment "dnat name: \"podman\" id: \"2\"" -j CNI-DN-b"#;
        let chains = ":CNI-DN-a - [0:0]\n:CNI-DN-b - [0:0]\n:CNI-HOSTPORT-DNAT - [0:0]";
        let saved = format!("*nat\n{chains}\n{ours}\n{theirs}\nCOMMIT\n");
        let script = format!("*nat\n-D{}\n-F CNI-DN-a\n-X CNI-DN-a\nCOMMIT\n", &ours[2..]);
        assert_eq!(removals(&saved, |_| false)[0].script, script);
        assert!(removals(&saved, |_| true)[0].script.contains("-X CNI-HOSTPORT-DNAT"));
    }

    #[test]
    fn our_chains_leave_a_table_that_iptables_cannot_read() {
        let listing = r#"table ip filter { # handle 1
	chain INPUT { # handle 1
		counter packets 0 bytes 0 jump KUBE-FIREWALL # handle 6
		tcp dport { 22, 80 } accept comment "no jump KUBE-FIREWALL here" # handle 3
	}
	chain KUBE-FIREWALL { # handle 5
		counter packets 0 bytes 0 drop # handle 7
	}
}"#;
        let script = "delete rule ip filter INPUT handle 6\nflush chain ip filter KUBE-FIREWALL\n\
                      delete chain ip filter KUBE-FIREWALL\n";
        assert_eq!(native_removal("ip filter", listing).unwrap(), script);
        assert!(
            !began_with_ours(listing) && began_with_ours("table ip mangle {\n\tchain KUBE-IPTABLES-HINT {")
        );
    }
}
