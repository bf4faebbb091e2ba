//! Each fault draws one finding, on its own line.

use crate::{FULL, ONE_NODE, codes, only, read, with};

#[test]
fn what_would_give_another_cluster_is_refused() {
    for (rest, code) in [
        ("services: {kube-api: {pod_security_policy: true}}", "config-pod-security-policy"),
        (
            "services: {kube-api: {extra_args: {enable-admission-plugins: 'A,PodSecurityPolicy'}}}",
            "config-pod-security-policy",
        ),
        (
            "cloud_provider: {name: aws, awsCloudProvider: {global: {zone: a}}}",
            "config-in-tree-cloud-provider",
        ),
        ("services: {kubelet: {extra_args: {cloud-provider: gce}}}", "config-in-tree-cloud-provider"),
        ("services: {etcd: {external_urls: ['https://etcd.test:2379']}}", "config-external-etcd"),
        (
            "  - {address: w.test, user: a, role: [worker], labels: {kubernetes.io/os: windows}}",
            "config-windows",
        ),
        (
            "  - {address: w.test, user: a, role: [worker], docker_socket: 'npipe:////./pipe/docker_engine'}",
            "config-windows",
        ),
        ("network: {plugin: aci}", "config-network-plugin"),
        ("services: {kube-controller: {cluster_cidr: '10.42.0.0/16,fd00::/56'}}", "config-ipv6"),
        ("services: {kube-controller: {extra_args: {pod-eviction-timeout: 1m}}}", "config-removed-flag"),
        ("services: {kube-api: {extra_args: {runtime-config: batch/v2alpha1=true}}}", "config-removed-flag"),
        (
            "services: {scheduler: {extra_args: {feature-gates: 'A=true,TTLAfterFinished=true'}}}",
            "config-removed-flag",
        ),
    ] {
        assert!(only(with(rest), code, 3).is_error());
    }
}

#[test]
fn what_is_replaced_only_warns() {
    for (rest, code) in [
        ("network: {plugin: calico}", "config-network-replaced"),
        ("network: {plugin: weave}", "config-network-replaced"),
        ("ingress: {provider: nginx, options: {a: b}}", "config-key-ignored"),
        ("dns: {provider: kube-dns}", "config-key-ignored"),
        ("network: {options: {flannel_iface: eth1}}", "config-key-ignored"),
        ("services: {kube-api: {secrets_encryption_config: {enabled: false}}}", "config-key-ignored"),
        (
            "services: {kube-controller: {extra_args: {cluster-signing-key-file: /etc/kubernetes/ssl/kube-ca-key.pem}}}",
            "config-key-ignored",
        ),
    ] {
        assert!(!only(with(rest), code, 3).is_error());
    }
    assert_eq!(
        read(with("ingress: {provider: none}\nmonitoring: {provider: none, replicas: 1}")).findings,
        []
    );
}

#[test]
fn ranges_are_checked_against_each_other() {
    let second = "  - {address: 192.0.2.2, user: admin, role: [worker]}";
    let small = with(&format!("{second}\nservices:\n  kube-controller:\n    cluster_cidr: 10.42.0.0/24"));
    assert!(only(&small, "config-pod-range-too-small", 6).remedy.contains("/23"));
    assert_eq!(read(small + "    extra_args: {node-cidr-mask-size: 25}\n").findings, []);
    only(with("services: {kubelet: {cluster_dns_server: 10.96.0.10}}"), "config-dns-address", 3);
    only(with("services: {kubelet: {cluster_dns_server: 10.43.0.1}}"), "config-dns-address", 3);
    only(with("services: {kube-controller: {cluster_cidr: 10.40.0.0/14}}"), "config-ranges-overlap", 3);
    only(with("services: {kube-controller: {cluster_cidr: 192.0.0.0/16}}"), "config-node-in-range", 2);
    only(with("services: {kubeproxy: {extra_args: {cluster-cidr: 10.244.0.0/16}}}"), "config-conflict", 3);
    assert_eq!(read(with("services: {kubeproxy: {extra_args: {cluster-cidr: 10.42.0.0/16}}}")).findings, []);
    let differ = "services:\n  kube-api: {service_cluster_ip_range: 10.1.0.0/16}\n  kube-controller: {service_cluster_ip_range: 10.2.0.0/16}";
    assert!(only(with(differ), "config-service-ranges-differ", 5).evidence.contains("line 4"));
}

#[test]
fn nodes_are_checked_against_each_other() {
    for (node, code, line) in [
        ("address: 192.0.2.1, role: [worker]", "config-duplicate-node", 3),
        ("address: b.test, internal_address: 192.0.2.1, role: [worker]", "config-duplicate-node", 3),
        ("address: b.test, hostname_override: 192.0.2.1, role: [worker]", "config-duplicate-node", 3),
        ("address: 127.0.0.1, role: [worker]", "config-loopback-address", 3),
        ("address: b.test", "config-missing-role", 3),
        ("address: b.test, role: [etcd]", "config-even-etcd", 1),
        ("role: [worker]", "config-missing-key", 3),
    ] {
        only(with(&format!("  - {{user: admin, {node}}}")), code, line);
    }
    only(ONE_NODE.replace("etcd, ", ""), "config-missing-role", 1);
    only(ONE_NODE.replace(", worker", ""), "config-no-worker", 1);
    only("cluster_name: lab\n", "config-missing-key", 1);
    let misspelt = only(ONE_NODE.replace("controlplane", "control-plane"), "config-invalid-value", 2);
    assert!(misspelt.remedy.contains("`controlplane`"));
}

