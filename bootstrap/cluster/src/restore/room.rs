//! Whether the new data fits etcd's quota and the members' disks.

use keelson_core::{Code, Failure, Finding, units};
use keelson_spec::Role;

use crate::apply::STAGED;
use crate::hosts::{Host, Hosts};
use crate::{Fleet, Machine, on_each};

const DEFAULT_QUOTA: u64 = 2 << 30;
/// Two segments of etcd's log, and as much again to work in.
const HEADROOM: u64 = 256 << 20;

pub(super) async fn check<H: Hosts>(fleet: &Fleet<H>, size: u64) -> Result<(), Failure> {
    let set = fleet.cluster.etcd.args.get("quota-backend-bytes").and_then(|bytes| bytes.parse().ok());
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
    let check = async |machine: &Machine<H>| {
        let directory = machine.path("etcd");
        // What a killed restore has staged goes first.
        let free =
            machine.host.free_space(&directory).await? + size_of(machine, machine.path(STAGED)).await?;
        let needed = size + HEADROOM;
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
    on_each(fleet.listed().filter(|machine| machine.node.has(Role::Etcd)), check).await.map(drop)
}

async fn size_of<H: Hosts>(machine: &Machine<H>, directory: String) -> Result<u64, Finding> {
    let (mut size, mut directories) = (0, vec![directory]);
    while let Some(directory) = directories.pop() {
        for entry in machine.host.list(&directory).await? {
            match entry.is_dir {
                true => directories.push(format!("{directory}/{}", entry.name)),
                false => size += entry.size,
            }
        }
    }
    Ok(size)
}
