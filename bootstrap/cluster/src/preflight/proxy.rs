//! Proxy variables. keelson and its components ignore them for cluster traffic; the user's kubectl does not.

use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use keelson_core::text::some_of;
use keelson_core::{Code, Finding};
use keelson_spec::{Cluster, Role};

use super::survey::Survey;

/// The proxy's URL is never shown: it may hold a password.
pub fn captures_cluster(
    cluster: &Cluster,
    surveys: &[Survey],
    variable: impl Fn(&str) -> Option<String>,
) -> Option<Finding> {
    let either = |name: &str| {
        variable(name).or_else(|| variable(&name.to_lowercase())).filter(|value| !value.is_empty())
    };
    either("HTTPS_PROXY")?;
    let exempt = either("NO_PROXY").unwrap_or_default();
    let mut servers: Vec<_> = match &cluster.api_address {
        Some(address) => address.split(':').next().map(str::to_owned).into_iter().collect(),
        None => {
            let planes = surveys.iter().filter(|survey| survey.node.has(Role::ControlPlane));
            planes
                .map(|survey| survey.node.address.clone())
                .chain(cluster.virtual_address.map(|it| it.to_string()))
                .collect()
        }
    };
    servers.retain(|server| !is_exempt(server, &exempt));
    (!servers.is_empty()).then(|| {
        Finding::warning(
            Code::ProxyCapturesCluster,
            "HTTPS_PROXY is set here, and kubectl would send the cluster's traffic to it",
        )
        .evidence(format!("NO_PROXY does not cover {}", some_of(&servers)))
        .remedy(format!(
            "keelson itself goes direct. For kubectl and helm, add {} to NO_PROXY.",
            servers.join(",")
        ))
    })
}

/// As Go reads `NO_PROXY`.
fn is_exempt(server: &str, no_proxy: &str) -> bool {
    let address = server.parse::<Ipv4Addr>().ok();
    let covers = |entry: &str| match entry.parse::<Ipv4Net>() {
        Ok(range) => address.is_some_and(|address| range.contains(&address)),
        Err(_) => {
            let name = entry.split(':').next().unwrap_or_default();
            let domain = format!(".{}", name.trim_start_matches(['*', '.']));
            name == "*" || name == server || (address.is_none() && server.ends_with(&domain))
        }
    };
    server == "localhost"
        || address.is_some_and(|address| address.is_loopback())
        || no_proxy.split(',').map(str::trim).any(covers)
}
