//! What differs between hosts, decided from what their engines and probes report.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CgroupDriver {
    Cgroupfs,
    Systemd,
}

impl CgroupDriver {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Cgroupfs => "cgroupfs",
            Self::Systemd => "systemd",
        }
    }

    /// On cgroup v2 systemd must be the only writer. On v1, do as the engine does.
    pub fn choose(engine_driver: &str, cgroup_v2: bool, systemd_runs: bool) -> Self {
        if systemd_runs && (cgroup_v2 || engine_driver == "systemd") { Self::Systemd } else { Self::Cgroupfs }
    }
}

/// The `resolv.conf` that pods inherit. A loopback server in it would be the pod itself, and pods have no IPv6.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Resolver {
    Host,
    /// The servers behind systemd-resolved's stub.
    Resolved,
    /// A file of our own, with these servers: maybe none.
    Only(Vec<String>),
}

impl Resolver {
    pub fn choose(host_servers: &[String], resolved_servers: &[String]) -> Self {
        let usable = |server: &String| {
            server.parse::<std::net::Ipv4Addr>().is_ok_and(|ip| !ip.is_loopback() && !ip.is_unspecified())
        };
        let all_usable = |servers: &[String]| !servers.is_empty() && servers.iter().all(usable);
        if all_usable(host_servers) {
            Self::Host
        } else if all_usable(resolved_servers) {
            Self::Resolved
        } else {
            let keep = |servers: &[String]| Vec::from_iter(servers.iter().filter(|it| usable(it)).cloned());
            let own = keep(host_servers);
            Self::Only(if own.is_empty() { keep(resolved_servers) } else { own })
        }
    }

    pub fn has_upstream(&self) -> bool {
        !matches!(self, Self::Only(servers) if servers.is_empty())
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct HostTraits {
    pub cgroup_driver: CgroupDriver,
    /// Without `CAP_SYS_RESOURCE`, nothing can lower its OOM score.
    pub can_lower_oom_score: bool,
    /// False where the host is itself a container.
    pub can_size_conntrack: bool,
    pub kernel: String,
    pub systemd: bool,
    /// The host has IPVS virtual servers of its own.
    pub balances_load: bool,
    /// SELinux is on, with a policy that provides for containers.
    pub can_confine_pods: bool,
    pub resolver: Resolver,
    /// The host's search domains and options, as lines of `resolv.conf`.
    pub resolver_settings: Vec<String>,
    /// The engine's `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`, as `NAME=value`, for pulling images.
    pub proxy_env: Vec<String>,
    pub docker_registries: DockerRegistries,
}

/// What the host's Docker is told of registries, which holds for pods too.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct DockerRegistries {
    /// The `host[:port]` entries of `insecure-registries`.
    pub insecure: BTreeSet<String>,
    /// The URLs of `registry-mirrors`, which stand in for Docker Hub.
    pub mirrors: Vec<String>,
    /// By registry, the names of the files in its directory under `/etc/docker/certs.d`.
    pub certificates: BTreeMap<String, Vec<String>>,
}

impl HostTraits {
    /// kube-proxy's nftables mode needs Linux 5.13, and starts by deleting every IPVS virtual server.
    pub fn proxy_mode(&self) -> &'static str {
        let mut parts =
            self.kernel.split(|c: char| !c.is_ascii_digit()).map(|part| part.parse().unwrap_or(0u32));
        let is_recent = (parts.next(), parts.next()) >= (Some(5), Some(13));
        if is_recent && !self.balances_load { "nftables" } else { "iptables" }
    }
}

/// A current distribution: cgroup v2 under systemd.
impl Default for HostTraits {
    fn default() -> Self {
        Self {
            cgroup_driver: CgroupDriver::Systemd,
            can_lower_oom_score: true,
            can_size_conntrack: true,
            kernel: "6.1.0".to_owned(),
            systemd: true,
            balances_load: false,
            can_confine_pods: false,
            resolver: Resolver::Host,
            resolver_settings: Vec::new(),
            proxy_env: Vec::new(),
            docker_registries: DockerRegistries::default(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn systemd_drives_cgroups_only_where_it_runs() {
        assert_eq!(CgroupDriver::choose("systemd", true, true), CgroupDriver::Systemd);
        assert_eq!(CgroupDriver::choose("cgroupfs", true, true), CgroupDriver::Systemd);
        assert_eq!(CgroupDriver::choose("systemd", false, true), CgroupDriver::Systemd);
        assert_eq!(CgroupDriver::choose("cgroupfs", false, true), CgroupDriver::Cgroupfs);
        assert_eq!(CgroupDriver::choose("cgroupfs", true, false), CgroupDriver::Cgroupfs);
    }

    #[test]
    fn pods_never_inherit_a_server_that_they_cannot_reach() {
        let list = |servers: &[&str]| servers.iter().map(|server| server.to_string()).collect::<Vec<_>>();
        let choose = |host, resolved| Resolver::choose(&list(host), &list(resolved));
        assert_eq!(choose(&["192.0.2.1"], &[]), Resolver::Host);
        assert_eq!(choose(&["127.0.0.53"], &["192.0.2.1"]), Resolver::Resolved);
        assert_eq!(choose(&["::1", "192.0.2.1"], &[]), Resolver::Only(list(&["192.0.2.1"])));
        assert_eq!(
            choose(&["127.0.0.53"], &["192.0.2.1", "fe80::1%2"]),
            Resolver::Only(list(&["192.0.2.1"]))
        );
        assert_eq!(choose(&["2001:db8::53", "192.0.2.1"], &[]), Resolver::Only(list(&["192.0.2.1"])));
        assert!(!choose(&["2001:db8::53"], &[]).has_upstream());
        assert!(!choose(&["127.0.0.11"], &[]).has_upstream() && !choose(&[], &[]).has_upstream());
    }

    #[test]
    fn old_kernels_get_iptables() {
        let mode = |kernel: &str| HostTraits { kernel: kernel.into(), ..HostTraits::default() }.proxy_mode();
        assert_eq!(mode("4.18.0-553.el8_10.x86_64"), "iptables");
        assert_eq!(mode("5.4.0-200-generic"), "iptables");
        assert_eq!(mode("5.14.0-427.el9"), "nftables");
        assert_eq!(mode("6.1.0"), "nftables");
    }
}
