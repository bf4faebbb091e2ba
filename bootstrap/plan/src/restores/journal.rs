//! What a swap writes down on the members, so that any later run can take it back.
//!
//! The journal is there from before the first container stops until the new data is seen to work. It holds the
//! intent only: a rename and a write are never atomic together, so how far the swap got is observed.

use keelson_core::{Code, Finding};
use serde::{Deserialize, Serialize};

use super::SwapKind;

/// Within a host's data directory.
pub const JOURNAL_FILE: &str = "restore.json";
const FORMAT: u32 = 1;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Journal {
    format: u32,
    /// A directory for the old `member/`, within `etcd/` because that may be a disk of its own. The state from before
    /// has the keys to that data, so it is kept apart, under the same name in `state/`.
    pub kept: String,
    pub members: Vec<String>,
    /// Where the new data starts.
    pub revision: i64,
    /// Whether the hosts held no cluster before.
    #[serde(rename = "founds")]
    pub creates_cluster: bool,
}

impl Journal {
    pub fn new(kept: &str, members: Vec<String>, revision: i64, creates_cluster: bool) -> Self {
        Self { format: FORMAT, kept: kept.to_owned(), members, revision, creates_cluster }
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let journal: Self = serde_json::from_slice(bytes).ok()?;
        (journal.format == FORMAT && SwapKind::of_directory(&journal.kept).is_some()).then_some(journal)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        serde_json::json!(self).to_string().into_bytes()
    }

    pub fn unfinished(&self) -> Finding {
        Finding::error(Code::RestoreUnfinished, "a restore was cut off, and etcd's data may be half swapped")
            .evidence(format!(
                "its members are {}, and the old data is kept in etcd/{}",
                self.members.join(", "),
                self.kept
            ))
            .remedy(
                "With those hosts in the file and reachable, run the same `keelson snapshot restore` again. \
                 `keelson snapshot restore --undo` only puts the old data back.",
            )
    }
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
