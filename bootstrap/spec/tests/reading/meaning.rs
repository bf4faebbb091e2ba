//! What valid files mean.

use std::time::Duration;

use keelson_core::Secret;
use keelson_spec::*;
use serde_json::json;

use crate::{FULL, ONE_NODE, WIZARD, cluster, only, read, with};

fn hours(count: u64) -> Duration {
    Duration::from_secs(count * 3600)
}

#[test]
fn a_bare_file_gets_the_safe_defaults() {
    assert_eq!(read(ONE_NODE).findings, []);
    let cluster = cluster(ONE_NODE);
    let backup = cluster.backup.unwrap();
    assert_eq!((backup.every, backup.retention.within), (hours(1), Some(hours(72))));
    assert!(backup.record_changes && backup.encrypt);
    assert!(cluster.api_server.audit.is_some() && cluster.api_server.rbac);
    assert!(cluster.network.built_in.unwrap().enforce_policy);
    assert_eq!(cluster.dns.address.to_string(), "10.43.0.10");
    assert_eq!((cluster.name.as_str(), cluster.kubernetes_version), ("local", None));
}

#[test]
fn the_wizards_file_warns_of_its_images_alone() {
    let line = WIZARD.lines().position(|line| line == "system_images:").unwrap() + 1;
    let warning = only(WIZARD, "config-system-images-ignored", line);
    assert!(warning.message.contains("1.34.3"), "{warning}");
    let nodes = serde_json::to_value(read(WIZARD).nodes).unwrap();
    assert_eq!(
        nodes,
        json!([
            {"name": "first-node", "address": "192.0.2.11", "roles": ["controlplane", "etcd"]},
            {"name": "192.0.2.12", "address": "192.0.2.12", "roles": ["worker"]},
        ])
    );
    assert!(cluster(WIZARD).system_images.is_empty());
}

#[test]
fn nodes_and_logins_are_read() {
    assert_eq!(read(FULL).findings, []);
    let cluster = cluster(FULL);
    let [one, two] = &cluster.nodes[..] else { panic!() };
    assert_eq!((one.name.as_str(), one.internal_address.as_deref()), ("one", Some("192.0.2.1")));
    assert_eq!((one.login.port, one.docker_socket.as_str()), (2222, "/run/user/docker.sock"));
    assert_eq!(one.login.key, Some(Credential::Path("~/.ssh/cluster".into())));
    assert_eq!(one.login.certificate, Some(Credential::Path("~/.ssh/cluster-cert.pub".into())));
    assert_eq!(json!(one.labels), json!({"example.test/rack": "7", "bare": ""}));
    assert_eq!(
        one.taints,
        [Taint { key: "dedicated".into(), value: "db".into(), effect: "NoSchedule".into() }]
    );
    assert!(
        matches!(&two.login.key, Some(Credential::Inline(key)) if key.expose().contains("\nhush-node\n"))
    );
    assert_eq!(two.login.certificate, None, "the top-level certificate is for another key");
    let bastion = cluster.bastion.as_ref().unwrap();
    assert_eq!((bastion.address.as_str(), bastion.login.port), ("gate.example.test", 2200));
    assert_eq!(cluster.lines.of("nodes.1.address"), Some(29));
    assert_eq!(cluster.lines.of("services.etcd.extra_args.quota-backend-bytes"), Some(39));
    assert!(
        !format!("{:?}", (&cluster.nodes, bastion, &cluster.backup, &cluster.registries)).contains("hush")
    );
}

