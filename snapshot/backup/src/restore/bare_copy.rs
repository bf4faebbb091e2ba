//! The copy of a member's database that is made before a recovery changes anything.

use std::io::Write;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use keelson_core::{Code, Events, Failure, Finding};
use keelson_etcd::Member;
use keelson_format::{Keyring, Unpack};

use crate::{Located, open};

/// A bare snapshot, which unlike `snapshot save` needs no quorum. It gets its name once it is verified.
pub async fn copy_before_recovery(
    member: &Member,
    directory: &Path,
    now: Timestamp,
    events: &Events,
) -> Result<PathBuf, Failure> {
    let failed = |error: std::io::Error| {
        Finding::error(Code::StoreUnwritable, format!("cannot write a copy to {}", directory.display()))
            .caused_by(&error)
            .remedy("Give a writable directory with room for the database as --copy-to. Nothing was changed.")
    };
    let name = format!("before-recover-{}.db", now.strftime("%Y%m%dT%H%M%S%.3fZ"));
    let path = std::path::absolute(directory.join(name)).map_err(failed)?;
    std::fs::create_dir_all(directory).map_err(failed)?;
    let mut file =
        tempfile::Builder::new().prefix(".keelson-partial-").tempfile_in(directory).map_err(failed)?;
    let mut stream = member.snapshot().await?;
    while let Some(chunk) = stream.next().await? {
        file.write_all(&chunk).map_err(failed)?;
    }
    file.as_file().sync_all().map_err(failed)?;
    open(&Located::file(file.path()), &Keyring::default(), Unpack::Temporary).await?;
    file.persist(&path).map_err(|error| failed(error.error))?;
    events.step(format!("copied {} to {}", member.endpoint(), path.display()));
    Ok(path)
}
