//! How far each store is behind etcd. It asks etcd itself, so it also sees a recorder that is stuck.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use keelson_etcd::Error;
use tokio::time::{Instant, sleep, timeout};

use super::Shared;
use super::seat::Holder;
use crate::surroundings::{Etcd, Member};

const EVERY: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(3);
/// A sidecar that holds the seat for this long is storing changes: one that cannot gives it up sooner.
const VOUCHES_AFTER: Duration = Duration::from_secs(5);
const MOST_SIGHTINGS: usize = 3600;

struct Sighting {
    revision: i64,
    at: Instant,
}

/// The revisions that etcd was seen at and a store lacks, oldest first.
#[derive(Default)]
struct Lacking(VecDeque<Sighting>);

impl Lacking {
    fn see(&mut self, revision: i64, at: Instant) {
        // After a wipe, the store can never reach the revisions that were seen before.
        let higher = self.0.iter_mut().rev().take_while(|seen| seen.revision > revision);
        higher.for_each(|seen| seen.revision = revision);
        if self.0.len() < MOST_SIGHTINGS && self.0.back().is_none_or(|seen| seen.revision < revision) {
            self.0.push_back(Sighting { revision, at });
        }
    }

    /// A change can be one interval older than its sighting, and that is counted.
    fn lag(&mut self, stored: Option<i64>, now: Instant) -> Duration {
        self.0.retain(|seen| Some(seen.revision) > stored);
        self.0.front().map_or(Duration::ZERO, |oldest| now - oldest.at + EVERY)
    }
}

pub(super) async fn run(shared: Arc<Shared>) {
    let mut lacking: Vec<Lacking> = shared.seats.iter().map(|_| Lacking::default()).collect();
    let mut standby_since: Vec<Option<Instant>> = vec![None; lacking.len()];
    // A recorder that waits for its store does not notice that etcd has gone back below what it stored.
    let mut of_former_history: Vec<Option<i64>> = vec![None; lacking.len()];
    let mut member = None;
    loop {
        let stored: Vec<_> = shared.status().stores.iter().map(|store| store.log.stored).collect();
        // The recorders report an etcd that does not answer.
        let answer = timeout(PATIENCE, ask(shared.surroundings.etcd.as_ref(), &mut member)).await;
        let (revision, now) = (answer.ok().and_then(Result::ok), Instant::now());
        for (index, lacking) in lacking.iter_mut().enumerate() {
            let is_standby =
                shared.seats[index].as_ref().is_some_and(|seat| seat.holder() == Holder::Another);
            standby_since[index] = is_standby.then(|| standby_since[index].unwrap_or(now));
            // While a store is down its seat goes round, and the lag must not start over each time.
            if standby_since[index].is_some_and(|since| now - since >= VOUCHES_AFTER) {
                lacking.0.retain(|seen| now - seen.at < VOUCHES_AFTER);
            }
            if let Some(revision) = revision {
                lacking.see(revision, now);
                if stored[index] > Some(revision) {
                    of_former_history[index] = stored[index];
                }
            }
            shared.change_store(index, |store| {
                let former = &mut of_former_history[index];
                former.take_if(|former| Some(*former) != store.log.stored);
                let stored = store.log.stored.filter(|_| former.is_none());
                store.lag = (!is_standby).then(|| lacking.lag(stored, now));
            });
        }
        sleep(EVERY).await;
    }
}

/// Keeps the member only if it answers.
async fn ask(etcd: &dyn Etcd, kept: &mut Option<Arc<dyn Member>>) -> Result<i64, Error> {
    let member = match kept.take() {
        Some(member) => member,
        None => etcd.connect().await?,
    };
    let revision = member.revision().await?;
    *kept = Some(member);
    Ok(revision)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_is_the_age_of_the_oldest_change_that_the_store_lacks() {
        let (mut lacking, start) = (Lacking::default(), Instant::now());
        let at = |second| start + Duration::from_secs(second);
        for (second, revision) in [(0, 10), (5, 20), (6, 20)] {
            lacking.see(revision, at(second));
        }
        assert_eq!(lacking.lag(None, at(30)).as_secs(), 31);
        assert_eq!(lacking.lag(Some(10), at(30)).as_secs(), 26);
        lacking.see(1, at(31));
        assert_eq!(lacking.lag(Some(1), at(32)), Duration::ZERO);
    }
}
