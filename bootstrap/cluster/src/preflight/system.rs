//! What a node needs of its kernel, engine, memory and resolver.

use keelson_core::node::{CNI_BIN_DIR, CNI_CONFIG_DIR, KUBELET_DIR, RUN_DIR};
use keelson_core::text::some_of;
use keelson_core::{Code, Finding, units};
use keelson_images::KubernetesVersion;
use keelson_plan::Resolver;
use keelson_spec::{Cluster, Role};

use super::ports;
use super::survey::Survey;

/// A little under 1.5 GiB and 512 MiB, since the kernel keeps some for itself.
const CONTROL_PLANE_MEMORY: u64 = 1400 << 20;
const WORKER_MEMORY: u64 = 400 << 20;

pub fn modules(cluster: &Cluster) -> Vec<&'static str> {
    let mut names = vec!["overlay", "nf_conntrack"];
    if cluster.network.built_in.is_some() {
        names.extend(["bridge", "br_netfilter", "veth", "nf_tables"]);
        // iptables needs these for the rules of host ports. Some distributions package them apart.
        names.extend(["nft_compat", "xt_comment", "xt_conntrack"]);
    }
    if cluster.network.built_in.as_ref().is_some_and(|network| network.enforce_policy) {
        names.extend(["sch_ingress", "cls_bpf"]);
    }
    names.extend(ports::overlay(cluster).map(|_| "vxlan"));
    names
}

pub fn check(cluster: &Cluster, survey: &Survey) -> Vec<Finding> {
    [
        rootless,
        snap,
        fapolicyd,
        localhost,
        cgroup_driver,
        cgroup_controllers,
        cgroup_v1,
        kernel_modules,
        swap,
        virtual_servers,
        memory,
        resolver,
        other_cni,
    ]
    .into_iter()
    .filter_map(|check| check(cluster, survey))
    .chain(docker_settings(cluster, survey))
    .collect()
}

/// What Docker is told and containerd cannot be. A pull that needs it fails, and says so.
fn docker_settings(cluster: &Cluster, survey: &Survey) -> Vec<Finding> {
    let engine = &survey.engine;
    let not_carried = |what: &str| {
        Finding::warning(Code::DockerSettingNotCarried, format!("pods do not get Docker's {what}"))
    };
    let mut findings = Vec::new();
    if !engine.insecure_ranges.is_empty() && cluster.containerd.registries.is_empty() {
        findings.push(
            not_carried("insecure ranges of addresses")
                .evidence(format!("`insecure-registries` has {}; containerd takes only names", some_of(&engine.insecure_ranges)))
                .remedy("List those registries in `services.containerd.registries`, with `http://` or `skip_verify`."),
        );
    }
    for registry in cluster.registries.iter().filter(|registry| registry.custom_ca.is_none()) {
        let host = registry.host();
        let is_plain_mirror =
            engine.registry_mirrors.iter().any(|url| url.starts_with(&format!("http://{host}/")));
        if (engine.insecure_registries.contains(host) || is_plain_mirror) && cluster.guards_login_of(host) {
            findings.push(
                not_carried(&format!("permission to reach {host} without verified TLS"))
                    .evidence("the file has a login for it, which would travel unprotected")
                    .remedy(
                        "In `private_registries`, give its `custom_ca`, or start its `url` with `http://`.",
                    ),
            );
        }
    }
    let is_given = |name: &str| {
        let mut names = cluster.containerd.env.iter().filter_map(|entry| entry.expose().split('=').next());
        names.any(|given| given.eq_ignore_ascii_case(name))
    };
    for (name, proxy) in [("HTTP_PROXY", &engine.http_proxy), ("HTTPS_PROXY", &engine.https_proxy)] {
        if proxy.as_ref().is_some_and(|url| url.contains('@')) && !is_given(name) {
            findings.push(
                not_carried(name)
                    .evidence("the proxy has a login, which Docker does not reveal")
                    .remedy(format!("Give `{name}` in `services.containerd.extra_env`.")),
            );
        }
    }
    findings
}

fn rootless(_: &Cluster, survey: &Survey) -> Option<Finding> {
    survey.engine.rootless.then(|| {
        Finding::error(
            Code::DockerRootless,
            "Docker runs rootless, and a node needs the host's network and mounts",
        )
        .evidence("`docker info` lists `rootless` among its security options")
        .remedy("Run Docker as root, and point `docker_socket` at that engine.")
    })
}

/// A node that stands already is not kept from being changed or mended.
pub fn refuse_new_node(survey: &Survey, finding: Finding) -> Finding {
    if survey.is_fresh() { finding } else { finding.into_warning() }
}

