//! What the API servers store, which of them work, and the kubelets and users that call them.

use std::collections::BTreeMap;
use std::rc::Rc;

use k8s_openapi::api::core::v1::Node;
use keelson_images::KubernetesVersion;
use keelson_plan::Component;

use super::docker::Container;
use super::{HostId, World};

const SECRETS: usize = 3;

#[derive(Clone, Default)]
pub struct Data {
    pub revision: i64,
    /// The numbers of the users' writes, ascending.
    pub writes: Vec<u64>,
    /// By Secret: the key under which it is stored.
    pub secrets: BTreeMap<usize, Rc<str>>,
    pub nodes: BTreeMap<String, Rc<Node>>,
    /// The others, by `plural/namespace/name`.
    pub objects: BTreeMap<String, Rc<serde_json::Value>>,
    pub has_access: bool,
    pub is_from_rke: bool,
    pub addons: Option<KubernetesVersion>,
    /// A worker made it up.
    pub is_forged: bool,
}

/// An API server that works.
pub struct Serving<'a> {
    pub host: HostId,
    pub container: &'a Container,
    /// Its etcd's place in [`World::quorums`].
    pub quorum: usize,
}

impl World {
    /// A kubelet that reaches the API renews it every ten seconds.
    pub fn lease_renewal(&self, host: HostId) -> Option<std::time::Duration> {
        let first = *self.leases.get(&host)?;
        let is_renewing =
            self.computer(host).running(Component::Kubelet).is_some() && self.api_of_kubelet(host).is_some();
        let since = if is_renewing { (self.elapsed - first).as_secs() / 10 * 10 } else { 0 };
        Some(first + std::time::Duration::from_secs(since))
    }

    pub fn serving_on(&self, host: HostId) -> Option<Serving<'_>> {
        let container = self.up(host, Component::ApiServer)?;
        let through = |member: &HostId| {
            let etcd = &self.up(*member, Component::Etcd).filter(|_| self.can_talk(host, *member))?.spec;
            container.spec.etcd_credentials.handshake(&etcd.credentials, self.unix_time()).ok()?;
            self.quorum_with(*member).filter(|place| self.quorums[*place].has_voter_on(*member))
        };
        Some(Serving { host, container, quorum: container.spec.etcd_servers.iter().find_map(through)? })
    }

    pub fn serving(&self) -> impl Iterator<Item = Serving<'_>> {
        self.hosts().filter_map(|host| self.serving_on(host))
    }

    /// Those that users call. Nobody has a kubeconfig before the rights are granted.
    pub fn serving_users(&self) -> impl Iterator<Item = Serving<'_>> {
        self.serving().filter(|server| {
            let data = &self.quorums[server.quorum].log.data;
            !server.container.is_outcast && (data.has_access || data.is_from_rke)
        })
    }

    /// The quorum behind the API that a host's kubelet reaches: its own server, or else any through its agent.
    pub fn api_of_kubelet(&self, host: HostId) -> Option<usize> {
        let kubelet = &self.up(host, Component::Kubelet)?.spec;
        if !kubelet.is_rkes {
            self.up(host, Component::Containerd)?;
        }
        let accepts = |server: &Serving| {
            self.can_talk(host, server.host)
                && kubelet.credentials.handshake(&server.container.spec.credentials, self.unix_time()).is_ok()
        };
        let server = match self.computer(host).running(Component::ApiServer) {
            Some(_) => self.serving_on(host).filter(accepts),
            None => self.up(host, Component::Agent).and_then(|_| self.serving().find(accepts)),
        };
        server.map(|server| server.quorum)
    }

    pub(super) fn run_kubernetes(&mut self) {
        for host in self.hosts() {
            let is_renewing =
                self.computer(host).running(Component::Kubelet).is_some_and(|it| !it.has_served);
            if is_renewing && self.api_of_kubelet(host).is_some() {
                let now = self.elapsed;
                self.running_mut(host, Component::Kubelet).into_iter().for_each(|it| it.has_served = true);
                self.leases.insert(host, now);
            }
        }
    }

    pub fn store<T>(&mut self, quorum: usize, change: impl FnOnce(&mut Data) -> T) -> T {
        self.commit(quorum, |log| {
            log.data.revision += 1;
            change(&mut log.data)
        })
    }

    /// A user writes a Secret through any server that works, and is told that it is stored.
    pub fn user_writes(&mut self) {
        let servers: Vec<_> = self.serving_users().map(|it| (it.quorum, it.container.spec.clone())).collect();
        let Some((quorum, server)) = self.rng.choice(servers) else { return };
        let (number, secret) = (self.unique(), self.rng.usize(..SECRETS));
        self.store(quorum, |data| {
            data.writes.push(number);
            data.secrets.insert(secret, server.encryption_keys[0].as_str().into());
        });
        self.ledger.acknowledge(number);
    }
}
