//! Which objects are meant, in kubectl's words.

use keelson_format::kubernetes::{OTHER, Place};

const SHORT_NAMES: [(&str, &str); 17] = [
    ("cj", "cronjobs"),
    ("cm", "configmaps"),
    ("crd", "customresourcedefinitions"),
    ("deploy", "deployments"),
    ("ds", "daemonsets"),
    ("hpa", "horizontalpodautoscalers"),
    ("ing", "ingresses"),
    ("netpol", "networkpolicies"),
    ("ns", "namespaces"),
    ("pdb", "poddisruptionbudgets"),
    ("po", "pods"),
    ("pv", "persistentvolumes"),
    ("pvc", "persistentvolumeclaims"),
    ("rs", "replicasets"),
    ("sa", "serviceaccounts"),
    ("sts", "statefulsets"),
    ("svc", "services"),
];
/// Records of the moment, which a cluster writes for itself.
const PASSING: [&str; 2] = ["events", "leases"];

/// One object, all of a kind in a namespace, or with neither kind nor name a whole namespace.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Selection {
    pub kind: Option<String>,
    pub name: Option<String>,
    /// Objects outside any namespace ignore it.
    pub namespace: String,
}

impl Selection {
    /// `namespace/NAME` means all that is in it too.
    pub fn new(kind: Option<&str>, name: Option<&str>, namespace: &str) -> Self {
        match (kind, name) {
            (Some(kind), Some(name)) if names_kind(kind, "namespaces") => Self::new(None, None, name),
            _ => Self {
                kind: kind.map(str::to_owned),
                name: name.map(str::to_owned),
                namespace: namespace.to_owned(),
            },
        }
    }

    pub(super) fn takes(&self, place: &Place) -> bool {
        let inside = place.namespace.as_ref().map(|namespace| *namespace == self.namespace);
        match &self.kind {
            None if place.kind == "namespaces" => place.name == self.namespace,
            None => inside == Some(true) && !PASSING.contains(&place.kind.as_str()),
            Some(kind) => {
                inside != Some(false)
                    && self.name.as_ref().is_none_or(|name| *name == place.name)
                    && names_kind(kind, &place.kind)
            }
        }
    }

    /// Whether it may be what a mistyped selection meant.
    pub(super) fn is_near(&self, place: &Place) -> bool {
        let same_kind = names_kind(self.kind.as_deref().unwrap_or("namespaces"), &place.kind);
        let same_namespace = place.namespace.as_ref().is_none_or(|namespace| *namespace == self.namespace);
        (same_kind && same_namespace) || (self.name.as_ref() == Some(&place.name) && place.kind != OTHER)
    }
}

impl std::fmt::Display for Selection {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.kind, &self.name) {
            (Some(kind), Some(name)) => write!(f, "{kind}/{name} in {}", self.namespace),
            (Some(kind), None) => write!(f, "{kind} in {}", self.namespace),
            (None, _) => write!(f, "the namespace {}", self.namespace),
        }
    }
}

/// Keys name the group of custom resources only, so a group that is typed for a built-in kind is not compared.
pub(crate) fn names_kind(typed: &str, stored: &str) -> bool {
    let typed = typed.to_lowercase();
    let [(word, typed_group), (plural, group)] =
        [&typed, stored].map(|it| it.split_once('.').unwrap_or((it, "")));
    let typed_group = without_version(typed_group);
    let word = SHORT_NAMES.iter().find(|(short, _)| *short == word).map_or(word, |(_, long)| long);
    let is_plural = matches!(plural.strip_prefix(word), Some("" | "s" | "es"))
        || word.strip_suffix('y').is_some_and(|stem| plural.strip_prefix(stem) == Some("ies"));
    let is_built_in = |group: &str| !group.contains('.') || group.ends_with(".k8s.io");
    is_plural
        && (typed_group.is_empty() || typed_group == group || (group.is_empty() && is_built_in(typed_group)))
}

/// kubectl also takes `deployment.v1.apps`.
fn without_version(group: &str) -> &str {
    let is_version =
        |word: &str| word.strip_prefix('v').is_some_and(|it| it.starts_with(|c: char| c.is_ascii_digit()));
    group.split_once('.').filter(|(first, _)| is_version(first)).map_or(group, |(_, rest)| rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_are_named_as_kubectl_takes_them() {
        for (typed, stored, same) in [
            ("Deployment", "deployments", true),
            ("deployment.v1.apps", "deployments", true),
            ("deployments.apps", "deployments", true),
            ("svc", "services", true),
            ("service", "serviceaccounts", false),
            ("ingress", "ingresses", true),
            ("networkpolicy", "networkpolicies", true),
            ("widget", "widgets.example.io", true),
            ("widget.other.io", "widgets.example.io", false),
            ("services.serving.example.io", "services", false),
        ] {
            assert_eq!(names_kind(typed, stored), same, "{typed} {stored}");
        }
    }
}
