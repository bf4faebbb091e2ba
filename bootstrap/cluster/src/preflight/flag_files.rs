//! Files that `extra_args` name, looked for where the component will look.

use std::path::Path;

use keelson_core::node::RUN_DIR;
use keelson_core::{Code, Finding};
use keelson_plan::{Component, FILES_MOUNT};
use keelson_spec::{Cluster, Extras, Node, Role};

use super::survey::Survey;

/// How the names of flags that take a file to read end.
const INPUTS: [&str; 6] =
    ["file", "config", "-conf", "-certificate-authority", "-client-certificate", "-client-key"];
/// What the components find without a bind.
const ALWAYS_THERE: [&str; 5] = [FILES_MOUNT, "/etc/ssl/certs", "/dev", "/proc", "/var/lib/etcd"];

struct Named<'a> {
    component: Component,
    flag: &'a str,
    path: &'a str,
    /// Where the host has it. `None` if no bind brings it in.
    on_host: Option<String>,
}

fn is_input(flag: &str) -> bool {
    INPUTS.iter().any(|end| flag.ends_with(end)) && !["log-file", "log_file", "lock-file"].contains(&flag)
}

fn named<'a>(cluster: &'a Cluster, node: &Node) -> Vec<Named<'a>> {
    let mut services =
        vec![(Component::Kubelet, &cluster.kubelet.extras), (Component::Proxy, &cluster.kube_proxy)];
    services.extend(node.has(Role::Etcd).then_some((Component::Etcd, &cluster.etcd)));
    if node.has(Role::ControlPlane) {
        services.extend([
            (Component::ApiServer, &cluster.api_server.extras),
            (Component::ControllerManager, &cluster.controller_manager),
            (Component::Scheduler, &cluster.scheduler),
        ]);
    }
    let audit_directory = cluster.api_server.audit.as_ref().and_then(|audit| Path::new(&audit.path).parent());
    let mut found = Vec::new();
    for (component, extras) in services {
        let repeated = extras
            .repeated_args
            .iter()
            .flat_map(|(flag, values)| values.iter().map(move |value| (flag, value)));
        for (flag, path) in
            extras.args.iter().chain(repeated).filter(|(flag, path)| is_input(flag) && path.starts_with('/'))
        {
            let under = |directory: &Path| directory.is_absolute() && Path::new(path).starts_with(directory);
            let on_host =
                if component.enters_host() { Some(path.clone()) } else { through_binds(extras, path) };
            // Another vendor's image, or a volume, may hold anything.
            let unknown = cluster.system_images.contains_key(component.as_str())
                || extras.binds.iter().any(|bind| !bind.starts_with('/'))
                || ALWAYS_THERE.iter().map(Path::new).chain(audit_directory).any(under);
            if !under(Path::new(RUN_DIR)) && (on_host.is_some() || !unknown) {
                found.push(Named { component, flag, path, on_host });
            }
        }
    }
    found
}

/// The innermost bind wins.
fn through_binds(extras: &Extras, path: &str) -> Option<String> {
    let through = |bind: &String| {
        let mut parts = bind.split(':');
        let (source, target) = (parts.next().filter(|source| source.starts_with('/'))?, parts.next()?);
        let rest = Path::new(path).strip_prefix(target).ok()?;
        let outside: std::path::PathBuf = Path::new(source).components().chain(rest.components()).collect();
        Some((target.len(), outside.to_string_lossy().into_owned()))
    };
    extras.binds.iter().filter_map(through).max().map(|(_, outside)| outside)
}

pub fn on_host(cluster: &Cluster, node: &Node) -> Vec<String> {
    named(cluster, node).into_iter().filter_map(|named| named.on_host).collect()
}

pub fn check(cluster: &Cluster, survey: &Survey) -> Vec<Finding> {
    let finding = |Named { component, flag, path, on_host }: Named| {
        let service = format!("services.{}", component.service_key()?);
        let (evidence, remedy) = match on_host {
            Some(outside) if !survey.measured.missing_files.contains(&outside) => return None,
            Some(outside) => (
                format!("the host has no {outside}"),
                format!("Put the file at {outside}, or correct the flag."),
            ),
            None => (
                format!("{component} runs in a container, and no bind brings {path} into it"),
                format!("Put the file on the host, and add `{path}:{path}:ro` to `{service}.extra_binds`."),
            ),
        };
        let line = ["extra_args", "extra_args_array"]
            .iter()
            .find_map(|key| cluster.lines.of(&format!("{service}.{key}.{flag}")));
        Some(
            Finding::error(
                Code::FlagFileMissing,
                format!("{component}'s --{flag} names {path}, which it would not find"),
            )
            .component(component.as_str())
            .evidence(evidence)
            .remedy(remedy)
            .line(line),
        )
    };
    named(cluster, &survey.node).into_iter().filter_map(finding).collect()
}
