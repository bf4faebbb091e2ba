//! Keeps the kernel's tables and gates equal to those that the cluster's objects and the node's pods call for.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use k8s_openapi::api::core::v1;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use keelson_core::cause_chain;
use keelson_core::node::AgentConfig;
use kube::Client;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::table::{NAME, mark_judged};
use super::ties::{self, Ties};
use super::{Local, Namespace, Objects, Pod, Policy, Table, gates};
use crate::api::{self, Watched};
use crate::launch::tune_kernel;
use crate::network::flushes::Flushes;
use crate::network::leases::Leases;
use crate::network::netlink::Netlink;
use crate::network::topology::{Node, Topology};
use crate::network::{self, REPAIR_EVERY};
use crate::tools::Tools;
use crate::trouble::Trouble;

/// Shorter than the time from a sandbox's network to its first container, and gathers bursts of changes.
const LOOK_EVERY: Duration = Duration::from_millis(20);
/// File times are coarse, and a file is written a moment after its directory changes.
const FILE_TIME_SLACK: Duration = Duration::from_millis(50);
/// In a large cluster some pod is always changing. After an update, such changes gather for so many times as long as it
/// took, but not beyond the longest rest. The node's own new pods, and policies, do not wait.
const REST_PER_WORK: u32 = 9;
const LONGEST_REST: Duration = Duration::from_secs(1);
/// A watch that is merely moving to another server is not worth a finding.
const STALE_GRACE: Duration = Duration::from_secs(15);

#[derive(Debug, Clone, Default)]
pub(crate) struct Status {
    /// Why new pods have no network yet.
    pub waiting: Option<String>,
    pub error: Option<String>,
}

pub(crate) struct Enforcer {
    enabled: bool,
    tools: Tools,
    leases: Leases,
    netlink: Netlink,
    status: watch::Sender<Status>,
    /// As last seen with every watch working. `None` while a former agent's rules know better than we do.
    objects: Option<Objects>,
    applied: Option<Table>,
    /// How the table was listed after we last wrote it.
    outline: Option<String>,
    tied: Option<Ties>,
    /// How the ties were listed after we last wrote them.
    ties_listing: Option<String>,
    /// Whether every link of `tied` is known to have its gate.
    gated: bool,
}

struct Watches {
    policies: Watched<Policy>,
    pods: Watched<Pod>,
    namespaces: Watched<Namespace>,
}

impl Watches {
    fn start(client: &Client) -> Self {
        Self {
            policies: api::follow::<NetworkPolicy, _>(client),
            pods: api::follow::<v1::Pod, _>(client),
            namespaces: api::follow::<v1::Namespace, _>(client),
        }
    }

    fn policies_changed(&self) -> bool {
        matches!(self.policies.has_changed(), Ok(true)) || matches!(self.namespaces.has_changed(), Ok(true))
    }

    fn changed(&self) -> bool {
        self.policies_changed() || matches!(self.pods.has_changed(), Ok(true))
    }

    /// All or nothing: a pod must not be judged by older policies than itself.
    fn current(&mut self) -> Result<Objects, String> {
        let pods = self.pods.borrow_and_update().current();
        let policies = self.policies.borrow_and_update().current();
        let namespaces = self.namespaces.borrow_and_update().current();
        Ok(Objects { policies: policies?, pods: pods?, namespaces: namespaces? })
    }
}

impl Enforcer {
    /// When this returns, a new pod is shut off until it is known.
    pub(crate) async fn start(config: Arc<AgentConfig>, tools: Tools) -> Result<Self> {
        let enabled = config.network.as_ref().is_some_and(|network| network.enforce_policy);
        let leases = Leases::new(Path::new(&config.data_dir));
        let status = watch::Sender::default();
        let mut enforcer = Self {
            enabled,
            tools,
            leases,
            netlink: Netlink::open()?,
            status,
            objects: None,
            applied: None,
            outline: None,
            tied: None,
            ties_listing: None,
            gated: false,
        };
        if enabled {
            let error = enforcer.repair(None).await.err().map(|error| cause_chain(&*error));
            let waiting = Some("NetworkPolicies have not been read yet".to_owned());
            enforcer.status.send_replace(Status { waiting, error });
        }
        Ok(enforcer)
    }

    pub(crate) fn status(&self) -> watch::Receiver<Status> {
        self.status.subscribe()
    }

