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

mod etcd;
mod faults;
mod history;
mod reader;
mod store;
mod world;

use std::cell::Cell;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::task::LocalSet;

use self::faults::Plan;
use self::history::History;
use self::world::World;

const CLUSTER: &str = "simulated";
/// A run ends early once so many seeds have failed.
const MOST_FAILURES: usize = 10;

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

fn simulate(seed: u64) -> Trace {
    // Every choice is drawn from this thread's generator, also the sidecar's names.
    fastrand::seed(seed);
    IS_RUNNING.set(true);
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let trace = LocalSet::new().block_on(&runtime, async {
        let world = World::new(if fastrand::bool() { etcd::OLD_VERSION } else { "3.5.16" });
        History::play(world.clone(), Plan::draw()).await;
        let state = world.state();
        Trace { story: state.story.clone(), violations: state.violations.clone() }
    });
    IS_RUNNING.set(false);
    trace
}

fn simulate_all(seeds: Range<u64>) {
    if let Ok(seed) = std::env::var("KEELSON_SEED") {
        let trace = simulate(seed.parse().unwrap());
        println!("{}", trace.story.join("\n"));
        assert!(trace.violations.is_empty(), "{:?}", trace.violations);
        return;
    }
    let (next, failures) = (AtomicU64::new(seeds.start), Mutex::new(Vec::new()));
    let worker = || {
        while failures.lock().unwrap().len() < MOST_FAILURES {
            let seed = next.fetch_add(1, Ordering::Relaxed);
            if seed >= seeds.end {
                break;
            }
            let trace = std::panic::catch_unwind(|| simulate(seed))
                .unwrap_or_else(|_| Trace { story: Vec::new(), violations: vec!["it panicked".to_owned()] });
            if !trace.violations.is_empty() {
                failures.lock().unwrap().push((seed, trace));
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(worker);
        }
    });
    let mut failures = failures.into_inner().unwrap();
    failures.sort_by_key(|(seed, _)| *seed);
    if let Some((_, first)) = failures.first() {
        let lines: Vec<_> = failures
            .iter()
            .map(|(seed, trace)| format!("KEELSON_SEED={seed}: {}", trace.violations[0]))
            .collect();
        panic!(
            "{}\n\nThat is the story of the first of these:\n{}",
            first.story.join("\n"),
            lines.join("\n")
        );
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

#[test]
fn two_thousand_histories() {
    simulate_all(0..2000);
}

#[test]
#[ignore = "long: make test-full"]
fn a_hundred_thousand_histories() {
    simulate_all(0..100_000);
}
