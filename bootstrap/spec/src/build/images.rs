//! System images and registries.

use std::collections::BTreeMap;

use keelson_core::{Code, Finding};

use super::names;
use crate::cursor::At;
use crate::model::{Location, Registry};
use crate::report::{Edit, Report};

const ROLES: [(&str, &str); 7] = [
    ("etcd", "etcd"),
    ("kube_apiserver", "kube-apiserver"),
    ("kube_controller_manager", "kube-controller-manager"),
    ("kube_scheduler", "kube-scheduler"),
    ("kube_proxy", "kube-proxy"),
    ("coredns", "coredns"),
    ("pod_infra_container", "pause"),
];

pub(super) fn system_images(root: &At, will_run: &str, report: &mut Report) -> BTreeMap<String, String> {
    let mut entries = root.get("system_images").entries();
    entries.push(("pod_infra_container", root.get("services.kubelet.infra_container_image")));
    let mut images = BTreeMap::new();
    let mut unused = Vec::new();
    for (key, at) in entries {
        let Some(image) = at.text() else { continue };
        match ROLES.iter().find(|(name, _)| *name == key) {
            Some((_, role)) if !is_rkes(image) => {
                if image.starts_with('-')
                    || !image.chars().all(|c| c.is_ascii_alphanumeric() || "-_./:@".contains(c))
                {
                    report.invalid(&at, "an image's name, such as `registry.example/etcd:v3.5.21`");
                }
                images.insert((*role).to_owned(), image.to_owned());
            }
            _ => unused.push(at),
        }
    }
    if let Some(first) = unused.first() {
        let keys: Vec<_> = unused.iter().filter_map(|at| at.path.rsplit('.').next()).collect();
        let place =
            if first.path.starts_with("system_images") { root.get("system_images") } else { first.clone() };
        report.add(
            Finding::warning(
                Code::ConfigSystemImagesIgnored,
                format!("RKE's system images are not used: {will_run} will run"),
            )
            .line(place.line)
            .evidence(format!("ignored: {}", keys.join(", ")))
            .remedy(
                "Remove them, or let `keelson config migrate` do so. `keelson images list` shows what runs.",
            ),
        );
    }
    for at in &unused {
        report.fix(
            at,
            Edit::Remove,
            format!("Removed. RKE's system images are not used: {will_run} will run."),
        );
    }
    images
}

/// Rancher's builds, under any registry or mirror's name, and what early RKE releases took from upstream.
fn is_rkes(image: &str) -> bool {
    let name = image.rsplit('/').next().unwrap_or(image);
    let early = |prefix: &str, last_minor: u32| {
        let minor =
            image.split_once(prefix).and_then(|(_, rest)| rest.split('.').next()?.parse::<u32>().ok());
        minor.is_some_and(|minor| minor <= last_minor)
    };
    image.split('/').any(|part| part == "rancher")
        || name.contains("-rancher")
        || ["mirrored-", "coreos-etcd", "coredns-coredns", "pause-amd64", "rancher-", "rancher_"]
            .iter()
            .any(|prefix| name.starts_with(prefix))
        || early("coreos/etcd:v3.", 3)
        || early("coredns/coredns:1.", 6)
}

pub(super) fn registries(at: &At, report: &mut Report) -> Vec<Registry> {
    let mut has_default = false;
    let mut registries = Vec::new();
    for entry in at.items().iter().filter(|entry| !entry.is_faulty()) {
        let mut registry = registry(entry, report);
        if registry.is_default && std::mem::replace(&mut has_default, true) {
            report.ignored(
                &entry.get("is_default"),
                "As in RKE, only the first default registry is the default.",
            );
            registry.is_default = false;
        }
        registries.push(registry);
    }
    registries
}

/// Docker Hub where nothing is written.
pub(super) fn location(at: &At, report: &mut Report) -> Location {
    let written = at.text().unwrap_or("docker.io");
    let plain = written.strip_prefix("http://");
    let text = plain.unwrap_or(written.trim_start_matches("https://")).trim_end_matches('/');
    let (host, path) = text.split_at(text.find('/').unwrap_or(text.len()));
    let host = host.to_ascii_lowercase();
    let is_path =
        path.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c)) && !path.contains("..");
    if !names::is_host_and_port(&host) || !is_path {
        report.invalid(at, "`host[:port][/path]`, after `http://` if it has no TLS");
    }
    Location { host, path: path.to_owned(), plain_http: plain.is_some() }
}

fn registry(at: &At, report: &mut Report) -> Registry {
    let Location { host, path, plain_http } = location(&at.get("url"), report);
    let (user, password) = (at.get("user"), at.get("password"));
    if password.is_set() {
        report.require(&user, "Name the user that the password is for.");
    } else if user.is_set() {
        report.ignored(&user, "It has no `password` beside it, so the registry is used without a login.");
    }
    Registry {
        url: format!("{host}{path}"),
        plain_http,
        login: user.string().zip(password.secret()),
        is_default: at.get("is_default").is_true(),
        custom_ca: names::certificates(&at.get("custom_ca"), report),
    }
}
