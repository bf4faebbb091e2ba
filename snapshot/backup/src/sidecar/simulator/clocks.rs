//! Chosen histories in which a clock is wrong.

use std::sync::Arc;
use std::time::Duration;

use keelson_core::Events;
use keelson_format::changes::Point;

use super::etcd::Host;
use super::faults::{Fault, Plan};
use super::history::History;
use super::reader::{choice, restore};
use super::store::Memory;
use super::world::{BUCKET, Data, Trouble, World};
use super::{CLUSTER, in_world, simulate_all};
use crate::save::{Round, save_in};
use crate::{Destination, SaveRequest, catalog, changes};

const HOUR: i64 = 3_600_000;

#[test]
fn a_clock_that_is_set_back_across_a_restart_is_no_wipe() {
    simulate_all(0..40, |seed| {
        let faults = vec![(20, Fault::Kill(0, 2000)), (21, Fault::SetClock(0, -HOUR))];
        in_world(seed, async |world| History::play(world, Plan { hosts: 1, faults, is_mild: false }).await)
    });
}

/// Makes so many writes, and then saves by hand under a clock that is wrong by `error`.
async fn write_and_save(world: &Arc<World>, writes: usize, name: &str, error: i64) {
    (0..writes).for_each(|_| world.commit(vec![world.any_put()]));
    tokio::time::sleep(Duration::from_secs(1)).await;
    world.state().clock_errors[0] = error;
    let surroundings = Host { world: world.clone(), index: 0 }.surroundings();
    let to = [Destination::new(Arc::new(Memory { world: world.clone(), index: BUCKET, host: Some(0) }))];
    let request =
        SaveRequest { name: Some(name.into()), cluster_id: Some(CLUSTER.into()), ..SaveRequest::default() };
    save_in(&surroundings, &request, &to, Round::default(), &Events::discard()).await.unwrap();
}

async fn latest(world: &Arc<World>) -> String {
    match choice(world, &[BUCKET]).await.unwrap().latest() {
        Ok(record) => record.summary.name.clone(),
        Err(refusal) => refusal.code.to_string(),
    }
}

#[test]
fn manual_snapshots_are_ordered_by_revision_whichever_clock_was_wrong() {
    for [first, second] in [[0, -60_000], [0, -HOUR], [HOUR, 0]] {
        in_world(0, async |world| {
            write_and_save(&world, 100, "first", first).await;
            write_and_save(&world, 5, "second", second).await;
            assert_eq!(latest(&world).await, "second", "{first} {second}");
            assert_eq!(restore(&world, &[BUCKET], Point::End).await.unwrap().revision, 106);
        });
    }
}

#[test]
fn a_lone_store_that_is_slow_to_list_still_orders_its_snapshots() {
    in_world(0, async |world| {
        write_and_save(&world, 100, "first", HOUR).await;
        let host = Host { world: world.clone(), index: 0 };
        let to = [Destination::new(Arc::new(Memory { world: world.clone(), index: BUCKET, host: Some(0) }))];
        let request = SaveRequest { cluster_id: Some(CLUSTER.into()), ..SaveRequest::default() };
        world.state().clock_errors[0] = 0;
        world.cause(Trouble::Hangs(BUCKET), 10_000);
        let saved = save_in(&host.surroundings(), &request, &to, Round::default(), &Events::discard()).await;
        assert_eq!(saved.unwrap().summary.follows.first().map(|it| it.name.as_str()), Some("first"));
    });
}

#[test]
fn a_sidecar_notes_how_far_its_own_log_had_got_when_etcd_is_wiped() {
    simulate_all(0..40, |seed| {
        in_world(seed, async |world| {
            let plan = Plan { hosts: 1, faults: vec![(28, Fault::Wipe)], is_mild: false };
            History::play(world.clone(), plan).await;
            let store = Memory { world: world.clone(), index: BUCKET, host: None };
            let records = catalog::list(&store).await.unwrap().records;
            let fall = records.iter().find_map(|record| record.summary.fell_from());
            let first = records.first().map(|record| record.summary.revision);
            let recorded = changes::segments(&store).await.unwrap();
            let of_first = recorded.iter().filter(|name| name.snapshot == records[0].summary.name);
            assert!(fall > first, "{fall:?} after {first:?}");
            assert!(fall <= of_first.map(|name| name.last).max());
        })
    });
}

#[test]
fn no_clock_hides_a_wipe_between_manual_snapshots() {
    for error in [-HOUR, 0, HOUR] {
        in_world(0, async |world| {
            write_and_save(&world, 100, "old", 0).await;
            world.start_etcd_at(1, Data::new());
            write_and_save(&world, 1, "empty", error).await;
            assert_eq!(latest(&world).await, "latest-after-wipe", "{error}");
            write_and_save(&world, 200, "passed", 0).await;
            assert_eq!(latest(&world).await, "latest-after-wipe", "{error}");
            write_and_save(&world, 1, "started-anew", 0).await;
            assert_eq!(latest(&world).await, "started-anew", "{error}");
        });
    }
}
