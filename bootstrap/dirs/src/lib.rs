//! All that ssh2-config takes from `dirs`, which would bring in a crate under a licence that deny.toml does not allow.

pub use std::env::home_dir;
