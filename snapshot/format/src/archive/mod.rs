//! The archive, format 1.
//!
//! One zstd frame holds a tar of `snapshot.db`, any other files, and last `manifest.json`. A skippable
//! frame follows, the seal, with the SHA-256 of the first: zstd's own checksum covers only what the frame
//! unpacks to, and misses changes to bits that no decoder reads.

mod intake;
mod read;
#[cfg(test)]
mod tests;
mod write;

use keelson_core::{Code, Finding};

pub use intake::{Checked, Intake, PIECE};
pub(crate) use read::{Extras, read_archive, read_zip};
pub use write::ArchiveWriter;

const DATABASE: &str = "snapshot.db";
const MANIFEST: &str = "manifest.json";
/// The magic number of a skippable frame, and its length.
const SEAL_HEADER: [u8; 8] = [0x5B, 0x2A, 0x4D, 0x18, 32, 0, 0, 0];

const REMEDY: &str = "Use another copy of it, or an earlier snapshot.";

pub fn damaged(why: impl Into<String>) -> Finding {
    Finding::error(Code::SnapshotDamaged, "it is corrupt").evidence(why).remedy(REMEDY)
}

fn truncated(why: impl Into<String>) -> Finding {
    Finding::error(Code::SnapshotTruncated, "it is truncated").evidence(why).remedy(REMEDY)
}

fn oversized(why: impl Into<String>) -> Finding {
    Finding::error(Code::SnapshotOversized, "it expands past its stated size").evidence(why).remedy(REMEDY)
}

/// The error of a decoder, which does not know what it is decoding.
pub(crate) fn undecodable(error: std::io::Error) -> Finding {
    match error.kind() {
        std::io::ErrorKind::UnexpectedEof => truncated(error.to_string()),
        std::io::ErrorKind::FileTooLarge => oversized(error.to_string()),
        // zip and age give these two only as text.
        _ if error.to_string().contains("larger than its declared") => oversized(error.to_string()),
        _ if error.to_string().contains("decryption") => {
            damaged("decryption failed part-way: the file was altered, or is truncated")
        }
        _ => damaged(error.to_string()),
    }
}
