//! The proof that a cluster works: its components stay up, its nodes are Ready, and the pod network works.

use keelson_core::{Code, Failure, Finding};
use keelson_etcd::{Calls, Survey};
use keelson_plan::goals::AddonScope;
use keelson_plan::{Component, State};

use super::components::{Patience, stays_up};
use super::{etcd, network, nodes};
use crate::hosts::Platform;
use crate::{Fleet, Machine, each};

/// A controller that lost its lease while the API was away exits once, and may find the API not ready at its next start.
const AFTER_A_ROLL: Patience = Patience { restarts: 2, watch_for: std::time::Duration::ZERO };

/// Of the file's hosts that answered.
pub async fn prove<H: Platform>(fleet: &Fleet<H>, state: &State, addons: AddonScope) -> Result<(), Failure> {
    let (mut findings, alarms, pods) =
        tokio::join!(components(fleet), alarms(fleet), Box::pin(pods(fleet, addons)));
    for finding in alarms.into_iter().chain(pods?) {
        // A node whose component is down has its finding.
        if !findings.iter().any(|earlier| earlier.host.is_some() && earlier.host == finding.host) {
            findings.push(finding);
        }
    }
    findings.extend(H::await_applications(fleet, state).await);
    if findings.is_empty() {
        findings.extend(Box::pin(super::virtual_addresses::await_answers(fleet)).await);
    }
    if findings.is_empty() { Ok(()) } else { Err(findings.into()) }
}

async fn components<H: Platform>(fleet: &Fleet<H>) -> Vec<Finding> {
    let on_host = async |machine: &Machine<H>| {
        let expected = Component::run_on(&fleet.cluster, &machine.node);
        let looks =
            expected.into_iter().map(|component| Box::pin(stays_up(fleet, machine, component, AFTER_A_ROLL)));
        futures::future::join_all(looks).await.into_iter().find_map(Result::err)
    };
    each(fleet.listed().map(on_host)).await.into_iter().flatten().collect()
}

/// A full etcd has quorum and answers, and takes no writes.
async fn alarms<H: Platform>(fleet: &Fleet<H>) -> Vec<Finding> {
    for (_, member) in fleet.etcd_members() {
        if let Ok(alarms) = member.alarms().await {
            return etcd::data_faults(fleet, &Survey { alarms, ..Survey::default() });
        }
    }
    Vec::new()
}

async fn pods<H: Platform>(fleet: &Fleet<H>, addons: AddonScope) -> Result<Vec<Finding>, Failure> {
    if !H::expects_network(fleet, addons).await? {
        fleet.events.warn(
            Finding::warning(
                Code::NoPodNetwork,
                "the nodes stay NotReady until a network plugin is installed",
            )
            .evidence("`network.plugin` is none, and no addon brings one")
            .remedy("Install one, and run `keelson up` again for the cluster's DNS."),
        );
        return Ok(Vec::new());
    }
    let checked =
        each(fleet.listed().map(async |machine| (machine, nodes::await_ready(fleet, machine).await))).await;
    let mut findings: Vec<_> = checked.iter().filter_map(|(_, ready)| ready.clone().err()).collect();
    let ready: Vec<_> =
        checked.iter().filter(|(_, ready)| ready.is_ok()).map(|(machine, _)| *machine).collect();
    let names = ready.iter().map(|machine| machine.name()).collect();
    let tries = ready
        .iter()
        .map(|machine| network::await_working(fleet, machine, &names, fleet.cluster.dns.built_in));
    findings.extend(each(tries).await.into_iter().filter_map(Result::err));
    if findings.iter().any(network::may_be_firewall) {
        network::name_firewalls(&mut findings, H::firewall_instructions(fleet).await.as_deref());
    }
    if findings.is_empty() {
        fleet.events.step("the nodes are Ready, and their pod network is seen to work");
    }
    Ok(findings)
}
