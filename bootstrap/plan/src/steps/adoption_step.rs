use std::fmt;

use serde::Serialize;

use crate::state::NodePart;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "action", rename_all = "kebab-case")]
pub enum AdoptionStep {
    /// Parks RKE's containers, and starts keelson's in their place.
    TakeOver {
        node: String,
        part: NodePart,
    },
    /// The reverse. Both go on from wherever either was cut off.
    GiveBack {
        node: String,
        part: NodePart,
    },
    DeleteOwnObjects,
    /// Snapshots stay.
    RemoveOwnFiles {
        node: String,
    },
    DeleteRkeObjects,
    RemoveRke {
        node: String,
    },
}

impl AdoptionStep {
    pub(super) fn node(&self) -> Option<&str> {
        match self {
            Self::TakeOver { node, .. }
            | Self::GiveBack { node, .. }
            | Self::RemoveOwnFiles { node }
            | Self::RemoveRke { node } => Some(node),
            Self::DeleteOwnObjects | Self::DeleteRkeObjects => None,
        }
    }
}

impl fmt::Display for AdoptionStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TakeOver { part, .. } => write!(f, "take over {part}"),
            Self::GiveBack { part, .. } => write!(f, "give {part} back to RKE"),
            Self::DeleteOwnObjects => f.write_str("delete keelson's objects"),
            Self::RemoveOwnFiles { .. } => f.write_str("remove keelson's files"),
            Self::DeleteRkeObjects => f.write_str("delete RKE's objects"),
            Self::RemoveRke { .. } => f.write_str("remove RKE's containers and keys"),
        }
    }
}
