//! The one way to wait: a name, a deadline that follows what is slow, a sign of progress, and causes that end it.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::effort::Excuse;
use crate::{Code, Deadline, Effort, Events, Finding, Pace, Subject, deadline, units};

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
/// This long before a deadline lapses, the hosts are asked what they are doing.
const NOTICE: Duration = Duration::from_secs(5);
/// What one excuse adds to a deadline.
const EXTENSION: Duration = Duration::from_secs(20);
/// Excuses hold for this many deadlines without progress.
const EXCUSED_DEADLINES: u32 = 10;

pub struct Wait {
    name: String,
    pace: Pace,
    events: Events,
    objects: u32,
    floor: Duration,
    container: Option<String>,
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
            container: None,
        }
    }

    /// The amount of work, as objects written to etcd.
    pub fn objects(self, objects: usize) -> Self {
        Self { objects: u32::try_from(objects).unwrap_or(u32::MAX), ..self }
    }

    pub fn floor(self, floor: Duration) -> Self {
        Self { floor, ..self }
    }

    /// The container that is waited for, on the host of the events. Its log and its processor time count as progress.
    pub fn container(self, name: impl Into<String>) -> Self {
        Self { container: Some(name.into()), ..self }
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
        let clock = Mutex::new(Clock::new(started, self.deadline()));
        let mut lapse = std::pin::pin!(self.lapse(&clock));
        let mut seen = HashSet::new();
        loop {
            let progress = tokio::select! {
                biased;
                progress = look() => progress,
                finding = &mut lapse => return Err(finding),
            };
            let awaits_etcd = matches!(progress, Progress::AwaitsEtcd(_));
            let (state, working) = match progress {
                Progress::Done(value) => return Ok(value),
                Progress::Failed(finding) => return Err(finding),
                Progress::Pending(state) | Progress::AwaitsEtcd(state) => (state, false),
                Progress::Working(state) => (state, true),
            };
            // A crash loop goes round the same few states, which is not progress.
            if seen.insert(state.clone()) || working {
                locked(&clock).restart(Instant::now(), self.deadline());
            }
            self.show(&mut locked(&clock), state, awaits_etcd);
            let pause = (started.elapsed() / 50).clamp(FIRST_PAUSE, LONGEST_PAUSE);
            tokio::select! {
                biased;
                () = sleep(pause) => {}
                finding = &mut lapse => return Err(finding),
            }
        }
    }

    fn show(&self, clock: &mut Clock, state: String, awaits_etcd: bool) {
        if state != clock.last_seen {
            self.events.status(format!("waiting for {}: {state}", self.name));
        }
        (clock.last_seen, clock.awaits_etcd) = (state, awaits_etcd);
    }

    /// Runs beside the looks, and ends when the wait has to.
    async fn lapse(&self, clock: &Mutex<Clock>) -> Finding {
        let subject =
            Subject { host: self.events.host().map(str::to_owned), container: self.container.clone() };
        let mut asked: Option<Instant> = None;
        let mut told = None;
        loop {
            sleep(LONGEST_PAUSE).await;
            let left = locked(clock).time_left(self.deadline());
            if left <= NOTICE && asked.is_none_or(|asked| asked.elapsed() > NOTICE) {
                let effort = self.pace.effort(&subject).await;
                asked = Some(Instant::now());
                let reason = locked(clock).weigh(effort);
                if let Some(Reason { is_starved, text }) = reason {
                    let text = format!("still waiting for {}: {text}", self.name);
                    // A line in the log for each kind of reason, and not for each extension.
                    match told.replace(is_starved) == Some(is_starved) {
                        true => self.events.status(text),
                        false => self.events.step(text),
                    }
                }
            }
            let verdict = self.verdict(&mut locked(clock));
            if let Some(finding) = verdict {
                return Finding { host: subject.host.clone(), ..finding };
            }
        }
    }

    fn verdict(&self, clock: &mut Clock) -> Option<Finding> {
        let finding = if clock.time_left(self.deadline()).is_zero() {
            self.stalled(clock)
        } else if clock.started.elapsed() > clock.granted.ceiling() {
            let waited = units::duration(clock.started.elapsed());
            Finding::error(Code::WaitCeiling, format!("still waiting for {} after {waited}", self.name))
                .remedy("It is moving but does not finish. Run the command again to wait on.")
        } else {
            return None;
        };
        let mut evidence = vec![format!("last seen: {}", clock.last_seen), clock.granted.to_string()];
        evidence.extend(clock.starvation.clone());
        evidence.extend(clock.unseen.clone());
        Some(finding.evidence(evidence.join("\n")))
    }

    fn stalled(&self, clock: &Clock) -> Finding {
        let quiet = units::duration(clock.progressed.elapsed());
        let what = format!("no progress for {quiet} while waiting for {}", self.name);
        // A busy processor makes etcd's commits slow as well, so it comes first.
        if clock.starvation.is_some() {
            Finding::error(Code::StalledOnBusyHost, format!("{what}, and a host's processor is too busy")).remedy(
                "Stop what else keeps that host busy, or give it more processor time. Then run the command again: \
                 it goes on from here.",
            )
        } else if clock.awaits_etcd && self.pace.get().is_slow() {
            Finding::error(Code::StalledOnSlowEtcd, format!("{what}, and etcd's disk is slow"))
                .remedy("Give etcd a faster disk, or run the command again: it goes on from here.")
        } else {
            Finding::error(Code::Stalled, format!("stalled: {what}"))
                .remedy("Start from what was last seen, or run `keelson doctor`.")
        }
    }
}

