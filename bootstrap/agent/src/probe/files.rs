//! Files that are whole or absent, whenever the power fails.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};

use keelson_host::protocol::{Entry, LARGEST_BODY};

/// Starts the name of what is still being written. Listings leave it out.
const PARTIAL: &str = ".keelson-partial-";

fn invalid(why: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidInput, why.into())
}

pub fn checked(path: &str) -> io::Result<&Path> {
    let parsed = Path::new(path);
    if !parsed.is_absolute() || parsed.components().any(|part| part == Component::ParentDir) {
        return Err(invalid(format!("{path} is not an absolute path without `..`")));
    }
    Ok(parsed)
}

fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        other => other.map(Some),
    }
}

pub fn parent(path: &Path) -> io::Result<&Path> {
    path.parent().ok_or_else(|| invalid("the root has no parent"))
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

pub fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    if_present(read_range(path, 0, u64::MAX))
}

pub fn read_range(path: &Path, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let mut file = File::open(path)?;
    if offset > 0 {
        file.seek(SeekFrom::Start(offset))?;
    }
    let mut bytes = Vec::new();
    // One byte over the limit makes the reply fail, where the limit itself would cut it short unseen.
    file.take(length.min(LARGEST_BODY as u64 + 1)).read_to_end(&mut bytes)?;
    Ok(bytes)
}

pub fn exists(path: &Path) -> io::Result<bool> {
    Ok(if_present(fs::metadata(path))?.is_some())
}

pub fn list(path: &Path) -> io::Result<Vec<Entry>> {
    let mut entries = Vec::new();
    for entry in if_present(fs::read_dir(path))?.into_iter().flatten() {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let metadata = if_present(fs::metadata(entry.path()).or_else(|_| entry.metadata()))?;
        if let Some(metadata) = metadata.filter(|_| !name.starts_with(PARTIAL)) {
            entries.push(Entry { name, is_dir: metadata.is_dir(), size: metadata.len() });
        }
    }
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(entries)
}

pub fn make_dir(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    make_dir(parent(path)?)?;
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if !path.is_dir() => {
            Err(io::Error::new(error.kind(), format!("{}: {error}", path.display())))
        }
        _ => sync(parent(path)?),
    }
}

pub fn append(path: &Path, bytes: &[u8]) -> io::Result<()> {
    make_dir(parent(path)?)?;
    OpenOptions::new().append(true).create(true).mode(0o600).open(path)?.write_all(bytes)
}

fn create(path: &Path, bytes: &[u8]) -> io::Result<File> {
    let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
    file.write_all(bytes)?;
    Ok(file)
}

/// Has `build` make something under another name, and then gives it this one.
fn put_in_place(path: &Path, build: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
    let directory = parent(path)?;
    make_dir(directory)?;
    let partial = directory.join(format!("{PARTIAL}{:016x}", fastrand::u64(..)));
    let placed = build(&partial).and_then(|()| fs::rename(&partial, path));
    if placed.is_err() {
        remove(&partial).ok();
    }
    placed.and_then(|()| sync(directory))
}

pub fn write(path: &Path, bytes: &[u8]) -> io::Result<()> {
    put_in_place(path, |partial| create(partial, bytes)?.sync_all())
}

pub fn write_dir(path: &Path, files: &[(String, usize)], mut body: &[u8]) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let written = put_in_place(path, |partial| {
        DirBuilder::new().mode(0o700).create(partial)?;
        let mut directories = std::collections::BTreeSet::from([PathBuf::from(partial)]);
        let mut created = Vec::new();
        for (name, length) in files {
            if !Path::new(name).components().all(|part| matches!(part, Component::Normal(_))) {
                return Err(invalid(format!("{name} does not lie inside the directory")));
            }
            let bytes = body.split_off(..*length).ok_or_else(|| invalid("the request is cut short"))?;
            let file = partial.join(name);
            make_dir(parent(&file)?)?;
            directories.insert(parent(&file)?.into());
            created.push(create(&file, bytes)?);
        }
        // Syncing after all are written lets one journal commit serve them.
        created.iter().try_for_each(File::sync_all)?;
        directories.iter().try_for_each(|directory| sync(directory))
    });
    match written {
        Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => Ok(()),
        other => other,
    }
}

pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    if fs::symlink_metadata(from)?.is_file() {
        sync(from)?;
    }
    make_dir(parent(to)?)?;
    fs::rename(from, to)?;
    sync(parent(to)?)?;
    if from.parent() == to.parent() { Ok(()) } else { sync(parent(from)?) }
}

/// Like [`rename`] for a file, but `false` if `to` exists. Of several callers with one `to`, one succeeds.
pub fn rename_if_free(from: &Path, to: &Path) -> io::Result<bool> {
    sync(from)?;
    make_dir(parent(to)?)?;
    // Unlike a rename, a link never replaces anything.
    match fs::hard_link(from, to) {
        Ok(()) => {
            sync(parent(to)?)?;
            remove(from).map(|()| true)
        }
        Err(_) if exists(to)? => Ok(false),
        // Some FUSE and SMB file systems have no hard links.
        Err(error) if matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::PermissionDenied) => {
            rename(from, to).map(|()| true)
        }
        Err(error) => Err(error),
    }
}

/// An empty variable in a caller's path must not cost the host its `/` or `/var`.
fn check_removable(path: &Path) -> io::Result<()> {
    match path.components().count() {
        0..=2 => Err(invalid(format!("{} is too near the root to remove", path.display()))),
        _ => Ok(()),
    }
}

pub fn remove(path: &Path) -> io::Result<()> {
    check_removable(path)?;
    match if_present(fs::symlink_metadata(path))? {
        Some(metadata) if metadata.is_dir() => if_present(fs::remove_dir_all(path))?,
        Some(_) => if_present(fs::remove_file(path))?,
        None => return Ok(()),
    };
    if_present(sync(parent(path)?)).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rename_to_a_free_name_replaces_nothing() {
        let top = tempfile::tempdir().unwrap();
        let [first, second, name] = ["first", "second", "below/name"].map(|name| top.path().join(name));
        fs::write(&first, "1").unwrap();
        fs::write(&second, "2").unwrap();
        assert!(rename_if_free(&first, &name).unwrap() && !rename_if_free(&second, &name).unwrap());
        assert_eq!(fs::read_to_string(&name).unwrap(), "1");
        assert_eq!((first.exists(), second.exists()), (false, true));
    }

    #[test]
    fn paths_near_the_root_are_not_removable() {
        for (path, removable) in [("/", false), ("/top/", false), ("//top/.", false), ("/top/below", true)] {
            assert_eq!(check_removable(Path::new(path)).is_ok(), removable, "{path}");
        }
    }
}
