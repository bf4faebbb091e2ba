//! A cluster's objects, in the proportions of a large site.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

pub const POD_RANGE: &str = "10.128.0.0/12";
pub const PODS_PER_NODE: usize = 30;
const PODS_PER_NAMESPACE: usize = 100;
const APPS: usize = 10;
const TEAMS: usize = 5;

/// Every app has a policy for both directions, which admits another app in all of its team's namespaces.
#[derive(Clone, Copy)]
pub struct Population {
    /// They are numbered from 1. The first range is left to a real node.
    pub nodes: usize,
}

pub fn address(node: usize, offset: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 128, 0, 0).to_bits() + (node * 256 + offset) as u32)
}

pub fn app(index: usize) -> Value {
    json!({"app": format!("app-{}", index % APPS)})
}

fn team(namespace: usize) -> Value {
    json!({"team": format!("team-{}", namespace % TEAMS)})
}

impl Population {
    pub fn pod_count(self) -> usize {
        self.nodes * PODS_PER_NODE
    }

    pub fn namespace_count(self) -> usize {
        self.pod_count() / PODS_PER_NAMESPACE
    }

    /// Their addresses are from the range for benchmarks, to which the lab has no route.
    pub fn nodes(self) -> impl Iterator<Item = Value> {
        (1..=self.nodes).map(|node| {
            let address = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + node as u32);
            json!({
                "apiVersion": "v1", "kind": "Node", "metadata": {"name": format!("n{node}"), "uid": format!("node-{node}")},
                "spec": {"podCIDR": format!("{}/24", self::address(node, 0))},
                "status": {"addresses": [{"type": "InternalIP", "address": address}]},
            })
        })
    }

    pub fn namespaces(self) -> impl Iterator<Item = Value> {
        (0..self.namespace_count()).map(|index| {
            let metadata = json!({"name": format!("n{index}"), "uid": format!("namespace-{index}"), "labels": team(index)});
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata, "status": {"phase": "Active"}})
        })
    }

    /// About 3 kB, as a Deployment's are. One that `has_moved` has another address on its node.
    pub fn pod(self, index: usize, has_moved: bool) -> Value {
        let (node, place) =
            (1 + index % self.nodes, 3 + index / self.nodes + if has_moved { PODS_PER_NODE } else { 0 });
        let variables = Vec::from_iter(
            (0..30).map(|number| json!({"name": format!("SETTING_{number}"), "value": "x".repeat(50)})),
        );
        let namespace = format!("n{}", index / PODS_PER_NAMESPACE);
        json!({
            "apiVersion": "v1", "kind": "Pod",
            "metadata": {"name": format!("p{index}"), "uid": format!("pod-{index}"), "namespace": namespace, "labels": app(index)},
            "spec": {
                "nodeName": format!("n{node}"),
                "containers": [{"name": "main", "image": "none", "env": variables, "ports": [{"name": "web", "containerPort": 8080}]}],
            },
            "status": {"phase": "Running", "podIP": address(node, place)},
        })
    }

    pub fn pods(self) -> impl Iterator<Item = Value> {
        (0..self.pod_count()).map(move |index| self.pod(index, false))
    }

    pub fn policies(self) -> impl Iterator<Item = Value> {
        (0..self.namespace_count() * APPS).map(|index| {
            let (namespace, own) = (index / APPS, index % APPS);
            let peers = |app: Value| json!([{"namespaceSelector": {"matchLabels": team(namespace)}, "podSelector": {"matchLabels": app}}]);
            json!({
                "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
                "metadata": {"namespace": format!("n{namespace}"), "name": format!("p{own}"), "uid": format!("policy-{index}")},
                "spec": {
                    "podSelector": {"matchLabels": app(own)},
                    "policyTypes": ["Ingress", "Egress"],
                    "ingress": [{"from": peers(app(own + APPS - 1)), "ports": [{"port": 8080}]}],
                    "egress": [{"to": peers(app(own + 1)), "ports": [{"port": "web"}]}],
                },
            })
        })
    }
}
