//! Seeded histories of commands and faults. See docs/development.md.

#![allow(clippy::unwrap_used)]

mod adoption;
mod command;
mod file;
mod history;
mod operator;
mod recovery;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use keelson_cluster::Access;
use keelson_core::{Code, Consent};
use keelson_plan::Component;
use keelson_simulator::{Fault, Simulation, Violation, World, contract};

use self::command::{Command, Invocation};
use self::file::File;
use self::history::{History, LAYOUTS, Start};
use self::operator::{Ending, Operator};

const THREADS: usize = 2;
const STACK: usize = 64 << 20;
/// Of a command's calls, the last are shown.
const CALLS_SHOWN: usize = 16;

fn on_paused_time<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(work)
}

/// Just after its first `up` and snapshot. Most histories begin so, and each thread makes it once.
fn standing(layout: usize) -> World {
    thread_local!(static MADE: RefCell<BTreeMap<usize, World>> = RefCell::default());
    let make = async {
        let mut operator = Operator::new(Simulation::new(World::new(0), true), File::new(LAYOUTS[layout]));
        let ending = operator.run(Command::Up, &[]).await;
        let mut world = operator.simulation.world();
        assert!(matches!(ending, Ending::Succeeded), "{:?}\n{}", world.violation, told(&operator.simulation));
        world.user_writes();
        world.take_snapshot();
        world.clone()
    };
    MADE.with_borrow_mut(|made| made.entry(layout).or_insert_with(|| on_paused_time(make)).clone())
}

struct Played {
    violation: Option<Violation>,
    story: String,
}

fn play(history: &History, tells_story: bool) -> Played {
    let mut world = if history.start == Start::Standing { standing(history.layout) } else { World::new(0) };
    if let Start::Rke { is_encrypted, .. } = history.start {
        world.install_rke(&File::new(LAYOUTS[history.layout]).cluster(), is_encrypted);
    }
    world.rng.seed(history.seed);
    on_paused_time(async {
        let mut operator =
            Operator::new(Simulation::new(world, tells_story), File::new(LAYOUTS[history.layout]));
        let hosts = match history.start {
            Start::Empty => "The hosts are empty. The file has",
            Start::Standing => "A cluster runs",
            Start::Rke { .. } => "RKE runs",
        };
        operator.simulation.tell(|| format!("{hosts} {}.", operator.file));
        for event in &history.events {
            if !operator.has_seen_violation() {
                operator.play(event).await;
            }
        }
        match history.start {
            _ if operator.has_seen_violation() => {}
            Start::Rke { commits, .. } => operator.end_adoption(commits).await,
            Start::Empty | Start::Standing => operator.recover().await,
        }
        let violation = operator.simulation.world().violation.clone();
        Played { violation, story: told(&operator.simulation) }
    })
}

/// With only the calls that led up to each strike, and to the end.
fn told(simulation: &Simulation) -> String {
    let lines = simulation.story.as_ref().map(RefCell::take).unwrap_or_default();
    let (mut shown, mut allowance) = (Vec::new(), CALLS_SHOWN);
    for line in lines.into_iter().rev() {
        let is_call = line.starts_with("      ") && line.contains(" s  n");
        if line.starts_with("    !") {
            allowance = allowance.max(CALLS_SHOWN / 4);
        } else if line.starts_with('$') {
            allowance = 0;
        }
        if !is_call || allowance > 0 || std::env::var_os("KEELSON_ALL_CALLS").is_some() {
            allowance = allowance.saturating_sub(is_call.into());
            shown.push(line);
        }
    }
    shown.reverse();
    shown.join("\n")
}

/// The shortest history that breaks the same invariant, as a story.
fn report(mut history: History, violation: &Violation) -> String {
    let fails_alike = |history: &History| {
        play(history, false).violation.is_some_and(|it| it.invariant == violation.invariant)
    };
    while let Some(simpler) = history.simpler().into_iter().find(fails_alike) {
        history = simpler;
    }
    let Played { violation, story } = play(&history, true);
    let Violation { invariant, what } = violation.expect("a history always goes the same way");
    format!("seed {} breaks {invariant:?}: {what}\n{story}\n", history.seed)
}

/// `KEELSON_SEEDS=from..to` chooses others. `KEELSON_FAILURES=n` goes on until so many have failed.
fn hold_for(draw: fn(u64) -> History, mut seeds: Range<u64>) {
    if let Ok(chosen) = std::env::var("KEELSON_SEEDS") {
        let (from, to) = chosen.split_once("..").expect("KEELSON_SEEDS is from..to");
        seeds = from.parse().unwrap()..to.parse().unwrap();
    }
    let most_failures = std::env::var("KEELSON_FAILURES").map_or(1, |count| count.parse().unwrap());
    let (next, failures) = (AtomicU64::new(seeds.start), Mutex::new(BTreeMap::new()));
    let work = || {
        while failures.lock().unwrap().len() < most_failures {
            let history = draw(next.fetch_add(1, Ordering::Relaxed));
            if history.seed >= seeds.end {
                break;
            } else if let Some(violation) = play(&history, false).violation {
                let (seed, report) = (history.seed, report(history, &violation));
                failures.lock().unwrap().insert(seed, report);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            std::thread::Builder::new().stack_size(STACK).spawn_scoped(scope, work).unwrap();
        }
    });
    let reports: Vec<_> = failures.into_inner().unwrap().into_values().collect();
    assert!(reports.is_empty(), "\n{}", reports.join("\n"));
}

