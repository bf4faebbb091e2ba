//! The containers on each host, and etcd.

use std::collections::BTreeMap;
use std::time::Duration;

use keelson_core::text::some_of;
use keelson_core::{Code, Finding, units};
use keelson_plan::{Component, State};

use super::{Look, count};
use crate::health::components::{Patience, stays_up, uptime, with_log};
use crate::health::etcd;
use crate::{Fleet, Machine, adopt, each};

/// A component may exit once or twice after a reboot, while what it needs starts.
const MANY_RESTARTS: i64 = 4;
const RECENTLY: Duration = Duration::from_mins(2);

pub(super) async fn containers(fleet: &Fleet) -> Look {
    let mut looks = Vec::new();
    for machine in fleet.listed() {
        let mut expected = Component::run_on(&fleet.cluster, &machine.node);
        expected.retain(|component| !fleet.is_rkes(machine.name(), *component));
        looks.extend(expected.into_iter().map(|component| container(fleet, machine, component)));
    }
    let total = looks.len();
    let mut found: Vec<_> = each(looks).await.into_iter().flatten().collect();
    found.sort_by_key(|(component, _)| *component);
    // A host that `up` has not reached lacks them all, which is one fact.
    let mut missing = BTreeMap::<_, Vec<_>>::new();
    found.retain(|(component, finding)| {
        finding.code != Code::ComponentMissing || {
            let of_host = missing.entry(finding.host.clone()).or_default();
            of_host.push(*component);
            of_host.len() == 1
        }
    });
    let findings = found.into_iter().map(|(_, finding)| match missing.get(&finding.host) {
        Some(all) if finding.code == Code::ComponentMissing && all.len() > 1 => {
            Finding { message: format!("{} have no container", some_of(all)), ..finding }
        }
        _ => finding,
    });
    let mut findings: Vec<_> = findings.collect();
    if let Some(open) = fleet.state().and_then(State::open_adoption) {
        findings.extend(each(fleet.listed().map(|machine| adopt::troubles(open, machine))).await.concat());
    }
    Look::new(format!("{} run", count(total, "container")), findings)
}

async fn container(fleet: &Fleet, machine: &Machine, component: Component) -> Option<(Component, Finding)> {
    let finding = match Box::pin(stays_up(fleet, machine, component, Patience::default())).await {
        Err(finding) => finding,
        Ok(()) => with_log(restarting(fleet, machine, component).await?, machine, component).await,
    };
    Some((component, finding))
}

/// One that is up at this moment, and does not stay up.
async fn restarting(fleet: &Fleet, machine: &Machine, component: Component) -> Option<Finding> {
    let status = machine.status(component).await.ok()?.filter(|status| status.restarts >= MANY_RESTARTS)?;
    let (restarts, age) = (status.restarts, uptime(fleet, machine, &status)?);
    (age < RECENTLY).then(|| {
        Finding::warning(Code::ComponentRestarting, format!("{component} keeps restarting"))
            .host(machine.name())
            .evidence(format!("{restarts} restarts, the last {} ago", units::duration(age)))
            .remedy(format!(
                "See `docker logs {}` there. A lost lease means that etcd is slow.",
                component.container_name()
            ))
    })
}

pub(super) async fn etcd(fleet: &Fleet) -> Look {
    let nodes: Vec<_> = fleet.etcd_members().map(|(node, _)| node.to_owned()).collect();
    let (mut survey, view) = tokio::join!(etcd::survey(fleet, &nodes), etcd::view_after_election(fleet));
    if !survey.has_quorum() && view.seen.members().is_some() {
        survey = etcd::survey(fleet, &nodes).await;
    }
    if !survey.has_quorum() {
        return Look::failed(match view.seen.check_known() {
            Ok(()) => etcd::why_no_quorum(fleet).await,
            Err(unknown) => unknown,
        });
    }
    let strays =
        etcd::strays(fleet, view.seen.members().unwrap_or_default()).into_iter().map(Finding::into_warning);
    let findings = etcd::findings(fleet, &survey).into_iter().chain(strays);
    Look::new(format!("{} with quorum, no alarm", count(survey.peers.len(), "member")), findings)
}
