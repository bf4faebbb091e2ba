//! etcd's members. They change one at a time: dead ones leave first, since etcd admits nobody while a
//! member is down; then new ones join; healthy ones leave last, when no API server uses them.

use keelson_core::{Code, Consent, Finding};
use keelson_spec::Role;

use super::{Gap, Id, Planner, Step};
use crate::{Component, EtcdMember, HostSeen, WantedNode, peer_url, quorum};

#[derive(Default)]
pub(super) struct Formed {
    /// One of these gives etcd its quorum. Empty when it has it already.
    pub quorum: Vec<Id>,
    /// Every task that starts, adds or removes a member.
    pub changes: Vec<Id>,
    /// The members as they will be after those.
    pub members: Vec<EtcdMember>,
}

/// A host that is to become a voter.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Joining<'a> {
    turn: Turn,
    node: &'a str,
    peer_url: String,
    has_usable_data: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Turn {
    /// A voter that never ran, or the one learner that etcd allows. Nobody else is admitted beside it.
    HalfJoined,
    New,
}

impl<'a> Planner<'a> {
    pub(super) fn form_etcd(&mut self) -> Result<Formed, Finding> {
        match self.seen.etcd.members() {
            Some(members) => {
                let formed = self.follow_lone_address(members.to_vec());
                self.check_not_started_empty(&formed.members)?;
                Ok(self.change_members(formed))
            }
            None => self.reach_quorum(),
        }
    }

    /// Joined to an etcd that has started empty, the hosts that it does not know would give up the cluster's data.
    fn check_not_started_empty(&self, members: &[EtcdMember]) -> Result<(), Finding> {
        let is_empty = self.seen.api.as_ref().is_some_and(|api| api.nodes.is_empty());
        let is_left_out = |(_, node, host): &(&str, &WantedNode, &HostSeen)| {
            let has_served =
                host.is_holder && host.has_etcd_data && host.containers.contains_key(&Component::Kubelet);
            has_served && members.iter().all(|member| member.peer_url != peer_url(node.address))
        };
        let Some((name, ..)) = self.hosts_with(Role::Etcd).find(is_left_out).filter(|_| is_empty) else {
            return Ok(());
        };
        let answering = Vec::from_iter(members.iter().map(|member| member.name.as_str())).join(", ");
        Err(Finding::error(
            Code::EtcdSplit,
            "the etcd that answers has started empty, and another host has the data",
        )
        .evidence(format!("the etcd on {answering} holds no Node, and does not know the member on {name}"))
        .remedy(format!(
            "On {answering}, remove keelson-etcd and move etcd/member away; then run `keelson up`."
        )))
    }

