//! What differs between two points.

use std::collections::BTreeMap;

use aws_lc_rs::digest::{SHA256, digest};
use keelson_core::{Events, Finding};
use keelson_format::kubernetes::{Place, classify};
use keelson_format::mvcc::Change;
use serde::Serialize;

use super::at_rest::no_key;
use super::decoder::Decoder;
use super::scope::Namesakes;
use super::{AtRestKeys, FieldDifference, Scope, fields};
use crate::blocking;
use crate::restore::{Fetched, Provenance, Source, fetch, private_directory};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Difference {
    pub from: Provenance,
    pub to: Provenance,
    pub kinds: Vec<KindDifference>,
    pub objects: Vec<ObjectDifference>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct KindDifference {
    pub kind: String,
    pub added: usize,
    pub removed: usize,
    pub changed: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Added,
    Removed,
    Changed,
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Outcome::Added => "added",
            Outcome::Removed => "removed",
            Outcome::Changed => "changed",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct ObjectDifference {
    #[serde(flatten)]
    pub place: Place,
    pub change: Outcome,
    /// Of a changed object, if the scope names a kind.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fields: Option<Vec<FieldDifference>>,
}

/// An object that differs. It has its stored values only if its fields are wanted.
struct Pair {
    change: Outcome,
    from: Option<Vec<u8>>,
    to: Option<Vec<u8>>,
}

/// Each point is fetched and verified as for a restore.
pub async fn diff(
    from: &Source,
    to: &Source,
    scope: &Scope,
    mut keys: AtRestKeys,
    events: &Events,
) -> Result<Difference, Finding> {
    let scratch = [private_directory()?, private_directory()?];
    let before = fetch(from, scratch[0].path(), events).await?;
    let after = fetch(to, scratch[1].path(), events).await?;
    keys.learn(&before.snapshot)?;
    keys.learn(&after.snapshot)?;
    let (from, to) = (before.provenance(), after.provenance());
    let (wanted, own_keys) = (scope.clone(), keys.clone());
    let pairs = blocking(move || pair_up(&before, &after, &wanted, &own_keys)).await?;

    let (mut decoder, mut objects) = (Decoder::default(), Vec::new());
    for (key, pair) in pairs {
        let (place, mut fields) = (classify(&key), None);
        if let (Some(old), Some(new)) = (&pair.from, &pair.to) {
            let (Some(old), Some(new)) = (keys.open(&key, old), keys.open(&key, new)) else {
                return Err(no_key(&place, "its fields cannot be compared"));
            };
            let old = decoder.decode(&key, &old, events).await?;
            let new = decoder.decode(&key, &new, events).await?;
            let is_secret = place.kind.split('.').next() == Some("secrets");
            fields = old.zip(new).map(|(old, new)| fields::compare(&old, &new, is_secret));
        }
        objects.push(ObjectDifference { place, change: pair.change, fields });
    }
    objects.sort_by(|one, other| one.place.cmp(&other.place));
    Ok(Difference { from, to, kinds: by_kind(&objects), objects })
}

/// Holds a hash of each object, and values only of those that differ.
fn pair_up(
    before: &Fetched,
    after: &Fetched,
    scope: &Scope,
    keys: &AtRestKeys,
) -> Result<BTreeMap<Vec<u8>, Pair>, Finding> {
    // Rotating the encryption key writes every Secret again, and changes none.
    let hash = |change: &Change<'_>| {
        let plain = keys.open(change.key, change.value);
        digest(&SHA256, plain.as_deref().unwrap_or(change.value)).as_ref().to_vec()
    };
    let (mut old, mut pairs, mut namesakes) = (BTreeMap::new(), BTreeMap::new(), Namesakes::default());
    before.for_each_key(|change| {
        if scope.takes(change.key, &mut namesakes) {
            old.insert(change.key.to_vec(), hash(&change));
        }
    })?;
    let (stood_before, wants_fields) = (!old.is_empty(), scope.kind.is_some());
    after.for_each_key(|change| {
        if !scope.takes(change.key, &mut namesakes) {
            return;
        }
        let pair = match old.remove(change.key) {
            None => Pair { change: Outcome::Added, from: None, to: None },
            Some(was) if was == hash(&change) => return,
            Some(_) => {
                Pair { change: Outcome::Changed, from: None, to: wants_fields.then(|| change.value.to_vec()) }
            }
        };
        pairs.insert(change.key.to_vec(), pair);
    })?;
    pairs.extend(old.into_keys().map(|key| (key, Pair { change: Outcome::Removed, from: None, to: None })));
    // "Nothing differs" would be a false comfort after a typing mistake.
    if !stood_before && pairs.is_empty() && *scope != Scope::default() {
        return Err(scope.not_found("at either point", &namesakes));
    }
    if pairs.values().any(|pair| pair.to.is_some()) {
        before.for_each_key(|change| {
            if let Some(pair) = pairs.get_mut(change.key).filter(|pair| pair.to.is_some()) {
                pair.from = Some(change.value.to_vec());
            }
        })?;
    }
    Ok(pairs)
}

/// `objects` are sorted by kind.
fn by_kind(objects: &[ObjectDifference]) -> Vec<KindDifference> {
    let summary = |alike: &[ObjectDifference]| {
        let count = |change: Outcome| alike.iter().filter(|object| object.change == change).count();
        KindDifference {
            kind: alike[0].place.kind.clone(),
            added: count(Outcome::Added),
            removed: count(Outcome::Removed),
            changed: count(Outcome::Changed),
        }
    };
    objects.chunk_by(|one, other| one.place.kind == other.place.kind).map(summary).collect()
}
