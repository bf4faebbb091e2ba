//! What to do next, for each thing that a command can ask of a cluster.
//!
//! [`decide`] is asked again after every round and every wait, with what is seen then.

mod adopt;
mod converge;
mod maintain;
mod past;
mod phases;
mod rebuild;
mod remove;
mod swap;
mod take_back;

use std::time::Duration;

use keelson_core::{Failure, Finding};
use keelson_pki::Keys;
use keelson_spec::Cluster;

pub use self::adopt::{Adopt, Aim, Move, rke_stopped};
pub use self::converge::{AddonScope, Target};
pub use self::maintain::{Maintenance, Work};
pub use self::past::{DoneStep, FailedStep, Past};
pub use self::swap::Swap;
use crate::restores::{Journal, SwapRecord};
use crate::state::{Recorded, holds_state};
use crate::{Plan, Seen, State, Step, Wanted};

#[derive(Debug, Clone)]
pub enum Goal {
    /// The hosts run what the file says, and that is seen to work. A rotation is a target with that begun.
    Match(Box<Target>),
    /// The hosts that hold the state hold this one. Nothing else changes.
    Record(Box<State>),
    /// etcd serves other data: a snapshot's, that from before a restore, or a survivor's.
    Swap(Box<Swap>),
    /// No swap is half done. `is_undo` says that the operator wants the old data for good.
    TakeBack {
        is_undo: bool,
    },
    /// etcd has quorum, or else stands still so that its data can be copied.
    QuorumOrStandstill,
    /// What was stopped for the swap into `kept` runs again, unless that swap has begun.
    Reopen {
        kept: String,
    },
    /// keelson runs an RKE cluster's components, or RKE does again.
    Adopt(Box<Adopt>),
    /// Nodes are drained, uncordoned or rebooted.
    Maintain(Maintenance),
    Remove,
}

/// What has to be looked at for a goal, besides which hosts answered.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Looks {
    pub restores: bool,
    pub containers: bool,
    pub images: bool,
    pub etcd: bool,
    /// The hosts' copies of the state, etcd's data, and the API with these addons.
    pub cluster: Option<AddonScope>,
}

pub struct Situation<'a> {
    pub cluster: &'a Cluster,
    pub recorded: &'a Recorded,
    pub seen: &'a Seen,
    pub past: &'a Past,
    pub now: i64,
    pub keys: &'a dyn Keys,
}

#[derive(Debug)]
pub enum Decision {
    Done,
    Act(Box<Round>),
    Wait(Awaited),
    Blocked(Failure),
}

/// A plan, and what its steps refer to.
#[derive(Debug, Default)]
pub struct Round {
    pub plan: Plan,
    /// The state that its steps write and use.
    pub state: Option<State>,
    pub wanted: Option<Wanted>,
    pub journal: Option<Journal>,
    pub record: Option<SwapRecord>,
    /// To be shown once the plan has been carried out.
    pub warnings: Vec<Finding>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Awaited {
    /// etcd is seen either to work or to be down.
    EtcdKnown,
    /// etcd has had this long to elect a leader.
    Election(Duration),
    /// Pods have had this long to read their new tokens.
    TokenOverlap(Duration),
    /// The host that was just rebooted answers again.
    Return,
    /// Every component stays up, the nodes are Ready, and the pod network works.
    Health,
}

pub fn decide(goal: &Goal, situation: &Situation) -> Decision {
    let is_fit_for_adoption = matches!(goal, Goal::Adopt(_) | Goal::Record(_));
    if let Some(Err(refusal)) =
        situation.recorded.state.as_ref().filter(|_| !is_fit_for_adoption).map(State::check_no_open_adoption)
    {
        return Decision::Blocked(refusal.into());
    }
    let decided = match goal {
        Goal::Adopt(adopt) => adopt::decide(adopt, situation),
        Goal::Swap(swap) => swap::decide(swap, situation),
        _ if !situation.past.failed.is_empty() => Err(goal.give_up(situation.past, Vec::new())),
        Goal::Match(target) => converge::decide(target, situation),
        Goal::Record(state) => Ok(record(state, situation)),
        Goal::TakeBack { is_undo } => take_back::decide(*is_undo, situation),
        Goal::QuorumOrStandstill => rebuild::stand_still(situation),
        Goal::Reopen { kept } => Ok(rebuild::reopen(kept, situation)),
        Goal::Maintain(maintenance) => maintain::decide(maintenance, situation),
        Goal::Remove => remove::decide(situation),
    };
    decided.unwrap_or_else(Decision::Blocked)
}

impl Goal {
    pub fn looks(&self, past: &Past) -> Looks {
        let (nothing, is_first) = (Looks::default(), past.rounds.is_empty());
        let restores = Looks { restores: true, ..nothing };
        match self {
            Self::Swap(_) if is_first || !past.failed.is_empty() => {
                Looks { containers: true, images: is_first, ..restores }
            }
            _ if !past.failed.is_empty() => nothing,
            Self::Adopt(adopt) => Looks {
                containers: true,
                etcd: true,
                images: is_first && adopt.aim != Aim::GiveBack,
                ..nothing
            },
            Self::Maintain(_) if past.just_rebooted().is_some() => nothing,
            Self::Maintain(_) => Looks { containers: true, etcd: true, ..restores },
            Self::Match(_) if past.is_proved => restores,
            Self::Match(target) => {
                Looks { containers: true, images: true, etcd: true, cluster: Some(target.addons), ..restores }
            }
            Self::QuorumOrStandstill => Looks { etcd: is_first, ..nothing },
            Self::TakeBack { .. } => Looks { containers: is_first, ..restores },
            Self::Reopen { .. } => restores,
            Self::Swap(_) | Self::Record(_) | Self::Remove => nothing,
        }
    }

