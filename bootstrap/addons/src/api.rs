//! Single requests to the API server, on untyped objects. Retrying is the callers' business.

use std::collections::HashMap;
use std::time::Duration;

use http::Method;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use keelson_core::{Pace, cause_chain, units};
use kube::core::Selector;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

use crate::json::Fields;
use crate::object::Id;

/// A request on a dead connection is given up early enough to try another within the deadline.
const READ_LIMIT: Duration = Duration::from_secs(15);
/// Admission webhooks may take 30 s.
const WRITE_LIMIT: Duration = Duration::from_secs(35);
/// Hundreds of objects of a kind that is not served yet share one question.
const DISCOVERY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub(crate) enum ApiError {
    #[error("{message}")]
    Status { code: u16, message: String },
    #[error("the API server does not answer: {0}")]
    NoAnswer(String),
    #[error("the API server does not answer: silent for {0}")]
    Silent(String),
    #[error("the cluster serves no kind {kind} in {api_version}")]
    NotServed { api_version: String, kind: String },
}

impl ApiError {
    fn is_not_found(&self) -> bool {
        matches!(self, Self::Status { code: 404, .. })
    }
}

/// Where the objects of one kind are served.
pub(crate) struct Resource {
    base: String,
    plural: String,
    pub namespaced: bool,
}

impl Resource {
    pub fn path(&self, id: &Id) -> String {
        let scope =
            if self.namespaced { format!("/namespaces/{}", escape(&id.namespace)) } else { String::new() };
        format!("{}{scope}/{}/{}", self.base, self.plural, escape(&id.name))
    }
}

pub(crate) struct Api {
    client: kube::Client,
    pace: Pace,
    discovered: Mutex<HashMap<String, (Instant, Value)>>,
}

impl Api {
    pub fn new(client: &kube::Client, pace: &Pace) -> Self {
        Self { client: client.clone(), pace: pace.clone(), discovered: Mutex::default() }
    }

    async fn send(&self, method: Method, path: &str, body: Option<&Value>) -> Result<String, ApiError> {
        let limit =
            if method == Method::GET { READ_LIMIT } else { WRITE_LIMIT } + self.pace.get().commit * 20;
        let content =
            if method == Method::PATCH { "application/apply-patch+yaml" } else { "application/json" };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header(http::header::CONTENT_TYPE, content)
            .body(body.map(encode).unwrap_or_default())
            .map_err(|error| ApiError::Status { code: 400, message: error.to_string() })?;
        match timeout(limit, self.client.request_text(request)).await {
            Ok(Ok(text)) => Ok(text),
            Ok(Err(kube::Error::Api(status))) => {
                Err(ApiError::Status { code: status.code, message: status.message })
            }
            Ok(Err(error)) => Err(ApiError::NoAnswer(cause_chain(&error))),
            Err(_) => Err(ApiError::Silent(units::duration(limit))),
        }
    }

    pub async fn text(&self, path: &str) -> Result<String, ApiError> {
        self.send(Method::GET, path, None).await
    }

