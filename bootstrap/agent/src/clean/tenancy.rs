//! Which things in the places that a node shares with other programs are the node's.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};

use crate::launch::runtime;

/// When the host became a node. The file system keeps this, so it is known whichever release made the node.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Arrival(Option<SystemTime>);

impl Arrival {
    /// The components' files are written before any of them starts, and so before anything outside `data_dir`.
    pub(super) fn of(data_dir: &Path) -> Self {
        Self(
            [data_dir.join("components"), runtime::store(data_dir)].iter().filter_map(|dir| birth(dir)).min(),
        )
    }

    /// `None` where a file system keeps no times of birth.
    pub(super) fn came_after(self, path: &Path) -> Option<bool> {
        Some(birth(path)? < self.0?)
    }

    /// Removes a directory that is empty and is known to have come with the node.
    pub(super) fn remove_if_unused(self, dir: &Path) {
        if self.came_after(dir) == Some(false) {
            // It fails if anyone else has put something there.
            let _ = fs::remove_dir(dir);
        }
    }
}

fn birth(path: &Path) -> Option<SystemTime> {
    fs::symlink_metadata(path).and_then(|found| found.created()).ok()
}

/// The database of the node's containerd. Other runtimes name their things alike; ours are those that it mentions.
pub(super) struct Database(String);

impl Database {
    pub(super) fn read(data_dir: &Path) -> Result<Self> {
        let path = data_dir.join("containerd/io.containerd.metadata.v1.bolt/meta.db");
        match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self(String::new())),
            read => Ok(Self(
                String::from_utf8_lossy(&read.context(format!("cannot read {}", path.display()))?).into(),
            )),
        }
    }

    pub(super) fn has_namespace(&self, name: &str) -> bool {
        self.0.contains(&format!("netns/{name}"))
    }

    /// Whether `text` holds the ID of one of the node's pods or containers.
    pub(super) fn has_id_in(&self, text: &str) -> bool {
        text.split(|letter: char| !letter.is_ascii_hexdigit()).any(|id| id.len() == 64 && self.0.contains(id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_id_that_the_database_mentions_is_ours() {
        let (ours, theirs) = ("a".repeat(64), "b".repeat(64));
        let database = Database(format!("\0{ours}\0web"));
        assert!(database.has_id_in(&format!("cni-loopback-{ours}-lo")));
        assert!(!database.has_id_in(&format!("cni-loopback-{theirs}-lo")) && !database.has_id_in("web"));
    }
}
