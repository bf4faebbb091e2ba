//! What the sender and the receiver say to each other: one JSON document a line, and raw bytes after `Blob`.

use serde::{Deserialize, Serialize};

use crate::digest::Digest;
use crate::engine::Reads;
use crate::oci::Descriptor;

/// The receiver is in a seed image, which may be of another release than the sender.
pub const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Answered by [`Reply::Have`].
    Offer {
        version: u32,
        blobs: Vec<Descriptor>,
        /// What the host's Docker can load.
        reads: Reads,
    },
    /// The blob's bytes follow, from `offset` to its end.
    Blob {
        blob: Descriptor,
        offset: u64,
    },
    /// All blobs of this image have been sent. With `docker`, it goes on to the engine.
    Image {
        entry: Descriptor,
        docker: bool,
    },
    /// Every image but these leaves the store.
    Retain(Vec<String>),
    End,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    /// For each blob offered, the offset to send it from, or `None` if it is there.
    Have(Vec<Option<u64>>),
    /// The blob did not hash to its name and was discarded.
    Corrupt(Digest),
    Failed(String),
    Done,
}

pub fn line(message: &impl Serialize) -> std::io::Result<Vec<u8>> {
    let mut bytes = serde_json::to_vec(message)?;
    bytes.push(b'\n');
    Ok(bytes)
}
