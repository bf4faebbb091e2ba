//! Removing directory trees in which users' volumes may be mounted.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use nix::mount::{MntFlags, MsFlags, mount, umount2};

use super::mount_points;
use super::tenancy::Arrival;
use crate::files;

/// The kubelet mounts nothing directly in its directory, so these are an administrator's.
pub(super) fn mounted_directly_in(dir: &Path) -> Result<Vec<PathBuf>> {
    let Ok(dir) = fs::canonicalize(dir) else { return Ok(Vec::new()) };
    let mut points = mount_points()?;
    points.retain(|point| point.parent() == Some(&dir));
    Ok(points)
}

/// Unmounts what lies under `root`, but not `root` itself: that mount is an administrator's, as are `spared`.
pub(super) fn unmount_below(root: &Path, spared: &[PathBuf]) -> Result<()> {
    let Ok(root) = fs::canonicalize(root) else { return Ok(()) };
    let mut before = usize::MAX;
    loop {
        let mut points = mount_points()?;
        points.retain(|point| point.starts_with(&root) && *point != root && !spared.contains(point));
        // Outermost first. Mounts can be stacked, hence the rounds.
        points.sort();
        let outcomes: Vec<_> = points.iter().map(|point| detach(point)).collect();
        if points.is_empty() || points.len() >= before {
            return outcomes.into_iter().collect();
        }
        before = points.len();
    }
}

/// Does not wait for users of the mount, nor for a file server that is gone.
pub(super) fn detach(point: &Path) -> Result<()> {
    // Otherwise, what is mounted inside a bind of the host's directory would be unmounted there as well.
    mount(None::<&str>, point, None::<&str>, MsFlags::MS_PRIVATE | MsFlags::MS_REC, None::<&str>)
        .and_then(|()| umount2(point, MntFlags::MNT_DETACH | MntFlags::UMOUNT_NOFOLLOW))
        .context(format!("cannot unmount {}", point.display()))
}

pub(super) struct Eraser {
    keep: Vec<PathBuf>,
    arrival: Arrival,
}

impl Eraser {
    pub(super) fn keeping(keep: &[PathBuf]) -> Self {
        // A kept path may be a link, or lie behind one: each link on the way stays, as does the real directory.
        let spellings = |path: &PathBuf| {
            let resolved =
                |above: &Path| Some(fs::canonicalize(above).ok()?.join(path.strip_prefix(above).ok()?));
            path.ancestors().filter_map(resolved).collect::<Vec<_>>()
        };
        Self { keep: keep.iter().flat_map(spellings).collect(), arrival: Arrival::default() }
    }

    /// For a tree that the host may have had before it was a node, such as one with an administrator's seccomp
    /// profiles. What has no known age goes, since the kubelet keeps credentials there.
    pub(super) fn sparing_older_than(&self, arrival: Arrival) -> Self {
        Self { keep: self.keep.clone(), arrival }
    }

    pub(super) fn also_keeping(mut self, paths: Vec<PathBuf>) -> Self {
        self.keep.extend(paths);
        self
    }

    fn was_there_before(&self, path: &Path) -> bool {
        self.arrival.came_after(path) == Some(true)
    }

    /// Never enters a mount below `root`, nor follows a link below it. If `root` is a mount or a link, it is
    /// emptied and stays.
    pub(super) fn erase(&self, root: &Path) -> Result<()> {
        self.erase_around(root, &mount_points()?)
    }

    fn erase_around(&self, root: &Path, mounts: &[PathBuf]) -> Result<()> {
        let Ok(real) = fs::canonicalize(root) else { return Ok(()) };
        let mut blocked = Vec::new();
        if !self.is_kept(&real)
            && self.empty(&real, mounts, &mut blocked)?
            && !root.is_symlink()
            && !mounts.contains(&real)
            && !self.was_there_before(&real)
        {
            fs::remove_dir(&real).context(format!("cannot remove {}", real.display()))?;
        }
        match blocked.first() {
            None => Ok(()),
            Some(point) => {
                let why = format!("{} is a mount point, and what is in it was not touched", point.display());
                Err(anyhow!("cannot remove all of {}: {why}", root.display()))
            }
        }
    }

    fn is_kept(&self, path: &Path) -> bool {
        self.keep.iter().any(|kept| path.starts_with(kept))
    }

