//! Snapshots of the cluster of the cluster file: its stores, and what goes into them besides etcd.

mod host_store;

use std::sync::Arc;

use keelson_backup::store::{S3, S3Settings};
use keelson_backup::{Destination, SaveRequest, Saved};
use keelson_core::{Failure, Finding, Secret};
use keelson_format::{IncludedFile, MacKey, Recipients, Retention, Verified};
use keelson_plan::State;
use keelson_spec::{Cluster, Role};

use self::host_store::HostStore;
use crate::{Fleet, Machine};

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
pub fn stores(fleet: &Fleet) -> Result<Vec<Destination>, Finding> {
    // A host that the file takes the role from still has its snapshots.
    let has_store =
        |machine: &&Machine| machine.node.has(Role::Etcd) || machine.recorded_roles.contains(&Role::Etcd);
    let mut machines: Vec<_> = fleet.machines.values().filter(has_store).collect();
    machines.sort_by_key(|machine| !machine.host.connection.is_local());
    let rules = fleet.cluster.backup.as_ref().map(|backup| retention(&backup.retention)).unwrap_or_default();
    let directory = keelson_plan::snapshot_directory(&fleet.cluster);
    let on_hosts = machines.into_iter().map(|machine| {
        let (host, probe) = (machine.name().to_owned(), machine.host.probe.clone());
        let store = Arc::new(HostStore { host, probe, directory: directory.clone() });
        Destination { retention: rules.clone(), ..Destination::new(store) }
    });
    let mut bucket = bucket(&fleet.cluster)?;
    if let (Some(bucket), Some(state)) = (&mut bucket, fleet.state()) {
        bucket.recipients = recipients(&fleet.cluster, state, &[])?;
    }
    Ok(on_hosts.chain(bucket).collect())
}

/// Where a manual save goes: to `chosen`, or else to the cluster's stores. All but the hosts' own directories are away
/// from the hosts, or may be, and so are encrypted.
pub fn destinations(
    fleet: &Fleet,
    state: &State,
    chosen: Vec<Destination>,
    more_recipients: &[String],
) -> Result<Vec<Destination>, Failure> {
    let recipients = recipients(&fleet.cluster, state, more_recipients).map_err(Failure::bad_input)?;
    let is_chosen = !chosen.is_empty();
    let mut destinations = if is_chosen { chosen } else { reachable_stores(fleet)? };
    for destination in destinations.iter_mut().filter(|to| is_chosen || to.store.is_shared()) {
        destination.recipients = recipients.clone();
    }
    Ok(destinations)
}

/// [`stores`], with a warning for each that is out of reach. Fails if all are.
pub fn reachable_stores(fleet: &Fleet) -> Result<Vec<Destination>, Failure> {
    let (destinations, missing) = (stores(fleet)?, stores_out_of_reach(fleet));
    if destinations.is_empty() {
        return Err(missing.into());
    }
    missing.into_iter().for_each(|finding| fleet.events.warn(finding));
    Ok(destinations)
}

/// Why some etcd hosts' directories are not among [`stores`].
pub fn stores_out_of_reach(fleet: &Fleet) -> Vec<Finding> {
    fleet
        .cluster
        .nodes_with(Role::Etcd)
        .filter_map(|node| fleet.unreachable.get(&node.name).cloned())
        .collect()
}

/// `request`, with the cluster's identity, state and MAC key.
pub fn request_for(state: &State, mut request: SaveRequest) -> SaveRequest {
    request.files.push(IncludedFile::state(state.to_bytes()));
    SaveRequest {
        cluster_id: Some(state.cluster_id.clone()),
        cluster_name: Some(state.cluster_name.clone()),
        kubernetes_version: Some(state.images.kubernetes.to_string()),
        mac_key: Some(MacKey::new(&state.recovery.mac_key)),
        ..request
    }
}

/// A manual snapshot, which is never pruned, into all of the cluster's stores. One that fails draws a warning.
pub async fn save(fleet: &Fleet, state: &State, name: Option<String>) -> Result<Saved, Failure> {
    let request = request_for(state, SaveRequest { name, ..SaveRequest::default() });
    let saved =
        Box::pin(keelson_backup::save(&fleet.etcd_connection(), &request, &stores(fleet)?, &fleet.events))
            .await?;
    saved.failures().into_iter().for_each(|finding| fleet.events.warn(finding));
    fleet.events.step(format!("saved the snapshot {}", saved.summary.name));
    Ok(saved)
}

/// The state of the keelson cluster that a snapshot is from.
pub fn state_in(snapshot: &Verified) -> Result<Option<State>, Finding> {
    snapshot.state().map(State::parse).transpose()
}

/// The API servers' EncryptionConfiguration as of a snapshot.
pub fn encryption_config(snapshot: &Verified) -> Result<Option<Secret>, Finding> {
    Ok(state_in(snapshot)?.map(|state| state.encryption_config()))
}
