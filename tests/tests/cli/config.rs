//! `config validate`, `migrate` and `schema`.

use keelson_tests::{Outcome, keelson, run};
use serde_json::json;

const WIZARD: &str = include_str!("../../../bootstrap/spec/tests/files/wizard.yml");
const OLD: &str = "\
kubernetes_version: v1.20.6-rancher1-1
nodes:
  - {address: 192.0.2.1, user: admin, role: [worker, controlplane, etcd]}
services:
  kube_api: {always_pull_images: true}
";

fn config(args: &str, file: &str) -> Outcome {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("cluster.yml"), file).unwrap();
    run(keelson().current_dir(&directory).env_remove("RKE_CONFIG").arg("config").args(args.split(' ')))
}

#[test]
fn a_valid_file_passes_with_its_warnings_and_nodes() {
    let outcome = config("validate", WIZARD);
    assert!(outcome.ok().contains("first-node   192.0.2.11   controlplane,etcd"), "{outcome}");
    assert!(outcome.stderr.starts_with("warning[config-system-images-ignored]"), "{outcome}");
    let report = config("validate --output json", WIZARD).exits(0).json();
    assert_eq!((&report["valid"], report["findings"].as_array().unwrap().len()), (&json!(true), 1));
}

#[test]
fn an_invalid_file_is_bad_input_and_still_lists_its_nodes() {
    let outcome = config("validate --output json", OLD);
    let report = outcome.exits(2).json();
    assert_eq!(report["valid"], false);
    assert_eq!(
        report["nodes"],
        json!([{"name": "192.0.2.1", "address": "192.0.2.1", "roles": ["controlplane", "etcd", "worker"]}])
    );
    assert_eq!(outcome.finding("config-version-unavailable")["line"], 1);
    assert_eq!(outcome.finding("config-unknown-key")["severity"], "warning");
    let absent = config("validate --output json --config absent.yml", "");
    assert_eq!(absent.exits(2).json()["valid"], false);
}

#[test]
fn a_fault_in_an_inline_addon_is_told_on_its_line() {
    let addon =
        "addons: |\n  apiVersion: policy/v1beta1\n  kind: PodSecurityPolicy\n  metadata: {name: old}\n";
    let file = format!("nodes: [{{address: localhost, role: [controlplane, etcd, worker]}}]\n{addon}");
    let report = config("validate --output json", &file).exits(0).json();
    let finding = &report["findings"][0];
    assert!(finding["message"].as_str().unwrap().contains("PodSecurityPolicy"), "{report}");
    assert_eq!((&finding["severity"], &finding["line"]), (&json!("warning"), &json!(3)));
    config("migrate", &file).exits(0).mentions("`up` will refuse it");
}

#[test]
fn migrate_prints_a_file_that_is_valid_and_says_what_it_changed() {
    let migrated = config("migrate", OLD);
    migrated.exits(0).mentions("line 1: kubernetes_version: Removed").mentions("`kube-api`");
    assert_eq!(config("validate --output json", &migrated.stdout).exits(0).json()["findings"], json!([]));
    let again = config("migrate --output json", &migrated.stdout).json();
    assert_eq!((&again["file"], &again["changes"]), (&json!(migrated.stdout), &json!([])));

    let undecided = config("migrate", &OLD.replace("192.0.2.1", "x.x.x.x"));
    assert_eq!(undecided.exits(2).mentions("config-placeholder").stdout, "");
}

#[test]
fn a_file_that_would_lose_protection_is_refused_until_it_is_migrated() {
    let nodes = "nodes:\n  - {address: 192.0.2.1, user: admin, role: [controlplane, etcd, worker]}\n";
    for (rest, in_new_file, note) in [
        (
            "services: {etcd: {backup_confg: {s3backupconfig: {bucket_name: b}}}}",
            "bucket_name: b",
            "takes effect",
        ),
        ("---\n  - {address: 192.0.2.2, user: admin, role: [worker]}", "192.0.2.2", "take effect"),
        ("network: {plugin: weave, weave_network_provider: {password: hush}}", "nodes:", "Given up"),
        ("services: {etcd: {extra_args: {wal-dir: /fast}}}", "nodes:", "Given up"),
    ] {
        let file = format!("{nodes}{rest}\n");
        let refused = config("validate --output json", &file);
        assert_eq!(refused.exits(2).json()["nodes"][0]["address"], "192.0.2.1");
        assert_eq!(refused.finding("config-protection-lost")["severity"], "error");
        let migrated = config("migrate", &file);
        migrated.exits(0).mentions(note);
        assert!(migrated.stdout.contains(in_new_file) && !migrated.stdout.contains("hush"), "{migrated}");
        assert_eq!(config("validate --output json", &migrated.stdout).exits(0).json()["findings"], json!([]));
    }
}

#[test]
fn the_schema_needs_no_file() {
    let schema = config("schema --config absent.yml", "").exits(0).json();
    assert_eq!(schema["properties"]["nodes"]["items"]["required"], json!(["address", "role"]));
}

#[test]
fn rke_config_names_the_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, WIZARD).unwrap();
    run(keelson().env("RKE_CONFIG", file.path()).args(["config", "validate"]))
        .exits(0)
        .mentions("first-node");
}

/// Arguments are read in order, so the help comes only if all before it parse. Nothing is run.
#[test]
fn rkes_spellings_of_commands_parse() {
    let help_after = |args: &str| run(keelson().args(args.split(' ')).arg("--help"));
    for args in [
        "etcd snapshot-save --name nightly --config old.yml",
        "etcd snapshot-restore --name nightly --config old.yml",
        "remove --force",
        "cert rotate --rotate-ca",
        "cert rotate --service kubelet",
    ] {
        help_after(args).exits(0);
    }
    help_after("remove --forse").exits(2);
    help_after("etcd snapshot-safe").exits(2);
}

#[test]
fn a_first_file_is_valid_takes_users_from_ssh_and_overwrites_nothing() {
    let home = tempfile::tempdir().unwrap();
    let config = |args: &str| {
        run(keelson().current_dir(home.path()).env("HOME", home.path()).arg("config").args(args.split(' ')))
    };
    std::fs::create_dir(home.path().join(".ssh")).unwrap();
    std::fs::write(home.path().join(".ssh/config"), "Host web*\n  User deploy\n").unwrap();

    config("init web1 web1").exits(2).mentions("two nodes");
    config("init a:22").exits(2);
    config("init web1 web2 192.0.2.3 192.0.2.4").exits(0);
    let nodes = config("validate --output json").exits(0).json()["nodes"].clone();
    assert_eq!([&nodes[2]["roles"], &nodes[3]["roles"]].map(|roles| roles.as_array().unwrap().len()), [3, 1]);
    config("init web3").exits(2).mentions("exists already");

    // Every comment that shows a key works once its `#` is taken away.
    let file = home.path().join("cluster.yml");
    let is_key = |line: &str| {
        line.starts_with([' '])
            || line
                .split(':')
                .next()
                .is_some_and(|key| key.chars().all(|c| c.is_ascii_lowercase() || c == '_'))
    };
    let text = std::fs::read_to_string(&file).unwrap();
    let lines = text.lines().map(|line| line.strip_prefix("# ").filter(|rest| is_key(rest)).unwrap_or(line));
    std::fs::write(&file, Vec::from_iter(lines).join("\n")).unwrap();
    assert_eq!(config("validate --output json").exits(0).json()["findings"], serde_json::json!([]));

    std::fs::remove_file(home.path().join(".ssh/config")).unwrap();
    config("validate --output json").exits(2).finding("config-missing-key");
}
