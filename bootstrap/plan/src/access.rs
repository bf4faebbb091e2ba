//! Who may do what: the RBAC objects that keelson's own components and kubeconfig need.

use keelson_spec::ApiServer;
use serde_json::{Value, json};

use crate::state::Identity;

pub const PROXIES: &str = "keelson:proxies";
pub const AGENTS: &str = "keelson:agents";
/// The group of the kubeconfig's user, and the name of the binding that gives it `cluster-admin`.
pub const ADMINS: &str = "keelson:cluster-admins";
/// On each of [`objects`], with the digest of them all.
pub const LABEL: &str = "keelson.io/access";

/// A node's kubelet, kube-proxy and agent. Each node has its own, so that they can be shut out with it.
pub fn users_of(node: &str) -> [String; 3] {
    [format!("system:node:{node}"), format!("keelson:proxy:{node}"), format!("keelson:agent:{node}")]
}

/// The API server takes no list of refused users beside such a flag.
pub fn own_authorization_flag(settings: &ApiServer) -> Option<&String> {
    settings.extras.args.keys().find(|flag| flag.starts_with("authorization-"))
}

/// The objects, and the value of their [`LABEL`].
pub fn objects() -> (Vec<Value>, String) {
    const GROUP: &str = "rbac.authorization.k8s.io";
    let binding = |name: &str, role: &str, kind: &str, subject: &str| {
        json!({
            "apiVersion": format!("{GROUP}/v1"),
            "kind": "ClusterRoleBinding",
            "metadata": {"name": format!("keelson:{name}")},
            "roleRef": {"apiGroup": GROUP, "kind": "ClusterRole", "name": role},
            "subjects": [{"apiGroup": GROUP, "kind": kind, "name": subject}],
        })
    };
    let read = ["get", "list", "watch"];
    let renewal = "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient";
    let mut objects = vec![
        json!({
            "apiVersion": format!("{GROUP}/v1"),
            "kind": "ClusterRole",
            "metadata": {"name": "keelson:agent"},
            "rules": [
                {"apiGroups": [""], "resources": ["nodes", "pods", "namespaces"], "verbs": read},
                {"apiGroups": ["networking.k8s.io"], "resources": ["networkpolicies"], "verbs": read},
            ],
        }),
        binding("cluster-admins", "cluster-admin", "Group", ADMINS),
        binding("agent", "keelson:agent", "Group", AGENTS),
        binding("proxy", "system:node-proxier", "Group", PROXIES),
        binding("kubelet-api", "system:kubelet-api-admin", "User", Identity::ApiToKubelet.name()),
        binding("kubelet-renewal", renewal, "Group", "system:nodes"),
    ];
    let digest = keelson_pki::sha256_hex(json!(objects).to_string().as_bytes())[..16].to_owned();
    for object in &mut objects {
        object["metadata"]["labels"] = json!({ LABEL: digest });
    }
    (objects, digest)
}
