//! What the hosts' own firewalls would stop, and the commands that let it through.

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use keelson_core::node::API_PORT;
use keelson_core::text::some_of;
use keelson_core::{Code, Finding};
use keelson_host::protocol::{Filtering, Firewall, Flow, Port, VRRP};
use keelson_host::{Facts, Probe};
use keelson_spec::{Cluster, Node, Role};

use super::ports::{self, BRIDGE, ETCD_CLIENTS, ETCD_PEERS, KUBELET, TUNNEL};
use super::survey::Survey;
use crate::{Fleet, each};

/// Pods may use any port, and this is the canaries'.
const BETWEEN_PODS: Port = Port::Tcp(7);
const FIRST_ZONE: &str = "0-pods";
/// More addresses than this are joined into ranges, and the commands of further hosts are left for the next run.
const MOST_LISTED: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    PodsToApi,
    PodsToKubelet,
    PodsToPods,
    NodeToPods,
    FromNodes,
}

#[derive(Debug, Clone, Copy)]
pub struct Member<'a> {
    pub node: &'a Node,
    pub address: Ipv4Addr,
}

#[derive(Debug, Clone)]
pub struct Blocked {
    pub need: Need,
    /// With only the sources that are stopped.
    pub flow: Flow,
    pub firewall: Firewall,
}

#[derive(Debug, Clone, Default)]
pub struct Obstacles {
    pub certain: Vec<Blocked>,
    /// All that a ufw whose rules cannot be read might stop. It explains a failure, and predicts none.
    pub possible: Vec<Blocked>,
}

impl Obstacles {
    pub fn all(&self) -> Vec<&Blocked> {
        self.certain.iter().chain(&self.possible).collect()
    }
}

struct Needed {
    need: Need,
    flow: Flow,
}

fn needs(cluster: &Cluster, host: Member, facts: &Facts, all: &[Member]) -> Vec<Needed> {
    let uplink = facts.interface_with(host.address).map_or("", |link| link.name.as_str());
    let to_host = |sources: Vec<Ipv4Addr>, in_link: &str, port: Port| Flow {
        sources,
        destination: host.address,
        port,
        in_link: Some(in_link.to_owned()),
        out_link: None,
        through_service: false,
    };
    let mut needs = Vec::new();
    let mut add = |need: Need, flow: Flow| needs.push(Needed { need, flow });
    let mut from_nodes = |port: Port, role: Option<Role>| {
        let others = all.iter().filter(|other| other.address != host.address);
        let senders = others.filter(|other| role.is_none_or(|role| other.node.has(role)));
        add(Need::FromNodes, to_host(senders.map(|sender| sender.address).collect(), uplink, port));
    };
    if host.node.has(Role::Etcd) {
        from_nodes(Port::Tcp(ETCD_CLIENTS), Some(Role::ControlPlane));
        from_nodes(Port::Tcp(ETCD_PEERS), Some(Role::Etcd));
    }
    if host.node.has(Role::ControlPlane) {
        from_nodes(Port::Tcp(API_PORT), None);
    }
    from_nodes(Port::Tcp(KUBELET), Some(Role::ControlPlane));
    if let Some(port) = ports::overlay(cluster) {
        from_nodes(Port::Udp(port), None);
    }
    for wanted in cluster.virtual_addresses().iter().filter(|it| it.may_be_on(&host.node.name)) {
        let peers = all.iter().filter(|it| it.address != host.address && wanted.may_be_on(&it.node.name));
        add(Need::FromNodes, to_host(peers.map(|peer| peer.address).collect(), uplink, Port::Vrrp));
    }
    // An addon's network has links and rules of its own.
    if cluster.network.built_in.is_some() {
        let SamplePods { gateway, own, neighbour, remote } = SamplePods::of(cluster.network.pod_range, facts);
        if host.node.has(Role::ControlPlane) {
            add(
                Need::PodsToApi,
                Flow { through_service: true, ..to_host(vec![own], BRIDGE, Port::Tcp(API_PORT)) },
            );
        }
        add(Need::PodsToKubelet, to_host(vec![own], BRIDGE, Port::Tcp(KUBELET)));
        let between = |source: Ipv4Addr, in_link: &str, destination: Ipv4Addr, out_link: &str| Flow {
            destination,
            out_link: Some(out_link.to_owned()),
            ..to_host(vec![source], in_link, BETWEEN_PODS)
        };
        add(Need::PodsToPods, between(own, BRIDGE, neighbour, BRIDGE));
        // The kubelet's probes, and the API server's calls to webhooks.
        add(Need::NodeToPods, Flow { in_link: None, ..between(gateway, BRIDGE, own, BRIDGE) });
        if cluster.nodes.len() > 1 {
            let link = if ports::overlay(cluster).is_some() { TUNNEL } else { uplink };
            add(Need::PodsToPods, between(own, BRIDGE, remote, link));
            add(Need::PodsToPods, between(remote, link, own, BRIDGE));
        }
    }
    needs.retain(|needed| !needed.flow.sources.is_empty());
    needs
}

