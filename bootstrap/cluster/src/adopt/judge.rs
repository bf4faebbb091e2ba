//! What keeps a cluster from being adopted, each with the way forward. Pure.

use std::path::Path;

use k8s_openapi::api::core::v1;
use keelson_core::text::some_of;
use keelson_core::{Code, Finding};
use keelson_images::{KubernetesVersion, PartVersion, Release, SystemImages};
use keelson_plan::State;
use keelson_plan::goals::rke_stopped;
use keelson_plan::state::rke_container::*;
use keelson_plan::state::{NodePart, OpenAdoption};
use keelson_spec::{Backend, Cluster};
use kube::ResourceExt;

use super::flags::{self, differs};
use super::survey::{RkeApi, RkeHost};
use super::{control_planes, etcd_directory, volumes};
use crate::health::nodes::is_ready;
use crate::pods;

const NEW_CLUSTER: &str =
    "make a new cluster with `keelson up`, and bring objects over with `keelson snapshot extract`";
/// Before it, a member speaks only TLS 1.2, in which RKE's cipher suites need an RSA key.
const LEAST_ETCD: PartVersion = PartVersion::new(3, 5, 8);

fn unsupported(
    message: impl Into<String>,
    evidence: impl Into<String>,
    remedy: impl Into<String>,
) -> Finding {
    Finding::error(Code::RkeUnsupported, message).evidence(evidence).remedy(remedy)
}

/// Where the hosts are not RKE's in the roles and under the path that the file gives. Nothing else can be judged then.
pub fn absent_containers(hosts: &[RkeHost]) -> Vec<Finding> {
    let of_host = |host: &RkeHost| {
        let expected: Vec<_> =
            NodePart::of_node(&host.node).flat_map(|part| part.rke_containers(&host.node)).collect();
        let absent = some_of(expected.iter().filter(|name| !host.containers.contains_key(**name)));
        let further = some_of(host.containers.keys().filter(|name| !expected.contains(name)));
        let evidence = match (absent.is_empty(), further.is_empty()) {
            (true, true) => return None,
            (false, _) => format!("Docker has no container {absent} of RKE's"),
            (true, false) => format!("it also has {further}"),
        };
        let finding = Finding::error(
            Code::RkeNotFound,
            "RKE does not run this host in the roles that the file gives it",
        );
        Some(finding.host(&host.node.name).evidence(evidence).remedy(
            "List RKE's hosts, with the roles that they have. Change nodes after the commit. For a new cluster, run `keelson up`.",
        ))
    };
    hosts.iter().filter_map(of_host).collect()
}

pub fn hosts(cluster: &Cluster, hosts: &[RkeHost]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for finding in hosts
        .iter()
        .flat_map(|host| [of_host(cluster, host), flags::differences(cluster, host)].concat())
        .chain(lost_names(cluster, hosts))
    {
        let is_waived =
            finding.code == Code::RkeFlagDropped && cluster.waived_checks.contains(finding.code.as_str());
        if !is_waived && !findings.contains(&finding) {
            findings.push(finding);
        }
    }
    findings
}

