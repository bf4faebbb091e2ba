//! The mount table.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Mount {
    pub point: PathBuf,
    pub kind: String,
    pub shared: bool,
    /// The read-only directories of an overlay.
    pub layers: Vec<PathBuf>,
}

pub(crate) fn read() -> Result<Vec<Mount>> {
    Ok(parse(&std::fs::read("/proc/self/mountinfo").context("cannot read the mount table")?))
}

/// The mount that `path` lies in.
pub(crate) fn covering<'a>(mounts: &'a [Mount], path: &Path) -> Option<&'a Mount> {
    mounts
        .iter()
        .filter(|mount| path.starts_with(&mount.point))
        .max_by_key(|mount| mount.point.iter().count())
}

/// The root of each cgroup hierarchy: one under v2, one per group of controllers under v1.
pub(crate) fn cgroup_roots(mounts: &[Mount]) -> impl Iterator<Item = &Path> {
    let top = Path::new("/sys/fs/cgroup");
    mounts
        .iter()
        .filter(|mount| matches!(mount.kind.as_str(), "cgroup" | "cgroup2"))
        .map(|mount| mount.point.as_path())
        .filter(move |point| *point == top || point.parent() == Some(top))
}

fn parse(table: &[u8]) -> Vec<Mount> {
    let line = |line: &[u8]| {
        let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
        let dash = 6 + fields.get(6..)?.iter().position(|field| *field == b"-")?;
        let mut options = fields.get(dash + 3)?.split(|byte| *byte == b',');
        let layers = options.find_map(|option| option.strip_prefix(b"lowerdir="));
        Some(Mount {
            layers: layers.iter().flat_map(|all| all.split(|byte| *byte == b':')).map(unescape).collect(),
            point: unescape(fields[4]),
            kind: String::from_utf8_lossy(fields.get(dash + 1)?).into_owned(),
            shared: fields[6..dash].iter().any(|field| field.starts_with(b"shared:")),
        })
    };
    table.split(|byte| *byte == b'\n').filter_map(line).collect()
}

/// The kernel writes white space and backslashes in octal.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let Some((&byte, rest)) = field.split_first() {
        let digits = rest.get(..3).filter(|_| byte == b'\\').and_then(|digits| str::from_utf8(digits).ok());
        let escaped = digits.and_then(|digits| u8::from_str_radix(digits, 8).ok());
        path.push(escaped.unwrap_or(byte));
        field = if escaped.is_some() { &rest[3..] } else { rest };
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TABLE: &[u8] = b"1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw
2 1 8:2 / /var/lib rw master:3 - xfs /dev/sda2 rw
3 2 0:9 / /var/lib/kubelet/my\\040volume\\134 rw - nfs server:/ rw
4 1 0:5 / /sys/fs/cgroup ro shared:2 master:1 - tmpfs tmpfs ro
5 4 0:6 / /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw
6 1 0:7 / /run/cilium/cgroupv2 rw - cgroup2 none rw
";

    #[test]
    fn a_mount_point_with_odd_characters_is_read_as_it_is_on_disk() {
        assert_eq!(parse(TABLE)[2].point, Path::new("/var/lib/kubelet/my volume\\"));
    }

    #[test]
    fn an_overlays_layers_are_read() {
        let overlay = parse(b"1 0 0:9 / / rw - overlay overlay rw,lowerdir=/l/A:/l/B,upperdir=/u\n");
        assert_eq!(overlay[0].layers, ["/l/A", "/l/B"].map(PathBuf::from));
    }

    #[test]
    fn the_deepest_mount_covers_a_path() {
        let mounts = parse(TABLE);
        let shared = |path| covering(&mounts, Path::new(path)).unwrap().shared;
        assert!(!shared("/var/lib/kubelet"));
        assert!(shared("/var/library"));
    }

    #[test]
    fn cgroup_roots_are_found_under_both_versions() {
        assert_eq!(
            cgroup_roots(&parse(TABLE)).collect::<Vec<_>>(),
            ["/sys/fs/cgroup/cpu,cpuacct"].map(Path::new)
        );
        let unified = parse(b"4 1 0:5 / /sys/fs/cgroup rw shared:2 - cgroup2 cgroup2 rw\n");
        assert_eq!(cgroup_roots(&unified).collect::<Vec<_>>(), [Path::new("/sys/fs/cgroup")]);
    }
}
