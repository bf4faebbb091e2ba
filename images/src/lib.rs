//! The system images of a release.
