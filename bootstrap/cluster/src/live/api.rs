//! One real API server.

use std::fmt::Debug;
use std::net::SocketAddr;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http_body_util::BodyExt;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, Pod, Secret};
use k8s_openapi::api::rbac::v1::{ClusterRole, ClusterRoleBinding};
use keelson_core::{cause_chain, units};
use keelson_etcd::Tls;
use keelson_plan::access;
use kube::api::{
    ApiResource, DeleteParams, DynamicObject, EvictParams, GroupVersionKind, ListParams, Patch, PatchParams,
    PostParams, Preconditions,
};
use kube::{Resource, ResourceExt};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::hosts::{Api, ApiError, Kind, Object, Pods, SecretName, SecretPage, Unready};

/// The server gives up on a request after a minute, and then says why.
const REQUEST_LIMIT: Duration = Duration::from_secs(65);
/// Its own checks of etcd take up to 15 s on a slow disk.
const READY_LIMIT: Duration = Duration::from_secs(20);
const SECRETS_IN_A_PAGE: u32 = 200;

#[derive(Clone)]
pub struct LiveApi {
    pub client: kube::Client,
    /// The same connection, for another program. It holds only while this run does.
    pub kubeconfig: keelson_core::Secret,
}

impl LiveApi {
    /// Built by hand, so that no proxy variable can capture it.
    pub(super) fn new(address: SocketAddr, tls: &Tls, name: Option<&str>) -> Result<Self, ApiError> {
        let mut config =
            kube::Config::new(format!("https://{address}").parse().map_err(|error| unanswered(&error))?);
        config.root_cert = Some(
            CertificateDer::pem_slice_iter(tls.ca.as_bytes()).flatten().map(|der| der.to_vec()).collect(),
        );
        config.auth_info.client_certificate_data = Some(STANDARD.encode(&tls.cert));
        config.auth_info.client_key_data = Some(STANDARD.encode(tls.key.expose()).into());
        config.connect_timeout = Some(Duration::from_secs(5));
        config.tls_server_name = name.map(str::to_owned);
        config.default_retry = false;
        let server = json!({"server": format!("https://{address}"), "certificate-authority-data": STANDARD.encode(&tls.ca), "tls-server-name": name});
        let user = json!({"client-certificate-data": STANDARD.encode(&tls.cert), "client-key-data": STANDARD.encode(tls.key.expose())});
        let kubeconfig = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "run",
            "clusters": [{"name": "run", "cluster": server}], "users": [{"name": "run", "user": user}],
            "contexts": [{"name": "run", "context": {"cluster": "run", "user": "run"}}],
        });
        let client = kube::Client::try_from(config).map_err(|error| unanswered(&error))?;
        Ok(Self { client, kubeconfig: keelson_core::Secret::new(kubeconfig.to_string()) })
    }

    fn all<K: Resource<DynamicType = ()>>(&self) -> kube::Api<K> {
        kube::Api::all(self.client.clone())
    }

    fn untyped(&self, kind: Kind, namespace: Option<&str>) -> kube::Api<DynamicObject> {
        let resource =
            ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(kind.group, "v1", ""), kind.plural);
        match namespace {
            Some(namespace) => kube::Api::namespaced_with(self.client.clone(), namespace, &resource),
            None => kube::Api::all_with(self.client.clone(), &resource),
        }
    }

    fn beside(&self, pod: &Pod) -> kube::Api<Pod> {
        kube::Api::namespaced(self.client.clone(), &pod.namespace().unwrap_or_default())
    }

    /// In all namespaces.
    pub async fn list<K>(&self, which: &ListParams) -> Result<Vec<K>, ApiError>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        Ok(call(self.all::<K>().list(which)).await?.items)
    }
}

