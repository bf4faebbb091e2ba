//! `up` on a cluster that something holds back.

use keelson_tests::{EVERY_ROLE, Lab, cluster_file};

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
}
