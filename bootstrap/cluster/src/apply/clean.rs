//! Takes keelson off one host. Snapshots stay, and so do the images in Docker.

use keelson_core::{Code, Finding};

use super::Run;
use crate::hosts::{Host, Hosts, Platform};
use crate::{Fleet, Machine, each};

impl<H: Platform> Run<'_, H> {
    pub(super) async fn clean(&self, node: &str) -> Result<(), Finding> {
        let (fleet, machine) = (self.fleet, self.fleet.machine(node)?);
        // Only where the cluster stays.
        if self.round.wanted.is_some() {
            self.check_another_api_server(node).await?;
        }
        sweep(fleet, machine).await;
        self.events(node).status("removing containers, pods and data");
        let ours: Vec<_> =
            machine.host.containers().await?.into_iter().filter(|it| it.cluster().is_some()).collect();
        each(ours.iter().map(|container| machine.host.delete(&container.name)))
            .await
            .into_iter()
            .collect::<Result<(), _>>()?;
        // The directory outlasts the containers, which a run that was cut off may have removed.
        if !ours.is_empty() || machine.host.exists(&machine.path("components")).await? {
            remove_audit_logs(fleet, machine).await?;
        }
        let snapshots = machine.path("snapshots");
        let configured = fleet.cluster.backup.iter().filter_map(|backup| backup.directory.as_deref());
        machine
            .host
            .erase(&machine.data_dir, &Vec::from_iter([snapshots.as_str()].into_iter().chain(configured)))
            .await
    }
}

/// Removes the probes and cleaners that killed commands left. One that will not go must not keep a cluster alive.
async fn sweep<H: Hosts>(fleet: &Fleet<H>, machine: &Machine<H>) {
    // A file may list one host twice.
    let is_own = |name: &str| fleet.machines.values().any(|it| it.host.own_container() == Some(name));
    let sweeping = async {
        for container in machine.host.containers().await? {
            if container.purpose().is_some() && !is_own(&container.name) {
                machine.host.delete(&container.name).await?;
            }
        }
        Ok::<_, Finding>(())
    };
    if let Err(cause) = sweeping.await {
        fleet.events.warn(
            Finding::warning(
                Code::HostNotCleaned,
                "a container of an earlier command may still be on this host",
            )
            .host(machine.name())
            .evidence(format!("{}: {}", cause.message, cause.evidence))
            .remedy("Mend what Docker names, and remove it with `docker rm -f`."),
        );
    }
}

/// The log, and the copies that the API server rotated it into.
async fn remove_audit_logs<H: Hosts>(fleet: &Fleet<H>, machine: &Machine<H>) -> Result<(), Finding> {
    let Some((directory, file)) =
        fleet.cluster.api_server.audit.as_ref().and_then(|audit| audit.path.rsplit_once('/'))
    else {
        return Ok(());
    };
    let directory = format!("{}{directory}", fleet.cluster.prefix_path);
    let rotated = format!("{}-2", file.rsplit_once('.').map_or(file, |(stem, _)| stem));
    for entry in machine.host.list(&directory).await? {
        if !entry.is_dir && (entry.name == file || entry.name.starts_with(&rotated)) {
            machine.host.remove(&format!("{directory}/{}", entry.name)).await?;
        }
    }
    if directory.ends_with("/kube-audit") && machine.host.list(&directory).await?.is_empty() {
        machine.host.remove(&directory).await?;
    }
    Ok(())
}