struct Clock {
    started: Instant,
    progressed: Instant,
    granted: Deadline,
    /// How long after the last progress the latest excuse ends.
    excused: Duration,
    /// What the awaited process had used when it last showed progress.
    processor_time: Option<Duration>,
    last_seen: String,
    awaits_etcd: bool,
    /// Who lacked processor time when the hosts were last asked.
    starvation: Option<String>,
    /// What they did not show then.
    unseen: Vec<String>,
}

/// Why a wait goes on past its deadline.
struct Reason {
    is_starved: bool,
    text: String,
}

fn locked(clock: &Mutex<Clock>) -> MutexGuard<'_, Clock> {
    clock.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Clock {
    fn new(started: Instant, granted: Deadline) -> Self {
        Self {
            started,
            progressed: started,
            granted,
            excused: Duration::ZERO,
            processor_time: None,
            last_seen: "no answer yet".to_owned(),
            awaits_etcd: false,
            starvation: None,
            unseen: Vec::new(),
        }
    }

    fn restart(&mut self, progressed: Instant, granted: Deadline) {
        (self.progressed, self.granted) = (progressed, granted);
        (self.excused, self.processor_time) = (Duration::ZERO, None);
    }

    fn time_left(&mut self, now: Deadline) -> Duration {
        // The deadline only grows between signs of progress: a disk that has just recovered still has a backlog.
        if now.limit > self.granted.limit {
            self.granted = now;
        }
        self.granted.limit.max(self.excused).saturating_sub(self.progressed.elapsed())
    }

    /// Moves the deadline by what the hosts show.
    fn weigh(&mut self, effort: Effort) -> Option<Reason> {
        let (quiet, limit) = (self.progressed.elapsed(), self.granted.limit);
        // What happened just after the last progress adds seconds, and is not worth telling.
        let news = effort.advance.as_ref().filter(|advance| advance.ago < quiet / 2);
        let news = news.map(|advance| Reason { is_starved: false, text: advance.what.clone() });
        if let Some(advance) = effort.advance.as_ref().filter(|advance| advance.ago < quiet) {
            self.restart(self.progressed + (quiet - advance.ago), self.granted);
        }
        let quiet = self.progressed.elapsed();
        let has_time_left = effort.awaited.is_some_and(|process| {
            // Nothing was measured at the last progress, so the first time its present rate stands for all since.
            let at_present_rate = |span: Duration| {
                Duration::try_from_secs_f64(span.as_secs_f64() * process.load.running).unwrap_or_default()
            };
            let before = process.processor_time.saturating_sub(at_present_rate(quiet));
            let used = process.processor_time.saturating_sub(*self.processor_time.get_or_insert(before));
            used.saturating_add(at_present_rate(EXTENSION)) < limit
        });
        let excuse = effort.excuse(has_time_left);
        self.unseen = effort.unseen;
        self.starvation = match &excuse {
            Some(Excuse::Starved(who)) => Some(who.clone()),
            Some(Excuse::Computing) | None => None,
        };
        let Some(excuse) = excuse else { return news };
        self.excused = quiet.saturating_add(EXTENSION).min(limit.saturating_mul(EXCUSED_DEADLINES));
        Some(match excuse {
            Excuse::Starved(text) => Reason { is_starved: true, text },
            Excuse::Computing => Reason { is_starved: false, text: "it is computing".to_owned() },
        })
    }
}

#[cfg(test)]
mod tests {
    use std::future::{pending, ready};
    use std::pin::Pin;
    use std::sync::mpsc;

    use super::*;
    use crate::{Advance, Event, Latency, Load, Lookout, Process, StarvedHost};

    /// Shows what a function gives for the time since it was made.
    struct Scripted<F> {
        start: Instant,
        effort: F,
    }

