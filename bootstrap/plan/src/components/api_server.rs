use keelson_core::Finding;
use keelson_spec::{Audit, Extras};
use serde_json::json;

use super::builder::Builder;
use super::{Setting, admission};
use crate::state::Identity;
use crate::{Component, Container, ENCRYPTION_FILE, access};

const ISSUER_FLAG: &str = "service-account-issuer";
const RKE_ISSUER: &str = "rke";

pub fn container(setting: &Setting) -> Result<Container, Finding> {
    let Setting { cluster, state, .. } = setting;
    let mut api = Builder::new(setting, Component::ApiServer)?;
    // Spends less of its start collecting garbage, for half as much heap again.
    if !cluster.api_server.extras.env.iter().any(|entry| entry.starts_with("GOGC=")) {
        api.container.env.push("GOGC=200".to_owned());
    }
    api.flag("advertise-address", setting.address);
    api.flag("allow-privileged", true);
    api.flag("profiling", false);
    api.flag("service-cluster-ip-range", cluster.network.service_range);
    api.flag(
        "service-node-port-range",
        format!("{}-{}", cluster.network.node_ports.0, cluster.network.node_ports.1),
    );
    // Without these, open watches hold a stopping server for a minute.
    api.flag("shutdown-watch-termination-grace-period", "1s");
    api.flag("shutdown-send-retry-after", true);

    let ca = &state.kubernetes_ca;
    api.identity(Identity::ApiServer, "tls-cert-file", "tls-private-key-file")?;
    let chain =
        ca.bridges.iter().rev().fold(setting.leaf(Identity::ApiServer)?.pem.clone(), |all, it| all + it);
    api.file_flag("tls-cert-file", "kube-apiserver.crt", chain);
    api.file_flag("client-ca-file", "ca.crt", ca.bundle());

    let servers: Vec<_> =
        setting.peers.etcd.iter().map(|address| format!("https://{address}:2379")).collect();
    api.flag("etcd-servers", servers.join(","));
    api.file_flag("etcd-cafile", "etcd-ca.crt", state.etcd_ca.bundle());
    api.identity(Identity::ApiToEtcd, "etcd-certfile", "etcd-keyfile")?;
    if state.tuning != crate::Tuning::Normal {
        api.flag("etcd-healthcheck-timeout", "15s");
        api.flag("etcd-readycheck-timeout", "15s");
    }
    api.file_flag("encryption-provider-config", ENCRYPTION_FILE, state.encryption_config().expose());

    api.flag("kubelet-preferred-address-types", "InternalIP");
    // RKE's kubelets sign their own certificates.
    if state.open_adoption().is_none() {
        api.file_flag("kubelet-certificate-authority", "ca.crt", ca.bundle());
    }
    api.identity(Identity::ApiToKubelet, "kubelet-client-certificate", "kubelet-client-key")?;

    let issuer = format!("https://kubernetes.default.svc.{}", cluster.dns.domain);
    // RKE's servers accept no token of another issuer's.
    let [signing_issuer, other_issuer] =
        if state.open_adoption().is_some() { [RKE_ISSUER, &issuer] } else { [&issuer, RKE_ISSUER] };
    api.flag(ISSUER_FLAG, signing_issuer);
    api.file_flag(
        "service-account-key-file",
        "service-account.pub",
        String::from_iter(state.token_verifiers()),
    );
    api.file_flag(
        "service-account-signing-key-file",
        "service-account.key",
        state.service_account.private.expose(),
    );

    aggregation(&mut api, setting)?;
    limit_anonymous_callers(&mut api, setting);
    authorization(&mut api, setting);
    admission::configure(&mut api, &cluster.api_server, cluster.is_cis);
    if let Some(ciphers) = setting.ciphers() {
        api.flag("tls-cipher-suites", ciphers.join(","));
    }
    if cluster.is_cis {
        api.flag("service-account-extend-token-expiration", false);
    }
    if let Some(settings) = &cluster.api_server.audit {
        audit(&mut api, settings, &cluster.prefix_path);
    }
    if let Some(webhook) = &cluster.api_server.webhook {
        api.file_flag(
            "authentication-token-webhook-config-file",
            "webhook.kubeconfig",
            webhook.kubeconfig.expose(),
        );
        api.flag(
            "authentication-token-webhook-cache-ttl",
            format!("{}ms", webhook.cache_timeout.as_millis()),
        );
    }
    let mut extras = cluster.api_server.extras.clone();
    extras.args.remove(admission::ENABLE);
    if state.accepts_rke_tokens() {
        accept_rke_tokens(&mut extras, &issuer, other_issuer);
    }
    Ok(api.finish(&extras))
}

/// Of several issuers the first signs. A flag in the file replaced RKE's value too, so it stands alone.
fn accept_rke_tokens(extras: &mut Extras, own_issuer: &str, other_issuer: &str) {
    let audiences = format!("{},unknown", extras.args.get(ISSUER_FLAG).map_or(own_issuer, String::as_str));
    extras.args.entry("api-audiences".to_owned()).or_insert(audiences);
    if !extras.args.contains_key(ISSUER_FLAG) {
        extras.repeated_args.entry(ISSUER_FLAG.to_owned()).or_default().push(other_issuer.to_owned());
    }
}

