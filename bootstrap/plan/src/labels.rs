//! A Node's labels and taints follow the file, and those that others set are left alone.

use std::collections::{BTreeMap, BTreeSet};

use keelson_spec::{Node, Role, Taint};
use serde::{Deserialize, Serialize};
use serde_json::json;

/// Holds an [`Owned`]. It also marks a Node as one of keelson's.
pub const OWNED: &str = "keelson.io/owned";
/// On a Node that keelson cordoned, and so may uncordon.
pub const CORDONED: &str = "keelson.io/cordoned";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Marks {
    pub labels: BTreeMap<String, String>,
    pub taints: BTreeSet<Taint>,
    /// The [`OWNED`] annotation.
    pub owned: Option<String>,
}

#[derive(Default, Serialize, Deserialize)]
struct Owned {
    labels: BTreeSet<String>,
    /// Key and effect, which together identify a taint.
    taints: BTreeSet<(String, String)>,
}

impl Marks {
    /// What the file asks for, with RKE's role labels and taints.
    pub fn wanted(node: &Node) -> Self {
        let key = |role: &str| format!("node-role.kubernetes.io/{role}");
        let mut labels: BTreeMap<_, _> =
            node.roles.iter().map(|role| (key(role.as_str()), "true".into())).collect();
        if node.has(Role::ControlPlane) {
            // The spelling that charts select on.
            labels.insert(key("control-plane"), String::new());
        }
        labels.extend(node.labels.clone());
        let role_taints = [(Role::Etcd, "NoExecute"), (Role::ControlPlane, "NoSchedule")]
            .into_iter()
            .filter(|(role, _)| node.has(*role) && !node.has(Role::Worker))
            .map(|(role, effect)| Taint {
                key: key(role.as_str()),
                value: "true".into(),
                effect: effect.into(),
            });
        let taints: BTreeMap<_, _> =
            role_taints.chain(node.taints.clone()).map(|it| (identity(&it), it)).collect();
        let owned =
            Owned { labels: labels.keys().cloned().collect(), taints: taints.keys().cloned().collect() };
        Self { labels, taints: taints.into_values().collect(), owned: Some(json!(owned).to_string()) }
    }

    /// What a Node that has these should have: ours as `wanted` says, and everyone else's as they are.
    pub fn following(&self, wanted: &Marks) -> Marks {
        let owned: Owned =
            self.owned.as_deref().and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        let replaced: BTreeSet<_> = wanted.taints.iter().map(identity).chain(owned.taints).collect();
        let mut next = Marks { owned: wanted.owned.clone(), ..self.clone() };
        next.labels.retain(|key, _| !owned.labels.contains(key));
        next.labels.extend(wanted.labels.clone());
        next.taints.retain(|taint| !replaced.contains(&identity(taint)));
        next.taints.extend(wanted.taints.clone());
        next
    }
}

fn identity(taint: &Taint) -> (String, String) {
    (taint.key.clone(), taint.effect.clone())
}
