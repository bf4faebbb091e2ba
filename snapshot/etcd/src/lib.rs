//! A live etcd.
