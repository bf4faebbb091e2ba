//! What the hosts hold, and how a new state is numbered.
//!
//! A run that is cut off may leave its state on one host, unused, and the next run may not reach that host. So a
//! generation is reserved on a majority before it is written. A later state then always has the higher number.

use keelson_core::{Code, Finding};
use keelson_spec::Cluster;

use super::{State, holds_state};

#[derive(Debug, Clone, Default)]
pub struct Recorded {
    /// The copy that is believed. `None` when no host holds a cluster.
    pub state: Option<State>,
    /// The highest generation that a holder has seen reserved.
    pub reserved: u64,
    /// Whether most holders have this very copy. Otherwise a run that does not reach these would miss it.
    pub is_on_majority: bool,
}

impl Recorded {
    /// `next`, under the generation that it is to be written with. That is today's if nothing is new.
    pub fn number(&self, mut next: State) -> State {
        let Some(state) = &self.state else {
            return State { generation: next.generation.max(self.reserved + 1), ..next };
        };
        next.generation = state.generation;
        if next != *state || !self.is_on_majority {
            next.generation = state.generation.max(self.reserved) + 1;
        }
        next
    }
}

/// Refuses unless enough hosts answered for their state to be the newest, and for ours to be found again.
///
/// That is a majority of the hosts that will hold it, and half of those that did: so one of two can be removed.
/// `on_record` is `None` when no host that answered holds a cluster.
pub fn check_majority(
    cluster: &Cluster,
    on_record: Option<&[&str]>,
    has_answered: impl Fn(&str) -> bool,
) -> Result<(), Finding> {
    let holders = cluster.nodes.iter().filter(|node| holds_state(&node.roles));
    let wanted: Vec<_> = holders.map(|node| node.name.as_str()).collect();
    let answered = |names: &[&str]| names.iter().filter(|name| has_answered(name)).count();
    let evidence = match on_record {
        None if answered(&wanted) == wanted.len() => return Ok(()),
        None => "no host that answered holds a cluster, and one that did not answer may".to_owned(),
        Some(recorded)
            if answered(&wanted) * 2 > wanted.len() && answered(recorded) * 2 >= recorded.len() =>
        {
            return Ok(());
        }
        Some(recorded) => format!(
            "{} of the {} in the file answered, and {} of the {} on record",
            answered(&wanted),
            wanted.len(),
            answered(recorded),
            recorded.len()
        ),
    };
    Err(Finding::error(
        Code::TooFewHosts,
        "too few etcd and control-plane hosts answered, so nothing was changed",
    )
    .evidence(evidence)
    .remedy("Bring them back. If they are lost, see `keelson etcd recover` and `keelson snapshot restore`."))
}
