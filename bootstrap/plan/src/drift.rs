//! How a standing cluster differs from its file. It issues nothing, so `status` can ask.

use std::collections::BTreeMap;

use keelson_core::{Code, Finding};
use keelson_spec::{Cluster, Node};

use crate::labels::Marks;
use crate::state::backup_stores;
use crate::{ApiSeen, HostSeen, State, Wanted};

const MOST_SHOWN: usize = 10;

/// `hosts` are those that answered, and `api` is `None` while no API server does.
pub fn drift(
    cluster: &Cluster,
    state: &State,
    hosts: &BTreeMap<String, HostSeen>,
    api: Option<&ApiSeen>,
) -> Option<Finding> {
    if let Err(refusal) = state.check_fixed_settings(cluster) {
        return Some(refusal);
    }
    let mut differences = from_state(cluster, state);
    if differences.is_empty() {
        let traits = hosts.iter().map(|(name, host)| (name.clone(), host.traits.clone())).collect();
        let state =
            State { custom_encryption: cluster.api_server.custom_encryption.clone(), ..state.clone() };
        differences = match Wanted::render(cluster, &state, &traits) {
            Ok(wanted) => from_containers(&wanted, hosts),
            Err(finding) => vec![finding.message],
        };
    }
    differences.extend(api.into_iter().flat_map(|api| from_api(cluster, api)));
    let more = differences.len().saturating_sub(MOST_SHOWN);
    differences.truncate(MOST_SHOWN);
    differences.extend((more > 0).then(|| format!("and {more} more")));
    (!differences.is_empty()).then(|| {
        Finding::error(Code::ClusterDiffers, "the cluster does not run what the file says")
            .evidence(differences.join("\n"))
            .remedy("Run `keelson up`, which makes it so; with --dry-run it shows how. Or use the file that was applied.")
    })
}

fn from_state(cluster: &Cluster, state: &State) -> Vec<String> {
    let running = state.images.kubernetes;
    let asked = cluster.kubernetes_version.filter(|asked| !asked.is_met_by(running));
    let mut differences =
        Vec::from_iter(asked.map(|asked| format!("it runs Kubernetes {running}, and not {asked}")));
    differences.extend(
        state.upgrading_from.iter().map(|_| format!("the change to Kubernetes {running} is not finished")),
    );
    for node in &cluster.nodes {
        match state.nodes.get(&node.name) {
            None => differences.push(format!("{} has not joined", node.name)),
            Some(recorded) if recorded.roles() != node.roles => {
                differences.push(format!("{} has other roles", node.name))
            }
            Some(_) => {}
        }
    }
    if state.backup_stores != backup_stores(cluster) {
        differences.push("it keeps its snapshots in other stores, or takes none".to_owned());
    }
    let departed = state.nodes.keys().filter(|name| cluster.node(name).is_none());
    differences.extend(departed.map(|name| format!("{name} is not in the file")));
    if differences.is_empty() {
        differences.extend(
            state.leaves_to_issue(cluster).iter().map(|leaf| format!("certificate {leaf} has other names")),
        );
    }
    differences
}

fn from_api(cluster: &Cluster, api: &ApiSeen) -> Vec<String> {
    let differs = |node: &&Node| {
        api.nodes.get(&node.name).is_some_and(|marks| marks.following(&Marks::wanted(node)) != *marks)
    };
    let nodes =
        cluster.nodes.iter().filter(differs).map(|node| format!("{} has other labels or taints", node.name));
    let cordoned =
        api.cordoned.iter().map(|name| format!("{name} is still cordoned by a run that was cut off"));
    let access =
        (!api.access_granted).then(|| "the components or the administrators lack their rights".to_owned());
    nodes
        .chain(cordoned)
        .chain(access)
        .chain(api.addon_changes.iter().map(|change| format!("`up` would {change}")))
        .collect()
}

/// One that is absent has a finding of its own.
fn from_containers(wanted: &Wanted, hosts: &BTreeMap<String, HostSeen>) -> Vec<String> {
    let mut differences = Vec::new();
    for (name, host) in hosts {
        let Some(node) = wanted.nodes.get(name) else { continue };
        for (component, seen) in &host.containers {
            match node.containers.get(component) {
                None => differences.push(format!("{name} still has {component}")),
                Some(container) if container.hash() != seen.hash => {
                    differences.push(format!("{name} runs {component} with other settings"));
                }
                Some(_) => {}
            }
        }
    }
    differences
}
