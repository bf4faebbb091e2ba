//! Starts a component and waits until it works, watching for the causes that would keep it from working.

use std::cell::Cell;
use std::time::Duration;

use keelson_core::{Failure, Finding, Progress};
use keelson_plan::{Component, Container};
use tokio::time::Instant;

use super::Run;
use crate::Machine;
use crate::health::{components, starting};
use crate::hosts::{Hosts, Platform};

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

impl<H: Platform> Run<'_, H> {
    pub(super) async fn start(&self, node: &str, component: Component) -> Result<(), Failure> {
        let (machine, container) = (self.fleet.machine(node)?, self.container(node, component)?);
        // What a first run left has never served, and a founder must not come back.
        let has_stand_in = self.wanted()?.established && keep_stand_in(machine, container).await?;
        let has_previous = has_stand_in || machine.previous(component).await?.is_some();
        let health = match self.ensure(machine, container).await {
            Ok(before) => self.await_health(machine, container, &before).await,
            Err(not_started) => Err(not_started),
        };
        let health = match health {
            Ok(()) if has_previous => self.await_settled(machine, &[component]).await,
            other => other,
        };
        match health {
            Ok(()) => Ok(machine.tidy(component, Some(&container.hash())).await?),
            Err(cause) if has_stand_in => {
                Err(vec![cause, self.roll_back(machine, &[component]).await].into())
            }
            Err(cause) => Err(cause.into()),
        }
    }

    /// Leaves alone a container that is the wanted one and runs.
    pub(super) async fn ensure(
        &self,
        machine: &Machine<H>,
        container: &Container,
    ) -> Result<Before, Finding> {
        if let Some(status) = machine
            .status(container.component)
            .await?
            .filter(|status| status.running && status.hash() == container.hash())
        {
            return Ok(Before { restarts: status.restarts, lease: None });
        }

        self.events(machine.name()).status(format!("starting {}", container.component));
        let mut before = Before::default();
        if container.component == Component::Kubelet {
            machine.stop(Component::Kubelet).await?;
            before.lease = starting::lease(self.fleet, machine.name()).await.ok().flatten();
        }
        machine.run(container, &self.state()?.cluster_id, &[]).await?;
        self.starts.borrow_mut().insert((machine.name().to_owned(), container.component), Instant::now());
        Ok(before)
    }

    pub(super) async fn await_health(
        &self,
        machine: &Machine<H>,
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
                    Box::pin(components::crash(self.fleet, machine, component, restarts.get())).await
                {
                    let excused = components::restarts_for_starvation(self.fleet, machine, component).await;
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
                    starting::blocked(self.fleet, machine, container, started.elapsed()).await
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
                Err(components::with_log(finding, machine, component).await)
            }
            outcome => outcome,
        }
    }

    pub(super) async fn health(
        &self,
        machine: &Machine<H>,
        container: &Container,
        before: &Before,
    ) -> Progress<()> {
        Box::pin(starting::works(self.fleet, machine, container, before.lease.as_deref())).await
    }
}

/// Sets aside a member or a control-plane container that only lacks a changed setting. It may be down merely because a
/// restore or etcd's outage stopped it, and then it can serve if that setting turns out to be bad.
async fn keep_stand_in<H: Hosts>(machine: &Machine<H>, wanted: &Container) -> Result<bool, Finding> {
    let component = wanted.component;
    if component != Component::Etcd && !Component::CONTROL_PLANE.contains(&component) {
        return Ok(false);
    }
    if let Some(previous) = machine.previous(component).await? {
        return machine.can_stand_in(&previous, wanted).await;
    }
    match machine.status(component).await? {
        // It may never have worked, and going back to it would only bury the cause under an older one.
        Some(older) if older.has_been_crashing() => Ok(false),
        Some(older) if older.hash() != wanted.hash() && machine.can_stand_in(&older, wanted).await? => {
            machine.set_aside(component).await.map(|()| true)
        }
        _ => Ok(false),
    }
}
