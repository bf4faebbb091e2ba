//! One API server, spoken to in plain JSON.

use std::net::SocketAddr;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::Method;
use http_body_util::BodyExt;
use keelson_core::{Code, Finding, cause_chain, units};
use keelson_pki::Certificate;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::Value;

/// The server gives up on a request after a minute, and then says why.
const REQUEST_LIMIT: Duration = Duration::from_secs(65);
/// Its own checks of etcd take up to 15 s on a slow disk.
const READY_LIMIT: Duration = Duration::from_secs(20);

/// Why an API server is not ready.
#[derive(Debug, PartialEq)]
pub struct Unready {
    /// The server said so itself.
    pub answers: bool,
    pub reason: String,
}

#[derive(Clone)]
pub struct Api {
    pub client: kube::Client,
}

/// A request that failed, with its HTTP status if it got one.
#[derive(Debug)]
pub struct ApiError {
    pub status: Option<u16>,
    pub text: String,
}

impl ApiError {
    /// The server understood and said no; asking again would not help.
    pub fn is_final(&self) -> bool {
        matches!(self.status, Some(400 | 403 | 422))
    }

    /// `doing` completes "cannot …".
    pub fn finding(&self, doing: &str) -> Finding {
        Finding::error(Code::ApiRequestFailed, format!("cannot {doing}"))
            .evidence(&self.text)
            .remedy("Mend what the API server names, or run `keelson doctor`; then run the command again.")
    }

    fn of(error: &dyn std::error::Error) -> Self {
        Self { status: None, text: cause_chain(error) }
    }
}

impl Api {
    /// Built by hand, so that no proxy variable can capture it. The server's certificate must be for `name`, or
    /// else for the address.
    pub fn new(
        address: SocketAddr,
        name: Option<&str>,
        trusted: &str,
        admin: &Certificate,
    ) -> Result<Self, ApiError> {
        let mut config =
            kube::Config::new(format!("https://{address}").parse().map_err(|error| ApiError::of(&error))?);
        config.root_cert = Some(
            CertificateDer::pem_slice_iter(trusted.as_bytes()).flatten().map(|der| der.to_vec()).collect(),
        );
        config.auth_info.client_certificate_data = Some(STANDARD.encode(&admin.pem));
        config.auth_info.client_key_data = Some(STANDARD.encode(admin.key.expose()).into());
        config.connect_timeout = Some(Duration::from_secs(5));
        config.tls_server_name = name.map(str::to_owned);
        config.default_retry = false;
        Ok(Self { client: kube::Client::try_from(config).map_err(|error| ApiError::of(&error))? })
    }

    /// The error says which checks fail.
    pub async fn ready(&self) -> Result<(), Unready> {
        match self.exchange(Method::GET, "/readyz", Vec::new(), READY_LIMIT).await {
            Ok((200, _)) => Ok(()),
            Ok((status, body)) => {
                let body = String::from_utf8_lossy(&body);
                let failing = body.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next());
                let failing: Vec<_> = failing.collect();
                let more = failing
                    .get(2..)
                    .filter(|more| !more.is_empty())
                    .map(|more| format!(" and {} more", more.len()));
                let first = failing[..failing.len().min(2)].join(", ");
                let reason = format!("/readyz says {status}: {first}{}", more.unwrap_or_default());
                Err(Unready { answers: true, reason })
            }
            Err(error) => Err(Unready { answers: false, reason: error.text }),
        }
    }

    pub async fn get(&self, path: &str) -> Result<Option<Value>, ApiError> {
        absent_as_none(self.send(Method::GET, path, None).await)
    }

    pub async fn list(&self, path: &str) -> Result<Vec<Value>, ApiError> {
        Ok(self.page(path).await?.items)
    }

    pub async fn page(&self, path: &str) -> Result<Page, ApiError> {
        Page::of(self.send(Method::GET, path, None).await?)
    }

    pub async fn delete(&self, path: &str) -> Result<(), ApiError> {
        absent_as_none(self.send(Method::DELETE, path, None).await).map(drop)
    }

    /// A `PATCH` is a JSON merge patch.
    pub async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<Value, ApiError> {
        let body = body.map(|body| body.to_string().into_bytes()).unwrap_or_default();
        let (status, reply) = self.exchange(method, path, body, REQUEST_LIMIT).await?;
        parse_reply(status, &reply)
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        body: Vec<u8>,
        limit: Duration,
    ) -> Result<(u16, Vec<u8>), ApiError> {
        let kind = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(method).uri(path).header("content-type", kind);
        let request = request.body(body.into()).map_err(|error| ApiError::of(&error))?;
        let exchange = async {
            let response = self.client.send(request).await?;
            Ok::<_, kube::Error>((
                response.status().as_u16(),
                response.into_body().collect().await?.to_bytes().to_vec(),
            ))
        };
        match tokio::time::timeout(limit, exchange).await {
            Ok(reply) => reply.map_err(|error| ApiError::of(&error)),
            Err(_) => Err(ApiError {
                status: None,
                text: format!("no answer to {path} in {}", units::duration(limit)),
            }),
        }
    }
}

/// Some of a list's objects.
pub struct Page {
    pub items: Vec<Value>,
    /// The token that gives the next page. Empty on the last.
    pub next: String,
}

impl Page {
    /// A reply that is no list must not pass for an empty one: a drain would be done, and an old key unneeded.
    fn of(mut list: Value) -> Result<Self, ApiError> {
        let next = text(&list["metadata"]["continue"]).to_owned();
        match list.get_mut("items").map(Value::take) {
            Some(Value::Array(items)) => Ok(Self { items, next }),
            Some(Value::Null) => Ok(Self { items: Vec::new(), next }),
            _ => Err(ApiError { status: None, text: "the reply is not a list".to_owned() }),
        }
    }
}

fn parse_reply(status: u16, body: &[u8]) -> Result<Value, ApiError> {
    let reply = serde_json::from_slice::<Value>(body);
    if (200..300).contains(&status) {
        return reply
            .map_err(|error| ApiError { status: None, text: format!("the reply is not JSON: {error}") });
    }
    let reply = reply.unwrap_or_default();
    let causes = items(&reply["details"]["causes"]).map(|cause| text(&cause["message"]));
    let message = text(&reply["message"]);
    let said: Vec<_> = [message].into_iter().chain(causes.filter(|it| !message.contains(it))).collect();
    Err(ApiError { status: Some(status), text: format!("{status}: {}", said.join(" ")) })
}

pub fn absent_as_none(result: Result<Value, ApiError>) -> Result<Option<Value>, ApiError> {
    match result {
        Err(error) if error.status == Some(404) => Ok(None),
        other => other.map(Some),
    }
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// One of an object's `status.conditions`.
pub fn condition<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    items(&object["status"]["conditions"]).find(|condition| condition["type"] == kind)
}

pub fn is_ready(object: &Value) -> bool {
    condition(object, "Ready").is_some_and(|ready| ready["status"] == "True")
}

pub fn node_path(name: &str) -> String {
    format!("/api/v1/nodes/{name}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_that_is_cut_or_is_no_list_is_not_an_empty_list() {
        let listed =
            |body: &str| parse_reply(200, body.as_bytes()).and_then(Page::of).ok().map(|it| it.items.len());
        assert_eq!([listed(r#"{"items": [{}]}"#), listed(r#"{"items": []}"#)], [Some(1), Some(0)]);
        for body in ["", r#"{"items": [{}"#, "<html>", "{}", "null", r#"{"kind": "Status"}"#] {
            assert_eq!(listed(body), None, "{body}");
        }
    }
}
