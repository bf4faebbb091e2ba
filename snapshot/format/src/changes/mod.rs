//! The change log's segments, the windows that they make, and the routes through those to a point.

mod precedence;
mod proof;
mod reading;
mod revision;
mod route;
mod routing;
#[cfg(test)]
mod samples;
mod segment;
mod time;
mod timeline;
mod window;

pub use self::precedence::{Place, Precedence, Predecessor, Stored};
pub use self::proof::Proof;
pub use self::revision::{Entry, Revision, encode_lease, revision_key};
pub use self::route::{Point, Route};
pub(crate) use self::routing::routes;
pub use self::segment::{LARGEST_SEGMENT, Name, Segment};
pub use self::timeline::{Gap, Timeline};
pub use self::window::{Sighting, Window};

/// Where a store keeps segments.
pub const FOLDER: &str = "changes";
