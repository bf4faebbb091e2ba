//! Protection that a file asks for is given, or the file is refused.

use keelson_spec::{migrate, read_leniently};

use crate::{ONE_NODE, at_hand, cluster, only, read, with};

const LOST: &str = "config-protection-lost";
const RECIPIENT: &str = "age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p";
const SECOND_NODE: &str = "  - {address: 192.0.2.2, user: admin, role: [worker]}";

/// Asserts that the file is refused and migrates to what `meant` says. Gives the migration's notes.
#[track_caller]
fn refused(rest: &str, meant: &str) -> String {
    let file = with(rest);
    let reading = read(&file);
    let is_lost = reading.findings.iter().any(|finding| finding.code.as_str() == LOST && finding.is_error());
    assert!(is_lost && reading.cluster.is_none(), "{rest}\n{:#?}", reading.findings);
    assert_eq!(reading.nodes[0].address, "192.0.2.1");
    let migration =
        migrate(file.as_bytes(), &at_hand()).unwrap_or_else(|errors| panic!("{rest}\n{errors:#?}"));
    assert_eq!(cluster(migration.text.expose()), cluster(with(meant)), "{rest}");
    migration.changes.into_iter().map(|change| change.message).collect()
}

#[track_caller]
fn mended(rest: &str, meant: &str) {
    let notes = refused(rest, meant);
    assert!(!notes.contains("Given up"), "{rest}\n{notes}");
}

#[track_caller]
fn given_up(rest: &str, left: &str) {
    let notes = refused(rest, left);
    assert!(notes.contains("Given up"), "{rest}\n{notes}");
}

fn etcd(keys: &str) -> String {
    format!("services: {{etcd: {{{keys}}}}}")
}

fn api(keys: &str) -> String {
    format!("services: {{kube-api: {{{keys}}}}}")
}

#[test]
fn a_slip_around_the_bucket_is_refused_and_mended() {
    let meant = etcd("backup_config: {s3backupconfig: {bucket_name: b, folder: f}}");
    for written in [
        "backup_confg: {s3backupconfig: {bucket_name: b, folder: f}}",
        "backupConfig: {S3BackupConfig: {bucketName: b, foldr: f}}",
        "backup: {s3backupconfig: {bucket: b, folder: f}}",
        "backup_config: {s3: {bucket_name: b, folder: f}}",
        "backup_config: {s3backupconfig: null, bucket_name: b, folder: f}",
        "backup_config: null, s3backupconfig: {bucket_name: b, folder: f}",
        "extra_args: {backup_config: {s3backupconfig: {bucket_name: b, folder: f}}}",
    ] {
        mended(&etcd(written), &meant);
    }
    mended(&meant.replace("services", "servces"), &meant);
    mended(&meant.replace("etcd", "Etcd"), &meant);
    mended("backup_config: {s3backupconfig: {bucket_name: b, folder: f}}", &meant);
    mended(&format!("rancher_kubernetes_engine_config: {{{meant}}}"), &meant);
    mended(&meant.replace("backup_config", "snapshot: false, backup_config"), &meant);
}

#[test]
fn a_slip_in_any_other_protection_is_refused_and_mended() {
    let recipients = etcd(&format!("backup_config: {{recipients: [{RECIPIENT}]}}"));
    let restricted = api("pod_security_configuration: restricted");
    let limited = api("event_rate_limit: {enabled: true}");
    let policy = "network: {plugin: flannel, network_policy: true}";
    for (meant, right, wrong) in [
        (&*recipients, "recipients", "recipents"),
        (&*restricted, "pod_security_configuration", "pod_security_config"),
        (&*restricted, "kube-api", "kube_api"),
        (&*restricted, "kube-api", "kubelet"),
        (&*limited, "enabled", "enabld"),
        (&*limited, "{enabled: true}", "null, enabled: true"),
        (&*api("audit_log: {configuration: {max_age: 90}}"), "audit_log", "auditlog"),
        (&*api("secrets_encryption_config: {custom_config: {resources: [a]}}"), "secrets", "secret"),
        (&*api("extra_args: {anonymous-auth: false}"), "extra_args", "extra_arg"),
        (
            &*api("extra_args: {anonymous-auth: false}"),
            "extra_args: {anonymous-auth: false}",
            "anonymous-auth: false",
        ),
        (policy, "network_policy", "networkPolicy"),
        (policy, ", network_policy: true}", "}\nnetwork_policy: true"),
        ("prefix_path: /srv", "prefix_path", "prefix-path"),
        (
            "  - {address: b.test, internal_address: 192.0.2.2, user: a, role: [worker]}",
            "internal_",
            "internl_",
        ),
    ] {
        mended(&meant.replace(right, wrong), meant);
    }
    let limits = "configuration: {limits: [{type: Server, qps: 7, burst: 8}]}";
    mended(
        &api(&format!("event_rate_limit: {{{limits}}}")),
        &api(&format!("event_rate_limit: {{enabled: true, {limits}}}")),
    );
}

