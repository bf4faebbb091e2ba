//! What the host's kernel and files say of it.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use ipnet::Ipv4Net;
use keelson_host::{Facts, Interface, Route};

use super::{files, kernel, ports, selinux};
use crate::network::TUNNEL;

const IPVS_HEADINGS: usize = 3;

/// Empty if it cannot be read: most of these files are absent on some host.
pub fn text(path: impl AsRef<Path>) -> String {
    fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned()).unwrap_or_default()
}

/// Empty only if there is no such file.
fn text_if_present(path: &str) -> io::Result<String> {
    let bytes = files::read(Path::new(path))
        .map_err(|error| io::Error::new(error.kind(), format!("{path}: {error}")))?;
    Ok(String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned())
}

pub fn gather() -> io::Result<Facts> {
    Ok(Facts {
        hostname: nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        machine_id: text("/etc/machine-id"),
        boot: boot(),
        interfaces: interfaces()?,
        // The tunnel has a route for every other node, and they tell nothing of the host.
        routes: text("/proc/net/route")
            .lines()
            .filter_map(route)
            .filter(|it| it.interface != TUNNEL)
            .collect(),
        nameservers: nameservers(&text("/etc/resolv.conf")),
        resolved_nameservers: nameservers(&text("/run/systemd/resolve/resolv.conf")),
        resolver_settings: resolver_settings(&text("/etc/resolv.conf")),
        systemd: Path::new("/run/systemd/system").is_dir(),
        cap_sys_resource: kernel::has_cap_sys_resource(
            &text("/proc/self/status"),
            &text("/proc/self/uid_map"),
        ),
        initial_network_namespace: kernel::in_initial_network_namespace(),
        swap: kernel::swap(&text("/proc/swaps")),
        balances_load: text("/proc/net/ip_vs").lines().count() > IPVS_HEADINGS
            && !Path::new("/sys/class/net/kube-ipvs0").exists(),
        listening: ports::listening().into_iter().map(|(port, _)| port).collect(),
        cgroup_controllers: kernel::cgroup_controllers(),
        docker_certificates: docker_certificates(Path::new("/etc/docker/certs.d"))?,
        lacks_localhost: !names_localhost(&text_if_present("/etc/hosts")?),
        fapolicyd_allows: fapolicyd_allows()?,
        selinux: selinux::state(),
    })
}

/// A host that is a container keeps its kernel when it reboots, and gets a new first process.
fn boot() -> String {
    let first_process = procfs::process::Process::new(1).and_then(|process| process.stat());
    format!("{} {}", text("/proc/sys/kernel/random/boot_id"), first_process.map_or(0, |stat| stat.starttime))
}

fn docker_certificates(root: &Path) -> io::Result<BTreeMap<String, Vec<String>>> {
    let mut by_registry = BTreeMap::<String, Vec<String>>::new();
    for registry in files::list(root)? {
        for file in files::list(&root.join(&registry.name))? {
            // keelson lends Docker this one for the length of a pull.
            if !file.is_dir && file.name != "keelson.crt" {
                by_registry.entry(registry.name.clone()).or_default().push(file.name);
            }
        }
    }
    Ok(by_registry)
}

fn names_localhost(hosts: &str) -> bool {
    hosts.lines().any(|line| {
        let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
        let address = words.next().and_then(|word| word.parse::<IpAddr>().ok());
        address.is_some_and(|address| address.is_ipv4() && address.is_loopback())
            && words.any(|name| name.eq_ignore_ascii_case("localhost"))
    })
}

fn fapolicyd_allows() -> io::Result<Option<Vec<String>>> {
    let pid = text_if_present("/run/fapolicyd.pid")?;
    let is_running =
        pid.trim().parse::<u32>().is_ok_and(|pid| text(format!("/proc/{pid}/comm")) == "fapolicyd");
    if !is_running {
        return Ok(None);
    }
    let settings = text_if_present("/etc/fapolicyd/fapolicyd.conf")?;
    if settings.lines().any(|line| line.split_whitespace().collect::<String>() == "permissive=1") {
        return Ok(None);
    }
    // Before version 1.1 the rules were one file, which still wins where it exists.
    let mut rules = text_if_present("/etc/fapolicyd/fapolicyd.rules")?;
    if rules.is_empty() {
        rules = text_if_present("/etc/fapolicyd/compiled.rules")?;
    }
    Ok(allowed_directories(&rules))
}

