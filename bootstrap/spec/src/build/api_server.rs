//! Authentication, admission, audit and encryption.

use std::net::IpAddr;
use std::time::Duration;

use keelson_core::Secret;
use serde_json::json;

use super::{names, refuse_pod_security_policy};
use crate::cursor::At;
use crate::model::*;
use crate::protection::{EVENT_LIMITS, POD_SECURITY};
use crate::report::{Edit, Report};
use crate::yaml::Value;

pub(super) fn api_server(root: &At, extras: Extras, report: &mut Report) -> ApiServer {
    let at = root.get("services.kube-api");
    let policy = at.get("pod_security_policy");
    if policy.is_set() && !policy.is_faulty() {
        refuse_pod_security_policy(&policy, report);
        report.fix(&policy, Edit::Remove, "Removed. Kubernetes has not had PodSecurityPolicy since 1.25.");
        restrict_pods_instead(root, policy.line, report);
    }
    check_pods_stay_restricted(root, &extras, report);
    let is_cis = super::is_cis(root);
    ApiServer {
        extras,
        sans: root
            .get("authentication.sans")
            .items()
            .iter()
            .filter_map(|san| self::san(san, report))
            .collect(),
        rbac: root.get("authorization.mode").text() != Some("none"),
        always_pull_images: at.get("always_pull_images").flag().unwrap_or(is_cis),
        audit: audit(&at.get("audit_log"), report),
        restricted_pods: at
            .get("pod_security_configuration")
            .text()
            .map_or(is_cis, |level| level == "restricted"),
        admission: object(
            &at.get("admission_configuration"),
            "apiserver.config.k8s.io/v1",
            "AdmissionConfiguration",
        ),
        event_rate_limit: event_rate_limit(&at.get("event_rate_limit"), is_cis, report),
        custom_encryption: custom_encryption(&at.get("secrets_encryption_config"), report),
        webhook: webhook(&root.get("authentication"), report),
    }
}

/// The file's other ways to set up admission win over `pod_security_configuration`.
fn check_pods_stay_restricted(root: &At, extras: &Extras, report: &mut Report) {
    let at = root.get("services.kube-api");
    let level = at.get("pod_security_configuration").or(root.get("profile"));
    if !matches!(level.text(), Some("restricted" | "cis")) {
        return;
    }
    let flag = |wanted: &str| {
        extras.args.iter().find(|(name, _)| name.replace('_', "-") == wanted).map(|(_, value)| value.as_str())
    };
    let disabled = flag("disable-admission-plugins").unwrap_or_default();
    let is_laxer = |plugin: &At| {
        plugin.get("name").text() == Some("PodSecurity")
            && plugin.get("configuration.defaults.enforce").text() != Some("restricted")
    };
    let why = if at.get("admission_configuration.plugins").items().iter().any(is_laxer) {
        "The PodSecurity plugin in `admission_configuration` wins over it, and lacks `defaults.enforce: restricted`."
    } else if flag("admission-control-config-file").is_some() {
        "The file that the flag `admission-control-config-file` names wins over it. Set the level there."
    } else if disabled.split(',').any(|plugin| plugin.trim() == "PodSecurity") {
        "The flag `disable-admission-plugins` switches PodSecurity off."
    } else {
        return;
    };
    report.give_up(&level, Edit::Remove, POD_SECURITY, why);
}

/// A migrated file must not allow more than the old one did, unless it names a level itself.
pub(super) fn restrict_pods_instead(root: &At, line: usize, report: &mut Report) {
    let level = At { line, ..root.get("services.kube-api.pod_security_configuration") };
    if !level.is_set() {
        let note = "Set to `restricted` in place of PodSecurityPolicy. Label the namespaces that need more \
                    with `pod-security.kubernetes.io/enforce`, and remove PodSecurityPolicy objects from the addons.";
        report.fix(&level, Edit::Set(Value::text("restricted").at(line)), note);
    }
}

/// RKE fills in an embedded object's type, and writes it in the version that Kubernetes reads.
fn object(at: &At, api_version: &str, kind: &str) -> Option<serde_json::Value> {
    let mut object = at.json()?;
    let fields = object.as_object_mut()?;
    fields.insert("apiVersion".into(), api_version.into());
    fields.insert("kind".into(), kind.into());
    Some(object)
}

