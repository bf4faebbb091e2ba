use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use keelson_core::Secret;
use serde_json::json;

use crate::Certificate;

/// A kubeconfig with a context for each `(name, URL)`, the first of them current.
///
/// It is JSON, which is YAML too, so that no name needs escaping.
pub fn kubeconfig(servers: &[(String, String)], trusted: &str, user: &str, client: &Certificate) -> Secret {
    let clusters = servers.iter().map(|(name, url)| {
        json!({"name": name, "cluster": {"server": url, "certificate-authority-data": STANDARD.encode(trusted)}})
    });
    let contexts =
        servers.iter().map(|(name, _)| json!({"name": name, "context": {"cluster": name, "user": user}}));
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": clusters.collect::<Vec<_>>(),
        "contexts": contexts.collect::<Vec<_>>(),
        "current-context": servers.first().map(|(name, _)| name),
        "users": [{"name": user, "user": {
            "client-certificate-data": STANDARD.encode(&client.pem),
            "client-key-data": STANDARD.encode(client.key.expose()),
        }}],
    });
    Secret::new(format!("{config:#}\n"))
}
