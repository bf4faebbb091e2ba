//! Gives a normalised tree its meaning. After an error a default stands in, so that the pass goes on.

mod api_server;
mod backup;
mod charts;
mod containerd;
mod extras;
mod images;
mod ingress;
mod kubelet;
mod names;
mod network;
mod nodes;
mod unmet;
mod version;

use std::time::Duration;

use keelson_core::{Code, Finding};
use keelson_images::KubernetesVersion;

pub(crate) use nodes::summaries;

use crate::cursor::At;
use crate::model::*;
use crate::report::{Edit, Report, is_placeholder, shown};
use crate::yaml::{Item, Value};

/// The cluster, with the checks that look at all nodes together.
pub(crate) fn checked(tree: &Item, versions_at_hand: &[KubernetesVersion], report: &mut Report) -> Cluster {
    let cluster = cluster(tree, versions_at_hand, report);
    let root = At::root(tree);
    nodes::check_together(&root, &cluster.nodes, report);
    network::check_room(&root, &cluster, report);
    ingress::check_together(&root, &cluster, report);
    cluster
}

pub(crate) fn cluster(tree: &Item, versions_at_hand: &[KubernetesVersion], report: &mut Report) -> Cluster {
    let root = At::root(tree);
    let version = version::version(&root.get("kubernetes_version"), versions_at_hand, report);
    let service = |name: &str, report: &mut Report| extras::extras(&root, name, version.minor, report);
    let network = network::network(&root, report);
    refuse_windows(&root.get("win_prefix_path"), report);
    refuse_external_etcd(&root.get("services.etcd.external_urls"), report);
    unmet::refuse(&root, report);
    Cluster {
        name: name(&root.get("cluster_name"), report),
        api_address: api_address(&root.get("api_address"), report),
        virtual_address: ingress::address(&root.get("virtual_address"), report),
        ingress: ingress::ingress(&root.get("ingress"), report),
        nodes: nodes::nodes(&root, report),
        bastion: nodes::bastion(&root, report),
        prefix_path: names::host_path(&root.get("prefix_path"), report).unwrap_or_default(),
        dns: network::dns(&root, network.service_range, report),
        network,
        etcd: service("etcd", report),
        etcd_account: etcd_account(&root),
        is_cis: is_cis(&root),
        exposes_metrics: root.get("expose_metrics").is_true(),
        api_server: api_server::api_server(&root, service("kube-api", report), report),
        controller_manager: service("kube-controller", report),
        scheduler: service("scheduler", report),
        kubelet: kubelet::kubelet(&root, service("kubelet", report), version.minor, report),
        kube_proxy: service("kubeproxy", report),
        containerd: containerd::containerd(&root, report),
        backup: backup::backup(&root.get("services.etcd"), report),
        addons: Addons {
            inline: root.get("addons").secret(),
            include: root.get("addons_include").strings(),
            charts: charts::charts(&root.get("charts"), report),
            floor: Duration::from_secs(root.get("addon_job_timeout").number().unwrap_or(0)),
        },
        system_images: images::system_images(&root, &version.will_run, report),
        registries: images::registries(&root.get("private_registries"), report),
        upgrade: upgrade(&root.get("upgrade_strategy"), report),
        external_cloud_provider: external_cloud_provider(&root.get("cloud_provider"), report)
            || kubelet_has_external_provider(&root),
        waived_checks: root.get("waived_checks").strings().into_iter().collect(),
        kubernetes_version: version.wanted,
        lines: Lines::default(),
    }
}

pub(crate) fn nodes_alone(tree: &Item) -> Vec<Node> {
    nodes::nodes(&At::root(tree), &mut Report::default())
}

fn name(at: &At, report: &mut Report) -> String {
    let name = at.text().unwrap_or("local");
    if is_placeholder(name) || name.contains(['/', '\\']) || name.starts_with('.') || name.len() > 128 {
        report.invalid(at, "a name of up to 128 bytes, with no slash and no leading dot");
    }
    name.to_owned()
}

fn is_cis(root: &At) -> bool {
    root.get("profile").text() == Some("cis")
}

fn etcd_account(root: &At) -> Option<Account> {
    // The one that RKE's hardening guide uses.
    const HARDENED: u32 = 52034;
    let id = |key: &str| root.get(key).number::<u32>().filter(|id| *id != 0);
    let (uid, gid) = (id("services.etcd.uid").or(is_cis(root).then_some(HARDENED)), id("services.etcd.gid"));
    Some(Account { uid: uid.unwrap_or(0), gid: gid.or(uid)? })
}

fn api_address(at: &At, report: &mut Report) -> Option<String> {
    let text = at.text()?.to_ascii_lowercase();
    let address = text.trim_start_matches("https://").trim_end_matches('/');
    if !names::is_host_and_port(address) {
        report.invalid(at, "an IPv4 address or DNS name, with an optional port");
    }
    Some(address.to_owned())
}

