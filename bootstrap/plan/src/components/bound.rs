//! Which of a host's paths Docker is to bind, as far as that is known before there is a state to render.

use std::collections::BTreeSet;

use keelson_spec::{Cluster, Node, Role};

use super::api_server::audit_directory;
use super::snapshot_directory;
use crate::ETCD_LOG;

pub fn bound_paths(cluster: &Cluster, node: &Node) -> BTreeSet<String> {
    let data_dir = cluster.data_dir();
    let mut paths = BTreeSet::from([format!("{data_dir}/components")]);
    let mut extras = vec![&cluster.kube_proxy];
    if node.has(Role::Etcd) {
        extras.push(&cluster.etcd);
        paths.extend(["etcd", ETCD_LOG, "state"].map(|name| format!("{data_dir}/{name}")));
        paths.extend(cluster.backup.as_ref().map(|_| snapshot_directory(cluster)));
    }
    if node.has(Role::ControlPlane) {
        extras.extend([&cluster.api_server.extras, &cluster.controller_manager, &cluster.scheduler]);
        let directory = cluster.api_server.audit.as_ref().and_then(audit_directory);
        paths.extend(directory.map(|directory| format!("{}{directory}", cluster.prefix_path)));
    }
    let sources =
        extras.into_iter().flat_map(|extras| &extras.binds).filter_map(|bind| bind.split(':').next());
    // Any other source is the name of a volume.
    paths.extend(sources.filter(|source| source.starts_with('/')).map(str::to_owned));
    paths
}
