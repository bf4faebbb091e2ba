//! Starts a component and waits until it works, watching for the causes that would keep it from working.

use std::cell::Cell;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use keelson_core::node::{AGENT_PORT, CONTAINERD_SOCKET};
use keelson_core::{Failure, Finding, Progress};
use keelson_host::protocol::{Outcome, Target};
use keelson_plan::{Component, Container};

use super::Run;
use crate::api::text;
use crate::containers::previous_name;
use crate::{Machine, diagnose};

/// What a component's start is compared with.
#[derive(Default)]
pub(super) struct Before {
    restarts: i64,
    /// When the kubelet's lease was last renewed. `None` if any renewal will do.
    lease: Option<String>,
}

/// How often a component that is not up yet has its log and its peers searched for a cause.
const SEARCH_EVERY: Duration = Duration::from_secs(5);

/// Asking Docker at every look would take the processor from what is starting. A crash stays on record.
const INSPECT_EVERY: Duration = Duration::from_millis(700);

/// How often a component may give up on its own timeouts, on a starved host, before that counts as a crash.
const STARVED_RESTARTS: i64 = 3;

impl Run<'_> {
    pub(super) async fn start(&self, node: &str, component: Component) -> Result<(), Failure> {
        let (machine, container) = (self.site.machine(node)?, self.container(node, component)?);
        let is_pioneer = component == Component::ApiServer && self.pioneer() == Some(node);
        if component == Component::ApiServer && !is_pioneer {
            self.await_head_start().await?;
        }
        let has_stand_in = keep_stand_in(machine, container).await?;
        let health = match self.ensure(machine, container).await {
            Ok(before) => self.await_health(machine, container, &before).await,
            Err(not_started) => Err(not_started),
        };
        if is_pioneer {
            self.end_head_start(health.clone());
        }
        match health {
            Ok(()) => Ok(machine.tidy(component, Some(&container.hash())).await?),
            Err(cause) if has_stand_in => {
                Err(vec![cause, self.roll_back(machine, &[component]).await].into())
            }
            Err(cause) => Err(cause.into()),
        }
    }

    /// Leaves alone a container that is the wanted one and runs.
    pub(super) async fn ensure(&self, machine: &Machine, container: &Container) -> Result<Before, Finding> {
        let name = container.component.container_name();
        if let Some(life) =
            machine.life(&name).await?.filter(|life| life.running && life.hash == container.hash())
        {
            return Ok(Before { restarts: life.restarts, lease: None });
        }

        self.events(machine.name()).status(format!("starting {}", container.component));
        let mut before = Before::default();
        if container.component == Component::Kubelet {
            machine.stop_container(&name).await?;
            before.lease = self.lease(machine.name()).await.ok().flatten();
        }
        machine.run(container, &self.state.cluster_id, &[]).await?;
        Ok(before)
    }

    pub(super) async fn await_health(
        &self,
        machine: &Machine,
        container: &Container,
        before: &Before,
    ) -> Result<(), Finding> {
        let component = container.component;
        let started = Instant::now();
        let (searches, inspected) = (Cell::new(1), Cell::new(started));
        let restarts = Cell::new(before.restarts);
        let look = async || {
            let health = self.health(machine, container, before).await;
            let works = matches!(health, Progress::Done(()));
            if works || inspected.get().elapsed() > INSPECT_EVERY {
                inspected.set(Instant::now());
                if let Ok(Some(crash)) | Err(crash) =
                    diagnose::crash(self.site, machine, component, restarts.get()).await
                {
                    let excused = diagnose::restarts_for_starvation(self.site, machine, component).await;
                    let Some(count) = excused.filter(|count| *count <= before.restarts + STARVED_RESTARTS)
                    else {
                        return Progress::Failed(crash);
                    };
                    restarts.set(count);
                    return Progress::Pending(format!("it timed out on a starved host; restart {count}"));
                }
            }
            if !works && started.elapsed() > SEARCH_EVERY * searches.get() {
                searches.set(searches.get() + 1);
                if let Some(finding) =
                    diagnose::blocked(self.site, machine, container, started.elapsed()).await
                {
                    return Progress::Failed(finding);
                }
            }
            health
        };
        // A new API server writes some two hundred objects before it is ready.
        let objects = if component == Component::ApiServer { 200 } else { 5 };
        let wait = self.wait(machine.name(), component.as_str()).container(component.container_name());
        match wait.objects(objects).until(&look).await {
            Err(finding) if finding.component.is_none() => {
                Err(diagnose::with_log(finding, machine, component).await)
            }
            outcome => outcome,
        }
    }

    /// Whether the component works, or why not yet.
    pub(super) async fn health(
        &self,
        machine: &Machine,
        container: &Container,
        before: &Before,
    ) -> Progress<()> {
        let node = machine.name();
        let port = |flag, default| container.flag(flag).and_then(|port| port.parse().ok()).unwrap_or(default);
        let problem = match container.component {
            Component::Etcd => return self.etcd_health(node).await,
            Component::ApiServer => return self.api_health(node).await,
            Component::ControllerManager => listening(machine, container, port("secure-port", 10257)).await,
            Component::Scheduler => listening(machine, container, port("secure-port", 10259)).await,
            Component::Containerd => match machine.probe.exists(CONTAINERD_SOCKET).await {
                Ok(true) => None,
                _ => Some("its socket is not there".to_owned()),
            },
            Component::Agent => answering(machine, AGENT_PORT, "/healthz").await,
            Component::Kubelet => match self.lease(node).await {
                Ok(renewed) if renewed.is_some() && renewed != before.lease => None,
                Ok(_) => Some("it has not reported to the API server".to_owned()),
                Err(reason) => Some(reason),
            },
            Component::Proxy => {
                let port =
                    container.flag("healthz-bind-address").and_then(|it| it.rsplit_once(':')?.1.parse().ok());
                answering(machine, port.unwrap_or(10256), "/livez").await
            }
            Component::Snapshots => None,
        };
        problem.map_or(Progress::Done(()), Progress::Pending)
    }

    async fn etcd_health(&self, node: &str) -> Progress<()> {
        let Some(member) = self.site.etcd_on(node) else { return Progress::Done(()) };
        // A read that arrives before the first leader waits out etcd's retry of half a second.
        match member.status().await {
            Ok(status) if status.leader.is_none() => Progress::Pending("it has no leader".to_owned()),
            Ok(_) => member.revision().await.map_or_else(diagnose::etcd_failed, |_| Progress::Done(())),
            Err(error) => diagnose::etcd_failed(error),
        }
    }

    async fn api_health(&self, node: &str) -> Progress<()> {
        let Some(api) = self.site.api_on(node) else { return Progress::Done(()) };
        let Err(why) = api.ready().await else { return Progress::Done(()) };
        if why.answers {
            self.end_head_start(Ok(()));
        }
        diagnose::api_unready(why)
    }

    async fn lease(&self, node: &str) -> Result<Option<String>, String> {
        let path = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{node}");
        let lease = self.site.ready_api().await?.get(&path).await.map_err(|error| error.text)?;
        Ok(lease.map(|lease| text(&lease["spec"]["renewTime"]).to_owned()))
    }
}

