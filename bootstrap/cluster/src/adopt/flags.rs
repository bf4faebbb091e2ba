//! Where RKE's containers run with other settings than the file gives. What runs outranks the file. Pure.

use keelson_core::{Code, Finding};
use keelson_plan::Component;
use keelson_plan::state::rke_container::*;
use keelson_spec::{Cluster, Extras};

use super::survey::{ADMISSION_FILE, RkeHost};

/// The flags that RKE sets by itself, in any component, and for which keelson has its own.
const RKES_OWN: &str = "address admission-control-config-file advertise-address advertise-client-urls allocate-node-cidrs \
    allow-privileged allow-untagged-cloud anonymous-auth api-audiences audit-log-format audit-log-maxage audit-log-maxbackup \
    audit-log-maxsize audit-log-path audit-policy-file authentication-kubeconfig authentication-token-webhook \
    authentication-token-webhook-cache-ttl authentication-token-webhook-config-file authorization-kubeconfig \
    authorization-mode bind-address cert-file cgroup-driver cgroups-per-qos cipher-suites client-ca-file client-cert-auth \
    cloud-config cloud-provider cluster-cidr cluster-dns cluster-domain configure-cloud-routes container-runtime-endpoint \
    data-dir election-timeout enable-admission-plugins enable-hostpath-provisioner encryption-provider-config \
    enforce-node-allocatable etcd-cafile etcd-certfile etcd-keyfile etcd-prefix etcd-servers event-qps \
    experimental-initial-corrupt-check fail-swap-on healthz-bind-address heartbeat-interval hostname-override \
    initial-advertise-peer-urls initial-cluster initial-cluster-state initial-cluster-token key-file kubeconfig \
    kubelet-certificate-authority kubelet-client-certificate kubelet-client-key kubelet-preferred-address-types leader-elect \
    listen-client-urls listen-peer-urls make-iptables-util-chains name node-ip node-monitor-grace-period peer-cert-file \
    peer-client-cert-auth peer-key-file peer-trusted-ca-file pod-infra-container-image profiling proxy-client-cert-file \
    proxy-client-key-file read-only-port register-with-taints requestheader-allowed-names requestheader-client-ca-file \
    requestheader-extra-headers-prefix requestheader-group-headers requestheader-username-headers resolv-conf root-ca-file \
    root-dir runtime-config secure-port service-account-issuer service-account-key-file service-account-lookup \
    service-account-private-key-file service-account-signing-key-file service-cluster-ip-range service-node-port-range \
    storage-backend streaming-connection-idle-timeout terminated-pod-gc-threshold tls-cert-file tls-cipher-suites \
    tls-private-key-file trusted-ca-file use-service-account-credentials v volume-plugin-dir";

/// Those that RKE names, and an API server has on by itself.
const USUAL_PLUGINS: &str = "NamespaceLifecycle LimitRanger ServiceAccount DefaultStorageClass DefaultTolerationSeconds \
    MutatingAdmissionWebhook ValidatingAdmissionWebhook ResourceQuota NodeRestriction Priority TaintNodesByCondition \
    PersistentVolumeClaimResize PodSecurity";

fn extras(cluster: &Cluster, component: Component) -> Option<&Extras> {
    Some(match component {
        Component::Etcd => &cluster.etcd,
        Component::ApiServer => &cluster.api_server.extras,
        Component::ControllerManager => &cluster.controller_manager,
        Component::Scheduler => &cluster.scheduler,
        Component::Kubelet => &cluster.kubelet.extras,
        Component::Proxy => &cluster.kube_proxy,
        _ => return None,
    })
}

/// They are the same on most hosts, so none names its host.
pub fn differences(cluster: &Cluster, host: &RkeHost) -> Vec<Finding> {
    let mut findings = settings(cluster, host);
    for component in Component::ALL {
        let container = component.rke_counterpart().and_then(|name| host.containers.get(name));
        let (Some(container), Some(extras), Some(service)) =
            (container, extras(cluster, component), component.service_key())
        else {
            continue;
        };
        let flags = container.arguments.iter().filter_map(|argument| argument.strip_prefix("--"));
        let mut dropped = Vec::new();
        for (flag, value) in flags.map(|flag| flag.split_once('=').unwrap_or((flag, "true"))) {
            let key = format!("services.{service}.extra_args.{flag}");
            let is_in_file = cluster.lines.of(&key).is_some() || extras.repeated_args.contains_key(flag);
            match extras.args.get(flag) {
                // RKE adds to this one, and the kubelet's entry script to that.
                Some(_)
                    if matches!(flag, "enable-admission-plugins" | "resolv-conf")
                        || extras.repeated_args.contains_key(flag) => {}
                Some(ours) if ours != value => findings.push(differs(cluster, &key, ours, value)),
                Some(_) => {}
                None if is_in_file
                    || value.contains("/etc/kubernetes/ssl/kube-")
                    || RKES_OWN.split(' ').any(|own| own == flag) => {}
                None => dropped.push(format!("--{flag}")),
            }
        }
        dropped.sort();
        findings.extend((!dropped.is_empty()).then(|| {
            Finding::error(Code::RkeFlagDropped, format!("RKE's {component} has flags that the file does not give"))
                .evidence(dropped.join(" "))
                .remedy(format!(
                    "Copy them from `docker inspect {component}` into `services.{service}.extra_args`. To go without, add rke-flag-dropped to `waived_checks`."
                ))
        }));
    }
    findings
}

