//! The containers on each host, and etcd.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use keelson_core::{Code, Finding, units};
use keelson_plan::Component;
use keelson_spec::Role;

use super::{Look, count};
use crate::preflight::some_of;
use crate::{Machine, Site, diagnose, each, observe};

/// A component may exit once or twice after a reboot, while what it needs starts.
const MANY_RESTARTS: i64 = 4;
const RECENTLY: SignedDuration = SignedDuration::from_mins(2);

pub(super) fn listed_machines(site: &Site) -> impl Iterator<Item = &Machine> {
    site.cluster.nodes.iter().filter_map(|node| site.machines.get(&node.name))
}

pub(super) async fn containers(site: &Site) -> Look {
    let mut looks = Vec::new();
    for machine in listed_machines(site) {
        let expected = Component::run_by(&machine.node.roles, site.cluster.backup.is_some());
        looks.extend(expected.into_iter().map(|component| container(site, machine, component)));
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
    Look::new(format!("{} run", count(total, "container")), findings)
}

async fn container(site: &Site, machine: &Machine, component: Component) -> Option<(Component, Finding)> {
    let finding = match diagnose::crash(site, machine, component, i64::MAX).await {
        Ok(Some(finding)) | Err(finding) => finding,
        Ok(None) => diagnose::with_log(restarting(machine, component).await?, machine, component).await,
    };
    Some((component, finding))
}

/// One that is up at this moment, and does not stay up.
async fn restarting(machine: &Machine, component: Component) -> Option<Finding> {
    let found = machine.host.docker().inspect_container(&component.container_name(), None).await.ok()?;
    let restarts = found.restart_count.filter(|restarts| *restarts >= MANY_RESTARTS)?;
    let started: Timestamp = found.state?.started_at?.parse().ok()?;
    let age = Timestamp::now().duration_since(started) + machine.host.engine().clock_offset;
    (age < RECENTLY).then(|| {
        Finding::warning(Code::ComponentRestarting, format!("{component} keeps restarting"))
            .host(machine.name())
            .evidence(format!("{restarts} restarts, the last {} ago", units::duration(age.unsigned_abs())))
            .remedy(format!(
                "See `docker logs {}` there. A lost lease means that etcd is slow.",
                component.container_name()
            ))
    })
}

pub(super) async fn etcd(site: &Site) -> Look {
    let survey = keelson_etcd::survey(&site.etcd_connection()).await;
    if !survey.has_quorum() {
        return Look::failed(match observe::etcd(site).await.seen.check_known() {
            Ok(()) => diagnose::why_no_quorum(site).await,
            Err(unknown) => unknown,
        });
    }
    let mut findings = site.etcd_findings(&survey);
    let is_wanted = |name: &str| site.cluster.node(name).is_some_and(|node| node.has(Role::Etcd));
    for peer in survey.peers.iter().filter(|peer| peer.learner || !is_wanted(&peer.name)) {
        let why = if peer.learner {
            "it is a learner that was never promoted"
        } else {
            "no etcd node of the file has its name"
        };
        findings.push(
            Finding::warning(
                Code::EtcdMemberStray,
                format!("etcd's member {} does not belong as it is", survey.name_of(peer.id)),
            )
            .component(Component::Etcd.as_str())
            .evidence(format!("{why}: {}", peer.peer_urls.join(", ")))
            .remedy("Run `keelson up`, which makes the members match the file."),
        );
    }
    Look::new(format!("{} with quorum, no alarm", count(survey.peers.len(), "member")), findings)
}
