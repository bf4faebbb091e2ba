//! Files as people save them give the same cluster as a clean one, or a message that names the cause.

use crate::{FULL, ONE_NODE, WIZARD, cluster, codes, only, read, with};

#[test]
fn encodings_and_line_ends_do_not_matter() {
    let file = format!("{FULL}# café\n");
    let crlf = file.replace('\n', "\r\n");
    let marked = format!("\u{feff}{crlf}");
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    let variants = [
        ("CRLF", crlf.clone().into_bytes()),
        ("CR", file.replace('\n', "\r").into_bytes()),
        ("byte-order mark", marked.clone().into_bytes()),
        ("UTF-16LE", utf16(&marked, u16::to_le_bytes)),
        ("UTF-16BE", utf16(&marked, u16::to_be_bytes)),
        ("Latin-1 in a comment", file.chars().map(|c| c as u8).collect()),
        ("no final newline", FULL.trim_end().into()),
        ("document markers", format!("{}...\n---\n", FULL.replacen('#', "--- #", 1)).into_bytes()),
    ];
    let clean = cluster(FULL);
    for (name, bytes) in variants {
        let reading = read(bytes);
        assert_eq!(reading.findings, [], "{name}");
        let cluster = reading.cluster.unwrap();
        assert_eq!(cluster, clean, "{name}");
        assert_eq!(cluster.lines.0, clean.lines.0, "{name}");
    }
}

#[test]
fn the_wizards_empty_values_are_unset() {
    let clean = "
nodes:
  - {address: 192.0.2.11, port: 22, hostname_override: first-node, user: admin, role: [etcd, controlplane]}
  - {address: 192.0.2.12, port: 22, user: admin, role: [worker]}
services:
  kube-api: {service_cluster_ip_range: 10.100.0.0/16}
  kube-controller: {cluster_cidr: 10.200.0.0/16}
  kubelet: {cluster_domain: wizard.test}
";
    assert_eq!(cluster(WIZARD), cluster(clean));
}

#[test]
fn spellings_of_one_value_agree() {
    for (one, other) in [
        ("addon_job_timeout: '30'", "addon_job_timeout: 30"),
        ("cluster_name: 007", "cluster_name: '007'"),
        ("cluster_name:\tlab \t", "cluster_name: lab\n\t\n\t# a comment"),
        ("ssh_agent_auth: Yes", "ssh_agent_auth: 'true'"),
        ("network: {plugin: Flannel}", "network: {plugin: flannel}"),
        ("addons_include: a.yaml", "addons_include: [a.yaml, '', null]"),
        ("services: {etcd: {retention: 2d}}", "services: {etcd: {retention: 48h0m0s}}"),
        (
            "services: {kubelet: {extra_args: {--v: 4, a: false}}}",
            "services: {kubelet: {extra_args: {v: '4', a: 'false'}}}",
        ),
        ("authentication:\n  sans: [\n    a.test,\n  ]", "authentication: {sans: [a.test]}"),
        ("addons: \"a\nb\"", "addons: a b"),
    ] {
        assert_eq!(cluster(with(one)), cluster(with(other)), "{one}");
    }
    for roles in
        ["[Worker, ETCD, ControlPlane]", "'controlplane,etcd,worker'", "[controlplane etcd worker, etcd]"]
    {
        assert_eq!(
            cluster(ONE_NODE.replace("[controlplane, etcd, worker]", roles)),
            cluster(ONE_NODE),
            "{roles}"
        );
    }
}

#[test]
fn anchors_and_merge_keys_are_written_out() {
    let anchored = "
x-login: &login {user: admin, port: 2222}
x-all: &all {role: [controlplane, etcd, worker], port: 1}
nodes:
  - {<<: [*login, *all], address: 192.0.2.1}
  - {role: [worker], <<: *all, <<: *login, address: 192.0.2.2}
";
    let plain = "
nodes:
  - {address: 192.0.2.1, user: admin, port: 2222, role: [controlplane, etcd, worker]}
  - {address: 192.0.2.2, user: admin, port: 1, role: [worker]}
";
    assert_eq!(read(anchored).findings, []);
    assert_eq!(cluster(anchored), cluster(plain));
}

