//! Plays one plan: writes, faults and checks at each tick, and then mends everything.

use std::sync::Arc;
use std::time::Duration;

use keelson_core::{Code, Event, Events};
use keelson_etcd::Connection;
use keelson_format::BUMP;
use keelson_format::changes::Point;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::CLUSTER;
use super::etcd::Host;
use super::faults::{Fault, Plan};
use super::reader::{made_at, restore};
use super::store::Memory;
use super::world::{BUCKET, DIRECTORY, Data, HOSTS, Trouble, World, date, delete, put};
use crate::sidecar::{Shared, work};
use crate::{Destination, Schedule, Sidecar};

const TICK: Duration = Duration::from_millis(250);
const TICKS_BETWEEN_RESTORES: u32 = 12;
const SNAPSHOT_EVERY: Duration = Duration::from_secs(8);
const MOST_LAG_MS: i64 = 5000;
/// The 15 s that a store may be behind unnoticed, and the time that a sidecar takes to measure it.
const NOTICED_WITHIN_MS: i64 = 18_000;
const SETTLES_WITHIN_SECONDS: u32 = 120;

struct Process {
    host: usize,
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

pub struct History {
    world: Arc<World>,
    plan: Plan,
    processes: Vec<Process>,
    /// Hosts, and when each starts its sidecar again.
    restarts: Vec<(usize, i64)>,
    /// Until then, some sidecar could not measure the lag.
    blind_until: i64,
}

impl History {
    pub async fn play(world: Arc<World>, plan: Plan) {
        world.tell(format!("{plan:?}"));
        let mut history = Self { world, plan, processes: Vec::new(), restarts: Vec::new(), blind_until: 0 };
        (0..history.plan.hosts).for_each(|host| history.start(host));
        let last_fault = history.plan.faults.iter().map(|(tick, _)| *tick).max().unwrap();
        let mut tick = 0;
        while history.is_sound() && (tick < last_fault + 2 * TICKS_BETWEEN_RESTORES || history.is_troubled())
        {
            sleep(TICK).await;
            tick += 1;
            history.act(tick);
            history.check_lag();
            if tick.is_multiple_of(TICKS_BETWEEN_RESTORES) {
                history.check_restores().await;
            }
        }
        history.settle().await;
    }

    fn is_sound(&self) -> bool {
        self.world.state().violations.is_empty()
    }

    fn is_troubled(&self) -> bool {
        !self.restarts.is_empty() || self.world.state().troubles.values().any(|ends| *ends > self.world.now())
    }

    fn has(&self, is_it: impl Fn(Fault) -> bool) -> bool {
        self.plan.faults.iter().any(|(_, fault)| is_it(*fault))
    }

    /// Whether etcd has one history and the clocks agree, so that `latest` can mean only one thing.
    fn is_plain(&self) -> bool {
        !self.has(|fault| fault.starts_a_history() || matches!(fault, Fault::SetClock(..)))
    }

    /// Whether every sidecar could see all that was stored before it, so that no clock can pass for a wipe.
    fn has_only_clocks_and_restarts(&self) -> bool {
        !self.has(|fault| !matches!(fault, Fault::SetClock(..) | Fault::Kill(..) | Fault::Stop(..)))
    }

    fn start(&mut self, host: usize) {
        let destination = |index| Destination {
            retention: "last=2".parse().unwrap(),
            ..Destination::new(Arc::new(Memory { world: self.world.clone(), index, host: Some(host) }))
        };
        let sidecar = Sidecar {
            etcd: Connection::default(),
            // Only the first host has a directory, which keeps a history short.
            destinations: if host == 0 {
                vec![destination(DIRECTORY), destination(BUCKET)]
            } else {
                vec![destination(BUCKET)]
            },
            refused: Vec::new(),
            schedule: Schedule::every(SNAPSHOT_EVERY).unwrap(),
            include: Vec::new(),
            cluster_id: Some(CLUSTER.to_owned()),
            record_changes: true,
            listen: Vec::new(),
            own: None,
        };
        let world = self.world.clone();
        let events = Events::new(move |event| match event {
            Event::Step { text, .. } => world.tell(format_args!("host {host}: {text}")),
            Event::Warning(it) => world.tell(format_args!("host {host}: {}: {}", it.code, it.message)),
            Event::Status { .. } | Event::Transfer { .. } => {}
        });
        let surroundings = Host { world: self.world.clone(), index: host }.surroundings();
        let (shared, contenders) = sidecar.prepare(surroundings, events, CancellationToken::new());
        self.processes.push(Process { host, task: spawn_local(work(shared.clone(), contenders)), shared });
    }

