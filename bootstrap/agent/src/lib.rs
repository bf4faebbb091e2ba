//! What runs on a node.

pub mod keeper;
pub mod probe;
