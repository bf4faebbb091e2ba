//! The ports that a host's roles need, and whether they are free.

use keelson_core::node::{AGENT_PORT, API_PORT, METRICS_PORT, MIRROR_PORT};
use keelson_core::{Code, Finding};
use keelson_host::protocol::Port;
use keelson_plan::Component;
use keelson_spec::{Backend, Cluster, Role};

use super::survey::Survey;

pub const ETCD_CLIENTS: u16 = 2379;
pub const ETCD_PEERS: u16 = 2380;
pub const SNAPSHOTS: u16 = 2382;
pub const KUBELET: u16 = 10250;
/// The agent's VXLAN device, which keeps its port when the agent's container is gone.
pub const TUNNEL: &str = "keelson-vxlan";
pub const BRIDGE: &str = "keelson0";

pub fn overlay(cluster: &Cluster) -> Option<u16> {
    match cluster.network.built_in.as_ref()?.backend {
        Backend::Vxlan { port, .. } => Some(port),
        Backend::HostGateway => None,
    }
}

fn needed(cluster: &Cluster, survey: &Survey) -> Vec<(Port, Component)> {
    let mut tcp = Vec::from([AGENT_PORT, MIRROR_PORT].map(|port| (port, Component::Agent)));
    tcp.extend(cluster.exposes_metrics.then_some((METRICS_PORT, Component::Agent)));
    tcp.extend([10248, KUBELET].map(|port| (port, Component::Kubelet)));
    tcp.extend([10249, 10256].map(|port| (port, Component::Proxy)));
    if survey.node.has(Role::Etcd) {
        tcp.extend([ETCD_CLIENTS, ETCD_PEERS, 2381].map(|port| (port, Component::Etcd)));
        tcp.extend(cluster.backup.is_some().then_some((SNAPSHOTS, Component::Snapshots)));
    }
    if survey.node.has(Role::ControlPlane) {
        tcp.extend([
            (API_PORT, Component::ApiServer),
            (10257, Component::ControllerManager),
            (10259, Component::Scheduler),
        ]);
    } else {
        tcp.push((API_PORT, Component::Agent));
    }
    let udp = overlay(cluster).map(|port| (Port::Udp(port), Component::Agent));
    tcp.into_iter().map(|(port, component)| (Port::Tcp(port), component)).chain(udp).collect()
}

/// Those that something other than keelson listens on.
pub fn taken(cluster: &Cluster, survey: &Survey) -> Vec<(Port, Component)> {
    let has = |component| survey.installed.contains(&component);
    let is_ours = |port: Port, component: Component| match port {
        // It passes between these two when a node's role changes.
        Port::Tcp(API_PORT) => has(Component::Agent) || has(Component::ApiServer),
        Port::Tcp(_) | Port::Vrrp => has(component),
        Port::Udp(_) => has(component) || survey.facts.interfaces.iter().any(|link| link.name == TUNNEL),
    };
    let mut ports = needed(cluster, survey);
    ports.retain(|(port, component)| survey.facts.listening.contains(port) && !is_ours(*port, *component));
    ports
}

pub fn in_use(cluster: &Cluster, survey: &Survey) -> Vec<Finding> {
    let finding = |(port, component): (Port, Component)| {
        Finding::error(Code::PortInUse, format!("{port}, which {component} needs, is in use"))
            .component(component.as_str())
            .evidence(match (survey.measured.port_owners.get(&port), port) {
                (Some(owner), _) => format!("{owner} listens on it"),
                (None, Port::Udp(_)) => "no process has it, so a VXLAN device does: see `ip -d link`".into(),
                (None, _) => "see `ss -ltnp`".into(),
            })
            .remedy(
                "Stop what uses it. If `extra_args` move the component to another port, waive this check.",
            )
    };
    taken(cluster, survey).into_iter().map(finding).collect()
}

/// The controller's ports are redirected and not bound, so it would take them from the host's own server in silence.
pub fn captured_by_ingress(cluster: &Cluster, survey: &Survey) -> Vec<Finding> {
    let ingress = cluster.ingress.iter().filter(|_| cluster.runs_ingress(&survey.node));
    let ports = ingress.flat_map(|it| [it.http_port, it.https_port].map(Port::Tcp));
    let finding = |port: Port| {
        Finding::error(Code::PortInUse, format!("{port}, which the ingress controller needs, is in use"))
            .evidence("see `ss -ltnp`")
            .remedy("Stop what uses it, or set `ingress.http_port`, `https_port` or `node_selector`.")
    };
    ports.filter(|port| survey.facts.listening.contains(port)).map(finding).collect()
}
