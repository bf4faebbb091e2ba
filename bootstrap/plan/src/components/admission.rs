//! The API server's admission plugins and their configuration.

use keelson_spec::ApiServer;
use serde_json::{Value, json};

use super::builder::Builder;

/// The one flag that the user's value adds to, and does not replace.
pub const ENABLE: &str = "enable-admission-plugins";

pub fn configure(api: &mut Builder, settings: &ApiServer, is_cis: bool) {
    let given = settings.admission.as_ref().and_then(|config| config["plugins"].as_array());
    let mut plugins = given.cloned().unwrap_or_default();
    let mut add = |name: &str, configuration: Value| {
        if !plugins.iter().any(|plugin| plugin["name"] == name) {
            plugins.push(json!({"name": name, "configuration": configuration}));
        }
    };
    if settings.restricted_pods {
        let configuration = json!({
            "defaults": {"enforce": "restricted", "audit": "restricted", "warn": "restricted"},
            "exemptions": {"namespaces": ["kube-system", "ingress-nginx"]},
        });
        add(
            "PodSecurity",
            typed(configuration, "pod-security.admission.config.k8s.io/v1", "PodSecurityConfiguration"),
        );
    }
    if let Some(limits) = settings.event_rate_limit.clone() {
        add("EventRateLimit", typed(limits, "eventratelimit.admission.k8s.io/v1alpha1", "Configuration"));
    }
    let mut enabled = vec!["NodeRestriction"];
    enabled.extend(is_cis.then_some("DenyServiceExternalIPs"));
    enabled.extend(settings.always_pull_images.then_some("AlwaysPullImages"));
    enabled
        .extend(plugins.iter().any(|plugin| plugin["name"] == "EventRateLimit").then_some("EventRateLimit"));
    // Hardened files bring their own list, which must not drop these unless it says so.
    let listed =
        |flag| settings.extras.args.get(flag).into_iter().flat_map(|list| list.split(',')).map(str::trim);
    enabled
        .retain(|plugin| !listed("disable-admission-plugins").chain(listed(ENABLE)).any(|it| it == *plugin));
    enabled.extend(listed(ENABLE).filter(|plugin| !plugin.is_empty()));
    api.flag(ENABLE, enabled.join(","));
    if !plugins.is_empty() {
        let config =
            typed(json!({ "plugins": plugins }), "apiserver.config.k8s.io/v1", "AdmissionConfiguration");
        api.file_flag("admission-control-config-file", "admission.json", config.to_string());
    }
}

/// Fills in the `apiVersion` and `kind` that RKE's files may leave out.
pub fn typed(mut object: Value, api_version: &str, kind: &str) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.entry("apiVersion").or_insert(api_version.into());
        fields.entry("kind").or_insert(kind.into());
    }
    object
}