    impl<F: Fn(Duration) -> Effort + Send + Sync> Lookout for Scripted<F> {
        fn look<'a>(&'a self, _: &'a Subject) -> Pin<Box<dyn Future<Output = Effort> + Send + 'a>> {
            Box::pin(async move {
                sleep(Duration::from_secs(3)).await;
                (self.effort)(self.start.elapsed())
            })
        }
    }

    struct Ended {
        outcome: Result<(), Code>,
        seconds: u64,
        told: Vec<String>,
    }

    /// Waits for something that shows nothing new until it is done, after `seconds`.
    async fn watched(seconds: u64, effort: impl Fn(Duration) -> Effort + Send + Sync + 'static) -> Ended {
        let (pace, start, (sender, told)) = (Pace::default(), Instant::now(), mpsc::channel());
        let _lookout = pace.watch_with(Scripted { start, effort });
        let events = Events::new(move |event| {
            if let Event::Step { text, .. } = event {
                sender.send(text).unwrap();
            }
        });
        let look = || ready(done_after(start, seconds, Progress::Pending("same".into())));
        let outcome = Wait::new("a test", &pace, &events).until(look).await.map_err(|finding| finding.code);
        Ended { outcome, seconds: start.elapsed().as_secs(), told: told.try_iter().collect() }
    }

    fn process(running: f64, waiting: f64, age: Duration) -> Effort {
        let process = Process { load: Load { running, waiting }, processor_time: age.mul_f64(running) };
        Effort { awaited: Some(process), ..Effort::default() }
    }

    fn on_a_starved_host(effort: Effort) -> Effort {
        let host = StarvedHost { name: "b".into(), load: Load { running: 0.9, waiting: 4.0 } };
        Effort { starved: vec![host], ..effort }
    }

    fn logged(ago: Duration) -> Effort {
        Effort { advance: Some(Advance { ago, what: "its log is growing".into() }), ..Effort::default() }
    }

    #[tokio::test(start_paused = true)]
    async fn a_wait_that_ends_in_time_asks_no_host() {
        assert_eq!(watched(38, |_| panic!("a host was asked")).await.outcome, Ok(()));
        let (pace, start) = (Pace::default(), Instant::now());
        let effort = |_: Duration| -> Effort { panic!("a host was asked") };
        let _lookout = pace.watch_with(Scripted { start, effort });
        let look = || ready(done_after(start, 600, Progress::Working("running".into())));
        assert_eq!(wait(&pace).until(look).await, Ok(()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_starved_process_and_a_growing_log_are_waited_for_and_named_once() {
        let starved = watched(300, |age| process(0.05, 0.95, age)).await;
        assert_eq!((starved.outcome, starved.told.len()), (Ok(()), 1));
        assert!(starved.told[0].starts_with("still waiting for a test: it waits for a processor"));
        let beside = watched(300, |age| on_a_starved_host(process(0.01, 0.05, age))).await;
        assert!(
            beside.outcome.is_ok() && beside.told[0].contains("the components on b wait for a processor")
        );
        let logging = watched(900, |_| logged(Duration::from_secs(10))).await;
        assert_eq!(logging.outcome, Ok(()));
        assert_eq!(logging.told, ["still waiting for a test: its log is growing"]);
    }

    #[tokio::test(start_paused = true)]
    async fn spinning_retrying_and_being_frozen_are_stalls_at_the_usual_time() {
        let efforts: [fn(Duration) -> Effort; 5] = [
            |age| process(1.0, 0.01, age),
            |age| process(4.0, 0.5, age),
            |age| process(0.03, 0.02, age),
            |age| on_a_starved_host(process(0.0, 0.0, age)),
            |age| logged(age.saturating_sub(Duration::from_secs(3))),
        ];
        for effort in efforts {
            let Ended { outcome, seconds, told } = watched(3000, effort).await;
            assert_eq!((outcome, told.len()), (Err(Code::Stalled), 0));
            assert!((45..55).contains(&seconds), "{seconds}");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_process_that_gets_its_processor_back_has_time_to_finish() {
        let effort = |age: Duration| match age.checked_sub(Duration::from_secs(200)) {
            Some(since) => process(1.0, 0.0, since + Duration::from_secs(2)),
            None => process(0.01, 1.0, age),
        };
        assert_eq!(watched(220, effort).await.outcome, Ok(()));
        assert_eq!(watched(300, effort).await.outcome, Err(Code::Stalled));
    }

    #[tokio::test(start_paused = true)]
    async fn a_host_that_stays_starved_is_named_after_ten_deadlines() {
        let ended = watched(3000, |_| on_a_starved_host(Effort::default())).await;
        assert_eq!(ended.outcome, Err(Code::StalledOnBusyHost));
        assert!((450..460).contains(&ended.seconds), "{}", ended.seconds);
    }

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
