//! The keys and flags without which a cluster is less protected than its file says.

use std::sync::LazyLock;

use crate::keys::{self, Key, Treatment};

struct Protection {
    /// It covers the keys below it.
    path: &'static str,
    /// As in "asks for …".
    what: &'static str,
}

pub(crate) const SNAPSHOTS_IN_S3: &str = "copies of snapshots in S3";
pub(crate) const ETCD_DISK: &str = "a chosen disk for etcd's data";
pub(crate) const POD_SECURITY: &str = "limits on what pods may do";
pub(crate) const EVENT_LIMITS: &str = "limits on events";
pub(crate) const NETWORK_POLICY: &str = "the enforcement of NetworkPolicy";
pub(crate) const ENCRYPTED_TRAFFIC: &str = "encrypted traffic between hosts";
const SNAPSHOTS: &str = "a policy for snapshots";

/// The first that fits a path counts.
const PROTECTIONS: [Protection; 16] = [
    Protection { path: "services.etcd.backup_config.s3backupconfig", what: SNAPSHOTS_IN_S3 },
    Protection { path: "services.etcd.backup_config.recipients", what: "further keys that open snapshots" },
    Protection { path: "services.etcd.backup_config", what: SNAPSHOTS },
    Protection { path: "services.etcd.snapshot", what: SNAPSHOTS },
    Protection { path: "services.etcd.creation", what: SNAPSHOTS },
    Protection { path: "services.etcd.retention", what: SNAPSHOTS },
    Protection { path: "services.kube-api.secrets_encryption_config", what: "a way to encrypt Secrets" },
    Protection { path: "services.kube-api.audit_log", what: "settings of the audit log" },
    Protection { path: "services.kube-api.pod_security_configuration", what: POD_SECURITY },
    Protection { path: "services.kube-api.pod_security_policy", what: POD_SECURITY },
    Protection { path: "services.kube-api.admission_configuration", what: "rules of admission" },
    Protection { path: "services.kube-api.event_rate_limit", what: EVENT_LIMITS },
    Protection { path: "network.network_policy", what: NETWORK_POLICY },
    Protection { path: "network.weave_network_provider", what: ENCRYPTED_TRAFFIC },
    Protection { path: "nodes[].internal_address", what: "a separate network for the cluster's traffic" },
    Protection { path: "prefix_path", what: "a chosen disk for the cluster's data" },
];

/// How the names of flags start that harden a component or place etcd's data.
const FLAGS: [&str; 16] = [
    "admission-control",
    "anonymous-auth",
    "audit-log-",
    "audit-policy",
    "audit-webhook",
    "authorization-mode",
    "cipher-suites",
    "data-dir",
    "enable-admission-plugins",
    "encryption-provider",
    "protect-kernel-defaults",
    "read-only-port",
    "seccomp-default",
    "tls-cipher-suites",
    "tls-min-version",
    "wal-dir",
];

/// What the key at this path, or the block that it is in, asks for.
pub(crate) fn at_path(path: &str) -> Option<&'static str> {
    let covers = |protection: &&Protection| {
        path.strip_prefix(protection.path).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    PROTECTIONS.iter().find(covers).map(|protection| protection.what)
}

pub(crate) fn of_key(key: &Key) -> Option<&'static str> {
    at_path(&key.path).filter(|_| key.treatment != Treatment::Ignored)
}

/// Whether the key is a protection by itself, and not one setting of a larger one.
pub(crate) fn is_whole(key: &Key) -> bool {
    PROTECTIONS.iter().any(|protection| protection.path == key.path)
}

/// Whether the key protects, and its name tells so wherever it stands, unlike `enabled` or `region`.
pub(crate) fn is_distinctive(key: &Key) -> bool {
    let is_telling = match key.name() {
        "recipients" | "s3backupconfig" => true,
        // Registries, clouds and users' own lists of hosts have these too.
        "custom_ca" | "access_key" | "secret_key" | "max_age" | "max_size" | "internal_address" => false,
        name => name.contains('_'),
    };
    is_telling && of_key(key).is_some()
}

pub(crate) fn distinctive_key(name: &str) -> Option<&'static Key> {
    static KEYS: LazyLock<Vec<&'static Key>> =
        LazyLock::new(|| keys::all().iter().filter(|key| is_distinctive(key)).collect());
    KEYS.iter().copied().find(|key| key.name() == name)
}

/// Whether a name that merely shares a word with this key, as `path` does, may be meant for it.
pub(crate) fn is_meant_by_part(key: &Key) -> bool {
    !["prefix_path", "internal_address", "weave_network_provider"].contains(&key.name())
}

pub(crate) fn is_flag(name: &str) -> bool {
    FLAGS.iter().any(|start| name.starts_with(start))
}

/// What a key that resembles none of the table asks for by its own words, such as `network.wireguard`.
pub(crate) fn in_words(scope: &str, name: &str) -> Option<&'static str> {
    let name = name.to_ascii_lowercase();
    let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
    match scope.split('.').next() {
        Some("network") if has(&["encrypt", "password", "wireguard", "ipsec"]) => Some(ENCRYPTED_TRAFFIC),
        Some("services") if has(&["encrypt"]) => Some("encryption"),
        Some("services") if has(&["backup", "snapshot"]) => Some(SNAPSHOTS),
        _ => None,
    }
}

/// Whether a Kubernetes object of this kind is there to forbid something.
pub(crate) fn is_guarding_kind(kind: &str) -> bool {
    ["Policy", "Webhook", "Admission", "Encryption", "ResourceQuota", "LimitRange"]
        .iter()
        .any(|word| kind.contains(word))
}
