//! Volumes that work only because RKE's kubelet runs in a container of its own. keelson's sees the host. Pure.

use k8s_openapi::api::core::v1::{Pod, Volume};
use keelson_core::text::some_of;
use keelson_core::{Code, Finding};
use keelson_plan::state::rke_container::KUBELET;
use keelson_spec::Role;
use serde_json::{Value, json};

use super::survey::{RkeApi, RkeHost};
use crate::pods;

/// RKE's kubelet has these in its image.
pub struct MountHelper {
    /// The field of a volume that needs it.
    source: &'static str,
    pub program: &'static str,
    packages: &'static str,
}

pub const MOUNT_HELPERS: [MountHelper; 2] = [
    MountHelper { source: "nfs", program: "mount.nfs", packages: "nfs-common or nfs-utils" },
    MountHelper { source: "iscsi", program: "iscsiadm", packages: "open-iscsi or iscsi-initiator-utils" },
];

pub fn obstacles(hosts: &[RkeHost], api: &RkeApi) -> Vec<Finding> {
    let of_host = |host| data_in_kubelet(host, api).into_iter().chain(lacking_helpers(host, api));
    hosts.iter().flat_map(of_host).collect()
}

fn volumes(pod: &Pod) -> impl Iterator<Item = &Volume> {
    pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten())
}

/// The volume itself, or the PersistentVolume that is bound to its claim.
fn source(pod: &Pod, volume: &Volume, api: &RkeApi) -> Value {
    let Some(claim) = &volume.persistent_volume_claim else { return json!(volume) };
    let is_bound = |spec: &&Value| {
        spec["claimRef"]["name"] == claim.claim_name.as_str()
            && spec["claimRef"]["namespace"].as_str() == pod.metadata.namespace.as_deref()
    };
    api.persistent_volumes.iter().map(|it| &it["spec"]).find(is_bound).cloned().unwrap_or_default()
}

fn has_sub_path(pod: &Pod, volume: &Volume) -> bool {
    let containers =
        pod.spec.iter().flat_map(|spec| spec.containers.iter().chain(spec.init_containers.iter().flatten()));
    let mut mounts = containers.flat_map(|container| container.volume_mounts.iter().flatten());
    mounts.any(|it| {
        it.name == volume.name && it.sub_path.iter().chain(&it.sub_path_expr).any(|path| !path.is_empty())
    })
}

/// The kubelet resolves a `subPath` itself. Where it does not see the host's directory, it makes one in its container.
fn data_in_kubelet(host: &RkeHost, api: &RkeApi) -> Option<Finding> {
    let kubelet = host.containers.get(KUBELET)?;
    let is_here =
        |pod: &&Pod| pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref()) == Some(&host.node.name);
    let mut hidden = Vec::new();
    for pod in api.pods.iter().filter(is_here) {
        for volume in volumes(pod).filter(|volume| has_sub_path(pod, volume)) {
            let source = source(pod, volume, api);
            let path = source["hostPath"]["path"].as_str().map(|path| path.trim_end_matches('/'));
            let unseen = path.filter(|path| kubelet.host_path(path).as_deref() != Some(*path));
            hidden.extend(unseen.map(|path| format!("{path} of {}", pods::name(pod))));
        }
    }
    (!hidden.is_empty()).then(|| {
        Finding::error(Code::RkeUnsupported, "pods keep data inside RKE's kubelet container, and would start without it")
            .host(&host.node.name)
            .evidence(format!("mounted with a subPath, and not bound into that container: {}", some_of(&hidden)))
            .remedy(
                "Stop those pods, and copy each directory to the host with `docker cp -a kubelet:PATH/. PATH`. \
                 Only then add PATH:PATH to `services.kubelet.extra_binds`, run `rke up`, and start them again.",
            )
    })
}

fn lacking_helpers(host: &RkeHost, api: &RkeApi) -> Vec<Finding> {
    let lacking = MOUNT_HELPERS
        .iter()
        .filter(|it| host.node.has(Role::Worker) && host.lacking_programs.contains(&it.program));
    let finding = |helper: &MountHelper| {
        let needs_it =
            |pod: &&Pod| volumes(pod).any(|volume| source(pod, volume, api)[helper.source].is_object());
        let users = some_of(api.pods.iter().filter(needs_it).map(pods::name));
        (!users.is_empty()).then(|| {
            Finding::error(
                Code::RkeUnsupported,
                format!("this worker lacks {}, which RKE's kubelet brings along", helper.program),
            )
            .host(&host.node.name)
            .evidence(format!("{users} mount {} volumes", helper.source))
            .remedy(format!("Install {} on the host.", helper.packages))
        })
    };
    lacking.filter_map(finding).collect()
}