/// Addresses that pods could have.
struct SamplePods {
    gateway: Ipv4Addr,
    own: Ipv4Addr,
    neighbour: Ipv4Addr,
    remote: Ipv4Addr,
}

impl SamplePods {
    fn of(range: Ipv4Net, facts: &Facts) -> Self {
        let bridge =
            facts.interfaces.iter().find(|link| link.name == BRIDGE).and_then(|link| link.addresses.first());
        let share =
            bridge.copied().filter(|share| range.contains(share)).map_or(range.network(), |it| it.network());
        let nth = |start: Ipv4Addr, offset: u32| Ipv4Addr::from_bits(start.to_bits().saturating_add(offset));
        let own = nth(share, 3);
        let elsewhere = [nth(range.network(), 3), nth(range.network(), 256 + 3)];
        let remote =
            elsewhere.into_iter().find(|pod| *pod != own && range.contains(pod)).unwrap_or(nth(share, 5));
        Self { gateway: nth(share, 1), own, neighbour: nth(share, 4), remote }
    }
}

/// Rules that cannot be read refuse no host: the ports are also tried, and so is the pod network once it stands.
pub async fn obstacles(
    cluster: &Cluster,
    host: Member<'_>,
    facts: &Facts,
    probe: &Probe,
    all: &[Member<'_>],
) -> Obstacles {
    let needs = needs(cluster, host, facts, all);
    let flows = needs.iter().map(|needed| needed.flow.clone()).collect();
    let Ok(Filtering { blocks, legacy_ufw }) = probe.filtering(flows).await else {
        return Obstacles::default();
    };
    let certain = blocks.into_iter().filter_map(|block| {
        let Needed { need, flow } = needs.get(block.flow)?;
        Some(Blocked {
            need: *need,
            flow: Flow { sources: block.sources, ..flow.clone() },
            firewall: block.firewall,
        })
    });
    let possible = needs.iter().filter(|_| legacy_ufw).map(|needed| Blocked {
        need: needed.need,
        flow: needed.flow.clone(),
        firewall: Firewall::Ufw,
    });
    Obstacles { certain: certain.collect(), possible: possible.collect() }
}

/// What pods will need. The ports between hosts are tried, and have findings of their own.
pub fn check(cluster: &Cluster, survey: &Survey) -> Vec<Finding> {
    let blocked: Vec<_> =
        survey.measured.obstacles.certain.iter().filter(|it| it.need != Need::FromNodes).collect();
    if blocked.is_empty() {
        return Vec::new();
    }
    let needs: BTreeSet<_> = blocked.iter().map(|blocked| blocked.need).collect();
    let goals = needs.iter().map(|need| match need {
        Need::PodsToApi => "this node's API server",
        Need::PodsToKubelet => "this node's kubelet",
        Need::NodeToPods => "being reached by this node",
        Need::PodsToPods | Need::FromNodes => "other pods",
    });
    let line = |Blocked { flow, firewall, .. }: &&Blocked| {
        let (sources, Flow { in_link, destination, port, .. }) = (some_of(&flow.sources), flow);
        let from =
            in_link.as_ref().map_or("the host itself".to_owned(), |link| format!("{sources} on {link}"));
        match &flow.out_link {
            Some(out_link) => {
                format!("{firewall} does not forward from {from} to {destination} on {out_link}")
            }
            None => format!("{firewall} stops {port} from {from} to {destination}"),
        }
    };
    let finding = Finding::error(
        Code::FirewallBlocksPods,
        format!("the host's firewall keeps pods from {}", some_of(goals)),
    )
    .evidence(blocked.iter().map(line).collect::<Vec<_>>().join("\n"))
    .remedy(instructions(cluster, &survey.node.name, &blocked).unwrap_or_default());
    // Only metrics need that path, and a standing node has done without it.
    let can_wait = !survey.is_fresh() && needs == BTreeSet::from([Need::PodsToKubelet]);
    vec![if can_wait { finding.into_warning() } else { finding }]
}

/// Trying it cannot show this: a firewall that keeps state takes the peers' packets for answers to this host's own.
pub fn check_vrrp(cluster: &Cluster, survey: &Survey) -> Vec<Finding> {
    let blocked: Vec<_> =
        survey.measured.obstacles.certain.iter().filter(|it| it.flow.port == Port::Vrrp).collect();
    let finding = |first: &&Blocked| {
        Finding::error(
            Code::VrrpBlocked,
            "the host's firewall stops VRRP, so it would claim the virtual address too",
        )
        .evidence(format!("{} stops {} from {}", first.firewall, Port::Vrrp, some_of(&first.flow.sources)))
        .remedy(instructions(cluster, &survey.node.name, &blocked).unwrap_or_default())
    };
    blocked.first().map(finding).into_iter().collect()
}

/// For a standing cluster whose pod network fails. Either end of a path may be at fault, so all hosts are asked.
pub(crate) async fn instructions_for_all(fleet: &Fleet) -> Option<String> {
    let mut all = Vec::new();
    for node in &fleet.cluster.nodes {
        all.extend(fleet.addresses.get(&node.name).map(|address| Member { node, address: *address }));
    }
    let (all, mut asking) = (&all, Vec::new());
    for member in all {
        let Some(machine) = fleet.machines.get(&member.node.name) else { continue };
        asking.push(async move {
            let found = obstacles(&fleet.cluster, *member, &machine.facts, &machine.host.probe, all).await;
            instructions(&fleet.cluster, &member.node.name, &found.all())
        });
    }
    let mut texts: Vec<_> = each(asking).await.into_iter().flatten().collect();
    texts.sort();
    let more = texts.split_off(MOST_LISTED.min(texts.len())).len();
    texts.extend(
        (more > 0).then(|| format!("{more} more hosts need such commands, which the next run prints.")),
    );
    (!texts.is_empty()).then(|| texts.join("\n"))
}

/// A heading that names the host, and under it a command on each line.
pub fn instructions(cluster: &Cluster, host: &str, blocked: &[&Blocked]) -> Option<String> {
    let commands = commands(cluster.network.pod_range.trunc(), blocked);
    let fleeting =
        blocked.iter().any(|it| matches!(it.firewall, Firewall::Iptables | Firewall::Nftables { .. }));
    let also = if fleeting { ", and add the same to the rules that it loads at boot" } else { "" };
    (!commands.is_empty()).then(|| format!("On {host}, run as root{also}:\n  {}", commands.join("\n  ")))
}

fn commands(pods: Ipv4Net, blocked: &[&Blocked]) -> Vec<String> {
    let mut commands = Vec::new();
    let mut zone_ports = BTreeMap::<Option<&str>, BTreeSet<String>>::new();
    // Not `--reload`, which would drop what an administrator has opened for now only.
    let now_and_at_boot =
        |options: &str| [format!("firewall-cmd {options}"), format!("firewall-cmd --permanent {options}")];
    let is_claimed = (blocked.iter()).any(|it| {
        it.need != Need::FromNodes && matches!(it.firewall, Firewall::Firewalld { by_source: true, .. })
    });
    for Blocked { need, flow, firewall } in blocked.iter().copied() {
        let (protocol, port) =
            (if matches!(flow.port, Port::Tcp(_)) { "tcp" } else { "udp" }, flow.port.number());
        let sources: Vec<String> = match need {
            Need::FromNodes => in_few_words(&flow.sources),
            _ => vec![pods.to_string()],
        };
        match (firewall, need) {
            (Firewall::Firewalld { zone, .. }, _) if flow.port == Port::Vrrp => {
                zone_ports.entry(zone.as_deref()).or_default().insert("--add-protocol=vrrp".to_owned());
            }
            _ if flow.port == Port::Vrrp => commands.extend(sources.iter().map(|source| match firewall {
                Firewall::Nftables { chain } => {
                    format!("nft insert rule {} ip saddr {source} ip protocol {VRRP} accept", plain(chain))
                }
                // Before 0.36.2, ufw has no word for the protocol.
                Firewall::Ufw => format!("ufw prepend allow from {source} to {}", flow.destination),
                _ => format!("iptables -I INPUT -s {source} -p {VRRP} -j ACCEPT"),
            })),
            (Firewall::Firewalld { zone, .. }, Need::FromNodes) => {
                zone_ports
                    .entry(zone.as_deref())
                    .or_default()
                    .insert(format!("--add-port={port}/{protocol}"));
            }
            // Of the zones that have a source for an address, the first by name takes it. A new one needs a reload.
            (Firewall::Firewalld { .. }, _) if is_claimed => commands.extend([
                format!("firewall-cmd --permanent --new-zone={FIRST_ZONE}"),
                format!("firewall-cmd --permanent --zone={FIRST_ZONE} --set-target=ACCEPT"),
                format!("firewall-cmd --permanent --zone={FIRST_ZONE} --add-source={pods}"),
                "firewall-cmd --reload".to_owned(),
            ]),
            (Firewall::Firewalld { .. }, _) => {
                commands.extend(now_and_at_boot(&format!("--zone=trusted --add-source={pods}")))
            }
            (Firewall::Ufw, Need::PodsToPods) => {
                commands.extend(["from", "to"].map(|end| format!("ufw route prepend allow {end} {pods}")))
            }
            (Firewall::Ufw, Need::NodeToPods) => commands.push(format!("ufw prepend allow out to {pods}")),
            (Firewall::Ufw, _) => commands.extend(sources.iter().map(|source| {
                format!("ufw prepend allow from {source} to any port {port} proto {protocol}")
            })),
            (Firewall::Iptables, Need::PodsToPods) => {
                commands
                    .extend(["-s", "-d"].map(|end| format!("iptables -I FORWARD {end} {pods} -j ACCEPT")));
            }
            (Firewall::Iptables, Need::NodeToPods) => {
                commands.push(format!("iptables -I OUTPUT -d {pods} -j ACCEPT"))
            }
            (Firewall::Iptables, _) => {
                commands.push(format!(
                    "iptables -I INPUT -s {} -p {protocol} --dport {port} -j ACCEPT",
                    sources.join(",")
                ));
            }
            (Firewall::Nftables { chain }, Need::PodsToPods) => commands.extend(
                ["saddr", "daddr"]
                    .map(|end| format!("nft insert rule {} ip {end} {pods} accept", plain(chain))),
            ),
            (Firewall::Nftables { chain }, Need::NodeToPods) => {
                commands.push(format!("nft insert rule {} ip daddr {pods} accept", plain(chain)));
            }
            (Firewall::Nftables { chain }, _) => commands.extend(sources.iter().map(|source| {
                format!("nft insert rule {} ip saddr {source} {protocol} dport {port} accept", plain(chain))
            })),
        }
    }
    for (zone, ports) in zone_ports {
        let words: Vec<_> =
            zone.map(|zone| format!("--zone={}", plain(zone))).into_iter().chain(ports).collect();
        commands.extend(now_and_at_boot(&words.join(" ")));
    }
    let mut said = BTreeSet::new();
    commands.retain(|command| said.insert(command.clone()));
    commands
}

/// The ranges hold these addresses and no others.
fn in_few_words(addresses: &[Ipv4Addr]) -> Vec<String> {
    if addresses.len() <= MOST_LISTED {
        return addresses.iter().map(ToString::to_string).collect();
    }
    let ranges = Ipv4Net::aggregate(&addresses.iter().copied().map(Ipv4Net::from).collect());
    ranges.iter().map(ToString::to_string).collect()
}

/// Names come from a host, and go into a command that someone will paste into a shell.
fn plain(name: &str) -> String {
    name.chars().filter(|letter| letter.is_ascii_alphanumeric() || " _-./".contains(*letter)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thousand_nodes_take_few_commands_that_admit_nobody_else() {
        let first = Ipv4Addr::new(10, 0, 0, 0).to_bits();
        let nodes = Vec::from_iter(
            (0..1024).filter(|node| *node != 512).map(|node| Ipv4Addr::from_bits(first + node)),
        );
        let words = in_few_words(&nodes);
        assert_eq!((words.len(), words[0].as_str(), words[1].as_str()), (10, "10.0.0.0/23", "10.0.2.1/32"));
        assert_eq!(in_few_words(&nodes[..2]), ["10.0.0.0", "10.0.0.1"]);
    }
}
