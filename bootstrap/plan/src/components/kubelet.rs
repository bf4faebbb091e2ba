use keelson_core::Finding;
use keelson_core::node::{CONTAINERD_SOCKET, KUBELET_DIR};
use serde_json::json;

use super::Setting;
use super::builder::{Builder, merge};
use crate::state::Identity;
use crate::{Component, Container, Resolver};

pub fn container(setting: &Setting) -> Result<Container, Finding> {
    let Setting { cluster, traits, .. } = setting;
    let mut kubelet = Builder::launched(setting, Component::Kubelet)?;
    let resolv_conf = match &traits.resolver {
        Resolver::Host => "/etc/resolv.conf".to_owned(),
        Resolver::Resolved => "/run/systemd/resolve/resolv.conf".to_owned(),
        Resolver::Only(servers) => {
            let servers = servers.iter().map(|server| format!("nameserver {server}"));
            let lines = servers.chain(traits.resolver_settings.iter().cloned());
            kubelet.file("resolv.conf", lines.map(|line| line + "\n").collect::<String>())
        }
    };
    let mut config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{CONTAINERD_SOCKET}"),
        "cgroupDriver": setting.cgroup_driver().as_str(),
        "clusterDNS": [cluster.dns.address],
        "clusterDomain": cluster.dns.domain,
        "resolvConf": resolv_conf,
        "failSwapOn": cluster.kubelet.fail_swap_on,
        "rotateCertificates": true,
        "authentication": {
            "anonymous": {"enabled": false},
            "x509": {"clientCAFile": kubelet.file("ca.crt", setting.state.kubernetes_ca.bundle())},
        },
        "authorization": {"mode": "Webhook"},
        "volumePluginDir": format!("{KUBELET_DIR}/volumeplugins"),
    });
    if let Some(ciphers) = setting.ciphers() {
        config["tlsCipherSuites"] = json!(ciphers);
    }
    if cluster.is_cis {
        // Far above what an application needs, and far below what a host has.
        config["podPidsLimit"] = json!(16_384);
        config["seccompDefault"] = json!(true);
    }
    if !traits.can_lower_oom_score {
        config["oomScoreAdj"] = json!(0);
    }
    // The kubelet refuses a mixture of these, so the file's take the place of all of ours.
    let file_sets_shutdown =
        cluster.kubelet.config.keys().any(|field| field.starts_with("shutdownGracePeriod"));
    if traits.systemd && !file_sets_shutdown {
        // Ubuntu lets nothing delay a shutdown for longer.
        config["shutdownGracePeriod"] = json!("30s");
        config["shutdownGracePeriodCriticalPods"] = json!("10s");
    }
    merge(&mut config, cluster.kubelet.config.clone().into());
    kubelet.file_flag("config", "kubelet.json", format!("{config:#}"));
    let kubeconfig = kubelet.kubeconfig(Identity::Kubelet)?;
    kubelet.flag("kubeconfig", kubeconfig);
    kubelet.identity(Identity::KubeletServer, "tls-cert-file", "tls-private-key-file")?;
    // The kubelet prefers a certificate that it renewed itself; each one we issue starts afresh.
    kubelet.flag("cert-dir", format!("{KUBELET_DIR}/pki/{}", setting.leaf(Identity::Kubelet)?.serial));
    kubelet.flag("hostname-override", &setting.node.name);
    kubelet.flag("node-ip", setting.address);
    // cAdvisor does not follow the runtime's endpoint. It would ask Docker's containerd, which knows no pod's name.
    // From 1.37 on there is no such flag.
    if !setting.runs_at_least(37) {
        kubelet.flag("containerd", CONTAINERD_SOCKET);
    }
    if cluster.external_cloud_provider {
        kubelet.flag("cloud-provider", "external");
    }
    // A kubelet that restarts fetches its pods' tokens anew, so each new signing key has to restart it.
    if !setting.state.earlier_token_keys.is_empty() {
        kubelet.file("service-account.pub", &setting.state.service_account.public);
    }
    let mut container = kubelet.finish(&cluster.kubelet.extras);
    // It sees the whole host, so a bind has nothing to add.
    container.binds.clear();
    Ok(container)
}
