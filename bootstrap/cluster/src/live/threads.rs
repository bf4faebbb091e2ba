//! Turns the scheduler's statistics of threads into the load of a process. Pure.
//!
//! Unlike a host's load average, they also show a limit on a cgroup, and they leave out what others do.

use std::collections::BTreeMap;
use std::time::Duration;

use keelson_core::{Load, Process};

/// By thread id.
pub type Threads = BTreeMap<String, Thread>;

#[derive(Debug, Clone, Copy, Default)]
pub struct Thread {
    ran: Duration,
    waited: Duration,
    is_runnable: bool,
}

/// Takes a thread's `schedstat` and `stat`, from `/proc`.
pub fn parse(schedstat: &str, stat: &str) -> Option<Thread> {
    let mut times = schedstat.split_whitespace().map(|nanos| nanos.parse().ok().map(Duration::from_nanos));
    let (_, after_name) = stat.rsplit_once(") ")?;
    Some(Thread { ran: times.next()??, waited: times.next()??, is_runnable: after_name.starts_with('R') })
}

/// From two readings that are `window` apart. `None` if the process has ended.
pub fn process(before: &Threads, after: &Threads, window: Duration) -> Option<Process> {
    let share = |time: Duration| time.min(window).div_duration_f64(window);
    let mut process = Process::default();
    for (id, now) in after {
        let then = before.get(id).copied().unwrap_or_default();
        let (ran, waited) = (now.ran.saturating_sub(then.ran), now.waited.saturating_sub(then.waited));
        // The kernel adds a wait up only when it ends.
        let is_still_in_line = then.is_runnable && now.is_runnable && ran.is_zero();
        process.load.running += share(ran);
        process.load.waiting += if is_still_in_line { 1.0 } else { share(waited) };
        process.processor_time = process.processor_time.saturating_add(now.ran);
    }
    (!after.is_empty()).then_some(process)
}

/// The load that shows these processes of a host to be starved: together, or one of them alone.
pub fn starvation(processes: impl Iterator<Item = Process>) -> Option<Load> {
    let loads: Vec<_> = processes.map(|process| process.load).collect();
    let together = Load {
        running: loads.iter().map(|load| load.running).sum(),
        waiting: loads.iter().map(|load| load.waiting).sum(),
    };
    [together].into_iter().chain(loads).find(|load| load.is_starved())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one(ran_seconds: u64, waited_seconds: u64, state: char) -> Threads {
        let [ran, waited] = [ran_seconds, waited_seconds].map(|seconds| seconds * 1_000_000_000);
        let thread = parse(&format!("{ran} {waited} 7\n"), &format!("12 (odd) R name) {state} 1 12"));
        Threads::from([("12".to_owned(), thread.unwrap())])
    }

    #[test]
    fn a_thread_that_never_got_its_turn_is_waiting_and_one_that_sleeps_is_not() {
        let load =
            |before, after| process(&before, &after, Duration::from_secs(4)).map(|process| process.load);
        assert_eq!(load(one(5, 5, 'R'), one(6, 8, 'S')), Some(Load { running: 0.25, waiting: 0.75 }));
        assert_eq!(load(one(5, 5, 'R'), one(5, 5, 'R')), Some(Load { running: 0.0, waiting: 1.0 }));
        assert_eq!(load(one(5, 5, 'S'), one(5, 5, 'S')), Some(Load::default()));
        assert_eq!(load(one(5, 5, 'S'), Threads::new()), None);
        assert!(parse("", "12 (a) R").is_none() && parse("1 2 3", "").is_none());
    }

    #[test]
    fn a_host_is_starved_by_all_its_components_or_by_one() {
        let is_starved = |loads: &[[f64; 2]]| {
            let process = |&[running, waiting]: &[f64; 2]| Process {
                load: Load { running, waiting },
                ..Process::default()
            };
            starvation(loads.iter().map(process)).is_some()
        };
        assert!(is_starved(&[[0.2, 0.6]; 4]) && is_starved(&[[0.5, 0.0], [0.01, 1.0]]));
        assert!(!is_starved(&[[0.1, 0.4], [0.1, 0.5]]) && !is_starved(&[]));
    }
}
