//! Room and speed, against what the kubelet and etcd will ask.

use std::time::Duration;

use keelson_core::node::KUBELET_DIR;
use keelson_core::{Code, Finding, units};
use keelson_host::{Disk, FsyncLatency};
use keelson_spec::{Cluster, Kubelet};

use super::survey::Survey;

/// The kubelet's own default.
const EVICTION: &str =
    "nodefs.available<10%,nodefs.inodesFree<5%,imagefs.available<15%,imagefs.inodesFree<5%";
/// The system images, the runtime and etcd's logs, with a little to spare.
const INSTALLATION: u64 = 2 << 30;
/// etcd's guide asks for under 10 ms at p99, so a mean above it is well outside.
const SLOW_FSYNC: Duration = Duration::from_millis(10);

pub fn check(cluster: &Cluster, survey: &Survey) -> Vec<Finding> {
    let (measured, data_dir) = (&survey.measured, cluster.data_dir());
    let thresholds = thresholds(&cluster.kubelet);
    let disks =
        [("imagefs", data_dir.as_str(), measured.data_disk), ("nodefs", KUBELET_DIR, measured.kubelet_disk)];
    let mut findings = Vec::new();
    let mut named = None;
    for (signal, path, disk) in disks {
        let Some(disk) = disk else { continue };
        let finding = unusable(path, &disk).or_else(|| pressure(&thresholds, signal, path, &disk));
        // Both paths are mostly on one disk, which is named once.
        if let Some(finding) = finding.filter(|_| named != Some(disk.device)) {
            named = Some(disk.device);
            findings.push(finding);
        }
    }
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
