//! Archives, stores and restores.
