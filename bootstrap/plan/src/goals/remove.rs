//! Takes keelson off every host of the file. The state goes last, so that a run that is cut off still knows whose
//! the hosts are.

use keelson_core::{Code, Consent, Failure, Finding};
use keelson_spec::Cluster;

use super::{Decision, Goal, Round, Situation};
use crate::{Plan, Step};

pub(super) fn decide(situation: &Situation) -> Result<Decision, Failure> {
    let Situation { cluster, recorded, past, .. } = *situation;
    if !past.rounds.is_empty() {
        let missing = situation.missing_hosts();
        return if missing.is_empty() { Ok(Decision::Done) } else { Err(missing.into()) };
    }
    let listed = situation.hosts_where(|name| cluster.node(name).is_some());
    let (holders, workers): (Vec<_>, Vec<_>) = listed.into_iter().partition(|name| situation.will_hold(name));
    let clean = |nodes: Vec<String>| nodes.into_iter().map(|node| Step::CleanHost { node }).collect();
    let plan = Plan {
        consents: vec![Goal::consent_to_remove(cluster)],
        ..Plan::in_stages([workers, holders].map(clean))
    };
    let unlisted = recorded
        .state
        .iter()
        .flat_map(|state| state.nodes.keys())
        .filter(|name| cluster.node(name).is_none());
    let warning = |name: &String| {
        Finding::warning(Code::HostNotCleaned, "this node is not in the file, and was left as it is")
            .host(name)
            .evidence("the cluster state lists it")
            .remedy("Run `keelson remove` with a file that lists it.")
    };
    Ok(Round { plan, warnings: unlisted.map(warning).collect(), ..Round::default() }.into())
}

impl Goal {
    pub fn consent_to_remove(cluster: &Cluster) -> Consent {
        let nodes = cluster.nodes.iter().map(|node| node.name.clone()).collect();
        Consent::DestroyCluster { name: cluster.name.clone(), nodes }
    }
}