/// The snap calls every host's system Ubuntu Core, wherever its data is put.
fn snap(cluster: &Cluster, survey: &Survey) -> Option<Finding> {
    let engine = &survey.engine;
    (engine.root_dir.starts_with("/var/snap/") || engine.os.starts_with("Ubuntu Core")).then(|| {
        let message = format!("Docker is the snap, whose containers cannot mount {}", cluster.data_dir());
        let finding = Finding::error(Code::DockerSnap, message)
            .evidence(format!("it reports the system {} and the directory {}", engine.os, engine.root_dir))
            .remedy("Replace the snap with the distribution's package `docker.io`, or with Docker's own `docker-ce`.");
        refuse_new_node(survey, finding)
    })
}

fn fapolicyd(cluster: &Cluster, survey: &Survey) -> Option<Finding> {
    let allowed = survey.facts.fapolicyd_allows.as_ref()?;
    let needed =
        [cluster.data_dir().as_str(), RUN_DIR, CNI_BIN_DIR, KUBELET_DIR].map(|path| format!("{path}/"));
    let denied: Vec<_> =
        needed.iter().filter(|path| !allowed.iter().any(|start| path.starts_with(start.as_str()))).collect();
    let rules: Vec<_> = denied.iter().map(|path| format!("`allow perm=any all : dir={path}`")).collect();
    (!denied.is_empty()).then(|| {
        let finding = Finding::error(Code::FapolicydDenies, "fapolicyd would deny a node's programs")
            .evidence(format!("it enforces, and no rule allows {}", some_of(&denied)))
            .remedy(format!(
                "Put these lines in /etc/fapolicyd/rules.d/20-keelson.rules, and restart fapolicyd: {}.",
                rules.join(", ")
            ));
        refuse_new_node(survey, finding)
    })
}

fn localhost(_: &Cluster, survey: &Survey) -> Option<Finding> {
    survey.facts.lacks_localhost.then(|| {
        let finding = Finding::error(
            Code::LocalhostUnknown,
            "/etc/hosts does not give localhost the address 127.0.0.1",
        )
        .evidence(
            "containerd needs that name for `kubectl port-forward`, and starts no pod if the file is absent",
        )
        .remedy(r"As root, run `printf '\n127.0.0.1 localhost\n' >>/etc/hosts`.");
        refuse_new_node(survey, finding)
    })
}

fn cgroup_driver(cluster: &Cluster, survey: &Survey) -> Option<Finding> {
    let forced = cluster.kubelet.extras.args.get("cgroup-driver")?;
    (forced == "systemd" && !survey.facts.systemd).then(|| {
        Finding::error(
            Code::CgroupDriver,
            "the kubelet is told to use the systemd cgroup driver, and systemd is not running",
        )
        .component("kubelet")
        .evidence(format!("/run/systemd/system is absent; Docker uses {}", survey.engine.cgroup_driver))
        .remedy(
            "Remove `cgroup-driver` from `services.kubelet.extra_args`: keelson chooses one for each host.",
        )
        .line(cluster.lines.of("services.kubelet.extra_args.cgroup-driver"))
    })
}

fn cgroup_controllers(_: &Cluster, survey: &Survey) -> Option<Finding> {
    let present = &survey.facts.cgroup_controllers;
    let missing: Vec<_> =
        ["cpu", "cpuset", "memory", "pids"].into_iter().filter(|name| !present.contains(*name)).collect();
    (!missing.is_empty()).then(|| {
        Finding::error(Code::CgroupControllerMissing, format!("the kubelet needs the cgroup controllers {}", some_of(missing)))
            .evidence(format!("cgroup v{} has: {}", survey.engine.cgroup_version, Vec::from_iter(present.clone()).join(" ")))
            .remedy("Enable them on the kernel's command line (`cgroup_enable=memory`), or delegate them to this container.")
    })
}

fn cgroup_v1(cluster: &Cluster, survey: &Survey) -> Option<Finding> {
    let kubernetes = survey.kubernetes?;
    let flag = cluster.kubelet.extras.args.get("fail-cgroupv1").map(|value| value == "true");
    let field = cluster.kubelet.config.get("failCgroupV1").and_then(|value| value.as_bool());
    let refuses = flag.or(field).unwrap_or(kubernetes >= KubernetesVersion::new(1, 35, 0));
    (refuses && survey.engine.cgroup_version == 1).then(|| {
        Finding::error(
            Code::CgroupV1,
            format!("the kubelet of Kubernetes {kubernetes} would refuse this host's cgroup v1"),
        )
        .component("kubelet")
        .evidence("`docker info` gives the cgroup version 1")
        .remedy(
            "Boot the host with `systemd.unified_cgroup_hierarchy=1`, or set `failCgroupV1: false` in \
                 `services.kubelet.config`.",
        )
    })
}

