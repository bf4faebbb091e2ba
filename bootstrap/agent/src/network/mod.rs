//! The pod network: a bridge on each node, and routes between them.

mod canary;
pub(crate) mod conflist;
pub(crate) mod dns;
pub(crate) mod echo;
pub(crate) mod firewall;
pub(crate) mod flushes;
pub(crate) mod former_sets;
pub(crate) mod leases;
pub(crate) mod netfilter;
pub(crate) mod netlink;
pub(crate) mod services;
pub(crate) mod topology;
mod uplink;
mod wiring;

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use keelson_core::cause_chain;
use keelson_core::node::AgentConfig;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::canary::Canary;
use self::firewall::Firewall;
use self::flushes::Flushes;
use self::netlink::Netlink;
use self::topology::{Node, Topology};
use self::wiring::Wiring;
use crate::api::Watched;
use crate::tools::Tools;
use crate::trouble::Trouble;

pub(crate) const BRIDGE: &str = "keelson0";
pub(crate) const TUNNEL: &str = "keelson-vxlan";
pub(crate) const CANARY_LINK: &str = "keelson-canary";
pub(crate) const BRIDGE_MAC: [u8; 6] = [0x0e, 0x6b, 0, 0, 0, 1];
pub(crate) const CANARY_MAC: [u8; 6] = [0x0e, 0x6b, 0, 0, 0, 2];

/// How soon a link, route or rule is back after something else has removed it.
pub(crate) const REPAIR_EVERY: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(500);

/// What answers for another node's pods.
#[derive(Debug, Clone, Copy)]
pub(crate) enum FarEnd {
    Canary(Ipv4Addr),
    /// Of a node that still runs flannel.
    Tunnel(Ipv4Addr),
}

/// Each other node by name, with what answers there or the reason why there is no route to it.
type PeerCanaries = Vec<(String, Result<FarEnd, String>)>;

#[derive(Clone, Default)]
pub(crate) struct Status {
    wiring: Option<String>,
    firewall: Option<String>,
    pub topology: Option<Topology>,
    pub peers: PeerCanaries,
    pub canary: Option<Arc<Canary>>,
}

impl Status {
    pub(crate) fn not_ready(&self) -> Option<String> {
        self.firewall.clone().or_else(|| self.wiring.clone())
    }
}

pub(crate) async fn start(
    config: &Arc<AgentConfig>,
    tools: &Tools,
    nodes: Watched<Node>,
    flushes: Flushes,
    parts: &mut JoinSet<Infallible>,
) -> Result<watch::Receiver<Status>> {
    let wiring = Wiring { config: config.clone(), netlink: Netlink::open()?, canary: None };
    // Before any pod can start: a connection that began without masquerading stays without.
    let mut firewall = Firewall::new(tools.clone());
    firewall.admit(topology::recall(Path::new(&config.data_dir)).iter().flatten(), config);
    let problem = firewall.repair(config).await.err().map(|error| cause_chain(&*error));
    let starting = Some("the agent is starting".to_owned());
    let (status, watched) =
        watch::channel(Status { wiring: starting, firewall: problem, ..Status::default() });
    parts.spawn(keep_firewall(firewall, config.clone(), nodes.clone(), flushes.clone(), status.clone()));
    parts.spawn(services::keep(tools.clone(), nodes.clone(), flushes));
    parts.spawn(keep_wiring(wiring, nodes, status));
    Ok(watched)
}

async fn keep_firewall(
    mut firewall: Firewall,
    config: Arc<AgentConfig>,
    mut nodes: Watched<Node>,
    mut flushes: Flushes,
    status: watch::Sender<Status>,
) -> Infallible {
    let mut trouble = Trouble::default();
    let mut problem = status.borrow().firewall.clone();
    loop {
        trouble.note("firewall", problem.clone());
        let pause = if problem.is_some() { RETRY_AFTER } else { REPAIR_EVERY };
        tokio::select! {
            () = sleep(pause) => {}
            () = flushes.next() => {}
            () = other_nodes(&mut nodes, &mut firewall, &config) => {}
        }
        problem = firewall.repair(&config).await.err().map(|error| cause_chain(&*error));
        status.send_if_modified(|status| std::mem::replace(&mut status.firewall, problem.clone()) != problem);
    }
}

/// Returns once `firewall` has been given other addresses of nodes than it had.
async fn other_nodes(nodes: &mut Watched<Node>, firewall: &mut Firewall, config: &AgentConfig) {
    while nodes.changed().await.is_ok() {
        // While the API server is away, the nodes as last seen stay.
        let current = nodes.borrow_and_update().current();
        if current.is_ok_and(|current| firewall.admit(current.iter().map(Arc::as_ref), config)) {
            return;
        }
    }
    std::future::pending().await
}

async fn keep_wiring(
    mut wiring: Wiring,
    mut nodes: Watched<Node>,
    status: watch::Sender<Status>,
) -> Infallible {
    let config = wiring.config.clone();
    let data_dir = Path::new(&config.data_dir);
    let (mut trouble, mut disk_trouble) = (Trouble::default(), Trouble::default());
    let mut known = topology::recall(data_dir);
    loop {
        let current = nodes.borrow_and_update().current();
        let seen = match (current, &known) {
            (Ok(current), _) => {
                let current: Vec<_> = current.iter().map(|node| Node::clone(node)).collect();
                disk_trouble.note(
                    "nodes",
                    topology::remember(data_dir, &current).err().map(|error| cause_chain(&*error)),
                );
                Ok(&*known.insert(current))
            }
            (Err(_), Some(known)) => Ok(known),
            (Err(why), None) => Err(why),
        };
        let topology = seen.and_then(|nodes| Topology::new(nodes, &config));
        let peers = match (&config.network, &topology) {
            (None, _) => {
                wiring.stand_aside().await.map(|()| Vec::new()).map_err(|error| cause_chain(&*error))
            }
            (Some(network), Ok(topology)) => {
                // Told first, so that the policy rules are made while the links are.
                status.send_if_modified(|status| {
                    status.topology.replace(topology.clone()).as_ref() != Some(topology)
                });
                wiring.connect(network, topology).await.map_err(|error| cause_chain(&*error))
            }
            // With no range of its own, a node must not give out addresses that may be another's by now.
            (Some(_), Err(why)) => match crate::files::remove(&conflist::path()) {
                Ok(()) => Err(why.clone()),
                Err(error) => Err(cause_chain(&*error)),
            },
        };
        let problem = peers.as_ref().err().cloned();
        trouble.note("pod network", problem.clone());
        let pause = if problem.is_some() { RETRY_AFTER } else { REPAIR_EVERY };
        // Only a new topology is worth waking anyone for.
        status.send_if_modified(|status| {
            (status.wiring, status.canary) = (problem, wiring.canary.clone());
            status.peers = peers.unwrap_or_default();
            false
        });
        if let Ok(Err(_)) = timeout(pause, nodes.changed()).await {
            sleep(pause).await;
        }
    }
}
