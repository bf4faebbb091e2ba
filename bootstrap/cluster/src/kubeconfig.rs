//! The administrator's kubeconfig.

use keelson_core::node::API_PORT;
use keelson_core::{Code, Failure, Finding, Secret};
use keelson_plan::access::ADMINS;
use keelson_spec::Role;

use crate::Fleet;
use crate::hosts::{Api, Hosts, Kind};

/// A fresh admin kubeconfig: for `api_address`, or with a context for each control plane and the virtual address.
pub async fn issue<H: Hosts>(fleet: &Fleet<H>) -> Result<Secret, Failure> {
    check_admins_are_bound(fleet).await?;
    let (state, cluster) = (fleet.standing()?, &fleet.cluster);
    let url = |host: &str| {
        if host.contains(':') { format!("https://{host}") } else { format!("https://{host}:{API_PORT}") }
    };
    let mut nodes: Vec<_> = cluster.nodes_with(Role::ControlPlane).collect();
    nodes.sort_by_key(|node| !fleet.machines.contains_key(&node.name));
    let direct = nodes.into_iter().map(|node| {
        let is_loopback = node.address == "localhost"
            || node.address.parse::<std::net::IpAddr>().is_ok_and(|it| it.is_loopback());
        let reachable = fleet.addresses.get(&node.name).filter(|_| is_loopback).map(ToString::to_string);
        (format!("{}-{}", cluster.name, node.name), url(&reachable.unwrap_or_else(|| node.address.clone())))
    });
    let mut servers: Vec<_> = direct.collect();
    // The current context has the cluster's name, as in RKE's.
    let shared = cluster.api_address.clone().or(cluster.virtual_address.map(|it| it.to_string()));
    let first = shared.as_deref().map(url).or_else(|| Some(servers.first()?.1.clone()));
    if cluster.api_address.is_some() || servers.len() == 1 {
        servers.clear();
    }
    servers.splice(0..0, first.map(|url| (cluster.name.clone(), url)));
    let admin = state.kubeconfig_user(fleet.hosts.keys(), fleet.now()).map_err(Finding::from)?;
    let user = format!("kube-admin-{}", cluster.name);
    Ok(keelson_pki::kubeconfig(&servers, &state.kubernetes_ca.bundle(), &user, &admin))
}

/// A kubeconfig that may do nothing must not take the place of one that works. With the API down, neither does.
async fn check_admins_are_bound<H: Hosts>(fleet: &Fleet<H>) -> Result<(), Finding> {
    let Some(api) = fleet.ready_api().await.ok().filter(|_| fleet.cluster.api_server.rbac) else {
        return Ok(());
    };
    let binding = api
        .object(Kind::CLUSTER_ROLE_BINDINGS.named(ADMINS))
        .await
        .map_err(|error| error.finding("read the administrators' binding"))?;
    binding.map(drop).ok_or_else(|| {
        Finding::error(Code::AdminsNotBound, "a new kubeconfig would have no rights, so none was made")
            .evidence(format!("the cluster has no ClusterRoleBinding {ADMINS}"))
            .remedy("Run `keelson up`, which makes it.")
    })
}

/// Beside the cluster file.
pub async fn write<H: Hosts>(fleet: &Fleet<H>) -> Result<(), Failure> {
    Ok(fleet.hosts.save_kubeconfig(&issue(fleet).await?)?)
}
