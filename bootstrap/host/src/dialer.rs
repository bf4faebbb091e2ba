//! From a node of the cluster file to a connected host.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;

use keelson_core::{Code, Events, Finding};
use keelson_spec::{Bastion, Node};

use crate::Host;
use crate::host::socket_missing;
use crate::ssh::{Client, Environment, Link, resolve};
use crate::transport::Transport;

const SSH_PORT: u16 = 22;

/// Connects to hosts, sharing keys, the bastion and what is known of host keys. Cheap to clone.
#[derive(Clone)]
pub struct Dialer(Arc<Client>);

impl Dialer {
    /// `recorded_host_keys` is what an earlier run's [`Dialer::host_keys`] gave.
    pub fn new(
        bastion: Option<&Bastion>,
        recorded_host_keys: BTreeMap<String, String>,
        events: &Events,
    ) -> Self {
        Self::with_environment(Environment::of_process(), bastion, recorded_host_keys, events)
    }

    pub fn with_environment(
        environment: Environment,
        bastion: Option<&Bastion>,
        recorded_host_keys: BTreeMap<String, String>,
        events: &Events,
    ) -> Self {
        Self(Arc::new(Client::new(environment, bastion, recorded_host_keys, events)))
    }

    /// Leaves showing unknown host keys to [`Dialer::review_host_keys`], for a caller that can
    /// read the recorded ones only after connecting.
    pub fn reviewing_host_keys_later(self) -> Self {
        self.0.host_keys.defer();
        self
    }

    pub async fn connect(&self, node: &Node) -> Result<Host, Finding> {
        let here = self.is_this_host(node).await;
        if here && Path::new(&node.docker_socket).exists() {
            return Host::on_socket(Some(&node.name), &node.docker_socket).await;
        }
        let over_ssh = async {
            let link = Link::open(self.0.clone(), self.0.route(node), &node.docker_socket).await?;
            Host::open(Some(&node.name), Transport::Ssh(link)).await
        };
        let connected = Box::pin(over_ssh).await.map_err(|finding| {
            if here && !is_dockers(finding.code) {
                socket_missing(&node.docker_socket)
                    .evidence(format!("{} is this host. SSH failed too: {}", node.address, finding.message))
            } else {
                finding
            }
        });
        connected.map_err(|finding| finding.host(&node.name))
    }

    /// The keys accepted in this run, in OpenSSH's format, by `address:port`.
    pub fn host_keys(&self) -> BTreeMap<String, String> {
        self.0.host_keys.seen()
    }

    /// Compares the keys accepted so far with recorded ones. Shows those that are new, and returns a
    /// finding for each that changed, unless `known_hosts` vouches for the new key.
    pub fn review_host_keys(&self, recorded: &BTreeMap<String, String>) -> Vec<Finding> {
        self.0.host_keys.review(recorded)
    }

    /// The nodes that [`Dialer::review_host_keys`] would refuse. This shows and refuses nothing.
    pub fn changed_hosts(&self, recorded: &BTreeMap<String, String>) -> Vec<String> {
        self.0.host_keys.changed_hosts(recorded)
    }

    /// What the node's address stands for, if `~/.ssh/config` makes it an alias.
    pub fn host_name(&self, node: &Node) -> Option<String> {
        self.0.config.host_name(&node.address)
    }

    async fn is_this_host(&self, node: &Node) -> bool {
        let (config, is_behind_bastion) = (&self.0.config, self.0.has_bastion());
        if config.leads_elsewhere(&node.address) {
            return false;
        }
        let alias = self.host_name(node);
        // A port that the configuration gives to every host does not make this one another.
        let is_port_meant = alias.is_some() || config.has_own_port(&node.address);
        let port = if is_port_meant { self.0.route(node).port() } else { node.login.port };
        let name = alias.unwrap_or_else(|| node.address.clone());
        let addresses = match name.parse() {
            Ok(address) => vec![address],
            Err(_) if is_behind_bastion && name != "localhost" => return false,
            Err(_) => resolve(&name).await.unwrap_or_default(),
        };
        is_here(&addresses, port, is_behind_bastion, &own_addresses())
    }
}

/// Whether SSH got through, and the fault is the engine's.
fn is_dockers(code: Code) -> bool {
    matches!(
        code,
        Code::DockerSocketMissing
            | Code::DockerPermission
            | Code::DockerStopped
            | Code::DockerUnresponsive
            | Code::DockerTooOld
            | Code::DockerNotLinux
            | Code::DockerConnectionLost
            | Code::DockerFailed
            | Code::DockerRootless
    )
}

/// Loopback with another port than 22 is a tunnel to some other machine, as Vagrant makes. Behind a
/// bastion lies another network, whose addresses may equal ours by chance.
fn is_here(addresses: &[IpAddr], port: u16, behind_bastion: bool, own: &[IpAddr]) -> bool {
    addresses.iter().any(|address| match address.is_loopback() {
        true => port == SSH_PORT,
        false => !behind_bastion && own.contains(address),
    })
}

fn own_addresses() -> Vec<IpAddr> {
    let addresses = nix::ifaddrs::getifaddrs().into_iter().flatten().filter_map(|entry| entry.address);
    addresses
        .filter_map(|address| {
            let v4 = address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip()));
            v4.or_else(|| address.as_sockaddr_in6().map(|v6| IpAddr::V6(v6.ip())))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn this_host_is_recognised_but_not_through_a_tunnel_or_a_bastion() {
        let own = ["192.0.2.1".parse().unwrap()];
        for (address, port, bastion, here) in [
            ("127.0.0.1", 22, false, true),
            ("127.0.1.1", 22, true, true),
            ("192.0.2.1", 2222, false, true),
            ("127.0.0.1", 2222, false, false),
            ("192.0.2.1", 22, true, false),
            ("192.0.2.2", 22, false, false),
        ] {
            assert_eq!(is_here(&[address.parse().unwrap()], port, bastion, &own), here, "{address}:{port}");
        }
    }
}
