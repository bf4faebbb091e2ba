//! A host's addresses and routes, against the cluster's.

use std::collections::BTreeSet;

use ipnet::Ipv4Net;
use keelson_core::text::some_of;
use keelson_core::{Code, Finding};
use keelson_spec::{Backend, Cluster};

use super::survey::Survey;

/// Routes this wide, such as a VPN's two halves of the internet, are default routes in all but name.
const WIDEST_NETWORK: u8 = 8;

pub fn check(cluster: &Cluster, survey: &Survey) -> Vec<Finding> {
    let network = &cluster.network;
    let ranges = [
        ("pod", network.pod_range, "services.kube-controller.cluster_cidr"),
        ("service", network.service_range, "services.kube-api.service_cluster_ip_range"),
    ];
    let overlaps =
        ranges.into_iter().filter_map(|(name, range, key)| overlap(cluster, survey, name, range, key));
    on_interface(cluster, survey)
        .into_iter()
        .chain(named_interface(cluster, survey))
        .chain(overlaps)
        .collect()
}

fn is_ours(interface: &str) -> bool {
    interface.starts_with("keelson")
}

fn listing(survey: &Survey) -> String {
    let links = survey.facts.interfaces.iter().filter(|link| !is_ours(&link.name) && link.name != "lo");
    format!("it has {}", some_of(links.map(|link| format!("{} ({})", link.name, some_of(&link.addresses)))))
}

fn on_interface(cluster: &Cluster, survey: &Survey) -> Option<Finding> {
    let key = if survey.node.internal_address.is_some() { "internal_address" } else { "address" };
    let index = || cluster.nodes.iter().position(|node| node.name == survey.node.name);
    survey.facts.interface_with(survey.address).is_none().then(|| {
        Finding::error(
            Code::AddressNotOnHost,
            format!("{} is on none of this host's interfaces", survey.address),
        )
        .evidence(listing(survey))
        .remedy("Set `internal_address` to the host's own address. Behind NAT, `address` is only for SSH.")
        .line(index().and_then(|index| cluster.lines.of(&format!("nodes.{index}.{key}"))))
    })
}

fn named_interface(cluster: &Cluster, survey: &Survey) -> Option<Finding> {
    let name = cluster.network.built_in.as_ref()?.interface.as_ref()?;
    survey.facts.interfaces.iter().all(|link| link.name != *name).then(|| {
        Finding::error(Code::InterfaceMissing, format!("the pod network's interface {name} is absent or has no address"))
            .evidence(listing(survey))
            .remedy("Name an interface that every host has, or none: keelson then takes the one with the node's address.")
    })
}

fn overlap(cluster: &Cluster, survey: &Survey, name: &str, range: Ipv4Net, key: &str) -> Option<Finding> {
    let own_link = survey.facts.interface_with(survey.address).map(|link| link.name.as_str());
    let is_docker = |link: &str| link == "docker0" || link == "docker_gwbridge" || link.starts_with("br-");
    let attached = survey.facts.interfaces.iter().flat_map(|link| {
        link.addresses.iter().map(move |address| (address.trunc(), link.name.as_str(), true))
    });
    let routed = survey.facts.routes.iter().map(|route| (route.destination, route.interface.as_str(), false));
    let mut clashes = BTreeSet::new();
    let mut breaks = false;
    for (net, link, is_attached) in attached.chain(routed) {
        let inside = range.contains(&net);
        // On a node, what lies inside the range was put there by its pod network, ours or an addon's.
        let hosts_own = is_docker(link) || (is_attached && Some(link) == own_link);
        let of_the_cluster = is_ours(link) || (inside && !survey.is_fresh() && !hosts_own);
        if (inside || net.contains(&range)) && net.prefix_len() >= WIDEST_NETWORK && !of_the_cluster {
            breaks |= is_attached;
            clashes.insert(format!(
                "{net} on {link}{}",
                if is_docker(link) { ", a network of Docker's" } else { "" }
            ));
        }
    }
    if clashes.is_empty() {
        return None;
    }
    let finding = Finding::error(
        Code::RangeOverlap,
        format!("the {name} range {range} overlaps a network of this host"),
    )
    .evidence(some_of(clashes))
    .remedy(format!(
        "Choose another `{key}` before the cluster is made, or move that network: for Docker's, `bip` and \
             `default-address-pools` in daemon.json."
    ))
    .line(cluster.lines.of(key));
    // A route only loses those addresses to the cluster; nothing of the cluster's breaks.
    Some(if breaks { finding } else { finding.into_warning() })
}

/// `host-gw` names each node as a gateway, which must be a neighbour.
pub fn direct_routes(cluster: &Cluster, surveys: &[Survey]) -> Vec<Finding> {
    let direct = cluster.network.built_in.as_ref().filter(|network| network.backend == Backend::HostGateway);
    let Some(first) = surveys.first().filter(|_| direct.is_some_and(|network| network.interface.is_none()))
    else {
        return Vec::new();
    };
    let is_neighbour = |survey: &Survey| {
        let mut on_link = survey.facts.routes.iter().filter(|route| route.gateway.is_none());
        on_link.any(|route| route.destination.contains(&first.address))
    };
    let finding = |survey: &Survey| {
        Finding::error(
            Code::HostGwNotAdjacent,
            format!("`host-gw` needs {} on this host's own subnet", first.node.name),
        )
        .host(&survey.node.name)
        .evidence(format!("{} is not on a link of this host: {}", first.address, listing(survey)))
        .remedy("Use the VXLAN backend, which crosses routers.")
    };
    surveys.iter().skip(1).filter(|survey| !is_neighbour(survey)).map(finding).collect()
}
