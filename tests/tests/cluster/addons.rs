//! Addons on a healthy disk: they work, or fail soon and say why.

use std::time::Duration;

use keelson_tests::manifests::{namespace, pod_of, stalling, workload, yaml};
use keelson_tests::{EVERY_ROLE, Host, Lab, Outcome, cluster_file};
use serde_json::{Value, json};

const INCLUDE: &str = "addons_include: [app.yaml]\n";
const APPLY: &str = "addons apply --output json";
const SOON: Duration = Duration::from_secs(15);

fn job(name: &str, script: &str) -> Value {
    workload("Job", "app", name, script)
}

fn write(node: &Host, objects: &[Value]) {
    node.write("app.yaml", yaml(&[&[namespace("app")], objects].concat()));
}

fn apply(node: &Host, objects: &[Value]) -> Outcome {
    write(node, objects);
    node.keelson(APPLY)
}

#[track_caller]
fn assert_finding(outcome: &Outcome, code: &str, parts: &[&str]) {
    let finding = outcome.finding(code).to_string();
    assert!(parts.iter().all(|part| finding.contains(part)), "expected {parts:?} in {finding}");
}

#[track_caller]
fn assert_fails_soon(outcome: &Outcome, code: &str, parts: &[&str]) {
    assert_finding(outcome.exits(1), code, parts);
    // Counted from when the addon is begun, which is before its cause can show.
    let begun = outcome.stderr.lines().find(|line| line.contains(": deadline")).unwrap();
    let begun = begun[1..].split('s').next().unwrap().trim().parse().unwrap();
    assert!(outcome.took < SOON + Duration::from_secs_f64(begun), "{outcome}");
}

#[test]
fn addons_work_or_say_why_not() {
    let (lab, [node]) = Lab::start(["node1:loaded"]);
    node.write("cluster.yml", cluster_file(&[(&node, EVERY_ROLE)]) + INCLUDE + "addon_job_timeout: 5000\n");

    lab.step("a bad manifest is refused before anything is applied");
    bad_manifests_are_refused(&node);
    lab.step("an absent image fails `up`, and the next run goes on");
    an_absent_image_is_named_and_the_next_run_goes_on(&node);
    lab.step("a Job runs once for each version");
    jobs_run_once_for_each_version(&node);
    lab.step("permission denied");
    a_denied_file_is_named(&node);
    lab.step("a pod that no node takes");
    let mut picky = job("picky", "true");
    pod_of(&mut picky)["nodeSelector"] = json!({"gpu": "yes"});
    assert_fails_soon(
        &apply(&node, &[picky]),
        "addon-unschedulable",
        &["Job app/picky", "node1", "selector"],
    );
    lab.step("a finalizer");
    a_held_deletion_names_the_finalizer(&node);
    lab.step("what owns a volume claim is not pruned");
    the_owner_of_a_claim_stays(&node);
    lab.step("a namespace goes only with consent");
    node.write("app.yaml", "");
    node.keelson(APPLY).exits(0).finding("addon-prune-needs-consent");
    assert_eq!(node.kubectl("get namespace app -o jsonpath={.status.phase}"), "Active");
    node.keelson("addons apply --yes").exits(0).mentions("deleted Namespace app");
}

fn bad_manifests_are_refused(node: &Host) {
    node.write("app.yaml", yaml(&[namespace("app")]) + "---\nkind: ConfigMap\n  data: : x\n");
    let outcome = node.keelson("up --output json");
    assert_finding(outcome.exits(2), "addon-yaml", &["app.yaml", "\"line\":5"]);

    let mut old = workload("DaemonSet", "app", "old", "true");
    old["apiVersion"] = "extensions/v1beta1".into();
    write(node, &[old]);
    let outcome = node.keelson("up --output json");
    assert_finding(outcome.exits(2), "addon-removed-api", &["DaemonSet app/old", "apps/v1", "\"line\":4"]);
    assert!(outcome.took < SOON && node.containers().is_empty(), "{outcome}");
}

fn an_absent_image_is_named_and_the_next_run_goes_on(node: &Host) {
    let web = || workload("Deployment", "app", "web", "sleep 1000000");
    write(node, &[web()]);
    let outcome = node.keelson("up --output json");
    assert_finding(outcome.exits(1), "addon-image-absent", &["Deployment app/web", "node1", "busybox"]);
    outcome.mentions("the cluster itself is up");
    let ended = node.sh("date +%s").parse::<u64>().unwrap();
    let failed = node
        .kubectl("get events -n app --field-selector reason=Failed -o jsonpath={.items[0].firstTimestamp}");
    let shown = node.sh(&format!("date +%s -d {failed}")).parse::<u64>().unwrap();
    assert!(ended - shown <= SOON.as_secs(), "the pull had failed at {failed}: {outcome}");
    node.keelson("addons list").exits(0).mentions("failed");
    node.keelson("up --dry-run").exits(0).mentions("finish addon app.yaml");

    node.load_workload();
    node.keelson("up").exits(0);
    assert_eq!(node.kubectl("get deployment web -n app -o jsonpath={.status.availableReplicas}"), "1");
}

