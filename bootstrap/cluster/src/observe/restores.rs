//! Reads what the hosts record of restores.

use keelson_core::{Code, Failure, Finding};
use keelson_plan::State;
use keelson_plan::restores::{
    JOURNAL_FILE, Journal, PastSwap, Restores, SWAP_FILE, SwapKind, SwapRecord, Swaps, UNFINISHED_FILE,
    UnderWay,
};
use keelson_spec::Role;

use crate::hosts::{Host, Hosts};
use crate::{Fleet, Machine, on_each};

impl<H: Hosts> Machine<H> {
    /// Within a swap's directory.
    pub(crate) fn kept_path(&self, kept: &str, name: &str) -> String {
        self.path(&format!("etcd/{kept}/{name}"))
    }

    pub(crate) fn kept_state_path(&self, kept: &str) -> String {
        self.path(&format!("state/{kept}.json"))
    }
}

pub async fn observe<H: Hosts>(fleet: &Fleet<H>) -> Result<Restores, Failure> {
    // A restore may have been cut off before the state named its new members.
    let members =
        fleet.machines.values().filter(|machine| machine.holds_state() || machine.node.has(Role::Etcd));
    let (journals, swaps) = tokio::try_join!(on_each(members, journal), on_each(fleet.holders(), swaps))?;
    let mut journals: Vec<_> = journals.into_iter().flatten().collect();
    // A newcomer's must not hide the cluster's own.
    journals.sort_by_key(|(machine, _)| (!machine.holds_state(), machine.name()));
    let under_way = match journals.into_iter().next() {
        Some((machine, journal)) => Some(under_way(fleet, machine, journal).await?),
        None => None,
    };
    Ok(Restores { under_way, swaps: Swaps::new(swaps.concat()) })
}

async fn journal<H: Hosts>(machine: &Machine<H>) -> Result<Option<(&Machine<H>, Journal)>, Finding> {
    let path = machine.path(JOURNAL_FILE);
    let Some(bytes) = machine.host.read(&path).await? else { return Ok(None) };
    Journal::parse(&bytes).map(|journal| Some((machine, journal))).ok_or_else(|| {
        Finding::error(Code::RestoreUnfinished, "a restore was cut off, and its record cannot be read")
            .host(machine.name())
            .evidence(path)
            .remedy("Finish it with the release of keelson that began it.")
    })
}

async fn under_way<H: Hosts>(
    fleet: &Fleet<H>,
    found_on: &Machine<H>,
    journal: Journal,
) -> Result<UnderWay, Failure> {
    let knows = async |machine: &Machine<H>| {
        let (directory, state) =
            (machine.kept_path(&journal.kept, ""), machine.kept_state_path(&journal.kept));
        Ok(machine.host.exists(directory.trim_end_matches('/')).await? || machine.host.exists(&state).await?)
    };
    let is_known_to_holders = on_each(fleet.holders(), knows).await?.contains(&true);
    let state_before = state_before(fleet, &journal.kept).await?;
    Ok(UnderWay { journal, node: found_on.name().to_owned(), is_known_to_holders, state_before })
}

/// The state from before the swap that made `kept`. `None` if the hosts had no cluster.
pub async fn state_before<H: Hosts>(fleet: &Fleet<H>, kept: &str) -> Result<Option<State>, Failure> {
    let read = async |machine: &Machine<H>| machine.host.read(&machine.kept_state_path(kept)).await;
    let copy = on_each(fleet.holders(), read).await?.into_iter().flatten().next();
    Ok(copy.map(|bytes| State::parse(&bytes)).transpose()?)
}

pub async fn swaps<H: Hosts>(machine: &Machine<H>) -> Result<Vec<PastSwap>, Finding> {
    let mut swaps = Vec::new();
    for entry in machine.host.list(&machine.path("etcd")).await? {
        if entry.is_dir && SwapKind::of_directory(&entry.name).is_some() {
            let [record, data, unfinished] =
                [SWAP_FILE, "member", UNFINISHED_FILE].map(|it| machine.kept_path(&entry.name, it));
            let (record, has_data, is_unfinished) = tokio::try_join!(
                machine.host.read(&record),
                machine.host.exists(&data),
                machine.host.exists(&unfinished)
            )?;
            let record = record.and_then(|bytes| SwapRecord::parse(&bytes));
            swaps.push(PastSwap { directory: entry.name, record, has_data, is_unfinished });
        }
    }
    Ok(swaps)
}