#[test]
fn placeholders_are_not_addresses() {
    let file = |address: &str| ONE_NODE.replace("192.0.2.1", &format!("'{address}'"));
    for address in [
        "<IP address>",
        "x.x.x.x",
        "10.0.xx.1",
        "${master_ip}",
        "$NODE",
        "%first_host%",
        "NODE1_IP",
        "IP_ADDRESS_1",
        "0.0.0.0",
    ] {
        only(file(address), "config-placeholder", 2);
    }
    for address in ["192.0.2.300", "192.0.2.1:22", "admin@192.0.2.1", "a b"] {
        only(file(address), "config-invalid-value", 2);
    }
    for address in ["ip-10-0-0-1", "ip-10-0-0-1.ec2.internal", "Node1", "x.example.test."] {
        assert_eq!(read(file(address)).findings, [], "{address}");
    }
}

#[test]
fn a_placeholder_is_not_a_keys_path() {
    only(with("ssh_key_path: <your key>"), "config-placeholder", 3);
    assert_eq!(read(with("ssh_key_path: <your key>\nssh_agent_auth: true")).findings, []);
}

#[test]
fn text_that_could_escape_its_place_is_refused() {
    for rest in [
        "cluster_name: ../other",
        "cluster_name: \"a\\nb\"",
        "prefix_path: '/opt:/etc'",
        "prefix_path: /opt/../etc",
        "network: {options: {canal_iface: 'eth0\" accept'}}",
        "dns: {upstreamnameservers: ['192.0.2.53 }']}",
        "dns: {stubdomains: {'a {': [192.0.2.53]}}",
        "services: {kubelet: {cluster_domain: 'a{b'}}",
        "services: {kubelet: {extra_args: {'v=1 --other': x}}}",
        "  - {address: b.test, user: a, role: [worker], hostname_override: 'b,c=d'}",
        "  - {address: b.test, user: a, role: [worker], labels: {a: 'b,c=d'}}",
        "  - {address: b.test, user: a, role: [worker], taints: [{key: 'a:b', effect: NoSchedule}]}",
    ] {
        only(with(rest), "config-invalid-value", 3);
    }
}

#[test]
fn an_unknown_key_suggests_the_nearest() {
    for (rest, meant) in [
        ("services: {kube_api: {always_pull_images: true}}", "kube-api"),
        ("services: {kube-proxy: {}}", "kubeproxy"),
        ("services: {kube-controller-manager: {}}", "kube-controller"),
        ("services: {etcd: {backup_config: {s3_backup_config: {}}}}", "s3backupconfig"),
        ("dns: {upstreamNameservers: []}", "upstreamnameservers"),
        ("kubernetes_verison: 1.34", "kubernetes_version"),
    ] {
        assert_eq!(only(with(rest), "config-unknown-key", 3).remedy, format!("Did you mean `{meant}`?"));
    }
    assert!(!only(with("colour: blue"), "config-unknown-key", 3).remedy.contains("mean"));
}

#[test]
fn a_duplicate_key_gives_both_lines() {
    let finding = only(with("services:\n  etcd: {creation: 2h}\nservices: {}"), "config-duplicate-key", 5);
    assert!(finding.message.contains("lines 3 and 5"), "{finding}");
}

#[test]
fn one_pass_finds_everything_and_still_lists_the_nodes() {
    let reading = read(with(
        "  - {address: 192.0.2.2, user: admin, role: [etcd], port: many}\n\
         kubernetes_version: v1.20.6-rancher1-1\nclustername: a\ndns: {}\ndns: {}\n\
         services: {etcd: {creation: 6, backup_config: {cron: often}}}",
    ));
    assert_eq!(
        codes(&reading.findings),
        [
            ("config-even-etcd", 1),
            ("config-invalid-value", 3),
            ("config-version-unavailable", 4),
            ("config-unknown-key", 5),
            ("config-duplicate-key", 7),
            ("config-invalid-value", 8),
            ("config-invalid-value", 8),
        ]
    );
    assert_eq!(reading.nodes.len(), 2);
}

/// Whichever line is indented wrongly, loses a space or is doubled, no secret is quoted.
#[test]
fn no_slip_of_the_hand_shows_a_secret() {
    let slips: [fn(&str) -> String; 8] = [
        |line| format!("  {line}"),
        |line| format!("\t{line}"),
        |line| line.trim_start().into(),
        |line| line.replacen("  ", "", 1),
        |line| line.replacen(": ", ":", 1),
        |line| format!("  {}", line.replacen(": ", ":", 1)),
        |line| line.replacen(": ", ": “", 1),
        |line| format!("{line}\n{line}"),
    ];
    let lines: Vec<_> = FULL.lines().collect();
    for (index, slip) in (0..lines.len()).flat_map(|index| slips.map(|slip| (index, slip))) {
        let file = [lines[..index].join("\n"), slip(lines[index]), lines[index + 1..].join("\n")].join("\n");
        let reading = read(file);
        let shown = format!("{:?} {:?}", reading.findings, reading.nodes);
        assert!(!shown.contains("hush"), "line {}: {shown}", index + 1);
    }
    let key = only(
        with("services: {etcd: {backup_config: {recipients: [AGE-SECRET-KEY-1HUSH]}}}"),
        "config-invalid-value",
        3,
    );
    assert!(!key.to_string().contains("HUSH"));
}
