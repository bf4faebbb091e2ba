//! Observe, plan and apply, until nothing is left.

use std::collections::BTreeSet;
use std::time::Duration;

use keelson_addons::{Addon, Change, Options};
use keelson_core::{Agreement, Code, Consent, Failure, Finding};
use keelson_plan::state::{KeyRotation, TokenKeyRotation};
use keelson_plan::{Plan, Step, Wanted, plan};

use crate::apply::{Run, reissue_token_secrets, rewrite_secrets};
use crate::observe::{Observation, observe};
use crate::{Site, addons, now};

/// A kubelet that has restarted renews its pods' tokens within seconds, and clients read theirs once a minute.
const TOKEN_OVERLAP: Duration = Duration::from_secs(75);

/// What becomes of the user's addons.
#[derive(Clone, Copy)]
pub(crate) enum UserAddons<'a> {
    Apply(&'a [Addon]),
    /// They stay as the cluster has them.
    Leave,
}

impl<'a> UserAddons<'a> {
    pub fn to_apply(self) -> &'a [Addon] {
        match self {
            Self::Apply(own) => own,
            Self::Leave => &[],
        }
    }
}

pub(super) struct Round {
    wanted: Wanted,
    addons: Vec<Addon>,
    pub plan: Plan,
}

impl Round {
    pub async fn plan(site: &mut Site, user_addons: UserAddons<'_>) -> Result<Self, Failure> {
        if site.stored_state().is_some_and(|stored| stored.established) {
            site.adopt(site.standing()?.once_established()).await?;
        }
        let traits = site.machines.iter().map(|(name, machine)| (name.clone(), machine.traits())).collect();
        let mut wanted = Wanted::render(&site.cluster, site.standing()?, &traits)?;
        let own = user_addons.to_apply();
        let has_network = addons::file_brings_network(site, own);
        let mut addons = addons::with_built_in(site, &wanted.dns_image, own, has_network);
        let mut observed = observe(site, &wanted, &addons).await?;
        // Without the API nothing is agreed to, so DNS that is installed is not deleted for being left out here.
        if !has_network && observed.seen.api.is_some() && addons::expects_network(site, own).await? {
            addons = addons::with_built_in(site, &wanted.dns_image, own, true);
            observed = observe(site, &wanted, &addons).await?;
        }
        let Observation { mut seen, mut addon_changes } = observed;
        if matches!(user_addons, UserAddons::Leave) {
            addon_changes.retain(|change| addons.iter().any(|built_in| built_in.name() == change.addon()));
        }
        if let Some(api) = &mut seen.api {
            api.addon_changes = addon_changes.iter().map(ToString::to_string).collect();
        }
        let is_holder = |name: &str| site.holders().any(|machine| machine.name() == name);
        if !wanted.established && seen.shows_established(is_holder) {
            let established = site.standing()?.once_established();
            (wanted.established, wanted.state_generation) = (true, established.generation);
            site.adopt(established).await?;
        }
        let mut plan =
            plan(&wanted, &seen).map_err(|refusal| [site.missing_hosts(), vec![refusal]].concat())?;
        plan.consents.extend(addon_changes.iter().filter_map(Change::consent));
        Ok(Self { wanted, addons, plan })
    }
}

/// `consents` are for what the state's own change needs. They are asked for with the first plan's.
pub(super) async fn converge(
    site: &mut Site,
    user_addons: UserAddons<'_>,
    mut consents: Vec<Consent>,
    agreement: &Agreement<'_>,
) -> Result<(), Failure> {
    let mut history: Vec<(u64, Plan)> = Vec::new();
    loop {
        let Round { wanted, addons, plan } = Round::plan(site, user_addons).await?;
        consents.extend(plan.consents.iter().cloned());
        (agreement.require(&std::mem::take(&mut consents)))
            .map_err(|refusal| Failure { bad_input: history.is_empty(), ..refusal })?;
        if plan.is_empty() {
            if !plan.held_back.is_empty() {
                return Err(plan.held_back.into());
            }
            if advance(site).await? {
                continue;
            }
            return Ok(());
        }
        let this = (wanted.state_generation, plan.clone());
        if history.iter().filter(|earlier| **earlier == this).count() > 1 {
            return Err(does_not_hold(&plan).into());
        }
        history.push(this);
        let options = Options {
            agreed: plan.consents.clone(),
            built_in_only: matches!(user_addons, UserAddons::Leave),
            ..addons::options(site)
        };
        let run = Run::new(site, site.standing()?, &wanted, &addons, options);
        let failed = site.measuring(run.apply(&plan)).await;
        if !failed.is_empty() {
            return Err(explain(failed));
        }
    }
}

