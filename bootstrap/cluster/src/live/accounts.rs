//! A new cluster's controller manager makes a service account for each controller in turn, and starts the next
//! controller only then. Made all at once, they share their writes to etcd.

use futures::future::join_all;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::ClusterRoleBinding;
use kube::api::{ListParams, ObjectMeta, PostParams};
use kube::{Api, Client, ResourceExt};

const NAMESPACE: &str = "kube-system";

/// Those that the API server has given roles. A failure does not matter, since the controller manager makes what is missing.
pub(super) async fn create_for_controllers(client: Client) {
    let bindings = Api::<ClusterRoleBinding>::all(client.clone()).list(&ListParams::default()).await;
    let of_controllers =
        bindings.into_iter().flatten().filter(|it| it.name_any().starts_with("system:controller:"));
    let subjects = of_controllers.flat_map(|binding| binding.subjects.unwrap_or_default());
    let (api, options) = (Api::<ServiceAccount>::namespaced(client, NAMESPACE), PostParams::default());
    let mut accounts = Vec::new();
    for subject in subjects.filter(|it| it.namespace.as_deref() == Some(NAMESPACE)) {
        let metadata = ObjectMeta { name: Some(subject.name), ..Default::default() };
        accounts.push(ServiceAccount { metadata, ..Default::default() });
    }
    join_all(accounts.iter().map(|account| api.create(&options, account))).await;
}
