use keelson_core::Finding;
use keelson_core::node::{AgentConfig, AgentNetwork, Vxlan};
use keelson_images::Role as Image;
use keelson_spec::{Backend, Extras, Role};
use serde_json::json;

use super::Setting;
use super::builder::Builder;
use crate::state::Identity;
use crate::{Component, Container};

pub fn container(setting: &Setting) -> Result<Container, Finding> {
    let Setting { cluster, node, .. } = setting;
    let network = cluster.network.built_in.as_ref().map(|network| AgentNetwork {
        vxlan: match network.backend {
            Backend::Vxlan { port, vni } => Some(Vxlan { port, vni }),
            Backend::HostGateway => None,
        },
        interface: network.interface.clone(),
        mtu: network.mtu,
        enforce_policy: network.enforce_policy,
    });
    let config = AgentConfig {
        node: node.name.clone(),
        address: setting.address,
        data_dir: cluster.data_dir(),
        proxy_to: if node.has(Role::ControlPlane) {
            Vec::new()
        } else {
            setting.peers.control_planes.clone()
        },
        pod_range: cluster.network.pod_range,
        service_range: cluster.network.service_range,
        network,
        dns_address: cluster.dns.address,
        dns_domain: cluster.dns.domain.clone(),
    };
    let mut agent = Builder::new(setting, Component::Agent, Image::Node)?;
    agent.keelson(&["node", "agent", "--data-dir", &cluster.data_dir()]);
    agent.file("agent.json", format!("{:#}", json!(config)));
    agent.kubeconfig(Identity::Agent)?;
    Ok(agent.finish(&Extras::default()))
}
