//! The Node objects.

use std::collections::BTreeSet;

use http::Method;
use keelson_core::{Code, Finding};
use keelson_plan::labels::{CORDONED, OWNED};
use keelson_plan::{Component, WantedNode};
use keelson_spec::Taint;
use serde_json::{Value, json};

use super::{Run, through_api};
use crate::api::{Api, absent_as_none, items, node_path, text};
use crate::observe::{marks, taint};

impl Run<'_> {
    /// A Node is made before its kubelet starts, so that no pod lands on it before its taints do.
    pub(super) async fn mark_node(&self, node: &str) -> Result<(), Finding> {
        let Some(wanted) = self.wanted.nodes.get(node) else { return Ok(()) };
        let mark = async |api: &Api| {
            if let Some(found) = api.get(&node_path(node)).await? {
                api.send(Method::PATCH, &node_path(node), Some(&patch(&found, wanted))).await?;
                return Ok(Ok(()));
            }
            match api.send(Method::POST, "/api/v1/nodes", Some(&self.new_node(node, wanted))).await {
                Err(refusal) if refusal.is_final() => Ok(Err(not_admitted(&refusal.text))),
                made => made.map(|_| Ok(())),
            }
        };
        let marked =
            through_api(self.site, &self.events(node), "set the Node's labels and taints", mark).await;
        marked.flatten().map_err(|finding| finding.host(node))
    }

    fn new_node(&self, name: &str, wanted: &WantedNode) -> Value {
        // The kubelet applies these flags only to a Node that it makes itself. The node's own entry wins over them.
        let registration = &self.site.cluster.kubelet.registration;
        let mut labels = registration.labels.clone();
        labels.extend(wanted.marks.labels.clone());
        let mut seen = BTreeSet::new();
        let all = wanted.marks.taints.iter().chain(&registration.taints);
        let mut taints: Vec<_> =
            all.filter(|it| seen.insert([it.key.clone(), it.effect.clone()])).map(taint_json).collect();
        if self.site.cluster.external_cloud_provider {
            // The kubelet adds this only to a Node that it makes itself.
            taints.push(json!({"key": "node.cloudprovider.kubernetes.io/uninitialized", "value": "true", "effect": "NoSchedule"}));
        }
        json!({
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": labels, "annotations": {OWNED: wanted.marks.owned}},
            "spec": {"taints": taints, "providerID": registration.provider_id},
            // kube-proxy and the agents need it, and need not wait for the kubelet.
            "status": {"addresses": [{"type": "InternalIP", "address": wanted.address}]},
        })
    }

    pub(super) async fn delete_node(&self, node: &str) -> Result<(), Finding> {
        let delete = async |api: &Api| {
            api.delete(&node_path(node)).await?;
            // Kubernetes would do this a minute later, and until then start none of them elsewhere.
            for pod in api.list(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{node}")).await? {
                let [namespace, name] = ["namespace", "name"].map(|field| text(&pod["metadata"][field]));
                let options =
                    json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}});
                let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
                absent_as_none(api.send(Method::DELETE, &path, Some(&options)).await)?;
            }
            Ok(())
        };
        through_api(self.site, &self.events(node), "delete the Node", delete).await
    }

    /// A Node that someone else cordoned stays theirs to uncordon.
    pub(super) async fn cordon(&self, node: &str) -> Result<(), Finding> {
        self.set_cordon(node, |found| found["spec"]["unschedulable"] != true, json!(true), json!("true"))
            .await
    }

    pub(super) async fn uncordon(&self, node: &str) -> Result<(), Finding> {
        let ours = |found: &Value| found["metadata"]["annotations"][CORDONED].is_string();
        self.set_cordon(node, ours, Value::Null, Value::Null).await
    }

    async fn set_cordon(
        &self,
        node: &str,
        due: fn(&Value) -> bool,
        cordon: Value,
        mark: Value,
    ) -> Result<(), Finding> {
        let patch = json!({"metadata": {"annotations": {CORDONED: mark}}, "spec": {"unschedulable": cordon}});
        let set = async |api: &Api| match api.get(&node_path(node)).await?.filter(due) {
            Some(_) => api.send(Method::PATCH, &node_path(node), Some(&patch)).await.map(drop),
            None => Ok(()),
        };
        through_api(self.site, &self.events(node), "cordon or uncordon the Node", set).await
    }
}

fn not_admitted(evidence: &str) -> Finding {
    Finding::error(Code::KubeletCannotRegister, "the API server refuses to register this node")
        .component(Component::Kubelet.as_str())
        .evidence(evidence)
        .remedy("Change the admission policy or webhook that it names, or the node's labels and taints.")
}

/// It carries the Node's version, because it replaces the whole list of taints.
fn patch(found: &Value, wanted: &WantedNode) -> Value {
    let current = marks(found);
    let next = current.following(&wanted.marks);
    let mut labels = json!(next.labels);
    for dropped in current.labels.keys().filter(|key| !next.labels.contains_key(*key)) {
        labels[dropped] = Value::Null;
    }
    let kept = items(&found["spec"]["taints"]).filter(|it| next.taints.contains(&taint(it))).cloned();
    let taints: Vec<_> = kept.chain(next.taints.difference(&current.taints).map(taint_json)).collect();
    json!({
        "metadata": {"resourceVersion": found["metadata"]["resourceVersion"], "labels": labels, "annotations": {OWNED: next.owned}},
        "spec": {"taints": taints},
    })
}

fn taint_json(taint: &Taint) -> Value {
    json!({"key": taint.key, "value": taint.value, "effect": taint.effect})
}
