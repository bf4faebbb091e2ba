//! The hosts of a cluster, connected, and what they hold. What they are to hold is in a goal, and never here.

mod clients;
mod containers;
mod machine;
mod ownership;
mod rebooted;
mod record;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::Ipv4Addr;

use keelson_core::{Code, Events, Failure, Finding, Pace};
use keelson_plan::state::{Recorded, RecordedNode};
use keelson_plan::{Component, State};
use keelson_spec::{Cluster, Node};
pub use machine::Machine;
pub(crate) use ownership::RKE_LABEL;
pub(crate) use record::{FACTS, MANIFESTS, RESERVED, STATE};

use self::clients::Clients;
use crate::hosts::{Host, Hosts};
use crate::timeline::Timeline;
use crate::{Live, each, on_each};

#[derive(Debug, Clone, Copy)]
pub enum Access {
    Read,
    /// For the dry run of a change. It takes no lock, and is refused where the change would be.
    Preview,
    /// Takes the cluster's lock, for the command of this name.
    Change(&'static str),
    /// The same for `remove`, which may also take a host whose cluster's state is gone.
    Remove {
        dry_run: bool,
    },
    /// For a restore, whose snapshot may bring the state that these hosts have lost.
    Restore {
        dry_run: bool,
    },
    /// For hosts that run RKE.
    Adopt {
        dry_run: bool,
    },
}

pub struct Fleet<H: Hosts = Live> {
    pub hosts: H,
    pub cluster: Cluster,
    /// The bytes of the cluster file.
    pub(crate) file: Vec<u8>,
    /// The hosts that answered: those in the file, and those that the state still records.
    pub machines: BTreeMap<String, Machine<H>>,
    /// The others, and why. Nothing is known of them.
    pub unreachable: BTreeMap<String, Finding>,
    /// Where each node's cluster traffic goes, as far as that is known.
    pub addresses: BTreeMap<String, Ipv4Addr>,
    pub events: Events,
    pub pace: Pace,
    /// What the engine has done during this command, and when.
    pub timeline: Timeline,
    /// As it was read, or as the engine last wrote it.
    pub(crate) recorded: Recorded,
    /// The engine has acted during this command.
    pub(crate) was_changed: bool,
    /// With no state anywhere: the ID of the cluster whose containers each host runs, by node.
    orphans: BTreeMap<String, String>,
    /// Beyond the first for each host that was left out.
    further_causes: Vec<Finding>,
    clients: Clients<H>,
}

impl<H: Hosts> Fleet<H> {
    /// Connects to every host and reads the state. Hosts that belong to someone else are refused.
    /// Nothing on them changes, but for the seed image.
    pub async fn open(
        hosts: H,
        cluster: Cluster,
        file: Vec<u8>,
        access: Access,
        events: Events,
    ) -> Result<Self, Failure> {
        let mut fleet = Self {
            machines: BTreeMap::new(),
            unreachable: BTreeMap::new(),
            addresses: BTreeMap::new(),
            pace: Pace::default(),
            timeline: Timeline::starting_now(),
            recorded: Recorded::default(),
            was_changed: false,
            orphans: BTreeMap::new(),
            further_causes: Vec::new(),
            clients: Clients::default(),
            hosts,
            cluster,
            file,
            events,
        };
        fleet.connect(fleet.cluster.nodes.clone()).await;
        fleet.lock(access).await?;
        let (mut state, mut holdings) = fleet.read_state(access).await?;
        let departed = state.iter().flat_map(|state| &state.nodes).filter(|(name, recorded)| {
            fleet.cluster.node(name).is_none()
                && !fleet.addresses.values().any(|it| *it == recorded.cluster_address)
        });
        let departed: Vec<_> = departed.map(|(name, recorded)| fleet.departed_node(name, recorded)).collect();
        if let Some(state) = state.as_mut().filter(|_| !departed.is_empty()) {
            fleet.connect(departed).await;
            fleet.leave_out_mistaken(state);
            fleet.lock(access).await?;
            holdings.extend(fleet.admit_departed(state).await);
        }
        fleet.review_host_keys(state.as_ref());
        holdings.retain(|holding| fleet.machines.contains_key(&holding.node));
        fleet.recorded = record::recorded(state, &holdings);
        fleet.trust_as_recorded().await?;
        Ok(fleet)
    }

    /// Believes each host as far as the recorded state says, and makes the clients that go with that state.
    pub(crate) async fn trust_as_recorded(&mut self) -> Result<(), Finding> {
        let Some(state) = self.recorded.state.clone() else { return Ok(()) };
        for (name, machine) in &mut self.machines {
            machine.recorded_roles = state.nodes.get(name).map(RecordedNode::roles).unwrap_or_default();
        }
        self.use_keys_of(&state).await
    }

    /// A departed node's address may by now lead to another host, even one that stays, which must not be cleaned.
    fn leave_out_mistaken(&mut self, state: &State) {
        let staying: Vec<_> =
            self.cluster.nodes.iter().filter_map(|node| self.addresses.get(&node.name).copied()).collect();
        for (name, recorded) in &state.nodes {
            let Some(machine) = self.machines.get(name).filter(|_| self.cluster.node(name).is_none()) else {
                continue;
            };
            let has = |address: &Ipv4Addr| machine.facts.interface_with(*address).is_some();
            if !has(&recorded.cluster_address) || staying.iter().any(has) {
                let finding = Finding::warning(
                    Code::HostNotCleaned,
                    format!("{} now leads to another node's host", recorded.address),
                );
                self.leave_out(name, finding.host(name).evidence("it is left as it is").remedy("Nothing."));
            }
        }
    }