fn san(at: &At, report: &mut Report) -> Option<String> {
    let name = at.text()?.trim_end_matches('.').to_ascii_lowercase();
    if name.parse::<IpAddr>().is_err() && !names::is_host(name.strip_prefix("*.").unwrap_or(&name)) {
        report.invalid(at, "an IP address or DNS name, without a port");
    }
    Some(name)
}

fn audit(at: &At, report: &mut Report) -> Option<Audit> {
    if at.get("enabled").flag() == Some(false) {
        return None;
    }
    let at = at.get("configuration");
    let path = match at.get("path") {
        path if path.text() == Some("-") => path.string(),
        path => names::host_path(&path, report),
    };
    // Its directory is mounted into the API server.
    if path.as_ref().is_some_and(|path| path != "-" && path.matches('/').count() < 2) {
        report.invalid(&at.get("path"), "a file in a directory other than `/`");
    }
    Some(Audit {
        path: path.unwrap_or("/var/log/kube-audit/audit-log.json".into()),
        format: at.get("format").string().unwrap_or("json".into()),
        max_age_days: at.get("max_age").number().unwrap_or(30),
        max_backups: at.get("max_backup").number().unwrap_or(10),
        max_size_mb: at.get("max_size").number().unwrap_or(100),
        policy: object(&at.get("policy"), "audit.k8s.io/v1", "Policy"),
    })
}

fn event_rate_limit(at: &At, is_cis: bool, report: &mut Report) -> Option<serde_json::Value> {
    const VERSION: &str = "eventratelimit.admission.k8s.io/v1alpha1";
    let configuration = at.get("configuration");
    if !at.get("enabled").is_set() && configuration.is_set() && !is_cis {
        let why = "As in RKE, events are limited only with `enabled: true` beside it.";
        report.not_given(
            &configuration,
            EVENT_LIMITS,
            why,
            "Add `enabled: true`, or `enabled: false` to go without.",
        );
        let enabled = Edit::Set(Value::typed(true).at(configuration.line));
        report.fix(&at.get("enabled"), enabled, "Set to `true`, so the limits beside it take effect.");
    }
    at.get("enabled").flag().unwrap_or(is_cis).then(|| {
        object(&configuration, VERSION, "Configuration").unwrap_or_else(|| {
            json!({"apiVersion": VERSION, "kind": "Configuration", "limits": [{"type": "Server", "qps": 5000, "burst": 20000}]})
        })
    })
}

fn custom_encryption(at: &At, report: &mut Report) -> Option<Secret> {
    if at.get("enabled").flag() == Some(false) {
        let section = At { line: at.get("enabled").line, ..at.clone() };
        report.ignored(&section, "Secrets are always encrypted at rest, here with a generated key.");
        return None;
    }
    let custom = at.get("custom_config");
    let configuration = object(&custom, "apiserver.config.k8s.io/v1", "EncryptionConfiguration")?;
    report.require(&custom.get("resources"), "List what is encrypted, and by which providers.");
    Some(Secret::new(configuration.to_string()))
}

fn webhook(at: &At, report: &mut Report) -> Option<Webhook> {
    let strategy = at.get("strategy");
    let text = strategy.text().unwrap_or("x509").to_ascii_lowercase();
    let mut methods: Vec<_> = text.split('|').map(str::trim).collect();
    methods.sort_unstable();
    let settings = at.get("webhook");
    match methods[..] {
        ["x509"] if settings.get("config_file").is_set() => {
            report.ignored(&settings, "As in RKE, the webhook is asked only with `strategy: x509|webhook`.");
        }
        ["x509"] => {}
        ["webhook", "x509"] => {
            let remedy = "Give the webhook's kubeconfig, or set `strategy: x509`. RKE's default is for Rancher's agent.";
            report.require(&settings.get("config_file"), remedy);
            return Some(Webhook {
                kubeconfig: settings.get("config_file").secret()?,
                cache_timeout: settings.get("cache_timeout").duration().unwrap_or(Duration::from_secs(5)),
            });
        }
        _ => report.invalid(&strategy, "`x509` or `x509|webhook`"),
    }
    None
}
