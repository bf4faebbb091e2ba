//! What the hosts record of restores: the swap of data that is under way, and those that were made before.

mod journal;
mod swaps;

use std::collections::BTreeMap;

use keelson_core::{Code, Failure, Finding};
use keelson_spec::{Cluster, Role};

pub use self::journal::{JOURNAL_FILE, Journal};
pub use self::swaps::{PastSwap, SWAP_FILE, SwapKind, SwapRecord, Swaps, UNFINISHED_FILE, Undo};
use crate::State;

#[derive(Debug, Clone, Default)]
pub struct Restores {
    pub under_way: Option<UnderWay>,
    pub swaps: Swaps,
}

#[derive(Debug, Clone)]
pub struct UnderWay {
    pub journal: Journal,
    /// The host on which the journal was found.
    pub node: String,
    /// If no host on record knows of it, it is the leftover of a host that was away since, or one that new members
    /// began and the state never named.
    pub is_known_to_holders: bool,
    /// `None` if the hosts had no cluster.
    pub state_before: Option<State>,
}

impl Restores {
    pub fn check_none_under_way(&self) -> Result<(), Finding> {
        self.under_way.as_ref().map_or(Ok(()), |it| Err(it.journal.unfinished().host(&it.node)))
    }
}

/// A member that is left out of a swap would come back with the old data, as a cluster of its own.
/// That is also so for one in `on_record` to which the file gives other roles.
pub fn check_members(
    cluster: &Cluster,
    on_record: Option<&State>,
    unreachable: &BTreeMap<String, Finding>,
) -> Result<(), Failure> {
    let was_member = |name| {
        on_record.and_then(|state| state.nodes.get(name)).is_some_and(|it| it.roles().contains(&Role::Etcd))
    };
    let members = cluster.nodes.iter().filter(|node| node.has(Role::Etcd) || was_member(&node.name));
    let missing = members.filter_map(|node| unreachable.get(&node.name).cloned());
    let mut findings: Vec<_> = missing.collect();
    if findings.is_empty() {
        return Ok(());
    }
    findings.push(
        Finding::error(
            Code::RestoreNeedsMembers,
            "every etcd host of the file must take part, so nothing was changed",
        )
        .evidence("a member that is left out would come back with the old data")
        .remedy("Bring the host back. If it is lost, take it out of the file or put another in its place."),
    );
    Err(findings.into())
}

/// Only the new members keep their old data. A host that gives up the role loses its own.
pub fn check_old_data_is_kept(cluster: &Cluster, with_data: &[String]) -> Result<(), Finding> {
    let stays = |name: &String| cluster.node(name).is_some_and(|node| node.has(Role::Etcd));
    if with_data.is_empty() || with_data.iter().any(stays) {
        return Ok(());
    }
    Err(Finding::error(Code::RestoreNeedsMembers, "this restore would leave no copy of the data that it replaces")
        .host(&with_data[0])
        .evidence(format!("the data is on {}, and the file gives the etcd role only to others", with_data.join(", ")))
        .remedy("Give it its etcd role back until after the restore. If that data is not needed, move etcd/member away there."))
}
