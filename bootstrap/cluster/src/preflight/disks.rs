//! Room and speed, against what the kubelet and etcd will ask.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use keelson_core::node::{CNI_BIN_DIR, KUBELET_DIR};
use keelson_core::{Code, Finding, units};
use keelson_host::{Disk, Engine, FsyncLatency, Probe};
use keelson_spec::{Cluster, Kubelet};

use super::survey::Survey;
use super::system::refuse_new_node;

/// The kubelet's own default.
const EVICTION: &str =
    "nodefs.available<10%,nodefs.inodesFree<5%,imagefs.available<15%,imagefs.inodesFree<5%";
/// The system images, the runtime and etcd's logs, with a little to spare.
const INSTALLATION: u64 = 2 << 30;
/// etcd's guide asks for under 10 ms at p99, so a mean above it is well outside.
const SLOW_FSYNC: Duration = Duration::from_millis(10);
/// For the unpacked system images and their containers' logs.
const DOCKER_ROOM: u64 = 512 << 20;
/// Where the host's containerd keeps Docker's images, unless it is told otherwise.
const CONTAINERD_ROOT: &str = "/var/lib/containerd";

/// The disks that a node writes to besides those of its data and its kubelet.
#[derive(Debug, Clone, Default)]
pub struct OtherDisks {
    pub cni_plugins: Option<Disk>,
    /// By directory.
    pub docker: BTreeMap<String, Disk>,
}

impl OtherDisks {
    pub async fn measure(probe: &Probe, engine: &Engine) -> Result<Self, Finding> {
        let root = async {
            match engine.root_dir.starts_with('/') {
                true => probe.disk(&engine.root_dir).await.map(Some),
                false => Ok(None),
            }
        };
        let store = async {
            match engine.images_in_containerd && probe.exists(CONTAINERD_ROOT).await? {
                true => probe.disk(CONTAINERD_ROOT).await.map(Some),
                false => Ok::<_, Finding>(None),
            }
        };
        let (cni_plugins, root, store) = tokio::try_join!(probe.disk(CNI_BIN_DIR), root, store)?;
        let mut docker = BTreeMap::new();
        docker.extend(root.map(|disk| (engine.root_dir.clone(), disk)));
        docker.extend(store.map(|disk| (CONTAINERD_ROOT.to_owned(), disk)));
        Ok(Self { cni_plugins: Some(cni_plugins), docker })
    }
}

pub fn check(cluster: &Cluster, survey: &Survey) -> Vec<Finding> {
    let (measured, data_dir) = (&survey.measured, cluster.data_dir());
    let thresholds = thresholds(&cluster.kubelet);
    let disks =
        [("imagefs", data_dir.as_str(), measured.data_disk), ("nodefs", KUBELET_DIR, measured.kubelet_disk)];
    let mut findings = Vec::new();
    // These paths are mostly on one disk, which is named once.
    let mut named = BTreeSet::new();
    for (signal, path, disk) in disks {
        let Some(disk) = disk else { continue };
        let finding = unusable(path, &disk).or_else(|| pressure(&thresholds, signal, path, &disk));
        findings.extend(finding.filter(|_| named.insert(disk.device)));
    }
    for (path, disk) in &measured.other_disks.docker {
        let finding = docker_full(path, disk).filter(|_| named.insert(disk.device));
        findings.extend(finding.map(|finding| refuse_new_node(survey, finding)));
    }
    let cni_plugins = measured.other_disks.cni_plugins;
    let for_programs = [
        cni_plugins.and_then(|disk| read_only_plugins(&disk)),
        cni_plugins.and_then(|disk| no_exec(CNI_BIN_DIR, "the pod network's plugins", &disk)),
        measured
            .kubelet_disk
            .and_then(|disk| no_exec(KUBELET_DIR, "programs in pods' `emptyDir` volumes", &disk)),
    ];
    findings.extend(for_programs.into_iter().flatten().map(|finding| refuse_new_node(survey, finding)));
    if findings.is_empty() && survey.is_fresh() {
        findings.extend(measured.data_disk.and_then(|disk| small(&data_dir, &disk)));
    }
    findings.extend(measured.fsync.and_then(|latency| slow(&data_dir, latency)));
    findings
}

/// In the form of the flag, which wins over the configuration.
fn thresholds(kubelet: &Kubelet) -> String {
    if let Some(flag) = kubelet.extras.args.get("eviction-hard") {
        return flag.clone();
    }
    let Some(own) = kubelet.config.get("evictionHard").and_then(|own| own.as_object()) else {
        return EVICTION.to_owned();
    };
    let mut all: Vec<String> =
        own.iter().filter_map(|(signal, limit)| Some(format!("{signal}<{}", limit.as_str()?))).collect();
    if kubelet.config.get("mergeDefaultEvictionSettings").and_then(|merge| merge.as_bool()) == Some(true) {
        let is_left =
            |default: &&str| default.split_once('<').is_some_and(|(signal, _)| !own.contains_key(signal));
        all.extend(EVICTION.split(',').filter(is_left).map(str::to_owned));
    }
    all.join(",")
}

