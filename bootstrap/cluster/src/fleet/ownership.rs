//! Whose are these hosts? Pure.

use std::collections::{BTreeMap, BTreeSet};

use keelson_core::{Code, Finding, Secret};
use keelson_plan::state::{StateCopy, believe};
use keelson_plan::{Component, State};

use crate::hosts::{CLEANER, Listed};

/// Files that only another installer leaves: path, installer, and how to clear it.
pub const FOREIGN_FILES: [(&str, &str, &str); 6] = [
    ("/etc/kubernetes/ssl/kube-ca.pem", "RKE", "`rke remove`"),
    ("/etc/kubernetes/kubelet.conf", "kubeadm", "`kubeadm reset`"),
    ("/etc/kubernetes/admin.conf", "kubeadm", "`kubeadm reset`"),
    ("/etc/kubernetes/manifests/kube-apiserver.yaml", "kubeadm", "`kubeadm reset`"),
    ("/var/lib/rancher/k3s/agent", "k3s", "`k3s-uninstall.sh`"),
    ("/var/lib/rancher/rke2/agent", "RKE2", "`rke2-uninstall.sh`"),
];
pub const RKE_LABEL: &str = "io.rancher.rke.container.name";

/// What one host holds.
pub struct Holding {
    pub node: String,
    pub is_local: bool,
    /// The file gives it the etcd or controlplane role.
    pub should_hold: bool,
    pub state: Option<State>,
    /// The highest generation that it has seen reserved.
    pub reserved: u64,
    /// Why its copy of the state cannot be read, if it has such a one.
    pub unreadable: Option<Finding>,
    /// The nodes that showed another SSH host key than its copy records.
    pub changed_host_keys: BTreeSet<String>,
    pub containers: Vec<Listed>,
    pub foreign_files: Vec<&'static str>,
}

impl Holding {
    pub fn cluster_id(&self) -> Option<&str> {
        let labelled = || self.containers.iter().find_map(Listed::cluster);
        self.state.as_ref().map(|state| state.cluster_id.as_str()).or_else(labelled)
    }

    /// The cleaner of a removal that was cut off goes on without the lock, and would erase what a new run writes.
    pub fn being_erased(&self) -> Option<Finding> {
        let cleaner = self.containers.iter().find(|it| it.running && it.purpose() == Some(CLEANER))?;
        let finding = Finding::error(Code::ClusterLocked, "a removal is still erasing this host")
            .host(&self.node)
            .evidence(format!("{} is running", cleaner.name))
            .remedy("Wait until that container has ended, or run `keelson remove` again.");
        Some(finding)
    }

    fn copy(&self) -> Option<StateCopy<'_>> {
        let (node, changed_host_keys) = (&self.node, &self.changed_host_keys);
        Some(StateCopy { node, state: self.state.as_ref()?, changed_host_keys })
    }

    fn runs_etcd_or_api(&self) -> bool {
        let names = [Component::Etcd, Component::ApiServer].map(Component::container_name);
        self.containers.iter().any(|container| names.contains(&container.name))
    }

    fn other_installer(&self, takes_rke: bool) -> Option<Finding> {
        let rke: Vec<_> = self
            .containers
            .iter()
            .filter(|it| it.labels.contains_key(RKE_LABEL))
            .map(|it| it.name.as_str())
            .collect();
        let mut files = FOREIGN_FILES.iter().filter(|(_, installer, _)| !(takes_rke && *installer == "RKE"));
        let file = files.find(|(path, ..)| self.foreign_files.contains(path));
        let (installer, evidence, clear) = match file {
            _ if !rke.is_empty() && !takes_rke => {
                ("RKE", format!("containers: {}", rke.join(", ")), "`rke remove`")
            }
            // Addons copy such files about on a host that is ours already.
            Some((path, installer, clear)) if self.cluster_id().is_none() => {
                (*installer, format!("found {path}"), *clear)
            }
            _ => return None,
        };
        let finding =
            Finding::error(Code::ForeignInstallation, format!("this host runs {installer}, or did"));
        let adopt = if installer == "RKE" {
            "To take that cluster over, see `keelson adopt --dry-run`. "
        } else {
            ""
        };
        let remedy = format!(
            "{adopt}Take it out of the file; or, if that cluster is not needed, clear it with {clear}."
        );
        Some(finding.host(&self.node).evidence(evidence).remedy(remedy))
    }
}

/// What says that a cluster is the one that the file means.
pub struct Claim<'a> {
    pub cluster_name: &'a str,
    /// Derived from the recovery key beside the file. A host that was only ever a worker cannot know it.
    pub mac_key: Option<Secret>,
    /// How many hosts of the file should hold the state.
    pub holders: usize,
    /// Whether containers and damaged copies count as ours when no host has any state.
    pub takes_orphans: bool,
    /// Whether hosts that run RKE count as ours before an adoption has begun.
    pub takes_rke: bool,
}

impl Claim<'_> {
    fn is_key_of(&self, holding: &Holding) -> bool {
        holding.state.as_ref().is_some_and(|state| Some(&state.recovery.mac_key) == self.mac_key.as_ref())
    }
}

/// Why a cluster is taken for the file's, the weightiest reason first.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Signs {
    has_recovery_key: bool,
    is_on_most_holders: bool,
    is_on_this_host: bool,
}

