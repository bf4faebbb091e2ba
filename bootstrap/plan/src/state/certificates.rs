//! Which certificates each node has, and when one is issued again.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use keelson_pki::{Authority, Certificate, PkiError, Request, Usage};
use keelson_spec::{Cluster, Node, Role};
use serde::{Deserialize, Serialize};

use crate::{Component, State, access};

/// Long, because expiry is what takes down clusters that nobody has touched; `cert rotate` is cheap.
const LEAF_LIFETIME: i64 = 5 * 365 * 86_400;
/// An administrator's certificate leaves the hosts, so it is shorter.
const ADMIN_LIFETIME: i64 = 365 * 86_400;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trust {
    pub signer: Authority,
    /// During a rotation: the successor, then the predecessor.
    pub also_trusted: Option<Authority>,
    /// Each authority signed by the one before it, for pods that read their trust only at start.
    pub bridges: Vec<String>,
}

impl Trust {
    pub(super) fn generate(issuer: Issuer, now: i64) -> Result<Self, PkiError> {
        Ok(Self { signer: Authority::generate(issuer.name(), now)?, also_trusted: None, bridges: Vec::new() })
    }

    /// PEM. Sorted, so that it does not change when the two swap places.
    pub fn bundle(&self) -> String {
        let mut all: Vec<_> =
            self.also_trusted.iter().chain([&self.signer]).map(|it| it.0.pem.as_str()).collect();
        all.sort_unstable();
        all.concat()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Issuer {
    Kubernetes,
    Etcd,
    FrontProxy,
}

impl Issuer {
    pub const ALL: [Self; 3] = [Self::Kubernetes, Self::Etcd, Self::FrontProxy];

    pub fn name(self) -> &'static str {
        match self {
            Self::Kubernetes => "kubernetes-ca",
            Self::Etcd => "etcd-ca",
            Self::FrontProxy => "front-proxy-ca",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Leaf {
    pub request: Request,
    pub issuer_serial: String,
    pub certificate: Certificate,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Identity {
    Etcd,
    Snapshots,
    ApiServer,
    ApiToEtcd,
    ApiToKubelet,
    FrontProxy,
    ControllerManager,
    Scheduler,
    KubeletServer,
    Kubelet,
    Proxy,
    Agent,
}

/// Each identity's stored name, its authority, its user, and the role that has it (`None`: every node).
const IDENTITIES: [(Identity, &str, Issuer, Component, Option<Role>); 12] = {
    use {Component as C, Identity as I, Issuer::*};
    const CONTROL: Option<Role> = Some(Role::ControlPlane);
    [
        (I::Etcd, "etcd", Etcd, C::Etcd, Some(Role::Etcd)),
        (I::Snapshots, "snapshots", Etcd, C::Snapshots, Some(Role::Etcd)),
        (I::ApiServer, "kube-apiserver", Kubernetes, C::ApiServer, CONTROL),
        (I::ApiToEtcd, "kube-apiserver-etcd-client", Etcd, C::ApiServer, CONTROL),
        (I::ApiToKubelet, "kube-apiserver-kubelet-client", Kubernetes, C::ApiServer, CONTROL),
        (I::FrontProxy, "front-proxy-client", FrontProxy, C::ApiServer, CONTROL),
        (I::ControllerManager, "kube-controller-manager", Kubernetes, C::ControllerManager, CONTROL),
        (I::Scheduler, "kube-scheduler", Kubernetes, C::Scheduler, CONTROL),
        (I::KubeletServer, "kubelet-server", Kubernetes, C::Kubelet, None),
        (I::Kubelet, "kubelet", Kubernetes, C::Kubelet, None),
        (I::Proxy, "kube-proxy", Kubernetes, C::Proxy, None),
        (I::Agent, "agent", Kubernetes, C::Agent, None),
    ]
};

impl Identity {
    pub fn name(self) -> &'static str {
        IDENTITIES[self as usize].1
    }

    /// The identity with which a component serves TLS, and on which port.
    pub fn served_by(component: Component) -> Option<(Self, u16)> {
        match component {
            Component::Etcd => Some((Self::Etcd, 2379)),
            Component::ApiServer => Some((Self::ApiServer, 6443)),
            Component::ControllerManager => Some((Self::ControllerManager, 10257)),
            Component::Scheduler => Some((Self::Scheduler, 10259)),
            Component::Kubelet => Some((Self::KubeletServer, 10250)),
            _ => None,
        }
    }

    fn request(self, cluster: &Cluster, node: &Node, address: Ipv4Addr) -> Request {
        let loopback = ["localhost".to_owned(), "127.0.0.1".to_owned()];
        let own = || {
            [node.name.clone(), node.address.clone(), address.to_string()].into_iter().chain(loopback.clone())
        };
        let both = |request| Request { usage: Usage::Both, ..request };
        let [kubelet, proxy, agent] = access::users_of(&node.name);
        match self {
            Self::Etcd => both(Request::server("etcd", own())),
            Self::Snapshots | Self::ApiToEtcd | Self::ApiToKubelet | Self::FrontProxy => {
                Request::client(self.name(), None)
            }
            Self::ApiServer => Request::server("kube-apiserver", own().chain(api_names(cluster))),
            Self::ControllerManager | Self::Scheduler => {
                both(Request::server(format!("system:{}", self.name()), loopback))
            }
            Self::KubeletServer => Request::server("kubelet", own()),
            Self::Kubelet => Request::client(kubelet, Some("system:nodes")),
            Self::Proxy => Request::client(proxy, Some(access::PROXIES)),
            Self::Agent => Request::client(agent, Some(access::AGENTS)),
        }
    }
}

fn api_names(cluster: &Cluster) -> Vec<String> {
    let service = "kubernetes.default.svc";
    let mut names = ["kubernetes", "kubernetes.default", service].map(str::to_owned).to_vec();
    names.push(format!("{service}.{}", cluster.dns.domain));
    names.extend(cluster.network.service_range.hosts().next().map(|first| first.to_string()));
    names.extend(
        cluster.api_address.iter().filter_map(|address| address.split(':').next()).map(str::to_owned),
    );
    names.extend(cluster.api_server.sans.iter().cloned());
    names
}

impl State {
    pub fn trust(&self, issuer: Issuer) -> &Trust {
        match issuer {
            Issuer::Kubernetes => &self.kubernetes_authority,
            Issuer::Etcd => &self.etcd_authority,
            Issuer::FrontProxy => &self.front_proxy_authority,
        }
    }

    pub(super) fn trust_mut(&mut self, issuer: Issuer) -> &mut Trust {
        match issuer {
            Issuer::Kubernetes => &mut self.kubernetes_authority,
            Issuer::Etcd => &mut self.etcd_authority,
            Issuer::FrontProxy => &mut self.front_proxy_authority,
        }
    }

    pub fn leaf(&self, node: &str, identity: Identity) -> Option<&Certificate> {
        self.leaves.get(&format!("{node}/{}", identity.name())).map(|leaf| &leaf.certificate)
    }

    /// The authorities and then every leaf, by name.
    pub fn certificates(&self) -> impl Iterator<Item = (&str, &Certificate)> {
        let authorities = Issuer::ALL.into_iter().map(|issuer| (issuer.name(), &self.trust(issuer).signer.0));
        authorities.chain(self.leaves.iter().map(|(name, leaf)| (name.as_str(), &leaf.certificate)))
    }

    /// A fresh certificate for a kubeconfig. Its rights come from a binding, and so can be taken away.
    pub fn kubeconfig_user(&self, now: i64) -> Result<Certificate, PkiError> {
        let request = Request::client("kube-admin", Some(access::ADMINS));
        self.kubernetes_authority.signer.issue(&request, now, ADMIN_LIFETIME)
    }

    /// A fresh client certificate with every right, for keelson's own calls to the API or etcd. It is not kept.
    pub fn admin(&self, issuer: Issuer, now: i64) -> Result<Certificate, PkiError> {
        self.trust(issuer).signer.issue(
            &Request::client("kube-admin", Some("system:masters")),
            now,
            ADMIN_LIFETIME,
        )
    }

    /// Issues the certificates of these components anew, for `lifetime` seconds or the usual time.
    pub fn renew(
        &mut self,
        components: &[Component],
        now: i64,
        lifetime: Option<i64>,
    ) -> Result<(), PkiError> {
        for (_, name, issuer, ..) in IDENTITIES.iter().filter(|entry| components.contains(&entry.3)) {
            let signer = self.trust(*issuer).signer.clone();
            let suffix = format!("/{name}");
            for (_, leaf) in self.leaves.iter_mut().filter(|(key, _)| key.ends_with(&suffix)) {
                *leaf = issue(&signer, leaf.request.clone(), now, lifetime.unwrap_or(LEAF_LIFETIME))?;
            }
        }
        Ok(())
    }

    /// Keeps each leaf that is still right and issues the others.
    pub(super) fn issue_leaves(
        &mut self,
        cluster: &Cluster,
        now: i64,
        renew_old: bool,
    ) -> Result<(), PkiError> {
        let mut leaves = BTreeMap::new();
        for node in &cluster.nodes {
            let Some(address) = self.nodes.get(&node.name).map(|recorded| recorded.cluster_address) else {
                continue;
            };
            for (identity, name, issuer, _, role) in IDENTITIES {
                if role.is_some_and(|role| !node.has(role)) {
                    continue;
                }
                let key = format!("{}/{name}", node.name);
                let (signer, request) =
                    (&self.trust(issuer).signer, identity.request(cluster, node, address));
                let leaf = match self.leaves.get(&key) {
                    Some(leaf)
                        if leaf.serves(&request, signer) && !(renew_old && leaf.is_old(signer, now)) =>
                    {
                        leaf.clone()
                    }
                    _ => issue(signer, request, now, LEAF_LIFETIME)?,
                };
                leaves.insert(key, leaf);
            }
        }
        self.leaves = leaves;
        Ok(())
    }
}

impl Leaf {
    fn serves(&self, request: &Request, signer: &Authority) -> bool {
        self.request == *request && self.issuer_serial == signer.0.serial
    }

    /// In the last fifth of its life, and a new one would last longer.
    fn is_old(&self, signer: &Authority, now: i64) -> bool {
        let Certificate { issued, not_after, .. } = self.certificate;
        not_after - now <= (not_after - issued) / 5 && not_after < signer.0.not_after
    }
}

fn issue(signer: &Authority, request: Request, now: i64, lifetime: i64) -> Result<Leaf, PkiError> {
    let certificate = signer.issue(&request, now, lifetime)?;
    Ok(Leaf { request, issuer_serial: signer.0.serial.clone(), certificate })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_table_is_in_the_order_of_the_enum() {
        assert!(super::IDENTITIES.iter().enumerate().all(|(index, entry)| entry.0 as usize == index));
    }
}
