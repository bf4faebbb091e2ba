//! Which member's data goes furthest.

use std::time::Duration;

use futures::future::join_all;
use keelson_core::{Code, Finding};
use keelson_etcd::Calls;
use keelson_spec::Role;
use tokio::time::timeout;

use crate::Fleet;
use crate::hosts::{Dataset, Host, Platform};

/// A member that is down or stuck must not hold up the restore that mends it.
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct RunningMember {
    pub node: String,
    pub revision: i64,
}

/// With or without quorum.
pub(super) async fn most_advanced<H: Platform>(fleet: &Fleet<H>) -> Option<RunningMember> {
    let asking = fleet.etcd_members().map(async |(node, member)| {
        let revision = timeout(PATIENCE, member.status()).await.ok()?.ok()?.revision;
        Some(RunningMember { node: node.to_owned(), revision })
    });
    join_all(asking).await.into_iter().flatten().max_by_key(|member| member.revision)
}

/// Of the data under `folder` on the hosts that are on record as members, the sound copy that goes furthest.
pub(super) async fn best_copy<H: Platform>(
    fleet: &Fleet<H>,
    folder: &str,
    with_log: bool,
) -> Result<Option<Dataset<H::Data>>, Finding> {
    let mut best: Option<Dataset<H::Data>> = None;
    for machine in fleet.holders().filter(|machine| machine.recorded_roles.contains(&Role::Etcd)) {
        if !machine.host.exists(&machine.path(&format!("{folder}/member/snap/db"))).await? {
            continue;
        }
        match Box::pin(H::salvage(fleet, machine, folder, with_log)).await {
            Ok(found) if best.as_ref().is_none_or(|best| H::is_ahead(&found.data, &best.data)) => {
                best = Some(found)
            }
            Ok(_) => {}
            Err(finding) if matches!(finding.code, Code::DatabaseDamaged | Code::MemberDataUnusable) => {
                fleet.events.warn(finding.host(machine.name()));
            }
            // A copy that could not be made may have been the best.
            Err(finding) => return Err(finding),
        }
    }
    Ok(best)
}
