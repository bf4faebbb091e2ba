//! Elects one of a cluster's sidecars for a duty.
//!
//! The seat is an etcd lease with an ID that all of them work out from the duty's name: only one can be
//! granted it, and it expires with its holder. No key is written, so the etcd's data and revision stay as they are.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use etcd_client::LeaseGrantOptions;
use keelson_etcd::{Cause, Connection, Error, Member};
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

const TTL: Duration = Duration::from_secs(10);
const BEAT: Duration = Duration::from_secs(1);
/// Short enough for two tries within the TTL.
const CALL_TIMEOUT: Duration = Duration::from_secs(4);
/// Long enough for every other sidecar to see the seat free.
const STAND_BACK: Duration = Duration::from_secs(4);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Holder {
    /// Nothing is known yet.
    Undecided,
    Us,
    Another,
    /// Nobody, or etcd cannot say. A snapshot is then uploaded anyway: two are better than none.
    Nobody,
}

pub(crate) struct Seat {
    pub holder: watch::Receiver<Holder>,
    resign: Arc<Notify>,
}

impl Seat {
    /// Contends until `stop`. The task ends once the seat is given back.
    pub fn contend(etcd: &Connection, duty: &str, stop: CancellationToken) -> (Self, JoinHandle<()>) {
        let hash = digest(&SHA256, format!("keelson {duty}").as_bytes());
        let id = hash.as_ref().iter().take(8).fold(0, |id, byte| id << 8 | i64::from(*byte)) & i64::MAX | 1;
        let (announce, holder) = watch::channel(Holder::Undecided);
        let resign = Arc::new(Notify::new());
        let mut contender = Contender { etcd: etcd.clone(), id, member: None, renewed: None };
        let resigning = resign.clone();
        let task = tokio::spawn(async move {
            stop.run_until_cancelled(contender.run(&announce, &resigning)).await;
            let _ = timeout(BEAT, contender.give_back()).await;
        });
        (Self { holder, resign }, task)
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
        self.resign.notify_one();
    }
}

struct Contender {
    etcd: Connection,
    id: i64,
    member: Option<Member>,
    /// When the last request that extended our lease was sent.
    renewed: Option<Instant>,
}

impl Contender {
    async fn run(&mut self, announce: &watch::Sender<Holder>, resign: &Notify) {
        let mut contend_from = Instant::now();
        loop {
            let holder = match self.step(contend_from).await {
                Ok(holder) => holder,
                // A full etcd grants no leases, and needs its backups all the more.
                Err(error) if error.cause == Cause::NoSpace => Holder::Nobody,
                Err(_) => {
                    self.member = None;
                    if self.holds() { Holder::Us } else { Holder::Nobody }
                }
            };
            announce.send_if_modified(|known| std::mem::replace(known, holder) != holder);
            tokio::select! {
                () = sleep(BEAT) => {}
                () = resign.notified() => {
                    self.give_back().await;
                    contend_from = Instant::now() + STAND_BACK;
                }
            }
        }
    }

    /// Past the TTL the ID may be another's, and renewing it would make two holders.
    fn holds(&self) -> bool {
        self.renewed.is_some_and(|renewed| renewed.elapsed() < TTL)
    }

    async fn step(&mut self, contend_from: Instant) -> Result<Holder, Error> {
        let member = match &self.member {
            Some(member) => member.clone(),
            None => {
                self.member.insert(self.etcd.member_with_quorum().await?.0.with_timeout(CALL_TIMEOUT)).clone()
            }
        };
        let (mut client, sent) = (member.client_requiring_leader(), Instant::now());
        if self.holds() {
            match member.call(client.lease_keep_alive(self.id)).await {
                Ok(_) => {
                    self.renewed = Some(sent);
                    return Ok(Holder::Us);
                }
                Err(error) if error.detail.contains("lease not found") => self.renewed = None,
                Err(error) => return Err(error),
            }
        }
        // Asking first spares etcd a write to disk for each grant that would be refused.
        if member.call(client.lease_time_to_live(self.id, None)).await?.ttl() >= 0 {
            return Ok(Holder::Another);
        }
        if sent < contend_from {
            return Ok(Holder::Nobody);
        }
        let options = LeaseGrantOptions::new().with_id(self.id);
        match member.call(client.lease_grant(TTL.as_secs() as i64, Some(options))).await {
            Ok(_) => {
                self.renewed = Some(sent);
                Ok(Holder::Us)
            }
            Err(error) if error.detail.contains("lease already exists") => Ok(Holder::Another),
            Err(error) => Err(error),
        }
    }

    async fn give_back(&mut self) {
        if let Some(member) = self.member.as_ref().filter(|_| self.holds()) {
            // If this fails, the lease expires.
            let _ = member.call(member.client().lease_revoke(self.id)).await;
        }
        self.renewed = None;
    }
}