fn aggregation(api: &mut Builder, setting: &Setting) -> Result<(), Finding> {
    api.file_flag(
        "requestheader-client-ca-file",
        "front-proxy-ca.crt",
        setting.state.front_proxy_ca.bundle(),
    );
    api.flag("requestheader-allowed-names", setting.state.front_proxy_name());
    api.flag("requestheader-username-headers", "X-Remote-User");
    api.flag("requestheader-group-headers", "X-Remote-Group");
    api.flag("requestheader-extra-headers-prefix", "X-Remote-Extra-");
    api.identity(Identity::FrontProxy, "proxy-client-cert-file", "proxy-client-key-file")
}

/// Load balancers check health without credentials. Nothing else is answered so.
fn limit_anonymous_callers(api: &mut Builder, setting: &Setting) {
    let extras = &setting.cluster.api_server.extras;
    let flags = || extras.args.keys().chain(extras.repeated_args.keys());
    if flags().any(|flag| flag == "anonymous-auth" || flag == "authentication-config") {
        return;
    }
    // Only a configuration file can name paths. It is refused beside OIDC flags, and before Kubernetes 1.32.
    let has_oidc_flags = flags().any(|flag| flag.starts_with("oidc-"));
    if has_oidc_flags || setting.cluster.is_cis || !setting.runs_at_least(32) {
        return api.flag("anonymous-auth", false);
    }
    let paths = ["/healthz", "/livez", "/readyz"].map(|path| json!({"path": path}));
    let config = json!({
        "apiVersion": config_version(setting.runs_at_least(35)),
        "kind": "AuthenticationConfiguration",
        "anonymous": {"enabled": true, "conditions": paths},
    });
    api.file_flag("authentication-config", "authentication.json", config.to_string());
}

/// Kubernetes cannot revoke a certificate. So revoked users, and those of removed nodes, are sent to an authorizer that
/// is never there, and whose failure denies.
fn authorization(api: &mut Builder, setting: &Setting) {
    let settings = &setting.cluster.api_server;
    let modes: &[&str] = if settings.rbac { &["Node", "RBAC"] } else { &["AlwaysAllow"] };
    // The API server refuses a configuration file together with any of these flags.
    let refuses_nobody = setting.state.revoked.is_empty() && setting.state.revoked_users.is_empty();
    if refuses_nobody || access::own_authorization_flag(settings).is_some() {
        if !settings.extras.args.contains_key("authorization-config") {
            api.flag("authorization-mode", modes.join(","));
        }
        return;
    }
    let mut refuse = |name: &str, file: &str, reason: &str, users: Vec<String>| {
        let nowhere = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "none", "cluster": {"server": format!("https://127.0.0.1:0/{reason}")}}],
            "contexts": [{"name": "none", "context": {"cluster": "none"}}],
            "current-context": "none",
        });
        (!users.is_empty()).then(|| json!({"type": "Webhook", "name": name, "webhook": {
            "timeout": "1s",
            "failurePolicy": "Deny",
            "subjectAccessReviewVersion": "v1",
            "matchConditionSubjectAccessReviewVersion": "v1",
            "matchConditions": [{"expression": format!("request.user in {}", json!(users))}],
            "connectionInfo": {"type": "KubeConfigFile", "kubeConfigFile": api.file(file, nowhere.to_string())},
        }}))
    };
    let of_nodes = setting.state.revoked.iter().flat_map(|node| access::users_of(node)).collect();
    let people = setting.state.revoked_users.keys().cloned().collect();
    let mut authorizers =
        Vec::from_iter(refuse("removed-nodes", "nowhere.kubeconfig", "this-node-was-removed", of_nodes));
    authorizers.extend(refuse("revoked-users", "revoked.kubeconfig", "this-user-was-revoked", people));
    authorizers.extend(modes.iter().map(|mode| json!({"type": mode, "name": mode.to_lowercase()})));
    let config = json!({"apiVersion": config_version(setting.runs_at_least(32)), "kind": "AuthorizationConfiguration", "authorizers": authorizers});
    api.file_flag("authorization-config", "authorization.json", config.to_string());
}

fn config_version(is_stable: bool) -> &'static str {
    if is_stable { "apiserver.config.k8s.io/v1" } else { "apiserver.config.k8s.io/v1beta1" }
}

fn audit(api: &mut Builder, audit: &Audit, prefix_path: &str) {
    // Leases, health checks and the server's own reads are most of an idle cluster's requests, and tell nothing.
    let default = json!({"omitStages": ["RequestReceived"], "rules": [
        {"level": "None", "nonResourceURLs": ["/healthz*", "/livez*", "/readyz*"]},
        {"level": "None", "verbs": ["get", "update"], "resources": [{"group": "coordination.k8s.io", "resources": ["leases"]}]},
        {"level": "None", "users": ["system:apiserver"], "verbs": ["get", "list", "watch"]},
        {"level": "Metadata"},
    ]});
    let policy = admission::typed(audit.policy.clone().unwrap_or(default), "audit.k8s.io/v1", "Policy");
    api.file_flag("audit-policy-file", "audit-policy.json", policy.to_string());
    api.flag("audit-log-path", &audit.path);
    api.flag("audit-log-format", &audit.format);
    api.flag("audit-log-maxage", audit.max_age_days);
    api.flag("audit-log-maxbackup", audit.max_backups);
    api.flag("audit-log-maxsize", audit.max_size_mb);
    if let Some(directory) = audit_directory(audit) {
        api.container.binds.push(format!("{prefix_path}{directory}:{directory}"));
    }
}

pub(super) fn audit_directory(audit: &Audit) -> Option<&str> {
    audit.path.rsplit_once('/').map(|(directory, _)| directory).filter(|directory| !directory.is_empty())
}
