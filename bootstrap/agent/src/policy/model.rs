//! Pods, namespaces and policies, cut down to what rules depend on.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicySpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

pub(super) type Labels = BTreeMap<String, String>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl Protocol {
    pub(super) fn parse(name: Option<&str>) -> Option<Self> {
        match name.unwrap_or("TCP") {
            "TCP" => Some(Self::Tcp),
            "UDP" => Some(Self::Udp),
            "SCTP" => Some(Self::Sctp),
            _ => None,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Pod {
    pub(super) namespace: String,
    pub(super) uid: String,
    /// The UID by which the kubelet knows a static pod.
    pub(super) mirrors: Option<String>,
    pub(super) labels: Labels,
    /// `None` too if the address is its node's, or is no longer its own.
    pub(super) address: Option<Ipv4Addr>,
    pub(super) named_ports: Vec<(String, Protocol, u16)>,
    /// Of two pods that report one address, the greater has it: not being deleted, then newer.
    pub(super) claim: (bool, i64),
}

impl From<core::Pod> for Pod {
    fn from(pod: core::Pod) -> Self {
        let (meta, spec, status) =
            (pod.metadata, pod.spec.unwrap_or_default(), pod.status.unwrap_or_default());
        let finished = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let mut addresses = status.pod_ips.into_iter().flatten().map(|entry| entry.ip).chain(status.pod_ip);
        let sidecars = spec.init_containers.into_iter().flatten();
        let sidecars = sidecars.filter(|container| container.restart_policy.as_deref() == Some("Always"));
        let ports =
            spec.containers.into_iter().chain(sidecars).flat_map(|container| container.ports).flatten();
        let named = |port: core::ContainerPort| {
            Some((
                port.name?,
                Protocol::parse(port.protocol.as_deref())?,
                port.container_port.try_into().ok()?,
            ))
        };
        Self {
            namespace: meta.namespace.unwrap_or_default(),
            uid: meta.uid.unwrap_or_default(),
            mirrors: meta.annotations.unwrap_or_default().remove("kubernetes.io/config.mirror"),
            labels: meta.labels.unwrap_or_default(),
            address: addresses
                .find_map(|ip| ip.parse().ok())
                .filter(|_| !finished && spec.host_network != Some(true)),
            named_ports: ports.filter_map(named).collect(),
            claim: (
                meta.deletion_timestamp.is_none(),
                meta.creation_timestamp.map_or(0, |time| time.0.as_second()),
            ),
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Namespace {
    pub(super) name: String,
    pub(super) labels: Labels,
}

impl From<core::Namespace> for Namespace {
    fn from(namespace: core::Namespace) -> Self {
        let meta = namespace.metadata;
        Self { name: meta.name.unwrap_or_default(), labels: meta.labels.unwrap_or_default() }
    }
}

#[derive(Debug, PartialEq)]
pub struct Policy {
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) spec: NetworkPolicySpec,
}

impl From<NetworkPolicy> for Policy {
    fn from(policy: NetworkPolicy) -> Self {
        Self {
            namespace: policy.metadata.namespace.unwrap_or_default(),
            name: policy.metadata.name.unwrap_or_default(),
            spec: policy.spec.unwrap_or_default(),
        }
    }
}

/// An absent selector matches everything, as an empty one does.
pub(super) fn selects(selector: Option<&LabelSelector>, labels: &Labels) -> bool {
    let Some(selector) = selector else { return true };
    selector.match_labels.iter().flatten().all(|(key, value)| labels.get(key) == Some(value))
        && selector.match_expressions.iter().flatten().all(|term| {
            let value = labels.get(&term.key);
            let listed = value.is_some_and(|value| term.values.iter().flatten().any(|other| other == value));
            match term.operator.as_str() {
                "In" => listed,
                "NotIn" => !listed,
                "Exists" => value.is_some(),
                "DoesNotExist" => value.is_none(),
                _ => false,
            }
        })
}
