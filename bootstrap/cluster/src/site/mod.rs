//! A cluster's hosts, connected, with the state that they hold.

mod clients;
mod machine;
mod ownership;
mod record;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use keelson_core::{Code, Events, Failure, Finding, Pace};
use keelson_host::{Dialer, Host, Probe};
use keelson_plan::state::RecordedNode;
use keelson_plan::{Component, State};
use keelson_spec::{Cluster, Node};
pub use machine::Machine;
pub use record::local_state;

use self::clients::Clients;
use crate::images::Images;
use crate::preflight::Subject;
use crate::{all_ok, containers, each, files};

/// What a command was given.
pub struct Request {
    pub cluster: Cluster,
    /// The bytes of the cluster file, and where they came from.
    pub file: Vec<u8>,
    pub path: PathBuf,
    /// The preferred first. The appliance's own is added to them.
    pub bundles: Vec<keelson_airgap::Bundle>,
    pub events: Events,
}

#[derive(Debug, Clone, Copy)]
pub enum Access {
    Read,
    /// Takes the cluster's lock, for the command of this name.
    Change(&'static str),
    /// The same for `remove`, which may also take a host whose cluster's state is gone.
    Remove,
    /// For a restore, whose snapshot may bring the state that these hosts have lost.
    Restore {
        dry_run: bool,
    },
}

pub struct Site {
    pub cluster: Cluster,
    pub path: PathBuf,
    /// The hosts that answered: those in the file, and those that the state still records.
    pub machines: BTreeMap<String, Machine>,
    /// The others, and why. Nothing is known of them.
    pub unreachable: BTreeMap<String, Finding>,
    /// Where each node's cluster traffic goes, as far as that is known.
    pub addresses: BTreeMap<String, Ipv4Addr>,
    pub events: Events,
    pub pace: Pace,
    pub(crate) file: Vec<u8>,
    pub(crate) images: Images,
    pub(crate) dialer: Dialer,
    /// The nodes that held the state when it was read.
    pub(crate) recorded_holders: Vec<String>,
    /// With no state anywhere: the ID of the cluster whose containers each host runs, by node.
    orphans: BTreeMap<String, String>,
    /// Beyond the first for each host that was left out.
    further_causes: Vec<Finding>,
    /// What this run works from. It is ahead of `stored` until it is written.
    state: Option<State>,
    /// What the hosts hold: as it was read, or last written.
    stored: Mutex<Option<State>>,
    clients: Clients,
}

impl Site {
    /// Connects to every host and reads the state. Hosts that belong to someone else are refused.
    /// Nothing on them changes, but for the seed image.
    pub async fn open(request: Request, access: Access) -> Result<Self, Failure> {
        let Request { cluster, file, path, bundles, events } = request;
        let mut site = Site {
            images: Images::new(bundles, &cluster.registries).map_err(Failure::bad_input)?,
            dialer: Dialer::new(cluster.bastion.as_ref(), BTreeMap::new(), &events)
                .reviewing_host_keys_later(),
            machines: BTreeMap::new(),
            unreachable: BTreeMap::new(),
            addresses: BTreeMap::new(),
            pace: Pace::default(),
            recorded_holders: Vec::new(),
            orphans: BTreeMap::new(),
            further_causes: Vec::new(),
            state: None,
            stored: Mutex::default(),
            clients: Clients::default(),
            cluster,
            file,
            path,
            events,
        };
        site.connect(site.cluster.nodes.clone()).await;
        site.lock(access).await?;
        let mut state = site.read_state(access).await?;
        let departed = state.iter().flat_map(|state| &state.nodes).filter(|(name, recorded)| {
            site.cluster.node(name).is_none()
                && !site.addresses.values().any(|it| *it == recorded.cluster_address)
        });
        let departed: Vec<_> = departed.map(|(name, recorded)| site.departed_node(name, recorded)).collect();
        if let Some(state) = state.as_mut().filter(|_| !departed.is_empty()) {
            site.connect(departed).await;
            site.leave_out_mistaken(state);
            site.lock(access).await?;
            site.admit_departed(state).await;
        }
        site.review_host_keys(state.as_ref());
        if let Some(state) = state {
            site.recorded_holders = state.holders().map(str::to_owned).collect();
            for (name, machine) in &mut site.machines {
                machine.recorded_roles = state.nodes.get(name).map(RecordedNode::roles).unwrap_or_default();
            }
            site.note_stored(Some(state.clone()));
            site.adopt(state).await?;
        }
        Ok(site)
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
                let host = self.dialer.connect(&node).await?;
                let machine = self.start_probe(node.clone(), host).await?;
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

    async fn start_probe(&self, node: Node, host: Host) -> Result<Machine, Finding> {
        let seed = self.images.seed(&host, &self.events.on(&node.name)).await?;
        let probe = Probe::start(&host, &seed).await?;
        Ok(Machine {
            facts: probe.facts().await?,
            recorded_roles: node.roles.clone(),
            node,
            host,
            probe,
            seed,
            data_dir: self.cluster.data_dir(),
        })
    }

    /// A host whose key has changed may be anyone's, so it gets nothing.
    fn review_host_keys(&mut self, state: Option<&State>) {
        let recorded = state.map(|state| state.host_keys.clone()).unwrap_or_default();
        for finding in self.dialer.review_host_keys(&recorded) {
            let named = |machine: &&Machine| {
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
        self.state.as_ref()
    }

    /// The state as the hosts hold it, without what this run has not written yet.
    pub(crate) fn stored_state(&self) -> Option<State> {
        self.stored.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    fn note_stored(&self, state: Option<State>) {
        *self.stored.lock().unwrap_or_else(PoisonError::into_inner) = state;
    }

    /// The hosts that answered and are on record as holding the state. Only they decide anything about others.
    pub(crate) fn holders(&self) -> impl Iterator<Item = &Machine> {
        self.machines.values().filter(|machine| machine.holds_state())
    }

    /// Asks the hosts again what listens on them and the like, after containers were stopped or started.
    pub(crate) async fn refresh_facts(&mut self) -> Result<(), Failure> {
        let refresh = async |machine: &mut Machine| {
            machine.facts = machine.probe.facts().await?;
            Ok(())
        };
        all_ok(each(self.machines.values_mut().map(refresh)).await).map(drop)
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

    /// Works from this state from now on. It is not written.
    pub async fn adopt(&mut self, state: State) -> Result<(), Finding> {
        self.clients.follow(&self.machines, &state).await?;
        self.state = Some(state);
        Ok(())
    }

    /// Works as on hosts that hold no cluster.
    pub(crate) fn forget_state(&mut self) {
        (self.state, self.clients) = (None, Clients::default());
        self.note_stored(None);
    }

    pub fn machine(&self, name: &str) -> Result<&Machine, Finding> {
        self.machines.get(name).ok_or_else(|| {
            let unknown =
                || Finding::error(Code::Internal, "no such host").host(name).remedy("Run the command again.");
            self.unreachable.get(name).cloned().unwrap_or_else(unknown)
        })
    }

    /// The file's hosts that answered, as preflight takes them.
    pub async fn subjects(&self) -> Result<Vec<Subject>, Failure> {
        let subject = async |machine: &Machine, address: &Ipv4Addr| {
            let listed = containers::list(&machine.host).await?;
            let is_installed = |component: &Component| {
                listed.iter().any(|it| it.name.starts_with(&component.container_name()))
            };
            Ok(Subject {
                node: machine.node.clone(),
                address: *address,
                host: machine.host.clone(),
                probe: machine.probe.clone(),
                facts: machine.facts.clone(),
                installed: Component::ALL.into_iter().filter(is_installed).collect(),
            })
        };
        let hosts = self
            .cluster
            .nodes
            .iter()
            .filter_map(|node| self.machines.get(&node.name).zip(self.addresses.get(&node.name)));
        let mut subjects = all_ok(each(hosts.map(|(machine, address)| subject(machine, address))).await)?;
        subjects.sort_by(|a, b| a.node.name.cmp(&b.node.name));
        Ok(subjects)
    }

    pub fn recovery_key_path(&self) -> PathBuf {
        files::recovery_key_path(&self.path)
    }

    /// Ends the probes, and with them the lock. Dropping does the same a moment later.
    pub async fn close(self) {
        each(self.machines.values().map(|machine| machine.probe.close_and_wait())).await;
    }

    /// The same, without waiting until Docker has removed the probes. For that it flushes the host's whole disk,
    /// which takes long when it has just unpacked images.
    pub async fn leave(self) {
        each(self.machines.values().map(|machine| machine.probe.close())).await;
    }
}
