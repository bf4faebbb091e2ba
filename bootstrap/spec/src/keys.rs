//! The table of keys in `keys.txt`, from which the reader, the schema and the reference all come.

use std::collections::HashMap;
use std::sync::LazyLock;

pub(crate) const SERVICES: [&str; 6] =
    ["etcd", "kube-api", "kube-controller", "scheduler", "kubelet", "kubeproxy"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// A map of the keys that the table lists under it.
    Section,
    Sections,
    /// One line.
    Text,
    /// Any text, never quoted in a finding.
    Block,
    /// A block that is left out of the cluster state.
    Credential,
    Flag,
    Count,
    Integer,
    Port,
    Duration,
    /// One of these words, in any case.
    OneOf(&'static str),
    Roles,
    List,
    Map,
    MapOfLists,
    /// A Kubernetes object, passed on as it is.
    Object,
    Objects,
    /// Not looked into.
    Any,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Treatment {
    Honoured,
    /// keelson's own.
    Added,
    Ignored,
    Refused,
}

pub(crate) struct Key {
    /// As in `nodes[].taints[].key`.
    pub path: String,
    pub kind: Kind,
    pub treatment: Treatment,
    pub text: &'static str,
}

impl Key {
    pub fn name(&self) -> &str {
        self.path.rsplit('.').next().unwrap_or_default()
    }

    /// The scope that this key is in: empty at the top level.
    pub fn scope(&self) -> &str {
        self.path.rsplit_once('.').map_or("", |(scope, _)| scope)
    }

    /// The scope of the keys under this one.
    pub fn inner_scope(&self) -> String {
        format!("{}{}", self.path, if self.kind == Kind::Sections { "[]" } else { "" })
    }
}

static KEYS: LazyLock<Vec<Key>> = LazyLock::new(|| {
    let rows = include_str!("keys.txt").lines().filter(|line| !line.starts_with('#'));
    rows.filter_map(row).flatten().collect()
});

static SCOPES: LazyLock<HashMap<&str, Vec<&Key>>> = LazyLock::new(|| {
    let mut scopes = HashMap::<_, Vec<_>>::new();
    for key in all() {
        scopes.entry(key.scope()).or_default().push(key);
    }
    scopes
});

pub(crate) fn all() -> &'static [Key] {
    &KEYS
}

pub(crate) fn within(scope: &str) -> &'static [&'static Key] {
    SCOPES.get(scope).map_or(&[], Vec::as_slice)
}

pub(crate) fn find(scope: &str, name: &str) -> Option<&'static Key> {
    within(scope)
        .iter()
        .find(|key| key.path.get(scope.len() + usize::from(!scope.is_empty())..) == Some(name))
        .copied()
}

fn row(line: &'static str) -> Option<Vec<Key>> {
    let [paths, kind, treatment, text] = line.split('|').map(str::trim).collect::<Vec<_>>()[..] else {
        return None;
    };
    let kind = match kind {
        "section" => Kind::Section,
        "sections" => Kind::Sections,
        "text" => Kind::Text,
        "block" => Kind::Block,
        "credential" => Kind::Credential,
        "flag" => Kind::Flag,
        "count" => Kind::Count,
        "integer" => Kind::Integer,
        "port" => Kind::Port,
        "duration" => Kind::Duration,
        "roles" => Kind::Roles,
        "list" => Kind::List,
        "map" => Kind::Map,
        "map of lists" => Kind::MapOfLists,
        "object" => Kind::Object,
        "objects" => Kind::Objects,
        "any" => Kind::Any,
        other => Kind::OneOf(other.strip_prefix("one of ")?),
    };
    let treatment = match treatment {
        "honoured" => Treatment::Honoured,
        "added" => Treatment::Added,
        "ignored" => Treatment::Ignored,
        "refused" => Treatment::Refused,
        _ => return None,
    };
    let paths = expand(&paths.replace('*', &format!("{{{}}}", SERVICES.join(","))));
    Some(paths.into_iter().map(|path| Key { path, kind, treatment, text }).collect())
}

fn expand(pattern: &str) -> Vec<String> {
    let group = pattern.split_once('{').and_then(|(head, rest)| Some((head, rest.split_once('}')?)));
    match group {
        Some((head, (names, tail))) => {
            names.split(',').flat_map(|name| expand(&format!("{head}{name}{tail}"))).collect()
        }
        None => vec![pattern.to_owned()],
    }
}

#[cfg(test)]
mod tests;
