//! A plain reading of `networking.k8s.io/v1`: one packet at a time, with no sets, nodes or indexes.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::IpNet;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::networking::v1::{NetworkPolicyPeer, NetworkPolicyPort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::{Selector, SelectorExt};

use super::Packet;
use super::world::World;

/// The sender's egress and the receiver's ingress must both allow it. A pod cannot block itself.
pub fn allows(world: &World, packet: Packet) -> bool {
    packet.from == packet.to
        || side_allows(world, packet, "Egress", packet.from, packet.to)
            && side_allows(world, packet, "Ingress", packet.to, packet.from)
}

fn side_allows(world: &World, packet: Packet, side: &str, own: Ipv4Addr, other: Ipv4Addr) -> bool {
    let Some(pod) = world.pod_at(own) else { return true };
    let mut isolated = false;
    for policy in world.policies.iter().filter(|policy| policy.metadata.namespace == pod.metadata.namespace) {
        let spec = policy.spec.as_ref().unwrap();
        let has_egress_rules = spec.egress.as_ref().is_some_and(|rules| !rules.is_empty());
        let applies = match &spec.policy_types {
            Some(types) => types.iter().any(|kind| kind == side),
            None => side == "Ingress" || has_egress_rules,
        };
        if !applies || !matches(spec.pod_selector.as_ref().unwrap(), &pod.metadata) {
            continue;
        }
        isolated = true;
        let rules: Vec<_> = match side {
            "Ingress" => spec.ingress.iter().flatten().map(|rule| (&rule.from, &rule.ports)).collect(),
            _ => spec.egress.iter().flatten().map(|rule| (&rule.to, &rule.ports)).collect(),
        };
        for (peers, ports) in rules {
            if any_or_unrestricted(ports, |port| port_matches(port, packet, world.pod_at(packet.to)))
                && any_or_unrestricted(peers, |peer| peer_matches(world, peer, &policy.metadata, other))
            {
                return true;
            }
        }
    }
    !isolated
}

fn any_or_unrestricted<T>(list: &Option<Vec<T>>, test: impl Fn(&T) -> bool) -> bool {
    match list {
        Some(list) if !list.is_empty() => list.iter().any(test),
        _ => true,
    }
}

/// By kube's implementation of selectors, not ours.
fn matches(selector: &LabelSelector, object: &ObjectMeta) -> bool {
    Selector::try_from(selector.clone()).unwrap().matches(object.labels.as_ref().unwrap())
}

fn peer_matches(world: &World, peer: &NetworkPolicyPeer, policy: &ObjectMeta, address: Ipv4Addr) -> bool {
    if let Some(block) = &peer.ip_block {
        let inside = |range: &String| range.parse::<IpNet>().unwrap().contains(&IpAddr::V4(address));
        return inside(&block.cidr) && !block.except.iter().flatten().any(inside);
    }
    let Some(pod) = world.pod_at(address) else { return false };
    let namespace =
        world.namespaces.iter().find(|namespace| namespace.metadata.name == pod.metadata.namespace);
    let in_namespace = match &peer.namespace_selector {
        Some(selector) => matches(selector, &namespace.unwrap().metadata),
        None => pod.metadata.namespace == policy.namespace,
    };
    in_namespace && peer.pod_selector.as_ref().is_none_or(|selector| matches(selector, &pod.metadata))
}

fn port_matches(port: &NetworkPolicyPort, packet: Packet, receiver: Option<&Pod>) -> bool {
    let is_packets = |protocol: &Option<String>| protocol.as_deref().unwrap_or("TCP") == packet.protocol;
    let number = i32::from(packet.port);
    if !is_packets(&port.protocol) {
        return false;
    }
    match (&port.port, port.end_port) {
        (None, _) => true,
        (Some(IntOrString::Int(only)), None) => number == *only,
        (Some(IntOrString::Int(first)), Some(last)) => *first <= number && number <= last,
        (Some(IntOrString::String(name)), _) => {
            let Some(spec) = receiver.and_then(|pod| pod.spec.as_ref()) else { return false };
            let sidecars = spec.init_containers.iter().flatten().filter(|init| init.restart_policy.is_some());
            let mut declared =
                spec.containers.iter().chain(sidecars).flat_map(|running| running.ports.iter().flatten());
            declared.any(|own| {
                own.name.as_ref() == Some(name) && own.container_port == number && is_packets(&own.protocol)
            })
        }
    }
}
