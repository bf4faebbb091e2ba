//! Which objects are asked about.

use std::collections::BTreeSet;

use keelson_core::{Code, Finding};
use keelson_format::kubernetes::{OTHER, Place, classify};

use crate::restore::names_kind;

const MOST_NAMESAKES: usize = 8;

/// What is `None` does not narrow it. Objects outside any namespace ignore `namespace` if their kind is named.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Scope {
    /// In kubectl's words.
    pub kind: Option<String>,
    pub name: Option<String>,
    pub namespace: Option<String>,
}

/// Objects of the wanted name, but of another kind or namespace: what a mistyped scope may have meant.
#[derive(Debug, Default)]
pub(super) struct Namesakes(BTreeSet<String>);

impl Scope {
    /// Whether the object under `key` is asked about. Most keys are told by their end, without an allocation.
    pub(super) fn takes(&self, key: &[u8], namesakes: &mut Namesakes) -> bool {
        if self.name.as_ref().is_some_and(|name| !key.ends_with(name.as_bytes())) {
            return false;
        }
        let place = classify(key);
        if self.name.as_ref().is_some_and(|name| *name != place.name) {
            return false;
        }
        let is_taken = self.has_kind_and_namespace_of(&place);
        if !is_taken && self.name.is_some() && place.kind != OTHER && namesakes.0.len() < MOST_NAMESAKES {
            namesakes.0.insert(place.to_string());
        }
        is_taken
    }

    fn has_kind_and_namespace_of(&self, place: &Place) -> bool {
        let is_inside = match (&self.namespace, &place.namespace) {
            (None, _) => true,
            (Some(wanted), Some(namespace)) => wanted == namespace,
            (Some(wanted), None) => {
                self.kind.is_some() || (place.kind == "namespaces" && place.name == *wanted)
            }
        };
        is_inside && self.kind.as_ref().is_none_or(|kind| names_kind(kind, &place.kind))
    }

    /// `searched` says where it is not.
    pub(super) fn not_found(&self, searched: &str, namesakes: &Namesakes) -> Finding {
        let similar = match namesakes.0.is_empty() {
            true => "nothing similar".to_owned(),
            false => Vec::from_iter(namesakes.0.iter().map(String::as_str)).join(", "),
        };
        let namespace =
            self.namespace.as_ref().map_or(String::new(), |name| format!(" in the namespace {name}"));
        Finding::error(Code::ObjectNotFound, format!("{self} is not found {searched}"))
            .evidence(format!("looked for it{namespace}; there is {similar}"))
            .remedy("Check the kind, the name and --namespace.")
    }
}

impl std::fmt::Display for Scope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.kind, &self.name, &self.namespace) {
            (Some(kind), Some(name), _) => write!(f, "{kind}/{name}"),
            (Some(kind), None, _) => write!(f, "the kind {kind}"),
            (None, _, Some(namespace)) => write!(f, "the namespace {namespace}"),
            (None, _, None) => f.write_str("everything"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_part_narrows_the_scope() {
        let keys = [
            "/registry/namespaces/shop",
            "/registry/configmaps/shop/web",
            "/registry/configmaps/shop/old-web",
            "/registry/configmaps/lab/web",
            "/registry/minions/web",
        ];
        for (kind, name, namespace, taken) in [
            (None, None, None, [true, true, true, true, true]),
            (None, None, Some("shop"), [true, true, true, false, false]),
            (Some("cm"), None, None, [false, true, true, true, false]),
            (Some("cm"), Some("web"), Some("shop"), [false, true, false, false, false]),
            (Some("node"), Some("web"), Some("default"), [false, false, false, false, true]),
            (Some("ns"), Some("shop"), Some("default"), [true, false, false, false, false]),
        ] {
            let [kind, name, namespace] = [kind, name, namespace].map(|part| part.map(str::to_owned));
            let scope = Scope { kind, name, namespace };
            assert_eq!(
                keys.map(|key| scope.takes(key.as_bytes(), &mut Namesakes::default())),
                taken,
                "{scope:?}"
            );
        }
    }
}
