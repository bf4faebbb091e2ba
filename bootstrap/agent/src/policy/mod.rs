//! NetworkPolicy. The pure part is public for the benchmarks only, and is no promise.

mod enforcer;
mod gates;
mod model;
mod rules;
mod spans;
mod table;
#[cfg(test)]
mod tests;
mod ties;

pub(crate) use enforcer::{Enforcer, Status};
pub(crate) use gates::PASS;
pub use model::{Namespace, Pod, Policy};
pub use rules::{Local, Objects, table};
pub use table::Table;
pub(crate) use table::{JUDGED, NAME as TABLE};
pub(crate) use ties::NAME as TIES;
