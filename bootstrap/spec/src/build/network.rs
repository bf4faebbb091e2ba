//! Address ranges, the pod network and DNS.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ipnet::{IpNet, Ipv4Net};
use keelson_core::{Code, Finding};

use super::{names, nodes};
use crate::cursor::At;
use crate::model::*;
use crate::protection::NETWORK_POLICY;
use crate::report::{Edit, Report, is_placeholder, shown};
use crate::yaml::Value;

const POD_RANGE: &str = "services.kube-controller.cluster_cidr";
const DEFAULT_PODS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 42, 0, 0), 16);
const DEFAULT_SERVICES: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 43, 0, 0), 16);

pub(super) fn network(root: &At, report: &mut Report) -> Network {
    let pod_range = range(&root.get(POD_RANGE), report).unwrap_or(DEFAULT_PODS);
    let service_range = service_range(root, report);
    if pod_range.contains(&service_range) || service_range.contains(&pod_range) {
        report.add(
            Finding::error(Code::ConfigRangesOverlap, "the pod range and the service range overlap")
                .line(root.get(POD_RANGE).or(service_range_key(root)).line)
                .evidence(format!("pods get {pod_range} and Services {service_range}"))
                .remedy(
                    "Choose `cluster_cidr` and `service_cluster_ip_range` so that they share no address.",
                ),
        );
    }
    check_flags(root, "service-cluster-ip-range", service_range, "service_cluster_ip_range", report);
    check_flags(root, "cluster-cidr", pod_range, "cluster_cidr", report);
    Network {
        pod_range,
        node_prefix: node_prefix(root, report),
        service_range,
        node_ports: node_ports(&root.get("services.kube-api.service_node_port_range"), report),
        built_in: pod_network(&root.get("network"), report),
    }
}

/// A flag moves a range for its own component alone, and the routes and DNS would not follow.
fn check_flags(root: &At, flag: &str, range: Ipv4Net, key: &str, report: &mut Report) {
    for service in ["kube-api", "kube-controller", "kubeproxy"] {
        let at = root.get(&format!("services.{service}.extra_args.{flag}"));
        if let Some(other) = at.text().filter(|text| text.parse().map(|it: Ipv4Net| it.trunc()) != Ok(range))
        {
            report.add(
                Finding::error(Code::ConfigConflict, format!("`{}` and `{key}` disagree", at.name()))
                    .line(at.line)
                    .evidence(format!("the flag has {}, and the rest of the cluster {range}", shown(other)))
                    .remedy(format!(
                        "Remove the flag, and give the range in `services.kube-controller.{key}`."
                    )),
            );
        }
    }
}

pub(super) fn ipv6(at: &At) -> Finding {
    Finding::error(Code::ConfigIpv6, "IPv6 and dual-stack clusters are not supported")
        .line(at.line)
        .evidence(format!("`{}` has an IPv6 address", at.name()))
}

fn range(at: &At, report: &mut Report) -> Option<Ipv4Net> {
    let ranges: Result<Vec<IpNet>, _> = at.text()?.split(',').map(|part| part.trim().parse()).collect();
    match ranges.as_deref() {
        Ok([IpNet::V4(range)]) => return Some(range.trunc()),
        Ok([IpNet::V4(range), IpNet::V6(_)] | [IpNet::V6(_), IpNet::V4(range)]) => {
            report.add(ipv6(at).remedy("Keep the IPv4 range alone."));
            let edit = Edit::Set(Value::text(&range.to_string()).at(at.line));
            report.fix(at, edit, "Removed the IPv6 range. The cluster is IPv4 only.");
            return Some(range.trunc());
        }
        Ok([IpNet::V6(_)]) => report.add(ipv6(at).remedy("Give an IPv4 range.")),
        _ => report.invalid(at, "a range such as `10.42.0.0/16`"),
    }
    None
}

fn service_range_key<'a>(root: &At<'a>) -> At<'a> {
    root.get("services.kube-api.service_cluster_ip_range")
        .or(root.get("services.kube-controller.service_cluster_ip_range"))
}

fn service_range(root: &At, report: &mut Report) -> Ipv4Net {
    let api = root.get("services.kube-api.service_cluster_ip_range");
    let controller = root.get("services.kube-controller.service_cluster_ip_range");
    let (first, second) = (range(&api, report), range(&controller, report));
    if let (Some(first), Some(second)) = (first, second)
        && first != second
    {
        report.add(
            Finding::error(Code::ConfigServiceRangesDiffer, "the two service ranges disagree")
                .line(controller.line)
                .evidence(format!(
                    "kube-api has {first} on line {}, kube-controller {second} on line {}",
                    api.line, controller.line
                ))
                .remedy("Make them the same, or remove one."),
        );
    }
    let range = first.or(second).unwrap_or(DEFAULT_SERVICES);
    if range.prefix_len() > 28 {
        report.invalid(&service_range_key(root), "a range of at least 16 addresses, a /28");
        return DEFAULT_SERVICES;
    }
    range
}

