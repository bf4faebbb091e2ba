//! Reads `cluster.yml` into a validated [`Cluster`], with line numbers.

mod model;

pub use model::*;
