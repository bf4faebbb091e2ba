//! The built-in DNS addon.

use std::borrow::Cow;

use keelson_spec::{Cluster, Dns, Node, Role, Taint};
use serde_json::{Value, json};

use crate::Addon;
use crate::json::{Fields, sha256};
use crate::readiness::ENOUGH;

pub(crate) const NAME: &str = "coredns";

/// A root zone without names: with no upstream, every outside name gets NXDOMAIN at once.
const EMPTY_ZONE: &str = ". 30 IN SOA ns.invalid. hostmaster.invalid. 1 7200 1800 86400 30\n";

/// Only replicas of one revision keep apart, so a new one can start beside the old on the last node that works.
const REVISION: &str = "keelson.io/revision";

const TOLERATED: [&str; 5] = [
    "CriticalAddonsOnly",
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/controlplane",
    "node-role.kubernetes.io/etcd",
    // The cloud's controller, which lifts this one, may itself need DNS.
    "node.cloudprovider.kubernetes.io/uninitialized",
];

/// CoreDNS behind the Service `kube-dns`. `has_upstream` says whether the nodes' resolv.conf names a server.
pub fn coredns(cluster: &Cluster, image: &str, has_upstream: bool) -> Addon {
    let dns = &cluster.dns;
    let metadata =
        |name: &str| json!({"name": name, "namespace": "kube-system", "labels": {"k8s-app": "kube-dns"}});
    let corefile = corefile(dns, has_upstream);
    let tolerations = tolerations(dns);
    let spread = cluster.nodes.iter().filter(|node| can_host(node, dns, &tolerations)).count() > 1;
    let template = template(pod(dns, image, tolerations), &corefile, spread);
    let mut deployment_metadata = metadata(NAME);
    // A node that fails to come up has a finding of its own, which DNS must not delay or repeat.
    deployment_metadata["annotations"] = json!({ENOUGH: "1"});
    let objects = vec![
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata(NAME)}),
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole",
            "metadata": {"name": "system:coredns"},
            "rules": [
                {
                    "apiGroups": [""], "resources": ["endpoints", "services", "pods", "namespaces"],
                    "verbs": ["list", "watch"],
                },
                {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]},
            ],
        }),
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding",
            "metadata": {"name": "system:coredns"},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "system:coredns"},
            "subjects": [{"kind": "ServiceAccount", "name": NAME, "namespace": "kube-system"}],
        }),
        json!({
            "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata(NAME),
            "data": {"Corefile": corefile, "empty.zone": EMPTY_ZONE},
        }),
        json!({
            "apiVersion": "v1", "kind": "Service", "metadata": metadata("kube-dns"),
            "spec": {
                "clusterIP": dns.address.to_string(),
                "selector": {"k8s-app": "kube-dns"},
                "ports": ports("port"),
            },
        }),
        json!({
            "apiVersion": "apps/v1", "kind": "Deployment", "metadata": deployment_metadata,
            "spec": {
                "replicas": if spread { 2 } else { 1 },
                "selector": {"matchLabels": {"k8s-app": "kube-dns"}},
                // Either way one replica keeps answering, and no third node is needed.
                "strategy": {"rollingUpdate": {"maxUnavailable": u8::from(spread), "maxSurge": u8::from(!spread)}},
                "template": template,
            },
        }),
    ];
    Addon::from_objects(NAME, objects)
}

fn ports(field: &str) -> Value {
    json!([
        {"name": "dns", field: 53, "protocol": "UDP"},
        {"name": "dns-tcp", field: 53, "protocol": "TCP"},
        {"name": "metrics", field: 9153, "protocol": "TCP"},
    ])
}

