//! A component's container, as data.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use keelson_core::Secret;
use keelson_spec::Role;
use serde::Serialize;

/// Where a container that does not run in the host's file system finds its files.
pub const FILES_MOUNT: &str = "/etc/keelson";

/// Among an API server's files: the keys to what it stores.
pub const ENCRYPTION_FILE: &str = "encryption.json";

/// The directory of etcd's write-ahead log, within a host's data directory.
pub const ETCD_LOG: &str = "etcd/member/wal";

/// In the order in which a host starts them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Component {
    Etcd,
    ApiServer,
    ControllerManager,
    Scheduler,
    Containerd,
    Agent,
    Kubelet,
    Proxy,
    Snapshots,
}

impl Component {
    pub const ALL: [Self; 9] = [
        Self::Etcd,
        Self::ApiServer,
        Self::ControllerManager,
        Self::Scheduler,
        Self::Containerd,
        Self::Agent,
        Self::Kubelet,
        Self::Proxy,
        Self::Snapshots,
    ];
    pub const CONTROL_PLANE: [Self; 3] = [Self::ApiServer, Self::ControllerManager, Self::Scheduler];
    pub const NODE: [Self; 4] = [Self::Containerd, Self::Agent, Self::Kubelet, Self::Proxy];

    /// Those of a node with these roles, each after those that it stands on.
    pub fn run_by(roles: &BTreeSet<Role>, has_backup: bool) -> Vec<Self> {
        let is_run = |component: &Self| match component {
            Self::Etcd => roles.contains(&Role::Etcd),
            Self::Snapshots => roles.contains(&Role::Etcd) && has_backup,
            _ => roles.contains(&Role::ControlPlane) || Self::NODE.contains(component),
        };
        Self::ALL.into_iter().filter(is_run).collect()
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Etcd => "etcd",
            Self::ApiServer => "kube-apiserver",
            Self::ControllerManager => "kube-controller-manager",
            Self::Scheduler => "kube-scheduler",
            Self::Containerd => "containerd",
            Self::Agent => "agent",
            Self::Kubelet => "kubelet",
            Self::Proxy => "kube-proxy",
            Self::Snapshots => "snapshots",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|component| component.as_str() == name)
    }

    pub fn container_name(self) -> String {
        format!("keelson-{self}")
    }

    /// Its key under `services` in the cluster file.
    pub fn service_key(self) -> Option<&'static str> {
        match self {
            Self::Etcd => Some("etcd"),
            Self::ApiServer => Some("kube-api"),
            Self::ControllerManager => Some("kube-controller"),
            Self::Scheduler => Some("scheduler"),
            Self::Kubelet => Some("kubelet"),
            Self::Proxy => Some("kubeproxy"),
            Self::Containerd | Self::Agent | Self::Snapshots => None,
        }
    }

    /// Whether it leaves its image for the host's file system, where pods' volumes are.
    pub fn enters_host(self) -> bool {
        matches!(self, Self::Containerd | Self::Agent | Self::Kubelet)
    }

    pub fn is_privileged(self) -> bool {
        Self::NODE.contains(&self)
    }
}

impl fmt::Display for Component {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl Serialize for Component {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Container {
    pub component: Component,
    pub image: String,
    /// The program and its arguments; the image's entry point is not used.
    pub command: Vec<String>,
    pub env: Vec<String>,
    pub binds: Vec<String>,
    /// Docker does not start the container while the host lacks this directory.
    pub required_directory: Option<String>,
    /// By file name. All that is secret travels here.
    pub files: BTreeMap<String, Secret>,
}

impl Container {
    /// Changes when anything does, the files included.
    pub fn hash(&self) -> String {
        let files = self.files.iter().flat_map(|(name, text)| [name.as_str(), text.expose()]);
        let lists =
            [&self.command, &self.env, &self.binds].map(|list| list.iter().map(String::as_str).collect());
        let required = self.required_directory.as_deref().map(|directory| vec![directory]);
        let identity = [vec![self.component.as_str(), &self.image], files.collect()];
        let mut all = String::new();
        for list in identity.into_iter().chain(lists).chain(required) {
            // With lengths, so that no two containers read the same.
            all.extend(list.iter().map(|text| format!("{}:{text}", text.len())));
            all.push(';');
        }
        keelson_pki::sha256_hex(all.as_bytes())[..16].to_owned()
    }

    /// The value that a flag was last given.
    pub fn flag(&self, name: &str) -> Option<&str> {
        let prefix = format!("--{name}=");
        self.command.iter().rev().find_map(|argument| argument.strip_prefix(&prefix))
    }
}
