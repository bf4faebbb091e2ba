//! The objects in a store, and their names.

use jiff::Timestamp;
use keelson_core::{Code, Finding};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Object {
    /// From the top of the store, with `/` between folders.
    pub name: String,
    pub size: u64,
    /// The epoch where a store cannot tell.
    pub modified: Timestamp,
}

/// Refuses an object's name that could lead out of its store.
pub fn check_name(name: &str) -> Result<(), Finding> {
    if name.split('/').any(|part| matches!(part, "" | "." | "..")) || name.contains('\0') {
        return Err(Finding::error(Code::StoreInvalid, format!("{name:?} cannot name an object in a store"))
            .evidence("it is empty, absolute, or holds . or ..")
            .remedy("Use a name from `keelson snapshot list`."));
    }
    Ok(())
}
