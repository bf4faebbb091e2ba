//! The table against the reference page, and against what the reader does with each key.

use std::rc::Rc;

use super::*;
use crate::yaml::{Item, Value, emit, parse};
use crate::{Reading, Report};

const PAGE: &str = "../../docs/reference/cluster-file-keys.md";

fn treatment(key: &Key) -> &'static str {
    match key.treatment {
        Treatment::Honoured => "honoured",
        Treatment::Added => "keelson's own",
        Treatment::Ignored => "ignored",
        Treatment::Refused => "refused",
    }
}

/// One table for each run of rows in `keys.txt`, under the name of its first key.
fn tables() -> String {
    let mut page = String::new();
    for group in include_str!("../keys.txt").split("\n\n").skip(1) {
        let first = group.split(' ').next().unwrap();
        let title = if first == "cluster_name" { "Top level".into() } else { format!("`{first}`") };
        page += &format!("\n## {title}\n\n| key | takes | treatment | effect |\n| --- | --- | --- | --- |\n");
        for line in group.lines() {
            let key = &row(line).unwrap_or_else(|| panic!("a malformed row: {line}"))[0];
            let names: Vec<_> =
                expand(line.split(' ').next().unwrap()).iter().map(|path| format!("`{path}`")).collect();
            let takes = match key.kind {
                Kind::Section | Kind::Any => String::new(),
                Kind::Sections | Kind::Objects | Kind::Roles => "list".into(),
                Kind::Block | Kind::Credential => "text".into(),
                Kind::OneOf(words) => format!("`{}`", words.replace(' ', "`, `")),
                _ => line.split(" | ").nth(1).unwrap().into(),
            };
            let text = if key.text.is_empty() { "As its section." } else { key.text };
            page += &format!("| {} | {takes} | {} | {text} |\n", names.join(", "), treatment(key));
        }
    }
    page
}

#[test]
fn the_reference_lists_every_key_as_the_code_has_it() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let expected = page.split("\n## ").next().unwrap().to_owned() + &tables();
    if std::env::var_os("KEELSON_BLESS").is_some() {
        return std::fs::write(PAGE, expected).unwrap();
    }
    assert!(page == expected, "{PAGE} differs from keys.txt: run this test with KEELSON_BLESS=1");
}

#[test]
fn every_key_is_listed_once_under_a_section() {
    for key in all() {
        assert!(std::ptr::eq(find(key.scope(), key.name()).unwrap(), key), "{}", key.path);
        assert!(
            key.scope().is_empty() || all().iter().any(|above| above.inner_scope() == key.scope()),
            "{}",
            key.path
        );
    }
}

const BASE: &str = "
nodes:
  - {address: 192.0.2.1, user: admin, role: [controlplane, etcd, worker], taints: [{key: a, effect: NoExecute}]}
bastion_host: {address: 192.0.2.2, user: admin}
private_registries: [{url: registry.test, user: a, password: b}]
authentication: {strategy: x509|webhook, webhook: {config_file: a}}
ingress: {provider: traefik}
charts: [{name: a, chart: a, version: 1.0.0}]
services:
  etcd: {backup_config: {s3backupconfig: {bucket_name: a, access_key: a, secret_key: b}}}
  kube-api: {event_rate_limit: {enabled: true}}
  containerd: {runtimes: [{name: other}], registries: [{url: docker.io}]}
";

/// Honoured keys that ask for what keelson always does.
const ALWAYS_ON: [&str; 3] = [
    "services.kube-api.secrets_encryption_config.enabled",
    "services.kubelet.generate_serving_certificate",
    "upgrade_strategy.node_drain_input.ignore_daemonsets",
];

