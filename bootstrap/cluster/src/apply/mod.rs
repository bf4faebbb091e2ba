//! Carries out a plan. Each step starts when what it waits for is done, and a failure stops only what follows it.

mod drain;
mod etcd;
mod head_start;
mod health;
mod in_place;
mod nodes;
mod replace;
mod resolved;
mod secrets;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use keelson_addons::{Addon, Gate, Options};
use keelson_core::{Code, Events, Failure, Finding, Progress, Wait};
use keelson_plan::{Component, Container, Plan, State, Step, Task, Wanted, access};
pub(crate) use secrets::{reissue_token_secrets, rewrite_secrets};

use crate::api::{Api, ApiError};
use crate::{HOSTS_AT_ONCE, Site, diagnose};

pub(crate) struct Run<'a> {
    site: &'a Site,
    state: &'a State,
    wanted: &'a Wanted,
    addons: &'a [Addon],
    /// What of the addons may be applied and deleted.
    addon_options: Options,
    /// Opens when no kubelet is still to start. Until then, a pod that no node can take may yet find one.
    joined: Gate,
    head_start: head_start::HeadStart,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fate {
    Waiting,
    Running,
    Done,
    /// It failed, or something that it waits for did.
    Lost,
}

/// What becomes of a waiting task, given the others.
fn next_fate(task: &Task, fates: &[Fate]) -> Fate {
    let is = |fate: Fate| move |id: &usize| fates[*id] == fate;
    let (all, any) = (&task.after, &task.after_any);
    if all.iter().any(is(Fate::Lost)) || (!any.is_empty() && any.iter().all(is(Fate::Lost))) {
        Fate::Lost
    } else if all.iter().all(is(Fate::Done)) && (any.is_empty() || any.iter().any(is(Fate::Done))) {
        Fate::Running
    } else {
        Fate::Waiting
    }
}

impl<'a> Run<'a> {
    pub fn new(
        site: &'a Site,
        state: &'a State,
        wanted: &'a Wanted,
        addons: &'a [Addon],
        addon_options: Options,
    ) -> Self {
        Self {
            site,
            state,
            wanted,
            addons,
            addon_options,
            joined: Gate::closed(),
            head_start: Default::default(),
        }
    }

