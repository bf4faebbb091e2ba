//! The sidecar: snapshots on a schedule, beside any etcd. It outlasts every fault of etcd and the stores.

mod debts;
mod lag;
mod own;
mod recording;
mod rehearsal;
mod rounds;
mod schedule;
mod seat;
mod serve;
#[cfg(test)]
pub(crate) mod simulator;
mod status;
mod upkeep;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures::future::BoxFuture;
use jiff::Timestamp;
use keelson_core::{Code, Events, Finding};
use keelson_etcd::Connection;
use keelson_format::{Summary, read_included};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

pub use self::own::OwnCluster;
use self::rounds::Rounds;
pub use self::schedule::Schedule;
use self::seat::{Handover, Holder, Seat};
pub use self::status::MOST_LAG;
use self::status::{Status, StoreStatus};
use crate::Destination;
use crate::surroundings::Surroundings;

/// For tidying up after a signal. Docker kills after ten seconds.
const SHUTDOWN: Duration = Duration::from_secs(5);

/// A store that was asked for, and may not be written to.
#[derive(Debug, Clone)]
pub struct RefusedStore {
    pub location: String,
    pub why: Finding,
}

#[derive(Clone)]
pub struct Sidecar {
    pub etcd: Connection,
    pub destinations: Vec<Destination>,
    /// They keep it unhealthy, while it goes on with the others.
    pub refused: Vec<RefusedStore>,
    pub schedule: Schedule,
    /// Read anew for each snapshot.
    pub include: Vec<PathBuf>,
    /// `None` is etcd's own cluster ID.
    pub cluster_id: Option<String>,
    pub record_changes: bool,
    /// For `/healthz` and `/metrics`. An address that is taken draws a warning: backups matter more.
    pub listen: Vec<SocketAddr>,
    /// Only [`Sidecar::from_settings`] sets it.
    pub own: Option<OwnCluster>,
}

/// What the sidecar's tasks share.
pub(crate) struct Shared {
    pub settings: Sidecar,
    pub surroundings: Surroundings,
    pub events: Events,
    pub stop: CancellationToken,
    /// One for each destination. A store that is not shared has no seat, and is always written to.
    seats: Vec<Option<Seat>>,
    /// For each destination, the last good snapshot that this sidecar took for it.
    pub saved: Vec<watch::Sender<Option<Summary>>>,
    status: Mutex<Status>,
}

impl Shared {
    fn now(&self) -> Timestamp {
        self.surroundings.clock.now()
    }

    fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change_store(&self, index: usize, change: impl FnOnce(&mut StoreStatus)) {
        change(&mut self.status().stores[index]);
    }

    /// Another sidecar may have a better route to the store, so the seat is offered.
    fn failed(&self, index: usize, finding: Finding) {
        self.change_store(index, |store| {
            store.failures += 1;
            store.failing = Some(finding.clone());
        });
        self.events.warn(finding);
        self.seats[index].iter().filter(|seat| seat.holder() == Holder::Us).for_each(Seat::resign);
    }

    fn state_changed(&self) -> Option<Timestamp> {
        self.settings.own.as_ref()?.state_changed()
    }
}

impl Sidecar {
    /// Runs until `stop`.
    pub async fn run(self, events: Events, stop: CancellationToken) {
        let surroundings = Surroundings::real(&self.etcd);
        let (shared, contenders) = self.prepare(surroundings, events, stop);
        work(shared, contenders).await;
    }

