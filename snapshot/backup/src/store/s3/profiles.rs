//! Notices that the files of AWS profiles have been renewed. The SDK reads them only once.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

/// How the credentials file and the config file stand. One that cannot be looked at is `None`, and the SDK says why.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Profiles([Option<Version>; 2]);

#[derive(Debug, Clone, PartialEq, Eq)]
struct Version {
    inode: u64,
    size: u64,
    modified: SystemTime,
}

impl Profiles {
    pub fn now() -> Self {
        Self([
            version("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
            version("AWS_CONFIG_FILE", "~/.aws/config"),
        ])
    }
}

/// Links are followed, which is how Kubernetes renews a mounted Secret.
fn version(variable: &str, default: &str) -> Option<Version> {
    let path = PathBuf::from(std::env::var_os(variable).unwrap_or_else(|| default.into()));
    let file = match path.strip_prefix("~") {
        Ok(rest) => PathBuf::from(std::env::var_os("HOME")?).join(rest).metadata(),
        Err(_) => path.metadata(),
    };
    let file = file.ok()?;
    Some(Version { inode: file.ino(), size: file.len(), modified: file.modified().ok()? })
}
