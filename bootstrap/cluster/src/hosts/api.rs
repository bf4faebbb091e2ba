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

    /// In all namespaces. Empty for a kind that the cluster does not have.
    async fn objects(&self, kind: Kind) -> Result<Vec<Value>, ApiError>;
    async fn object(&self, object: Object<'_>) -> Result<Option<Value>, ApiError>;
    async fn patch_object(&self, object: Object<'_>, patch: &Value) -> Result<(), ApiError>;
    /// What it owns goes after it.
    async fn delete_object(&self, object: Object<'_>) -> Result<(), ApiError>;
}

/// A resource, in its group's version `v1`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Kind {
    pub group: &'static str,
    pub plural: &'static str,
}

#[derive(Debug, Clone, Copy)]
pub struct Object<'a> {
    pub kind: Kind,
    pub namespace: Option<&'a str>,
    pub name: &'a str,
}

impl Kind {
    pub const CONFIG_MAPS: Self = Self::new("", "configmaps");
    pub const SECRETS: Self = Self::new("", "secrets");
    pub const SERVICE_ACCOUNTS: Self = Self::new("", "serviceaccounts");
    pub const DAEMON_SETS: Self = Self::new("apps", "daemonsets");
    pub const DEPLOYMENTS: Self = Self::new("apps", "deployments");
    pub const STATEFUL_SETS: Self = Self::new("apps", "statefulsets");
    pub const JOBS: Self = Self::new("batch", "jobs");
    pub const CRON_JOBS: Self = Self::new("batch", "cronjobs");
    pub const LEASES: Self = Self::new("coordination.k8s.io", "leases");
    pub const DISRUPTION_BUDGETS: Self = Self::new("policy", "poddisruptionbudgets");
    pub const CLUSTER_ROLES: Self = Self::new("rbac.authorization.k8s.io", "clusterroles");
    pub const CLUSTER_ROLE_BINDINGS: Self = Self::new("rbac.authorization.k8s.io", "clusterrolebindings");

    pub const fn new(group: &'static str, plural: &'static str) -> Self {
        Self { group, plural }
    }

    /// For a kind that has no namespace.
    pub fn named(self, name: &str) -> Object<'_> {
        Object { kind: self, namespace: None, name }
    }

    pub fn in_system(self, name: &str) -> Object<'_> {
        Object { kind: self, namespace: Some("kube-system"), name }
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Pods<'a> {
    All,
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
