//! Which system images a release has, by role and version, and how images are named. No I/O.

mod choice;
mod platform;
mod reference;
mod system;
mod version;

pub use choice::Publisher;
pub use platform::Platform;
pub use reference::{BadReference, Reference, engine_name, same_image};
pub use system::{KUBERNETES_VERSION, OWN_PREFIX, Role, SystemImages};
pub use version::{BadVersion, KubernetesVersion, VersionRequirement};
