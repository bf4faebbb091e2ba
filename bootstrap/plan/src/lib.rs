//! From what is wanted and what was seen to steps, with each component's container as data.
//! No I/O and no clock.

pub mod access;
mod component;
mod components;
mod container;
mod drift;
pub mod goals;
pub mod labels;
pub mod quorum;
pub mod restores;
mod seen;
pub mod state;
mod steps;
mod traits;
mod tuning;
pub mod version;
mod wanted;

pub use component::{Component, ETCD_LOG};
pub use components::{bound_paths, snapshot_directory, snapshot_recipients};
pub use container::{AGENT_FILE, Container, DockerSettings, ENCRYPTION_FILE, FILES_MOUNT, flag};
pub use drift::drift;
pub use seen::{ApiSeen, ContainerSeen, EtcdMember, EtcdSeen, HostSeen, Seen};
pub use state::State;
pub use steps::{AdoptionStep, MaintenanceStep, Plan, Step, SwapStep, Task, plan};
pub use traits::{CgroupDriver, DockerRegistries, HostTraits, Resolver};
pub use tuning::Tuning;
pub use wanted::{VersionChange, Wanted, WantedNode, dns_image, ingress_image, peer_url};
