//! Clients of each host's etcd and API server, through tunnels that end on this machine's loopback.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use futures::future::select_ok;
use keelson_core::node::API_PORT;
use keelson_core::{Code, Finding, Progress, Wait};
use keelson_etcd::{Connection, Member, Meter, Survey, Tls};
use keelson_host::Forward;
use keelson_plan::state::Issuer;
use keelson_plan::{Component, State};
use keelson_spec::Role;

use super::{Machine, Site};
use crate::api::{Api, Unready};
use crate::{diagnose, now};

const MEASURE_EVERY: Duration = Duration::from_secs(2);

/// Many waits ask for an API server at once, and each check of one costs it two reads of etcd.
const STAYS_READY: Duration = Duration::from_millis(500);

/// A name that only the API servers' certificates have.
const API_SERVER_NAME: &str = "kubernetes.default.svc";

#[derive(Default)]
pub(super) struct Clients {
    etcd: BTreeMap<String, (Member, Forward)>,
    api: BTreeMap<String, (Api, Forward)>,
    etcd_tls: Option<Tls>,
    /// The trust and signers that they were made with.
    made_with: Vec<String>,
    /// The API server that was last seen ready, and when.
    preferred: Mutex<Option<(usize, Instant)>>,
}

impl Clients {
    pub async fn follow(
        &mut self,
        machines: &BTreeMap<String, Machine>,
        state: &State,
    ) -> Result<(), Finding> {
        let trusts = [&state.kubernetes_authority, &state.etcd_authority];
        let made_with: Vec<_> =
            trusts.iter().flat_map(|trust| [trust.bundle(), trust.signer.0.serial.clone()]).collect();
        if made_with == self.made_with {
            return Ok(());
        }
        let (admin, etcd_admin) =
            (state.admin(Issuer::Kubernetes, now())?, state.admin(Issuer::Etcd, now())?);
        let tls = Tls { ca: state.etcd_authority.bundle(), cert: etcd_admin.pem, key: etcd_admin.key };
        let connection = Connection { endpoints: Vec::new(), tls: Some(tls.clone()), user: None };
        *self = Self { etcd_tls: Some(tls), made_with, ..Self::default() };
        for (name, machine) in machines {
            // A role that the file has taken away may still be at work.
            let runs = async |role, component: Component| {
                Ok::<_, Finding>(
                    machine.node.has(role) || machine.life(&component.container_name()).await?.is_some(),
                )
            };
            if runs(Role::Etcd, Component::Etcd).await? {
                let forward = machine.probe.forward(2379).await?;
                let member = Member::connect(&format!("https://{}", forward.address()), &connection).await?;
                self.etcd.insert(name.clone(), (member, forward));
            }
            if runs(Role::ControlPlane, Component::ApiServer).await? {
                let forward = machine.probe.forward(API_PORT).await?;
                // A kubelet's certificate is good for loopback too, so a worker could pass for an API server.
                let name = (!machine.node.has(Role::ControlPlane)).then_some(API_SERVER_NAME);
                let api = Api::new(forward.address(), name, &state.kubernetes_authority.bundle(), &admin);
                self.api.insert(
                    machine.name().to_owned(),
                    (api.map_err(|error| error.finding("make an API client"))?, forward),
                );
            }
        }
        Ok(())
    }

    pub fn forget(&mut self, name: &str) {
        self.etcd.remove(name);
        self.api.remove(name);
    }
}

impl Site {
    /// The etcd member on each host that answered, by node.
    pub fn etcd_members(&self) -> impl Iterator<Item = (&str, &Member)> {
        self.clients.etcd.iter().map(|(name, (member, _))| (name.as_str(), member))
    }

    /// All of them as one connection, for as long as this site keeps its authorities.
    pub fn etcd_connection(&self) -> Connection {
        let endpoints = self.etcd_members().map(|(_, member)| member.endpoint().to_owned()).collect();
        Connection { endpoints, tls: self.clients.etcd_tls.clone(), user: None }
    }