fn unusable(path: &str, disk: &Disk) -> Option<Finding> {
    // The runtime's programs are run from the data directory.
    let option =
        if disk.read_only { "ro" } else { (disk.no_exec && path != KUBELET_DIR).then_some("noexec")? };
    Some(
        Finding::error(Code::DiskUnusable, format!("{path} is on a file system that is mounted `{option}`"))
            .evidence(format!("see `findmnt -T {path}`; a disk with errors is remounted read-only"))
            .remedy("Mount it `rw,exec`, or put keelson's data elsewhere with `prefix_path`."),
    )
}

fn no_exec(path: &str, programs: &str, disk: &Disk) -> Option<Finding> {
    disk.no_exec.then(|| {
        Finding::error(Code::DiskNoExec, format!("{path} is on a file system that is mounted `noexec`"))
            .evidence(format!("{programs} could not run"))
            .remedy(format!(
                "As root, run `mkdir -p {path} && mount --rbind {path} {path} && mount -o remount,bind,exec {path}`. \
                 To keep it after a reboot, add the line \"{path} {path} none bind,exec 0 0\" to /etc/fstab."
            ))
    })
}

fn read_only_plugins(disk: &Disk) -> Option<Finding> {
    disk.read_only.then(|| {
        Finding::error(Code::DiskUnusable, format!("{CNI_BIN_DIR} is on a file system that is mounted `ro`"))
            .evidence("the pod network's plugins are installed there")
            .remedy(format!("Mount a writable directory at {CNI_BIN_DIR}."))
    })
}

fn docker_full(path: &str, disk: &Disk) -> Option<Finding> {
    (disk.total > 0 && disk.free < DOCKER_ROOM).then(|| {
        Finding::error(
            Code::DockerDiskFull,
            format!("Docker's disk at {path} has no room for a node's images"),
        )
        .evidence(format!(
            "{} are free, and keelson asks for {}",
            units::bytes(disk.free),
            units::bytes(DOCKER_ROOM)
        ))
        .remedy("Remove images and containers that are not needed, or give Docker a larger disk.")
    })
}

fn pressure(thresholds: &str, signal: &str, path: &str, disk: &Disk) -> Option<Finding> {
    thresholds.split(',').find_map(|threshold| {
        let (name, limit) = threshold.trim().split_once('<')?;
        let (free, total, show): (_, _, fn(u64) -> String) = match name.strip_prefix(signal)? {
            ".available" => (disk.free, disk.total, units::bytes),
            ".inodesFree" => (disk.free_inodes, disk.total_inodes, |count| format!("{count} inodes")),
            _ => return None,
        };
        let least = amount(limit, total).filter(|least| total > 0 && free < *least)?;
        Some(
            Finding::error(
                Code::DiskPressure,
                format!("the disk of {path} is so full that the kubelet evicts every pod"),
            )
            .evidence(format!(
                "{} of {} are free; `{threshold}` asks for {}",
                show(free),
                show(total),
                show(least)
            ))
            .remedy(format!(
                "Free at least {}, or set `eviction-hard` in `services.kubelet.extra_args`. A node recovers \
                     five minutes after there is room.",
                show(least - free)
            )),
        )
    })
}

/// A percentage of `total`, or a Kubernetes quantity. The kubelet reads 100% as "never".
fn amount(limit: &str, total: u64) -> Option<u64> {
    let (number, unit) =
        limit.split_at(limit.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(limit.len()));
    let number: f64 = number.parse().ok()?;
    let power =
        |prefix: &str| ["", "K", "M", "G", "T"].iter().position(|known| known.eq_ignore_ascii_case(prefix));
    let scale = match (unit, unit.strip_suffix('i')) {
        ("%", _) => (number < 100.0).then_some(total as f64 / 100.0)?,
        (_, Some(prefix)) => 1024f64.powi(power(prefix)? as i32),
        (prefix, None) => 1000f64.powi(power(prefix)? as i32),
    };
    Some((number * scale) as u64)
}

fn small(path: &str, disk: &Disk) -> Option<Finding> {
    (disk.free < INSTALLATION).then(|| {
        Finding::warning(Code::DiskSmall, format!("the disk of {path} has little room for a node"))
            .evidence(format!(
                "{} are free; a new node takes up to {}",
                units::bytes(disk.free),
                units::bytes(INSTALLATION)
            ))
            .remedy("Free some space, or put keelson's data on a larger disk with `prefix_path`.")
    })
}

fn slow(data_dir: &str, latency: FsyncLatency) -> Option<Finding> {
    let (mean, worst) = (units::duration(latency.mean), units::duration(latency.worst));
    (latency.mean > SLOW_FSYNC).then(|| {
        Finding::warning(Code::EtcdDiskSlow, format!("etcd's disk is slow: a synced write takes {mean}"))
            .component("etcd")
            .evidence(format!(
                "the mean of {} in {data_dir}/etcd, the worst being {worst}; etcd wants under {}",
                latency.samples,
                units::duration(SLOW_FSYNC)
            ))
            .remedy("Give etcd an SSD or more IOPS. keelson lengthens its waits to suit, but the cluster will be sluggish.")
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn thresholds_are_read_as_the_kubelet_reads_them() {
        for (limit, bytes) in [
            ("10%", Some(100)),
            ("1.5Gi", Some(3 << 29)),
            ("2k", Some(2000)),
            ("7", Some(7)),
            ("100%", None),
            ("lots", None),
        ] {
            assert_eq!(super::amount(limit, 1000), bytes, "{limit}");
        }
    }
}