/// A valid value that differs from the default and from [`BASE`].
fn sample(key: &Key) -> &'static str {
    match (key.name(), key.kind) {
        _ if ALWAYS_ON.contains(&key.path.as_str()) => "true",
        (_, Kind::Any | Kind::Section) => "other",
        (
            "enabled" | "snapshot" | "record_changes" | "network_policy" | "cdi" | "default_ingress_class",
            _,
        ) => "false",
        ("virtual_address", _) => "192.0.2.50",
        ("repo", _) => "https://charts.test",
        ("node_selector", _) if key.scope() == "ingress" => "{kubernetes.io/os: linux}",
        ("config", Kind::Object) => "{maxPods: 1}",
        ("config", _) => "oom_score = 1",
        ("runtime_type", _) => "io.containerd.other.v1",
        ("kubernetes_version", _) => "1.34",
        ("prefix_path" | "docker_socket" | "directory" | "path", _) => "/srv/other",
        ("service_cluster_ip_range" | "cluster_cidr" | "reversecidrs", _) => "10.9.0.0/16",
        ("cluster_dns_server" | "upstreamnameservers", _) => "10.43.0.53",
        ("stubdomains", _) => "{other: [192.0.2.53]}",
        ("service_node_port_range", _) => "1000-2000",
        ("max_unavailable_worker" | "max_unavailable_controlplane", _) => "50%",
        ("extra_binds", _) => "/a:/a",
        ("extra_env", _) => "A=b",
        ("cron", _) => "0 3 * * *",
        ("recipients", _) => "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p",
        ("custom_ca", _) => "'-----BEGIN CERTIFICATE-----'",
        ("strategy", _) => "x509",
        ("name", _) => "external",
        ("effect", _) => "NoSchedule",
        ("plugin", _) => "none",
        ("role", _) => "[controlplane, etcd]",
        (_, Kind::OneOf(words)) => words.rsplit(' ').next().unwrap(),
        (_, Kind::Flag) => "true",
        (_, Kind::Count | Kind::Integer | Kind::Port) => "1234",
        (_, Kind::Duration) => "5h",
        (_, Kind::Map | Kind::MapOfLists) => "{other: a}",
        (_, Kind::Object) => "{resources: [a]}",
        (_, Kind::Objects) => "[{key: a}]",
        _ => "other",
    }
}

fn yaml(text: &str) -> Item {
    parse(text.as_bytes(), &mut Report::default()).unwrap_or(Value::Map(Rc::default()).at(1))
}

#[test]
fn every_key_is_treated_as_the_table_says() {
    let read = |tree: &Item| -> Reading { crate::read(emit(tree).as_bytes(), &["1.34.3".parse().unwrap()]) };
    for key in all().iter().filter(|key| !matches!(key.kind, Kind::Section | Kind::Sections)) {
        let mut tree = yaml(BASE);
        if key.path.contains(".flannel_") {
            tree.edit("network.plugin", Some(yaml("flannel")));
        }
        if key.path == "services.etcd.snapshot" {
            // Beside a bucket, `false` is refused.
            tree.edit("services.etcd.backup_config", None);
        }
        if key.path == "nodes[].role" {
            // It needs a worker.
            tree.edit("ingress", None);
        }
        let before = read(&tree);
        assert_eq!(before.findings, []);
        tree.edit(&key.path.replace("[]", ".0"), Some(yaml(sample(key))));
        let after = read(&tree);
        let context = format!("{}: {:#?}", key.path, after.findings);
        match key.treatment {
            Treatment::Honoured | Treatment::Added => {
                assert!(after.cluster.is_some(), "{context}");
                assert_eq!(
                    after.cluster == before.cluster,
                    ALWAYS_ON.contains(&key.path.as_str()),
                    "{context}"
                );
            }
            Treatment::Ignored => {
                assert_eq!(after.cluster, before.cluster, "{context}");
                assert!(
                    matches!(&after.findings[..], [only] if only.code.as_str().ends_with("-ignored")),
                    "{context}"
                );
            }
            Treatment::Refused => {
                let line =
                    emit(&tree).lines().position(|line| line.contains(&format!("{}: other", key.name())));
                let is_refusal = |finding: &keelson_core::Finding| {
                    finding.is_error() && finding.line == line.map(|n| n + 1)
                };
                assert!(matches!(&after.findings[..], [only] if is_refusal(only)), "{context}");
            }
        }
    }
}