fn template(mut pod: Value, corefile: &str, spread: bool) -> Value {
    // A new Corefile is rolled out, so that one that does not load is noticed.
    let revision: String = sha256(format!("{pod}{corefile}{spread}")).chars().take(16).collect();
    let labels = json!({"k8s-app": "kube-dns", REVISION: revision});
    if spread {
        // A mere preference would put both replicas on the first node to become Ready.
        pod["affinity"]["podAntiAffinity"] = json!({"requiredDuringSchedulingIgnoredDuringExecution": [{
            "labelSelector": {"matchLabels": labels},
            "topologyKey": "kubernetes.io/hostname",
        }]});
    }
    json!({"metadata": {"labels": labels}, "spec": pod})
}

fn pod(dns: &Dns, image: &str, tolerations: Vec<Value>) -> Value {
    let container = json!({
        "name": NAME,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "args": ["-conf", "/etc/coredns/Corefile"],
        "ports": ports("containerPort"),
        "volumeMounts": [{"name": "config", "mountPath": "/etc/coredns", "readOnly": true}],
        "resources": {"requests": {"cpu": "100m", "memory": "70Mi"}, "limits": {"memory": "512Mi"}},
        "readinessProbe": {
            "httpGet": {"path": "/ready", "port": 8181},
            "periodSeconds": 1, "timeoutSeconds": 3, "failureThreshold": 10,
        },
        "livenessProbe": {
            "httpGet": {"path": "/health", "port": 8080},
            "initialDelaySeconds": 60, "timeoutSeconds": 5, "failureThreshold": 5,
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            // Upstream's binary carries this as a file capability, and does not start without it.
            "capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]},
        },
    });
    let with_role = |role: &str| json!({"matchExpressions": [{"key": format!("node-role.kubernetes.io/{role}"), "operator": "Exists"}]});
    json!({
        // It tolerates etcd's taint for hosts that have a second role, and keeps off those that have not.
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [with_role("worker"), with_role("control-plane")],
        }}},
        "serviceAccountName": NAME,
        "priorityClassName": "system-cluster-critical",
        "dnsPolicy": "Default",
        "enableServiceLinks": false,
        "nodeSelector": dns.node_selector,
        "tolerations": tolerations,
        "securityContext": {
            "runAsNonRoot": true, "runAsUser": 65532, "runAsGroup": 65532,
            "seccompProfile": {"type": "RuntimeDefault"},
            "sysctls": [{"name": "net.ipv4.ip_unprivileged_port_start", "value": "53"}],
        },
        "containers": [container],
        "volumes": [{"name": "config", "configMap": {"name": NAME}}],
    })
}

fn tolerations(dns: &Dns) -> Vec<Value> {
    let ours = TOLERATED.iter().map(|key| json!({"key": key, "operator": "Exists"}));
    ours.chain(dns.tolerations.iter().cloned()).collect()
}

/// Whether the file shows that the node will take a replica.
fn can_host(node: &Node, dns: &Dns, tolerations: &[Value]) -> bool {
    let has_label = |(key, value): (&String, &String)| match key.strip_prefix("node-role.kubernetes.io/") {
        _ if node.labels.get(key) == Some(value) => true,
        Some(role) => Role::ALL.iter().any(|own| node.has(*own) && own.as_str() == role.replace('-', "")),
        None => ["kubernetes.io/os", "kubernetes.io/arch"].contains(&key.as_str()),
    };
    let is_tolerated = |taint: &Taint| {
        taint.effect == "PreferNoSchedule"
            || tolerations.iter().any(|toleration| tolerates(toleration, taint))
    };
    (node.has(Role::Worker) || node.has(Role::ControlPlane))
        && dns.node_selector.iter().all(has_label)
        && node.taints.iter().all(is_tolerated)
}

fn tolerates(toleration: &Value, taint: &Taint) -> bool {
    ["", &taint.key].contains(&toleration.text("/key"))
        && ["", &taint.effect].contains(&toleration.text("/effect"))
        && (toleration["operator"] == "Exists" || toleration.text("/value") == taint.value)
}

