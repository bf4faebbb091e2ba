//! Elects one of a cluster's sidecars for a duty.
//!
//! The seat is an etcd lease with an ID that all of them work out from the duty's name, so only one can be granted
//! it. No key is written, so the etcd's data and revision stay as they are.
//!
//! Nobody waits for it to expire, which takes too long and starts over with each new leader. What is left of its TTL
//! shows when it was last renewed, and one that is not renewed is revoked and taken. The TTL itself is drawn at
//! random, and tells a holder whether the lease is still its own.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use futures::FutureExt;
use futures::future::BoxFuture;
use keelson_etcd::{Cause, Error};
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::surroundings::{Etcd, Lease, Member, lease_id, within};

const TTLS: Range<i64> = 20..1020;
const BEAT: Duration = Duration::from_millis(500);
const CALL_TIMEOUT: Duration = Duration::from_secs(1);
/// For what etcd writes to disk.
const WRITE_TIMEOUT: Duration = Duration::from_secs(4);
/// How long the last answer stands while etcd gives none, as during an election.
const MEMORY: Duration = Duration::from_secs(3);
/// Long enough for every other sidecar to see the seat free.
const STAND_BACK: Duration = Duration::from_secs(4);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    /// Nothing is known yet.
    Undecided,
    Us,
    Another,
    /// Nobody, or etcd cannot say. The duty is then done anyway: twice is better than not at all.
    Nobody,
}

/// When a holder that has gone silent loses the seat.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Handover {
    /// After two seconds, for a duty that two can do at once without harm.
    Quick,
    /// After ten.
    Patient,
}

pub(crate) struct Seat {
    pub holder: watch::Receiver<Holder>,
    wishes: Arc<Wishes>,
}

#[derive(Default)]
struct Wishes {
    resign: AtomicBool,
    is_unfit: AtomicBool,
    changed: Notify,
}

impl Seat {
    /// The future contends until `stop`, and ends once the seat is given back.
    pub fn contend(
        etcd: Arc<dyn Etcd>,
        duty: &str,
        handover: Handover,
        stop: CancellationToken,
    ) -> (Self, BoxFuture<'static, ()>) {
        let id = lease_id(digest(&SHA256, format!("keelson {duty}").as_bytes()).as_ref());
        let (announce, holder) = watch::channel(Holder::Undecided);
        let seat = Self { holder, wishes: Arc::default() };
        let wishes = seat.wishes.clone();
        let mut contender =
            Contender { etcd, id, handover, member: None, own_ttl: None, was_extended: false };
        let task = async move {
            stop.run_until_cancelled(contender.run(&announce, &wishes)).await;
            if contender.own_ttl.is_some() {
                // If this fails, another takes the seat a little later.
                let _ = timeout(CALL_TIMEOUT, contender.step(false)).await;
            }
        };
        (seat, task.boxed())
    }

    pub fn holder(&self) -> Holder {
        *self.holder.borrow()
    }

    pub async fn decided(&self) -> Holder {
        let mut holder = self.holder.clone();
        holder.wait_for(|holder| *holder != Holder::Undecided).await.map_or(Holder::Nobody, |holder| *holder)
    }

    /// Lets another try, after this one failed at the duty.
    pub fn resign(&self) {
        self.wishes.resign.store(true, Ordering::Relaxed);
        self.wishes.changed.notify_one();
    }

    /// One that is unfit leaves the seat to others. If all are, all go on trying, and the first to succeed takes it.
    pub fn set_fit(&self, is_fit: bool) {
        if self.wishes.is_unfit.swap(!is_fit, Ordering::Relaxed) == is_fit {
            self.wishes.changed.notify_one();
        }
    }
}

struct Contender {
    etcd: Arc<dyn Etcd>,
    id: i64,
    handover: Handover,
    member: Option<Arc<dyn Member>>,
    /// That of the last grant that was asked for.
    own_ttl: Option<i64>,
    /// At the last look, more was left of the lease than it was granted.
    was_extended: bool,
}

impl Contender {
    async fn run(&mut self, announce: &watch::Sender<Holder>, wishes: &Wishes) {
        let (mut contend_from, mut answered) = (Instant::now(), None::<Instant>);
        loop {
            if wishes.resign.swap(false, Ordering::Relaxed) {
                contend_from = Instant::now() + STAND_BACK;
            }
            let wants = contend_from <= Instant::now() && !wishes.is_unfit.load(Ordering::Relaxed);
            let holder = match self.step(wants).await {
                Ok(holder) => {
                    answered = Some(Instant::now());
                    holder
                }
                // A full etcd grants no leases, and needs its backups all the more.
                Err(error) if error.cause == Cause::NoSpace => Holder::Nobody,
                Err(_) => {
                    self.member = None;
                    if answered.is_some_and(|at| at.elapsed() < MEMORY) {
                        *announce.borrow()
                    } else {
                        Holder::Nobody
                    }
                }
            };
            announce.send_if_modified(|known| std::mem::replace(known, holder) != holder);
            tokio::select! {
                biased;
                () = wishes.changed.notified() => {}
                () = sleep(BEAT) => {}
            }
        }
    }

    async fn step(&mut self, wants: bool) -> Result<Holder, Error> {
        let member = match self.member.clone() {
            Some(member) => member,
            None => self.etcd.connect().await?,
        };
        self.member = Some(member.clone());
        let member = member.as_ref();
        // Asking first spares etcd a write to disk for each grant that would be refused.
        let lease = within(member, CALL_TIMEOUT, member.lease(self.id)).await?;
        let found_ttl = lease.map(|lease| lease.granted);
        if found_ttl.is_some() && found_ttl == self.own_ttl {
            if wants {
                within(member, CALL_TIMEOUT, member.renew(self.id)).await?;
                return Ok(Holder::Us);
            }
            within(member, WRITE_TIMEOUT, member.revoke(self.id)).await?;
            self.own_ttl = None;
            return Ok(Holder::Nobody);
        }
        self.own_ttl = None;
        if lease.is_some_and(|lease| !self.is_abandoned(lease)) {
            return Ok(Holder::Another);
        } else if !wants {
            return Ok(Holder::Nobody);
        }
        if lease.is_some() {
            within(member, WRITE_TIMEOUT, member.revoke(self.id)).await?;
        }
        let drawn = fastrand::i64(TTLS);
        let ttl = drawn + i64::from(Some(drawn) == found_ttl);
        // A grant can land though its answer is lost.
        self.own_ttl = Some(ttl);
        if within(member, WRITE_TIMEOUT, member.grant(self.id, ttl)).await? {
            return Ok(Holder::Us);
        }
        self.own_ttl = None;
        Ok(Holder::Another)
    }

    /// etcd rounds down, so one second is gone as soon as a lease is renewed.
    fn is_abandoned(&mut self, lease: Lease) -> bool {
        let silent_seconds = lease.granted - 1 - lease.remaining;
        // A new leader extends every lease past its TTL, and the next renewal undoes that.
        let was_extended = std::mem::replace(&mut self.was_extended, silent_seconds < 0);
        match self.handover {
            Handover::Quick => silent_seconds >= 2 || (was_extended && self.was_extended),
            Handover::Patient => silent_seconds >= 10,
        }
    }
}
