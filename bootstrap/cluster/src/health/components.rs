//! Whether a component's container runs and stays up, and otherwise its own last words.

use std::cell::Cell;
use std::time::Duration;

use keelson_core::{Code, Finding, Progress, Wait};
use keelson_plan::goals::rke_stopped;
use keelson_plan::{Component, ETCD_LOG, EtcdSeen};
use tokio::time::{Instant, sleep};

use super::etcd;
use super::log::{self, LOG_LINES};
use crate::hosts::{ContainerStatus, Host, Hosts};
use crate::{Fleet, Machine};

/// A component may answer, and exit a moment later, as a kubelet does on a checkpoint that does not suit its flags.
/// It is trusted once it has run for this long.
pub const SETTLING: Duration = Duration::from_secs(5);

/// How much a component may stumble before it has settled.
#[derive(Debug, Clone, Copy, Default)]
pub struct Patience {
    pub restarts: i64,
    /// From now, however long it has run already.
    pub watch_for: Duration,
}

/// By its host's clock. `None` if that does not say.
pub fn uptime<H: Hosts>(
    fleet: &Fleet<H>,
    machine: &Machine<H>,
    status: &ContainerStatus,
) -> Option<Duration> {
    let since = fleet.hosts.now().duration_since(status.started_at?);
    since.saturating_add(machine.host.engine().clock_offset).try_into().ok()
}

/// Ends once the component has run for [`SETTLING`], which costs nothing where it has.
pub async fn stays_up<H: Hosts>(
    fleet: &Fleet<H>,
    machine: &Machine<H>,
    component: Component,
    patience: Patience,
) -> Result<(), Finding> {
    let (began, first_restarts) = (Instant::now(), Cell::new(None));
    let unchanged_since = Cell::new((began, None));
    let look = async || {
        let status = machine.status(component).await?.unwrap_or_default();
        let allowed = first_restarts.get().unwrap_or(status.restarts).saturating_add(patience.restarts);
        first_restarts.set(first_restarts.get().or(Some(status.restarts)));
        let may_come_back = status.restarting && patience.restarts > 0 && status.restarts <= allowed;
        if (!status.running || status.restarts > allowed) && !may_come_back {
            let crash = Box::pin(crash(fleet, machine, component, allowed)).await?;
            return Ok(crash.map_or(Progress::Pending("it has just come back".to_owned()), Progress::Failed));
        }
        if !status.running || unchanged_since.get().1 != Some(status.restarts) {
            unchanged_since.set((Instant::now(), Some(status.restarts)));
        }
        let has_run =
            uptime(fleet, machine, &status).unwrap_or_default().max(unchanged_since.get().0.elapsed());
        // The sidecar starts last, and nothing stands on it.
        let is_excused = component == Component::Snapshots && status.restarts == 0;
        let left = SETTLING.saturating_sub(has_run).max(patience.watch_for.saturating_sub(began.elapsed()));
        if status.running && (left.is_zero() || is_excused) {
            return Ok(Progress::Done(()));
        }
        sleep(left.clamp(Duration::from_millis(100), Duration::from_secs(1))).await;
        Ok(Progress::Pending("it has just started".to_owned()))
    };
    let wait = Wait::new(format!("{component} to stay up"), &fleet.pace, &fleet.events.on(machine.name()));
    match wait.until(|| async { look().await.unwrap_or_else(Progress::Failed) }).await {
        // Docker waits up to a minute before it starts one again that keeps crashing.
        Err(stall) if stall.code == Code::Stalled => {
            Err(Box::pin(crash(fleet, machine, component, i64::MAX)).await?.unwrap_or(stall))
        }
        outcome => outcome,
    }
}

