//! A scratch kube-apiserver, on loopback and behind a random token, used as a decoder.

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use keelson_core::{Events, Finding, Secret, cause_chain};
use keelson_format::kubernetes::Place;
use keelson_format::scratch_failed;
use serde_json::Value;

use crate::restore::program;
use crate::restore::scratch::Server;

const NAME: &str = "kube-apiserver";

pub(crate) struct ApiServer {
    client: Client,
    /// The path of each resource's group and version.
    paths: BTreeMap<String, String>,
    _server: Server,
}

struct Client {
    http: reqwest::Client,
    url: String,
    token: Secret,
}

impl ApiServer {
    pub async fn start(
        directory: &Path,
        etcd: &str,
        encryption: Option<&Secret>,
        events: &Events,
    ) -> Result<Self, Finding> {
        let mut command = program::command(NAME)?;
        let (client, port) =
            prepare(directory, encryption).map_err(|error| scratch_failed(&std::io::Error::other(error)))?;
        command.args([format!("--etcd-servers={etcd}"), format!("--secure-port={port}")]).args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=server.crt",
            "--tls-private-key-file=server.key",
            "--token-auth-file=tokens.csv",
            "--anonymous-auth=false",
            "--service-account-issuer=https://scratch.invalid",
            "--service-account-key-file=server.crt",
            "--service-account-signing-key-file=server.key",
            "--watch-cache=false",
            "--enable-priority-and-fairness=false",
            "--etcd-compaction-interval=0",
        ]);
        command.args(encryption.map(|_| "--encryption-provider-config=encryption.yaml"));
        let server = Server::start(NAME, command, directory)?;
        let paths = server.until(|| client.discover(), Duration::ZERO, events).await?;
        Ok(Self { client, paths, _server: server })
    }

    pub async fn get(&self, place: &Place) -> Result<Value, String> {
        let path = self.paths.get(&place.kind).ok_or_else(|| format!("{NAME} does not serve this kind"))?;
        let scope = place.namespace.iter().flat_map(|namespace| ["namespaces", namespace]);
        self.client.get(path.split('/').chain(scope).chain([place.kind.as_str(), &place.name])).await
    }
}

/// Writes the server's files, and makes a client that trusts that server alone.
fn prepare(
    directory: &Path,
    encryption: Option<&Secret>,
) -> Result<(Client, u16), Box<dyn std::error::Error + Send + Sync>> {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()])?;
    let mut random = [0; 32];
    aws_lc_rs::rand::fill(&mut random)?;
    let token = Secret::new(hex::encode(random));
    std::fs::write(directory.join("server.crt"), issued.cert.pem())?;
    std::fs::write(directory.join("server.key"), issued.signing_key.serialize_pem())?;
    std::fs::write(
        directory.join("tokens.csv"),
        format!("{},keelson,keelson,system:masters\n", token.expose()),
    )?;
    std::fs::write(directory.join("encryption.yaml"), encryption.map_or("", Secret::expose))?;
    let trusted = reqwest::Certificate::from_der(issued.cert.der())?;
    let http = reqwest::Client::builder()
        .no_proxy()
        .tls_certs_only([trusted])
        .timeout(Duration::from_secs(30))
        .build()?;
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    Ok((Client { http, url: format!("https://127.0.0.1:{port}"), token }, port))
}

impl Client {
    async fn get(&self, path: impl IntoIterator<Item = &str>) -> Result<Value, String> {
        let mut url = reqwest::Url::parse(&self.url).map_err(|error| error.to_string())?;
        url.path_segments_mut().map_err(|()| "it has no address")?.extend(path);
        let answer = self.http.get(url).bearer_auth(self.token.expose()).send().await;
        let answer = answer.map_err(|error| cause_chain(&error))?;
        let (status, body) = (answer.status(), answer.bytes().await.map_err(|error| cause_chain(&error))?);
        match serde_json::from_slice::<Value>(&body) {
            Ok(value) if status.is_success() => Ok(value),
            other => Err(format!(
                "{status}: {}",
                other.unwrap_or_default()["message"].as_str().unwrap_or_default()
            )),
        }
    }

    /// The first group and version that serves a resource is its preferred one.
    async fn discover(&self) -> Result<BTreeMap<String, String>, String> {
        let each = |value: &Value| value.as_array().cloned().unwrap_or_default();
        let versions =
            each(&self.get(["apis"]).await?["groups"]).into_iter().flat_map(|group| each(&group["versions"]));
        let grouped: Vec<_> =
            versions.filter_map(|it| Some(format!("apis/{}", it["groupVersion"].as_str()?))).collect();
        // The index is whole from the start; the groups are registered one by one after it.
        let index = each(&self.get([]).await?["paths"]);
        let mut served = index.iter().filter_map(|path| path.as_str()?.strip_prefix('/'));
        let is_awaited = |path: &&str| {
            path.starts_with("apis/") && path.split('/').count() == 3 && !grouped.iter().any(|it| it == path)
        };
        if let Some(path) = served.find(is_awaited) {
            return Err(format!("{path} is not registered yet"));
        }
        let mut paths = BTreeMap::new();
        for path in ["api/v1".to_owned()].into_iter().chain(grouped) {
            for resource in each(&self.get(path.split('/')).await?["resources"]) {
                paths
                    .entry(resource["name"].as_str().unwrap_or_default().to_owned())
                    .or_insert_with(|| path.clone());
            }
        }
        Ok(paths)
    }
}