impl Api for LiveApi {
    async fn ready(&self) -> Result<(), Unready> {
        let exchange = async {
            let request =
                http::Request::get("/readyz").body(Vec::new().into()).map_err(kube::Error::HttpError)?;
            let response = self.client.send(request).await?;
            Ok((response.status().as_u16(), response.into_body().collect().await?.to_bytes()))
        };
        match within(READY_LIMIT, exchange).await {
            Ok((200, _)) => Ok(()),
            Ok((status, body)) => {
                let failing = failing_checks(&String::from_utf8_lossy(&body));
                Err(Unready { answers: true, reason: format!("/readyz says {status}: {failing}") })
            }
            Err(error) => Err(Unready { answers: false, reason: error.text }),
        }
    }

    async fn nodes(&self) -> Result<Vec<Node>, ApiError> {
        self.list(&ListParams::default()).await
    }

    async fn node(&self, name: &str) -> Result<Option<Node>, ApiError> {
        call(self.all().get_opt(name)).await
    }

    async fn create_node(&self, node: &Node) -> Result<(), ApiError> {
        call(self.all().create(&PostParams::default(), node)).await.map(drop)
    }

    async fn patch_node(&self, name: &str, patch: &Value) -> Result<(), ApiError> {
        call(self.all::<Node>().patch(name, &PatchParams::default(), &Patch::Merge(patch))).await.map(drop)
    }

    async fn delete_node(&self, name: &str) -> Result<(), ApiError> {
        unless_absent(call(self.all::<Node>().delete(name, &DeleteParams::default())).await)
    }

    async fn lease_renewal(&self, node: &str) -> Result<Option<String>, ApiError> {
        let lease =
            call(kube::Api::<Lease>::namespaced(self.client.clone(), "kube-node-lease").get_opt(node))
                .await?;
        Ok(lease.and_then(|lease| Some(lease.spec?.renew_time?.0.to_string())))
    }

    async fn pods(&self, which: Pods<'_>) -> Result<Vec<Pod>, ApiError> {
        let which = match which {
            Pods::All => ListParams::default(),
            Pods::OnNode(node) => ListParams::default().fields(&format!("spec.nodeName={node}")),
            Pods::OfDns => {
                ListParams::default().fields("metadata.namespace=kube-system").labels("k8s-app=kube-dns")
            }
        };
        self.list(&which).await
    }

    async fn evict(&self, pod: &Pod, grace: Option<Duration>) -> Result<(), ApiError> {
        let eviction = EvictParams { delete_options: Some(deletion(pod, grace)), ..EvictParams::default() };
        unless_absent(call(self.beside(pod).evict(&pod.name_any(), &eviction)).await)
    }

    async fn delete_pod(&self, pod: &Pod, grace: Option<Duration>) -> Result<(), ApiError> {
        unless_absent(call(self.beside(pod).delete(&pod.name_any(), &deletion(pod, grace))).await)
    }

    async fn secrets(&self, only_tokens: bool, page: &str) -> Result<SecretPage, ApiError> {
        let which = ListParams {
            field_selector: only_tokens.then(|| "type=kubernetes.io/service-account-token".to_owned()),
            continue_token: (!page.is_empty()).then(|| page.to_owned()),
            ..ListParams::default().limit(SECRETS_IN_A_PAGE)
        };
        let list = call(self.all::<Secret>().list_metadata(&which)).await?;
        let secrets = list
            .iter()
            .map(|it| SecretName { namespace: it.namespace().unwrap_or_default(), name: it.name_any() });
        Ok(SecretPage { secrets: secrets.collect(), next: list.metadata.continue_.unwrap_or_default() })
    }

    async fn patch_secret(&self, secret: &SecretName, patch: &Value) -> Result<(), ApiError> {
        let secrets = kube::Api::<Secret>::namespaced(self.client.clone(), &secret.namespace);
        unless_absent(
            call(secrets.patch_metadata(&secret.name, &PatchParams::default(), &Patch::Merge(patch))).await,
        )
    }