fn node_prefix(root: &At, report: &mut Report) -> u8 {
    let flags = root.get("services.kube-controller.extra_args").entries();
    let is_mask = |name: &str| {
        matches!(name.trim_start_matches('-'), "node-cidr-mask-size" | "node-cidr-mask-size-ipv4")
    };
    let Some((_, at)) = flags.iter().find(|(name, at)| is_mask(name) && !at.is_faulty()) else { return 24 };
    at.number().filter(|length| (8..=30).contains(length)).unwrap_or_else(|| {
        report.invalid(at, "a prefix length from 8 to 30");
        24
    })
}

fn node_ports(at: &At, report: &mut Report) -> (u16, u16) {
    let parse = |text: &str| {
        let (first, last) = text.split_once('-')?;
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last && last > 0).then_some((first, last))
    };
    let ports = at.text().and_then(parse);
    if at.text().is_some() && ports.is_none() {
        report.invalid(at, "a range of ports such as `30000-32767`");
    }
    ports.unwrap_or((30_000, 32_767))
}

fn pod_network(at: &At, report: &mut Report) -> Option<PodNetwork> {
    let plugin = plugin(&at.get("plugin"), report);
    let settings = |plugin: &str| {
        let backend = if plugin == "canal" { "canal_flannel_backend" } else { "flannel_backend" };
        let option = |name: String| at.get("options").get(&name);
        let provider = at.get(&format!("{plugin}_network_provider.iface"));
        let [kind, port, vni] = ["type", "port", "vni"].map(|name| option(format!("{backend}_{name}")));
        [option(format!("{plugin}_iface")), provider, kind, port, vni]
    };
    for other in ["canal", "flannel"].into_iter().filter(|other| *other != plugin) {
        for setting in settings(other).iter().filter(|setting| setting.is_set()) {
            report.ignored(
                setting,
                &format!("As in RKE, it applies to the plugin `{other}` only, and this is `{plugin}`."),
            );
        }
    }
    let (mtu, policy) = (at.get("mtu"), at.get("network_policy"));
    if plugin == "none" {
        let why = "With `plugin: none` the network's addon decides this.";
        if mtu.is_set() {
            report.ignored(&mtu, why);
        }
        if policy.is_true() {
            report.give_up(&policy, Edit::Remove, NETWORK_POLICY, why);
        } else if policy.is_set() {
            report.ignored(&policy, why);
        }
        return None;
    }
    if mtu.number::<u32>().is_some_and(|mtu| !(576..=65_535).contains(&mtu)) {
        report.invalid(&mtu, "a number of bytes from 576 to 65535");
    }
    let [interface, provider, kind, port, vni] = settings(plugin);
    let interface = interface.or(provider);
    let is_interface =
        |name: &str| name.len() <= 15 && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if interface.text().is_some_and(|name| !is_interface(name)) {
        report.invalid(&interface, "the name of a network interface, such as `eth1`");
    }
    if vni.number::<u32>().is_some_and(|vni| vni >= 1 << 24) {
        report.invalid(&vni, "a number below 16777216");
    }
    Some(PodNetwork {
        backend: match kind.text() {
            Some("host-gw") => Backend::HostGateway,
            _ => Backend::Vxlan { port: port.number().unwrap_or(8472), vni: vni.number().unwrap_or(1) },
        },
        interface: interface.string(),
        mtu: mtu.number(),
        enforce_policy: policy.flag().unwrap_or(plugin != "flannel"),
    })
}

fn plugin<'a>(at: &At<'a>, report: &mut Report) -> &'a str {
    let plugin = at.text().unwrap_or("canal");
    let remedy = format!("To run {plugin} itself, set `plugin: none` and bring it in `addons_include`.");
    if plugin == "aci" {
        report.add(
            Finding::error(Code::ConfigNetworkPlugin, "the `aci` network plugin is not built in")
                .line(at.line)
                .evidence("the built-in network would leave pods outside the ACI fabric")
                .remedy(remedy),
        );
    } else if plugin == "calico" || plugin == "weave" {
        let instead = format!(
            "The built-in network runs, over VXLAN and with NetworkPolicy, but without {plugin}'s own resources or encryption."
        );
        report.add(
            Finding::warning(
                Code::ConfigNetworkReplaced,
                format!("`{plugin}` is replaced by the built-in network"),
            )
            .line(at.line)
            .evidence(&instead)
            .remedy(format!("Remove the key. {remedy}")),
        );
        report.fix(at, Edit::Remove, format!("Removed. {instead}"));
    }
    plugin
}

