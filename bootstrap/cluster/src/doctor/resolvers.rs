//! Whether pods still have the name servers that their hosts have.

use keelson_core::node::files_link;
use keelson_core::text::some_of;
use keelson_core::{Code, Finding};
use keelson_host::Facts;
use keelson_plan::Resolver;

use super::Look;
use crate::{Fleet, Machine, each};

/// Where containerd keeps each pod's `hostname` and `resolv.conf`.
const SANDBOXES: &str = "containerd/io.containerd.grpc.v1.cri/sandboxes";

pub(super) async fn check(fleet: &Fleet) -> Look {
    if fleet.cluster.kubelet.extras.args.contains_key("resolv-conf") {
        return Look::new("set by the cluster file", []);
    }
    let dns_follows_host = fleet.cluster.dns.built_in && fleet.cluster.dns.upstreams.is_empty();
    let looks: Vec<_> = fleet.listed().map(|machine| on(machine, dns_follows_host)).collect();
    Look::new("pods have their hosts' name servers", each(looks).await.into_iter().flatten())
}

async fn on(machine: &Machine, dns_follows_host: bool) -> Option<Finding> {
    let config = text(machine, &format!("{}/kubelet.json", files_link("kubelet"))).await?;
    let config: serde_json::Value = serde_json::from_str(&config).ok()?;
    let for_new_pods = servers(&text(machine, config["resolvConf"].as_str()?).await.unwrap_or_default());
    let of_dns = if dns_follows_host { servers_of_dns_pod(machine).await } else { None };
    Some(judge(&machine.facts, &for_new_pods, of_dns.as_deref())?.host(machine.name()))
}

async fn text(machine: &Machine, path: &str) -> Option<String> {
    String::from_utf8(machine.host.probe.read(path).await.ok()??).ok()
}

/// A pod keeps the copy that it was started with.
async fn servers_of_dns_pod(machine: &Machine) -> Option<Vec<String>> {
    let directory = &machine.path(SANDBOXES);
    let sandboxes = machine.host.probe.list(directory).await.ok()?;
    let looks = sandboxes.into_iter().map(|sandbox| async move {
        let hostname = text(machine, &format!("{directory}/{}/hostname", sandbox.name)).await?;
        hostname.strip_prefix("coredns-")?;
        text(machine, &format!("{directory}/{}/resolv.conf", sandbox.name)).await
    });
    let copies: Vec<_> = each(looks).await.into_iter().flatten().collect();
    (!copies.is_empty()).then(|| servers(&copies.join("\n")))
}

fn servers(resolv_conf: &str) -> Vec<String> {
    let server = |line: &str| {
        Some(line.trim_start().strip_prefix("nameserver")?.split_whitespace().next()?.to_owned())
    };
    resolv_conf.lines().filter_map(server).collect()
}

fn judge(facts: &Facts, for_new_pods: &[String], of_dns: Option<&[String]>) -> Option<Finding> {
    let wanted = match Resolver::choose(&facts.nameservers, &facts.resolved_nameservers) {
        Resolver::Host => facts.nameservers.clone(),
        Resolver::Resolved => facts.resolved_nameservers.clone(),
        Resolver::Only(servers) => servers,
    };
    let list = |servers: &[String]| if servers.is_empty() { "none".to_owned() } else { some_of(servers) };
    let finding = Finding::error(
        Code::ResolverChanged,
        "the host's name servers have changed since its node was set up",
    );
    let evidence =
        |who, servers| format!("the host has {}; {who} {}", list(&facts.nameservers), list(servers));
    let restart_dns = "`keelson kubectl -n kube-system rollout restart deployment coredns`";
    if for_new_pods != wanted {
        let loops = for_new_pods
            .iter()
            .any(|server| server.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_loopback()));
        let finding = finding
            .evidence(evidence("new pods get", for_new_pods))
            .remedy(format!("Run `keelson up`, which follows the change, and then {restart_dns}."));
        // CoreDNS would forward to itself at its next start, and exit.
        return Some(if loops { finding } else { finding.into_warning() });
    }
    let stale =
        of_dns.filter(|old| !wanted.is_empty() && !old.iter().any(|server| wanted.contains(server)))?;
    Some(
        finding
            .evidence(evidence("CoreDNS still asks", stale))
            .remedy(format!("Run {restart_dns}."))
            .into_warning(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rewritten_file_is_an_error_only_where_dns_would_loop() {
        let list = |text: &str| text.split_whitespace().map(str::to_owned).collect::<Vec<_>>();
        for (host, new_pods, dns_pod, is_error) in [
            ("192.0.2.1", "192.0.2.1", "192.0.2.1", None),
            ("127.0.0.11", "", "", None),
            ("127.0.0.53", "127.0.0.53", "192.0.2.1", Some(true)),
            ("192.0.2.1", "", "", Some(false)),
            ("192.0.2.2", "192.0.2.2", "192.0.2.1", Some(false)),
        ] {
            let facts = Facts { nameservers: list(host), ..Facts::default() };
            let finding = judge(&facts, &list(new_pods), Some(&list(dns_pod)));
            assert_eq!(finding.map(|finding| finding.is_error()), is_error, "{host}");
        }
    }
}