/// A finding if the component is not running, or has been restarted more than `restarts` times.
pub async fn crash<H: Hosts>(
    fleet: &Fleet<H>,
    machine: &Machine<H>,
    component: Component,
    restarts: i64,
) -> Result<Option<Finding>, Finding> {
    if fleet.is_rkes(machine.name(), component) && machine.status(component).await?.is_none() {
        let runs = machine.runs(component).await?;
        return Ok(component
            .rke_counterpart()
            .filter(|_| !runs)
            .map(|name| rke_stopped(machine.name(), name)));
    }
    let name = component.container_name();
    let Some(status) = machine.status(component).await? else {
        let finding = Finding::error(Code::ComponentMissing, format!("{component} has no container"));
        return Ok(Some(
            finding
                .host(machine.name())
                .component(component.as_str())
                .evidence(format!("Docker knows no {name}"))
                .remedy("Run `keelson up`."),
        ));
    };
    if status.running && status.restarts <= restarts {
        return Ok(None);
    }
    // Docker records why it could not start a container, and a founder that crashes by itself has no data either.
    if component == Component::Etcd && !status.error.is_empty() && !machine.has_etcd_data().await? {
        return Ok(Some(data_missing(machine)));
    }
    let fatal = match status.error.as_str() {
        _ if status.out_of_memory => "the kernel killed it for lack of memory".to_owned(),
        "" => log::fatal_line(&machine.host.log_tail(&name, LOG_LINES).await),
        error => error.to_owned(),
    };
    if component == Component::Etcd && log::etcd_data_fault(&fatal).is_some() {
        return Ok(Some(data_damaged(machine.name(), &fatal)));
    }
    let blamed = log::blamed_key(&fleet.cluster, component, &fatal);
    if blamed.is_none()
        && Component::CONTROL_PLANE.contains(&component)
        && Box::pin(etcd::view(fleet)).await.seen == EtcdSeen::NoQuorum
    {
        return Ok(Some(Box::pin(etcd::why_no_quorum(fleet)).await));
    }
    let how = if status.exit_code == 0 {
        "exited".to_owned()
    } else {
        format!("exited with code {}", status.exit_code)
    };
    let finding = match blamed {
        Some(key) => Finding::error(Code::ComponentCrashed, format!("{component} {how}, because of {key}"))
            .line(fleet.cluster.lines.of(&key))
            .remedy("Correct that setting, and run `keelson up` again."),
        None => Finding::error(Code::ComponentCrashed, format!("{component} {how}")).remedy(format!(
            "Mend what it names, and run `keelson up`. `docker logs {name}` on the host has more."
        )),
    };
    Ok(Some(finding.host(machine.name()).component(component.as_str()).evidence(fatal)))
}

/// How often Docker has restarted a component, if it gave up on a timeout of its own while a host is starved.
pub async fn restarts_for_starvation<H: Hosts>(
    fleet: &Fleet<H>,
    machine: &Machine<H>,
    component: Component,
) -> Option<i64> {
    let name = component.container_name();
    let status = machine
        .status(component)
        .await
        .ok()?
        .filter(|status| status.error.is_empty() && !status.out_of_memory)?;
    let fatal = log::fatal_line(&machine.host.log_tail(&name, LOG_LINES).await);
    let may_be_late =
        log::is_about_lateness(&fatal) && log::blamed_key(&fleet.cluster, component, &fatal).is_none();
    (may_be_late && fleet.pace.is_starved(Some(machine.name())).await).then_some(status.restarts)
}

fn data_missing<H: Hosts>(machine: &Machine<H>) -> Finding {
    Finding::error(Code::EtcdDataMissing, "etcd's data is gone from this host, so it was not started")
        .host(machine.name())
        .component(Component::Etcd.as_str())
        .evidence(format!("{} has no log of etcd's", machine.path(ETCD_LOG)))
        .remedy(
            "Mount its disk, and run `keelson up`. If the data is lost, `keelson up` has it join the other members \
             afresh; without them, run `keelson snapshot restore latest --at end`.",
        )
}

pub fn data_damaged(node: &str, evidence: &str) -> Finding {
    Finding::error(Code::EtcdDataDamaged, "etcd cannot use its data on this host")
        .host(node)
        .component(Component::Etcd.as_str())
        .evidence(evidence)
        .remedy(
            "While the other members have quorum, run `keelson up`: it sets this data aside, and fetches a copy from them. \
             Otherwise run `keelson etcd recover`.",
        )
}

/// Adds a component's last errors to a finding about it.
pub async fn with_log<H: Hosts>(finding: Finding, machine: &Machine<H>, component: Component) -> Finding {
    let log = machine.host.log_tail(&component.container_name(), LOG_LINES).await;
    let evidence = [vec![finding.evidence.clone()], log::last_errors(&log, 3)].concat().join("\n");
    finding.component(component.as_str()).evidence(evidence)
}
