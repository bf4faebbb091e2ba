//! Puts the new data beside the old on every member, while the cluster runs on.

use std::path::Path;

use keelson_backup::restore::{MemberFiles, Membership, Prepared};
use keelson_core::{Code, Failure, Finding, units};
use keelson_plan::state::holds_state;
use keelson_plan::{Wanted, peer_url};
use keelson_spec::Role;
use tokio::io::AsyncReadExt;

use super::{members, on_each};
use crate::{Machine, Site, all_ok, each};

pub(super) const STAGED: &str = "etcd/staged";
pub(super) const PIECE: u64 = 2 << 20;
const DEFAULT_QUOTA: u64 = 2 << 30;
/// Two segments of etcd's log, and as much again to work in.
const HEADROOM: u64 = 256 << 20;

pub(super) async fn check_room(site: &Site, size: u64) -> Result<(), Failure> {
    let set = site.cluster.etcd.args.get("quota-backend-bytes").and_then(|bytes| bytes.parse().ok());
    let quota = set.filter(|quota| *quota > 0).unwrap_or(DEFAULT_QUOTA);
    if size >= quota {
        return Err(Finding::error(
            Code::RestoreOverQuota,
            "the data does not fit in etcd's quota, so nothing was changed",
        )
        .evidence(format!(
            "it has {} without any history, and the quota is {}",
            units::bytes(size),
            units::bytes(quota)
        ))
        .remedy("Raise `quota-backend-bytes` under services.etcd.extra_args.")
        .into());
    }
    let check = async |machine: &Machine| {
        let directory = machine.path("etcd");
        let (free, needed) = (machine.probe.disk(&directory).await?.free, size + HEADROOM);
        if free >= needed {
            return Ok(());
        }
        Err(Finding::error(
            Code::RestoreNoSpace,
            "too little free disk space for the new data beside the old",
        )
        .host(machine.name())
        .evidence(format!("{directory} has {} free, and needs {}", units::bytes(free), units::bytes(needed)))
        .remedy("Free some space there. Nothing was changed."))
    };
    on_each(members(site)?, check).await.map(drop)
}

pub(super) async fn clear(site: &Site) -> Result<(), Failure> {
    on_each(members(site)?, async |machine| machine.probe.remove(&machine.path(STAGED)).await).await.map(drop)
}

/// After [`clear`]. Also sends the images that etcd and the API will need. If anything fails, what was staged is removed.
pub(super) async fn stage(site: &Site, wanted: &Wanted, prepared: &Prepared) -> Result<(), Failure> {
    let deliver = async |machine: &Machine| site.images.deliver(site, machine.name(), wanted).await;
    on_each(site.machines.values().filter(|machine| holds_state(&machine.node.roles)), deliver).await?;
    let peers: Vec<_> =
        wanted.with_role(Role::Etcd).map(|(name, node)| (name, peer_url(node.address))).collect();
    let initial_cluster =
        peers.iter().map(|(name, url)| format!("{name}={url}")).collect::<Vec<_>>().join(",");
    // A token of its own gives the cluster a new ID, so that no member of the old one can talk to it.
    let token = keelson_pki::random_hex(8).map_err(Finding::from)?;
    let membership = |(name, url): &(&String, String)| Membership {
        name: (*name).clone(),
        initial_advertise_peer_urls: url.clone(),
        initial_cluster: initial_cluster.clone(),
        initial_cluster_token: token.clone(),
    };
    let seated = prepared.seat(&peers.iter().map(membership).collect::<Vec<_>>()).await?;
    let to_member = async |name: &str, files: &MemberFiles| {
        let machine = site.machine(name)?;
        site.events.on(name).status("staging the data");
        for (relative, file) in &files.files {
            send(machine, file, &machine.path(&format!("{STAGED}/{relative}"))).await?;
        }
        site.events.on(name).step(format!("staged {}", units::bytes(prepared.size)));
        Ok(())
    };
    let staged =
        all_ok(each(peers.iter().zip(&seated).map(|((name, _), files)| to_member(name, files))).await);
    if staged.is_err() {
        // What stays behind on a host that is gone is cleared by the next restore.
        let _ = clear(site).await;
    }
    staged.map(drop)
}

async fn send(machine: &Machine, from: &Path, to: &str) -> Result<(), Finding> {
    let (mut file, partial) = (tokio::fs::File::open(from).await.map_err(local)?, format!("{to}.part"));
    let mut piece = Vec::new();
    loop {
        piece.clear();
        let length = (&mut file).take(PIECE).read_to_end(&mut piece).await.map_err(local)?;
        // A new log is a few records and then 64 MiB that are only reserved.
        if length == 0 || (to.ends_with(".wal") && piece.iter().all(|byte| *byte == 0)) {
            return machine.probe.rename(&partial, to).await;
        }
        machine.probe.append(&partial, &piece).await?;
    }
}

pub(super) fn local(error: std::io::Error) -> Finding {
    Finding::error(Code::ScratchFailed, "cannot use a working copy of the database")
        .caused_by(&error)
        .remedy("Free some space, or point TMPDIR at a writable directory with room for twice the database.")
}
