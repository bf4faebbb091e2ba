//! Manifests and Jobs.
