//! Keeps flannel off the nodes that keelson has, and tells it how to reach them.

use k8s_openapi::api::core::v1::Node;
use keelson_core::Finding;
use keelson_core::node::{CNI_CONFIG_DIR, FLANNEL_ADDRESS, FLANNEL_DATA, tunnel_mac};
use keelson_spec::Backend;
use kube::ResourceExt;
use serde_json::{Value, json};

use crate::Machine;
use crate::apply::Run;
use crate::hosts::{Api, ApiOf, Host, Hosts, Kind, Platform};

pub(super) const FLANNEL_SETS: [&str; 2] = ["canal", "kube-flannel"];
/// On a Node that flannel must stay off.
const ADOPTED: &str = "keelson.io/adopted";
/// On flannel's DaemonSet: the patch that makes it as it was.
const WAY_BACK: &str = "keelson.io/before-adoption";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

/// `None` if it is kept off already. Under `OnDelete`, the new template restarts no pod on the other nodes.
fn keep_off(set: &Value) -> Option<Value> {
    set["metadata"]["annotations"][WAY_BACK].is_null().then_some(())?;
    let spec = |strategy: &Value, affinity: Value| json!({"updateStrategy": strategy, "template": {"spec": {"affinity": affinity}}});
    let affinity = &set["spec"]["template"]["spec"]["affinity"];
    let required = &affinity["nodeAffinity"][REQUIRED];
    // An empty object left behind would be another template, and restart every pod.
    let as_it_was = match (affinity, &affinity["nodeAffinity"]) {
        (Value::Null, _) => Value::Null,
        (_, Value::Null) => json!({"nodeAffinity": null}),
        _ => json!({"nodeAffinity": {REQUIRED: required}}),
    };
    let mut terms = required["nodeSelectorTerms"].as_array().cloned().unwrap_or_else(|| vec![json!({})]);
    for term in terms.iter_mut().filter(|term| term.is_object()) {
        let mut expressions = term["matchExpressions"].as_array().cloned().unwrap_or_default();
        expressions.push(json!({"key": ADOPTED, "operator": "DoesNotExist"}));
        term["matchExpressions"] = expressions.into();
    }
    let way_back = spec(&set["spec"]["updateStrategy"], as_it_was).to_string();
    Some(json!({
        "metadata": {"resourceVersion": set["metadata"]["resourceVersion"], "annotations": {WAY_BACK: way_back}},
        "spec": spec(&json!({"type": "OnDelete", "rollingUpdate": null}), json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}})),
    }))
}

fn as_it_was(set: &Value) -> Option<Value> {
    let spec: Value = serde_json::from_str(set["metadata"]["annotations"][WAY_BACK].as_str()?).ok()?;
    Some(json!({"metadata": {"annotations": {WAY_BACK: null}}, "spec": spec}))
}

