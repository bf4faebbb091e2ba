//! Once every host matches the state, moves an upgrade, the rotations and the departure of nodes on by one phase.

use std::time::Duration;

use keelson_core::{Code, Finding};

use super::{Awaited, Decision, Round, Situation};
use crate::state::{CaRotation, KeyRotation, TokenKeyRotation};
use crate::{AdoptionStep, Plan, State, Step};

/// A kubelet that has restarted renews its pods' tokens within seconds, and clients read theirs once a minute.
const TOKEN_OVERLAP: Awaited = Awaited::TokenOverlap(Duration::from_secs(75));

/// `None` if there is no further phase.
pub(super) fn advance(state: &State, situation: &Situation) -> Result<Option<Decision>, Finding> {
    let Situation { cluster, seen, past, recorded, keys, now } = *situation;
    // A host that missed a phase would be locked out by the next one.
    let is_complete = situation.missing_hosts().is_empty();
    if is_complete && matches!(state.token_key_rotation, Some(TokenKeyRotation::Signing { .. })) {
        if !past.has_done(&Step::ReissueTokens) {
            let plan = Plan::in_order([Step::ReissueTokens]);
            return Ok(Some(Round { plan, state: Some(state.clone()), ..Round::default() }.into()));
        } else if past.times_awaited(TOKEN_OVERLAP) == 0 {
            return Ok(Some(Decision::Wait(TOKEN_OVERLAP)));
        }
    }
    let mut next = state.clone();
    next.forget_departed(cluster);
    // Only now can no server write RKE's CAs into the cluster again.
    let ends_adoption = is_complete && state.adoption.is_some() && state.ca_rotation.is_none();
    if is_complete {
        next.advance(cluster, keys, now)?;
        next.adoption.take_if(|_| ends_adoption);
    }
    // Those that answered have no state left. But snapshots are never deleted unasked.
    next.forget_former_holders(|name, address| {
        let holds_again = cluster.node(name).is_some() && state.is_holder(name);
        let was_looked_at = state.former_holders.contains_key(name);
        seen.hosts.get(name).is_some_and(|host| {
            was_looked_at && host.address == Some(address) && (holds_again || !host.keeps_snapshots)
        })
    });
    if next == *state {
        return Ok(None);
    }
    let mut steps = Vec::new();
    if is_complete {
        steps.extend((state.key_rotation == Some(KeyRotation::Writing)).then_some(Step::RewriteSecrets));
        steps.extend((state.ca_rotation == Some(CaRotation::Replacing)).then_some(Step::RestartDns));
    }
    if ends_adoption {
        steps.push(Step::Adoption(AdoptionStep::DeleteRkeObjects));
        steps.extend(
            cluster
                .nodes
                .iter()
                .map(|node| Step::Adoption(AdoptionStep::RemoveRke { node: node.name.clone() })),
        );
    }
    steps.push(situation.write_state());
    let is_gone_unseen = |name: &&String| !next.nodes.contains_key(*name) && !seen.hosts.contains_key(*name);
    let mut warnings: Vec<_> = state
        .nodes
        .keys()
        .filter(is_gone_unseen)
        .map(|name| not_cleaned(name, seen.unreachable.get(name)))
        .collect();
    warnings.extend(steps.contains(&Step::RestartDns).then(pods_trust_old_ca));
    Ok(Some(
        Round {
            plan: Plan::in_order(steps),
            state: Some(recorded.number(next)),
            warnings,
            ..Round::default()
        }
        .into(),
    ))
}

fn not_cleaned(node: &str, why: Option<&Finding>) -> Finding {
    Finding::warning(Code::HostNotCleaned, "this node was removed without reaching its host")
        .host(node)
        .evidence(why.map_or("", |why| &why.message))
        .remedy("If it comes back, clear it with `keelson remove` and a file that lists it alone.")
}

fn pods_trust_old_ca() -> Finding {
    Finding::warning(Code::CertificateExpired, "running pods may still trust only the expired CA")
        .evidence("most programs read it once, and an expired CA cannot vouch for its successor")
        .remedy("Restart the pods that use the API. The cluster's DNS has been restarted.")
}