    /// Whether nothing is left in `dir`.
    fn empty(&self, dir: &Path, mounts: &[PathBuf], blocked: &mut Vec<PathBuf>) -> Result<bool> {
        let mut emptied = true;
        for path in files::children(dir) {
            let holds = |inner: &PathBuf| inner.starts_with(&path);
            let (holds_kept, is_dir) = (self.keep.iter().any(holds), path.is_dir() && !path.is_symlink());
            if self.is_kept(&path) || holds_kept && (!is_dir || mounts.contains(&path)) {
                emptied = false;
            } else if mounts.contains(&path) {
                emptied = false;
                blocked.extend(
                    fs::read_dir(&path).map_or(true, |mut inside| inside.next().is_some()).then_some(path),
                );
            } else if self.was_there_before(&path) {
                emptied = false;
                if is_dir {
                    self.empty(&path, mounts, blocked)?;
                }
            } else if !is_dir {
                files::remove(&path)?;
            } else if (holds_kept || mounts.iter().any(holds)) && !self.empty(&path, mounts, blocked)? {
                emptied = false;
            } else {
                files::absent_is_fine(fs::remove_dir_all(&path))
                    .context(format!("cannot remove {}", path.display()))?;
            }
        }
        Ok(emptied)
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn tree(paths: &[&str]) -> (tempfile::TempDir, PathBuf) {
        let temp = tempfile::tempdir().unwrap();
        let top = fs::canonicalize(temp.path()).unwrap();
        for path in paths {
            files::write(&top.join(path), b"data", 0o600).unwrap();
        }
        (temp, top)
    }

    #[test]
    fn a_volume_that_is_still_mounted_is_named_and_not_entered() {
        let (_temp, top) =
            tree(&["kubelet/pods/a/volume/precious", "kubelet/pods/a/hosts", "kubelet/pods/b/hosts"]);
        let volume = top.join("kubelet/pods/a/volume");
        let error = Eraser::keeping(&[]).erase_around(&top.join("kubelet"), std::slice::from_ref(&volume));
        assert!(format!("{:#}", error.unwrap_err()).contains("pods/a/volume is a mount point"));
        assert!(volume.join("precious").exists());
        assert!(!top.join("kubelet/pods/a/hosts").exists() && !top.join("kubelet/pods/b").exists());
    }

    #[test]
    fn what_the_host_had_before_it_was_a_node_stays() {
        let (_temp, top) = tree(&["kubelet/seccomp/audit.json", "kubelet/pods/former/hosts"]);
        // Times of birth are as coarse as the kernel's tick.
        std::thread::sleep(std::time::Duration::from_millis(30));
        for path in ["keelson/components/kubelet/config", "kubelet/pki/key", "kubelet/pods/ours/hosts"] {
            files::write(&top.join(path), b"data", 0o600).unwrap();
        }
        let eraser = Eraser::keeping(&[]).sparing_older_than(Arrival::of(&top.join("keelson")));
        eraser.erase_around(&top.join("kubelet"), &[]).unwrap();
        assert!(
            top.join("kubelet/seccomp/audit.json").exists() && top.join("kubelet/pods/former/hosts").exists()
        );
        assert!(!top.join("kubelet/pki").exists() && !top.join("kubelet/pods/ours").exists());
    }

    #[test]
    fn links_are_removed_and_not_followed() {
        let (_temp, top) = tree(&["data/file", "home/precious"]);
        symlink(top.join("home"), top.join("data/link")).unwrap();
        Eraser::keeping(&[]).erase_around(&top.join("data"), &[]).unwrap();
        assert!(top.join("home/precious").exists() && !top.join("data").exists());
    }

    #[test]
    fn kept_directories_survive_however_they_are_reached() {
        let (_temp, top) =
            tree(&["disk/state/key", "disk/deep/snapshots/one", "disk/deep/other", "disk/real/two"]);
        symlink(top.join("disk"), top.join("data")).unwrap();
        symlink("real", top.join("disk/linked")).unwrap();
        let eraser = Eraser::keeping(&[
            top.join("data/deep/snapshots"),
            top.join("data/linked"),
            top.join("data/none"),
        ]);
        eraser.erase_around(&top.join("data"), &[]).unwrap();
        assert!(top.join("data/deep/snapshots/one").exists() && top.join("data/linked/two").exists());
        assert!(!top.join("disk/state").exists() && !top.join("disk/deep/other").exists());
    }

    #[test]
    fn a_root_with_a_disk_of_its_own_is_emptied_and_stays() {
        let (_temp, top) = tree(&["data/etcd/member/db"]);
        let mounts = [top.join("data/etcd")];
        for root in ["data/etcd", "data"] {
            Eraser::keeping(&[]).erase_around(&top.join(root), &mounts).unwrap();
        }
        assert!(mounts[0].exists() && files::children(&mounts[0]).is_empty());
    }
}
