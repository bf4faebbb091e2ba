//! The images that a cluster itself is made of.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::KubernetesVersion;

/// The Kubernetes version that this release's appliance carries.
pub const KUBERNETES_VERSION: &str = rest_of_line(include_str!("../versions.env"), "KUBERNETES_VERSION=");

/// How the names of keelson's own images begin. They are in no registry.
pub const OWN_PREFIX: &str = "localhost/keelson/";

/// What follows `opening` on its line. A file without it does not compile.
const fn rest_of_line(mut text: &'static str, opening: &str) -> &'static str {
    let mut matched = 0;
    while matched < opening.len() {
        matched = if text.as_bytes()[0] == opening.as_bytes()[matched] { matched + 1 } else { 0 };
        text = text.split_at(1).1;
    }
    let mut length = 0;
    while text.as_bytes()[length] != b'\n' {
        length += 1;
    }
    text.split_at(length).0
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// Only `keelson-seed`. It goes to a host first, to look at it and to receive the others.
    Seed,
    /// containerd, the kubelet and the agent.
    Node,
    Snapshots,
    Etcd,
    #[serde(rename = "kube-apiserver")]
    ApiServer,
    #[serde(rename = "kube-controller-manager")]
    ControllerManager,
    #[serde(rename = "kube-scheduler")]
    Scheduler,
    #[serde(rename = "kube-proxy")]
    Proxy,
    CoreDns,
    Pause,
}

impl Role {
    pub const ALL: [Role; 10] = [
        Role::Seed,
        Role::Node,
        Role::Snapshots,
        Role::Etcd,
        Role::ApiServer,
        Role::ControllerManager,
        Role::Scheduler,
        Role::Proxy,
        Role::CoreDns,
        Role::Pause,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Role::Seed => "seed",
            Role::Node => "node",
            Role::Snapshots => "snapshots",
            Role::Etcd => "etcd",
            Role::ApiServer => "kube-apiserver",
            Role::ControllerManager => "kube-controller-manager",
            Role::Scheduler => "kube-scheduler",
            Role::Proxy => "kube-proxy",
            Role::CoreDns => "coredns",
            Role::Pause => "pause",
        }
    }

    pub fn parse(text: &str) -> Option<Role> {
        Role::ALL.into_iter().find(|role| role.as_str() == text)
    }

    /// Whether containerd runs it, rather than Docker.
    pub fn runs_in_pods(self) -> bool {
        matches!(self, Role::CoreDns | Role::Pause)
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

/// One image for each role. This is part of the stored cluster state.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SystemImages {
    pub kubernetes: KubernetesVersion,
    pub names: BTreeMap<Role, String>,
}

impl SystemImages {
    /// With the names that `system_images` in the cluster file gives, by role.
    pub fn overridden(mut self, names: &BTreeMap<String, String>) -> Self {
        self.names.extend(names.iter().filter_map(|(role, name)| Some((Role::parse(role)?, name.clone()))));
        self
    }

    /// Without the roles that `system_images` in the cluster file names.
    pub fn without(mut self, names: &BTreeMap<String, String>) -> Self {
        self.names.retain(|role, _| !names.contains_key(role.as_str()));
        self
    }

    /// With the images of `running` that are not keelson's, if it is of the same version.
    ///
    /// A cluster made from upstream's images stays on them when the bundle is no longer given.
    pub fn keeping_foreign(mut self, running: &Self) -> Self {
        if self.kubernetes == running.kubernetes {
            let foreign = running.names.iter().filter(|(_, name)| !name.starts_with(OWN_PREFIX));
            self.names.extend(foreign.map(|(role, name)| (*role, name.clone())));
        }
        self
    }

    /// With upstream's images of Kubernetes `version` in every role that upstream publishes.
    ///
    /// `None` unless `version` is a patch of this set's minor version: the kubelet stays ours.
    pub fn upstream(mut self, version: KubernetesVersion) -> Option<Self> {
        if !version.same_minor(self.kubernetes) {
            return None;
        }
        // kubeadm's choices, but etcd stays on 3.5, which the snapshot tools are built for.
        let (coredns, pause) = if version.minor == 33 { ("v1.12.0", "3.10") } else { ("v1.12.1", "3.10.1") };
        let mut name = |role, path: String| self.names.insert(role, format!("registry.k8s.io/{path}"));
        for role in [Role::ApiServer, Role::ControllerManager, Role::Scheduler, Role::Proxy] {
            name(role, format!("{role}:v{version}"));
        }
        name(Role::Etcd, "etcd:3.5.21-0".to_owned());
        name(Role::CoreDns, format!("coredns/coredns:{coredns}"));
        name(Role::Pause, format!("pause:{pause}"));
        Some(Self { kubernetes: version, ..self })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn patch(patch: u32) -> KubernetesVersion {
        KubernetesVersion::new(1, 34, patch)
    }

    fn ours() -> SystemImages {
        let names = Role::ALL.map(|role| (role, format!("localhost/keelson/{role}:1"))).into();
        SystemImages { kubernetes: patch(3), names }
    }

    #[test]
    fn a_role_is_stored_under_the_name_that_it_is_shown_by() {
        for role in Role::ALL {
            assert_eq!(serde_json::to_value(role).unwrap(), role.as_str());
            assert_eq!(Role::parse(role.as_str()), Some(role));
        }
    }

    #[test]
    fn the_release_version_has_three_numbers() {
        assert_eq!(KUBERNETES_VERSION.parse::<KubernetesVersion>().unwrap().to_string(), KUBERNETES_VERSION);
    }

    #[test]
    fn a_newer_appliance_renews_its_own_images_and_leaves_upstreams() {
        let mut running = ours().upstream(patch(3)).unwrap();
        running.names.insert(Role::Node, format!("{OWN_PREFIX}node:0"));
        assert_eq!(ours().keeping_foreign(&running), ours().upstream(patch(3)).unwrap());
        assert_eq!(ours().keeping_foreign(&ours().upstream(patch(1)).unwrap()), ours());
    }

    #[test]
    fn upstream_replaces_what_it_publishes_and_nothing_else() {
        let images = ours().upstream(patch(5)).unwrap();
        assert_eq!(images.kubernetes, patch(5));
        assert_eq!(images.names[&Role::Proxy], "registry.k8s.io/kube-proxy:v1.34.5");
        assert_eq!(images.names[&Role::Node], "localhost/keelson/node:1");
        assert_eq!(ours().upstream(KubernetesVersion::new(1, 33, 4)), None);
    }
}