    async fn has_access(&self) -> Result<bool, ApiError> {
        let (objects, digest) = access::objects();
        let ours = ListParams::default().labels(&format!("{}={digest}", access::LABEL));
        let (roles, bindings) =
            tokio::try_join!(self.list::<ClusterRole>(&ours), self.list::<ClusterRoleBinding>(&ours))?;
        Ok(roles.len() + bindings.len() == objects.len())
    }

    async fn objects(&self, kind: Kind) -> Result<Vec<Value>, ApiError> {
        match call(self.untyped(kind, None).list(&ListParams::default())).await {
            Err(error) if error.status == Some(404) => Ok(Vec::new()),
            listed => Ok(listed?.iter().map(|object| json!(object)).collect()),
        }
    }

    async fn object(&self, Object { kind, namespace, name }: Object<'_>) -> Result<Option<Value>, ApiError> {
        Ok(call(self.untyped(kind, namespace).get_opt(name)).await?.map(|object| json!(object)))
    }

    async fn patch_object(
        &self,
        Object { kind, namespace, name }: Object<'_>,
        patch: &Value,
    ) -> Result<(), ApiError> {
        unless_absent(
            call(self.untyped(kind, namespace).patch(name, &PatchParams::default(), &Patch::Merge(patch)))
                .await,
        )
    }

    async fn delete_object(&self, Object { kind, namespace, name }: Object<'_>) -> Result<(), ApiError> {
        unless_absent(call(self.untyped(kind, namespace).delete(name, &DeleteParams::background())).await)
    }
}

/// Of this very pod, and not of a successor with its name.
fn deletion(pod: &Pod, grace: Option<Duration>) -> DeleteParams {
    DeleteParams {
        grace_period_seconds: grace.map(|grace| u32::try_from(grace.as_secs()).unwrap_or(u32::MAX)),
        preconditions: Some(Preconditions { uid: pod.uid(), resource_version: None }),
        ..DeleteParams::default()
    }
}

fn failing_checks(readyz: &str) -> String {
    let failing: Vec<_> =
        readyz.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).collect();
    match failing.split_at_checked(2) {
        Some((first, more)) if !more.is_empty() => format!("{} and {} more", first.join(", "), more.len()),
        _ => failing.join(", "),
    }
}

async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    within(REQUEST_LIMIT, request).await
}

async fn within<T>(limit: Duration, request: impl Future<Output = kube::Result<T>>) -> Result<T, ApiError> {
    match tokio::time::timeout(limit, Box::pin(request)).await {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(kube::Error::Api(refusal))) => {
            let causes = refusal
                .details
                .iter()
                .flat_map(|details| &details.causes)
                .map(|cause| cause.message.as_str());
            let further = causes.filter(|cause| !refusal.message.contains(cause));
            let said: Vec<_> = [refusal.message.as_str()].into_iter().chain(further).collect();
            Err(ApiError {
                status: Some(refusal.code),
                text: format!("{}: {}", refusal.code, said.join(" ")),
            })
        }
        Ok(Err(error)) => Err(unanswered(&error)),
        Err(_) => Err(ApiError { status: None, text: format!("no answer in {}", units::duration(limit)) }),
    }
}

fn unanswered(error: &dyn std::error::Error) -> ApiError {
    ApiError { status: None, text: cause_chain(error) }
}

fn unless_absent<T>(result: Result<T, ApiError>) -> Result<(), ApiError> {
    match result {
        Err(error) if error.status != Some(404) => Err(error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A drain would be done, and an old key unneeded.
    #[test]
    fn a_reply_that_is_cut_or_is_no_list_is_not_an_empty_list() {
        let listed = |body: &str| {
            serde_json::from_str::<kube::core::ObjectList<Node>>(body).ok().map(|it| it.items.len())
        };
        assert_eq!([listed(r#"{"items": [{}]}"#), listed(r#"{"items": []}"#)], [Some(1), Some(0)]);
        for body in ["", r#"{"items": [{}"#, "<html>", "{}", "null", r#"{"kind": "Status"}"#] {
            assert_eq!(listed(body), None, "{body}");
        }
    }
}