fn jobs_run_once_for_each_version(node: &Host) {
    let mut fleeting = job("fleeting", "echo fleeting ran");
    fleeting["spec"]["ttlSecondsAfterFinished"] = 0.into();
    let first = apply(node, &[job("greet", "echo first"), fleeting.clone()]);
    first.exits(0).mentions("Job app/greet | first").mentions("fleeting ran").mentions("etcd commits take");
    assert_eq!(node.kubectl("get deployments -n app -o name"), "", "what was dropped is pruned");

    let record = "get secrets -n kube-system -l keelson.io/addon-record -o jsonpath={..resourceVersion}";
    let written = || [node.kubectl(record), node.kubectl("get job greet -n app -o yaml")];
    let before = written();
    node.keelson(APPLY).exits(0);
    assert_eq!(written(), before);

    let second = apply(node, &[job("greet", "echo second"), fleeting]);
    second.exits(0).mentions("Job app/greet | second");
    assert!(!second.stderr.contains("fleeting ran"), "{second}");
}

fn a_denied_file_is_named(node: &Host) {
    node.sh(
        "mkdir -p /opt/config && echo private >/opt/config/addon.yaml && chmod 600 /opt/config/addon.yaml",
    );
    let mut reader = job("reader", "cat /etc/config/addon.yaml");
    let pod = pod_of(&mut reader);
    pod["securityContext"] = json!({"runAsUser": 1000});
    pod["volumes"] = json!([{"name": "config", "hostPath": {"path": "/opt/config"}}]);
    pod["containers"][0]["volumeMounts"] = json!([{"name": "config", "mountPath": "/etc/config"}]);
    let parts = ["Job app/reader", "\"host\":\"node1\"", "addon.yaml': Permission denied"];
    assert_fails_soon(&apply(node, &[reader]), "addon-permission-denied", &parts);

    node.sh("chmod 644 /opt/config/addon.yaml");
    node.keelson(APPLY).exits(0).mentions("Job app/reader | private");
}

fn a_held_deletion_names_the_finalizer(node: &Host) {
    let mut held = job("held", "true");
    held["spec"]["template"]["metadata"]["finalizers"] = json!(["example.com/hold"]);
    apply(node, &[held]).exits(0);
    let outcome = apply(node, &[job("held", "echo changed")]);
    assert_fails_soon(&outcome, "addon-deletion-held", &["Job app/held", "node1", "example.com/hold"]);
    let pod = node.kubectl("get pods -n app -l name=held -o name");
    node.kubectl(&format!("patch {pod} -n app --type merge -p '{{\"metadata\":{{\"finalizers\":null}}}}'"));
}

fn the_owner_of_a_claim_stays(node: &Host) {
    let mut owner = workload("StatefulSet", "app", "owner", "true");
    owner["spec"]["replicas"] = 0.into();
    apply(node, &[owner]).exits(0);
    let uid = node.kubectl("get statefulset owner -n app -o jsonpath={.metadata.uid}");
    let owners = [json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "owner", "uid": uid})];
    node.apply(&yaml(&[json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim",
        "metadata": {"name": "data", "namespace": "app", "ownerReferences": owners},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}},
    })]));
    apply(node, &[]).exits(0).mentions("the volume claim data would go with it");
    node.kubectl("get statefulset/owner persistentvolumeclaim/data -n app");
}

#[test]
#[ignore = "long: make test-full"]
fn a_network_plugin_installs_and_a_stall_is_called_a_stall() {
    let (lab, [node]) = Lab::start(["node1:loaded"]);
    node.write("cluster.yml", cluster_file(&[(&node, EVERY_ROLE)]) + INCLUDE + "network: {plugin: none}\n");

    lab.step("a network plugin that fails is blamed, and not the DNS that waits for it");
    let plugin = network_plugin();
    write(&node, std::slice::from_ref(&plugin));
    let outcome = node.keelson("up --output json");
    assert_eq!(outcome.exits(1).json()["findings"][0]["code"], "addon-image-absent", "{outcome}");
    assert!(!outcome.stdout.contains("stalled"), "{outcome}");

    lab.step("it installs with no Ready node");
    node.load_workload();
    node.keelson("up").exits(0);

    lab.step("a crash loop");
    let crashing = workload("Deployment", "app", "crashing", "echo no database; exit 3");
    let outcome = apply(&node, &[plugin.clone(), crashing]);
    assert_finding(outcome.exits(1), "addon-crash-loop", &["app/crashing", "exited with 3", "no database"]);

    lab.step("a stall");
    let outcome = apply(&node, &[plugin, stalling("app")]);
    assert_finding(
        outcome.exits(1),
        "stalled",
        &["Deployment app/unready", "on node1: running but not ready"],
    );
    assert!(!outcome.finding("stalled").to_string().contains("disk"), "{outcome}");
    assert!(outcome.took < Duration::from_secs(60), "{outcome}");
}

/// As real ones do, it runs on the host's network and writes the node's CNI configuration.
fn network_plugin() -> Value {
    let ipam = json!({"type": "host-local", "subnet": "10.42.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]});
    let bridge = json!({"type": "bridge", "bridge": "test0", "isGateway": true, "ipam": ipam});
    let config = json!({"cniVersion": "1.0.0", "name": "test", "plugins": [bridge]});
    let script = format!("echo '{config}' >/cni/10-test.conflist; sleep 1000000");
    let mut plugin = workload("DaemonSet", "app", "network", &script);
    let pod = pod_of(&mut plugin);
    pod["hostNetwork"] = true.into();
    pod["tolerations"] = json!([{"operator": "Exists"}]);
    pod["volumes"] =
        json!([{"name": "cni", "hostPath": {"path": "/etc/cni/net.d", "type": "DirectoryOrCreate"}}]);
    pod["containers"][0]["volumeMounts"] = json!([{"name": "cni", "mountPath": "/cni"}]);
    plugin
}
