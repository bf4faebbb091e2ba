//! Which snapshot and point a request means.

mod choice;
mod falls;
mod outdated;

use keelson_core::{Code, Finding};

pub use self::choice::Choice;

pub fn not_found(what: &str, why: impl Into<String>) -> Finding {
    Finding::error(Code::SnapshotNotFound, format!("cannot find {what}")).evidence(why).remedy(
        "`keelson snapshot list` shows what there is. Give a name from it, `latest`, a path or an s3:// URL.",
    )
}
