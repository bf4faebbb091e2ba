//! From policies, pods and namespaces to one node's rules. No I/O.
//!
//! A node judges only its own pods: what they send, and what is sent to them. Each direction is a list of
//! what is allowed, so an address that belongs to no known pod gets nothing.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::Ipv4Addr;
use std::sync::Arc;

use ipnet::Ipv4Net;
use k8s_openapi::api::networking::v1::{IPBlock, NetworkPolicyPeer, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::model::{Labels, Namespace, Pod, Policy, Protocol, selects};
use super::spans::Spans;
use super::table::{Allow, Direction, Ports, Table};

#[derive(Debug, Clone, Default)]
pub struct Objects {
    pub policies: Vec<Arc<Policy>>,
    pub pods: Vec<Arc<Pod>>,
    pub namespaces: Vec<Arc<Namespace>>,
}

/// What a node knows first hand.
#[derive(Debug, Clone, Default)]
pub struct Local {
    /// The node's share of the pod range. What pods' statuses say of it is ignored.
    pub range: Option<Ipv4Net>,
    /// The UID of the pod at each address.
    pub attached: BTreeMap<Ipv4Addr, String>,
    /// The canaries of all nodes, this one's included.
    pub canaries: Vec<Ipv4Addr>,
}

type Endpoint<'a> = (Ipv4Addr, &'a Pod);
/// A rule's peers and ports. An empty list means any.
type Rule<'a> = (&'a [NetworkPolicyPeer], &'a [NetworkPolicyPort]);

pub fn table(objects: &Objects, local: &Local) -> Table {
    let cluster = Cluster::new(objects, local);
    let is_local = |address: &Ipv4Addr| local.range.is_some_and(|range| range.contains(address));
    let own: Vec<_> = cluster.endpoints().filter(|(address, _)| is_local(address)).collect();
    let inhabited: BTreeSet<_> = own.iter().map(|(_, pod)| &pod.namespace).collect();
    let policies: Vec<_> =
        objects.policies.iter().filter(|policy| inhabited.contains(&policy.namespace)).collect();
    let mut table = Table::default();
    for direction in [Direction::Egress, Direction::Ingress] {
        let mut open: BTreeSet<_> = own.iter().map(|(address, _)| *address).collect();
        open.extend(local.canaries.iter().copied().filter(is_local));
        let mut allowed = Vec::new();
        for policy in &policies {
            let Some(rules) = rules_of(policy, direction) else { continue };
            let governs = |pod: &Pod| {
                pod.namespace == policy.namespace && selects(policy.spec.pod_selector.as_ref(), &pod.labels)
            };
            let selected: Vec<_> = own.iter().copied().filter(|(_, pod)| governs(pod)).collect();
            for (address, _) in &selected {
                open.remove(address);
            }
            for rule in rules.into_iter().filter(|_| !selected.is_empty()) {
                allowed.extend(cluster.allow(policy, direction, &selected, rule));
            }
        }
        let pods = open.into_iter().collect();
        table.allow(direction, Allow { why: "no policy".into(), pods, peers: None, ports: Ports::Any });
        table.allow_itself(direction, own.iter().map(|(address, _)| *address));
        allowed.into_iter().for_each(|allow| table.allow(direction, allow));
    }
    table.allow(Direction::Ingress, dns_check(&own, local));
    table
}

/// `up` proves DNS from the canaries, which are in no namespace that a policy could admit.
fn dns_check(own: &[Endpoint], local: &Local) -> Allow {
    let serves_dns = |pod: &Pod| {
        pod.namespace == "kube-system" && pod.labels.get("k8s-app").is_some_and(|app| app == "kube-dns")
    };
    Allow {
        why: "the agents' DNS check".into(),
        pods: own.iter().filter(|(_, pod)| serves_dns(pod)).map(|(address, _)| *address).collect(),
        peers: Some(local.canaries.iter().copied().collect()),
        ports: Ports::Numbered(Protocol::Udp, [(53, 53)].into_iter().collect()),
    }
}

/// `None` if the policy does not isolate in this direction.
fn rules_of(policy: &Policy, direction: Direction) -> Option<Vec<Rule<'_>>> {
    fn list<T>(list: &Option<Vec<T>>) -> &[T] {
        list.as_deref().unwrap_or_default()
    }
    let spec = &policy.spec;
    let (types, ingress, egress) = (list(&spec.policy_types), list(&spec.ingress), list(&spec.egress));
    let named = |name| types.iter().any(|kind| kind == name);
    match direction {
        Direction::Ingress => (named("Ingress") || types.is_empty())
            .then(|| ingress.iter().map(|rule| (list(&rule.from), list(&rule.ports))).collect()),
        Direction::Egress => (named("Egress") || types.is_empty() && !egress.is_empty())
            .then(|| egress.iter().map(|rule| (list(&rule.to), list(&rule.ports))).collect()),
    }
}

struct Cluster<'a> {
    owners: BTreeMap<Ipv4Addr, &'a Pod>,
    pods_by_namespace: BTreeMap<&'a str, Vec<Endpoint<'a>>>,
    namespaces: Vec<(&'a str, &'a Labels)>,
}

