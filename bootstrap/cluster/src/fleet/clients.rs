//! Clients of each host's etcd and API server.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::time::Duration;

use futures::future::select_ok;
use keelson_core::{Code, Finding, Progress, Wait};
use keelson_etcd::Tls;
use keelson_plan::state::{API_SERVICE, CaRotation, Issuer};
use keelson_plan::{Component, State};
use keelson_spec::Role;
use tokio::time::{Instant, timeout};

use super::{Fleet, Machine};
use crate::hosts::{Api, ApiOf, EtcdOf, Host, Hosts, Unready};
use crate::{each, health};

/// Many waits ask for an API server at once, and each check of one costs it two reads of etcd.
const STAYS_READY: Duration = Duration::from_millis(500);

pub(super) struct Clients<H: Hosts> {
    etcd: BTreeMap<String, EtcdOf<H>>,
    api: BTreeMap<String, ApiOf<H>>,
    etcd_tls: Option<Tls>,
    /// The trust and signers that they were made with.
    made_with: Vec<String>,
    is_replacing_ca: bool,
    /// The node whose API server was last seen ready, and when.
    preferred: RefCell<Option<(String, Instant)>>,
}

impl<H: Hosts> Default for Clients<H> {
    fn default() -> Self {
        Self {
            etcd: BTreeMap::new(),
            api: BTreeMap::new(),
            etcd_tls: None,
            made_with: Vec::new(),
            is_replacing_ca: false,
            preferred: RefCell::default(),
        }
    }
}

impl<H: Hosts> Clients<H> {
    pub fn forget(&mut self, name: &str) {
        self.etcd.remove(name);
        self.api.remove(name);
    }
}

impl<H: Hosts> Fleet<H> {
    /// From here on, etcd and the API are called with certificates from this state's CAs.
    pub(crate) async fn use_keys_of(&mut self, state: &State) -> Result<(), Finding> {
        let trusts = [&state.kubernetes_ca, &state.etcd_ca];
        let made_with: Vec<_> =
            trusts.iter().flat_map(|trust| [trust.bundle(), trust.signer.0.serial.clone()]).collect();
        self.clients.is_replacing_ca = state.ca_rotation == Some(CaRotation::Replacing);
        if made_with == self.clients.made_with {
            return Ok(());
        }
        let tls = |issuer| {
            let admin = state.admin(issuer, self.hosts.keys(), self.now())?;
            Ok::<_, Finding>(Tls { ca: state.trust(issuer).bundle(), cert: admin.pem, key: admin.key })
        };
        let (etcd_tls, api_tls) = (tls(Issuer::Etcd)?, tls(Issuer::Kubernetes)?);
        let connect = async |machine: &Machine<H>| {
            // A role that the file has taken away may still be at work.
            let runs = async |role, component| {
                Ok::<_, Finding>(machine.node.has(role) || machine.status(component).await?.is_some())
            };
            let (mut etcd, mut api) = (None, None);
            if runs(Role::Etcd, Component::Etcd).await? {
                // RKE's member may listen on its node's address alone.
                let address = self.addresses.get(machine.name()).filter(|_| state.open_adoption().is_some());
                etcd = Some(
                    machine.host.etcd(&etcd_tls, address.copied().unwrap_or(Ipv4Addr::LOCALHOST)).await?,
                );
            }
            if runs(Role::ControlPlane, Component::ApiServer).await? {
                // A kubelet's certificate is good for loopback too, so a worker could pass for an API server.
                let name = (!machine.node.has(Role::ControlPlane)).then_some(API_SERVICE);
                api = Some(machine.host.api(&api_tls, name).await?);
            }
            Ok::<_, Finding>((etcd, api))
        };
        let connected =
            each(self.machines.values().map(async |it| (it.name().to_owned(), connect(it).await))).await;
        self.clients = Clients {
            etcd_tls: Some(etcd_tls),
            is_replacing_ca: self.clients.is_replacing_ca,
            ..Clients::default()
        };
        for (name, clients) in connected {
            match clients {
                Ok((etcd, api)) => {
                    self.clients.etcd.extend(etcd.map(|member| (name.clone(), member)));
                    self.clients.api.extend(api.map(|api| (name, api)));
                }
                Err(why) if self.machines.get(&name).is_some_and(Machine::is_worker) => {
                    self.leave_out(&name, why)
                }
                Err(why) => return Err(why),
            }
        }
        self.clients.made_with = made_with;
        Ok(())
    }

