//! What a save and the sidecar reach besides the stores: etcd, its snapshots, and the clock.
//!
//! The simulator stands in for each. Spans are measured by tokio's clock, and names are drawn from `fastrand`'s
//! generator of the thread, so it controls those too.

mod live;

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use jiff::Timestamp;
use keelson_core::units;
use keelson_etcd::{Cause, Connection, Error, Status};
use keelson_format::changes::Entry;

use crate::save::Capture;

pub(crate) type Answer<'a, T> = BoxFuture<'a, Result<T, Error>>;
/// It ends in an error if etcd compacts what it has yet to send.
pub(crate) type Watch = BoxStream<'static, Result<Message, Error>>;

#[derive(Clone)]
pub(crate) struct Surroundings {
    pub etcd: Arc<dyn Etcd>,
    pub capture: Arc<dyn Capture>,
    pub clock: Arc<dyn Clock>,
}

impl Surroundings {
    pub fn real(etcd: &Connection) -> Self {
        Self { etcd: Arc::new(etcd.clone()), capture: Arc::new(etcd.clone()), clock: Arc::new(SystemClock) }
    }
}

/// The date, which may jump either way.
pub(crate) trait Clock: Send + Sync {
    fn now(&self) -> Timestamp;
}

pub(crate) struct SystemClock;

impl Clock for SystemClock {
    #[allow(clippy::disallowed_methods, reason = "this is the real clock")]
    fn now(&self) -> Timestamp {
        Timestamp::now()
    }
}

pub(crate) trait Etcd: Send + Sync {
    /// A member that has quorum.
    fn connect(&self) -> Answer<'_, Arc<dyn Member>>;
}

pub(crate) trait Member: Send + Sync {
    fn endpoint(&self) -> &str;

    fn status(&self) -> Answer<'_, Status>;

    /// The cluster's, by a linearizable read.
    fn revision(&self) -> Answer<'_, i64>;

    /// Whether this member has compacted at a later revision.
    fn has_compacted(&self, revision: i64) -> Answer<'_, bool>;

    /// Every key's changes, starting with those of `from`.
    fn watch(&self, from: i64) -> Answer<'_, Watch>;

    /// `None` if there is no such lease.
    fn lease(&self, id: i64) -> Answer<'_, Option<Lease>>;

    /// False if the ID is taken.
    fn grant(&self, id: i64, ttl: i64) -> Answer<'_, bool>;

    fn renew(&self, id: i64) -> Answer<'_, ()>;

    /// A lease that is not there counts as revoked.
    fn revoke(&self, id: i64) -> Answer<'_, ()>;
}

/// In whole seconds, rounded down.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Lease {
    pub granted: i64,
    pub remaining: i64,
}

pub(crate) struct Message {
    pub changes: Vec<Change>,
    /// Its last revision may go on in the next message.
    pub is_fragment: bool,
}

pub(crate) struct Change {
    pub revision: i64,
    pub entry: Entry,
}

/// Gives a call to `member` a shorter deadline than its own.
pub(crate) async fn within<T>(member: &dyn Member, limit: Duration, call: Answer<'_, T>) -> Result<T, Error> {
    match tokio::time::timeout(limit, call).await {
        Ok(answer) => answer,
        Err(_) => {
            let why = format!("no answer within {}", units::duration(limit));
            Err(Error::new(member.endpoint(), Cause::Silent, why))
        }
    }
}

/// A positive lease ID, from the start of a hash.
pub(crate) fn lease_id(hash: &[u8]) -> i64 {
    hash.iter().take(8).fold(0, |id, byte| id << 8 | i64::from(*byte)) & i64::MAX | 1
}
