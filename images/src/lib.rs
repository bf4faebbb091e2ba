//! Which system images a release has, by role, and how images are named. No I/O.

mod platform;
mod reference;
mod system;

pub use platform::Platform;
pub use reference::{BadReference, Reference, engine_name, same_image};
pub use system::{KUBERNETES_VERSION, OWN_PREFIX, Role, SystemImages};