#[test]
fn services_and_networks_are_read() {
    let cluster = cluster(FULL);
    assert_eq!(cluster.kubernetes_version.map(|it| it.to_string()).as_deref(), Some("1.34.3"));
    assert_eq!(cluster.data_dir(), "/opt/k8s/var/lib/keelson");
    assert_eq!((cluster.network.node_prefix, cluster.network.node_ports), (23, (20_000, 22_767)));
    assert_eq!(
        cluster.network.built_in,
        Some(PodNetwork {
            backend: Backend::Vxlan { port: 4789, vni: 1 },
            interface: Some("eth1".into()),
            mtu: Some(1300),
            enforce_policy: false,
        })
    );
    assert_eq!(cluster.dns.address.to_string(), "10.96.0.10");
    assert_eq!(
        cluster.dns.tolerations,
        [json!({"key": "dedicated", "operator": "Exists", "tolerationSeconds": 30})]
    );
    let api = cluster.api_server;
    assert_eq!(api.sans, ["api.example.test", "192.0.2.100"]);
    assert_eq!(api.extras.repeated_args["api-audiences"], ["first", "second"]);
    assert_eq!(api.event_rate_limit.unwrap()["limits"][0]["qps"], 5000);
    let policy = api.audit.unwrap().policy.unwrap();
    assert_eq!(
        (&policy["kind"], &policy["rules"][0]["resources"][0]["group"]),
        (&json!("Policy"), &json!(""))
    );
    assert!(api.custom_encryption.unwrap().expose().contains(r#"{"identity":{}}"#));
    assert_eq!(api.webhook.unwrap().cache_timeout, Duration::from_secs(30));
    assert_eq!(cluster.registries[0].url, "registry.example.test:5000/mirror");
    assert_eq!(cluster.upgrade.workers, Unavailable::Percent(25));
    let s3 = cluster.backup.unwrap().s3.unwrap();
    assert_eq!(
        (s3.folder.as_str(), s3.endpoint.as_deref()),
        ("prod/etcd", Some("https://s3.example.test:9000"))
    );
    assert_eq!(s3.keys, Some((Secret::new("hush-access"), Secret::new("hush-secret"))));
    assert_eq!(s3.server_side_encryption.as_deref(), Some("aws:kms"));
    assert_eq!(s3.retention, Retention { daily: Some(14), ..Retention::default() });
}

#[test]
fn both_generations_of_snapshot_keys_keep_what_rke_kept() {
    let backup = |etcd: &str| cluster(with(&format!("services: {{etcd: {{{etcd}}}}}"))).backup;
    for (etcd, every, kept) in [
        ("snapshot: yes, creation: 6h0s, retention: 3d", 6, 72),
        ("creation: 6h, retention: 24h, backup_config: {interval_hours: 2, retention: 5}", 2, 10),
        ("backup_config: {retention: 10}", 1, 120),
        ("backup_config: {interval_hours: 24}", 24, 144),
        ("snapshot: false, backup_config: {enabled: true, interval_hours: 12, retention: 6}", 12, 72),
    ] {
        let backup = backup(etcd).unwrap();
        assert_eq!((backup.every, backup.retention.within), (hours(every), Some(hours(kept))), "{etcd}");
    }
    assert_eq!(backup("backup_config: {cron: '0 3 * * *', retention: 4}").unwrap().retention.last, Some(4));
    assert_eq!(backup("snapshot: false"), None);
    assert_eq!(backup("backup_config: {enabled: false}"), None);
}

#[test]
fn a_version_must_be_at_hand_or_else_known() {
    let file = with("kubernetes_version: v1.20.6-rancher1-1");
    assert!(only(&file, "config-version-unavailable", 3).remedy.contains("1.34.3"));
    assert_eq!(
        keelson_spec::read(file.as_bytes(), &[]).findings[0].message,
        "this keelson does not know Kubernetes 1.20.6"
    );
    assert_eq!(keelson_spec::read(with("kubernetes_version: 1.37.99").as_bytes(), &[]).findings, []);
    let unjudged = keelson_spec::read_leniently(file.as_bytes()).cluster.unwrap();
    assert_eq!(unjudged.kubernetes_version.map(|it| it.to_string()).as_deref(), Some("1.20.6"));
    assert_eq!(
        cluster(with("kubernetes_version: 1.34")).kubernetes_version.map(|it| it.to_string()).as_deref(),
        Some("1.34")
    );
    only(with("kubernetes_version: 1.3"), "config-version-unavailable", 3);
}

#[test]
fn a_flag_is_judged_by_the_version_that_runs() {
    let file = with("services: {kubelet: {extra_args: {register-schedulable: true}}}");
    only(&file, "config-removed-flag", 3);
    assert_eq!(keelson_spec::read(file.as_bytes(), &["1.33.4".parse().unwrap()]).findings, []);
    assert_eq!(keelson_spec::read_for_hosts(file.as_bytes()).findings, []);
    let file = with("services: {kubelet: {extra_args: {pod-infra-container-image: a}}}");
    let removed = |version: &str| keelson_spec::removed_in(file.as_bytes(), version.parse().unwrap()).len();
    assert_eq!([removed("1.34.3"), removed("1.35.0")], [0, 1]);
}

#[test]
fn a_user_may_be_missing_only_for_this_host() {
    cluster("nodes: [{address: 192.0.2.1, role: [controlplane, etcd, worker]}]");
    cluster(with("  - {address: localhost, internal_address: 192.0.2.2, role: [worker]}"));
    only(with("  - {address: 192.0.2.2, role: [worker]}"), "config-missing-key", 3);
}

#[test]
fn only_images_that_are_not_rkes_replace_the_bundles() {
    for image in [
        "mirror.test/rancher/pause:3.1",
        "mirror.test/x/mirrored-pause:3.7",
        "gcr.io/google_containers/pause-amd64:3.0",
    ] {
        only(
            with(&format!("system_images: {{pod_infra_container: {image}}}")),
            "config-system-images-ignored",
            3,
        );
    }
    let images =
        cluster(with("system_images: {kube_proxy: a.test/proxy:1, coredns: coredns/coredns:1.12.1}"))
            .system_images;
    assert_eq!(json!(images), json!({"kube-proxy": "a.test/proxy:1", "coredns": "coredns/coredns:1.12.1"}));
}

#[test]
fn a_file_that_a_flag_names_in_rkes_directory_is_mounted() {
    let binds = |more: &str| {
        let api = format!("{{extra_args: {{oidc-ca-file: /etc/kubernetes/ssl/oidc.pem}}, {more}}}");
        cluster(with(&format!("prefix_path: /opt/rke\nservices: {{kube-api: {api}}}")))
            .api_server
            .extras
            .binds
    };
    assert_eq!(binds(""), ["/opt/rke/etc/kubernetes:/etc/kubernetes"]);
    assert_eq!(binds("extra_binds: ['/srv:/etc/kubernetes/ssl']"), ["/srv:/etc/kubernetes/ssl"]);
}

#[test]
fn the_kubelet_keeps_only_mounts_that_move_nothing() {
    let file = with("services:\n  kubelet:\n    extra_binds:\n      - /mnt/:/mnt:rshared\n      - /a:/b");
    only(&file, "config-key-ignored", 7);
    assert_eq!(cluster(&file).kubelet.extras.binds, ["/mnt/:/mnt:rshared"]);
    assert_eq!(read(migrate(file.as_bytes(), &[]).unwrap().text.expose()).findings, []);
}

#[test]
fn a_mount_may_be_a_path_alone() {
    assert_eq!(read(with("services: {kubelet: {extra_binds: [/srv/drivers]}}")).findings, []);
    let file = with("services: {scheduler: {extra_binds: [/srv/policy, '/a:/b']}}");
    only(&file, "config-key-ignored", 3);
    assert_eq!(cluster(&file).scheduler.binds, ["/a:/b"]);
    only(with("services: {kubelet: {extra_binds: [drivers]}}"), "config-invalid-value", 3);
}

#[test]
fn etcds_data_stays_where_a_restore_looks_for_it() {
    for setting in [
        "extra_args: {data-dir: /fast/data}",
        "extra_args: {wal-dir: /fast/wal}",
        "extra_binds: ['/fast:/var/lib/rancher/etcd/wal']",
        "extra_binds: ['/fast:/var/lib/etcd']",
    ] {
        let file = with(&format!("services: {{etcd: {{{setting}}}}}"));
        let finding = only(&file, "config-protection-lost", 3);
        assert!(finding.is_error() && finding.evidence.contains("`prefix_path`"), "{finding}");
        assert_eq!(read_leniently(file.as_bytes()).cluster, Some(cluster(ONE_NODE)));
        assert_eq!(read(migrate(file.as_bytes(), &[]).unwrap().text.expose()).findings, []);
    }
}

#[test]
fn the_kubelets_flag_alone_asks_for_an_external_cloud_provider() {
    let file = with("services: {kubelet: {extra_args: {cloud-provider: external}}}");
    assert!(cluster(file).external_cloud_provider);
    assert!(!cluster(ONE_NODE).external_cloud_provider);
}

#[test]
fn the_schema_has_the_keys_and_their_texts() {
    let schema = schema();
    let node = &schema["properties"]["nodes"]["items"];
    assert_eq!(node["required"], json!(["address", "role"]));
    assert_eq!(node["properties"]["port"]["maximum"], 65_535);
    assert_eq!(node["additionalProperties"], false);
    assert!(schema["properties"]["monitoring"]["description"].as_str().unwrap().starts_with("Ignored. "));
}

#[test]
fn the_manuals_examples_draw_no_finding() {
    let page = include_str!("../../../../docs/reference/cluster-file.md");
    let examples: Vec<_> =
        page.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next()).collect();
    assert!(!examples.is_empty());
    for example in examples {
        assert_eq!(read(example).findings, []);
    }
}
