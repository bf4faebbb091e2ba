//! Authorities, certificates and kubeconfigs.
