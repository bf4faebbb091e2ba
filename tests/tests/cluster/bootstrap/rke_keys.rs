//! The keys that RKE's users fill in take effect on a real API server and on CoreDNS.

use keelson_tests::{Host, eventually};
use serde_json::json;

const KEYS: &str = "
authentication: {sans: [API.lab.test]}
services:
  kube-api:
    pod_security_configuration: restricted
    event_rate_limit: {enabled: true}
    audit_log: {configuration: {path: /var/log/own/audit.log}}
    secrets_encryption_config:
      custom_config:
        resources:
          - resources: [secrets]
            providers: [{aescbc: {keys: [{name: own, secret: MDEyMzQ1Njc4OWFiY2RlZg==}]}}, {identity: {}}]
dns:
  upstreamnameservers: ['SERVER']
  stubdomains: {corp.test: ['SERVER']}
  node_selector: {kubernetes.io/os: linux}
  tolerations: [{key: own, operator: Exists, effect: NoExecute, tolerationseconds: 30}]
";

/// For a cluster whose file has only `nodes`. Afterwards it admits only restricted pods.
pub fn assert_filled_in_keys_take_effect(host: &Host) {
    let server = format!("{}:5353", host.address);
    host.up(&(host.sh("cat cluster.yml") + &KEYS.replace("SERVER", &server)));

    host.kubectl("--tls-server-name api.lab.test get --raw /readyz");
    eventually("a pod with no security context is refused", 30, || {
        let outcome = host.try_kubectl("run plain --image none --dry-run=server");
        if outcome.stderr.contains("violates PodSecurity \"restricted") { Ok(()) } else { Err(outcome) }
    });
    host.sh("test -s /var/log/own/audit.log");
    host.kubectl("create secret generic sample --from-literal a=b");
    host.sh("grep -rqa k8s:enc:aescbc:v1:own /var/lib/keelson/etcd");

    let corefile = host.kubectl("-n kube-system get configmap coredns -o jsonpath='{.data.Corefile}'");
    assert_eq!(corefile.matches(&format!("forward . {server}")).count(), 2, "{corefile}");
    let pod =
        host.try_kubectl("-n kube-system get deployment coredns -o jsonpath='{.spec.template.spec}'").json();
    assert_eq!(pod["nodeSelector"], json!({"kubernetes.io/os": "linux"}));
    assert!(pod["tolerations"].as_array().unwrap().iter().any(|it| it["tolerationSeconds"] == 30), "{pod}");
}
