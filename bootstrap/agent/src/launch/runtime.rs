//! The runtimes on a host: containerd, runc, the kubelet and their tools, one directory per build.
//!
//! A runtime appears by a rename, so it is whole. It is not synced then, which would delay every start and
//! compete with etcd: until [`settle`] has run, its `STATE` file names the boot in which it can be trusted.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use keelson_core::node::RUN_DIR;

use super::host::boot_id;
use crate::tools::Tools;
use crate::{files, mounts};

const STATE: &str = "STATE";
const SYNCED: &str = "synced\n";

/// The image's `/runtime`, held open so that it can still be read from the host's file system.
pub(crate) struct Image {
    dir: File,
    id: String,
    /// Where the same directory may lie on the host, in Docker's store.
    originals: Vec<PathBuf>,
}

impl Image {
    pub(crate) fn open() -> Result<Self> {
        let mounts = mounts::read()?;
        let layers = mounts::covering(&mounts, Path::new("/")).map(|root| &root.layers);
        let originals = layers.into_iter().flatten().map(|layer| layer.join("runtime")).collect();
        Ok(Self { originals, ..Self::at(Path::new("/runtime"))? })
    }

    fn at(dir: &Path) -> Result<Self> {
        let failure = format!("cannot read {}, which only the node image has", dir.display());
        let id = fs::read_to_string(dir.join("ID")).context(failure.clone())?.trim().to_owned();
        if id.is_empty() || !id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            bail!("{failure}: {id:?} is not a runtime's ID");
        }
        Ok(Self { dir: File::open(dir).context(failure)?, id, originals: Vec::new() })
    }
}

pub(crate) struct Runtime {
    pub tools: Tools,
    /// Keeps the runtime from being pruned while none of its programs happens to run.
    _in_use: File,
}

pub(crate) fn store(data_dir: &Path) -> PathBuf {
    data_dir.join("runtime")
}

pub(crate) fn links() -> PathBuf {
    Path::new(RUN_DIR).join("runtime")
}

pub(crate) fn kept(data_dir: &Path) -> Vec<PathBuf> {
    files::children(store(data_dir)).into_iter().filter(|dir| !files::name_of(dir).starts_with('.')).collect()
}

/// The caller holds the launch lock.
pub(crate) fn install(data_dir: &Path, image: &Image) -> Result<Runtime> {
    let dir = copy_once(data_dir, image, &boot_id()?)?;
    for other in kept(data_dir) {
        link(&other)?;
    }
    let in_use = File::open(dir.join("ID")).and_then(|file| file.lock_shared().map(|()| file));
    Ok(Runtime { tools: link(&dir)?, _in_use: in_use.context("cannot mark the runtime as in use")? })
}

pub(crate) fn link(dir: &Path) -> Result<Tools> {
    let home = links().join(files::name_of(dir));
    files::link(&home, dir)?;
    Ok(Tools { home })
}

fn copy_once(data_dir: &Path, image: &Image, boot: &str) -> Result<PathBuf> {
    let dir = store(data_dir).join(&image.id);
    if fs::read_to_string(dir.join(STATE)).is_ok_and(|state| state == SYNCED || state == boot) {
        return Ok(dir);
    }
    files::make_dir(&store(data_dir))?;
    let draft = store(data_dir).join(".new");
    let copy = || {
        files::absent_is_fine(fs::remove_dir_all(&draft))?;
        files::absent_is_fine(fs::remove_dir_all(&dir))?;
        let source = PathBuf::from(format!("/proc/self/fd/{}", image.dir.as_raw_fd()));
        copy_tree(&source, image.originals.iter().find(|dir| dir.is_dir()).map(PathBuf::as_path), &draft)?;
        fs::write(draft.join(STATE), boot)?;
        fs::rename(&draft, &dir)
    };
    copy().context(format!("cannot copy the runtime to {}", dir.display()))?;
    Ok(dir)
}

/// A hard link to the file under `original` takes the place of a copy where it can, which saves writing 200 MB
/// while etcd starts. Neither side ever changes these files.
fn copy_tree(from: &Path, original: Option<&Path>, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to, kind) = (entry.path(), to.join(entry.file_name()), entry.file_type()?);
        let original = original.map(|dir| dir.join(entry.file_name()));
        if kind.is_dir() {
            copy_tree(&from, original.as_deref(), &to)?;
        } else if kind.is_symlink() {
            symlink(fs::read_link(from)?, to)?;
        } else if !original
            .is_some_and(|original| same_file(&from, &original) && fs::hard_link(original, &to).is_ok())
        {
            fs::copy(from, to)?;
        }
    }
    Ok(())
}

/// An overlay shows a file's own inode number, but a device of its own.
fn same_file(one: &Path, other: &Path) -> bool {
    let identity = |path| fs::symlink_metadata(path).map(|file| (file.ino(), file.len(), file.mtime())).ok();
    identity(one).is_some_and(|one| Some(one) == identity(other))
}