fn kernel_modules(_: &Cluster, survey: &Survey) -> Option<Finding> {
    let (missing, kernel) = (&survey.measured.missing_modules, &survey.engine.kernel);
    (!missing.is_empty()).then(|| {
        Finding::error(Code::KernelModuleMissing, format!("the kernel lacks {}", some_of(missing)))
            .evidence(format!("neither loaded, nor built in, nor in /lib/modules/{kernel}"))
            .remedy(
                "Install the rest of this kernel's modules (`linux-modules-extra`, `kernel-modules-extra`).",
            )
    })
}

fn swap(cluster: &Cluster, survey: &Survey) -> Option<Finding> {
    let flag = cluster.kubelet.extras.args.get("fail-swap-on");
    (survey.facts.swap > 0 && flag.map_or(cluster.kubelet.fail_swap_on, |value| value == "true")).then(|| {
        Finding::error(Code::SwapOn, "swap is on, and the kubelet is told to refuse that")
            .component("kubelet")
            .evidence(format!("/proc/swaps lists {}", units::bytes(survey.facts.swap)))
            .remedy("Run `swapoff -a` and take it out of /etc/fstab, or set `services.kubelet.fail_swap_on: false`.")
            .line(cluster.lines.of("services.kubelet.extra_args.fail-swap-on").or(cluster.lines.of("services.kubelet.fail_swap_on")))
    })
}

fn virtual_servers(cluster: &Cluster, survey: &Survey) -> Option<Finding> {
    let flags = &cluster.kube_proxy.args;
    let mode = flags.get("proxy-mode")?;
    let deletes_them = mode == "nftables" || (mode == "ipvs" && !flags.contains_key("ipvs-exclude-cidrs"));
    (survey.facts.balances_load && deletes_them).then(|| {
        Finding::error(
            Code::ProxyModeHarmful,
            format!("in {mode} mode, kube-proxy would delete this host's virtual servers"),
        )
        .component("kube-proxy")
        .evidence("/proc/net/ip_vs lists some that are not kube-proxy's")
        .remedy(
            "Remove `proxy-mode` from the file. In IPVS mode, `ipvs-exclude-cidrs` spares their addresses.",
        )
        .line(cluster.lines.of("services.kubeproxy.extra_args.proxy-mode"))
    })
}

fn memory(_: &Cluster, survey: &Survey) -> Option<Finding> {
    let least = if survey.node.has(Role::ControlPlane) { CONTROL_PLANE_MEMORY } else { WORKER_MEMORY };
    (1..least).contains(&survey.engine.memory).then(|| {
        Finding::error(Code::MemoryLow, "this host has too little memory for its roles")
            .evidence(format!(
                "it has {}, and needs {}",
                units::bytes(survey.engine.memory),
                units::bytes(least)
            ))
            .remedy("Give it more memory, or fewer roles.")
    })
}

/// A host with no way out has no outside names to lose.
fn resolver(cluster: &Cluster, survey: &Survey) -> Option<Finding> {
    let facts = &survey.facts;
    let has_way_out = facts.routes.iter().any(|route| route.destination.prefix_len() == 0);
    let has_upstream = Resolver::choose(&facts.nameservers, &facts.resolved_nameservers).has_upstream();
    (has_way_out && !has_upstream && !facts.nameservers.is_empty() && cluster.dns.upstreams.is_empty()).then(
        || {
            Finding::warning(
                Code::ResolverLoopback,
                "this host's name servers are on its loopback or on IPv6, which pods cannot reach",
            )
            .evidence(format!("/etc/resolv.conf names {}", some_of(&facts.nameservers)))
            .remedy("Set `dns.upstreamnameservers`, or pods will resolve only the cluster's own names.")
        },
    )
}

/// containerd takes the first configuration by name. Multus puts itself there on purpose, and calls ours.
fn other_cni(cluster: &Cluster, survey: &Survey) -> Option<Finding> {
    cluster.network.built_in.as_ref()?;
    let is_read = |name: &&String| [".conf", ".conflist", ".json"].iter().any(|end| name.ends_with(end));
    let first = survey.measured.cni_files.iter().filter(is_read).min()?;
    (first.as_str() < "10-keelson.conflist" && !first.contains("multus")).then(|| {
        // Also on a node that stands: its new pods would be beyond keelson's NetworkPolicy rules.
        Finding::error(Code::CniConfigForeign, "another pod network's configuration would be used, not keelson's")
            .evidence(format!("{CNI_CONFIG_DIR}/{first} sorts before 10-keelson.conflist"))
            .remedy("Remove it if an earlier installation left it. If an addon brings the network, set `network.plugin: none`.")
    })
}
