use keelson_core::Finding;

use super::Setting;
use super::builder::Builder;
use crate::state::Identity;
use crate::{Component, Container};

const HOST_RUN: &str = "/host/run";

pub fn container(setting: &Setting) -> Result<Container, Finding> {
    let mut proxy = Builder::new(setting, Component::Proxy)?;
    let kubeconfig = proxy.kubeconfig(Identity::Proxy)?;
    proxy.flag("kubeconfig", kubeconfig);
    proxy.flag("hostname-override", &setting.node.name);
    proxy.flag("cluster-cidr", setting.cluster.network.pod_range);
    // In 1.30, nftables mode is still behind a feature gate.
    proxy
        .flag("proxy-mode", if setting.runs_at_least(31) { setting.traits.proxy_mode() } else { "iptables" });
    // In nftables mode the default is the node's own address alone.
    proxy.flag("nodeport-addresses", "0.0.0.0/0");
    if !setting.traits.can_size_conntrack {
        proxy.flag("conntrack-max-per-core", 0);
    }
    if !setting.traits.can_lower_oom_score {
        proxy.flag("oom-score-adj", 0);
    }
    let mut container = proxy.finish(&setting.cluster.kube_proxy);
    // Another maker's image may use legacy iptables, whose writers take turns by a lock file of the host's. Its
    // directory is bound, since Docker would make a directory in the place of a file that is absent.
    let is_foreign = !container.image.starts_with(keelson_images::OWN_PREFIX);
    if is_foreign && container.flag("proxy-mode") != Some("nftables") {
        container.binds.push(format!("/run:{HOST_RUN}"));
        container.env.push(format!("XTABLES_LOCKFILE={HOST_RUN}/xtables.lock"));
    }
    Ok(container)
}
