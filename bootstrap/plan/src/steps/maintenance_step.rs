use std::fmt;

use serde::Serialize;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "action", rename_all = "kebab-case")]
pub enum MaintenanceStep {
    /// Makes the cordon the operator's, so that no later run lifts it.
    KeepDrained { node: String },
    /// Lifts the cordon, whoever set it.
    EndDrain { node: String },
    /// Ends once the host has been told.
    Reboot { node: String },
    /// Until all that the host runs works again.
    AwaitComponents { node: String },
}

impl MaintenanceStep {
    pub(super) fn node(&self) -> &str {
        match self {
            Self::KeepDrained { node }
            | Self::EndDrain { node }
            | Self::Reboot { node }
            | Self::AwaitComponents { node } => node,
        }
    }
}

impl fmt::Display for MaintenanceStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::KeepDrained { .. } => "keep the node drained",
            Self::EndDrain { .. } => "let the node take pods again",
            Self::Reboot { .. } => "reboot",
            Self::AwaitComponents { .. } => "wait for its components",
        })
    }
}
