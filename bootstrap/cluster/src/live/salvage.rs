//! A stopped member's data directory, read through its host's probe.

use keelson_backup::restore::MemberDirectory;
use keelson_core::Finding;

use crate::Machine;

pub(super) struct OnHost<'a> {
    pub machine: &'a Machine,
    pub folder: &'a str,
}

impl OnHost<'_> {
    fn path(&self, within: &str) -> String {
        self.machine.path(&format!("{}/{within}", self.folder))
    }
}

impl MemberDirectory for OnHost<'_> {
    fn locate(&self, path: &str) -> String {
        format!("{}:{}", self.machine.name(), self.path(path))
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>, Finding> {
        Ok(self
            .machine
            .host
            .probe
            .list(&self.path(folder))
            .await?
            .into_iter()
            .map(|entry| entry.name)
            .collect())
    }

    async fn read(&self, path: &str, offset: u64, length: u64) -> Result<Vec<u8>, Finding> {
        self.machine.host.probe.read_range(&self.path(path), offset, length).await
    }
}