    /// As it was recorded; a key that was inline in the file is taken from a node that is still there.
    fn departed_node(&self, name: &str, recorded: &RecordedNode) -> Node {
        let mut node = recorded.to_node(name);
        if let Some(other) = self.cluster.nodes.iter().find(|other| other.login.user == node.login.user) {
            node.login.key = node.login.key.or_else(|| other.login.key.clone());
            node.login.agent = other.login.agent;
        }
        node
    }

    async fn connect(&mut self, nodes: Vec<Node>) {
        let connect = async |node: Node| {
            let connected = async {
                let host = self.hosts.connect(&node, &self.events.on(&node.name)).await?;
                let (facts, recorded_roles) = (host.facts().await?, node.roles.clone());
                let machine = Machine::<H> {
                    node: node.clone(),
                    host,
                    facts,
                    data_dir: self.cluster.data_dir(),
                    recorded_roles,
                };
                Ok((machine.cluster_address().await?, machine))
            };
            (connected.await, node)
        };
        for (connected, node) in each(nodes.into_iter().map(connect)).await {
            match connected {
                Ok((address, machine)) => {
                    self.addresses.insert(node.name.clone(), address);
                    self.machines.insert(node.name, machine);
                }
                Err(finding) => {
                    let named = node.internal_address.as_ref().unwrap_or(&node.address).parse::<Ipv4Addr>();
                    self.addresses
                        .extend(named.ok().filter(|it| !it.is_loopback()).map(|it| (node.name.clone(), it)));
                    self.unreachable.insert(node.name, finding);
                }
            }
        }
    }

    /// A host whose key has changed may be anyone's, so it gets nothing.
    fn review_host_keys(&mut self, state: Option<&State>) {
        let recorded = state.map(|state| state.host_keys.clone()).unwrap_or_default();
        for finding in self.hosts.review_host_keys(&recorded) {
            let named = |machine: &&Machine<H>| {
                finding
                    .host
                    .as_ref()
                    .is_some_and(|host| [machine.name(), &machine.node.address].contains(&host.as_str()))
            };
            let names: Vec<_> = match self.machines.values().find(named) {
                Some(machine) => vec![machine.name().to_owned()],
                // The bastion's: every host behind it is in doubt.
                None => self
                    .machines
                    .values()
                    .filter(|it| !it.host.is_local())
                    .map(|it| it.name().to_owned())
                    .collect(),
            };
            names.iter().for_each(|name| self.leave_out(name, finding.clone()));
        }
    }

    /// From here on, the host counts as one that did not answer.
    pub(crate) fn leave_out(&mut self, name: &str, why: Finding) {
        self.machines.remove(name);
        self.clients.forget(name);
        match self.unreachable.entry(name.to_owned()) {
            Entry::Vacant(entry) => drop(entry.insert(why)),
            Entry::Occupied(_) => self.further_causes.push(why),
        }
    }

    /// `None` when no host holds a cluster.
    pub fn state(&self) -> Option<&State> {
        self.recorded.state.as_ref()
    }

    /// Whether an open adoption leaves this component to RKE.
    pub(crate) fn is_rkes(&self, node: &str, component: Component) -> bool {
        self.state().and_then(State::open_adoption).is_some_and(|open| open.is_rkes(node, component))
    }

    /// In Unix seconds.
    pub(crate) fn now(&self) -> i64 {
        self.hosts.now().as_second()
    }

    /// The hosts of the file that answered, in its order.
    pub(crate) fn listed(&self) -> impl Iterator<Item = &Machine<H>> {
        self.cluster.nodes.iter().filter_map(|node| self.machines.get(&node.name))
    }

    /// The hosts that answered and are on record as holding the state. Only they decide anything about others.
    pub(crate) fn holders(&self) -> impl Iterator<Item = &Machine<H>> {
        self.machines.values().filter(|machine| machine.holds_state())
    }

    /// Asks the hosts again what listens on them and the like, after containers were stopped or started.
    pub(crate) async fn refresh_facts(&mut self) -> Result<(), Failure> {
        let refresh = async |machine: &mut Machine<H>| {
            machine.facts = machine.host.facts().await?;
            Ok(())
        };
        on_each(self.machines.values_mut(), refresh).await.map(drop)
    }

    /// The state of a cluster that must exist.
    pub fn standing(&self) -> Result<&State, Failure> {
        self.state().ok_or_else(|| match self.missing_hosts() {
            findings if findings.is_empty() => Finding::error(Code::NoCluster, "these hosts hold no cluster")
                .evidence(format!("none has {}/state", self.cluster.data_dir()))
                .remedy("Make it with `keelson up`, or restore it with `keelson snapshot restore`.")
                .into(),
            findings => findings.into(),
        })
    }

    /// Why hosts of the file take no part.
    pub fn missing_hosts(&self) -> Vec<Finding> {
        let mut findings: Vec<_> =
            self.cluster.nodes.iter().filter_map(|node| self.unreachable.get(&node.name).cloned()).collect();
        findings.dedup();
        findings.extend_from_slice(&self.further_causes);
        findings
    }

    pub fn machine(&self, name: &str) -> Result<&Machine<H>, Finding> {
        self.machines.get(name).ok_or_else(|| {
            let unknown =
                || Finding::error(Code::Internal, "no such host").host(name).remedy("Run the command again.");
            self.unreachable.get(name).cloned().unwrap_or_else(unknown)
        })
    }

    /// Ends the probes, and with them the lock. Dropping does the same a moment later.
    pub async fn close(self) {
        each(self.machines.values().map(|machine| machine.host.close(true))).await;
    }

    /// The same, without waiting until Docker has removed the probes. For that it flushes the host's whole disk,
    /// which takes long when it has just unpacked images.
    pub async fn leave(self) {
        each(self.machines.values().map(|machine| machine.host.close(false))).await;
    }
}
