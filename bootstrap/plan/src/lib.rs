//! From what is wanted and what was seen to steps, with each component's container as data.
//! No I/O and no clock.

pub mod access;
mod component;
mod components;
pub mod labels;
pub mod quorum;
mod seen;
pub mod state;
mod steps;
mod traits;
mod tuning;
pub mod version;
mod wanted;

pub use component::{Component, Container, ENCRYPTION_FILE, ETCD_LOG, FILES_MOUNT};
pub use components::{bound_paths, snapshot_directory, snapshot_recipients};
pub use seen::{ApiSeen, ContainerSeen, EtcdMember, EtcdSeen, HostSeen, Seen};
pub use state::State;
pub use steps::{Plan, Step, Task, plan};
pub use traits::{CgroupDriver, DockerRegistries, HostTraits, Resolver};
pub use tuning::Tuning;
pub use wanted::{VersionChange, Wanted, WantedNode, peer_url};
