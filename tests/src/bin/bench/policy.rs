//! NetworkPolicy: what computing the rules costs, and how soon a policy takes effect.

use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::api::core::v1::{Namespace, Pod};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use keelson_agent::policy::{Local, Objects, table};
use keelson_tests::{EVERY_ROLE, Lab, cluster_file};
use serde_json::{Value, from_value, json};

use crate::population::{PODS_PER_NODE, Population, address};
use crate::report;

const RUNS: usize = 9;

pub fn run() {
    for nodes in [100, 1000] {
        let (objects, local) = as_one_node_sees_it(Population { nodes });
        let compute = |_| {
            let started = Instant::now();
            std::hint::black_box(table(&objects, &local).script(""));
            started.elapsed().as_secs_f64() * 1000.0
        };
        let measure =
            format!("one node's rules, {} pods and {} policies", objects.pods.len(), objects.policies.len());
        report::figure(&measure, "ms", sorted((0..RUNS).map(compute))[RUNS / 2], None);
    }
    effect();
}

fn sorted(samples: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut samples: Vec<_> = samples.collect();
    samples.sort_by(f64::total_cmp);
    samples
}

fn as_one_node_sees_it(all: Population) -> (Objects, Local) {
    let objects = Objects {
        pods: all.pods().map(|it| Arc::new(from_value::<Pod>(it).expect("a pod").into())).collect(),
        namespaces: all
            .namespaces()
            .map(|it| Arc::new(from_value::<Namespace>(it).expect("a namespace").into()))
            .collect(),
        policies: all
            .policies()
            .map(|it| Arc::new(from_value::<NetworkPolicy>(it).expect("a policy").into()))
            .collect(),
    };
    let local = Local {
        range: format!("{}/24", address(1, 0)).parse().ok(),
        attached: (0..PODS_PER_NODE)
            .map(|pod| (address(1, 3 + pod), format!("pod-{}", pod * all.nodes + pod)))
            .collect(),
        canaries: (1..=all.nodes).map(|node| address(node, 2)).collect(),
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
