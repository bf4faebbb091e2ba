//! Takes a cluster over from RKE, or gives it back: one part of one node at a time, each proved before the next.
//!
//! A part is recorded as changing before it is touched, and as its new owner's only once it is seen to work.

use keelson_core::{Code, Consent, Failure, Finding};
use keelson_spec::Node;

use super::{Decision, Past, Round, Situation};
use crate::state::{Adoption, NodePart, OpenAdoption, Owner};
use crate::{AdoptionStep, Component, HostSeen, Plan, State, Step, Wanted};

#[derive(Debug, Clone)]
pub struct Adopt {
    /// Its adoption is open. It has followed the file, and is numbered.
    pub state: State,
    pub aim: Aim,
    pub consents: Vec<Consent>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Aim {
    /// With a node's name, no other node's pods are moved.
    TakeOver {
        only: Option<String>,
    },
    GiveBack,
    /// Records the commit. Matching the file then carries it out.
    Commit,
}

/// One part of one node.
#[derive(Debug, Clone, Copy)]
pub struct Move<'a> {
    pub node: &'a Node,
    pub part: NodePart,
    pub owner: Owner,
}

impl Aim {
    /// What the record alone says is left to move, in order.
    pub fn moves<'a>(&self, nodes: &'a [Node], adoption: &OpenAdoption) -> Vec<Move<'a>> {
        let mut moves = all_parts(nodes, adoption);
        moves.retain(|it| self.is_due(it));
        moves.sort_by_key(|it| self.turn(it.part));
        moves
    }

    pub fn step(&self, node: &str, part: NodePart) -> Step {
        let node = node.to_owned();
        Step::Adoption(match self {
            Self::GiveBack => AdoptionStep::GiveBack { node, part },
            Self::TakeOver { .. } | Self::Commit => AdoptionStep::TakeOver { node, part },
        })
    }

    fn is_due(&self, it: &Move) -> bool {
        match (self, it.owner) {
            (_, Owner::Changing) => true,
            (Self::GiveBack, owner) => owner == Owner::Keelson,
            (_, Owner::Keelson) => false,
            (Self::TakeOver { only: Some(only) }, Owner::Rke) => {
                it.part != NodePart::Pods || it.node.name == *only
            }
            (_, Owner::Rke) => true,
        }
    }

    fn turn(&self, part: NodePart) -> i8 {
        if *self == Self::GiveBack { -(part as i8) } else { part as i8 }
    }
}

fn all_parts<'a>(nodes: &'a [Node], adoption: &OpenAdoption) -> Vec<Move<'a>> {
    let of_node = |node: &'a Node| {
        NodePart::of_node(node).map(move |part| Move { node, part, owner: adoption.owner(&node.name, part) })
    };
    nodes.iter().flat_map(of_node).collect()
}

pub(super) fn decide(adopt: &Adopt, situation: &Situation) -> Result<Decision, Failure> {
    let Situation { past, recorded, .. } = *situation;
    let stored = recorded.state.as_ref().filter(|state| state.generation >= adopt.state.generation);
    let has_ended = past.find_done(|step| {
        matches!(step, Step::RemoveState { .. } | Step::Adoption(AdoptionStep::DeleteRkeObjects))
    });
    let state = stored.unwrap_or(&adopt.state);
    let Some(on_record) = state.open_adoption().filter(|_| has_ended.is_none()) else {
        return if past.failed.is_empty() { Ok(Decision::Done) } else { Err(give_up(past, Vec::new())) };
    };
    let planner = Planner {
        aim: &adopt.aim,
        situation,
        state,
        adoption: with_finished_moves(on_record, past),
        wanted: situation.render(state)?,
    };
    if !past.failed.is_empty() {
        planner.after_failure()
    } else if past.rounds.is_empty() {
        Ok(planner.opening(&adopt.consents))
    } else {
        planner.next()
    }
}

