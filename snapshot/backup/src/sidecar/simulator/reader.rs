//! A restore from one store, by the real catalog, choice and segments. Only the database is a map.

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

/// `latest` at `point`. What it gives is checked against invariant 1.
pub async fn restore(world: &Arc<World>, store: usize, point: Point) -> Result<Restored, Finding> {
    let store = Memory { world: world.clone(), index: store, host: None };
    let listing = catalog::list(&store).await?;
    let timeline = changes::timeline(&store, &listing.records, CLUSTER).await?;
    let choice = Choice::new(vec![timeline], listing.unusable, date(world.now()));
    let route = choice.routes(None, point, &[])?.remove(0);

    let (mut restored, mut tip) = base(world, &route.base.summary.name);
    for name in &route.segments {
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