fn corefile(dns: &Dns, has_upstream: bool) -> String {
    let outside = match dns.upstreams.as_slice() {
        [] if has_upstream => "forward . /etc/resolv.conf\n    loop".to_owned(),
        [] => "file /etc/coredns/empty.zone .".to_owned(),
        servers => format!("forward . {}\n    loop", words(servers)),
    };
    let reverse = match dns.reverse_ranges.as_slice() {
        [] => "in-addr.arpa ip6.arpa".to_owned(),
        ranges => words(ranges),
    };
    let domain = word(&dns.domain);
    let mut text = format!(
        ".:53 {{
    errors
    health {{
        lameduck 5s
    }}
    ready
    kubernetes {domain} {reverse} {{
        pods insecure
        fallthrough in-addr.arpa ip6.arpa
    }}
    prometheus :9153
    {outside}
    cache 30
    reload
    loadbalance
}}
"
    );
    for (zone, servers) in &dns.stub_domains {
        let (zone, servers) = (word(zone), words(servers));
        text += &format!("{zone} {{\n    errors\n    cache 30\n    forward . {servers}\n}}\n");
    }
    text
}

fn words(texts: &[String]) -> String {
    texts.iter().map(|text| word(text)).collect::<Vec<_>>().join(" ")
}

/// One token of a Corefile, whatever the text.
fn word(text: &str) -> Cow<'_, str> {
    if !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || ".-_:/[]".contains(c)) {
        text.into()
    } else {
        format!("\"{}\"", text.replace(['"', '\\', '{', '}', '\n'], "?")).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dns() -> Dns {
        Dns {
            built_in: true,
            domain: "cluster.local".into(),
            address: [10, 43, 0, 10].into(),
            upstreams: Vec::new(),
            reverse_ranges: Vec::new(),
            stub_domains: Default::default(),
            node_selector: Default::default(),
            tolerations: Vec::new(),
        }
    }

    #[test]
    fn nothing_is_forwarded_without_an_upstream() {
        assert!(!corefile(&dns(), false).contains("forward"));
        assert!(corefile(&dns(), true).contains("forward . /etc/resolv.conf"));
    }

    #[test]
    fn the_files_servers_win_and_stay_data() {
        let stub_domains = [("corp.example".to_owned(), vec!["192.0.2.2\n}".to_owned()])].into();
        let text = corefile(&Dns { upstreams: vec!["192.0.2.1".into()], stub_domains, ..dns() }, false);
        assert!(
            text.contains("forward . 192.0.2.1\n") && text.contains("forward . \"192.0.2.2??\"\n"),
            "{text}"
        );
    }

    #[test]
    fn a_second_replica_needs_a_second_node_that_takes_it() {
        let tainted = "role: [worker], taints: [{key: gpu, value: x, effect: NoSchedule}]";
        for (second, more, replicas) in [
            ("role: [worker]", "", 2),
            ("role: [etcd]", "", 1),
            (tainted, "", 1),
            (tainted, "dns: {tolerations: [{key: gpu, operator: Exists}]}", 2),
            ("role: [worker], labels: {dns: here}", "dns: {node_selector: {dns: here}}", 1),
        ] {
            let first = "{address: 192.0.2.1, user: u, role: [controlplane, etcd, worker]}";
            let file = format!("nodes: [{first}, {{address: 192.0.2.2, user: u, {second}}}]\n{more}");
            let addon = coredns(&keelson_spec::read(file.as_bytes(), &[]).cluster.unwrap(), "image", false);
            let deployment = addon.objects.iter().find(|object| object.id.is("Deployment")).unwrap();
            assert_eq!(deployment.body["spec"]["replicas"], replicas, "{file}");
        }
    }

    #[test]
    fn tolerations_match_as_the_schedulers_do() {
        let taint = Taint { key: "gpu".into(), value: "yes".into(), effect: "NoSchedule".into() };
        assert!(tolerates(&json!({"operator": "Exists"}), &taint));
        assert!(tolerates(&json!({"key": "gpu", "value": "yes"}), &taint));
        assert!(!tolerates(&json!({"key": "gpu", "value": "no"}), &taint));
        assert!(!tolerates(&json!({"key": "gpu", "operator": "Exists", "effect": "NoExecute"}), &taint));
    }
}
