//! On an empty etcd, API servers would race to write the same roles, and slow each other down. So the others
//! set out when the first one answers at all, and arrive as it finishes.

use std::time::Duration;

use keelson_core::Finding;
use keelson_plan::Component;
use keelson_spec::Role;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Run;
use crate::Machine;
use crate::hosts::{Host, Platform};

/// An API server gives up after 20 s without etcd, and tries ever more rarely until then.
const WARM_FOR: Duration = Duration::from_secs(5);

/// `None` while the others wait. A failure is theirs too, as they have the same flags.
pub(super) type HeadStart = watch::Sender<Option<Result<(), Finding>>>;

impl<H: Platform> Run<'_, H> {
    /// The node whose API server has the head start.
    pub(super) fn first_api_server(&self) -> Option<&str> {
        let new_cluster = self.round.wanted.as_ref().filter(|wanted| !wanted.established)?;
        new_cluster.with_role(Role::ControlPlane).next().map(|(name, _)| name.as_str())
    }

    /// The first API server needs as long to load as etcd needs to form, so it is started meanwhile. Its own step then finds it running.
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

    /// Only the first outcome counts.
    pub(super) fn end_head_start(&self, outcome: Result<(), Finding>) {
        if self.head_start.borrow().is_none() {
            self.head_start.send_replace(Some(outcome));
        }
    }

    pub(super) async fn await_head_start(&self) -> Result<(), Finding> {
        let mut outcome = self.head_start.subscribe();
        outcome.wait_for(Option::is_some).await.ok().and_then(|it| it.clone()).unwrap_or(Ok(()))
    }
}
