//! Reads segments from a store.

use futures::StreamExt;
use keelson_core::{Code, Finding};
use keelson_format::changes::{LARGEST_SEGMENT, Name, Proof, Segment};
use keelson_format::{Authenticity, Keyring};

use crate::blocking;
use crate::store::{Store, unreadable};

const LONGEST_HEADER: usize = 64 << 10;

/// `None` if the segment has none, is damaged or has gone: the log then starts anew from a snapshot.
pub(super) async fn fetch_proof(store: &dyn Store, name: &Name) -> Result<Option<Proof>, Finding> {
    let object = name.to_string();
    let Some(mut body) = store.get(&object).await? else { return Ok(None) };
    let mut head = Vec::new();
    while !head.contains(&b'\n') && head.len() < LONGEST_HEADER {
        let Some(piece) = body.next().await else { break };
        head.extend_from_slice(&piece.map_err(|error| unreadable(&store.locate(&object), &error))?);
    }
    Ok(Segment::proof(name, &head))
}

pub(crate) async fn fetch_segment(
    store: &dyn Store,
    name: &Name,
    keyring: &Keyring,
) -> Result<(Segment, Authenticity), Finding> {
    let location = store.locate(&name.to_string());
    let Some(bytes) = store.get_bytes(&name.to_string(), LARGEST_SEGMENT).await? else {
        return Err(Finding::error(Code::ChangesMoved, format!("{location} went while it was being read"))
            .evidence("it was listed a moment ago; the sidecar merges small segments, and prunes old ones")
            .remedy("Run the command again."));
    };
    let (name, keyring) = (name.clone(), keyring.clone());
    let opened = blocking(move || Segment::open(name, &bytes, &keyring)).await;
    opened.map_err(|finding| Finding { message: format!("{location}: {}", finding.message), ..finding })
}
