//! One host's Docker engine.