    /// The state whose keys and images count just now. It is the goal's own until that is written.
    pub fn working_state<'a>(&'a self, recorded: &'a Recorded) -> Option<&'a State> {
        let own = match self {
            Self::Match(target) => &target.state,
            Self::Swap(swap) => &swap.state,
            Self::Adopt(adopt) => &adopt.state,
            _ => return recorded.state.as_ref(),
        };
        recorded.state.as_ref().filter(|state| state.generation >= own.generation).or(Some(own))
    }

    /// All that has gone wrong, each cause once. `more` is what ended the run besides its failed steps.
    pub fn give_up(&self, past: &Past, more: Vec<Finding>) -> Failure {
        match self {
            Self::Swap(swap) => swap::give_up(swap, past, more),
            Self::Adopt(_) => adopt::give_up(past, more),
            _ => {
                past.failure(more.into_iter().chain(past.only_addons_failed().then(converge::addons_pending)))
            }
        }
    }
}

fn record(state: &State, situation: &Situation) -> Decision {
    if !situation.past.rounds.is_empty() {
        return Decision::Done;
    }
    let plan = Plan::in_order([Step::WriteState { nodes: situation.holders() }]);
    Round { plan, state: Some(situation.recorded.number(state.clone())), ..Round::default() }.into()
}

impl From<Round> for Decision {
    fn from(round: Round) -> Self {
        Self::Act(Box::new(round))
    }
}

impl Situation<'_> {
    /// Those that answered.
    fn hosts_where(&self, is_one: impl Fn(&str) -> bool) -> Vec<String> {
        self.seen.hosts.keys().filter(|name| is_one(name)).cloned().collect()
    }

    fn is_holder(&self, name: &str) -> bool {
        self.seen.hosts.get(name).is_some_and(|host| host.is_holder)
    }

    fn will_hold(&self, name: &str) -> bool {
        self.cluster.node(name).is_some_and(|node| holds_state(&node.roles))
    }

    fn holders(&self) -> Vec<String> {
        self.hosts_where(|name| self.is_holder(name))
    }

    /// The hosts that run etcd or an API server, or are to.
    fn servers(&self) -> Vec<String> {
        self.hosts_where(|name| self.is_holder(name) || self.will_hold(name))
    }

    fn write_state(&self) -> Step {
        Step::WriteState { nodes: self.hosts_where(|name| self.will_hold(name)) }
    }

    /// Why hosts of the file take no part.
    fn missing_hosts(&self) -> Vec<Finding> {
        self.cluster.nodes.iter().filter_map(|node| self.seen.unreachable.get(&node.name).cloned()).collect()
    }

    fn render(&self, state: &State) -> Result<Wanted, Finding> {
        let traits = self.seen.hosts.iter().map(|(name, host)| (name.clone(), host.traits.clone()));
        Wanted::render(self.cluster, state, &traits.collect())
    }

    /// A wait for as long as too little is known of etcd. It may answer the wait and fail the next look again.
    fn await_known_etcd(&self) -> Result<Option<Decision>, Finding> {
        const MOST_WAITS: usize = 5;
        match self.seen.etcd.check_known() {
            Ok(()) => Ok(None),
            Err(_) if self.past.times_awaited(Awaited::EtcdKnown) < MOST_WAITS => {
                Ok(Some(Decision::Wait(Awaited::EtcdKnown)))
            }
            Err(unknown) => Err(unknown),
        }
    }

    /// During an election no member has a leader, so etcd is taken for down only after several looks.
    fn await_election(&self, state: &State) -> Option<Decision> {
        const MOST_WAITS: usize = 3;
        let election = Awaited::Election(Duration::from_millis(u64::from(state.raft().election_ms) * 2));
        (self.past.times_awaited(election) < MOST_WAITS).then_some(Decision::Wait(election))
    }
}
