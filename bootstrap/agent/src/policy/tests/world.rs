//! Small random clusters. Few labels, ports and addresses, so that selectors and ranges often meet.

use std::net::Ipv4Addr;
use std::sync::Arc;

use fastrand::Rng;
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use serde_json::{Value, from_value, json};

use crate::policy::{Local, Objects};

pub const NODES: usize = 2;
const PODS: usize = 6;
const NAMESPACES: [&str; 3] = ["one", "two", "three"];
const KEYS: [&str; 2] = ["app", "tier"];
const VALUES: [&str; 2] = ["a", "b"];
const OUTSIDE: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 200)];

pub struct World {
    pub namespaces: Vec<Namespace>,
    /// The first [`PODS`] run on the pod network. The others report an address that is not theirs.
    pub pods: Vec<Pod>,
    pub policies: Vec<NetworkPolicy>,
}

pub fn range(node: usize) -> Ipv4Net {
    format!("10.42.{node}.0/24").parse().unwrap()
}

pub fn canary(node: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 42, node as u8, 2)
}

fn address(pod: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 42, (pod % NODES) as u8, (3 + pod / NODES) as u8)
}

impl World {
    pub fn random(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let namespaces = NAMESPACES.map(|name| json!({"metadata": {"name": name, "labels": labels(rng)}}));
        let mut pods: Vec<_> =
            (0..PODS).map(|index| pod(rng, index, address(index), "Running", false)).collect();
        pods.push(pod(rng, PODS, OUTSIDE[0], "Running", true));
        pods.push(pod(rng, PODS + 1, address(0), "Succeeded", false));
        let policies: Vec<_> = (0..rng.usize(1..7)).map(|_| policy(rng)).collect();
        Self {
            namespaces: from_value(json!(namespaces)).unwrap(),
            pods: from_value(json!(pods)).unwrap(),
            policies: from_value(json!(policies)).unwrap(),
        }
    }

    pub fn addresses(&self) -> Vec<Ipv4Addr> {
        (0..PODS).map(address).chain(OUTSIDE).collect()
    }

    pub fn pod_at(&self, wanted: Ipv4Addr) -> Option<&Pod> {
        (0..PODS).find(|index| address(*index) == wanted).map(|index| &self.pods[index])
    }

    pub fn objects(&self) -> Objects {
        Objects {
            policies: self.policies.iter().map(|object| Arc::new(object.clone().into())).collect(),
            pods: self.pods.iter().map(|object| Arc::new(object.clone().into())).collect(),
            namespaces: self.namespaces.iter().map(|object| Arc::new(object.clone().into())).collect(),
        }
    }

    pub fn local(&self, node: usize) -> Local {
        let own = (0..PODS).filter(|index| index % NODES == node);
        Local {
            range: Some(range(node)),
            attached: own.map(|index| (address(index), format!("uid-{index}"))).collect(),
            canaries: (0..NODES).map(canary).collect(),
        }
    }
}

fn pick<'a>(rng: &mut Rng, from: &[&'a str]) -> &'a str {
    from[rng.usize(..from.len())]
}

/// Absent, empty, or of one or two items.
fn list(rng: &mut Rng, item: impl Fn(&mut Rng) -> Value) -> Value {
    match rng.u8(..8) {
        0 => Value::Null,
        1 => json!([]),
        2..6 => json!([item(rng)]),
        _ => json!([item(rng), item(rng)]),
    }
}

fn labels(rng: &mut Rng) -> Value {
    let label = |key: &&str| (rng.u8(..4) > 0).then(|| (key.to_string(), json!(pick(rng, &VALUES))));
    Value::Object(KEYS.iter().filter_map(label).collect())
}

fn protocol(rng: &mut Rng) -> Value {
    [Value::Null, json!("TCP"), json!("UDP"), json!("SCTP")][rng.usize(..4)].clone()
}

fn pod(rng: &mut Rng, index: usize, address: Ipv4Addr, phase: &str, host_network: bool) -> Value {
    let container = |rng: &mut Rng, name: &str| {
        let port = json!({"name": name, "containerPort": rng.u16(80..83), "protocol": protocol(rng)});
        json!({"name": name, "ports": [port, {"containerPort": 83}]})
    };
    let mut init = container(rng, "metrics");
    init["restartPolicy"] = if rng.bool() { json!("Always") } else { Value::Null };
    json!({
        "metadata": {"uid": format!("uid-{index}"), "namespace": pick(rng, &NAMESPACES), "labels": labels(rng)},
        "spec": {"hostNetwork": host_network, "containers": [container(rng, "web")], "initContainers": [init]},
        "status": {"phase": phase, "podIP": address},
    })
}

fn selector(rng: &mut Rng) -> Value {
    let term = |rng: &mut Rng| {
        let operator = pick(rng, &["In", "NotIn", "Exists", "DoesNotExist"]);
        let values = operator.ends_with("In").then(|| [pick(rng, &VALUES), pick(rng, &["a", "b", "c"])]);
        json!({"key": pick(rng, &KEYS), "operator": operator, "values": values})
    };
    match rng.u8(..6) {
        0 | 1 => json!({}),
        2 => json!({"matchLabels": labels(rng)}),
        3 | 4 => json!({"matchExpressions": list(rng, term)}),
        _ => json!({"matchLabels": {pick(rng, &KEYS): pick(rng, &VALUES)}, "matchExpressions": [term(rng)]}),
    }
}

fn peer(rng: &mut Rng) -> Value {
    let blocks: [&[&str]; 4] = [
        &["0.0.0.0/0", "10.42.0.0/16", "192.0.2.128/25", "10.42.1.4/32", "0.0.0.0/1"],
        &["10.42.0.0/16", "10.42.0.0/24", "10.42.0.4/31", "10.42.1.3/32"],
        &["192.0.2.7/24", "192.0.2.0/25", "192.0.2.200/32"],
        &["::/0", "2001:db8::/32"],
    ];
    match rng.u8(..4) {
        0 => json!({"podSelector": selector(rng)}),
        1 => json!({"namespaceSelector": selector(rng)}),
        2 => json!({"podSelector": selector(rng), "namespaceSelector": selector(rng)}),
        _ => {
            let block = blocks[rng.usize(..blocks.len())];
            json!({"ipBlock": {"cidr": block[0], "except": list(rng, |rng| json!(pick(rng, &block[1..])))}})
        }
    }
}

fn port(rng: &mut Rng) -> Value {
    let (protocol, number) = (protocol(rng), rng.u16(80..83));
    match rng.u8(..5) {
        0 => json!({"protocol": protocol}),
        1 => json!({"protocol": protocol, "port": number}),
        2 => json!({"protocol": protocol, "port": number, "endPort": rng.u16(number..83)}),
        _ => json!({"protocol": protocol, "port": pick(rng, &["web", "web", "metrics", "absent"])}),
    }
}

fn policy(rng: &mut Rng) -> Value {
    let types = [Value::Null, json!(["Ingress"]), json!(["Egress"]), json!(["Ingress", "Egress"])];
    json!({
        "metadata": {"namespace": pick(rng, &NAMESPACES), "name": "a\"; flush ruleset\n"},
        "spec": {
            "podSelector": selector(rng),
            "policyTypes": types[rng.usize(..types.len())],
            "ingress": list(rng, |rng| json!({"from": list(rng, peer), "ports": list(rng, port)})),
            "egress": list(rng, |rng| json!({"to": list(rng, peer), "ports": list(rng, port)})),
        },
    })
}
