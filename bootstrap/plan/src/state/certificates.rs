//! Which certificates each node has, and when one is issued again.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use keelson_core::{Code, Finding};
use keelson_pki::{Ca, Certificate, Keys, PkiError, Request, Usage};
use keelson_spec::{Cluster, Node};
use serde::{Deserialize, Serialize};

use crate::{Component, State, access};

/// Long, because expiry is what takes down clusters that nobody has touched; `cert rotate` is cheap.
const LEAF_LIFETIME: i64 = 5 * 365 * 86_400;
/// An administrator's certificate leaves the hosts, so it is shorter.
pub const ADMIN_LIFETIME: i64 = 365 * 86_400;
/// A name that only the API servers' certificates have.
pub const API_SERVICE: &str = "kubernetes.default.svc";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trust {
    pub signer: Ca,
    /// During a rotation: the successor, then the predecessor.
    pub also_trusted: Option<Ca>,
    /// Each authority signed by the one before it, for pods that read their trust only at start.
    pub bridges: Vec<String>,
}

impl Trust {
    pub(super) fn generate(issuer: Issuer, keys: &dyn Keys, now: i64) -> Result<Self, PkiError> {
        Ok(Self { signer: keys.ca(issuer.name(), now)?, also_trusted: None, bridges: Vec::new() })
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

struct Entry {
    identity: Identity,
    /// As it is stored.
    name: &'static str,
    issuer: Issuer,
    user: Component,
}

const fn entry(identity: Identity, name: &'static str, issuer: Issuer, user: Component) -> Entry {
    Entry { identity, name, issuer, user }
}

const IDENTITIES: [Entry; 12] = {
    use {Component as C, Identity as I, Issuer::*};
    [
        entry(I::Etcd, "etcd", Etcd, C::Etcd),
        entry(I::Snapshots, "snapshots", Etcd, C::Snapshots),
        entry(I::ApiServer, "kube-apiserver", Kubernetes, C::ApiServer),
        entry(I::ApiToEtcd, "kube-apiserver-etcd-client", Etcd, C::ApiServer),
        entry(I::ApiToKubelet, "kube-apiserver-kubelet-client", Kubernetes, C::ApiServer),
        entry(I::FrontProxy, "front-proxy-client", FrontProxy, C::ApiServer),
        entry(I::ControllerManager, "kube-controller-manager", Kubernetes, C::ControllerManager),
        entry(I::Scheduler, "kube-scheduler", Kubernetes, C::Scheduler),
        entry(I::KubeletServer, "kubelet-server", Kubernetes, C::Kubelet),
        entry(I::Kubelet, "kubelet", Kubernetes, C::Kubelet),
        entry(I::Proxy, "kube-proxy", Kubernetes, C::Proxy),
        entry(I::Agent, "agent", Kubernetes, C::Agent),
    ]
};

impl Identity {
    pub fn name(self) -> &'static str {
        IDENTITIES[self as usize].name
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

/// What every API server is called, besides its own node's names.
pub fn api_names(cluster: &Cluster) -> Vec<String> {
    let mut names = ["kubernetes", "kubernetes.default", API_SERVICE].map(str::to_owned).to_vec();
    names.push(format!("{API_SERVICE}.{}", cluster.dns.domain));
    names.extend(cluster.network.service_range.hosts().next().map(|first| first.to_string()));
    names.extend(
        cluster.api_address.iter().filter_map(|address| address.split(':').next()).map(str::to_owned),
    );
    names.extend(cluster.virtual_address.map(|address| address.to_string()));
    names.extend(cluster.api_server.sans.iter().cloned());
    names
}

impl State {
    pub fn trust(&self, issuer: Issuer) -> &Trust {
        match issuer {
            Issuer::Kubernetes => &self.kubernetes_ca,
            Issuer::Etcd => &self.etcd_ca,
            Issuer::FrontProxy => &self.front_proxy_ca,
        }
    }

    pub(super) fn trust_mut(&mut self, issuer: Issuer) -> &mut Trust {
        match issuer {
            Issuer::Kubernetes => &mut self.kubernetes_ca,
            Issuer::Etcd => &mut self.etcd_ca,
            Issuer::FrontProxy => &mut self.front_proxy_ca,
        }
    }

    pub fn leaf(&self, node: &str, identity: Identity) -> Option<&Certificate> {
        self.leaves.get(&format!("{node}/{}", identity.name())).map(|leaf| &leaf.certificate)
    }

    /// The authorities and then every leaf, by name.
    pub fn certificates(&self) -> impl Iterator<Item = (&str, &Certificate)> {
        let cas = Issuer::ALL.into_iter().map(|issuer| (issuer.name(), &self.trust(issuer).signer.0));
        cas.chain(self.leaves.iter().map(|(name, leaf)| (name.as_str(), &leaf.certificate)))
    }

    /// The cluster's domain, as its API servers are named in it, and any other that the file adds to their names.
    pub(super) fn dns_domains(&self) -> BTreeSet<&str> {
        let names = self.leaves.values().flat_map(|leaf| &leaf.request.hosts);
        names.filter_map(|name| name.strip_prefix(API_SERVICE)?.strip_prefix('.')).collect()
    }

    /// Nothing that an expired CA signs is accepted, so only a new one helps.
    pub fn check_cas(&self, now: i64) -> Result<(), Finding> {
        let expired = Issuer::ALL.into_iter().filter(|issuer| self.trust(*issuer).signer.0.not_after <= now);
        match Vec::from_iter(expired.map(Issuer::name)).join(", ") {
            names if names.is_empty() => Ok(()),
            names => Err(Finding::error(Code::CertificateExpired, "the cluster's CA has expired")
                .evidence(format!("by this machine's clock, no certificate from {names} is valid"))
                .remedy("If that clock is right, run `keelson cert rotate --ca`.")),
        }
    }

    /// The user of the administrator's kubeconfig. Once that is revoked, a numbered one takes its place.
    pub fn administrator(&self) -> String {
        let numbered = (2..=self.revoked_users.len() + 1).map(|number| format!("kube-admin-{number}"));
        ["kube-admin".to_owned()]
            .into_iter()
            .chain(numbered)
            .find(|name| !self.revoked_users.contains_key(name))
            .unwrap_or_default()
    }

    /// A fresh client certificate with every right, for keelson's own calls to the API or etcd. It is not kept.
    pub fn admin(&self, issuer: Issuer, keys: &dyn Keys, now: i64) -> Result<Certificate, PkiError> {
        let request = Request::client("kube-admin", Some("system:masters"));
        keys.issue(&self.trust(issuer).signer, &request, now, ADMIN_LIFETIME)
    }

    /// Issues the certificates of these components anew, for `lifetime` seconds or the usual time.
    pub(super) fn renew(
        &mut self,
        components: &[Component],
        lifetime: Option<i64>,
        keys: &dyn Keys,
        now: i64,
    ) -> Result<(), PkiError> {
        for Entry { name, issuer, .. } in IDENTITIES.iter().filter(|entry| components.contains(&entry.user)) {
            let signer = self.trust(*issuer).signer.clone();
            let suffix = format!("/{name}");
            for (_, leaf) in self.leaves.iter_mut().filter(|(key, _)| key.ends_with(&suffix)) {
                *leaf = issue(keys, &signer, leaf.request.clone(), now, lifetime.unwrap_or(LEAF_LIFETIME))?;
            }
        }
        Ok(())
    }

    /// The certificates that the file asks for, and that are missing or have other names.
    pub(crate) fn leaves_to_issue(&self, cluster: &Cluster) -> Vec<String> {
        let differs =
            |wanted: &WantedLeaf| self.leaves.get(&wanted.key).is_none_or(|it| it.request != wanted.request);
        self.wanted_leaves(cluster).into_iter().filter(differs).map(|wanted| wanted.key).collect()
    }

    fn request(&self, identity: Identity, cluster: &Cluster, node: &Node, address: Ipv4Addr) -> Request {
        let mut request = identity.request(cluster, node, address);
        match identity {
            // RKE's servers and members call a member by this name.
            Identity::Etcd if self.open_adoption().is_some() => {
                request.hosts.extend(node.internal_address.clone())
            }
            Identity::FrontProxy => request.name = self.front_proxy_name().to_owned(),
            _ => {}
        }
        request
    }

    /// Aggregated API servers that started under RKE may accept only its name.
    pub(crate) fn front_proxy_name(&self) -> &'static str {
        if self.open_adoption().is_some() {
            "kube-apiserver-proxy-client"
        } else {
            Identity::FrontProxy.name()
        }
    }

    fn wanted_leaves(&self, cluster: &Cluster) -> Vec<WantedLeaf> {
        let mut wanted = Vec::new();
        for node in &cluster.nodes {
            let Some(recorded) = self.nodes.get(&node.name) else { continue };
            let own = IDENTITIES.iter().filter(|entry| entry.user.role().is_none_or(|role| node.has(role)));
            wanted.extend(own.map(|entry| WantedLeaf {
                key: format!("{}/{}", node.name, entry.name),
                issuer: entry.issuer,
                request: self.request(entry.identity, cluster, node, recorded.cluster_address),
            }));
        }
        wanted
    }

    /// Keeps each leaf that is still right and issues the others.
    pub(super) fn issue_leaves(
        &mut self,
        cluster: &Cluster,
        keys: &dyn Keys,
        now: i64,
        renew_old: bool,
    ) -> Result<(), PkiError> {
        let mut leaves = BTreeMap::new();
        for WantedLeaf { key, issuer, request } in self.wanted_leaves(cluster) {
            let signer = &self.trust(issuer).signer;
            let leaf = match self.leaves.get(&key) {
                Some(leaf) if leaf.serves(&request, signer) && !(renew_old && leaf.is_old(signer, now)) => {
                    leaf.clone()
                }
                _ => issue(keys, signer, request, now, LEAF_LIFETIME)?,
            };
            leaves.insert(key, leaf);
        }
        self.leaves = leaves;
        Ok(())
    }
}

struct WantedLeaf {
    key: String,
    issuer: Issuer,
    request: Request,
}

impl Leaf {
    fn serves(&self, request: &Request, signer: &Ca) -> bool {
        self.request == *request && self.issuer_serial == signer.0.serial
    }

    /// In the last fifth of its life, and a new one would last longer.
    fn is_old(&self, signer: &Ca, now: i64) -> bool {
        let Certificate { issued, not_after, .. } = self.certificate;
        not_after - now <= (not_after - issued) / 5 && not_after < signer.0.not_after
    }
}

fn issue(keys: &dyn Keys, signer: &Ca, request: Request, now: i64, lifetime: i64) -> Result<Leaf, PkiError> {
    let certificate = keys.issue(signer, &request, now, lifetime)?;
    Ok(Leaf { request, issuer_serial: signer.0.serial.clone(), certificate })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_table_is_in_the_order_of_the_enum() {
        assert!(super::IDENTITIES.iter().enumerate().all(|(index, entry)| entry.identity as usize == index));
    }
}
