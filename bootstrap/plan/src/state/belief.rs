//! Which copy of the state to believe. Root on a worker can write any file there, so no copy speaks for itself.

use std::collections::BTreeSet;

use keelson_core::{Code, Finding};

use super::State;

/// One host's copy of one cluster's state.
pub struct StateCopy<'a> {
    pub node: &'a str,
    pub state: &'a State,
    /// The nodes that showed another SSH host key than this copy records.
    pub changed_host_keys: &'a BTreeSet<String>,
}

impl StateCopy<'_> {
    /// Whether this copy says that the host which answered as `node` holds the state.
    fn vouches_for(&self, node: &str) -> bool {
        self.state.is_holder(node) && !self.changed_host_keys.contains(node)
    }
}

/// The newest copy on a host that is known to hold the state. `None` if there is no witness.
///
/// The witnesses are the copies on hosts that the operator names as holders. But the file may be promoting a
/// worker, so a witness counts only if all witnesses vouch for its host. From there, belief passes to each host
/// that the newest believed copy vouches for.
pub fn believe<'a>(
    copies: &'a [StateCopy<'a>],
    is_witness: impl Fn(&str) -> bool,
) -> Result<Option<&'a State>, Finding> {
    let witnesses: Vec<_> = copies.iter().filter(|copy| is_witness(copy.node)).collect();
    if witnesses.is_empty() {
        return Ok(None);
    }
    let is_undisputed = |copy: &&&StateCopy| witnesses.iter().all(|witness| witness.vouches_for(copy.node));
    let generation = |copy: &&StateCopy| copy.state.generation;
    let undisputed = witnesses.iter().filter(is_undisputed).copied();
    let mut newest = undisputed.max_by_key(generation).ok_or_else(|| conflict(&witnesses))?;
    let is_newer = |copy: &StateCopy, than: &StateCopy| copy.state.generation > than.state.generation;
    while let Some(newer) = copies
        .iter()
        .filter(|copy| newest.vouches_for(copy.node) && is_newer(copy, newest))
        .max_by_key(generation)
    {
        newest = newer;
    }
    // A holder that shows no copy might have vouched for a newer one, and then ours would be stale.
    let is_heard = |node: &str| copies.iter().any(|copy| copy.node == node && newest.vouches_for(node));
    let heard = newest.state.holders().filter(|node| is_heard(node)).count();
    let is_certain = heard * 2 > newest.state.holders().count();
    if !is_certain && witnesses.iter().any(|witness| is_newer(witness, newest)) {
        return Err(conflict(&witnesses));
    }
    Ok(Some(newest.state))
}

fn conflict(witnesses: &[&StateCopy]) -> Finding {
    let describe = |copy: &&StateCopy| {
        let holders = Vec::from_iter(copy.state.holders()).join(", ");
        let changed = copy.changed_host_keys.iter().map(|node| format!("; another SSH host key for {node}"));
        let changed: String = changed.collect();
        format!("{}: generation {}, held by {holders}{changed}", copy.node, copy.state.generation)
    };
    Finding::error(Code::StateConflict, "the hosts disagree on which of them hold the cluster state")
        .evidence(witnesses.iter().map(describe).collect::<Vec<_>>().join("\n"))
        .remedy(
            "One of these copies is stale or forged. Take its host out of the file, or move state/state.json \
             away there. With recovery.key beside the file, a copy made up on a worker is passed over.",
        )
}
