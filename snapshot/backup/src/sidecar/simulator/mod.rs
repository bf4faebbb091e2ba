//! Runs the real sidecar, pruning and choice of a point through seeded faults, on one thread and a virtual clock.
//!
//! What must hold:
//!
//! 1. A restore equals etcd at the revision that it names, with each lease's own TTL, or is refused.
//! 2. The end is the last revision that the store shows, or is refused. Once all is mended, it is etcd's last.
//! 3. A restore to a time holds no later write.
//! 4. Nothing that a kept snapshot needs is deleted, and no name is overwritten.
//! 5. A bucket that is over 15 s behind makes a sidecar unhealthy, and holds up no directory.
//!
//! Through a single fault of one host or request, the bucket also stays within 5 s of etcd.
//!
//! `KEELSON_SEED=17 cargo test -p keelson-backup --lib simulator::two_thousand -- --nocapture` tells one story.

mod clocks;
mod etcd;
mod faults;
mod history;
mod reader;
mod store;
mod world;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex};

use tokio::task::LocalSet;

use self::faults::Plan;
use self::history::History;
use self::world::World;

const CLUSTER: &str = "simulated";
/// Each once broke an invariant. A seed fixes the faults, while the timing follows the sidecar's requests.
const ONCE_FAILED: [u64; 5] = [9766, 17_575, 19_100, 20_251, 47_861];

thread_local! {
    static IS_RUNNING: Cell<bool> = const { Cell::new(false) };
}

pub(crate) fn is_running() -> bool {
    IS_RUNNING.get()
}

#[derive(Debug, PartialEq, Eq)]
struct Trace {
    story: Vec<String>,
    violations: Vec<String>,
}

fn in_world(seed: u64, play: impl AsyncFnOnce(Arc<World>)) -> Trace {
    // Every choice is drawn from this thread's generator, also the sidecar's names.
    fastrand::seed(seed);
    IS_RUNNING.set(true);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let trace = LocalSet::new().block_on(&runtime, async {
        let world = World::new(if fastrand::bool() { etcd::OLD_VERSION } else { "3.5.16" });
        play(world.clone()).await;
        let mut state = world.state();
        Trace { story: std::mem::take(&mut state.story), violations: state.violations.clone() }
    });
    IS_RUNNING.set(false);
    trace
}

fn simulate(seed: u64) -> Trace {
    in_world(seed, async |world| History::play(world, Plan::draw()).await)
}

/// Goes on past failures, and names them all.
fn simulate_all(seeds: impl Iterator<Item = u64> + Send, simulate: impl Fn(u64) -> Trace + Sync) {
    if let Ok(seed) = std::env::var("KEELSON_SEED") {
        let trace = simulate(seed.parse().unwrap());
        println!("{}", trace.story.join("\n"));
        assert!(trace.violations.is_empty(), "{:?}", trace.violations);
        return;
    }
    let (seeds, failures) = (Mutex::new(seeds), Mutex::new(BTreeMap::new()));
    let next = || seeds.lock().unwrap().next();
    let worker = || {
        while let Some(seed) = next() {
            let violation = match catch_unwind(AssertUnwindSafe(|| simulate(seed))) {
                Ok(trace) => trace.violations.into_iter().next(),
                Err(_) => Some("it panicked".to_owned()),
            };
            if let Some(violation) = violation {
                let line = format!("KEELSON_SEED={seed}: {violation}");
                println!("{line}");
                failures.lock().unwrap().insert(seed, line);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(worker);
        }
    });
    let failures = failures.into_inner().unwrap();
    if let Some(first) = failures.keys().next() {
        let (story, lines) = (simulate(*first).story, Vec::from_iter(failures.into_values()));
        panic!("{}\n\nThat is the story of the first of these:\n{}", story.join("\n"), lines.join("\n"));
    }
}

#[test]
fn one_seed_gives_one_trace() {
    for seed in 0..20 {
        let trace = simulate(seed);
        assert!(trace.story.iter().any(|line| line.contains("recording changes")), "{trace:#?}");
        assert_eq!(trace, simulate(seed), "seed {seed}");
    }
}

/// With a clock an hour ahead: a retry that it postpones, two writers' overlapping segments, and a snapshot without a chain.
#[test]
fn rare_histories() {
    simulate_all([6334, 24633, 25444].into_iter(), simulate);
}

#[test]
fn two_thousand_histories() {
    simulate_all(0..2000, simulate);
}

#[test]
fn histories_that_once_failed() {
    simulate_all(ONCE_FAILED.into_iter(), simulate);
}

#[test]
#[ignore = "long: make test-full"]
fn a_hundred_thousand_histories() {
    simulate_all(0..100_000, simulate);
}