fn of_host(cluster: &Cluster, host: &RkeHost) -> Vec<Finding> {
    let node = &host.node.name;
    let stopped =
        host.containers.iter().filter(|(_, it)| !it.running).map(|(name, _)| rke_stopped(node, name));
    let mut findings: Vec<_> = stopped.collect();
    if !host.half_replaced.is_empty() {
        let finding =
            Finding::error(Code::RkeUnhealthy, "an update of RKE's broke off on this host").host(node);
        findings.push(
            finding
                .evidence(format!("it left {}", some_of(&host.half_replaced)))
                .remedy("Finish it with `rke up`, or remove those containers."),
        );
    }
    if host.has_keelsons_etcd_data {
        let finding = Finding::error(
            Code::EtcdDataWithoutState,
            "this host has etcd data of an earlier keelson cluster",
        )
        .host(node);
        findings.push(
            finding
                .evidence(format!("found {}/etcd/member", cluster.data_dir()))
                .remedy("Move that directory away."),
        );
    }
    let prefix = host.containers.get(KUBELET).and_then(|it| it.host_path("/etc/kubernetes"));
    let prefix = prefix
        .as_deref()
        .and_then(|path| path.strip_suffix("/etc/kubernetes"))
        .filter(|it| *it != cluster.prefix_path);
    findings.extend(prefix.map(|theirs| {
        differs(cluster, "prefix_path", &format!("{}/", cluster.prefix_path), &format!("{theirs}/"))
    }));
    let name = host.flag(KUBELET, "hostname-override").filter(|name| !name.eq_ignore_ascii_case(node));
    findings.extend(name.map(|theirs| differs(cluster, "hostname_override", node, theirs).host(node)));
    let peer = host
        .flag(ETCD, "initial-advertise-peer-urls")
        .and_then(|url| url.strip_prefix("https://")?.strip_suffix(":2380"));
    let ours = host.node.internal_address.as_ref().unwrap_or(&host.node.address);
    let is_ours = |peer: &&str| {
        peer.eq_ignore_ascii_case(ours) || host.address.is_some_and(|address| address.to_string() == *peer)
    };
    findings.extend(
        peer.filter(|peer| !is_ours(peer))
            .map(|theirs| differs(cluster, "internal_address", ours, theirs).host(node)),
    );

    match host.flag(KUBELET, "cloud-provider").filter(|name| !name.is_empty()) {
        Some("external") if !cluster.external_cloud_provider => findings.push(differs(cluster, "cloud_provider.name", "none", "external")),
        Some("external") | None => {}
        Some(name) => findings.push(unsupported(
            "the cluster has an in-tree cloud provider",
            format!("its kubelets have --cloud-provider={name}"),
            "Move it to the provider's cloud controller manager and CSI driver with RKE, and adopt afterwards.",
        )),
    }
    if let Some(ranges) =
        host.flag(API_SERVER, "service-cluster-ip-range").filter(|ranges| ranges.contains(':'))
    {
        findings.push(unsupported(
            "the cluster has IPv6 addresses",
            format!("its Services are in {ranges}, and keelson's clusters are IPv4"),
            format!("Instead, {NEW_CLUSTER}."),
        ));
    }
    let odd_flags = [
        host.flag(ETCD, "wal-dir").map(|_| "etcd's --wal-dir"),
        host.containers
            .get(ETCD)
            .filter(|it| etcd_directory(it).is_none())
            .map(|_| "a --data-dir of etcd's that is not on the host"),
        host.flag(ETCD, "tls-max-version")
            .filter(|version| *version == "TLS1.2")
            .map(|_| "etcd's --tls-max-version=TLS1.2"),
        host.flag(API_SERVER, "etcd-prefix")
            .filter(|prefix| *prefix != "/registry")
            .map(|_| "an --etcd-prefix of its own"),
    ];
    findings.extend(odd_flags.into_iter().flatten().map(|flag| {
        unsupported(
            "keelson's etcd could not take the place of RKE's",
            format!("the cluster has {flag}"),
            "Take that away with RKE, or restore a snapshot onto empty hosts.",
        )
    }));
    findings
}

/// The names of RKE's API servers that keelson's would not have. Clients that use one would be locked out.
fn lost_names(cluster: &Cluster, hosts: &[RkeHost]) -> Option<Finding> {
    let certificate = control_planes(hosts).find_map(|host| host.files.get("kube-apiserver.pem"))?;
    let of_node = |host: &RkeHost, name: &str| {
        let node = &host.node;
        [
            Some(node.name.clone()),
            Some(node.address.clone()),
            node.internal_address.clone(),
            host.address.map(|it| it.to_string()),
        ]
        .into_iter()
        .flatten()
        .any(|own| own.eq_ignore_ascii_case(name))
    };
    let kept = keelson_plan::state::api_names(cluster);
    let mut lost = keelson_pki::hosts_in(certificate.expose())?;
    lost.retain(|name| {
        !["localhost", "127.0.0.1"].contains(&name.as_str())
            && !kept.iter().any(|it| it.eq_ignore_ascii_case(name))
            && !hosts.iter().any(|host| of_node(host, name))
    });
    (!lost.is_empty()).then(|| {
        Finding::error(Code::RkeFileDiffers, "RKE's API servers have names that the file does not give")
            .line(cluster.lines.of("authentication.sans"))
            .evidence(lost.join(", "))
            .remedy("Add them to `authentication.sans`.")
    })
}