    /// Gives the steps that failed, in the order in which they did, but for stalls that have ended since.
    pub async fn apply<'p>(&self, plan: &'p Plan) -> Vec<(&'p Step, Failure)> {
        let mut fates = vec![Fate::Waiting; plan.tasks.len()];
        let mut running = FuturesUnordered::new();
        let mut failed = Vec::new();
        loop {
            // Tasks wait only for earlier ones, so one pass settles all that can be.
            for (id, task) in plan.tasks.iter().enumerate() {
                if fates[id] == Fate::Waiting && running.len() < HOSTS_AT_ONCE {
                    fates[id] = next_fate(task, &fates);
                    match (&task.step, fates[id]) {
                        (Some(step), Fate::Running) => {
                            running.push(async move { (id, step, Box::pin(self.step(step)).await) })
                        }
                        (None, Fate::Running) => fates[id] = Fate::Done,
                        _ => {}
                    }
                }
            }
            let mut starts =
                plan.tasks.iter().zip(&fates).filter_map(|(task, fate)| match (&task.step, fate) {
                    (Some(Step::Start { node, component }), Fate::Waiting | Fate::Running) => {
                        Some((node.as_str(), *component))
                    }
                    _ => None,
                });
            if !starts.clone().any(|(_, component)| component == Component::Kubelet) {
                self.joined.open();
            }
            if !starts
                .any(|(node, component)| component == Component::ApiServer && Some(node) == self.pioneer())
            {
                self.end_head_start(Ok(()));
            }
            let Some((id, step, outcome)) = running.next().await else {
                return Box::pin(self.without_resolved(failed)).await;
            };
            fates[id] = if outcome.is_ok() { Fate::Done } else { Fate::Lost };
            match outcome {
                Ok(()) => self.site.events.step(format!("{step}: done")),
                Err(failure) => {
                    // Other steps may run on for long, and the findings come only after them.
                    let why = failure.findings.first().map_or("", |finding| &finding.message);
                    self.site.events.step(format!("{step}: failed: {why}"));
                    failed.push((step, failure));
                }
            }
        }
    }

    async fn step(&self, step: &Step) -> Result<(), Failure> {
        let site = self.site;
        match step {
            Step::WriteState { .. } => site.write_state().await?,
            Step::SendImages { node, .. } => site.images.deliver(site, node, self.wanted).await?,
            Step::FoundEtcd { node } => self.found_etcd(node).await?,
            Step::RecordEstablished => site.store(&self.state.once_established()).await?,
            Step::JoinEtcd { node } => self.join_etcd(node).await?,
            Step::MoveMember { node, peer_url } => self.move_member(node, peer_url).await?,
            Step::RemoveMember { peer_url, .. } => self.remove_member(peer_url).await?,
            Step::Start { node, component } => self.start(node, *component).await?,
            Step::GrantAccess => self.grant_access().await?,
            Step::MarkNode { node } => {
                if !self.is_node_marked(node).await? {
                    self.mark_node(node).await?;
                }
            }
            Step::Snapshot => {
                crate::snapshots::before_version_change(site, self.wanted.version_change).await?
            }
            Step::Replace { node, components, drain } => self.replace(node, components, *drain).await?,
            Step::Stop { node, components } => self.stop(node, components).await?,
            Step::RemoveState { node } => {
                let machine = site.machine(node)?;
                machine.probe.remove(&machine.path("state")).await?;
            }
            Step::Drain { node } => self.drain(node).await?,
            Step::Uncordon { node } => self.uncordon(node).await?,
            Step::CleanHost { node } => {
                let machine = site.machine(node)?;
                crate::remove::sweep(site, machine).await;
                crate::remove::clean(site, machine).await?
            }
            Step::DeleteNode { node } => self.delete_node(node).await?,
            Step::ApplyAddons { .. } => {
                let options = Options { joined: self.joined.clone(), ..self.addon_options.clone() };
                crate::addons::apply(site, self.addons, options).await?
            }
        }
        Ok(())
    }

    async fn grant_access(&self) -> Result<(), Failure> {
        let client = self.site.kube_client().await?;
        if self.is_access_granted().await? {
            return Ok(());
        }
        keelson_addons::apply_objects(
            &client,
            &access::objects().0,
            &crate::addons::options(self.site),
            &self.site.events,
        )
        .await
    }

    fn container(&self, node: &str, component: Component) -> Result<&Container, Finding> {
        self.wanted.nodes.get(node).and_then(|wanted| wanted.containers.get(&component)).ok_or_else(|| {
            Finding::error(Code::Internal, format!("the plan names a {component} that is not wanted"))
                .host(node)
                .remedy("Run the command again.")
        })
    }

    fn events(&self, node: &str) -> Events {
        self.site.events.on(node)
    }

    fn wait(&self, node: &str, name: impl Into<String>) -> Wait {
        Wait::new(name, &self.site.pace, &self.events(node))
    }
}

/// Does something through whichever API server is ready, again and again through restarts and conflicts.
/// `doing` completes "cannot …".
async fn through_api<T>(
    site: &Site,
    events: &Events,
    doing: &str,
    act: impl AsyncFn(&Api) -> Result<T, ApiError>,
) -> Result<T, Finding> {
    let attempt = async || match site.find_ready_api().await {
        Err(why) => diagnose::api_unready(why),
        Ok(api) => match act(api).await {
            Ok(value) => Progress::Done(value),
            Err(error) if error.is_final() => Progress::Failed(error.finding(doing)),
            Err(error) => diagnose::api_failed(error),
        },
    };
    Wait::new(format!("the API, to {doing}"), &site.pace, events).until(&attempt).await
}
