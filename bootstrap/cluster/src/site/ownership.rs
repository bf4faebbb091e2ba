//! Whose are these hosts? Pure.

use std::collections::BTreeMap;

use keelson_core::Finding;
use keelson_plan::State;

use crate::containers::{CLEANER, Listed};

/// Files that only another installer leaves: path, installer, and how to clear it.
pub const FOREIGN_FILES: [(&str, &str, &str); 6] = [
    ("/etc/kubernetes/ssl/kube-ca.pem", "RKE", "`rke remove`"),
    ("/etc/kubernetes/kubelet.conf", "kubeadm", "`kubeadm reset`"),
    ("/etc/kubernetes/admin.conf", "kubeadm", "`kubeadm reset`"),
    ("/etc/kubernetes/manifests/kube-apiserver.yaml", "kubeadm", "`kubeadm reset`"),
    ("/var/lib/rancher/k3s/agent", "k3s", "`k3s-uninstall.sh`"),
    ("/var/lib/rancher/rke2/agent", "RKE2", "`rke2-uninstall.sh`"),
];
const RKE_LABEL: &str = "io.rancher.rke.container.name";

/// What one host holds.
pub struct Holding {
    pub node: String,
    pub is_local: bool,
    pub state: Option<State>,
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
        let finding = Finding::error("cluster-locked", "a removal is still erasing this host")
            .host(&self.node)
            .evidence(format!("{} is running", cleaner.name))
            .remedy("Wait until that container has ended, or run `keelson remove` again.");
        Some(finding)
    }

    fn other_installer(&self) -> Option<Finding> {
        let rke: Vec<_> = self
            .containers
            .iter()
            .filter(|it| it.labels.contains_key(RKE_LABEL))
            .map(|it| it.name.as_str())
            .collect();
        let file = FOREIGN_FILES.iter().find(|(path, ..)| self.foreign_files.contains(path));
        let (installer, evidence, clear) = match file {
            _ if !rke.is_empty() => ("RKE", format!("containers: {}", rke.join(", ")), "`rke remove`"),
            // Addons copy such files about on a host that is ours already.
            Some((path, installer, clear)) if self.cluster_id().is_none() => {
                (*installer, format!("found {path}"), *clear)
            }
            _ => return None,
        };
        let finding = Finding::error("foreign-installation", format!("this host runs {installer}, or did"));
        let remedy =
            format!("Take it out of the file; or, if that cluster is not needed, clear it with {clear}.");
        Some(finding.host(&self.node).evidence(evidence).remedy(remedy))
    }
}

/// What says that a cluster is the one that the file means.
pub struct Claim<'a> {
    pub cluster_name: &'a str,
    /// Of the recovery key beside the file.
    pub recipient: Option<String>,
    /// How many hosts of the file should hold the state.
    pub holders: usize,
    /// Whether containers count as ours when no host has any state.
    pub takes_orphans: bool,
}

/// The newest state of the file's cluster, if there is one yet. Any host that holds something else is refused.
///
/// Most clusters are called `local`, so the name is not enough: a cluster is ours if this host is part
/// of it, the recovery key beside the file is its own, or most of the file's state hosts hold it.
pub fn judge(holdings: &[Holding], claim: &Claim) -> Result<Option<State>, Vec<Finding>> {
    let mut clusters: BTreeMap<&str, Vec<&State>> = BTreeMap::new();
    for state in holdings.iter().filter_map(|holding| holding.state.as_ref()) {
        clusters.entry(&state.cluster_id).or_default().push(state);
    }
    let standing = |(id, copies): (&&str, &Vec<&'_ State>)| {
        let newest = copies.iter().max_by_key(|state| state.generation)?;
        let has_key = claim.recipient.as_ref() == Some(&newest.recovery.recipient);
        let is_here = holdings.iter().any(|holding| holding.is_local && holding.cluster_id() == Some(id));
        let signs = [has_key, copies.len() * 2 > claim.holders, is_here];
        (newest.cluster_name == claim.cluster_name && signs.contains(&true))
            .then(|| (signs, (*newest).clone()))
    };
    let ours = clusters.iter().filter_map(standing).max_by_key(|(signs, _)| *signs).map(|(_, state)| state);
    let refusal = |holding: &Holding| {
        let foreign =
            holding.cluster_id().filter(|id| ours.as_ref().is_none_or(|ours| ours.cluster_id != *id));
        let foreign = foreign.filter(|_| !(claim.takes_orphans && clusters.is_empty()));
        holding.other_installer().or_else(|| Some(other_cluster(holding, foreign?)))
    };
    match Vec::from_iter(holdings.iter().filter_map(refusal)) {
        findings if findings.is_empty() => Ok(ours),
        findings => Err(findings),
    }
}

