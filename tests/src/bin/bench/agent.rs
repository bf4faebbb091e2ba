//! The agent of one real node, against a real API server that holds a large cluster's objects.

use std::time::Instant;

use keelson_tests::{EVERY_ROLE, Host, Lab, WORKLOAD_IMAGE, cluster_file};
use serde_json::{Value, json};

use crate::measure::{Usage, median, usage};
use crate::population::{POD_RANGE, PODS_PER_NODE, Population, app};
use crate::report;

const WATCHED_SECONDS: u32 = 30;
const CHANGES_PER_SECOND: usize = 20;
const MIB: f64 = (1 << 20) as f64;

/// Writes the `put` lines on its input into etcd, so many at once, with such a pause. Through the API it would take long.
const PUT: &str = r#"cd /var/lib/keelson/components/kube-apiserver/*/
    export ETCDCTL_ENDPOINTS=https://127.0.0.1:2379 ETCDCTL_CACERT=etcd-ca.crt
    export ETCDCTL_CERT=kube-apiserver-etcd-client.crt ETCDCTL_KEY=kube-apiserver-etcd-client.key
    split -l "$1" --filter "sleep $2 & { echo; cat; echo; echo; } | /lab/tools/etcdctl txn >/dev/null && wait""#;

struct Figure {
    measure: &'static str,
    unit: &'static str,
    value: f64,
}

pub fn run() {
    let (_lab, [host]) = Lab::start(["node1:loaded"]);
    let range =
        format!("services: {{kube-controller: {{cluster_cidr: {POD_RANGE}}}, etcd: {{snapshot: false}}}}");
    host.up(&(cluster_file(&[(&host, EVERY_ROLE)]) + &range));
    host.write("put", PUT);
    let [few, many] = [100, 1000].map(|nodes| Population { nodes });
    start_own_pods(&host, few);
    // They would evict the pods of nodes that never report.
    host.sh("docker stop keelson-kube-controller-manager keelson-kube-scheduler");
    let [few, many] = [few, many].map(|population| figures(&host, population));
    for (few, many) in few.iter().zip(many) {
        let measure = format!("{}, 1,000 nodes beside 100", many.measure);
        report::ratio(&measure, many.unit, many.value, few.value, Some(10.0));
    }
}

fn puts(objects: impl Iterator<Item = Value>) -> String {
    let put = |object: Value| {
        let folder = match object["kind"].as_str() {
            Some("Node") => "minions",
            Some("Namespace") => "namespaces",
            Some("Pod") => "pods",
            _ => "networkpolicies",
        };
        let names = ["namespace", "name"].map(|field| object["metadata"][field].as_str());
        format!("put /registry/{folder}/{} {object}\n", Vec::from_iter(names.into_iter().flatten()).join("/"))
    };
    objects.map(put).collect()
}

/// As many as the other nodes have, each of another app and namespace.
fn start_own_pods(host: &Host, population: Population) {
    host.feed("bash put 125 0", puts(population.namespaces())).ok();
    host.load_workload();
    let pod = |index: usize| {
        json!({
            "apiVersion": "v1", "kind": "Pod", "metadata": {"name": "own", "namespace": format!("n{index}"), "labels": app(index)},
            "spec": {"containers": [{"name": "main", "image": WORKLOAD_IMAGE, "command": ["sleep", "1000000"]}]},
        })
    };
    host.apply(
        &json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter((0..PODS_PER_NODE).map(pod))})
            .to_string(),
    );
    host.kubectl("wait --all-namespaces --for condition=Ready --timeout 300s pod --selector app");
}

fn figures(host: &Host, population: Population) -> Vec<Figure> {
    host.sh("docker stop keelson-agent");
    let objects = population
        .nodes()
        .chain(population.namespaces())
        .chain(population.pods())
        .chain(population.policies());
    host.feed("bash put 125 0", puts(objects)).ok();
    let marker = |number: usize| format!("marker-{}-{number}", population.nodes);
    create_policy(host, &marker(0));
    let (lists, server_seconds, began) = (lists_served(host), api_server_seconds(host), Instant::now());
    host.sh("docker start keelson-agent");
    await_rule(host, &marker(0));
    let starting = began.elapsed().as_secs_f64();
    let server_seconds = api_server_seconds(host) - server_seconds;
    let pid = host.sh("docker inspect -f '{{.State.Pid}}' keelson-agent");
    let received = host.sh(&format!(
        "ss -Htinp dport = :6443 | grep -A 1 pid={pid}, | grep -o 'bytes_received:[0-9]*' | cut -d : -f 2"
    ));

    let agent = || usage(host, WATCHED_SECONDS).into_iter().find(Usage::is_agent).expect("the agent runs");
    let idle = agent();
    let moved = (0..CHANGES_PER_SECOND * (WATCHED_SECONDS as usize + 15))
        .map(|index| population.pod(index * 3, true));
    host.write("moves", puts(moved));
    let churn = host.spawn(&format!("bash put {} 0.2 <moves", CHANGES_PER_SECOND / 5));
    let busy = agent();
    let effect = |number| {
        let began = Instant::now();
        create_policy(host, &marker(number));
        await_rule(host, &marker(number));
        began.elapsed().as_secs_f64()
    };
    let effect = median((1..=5).map(effect).collect());
    churn.finish().ok();
    let routes = host.sh("ip route show proto 107 | grep -c via");
    assert_eq!(routes, population.nodes.to_string(), "every node has its route");
    let peak = host.sh(&format!("awk '/^VmHWM/ {{ print $2 }}' /proc/{pid}/status"));

    let figure = |measure, unit, value| Figure { measure, unit, value };
    vec![
        figure("from the agent's start to its rules", "s", starting),
        figure("the API server's processor time for that", "s", server_seconds),
        figure("what it sends for that", "MiB", received.lines().map(number).sum::<f64>() / MIB),
        figure("pages of lists, then and since", "", lists_served(host) - lists),
        figure("the agent's peak memory", "MiB", number(&peak) / 1024.0),
        figure("its processor while nothing changes", "% of a core", idle.percent_of_a_core),
        figure("its processor while 20 pods a second change", "% of a core", busy.percent_of_a_core),
        figure("from `kubectl create` of a policy to its rule, meanwhile", "s", effect),
    ]
}

/// It governs one of the node's own pods, and its name shows in the rule.
fn create_policy(host: &Host, name: &str) {
    let policy = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"namespace": "n0", "name": name},
        "spec": {"podSelector": {}, "ingress": [{"ports": [{"port": 1}]}]},
    });
    host.write("policy.json", policy.to_string());
    host.kubectl("create --validate=false -f policy.json");
}

fn await_rule(host: &Host, name: &str) {
    let look =
        format!("until nft --terse list chain inet keelson-policy to-pod | grep {name}; do sleep 0.1; done");
    host.sh(&format!("timeout 120 sh -c '{look}'"));
}

fn lists_served(host: &Host) -> f64 {
    let lists = "grep -E '^apiserver_request_total.*resource=\"(pods|nodes|namespaces|networkpolicies)\".*verb=\"LIST\"'";
    host.kubectl(&format!("get --raw /metrics | {lists} | cut -d ' ' -f 2")).lines().map(number).sum()
}

fn api_server_seconds(host: &Host) -> f64 {
    let stat = "/proc/$(docker inspect -f '{{.State.Pid}}' keelson-kube-apiserver)/stat";
    number(&host.sh(&format!("awk -v tick=$(getconf CLK_TCK) '{{ print ($14 + $15) / tick }}' {stat}")))
}

fn number(text: &str) -> f64 {
    text.parse().expect("a number")
}
