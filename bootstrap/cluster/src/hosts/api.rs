//! The few calls that the engine makes of one API server.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Node, Pod};
use keelson_core::{Code, Finding};
use serde_json::Value;

/// A patch is a JSON merge patch. What is to be deleted, evicted or patched and is absent counts as done, but for a Node's patch.
pub trait Api {
    /// The error says which checks fail.
    async fn ready(&self) -> Result<(), Unready>;

    async fn nodes(&self) -> Result<Vec<Node>, ApiError>;
    async fn node(&self, name: &str) -> Result<Option<Node>, ApiError>;
    async fn create_node(&self, node: &Node) -> Result<(), ApiError>;
    async fn patch_node(&self, name: &str, patch: &Value) -> Result<(), ApiError>;
    async fn delete_node(&self, name: &str) -> Result<(), ApiError>;
    /// When the node's kubelet last renewed its lease, by that host's clock.
    async fn lease_renewal(&self, node: &str) -> Result<Option<String>, ApiError>;

    async fn pods(&self, which: Pods<'_>) -> Result<Vec<Pod>, ApiError>;
    /// `None` is the pod's own grace period.
    async fn evict(&self, pod: &Pod, grace: Option<Duration>) -> Result<(), ApiError>;
    async fn delete_pod(&self, pod: &Pod, grace: Option<Duration>) -> Result<(), ApiError>;

    /// `page` is empty for the first.
    async fn secrets(&self, only_tokens: bool, page: &str) -> Result<SecretPage, ApiError>;
    async fn patch_secret(&self, secret: &SecretName, patch: &Value) -> Result<(), ApiError>;

    /// Whether the cluster has all of the components' rights, as this release writes them.
    async fn has_access(&self) -> Result<bool, ApiError>;
    async fn has_cluster_role_binding(&self, name: &str) -> Result<bool, ApiError>;
}

#[derive(Debug, Clone, Copy)]
pub enum Pods<'a> {
    OnNode(&'a str),
    OfDns,
}

#[derive(Debug, Clone)]
pub struct SecretName {
    pub namespace: String,
    pub name: String,
}

pub struct SecretPage {
    pub secrets: Vec<SecretName>,
    /// Empty on the last.
    pub next: String,
}

/// Why an API server is not ready.
#[derive(Debug, PartialEq)]
pub struct Unready {
    /// The server said so itself.
    pub answers: bool,
    pub reason: String,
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
}
