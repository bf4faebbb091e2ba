//! A file that the user names for a command to write.

use std::io::ErrorKind;
use std::path::Path;

use keelson_cluster::files;
use keelson_core::{Code, Finding};

use crate::mounts;

pub struct Kind {
    pub name: &'static str,
    /// Of the refusal.
    pub code: Code,
    /// Whether a plain file is an output of this kind.
    pub recognises: fn(&Path) -> bool,
}

/// Only an earlier output of its kind is replaced: a slip must not cost the cluster file or the recovery key.
pub fn check(path: &Path, kind: &Kind) -> Result<(), Finding> {
    let (name, directory) = (kind.name, files::directory_of(path));
    mounts::check_output(directory)?;
    let evidence = match path.symlink_metadata() {
        _ if !directory.is_dir() => format!("{} is not a directory", directory.display()),
        // Outputs are renamed into place, which would replace a link or a device, and not write to it.
        Ok(found) if !found.is_file() => "a directory, a link or a device is there already".to_owned(),
        Ok(found) if found.len() > 0 && !(kind.recognises)(path) => {
            format!("a file that is not a {name} is there already")
        }
        Err(error) if error.kind() != ErrorKind::NotFound => error.to_string(),
        _ => return Ok(()),
    };
    Err(Finding::error(kind.code, format!("cannot write the {name} to {}", path.display()))
        .evidence(evidence)
        .remedy("Name a new file in a directory that exists."))
}
