//! What lies beside the cluster file: the kubeconfig and the recovery key.

use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use keelson_core::{Code, Finding, Secret};
use keelson_format::RecoveryKey;

/// `.` for a bare name, whose parent is an empty path that cannot be opened.
pub fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// As RKE names it: `kube_config_` and the cluster file's whole name.
pub fn kubeconfig_path(config: &Path) -> PathBuf {
    config.with_file_name(format!("kube_config_{}", config.file_name().unwrap_or_default().to_string_lossy()))
}

pub fn recovery_key_path(config: &Path) -> PathBuf {
    config.with_file_name("recovery.key")
}

pub fn read_recovery_key(config: &Path) -> Result<Option<RecoveryKey>, Finding> {
    let path = recovery_key_path(config);
    match keelson_core::text::read(&path) {
        Ok(text) => RecoveryKey::parse(&text).map(Some),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(failed("read", &path, &error)),
    }
}

/// Atomically, with mode 0600, and owned by the directory's owner: in the container we are root, and they are not.
pub fn write_private(path: &Path, text: &Secret) -> Result<(), Finding> {
    write_private_bytes(path, format!("{}\n", text.expose().trim_end()).as_bytes())
}

pub(crate) fn write_private_bytes(path: &Path, bytes: &[u8]) -> Result<(), Finding> {
    let directory = directory_of(path);
    let write = || {
        let mut file = tempfile::Builder::new().prefix(".keelson-").tempfile_in(directory)?;
        file.write_all(bytes)?;
        let owner = directory.metadata()?;
        // Only root may give a file away, and anyone else owns it already.
        let _ = std::os::unix::fs::fchown(file.as_file(), Some(owner.uid()), Some(owner.gid()));
        file.as_file().sync_all()?;
        file.persist(path)?;
        std::fs::File::open(directory)?.sync_all()
    };
    write().map_err(|error| failed("write", path, &error))
}

fn failed(doing: &str, path: &Path, error: &std::io::Error) -> Finding {
    Finding::error(Code::LocalFile, format!("cannot {doing} {}", path.display()))
        .caused_by(error)
        .remedy("Check the directory's permissions and free space, and that it is not mounted read-only.")
}
