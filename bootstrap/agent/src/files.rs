//! Small steps on the host's file system, each safe to repeat.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub(crate) fn make_dir(path: &Path) -> Result<()> {
    fs::create_dir_all(path).context(format!("cannot create {}", path.display()))
}

/// The entries of a directory, or none if it cannot be read.
pub(crate) fn children(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

pub(crate) fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// Readers see the old content or the new. A file that is right already is not touched.
pub(crate) fn write(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    let has_mode = fs::metadata(path).is_ok_and(|old| old.permissions().mode() & 0o777 == mode);
    if has_mode && fs::read(path).is_ok_and(|old| old == content) {
        return Ok(());
    }
    replace(path, |draft| {
        fs::write(draft, content)?;
        fs::set_permissions(draft, fs::Permissions::from_mode(mode))
    })
}

pub(crate) fn link(path: &Path, target: &Path) -> Result<()> {
    if fs::read_link(path).is_ok_and(|old| old == target) {
        return Ok(());
    }
    replace(path, |draft| symlink(target, draft))
}

/// Where a file is written before it gets its name, and what a writer that is killed leaves.
pub(crate) fn draft_of(path: &Path) -> PathBuf {
    path.with_file_name(format!(".{}.new", name_of(path)))
}

fn replace(path: &Path, make: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    if let Some(parent) = path.parent() {
        make_dir(parent)?;
    }
    let draft = draft_of(path);
    remove(&draft)?;
    make(&draft).and_then(|()| fs::rename(&draft, path)).context(format!("cannot write {}", path.display()))
}

pub(crate) fn remove(path: &Path) -> Result<()> {
    absent_is_fine(fs::remove_file(path)).context(format!("cannot remove {}", path.display()))
}

pub(crate) fn absent_is_fine(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