    pub(crate) async fn run(
        mut self,
        client: Client,
        nodes: Watched<Node>,
        mut network: watch::Receiver<network::Status>,
        mut flushes: Flushes,
    ) -> Infallible {
        if !self.enabled {
            return self.stand_down().await;
        }
        let (mut watches, mut trouble) = (None, Trouble::default());
        let (mut repaired, mut rested, mut surveyed) = (Instant::now(), Instant::now(), SystemTime::now());
        let (mut stale, mut kernel_error) = (None, self.status.borrow().error.clone());
        loop {
            sleep(LOOK_EVERY).await;
            // One watch is enough to notice the API server, which is busy when it starts.
            if watches.is_none() && nodes.borrow().stale.is_none() {
                watches = Some(Watches::start(&client));
            }
            let due = flushes.happened() || repaired.elapsed() >= REPAIR_EVERY;
            let moved = matches!(network.has_changed(), Ok(true))
                || self.leases.touched_since(surveyed - FILE_TIME_SLACK);
            let has_news = |watches: &Watches| {
                watches.policies_changed() || (watches.changed() && Instant::now() >= rested)
            };
            if !(due || moved || watches.as_ref().is_some_and(has_news)) {
                continue;
            }
            let began = Instant::now();
            let changed = watches.as_mut().filter(|watches| watches.changed()).map(Watches::current);
            let mut waiting = self.status.borrow().waiting.clone();
            match changed {
                Some(Ok(objects)) => (self.objects, stale, waiting) = (Some(objects), None, None),
                Some(Err(why)) => {
                    waiting = waiting.map(|_| why.clone());
                    stale = Some((stale.map_or_else(Instant::now, |(since, _)| since), why));
                }
                None => {}
            }
            surveyed = SystemTime::now();
            let topology = network.borrow_and_update().topology.clone();
            let outcome = if due || kernel_error.is_some() {
                repaired = Instant::now();
                self.repair(topology.as_ref()).await
            } else {
                self.update(topology.as_ref()).await
            };
            rested = Instant::now() + (began.elapsed() * REST_PER_WORK).min(LONGEST_REST);
            kernel_error = outcome.err().map(|error| cause_chain(&*error));
            let outdated = stale.as_ref().filter(|(since, _)| since.elapsed() > STALE_GRACE);
            let outdated =
                outdated.map(|(_, why)| format!("the last rules stay, and changes are missed: {why}"));
            let error = kernel_error.clone().or(outdated);
            trouble.note("NetworkPolicy", error.clone());
            self.status.send_replace(Status { waiting, error });
        }
    }

    /// Notices what others did to the tables and gates, then updates them.
    async fn repair(&mut self, topology: Option<&Topology>) -> Result<()> {
        let found = self.tools.nft_outline(NAME).await?;
        if !is_in_force(&found) {
            self.objects.get_or_insert_default();
            self.applied = None;
        } else if found.as_ref().is_some_and(|outline| !outline.contains("chain judged")) {
            self.tools.nft(&(require_table() + &mark_judged())).await?;
        }
        if found != self.outline {
            (self.outline, self.applied) = (found, None);
        }
        if self.tied.is_some() {
            let found = self.tools.nft_table(ties::NAME).await?;
            if found.is_none() || found != self.ties_listing {
                self.tied = None;
            }
        }
        self.gated = false;
        self.update(topology).await.and(tune_kernel(&self.tools))
    }

    async fn update(&mut self, topology: Option<&Topology>) -> Result<()> {
        // A former agent's rules are also better than ours until we know this node's addresses.
        if topology.is_none() && self.applied.is_none() && is_in_force(&self.outline) {
            return Ok(());
        }
        let survey = self.leases.survey_and_hold()?;
        let shares = topology.iter().flat_map(|all| all.routable().map(|peer| peer.share).chain([all.own]));
        let local = Local {
            range: topology.map(|topology| topology.own.range()),
            attached: survey.attached,
            canaries: shares.map(|share| share.canary()).collect(),
        };
        let table = self.objects.as_ref().map(|objects| super::table(objects, &local));
        let ties = topology.map(|topology| Ties::new(topology.own, survey.ties));
        let new_ties = ties.filter(|ties| self.tied.as_ref() != Some(ties));
        if new_ties.is_some() || table != self.applied {
            self.write(table, new_ties).await?;
        }
        // A former agent's rules may still mention them.
        if self.applied.is_some() {
            self.free(survey.vacated).await?;
        }
        if let Some(ties) = self.tied.as_ref().filter(|_| !self.gated) {
            gates::fit(&self.netlink, ties).await?;
            self.gated = true;
        }
        Ok(())
    }

    /// One transaction, so that an address is never open before it is tied, and the ties never open the gates
    /// without the policies. With no `table`, a former agent's stays.
    async fn write(&mut self, table: Option<Table>, ties: Option<Ties>) -> Result<()> {
        let mut script = match &table {
            Some(table) => table.script(self.outline.as_deref().unwrap_or_default()),
            None => require_table(),
        };
        self.applied = None;
        if let Some(ties) = &ties {
            script += &ties.script();
            (self.tied, self.gated) = (None, false);
        }
        self.tools.nft(&script).await?;
        self.outline = self.tools.nft_outline(NAME).await?;
        self.applied = table;
        if ties.is_some() {
            self.ties_listing = self.tools.nft_table(ties::NAME).await?;
            self.tied = ties;
        }
        Ok(())
    }

    async fn free(&self, vacated: Vec<Ipv4Addr>) -> Result<()> {
        for address in vacated {
            // The next pod must not inherit connections that were allowed to the last. Finding none is an error too.
            for side in ["--orig-src", "--reply-src"] {
                let _ = self.tools.run("conntrack", &["-D", side, &address.to_string()], "").await;
            }
            self.leases.free(address)?;
        }
        Ok(())
    }

    async fn stand_down(self) -> Infallible {
        let mut trouble = Trouble::default();
        while let Err(error) = self.remove_all().await {
            trouble.note("switching NetworkPolicy off", Some(cause_chain(&*error)));
            sleep(REPAIR_EVERY).await;
        }
        std::future::pending().await
    }

    /// The gates go first, since without the ties they let nothing through.
    async fn remove_all(&self) -> Result<()> {
        gates::remove(&self.netlink).await?;
        self.tools.delete_nft_table(ties::NAME).await?;
        self.tools.delete_nft_table(NAME).await?;
        self.leases.let_go()
    }
}

/// Changes nothing, and fails its transaction if the table has gone since it was listed.
fn require_table() -> String {
    format!("add chain {NAME} forward\n")
}

/// A table that was flushed is still listed.
fn is_in_force(outline: &Option<String>) -> bool {
    outline.as_ref().is_some_and(|outline| outline.contains("jump to-pod"))
}
