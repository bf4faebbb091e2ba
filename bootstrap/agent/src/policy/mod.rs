//! NetworkPolicy. The pure part is public for the benchmarks only, and is no promise.

mod enforcer;
mod model;
mod rules;
mod spans;
mod table;
#[cfg(test)]
mod tests;

pub(crate) use enforcer::{Enforcer, Status};
pub use model::{Namespace, Pod, Policy};
pub use rules::{Local, Objects, table};
pub(crate) use table::NAME as TABLE;
pub use table::Table;