fn with_finished_moves(on_record: &OpenAdoption, past: &Past) -> OpenAdoption {
    let mut adoption = on_record.clone();
    for done in &past.done {
        match &done.step {
            Step::Adoption(AdoptionStep::TakeOver { node, part }) => {
                adoption.set_owner(node, *part, Owner::Keelson)
            }
            Step::Adoption(AdoptionStep::GiveBack { node, part }) => {
                adoption.set_owner(node, *part, Owner::Rke)
            }
            _ => {}
        }
    }
    adoption
}

pub(super) fn give_up(past: &Past, more: Vec<Finding>) -> Failure {
    let given_back = past.failed.first().and_then(|failed| match &failed.step {
        Step::Adoption(AdoptionStep::TakeOver { node, part }) => {
            past.has_done(&Aim::GiveBack.step(node, *part)).then_some((node, part))
        }
        _ => None,
    });
    let note = match given_back {
        Some((node, part)) => Finding::warning(
            Code::RolledBack,
            format!("RKE runs {part} here again, and the adoption stopped"),
        )
        .host(node),
        None => Finding::warning(Code::AdoptionUnfinished, "the adoption stopped where it was"),
    };
    let remedy =
        "Mend the cause above, and run the command again. Until a commit, `keelson adopt --undo` goes back.";
    past.failure(
        more.into_iter().chain([note.evidence("the parts that were moved before stay moved").remedy(remedy)]),
    )
}

struct Planner<'a> {
    aim: &'a Aim,
    situation: &'a Situation<'a>,
    /// As the hosts hold it, or are about to.
    state: &'a State,
    /// With what this run has moved since.
    adoption: OpenAdoption,
    wanted: Wanted,
}

