//! One host that answered.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr};

use keelson_core::{Code, Finding};
use keelson_host::Facts;
use keelson_plan::state::holds_state;
use keelson_plan::{CgroupDriver, DockerRegistries, ETCD_LOG, HostTraits, Resolver};
use keelson_spec::{Node, Role};

use crate::Live;
use crate::hosts::{Host, Hosts};

pub struct Machine<H: Hosts = Live> {
    pub node: Node,
    pub host: H::Host,
    pub facts: Facts,
    pub data_dir: String,
    /// Its roles in the state as that was read; without a state, in the file. How far it is believed follows these,
    /// since a worker that the file promotes may hold anything.
    pub recorded_roles: BTreeSet<Role>,
}

impl<H: Hosts> Machine<H> {
    pub fn name(&self) -> &str {
        &self.node.name
    }

    pub fn holds_state(&self) -> bool {
        holds_state(&self.recorded_roles)
    }

    /// It neither holds the state nor is to. Its faults must not keep the others down.
    pub(crate) fn is_worker(&self) -> bool {
        !self.holds_state() && !holds_state(&self.node.roles)
    }

    /// A path in the host's data directory.
    pub fn path(&self, relative: &str) -> String {
        format!("{}/{relative}", self.data_dir)
    }

    /// The directory alone is there before a member first starts.
    pub(crate) async fn has_etcd_data(&self) -> Result<bool, Finding> {
        Ok(self.host.list(&self.path(ETCD_LOG)).await?.iter().any(|file| file.name.ends_with(".wal")))
    }

    pub(crate) fn traits(&self) -> HostTraits {
        let (engine, facts) = (self.host.engine(), &self.facts);
        let proxies = [
            ("HTTP_PROXY", &engine.http_proxy),
            ("HTTPS_PROXY", &engine.https_proxy),
            ("NO_PROXY", &engine.no_proxy),
        ];
        // The engine masks a proxy's password, so such a setting cannot be handed on.
        let proxies = proxies
            .into_iter()
            .filter_map(|(name, value)| Some((name, value.as_ref()?)))
            .filter(|(_, value)| !value.contains('@'));
        HostTraits {
            cgroup_driver: CgroupDriver::choose(
                &engine.cgroup_driver,
                engine.cgroup_version == 2,
                facts.systemd,
            ),
            can_lower_oom_score: facts.cap_sys_resource,
            can_size_conntrack: facts.initial_network_namespace,
            kernel: engine.kernel.clone(),
            systemd: facts.systemd,
            balances_load: facts.balances_load,
            can_confine_pods: facts.selinux.as_ref().is_some_and(|selinux| selinux.pod.is_some()),
            resolver_settings: facts.resolver_settings.clone(),
            resolver: Resolver::choose(&facts.nameservers, &facts.resolved_nameservers),
            proxy_env: proxies.map(|(name, value)| format!("{name}={value}")).collect(),
            docker_registries: DockerRegistries {
                insecure: engine.insecure_registries.clone(),
                mirrors: engine.registry_mirrors.clone(),
                certificates: facts.docker_certificates.clone(),
            },
        }
    }

    /// Where this node's cluster traffic goes.
    pub(super) async fn cluster_address(&self) -> Result<Ipv4Addr, Finding> {
        let named = self.node.internal_address.as_ref().unwrap_or(&self.node.address);
        let mut candidates = match named.parse() {
            Ok(address) => vec![address],
            Err(_) => self.host.resolve(named).await?,
        };
        let only_loopback = !candidates.is_empty() && candidates.iter().all(Ipv4Addr::is_loopback);
        candidates.retain(|address| !address.is_loopback());
        if candidates.is_empty() {
            // Distributions give a host's own name a loopback address, so ask from here.
            let found = tokio::net::lookup_host((named.as_str(), 0)).await.into_iter().flatten();
            candidates.extend(found.filter_map(|found| match found.ip() {
                IpAddr::V4(address) if !address.is_loopback() => Some(address),
                _ => None,
            }));
        }
        candidates.sort_unstable();
        let own = candidates.iter().find(|address| self.facts.interface_with(**address).is_some());
        let chosen = own.or(candidates.first()).copied();
        chosen.or_else(|| only_loopback.then(|| primary_address(&self.facts)).flatten()).ok_or_else(|| {
            Finding::error(Code::AddressUnknown, format!("{named} gives no IPv4 address for cluster traffic"))
                .host(self.name())
                .evidence("neither the host nor this machine resolves it to one outside 127.0.0.0/8")
                .remedy("Set the node's `internal_address`.")
        })
    }
}

/// The address on the default route's interface; without one, on the first that is not a container's.
fn primary_address(facts: &Facts) -> Option<Ipv4Addr> {
    let default = facts
        .routes
        .iter()
        .filter(|route| route.destination.prefix_len() == 0)
        .min_by_key(|route| route.metric);
    let is_virtual = |name: &str| {
        ["docker", "br-", "veth", "cni", "keelson", "flannel", "virbr"].iter().any(|it| name.starts_with(it))
    };
    let interfaces = facts.interfaces.iter().filter(|interface| match default {
        Some(route) => route.interface == interface.name,
        None => !is_virtual(&interface.name),
    });
    interfaces
        .flat_map(|interface| &interface.addresses)
        .map(|net| net.addr())
        .find(|address| !address.is_loopback())
}
