//! Kubeconfigs, and the administrator's beside the cluster file.

use keelson_core::node::API_PORT;
use keelson_core::{Code, Failure, Finding, Secret};
use keelson_pki::Request;
use keelson_plan::access::ADMINS;
use keelson_plan::state::ADMIN_LIFETIME;
use keelson_spec::Role;

use crate::Fleet;
use crate::hosts::{Api, Hosts, Kind};

/// Its rights come from a binding, and so can be taken away. It lasts for `lifetime` seconds.
pub async fn for_administrator<H: Hosts>(fleet: &Fleet<H>, lifetime: i64) -> Result<Secret, Failure> {
    check_admins_are_bound(fleet).await?;
    issue(fleet, &Request::client(fleet.standing()?.administrator(), Some(ADMINS)), lifetime).await
}

/// For `api_address`, or with a context for each control plane and the virtual address.
pub(crate) async fn issue<H: Hosts>(
    fleet: &Fleet<H>,
    holder: &Request,
    lifetime: i64,
) -> Result<Secret, Failure> {
    let (state, cluster) = (fleet.standing()?, &fleet.cluster);
    let url = |host: &str| {
        if host.contains(':') { format!("https://{host}") } else { format!("https://{host}:{API_PORT}") }
    };
    let mut nodes: Vec<_> = cluster.nodes_with(Role::ControlPlane).collect();
    nodes.sort_by_key(|node| !fleet.machines.contains_key(&node.name));
    let direct = nodes.into_iter().map(async |node| {
        let host = match fleet.addresses.get(&node.name) {
            Some(address) if !leads_elsewhere(&node.address).await => address.to_string(),
            _ => node.address.clone(),
        };
        (format!("{}-{}", cluster.name, node.name), url(&host))
    });
    let mut servers = futures::future::join_all(direct).await;
    // The current context has the cluster's name, as in RKE's.
    let shared = cluster.api_address.clone().or(cluster.virtual_address.map(|it| it.to_string()));
    let first = shared.as_deref().map(url).or_else(|| Some(servers.first()?.1.clone()));
    if cluster.api_address.is_some() || servers.len() == 1 {
        servers.clear();
    }
    servers.splice(0..0, first.map(|url| (cluster.name.clone(), url)));
    let certificate = fleet
        .hosts
        .keys()
        .issue(&state.kubernetes_ca.signer, holder, fleet.now(), lifetime)
        .map_err(Finding::from)?;
    let user = format!("{}-{}", holder.name, cluster.name);
    Ok(keelson_pki::kubeconfig(&servers, &state.kubernetes_ca.bundle(), &user, &certificate))
}

/// False for this machine's own loopback, and for a name that only SSH knows.
async fn leads_elsewhere(address: &str) -> bool {
    let found = tokio::net::lookup_host((address, API_PORT)).await;
    found.into_iter().flatten().any(|it| !it.ip().is_loopback())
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
    Ok(fleet.hosts.save_kubeconfig(&for_administrator(fleet, ADMIN_LIFETIME).await?)?)
}