pub(super) fn dns(root: &At, services: Ipv4Net, report: &mut Report) -> Dns {
    let at = root.get("dns");
    if at.get("provider").text() == Some("kube-dns") {
        report.ignored(
            &at.get("provider"),
            "CoreDNS runs in place of kube-dns, with the same upstreams and stub domains.",
        );
    }
    let domain = root.get("services.kubelet.cluster_domain");
    let name = domain.text().unwrap_or("cluster.local").trim_end_matches('.').to_ascii_lowercase();
    if !names::is_subdomain(&name) {
        report.invalid(&domain, "a DNS name such as `cluster.local`");
    }
    let mut reverse_ranges = Vec::new();
    for range in at.get("reversecidrs").items() {
        let words = range.text().unwrap_or_default().split_whitespace();
        if !words.clone().all(|word| word.parse::<IpNet>().is_ok() || names::is_subdomain(word)) {
            report.invalid(&range, "a range such as `10.0.0.0/8`");
        }
        reverse_ranges.extend(words.map(str::to_owned));
    }
    let stub = |(domain, servers): (&str, At), report: &mut Report| {
        let domain = domain.trim_end_matches('.').to_ascii_lowercase();
        if !names::is_subdomain(&domain) {
            report.invalid_because(&servers, "named by a DNS domain", "the name holds other characters");
        }
        (domain, name_servers(&servers, report))
    };
    Dns {
        built_in: at.get("provider").text() != Some("none"),
        domain: name,
        address: dns_address(root, services, report),
        upstreams: name_servers(&at.get("upstreamnameservers"), report),
        reverse_ranges,
        stub_domains: at.get("stubdomains").entries().into_iter().map(|entry| stub(entry, report)).collect(),
        node_selector: nodes::labels(&at.get("node_selector"), report),
        tolerations: at.get("tolerations").items().iter().map(toleration).collect(),
    }
}

fn name_servers(at: &At, report: &mut Report) -> Vec<String> {
    for server in at.items() {
        if server
            .text()
            .is_some_and(|text| text.parse::<IpAddr>().is_err() && text.parse::<SocketAddr>().is_err())
        {
            report.invalid(&server, "an IP address, with an optional port");
        }
    }
    at.strings()
}

/// RKE reads `tolerationseconds` in lower case, and takes `value: true` for text.
fn toleration(at: &At) -> serde_json::Value {
    let field = |(key, at): (&str, At)| {
        if key.eq_ignore_ascii_case("tolerationSeconds") {
            Some(("tolerationSeconds".to_owned(), serde_json::Value::from(at.number::<i64>()?)))
        } else {
            Some((key.to_owned(), at.text().filter(|text| !text.is_empty())?.into()))
        }
    };
    at.entries().into_iter().filter_map(field).collect()
}

fn dns_address(root: &At, services: Ipv4Net, report: &mut Report) -> Ipv4Addr {
    let nth = |n: u32| Ipv4Addr::from(u32::from(services.network()) + n);
    let at = root.get("services.kubelet.cluster_dns_server");
    let Some(text) = at.text() else { return nth(10) };
    let Ok(address) = text.parse::<Ipv4Addr>() else {
        report.invalid(&at, "an IPv4 address");
        return nth(10);
    };
    let range = service_range_key(root);
    let is_range_known = !range.is_faulty() && range.text().is_none_or(|text| !is_placeholder(text));
    // With DNS left to an addon, pods may be pointed anywhere, such as at a cache on the node.
    let is_ours = root.get("dns.provider").text() != Some("none");
    if is_ours && is_range_known && !(nth(2)..services.broadcast()).contains(&address) {
        report.add(
            Finding::error(
                Code::ConfigDnsAddress,
                format!("the DNS address {address} is outside the service range"),
            )
            .line(at.line)
            .evidence(format!("Services get {services}, and the API server takes {}", nth(1)))
            .remedy(format!("Write {}, or remove the key to get that.", nth(10))),
        );
    }
    address
}

pub(super) fn check_room(root: &At, cluster: &Cluster, report: &mut Report) {
    let Network { pod_range, node_prefix, service_range, .. } = cluster.network;
    let at = root.get(POD_RANGE).or(root.get("nodes"));
    let count = cluster.nodes.len();
    let spare_bits = node_prefix.checked_sub(pod_range.prefix_len());
    let room = spare_bits.map_or(0, |bits| 1_usize << bits);
    if room < count {
        let enough = u32::from(node_prefix).saturating_sub(count.next_power_of_two().ilog2());
        report.add(
            Finding::error(Code::ConfigPodRangeTooSmall, "the pod range is too small for the nodes")
                .line(at.line)
                .evidence(format!(
                    "each node takes a /{node_prefix}; {pod_range} holds {room}, and the file needs {count}"
                ))
                .remedy(format!(
                    "Make `services.kube-controller.cluster_cidr` a /{enough} or larger, with room to grow."
                )),
        );
    } else if spare_bits.is_some_and(|bits| bits > 16) {
        // The controller manager refuses to hand out more than 65,536 shares.
        report.invalid(&at, &format!("no larger than a /{}", node_prefix - 16));
    }
    for (node, at) in cluster.nodes.iter().zip(root.get("nodes").items()) {
        let Ok(address) = node.internal_address.as_ref().unwrap_or(&node.address).parse::<Ipv4Addr>() else {
            continue;
        };
        if let Some(range) = [pod_range, service_range].iter().find(|range| range.contains(&address)) {
            report.add(
                Finding::warning(Code::ConfigNodeInRange, format!("the node address {address} lies in a range of the cluster"))
                    .line(at.get("internal_address").or(at.get("address")).line)
                    .evidence(format!("traffic to {range} is routed to pods or Services"))
                    .remedy("Choose a `cluster_cidr` and `service_cluster_ip_range` that the hosts' networks do not use."),
            );
        }
    }
}