fn upgrade(at: &At, report: &mut Report) -> UpgradeStrategy {
    let drain = at.get("node_drain_input");
    if drain.get("ignore_daemonsets").flag() == Some(false) {
        report.ignored(
            &drain.get("ignore_daemonsets"),
            "A drain always leaves the pods of DaemonSets in place.",
        );
    }
    UpgradeStrategy {
        workers: unavailable(&at.get("max_unavailable_worker"), report).unwrap_or(Unavailable::Percent(10)),
        control_planes: unavailable(&at.get("max_unavailable_controlplane"), report)
            .unwrap_or(Unavailable::Count(1)),
        drain: at.get("drain").is_true(),
        drain_options: Drain {
            force: drain.get("force").is_true(),
            delete_local_data: drain.get("delete_local_data").is_true(),
            grace_period: drain.get("grace_period").number().map(Duration::from_secs),
            timeout: Duration::from_secs(drain.get("timeout").number().unwrap_or(120)),
        },
    }
}

fn unavailable(at: &At, report: &mut Report) -> Option<Unavailable> {
    let text = at.text()?;
    let value = match text.strip_suffix('%') {
        Some(percent) => {
            percent.trim().parse().ok().filter(|n| (1..=100).contains(n)).map(Unavailable::Percent)
        }
        None => text.parse().ok().filter(|count| *count > 0).map(Unavailable::Count),
    };
    if value.is_none() {
        report.invalid(at, "a count above zero, or a percentage from `1%` to `100%`");
    }
    value
}

fn external_cloud_provider(at: &At, report: &mut Report) -> bool {
    let name = at.get("name");
    let text = name.text().unwrap_or_default().to_ascii_lowercase();
    let blocks: Vec<_> = at.entries().into_iter().filter(|(key, _)| *key != "name").collect();
    if text == "external" || text.starts_with("external-") {
        for (_, block) in &blocks {
            report.ignored(
                block,
                "An external cloud controller manager takes its settings from its own addon.",
            );
        }
        return true;
    }
    let asked = if text.is_empty() || text == "none" {
        blocks.first().map(|(key, at)| (*key, at))
    } else {
        Some((&*text, &name))
    };
    if let Some((provider, place)) = asked {
        refuse_in_tree_provider(place, provider, report);
        let external = Value::Map(vec![("name".into(), Value::text("external").at(place.line))].into());
        report.fix(
            at,
            Edit::Set(external.at(at.line)),
            "Now `external`. Add the provider's cloud controller manager and CSI driver as addons, with these \
             settings: until it runs, nodes take no pods.",
        );
    }
    false
}

/// Guides for Hetzner and OpenStack give this flag alone. Its nodes must wait for the provider all the same.
fn kubelet_has_external_provider(root: &At) -> bool {
    let flags = root.get("services.kubelet.extra_args").entries();
    let is_provider = |name: &str| name.trim_start_matches('-') == "cloud-provider";
    flags.iter().any(|(name, at)| is_provider(name) && at.text() == Some("external"))
}

fn refuse_in_tree_provider(at: &At, provider: &str, report: &mut Report) {
    report.add(
        Finding::error(Code::ConfigInTreeCloudProvider, "Kubernetes has no in-tree cloud providers any more")
            .line(at.line)
            .evidence(format!("`{}` asks for `{}`", at.name(), shown(provider)))
            .remedy(
                "Set `cloud_provider.name: external` and bring the provider's cloud controller manager and CSI \
                 driver as addons, or remove the provider.",
            ),
    );
}

fn refuse_pod_security_policy(at: &At, report: &mut Report) {
    report.add(
        Finding::error(Code::ConfigPodSecurityPolicy, "PodSecurityPolicy was removed in Kubernetes 1.25")
            .line(at.line)
            .evidence(format!("`{}` switches it on; going on would leave pods unrestricted", at.name()))
            .remedy(
                "Remove it, and set `services.kube-api.pod_security_configuration: restricted` in its place.",
            ),
    );
}

fn windows(at: &At) -> Finding {
    Finding::error(Code::ConfigWindows, "Windows nodes are not supported")
        .line(at.line)
        .evidence(format!("`{}` is for a Windows host", at.name()))
        .remedy("Remove the Windows nodes and every `win_` key.")
}

fn refuse_windows(at: &At, report: &mut Report) {
    if at.is_set() {
        report.add(windows(at));
        report.fix(at, Edit::Remove, "Removed. Windows nodes are not supported.");
    }
}

fn refuse_external_etcd(at: &At, report: &mut Report) {
    if at.is_set() {
        report.add(
            Finding::error(Code::ConfigExternalEtcd, "an external etcd is not supported")
                .line(at.line)
                .evidence("`services.etcd.external_urls` names one, and keelson would start an empty etcd of its own")
                .remedy("Remove `external_urls` and give one or three nodes the `etcd` role. Its data is not taken over."),
        );
    }
}
