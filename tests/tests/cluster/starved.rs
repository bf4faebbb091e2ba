//! `up` on a cluster that something holds back.

use std::time::Duration;

use keelson_tests::{EVERY_ROLE, Lab, cluster_file, eventually};

const DEAD_WEBHOOK: &str = "{apiVersion: admissionregistration.k8s.io/v1, kind: ValidatingWebhookConfiguration, \
    metadata: {name: dead}, webhooks: [{name: dead.example.com, admissionReviewVersions: [v1], sideEffects: None, \
    failurePolicy: Fail, timeoutSeconds: 2, clientConfig: {service: {namespace: default, name: gone}}, \
    rules: [{apiGroups: ['', apps, rbac.authorization.k8s.io], apiVersions: ['*'], operations: ['*'], \
    resources: ['*']}]}]}";

#[test]
fn up_finishes_in_one_run_on_a_cluster_that_is_held_back() {
    let (lab, [node]) = Lab::start(["node1:loaded"]);
    node.up(&cluster_file(&[(&node, EVERY_ROLE)]));

    lab.step("with the API down at first, a dead webhook meets no write");
    node.apply(DEAD_WEBHOOK);
    node.sh("docker stop -t 0 keelson-kube-apiserver");
    node.keelson("up").exits(0);
    node.try_kubectl("label node node1 written=yes").exits(1).mentions("failed calling webhook");
    node.kubectl("delete validatingwebhookconfiguration dead");

    lab.step("an API server that gets no processor time is named, and waited for past its deadline");
    node.sh("docker pause keelson-agent");
    // It gets just enough for Docker to start it, and then a thousandth of a processor.
    node.sh("docker stop -t 0 keelson-kube-apiserver
        docker update --cpu-period 1000000 --cpu-quota 50000 keelson-kube-apiserver
        docker start keelson-kube-apiserver
        docker update --cpu-quota 1000 keelson-kube-apiserver");
    let mut run = node.spawn_keelson("", "up --output json");
    let told = |text: &str| eventually(text, 240, || run.output().find(text).ok_or_else(|| run.output()));
    told("still waiting for kube-apiserver: it waits for a processor");

    lab.step("a frozen agent is a stall all the same, which is not reported once it is over");
    told("start agent: failed: stalled");
    node.sh("docker unpause keelson-agent");
    std::thread::sleep(Duration::from_secs(8));
    assert!(!run.has_ended(), "{}", run.output());
    node.sh("docker update --cpu-quota -1 keelson-kube-apiserver");
    let outcome = run.finish();
    assert!(!outcome.exits(0).stdout.contains("stalled"), "{outcome}");
    outcome.mentions("start agent: done after all");
}
