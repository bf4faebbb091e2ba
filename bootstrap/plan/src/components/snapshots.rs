//! The snapshot sidecar. The state is mounted and not copied in, so a change of it restarts nothing.

use keelson_core::Finding;
use keelson_spec::{Backup, Cluster, Extras, Retention, S3};
use serde_json::{Value, json};

use super::Setting;
use super::builder::Builder;
use crate::state::Identity;
use crate::{Component, Container, State};

/// `/healthz` and `/metrics`, on loopback and the node's address.
const PORT: u16 = 2382;

/// Where each etcd host keeps its snapshots.
pub fn snapshot_directory(cluster: &Cluster) -> String {
    let named = cluster.backup.as_ref().and_then(|backup| backup.directory.clone());
    named.unwrap_or_else(|| format!("{}/snapshots", cluster.data_dir()))
}

/// Whom snapshots that leave the hosts are encrypted to. Empty for `encryption: none`.
pub fn snapshot_recipients(cluster: &Cluster, state: &State) -> Vec<String> {
    let recovery = vec![state.recovery.recipient.clone()];
    match &cluster.backup {
        Some(backup) if backup.encrypt => [recovery, backup.recipients.clone()].concat(),
        Some(_) => Vec::new(),
        None => recovery,
    }
}

pub fn container(setting: &Setting, backup: &Backup) -> Result<Container, Finding> {
    let Setting { cluster, state, address, .. } = setting;
    let (directory, state_directory) = (snapshot_directory(cluster), format!("{}/state", cluster.data_dir()));
    let leaf = setting.leaf(Identity::Snapshots)?;
    let mut listen = vec![format!("127.0.0.1:{PORT}")];
    // It asks for no credentials, and the agent's relay does.
    listen.extend((!cluster.exposes_metrics && !cluster.is_cis).then(|| format!("{address}:{PORT}")));
    let settings = json!({
        "cluster_id": state.cluster_id,
        "cluster_name": state.cluster_name,
        "mac_key": state.recovery.mac_key,
        "state_directory": state_directory,
        "etcd": {
            "endpoint": "https://127.0.0.1:2379",
            "ca": state.etcd_ca.bundle(),
            "cert": leaf.pem,
            "key": leaf.key,
        },
        "every": backup.every,
        "cron": backup.cron,
        "directory": directory,
        "retention": retention(&backup.retention),
        "bucket": backup.s3.as_ref().map(|s3| bucket(s3, snapshot_recipients(cluster, state))),
        "record_changes": backup.record_changes,
        "listen": listen,
    });
    let mut sidecar = Builder::new(setting, Component::Snapshots)?;
    sidecar.keelson(&["snapshot", "schedule"]);
    sidecar.file_flag("settings", "snapshots.json", format!("{settings:#}"));
    // At the host's own paths, so that logs and metrics name those.
    let binds = [format!("{directory}:{directory}"), format!("{state_directory}:{state_directory}:ro")];
    sidecar.container.binds.extend(binds);
    Ok(sidecar.finish(&Extras::default()))
}

fn retention(Retention { last, within, hourly, daily, weekly }: &Retention) -> Value {
    json!({"last": last, "within": within, "hourly": hourly, "daily": daily, "weekly": weekly})
}

fn bucket(s3: &S3, recipients: Vec<String>) -> Value {
    json!({
        "name": s3.bucket,
        "folder": s3.folder,
        "recipients": recipients,
        "retention": retention(&s3.retention),
        "settings": {
            "endpoint": s3.endpoint,
            "region": s3.region,
            "keys": s3.keys,
            "custom_ca": s3.custom_ca,
            "path_style": s3.path_style,
            "server_side_encryption": s3.server_side_encryption,
            "kms_key_id": s3.kms_key_id,
        },
    })
}
