use keelson_core::Finding;
use keelson_core::node::{CNI_BIN_DIR, CNI_CONFIG_DIR, CONTAINERD_SOCKET, CONTAINERD_STATE, SHIM_CGROUP};
use keelson_images::Role as Image;
use keelson_spec::{Extras, Registry};

use super::Setting;
use super::builder::Builder;
use crate::{CgroupDriver, Component, Container};

const CRI: &str = r#"plugins."io.containerd.grpc.v1.cri""#;

pub fn container(setting: &Setting) -> Result<Container, Finding> {
    let mut containerd = Builder::launched(setting, Component::Containerd)?;
    let mut config = format!(
        r#"version = 2
root = {root}
state = "{CONTAINERD_STATE}"
# The first would write to /opt/containerd; the others probe for storage that is not used.
disabled_plugins = [
  "io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs", "io.containerd.snapshotter.v1.btrfs",
  "io.containerd.snapshotter.v1.devmapper", "io.containerd.snapshotter.v1.zfs",
]

[grpc]
address = "{CONTAINERD_SOCKET}"

[{CRI}]
sandbox_image = {pause}
restrict_oom_score_adj = {restrict}

[{CRI}.cni]
bin_dir = "{CNI_BIN_DIR}"
conf_dir = "{CNI_CONFIG_DIR}"

[{CRI}.containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"

[{CRI}.containerd.runtimes.runc.options]
SystemdCgroup = {systemd}
ShimCgroup = "{SHIM_CGROUP}"
"#,
        root = quoted(&format!("{}/containerd", setting.cluster.data_dir())),
        pause = quoted(&setting.image(Image::Pause)?),
        restrict = !setting.traits.can_lower_oom_score,
        systemd = setting.cgroup_driver() == CgroupDriver::Systemd,
    );
    let mut hosts = std::collections::BTreeSet::new();
    for registry in &setting.cluster.registries {
        let host = match registry.url.split('/').next().unwrap_or_default() {
            "docker.io" => "registry-1.docker.io",
            host => host,
        };
        if hosts.insert(host) {
            config += &access(&mut containerd, host, registry, hosts.len());
        }
    }
    containerd.file_flag("config", "containerd.toml", config);
    Ok(containerd.finish(&Extras { env: setting.traits.proxy_env.clone(), ..Extras::default() }))
}

/// In containerd's own configuration, so that it holds for the pause image too.
fn access(containerd: &mut Builder, host: &str, registry: &Registry, number: usize) -> String {
    let table = format!("{CRI}.registry.configs.{}", quoted(host));
    let mut text = String::new();
    if let Some((user, password)) = &registry.login {
        text += &format!(
            "\n[{table}.auth]\nusername = {}\npassword = {}\n",
            quoted(user),
            quoted(password.expose())
        );
    }
    if let Some(authority) = &registry.custom_ca {
        let path = containerd.file(&format!("registry-{number}.crt"), authority);
        text += &format!("\n[{table}.tls]\nca_file = {}\n", quoted(&path));
    }
    text
}

/// A JSON string is a TOML string, once DEL is escaped too.
fn quoted(text: &str) -> String {
    serde_json::json!(text).to_string().replace('\u{7f}', r"\u007f")
}
