//! The Node objects.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::{self, Node, NodeAddress, NodeSpec, NodeStatus};
use keelson_core::{Code, Finding};
use keelson_plan::labels::{CORDONED, OWNED};
use keelson_plan::{Component, WantedNode};
use keelson_spec::Taint;
use kube::ResourceExt;
use kube::api::ObjectMeta;
use serde_json::{Value, json};

use super::Run;
use crate::Machine;
use crate::hosts::{Api, ApiError, ApiOf, Host, Platform, Pods};
use crate::observe::{marks, taint, taints};

/// Has the controller manager attach the node's volumes, as a kubelet asks by default.
const ATTACHES_VOLUMES: &str = "volumes.kubernetes.io/controller-managed-attach-detach";

enum Marked {
    Patched,
    Created,
    Refused(ApiError),
}

impl<H: Platform> Run<'_, H> {
    /// A Node is made before its kubelet starts, so that no pod lands on it before its taints do.
    pub(super) async fn mark_node(&self, node: &str) -> Result<(), Finding> {
        let (machine, Some(wanted)) = (self.fleet.machine(node)?, self.wanted()?.nodes.get(node)) else {
            return Ok(());
        };
        let mark = async |api: &ApiOf<H>| {
            if let Some(found) = api.node(node).await? {
                // A write that changes nothing still goes through the admission webhooks, which may be down.
                if marks(&found).following(&wanted.marks) != marks(&found) {
                    api.patch_node(node, &patch(&found, wanted)).await?;
                }
                return Ok(Marked::Patched);
            }
            let pod_range = self.pod_range_in_use(api, machine).await?;
            match api.create_node(&self.new_node(machine, wanted, pod_range)).await {
                Err(refusal) if refusal.is_final() => Ok(Marked::Refused(refusal)),
                made => made.map(|()| Marked::Created),
            }
        };
        match self.through_api(&self.events(node), "set the Node's labels and taints", mark).await? {
            Marked::Patched => Ok(()),
            Marked::Created => self.register_again(machine).await,
            Marked::Refused(refusal) => Err(not_admitted(&refusal.text).host(node)),
        }
    }

    /// A kubelet registers its devices and volume drivers only when it starts.
    async fn register_again(&self, machine: &Machine<H>) -> Result<(), Finding> {
        if machine.status(Component::Kubelet).await?.is_none_or(|it| !it.running) {
            return Ok(());
        }
        machine.stop(Component::Kubelet).await?;
        machine.resume(Component::Kubelet).await
    }

    /// The range from which the host's pods have their addresses, if they may keep it. Another would strand them.
    async fn pod_range_in_use(
        &self,
        api: &ApiOf<H>,
        machine: &Machine<H>,
    ) -> Result<Option<Ipv4Net>, ApiError> {
        let network = &self.fleet.cluster.network;
        let range_of = |machine: &Machine<H>| {
            let nets = machine
                .facts
                .interfaces
                .iter()
                .flat_map(|interface| &interface.addresses)
                .map(Ipv4Net::trunc);
            nets.into_iter()
                .find(|net| net.prefix_len() == network.node_prefix && network.pod_range.contains(net))
        };
        let Some(range) = range_of(machine) else { return Ok(None) };
        // A worker's word must not cost a holder its range.
        let mut rivals = self
            .fleet
            .listed()
            .filter(|other| other.name() != machine.name() && (machine.is_worker() || !other.is_worker()));
        let is_given = |node: &Node| {
            node.spec.as_ref().and_then(|spec| spec.pod_cidr.as_ref()) == Some(&range.to_string())
        };
        let is_taken =
            rivals.any(|other| range_of(other) == Some(range)) || api.nodes().await?.iter().any(is_given);
        Ok((!is_taken).then_some(range))
    }

    /// As the kubelet would have registered it. It applies its flags only to a Node that it makes itself.
    fn new_node(&self, machine: &Machine<H>, wanted: &WantedNode, pod_range: Option<Ipv4Net>) -> Node {
        let (name, cluster, arch) =
            (machine.name(), &self.fleet.cluster, machine.host.engine().arch.as_str());
        let registration = &cluster.kubelet.registration;
        let own = [
            ("kubernetes.io/hostname", name),
            ("kubernetes.io/os", "linux"),
            ("kubernetes.io/arch", arch),
            ("beta.kubernetes.io/os", "linux"),
            ("beta.kubernetes.io/arch", arch),
        ];
        let mut labels: BTreeMap<_, _> =
            own.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
        // The node's own entry wins over the kubelet's flags.
        labels.extend(registration.labels.clone().into_iter().chain(wanted.marks.labels.clone()));
        let uninitialized = cluster.external_cloud_provider.then(|| Taint {
            key: "node.cloudprovider.kubernetes.io/uninitialized".into(),
            value: "true".into(),
            effect: "NoSchedule".into(),
        });
        let mut seen = BTreeSet::new();
        let all = wanted.marks.taints.iter().chain(&registration.taints).chain(&uninitialized);
        let taints =
            all.filter(|it| seen.insert([it.key.clone(), it.effect.clone()])).map(api_taint).collect();
        let mut annotations = BTreeMap::from([(ATTACHES_VOLUMES.to_owned(), "true".to_owned())]);
        annotations.extend(wanted.marks.owned.clone().map(|owned| (OWNED.to_owned(), owned)));
        // kube-proxy and the agents need it, and need not wait for the kubelet.
        let address = NodeAddress { type_: "InternalIP".into(), address: wanted.address.to_string() };
        Node {
            metadata: ObjectMeta {
                name: Some(name.into()),
                labels: Some(labels),
                annotations: Some(annotations),
                ..Default::default()
            },
            spec: Some(NodeSpec {
                taints: Some(taints),
                provider_id: registration.provider_id.clone(),
                pod_cidr: pod_range.map(|range| range.to_string()),
                pod_cidrs: pod_range.map(|range| vec![range.to_string()]),
                ..Default::default()
            }),
            status: Some(NodeStatus { addresses: Some(vec![address]), ..Default::default() }),
        }
    }

    pub(super) async fn delete_node(&self, node: &str) -> Result<(), Finding> {
        let delete = async |api: &ApiOf<H>| {
            api.delete_node(node).await?;
            // Kubernetes would do this a minute later, and until then start none of them elsewhere.
            for pod in api.pods(Pods::OnNode(node)).await? {
                api.delete_pod(&pod, Some(Duration::ZERO)).await?;
            }
            Ok(())
        };
        self.through_api(&self.events(node), "delete the Node", delete).await
    }

    /// A Node that someone else cordoned stays theirs to uncordon.
    pub(super) async fn cordon(&self, node: &str) -> Result<(), Finding> {
        let is_open = |found: &Node| found.spec.as_ref().and_then(|spec| spec.unschedulable) != Some(true);
        self.set_cordon(node, is_open, json!(true), json!("true")).await
    }

    pub(super) async fn uncordon(&self, node: &str) -> Result<(), Finding> {
        self.set_cordon(node, |found| found.annotations().contains_key(CORDONED), Value::Null, Value::Null)
            .await
    }

    pub(super) async fn leave_cordon_to_operator(&self, node: &str) -> Result<(), Finding> {
        self.set_cordon(node, |_| true, json!(true), Value::Null).await
    }

    pub(super) async fn lift_any_cordon(&self, node: &str) -> Result<(), Finding> {
        self.set_cordon(node, |_| true, Value::Null, Value::Null).await
    }

    async fn set_cordon(
        &self,
        node: &str,
        due: fn(&Node) -> bool,
        cordon: Value,
        mark: Value,
    ) -> Result<(), Finding> {
        let patch = json!({"metadata": {"annotations": {CORDONED: mark}}, "spec": {"unschedulable": cordon}});
        let set = async |api: &ApiOf<H>| match api.node(node).await?.filter(due) {
            Some(_) => api.patch_node(node, &patch).await,
            None => Ok(()),
        };
        self.through_api(&self.events(node), "cordon or uncordon the Node", set).await
    }
}

fn not_admitted(evidence: &str) -> Finding {
    Finding::error(Code::KubeletCannotRegister, "the API server refuses to register this node")
        .component(Component::Kubelet.as_str())
        .evidence(evidence)
        .remedy("Change the admission policy or webhook that it names, or the node's labels and taints.")
}

/// It carries the Node's version, because it replaces the whole list of taints.
fn patch(found: &Node, wanted: &WantedNode) -> Value {
    let current = marks(found);
    let next = current.following(&wanted.marks);
    let mut labels = json!(next.labels);
    for dropped in current.labels.keys().filter(|key| !next.labels.contains_key(*key)) {
        labels[dropped] = Value::Null;
    }
    let kept = taints(found).filter(|it| next.taints.contains(&taint(it))).cloned();
    let taints: Vec<_> = kept.chain(next.taints.difference(&current.taints).map(api_taint)).collect();
    json!({
        "metadata": {"resourceVersion": found.resource_version(), "labels": labels, "annotations": {OWNED: next.owned}},
        "spec": {"taints": taints},
    })
}

fn api_taint(taint: &Taint) -> v1::Taint {
    let Taint { key, value, effect } = taint.clone();
    v1::Taint { key, value: Some(value), effect, time_added: None }
}
