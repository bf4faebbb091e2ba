//! Snapshots of the cluster of the cluster file: its stores, and what goes into them besides etcd.

mod host_store;

use std::sync::Arc;

use keelson_backup::store::{S3, S3Settings};
use keelson_backup::{Destination, SaveRequest, Saved};
use keelson_core::{Failure, Finding};
use keelson_format::{IncludedFile, MacKey, Recipients, Retention};
use keelson_plan::{State, VersionChange};
use keelson_spec::{Cluster, Role};

use self::host_store::HostStore;
use crate::{Machine, Site};

pub fn s3_settings(s3: &keelson_spec::S3) -> S3Settings {
    let keelson_spec::S3 {
        endpoint,
        region,
        keys,
        custom_ca,
        path_style,
        server_side_encryption,
        kms_key_id,
        ..
    } = s3.clone();
    S3Settings { endpoint, region, keys, custom_ca, path_style, server_side_encryption, kms_key_id }
}

fn retention(rules: &keelson_spec::Retention) -> Retention {
    let keelson_spec::Retention { last, within, hourly, daily, weekly } = rules.clone();
    Retention { last, within, hourly, daily, weekly }
}

/// The file's bucket, without recipients. It needs no host.
pub fn bucket(cluster: &Cluster) -> Result<Option<Destination>, Finding> {
    let Some(s3) = cluster.backup.as_ref().and_then(|backup| backup.s3.as_ref()) else { return Ok(None) };
    let store = Arc::new(S3::new(&s3.bucket, &s3.folder, &s3_settings(s3))?);
    Ok(Some(Destination { retention: retention(&s3.retention), ..Destination::new(store) }))
}

/// Whom a copy that leaves the hosts is encrypted to: `more`, and unless the file says not to, the cluster's own.
pub fn recipients(cluster: &Cluster, state: &State, more: &[String]) -> Result<Recipients, Finding> {
    Recipients::parse(&[more, &keelson_plan::snapshot_recipients(cluster, state)].concat())
}

/// The directory of each etcd host that answered, this host's first, and then the bucket.
///
/// Without a state the bucket has no recipients, but then there is nothing to save either.
pub fn stores(site: &Site) -> Result<Vec<Destination>, Finding> {
    // A host that the file takes the role from still has its snapshots.
    let has_store =
        |machine: &&Machine| machine.node.has(Role::Etcd) || machine.recorded_roles.contains(&Role::Etcd);
    let mut machines: Vec<_> = site.machines.values().filter(has_store).collect();
    machines.sort_by_key(|machine| !machine.host.is_local());
    let rules = site.cluster.backup.as_ref().map(|backup| retention(&backup.retention)).unwrap_or_default();
    let directory = keelson_plan::snapshot_directory(&site.cluster);
    let on_hosts = machines.into_iter().map(|machine| {
        let (host, probe) = (machine.name().to_owned(), machine.probe.clone());
        let store = Arc::new(HostStore { host, probe, directory: directory.clone() });
        Destination { retention: rules.clone(), ..Destination::new(store) }
    });
    let mut bucket = bucket(&site.cluster)?;
    if let (Some(bucket), Some(state)) = (&mut bucket, site.state()) {
        bucket.recipients = recipients(&site.cluster, state, &[])?;
    }
    Ok(on_hosts.chain(bucket).collect())
}

/// Why some etcd hosts' directories are not among [`stores`].
pub fn stores_out_of_reach(site: &Site) -> Vec<Finding> {
    site.cluster.nodes_with(Role::Etcd).filter_map(|node| site.unreachable.get(&node.name).cloned()).collect()
}

/// `request`, with the cluster's identity, state and MAC key.
pub fn request_for(state: &State, mut request: SaveRequest) -> SaveRequest {
    request.files.push(IncludedFile::state(state.to_bytes()));
    SaveRequest {
        cluster_id: Some(state.cluster_id.clone()),
        cluster_name: Some(state.cluster_name.clone()),
        kubernetes_version: Some(state.images.kubernetes.clone()),
        mac_key: Some(MacKey::new(&state.recovery.mac_key)),
        ..request
    }
}

/// A manual snapshot, which is never pruned, into all of the cluster's stores. One that fails draws a warning.
pub async fn save(site: &Site, name: Option<String>) -> Result<Saved, Failure> {
    save_with(site, site.standing()?, name).await
}

async fn save_with(site: &Site, state: &State, name: Option<String>) -> Result<Saved, Failure> {
    let request = request_for(state, SaveRequest { name, ..SaveRequest::default() });
    let saved =
        Box::pin(keelson_backup::save(&site.etcd_connection(), &request, &stores(site)?, &site.events))
            .await?;
    saved.failures().into_iter().for_each(|finding| site.events.warn(finding));
    site.events.step(format!("saved the snapshot {}", saved.summary.name));
    Ok(saved)
}

/// The way back from a change of version. It carries the state that the hosts hold, which still names the old one.
pub(crate) async fn before_version_change(site: &Site, change: Option<VersionChange>) -> Result<(), Failure> {
    let state = site.stored_state().map_or_else(|| site.standing().cloned(), Ok)?;
    let change = if change == Some(VersionChange::Downgrade) { "downgrade" } else { "upgrade" };
    let name = format!("before-{change}-{}", jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ"));
    save_with(site, &state, Some(name)).await?.corruption().map_or(Ok(()), |finding| Err(finding.into()))
}