pub fn differs(cluster: &Cluster, key: &str, ours: &str, theirs: &str) -> Finding {
    Finding::error(Code::RkeFileDiffers, format!("`{key}` is not what RKE runs with"))
        .line(cluster.lines.of(key))
        .evidence(format!("the file gives {ours}, and the cluster has {theirs}"))
        .remedy(format!("Set it to {theirs}. It can be changed after the commit, if at all."))
}

/// The flags that RKE derives from keys of the file.
fn settings(cluster: &Cluster, host: &RkeHost) -> Vec<Finding> {
    let (network, api) = (&cluster.network, &cluster.api_server);
    let mut findings = Vec::new();
    let mut compare = |key: &str, ours: String, theirs: Option<String>| {
        findings.extend(
            theirs.filter(|theirs| *theirs != ours).map(|theirs| differs(cluster, key, &ours, &theirs)),
        );
    };
    let flag = |container, name| host.flag(container, name).map(str::to_owned);
    // A second range has a refusal of its own.
    let range = |container, name| {
        host.flag(container, name)?.parse::<ipnet::Ipv4Net>().ok().map(|it| it.trunc().to_string())
    };
    compare(
        "services.kube-api.service_cluster_ip_range",
        network.service_range.to_string(),
        range(API_SERVER, "service-cluster-ip-range"),
    );
    compare(
        "services.kube-controller.cluster_cidr",
        network.pod_range.to_string(),
        range(CONTROLLER_MANAGER, "cluster-cidr"),
    );
    let ports = format!("{}-{}", network.node_ports.0, network.node_ports.1);
    compare("services.kube-api.service_node_port_range", ports, flag(API_SERVER, "service-node-port-range"));
    let domain = flag(KUBELET, "cluster-domain").map(|domain| domain.trim_end_matches('.').to_owned());
    compare("services.kubelet.cluster_domain", cluster.dns.domain.clone(), domain);
    // NodeLocal DNSCache also answers at the Service's address.
    let dns = flag(KUBELET, "cluster-dns").filter(|address| !address.starts_with("169.254."));
    compare("services.kubelet.cluster_dns_server", cluster.dns.address.to_string(), dns);
    for (name, rkes) in [("service-account-issuer", "rke"), ("api-audiences", "unknown")] {
        let ours = api.extras.args.get(name).map_or(rkes, String::as_str);
        compare(
            &format!("services.kube-api.extra_args.{name}"),
            ours.to_owned(),
            flag(API_SERVER, name).filter(|_| {
                !api.extras.args.contains_key(name) && !api.extras.repeated_args.contains_key(name)
            }),
        );
    }
    let Some(server) = host.containers.get(API_SERVER) else { return findings };
    let mode = |is_rbac: bool| if is_rbac { "rbac" } else { "none" }.to_owned();
    let theirs = server.flag("authorization-mode").is_some_and(|modes| modes.contains("RBAC"));
    compare(
        "authorization.mode",
        mode(api.rbac),
        Some(mode(theirs)).filter(|_| server.flag("authorization-config").is_none()),
    );

    // Protection that runs must not be lost. What the file adds is the operator's wish.
    let mut require = |key: &str, is_in_file: bool, runs: bool, value: &str| {
        compare(key, "nothing".to_owned(), (runs && !is_in_file).then(|| value.to_owned()))
    };
    let given = |name: &str| api.extras.args.contains_key(name);
    let webhook = "authentication-token-webhook-config-file";
    require(
        "authentication.strategy",
        api.webhook.is_some() || given(webhook),
        server.flag(webhook).is_some(),
        "x509|webhook",
    );
    require(
        "services.kube-api.audit_log.enabled",
        api.audit.is_some() || given("audit-log-path"),
        server.flag("audit-log-path").is_some(),
        "true",
    );
    let is_restricted =
        host.files.get(ADMISSION_FILE).is_some_and(|file| file.expose().contains("enforce: restricted"));
    let has_admission = api.admission.is_some() || given("admission-control-config-file");
    require(
        "services.kube-api.pod_security_configuration",
        api.restricted_pods || has_admission,
        is_restricted,
        "restricted",
    );
    let listed = api.extras.args.get("enable-admission-plugins").map_or("", String::as_str);
    for plugin in server.flag("enable-admission-plugins").unwrap_or_default().split(',').map(str::trim) {
        let is_in_file = listed.split(',').any(|it| it.trim() == plugin)
            || USUAL_PLUGINS.split(' ').any(|it| it == plugin);
        match plugin {
            "" => {}
            "AlwaysPullImages" => require(
                "services.kube-api.always_pull_images",
                is_in_file || api.always_pull_images,
                true,
                "true",
            ),
            "EventRateLimit" => require(
                "services.kube-api.event_rate_limit.enabled",
                is_in_file || has_admission || api.event_rate_limit.is_some(),
                true,
                "true",
            ),
            _ => require("services.kube-api.extra_args.enable-admission-plugins", is_in_file, true, plugin),
        }
    }
    findings
}