    /// Also gives the tasks that contend for its seats.
    fn prepare(
        self,
        surroundings: Surroundings,
        events: Events,
        stop: CancellationToken,
    ) -> (Arc<Shared>, Vec<BoxFuture<'static, ()>>) {
        let places: Vec<_> = self.destinations.iter().map(|to| to.store.location()).collect();
        events.step(format!("snapshots {} to {}", self.schedule, places.join(", ")));
        let mut contenders = Vec::new();
        let seats = self.destinations.iter().map(|to| {
            let duty = to.store.is_shared().then(|| format!("uploads to {}", to.store.location()))?;
            let (seat, contender) =
                Seat::contend(surroundings.etcd.clone(), &duty, Handover::Quick, stop.clone());
            contenders.push(contender);
            Some(seat)
        });
        let seats = seats.collect();
        let stores = places.into_iter().map(|location| StoreStatus { location, ..StoreStatus::default() });
        // These come last, so that a destination and its status have the same index.
        let refused = self.refused.iter().cloned().map(|RefusedStore { location, why }| StoreStatus {
            location,
            refusal: Some(why),
            ..StoreStatus::default()
        });
        // After a restart, the next snapshot may be an hour away.
        let flaws = read_included(&self.include, &Events::discard())
            .map_or_else(|finding| vec![finding], |included| included.missing);
        let troubles = self.refused.iter().map(|store| &store.why).chain(&flaws);
        troubles.for_each(|finding| events.warn(finding.clone()));
        let shared = Arc::new(Shared {
            seats,
            status: Mutex::new(Status {
                started: surroundings.clock.now(),
                stores: stores.chain(refused).collect(),
                flaws,
                ..Status::default()
            }),
            saved: self.destinations.iter().map(|_| watch::Sender::new(None)).collect(),
            settings: self,
            surroundings,
            events,
            stop,
        });
        (shared, contenders)
    }
}

/// Dropping it ends every task that it has started.
async fn work(shared: Arc<Shared>, contenders: Vec<BoxFuture<'static, ()>>) {
    let mut tasks = JoinSet::new();
    for contender in contenders {
        tasks.spawn(contender);
    }
    // These have nothing to tidy up, and are dropped at the end.
    let mut background = JoinSet::new();
    for address in &shared.settings.listen {
        match TcpListener::bind(address).await {
            Ok(listener) => drop(background.spawn(serve::serve(listener, shared.clone()))),
            Err(error) => shared.events.warn(
                Finding::warning(Code::MetricsPortTaken, format!("no metrics: cannot listen on {address}"))
                    .caused_by(&error)
                    .remedy("Free the port, or choose another with --listen. Snapshots go on."),
            ),
        }
    }
    if shared.settings.own.is_some() {
        background.spawn(rehearsal::run(shared.clone()));
        background.spawn(upkeep::run(shared.settings.etcd.clone(), shared.events.clone()));
    }

    let duties = async {
        if let Some(cluster_id) = shared.stop.run_until_cancelled(meet_etcd(&shared)).await {
            if shared.settings.record_changes {
                background.spawn(lag::run(shared.clone()));
                for index in 0..shared.seats.len() {
                    tasks.spawn(recording::run(shared.clone(), index));
                }
            }
            Rounds::new(shared.clone(), cluster_id).run().await;
        }
        while tasks.join_next().await.is_some() {}
    };
    tokio::select! {
        biased;
        () = Box::pin(duties) => {}
        () = async { shared.stop.cancelled().await; sleep(SHUTDOWN).await } => {}
    }
    background.shutdown().await;
    shared.events.step("stopped");
}

/// Waits for as long as it takes, and gives the cluster's id.
async fn meet_etcd(shared: &Shared) -> String {
    let mut reported = None;
    loop {
        let status = async { shared.surroundings.etcd.connect().await?.status().await }.await;
        let finding = status.as_ref().err().cloned().map(Finding::from);
        shared.status().stores.iter_mut().for_each(|store| store.failing.clone_from(&finding));
        match status {
            Ok(status) => {
                return shared
                    .settings
                    .cluster_id
                    .clone()
                    .unwrap_or_else(|| format!("{:x}", status.cluster_id));
            }
            Err(error) if reported.replace(error.cause) != Some(error.cause) => {
                shared.events.warn(error.into())
            }
            Err(_) => {}
        }
        sleep(Duration::from_secs(1)).await;
    }
}
