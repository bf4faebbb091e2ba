//! The one way to wait: a name, a deadline that follows etcd, a sign of progress, and causes that end it.

use std::collections::HashSet;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use crate::{Code, Deadline, Events, Finding, Pace, deadline, units};

/// What one look showed.
#[derive(Debug)]
pub enum Progress<T> {
    Done(T),
    /// Not yet. A text that was not seen before counts as progress, so keep clocks and counters of
    /// attempts out of it.
    Pending(String),
    /// The same, where what is missing is an answer from etcd or a write to it, and nothing names another cause.
    /// Only a wait that ends in this state can blame etcd's disk.
    AwaitsEtcd(String),
    /// Visibly at work, as a running Job is: progress although nothing changes.
    Working(String),
    /// A cause that time cannot cure.
    Failed(Finding),
}

impl<T> Progress<T> {
    pub fn pending(state: String, awaits_etcd: bool) -> Self {
        if awaits_etcd { Self::AwaitsEtcd(state) } else { Self::Pending(state) }
    }
}

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub struct Wait {
    name: String,
    pace: Pace,
    events: Events,
    objects: u32,
    floor: Duration,
}

impl Wait {
    /// `name` completes "waiting for …". Findings carry the host of `events`.
    pub fn new(name: impl Into<String>, pace: &Pace, events: &Events) -> Self {
        Self {
            name: name.into(),
            pace: pace.clone(),
            events: events.clone(),
            objects: 1,
            floor: Duration::ZERO,
        }
    }

    /// The amount of work, as objects written to etcd.
    pub fn objects(self, objects: usize) -> Self {
        Self { objects: u32::try_from(objects).unwrap_or(u32::MAX), ..self }
    }

    pub fn floor(self, floor: Duration) -> Self {
        Self { floor, ..self }
    }

    pub fn deadline(&self) -> Deadline {
        deadline(self.pace.get(), self.objects, self.floor)
    }

    /// Looks until it is done, has failed, or has shown no progress for a deadline.
    ///
    /// A look that hangs is given up at the deadline. One that blocks on a watch is welcome.
    pub async fn until<T, F>(&self, mut look: impl FnMut() -> F) -> Result<T, Finding>
    where
        F: Future<Output = Progress<T>>,
    {
        let started = Instant::now();
        let mut clock = Clock { started, progressed: started, granted: self.deadline(), awaits_etcd: false };
        let mut seen = HashSet::new();
        let mut last = "no answer yet".to_owned();
        loop {
            let mut looking = std::pin::pin!(look());
            let progress = loop {
                match timeout(LONGEST_PAUSE, &mut looking).await {
                    Ok(progress) => break progress,
                    Err(_) => self.check(&mut clock, &last)?,
                }
            };
            clock.awaits_etcd = matches!(progress, Progress::AwaitsEtcd(_));
            let (state, working) = match progress {
                Progress::Done(value) => return Ok(value),
                Progress::Failed(finding) => return Err(finding),
                Progress::Pending(state) | Progress::AwaitsEtcd(state) => (state, false),
                Progress::Working(state) => (state, true),
            };
            // A crash loop goes round the same few states, which is not progress.
            if seen.insert(state.clone()) || working {
                clock.progressed = Instant::now();
                clock.granted = self.deadline();
            }
            if state != last {
                self.events.status(format!("waiting for {}: {state}", self.name));
                last = state;
            }
            self.check(&mut clock, &last)?;
            sleep((started.elapsed() / 50).clamp(FIRST_PAUSE, LONGEST_PAUSE)).await;
        }
    }

    fn check(&self, clock: &mut Clock, last: &str) -> Result<(), Finding> {
        // The deadline only grows between signs of progress: a disk that has just recovered still has a backlog.
        let now = self.deadline();
        if now.limit > clock.granted.limit {
            clock.granted = now;
        }
        let quiet = clock.progressed.elapsed();
        let finding = if quiet > clock.granted.limit {
            self.stalled(quiet, clock.awaits_etcd && now.latency.is_slow())
        } else if clock.started.elapsed() > clock.granted.ceiling() {
            let waited = units::duration(clock.started.elapsed());
            Finding::error(Code::WaitCeiling, format!("still waiting for {} after {waited}", self.name))
                .remedy("It is moving but does not finish. Run the command again to wait on.")
        } else {
            return Ok(());
        };
        let host = self.events.host().map(str::to_owned);
        Err(Finding { host, ..finding.evidence(format!("last seen: {last}\n{}", clock.granted)) })
    }

