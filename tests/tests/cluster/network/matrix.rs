//! Pods that answer on TCP, UDP and SCTP, and who reaches whom.

use std::collections::BTreeSet;

use keelson_tests::{Host, WORKLOAD_IMAGE, eventually};
use serde_json::{Value, json};

const SCRIPT: &str = "/var/lib/reach.pl";
pub type Port = (&'static str, u16);
const PORTS: [Port; 5] = [("TCP", 80), ("TCP", 81), ("TCP", 82), ("UDP", 80), ("SCTP", 80)];

#[derive(Clone)]
pub struct Pod {
    pub namespace: &'static str,
    /// Also its label `app`, at first.
    pub name: &'static str,
    pub host: Host,
    pub address: String,
    service: String,
}

impl Pod {
    pub fn new(namespace: &'static str, name: &'static str, host: &Host) -> Self {
        Self { namespace, name, host: host.clone(), address: String::new(), service: String::new() }
    }

    pub fn is(&self, id: &str) -> bool {
        self.id() == id
    }

    fn id(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// The number of its port `web`.
    pub fn web(&self) -> Port {
        ("TCP", if self.name == "a" { 80 } else { 81 })
    }

    fn manifests(&self) -> [Value; 2] {
        let metadata = json!({"namespace": self.namespace, "name": self.name, "labels": {"app": self.name, "id": self.name}});
        let container = json!({
            "name": "main", "image": WORKLOAD_IMAGE,
            "command": ["chroot", "/host", "/usr/bin/perl", SCRIPT, "serve", self.id()],
            "ports": [{"name": "web", "containerPort": self.web().1}],
            "volumeMounts": [{"name": "host", "mountPath": "/host", "readOnly": true}],
        });
        let spec = json!({
            "nodeName": self.host.name, "terminationGracePeriodSeconds": 1, "containers": [container],
            "volumes": [{"name": "host", "hostPath": {"path": "/"}}],
        });
        let ports = PORTS.map(|(protocol, port)| {
            json!({"name": format!("{}{port}", protocol.to_lowercase()), "protocol": protocol, "port": port})
        });
        let service = json!({"selector": {"id": self.name}, "ports": ports});
        [
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}),
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service}),
        ]
    }

    /// Runs a program of the host's in this pod's network namespace.
    pub fn sh(&self, command: &str) -> String {
        let process = format!("$(pgrep -xf '/usr/bin/perl {SCRIPT} serve {}')", self.id());
        self.host.sh(&format!("nsenter -n -t {process} {command}"))
    }

    /// Those of `targets` that answer this pod.
    fn reaches(&self, targets: &[String]) -> BTreeSet<String> {
        let tried = self.sh(&format!("perl {SCRIPT} try {}", targets.join(" ")));
        tried.lines().map(str::to_owned).collect()
    }
}

pub fn prepare(host: &Host) {
    host.write(SCRIPT, include_str!("reach.pl"));
    host.load_workload();
}

pub fn start<const N: usize>(admin: &Host, mut pods: [Pod; N]) -> [Pod; N] {
    let items: Vec<_> = pods.iter().flat_map(Pod::manifests).collect();
    admin.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
    eventually("the pods run", 90, || {
        let all = admin.try_kubectl("get pods,services -A -o json").json();
        for pod in &mut pods {
            let find = |kind| {
                let is = |item: &&Value| {
                    item["metadata"]["namespace"] == pod.namespace && item["metadata"]["name"] == pod.name
                };
                all["items"].as_array().unwrap().iter().filter(is).find(|item| item["kind"] == kind).unwrap()
            };
            let (status, service) = (&find("Pod")["status"], &find("Service")["spec"]);
            if status["phase"] != "Running" {
                return Err(format!("{}: {status}", pod.id()));
            }
            pod.address = status["podIP"].as_str().unwrap().into();
            pod.service = service["clusterIP"].as_str().unwrap().into();
        }
        Ok(())
    });
    pods
}

/// Tries every port of every pod from every pod, directly and through its Service, until the outcome is
/// `allowed`. Whatever that says, a pod and its own node must reach each other.
#[track_caller]
pub fn expect(pods: &[Pod], allowed: impl Fn(&Pod, &Pod, Port) -> bool) {
    eventually("the expected reachability", 30, || compare(pods, &allowed));
}

/// The same with no second try.
#[track_caller]
pub fn expect_now(pods: &[Pod], allowed: impl Fn(&Pod, &Pod, Port) -> bool) {
    let wrong = compare(pods, &allowed).err().unwrap_or_default();
    // An answer may come late on a busy machine, but one that should never come is a fault at once.
    assert!(!wrong.contains("is open"), "{wrong}");
    if !wrong.is_empty() {
        expect(pods, allowed);
    }
}

/// Nothing passes between `pod` and `others` in either direction, although it answers its node.
#[track_caller]
pub fn expect_shut(pod: &Pod, others: &[Pod]) {
    let ports_of = |pod: &Pod| PORTS.map(|(protocol, port)| format!("{protocol}/{}/{port}", pod.address));
    let own = &ports_of(pod)[0];
    eventually("the pod serves", 20, || pod.host.try_sh(&format!("perl {SCRIPT} try {own}")).printed(own));
    std::thread::scope(|scope| {
        for other in others {
            scope.spawn(move || assert_eq!(pod.reaches(&ports_of(other)), BTreeSet::new()));
            scope.spawn(move || assert_eq!(other.reaches(&ports_of(pod)), BTreeSet::new()));
        }
    });
}

fn compare(pods: &[Pod], allowed: &impl Fn(&Pod, &Pod, Port) -> bool) -> Result<(), String> {
    let row = |from: &Pod| {
        let mut row = vec![(format!("TCP/{}/22", from.host.address), "its node".to_owned(), true)];
        for (to, port) in pods.iter().flat_map(|to| PORTS.map(|port| (to, port))) {
            let direct = (to.id() != from.id()).then_some(&to.address);
            let expected = direct.is_none() || allowed(from, to, port);
            let target = |address| (format!("{}/{address}/{}", port.0, port.1), to.id(), expected);
            row.extend(direct.into_iter().chain([&to.service]).map(target));
        }
        row
    };
    let wrong: String = std::thread::scope(|scope| {
        let check = |from: &Pod, row: Vec<(String, String, bool)>| {
            let reached = from.reaches(&row.iter().map(|cell| cell.0.clone()).collect::<Vec<_>>());
            let mut wrong = String::new();
            for (target, name, expected) in row.iter().filter(|cell| reached.contains(&cell.0) != cell.2) {
                wrong += &format!(
                    "{} to {name} at {target} is {}\n",
                    from.id(),
                    if *expected { "shut" } else { "open" }
                );
            }
            let own = format!("TCP/{}/82", from.address);
            if from.host.sh(&format!("perl {SCRIPT} try {own}")) != own {
                wrong += &format!("{} is shut to its own node\n", from.id());
            }
            wrong
        };
        let rows = pods.iter().map(|from| (from, row(from)));
        let checks: Vec<_> = rows.map(|(from, row)| scope.spawn(move || check(from, row))).collect();
        checks.into_iter().map(|check| check.join().unwrap()).collect()
    });
    if wrong.is_empty() { Ok(()) } else { Err(wrong) }
}