/// The state to believe among the copies of one cluster, if that cluster is the file's.
fn candidate(
    holdings: &[Holding],
    mut own: Vec<&Holding>,
    claim: &Claim,
) -> Result<Option<(Signs, State)>, Finding> {
    let knows_key = |holding: &&Holding| claim.is_key_of(holding);
    let has_recovery_key = own.iter().any(knows_key);
    if has_recovery_key {
        own.retain(knows_key);
    }
    let on_holders = own.iter().filter(|holding| holding.should_hold).count();
    // A file may hand every such role to new hosts at once. Then only the old ones, now workers, have the state.
    let is_handover =
        on_holders == 0 && !holdings.iter().any(|holding| holding.should_hold && holding.runs_etcd_or_api());
    let witnesses = own.iter().filter(|holding| match is_handover {
        true => has_recovery_key || holding.is_local,
        false => holding.should_hold,
    });
    let witnesses: BTreeSet<_> = witnesses.map(|holding| holding.node.as_str()).collect();
    let copies: Vec<_> = own.iter().filter_map(|holding| holding.copy()).collect();
    let Some(state) = believe(&copies, |node| witnesses.contains(node))? else { return Ok(None) };
    let is_here = |holding: &Holding| holding.is_local && holding.cluster_id() == Some(&state.cluster_id);
    let signs = Signs {
        has_recovery_key,
        is_on_most_holders: on_holders * 2 > claim.holders,
        is_on_this_host: holdings.iter().any(is_here),
    };
    Ok((state.cluster_name == claim.cluster_name && signs != Signs::default())
        .then(|| (signs, state.clone())))
}

/// The newest state of the file's cluster, if there is one yet. Any host that holds something else is refused.
///
/// Most clusters are called `local`, so the name is not enough: a cluster is ours if this host is part
/// of it, the recovery key beside the file is its own, or most of the file's state hosts hold it.
pub fn judge(holdings: &[Holding], claim: &Claim) -> Result<Option<State>, Vec<Finding>> {
    let mut clusters: BTreeMap<&str, Vec<&Holding>> = BTreeMap::new();
    for holding in holdings {
        if let Some(state) = &holding.state {
            clusters.entry(&state.cluster_id).or_default().push(holding);
        }
    }
    let candidates = clusters.values().map(|own| candidate(holdings, own.clone(), claim));
    let candidates = candidates.collect::<Result<Vec<_>, _>>().map_err(|conflict| vec![conflict])?;
    let ours = candidates.into_iter().flatten().max_by_key(|(signs, _)| *signs).map(|(_, state)| state);
    // A damaged copy is written again from a good one. A newer one must not be, unless a worker made it up.
    let blocks = |holding: &&Holding| match (&ours, &holding.unreadable) {
        (_, None) => false,
        (None, Some(why)) => !claim.takes_orphans || why.code == Code::StateTooNew,
        (Some(ours), Some(why)) => why.code == Code::StateTooNew && ours.is_holder(&holding.node),
    };
    let unreadable = Vec::from_iter(holdings.iter().filter(blocks).filter_map(|it| it.unreadable.clone()));
    if !unreadable.is_empty() {
        return Err(unreadable);
    }
    let refusal = |holding: &Holding| {
        let is_adopted =
            ours.as_ref().is_some_and(|it| it.adoption.is_some() && it.nodes.contains_key(&holding.node));
        let takes_rke = is_adopted || (claim.takes_rke && ours.is_none());
        let foreign =
            holding.cluster_id().filter(|id| ours.as_ref().is_none_or(|ours| ours.cluster_id != *id));
        let foreign = foreign.filter(|_| !(claim.takes_orphans && clusters.is_empty()));
        holding
            .other_installer(takes_rke)
            .or_else(|| Some(other_cluster(&holding.node, holding.state.as_ref(), foreign?)))
    };
    // While a host without a state is in the way, the remedy must not have one cleared that holds the operator's own.
    let is_orphan =
        |holding: &Holding| holding.should_hold && holding.state.is_none() && holding.runs_etcd_or_api();
    let has_refused_orphan = holdings.iter().any(|holding| is_orphan(holding) && refusal(holding).is_some());
    let blamed = holdings.iter().filter(|it| !(has_refused_orphan && !it.should_hold && claim.is_key_of(it)));
    match Vec::from_iter(blamed.filter_map(refusal)) {
        findings if findings.is_empty() => Ok(ours),
        findings => Err(findings),
    }
}

pub fn other_cluster(node: &str, state: Option<&State>, id: &str) -> Finding {
    let evidence = match state {
        Some(state) => {
            let nodes: Vec<_> = state.nodes.keys().take(10).map(String::as_str).collect();
            format!("it holds cluster \"{}\" ({id}), with nodes {}", state.cluster_name, nodes.join(", "))
        }
        None => format!("it runs containers of cluster {id}, whose state is not on the hosts that answered"),
    };
    Finding::error(Code::ForeignCluster, "this host belongs to another keelson cluster").host(node).evidence(evidence).remedy(
        "If it is this cluster, check `cluster_name` and `prefix_path`, and put its recovery.key beside the file; \
         if its state is lost, run `keelson snapshot restore`. \
         Otherwise take the host out of the file, or clear it with `keelson remove` and a file that lists it alone.",
    )
}

#[cfg(test)]
mod tests;
