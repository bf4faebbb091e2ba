//! Timeouts that keep a slow disk from toppling the control plane.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Three wide steps, kept in the state and only ever raised, so that settings do not flap between runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tuning {
    #[default]
    Normal,
    Slow,
    VerySlow,
}

impl Tuning {
    /// A heartbeat waits behind an fsync, so it must be several fsyncs long.
    pub fn for_fsync(typical: Duration) -> Self {
        match typical.as_millis() {
            0..40 => Self::Normal,
            40..400 => Self::Slow,
            _ => Self::VerySlow,
        }
    }

    /// etcd's heartbeat and election timeout, in milliseconds.
    pub fn raft(self) -> (u32, u32) {
        match self {
            Self::Normal => (100, 1000),
            Self::Slow => (500, 5000),
            Self::VerySlow => (2000, 20_000),
        }
    }

    /// A controller's lease duration, renewal deadline and retry period, in seconds.
    pub fn lease(self) -> (u32, u32, u32) {
        match self {
            Self::Normal => (15, 10, 2),
            Self::Slow => (60, 40, 5),
            Self::VerySlow => (120, 90, 10),
        }
    }
}
