//! The CNI plugins in `/opt/cni/bin`, a directory shared with network addons and the host's own packages.
//!
//! A plugin there is keelson's if it equals one in a kept runtime. Any other is left alone.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use keelson_core::node::CNI_BIN_DIR;

use super::runtime;
use crate::files;

/// The caller holds the launch lock.
pub(crate) fn install(data_dir: &Path, runtime: &Path) -> Result<()> {
    install_into(Path::new(CNI_BIN_DIR), data_dir, runtime)
}

fn install_into(dir: &Path, data_dir: &Path, runtime: &Path) -> Result<()> {
    for plugin in files::children(runtime.join("cni")) {
        let target = dir.join(files::name_of(&plugin));
        // A power cut soon after the copy leaves an empty file.
        if !fs::metadata(&target).is_ok_and(|file| file.len() > 0) || is_ours(&target, data_dir) {
            files::write(
                &target,
                &fs::read(&plugin).context(format!("cannot read {}", plugin.display()))?,
                0o755,
            )?;
        }
    }
    Ok(())
}

/// With the drafts that a killed installation may have left.
pub(crate) fn installed(data_dir: &Path) -> Vec<PathBuf> {
    let carried =
        runtime::kept(data_dir).into_iter().flat_map(|runtime| files::children(runtime.join("cni")));
    let drafts = carried.map(|plugin| files::draft_of(&Path::new(CNI_BIN_DIR).join(files::name_of(&plugin))));
    files::children(CNI_BIN_DIR)
        .into_iter()
        .filter(|plugin| is_ours(plugin, data_dir))
        .chain(drafts)
        .collect()
}

fn is_ours(plugin: &Path, data_dir: &Path) -> bool {
    runtime::kept(data_dir).iter().any(|runtime| {
        let ours = fs::read(runtime.join("cni").join(files::name_of(plugin)));
        ours.is_ok_and(|ours| fs::read(plugin).is_ok_and(|found| found == ours))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upgrade_replaces_our_plugins_and_leaves_an_addons() {
        let temp = tempfile::tempdir().unwrap();
        let bin = temp.path().join("bin");
        let install = |version: &str| {
            let runtime = runtime::store(temp.path()).join(version);
            for plugin in ["bridge", "portmap"] {
                files::write(&runtime.join("cni").join(plugin), version.as_bytes(), 0o755).unwrap();
            }
            install_into(&bin, temp.path(), &runtime).unwrap();
            ["bridge", "portmap"].map(|plugin| fs::read_to_string(bin.join(plugin)).unwrap())
        };
        assert_eq!(install("old"), ["old", "old"]);
        fs::write(bin.join("portmap"), "theirs").unwrap();
        assert_eq!(install("new"), ["new", "theirs"]);
    }
}
