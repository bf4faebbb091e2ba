//! Takes keelson off hosts. Snapshots stay, and so do the images in Docker.

use keelson_core::{Failure, Finding};
use keelson_plan::state::holds_state;
use serde_json::Value;
use tokio::io::AsyncReadExt;

use crate::api::{items, text};
use crate::{Machine, Site, all_ok, containers, each};

/// Cleans every host of the file. The state goes last, so that a run that is cut off still knows whose they are.
pub async fn remove(site: &Site) -> Result<(), Failure> {
    let listed = |machine: &&Machine| site.cluster.node(machine.name()).is_some();
    let (holders, workers): (Vec<_>, Vec<_>) =
        site.machines.values().filter(listed).partition(|it| holds_state(&it.node.roles));
    for machines in [workers, holders] {
        let clean = async |machine: &Machine| {
            clean(site, machine).await.map(|()| site.events.on(machine.name()).step("cleaned"))
        };
        all_ok(each(machines.into_iter().map(clean)).await)?;
    }
    for name in site
        .state()
        .iter()
        .flat_map(|state| state.nodes.keys())
        .filter(|name| site.cluster.node(name).is_none())
    {
        let warning =
            Finding::warning("host-not-cleaned", "this node is not in the file, and was left as it is");
        site.events.warn(
            warning
                .host(name)
                .evidence("the cluster state lists it")
                .remedy("Run `keelson remove` with a file that lists it."),
        );
    }
    match site.missing_hosts() {
        findings if findings.is_empty() => Ok(()),
        findings => Err(findings.into()),
    }
}

pub(crate) async fn clean(site: &Site, machine: &Machine) -> Result<(), Finding> {
    site.events.on(machine.name()).status("removing containers, pods and data");
    let ours: Vec<_> =
        containers::list(&machine.host).await?.into_iter().filter(|it| it.cluster().is_some()).collect();
    each(ours.iter().map(|container| machine.kill_container(&container.name)))
        .await
        .into_iter()
        .collect::<Result<(), _>>()?;
    machine.probe.discard_others().await;
    if !ours.is_empty() {
        remove_audit_logs(site, machine).await?;
    }
    let snapshots = machine.path("snapshots");
    let mut args = vec!["clean", "--data-dir", &machine.data_dir, "--keep", &snapshots];
    let configured = site.cluster.backup.iter().filter_map(|backup| backup.directory.as_deref());
    args.extend(configured.flat_map(|directory| ["--keep", directory]));
    let mut cleaner = machine.host.run_attached(&machine.seed, "clean", &args).await?;
    let mut output = String::new();
    let read = cleaner.output.read_to_string(&mut output).await;
    // It removes itself; this only keeps a container of ours from outliving the command.
    let _ = machine.kill_container(&cleaner.container).await;
    let report = serde_json::from_str::<Value>(&output).ok().filter(|_| read.is_ok());
    let problems: Vec<_> = match &report {
        Some(report) => items(&report["findings"])
            .map(|it| format!("{}: {}", text(&it["message"]), text(&it["evidence"])))
            .collect(),
        None => vec![format!(
            "the cleaner gave no report: {}",
            cleaner.stderr.lock().map(|it| it.clone()).unwrap_or_default()
        )],
    };
    if problems.is_empty() {
        return Ok(());
    }
    Err(Finding::error("host-not-cleaned", "some of keelson's things are still on this host")
        .host(machine.name())
        .evidence(problems.join("\n"))
        .remedy("Stop what holds them, and run the command again."))
}

/// The log, and the copies that the API server rotated it into.
async fn remove_audit_logs(site: &Site, machine: &Machine) -> Result<(), Finding> {
    let Some((directory, file)) =
        site.cluster.api_server.audit.as_ref().and_then(|audit| audit.path.rsplit_once('/'))
    else {
        return Ok(());
    };
    let directory = format!("{}{directory}", site.cluster.prefix_path);
    let rotated = format!("{}-2", file.rsplit_once('.').map_or(file, |(stem, _)| stem));
    for entry in machine.probe.list(&directory).await? {
        if !entry.is_dir && (entry.name == file || entry.name.starts_with(&rotated)) {
            machine.probe.remove(&format!("{directory}/{}", entry.name)).await?;
        }
    }
    if directory.ends_with("/kube-audit") && machine.probe.list(&directory).await?.is_empty() {
        machine.probe.remove(&directory).await?;
    }
    Ok(())
}