/// Syncs a runtime, so that the next boot need not copy it again.
pub(crate) fn settle(dir: &Path) -> Result<()> {
    if fs::read_to_string(dir.join(STATE)).is_ok_and(|state| state == SYNCED) {
        return Ok(());
    }
    sync_tree(dir).context(format!("cannot sync {}", dir.display()))?;
    files::write(&dir.join(STATE), SYNCED.as_bytes(), 0o644)
}

fn sync_tree(path: &Path) -> io::Result<()> {
    for child in files::children(path).iter().filter(|child| !child.is_symlink()) {
        sync_tree(child)?;
    }
    File::open(path)?.sync_all()
}

/// Removes the runtimes that no process uses; a pod's shim keeps the one it began with. The caller holds
/// the launch lock.
pub(crate) fn prune(data_dir: &Path) -> Result<()> {
    for dir in unused(data_dir) {
        // Without its state, what an interrupted removal leaves is not taken for a runtime.
        files::remove(&dir.join(STATE))?;
        files::remove(&links().join(files::name_of(&dir)))?;
        fs::remove_dir_all(&dir).context(format!("cannot remove {}", dir.display()))?;
        tracing::info!("removed the unused runtime {}", files::name_of(&dir));
    }
    Ok(())
}

fn unused(data_dir: &Path) -> Vec<PathBuf> {
    // Locks first: a launcher lets go of its lock at the moment it becomes one of the programs.
    let locked = |dir: &PathBuf| File::open(dir.join("ID")).is_ok_and(|file| file.try_lock().is_err());
    kept(data_dir).into_iter().filter(|dir| !locked(dir) && processes_from(dir).is_empty()).collect()
}

/// The processes whose program lies under `dir`.
pub(crate) fn processes_from(dir: &Path) -> Vec<i32> {
    let Ok(dir) = fs::canonicalize(dir) else { return Vec::new() };
    files::children("/proc")
        .iter()
        .filter(|process| fs::read_link(process.join("exe")).is_ok_and(|program| program.starts_with(&dir)))
        .filter_map(|process| files::name_of(process).parse().ok())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn image(dir: &Path, id: &str) -> Image {
        let dir = dir.join(format!("image-{id}"));
        fs::create_dir_all(dir.join("bin")).unwrap();
        fs::write(dir.join("ID"), format!("{id}\n")).unwrap();
        fs::write(dir.join("bin/multi"), "program").unwrap();
        symlink("multi", dir.join("bin/iptables")).unwrap();
        Image::at(&dir).unwrap()
    }

    #[test]
    fn a_copy_that_was_never_synced_is_made_again_after_a_reboot() {
        let temp = tempfile::tempdir().unwrap();
        let image = image(temp.path(), "a1");
        let program_in =
            |boot| fs::read(copy_once(temp.path(), &image, boot).unwrap().join("bin/multi")).unwrap();
        let dir = copy_once(temp.path(), &image, "first").unwrap();
        assert_eq!(fs::read_link(dir.join("bin/iptables")).unwrap(), Path::new("multi"));

        fs::write(dir.join("bin/multi"), "").unwrap();
        assert_eq!(program_in("first"), b"");
        assert_eq!(program_in("second"), b"program");

        settle(&dir).unwrap();
        fs::write(dir.join("bin/multi"), "kept").unwrap();
        assert_eq!(program_in("third"), b"kept");
    }

    #[test]
    fn only_the_images_very_own_files_are_linked() {
        let temp = tempfile::tempdir().unwrap();
        let (own, other) = (image(temp.path(), "own"), image(temp.path(), "other"));
        for (image, links) in [(own, 2), (other, 1)] {
            let image =
                Image { originals: vec![temp.path().join("absent"), temp.path().join("image-own")], ..image };
            let dir = copy_once(temp.path(), &image, "boot").unwrap();
            assert_eq!(fs::metadata(dir.join("bin/multi")).unwrap().nlink(), links);
        }
    }

    #[test]
    fn a_runtime_is_kept_while_it_is_locked_or_one_of_its_programs_runs() {
        let temp = tempfile::tempdir().unwrap();
        let [idle, locked, running] = ["idle", "locked", "running"]
            .map(|id| copy_once(temp.path(), &image(temp.path(), id), "b").unwrap());
        let lock = File::open(locked.join("ID")).unwrap();
        lock.lock_shared().unwrap();
        // Copied by another process: a file that one of our threads had open for writing may not run yet.
        let shim = running.join("bin/sleep");
        assert!(std::process::Command::new("cp").arg("/bin/sleep").arg(&shim).status().unwrap().success());
        let mut shim = std::process::Command::new(shim).arg("30").spawn().unwrap();
        let found = unused(temp.path());
        shim.kill().unwrap();
        shim.wait().unwrap();
        assert_eq!(found, [idle]);
    }
}
