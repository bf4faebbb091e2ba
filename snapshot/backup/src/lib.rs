//! Snapshots of etcd: archives, stores, retention, the schedule, the change log and restores.

mod keys;

pub use keys::{Authenticity, Keyring, Mac, MacKey, Recipients, RecoveryKey};
