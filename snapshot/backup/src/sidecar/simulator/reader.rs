//! A restore by the real catalog, choice and segments. Only the database is a map.

use std::sync::Arc;

use keelson_core::{Code, Finding};
use keelson_format::Keyring;
use keelson_format::changes::Point;
use keelson_format::resolve::Choice;

use super::CLUSTER;
use super::etcd::tip_of;
use super::store::Memory;
use super::world::{Data, World, apply, date};
use crate::{catalog, changes};

pub struct Restored {
    pub revision: i64,
    pub data: Data,
}

fn read_only(world: &Arc<World>, index: usize) -> Memory {
    Memory { world: world.clone(), index, host: None }
}

pub async fn choice(world: &Arc<World>, stores: &[usize]) -> Result<Choice, Finding> {
    let (mut timelines, mut unusable) = (Vec::new(), Vec::new());
    for store in stores.iter().map(|index| read_only(world, *index)) {
        let listing = catalog::list(&store).await?;
        timelines.push(changes::timeline(&store, &listing.records, CLUSTER).await?);
        unusable.extend(listing.unusable);
    }
    Ok(Choice::new(timelines, unusable, date(world.now())))
}

/// `latest` at `point`. What it gives is checked against invariant 1.
pub async fn restore(world: &Arc<World>, stores: &[usize], point: Point) -> Result<Restored, Finding> {
    let route = choice(world, stores).await?.routes(None, point, &[])?.remove(0);

    let (mut restored, mut tip) = base(world, &route.base.summary.name);
    for name in &route.segments {
        let object = name.to_string();
        let holder = stores.iter().find(|index| world.state().stores[**index].contains_key(&object));
        let store = read_only(world, *holder.unwrap());
        let (segment, _) = changes::fetch_segment(&store, name, &Keyring::default()).await?;
        let theirs = match segment.revisions.iter().find(|it| it.number == restored.revision) {
            Some(known) => Some(known.tip()),
            None => segment.previous.clone(),
        };
        if name.first > restored.revision + 1 || (tip.is_some() && theirs.is_some() && tip != theirs) {
            return Err(Finding::error(Code::ChangesOtherHistory, format!("{name} does not follow")));
        }
        for revision in &segment.revisions {
            let is_within = !route.is_beyond(revision.number, revision.time);
            if revision.number == restored.revision + 1 && is_within {
                apply(&mut restored.data, revision);
                (restored.revision, tip) = (revision.number, Some(revision.tip()));
            }
            if let Some(id) = revision.leases().find(|id| segment.leases.get(id) != Some(&(id * 1000))) {
                world.violate(format!("invariant 1: {name} has a wrong TTL for lease {id}"));
            }
        }
    }
    route.check_reached(restored.revision)?;
    if made_at(world, &restored).is_none() {
        let (revision, base) = (restored.revision, &route.base.summary.name);
        world.violate(format!(
            "invariant 1: {point} gave revision {revision} from {base}, with data that etcd never had"
        ));
    }
    Ok(restored)
}

/// A snapshot's data and tip.
fn base(world: &World, name: &str) -> (Restored, Option<String>) {
    let state = world.state();
    let cluster = &state.snapshots[name];
    let head = state.head_of(cluster);
    (Restored { revision: head.revision.number, data: head.data.clone() }, tip_of(&state, cluster))
}

/// When etcd first had this data at this revision.
pub fn made_at(world: &World, restored: &Restored) -> Option<i64> {
    let state = world.state();
    let found =
        state.commits.iter().find(|it| it.revision.number == restored.revision && it.data == restored.data);
    found.map(|commit| commit.revision.time)
}