    fn reach_quorum(&mut self) -> Result<Formed, Finding> {
        let established = self.wanted.established;
        let mut hosts: Vec<_> =
            self.hosts_with(Role::Etcd).filter(|(.., host)| host.has_etcd_data || !established).collect();
        // A newcomer may be an old clone, whose data needs keys that have been dropped. Alone, it counts for nothing.
        if established && hosts.iter().all(|(.., host)| !host.is_holder) {
            hosts.clear();
        }
        let has_data_in_vain = |(_, _, host): &(&str, _, &HostSeen)| host.is_holder && host.has_etcd_data;
        if let Some((name, ..)) = self.hosts().find(has_data_in_vain).filter(|_| hosts.is_empty()) {
            return Err(Finding::error(
                Code::EtcdQuorumLost,
                "etcd has no quorum, and the file takes the etcd role from the host with its data",
            )
            .host(name)
            .evidence("a member can hand its data to others only while etcd has quorum")
            .remedy("Give it its etcd role back for now, and run `keelson up`."));
        } else if hosts.is_empty() {
            return Err(Finding::error(
                Code::EtcdQuorumLost,
                "etcd has no quorum, and no host that answered has its data",
            )
            .evidence("this cluster has run before, so starting an empty etcd would lose all that it held")
            .remedy("Bring back the etcd hosts, or mount their disks. If the data is lost, run `keelson snapshot restore latest --at end`."));
        }
        let is_former_founder = |(name, host): &(&String, &HostSeen)| {
            host.is_holder && host.has_etcd_data && hosts.iter().all(|(founder, ..)| founder != name)
        };
        if let Some((name, _)) = self.seen.hosts.iter().find(is_former_founder).filter(|_| !established) {
            return Err(Finding::error(Code::EtcdQuorumLost, "etcd has not had quorum yet, and the file leaves out one of its founders")
                .host(name)
                .evidence("the first founders could still form a second cluster")
                .remedy("Give it its etcd role back until `keelson up` has worked once, or start again with `keelson remove`."));
        }
        // Members that start far apart only wait for each other, so all get their images first.
        let prepared: Vec<_> = hosts.iter().flat_map(|(name, ..)| self.prepared(name)).collect();
        let mut formed = Formed::default();
        for (name, _, host) in hosts {
            let step = match host.has_etcd_data {
                true => Step::Start { node: name.into(), component: Component::Etcd },
                false => Step::CreateEtcd { node: name.into() },
            };
            let id = self.add(step, prepared.clone(), &[]);
            self.started.insert((name, Component::Etcd), id);
            formed.quorum.push(id);
        }
        formed.changes.clone_from(&formed.quorum);
        if !established {
            formed.quorum = vec![self.add(Step::RecordEstablished, [], &formed.quorum)];
        }
        Ok(formed)
    }

    /// A lone member whose host has a new address cannot leave and join again, so it is told the address.
    fn follow_lone_address(&mut self, members: Vec<EtcdMember>) -> Formed {
        let mut formed = Formed { members, ..Formed::default() };
        if let [member] = &mut formed.members[..]
            && let Some((name, node, _)) =
                self.hosts_with(Role::Etcd).find(|(name, _, host)| *name == member.name && host.has_etcd_data)
            && member.peer_url != peer_url(node.address)
        {
            member.peer_url = peer_url(node.address);
            formed.changes.push(self.add(
                Step::MoveMember { node: name.into(), peer_url: member.peer_url.clone() },
                self.prepared(name),
                &[],
            ));
        }
        formed
    }

