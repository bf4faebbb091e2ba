//! NetworkPolicy: what computing the rules costs, and how soon a policy takes effect.

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use keelson_agent::policy::{Local, Objects, table};
use keelson_tests::{EVERY_ROLE, Lab, cluster_file};
use serde_json::{Value, from_value, json};

use crate::report;

const PODS_PER_NODE: usize = 100;
const PODS_PER_NAMESPACE: usize = 50;
const APPS: usize = 10;
const RUNS: usize = 9;

pub fn run() {
    for pods in [500, 5000] {
        let (objects, local) = cluster(pods);
        let compute = |_| {
            let started = Instant::now();
            std::hint::black_box(table(&objects, &local).script(""));
            started.elapsed().as_secs_f64() * 1000.0
        };
        let measure = format!("one node's rules, {pods} pods and {} policies", objects.policies.len());
        report::figure(&measure, "ms", sorted((0..RUNS).map(compute))[RUNS / 2], None);
    }
    effect();
}

fn sorted(samples: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut samples: Vec<_> = samples.collect();
    samples.sort_by(f64::total_cmp);
    samples
}

/// Every app has a policy for both directions, and the node has pods of as many apps as can be.
fn cluster(pods: usize) -> (Objects, Local) {
    let (nodes, namespaces) = (pods / PODS_PER_NODE, pods / PODS_PER_NAMESPACE);
    let address =
        |pod: usize| Ipv4Addr::new(10, 42, (pod / PODS_PER_NODE) as u8, (3 + pod % PODS_PER_NODE) as u8);
    let app = |app: usize| json!({"app": format!("app-{}", app % APPS)});
    let pod = |pod: usize| {
        json!({
            "metadata": {"uid": pod.to_string(), "namespace": format!("n{}", pod % namespaces), "labels": app(pod / namespaces)},
            "spec": {"containers": [{"name": "main", "ports": [{"name": "web", "containerPort": 8080}]}]},
            "status": {"podIP": address(pod)},
        })
    };
    let team = |namespace: usize| json!({"team": format!("team-{}", namespace % 5)});
    let namespace = |index: usize| json!({"metadata": {"name": format!("n{index}"), "labels": team(index)}});
    let policy = |index: usize| {
        let (namespace, own) = (index / APPS, index % APPS);
        let peers = |app: Value| json!([{"namespaceSelector": {"matchLabels": team(namespace)}, "podSelector": {"matchLabels": app}}]);
        json!({
            "metadata": {"namespace": format!("n{namespace}"), "name": format!("p{own}")},
            "spec": {
                "podSelector": {"matchLabels": app(own)},
                "ingress": [{"from": peers(app(own + APPS - 1)), "ports": [{"port": 8080}]}],
                "egress": [{"to": peers(app(own + 1)), "ports": [{"port": "web"}]}],
            },
        })
    };
    let objects = Objects {
        pods: (0..pods).map(|index| Arc::new(from_value::<Pod>(pod(index)).expect("a pod").into())).collect(),
        namespaces: (0..namespaces)
            .map(|index| Arc::new(from_value::<Namespace>(namespace(index)).expect("a namespace").into()))
            .collect(),
        policies: (0..namespaces * APPS)
            .map(|index| Arc::new(from_value::<NetworkPolicy>(policy(index)).expect("a policy").into()))
            .collect(),
    };
    let local = Local {
        range: "10.42.0.0/24".parse().ok(),
        attached: (0..PODS_PER_NODE).map(|pod| (address(pod), pod.to_string())).collect(),
        canaries: (0..nodes).map(|node| Ipv4Addr::new(10, 42, node as u8, 2)).collect(),
    };
    (objects, local)
}

/// From starting `kubectl create` to the first answer of a pod on another host, which the policy opens.
fn effect() {
    let (_lab, [first, second]) = Lab::start(["node1:loaded", "node2:loaded"]);
    first.up(&cluster_file(&[(&first, EVERY_ROLE), (&second, "worker")]));
    first.start_pod("target", &second);
    let address = first.kubectl("get pod/target -o jsonpath={.status.podIP}");
    let policy = |name: &str, ingress: Value| {
        let spec = json!({"podSelector": {}, "ingress": ingress});
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": name}, "spec": spec}).to_string()
    };
    first.apply(&policy("deny", json!([])));
    first.write("allow.json", policy("allow", json!([{}])));
    let script = format!(
        "kubectl='/lab/tools/kubectl --kubeconfig kube_config_cluster.yml'
        timeout 30 sh -c 'while ping -c 1 -W 0.3 {address}; do :; done' >&2
        started=$EPOCHREALTIME
        $kubectl create --validate=false -f allow.json >&2
        created=$EPOCHREALTIME
        timeout 30 sh -c 'until ping -c 1 -W 0.01 {address}; do :; done' >&2
        echo $started $created $EPOCHREALTIME
        $kubectl delete -f allow.json >&2"
    );
    let times = |_| first.sh(&script).split(' ').map(|time| time.parse().expect("a time")).collect();
    let runs: Vec<Vec<f64>> = (0..RUNS).map(times).collect();
    let until = |mark: usize| sorted(runs.iter().map(|run| run[mark] - run[0]));
    report::ratio(
        "creation to effect, beside `kubectl create` alone",
        "s",
        until(2)[RUNS / 2],
        until(1)[RUNS / 2],
        None,
    );
    report::figure(&format!("creation to effect, slowest of {RUNS}"), "s", until(2)[RUNS - 1], Some(1.0));
}