    pub async fn get(&self, path: &str) -> Result<Option<Value>, ApiError> {
        match self.text(path).await {
            Ok(text) => decode(&text).map(Some),
            Err(error) if error.is_not_found() => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub async fn list(&self, path: &str) -> Result<Vec<Value>, ApiError> {
        match self.get(path).await?.as_mut().and_then(|list| list.get_mut("items")) {
            Some(Value::Array(items)) => Ok(std::mem::take(items)),
            _ => Ok(Vec::new()),
        }
    }

    /// Gives the object as it now is.
    pub async fn apply(&self, path: &str, body: &Value) -> Result<Value, ApiError> {
        let path = format!("{path}?fieldManager=keelson&force=true");
        decode(&self.send(Method::PATCH, &path, Some(body)).await?)
    }

    /// Deletes the object that was seen, and no later one of its name.
    pub async fn delete(&self, path: &str, seen: &Value, propagation: &str) -> Result<(), ApiError> {
        let options =
            json!({"propagationPolicy": propagation, "preconditions": {"uid": seen["metadata"]["uid"]}});
        match self.send(Method::DELETE, path, Some(&options)).await {
            Err(error) if !error.is_not_found() => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn resource(&self, api_version: &str, kind: &str) -> Result<Resource, ApiError> {
        let base = format!("/{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" });
        let find = |served: &Value| {
            let is_it = |resource: &&Value| resource["kind"] == kind && !resource.text("/name").contains('/');
            served.list("/resources").iter().find(is_it).map(|resource| Resource {
                base: base.clone(),
                plural: resource.text("/name").to_owned(),
                namespaced: resource["namespaced"] == true,
            })
        };
        let mut discovered = self.discovered.lock().await;
        let found = match discovered.get(api_version).map(|(asked, served)| (asked.elapsed(), find(served))) {
            Some((age, found)) if found.is_some() || age < DISCOVERY_PAUSE => found,
            _ => {
                let served = self.get(&base).await?.unwrap_or_default();
                let found = find(&served);
                discovered.insert(api_version.to_owned(), (Instant::now(), served));
                found
            }
        };
        found
            .ok_or_else(|| ApiError::NotServed { api_version: api_version.to_owned(), kind: kind.to_owned() })
    }

    /// A recorded object's kind, in whichever version the cluster serves now.
    pub async fn any_version(&self, id: &Id) -> Result<Option<Resource>, ApiError> {
        let group = match id.group.as_str() {
            "" => json!({"versions": [{"groupVersion": "v1"}]}),
            group => self.get(&format!("/apis/{}", escape(group))).await?.unwrap_or_default(),
        };
        for version in group.list("/versions") {
            match self.resource(version.text("/groupVersion"), &id.kind).await {
                Err(ApiError::NotServed { .. }) => {}
                other => return other.map(Some),
            }
        }
        Ok(None)
    }

    /// The objects of a namespaced collection, such as `/api/v1` `pods`, that a workload selects.
    pub async fn selected(&self, base: &str, plural: &str, workload: &Value) -> Result<Vec<Value>, ApiError> {
        let namespace = escape(workload.text("/metadata/namespace"));
        let selector = escape(&selector(&workload["spec"]["selector"])?);
        self.list(&format!("{base}/namespaces/{namespace}/{plural}?labelSelector={selector}")).await
    }

    /// An object's events, oldest first.
    pub async fn events(&self, object: &Value) -> Result<Vec<Value>, ApiError> {
        let (namespace, uid) = (object.text("/metadata/namespace"), object.text("/metadata/uid"));
        let path = format!("/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.uid%3D{uid}");
        let mut events = self.list(&path).await?;
        // Their own times are in whole seconds.
        events.sort_by_key(|event| event.text("/metadata/resourceVersion").parse::<u64>().unwrap_or(0));
        Ok(events)
    }
}

fn decode(text: &str) -> Result<Value, ApiError> {
    serde_json::from_str(text).map_err(garbled)
}

fn garbled(error: impl std::error::Error) -> ApiError {
    ApiError::NoAnswer(error.to_string())
}

/// JSON that is also YAML, which is how an apply is read: YAML allows no raw DEL or C1 control.
fn encode(body: &Value) -> Vec<u8> {
    let mut text = String::new();
    for c in body.to_string().chars() {
        match c {
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{fffe}' | '\u{ffff}' => {
                text += &format!("\\u{:04x}", u32::from(c));
            }
            c => text.push(c),
        }
    }
    text.into_bytes()
}

fn selector(selector: &Value) -> Result<String, ApiError> {
    let labels = Option::<LabelSelector>::deserialize(selector).map_err(garbled)?;
    Ok(Selector::try_from(labels.unwrap_or_default()).map_err(garbled)?.to_string())
}

pub(crate) fn escape(text: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._:".contains(&byte);
    text.bytes()
        .map(|byte| if is_plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") })
        .collect()
}

pub(crate) fn pod_path(pod: &Value) -> String {
    format!("/api/v1/namespaces/{}/pods/{}", pod.text("/metadata/namespace"), pod.name())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selectors_and_names_stay_inside_their_part_of_the_url() {
        let expressions = json!([{"key": "b", "operator": "NotIn", "values": ["1", "2"]}]);
        let text = selector(&json!({"matchLabels": {"a": "x"}, "matchExpressions": expressions}));
        assert_eq!(text.unwrap(), "a=x,b notin (1,2)");
        assert_eq!(escape("system:a b?c/d"), "system:a%20b%3Fc%2Fd");
    }
}
