//! Runs the change log's recorder for each store, while this sidecar is the one that writes to it.

use std::sync::Arc;
use std::time::Duration;

use keelson_core::Finding;
use tokio::time::Instant;

use super::Shared;
use super::seat::Holder;
use crate::changes::{Recorder, Report};

const FIRST_GAP: Duration = Duration::from_secs(2);
const LONGEST_GAP: Duration = Duration::from_secs(600);

/// One store's change log.
#[derive(Debug, Clone, Default)]
pub(crate) struct Log {
    /// Set while this sidecar records it.
    pub stored: Option<i64>,
    /// The highest revision that was stored since the last snapshot. It outlasts the watch, and so a wipe.
    pub(super) furthest: Option<i64>,
    /// What keeps it from going on.
    pub failing: Option<Halt>,
    pub(super) wants_snapshot: bool,
    /// When a snapshot was last taken for it, and how long the next has to wait.
    granted: Option<(Instant, Duration)>,
}

/// Why changes do not reach a store.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Halt {
    NeedsSnapshot(&'static str),
    Failed(Finding),
}

impl Log {
    /// A log that breaks again and again must not push every older snapshot out of retention.
    pub(super) fn take_wish(&mut self, now: Instant) -> bool {
        let since = self.granted.map(|(at, gap)| (now - at, gap));
        if !self.wants_snapshot || since.is_some_and(|(waited, gap)| waited < gap) {
            return false;
        }
        let again = since.filter(|(waited, _)| *waited < LONGEST_GAP * 2);
        self.granted = Some((now, again.map_or(FIRST_GAP, |(_, gap)| (gap * 2).min(LONGEST_GAP))));
        std::mem::take(&mut self.wants_snapshot)
    }
}

pub(super) async fn run(shared: Arc<Shared>, index: usize) {
    let mut holder = shared.seats[index].as_ref().map(|seat| seat.holder.clone());
    while !shared.stop.is_cancelled() {
        if let Some(holder) = &mut holder {
            let ours =
                async { holder.wait_for(|it| matches!(it, Holder::Us | Holder::Nobody)).await.is_ok() };
            if shared.stop.run_until_cancelled(ours).await != Some(true) {
                return;
            }
        }
        let turn = shared.stop.child_token();
        let unseated = async {
            if let Some(holder) = &mut holder
                && holder.wait_for(|it| *it == Holder::Another).await.is_ok()
            {
                turn.cancel();
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = Box::pin(recorder(&shared, index).run(turn.clone())) => {}
            () = unseated => {}
        }
        shared.change_store(index, |store| store.log = Log::default());
    }
}

fn recorder(shared: &Arc<Shared>, index: usize) -> Recorder {
    let (settings, reporting) = (&shared.settings, shared.clone());
    Recorder::new(
        shared.surroundings.clone(),
        &settings.destinations[index],
        settings.cluster_id.clone(),
        settings.own.as_ref().map(|own| own.mac_key.clone()),
        shared.saved[index].subscribe(),
        Arc::new(move |report| note(&reporting, index, report)),
    )
}

/// Each trouble is told once, when it starts.
fn note(shared: &Shared, index: usize, report: Report) {
    if let Some(seat) = &shared.seats[index] {
        match report {
            Report::Stalled | Report::Failed(_) => seat.set_fit(false),
            Report::Stored(_) | Report::NeedsSnapshot(_) => seat.set_fit(true),
            Report::Beginning | Report::Untidy(_) => {}
        }
    }
    shared.change_store(index, |store| match report {
        Report::Beginning => store.log.stored = None,
        Report::Stored(revision) => {
            if store.log.failing.take().is_some() || store.log.stored.is_none() {
                shared
                    .events
                    .step(format!("recording changes to {} from revision {revision}", store.location));
            }
            (store.log.stored, store.log.wants_snapshot) = (Some(revision), false);
            store.log.furthest = store.log.furthest.max(Some(revision));
        }
        Report::NeedsSnapshot(why) => {
            if store.log.failing.replace(Halt::NeedsSnapshot(why)) != Some(Halt::NeedsSnapshot(why)) {
                shared.events.step(format!("{} needs a snapshot: {why}", store.location));
            }
            store.log.wants_snapshot = true;
        }
        // If it lasts, it shows as lag.
        Report::Stalled => {}
        Report::Failed(finding) => {
            let known = store.log.failing.replace(Halt::Failed(finding.clone()));
            if !matches!(known, Some(Halt::Failed(known)) if known.code == finding.code) {
                shared.events.warn(finding);
            }
        }
        Report::Untidy(finding) => shared.events.warn(finding.into_warning()),
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_that_always_breaks_gets_ever_fewer_snapshots() {
        let (mut log, start) = (Log::default(), Instant::now());
        let mut wish = |second: &u64| {
            log.wants_snapshot = true;
            log.take_wish(start + Duration::from_secs(*second))
        };
        assert_eq!((0..70).filter(&mut wish).collect::<Vec<_>>(), [0, 2, 6, 14, 30, 62]);
        assert_eq!([5000, 5001, 5002].iter().filter(|second| wish(second)).count(), 2);
    }
}