#[test]
fn typographic_quotes_are_named_on_each_line() {
    let file = "nodes:\n  - address: 192.0.2.1\n    port: “22”\n    internal_address: “”\n    role: [‘etcd’, ‘worker’]\n";
    let reading = read(file);
    assert_eq!(codes(&reading.findings), [3, 4, 5].map(|line| ("config-typographic-quotes", line)));
    assert_eq!(reading.nodes[0].address, "192.0.2.1");
    cluster(with("addons: |\n  # “quoted” in a manifest\n  kind: Namespace"));
}

#[test]
fn damage_from_pasting_is_named() {
    for (file, code, line) in [
        ("nodes:\n\t- address: 192.0.2.1\n", "config-tab", 2),
        ("nodes:\n  - address: 192.0.2.1\n\tuser: admin\n", "config-tab", 3),
        (
            "nodes:\n- address: 192.0.2.1\nuser: admin\nrole: [etcd]\n- address: 192.0.2.2\n",
            "config-indentation",
            5,
        ),
        ("nodes:\n  - address: 192.0.2.1\n   user: admin\n", "config-indentation", 3),
        ("nodes:\n  - address: 192.0.2.1\n      user: admin\n", "config-indentation", 3),
        ("nodes:\n  - address: 192.0.2.1\n    user:admin\n    role: [etcd]\n", "config-syntax", 3),
        ("nodes:\n  - address: 192.0.2.1\n    user：admin\n    role: [etcd]\n", "config-pasted-character", 3),
        ("nodes:\n  - address: %first_host%\n", "config-placeholder", 2),
        ("nodes:\n{% for host in hosts %}\n  - address: {{ host }}\n", "config-placeholder", 2),
        (
            "nodes:\n  - address: {{ host }}\n    role: [controlplane, etcd, worker]\n",
            "config-placeholder",
            2,
        ),
    ] {
        only(file, code, line);
    }
    assert!(only(format!("```yaml\n{ONE_NODE}```\n"), "config-syntax", 1).message.contains("Markdown"));
    only(ONE_NODE.replace("admin", "ａｄｍｉｎ"), "config-invalid-value", 2);
    let spaces = read("nodes:\n\u{a0}\u{a0}- address: 192.0.2.1\n\u{a0}\u{a0}\u{a0}\u{a0}user: admin\n");
    assert_eq!(codes(&spaces.findings)[0], ("config-pasted-character", 2));
    only([ONE_NODE.as_bytes(), b"cluster_name: caf\xe9\n"].concat(), "config-encoding", 3);
    only(b"PK\x03\x04", "config-encoding", 1);
    let unmarked_utf16: Vec<u8> = ONE_NODE.encode_utf16().flat_map(u16::to_le_bytes).collect();
    only(unmarked_utf16, "config-encoding", 1);
    let utf32: Vec<u8> =
        format!("\u{feff}{ONE_NODE}").chars().flat_map(|c| u32::from(c).to_le_bytes()).collect();
    only(utf32, "config-encoding", 1);
}

#[test]
fn lost_indentation_that_still_parses_is_named() {
    let finding = only(with("services:\nkubelet: {fail_swap_on: true}"), "config-misplaced-key", 4);
    assert!(
        finding.remedy.contains("under `services`") && finding.remedy.contains("indentation"),
        "{finding}"
    );
    let flat = read("nodes:\n- address: 192.0.2.1\nuser: admin\nrole: [etcd]\n");
    assert_eq!(
        codes(&flat.findings),
        [("config-missing-role", 2), ("config-misplaced-key", 3), ("config-misplaced-key", 4)]
    );
    only(with("addons: |-\n---\nkind: Namespace"), "config-extra-document", 5);
}

#[test]
fn the_nodes_before_a_syntax_error_are_understood() {
    let reading = read(with("services:\n  etcd: [\n"));
    assert!(reading.cluster.is_none());
    assert_eq!(reading.nodes[0].roles, ["controlplane", "etcd", "worker"]);
}

#[test]
fn other_tools_files_are_told_apart() {
    for file in [
        "",
        "# nothing\n",
        "- hosts: all\n",
        "kind: Cluster\napiVersion: v1\nnodes: []\n",
        "rancher_kubernetes_engine_config: {}",
    ] {
        only(file, "config-not-a-cluster-file", 1);
    }
}