    fn act(&mut self, tick: u32) {
        let now = self.world.now();
        let due: Vec<_> = self.restarts.extract_if(.., |(_, at)| *at <= now).collect();
        due.into_iter().for_each(|(host, _)| self.start(host));
        match fastrand::u8(..10) {
            0..3 => self.world.commit(vec![self.world.any_put()]),
            3 => self.put_and_delete(),
            _ => {}
        }
        for (_, fault) in self.plan.faults.clone().into_iter().filter(|(at, _)| *at == tick) {
            let revision = self.world.state().revision();
            self.world.tell(format!("FAULT {fault:?} at revision {revision}"));
            self.inject(fault);
        }
    }

    fn put_and_delete(&self) {
        let doomed = self.world.state().head().data.keys().next().cloned();
        self.world.commit(doomed.iter().map(|key| delete(key)).chain([self.world.any_put()]).collect());
    }

    fn inject(&mut self, fault: Fault) {
        let (world, now) = (self.world.clone(), self.world.now());
        if fault.starts_a_history() {
            self.blind_until = self.blind_until.max(now);
            // No etcd is replaced between one request and the next.
            world.cause(Trouble::NoLeader, 300);
        }
        match fault {
            Fault::Suffer(trouble, millis) => {
                if matches!(trouble, Trouble::Frozen(_) | Trouble::MemberFrozen(_) | Trouble::MemberDown(_)) {
                    self.blind_until = self.blind_until.max(now + millis);
                }
                world.cause(trouble, millis);
            }
            Fault::Kill(host, millis) | Fault::Stop(host, millis) => {
                for process in self.processes.extract_if(.., |process| process.host == host) {
                    match fault {
                        Fault::Kill(..) => process.task.abort(),
                        _ => process.shared.stop.cancel(),
                    }
                }
                self.restarts.push((host, now + millis));
                self.blind_until = self.blind_until.max(now + millis);
            }
            Fault::Double(host) => self.start(host),
            Fault::SetClock(host, error) => world.state().clock_errors[host] = error,
            Fault::LoseObject(store) => {
                let lost = fastrand::choice(world.state().stores[store].keys()).cloned();
                if let Some(name) = lost {
                    world.state().has_lost_object = true;
                    world.state().stores[store].remove(&name);
                    world.tell(format!("lost {name}"));
                }
            }
            Fault::Elect => {
                world.cause(Trouble::NoLeader, 1000);
                // The new leader grants every lease its TTL again, and an election timeout.
                world.state().cluster.leases.values_mut().for_each(|it| it.ends = now + 2000 + it.ttl * 1000);
            }
            Fault::Compact(back) => self.compact(back),
            Fault::CompactUnderWatch => {
                (0..HOSTS).for_each(|host| world.cause(Trouble::WatchLags(host), 500));
                self.put_and_delete();
                self.compact(0);
            }
            Fault::Wipe => world.start_etcd_at(1, Data::new()),
            Fault::WipeAndRepeat => {
                let log = world.state().cluster.log.clone();
                world.start_etcd_at(1, Data::new());
                let mut more = Some(put("other", "history", 0));
                for place in &log[1..] {
                    let mut entries = world.state().commits[*place].revision.entries.clone();
                    entries.extend(more.take());
                    world.commit(entries);
                }
            }
            Fault::RollBack | Fault::Restore => {
                let Some(cluster) = fastrand::choice(world.state().snapshots.values()).cloned() else {
                    return;
                };
                if fault == Fault::Restore {
                    let (data, revision) = {
                        let state = world.state();
                        (state.head_of(&cluster).data.clone(), state.revision())
                    };
                    world.start_etcd_at(revision + BUMP, data);
                    world.state().cluster.id = fastrand::u64(..);
                } else {
                    world.state().cluster = cluster;
                    world.state().generation += 1;
                    world.changed.notify_waiters();
                }
            }
        }
    }

