//! A directory that passes from one program to another, and back. It is never copied: a stale copy of an etcd
//! member's data must not exist.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, chown, lchown, symlink};
use std::path::Path;

use super::files;

pub fn take(from: &Path, to: &Path) -> io::Result<()> {
    // A relative link would lead nowhere from its new place.
    if !from.is_symlink() {
        match files::rename(from, to) {
            Err(error) if matches!(error.kind(), ErrorKind::CrossesDevices | ErrorKind::ResourceBusy) => {}
            outcome => return outcome,
        }
    }
    // Only an empty directory gives way to the link.
    files::make_dir(to)?;
    fs::remove_dir(to)?;
    symlink(fs::canonicalize(from)?, to)?;
    files::sync(files::parent(to)?)
}

pub fn give_back(from: &Path, to: &Path) -> io::Result<()> {
    let directory = fs::metadata(from)?;
    give_to(from, directory.uid(), directory.gid())?;
    if from.is_symlink() {
        return files::remove(from);
    }
    // Its first program has been started meanwhile, and has made itself another.
    if !files::list(to)?.is_empty() {
        files::rename(to, &to.with_extension(format!("set-aside-{:08x}", fastrand::u32(..))))?;
    }
    files::rename(from, to)
}

pub fn give(directory: &Path, user: u32, group: u32) -> io::Result<()> {
    give_to(directory, user, group)?;
    chown(directory, Some(user), Some(group))
}

fn give_to(directory: &Path, user: u32, group: u32) -> io::Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        lchown(entry.path(), Some(user), Some(group))?;
        if entry.file_type()?.is_dir() {
            give_to(&entry.path(), user, group)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_comes_back_with_what_was_written_meanwhile_and_a_stranger_in_its_place_is_kept() {
        let temp = tempfile::tempdir().unwrap();
        let (theirs, ours) = (temp.path().join("etcd"), temp.path().join("keelson/etcd"));
        files::write(&theirs.join("member/old"), b"").unwrap();
        take(&theirs, &ours).unwrap();
        assert!(!theirs.exists());
        files::write(&ours.join("member/new"), b"").unwrap();
        files::write(&theirs.join("member/stranger"), b"").unwrap();

        give_back(&ours, &theirs).unwrap();
        let names = |path: &Path| Vec::from_iter(files::list(path).unwrap().into_iter().map(|it| it.name));
        assert_eq!(names(&theirs.join("member")), ["new", "old"]);
        assert!(!ours.exists() && names(temp.path())[1].starts_with("etcd.set-aside-"));
    }

    #[test]
    fn a_directory_that_lies_elsewhere_stays_there() {
        let temp = tempfile::tempdir().unwrap();
        let [disk, theirs, ours] = ["disk", "etcd", "keelson/etcd"].map(|name| temp.path().join(name));
        files::make_dir(&disk).unwrap();
        symlink("disk", &theirs).unwrap();
        take(&theirs, &ours).unwrap();
        files::write(&ours.join("new"), b"").unwrap();
        assert!(disk.join("new").exists());
        give_back(&ours, &theirs).unwrap();
        assert!(theirs.join("new").exists() && !ours.is_symlink());
    }
}