fn other_cluster(holding: &Holding, id: &str) -> Finding {
    let evidence = match &holding.state {
        Some(state) => {
            let nodes: Vec<_> = state.nodes.keys().take(10).map(String::as_str).collect();
            format!("it holds cluster \"{}\" ({id}), with nodes {}", state.cluster_name, nodes.join(", "))
        }
        None => format!("it runs containers of cluster {id}, whose state is not on the hosts that answered"),
    };
    Finding::error("foreign-cluster", "this host belongs to another keelson cluster").host(&holding.node).evidence(evidence).remedy(
        "If it is this cluster, check `cluster_name` and `prefix_path`, and put its recovery.key beside the file. \
         Otherwise take the host out of the file, or clear it with `keelson remove` and a file that lists it alone.",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn state(id: &str, generation: u64) -> State {
        let frozen = State::parse(include_bytes!("../../../plan/tests/planner/state-1.json")).unwrap();
        State { cluster_id: id.into(), generation, ..frozen }
    }

    /// The first host is this one.
    fn hosts(states: [Option<State>; 3]) -> Vec<Holding> {
        let holding = |(index, state)| Holding {
            node: format!("n{index}"),
            is_local: index == 0,
            state,
            containers: Vec::new(),
            foreign_files: Vec::new(),
        };
        states.into_iter().enumerate().map(holding).collect()
    }

    fn verdict(
        hosts: &[Holding],
        name: &str,
        recipient: Option<&str>,
    ) -> Result<Option<u64>, Vec<(&'static str, String)>> {
        let claim = Claim {
            cluster_name: name,
            recipient: recipient.map(str::to_owned),
            holders: 3,
            takes_orphans: false,
        };
        let refusals = |all: Vec<Finding>| all.into_iter().map(|it| (it.code, it.host.unwrap())).collect();
        judge(hosts, &claim).map(|ours| ours.map(|state| state.generation)).map_err(refusals)
    }

    #[test]
    fn the_highest_generation_of_our_cluster_wins() {
        assert_eq!(verdict(&hosts([None, None, None]), "local", None), Ok(None));
        assert_eq!(verdict(&hosts([Some(state("a", 4)), None, None]), "local", None), Ok(Some(4)));
        assert_eq!(
            verdict(&hosts([None, Some(state("a", 4)), Some(state("a", 5))]), "local", None),
            Ok(Some(5))
        );
        assert_eq!(verdict(&hosts([None, None, Some(state("a", 1))]), "local", Some("age1")), Ok(Some(1)));
    }

    #[test]
    fn another_cluster_is_not_adopted_for_having_the_same_name() {
        let foreign = |host: &str| Err(vec![("foreign-cluster", host.to_owned())]);
        assert_eq!(verdict(&hosts([None, None, Some(state("b", 9))]), "local", None), foreign("n2"));
        assert_eq!(
            verdict(&hosts([Some(state("a", 1)), Some(state("b", 9)), None]), "local", None),
            foreign("n1")
        );
        assert_eq!(verdict(&hosts([Some(state("a", 1)), None, None]), "other", None), foreign("n0"));
    }
}
