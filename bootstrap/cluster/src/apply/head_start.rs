//! On an empty etcd, API servers would race to write the same roles, and slow each other down. So the others
//! set out when the first one answers at all, and arrive as it finishes.

use keelson_core::Finding;
use keelson_spec::Role;
use tokio::sync::watch;

use super::Run;

/// `None` while the others wait. A failure is theirs too, as they have the same flags.
pub(super) type HeadStart = watch::Sender<Option<Result<(), Finding>>>;

impl Run<'_> {
    /// The node whose API server has the head start.
    pub(super) fn pioneer(&self) -> Option<&str> {
        let first = self.wanted.with_role(Role::ControlPlane).next();
        first.map(|(name, _)| name.as_str()).filter(|_| !self.wanted.established)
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