    pub(crate) fn etcd_tls(&self) -> Option<&Tls> {
        self.clients.etcd_tls.as_ref()
    }

    /// Whether the CAs had expired and are being replaced with no overlap.
    pub(crate) fn is_replacing_ca(&self) -> bool {
        self.clients.is_replacing_ca
    }

    /// The etcd member on each host that answered, by node.
    pub fn etcd_members(&self) -> impl Iterator<Item = (&str, &EtcdOf<H>)> {
        self.clients.etcd.iter().map(|(name, member)| (name.as_str(), member))
    }

    pub fn etcd_on(&self, node: &str) -> Option<&EtcdOf<H>> {
        self.clients.etcd.get(node)
    }

    pub fn api_on(&self, node: &str) -> Option<&ApiOf<H>> {
        self.clients.api.get(node)
    }

    /// An API server that is ready now. The error is the last one's reason.
    pub(crate) async fn ready_api(&self) -> Result<&ApiOf<H>, Unready> {
        if self.clients.api.is_empty() {
            return Err(Unready { answers: false, reason: "no control-plane host answered".to_owned() });
        }
        let last = self.clients.preferred.borrow().clone();
        let last = last.and_then(|(node, seen)| Some((self.clients.api.get_key_value(&node)?, seen)));
        let (node, api) = match last {
            Some(((_, api), seen)) if seen.elapsed() < STAYS_READY => return Ok(api),
            Some(((node, api), _)) if timeout(Duration::from_secs(1), api.ready()).await == Ok(Ok(())) => {
                (node, api)
            }
            _ => {
                let tries = (self.clients.api.iter())
                    .map(|(node, api)| Box::pin(async move { api.ready().await.map(|()| (node, api)) }));
                select_ok(tries).await?.0
            }
        };
        self.clients.preferred.replace(Some((node.clone(), Instant::now())));
        Ok(api)
    }

    /// A ready API server, or the root cause of there being none.
    pub(crate) async fn api(&self) -> Result<&ApiOf<H>, Finding> {
        let why = match self.ready_api().await {
            Ok(api) => return Ok(api),
            Err(why) => why,
        };
        match Box::pin(health::api::why_none(self, &why.reason)).await {
            // Looking for the cause has outlasted any election, which makes them all unready for a moment.
            cause if cause.code == Code::ApiNotReady => self.ready_api().await.map_err(|_| cause),
            cause => Err(cause),
        }
    }

    /// Waits if nothing is seen to be broken: on a slow disk, a server's own check of etcd fails now and then.
    pub(crate) async fn await_api(&self) -> Result<&ApiOf<H>, Finding> {
        match self.api().await {
            Err(finding) if finding.code == Code::ApiNotReady => {
                let look =
                    async || self.ready_api().await.map_or_else(health::waiting::api_unready, Progress::Done);
                let waited =
                    self.measuring(Wait::new("the API", &self.pace, &self.events).until(&look)).await;
                waited.map_err(|stall| if stall.code == Code::Stalled { finding } else { stall })
            }
            other => other,
        }
    }

    /// Does `work` while etcd's latency is measured into [`Fleet::pace`], and waits can look at the hosts' load.
    pub async fn measuring<T>(&self, work: impl Future<Output = T>) -> T {
        tokio::select! {
            biased;
            never = Box::pin(H::measure(self)) => match never {},
            done = Box::pin(work) => done,
        }
    }
}
