//! One host's Docker engine, over the local socket or SSH, and the probe that looks at the host through it.

mod attached;
mod dialer;
mod engine;
mod host;
pub mod open_files;
mod probe;
mod ssh;
mod transport;

pub use attached::{Attached, SHORT_LIVED_LABEL};
pub use dialer::Dialer;
pub use engine::{Engine, with_negotiated_api};
pub use host::Host;
pub use probe::protocol::{Disk, Entry, Facts, FsyncLatency, Interface, Lock, Route};
pub use probe::{Forward, Inlet, Probe, protocol, selinux};
pub use ssh::{Environment, SshConfig};

/// No lock here guards an invariant that a panic could break.
fn locked<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
