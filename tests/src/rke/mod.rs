//! Stand-ins for an RKE1 cluster, which cannot be had itself.
//!
//! They are real etcd and Kubernetes with RKE's keys, flags, objects and formats, and use none of keelson's code.

mod bare;
mod client;
mod keys;
mod running;

pub use self::bare::{Rke, Vintage};
pub use self::client::{Client, Seen};
pub use self::running::{Layout, RunningRke};
