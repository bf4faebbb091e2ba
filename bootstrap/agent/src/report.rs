//! `GET /healthz` and `GET /network`, on loopback.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use keelson_core::node::{AgentConfig, NetworkReport, PeerReport, Reach};
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::network::{self, FarEnd, dns, echo, services};
use crate::policy;
use crate::tools::Tools;

/// Each node tries this many of the nodes that follow it by name, so a large cluster is covered without
/// every node trying every other.
const MOST_PEERS: usize = 32;
/// Of the `kubernetes` Service, which has the first address of the Service range.
const API_SERVICE_PORT: u16 = 443;
/// A node's firewall is open for this one.
const KUBELET_PORT: u16 = 10250;

#[derive(Clone)]
pub(crate) struct Sources {
    pub config: Arc<AgentConfig>,
    pub tools: Tools,
    pub network: watch::Receiver<network::Status>,
    pub policy: watch::Receiver<policy::Status>,
}

pub(crate) async fn serve(listener: TcpListener, sources: Sources) -> Infallible {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let sources = sources.clone();
        let service = service_fn(move |request| answer(request, sources.clone()));
        // A client may close its half once it has asked.
        let connection =
            http1::Builder::new().half_close(true).serve_connection(TokioIo::new(stream), service);
        tokio::spawn(connection);
    }
}

async fn answer(
    request: Request<hyper::body::Incoming>,
    sources: Sources,
) -> Result<Response<Full<Bytes>>, serde_json::Error> {
    let (status, kind, body) = match request.uri().path() {
        "/healthz" => (StatusCode::OK, "text/plain", b"ok\n".to_vec()),
        "/network" => {
            let skip_dns =
                request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "dns=0"));
            (StatusCode::OK, "application/json", serde_json::to_vec(&try_network(&sources, !skip_dns).await)?)
        }
        _ => (StatusCode::NOT_FOUND, "text/plain", b"the agent serves /healthz and /network\n".to_vec()),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    Ok(response)
}

async fn try_network(sources: &Sources, with_dns: bool) -> NetworkReport {
    let (network, policy) = (sources.network.borrow().clone(), sources.policy.borrow().clone());
    let not_ready = network.not_ready().or(policy.waiting);
    let policy_error = policy.error;
    let peers = following(&network.peers, &sources.config.node);
    let config = sources.config.clone();
    let tries = async move {
        let peers = join_all(peers.into_iter().map(|(node, canary)| async move {
            let reach = match canary {
                Ok(FarEnd::Canary(address)) => echo::reach((address, echo::PORT).into()).await,
                Ok(FarEnd::Tunnel(address)) => echo::answers((address, KUBELET_PORT).into()).await,
                Err(why) => Reach::Fails(why),
            };
            PeerReport { node, reach }
        }));
        let name = format!("kubernetes.default.svc.{}", config.dns_domain);
        let dns = async {
            if with_dns { dns::resolve((config.dns_address, 53).into(), &name).await.err() } else { None }
        };
        let api = async {
            let address = config.service_range.hosts().next()?;
            echo::accepts((address, API_SERVICE_PORT).into()).await.err()
        };
        tokio::join!(peers, api, dns)
    };
    let tried = async {
        match &network.canary {
            Some(canary) => canary.inside(tries).await.ok(),
            None if sources.config.network.is_none() => Some(tries.await),
            None => None,
        }
    };
    let (tried, services_error) = tokio::join!(tried, services::problem(&sources.tools));
    match tried {
        Some((peers, api_error, dns_error)) => {
            NetworkReport { not_ready, peers, services_error, api_error, dns_error, policy_error }
        }
        None => NetworkReport {
            not_ready: not_ready.or_else(|| Some("the pod network is being set up again".to_owned())),
            peers: Vec::new(),
            services_error,
            api_error: None,
            dns_error: with_dns.then(|| "not tried, since the pod network is not set up".to_owned()),
            policy_error,
        },
    }
}

/// `peers` are sorted by name.
fn following<T: Clone>(peers: &[(String, T)], own: &str) -> Vec<(String, T)> {
    let (before, after) = peers.split_at(peers.partition_point(|(name, _)| name.as_str() < own));
    let mut chosen: Vec<_> = after.iter().chain(before).take(MOST_PEERS).cloned().collect();
    chosen.sort_by(|left, right| left.0.cmp(&right.0));
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn in_a_large_cluster_every_node_is_tried_equally_often() {
        let names: Vec<_> = (0..100).map(|index| format!("node-{index:03}")).collect();
        let mut tried = std::collections::BTreeMap::new();
        for own in &names {
            let peers: Vec<_> =
                names.iter().filter(|name| *name != own).map(|name| (name.clone(), ())).collect();
            for (name, ()) in following(&peers, own) {
                *tried.entry(name).or_insert(0) += 1;
            }
        }
        assert_eq!(tried.into_values().collect::<Vec<_>>(), [MOST_PEERS; 100]);
    }
}
