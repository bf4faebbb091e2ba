use keelson_core::Finding;
use keelson_core::node::{AgentConfig, AgentNetwork, Vxlan};
use keelson_spec::{Backend, Extras, Role};
use serde_json::json;

use super::Setting;
use super::builder::Builder;
use crate::state::Identity;
use crate::{AGENT_FILE, Component, Container};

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
        is_beside_flannel: setting.state.open_adoption().is_some(),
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
        proxy_modules: proxy_modules(&cluster.kube_proxy),
        metrics: Component::run_on(cluster, node)
            .into_iter()
            .filter(|_| cluster.exposes_metrics)
            .filter_map(|it| Some((it.to_string(), metrics_url(it)?.to_owned())))
            .collect(),
    };
    let mut agent = Builder::new(setting, Component::Agent)?;
    agent.keelson(&["node", "agent", "--data-dir", &cluster.data_dir()]);
    agent.file(AGENT_FILE, format!("{:#}", json!(config)));
    agent.kubeconfig(Identity::Agent)?;
    if cluster.exposes_metrics {
        let leaf = setting.leaf(Identity::KubeletServer)?;
        agent.file("metrics.pem", format!("{}{}", leaf.pem, leaf.key.expose()));
    }
    Ok(agent.finish(&Extras::default()))
}

/// Those that listen on loopback alone, or ask for no credentials. The API server and the kubelet serve their own.
fn metrics_url(component: Component) -> Option<&'static str> {
    match component {
        Component::Etcd => Some("http://127.0.0.1:2381"),
        Component::ControllerManager => Some("https://127.0.0.1:10257"),
        Component::Scheduler => Some("https://127.0.0.1:10259"),
        Component::Proxy => Some("http://127.0.0.1:10249"),
        Component::Snapshots => Some("http://127.0.0.1:2382"),
        _ => None,
    }
}

/// The kernel loads IPVS's schedulers and all that the other modes need by itself.
fn proxy_modules(proxy: &Extras) -> Vec<String> {
    let uses_ipvs = proxy.args.get("proxy-mode").is_some_and(|mode| mode == "ipvs");
    if uses_ipvs { vec!["ip_vs".to_owned()] } else { Vec::new() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipvs_is_loaded_only_for_a_proxy_that_uses_it() {
        let args = [("proxy-mode".to_owned(), "ipvs".to_owned())].into();
        assert_eq!(proxy_modules(&Extras { args, ..Extras::default() }), ["ip_vs"]);
        assert!(proxy_modules(&Extras::default()).is_empty());
    }
}
