//! Relays the metrics of components on loopback, to the bearers of tokens that may get `/metrics` in the cluster.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::authorization::v1::{NonResourceAttributes, SelfSubjectAccessReview};
use keelson_core::cause_chain;
use keelson_core::node::{AgentConfig, METRICS_PORT};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use crate::trouble::Trouble;

/// The agent's other work must not starve for what anyone on the network can ask of it.
const MOST_CONNECTIONS: usize = 64;
const HANDSHAKE: Duration = Duration::from_secs(2);
const LONGEST_SCRAPE: Duration = Duration::from_secs(15);
/// A scraper is still waiting when a silent API server has been given up on.
const LONGEST_REVIEW: Duration = Duration::from_secs(3);
const REVIEW_HOLDS: Duration = Duration::from_secs(60);
/// etcd's metrics matter most while the API is down.
const REVIEW_HOLDS_IN_OUTAGE: Duration = Duration::from_secs(3600);

pub(crate) struct Relay {
    config: Arc<AgentConfig>,
    /// With the cluster's CA, and without the agent's own identity.
    api: kube::Config,
    tls: TlsAcceptor,
    /// When each token was last allowed, by its digest.
    allowed: Mutex<HashMap<Vec<u8>, Instant>>,
}

struct Refusal {
    status: StatusCode,
    why: String,
}

fn refusal(status: StatusCode, why: impl Into<String>) -> Refusal {
    Refusal { status, why: why.into() }
}

impl Relay {
    pub fn new(config: Arc<AgentConfig>, mut api: kube::Config, identity: &Path) -> Result<Self> {
        let unreadable = || format!("cannot read {}", identity.display());
        let chain = vec![CertificateDer::from_pem_file(identity).with_context(unreadable)?];
        let key = PrivateKeyDer::from_pem_file(identity).with_context(unreadable)?;
        let tls = rustls::ServerConfig::builder_with_provider(Arc::new(
            rustls::crypto::aws_lc_rs::default_provider(),
        ))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
        api.auth_info = Default::default();
        Ok(Self { config, api, tls: Arc::new(tls).into(), allowed: Mutex::default() })
    }

    /// Pods do not depend on it, so it never ends the agent.
    pub async fn run(self) -> Infallible {
        let (relay, mut trouble) = (Arc::new(self), Trouble::default());
        loop {
            let Err(error) = relay.listen().await;
            trouble.note("metrics", Some(format!("port {METRICS_PORT}: {error}")));
            sleep(Duration::from_secs(1)).await;
        }
    }

    async fn listen(self: &Arc<Self>) -> Result<Infallible> {
        let listener = TcpListener::bind((self.config.address, METRICS_PORT)).await?;
        let room = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        loop {
            let place = room.clone().acquire_owned().await?;
            let conversation = timeout(LONGEST_SCRAPE, self.clone().converse(listener.accept().await?.0));
            tokio::spawn(async move {
                // A caller that hangs up or stays silent is no trouble of the node's.
                let _ = conversation.await;
                drop(place);
            });
        }
    }

    async fn converse(self: Arc<Self>, stream: TcpStream) -> Result<()> {
        let stream = timeout(HANDSHAKE, self.tls.accept(stream)).await??;
        let service =
            service_fn(|request| async { Ok::<_, Infallible>(respond(self.metrics(request).await)) });
        Ok(http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service).await?)
    }

    async fn metrics(&self, request: Request<Incoming>) -> Result<String, Refusal> {
        let given = request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let token = given.and_then(|value| value.strip_prefix("Bearer "));
        let token = token.ok_or_else(|| refusal(StatusCode::UNAUTHORIZED, "give a bearer token"))?;
        self.authorize(token).await?;
        let url =
            request.uri().path().strip_prefix("/metrics/").and_then(|name| self.config.metrics.get(name));
        let url = url.ok_or_else(|| {
            let paths: Vec<_> = self.config.metrics.keys().map(|name| format!("/metrics/{name}")).collect();
            refusal(StatusCode::NOT_FOUND, format!("this node serves {}", paths.join(", ")))
        })?;
        let fetch = async {
            // Those with TLS check the token themselves. The others must not see it.
            let mut config =
                if url.starts_with("https:") { self.as_bearer_of(token) } else { self.api.clone() };
            config.cluster_url = url.parse()?;
            anyhow::Ok(
                kube::Client::try_from(config)?
                    .request_text(Request::get("/metrics").body(Vec::new())?)
                    .await?,
            )
        };
        fetch.await.map_err(|error| refusal(StatusCode::BAD_GATEWAY, cause_chain(&*error)))
    }

    fn as_bearer_of(&self, token: &str) -> kube::Config {
        let mut config = self.api.clone();
        config.auth_info.token = Some(token.to_owned().into());
        config
    }

    fn allowed(&self) -> MutexGuard<'_, HashMap<Vec<u8>, Instant>> {
        let mut allowed = self.allowed.lock().unwrap_or_else(PoisonError::into_inner);
        allowed.retain(|_, since| since.elapsed() < REVIEW_HOLDS_IN_OUTAGE);
        allowed
    }

    async fn authorize(&self, token: &str) -> Result<(), Refusal> {
        let key = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        let age = self.allowed().get(&key).map(Instant::elapsed);
        if age.is_some_and(|age| age < REVIEW_HOLDS) {
            return Ok(());
        }
        let refused = match timeout(LONGEST_REVIEW, self.review(token)).await {
            Ok(Ok(true)) => {
                self.allowed().insert(key, Instant::now());
                return Ok(());
            }
            Ok(Ok(false)) => refusal(StatusCode::FORBIDDEN, "this token may not get /metrics"),
            Ok(Err(kube::Error::Api(status))) if matches!(status.code, 401 | 403) => {
                refusal(StatusCode::UNAUTHORIZED, "the API server does not accept this token")
            }
            _ if age.is_some() => return Ok(()),
            _ => refusal(StatusCode::SERVICE_UNAVAILABLE, "no API server can check this token"),
        };
        self.allowed().remove(&key);
        Err(refused)
    }

    /// The token asks about itself, so the agent needs no right for it.
    async fn review(&self, token: &str) -> kube::Result<bool> {
        let mut review = SelfSubjectAccessReview::default();
        review.spec.non_resource_attributes =
            Some(NonResourceAttributes { path: Some("/metrics".into()), verb: Some("get".into()) });
        let reviews = kube::Api::all(kube::Client::try_from(self.as_bearer_of(token))?);
        Ok(reviews.create(&Default::default(), &review).await?.status.is_some_and(|status| status.allowed))
    }
}

fn respond(outcome: Result<String, Refusal>) -> Response<Full<Bytes>> {
    let status = outcome.as_ref().map_or_else(|refusal| refusal.status, |_| StatusCode::OK);
    let mut response = Response::new(Full::from(outcome.unwrap_or_else(|refusal| refusal.why + "\n")));
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4"));
    response
}
