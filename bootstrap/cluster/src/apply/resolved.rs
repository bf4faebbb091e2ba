//! A step may stall minutes before the last one ends. What it waited for may have come since.

use std::time::Duration;

use keelson_core::{Code, Failure, Finding, Progress};
use keelson_plan::goals::FailedStep;
use keelson_plan::{Component, EtcdSeen, Step};
use tokio::time::timeout;

use super::Run;
use super::start::Before;
use crate::each;
use crate::health::{components, etcd, nodes};
use crate::hosts::Platform;

/// For the second look at one step. What works answers well within it.
const LOOK_LIMIT: Duration = Duration::from_secs(10);

impl<H: Platform> Run<'_, H> {
    /// Leaves out the stalls that are over. If no failure is left, the next plan has the steps that they held up.
    pub(super) async fn without_resolved(&self, failed: Vec<FailedStep>) -> Vec<FailedStep> {
        let mut looks = Vec::new();
        for FailedStep { step, failure } in &failed {
            looks.extend(lone_stall(failure).map(|stall| self.if_resolved(step, stall)));
        }
        let resolved: Vec<_> = each(looks).await.into_iter().flatten().collect();
        remaining(failed, &resolved)
    }

    /// Without quorum every step stalls, and none of them can say why.
    pub(super) async fn name_lost_quorum(&self, failed: &mut [FailedStep]) {
        let Some(state) = self.round.state.as_ref().filter(|_| self.round.journal.is_none()) else { return };
        let is_stall =
            |failed: &&mut FailedStep| failed.failure.findings.iter().any(|it| it.code == Code::Stalled);
        if let Some(stalled) = failed.iter_mut().find(is_stall)
            && etcd::view(self.fleet).await.seen == EtcdSeen::NoQuorum
        {
            let has_formed =
                state.established || self.recorded.borrow().state.as_ref().is_some_and(|it| it.established);
            let cause = if has_formed { etcd::why_no_quorum(self.fleet).await } else { etcd::never_formed() };
            // One member's crash may not be all that is in the way.
            let outcome = (cause.code != Code::EtcdQuorumLost)
                .then(|| etcd::quorum_lost("too few of its members work"));
            stalled.failure.findings.splice(..0, [cause].into_iter().chain(outcome));
        }
    }

    async fn if_resolved(&self, step: &Step, stall: &Finding) -> Option<Finding> {
        // Unless the step's work is seen to be done, the stall stands.
        timeout(LOOK_LIMIT, self.is_done(step)).await.ok()?.ok().filter(|is_done| *is_done)?;
        self.fleet.events.step(format!("{step}: done after all"));
        Some(stall.clone())
    }

    async fn is_done(&self, step: &Step) -> Result<bool, Finding> {
        match step {
            Step::Start { node, component } => self.has_come_up(node, *component).await,
            Step::CreateEtcd { node } => self.has_come_up(node, Component::Etcd).await,
            Step::SendImages { node, .. } => {
                Ok(H::missing_images(self.fleet, self.state()?, self.fleet.machine(node)?).await?.is_empty())
            }
            _ => Ok(false),
        }
    }

    async fn has_come_up(&self, node: &str, component: Component) -> Result<bool, Finding> {
        let (machine, container) = (self.fleet.machine(node)?, self.container(node, component)?);
        let works = matches!(self.health(machine, container, &Before::default()).await, Progress::Done(()))
            && components::crash(self.fleet, machine, component, i64::MAX).await?.is_none()
            // The lease may be an earlier kubelet's.
            && (component != Component::Kubelet || nodes::is_well(self.fleet, node).await);
        // A previous container is left to the next plan, which sees whether its successor stays up.
        if works && machine.previous(component).await?.is_none() {
            machine.tidy(component, Some(&container.hash())).await?;
        }
        Ok(works)
    }
}

/// A stall that was followed by a rollback comes with a second finding, and stands.
fn lone_stall(failure: &Failure) -> Option<&Finding> {
    let stalls = [Code::Stalled, Code::StalledOnSlowEtcd, Code::StalledOnBusyHost, Code::WaitCeiling];
    match failure.findings.as_slice() {
        [finding] if stalls.contains(&finding.code) => Some(finding),
        _ => None,
    }
}

fn remaining(mut failed: Vec<FailedStep>, resolved: &[Finding]) -> Vec<FailedStep> {
    failed.retain(|it| lone_stall(&it.failure).is_none_or(|stall| !resolved.contains(stall)));
    // The addons went without the nodes that a stall held up, so they get another turn.
    if !resolved.is_empty() && failed.iter().all(|it| matches!(it.step, Step::ApplyAddons { .. })) {
        failed.clear();
    }
    failed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_stall_that_is_over_is_left_out() {
        let start = Step::Start { node: "a".into(), component: Component::Containerd };
        let addons = Step::ApplyAddons { changes: Vec::new() };
        let [stall, crash, unschedulable, rolled_back] =
            [Code::Stalled, Code::ComponentCrashed, Code::AddonUnschedulable, Code::RolledBack]
                .map(|code| Finding::error(code, "a test"));
        let codes = |failed: Vec<(&Step, Failure)>, is_over: bool| -> Vec<Code> {
            let failed = failed
                .into_iter()
                .map(|(step, failure)| FailedStep { step: step.clone(), failure })
                .collect();
            let resolved = Vec::from_iter(is_over.then(|| stall.clone()));
            remaining(failed, &resolved).iter().map(|it| it.failure.findings[0].code).collect()
        };
        let stalled = (&start, Failure::from(stall.clone()));
        let with_addons = vec![stalled.clone(), (&addons, unschedulable.into())];
        assert_eq!(codes(with_addons.clone(), false), [Code::Stalled, Code::AddonUnschedulable]);
        assert!(codes(with_addons, true).is_empty());
        assert_eq!(codes(vec![stalled, (&start, crash.into())], true), [Code::ComponentCrashed]);
        assert_eq!(codes(vec![(&start, vec![stall.clone(), rolled_back].into())], true), [Code::Stalled]);
    }
}