    fn change_members(&mut self, mut formed: Formed) -> Formed {
        let mut joining = Vec::new();
        for (name, node, host) in self.hosts_with(Role::Etcd) {
            let url = peer_url(node.address);
            let has_usable_data = host.has_etcd_data && !host.is_etcd_data_damaged;
            match formed.members.iter_mut().find(|member| member.peer_url == url) {
                Some(member) if !member.learner && has_usable_data => {
                    if let Some(start) = self.mend_member(name) {
                        let id = self.add(start, self.prepared(name), &[]);
                        self.started.insert((name, Component::Etcd), id);
                        formed.changes.push(id);
                        member.healthy = true;
                    }
                }
                member => {
                    let is_half_joined = member.as_ref().is_some_and(|it| it.learner || !it.started);
                    let loses_data = match member {
                        Some(member) => host.is_etcd_data_damaged && !member.learner,
                        None => host.is_holder && host.has_etcd_data,
                    };
                    if loses_data {
                        self.plan.consents.push(Consent::ReplaceMemberData { node: name.into() });
                    }
                    let turn = if is_half_joined { Turn::HalfJoined } else { Turn::New };
                    joining.push(Joining { turn, node: name, peer_url: url, has_usable_data });
                }
            }
        }
        joining.sort();
        for member in formed.members.clone() {
            let has_had_data = |it: &Joining| member.started || self.seen.hosts[it.node].is_etcd_data_damaged;
            let lost_its_data = joining
                .iter()
                .any(|it| it.peer_url == member.peer_url && !it.has_usable_data && has_had_data(it));
            // If it led, a new member would be sent its data.
            let host = self.seen.hosts.get(&member.name);
            let is_damaged = host.is_some_and(|host| host.is_etcd_data_damaged);
            // It answers between its crashes, and each of them may cost the quorum that the roll needs.
            let is_crashing = host.is_some_and(|host| host.crashing.contains(&Component::Etcd));
            let is_of_no_use = member.learner || !member.healthy || is_damaged || is_crashing;
            if lost_its_data || (!self.is_wanted(&member) && is_of_no_use) {
                let after = formed.changes.clone();
                formed.changes.extend(self.remove_member(&mut formed.members, &member, after));
            }
        }
        for Joining { node: name, peer_url: url, .. } in joining {
            // Its removal was held back, and it cannot start afresh under the same ID.
            if formed.members.iter().any(|it| it.peer_url == url && it.started && !it.learner) {
                continue;
            }
            let unhealthy = formed
                .members
                .iter()
                .find(|member| !member.healthy && member.started && member.peer_url != url);
            if let Some(member) = unhealthy.filter(|member| !member.learner) {
                let finding =
                    Finding::error(Code::EtcdJoinHeld, "etcd admits no new member while one is down")
                        .host(name)
                        .evidence(format!("{} ({}) does not answer", member.name, member.peer_url))
                        .remedy("Bring that member back, or take its host out of the file.");
                self.plan.held_back.push(finding);
                continue;
            }
            let after = [self.prepared(name), formed.changes.clone()].concat();
            let id = self.add(Step::JoinEtcd { node: name.into() }, after, &[]);
            self.started.insert((name, Component::Etcd), id);
            formed.changes.push(id);
            formed.members.retain(|member| member.peer_url != url);
            let name = name.to_owned();
            formed.members.push(EtcdMember {
                id: 0,
                name,
                peer_url: url,
                learner: false,
                started: true,
                healthy: true,
            });
        }
        formed
    }

    /// A member that is down comes back before anything counts on its vote, also if its replacement was cut off.
    fn mend_member(&self, name: &str) -> Option<Step> {
        match self.gap(name, Component::Etcd) {
            Gap::Start => Some(Step::Start { node: name.into(), component: Component::Etcd }),
            Gap::Replace if !self.works(name, Component::Etcd) => {
                Some(Step::Replace { node: name.into(), components: vec![Component::Etcd], drain: false })
            }
            Gap::Replace | Gap::None => None,
        }
    }

    /// Removes the healthy members that are no longer wanted. Gives the task that ends that.
    pub(super) fn remove_members(&mut self, etcd: &Formed, mut last: Id) -> Id {
        let mut members = etcd.members.clone();
        for member in etcd.members.iter().filter(|member| member.healthy) {
            if !self.is_wanted(member) {
                last = self.remove_member(&mut members, member, vec![last]).unwrap_or(last);
            }
        }
        last
    }

    fn is_wanted(&self, member: &EtcdMember) -> bool {
        self.wanted.with_role(Role::Etcd).any(|(_, node)| peer_url(node.address) == member.peer_url)
    }

    fn remove_member(
        &mut self,
        members: &mut Vec<EtcdMember>,
        member: &EtcdMember,
        after: Vec<Id>,
    ) -> Option<Id> {
        if let Err(risk) = quorum::may_remove(members, &member.peer_url) {
            self.plan.held_back.push(risk);
            return None;
        }
        if !member.learner && !self.is_wanted(member) && !self.wanted.leaving.contains(&member.name) {
            let (name, peer_url) = (member.name.clone(), member.peer_url.clone());
            self.plan.consents.push(Consent::RemoveEtcdMember { name, peer_url });
        }
        members.retain(|other| other.peer_url != member.peer_url);
        Some(self.add(
            Step::RemoveMember { member: member.name.clone(), peer_url: member.peer_url.clone() },
            after,
            &[],
        ))
    }
}
