//! Ending pods without the runtime that started them, and removing what the kernel keeps for them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use keelson_core::node::{CONTAINERD_STATE, SHIM_CGROUP};
use keelson_core::{Events, Finding, Pace, Progress, Wait};
use nix::sys::signal::{Signal, kill as signal};
use nix::unistd::Pid;

use super::tenancy::{Arrival, Database};
use super::{incomplete, mount_points, tree};
use crate::launch::runtime;
use crate::tools::Tools;
use crate::{files, mounts};

const SYSTEMD_SLICE: &str = "kubepods.slice";
const POD_CGROUPS: [&str; 2] = ["kubepods", SYSTEMD_SLICE];
const ALL_CGROUPS: [&str; 3] = [SHIM_CGROUP, "kubepods", SYSTEMD_SLICE];
/// For pods that could not be drained away.
const GRACE: Duration = Duration::from_secs(10);

/// Children come before their parents.
fn cgroups(tops: &[&str]) -> Result<Vec<PathBuf>> {
    fn walk(group: PathBuf, found: &mut Vec<PathBuf>) {
        if group.is_dir() {
            files::children(&group).into_iter().for_each(|child| walk(child, found));
            found.push(group);
        }
    }
    let mut found = Vec::new();
    for root in mounts::cgroup_roots(&mounts::read()?) {
        for name in tops {
            walk(root.join(name.trim_start_matches('/')), &mut found);
        }
    }
    Ok(found)
}

/// Those of any runtime's pods and, with `data_dir`, those of keelson's runtime itself.
fn processes(data_dir: Option<&Path>) -> Result<Vec<i32>> {
    let mut all = data_dir.map(|dir| runtime::processes_from(&runtime::store(dir))).unwrap_or_default();
    for group in cgroups(if data_dir.is_some() { &ALL_CGROUPS } else { &POD_CGROUPS })? {
        let members = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
        all.extend(members.lines().filter_map(|pid| pid.parse::<i32>().ok()));
    }
    // A process outside our PID namespace is listed as 0, which to `kill` means our own group.
    all.retain(|pid| *pid > 1 && *pid != Pid::this().as_raw());
    all.sort_unstable();
    all.dedup();
    Ok(all)
}

/// Asks the pods to end, and gives them a while.
pub(super) async fn terminate() -> Result<()> {
    let began = Instant::now();
    for pid in processes(None)? {
        let _ = signal(Pid::from_raw(pid), Signal::SIGTERM);
    }
    while !processes(None)?.is_empty() && began.elapsed() < GRACE {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

pub(super) async fn kill(data_dir: Option<&Path>) -> Result<(), Finding> {
    let look = || async {
        match processes(data_dir) {
            Ok(left) if left.is_empty() => Progress::Done(()),
            Ok(left) => {
                for pid in &left {
                    let _ = signal(Pid::from_raw(*pid), Signal::SIGKILL);
                }
                Progress::Pending(format!("the processes {left:?} were killed and are still there"))
            }
            Err(error) => Progress::Failed(incomplete(&error)),
        }
    };
    Wait::new("the pods to end", &Pace::default(), &Events::discard()).until(look).await.map_err(|finding| {
        finding.remedy(
            "They are stuck in the kernel, often on a volume. Reboot, and run `keelson remove` again.",
        )
    })
}

pub(super) async fn remove_cgroups(tools: &Tools) -> Result<()> {
    if Path::new("/run/systemd/system").exists() {
        // Or systemd would make the slice's directories again. It fails where there is no such slice.
        let _ = tools.run("systemctl", &["stop", SYSTEMD_SLICE], "").await;
    }
    let remove = |group: &PathBuf| {
        files::absent_is_fine(fs::remove_dir(group)).context(format!("cannot remove {}", group.display()))
    };
    cgroups(&ALL_CGROUPS)?.iter().try_for_each(remove)
}

pub(super) fn remove_namespaces(database: &Database, arrival: Arrival) -> Result<()> {
    let Ok(dir) = fs::canonicalize("/var/run/netns") else { return Ok(()) };
    let mounted = mount_points()?;
    for namespace in files::children(&dir) {
        let name = files::name_of(&namespace);
        if name.starts_with("cni-") && database.has_namespace(name) {
            if mounted.contains(&namespace) {
                tree::detach(&namespace)?;
            }
            files::remove(&namespace)?;
        }
    }
    arrival.remove_if_unused(&dir);
    Ok(())
}

/// Every containerd on a host, Docker's too, keeps its shims' sockets in one directory.
pub(super) fn remove_shim_sockets() -> Result<()> {
    let namespaces = files::children(Path::new(CONTAINERD_STATE).join("io.containerd.runtime.v2.task"));
    for task in namespaces.iter().flat_map(files::children) {
        let address = fs::read_to_string(task.join("address")).unwrap_or_default();
        if let Some(socket) = address.trim().strip_prefix("unix://").map(Path::new)
            && socket.parent() == Some(Path::new("/run/containerd/s"))
        {
            files::remove(socket)?;
        }
    }
    Ok(())
}