/// Sets aside a control-plane container that only lacks a changed setting. It may be down merely because a restore
/// or etcd's outage stopped it, and then it can serve if that setting turns out to be bad.
async fn keep_stand_in(machine: &Machine, wanted: &Container) -> Result<bool, Finding> {
    let component = wanted.component;
    if !Component::CONTROL_PLANE.contains(&component) {
        return Ok(false);
    }
    if let Some(previous) = machine.life(&previous_name(component)).await? {
        return machine.can_stand_in(&previous, wanted).await;
    }
    match machine.life(&component.container_name()).await? {
        // It may never have worked, and going back to it would only bury the cause under an older one.
        Some(older) if older.has_been_crashing => Ok(false),
        Some(older) if older.hash != wanted.hash() && machine.can_stand_in(&older, wanted).await? => {
            machine.set_aside(component).await.map(|()| true)
        }
        _ => Ok(false),
    }
}

async fn listening(machine: &Machine, container: &Container, port: u16) -> Option<String> {
    let bound = container
        .flag("bind-address")
        .and_then(|it| it.parse::<Ipv4Addr>().ok())
        .filter(|it| !it.is_unspecified());
    let target = Target::Tcp(SocketAddrV4::new(bound.unwrap_or(Ipv4Addr::LOCALHOST), port));
    let outcomes = machine.probe.reach(vec![target], Duration::from_secs(1)).await.unwrap_or_default();
    (port != 0 && outcomes != [Outcome::Open]).then(|| format!("nothing listens on port {port}"))
}

async fn answering(machine: &Machine, port: u16, path: &str) -> Option<String> {
    match machine.probe.http_get(port, path).await {
        Ok(Ok((200, _))) => None,
        Ok(Ok((status, _))) => Some(format!("{path} on port {port} says {status}")),
        Ok(Err(reason)) => Some(reason),
        Err(finding) => Some(finding.message),
    }
}