#[test]
fn the_model_keeps_the_contract_that_real_hosts_keep() {
    let world = standing(0);
    on_paused_time(async {
        let (simulation, file) = (&Simulation::new(world, false), &File::new(LAYOUTS[0]));
        // The contract makes and deletes things that no operator has agreed to.
        simulation
            .world()
            .agree(&[Consent::DestroyCluster { name: String::new(), nodes: vec!["n6".into()] }]);
        let invocation = Invocation {
            simulation,
            file,
            command: Command::Status,
            is_struck: false,
            done: Default::default(),
        };
        let open = async || invocation.open(Access::Read).await.unwrap();
        contract::check(&open().await, &open().await).await;
    });
}

#[test]
fn an_election_is_not_taken_for_a_lost_quorum() {
    let world = standing(3);
    on_paused_time(async {
        let (simulation, file) = (&Simulation::new(world, false), &File::new(LAYOUTS[3]));
        let leader = simulation.world().quorums[0].leader;
        assert!(simulation.world().inflict(Fault::Stopped(leader, Component::Etcd)));
        let status = Invocation {
            simulation,
            file,
            command: Command::Status,
            is_struck: false,
            done: Default::default(),
        };
        let findings = status.run().await.unwrap_err().findings;
        let errors: Vec<_> =
            findings.iter().filter(|it| it.is_error()).map(|it| (it.code, it.host.clone())).collect();
        assert_eq!(errors, [(Code::ComponentCrashed, Some(leader.to_string()))]);
    });
}

#[test]
fn calls_grow_no_faster_than_the_hosts_and_those_under_way_do_not_grow() {
    let [few, many] = [60, 180].map(|hosts| on_paused_time(keelson_simulator::crowd::costs(hosts)));
    for (few, many) in few.iter().zip(&many) {
        assert!(many.traffic.calls <= 3 * few.traffic.calls, "{few:?}\n{many:?}");
        // Fifty hosts at a time, with a call for each of their containers.
        assert!(many.traffic.most_at_once <= 50 * (Component::ALL.len() as u64 + 1), "{many:?}");
    }
}

#[test]
fn two_thousand_histories_keep_the_invariants() {
    hold_for(History::from_seed, 0..2_000);
}

/// Each once broke an invariant that the first two thousand keep.
#[test]
fn rare_histories_keep_the_invariants() {
    let seeds = [
        6_218, 24_566, 30_136, 34_810, 38_460, 58_136, 62_686, 73_359, 75_795, 82_676, 103_802, 130_807,
        141_379, 159_525, 161_426, 164_445, 168_011, 170_591, 175_593, 181_961, 198_266,
    ];
    seeds.into_iter().for_each(|seed| hold_for(History::from_seed, seed..seed + 1));
    [1_721, 7_598, 8_526].into_iter().for_each(|seed| hold_for(History::of_adoption, seed..seed + 1));
}

#[test]
#[ignore = "long"]
fn two_hundred_thousand_histories_keep_the_invariants() {
    hold_for(History::from_seed, 0..200_000);
}

#[test]
fn five_hundred_adoptions_keep_the_invariants_and_the_way_back() {
    hold_for(History::of_adoption, 0..500);
}

#[test]
#[ignore = "long"]
fn ten_thousand_adoptions_keep_the_invariants_and_the_way_back() {
    hold_for(History::of_adoption, 0..10_000);
}

#[test]
fn five_hundred_drains_and_reboots_keep_the_invariants() {
    hold_for(History::of_maintenance, 0..500);
}

#[test]
fn reboots_are_refused_where_they_would_cost_quorum_and_up_leaves_a_drained_node_drained() {
    use keelson_plan::goals::Work;
    use keelson_simulator::HostId;
    let operator =
        |layout: usize| Operator::new(Simulation::new(standing(layout), false), File::new(LAYOUTS[layout]));
    let (mut two, mut three) = (operator(2), operator(3));
    let boots = |operator: &Operator| {
        Vec::from_iter(operator.simulation.world().computers.iter().take(3).map(|it| it.boots))
    };
    let is_cordoned = |operator: &Operator| {
        let world = operator.simulation.world();
        world.quorums[0].log.data.nodes["n2"].spec.as_ref().and_then(|spec| spec.unschedulable) == Some(true)
    };
    let reboot = Command::Maintain(Work::Reboot, None);
    on_paused_time(async {
        let Ending::Failed(refusal) = two.run(reboot, &[]).await else { panic!("two members were rebooted") };
        assert_eq!((refusal.findings[0].code, boots(&two)), (Code::QuorumAtRisk, vec![0, 0, 0]));
        for command in [Command::Maintain(Work::Drain, Some(HostId(1))), Command::Up, reboot] {
            assert!(matches!(three.run(command, &[]).await, Ending::Succeeded), "{command}");
            assert!(is_cordoned(&three), "{command}");
        }
        assert_eq!(boots(&three), [1, 1, 1]);
        three.run(Command::Maintain(Work::Uncordon, None), &[]).await;
        assert!(!is_cordoned(&three) && !three.has_seen_violation());
    });
}