pub fn cluster(cluster: &Cluster, hosts: &[RkeHost], api: &RkeApi) -> Vec<Finding> {
    let mut findings = api.etcd_faults.clone();
    if api.has_daemon_set("cattle-node-agent") {
        findings.push(unsupported(
            "Rancher manages this cluster",
            "its DaemonSet cattle-node-agent would start RKE's containers again",
            "Restore one of its snapshots onto empty hosts, with `keelson snapshot restore RKE.zip`.",
        ));
    }
    findings.extend(api.nodes.iter().filter_map(|node| of_node(cluster, node)));
    let unregistered =
        cluster.nodes.iter().filter(|node| api.nodes.iter().all(|it| it.name_any() != node.name));
    findings.extend(unregistered.map(|node| {
        let names = some_of(api.nodes.iter().map(v1::Node::name_any));
        let finding =
            Finding::error(Code::RkeFileDiffers, "the cluster has no Node of this name").host(&node.name);
        finding
            .evidence(format!("it has {names}"))
            .remedy("Set `hostname_override` to the name of this host's Node.")
    }));
    for member in api.members.iter().filter(|member| !member.healthy || member.learner) {
        let finding = Finding::error(
            Code::RkeUnhealthy,
            format!("etcd's member {} does not answer with quorum", member.name),
        );
        findings.push(
            finding
                .evidence(&member.peer_url)
                .remedy("Bring it back, and list its host in the file; or remove that host with `rke up`."),
        );
    }
    if let Some(version) = api.etcd_versions.values().min().filter(|version| **version < LEAST_ETCD) {
        findings.push(unsupported(
            format!("the cluster runs etcd {version}"),
            format!("keelson's members can talk to {LEAST_ETCD} and later"),
            "Upgrade it with RKE first.",
        ));
    }
    if cluster.ingress.is_some() && api.has_daemon_set("nginx-ingress-controller") {
        findings.push(differs(cluster, "ingress.provider", "traefik", "nginx"));
    }
    findings.extend(network(cluster, hosts, api));
    findings.extend(tied_to_kubelet_root(hosts, api));
    findings.extend(volumes::obstacles(hosts, api));
    findings
}

fn of_node(cluster: &Cluster, node: &v1::Node) -> Option<Finding> {
    let name = node.name_any();
    let finding = if node.labels().get("kubernetes.io/os").is_some_and(|system| system == "windows") {
        unsupported(
            "this is a Windows node",
            "keelson's nodes are Linux",
            "Move its workloads to another cluster, and remove it with RKE.",
        )
    } else if cluster.node(&name).is_none() {
        Finding::error(Code::RkeFileDiffers, "the cluster has this Node, and the file does not")
            .evidence("the commit would shut it out")
            .remedy(format!("Add its host to the file. If it is gone, run `kubectl delete node {name}`."))
    } else if !is_ready(node) {
        Finding::error(Code::RkeUnhealthy, "this node is not Ready")
            .evidence("it could not be shown to work after its move")
            .remedy("Mend it, or remove it with RKE.")
    } else {
        return None;
    };
    Some(finding.host(name))
}

