//! Which key of the table a misspelt or misplaced one was meant to be.

use std::cmp::Reverse;
use std::sync::LazyLock;

use crate::cursor::At;
use crate::keys::{self, Key, Kind};
use crate::protection;
use crate::shape::{bare, is_empty, nearest};

#[derive(Clone, Copy)]
pub(super) struct Guess {
    pub key: &'static Key,
    /// Sure enough to rewrite the file by.
    pub is_clear: bool,
}

struct Spelling {
    key: &'static Key,
    bare: String,
}

static SPELLINGS: LazyLock<Vec<Spelling>> =
    LazyLock::new(|| keys::all().iter().map(|key| Spelling { key, bare: bare(key.name()) }).collect());

/// A key whose name the written one is a slip for.
struct Candidate {
    key: &'static Key,
    edits: usize,
}

/// Whether the name is a key of the table, or a slip for one that protects.
pub(crate) fn is_clusters_key(name: &str) -> bool {
    candidates(name).iter().any(|it| it.edits == 0 || protection::is_distinctive(it.key))
}

/// `scope` is `None` inside a key whose own meaning is not known.
pub(super) fn guess(root: &At, scope: Option<&str>, name: &str, at: &At) -> Option<Guess> {
    // Helm's habit: the whole path as one key.
    let last = name.rsplit('.').next().unwrap_or(name);
    let candidates = candidates(last);
    let beside = candidates.iter().filter(|it| Some(it.key.scope()) == scope).min_by_key(|it| it.edits);
    beside
        .map(|it| Guess { key: it.key, is_clear: true })
        .or_else(|| elsewhere(root, scope, at, &candidates))
        .or_else(|| by_contents(at))
        .or_else(|| by_part(root, scope, name))
}

/// Case and punctuation are free, and a longer name may have more letters wrong.
fn candidates(name: &str) -> Vec<Candidate> {
    let written = bare(name);
    let candidate = |known: &Spelling| {
        // `external_address` is no slip for `internal_address`.
        let starts_alike = written.chars().next() == known.bare.chars().next();
        let allowed = match known.bare.len() {
            0..4 => 0,
            8.. if starts_alike => 2,
            _ => 1,
        };
        if written.len().abs_diff(known.bare.len()) > allowed {
            return None;
        }
        let edits = strsim::osa_distance(&written, &known.bare);
        (edits <= allowed).then_some(Candidate { key: known.key, edits })
    };
    SPELLINGS.iter().filter_map(candidate).collect()
}

/// Lost or extra indentation leaves a key close to its block, and below it.
fn elsewhere(root: &At, scope: Option<&str>, at: &At, candidates: &[Candidate]) -> Option<Guess> {
    let shared_depth = |key: &Key| {
        let parts = scope.unwrap_or_default().split('.').zip(key.scope().split('.'));
        parts.take_while(|(ours, theirs)| ours == theirs).count()
    };
    let is_plausible = |key: &Key| {
        // Out of its place, this is more likely short for `backup_config` or `configuration`.
        if key.name() == "config" {
            return false;
        }
        if protection::of_key(key).is_none() || protection::is_distinctive(key) {
            return true;
        }
        // A name such as `enabled` needs more: a block nearby that lacks it.
        let Some(scope) = scope else { return false };
        let is_same_service = shared_depth(key) >= 2;
        let is_near = if root.get(key.scope()).is_set() {
            is_same_service || key.scope().starts_with(scope)
        } else {
            is_same_service && key.name() != "enabled"
        };
        is_near && is_unset(root, key)
    };
    let rank = |candidate: &Candidate| {
        let block = root.get(candidate.key.scope());
        let lines_below_block = block.item.and_then(|_| at.line.checked_sub(block.line));
        (candidate.edits, Reverse(shared_depth(candidate.key)), lines_below_block.unwrap_or(usize::MAX))
    };
    let mut ranked: Vec<&Candidate> = candidates.iter().filter(|it| is_plausible(it.key)).collect();
    ranked.sort_by_key(|it| rank(it));
    let best = *ranked.first()?;
    let is_alone = ranked.get(1).is_none_or(|second| rank(second) != rank(best));
    // One setting out of a block that is not understood would leave the others behind.
    let is_whole = scope.is_some() || best.key.kind == Kind::Section || protection::is_whole(best.key);
    Some(Guess { key: best.key, is_clear: is_alone && is_whole })
}

/// A block such as `s3:` is known by the keys in it.
fn by_contents(at: &At) -> Option<Guess> {
    let entries = at.entries();
    let is_filled = |section: &&Key| {
        let inner = |name: &str| keys::find(&section.path, name);
        section.kind == Kind::Section
            && entries.iter().all(|(name, _)| inner(name).is_some())
            && entries.iter().any(|(name, _)| inner(name).is_some_and(protection::is_distinctive))
            && protection::of_key(section).is_some()
    };
    keys::all().iter().find(is_filled).map(|key| Guess { key, is_clear: true })
}

/// A name such as `audit` or `enable_network_policy` counts only while the file lacks the key itself.
fn by_part(root: &At, scope: Option<&str>, name: &str) -> Option<Guess> {
    let written = bare(name);
    let is_open = |key: &Key| {
        protection::of_key(key).is_none() || (protection::is_meant_by_part(key) && is_unset(root, key))
    };
    let beside = scope.and_then(|scope| {
        let near = nearest(name, keys::within(scope).iter().map(|key| key.name()))?;
        keys::find(scope, near).filter(|key| is_open(key))
    });
    if let Some(key) = beside {
        return Some(Guess { key, is_clear: written.get(..4) == bare(key.name()).get(..4) });
    }
    let is_contained = |known: &&Spelling| {
        written.contains(&known.bare) && protection::is_distinctive(known.key) && is_open(known.key)
    };
    SPELLINGS.iter().find(is_contained).map(|known| Guess { key: known.key, is_clear: false })
}

fn is_unset(root: &At, key: &Key) -> bool {
    root.get(&key.path).item.is_none_or(is_empty)
}