/// The first rule that matches decides. `None` if no rule denies programs as a whole.
fn allowed_directories(rules: &str) -> Option<Vec<String>> {
    let mut allowed = Vec::new();
    for rule in rules.lines() {
        let words: Vec<&str> = rule.split_whitespace().collect();
        let [decision, "perm=any" | "perm=execute", "all", ":", object] = words[..] else { continue };
        match object.strip_prefix("dir=") {
            Some(list) if decision.starts_with("allow") => allowed.extend(list.split(',').map(str::to_owned)),
            None if object == "all" && decision.starts_with("allow") => return None,
            None if object == "all" && decision.starts_with("deny") => return Some(allowed),
            _ => {}
        }
    }
    None
}

fn interfaces() -> io::Result<Vec<Interface>> {
    let mut addresses = BTreeMap::<String, Vec<Ipv4Net>>::new();
    for entry in nix::ifaddrs::getifaddrs()? {
        let [address, mask] = [entry.address, entry.netmask].map(|any| Some(any?.as_sockaddr_in()?.ip()));
        if let Some(net) =
            address.zip(mask).and_then(|(address, mask)| Ipv4Net::with_netmask(address, mask).ok())
        {
            // An alias such as `eth0:1` is an address of `eth0`.
            let name = entry.interface_name.split(':').next().unwrap_or_default();
            addresses.entry(name.into()).or_default().push(net);
        }
    }
    let describe = |(name, addresses): (String, _)| {
        let device = Path::new("/sys/class/net").join(&name);
        let driver = fs::read_link(device.join("device/driver")).ok();
        let driver = driver.and_then(|link| Some(link.file_name()?.to_string_lossy().into_owned()));
        Interface { name, addresses, mtu: text(device.join("mtu")).parse().unwrap_or(1500), driver }
    };
    Ok(addresses.into_iter().map(describe).collect())
}

/// A line of `/proc/net/route`, whose addresses are hexadecimal in the machine's byte order.
///
/// Some kernels print a metric above 2^31 as negative, for which `procfs` would refuse the whole table.
fn route(line: &str) -> Option<Route> {
    let fields: Vec<_> = line.split_whitespace().collect();
    let address =
        |index: usize| Some(Ipv4Addr::from(u32::from_str_radix(fields.get(index)?, 16).ok()?.to_ne_bytes()));
    Some(Route {
        destination: Ipv4Net::with_netmask(address(1)?, address(7)?).ok()?,
        gateway: address(2).filter(|gateway| !gateway.is_unspecified()),
        interface: (*fields.first()?).to_owned(),
        metric: fields.get(6)?.parse().unwrap_or(u32::MAX),
    })
}

fn nameservers(resolv_conf: &str) -> Vec<String> {
    let server = |line: &str| {
        let mut words = line.split_whitespace();
        (words.next()? == "nameserver").then(|| words.next().map(str::to_owned))?
    };
    resolv_conf.lines().filter_map(server).collect()
}

fn resolver_settings(resolv_conf: &str) -> Vec<String> {
    let is_setting =
        |line: &&str| matches!(line.split_whitespace().next(), Some("search" | "domain" | "options"));
    resolv_conf.lines().filter(is_setting).map(|line| line.trim().to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn localhost_counts_only_at_a_loopback_address() {
        assert!(names_localhost("192.0.2.1 one\n127.0.0.1\tone LocalHost # own"));
        for hosts in
            ["", "# 127.0.0.1 localhost", "127.0.0.1 one # localhost", "::1 localhost", "192.0.2.1 localhost"]
        {
            assert!(!names_localhost(hosts), "{hosts}");
        }
    }

    #[test]
    fn fapolicyds_rules_count_up_to_the_one_that_denies_everything() {
        let rules = "allow perm=any all : dir=/a/,/b/\nallow perm=execute all : trust=1\n\
                     deny_audit perm=execute all : all\nallow perm=any all : dir=/late/\n";
        assert_eq!(allowed_directories(rules).unwrap(), ["/a/", "/b/"]);
        assert_eq!(allowed_directories(&format!("allow perm=any all : all\n{rules}")), None);
    }

    #[test]
    fn routes_and_name_servers_are_read() {
        assert_eq!(route("Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask"), None);
        let found = route("eth0\t000200C0\t016433C6\t0003\t0\t0\t100\t00FFFFFF\t0\t0\t0").unwrap();
        assert_eq!(found.destination.to_string(), "192.0.2.0/24");
        assert_eq!((found.gateway, found.metric), (Some(Ipv4Addr::new(198, 51, 100, 1)), 100));
        assert_eq!(nameservers("#nameserver a\nnameserver\tb # c\nsearch d\nnameserver\n"), ["b"]);
        assert_eq!(
            resolver_settings("#search a\nnameserver b\n search c d\r\noptions rotate"),
            ["search c d", "options rotate"]
        );
    }
}