    /// A survey knows members by their tunnels, which mean nothing to the reader. These name the nodes.
    pub fn etcd_findings(&self, survey: &Survey) -> Vec<Finding> {
        let by_node = |mut finding: Finding| {
            for (node, member) in self.etcd_members() {
                if finding.host.as_deref() == Some(member.endpoint()) {
                    finding.host = Some(node.to_owned());
                }
                finding.message = finding.message.replace(member.endpoint(), node);
                finding.evidence = finding.evidence.replace(member.endpoint(), node);
            }
            finding.component(Component::Etcd.as_str())
        };
        survey.findings_by_endpoint().into_iter().map(by_node).collect()
    }

    pub(crate) fn etcd_on(&self, node: &str) -> Option<&Member> {
        self.clients.etcd.get(node).map(|(member, _)| member)
    }

    pub(crate) fn api_on(&self, node: &str) -> Option<&Api> {
        self.clients.api.get(node).map(|(api, _)| api)
    }

    /// An API server that is ready now. The error is the last one's reason.
    pub(crate) async fn ready_api(&self) -> Result<&Api, String> {
        self.find_ready_api().await.map_err(|why| why.reason)
    }

    pub(crate) async fn find_ready_api(&self) -> Result<&Api, Unready> {
        let all: Vec<_> = self.clients.api.values().map(|(api, _)| api).collect();
        if all.is_empty() {
            return Err(Unready { answers: false, reason: "no control-plane host answered".to_owned() });
        }
        let preferred = || self.clients.preferred.lock().unwrap_or_else(PoisonError::into_inner);
        let last = preferred().filter(|(index, _)| *index < all.len());
        let index = match last {
            Some((index, seen)) if seen.elapsed() < STAYS_READY => return Ok(all[index]),
            Some((index, _))
                if tokio::time::timeout(Duration::from_secs(1), all[index].ready()).await == Ok(Ok(())) =>
            {
                index
            }
            _ => {
                let tries = all
                    .iter()
                    .enumerate()
                    .map(|(index, api)| Box::pin(async move { api.ready().await.map(|()| index) }));
                select_ok(tries).await?.0
            }
        };
        *preferred() = Some((index, Instant::now()));
        Ok(all[index])
    }

    /// A ready API server, or the root cause of there being none.
    pub(crate) async fn api(&self) -> Result<&Api, Finding> {
        match self.ready_api().await {
            Ok(api) => Ok(api),
            Err(reason) => Err(diagnose::why_no_api(self, &reason).await),
        }
    }

    /// Waits if nothing is seen to be broken: on a slow disk, a server's own check of etcd fails now and then.
    pub async fn kube_client(&self) -> Result<kube::Client, Finding> {
        let api = match self.api().await {
            Err(finding) if finding.code == Code::ApiNotReady => {
                let look =
                    async || self.find_ready_api().await.map_or_else(diagnose::api_unready, Progress::Done);
                let waited =
                    self.measuring(Wait::new("the API", &self.pace, &self.events).until(&look)).await;
                waited.map_err(|stall| if stall.code == Code::Stalled { finding } else { stall })
            }
            other => other,
        };
        Ok(api?.client.clone())
    }

    /// Does `work` while etcd's latency is measured into [`Site::pace`], and waits can look at the hosts' load.
    pub async fn measuring<T>(&self, work: impl Future<Output = T>) -> T {
        let _lookout = self.pace.watch_with(diagnose::HostLookout::new(self));
        let measure = async {
            let mut meter = Meter::new(self.etcd_members().map(|(_, member)| member.clone()));
            loop {
                if let Some(latency) = meter.sample().await {
                    self.pace.set(latency);
                }
                tokio::time::sleep(MEASURE_EVERY).await;
            }
        };
        tokio::select! {
            done = work => done,
            never = measure => never,
        }
    }
}
