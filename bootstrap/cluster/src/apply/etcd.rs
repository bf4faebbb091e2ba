//! Creates etcd, and changes its members.

use keelson_core::{Code, Finding, Progress};
use keelson_etcd::Calls;
use keelson_plan::{Component, Container, ETCD_LOG, EtcdMember, EtcdSeen, peer_url, quorum};
use keelson_spec::Role;

use super::Run;
use super::start::Before;
use crate::Machine;
use crate::health::{components, etcd, starting, waiting};
use crate::hosts::{EtcdOf, Host, Platform};

/// They shorten both its elections. It has no peer to wait for; and at its second start it skips most of the timeout
/// only if a raft snapshot tells it that it is alone.
const LONE_FOUNDER_FLAGS: [&str; 3] =
    ["--heartbeat-interval=10", "--election-timeout=100", "--snapshot-count=1"];

impl<H: Platform> Run<'_, H> {
    pub(super) async fn create_etcd(&self, node: &str) -> Result<(), Finding> {
        let has_yet_to_restart = self.founding.read().await;
        let founders =
            self.wanted()?.with_role(Role::Etcd).map(|(name, it)| format!("{name}={}", peer_url(it.address)));
        let (machine, container) = (self.fleet.machine(node)?, self.container(node, Component::Etcd)?);
        // These settings are in its hash, so that if this run is cut off, the next one replaces it.
        let founders: Vec<_> = founders.collect();
        let mut founding = container.with_env(&self.membership(&founders, "new")?);
        if founders.len() == 1 {
            founding.command.extend(LONE_FOUNDER_FLAGS.map(str::to_owned));
        }
        let (cluster_id, before) = (&self.state()?.cluster_id, Before::default());
        self.run_empty_member(machine, &founding, &[]).await?;
        let formed = async {
            self.await_health(machine, &founding, &before).await?;
            // With its founding settings, a member that lost its log would found an empty cluster, or vote again under its
            // old ID. It is killed, since a leader would wait to hand over to peers that are stopping too.
            machine.host.delete(&Component::Etcd.container_name()).await?;
            machine.run(container, cluster_id, &[]).await?;
            drop(has_yet_to_restart);
            machine.tidy(Component::Etcd, Some(&container.hash())).await?;
            self.await_health(machine, container, &before).await
        };
        self.warming_api_server(machine, formed).await
    }

    /// A learner has no vote, so one that never comes up costs no quorum, and is taken out again.
    pub(super) async fn join_etcd(&self, node: &str) -> Result<(), Finding> {
        let machine = self.fleet.machine(node)?;
        let url = self.wanted()?.nodes.get(node).map(|wanted| peer_url(wanted.address)).unwrap_or_default();
        let members = self.members(node).await?;
        // A voter that has never run has no data. What lies there is of a first run that had other founders.
        let may_have_own_data =
            |member: &EtcdMember| member.peer_url == url && (member.started || member.learner);
        if !members.iter().any(may_have_own_data) {
            self.check_holds_no_member(node, &members).await?;
            self.set_etcd_data_aside(machine).await?;
        }
        let admit = async |via: &EtcdOf<H>, members: &[EtcdMember]| match members
            .iter()
            .find(|it| it.peer_url == url)
        {
            Some(member) => Ok(member.id),
            None => via.add_learner(&url).await,
        };
        let id = self.change_members(node, "etcd to admit a learner", &url, admit).await?;
        let joined = self.bring_up_learner(machine, id, &url).await;
        if joined.is_err() && self.members(node).await?.iter().any(|member| member.id == id && member.learner)
        {
            self.remove_member(&url).await?;
            machine.remove_container(Component::Etcd).await?;
            machine.host.remove(&machine.path("etcd/member")).await?;
            self.events(node).step("the learner was taken out of etcd again");
        }
        joined
    }

    /// Before a node's member stops. It only spares the others an election, so a failure does not matter.
    pub(super) async fn hand_over_leadership(&self, node: &str, members: &[EtcdMember], leader: Option<u64>) {
        let leads = members.iter().any(|member| member.is_on(node) && Some(member.id) == leader);
        let successor =
            members.iter().find(|member| member.healthy && !member.learner && !member.is_on(node));
        if let Some((own, successor)) = self.fleet.etcd_on(node).zip(successor).filter(|_| leads) {
            let _ = own.move_leader(successor.id).await;
        }
    }

    async fn bring_up_learner(&self, machine: &Machine<H>, id: u64, url: &str) -> Result<(), Finding> {
        let node = machine.name();
        let members = self.members(node).await?;
        let entry = |member: &EtcdMember| match member.name.as_str() {
            _ if member.id == id => format!("{node}={url}"),
            "" => format!("{:x}={}", member.id, member.peer_url),
            name => format!("{name}={}", member.peer_url),
        };
        let container = self.container(node, Component::Etcd)?;
        let membership = self.membership(&Vec::from_iter(members.iter().map(entry)), "existing")?;
        self.run_empty_member(machine, container, &membership).await?;
        let started = tokio::time::Instant::now();
        let promote = async |via: &EtcdOf<H>, members: &[EtcdMember]| match members
            .iter()
            .any(|it| it.id == id && it.learner)
        {
            true => via.promote(id).await,
            false => Ok(()),
        };
        let look = async || {
            if let Ok(Some(crash)) = components::crash(self.fleet, machine, Component::Etcd, 0).await {
                return Progress::Failed(crash);
            }
            // etcd would promote a learner that has not started while the log is short.
            let applied = match self.fleet.etcd_on(node) {
                Some(learner) => learner.status().await.map(|status| status.applied_index).ok(),
                None => None,
            };
            if applied.is_none() {
                let blocked = starting::blocked(self.fleet, machine, container, started.elapsed()).await;
                let received = machine.host.list(&machine.path("etcd/member/snap")).await.unwrap_or_default();
                let received: u64 = received.iter().map(|file| file.size).sum();
                return blocked.map_or(
                    Progress::Pending(format!("it has received {received} bytes")),
                    Progress::Failed,
                );
            }
            self.try_change(url, &promote).await
        };
        self.wait(node, "the etcd learner to catch up").until(&look).await?;
        self.await_health(machine, container, &Before::default()).await
    }

    pub(super) async fn move_member(&self, node: &str, url: &str) -> Result<(), Finding> {
        let update = async |via: &EtcdOf<H>, members: &[EtcdMember]| match members {
            [lone] => via.update_peer_url(lone.id, url).await,
            _ => Ok(()),
        };
        self.change_members(node, "etcd to take its new address", "", update).await
    }

    pub(super) async fn rewrite_members(&self) -> Result<(), Finding> {
        let rewrite = async |via: &EtcdOf<H>, members: &[EtcdMember]| {
            // In etcd 3.5, an update would promote a learner.
            for voter in members.iter().filter(|member| !member.learner) {
                via.update_peer_url(voter.id, &voter.peer_url).await?;
            }
            Ok(())
        };
        self.change_members("etcd", "etcd to store its members again", "", rewrite).await
    }

    pub(super) async fn remove_member(&self, url: &str) -> Result<(), Finding> {
        let node = self.state()?.nodes.iter().find(|(_, node)| peer_url(node.cluster_address) == url);
        let node = node.map_or("etcd", |(name, _)| name);
        let view = etcd::view(self.fleet).await;
        let members = self.members(node).await?;
        quorum::may_remove(&members, url)?;
        self.hand_over_leadership(node, &members, view.leader).await;
        let remove = async |via: &EtcdOf<H>, members: &[EtcdMember]| match members
            .iter()
            .find(|it| it.peer_url == url)
        {
            Some(member) => via.remove(member.id).await,
            None => Ok(()),
        };
        self.change_members(node, "etcd to let a member go", url, remove).await
    }

    /// The settings that etcd reads only while it has no data.
    fn membership(&self, members: &[String], state: &str) -> Result<[String; 3], Finding> {
        Ok([
            format!("ETCD_INITIAL_CLUSTER={}", members.join(",")),
            format!("ETCD_INITIAL_CLUSTER_STATE={state}"),
            format!("ETCD_INITIAL_CLUSTER_TOKEN={}", self.state()?.cluster_id),
        ])
    }

    /// Only a member that is meant to start empty gets the directory without which it would not.
    async fn run_empty_member(
        &self,
        machine: &Machine<H>,
        container: &Container,
        unhashed_env: &[String],
    ) -> Result<(), Finding> {
        machine.host.make_dir(&machine.path(ETCD_LOG)).await?;
        machine.run(container, &self.state()?.cluster_id, unhashed_env).await
    }

    /// etcd refuses a change until all members have been connected for five seconds, so this asks until it is made.
    pub(super) async fn change_members<T>(
        &self,
        node: &str,
        name: &str,
        url: &str,
        change: impl AsyncFn(&EtcdOf<H>, &[EtcdMember]) -> Result<T, keelson_etcd::Error>,
    ) -> Result<T, Finding> {
        self.wait(node, name).until(|| self.try_change(url, &change)).await
    }

    /// Through a member that has quorum and is not the one at `url`.
    async fn try_change<T>(
        &self,
        url: &str,
        change: &impl AsyncFn(&EtcdOf<H>, &[EtcdMember]) -> Result<T, keelson_etcd::Error>,
    ) -> Progress<T> {
        let view = etcd::view(self.fleet).await;
        let is_other =
            |name: &&String| self.fleet.addresses.get(*name).is_none_or(|address| peer_url(*address) != url);
        let via = view.answering.iter().find(is_other).and_then(|name| self.fleet.etcd_on(name));
        let Some((via, members)) = via.zip(view.seen.members()) else {
            return Progress::Pending("no other member has quorum".to_owned());
        };
        match change(via, members).await {
            Ok(value) => Progress::Done(value),
            Err(error) if error.is_transient() => waiting::etcd_failed(error),
            Err(error) => Progress::Failed(error.into()),
        }
    }

    /// Joining would stop that member, and its vote may be needed.
    async fn check_holds_no_member(&self, node: &str, members: &[EtcdMember]) -> Result<(), Finding> {
        let Some(local) = self.fleet.etcd_on(node) else { return Ok(()) };
        let id = local.status().await.ok().map(|status| status.member_id);
        let Some(member) = members.iter().find(|member| Some(member.id) == id) else { return Ok(()) };
        Err(Finding::error(Code::EtcdAddressChanged, "this host is an etcd member under another address")
            .host(node)
            .evidence(format!("{} is at {}", member.name, member.peer_url))
            .remedy("Put its address back. To move it, take its etcd role away, run `up`, and give it back with the new address."))
    }

    /// Data of a member that etcd no longer knows cannot be used, and is kept all the same.
    pub(super) async fn set_etcd_data_aside(&self, machine: &Machine<H>) -> Result<(), Finding> {
        machine.remove_container(Component::Etcd).await?;
        if machine.has_etcd_data().await? {
            // Within the directory, which may be a disk of its own.
            let aside = machine.path(&format!("etcd/removed-{}", self.fleet.now()));
            machine.host.rename(&machine.path("etcd/member"), &aside).await?;
            self.events(machine.name()).step(format!("the data of a removed etcd member is now in {aside}"));
        }
        Ok(())
    }

    /// etcd's members, once one has quorum.
    pub(super) async fn members(&self, node: &str) -> Result<Vec<EtcdMember>, Finding> {
        let look = async || match etcd::view(self.fleet).await.seen {
            EtcdSeen::Quorum(members) => Progress::Done(members),
            EtcdSeen::NoQuorum => Progress::Pending("no member has quorum".to_owned()),
            EtcdSeen::Unknown(why) => Progress::Pending(why),
        };
        self.wait(node, "etcd's members").until(&look).await
    }
}