/// flanneld takes this text apart by hand to get its address back, so it has flannel's own form.
fn backend_data(vni: u32, node: &Node) -> Option<String> {
    let mac = tunnel_mac(node.spec.as_ref()?.pod_cidr.as_ref()?.parse().ok()?);
    Some(format!(r#"{{"VNI":{vni},"VtepMAC":"{}"}}"#, mac.map(|byte| format!("{byte:02x}")).join(":")))
}

impl<H: Platform> Run<'_, H> {
    /// By name. Empty where the network stays RKE's.
    pub(super) async fn flannel_sets(&self) -> Result<Vec<(&'static str, Value)>, Finding> {
        let mut sets = Vec::new();
        for name in FLANNEL_SETS.into_iter().filter(|_| self.fleet.cluster.network.built_in.is_some()) {
            let read = async |api: &ApiOf<H>| api.object(Kind::DAEMON_SETS.in_system(name)).await;
            sets.extend(
                self.through_api(&self.fleet.events, "read flannel's DaemonSet", read)
                    .await?
                    .map(|set| (name, set)),
            );
        }
        Ok(sets)
    }

    async fn patch_flannel(&self, patch: fn(&Value) -> Option<Value>) -> Result<(), Finding> {
        for (name, _) in self.flannel_sets().await? {
            let object = Kind::DAEMON_SETS.in_system(name);
            let change = async |api: &ApiOf<H>| match api.object(object).await?.as_ref().and_then(patch) {
                Some(patch) => api.patch_object(object, &patch).await,
                None => Ok(()),
            };
            self.through_api(&self.fleet.events, "change flannel's DaemonSet", change).await?;
        }
        Ok(())
    }

    async fn patch_metadata(
        &self,
        node: &str,
        metadata: impl Fn(&Node) -> Option<Value>,
    ) -> Result<(), Finding> {
        let change = async |api: &ApiOf<H>| match api.node(node).await?.as_ref().and_then(&metadata) {
            Some(metadata) => api.patch_node(node, &json!({ "metadata": metadata })).await,
            None => Ok(()),
        };
        self.through_api(&self.events(node), "mark the Node", change).await
    }

    pub(super) async fn set_flannel_aside(&self, node: &str) -> Result<(), Finding> {
        self.patch_flannel(keep_off).await?;
        self.patch_metadata(node, |_| Some(json!({"labels": {ADOPTED: "true"}}))).await
    }

    /// The address stays flannel's, since the other nodes are known to reach it.
    pub(super) async fn announce_tunnel(&self, node: &str) -> Result<(), Finding> {
        let Some(Backend::Vxlan { vni, .. }) =
            self.fleet.cluster.network.built_in.as_ref().map(|it| it.backend)
        else {
            return Ok(());
        };
        self.patch_metadata(node, |found| {
            Some(json!({"annotations": {FLANNEL_DATA: backend_data(vni, found)?}}))
        })
        .await
    }

    /// flanneld would take its MAC address from the annotation, and keelson's nodes would take it for one of theirs.
    pub(super) async fn let_flannel_back(&self, node: &str) -> Result<(), Finding> {
        let unmark = |found: &Node| {
            let announced = found.annotations().get(FLANNEL_DATA);
            let vni = announced.and_then(|data| {
                u32::try_from(serde_json::from_str::<Value>(data).ok()?["VNI"].as_u64()?).ok()
            });
            let theirs =
                announced.filter(|_| announced != vni.and_then(|vni| backend_data(vni, found)).as_ref());
            found
                .labels()
                .contains_key(ADOPTED)
                .then(|| json!({"labels": {ADOPTED: null}, "annotations": {FLANNEL_DATA: theirs}}))
        };
        self.patch_metadata(node, unmark).await
    }

    pub(super) async fn release_flannel(&self) -> Result<(), Finding> {
        self.patch_flannel(as_it_was).await
    }

    /// Once flannel's DaemonSet is gone.
    pub(super) async fn forget_flannel(&self) -> Result<(), Finding> {
        let mut metadata = json!({"labels": {ADOPTED: null}});
        if self.fleet.cluster.network.built_in.is_some() {
            metadata["annotations"] = json!({FLANNEL_DATA: null, FLANNEL_ADDRESS: null});
        }
        for node in &self.fleet.cluster.nodes {
            self.patch_metadata(&node.name, |found| {
                found.labels().contains_key(ADOPTED).then(|| metadata.clone())
            })
            .await?;
        }
        Ok(())
    }
}

pub(super) async fn remove_parked_conflists<H: Hosts>(machine: &Machine<H>) -> Result<(), Finding> {
    for name in ["10-canal.parked", "10-flannel.parked"] {
        machine.host.remove(&format!("{CNI_CONFIG_DIR}/{name}")).await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flannel_is_kept_off_in_each_of_its_terms_and_can_be_made_as_it_was() {
        let linux = json!({"key": "kubernetes.io/os", "operator": "NotIn", "values": ["windows"]});
        let required = json!({"nodeSelectorTerms": [{"matchExpressions": [linux]}, {"matchFields": []}]});
        for affinity in [json!(null), json!({"nodeAffinity": {REQUIRED: required}})] {
            let spec = json!({"updateStrategy": {"type": "RollingUpdate"}, "template": {"spec": {"affinity": affinity}}});
            let patch = keep_off(&json!({ "spec": spec })).unwrap();
            let terms =
                &patch["spec"]["template"]["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"];
            assert!(
                terms.as_array().unwrap().iter().all(|term| term.to_string().contains(ADOPTED)),
                "{terms}"
            );
            assert_eq!(terms.to_string().contains("windows"), !affinity.is_null());
            assert_eq!(keep_off(&patch), None);
            assert_eq!(as_it_was(&patch).unwrap()["spec"], spec);
        }
    }
}
