//! What is read off a pod. Pure.

use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;

pub fn name(pod: &Pod) -> String {
    format!("{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

pub fn node(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub fn owner(pod: &Pod) -> Option<&OwnerReference> {
    pod.owner_references().iter().find(|owner| owner.controller == Some(true))
}

/// The kind of its owner.
pub fn controller(pod: &Pod) -> Option<&str> {
    owner(pod).map(|owner| owner.kind.as_str())
}

pub fn has_finished(pod: &Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|status| status.phase.as_deref()), Some("Succeeded" | "Failed"))
}

/// It has neither finished nor been told to.
pub fn is_live(pod: &Pod) -> bool {
    !has_finished(pod) && pod.metadata.deletion_timestamp.is_none()
}

pub fn is_ready(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// What its containers wait for, or else the scheduler or the kubelet.
pub fn why_unready(pod: &Pod) -> String {
    let status = pod.status.clone().unwrap_or_default();
    let mut containers =
        status.init_container_statuses.into_iter().chain(status.container_statuses).flatten();
    let waiting = containers.find_map(|container| container.state?.waiting);
    let waiting = waiting.map(|it| Vec::from_iter(it.reason.into_iter().chain(it.message)).join(": "));
    let unmet = || status.conditions?.into_iter().find_map(|it| it.message.filter(|_| it.status != "True"));
    waiting.or_else(unmet).unwrap_or_else(|| "it has no status yet".to_owned())
}

pub fn host_paths(pod: &Pod) -> impl Iterator<Item = &str> {
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    volumes.filter_map(|volume| Some(volume.host_path.as_ref()?.path.as_str()))
}
