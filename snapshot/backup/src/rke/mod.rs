//! Reads what an RKE1 cluster leaves: its state file, and the objects in its snapshots.

mod encryption;
mod state;
mod stored;
mod survey;

pub use self::encryption::Encryption;
pub use self::state::{MOST_STATE_BYTES, RkeState, Settings};
pub use self::survey::{Object, Sealed, StoredNode, Survey};
