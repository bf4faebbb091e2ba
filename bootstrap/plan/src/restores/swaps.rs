//! The swaps that were made, in order, and what an undo or another restore means after them.
//!
//! Each has a directory in `etcd/` with a record. The time in that directory's name only labels it.

use serde::{Deserialize, Serialize};

/// Within a swap's directory.
pub const SWAP_FILE: &str = "swap.json";
/// Within a swap's directory, until the cluster is seen to work on the data that replaced the kept.
pub const UNFINISHED_FILE: &str = "unfinished";
const FORMAT: u32 = 1;
/// An idle cluster makes so many in an hour or two. After them, restored data counts as in use.
const REVISIONS_OF_A_RETRY: i64 = 10_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SwapKind {
    /// A restore or a rebuilt quorum. An undo returns to the data that it kept.
    Restore,
    /// A restore after one that was not finished. An undo passes over it.
    Retry,
    Undo,
    /// An undo that only had to take back a restore that was cut off. It keeps no data.
    TakenBack,
}

impl SwapKind {
    fn prefix(self) -> &'static str {
        match self {
            Self::Restore => "before-",
            Self::Retry => "retried-",
            Self::Undo | Self::TakenBack => "undone-",
        }
    }

    /// `label` is a time, or for an undo that of its restore.
    pub fn directory(self, label: &str) -> String {
        format!("{}{label}", self.prefix())
    }

    /// `None` for a name that is no swap's.
    pub fn of_directory(name: &str) -> Option<Self> {
        let kinds = [Self::Restore, Self::Retry, Self::Undo];
        kinds.into_iter().find(|kind| name.starts_with(kind.prefix()) && !name.contains('/'))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct SwapRecord {
    format: u32,
    /// Above that of every earlier swap.
    serial: u64,
    pub kind: SwapKind,
    /// Where the new data started. Unknown for a swap of the first release.
    revision: Option<i64>,
}

impl SwapRecord {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().filter(|record: &Self| record.format == FORMAT)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::json!(self).to_string().into_bytes()
    }
}

/// One directory, as one host has it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PastSwap {
    pub directory: String,
    /// `None` where the first release made it.
    pub record: Option<SwapRecord>,
    /// The old data was moved into it.
    pub has_data: bool,
    pub is_unfinished: bool,
}

impl PastSwap {
    fn label(&self) -> &str {
        self.directory.split_once('-').map_or("", |(_, label)| label)
    }

    fn is(&self, kind: SwapKind) -> bool {
        self.record.is_some_and(|record| record.kind == kind)
    }
}

/// Oldest first, and each with a record.
#[derive(Debug, Clone, Default)]
pub struct Swaps(Vec<PastSwap>);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Undo {
    NothingKept,
    /// A second undo goes no further back.
    AlreadyDone,
    /// To the data in `from`, keeping today's in `kept`.
    Return {
        from: String,
        kept: String,
    },
}

impl Swaps {
    /// From all hosts' directories.
    pub fn new(found: Vec<PastSwap>) -> Self {
        let mut swaps: Vec<PastSwap> = Vec::new();
        for swap in found {
            match swaps.iter_mut().find(|known| known.directory == swap.directory) {
                Some(known) => {
                    known.record = known.record.into_iter().chain(swap.record).max_by_key(|it| it.serial);
                    known.has_data |= swap.has_data;
                    known.is_unfinished |= swap.is_unfinished;
                }
                None => swaps.push(swap),
            }
        }
        let records: Vec<_> =
            swaps.iter().map(|swap| swap.record.or_else(|| migrated(swap, &swaps))).collect();
        let mut swaps: Vec<_> =
            swaps.into_iter().zip(records).map(|(swap, record)| PastSwap { record, ..swap }).collect();
        swaps.retain(|swap| swap.record.is_some());
        swaps.sort_by_cached_key(|swap| swap.record.map(|it| (it.serial, swap.label().to_owned(), it.kind)));
        Self(swaps)
    }

    /// For a swap that comes after all these.
    pub fn next_record(&self, kind: SwapKind, revision: i64) -> SwapRecord {
        let serial = self.0.iter().filter_map(|swap| swap.record).map(|it| it.serial).max().unwrap_or(0) + 1;
        SwapRecord { format: FORMAT, serial, kind, revision: Some(revision) }
    }

    pub fn undo(&self) -> Undo {
        let last = self.0.iter().rposition(|swap| swap.is(SwapKind::Restore) && swap.has_data);
        let is_undo =
            |swap: &PastSwap| swap.is(SwapKind::TakenBack) || (swap.is(SwapKind::Undo) && swap.has_data);
        if self.0[last.unwrap_or(0)..].iter().any(is_undo) {
            return Undo::AlreadyDone;
        }
        last.map(|place| &self.0[place]).map_or(Undo::NothingKept, |restore| Undo::Return {
            from: restore.directory.clone(),
            kept: SwapKind::Undo.directory(restore.label()),
        })
    }

