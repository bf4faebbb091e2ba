//! Takes keelson off hosts. Snapshots stay, and so do the images in Docker.

use keelson_core::{Code, Failure, Finding};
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
        each(machines.iter().map(|machine| sweep(site, machine))).await;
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
            Finding::warning(Code::HostNotCleaned, "this node is not in the file, and was left as it is");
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

/// Removes the probes and cleaners that killed commands left. One that will not go must not keep a cluster alive.
pub(crate) async fn sweep(site: &Site, machine: &Machine) {
    // A file may list one host twice.
    let is_own = |name: &str| site.machines.values().any(|it| it.probe.container() == Some(name));
    let sweeping = async {
        for container in containers::list(&machine.host).await? {
            if container.purpose().is_some() && !is_own(&container.name) {
                machine.kill_container(&container.name).await?;
            }
        }
        Ok::<_, Finding>(())
    };
    if let Err(cause) = sweeping.await {
        site.events.warn(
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

pub(crate) async fn clean(site: &Site, machine: &Machine) -> Result<(), Finding> {
    site.events.on(machine.name()).status("removing containers, pods and data");
    let ours: Vec<_> =
        containers::list(&machine.host).await?.into_iter().filter(|it| it.cluster().is_some()).collect();
    each(ours.iter().map(|container| machine.kill_container(&container.name)))
        .await
        .into_iter()
        .collect::<Result<(), _>>()?;
    // The directory outlasts the containers, which a run that was cut off may have removed.
    if !ours.is_empty() || machine.probe.exists(&machine.path("components")).await? {
        remove_audit_logs(site, machine).await?;
    }
    let snapshots = machine.path("snapshots");
    let mut args = vec!["clean", "--data-dir", &machine.data_dir, "--keep", &snapshots];
    let configured = site.cluster.backup.iter().filter_map(|backup| backup.directory.as_deref());
    args.extend(configured.flat_map(|directory| ["--keep", directory]));
    let mut cleaner = machine.host.run_attached(&machine.seed, containers::CLEANER, &args).await?;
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
    Err(Finding::error(Code::HostNotCleaned, "some of keelson's things are still on this host")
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
