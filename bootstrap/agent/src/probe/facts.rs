//! What the host's kernel and files say of it.

use std::collections::BTreeMap;
use std::fs;
use std::io;
use std::net::Ipv4Addr;
use std::path::Path;

use ipnet::Ipv4Net;
use keelson_host::{Facts, Interface, Route};

use super::{files, kernel, ports};

/// Empty if it cannot be read: most of these files are absent on some host.
pub fn text(path: impl AsRef<Path>) -> String {
    fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned()).unwrap_or_default()
}

pub fn gather() -> io::Result<Facts> {
    Ok(Facts {
        hostname: nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        machine_id: text("/etc/machine-id"),
        interfaces: interfaces()?,
        routes: text("/proc/net/route").lines().filter_map(route).collect(),
        nameservers: nameservers(&text("/etc/resolv.conf")),
        resolved_nameservers: nameservers(&text("/run/systemd/resolve/resolv.conf")),
        systemd: Path::new("/run/systemd/system").is_dir(),
        cap_sys_resource: kernel::has_cap_sys_resource(
            &text("/proc/self/status"),
            &text("/proc/self/uid_map"),
        ),
        initial_network_namespace: kernel::in_initial_network_namespace(),
        swap: kernel::swap(&text("/proc/swaps")),
        listening: ports::listening().into_iter().map(|(port, _)| port).collect(),
        cgroup_controllers: kernel::cgroup_controllers(),
        docker_certificates: docker_certificates(Path::new("/etc/docker/certs.d"))?,
        selinux_enforcing: text("/sys/fs/selinux/enforce") == "1",
    })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routes_and_name_servers_are_read() {
        assert_eq!(route("Iface\tDestination\tGateway\tFlags\tRefCnt\tUse\tMetric\tMask"), None);
        let found = route("eth0\t000200C0\t016433C6\t0003\t0\t0\t100\t00FFFFFF\t0\t0\t0").unwrap();
        assert_eq!(found.destination.to_string(), "192.0.2.0/24");
        assert_eq!((found.gateway, found.metric), (Some(Ipv4Addr::new(198, 51, 100, 1)), 100));
        assert_eq!(nameservers("#nameserver a\nnameserver\tb # c\nsearch d\nnameserver\n"), ["b"]);
    }
}
