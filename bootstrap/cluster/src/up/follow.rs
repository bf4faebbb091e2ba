//! The state that the cluster file asks for.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::time::Duration;

use keelson_core::{Code, Consent, Failure, Finding, Secret, units};
use keelson_format::RecoveryKey;
use keelson_plan::state::{Inputs, Recovery, holds_state};
use keelson_plan::{State, Tuning, version};
use keelson_spec::Role;

use crate::{Site, each, files, now};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keep {
    Nothing,
    RecoveryKey,
}

/// Adopts the state that the file asks for, and gives what in that needs consent. Nothing is written to a host.
pub(crate) async fn follow_file(site: &mut Site, keep: Keep) -> Result<Vec<Consent>, Failure> {
    if site.state().is_none() {
        site.check_majority()?;
        check_no_orphaned_data(site).await?;
    }
    let cluster = &site.cluster;
    let images = version::choose(
        cluster.kubernetes_version.as_deref(),
        site.state(),
        &site.images.system_images(site.state().map(|state| &state.images)),
    );
    let images =
        images.map_err(|finding| Failure::bad_input(finding.line(cluster.lines.of("kubernetes_version"))))?;
    let applied_file = keelson_spec::without_credentials(&site.file).ok_or_else(|| {
        Finding::error(Code::Internal, "the cluster file was read, and cannot be recorded")
            .remedy("Report this.")
    })?;
    let inputs = Inputs {
        cluster,
        image_digests: crate::images::digests(site, &images).await?,
        application_images: crate::images::applications(site).await?,
        images,
        applied_file: Secret::new(applied_file),
        addresses: addresses_to_record(site),
        tuning: tuning(site).await,
        host_keys: site.dialer.host_keys(),
        now: now(),
    };
    let (next, consents) = match site.state() {
        Some(state) => {
            let next =
                with_replaced_holders(site, state).await?.follow(&inputs).map_err(Failure::bad_input)?;
            let consents = state.consents_for(&next);
            (next, consents)
        }
        None => {
            let founded = State::found(&inputs, recovery(site, keep)?).map_err(Finding::from)?;
            (founded.follow(&inputs).map_err(Failure::bad_input)?, Vec::new())
        }
    };
    site.adopt(next).await?;
    Ok(consents)
}

/// A worker that did not answer stays on record as it was. Promoted unseen, it would be believed with whatever
/// copy of the state it has.
fn addresses_to_record(site: &Site) -> BTreeMap<String, Ipv4Addr> {
    let is_unseen_promotion = |name: &str| {
        let is_worker =
            site.state().is_some_and(|state| state.nodes.contains_key(name) && !state.is_holder(name));
        let is_promoted = site.cluster.node(name).is_some_and(|node| holds_state(&node.roles));
        is_worker && is_promoted && !site.machines.contains_key(name)
    };
    site.addresses.clone().into_iter().filter(|(name, _)| !is_unseen_promotion(name)).collect()
}

/// A holder that keeps its name at another address, and has no state there, is a new host. The old one has the keys.
pub(crate) async fn with_replaced_holders(site: &Site, state: &State) -> Result<State, Finding> {
    let has_moved = |name: &str, recorded| site.addresses.get(name).is_some_and(|now| *now != recorded);
    let mut brought_state = BTreeSet::new();
    for (name, node) in state.nodes.iter().filter(|(name, node)| has_moved(name, node.cluster_address)) {
        if let Some(machine) = site.machines.get(name).filter(|_| holds_state(&node.roles())) {
            brought_state.extend(machine.read_state().await?.map(|_| name.as_str()));
        }
    }
    state.changed(|next| {
        next.note_holders_gone(|name, recorded| has_moved(name, recorded) && !brought_state.contains(name));
        Ok(())
    })
}

/// A new cluster would start on that data with new keys, and could read none of its Secrets.
async fn check_no_orphaned_data(site: &Site) -> Result<(), Finding> {
    for machine in site.machines.values().filter(|machine| machine.node.has(Role::Etcd)) {
        if machine.has_etcd_data().await? {
            return Err(Finding::error(Code::EtcdDataWithoutState, "this host has etcd data, and no host its cluster's state")
                .host(machine.name())
                .evidence(format!("found {}", machine.path("etcd/member")))
                .remedy("Restore that cluster with `keelson snapshot restore`. For a new one, move the directory away."));
        }
    }
    Ok(())
}

/// A key that is there already may open an earlier cluster's snapshots, so it is used and never replaced.
fn recovery(site: &Site, keep: Keep) -> Result<Recovery, Finding> {
    let found = files::read_recovery_key(&site.path)?;
    let is_new = found.is_none();
    let key = found.unwrap_or_else(RecoveryKey::generate);
    if is_new && keep == Keep::RecoveryKey {
        files::write_private(&site.recovery_key_path(), &key.expose())?;
    }
    Ok(Recovery { recipient: key.recipient(), mac_key: key.mac_key(), confirmed: false })
}

/// A new cluster is judged by a short probe of its disks. A higher level restarts a standing one and stays for
/// good, so there the disk has to be seen slow both for long and now.
async fn tuning(site: &Site) -> Tuning {
    let typical = async |name: &str| {
        let (probe, data_dir) = (&site.machines.get(name)?.probe, site.cluster.data_dir());
        let Some(state) = site.state() else { return Some(probe.fsync_latency(&data_dir).await.ok()?.mean) };
        let (_, metrics) = probe.http_get(2381, "/metrics").await.ok()?.ok()?;
        let lasting = lasting_fsync(&metrics).filter(|mean| Tuning::for_fsync(*mean) > state.tuning)?;
        let probed = probe.fsync_latency(&format!("{data_dir}/etcd")).await.ok()?.mean;
        Tuning::is_still_slow(probed).then_some(lasting)
    };
    let measured = each(site.cluster.nodes_with(Role::Etcd).map(|node| typical(&node.name))).await;
    let slowest = measured.into_iter().flatten().max().unwrap_or_default();
    let tuning = Tuning::for_fsync(slowest);
    if tuning > site.state().map_or(Tuning::Normal, |state| state.tuning) {
        site.pace.set(keelson_core::Latency { commit: slowest * 2, commit_p99: slowest });
        let (took, (_, election), (lease, ..)) = (units::duration(slowest), tuning.raft(), tuning.lease());
        site.events.step(format!(
            "etcd's disk is slow, an fsync takes {took}: election timeout {election} ms, leases {lease} s"
        ));
    }
    tuning
}

fn lasting_fsync(metrics: &str) -> Option<Duration> {
    let value = |part: &str| {
        let name = format!("etcd_disk_wal_fsync_duration_seconds_{part} ");
        metrics.lines().find_map(|line| line.strip_prefix(&name)?.parse::<f64>().ok())
    };
    Tuning::lasting_fsync(Duration::try_from_secs_f64(value("sum")?).ok()?, value("count")? as u32)
}
