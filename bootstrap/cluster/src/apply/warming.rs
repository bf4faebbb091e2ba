//! A new cluster's first API server needs as long to load as etcd needs to form, so it is started meanwhile.

use std::time::Duration;

use keelson_core::Finding;
use keelson_plan::Component;
use keelson_spec::Role;
use tokio::time::Instant;

use super::Run;
use crate::Machine;
use crate::hosts::{Host, Platform};

/// An API server gives up after 20 s without etcd, and tries ever more rarely until then.
const WARM_FOR: Duration = Duration::from_secs(5);

impl<H: Platform> Run<'_, H> {
    fn first_api_server(&self) -> Option<&str> {
        let new_cluster = self.round.wanted.as_ref().filter(|wanted| !wanted.established)?;
        new_cluster.with_role(Role::ControlPlane).next().map(|(name, _)| name.as_str())
    }

    /// The server's own step then finds it running.
    pub(super) async fn warming_api_server(
        &self,
        machine: &Machine<H>,
        founding: impl Future<Output = Result<(), Finding>>,
    ) -> Result<(), Finding> {
        let (name, started) = (Component::ApiServer.container_name(), Instant::now());
        let warm = async {
            let container = self.container(machine.name(), Component::ApiServer).ok()?;
            let is_due = self.first_api_server() == Some(machine.name())
                && matches!(machine.host.inspect(&name).await, Ok(None));
            // Its own step meets any fault again, and names it.
            is_due.then_some(())?;
            Some(machine.run(container, &self.state().ok()?.cluster_id, &[]).await)
        };
        let (founded, warmed) = tokio::join!(founding, warm);
        if warmed.is_some_and(|run| run.is_err() || founded.is_err() || started.elapsed() > WARM_FOR) {
            return founded.and(machine.host.delete(&name).await);
        }
        founded
    }
}
