//! Carries out a round. Each step starts when what it waits for is done, and a failure stops only what follows it.

mod adoption;
mod clean;
mod drain;
mod etcd;
mod halt;
mod maintenance;
mod nodes;
mod replace;
mod resolved;
mod schedule;
mod secrets;
mod start;
mod state;
mod swap;
mod warming;

use std::cell::RefCell;
use std::collections::BTreeMap;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use keelson_addons::Gate;
use keelson_core::{Code, Events, Failure, Finding, Progress, Wait};
use keelson_plan::goals::{AddonScope, DoneStep, FailedStep, Round};
use keelson_plan::state::{Adoption, Recorded};
use keelson_plan::{Component, Container, State, Step, VersionChange, Wanted};
pub(crate) use swap::STAGED;
use tokio::time::Instant;

use self::schedule::Schedule;
use crate::health::waiting;
use crate::hosts::{AddonRun, Api, ApiError, ApiOf, Platform};
use crate::timeline::Attempt;
use crate::{Fleet, HOSTS_AT_ONCE};

pub(crate) struct Run<'a, H: Platform> {
    fleet: &'a Fleet<H>,
    round: &'a Round,
    addons: AddonScope,
    /// The new data of a swap.
    database: Option<&'a H::Database>,
    /// What the hosts hold, as the steps so far have left it.
    recorded: RefCell<Recorded>,
    /// When this round started each container, by node. No host's clock can jump under these.
    starts: RefCell<BTreeMap<(String, Component), Instant>>,
    /// Opens when no kubelet is still to start.
    joined: Gate,
    /// Each founder of etcd restarts once, and shares this until it has. Only then does the quorum last.
    founding: tokio::sync::RwLock<()>,
}

pub(crate) struct Outcome {
    pub done: Vec<DoneStep>,
    /// In the order in which they failed, but for stalls that have ended since.
    pub failed: Vec<FailedStep>,
    pub attempts: Vec<Attempt>,
    pub recorded: Recorded,
}

impl<'a, H: Platform> Run<'a, H> {
    pub fn new(
        fleet: &'a Fleet<H>,
        round: &'a Round,
        addons: AddonScope,
        database: Option<&'a H::Database>,
    ) -> Self {
        let recorded = RefCell::new(fleet.recorded.clone());
        Self {
            fleet,
            round,
            addons,
            database,
            recorded,
            starts: RefCell::default(),
            joined: Gate::closed(),

            founding: Default::default(),
        }
    }

    pub async fn apply(&self) -> Outcome {
        let (mut schedule, round_began) = (Schedule::new(&self.round.plan.tasks), Instant::now());
        let kubelets =
            schedule.tasks_where(|step| matches!(step, Step::Start { component: Component::Kubelet, .. }));
        let (mut running, mut done, mut failed) = (FuturesUnordered::new(), Vec::new(), Vec::new());
        let mut attempts = Vec::new();
        loop {
            while running.len() < HOSTS_AT_ONCE
                && let Some((id, step)) = schedule.start_next()
            {
                running
                    .push(async move { (id, step, round_began.elapsed(), Box::pin(self.step(step)).await) });
            }
            if schedule.have_ended(&kubelets) {
                self.joined.open();
            }
            let Some((id, step, began, outcome)) = running.next().await else { break };
            schedule.end(id, outcome.is_ok());
            let ended = round_began.elapsed();
            attempts.push(Attempt { step: step.clone(), began, ended, has_failed: outcome.is_err() });
            match outcome {
                Ok(()) => {
                    self.fleet.events.step(format!("{step}: done"));
                    done.push(DoneStep { step: step.clone(), began, ended });
                }
                Err(failure) => {
                    // Other steps may run on for long, and the findings come only after them.
                    let why = failure.findings.first().map_or("", |finding| &finding.message);
                    self.fleet.events.step(format!("{step}: failed: {why}"));
                    failed.push(FailedStep { step: step.clone(), failure });
                }
            }
        }
        let mut failed = Box::pin(self.without_resolved(failed)).await;
        Box::pin(self.name_lost_quorum(&mut failed)).await;
        Outcome { done, failed, attempts, recorded: self.recorded.take() }
    }