/// Once every host matches the state, moves it on to its next phase. False if there is none.
async fn advance(site: &mut Site) -> Result<bool, Failure> {
    let state = site.standing()?;
    let complete = site.missing_hosts().is_empty();
    if complete && matches!(state.token_key_rotation, Some(TokenKeyRotation::Signing { .. })) {
        site.measuring(reissue_token_secrets(site)).await?;
        site.events.step(format!("pods get {} s to read their new tokens", TOKEN_OVERLAP.as_secs()));
        tokio::time::sleep(TOKEN_OVERLAP).await;
    }
    if complete && state.key_rotation == Some(KeyRotation::Writing) {
        site.measuring(rewrite_secrets(site)).await?;
    }
    let settled = settled_hosts(site).await?;
    let next = state.changed(|next| {
        next.forget_departed(&site.cluster);
        // A host that missed a phase would be locked out by the next one.
        let advanced = if complete { next.advance(&site.cluster, now()) } else { Ok(()) };
        next.forget_former_holders(|name, address| {
            settled.contains(name) && site.addresses.get(name) == Some(&address)
        });
        advanced
    });
    let next = next.map_err(Finding::from)?;
    let is_gone_unseen =
        |name: &&String| !next.nodes.contains_key(*name) && !site.machines.contains_key(*name);
    for name in state.nodes.keys().filter(is_gone_unseen) {
        site.events.warn(
            Finding::warning(Code::HostNotCleaned, "this node was removed without reaching its host")
                .host(name)
                .evidence(site.unreachable.get(name).map_or("", |why| &why.message))
                .remedy("If it comes back, clear it with `keelson remove` and a file that lists it alone."),
        );
    }
    let moved = next.generation != state.generation;
    site.adopt(next).await?;
    Ok(moved)
}

/// The former holders that are holders again, or have no keys left. The plan is empty, so those that answered have
/// no state; but snapshots are never deleted unasked, and each has the state of its time.
async fn settled_hosts(site: &Site) -> Result<BTreeSet<String>, Failure> {
    let (state, directory) = (site.standing()?, keelson_plan::snapshot_directory(&site.cluster));
    let mut settled = BTreeSet::new();
    for machine in state.former_holders.keys().filter_map(|name| site.machines.get(name)) {
        let holds_again = site.cluster.node(machine.name()).is_some() && state.is_holder(machine.name());
        if holds_again || machine.probe.list(&directory).await?.iter().all(|entry| entry.is_dir) {
            settled.insert(machine.name().to_owned());
        }
    }
    Ok(settled)
}

fn does_not_hold(plan: &Plan) -> Finding {
    let steps: Vec<_> = plan.steps().map(Step::to_string).collect();
    Finding::error(Code::ChangeDoesNotHold, "the same steps succeeded twice and are needed again")
        .evidence(steps.join("\n"))
        .remedy(
            "Something else undoes them, or a component fails soon after it starts. Run `keelson doctor`.",
        )
}

/// Each cause once, and those of the cluster before those of its addons, which they may explain.
fn explain(mut failed: Vec<(&Step, Failure)>) -> Failure {
    let is_addons = |step: &Step| matches!(step, Step::ApplyAddons { .. });
    failed.sort_by_key(|(step, _)| is_addons(step));
    let note = failed.iter().all(|(step, _)| is_addons(step)).then(addons::pending_note);
    let mut findings = Vec::new();
    for finding in failed.into_iter().flat_map(|(_, failure)| failure.findings).chain(note) {
        if !findings.contains(&finding) {
            findings.push(finding);
        }
    }
    findings.into()
}
