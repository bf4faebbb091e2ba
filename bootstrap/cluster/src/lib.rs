//! Observes and changes a cluster.
