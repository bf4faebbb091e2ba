//! What a key says of the Kubernetes object under it. Values may be encrypted, so only keys are read.

/// The kind given to keys that Kubernetes did not write.
pub const OTHER: &str = "(other)";

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
pub struct Place {
    /// The resource as kubectl takes it: `pods`, `widgets.example.io`.
    pub kind: String,
    pub namespace: Option<String>,
    pub name: String,
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}/{}", self.kind, self.name)?;
        self.namespace.as_ref().map_or(Ok(()), |namespace| write!(f, " in {namespace}"))
    }
}

pub fn classify(key: &[u8]) -> Place {
    let key = String::from_utf8_lossy(key);
    let path = ["/registry/", "/kubernetes.io/"].iter().find_map(|prefix| key.strip_prefix(prefix));
    let parts: Vec<_> = path.unwrap_or_default().split('/').collect();
    let (kind, rest) = match parts.as_slice() {
        [] | [_] => return Place { kind: OTHER.to_owned(), namespace: None, name: key.to_string() },
        ["services", "specs", rest @ ..] => ("services".to_owned(), rest),
        ["services", "endpoints", rest @ ..] => ("endpoints".to_owned(), rest),
        ["minions", rest @ ..] => ("nodes".to_owned(), rest),
        ["controllers", rest @ ..] => ("replicationcontrollers".to_owned(), rest),
        ["ingress", rest @ ..] => ("ingresses".to_owned(), rest),
        [group, resource, rest @ ..] if group.contains('.') => (format!("{resource}.{group}"), rest),
        [resource, rest @ ..] => ((*resource).to_owned(), rest),
    };
    match rest {
        [namespace, name] => {
            Place { kind, namespace: Some((*namespace).to_owned()), name: (*name).to_owned() }
        }
        _ => Place { kind, namespace: None, name: rest.join("/") },
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn irregular_keys_get_the_names_that_kubectl_uses() {
        for (key, kind, namespace, name) in [
            ("/registry/pods/a/b", "pods", Some("a"), "b"),
            ("/registry/services/specs/a/b", "services", Some("a"), "b"),
            ("/registry/services/endpoints/a/b", "endpoints", Some("a"), "b"),
            ("/registry/minions/n.example", "nodes", None, "n.example"),
            ("/registry/example.io/widgets/a/b", "widgets.example.io", Some("a"), "b"),
            ("/registry/example.io/gadgets/b", "gadgets.example.io", None, "b"),
            ("compact_rev_key", "(other)", None, "compact_rev_key"),
        ] {
            let place = super::classify(key.as_bytes());
            assert_eq!((&*place.kind, place.namespace.as_deref(), &*place.name), (kind, namespace, name));
        }
    }
}