fn network(cluster: &Cluster, hosts: &[RkeHost], api: &RkeApi) -> Option<Finding> {
    let ours = cluster.network.built_in.as_ref()?;
    let keep_theirs = |evidence: String| {
        Finding::error(Code::RkeFileDiffers, "the built-in network cannot take the place of this cluster's")
            .line(cluster.lines.of("network.plugin"))
            .evidence(evidence)
            .remedy("Set `network.plugin: none`. The network then stays as it is, and is yours to upgrade.")
    };
    let plugin = match api.network() {
        Some(plugin @ ("canal" | "flannel")) => plugin,
        other => {
            return Some(keep_theirs(format!(
                "it works beside flannel and Canal only, and the cluster has {}",
                other.unwrap_or("another plugin")
            )));
        }
    };
    let is_another = |name: &&String| {
        [".conf", ".conflist", ".json"].iter().any(|end| name.ends_with(end))
            && name.as_str() < "10-keelson.conflist"
            && **name != format!("10-{plugin}.conflist")
    };
    if let Some(file) = hosts.iter().flat_map(|host| &host.cni_files).find(is_another) {
        return Some(keep_theirs(format!("pods are wired as {file} says")));
    } else if let Some(policy) = api.calico_policies.first() {
        return Some(keep_theirs(format!("it would not enforce Calico's own policy {policy}")));
    } else if plugin == "canal" && !ours.enforce_policy {
        return Some(differs(cluster, "network.network_policy", "false", "true"));
    }
    let backend = api.flannel_backend.clone().unwrap_or_default();
    let number = |name: &str, default: u64| backend[name].as_u64().unwrap_or(default);
    let theirs = match backend["Type"].as_str().unwrap_or("vxlan") {
        "vxlan" => format!("vxlan with VNI {} on port {}", number("VNI", 1), number("Port", 8472)),
        "host-gw" => "host-gw".to_owned(),
        other => return Some(keep_theirs(format!("flannel has the backend {other}"))),
    };
    let ours = match ours.backend {
        Backend::Vxlan { port, vni } => format!("vxlan with VNI {vni} on port {port}"),
        Backend::HostGateway => "host-gw".to_owned(),
    };
    (ours != theirs).then(|| differs(cluster, "network.options", &ours, &theirs))
}

/// Volume drivers name the kubelet's directory, and keelson's kubelet has the usual one.
fn tied_to_kubelet_root(hosts: &[RkeHost], api: &RkeApi) -> Option<Finding> {
    let root = hosts
        .iter()
        .filter_map(|host| host.flag(KUBELET, "root-dir"))
        .find(|root| Path::new(root) != Path::new(keelson_core::node::KUBELET_DIR))?;
    let is_tied = |pod: &&v1::Pod| {
        pods::is_live(pod) && pods::host_paths(pod).any(|path| Path::new(path).starts_with(root))
    };
    let tied = some_of(api.pods.iter().filter(is_tied).map(pods::name));
    (!tied.is_empty()).then(|| {
        unsupported(
            format!("pods rely on the kubelet's directory being {root}"),
            format!("{tied} mount it, and keelson's kubelet has /var/lib/kubelet"),
            "Remove those drivers for the adoption, and install them again with the usual path. Or restore a snapshot onto empty hosts.",
        )
    })
}

/// The newest that any kubelet or API server has. They must all be of its minor version.
pub fn kubernetes_version(hosts: &[RkeHost], api: &RkeApi) -> Result<KubernetesVersion, Finding> {
    let of_kubelets = api
        .nodes
        .iter()
        .filter_map(|node| Some(node.status.as_ref()?.node_info.as_ref()?.kubelet_version.as_str()));
    let of_servers =
        hosts.iter().filter_map(|host| host.containers.get(API_SERVER)?.image.rsplit(':').next());
    let versions: Vec<KubernetesVersion> =
        of_kubelets.chain(of_servers).filter_map(|text| text.parse().ok()).collect();
    match versions.iter().min().zip(versions.iter().max()) {
        Some((oldest, newest)) if oldest.same_minor(*newest) => Ok(*newest),
        found => Err(Finding::error(
            Code::RkeUnhealthy,
            "the cluster does not run one minor version of Kubernetes",
        )
        .evidence(found.map_or("no Node says which it runs".to_owned(), |(oldest, newest)| {
            format!("it has {oldest} and {newest}")
        }))
        .remedy("Finish the upgrade with `rke up`.")),
    }
}

