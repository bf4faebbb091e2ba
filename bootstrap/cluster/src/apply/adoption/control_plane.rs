//! The API server, the controller manager and the scheduler. No pod notices.

use keelson_core::{Failure, Finding, Progress};
use keelson_plan::Component;
use keelson_plan::state::{NodePart, rke_container};

use super::{is_started, remove_own};
use crate::Machine;
use crate::apply::Run;
use crate::health::waiting;
use crate::hosts::{Api, Platform};

/// Time for the requests that are under way. RKE's server would then wait a minute for watches that never end.
const STOP_SECONDS: i32 = 2;

impl<H: Platform> Run<'_, H> {
    pub(super) async fn take_control_plane(&self, machine: &Machine<H>) -> Result<(), Failure> {
        if is_started(machine, rke_container::API_SERVER).await? {
            self.check_another_api_server(machine.name()).await?;
        }
        for name in NodePart::ControlPlane.rke_containers(&machine.node).iter().rev() {
            machine.park(name, STOP_SECONDS).await?;
        }
        self.start_own(machine, &Component::CONTROL_PLANE).await?;
        Ok(self.await_settled(machine, &Component::CONTROL_PLANE).await?)
    }

    pub(super) async fn give_control_plane_back(&self, machine: &Machine<H>) -> Result<(), Finding> {
        let Some(api) = self.fleet.api_on(machine.name()) else { return Ok(()) };
        // One that does not work is no loss, and the others may not work either.
        if machine.status(Component::ApiServer).await?.is_some_and(|it| it.running)
            && self.fleet.await_api().await.is_ok()
        {
            self.check_another_api_server(machine.name()).await?;
        }
        remove_own(machine, &Component::CONTROL_PLANE).await?;
        let is_ready = async || api.ready().await.map_or_else(waiting::api_unready, Progress::Done);
        self.unpark(machine, rke_container::API_SERVER, is_ready).await?;
        let controllers = [rke_container::CONTROLLER_MANAGER, rke_container::SCHEDULER];
        futures::future::try_join_all(controllers.map(|name| self.unpark_quiet(machine, name)))
            .await
            .map(drop)
    }
}
