//! What kube-proxy keeps in the kernel in IPVS mode, beside its iptables rules.

use std::path::Path;

use anyhow::Result;

use crate::tools::Tools;

/// It holds the Services' addresses, and exists only in this mode.
const LINK: &str = "kube-ipvs0";
const SET_PREFIX: &str = "KUBE-";
const NODE_PORT_SETS: &str = "KUBE-NODE-PORT-";

/// After kube-proxy's rules, which refer to the sets. The link goes last, so that a second attempt knows what is ours.
pub(super) async fn remove(tools: &Tools) -> Result<()> {
    if !Path::new("/sys/class/net").join(LINK).exists() {
        return Ok(());
    }
    let addresses = tools.run("ip", &["-brief", "-4", "address", "show", LINK], "").await?;
    let sets = tools.run("ipset", &["save"], "").await?;
    let servers = tools.run("ipvsadm", &["--save", "--numeric"], "").await?;
    tools.run("ipvsadm", &["--restore"], &server_removal(&servers, &addresses, &sets)).await?;
    tools.run("ipset", &["restore"], &set_removal(&sets)).await?;
    tools.run("ip", &["link", "delete", LINK], "").await.map(drop)
}

/// The host's own load balancer may have virtual servers too. kube-proxy's have a Service's address or a NodePort.
fn server_removal(servers: &str, addresses: &str, sets: &str) -> String {
    let addresses: Vec<_> =
        addresses.split_whitespace().filter_map(|word| word.strip_suffix("/32")).collect();
    let node_ports: Vec<_> = sets
        .lines()
        .filter_map(|line| line.strip_prefix("add ")?.strip_prefix(NODE_PORT_SETS)?.rsplit([' ', ':']).next())
        .collect();
    let removal = |line: &str| {
        let ["-A", protocol, server, ..] = line.split(' ').collect::<Vec<_>>()[..] else { return None };
        let (address, port) = server.rsplit_once(':')?;
        (addresses.contains(&address) || node_ports.contains(&port))
            .then(|| format!("-D {protocol} {server}\n"))
    };
    servers.lines().filter_map(removal).collect()
}

fn set_removal(sets: &str) -> String {
    let names = sets.lines().filter_map(|line| line.strip_prefix("create ")?.split(' ').next());
    names.filter(|name| name.starts_with(SET_PREFIX)).map(|name| format!("destroy {name}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hosts_own_servers_and_sets_stay() {
        let servers = "-A -t 10.43.0.1:443 -s rr\n-a -t 10.43.0.1:443 -r 192.0.2.1:6443 -m -w 1\n\
                       -A -t 192.0.2.1:30080 -s rr\n-A -t 192.0.2.1:80 -s wlc\n-A -f 1 -s rr\n";
        let sets = "create KUBE-NODE-PORT-TCP bitmap:port range 0-65535\nadd KUBE-NODE-PORT-TCP 30080\n\
                    create banned hash:ip\nadd banned 192.0.2.80\n";
        let removal = server_removal(servers, "kube-ipvs0 DOWN 10.43.0.1/32 10.43.0.10/32", sets);
        assert_eq!(removal, "-D -t 10.43.0.1:443\n-D -t 192.0.2.1:30080\n");
        assert_eq!(set_removal(sets), "destroy KUBE-NODE-PORT-TCP\n");
    }
}
