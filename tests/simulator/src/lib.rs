//! Hosts, Docker, etcd and the API as a model, on tokio's paused time and one seed.
//!
//! The engine that ships runs on it through [`Simulated`]. After each of its calls the model checks the invariants,
//! and [`contract`] keeps the model true to real hosts.

mod clients;
pub mod contract;
pub mod crowd;
mod model;

pub use clients::{Simulated, Simulation, Source, Strike, Timed, Traffic};
pub use model::{Fault, HOSTS, HostId, Invariant, Violation, World};