impl Planner<'_> {
    fn act(&self, plan: Plan, state: State) -> Decision {
        Round { plan, state: Some(state), wanted: Some(self.wanted.clone()), ..Round::default() }.into()
    }

    fn act_in_order(&self, steps: impl IntoIterator<Item = Step>) -> Decision {
        self.act(Plan::in_order(steps), self.state.clone())
    }

    /// `None` if the hosts have that on record already.
    fn record(&self, adoption: OpenAdoption) -> Option<Decision> {
        let next = State { adoption: Some(Adoption::Open(adoption)), ..self.state.clone() };
        let plan = Plan::in_order([self.situation.write_state()]);
        (next != *self.state).then(|| self.act(plan, self.situation.recorded.number(next)))
    }

    /// All that can fail before anything of RKE's is stopped.
    fn opening(&self, consents: &[Consent]) -> Decision {
        let (mut sends, mut after_state) = (Vec::new(), Vec::new());
        if *self.aim != Aim::GiveBack {
            let moves = self.aim.moves(&self.situation.cluster.nodes, &self.adoption);
            let is_involved = |name: &str| {
                self.adoption.owners.contains_key(name) || moves.iter().any(|it| it.node.name == name)
            };
            let lacking = self
                .situation
                .seen
                .hosts
                .iter()
                .filter(|(name, host)| is_involved(name) && !host.missing_images.is_empty());
            sends.extend(lacking.map(|(name, host)| Step::SendImages {
                node: name.clone(),
                images: host.missing_images.clone(),
            }));
            if self.adoption.has_moved_nothing() {
                after_state = vec![vec![Step::Snapshot], vec![Step::GrantAccess]];
            }
        }
        let stages = [vec![self.situation.write_state()], sends].into_iter().chain(after_state);
        let consents =
            [consents, &self.lost_members().map(|(consent, _)| consent).collect::<Vec<_>>()].concat();
        self.act(Plan { consents, ..Plan::in_stages(stages) }, self.state.clone())
    }

    fn host(&self, node: &Node) -> Option<&HostSeen> {
        self.situation.seen.hosts.get(&node.name)
    }

    /// Whether the part's first container does its work, whoever's it is. The rest of the cluster stands on those.
    fn is_down(&self, it: &Move) -> bool {
        let Some(host) = self.host(it.node).filter(|_| it.part != NodePart::Pods) else { return false };
        let server = it.part.components()[0];
        let is_rkes_running =
            server.rke_counterpart().is_some_and(|name| host.running_for_rke.contains(name));
        !is_rkes_running && !host.containers.get(&server).is_some_and(|seen| seen.works)
    }

    /// The record does not know of what was started by hand, or on a host that was away.
    fn has_other_sides_containers(&self, it: &Move) -> bool {
        self.host(it.node).is_some_and(|host| match self.aim {
            Aim::GiveBack => {
                it.part.components().iter().any(|component| host.containers.contains_key(component))
            }
            _ => {
                it.owner == Owner::Keelson
                    && it.part.rke_containers(it.node).iter().any(|name| host.running_for_rke.contains(*name))
            }
        })
    }

    /// For a part that keelson has taken, and that has stopped since or has other settings now.
    fn repair(&self, it: &Move) -> Option<Step> {
        let (host, wanted) = (self.host(it.node)?, &self.wanted.nodes.get(&it.node.name)?.containers);
        let step = |component: &Component| {
            let (node, hash) = (it.node.name.clone(), wanted.get(component)?.hash());
            match host.containers.get(component).filter(|seen| seen.works) {
                None => Some(Step::Start { node, component: *component }),
                Some(seen) if seen.hash == hash && !seen.unsettled => None,
                Some(_) => Some(Step::Replace { node, components: vec![*component], drain: false }),
            }
        };
        it.part
            .components()
            .iter()
            .filter(|_| it.owner == Owner::Keelson && *self.aim != Aim::GiveBack)
            .find_map(step)
    }

    /// Those that do not answer, and whose hosts have left the file. They would hold up every other member's restart.
    fn lost_members(&self) -> impl Iterator<Item = (Consent, Step)> {
        let members = self.situation.seen.etcd.members().unwrap_or_default().iter();
        let lost = members.filter(|it| {
            !it.healthy && !self.situation.cluster.nodes.iter().any(|node| it.is_on(&node.name))
        });
        lost.map(|it| {
            let (name, peer_url) = (it.name.clone(), it.peer_url.clone());
            (
                Consent::RemoveEtcdMember { name: name.clone(), peer_url: peer_url.clone() },
                Step::RemoveMember { member: name, peer_url },
            )
        })
    }

    fn next(&self) -> Result<Decision, Failure> {
        let Situation { cluster, seen, past, .. } = *self.situation;
        if let Some(recording) = self.record(self.adoption.clone()) {
            return Ok(recording);
        }
        let missing = self.situation.missing_hosts();
        let leader =
            seen.etcd.members().unwrap_or_default().iter().find(|member| Some(member.id) == seen.etcd_leader);
        let leads =
            |it: &Move| it.part == NodePart::Etcd && leader.is_some_and(|member| member.is_on(&it.node.name));
        let mut parts = all_parts(&cluster.nodes, &self.adoption);
        // While a host is away, nothing more is taken. What was begun is still finished.
        parts.retain(|it| {
            self.host(it.node).is_some()
                && (missing.is_empty() || it.owner != Owner::Rke || *self.aim == Aim::GiveBack)
        });
        parts.sort_by_key(|it| {
            (
                !self.is_down(it),
                self.is_down(it).then_some(it.part),
                self.aim.turn(it.part),
                it.owner != Owner::Changing,
                leads(it),
            )
        });
        let step = |it: Move<'_>| match self.aim.is_due(&it) || self.has_other_sides_containers(&it) {
            true => Some(self.aim.step(&it.node.name, it.part)),
            false => self.repair(&it),
        };
        let due = parts.iter().find_map(|it| Some((it, step(*it)?)));

        if let Some((consent, removal)) =
            self.lost_members().next().filter(|_| due.as_ref().is_none_or(|(it, _)| !self.is_down(it)))
        {
            return Ok(
                self.act(Plan { consents: vec![consent], ..Plan::in_order([removal]) }, self.state.clone())
            );
        }
        let Some((it, step)) = due else {
            return if missing.is_empty() { self.conclude(&parts) } else { Err(missing.into()) };
        };
        if past.has_done(&step) {
            return Err(super::converge::does_not_hold(&Plan::in_order([step])).into());
        }
        if matches!(step, Step::Start { component: Component::Etcd, .. }) {
            // Without quorum, none of them works before the others do.
            let starts = parts.iter().filter_map(|it| self.repair(it));
            let starts = starts.filter(|it| matches!(it, Step::Start { component: Component::Etcd, .. }));
            return Ok(self.act(Plan::in_stages([starts.collect()]), self.state.clone()));
        }
        let mut begun = self.adoption.clone();
        if self.aim.is_due(it) {
            begun.set_owner(&it.node.name, it.part, Owner::Changing);
        }
        Ok(self.record(begun).unwrap_or_else(|| self.act_in_order([step])))
    }

    fn conclude(&self, parts: &[Move]) -> Result<Decision, Failure> {
        let Situation { cluster, recorded, keys, now, .. } = *self.situation;
        let stopped = parts.iter().filter(|it| it.owner == Owner::Rke).flat_map(|it| {
            let runs =
                |name: &str| self.host(it.node).is_some_and(|host| host.running_for_rke.contains(name));
            it.part
                .rke_containers(it.node)
                .iter()
                .filter(move |name| !runs(name))
                .map(|name| rke_stopped(&it.node.name, name))
        });
        let stopped: Vec<_> = stopped.collect();
        if !stopped.is_empty() {
            return Err(stopped.into());
        }
        Ok(match self.aim {
            Aim::TakeOver { .. } => Decision::Done,
            Aim::GiveBack => {
                let on_each = |step: fn(String) -> Step| {
                    cluster.nodes.iter().map(|node| step(node.name.clone())).collect()
                };
                // The state goes last, so that a run that is cut off still knows what is left to do.
                let stages = [
                    vec![Step::Adoption(AdoptionStep::DeleteOwnObjects)],
                    on_each(|node| Step::Adoption(AdoptionStep::RemoveOwnFiles { node })),
                    on_each(|node| Step::RemoveState { node }),
                ];
                self.act(Plan::in_stages(stages), self.state.clone())
            }
            Aim::Commit => {
                let committed =
                    recorded.number(self.state.committed(cluster, keys, now).map_err(Finding::from)?);
                let steps = [
                    Step::Snapshot,
                    self.situation.write_state(),
                    Step::Adoption(AdoptionStep::DeleteRkeObjects),
                ];
                self.act(Plan::in_order(steps), committed)
            }
        })
    }

    /// A part that keelson could not take is given back at once. Pods that are merely late are not moved again.
    fn after_failure(&self) -> Result<Decision, Failure> {
        let past = self.situation.past;
        if let [failed] = &past.failed[..]
            && let Step::Adoption(AdoptionStep::TakeOver { node, part }) = &failed.step
            && failed.failure.findings.iter().all(|finding| finding.code != Code::PodsNotBack)
        {
            if self.adoption.owner(node, *part) == Owner::Changing {
                return Ok(self.act_in_order([Aim::GiveBack.step(node, *part)]));
            } else if let Some(recording) = self.record(self.adoption.clone()) {
                return Ok(recording);
            }
        }
        Err(give_up(past, Vec::new()))
    }
}

pub fn rke_stopped(node: &str, container: &str) -> Finding {
    Finding::error(Code::RkeUnhealthy, format!("RKE's {container} does not run"))
        .host(node)
        .evidence("it is stopped, keeps exiting, or is gone")
        .remedy(format!("See `docker logs {container}` on the host, and `docker start {container}`. Take a lost host out of the file."))
}