    /// What a new restore is, when etcd is known to have reached `revision`. After one that was cut off with its data in
    /// place, the data from before that one is still what an undo must return to.
    pub fn kind_of_restore(&self, revision: i64) -> SwapKind {
        let Undo::Return { from, .. } = self.undo() else { return SwapKind::Restore };
        let is_unfinished = self.0.iter().any(|swap| swap.directory == from && swap.is_unfinished);
        let started_at = self.0.iter().rfind(|swap| swap.has_data).and_then(|swap| swap.record?.revision);
        let is_in_use = started_at.is_some_and(|start| revision - start > REVISIONS_OF_A_RETRY);
        if is_unfinished && !is_in_use { SwapKind::Retry } else { SwapKind::Restore }
    }

    /// Whether a swap was made, and the cluster has not been seen to work since.
    pub fn has_unfinished(&self) -> bool {
        self.0.iter().any(|swap| swap.has_data && swap.is_unfinished)
    }

    pub fn has_kept(&self, directory: &str) -> bool {
        self.0.iter().any(|swap| swap.has_data && swap.directory == directory)
    }
}

/// The first release wrote no records, so its names are all that there is. Its swaps come before all others.
fn migrated(swap: &PastSwap, all: &[PastSwap]) -> Option<SwapRecord> {
    let restore = SwapKind::Restore.directory(swap.label());
    let stands = all.iter().any(|other| other.directory == restore && other.has_data);
    let kind = match SwapKind::of_directory(&swap.directory)? {
        SwapKind::Undo if !swap.has_data && !stands => SwapKind::TakenBack,
        kind => kind,
    };
    Some(SwapRecord { format: FORMAT, serial: 0, kind, revision: None })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Directories of the first release. One that ends in `*` has data, and with `!` it is unfinished too.
    fn unrecorded(directories: &str) -> Vec<PastSwap> {
        let swap = |text: &str| PastSwap {
            directory: text.trim_end_matches(['*', '!']).to_owned(),
            record: None,
            has_data: text.ends_with(['*', '!']),
            is_unfinished: text.ends_with('!'),
        };
        directories.split_whitespace().map(swap).collect()
    }

    fn then(mut found: Vec<PastSwap>, directory: &str, kind: SwapKind) -> Vec<PastSwap> {
        let record = Some(Swaps::new(found.clone()).next_record(kind, 1000));
        found.extend(unrecorded(directory).into_iter().map(|swap| PastSwap { record, ..swap }));
        found
    }

    fn undo(found: Vec<PastSwap>) -> String {
        match Swaps::new(found).undo() {
            Undo::Return { from, .. } => from,
            other => format!("{other:?}"),
        }
    }

    #[test]
    fn format_1_stays_readable() {
        let frozen = br#"{"format":1,"serial":1,"kind":"taken-back","revision":7}"#;
        assert_eq!(SwapRecord::parse(frozen), Some(Swaps::default().next_record(SwapKind::TakenBack, 7)));
    }

    #[test]
    fn what_the_first_release_left_means_what_it_did() {
        for (directories, meaning) in [
            ("", "NothingKept"),
            ("before-1* before-2* retried-3*", "before-2"),
            ("before-1* before-2* undone-2*", "AlreadyDone"),
            // An undo that was cut off before it moved any data.
            ("before-2* undone-2", "before-2"),
            // A later restore was cut off, and undone.
            ("before-1* undone-2", "AlreadyDone"),
            ("undone-2", "AlreadyDone"),
            ("undone-2 before-3*", "before-3"),
        ] {
            assert_eq!(undo(unrecorded(directories)), meaning, "{directories}");
        }
        assert_eq!(Swaps::new(unrecorded("before-1!")).kind_of_restore(5), SwapKind::Retry);
    }

    #[test]
    fn a_clock_that_is_set_back_does_not_reorder_restores() {
        let first = then(unrecorded("before-9*"), "before-5*", SwapKind::Restore);
        assert_eq!(undo(first.clone()), "before-5");
        let undone = then(first, "undone-5*", SwapKind::Undo);
        assert_eq!(undo(undone.clone()), "AlreadyDone");
        assert_eq!(undo(then(undone, "before-1*", SwapKind::Restore)), "before-1");
    }

    #[test]
    fn only_an_unfinished_restore_whose_data_is_hardly_used_is_retried() {
        let kind = |directory, revision| {
            Swaps::new(then(Vec::new(), directory, SwapKind::Restore)).kind_of_restore(revision)
        };
        assert_eq!(kind("before-1!", 1200), SwapKind::Retry);
        assert_eq!([kind("before-1!", 20_000), kind("before-1*", 1200)], [SwapKind::Restore; 2]);
    }
}