    fn compact(&self, back: i64) {
        let mut state = self.world.state();
        state.cluster.compacted = state.cluster.compacted.max(state.revision() - back);
    }

    /// Invariant 5, and the bound of 5 s.
    fn check_lag(&self) {
        let (world, lag) = (&self.world, self.world.lag(BUCKET));
        if self.plan.is_mild && lag > MOST_LAG_MS {
            world.violate(format!("the bound of 5 s: the bucket is {lag} ms behind"));
        }
        if !self.has(|fault| !fault.is_of_the_bucket()) && world.lag(DIRECTORY) > MOST_LAG_MS {
            world.violate("invariant 5: the bucket holds up the directory".to_owned());
        }
        let complains = |process: &Process| {
            let shared = &process.shared;
            !shared.status().complaints(&shared.settings.schedule, shared.now()).is_empty()
        };
        let has_lost_object = world.state().has_lost_object;
        let unnoticed = lag.min(world.now() - self.blind_until);
        if unnoticed > NOTICED_WITHIN_MS && !has_lost_object && !self.processes.iter().any(complains) {
            world
                .violate(format!("invariant 5: the bucket is {lag} ms behind, and every sidecar is healthy"));
        }
    }

    /// Invariants 1 to 3. A refusal is always allowed here, but not once all is mended.
    async fn check_restores(&self) {
        let (world, store) = (&self.world, if fastrand::u8(..4) == 0 { DIRECTORY } else { BUCKET });
        let reached = world.state().reached(store);
        if let Ok(end) = restore(world, &[store], Point::End).await
            && self.is_plain()
            && end.revision < reached
        {
            world.violate(format!(
                "invariant 2: the end is {}, and store {store} has {reached}",
                end.revision
            ));
        }
        // One store's changes may fill the other's gap, but never with those of another history.
        if world.state().has_lost_object {
            let reached = reached.max(world.state().reached(BUCKET + DIRECTORY - store));
            if let Ok(end) = restore(world, &[BUCKET, DIRECTORY], Point::End).await
                && self.is_plain()
                && end.revision < reached
            {
                world.violate(format!(
                    "invariant 2: the end is {}, and the stores have {reached}",
                    end.revision
                ));
            }
        }
        if fastrand::bool() {
            let wanted = reached - fastrand::i64(0..12);
            if let Ok(found) = restore(world, &[store], Point::Revision(wanted)).await
                && found.revision != wanted
            {
                world.violate(format!("invariant 2: revision {wanted} gave {}", found.revision));
            }
        // A clock that is behind dates writes too early, and nothing in a store can show that.
        } else if !self.has(|fault| matches!(fault, Fault::SetClock(_, ..0) | Fault::WipeAndRepeat)) {
            let time = world.now() - fastrand::i64(0..10_000);
            if let Ok(found) = restore(world, &[store], Point::Time(date(time))).await
                && made_at(world, &found) > Some(time)
            {
                world.violate(format!(
                    "invariant 3: {} gave the later revision {}",
                    date(time),
                    found.revision
                ));
            }
        }
    }

    /// With all mended, the bucket must come to give etcd's last write.
    async fn settle(&self) {
        let world = &self.world;
        world.tell("all is mended");
        world.state().clock_errors = [0; HOSTS];
        world.commit(vec![world.any_put()]);
        let mut outcome = String::new();
        for _ in 0..SETTLES_WITHIN_SECONDS {
            if !self.is_sound() {
                return;
            }
            sleep(Duration::from_secs(1)).await;
            outcome = match restore(world, &[BUCKET], Point::End).await {
                Ok(end) if end.data == world.state().head().data => return,
                Ok(end) => format!("revision {}", end.revision),
                Err(refusal)
                    if refusal.code == Code::LatestAfterWipe && self.has_only_clocks_and_restarts() =>
                {
                    refusal.to_string()
                }
                Err(_) if !self.is_plain() && world.lag(BUCKET) == 0 => return,
                Err(refusal) => refusal.to_string(),
            };
        }
        let revision = world.state().revision();
        world.violate(format!("invariant 2: etcd is at {revision}, and the bucket's end stays {outcome}"));
    }
}
