//! API versions that no supported Kubernetes serves any more.

use keelson_core::{Code, Finding};

use crate::object::Object;

const POD_SECURITY: &str = "Pod Security Admission (the namespace label pod-security.kubernetes.io/enforce)";

/// The release that removed it, and what took its place.
fn removal(api_version: &str, kind: &str) -> Option<(&'static str, &'static str)> {
    Some(match (api_version, kind) {
        ("extensions/v1beta1", "PodSecurityPolicy") => ("1.16", POD_SECURITY),
        ("policy/v1beta1", "PodSecurityPolicy") => ("1.25", POD_SECURITY),
        ("extensions/v1beta1", "NetworkPolicy") => ("1.16", "networking.k8s.io/v1"),
        ("extensions/v1beta1" | "networking.k8s.io/v1beta1", "Ingress" | "IngressClass") => {
            ("1.22", "networking.k8s.io/v1")
        }
        ("extensions/v1beta1" | "apps/v1beta1" | "apps/v1beta2", _) => ("1.16", "apps/v1"),
        ("batch/v2alpha1", _) => ("1.21", "batch/v1"),
        ("admissionregistration.k8s.io/v1beta1", kind) if kind.ends_with("WebhookConfiguration") => {
            ("1.22", "admissionregistration.k8s.io/v1")
        }
        ("apiextensions.k8s.io/v1beta1", _) => ("1.22", "apiextensions.k8s.io/v1"),
        ("apiregistration.k8s.io/v1beta1", _) => ("1.22", "apiregistration.k8s.io/v1"),
        ("certificates.k8s.io/v1beta1", "CertificateSigningRequest") => ("1.22", "certificates.k8s.io/v1"),
        ("coordination.k8s.io/v1beta1", "Lease") => ("1.22", "coordination.k8s.io/v1"),
        ("rbac.authorization.k8s.io/v1beta1", _) => ("1.22", "rbac.authorization.k8s.io/v1"),
        ("scheduling.k8s.io/v1beta1", "PriorityClass") => ("1.22", "scheduling.k8s.io/v1"),
        ("storage.k8s.io/v1beta1", "CSIDriver" | "CSINode" | "StorageClass" | "VolumeAttachment") => {
            ("1.22", "storage.k8s.io/v1")
        }
        ("batch/v1beta1", _) => ("1.25", "batch/v1"),
        ("discovery.k8s.io/v1beta1", _) => ("1.25", "discovery.k8s.io/v1"),
        ("events.k8s.io/v1beta1", _) => ("1.25", "events.k8s.io/v1"),
        ("autoscaling/v2beta1", _) => ("1.25", "autoscaling/v2"),
        ("policy/v1beta1", _) => ("1.25", "policy/v1"),
        ("node.k8s.io/v1beta1", _) => ("1.25", "node.k8s.io/v1"),
        ("autoscaling/v2beta2", _) => ("1.26", "autoscaling/v2"),
        ("flowcontrol.apiserver.k8s.io/v1beta1", _) => ("1.26", "flowcontrol.apiserver.k8s.io/v1"),
        ("storage.k8s.io/v1beta1", "CSIStorageCapacity") => ("1.27", "storage.k8s.io/v1"),
        ("flowcontrol.apiserver.k8s.io/v1beta2", _) => ("1.29", "flowcontrol.apiserver.k8s.io/v1"),
        ("flowcontrol.apiserver.k8s.io/v1beta3", _) => ("1.32", "flowcontrol.apiserver.k8s.io/v1"),
        _ => return None,
    })
}

pub(crate) fn check(object: &Object) -> Result<(), Finding> {
    let version = object.api_version();
    let Some((release, replacement)) = removal(version, &object.id.kind) else { return Ok(()) };
    let message = format!("{} uses {version}, which Kubernetes {release} removed", object.id);
    Err(Finding::error(Code::AddonRemovedApi, message)
        .evidence(format!("apiVersion: {version}\nkind: {}", object.id.kind))
        .remedy(format!("Use {replacement} instead. Its fields may differ.")))
}