    /// Each is boxed, since together they would not fit a thread's stack.
    async fn step(&self, step: &Step) -> Result<(), Failure> {
        let fleet = self.fleet;
        match step {
            Step::WriteState { nodes } => Box::pin(self.write_state(self.state()?, nodes)).await?,
            Step::RecordEstablished => {
                drop(self.founding.write().await);
                Box::pin(self.record_established()).await?;
            }
            Step::RemoveState { node } => Box::pin(self.remove_state(node)).await?,
            Step::SendImages { node, .. } => {
                Box::pin(H::send_images(fleet, self.state()?, fleet.machine(node)?)).await?
            }
            Step::CreateEtcd { node } => Box::pin(self.create_etcd(node)).await?,
            Step::JoinEtcd { node } => Box::pin(self.join_etcd(node)).await?,
            Step::MoveMember { node, peer_url } => Box::pin(self.move_member(node, peer_url)).await?,
            Step::RewriteMembers => Box::pin(self.rewrite_members()).await?,
            Step::RemoveMember { peer_url, .. } => Box::pin(self.remove_member(peer_url)).await?,
            Step::Start { node, component } => Box::pin(self.start(node, *component)).await?,
            Step::GrantAccess => Box::pin(self.grant_access()).await?,
            Step::MarkNode { node } => Box::pin(self.mark_node(node)).await?,
            Step::Snapshot => Box::pin(self.snapshot()).await?,
            Step::Replace { node, components, drain } => {
                Box::pin(self.replace(node, components, *drain)).await?
            }
            Step::Stop { node, components } => Box::pin(self.stop(node, components)).await?,
            Step::Halt { nodes, components } => Box::pin(self.halt(nodes, components)).await?,
            Step::HaltWherePossible { nodes, components } => {
                Box::pin(self.halt_where_possible(nodes, components)).await
            }
            Step::Drain { node } => Box::pin(self.drain(node)).await?,
            Step::Uncordon { node } => Box::pin(self.uncordon(node)).await?,
            Step::CleanHost { node } => Box::pin(self.clean(node)).await?,
            Step::DeleteNode { node } => Box::pin(self.delete_node(node)).await?,
            Step::ApplyAddons { changes } => {
                let run = AddonRun {
                    shown: (!changes.is_empty()).then(|| changes.clone()),
                    scope: self.addons,
                    agreed: self.round.plan.consents.clone(),
                    joined: self.joined.clone(),
                };
                Box::pin(H::apply_addons(fleet, self.state()?, run)).await?
            }
            Step::RewriteSecrets => Box::pin(self.rewrite_secrets()).await?,
            Step::ReissueTokens => {
                Box::pin(self.reissue_tokens()).await?;
                Box::pin(self.renew_network_plugins_token()).await?
            }
            Step::RestartDns => Box::pin(self.restart_dns()).await?,
            Step::Swap(step) => Box::pin(self.swap_step(step)).await?,
            Step::Adoption(step) => Box::pin(self.adoption_step(step)).await?,
            Step::Maintenance(step) => Box::pin(self.maintenance_step(step)).await?,
        }
        Ok(())
    }

    /// A plan that was made with the API down could not look. And a write that changes nothing still goes through the
    /// admission webhooks, which may be down with it.
    async fn grant_access(&self) -> Result<(), Failure> {
        self.fleet.await_api().await?;
        let has_access = self.through_api(&self.fleet.events, "list the components' rights", async |api| {
            api.has_access().await
        });
        if has_access.await? { Ok(()) } else { H::grant_access(self.fleet).await }
    }

    /// The way back from a change of version or of owner. It carries the state that the hosts hold, from before that.
    async fn snapshot(&self) -> Result<(), Failure> {
        let is_downgrade = self.wanted()?.version_change == Some(VersionChange::Downgrade);
        let change = match &self.state()?.adoption {
            Some(Adoption::Open(_)) => "adoption",
            Some(Adoption::Committed) if self.wanted()?.version_change.is_none() => "commit",
            _ if is_downgrade => "downgrade",
            _ => "upgrade",
        };
        let time = self.fleet.hosts.now();
        let name = format!("before-{change}-{}", time.strftime("%Y%m%dT%H%M%SZ"));
        let held = self.recorded.borrow().state.clone().ok_or_else(|| lacking("state"))?;
        H::save_snapshot(self.fleet, &held, name).await
    }

    fn state(&self) -> Result<&'a State, Finding> {
        self.round.state.as_ref().ok_or_else(|| lacking("state"))
    }

    fn wanted(&self) -> Result<&'a Wanted, Finding> {
        self.round.wanted.as_ref().ok_or_else(|| lacking("containers"))
    }

    fn container(&self, node: &str, component: Component) -> Result<&'a Container, Finding> {
        let wanted = self.wanted()?.nodes.get(node).and_then(|wanted| wanted.containers.get(&component));
        wanted.ok_or_else(|| lacking(component.as_str()).host(node))
    }

    fn events(&self, node: &str) -> Events {
        self.fleet.events.on(node)
    }

    fn wait(&self, node: &str, name: impl Into<String>) -> Wait {
        Wait::new(name, &self.fleet.pace, &self.events(node))
    }

    /// Does something through whichever API server is ready, again and again through restarts and conflicts.
    /// `doing` completes "cannot …".
    async fn through_api<T>(
        &self,
        events: &Events,
        doing: &str,
        act: impl AsyncFn(&ApiOf<H>) -> Result<T, ApiError>,
    ) -> Result<T, Finding> {
        let attempt = async || match self.fleet.ready_api().await {
            Err(why) => waiting::api_unready(why),
            Ok(api) => match act(api).await {
                Ok(value) => Progress::Done(value),
                Err(error) if error.is_final() => Progress::Failed(error.finding(doing)),
                Err(error) => waiting::api_failed(error),
            },
        };
        Box::pin(Wait::new(format!("the API, to {doing}"), &self.fleet.pace, events).until(&attempt)).await
    }
}

fn lacking(what: &str) -> Finding {
    Finding::error(Code::Internal, format!("the plan has no {what} for this step")).remedy("Report this.")
}
