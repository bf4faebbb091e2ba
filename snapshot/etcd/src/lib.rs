//! A live etcd: health, latency, members and upkeep.

mod calls;
mod connection;
mod error;
mod histogram;
mod member;
mod membership;
mod meter;
mod survey;
mod upkeep;

pub use calls::Calls;
pub use connection::{Connection, Tls, User};
pub use error::{Cause, Error};
pub use histogram::wal_fsyncs;
pub use member::{Alarm, AlarmKind, Chunk, Hash, Member, SnapshotStream, Status};
pub use membership::Peer;
pub use meter::{Meter, Reading, Timing};
pub use survey::{MemberReport, Survey, survey, survey_members};
pub use upkeep::{Defragmented, Threshold, clear_quota, defragment};
