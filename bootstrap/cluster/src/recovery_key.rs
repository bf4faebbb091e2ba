//! Whether a copy of the recovery key is known to exist.

use keelson_core::{Agreement, Code, Failure, Finding};
use keelson_format::RecoveryKey;
use keelson_plan::State;
use keelson_plan::goals::Goal;

use crate::{Fleet, engine};

/// Asks for a copy of the recovery key until one has been shown.
pub(crate) fn reminder(state: &State) -> Option<Finding> {
    (!state.recovery.confirmed).then(|| {
            Finding::warning(Code::RecoveryKeyUnconfirmed, "keep a copy of recovery.key away from these hosts")
                .evidence("it opens this cluster's snapshots, and neither the hosts nor the snapshots hold it")
                .remedy("Store what `keelson recovery-key export` prints, then give it to `keelson recovery-key confirm`.")
        })
}

/// Records that a copy of the recovery key exists.
pub async fn confirm(
    fleet: &mut Fleet,
    copy: &RecoveryKey,
    agreement: &Agreement<'_>,
) -> Result<(), Failure> {
    let state = fleet.standing()?;
    if copy.recipient() != state.recovery.recipient {
        return Err(Finding::error(Code::RecoveryKeyMismatch, "that is not this cluster's recovery key")
            .evidence(format!(
                "it is for {}; the cluster's is for {}",
                copy.recipient(),
                state.recovery.recipient
            ))
            .remedy("Give the copy of the recovery.key that the cluster's first `up` wrote.")
            .into());
    }
    fleet.check_majority()?;
    let mut confirmed = state.clone();
    confirmed.recovery.confirmed = true;
    engine::pursue(fleet, &Goal::Record(Box::new(confirmed)), agreement, None).await.map(drop)
}
