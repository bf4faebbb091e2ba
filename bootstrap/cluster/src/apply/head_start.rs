//! On an empty etcd, API servers would race to write the same roles, and slow each other down. So the others
//! set out when the first one answers at all, and arrive as it finishes.

use std::time::{Duration, Instant};

use keelson_core::Finding;
use keelson_plan::Component;
use keelson_spec::Role;
use tokio::sync::watch;

use super::Run;
use crate::Machine;

/// An API server gives up after 20 s without etcd, and tries ever more rarely until then.
const WARM_FOR: Duration = Duration::from_secs(5);

/// `None` while the others wait. A failure is theirs too, as they have the same flags.
pub(super) type HeadStart = watch::Sender<Option<Result<(), Finding>>>;

impl Run<'_> {
    /// The node whose API server has the head start.
    pub(super) fn pioneer(&self) -> Option<&str> {
        let first = self.wanted.with_role(Role::ControlPlane).next();
        first.map(|(name, _)| name.as_str()).filter(|_| !self.wanted.established)
    }

    /// The pioneer takes as long to load as etcd to found, so it loads meanwhile. Its own step then finds it running.
    pub(super) async fn warming_api_server(
        &self,
        machine: &Machine,
        founding: impl Future<Output = Result<(), Finding>>,
    ) -> Result<(), Finding> {
        let (name, started) = (Component::ApiServer.container_name(), Instant::now());
        let warm = async {
            let container = self.container(machine.name(), Component::ApiServer).ok()?;
            let is_due =
                self.pioneer() == Some(machine.name()) && matches!(machine.life(&name).await, Ok(None));
            // Its own step meets any fault again, and names it.
            is_due.then_some(())?;
            Some(machine.run(container, &self.state.cluster_id, &[]).await)
        };
        let (founded, warmed) = tokio::join!(founding, warm);
        if warmed.is_some_and(|run| run.is_err() || founded.is_err() || started.elapsed() > WARM_FOR) {
            return founded.and(machine.kill_container(&name).await);
        }
        founded
    }

    /// Only the first outcome counts.
    pub(super) fn end_head_start(&self, outcome: Result<(), Finding>) {
        self.head_start.send_if_modified(|known| known.is_none() && known.replace(outcome).is_none());
    }

    pub(super) async fn await_head_start(&self) -> Result<(), Finding> {
        let mut outcome = self.head_start.subscribe();
        outcome.wait_for(Option::is_some).await.ok().and_then(|it| it.clone()).unwrap_or(Ok(()))
    }
}