/// RKE's components must be able to read what keelson's write, so neither Kubernetes nor etcd gets another minor version.
pub fn images(
    cluster: &Cluster,
    hosts: &[RkeHost],
    api: &RkeApi,
    at_hand: &[SystemImages],
) -> Result<SystemImages, Finding> {
    let running = kubernetes_version(hosts, api)?;
    let minor = format!("{}.{}", running.major, running.minor);
    if Release::of(running).is_none() {
        let evidence = format!("keelson knows {}", Release::known());
        return Err(unsupported(
            format!("the cluster runs Kubernetes {running}"),
            evidence,
            format!("Upgrade it with RKE first. Or {NEW_CLUSTER}."),
        ));
    } else if let Some(asked) = cluster.kubernetes_version.filter(|asked| !asked.is_of_minor(running)) {
        return Err(differs(cluster, "kubernetes_version", &asked.to_string(), &format!("'{minor}'")));
    }
    let fitting = || at_hand.iter().filter(|images| images.kubernetes.same_minor(running));
    let asked = fitting()
        .find(|images| cluster.kubernetes_version.is_some_and(|asked| asked.is_met_by(images.kubernetes)));
    let images = asked.or(fitting().next()).ok_or_else(|| {
        Finding::error(Code::VersionNotAtHand, format!("no bundle at hand carries Kubernetes {minor}"))
            .evidence(format!("the cluster runs {running}, and is adopted on that minor version"))
            .remedy(format!("Use keelson's image for {minor}, or give that version's bundle with --bundle."))
    })?;
    match images.clone().overridden(&cluster.system_images).etcd().zip(api.etcd_versions.values().min()) {
        Some((ours, theirs)) if !ours.same_minor(*theirs) => Err(Finding::error(
            Code::VersionSkew,
            format!("RKE runs etcd {theirs}, and keelson would run {ours}"),
        )
        .evidence("RKE's could not take its data back")
        .remedy(format!("Name an image of etcd {}.{} in `system_images.etcd`.", theirs.major, theirs.minor))),
        _ => Ok(images.clone()),
    }
}

pub fn check_versions_stay(cluster: &Cluster, before: &State, next: &State) -> Result<(), Finding> {
    let (from, to) = (before.images.kubernetes, next.images.kubernetes);
    let is_etcd_kept =
        before.images.etcd().zip(next.images.etcd()).is_none_or(|(before, next)| before.same_minor(next));
    (from == to && is_etcd_kept).then_some(()).ok_or_else(|| {
        Finding::error(Code::AdoptionUnfinished, "no version changes during an adoption")
            .line(cluster.lines.of("kubernetes_version"))
            .evidence(format!("it began with the images for Kubernetes {from}"))
            .remedy(format!("Use those, with `kubernetes_version: {from}`, and upgrade after the commit."))
    })
}

/// While an adoption is open, a host may only leave the file, and only if it is lost.
pub fn changes_to_the_file(
    cluster: &Cluster,
    state: &State,
    open: &OpenAdoption,
    has_answered: impl Fn(&str) -> bool,
) -> Vec<Finding> {
    let refuse = |evidence: String| {
        Finding::error(Code::AdoptionUnfinished, "the nodes and the network cannot change during an adoption")
            .evidence(evidence)
            .remedy("Put it back in the file as it was, and change it after the commit.")
    };
    let changed = cluster
        .nodes
        .iter()
        .filter(|node| state.nodes.get(&node.name).is_none_or(|it| it.roles() != node.roles));
    let changed = changed.map(|node| refuse("it is new, or has other roles".to_owned()).host(&node.name));
    let departed = state.nodes.keys().filter(|name| cluster.node(name).is_none() && has_answered(name));
    let departed = departed.map(|name| {
        refuse("it has left the file, and still answers; switch it off if it is lost".to_owned()).host(name)
    });
    let network = (open.replaces_network != cluster.network.built_in.is_some())
        .then(|| refuse("`network.plugin` has changed".to_owned()));
    changed.chain(departed).chain(network).collect()
}