impl<'a> Cluster<'a> {
    fn new(objects: &'a Objects, local: &Local) -> Self {
        let mut owners: BTreeMap<Ipv4Addr, &Pod> = BTreeMap::new();
        let mut by_uid: HashMap<&str, &Pod> = HashMap::new();
        for pod in &objects.pods {
            by_uid.insert(&pod.uid, pod);
            // Whoever makes a pod can write this annotation, so it never displaces a real UID.
            if let Some(uid) = &pod.mirrors {
                by_uid.entry(uid).or_insert(pod);
            }
            if let Some(address) =
                pod.address.filter(|address| !local.range.is_some_and(|own| own.contains(address)))
            {
                let owner = owners.entry(address).or_insert(pod);
                if pod.claim > owner.claim {
                    *owner = pod;
                }
            }
        }
        owners.extend(
            local.attached.iter().filter_map(|(address, uid)| Some((*address, *by_uid.get(uid.as_str())?))),
        );
        let mut pods_by_namespace: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (&address, &pod) in &owners {
            pods_by_namespace.entry(pod.namespace.as_str()).or_default().push((address, pod));
        }
        let namespaces =
            objects.namespaces.iter().map(|namespace| (namespace.name.as_str(), &namespace.labels));
        Self { owners, pods_by_namespace, namespaces: namespaces.collect() }
    }

    fn endpoints(&self) -> impl Iterator<Item = Endpoint<'a>> {
        self.pods_by_namespace.values().flatten().copied()
    }

    fn within(&self, spans: &Spans) -> impl Iterator<Item = Endpoint<'a>> {
        let ranges = spans.iter().map(|(first, last)| Ipv4Addr::from_bits(first)..=Ipv4Addr::from_bits(last));
        ranges.flat_map(|range| self.owners.range(range)).map(|(address, pod)| (*address, *pod))
    }

    fn allow(
        &self,
        policy: &Policy,
        direction: Direction,
        selected: &[Endpoint],
        (peers, ports): Rule,
    ) -> Vec<Allow> {
        let peers: Option<Spans> =
            (!peers.is_empty()).then(|| peers.iter().flat_map(|peer| self.addresses(policy, peer)).collect());
        // A port's name means what the receiving pod says it does.
        let receivers = || match (direction, &peers) {
            (Direction::Ingress, _) => selected.to_vec(),
            (Direction::Egress, None) => self.endpoints().collect(),
            (Direction::Egress, Some(peers)) => self.within(peers).collect(),
        };
        let pods: Spans = selected.iter().map(|(address, _)| *address).collect();
        let why = format!("{}/{}", policy.namespace, policy.name);
        let allow = |ports| Allow { why: why.clone(), pods: pods.clone(), peers: peers.clone(), ports };
        resolve_ports(ports, receivers).into_iter().map(allow).collect()
    }

    fn addresses(&self, policy: &Policy, peer: &NetworkPolicyPeer) -> Vec<(u32, u32)> {
        if let Some(block) = &peer.ip_block {
            return block_addresses(block).unwrap_or_default().iter().collect();
        }
        let namespaces: Vec<&str> = match (&peer.namespace_selector, &peer.pod_selector) {
            (Some(selector), _) => self
                .namespaces
                .iter()
                .filter(|(_, labels)| selects(Some(selector), labels))
                .map(|(name, _)| *name)
                .collect(),
            (None, Some(_)) => vec![&policy.namespace],
            // A kind of peer from a later Kubernetes.
            (None, None) => Vec::new(),
        };
        let pods = namespaces.into_iter().filter_map(|name| self.pods_by_namespace.get(name)).flatten();
        let pods = pods.filter(|(_, pod)| selects(peer.pod_selector.as_ref(), &pod.labels));
        pods.map(|(address, _)| (address.to_bits(), address.to_bits())).collect()
    }
}

/// `None`, which allows nothing, for IPv6 and for a block of which any part cannot be read.
fn block_addresses(block: &IPBlock) -> Option<Spans> {
    let except: Option<Vec<_>> = block.except.iter().flatten().map(|range| range.parse().ok()).collect();
    Some(Spans::block(block.cidr.parse().ok()?, &except?))
}

fn resolve_ports<'a>(ports: &[NetworkPolicyPort], receivers: impl Fn() -> Vec<Endpoint<'a>>) -> Vec<Ports> {
    if ports.is_empty() {
        return vec![Ports::Any];
    }
    let mut numbered: BTreeMap<Protocol, Vec<(u32, u32)>> = BTreeMap::new();
    let mut named: BTreeMap<Protocol, BTreeSet<(Ipv4Addr, u16)>> = BTreeMap::new();
    for port in ports {
        let Some(protocol) = Protocol::parse(port.protocol.as_deref()) else { continue };
        let number = |number: i32| u16::try_from(number).ok().map(u32::from);
        match &port.port {
            None => numbered.entry(protocol).or_default().push((0, u16::MAX.into())),
            Some(IntOrString::Int(first)) => {
                numbered
                    .entry(protocol)
                    .or_default()
                    .extend(number(*first).zip(number(port.end_port.unwrap_or(*first))));
            }
            Some(IntOrString::String(name)) => {
                for (address, pod) in receivers() {
                    let own = pod.named_ports.iter().filter(|own| own.0 == *name && own.1 == protocol);
                    named.entry(protocol).or_default().extend(own.map(|own| (address, own.2)));
                }
            }
        }
    }
    let numbered =
        numbered.into_iter().map(|(protocol, spans)| Ports::Numbered(protocol, spans.into_iter().collect()));
    numbered.chain(named.into_iter().map(|(protocol, targets)| Ports::Named(protocol, targets))).collect()
}