#[test]
fn a_slip_draws_one_finding_on_its_line() {
    let finding = only(with("services:\n  kube-api:\n    audit_log:\n      enabld: true"), LOST, 6);
    assert!(finding.remedy.contains("`services.kube-api.audit_log.enabled`"), "{finding}");
}

#[test]
fn what_cannot_be_given_or_understood_is_refused_and_given_up() {
    for rest in [
        "network: {plugin: weave, weave_network_provider: {password: hush}}",
        "network: {options: {WeavePassword: hush}}",
        "enable_network_policy: true",
        "rotate_encryption_key: true",
        "rotate_certificates: {cacertificates: true}",
        "restore: {restore: true, snapshot_name: a}",
        &*etcd("extra_args_array: {wal-dir: [/fast]}"),
        &*etcd("extra_env: [ETCD_WAL_DIR=/fast]"),
        &*etcd("backup_config: {offsite: true}"),
        &*etcd("backup_config: {s3backupconfig: {endpoint: minio.test, bucket_name: ''}}"),
        &*etcd("backup_config: {recipents: [not-a-key]}"),
        &*api("audit: true"),
    ] {
        given_up(rest, "");
    }
    given_up("network: {plugin: none, network_policy: true}", "network: {plugin: none}");
    for laxer in [
        "admission_configuration: {plugins: [{name: PodSecurity, configuration: {exemptions: {namespaces: [a]}}}]}",
        "extra_args: {disable-admission-plugins: PodSecurity}",
        "extra_args: {admission-control-config-file: /srv/admission.yaml}",
    ] {
        given_up(&api(&format!("pod_security_configuration: restricted, {laxer}")), &api(laxer));
    }
}

#[test]
fn a_document_marker_above_the_clusters_keys_is_refused_and_removed() {
    for rest in [
        format!("---\n{SECOND_NODE}\ncluster_name: lab"),
        "---\nnetwork: {plugin: flannel}".to_owned(),
        "...\n---\ncluster_name: lab\n---\nprefix_path: /srv".to_owned(),
        "services:\n  etcd:\n---\n    backup_config: {interval_hours: 2}\ncluster_name: lab".to_owned(),
    ] {
        mended(&rest, &rest.replace("---\n", "").replace("...\n", ""));
    }
    assert_eq!(read(with(&format!("---\n{SECOND_NODE}"))).nodes.len(), 2);
    mended(
        "services: {etcd: {creation: 2h}}\n---\nservices: {kubelet: {fail_swap_on: true}}",
        "services: {etcd: {creation: 2h}, kubelet: {fail_swap_on: true}}",
    );
    given_up("addons: |-\n---\napiVersion: v1\nkind: Namespace\ncluster_name: lab", "cluster_name: lab");
    given_up("---\napiVersion: networking.k8s.io/v1\nkind: NetworkPolicy", "");
    given_up(&format!("---\nnodes:\n{SECOND_NODE}"), "");
    assert!(
        !only(with("---\nkind: Service\nspec: {ports: [{port: 80}]}"), "config-extra-document", 4).is_error()
    );
}

#[test]
fn keys_that_cost_no_protection_stay_warnings() {
    for rest in [
        "region: eu-west-1",
        "path: /srv",
        "ingress: {enabled: true}",
        "services: {kube_api: {always_pull_images: true}}",
        "services: {kubelet: {enabled: true}}",
        "services: {etcd: {backup_confg: {enabled: false}}}",
        "services: {etcd: {backup_config: {safe_timestmp: true, timeout: 300}}}",
        "services: {etcd: {backup_config: {s3backupconfig: {endpoint: s3.amazonaws.com}}}}",
        "  - {address: b.test, external_address: 192.0.2.9, user: a, role: [worker], labels: {audit_log: a}}",
        "shared: &shared {backup_config: {interval_hours: 2}}\nservices: {etcd: {<<: *shared, creation: 1h}}",
        "flags: &flags {tls-min-version: VersionTLS13}\nservices: {kubelet: {extra_args: *flags}}",
    ] {
        let reading = read(with(rest));
        assert!(reading.cluster.is_some() && !reading.findings.is_empty(), "{rest}\n{:#?}", reading.findings);
    }
}

#[test]
fn a_lenient_reading_gives_the_cluster_without_the_protection() {
    for rest in [
        "backup_config: {interval_hours: 2}",
        "network: {weave_network_provider: {password: hush}}",
        "---\ncluster_name: lab",
    ] {
        let reading = read_leniently(with(rest).as_bytes());
        assert!(
            matches!(&reading.findings[..], [one] if one.code.as_str() == LOST && !one.is_error()),
            "{rest}"
        );
        assert_eq!(reading.cluster, Some(cluster(ONE_NODE)));
    }
}
