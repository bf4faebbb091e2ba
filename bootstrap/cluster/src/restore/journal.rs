//! What a swap writes down on the members, so that any later run can take it back.
//!
//! `restore.json` is there from before the first container stops until the new data is seen to work.
//! It names a directory for the old `member/`, within `etcd/` because that may be a disk of its own. The state
//! from before has the keys to that data, so it is kept apart, under the same name in `state/`.

use jiff::Timestamp;
use keelson_core::{Code, Failure, Finding};
use keelson_plan::State;
use keelson_spec::Role;
use serde::{Deserialize, Serialize};

use super::on_each;
use crate::{Machine, Site};

const FORMAT: u32 = 1;
const MARKER: &str = "restore.json";
pub(super) const BEFORE: &str = "before-";
pub(super) const UNDONE: &str = "undone-";
/// What a restore left that was cut off after its swap. An undo passes over it.
pub(super) const RETRIED: &str = "retried-";
/// In a kept directory, until the cluster is seen to work on the data that replaced it.
const RUNNING: &str = "unfinished";

/// Sorts by time.
pub(super) fn kept_name(start: &str, time: Timestamp) -> String {
    format!("{start}{}", time.strftime("%Y%m%dT%H%M%S%.3fZ"))
}

/// Whether the run that made `kept` was cut off or failed, and no later one finished its work.
pub(super) async fn was_cut_off(site: &Site, kept: &str) -> Result<bool, Failure> {
    let look = async |machine: &Machine| machine.probe.exists(&running_mark(machine, kept)).await;
    Ok(on_each(site.holders(), look).await?.contains(&true))
}

/// Notes, once the cluster is seen to work, that no restore has anything left to do.
pub(crate) async fn note_ended(site: &Site) -> Result<(), Failure> {
    let unmark = async |machine: &Machine| {
        for entry in machine.probe.list(&machine.path("etcd")).await? {
            if is_kept_name(&entry.name) {
                machine.probe.remove(&running_mark(machine, &entry.name)).await?;
            }
        }
        Ok(())
    };
    on_each(site.machines.values().filter(|machine| machine.node.has(Role::Etcd)), unmark).await.map(drop)
}

fn is_kept_name(name: &str) -> bool {
    [BEFORE, UNDONE, RETRIED].iter().any(|start| name.starts_with(start)) && !name.contains('/')
}

fn running_mark(machine: &Machine, kept: &str) -> String {
    in_etcd(machine, &format!("{kept}/{RUNNING}"))
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Journal {
    format: u32,
    /// A directory in `etcd/`.
    pub kept: String,
    pub members: Vec<String>,
    /// Where the new data starts.
    pub revision: i64,
    /// Whether the hosts held no cluster before.
    pub founds: bool,
}

impl Journal {
    pub fn new(kept: &str, members: Vec<String>, revision: i64, founds: bool) -> Self {
        Self { format: FORMAT, kept: kept.to_owned(), members, revision, founds }
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let journal: Self = serde_json::from_slice(bytes).ok()?;
        (journal.format == FORMAT && is_kept_name(&journal.kept)).then_some(journal)
    }

    /// That of a swap that was cut off.
    pub async fn find(site: &Site) -> Result<Option<Self>, Failure> {
        let read = async |machine: &Machine| {
            let Some(bytes) = machine.probe.read(&machine.path(MARKER)).await? else { return Ok(None) };
            Self::parse(&bytes).map(Some).ok_or_else(|| {
                Finding::error(
                    Code::RestoreUnfinished,
                    "a restore was cut off, and its record cannot be read",
                )
                .host(machine.name())
                .evidence(machine.path(MARKER))
                .remedy("Finish it with the release of keelson that began it.")
            })
        };
        // A restore may have been cut off before the state named its new members.
        let may_be_member = |machine: &&Machine| machine.holds_state() || machine.node.has(Role::Etcd);
        Ok(on_each(site.machines.values().filter(may_be_member), read).await?.into_iter().flatten().next())
    }

    pub async fn begin(&self, machine: &Machine) -> Result<(), Finding> {
        machine.probe.make_dir(&in_etcd(machine, &self.kept)).await?;
        machine.probe.write(&running_mark(machine, &self.kept), b"").await
    }

    pub async fn keep_state(&self, machine: &Machine, before: &State) -> Result<(), Finding> {
        machine.probe.write(&state_path(machine, &self.kept), &before.to_bytes()).await
    }

    /// Whether no host on record knows of this swap. It is then the leftover of a host that was away since, or one
    /// that new members began and the state never named.
    pub async fn is_unknown_to_holders(&self, site: &Site) -> Result<bool, Failure> {
        let knows = async |machine: &Machine| {
            let paths = [in_etcd(machine, &self.kept), state_path(machine, &self.kept)];
            Ok(machine.probe.exists(&paths[0]).await? || machine.probe.exists(&paths[1]).await?)
        };
        Ok(!on_each(site.holders(), knows).await?.contains(&true))
    }

    pub async fn mark(&self, machine: &Machine) -> Result<(), Finding> {
        machine.probe.write(&machine.path(MARKER), serde_json::json!(self).to_string().as_bytes()).await
    }

    pub async fn unmark(machine: &Machine) -> Result<(), Finding> {
        machine.probe.remove(&machine.path(MARKER)).await
    }

    pub fn old_data(&self, machine: &Machine) -> String {
        in_etcd(machine, &format!("{}/member", self.kept))
    }

    /// Once the old data is back in its place.
    pub async fn forget(&self, machine: &Machine) -> Result<(), Finding> {
        machine.probe.remove(&state_path(machine, &self.kept)).await?;
        machine.probe.remove(&in_etcd(machine, &self.kept)).await
    }

    /// Where the new data goes when the swap is taken back. It is made only if clients may have written to that.
    pub fn abandoned(&self, machine: &Machine) -> String {
        in_etcd(machine, &format!("abandoned-{}", self.revision))
    }
}

impl Site {
    pub async fn has_unfinished_restore(&self) -> Result<bool, Failure> {
        Ok(Journal::find(self).await?.is_some())
    }
}

pub(super) fn in_etcd(machine: &Machine, name: &str) -> String {
    machine.path(&format!("etcd/{name}"))
}

fn state_path(machine: &Machine, kept: &str) -> String {
    machine.path(&format!("state/{kept}.json"))
}

/// The state from before the swap that made `kept`. `None` if the hosts had no cluster.
pub(super) async fn state_before(site: &Site, kept: &str) -> Result<Option<State>, Failure> {
    let read = async |machine: &Machine| machine.probe.read(&state_path(machine, kept)).await;
    let copy = on_each(site.holders(), read).await?.into_iter().flatten().next();
    Ok(copy.map(|bytes| State::parse(&bytes)).transpose()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_stays_readable_and_cannot_name_another_directory() {
        let frozen = r#"{"format":1,"kept":"before-20260102T030405.678Z","members":["a"],"revision":7,"founds":false}"#;
        let wanted = Journal::new("before-20260102T030405.678Z", vec!["a".into()], 7, false);
        assert_eq!(Journal::parse(frozen.as_bytes()), Some(wanted));
        for (from, to) in [("\"format\":1", "\"format\":2"), ("before-", "state"), ("678Z", "/../etcd")] {
            assert_eq!(Journal::parse(frozen.replace(from, to).as_bytes()), None, "{to}");
        }
    }
}
