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
        let (host, _) = endpoint(registry);
        if hosts.insert(host) {
            config += &access(&mut containerd, host, registry, hosts.len());
        }
    }
    config += &mirrors(&setting.cluster.registries);
    containerd.file_flag("config", "containerd.toml", config);
    Ok(containerd.finish(&Extras { env: setting.traits.proxy_env.clone(), ..Extras::default() }))
}

/// The host that is spoken to, and the path before the repositories there.
fn endpoint(registry: &Registry) -> (&str, &str) {
    match registry.url.split_at(registry.url.find('/').unwrap_or(registry.url.len())) {
        ("docker.io", path) => ("registry-1.docker.io", path),
        other => other,
    }
}

/// The default registry is asked first for the images of those that are not listed, as `bundle push` names them.
fn mirrors(registries: &[Registry]) -> String {
    let Some(default) = registries.iter().find(|registry| registry.is_default) else { return String::new() };
    let (host, path) = endpoint(default);
    let mut urls = std::collections::BTreeMap::from([("*", format!("https://{host}/v2{path}"))]);
    for registry in registries {
        let name = registry.url.split('/').next().unwrap_or_default();
        urls.insert(name, format!("https://{}", endpoint(registry).0));
    }
    let table = |(name, url): (&str, String)| {
        format!("\n[{CRI}.registry.mirrors.{}]\nendpoint = [{}]\n", quoted(name), quoted(&url))
    };
    urls.into_iter().map(table).collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_registries_that_are_not_listed_go_through_the_default_one() {
        let entry =
            |url: &str, is_default| Registry { url: url.into(), login: None, is_default, custom_ca: None };
        assert_eq!(mirrors(&[entry("quay.io", false)]), "");
        let text = mirrors(&[entry("docker.io", false), entry("site:5000/k8s", true)]);
        for (name, url) in
            [("*", "site:5000/v2/k8s"), ("site:5000", "site:5000"), ("docker.io", "registry-1.docker.io")]
        {
            assert!(text.contains(&format!("mirrors.\"{name}\"]\nendpoint = [\"https://{url}\"]")), "{text}");
        }
    }
}
