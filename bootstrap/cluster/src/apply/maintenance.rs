//! Takes one host out of service, and back into it.

use std::time::Duration;

use keelson_core::{Finding, Progress};
use keelson_plan::{Component, MaintenanceStep, quorum};

use super::Run;
use crate::Machine;
use crate::health::components::{Patience, stays_up};
use crate::health::{etcd, nodes, starting, waiting};
use crate::hosts::{Api, Host, Platform};

/// At boot Docker starts them all at once, and some exit until those that they stand on are there.
const AFTER_A_BOOT: Patience = Patience { restarts: 5, watch_for: Duration::ZERO };
/// Time for this command to end, on the host that it runs on.
const TIME_TO_END: Duration = Duration::from_secs(10);

impl<H: Platform> Run<'_, H> {
    pub(super) async fn maintenance_step(&self, step: &MaintenanceStep) -> Result<(), Finding> {
        match step {
            MaintenanceStep::KeepDrained { node } => self.leave_cordon_to_operator(node).await,
            MaintenanceStep::EndDrain { node } => self.lift_any_cordon(node).await,
            MaintenanceStep::Reboot { node } => Box::pin(self.reboot(self.fleet.machine(node)?)).await,
            MaintenanceStep::AwaitComponents { node } => {
                Box::pin(self.await_components(self.fleet.machine(node)?)).await
            }
        }
    }

    async fn reboot(&self, machine: &Machine<H>) -> Result<(), Finding> {
        let rebooted = async {
            self.make_way_for_reboot(machine.name()).await?;
            if !machine.host.is_local() {
                return machine.host.reboot(Duration::ZERO).await;
            }
            // Nobody is left to uncordon it afterwards. With its kubelet stopped, it starts no pod before it is back.
            machine.host.reboot(TIME_TO_END).await?;
            machine.stop(Component::Kubelet).await?;
            self.uncordon(machine.name()).await
        };
        let outcome = rebooted.await;
        if outcome.is_err() {
            // The first cause is the one to name.
            let _ = self.uncordon(machine.name()).await;
        }
        outcome
    }

    /// The drain took time, so what the plan saw is old.
    async fn make_way_for_reboot(&self, node: &str) -> Result<(), Finding> {
        self.check_another_api_server(node).await?;
        let members = self.members(node).await?;
        quorum::may_go_down(&members, node)?;
        self.hand_over_leadership(node, &members, etcd::view(self.fleet).await.leader).await;
        Ok(())
    }

    async fn await_components(&self, machine: &Machine<H>) -> Result<(), Finding> {
        let (fleet, node) = (self.fleet, machine.name());
        // The Node may still say Ready from before the reboot.
        let earlier_lease = starting::lease(fleet, node).await.ok().flatten();
        for component in Component::run_by(&machine.recorded_roles, false) {
            let look = async || match (component, fleet.api_on(node)) {
                (Component::Etcd, _) => starting::etcd_works(fleet, node).await,
                (Component::ApiServer, Some(api)) => {
                    api.ready().await.map_or_else(waiting::api_unready, Progress::Done)
                }
                (Component::Kubelet, _) => match starting::lease(fleet, node).await {
                    Ok(lease) if lease != earlier_lease => Progress::Done(()),
                    Ok(_) => Progress::Pending("it has not renewed its lease".to_owned()),
                    Err(why) => Progress::Pending(why),
                },
                _ => match machine.runs(component).await {
                    Ok(true) => Progress::Done(()),
                    Ok(false) => Progress::Pending("it does not run".to_owned()),
                    Err(finding) => Progress::Failed(finding),
                },
            };
            let works = Box::pin(self.wait(node, component.as_str()).until(&look)).await;
            // A crash says more than a stall does.
            Box::pin(stays_up(fleet, machine, component, AFTER_A_BOOT)).await.and(works)?;
        }
        nodes::await_ready(fleet, machine).await
    }
}
