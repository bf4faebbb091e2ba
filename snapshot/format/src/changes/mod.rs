//! The change log's segments, the windows that they make, and the routes through those to a point.

mod proof;
mod revision;
mod route;
mod segment;
mod time;
mod window;

pub use self::proof::Proof;
pub use self::revision::{Entry, Revision, encode_lease, revision_key};
pub(crate) use self::route::routes;
pub use self::route::{Point, Route};
pub use self::segment::{LARGEST_SEGMENT, Name, Segment};
pub use self::window::{Gap, Sighting, Timeline, Window};

/// Where a store keeps segments.
pub const FOLDER: &str = "changes";
