//! The planner and the state, against a simulated cluster.

mod convergence;
mod golden;
mod orders;
mod state;
mod world;
