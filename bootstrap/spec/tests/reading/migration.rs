use keelson_spec::{Migration, without_credentials};

use crate::{FULL, ONE_NODE, WIZARD, at_hand, cluster, codes, read, with};

#[track_caller]
fn migrate(file: &str) -> Migration {
    let migration = keelson_spec::migrate(file.as_bytes(), &at_hand()).unwrap();
    let again = keelson_spec::migrate(migration.text.expose().as_bytes(), &at_hand()).unwrap();
    assert_eq!((again.text.expose(), &again.changes[..]), (migration.text.expose(), &[][..]));
    migration
}

#[test]
fn the_wizards_file_shrinks_to_what_it_says() {
    let migration = migrate(WIZARD);
    let expected = "\
nodes:
  - address: 192.0.2.11
    port: 22
    role: [controlplane, etcd]
    hostname_override: First-Node
    user: admin
  - address: 192.0.2.12
    port: 22
    role: [worker]
    user: admin
services:
  kube-api:
    service_cluster_ip_range: 10.100.0.0/16
  kube-controller:
    cluster_cidr: 10.200.0.0/16
  kubelet:
    cluster_domain: wizard.test
";
    assert_eq!(migration.text.expose(), expected);
    assert_eq!(read(expected).findings, []);
    assert_eq!(cluster(expected), cluster(WIZARD));
    assert!(migration.changes.iter().any(|change| change.key.as_deref() == Some("system_images.kubernetes")));
}

#[test]
fn a_file_that_runs_keeps_its_meaning() {
    let migration = migrate(FULL);
    assert_eq!(cluster(migration.text.expose()), cluster(FULL));
    assert!(migration.text.expose().contains("addons: |-\n  ---\n  apiVersion: v1\n"));
    assert!(!format!("{migration:?}").contains("hush"));
}

#[test]
fn what_cannot_run_here_is_changed_and_said() {
    let migration = migrate(&with(
        "kubernetes_version: v1.20.6-rancher1-1
network: {plugin: calico}
ingress: {provider: nginx}
cloud_provider: {name: vsphere, vsphereCloudProvider: {global: {password: hush}}}
services:
  kube_api: {always_pull_images: true}
  kube-api:
    pod_security_policy: true
    extra_args: {insecure-port: 0, feature-gates: 'RemoveSelfLink=false,Other=true'}",
    ));
    let expected = with(
        "cloud_provider: {name: external}
services: {kube-api: {pod_security_configuration: restricted, extra_args: {feature-gates: Other=true}}}",
    );
    assert_eq!(read(migration.text.expose()).findings, []);
    assert_eq!(cluster(migration.text.expose()), cluster(expected));
    let lines: Vec<_> = migration.changes.iter().map(|change| change.line.unwrap()).collect();
    assert_eq!(lines, [3, 4, 5, 6, 8, 10, 10, 11, 11]);
    assert!(migration.changes[4].message.contains("`kube-api`"));
}

#[test]
fn a_key_that_is_gone_comes_with_no_advice_to_remove_it() {
    let migration = migrate(&with("colour: blue"));
    assert_eq!(migration.changes[0].message, "Removed: it is not a key, and had no effect in RKE.");
}

#[test]
fn what_only_the_author_can_decide_is_left_to_them() {
    for (rest, code) in [
        ("services: {etcd: {external_urls: ['https://etcd.test']}}", "config-external-etcd"),
        ("  - {address: x.x.x.x, user: admin, role: [worker]}", "config-placeholder"),
        ("nodes: [{address: b.test, role: [controlplane, etcd]}]", "config-duplicate-key"),
    ] {
        let file = with(rest) + "kubernetes_version: 1.20.6\n";
        assert_eq!(codes(&keelson_spec::migrate(file.as_bytes(), &at_hand()).unwrap_err()), [(code, 3)]);
    }
}

#[test]
fn the_file_for_the_state_has_no_credentials_and_still_reads() {
    let copies = "# password: hush-comment\nx-key: hush-anchor\nsecretkey: hush-typo\n";
    let stored = without_credentials(format!("{FULL}{copies}").as_bytes()).unwrap();
    // A restore onto new hosts needs these four, and the state holds the cluster's own keys anyway.
    let kept = ["hush-env", "hush-aes", "hush-webhook", "hush-addon"];
    assert_eq!(stored.matches("hush").count(), kept.len(), "{stored}");
    assert!(kept.iter().all(|secret| stored.contains(secret)));
    let (stored, original) = (cluster(stored), cluster(FULL));
    assert_eq!((&stored.nodes[0], &stored.api_server), (&original.nodes[0], &original.api_server));
    assert_eq!(stored.addons.include, ["https://addons.example.test/app.yaml"]);
    assert_eq!(stored.backup.unwrap().s3.unwrap().bucket, "backups");

    let ignored = with(
        "cloud_provider: {name: external, customCloudProvider: hush}\nnetwork: {weave_network_provider: {password: hush}}",
    );
    assert!(!without_credentials(ignored.as_bytes()).unwrap().contains("hush"));
    assert_eq!(without_credentials(ONE_NODE.replace("etcd", "e").as_bytes()), None);
}