    fn stalled(&self, quiet: Duration, is_etcd_to_blame: bool) -> Finding {
        let what = format!("no progress for {} while waiting for {}", units::duration(quiet), self.name);
        if is_etcd_to_blame {
            Finding::error(Code::StalledOnSlowEtcd, format!("{what}, and etcd's disk is slow"))
                .remedy("Give etcd a faster disk, or run the command again: it goes on from here.")
        } else {
            Finding::error(Code::Stalled, format!("stalled: {what}")).remedy(
                "Waiting longer would not help. Start from what was last seen, or run `keelson doctor`.",
            )
        }
    }
}

struct Clock {
    started: Instant,
    progressed: Instant,
    granted: Deadline,
    awaits_etcd: bool,
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};

    use super::*;
    use crate::Latency;

    fn wait(pace: &Pace) -> Wait {
        Wait::new("a test", pace, &Events::discard().on("a")).objects(100)
    }

    fn done_after(start: Instant, seconds: u64, otherwise: Progress<()>) -> Progress<()> {
        if start.elapsed().as_secs() >= seconds { Progress::Done(()) } else { otherwise }
    }

    #[tokio::test(start_paused = true)]
    async fn a_stall_on_a_healthy_disk_gives_the_last_state_and_does_not_blame_the_disk() {
        let start = Instant::now();
        let look = || ready(Progress::<()>::Pending("0 of 2 ready".into()));
        let finding = wait(&Pace::default()).until(look).await.unwrap_err();
        assert_eq!((finding.code.as_str(), finding.host.as_deref()), ("stalled", Some("a")));
        assert!(finding.evidence.contains("0 of 2 ready") && !finding.to_string().contains("disk"));
        assert!((45..60).contains(&start.elapsed().as_secs()));
    }

    #[tokio::test(start_paused = true)]
    async fn the_deadline_moves_when_the_disk_slows_mid_wait() {
        let (pace, start) = (Pace::default(), Instant::now());
        let look = || {
            if start.elapsed().as_secs() >= 30 {
                pace.set(Latency { commit: Duration::from_millis(800), commit_p99: Duration::from_secs(1) });
            }
            ready(done_after(start, 200, Progress::Pending("same".into())))
        };
        assert_eq!(wait(&pace).until(look).await, Ok(()));
    }

    #[tokio::test(start_paused = true)]
    async fn etcd_is_blamed_only_if_it_is_slow_and_the_last_thing_seen_waits_for_it() {
        for (commit_millis, ends_with_etcd, code) in
            [(80, true, Code::StalledOnSlowEtcd), (80, false, Code::Stalled), (5, true, Code::Stalled)]
        {
            let (pace, start, commit) =
                (Pace::default(), Instant::now(), Duration::from_millis(commit_millis));
            pace.set(Latency { commit, commit_p99: commit });
            let look = || {
                let has_turned = start.elapsed().as_secs() >= 10;
                ready(Progress::<()>::pending("same".into(), has_turned == ends_with_etcd))
            };
            assert_eq!(wait(&pace).until(look).await.unwrap_err().code, code);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn work_extends_the_wait_up_to_the_ceiling() {
        for (seconds, outcome) in [(1800, Ok(())), (4000, Err("wait-ceiling"))] {
            let start = Instant::now();
            let look = || ready(done_after(start, seconds, Progress::Working("running".into())));
            assert_eq!(
                wait(&Pace::default()).until(look).await.map_err(|finding| finding.code.as_str()),
                outcome
            );
        }
    }

    #[tokio::test(start_paused = true)]
    async fn going_round_in_circles_and_hanging_are_stalls() {
        let start = Instant::now();
        let look = || ready(Progress::<()>::Pending((start.elapsed().as_secs() % 3).to_string()));
        assert_eq!(wait(&Pace::default()).until(look).await.unwrap_err().code.as_str(), "stalled");
        assert_eq!(
            wait(&Pace::default()).until(pending::<Progress<()>>).await.unwrap_err().code.as_str(),
            "stalled"
        );
    }
}
