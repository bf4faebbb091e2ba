//! Snapshots of the cluster of the cluster file.

use keelson_core::{Failure, Finding};
use keelson_spec::Role;

use crate::{Site, now};

/// Keeps etcd's own snapshot on the first etcd host.
pub(crate) async fn before_upgrade(site: &Site) -> Result<(), Failure> {
    let (member, _) = site.etcd_connection().member_with_quorum().await?;
    let first = site.cluster.nodes_with(Role::Etcd).next().map_or("", |node| &node.name);
    let machine = site.machine(first)?;
    let path = machine.path(&format!("snapshots/before-upgrade-{}.db", now()));
    let partial = format!("{path}.part");
    machine.probe.write(&partial, &[]).await?;
    let mut stream = member.snapshot().await.map_err(Finding::from)?;
    while let Some(chunk) = stream.next().await? {
        machine.probe.append(&partial, &chunk).await?;
    }
    Ok(machine.probe.rename(&partial, &path).await?)
}
