//! `adopt`: takes a running RKE cluster over, gives it back, or ends the way back.

mod flags;
mod identity;
mod judge;
mod report;
mod survey;
#[cfg(test)]
mod tests;
mod volumes;

use std::collections::BTreeSet;

use keelson_core::{Agreement, Code, Consent, Failure, Finding};
use keelson_plan::goals::{AddonScope, Adopt, Aim, Goal, Target, rke_stopped};
use keelson_plan::state::{Inputs, NodePart, OpenAdoption, Owner};
use keelson_plan::{State, version};
use keelson_spec::{Cluster, Role};

pub use self::report::{NodeReport, Report};
use self::survey::{RkeApi, RkeHost};
use crate::hosts::{ContainerStatus, Host, Hosts, Platform};
use crate::up::{self, Followed, Purpose};
use crate::{Fleet, Machine, Preview, engine};

pub(crate) const ENCRYPTION_FILE: &str = "encryption.yaml";

pub(crate) fn key_directory(cluster: &Cluster) -> String {
    format!("{}/etc/kubernetes/ssl", cluster.prefix_path)
}

/// Where the host has the data of RKE's member.
pub(crate) fn etcd_directory(member: &ContainerStatus) -> Option<String> {
    member.host_path(member.flag("data-dir")?)
}

pub(crate) fn way_back_gone(node: &str, container: &str) -> Finding {
    Finding::error(Code::WayBackGone, format!("RKE's container {container} is gone, so its part cannot be given back"))
        .host(node)
        .evidence("`docker container prune` and `docker system prune` delete parked containers")
        .remedy("Finish with `keelson adopt` and `keelson adopt --commit`. If the host was wiped, take it out of the file.")
}

pub async fn adopt<H: Platform>(
    fleet: &mut Fleet<H>,
    aim: Aim,
    agreement: &Agreement<'_>,
) -> Result<(), Failure> {
    let is_commit = aim == Aim::Commit;
    if !(is_commit && is_committed(fleet)) {
        let Prepared { goal, obstacles, .. } = Box::pin(prepare(fleet, aim, Purpose::Change)).await?;
        let Some(goal) = goal.filter(|_| obstacles.is_empty()) else {
            return if obstacles.is_empty() { Ok(()) } else { Err(obstacles.into()) };
        };
        Box::pin(engine::pursue(fleet, &Goal::Adopt(Box::new(goal)), agreement, None)).await?;
    }
    if is_commit {
        let target = Box::pin(committed_target(fleet, Purpose::Change)).await?;
        Box::pin(up::bring_up(fleet, target, agreement)).await?;
        fleet.events.warn(
            Finding::warning(
                Code::KeysExposed,
                "keelson cannot replace the secrets that were in RKE's cluster file",
            )
            .evidence("RKE kept that file where any node could read it")
            .remedy(format!("If it had any, {OWN_SECRETS}")),
        );
    }
    Ok(())
}

/// The report is there only while RKE still runs the whole cluster.
pub async fn dry_run<H: Platform>(
    fleet: &mut Fleet<H>,
    aim: Aim,
) -> Result<(Option<Report>, Preview), Failure> {
    if aim == Aim::Commit && is_committed(fleet) {
        let target = Box::pin(committed_target(fleet, Purpose::DryRun)).await?;
        let later = target.state.rotations_left().into_iter().map(str::to_owned).collect();
        return Ok((
            None,
            Preview { later, ..engine::preview(fleet, &Goal::Match(Box::new(target))).await? },
        ));
    }
    let Prepared { goal, report, obstacles } = Box::pin(prepare(fleet, aim, Purpose::DryRun)).await?;
    let Some(goal) = goal else { return Ok((report, Preview { obstacles, ..Preview::default() })) };
    let moves =
        goal.state.open_adoption().map(|open| goal.aim.moves(&fleet.cluster.nodes, open)).unwrap_or_default();
    let mut later: Vec<_> =
        moves.iter().map(|it| goal.aim.step(&it.node.name, it.part).to_string()).collect();
    match goal.aim {
        Aim::TakeOver { .. } => {}
        Aim::GiveBack => later.push("remove keelson's objects and files, but for its snapshots".to_owned()),
        Aim::Commit => later.push(
            "replace RKE's keys, which restarts every component three times and no pod but DNS".to_owned(),
        ),
    }
    let preview = engine::preview(fleet, &Goal::Adopt(Box::new(goal))).await?;
    Ok((report, Preview { later, obstacles: [fleet.missing_hosts(), obstacles].concat(), ..preview }))
}

const OWN_SECRETS: &str = "change the SSH keys, S3 keys, registry passwords and `custom_config` keys that stood in the cluster file.";

fn is_committed<H: Hosts>(fleet: &Fleet<H>) -> bool {
    fleet.state().is_some_and(|state| state.open_adoption().is_none() && !state.rke_keys.is_empty())
}

/// The file's own addons are left to the next `up`, so that none of them can hold the new keys back.
async fn committed_target<H: Platform>(fleet: &mut Fleet<H>, purpose: Purpose) -> Result<Target, Failure> {
    fleet.check_majority()?;
    let Followed { state, consents } = up::follow_file(fleet, fleet.state(), &[], purpose).await?;
    Ok(Target { state, consents, addons: AddonScope::BuiltIn })
}

#[derive(Default)]
struct Prepared {
    /// `None` if there is nothing to do, or too little is known to plan.
    goal: Option<Adopt>,
    report: Option<Report>,
    obstacles: Vec<Finding>,
}

async fn prepare<H: Platform>(fleet: &mut Fleet<H>, aim: Aim, purpose: Purpose) -> Result<Prepared, Failure> {
    if let Aim::TakeOver { only: Some(node) } = &aim
        && fleet.cluster.node(node).is_none()
    {
        let names = keelson_core::text::some_of(fleet.cluster.nodes.iter().map(|node| &node.name));
        let finding = Finding::error(Code::Usage, format!("the file has no node {node}"))
            .evidence(format!("it has {names}"));
        return Err(Failure::bad_input(finding.remedy("Give --node one of those.")));
    }
    let Some(state) = fleet.state().cloned() else {
        fleet.check_majority()?;
        return match aim {
            Aim::TakeOver { .. } => Box::pin(begin(fleet, aim, purpose)).await,
            Aim::GiveBack => Ok(Prepared::default()),
            Aim::Commit => {
                Err(no_adoption("no adoption has begun on these hosts", "Run `keelson adopt` first."))
            }
        };
    };
    let Some(open) = state.open_adoption() else {
        let remedy =
            "Use `keelson up`. The way back from a commit is a snapshot of RKE's, restored with RKE.";
        return Err(no_adoption("this cluster is keelson's alone", remedy));
    };
    fleet.check_majority()?;
    let changes =
        judge::changes_to_the_file(&fleet.cluster, &state, open, |name| fleet.machines.contains_key(name));
    if !changes.is_empty() {
        return Err(Failure::bad_input(changes));
    }
    let moves = aim.moves(&fleet.cluster.nodes, open);
    let nodes =
        Vec::from_iter(moves.iter().filter(|it| it.part == NodePart::Pods).map(|it| it.node.name.clone()));
    let consent = match &aim {
        Aim::GiveBack => {
            let consents = Vec::from_iter((!moves.is_empty()).then_some(Consent::UndoAdoption { nodes }));
            let goal = Adopt { state: fleet.recorded.number(state.clone()), aim, consents };
            return Ok(Prepared { goal: Some(goal), ..Prepared::default() });
        }
        Aim::TakeOver { .. } if open.has_moved_nothing() => {
            return Box::pin(begin(fleet, aim, purpose)).await;
        }
        Aim::TakeOver { .. } => {
            (!moves.is_empty()).then_some(Consent::Adopt { nodes, tied_to_docker: Vec::new() })
        }
        Aim::Commit if moves.is_empty() => {
            Some(Consent::CommitAdoption { replaces_dns: fleet.cluster.dns.built_in })
        }
        Aim::Commit => {
            return Err(progress(
                &fleet.cluster,
                open,
                Finding::error(Code::AdoptionUnfinished, "RKE still runs parts of this cluster"),
            )
            .into());
        }
    };
    let Followed { state: next, .. } = up::follow_file(fleet, Some(&state), &[], purpose).await?;
    judge::check_versions_stay(&fleet.cluster, &state, &next).map_err(Failure::bad_input)?;
    H::check_images(fleet, &next, AddonScope::BuiltIn).await?;
    Ok(Prepared {
        goal: Some(Adopt { state: next, aim, consents: Vec::from_iter(consent) }),
        ..Prepared::default()
    })
}

fn no_adoption(evidence: &str, remedy: &str) -> Failure {
    Finding::error(Code::NoAdoption, "no adoption is open here").evidence(evidence).remedy(remedy).into()
}

/// Looks at all that RKE runs, and makes the state that goes with it.
async fn begin<H: Platform>(fleet: &mut Fleet<H>, aim: Aim, purpose: Purpose) -> Result<Prepared, Failure> {
    let missing = fleet.missing_hosts();
    if !missing.is_empty() {
        return Err(missing.into());
    }
    let hosts =
        crate::on_each(fleet.listed(), async |machine| Box::pin(RkeHost::look(fleet, machine)).await).await?;
    let cluster = &fleet.cluster.clone();
    let absent = judge::absent_containers(&hosts);
    if !absent.is_empty() {
        return Err(absent.into());
    }
    let mut obstacles = judge::hosts(cluster, &hosts);
    let (keys, now, at_hand) = (fleet.hosts.keys(), fleet.now(), fleet.hosts.system_images(None));
    let imported =
        identity::import(cluster, &hosts, keys).map_err(|fatal| [obstacles.clone(), vec![fatal]].concat())?;
    // Which images count is known once the API has been asked.
    let inputs = Inputs::of_new_cluster(cluster, version::choose(None, None, &at_hand)?, keys, now);
    let fresh = State::create(&inputs, fleet.hosts.create_recovery(false)?).map_err(Finding::from)?;
    let mut state = fresh.adopting(imported.identity, imported.front_proxy_ca, imported.adoption);
    state.check_cas(now).map_err(|expired| {
        expired.remedy("Replace it with `rke cert rotate --rotate-ca`, and adopt afterwards.")
    })?;
    fleet.use_keys_of(&state).await?;

    let api =
        Box::pin(RkeApi::look(fleet)).await.map_err(|fatal| [obstacles.clone(), vec![fatal]].concat())?;
    obstacles.extend(judge::cluster(cluster, &hosts, &api));
    let images = judge::images(cluster, &hosts, &api, &at_hand);
    let report = Report::new(cluster, &hosts, &api, images.as_ref().ok(), &aim);
    let stop = |obstacles| Ok(Prepared { goal: None, report: Some(report.clone()), obstacles });
    match images {
        Ok(images) => state.images = images,
        Err(unfit) => return stop([obstacles, vec![unfit]].concat()),
    }
    obstacles.extend(
        up::check_hosts(fleet, |_| true)
            .await
            .err()
            .map_or_else(|| fleet.missing_hosts(), |failure| failure.findings),
    );
    if purpose == Purpose::Change && !obstacles.is_empty() {
        return stop(obstacles);
    }
    match fleet.state() {
        Some(earlier) => {
            (state.cluster_id, state.recovery) = (earlier.cluster_id.clone(), earlier.recovery.clone())
        }
        None => state.recovery = fleet.hosts.recovery_for_new_cluster(purpose == Purpose::Change)?,
    }
    let next = match Box::pin(up::follow_file(fleet, Some(&state), &[], purpose)).await {
        Ok(followed) => followed.state,
        Err(failure) => return stop([obstacles, failure.findings].concat()),
    };
    obstacles.extend(judge::check_versions_stay(cluster, &state, &next).err());
    obstacles.extend(
        H::check_images(fleet, &next, AddonScope::BuiltIn).await.err().into_iter().flat_map(|it| it.findings),
    );
    let goal = Adopt { state: next, aim, consents: vec![report.consent()] };
    Ok(Prepared { goal: Some(goal), report: Some(report), obstacles })
}

/// Says how far an open adoption has got, and how it ends.
pub(crate) fn progress(cluster: &Cluster, open: &OpenAdoption, finding: Finding) -> Finding {
    let left = Aim::Commit.moves(&cluster.nodes, open);
    let nodes: BTreeSet<_> = left.iter().map(|it| &it.node.name).collect();
    match nodes.is_empty() {
        true => finding.evidence("keelson runs every node, and RKE's keys are still in use").remedy(
            "End the way back with `keelson adopt --commit`, or take it with `keelson adopt --undo`.",
        ),
        false => finding
            .evidence(format!("not taken over yet: {}", keelson_core::text::some_of(nodes)))
            .remedy("Go on with `keelson adopt`, or back with `keelson adopt --undo`."),
    }
}

/// What is wrong with RKE's containers on one host, during an open adoption.
pub(crate) async fn troubles<H: Hosts>(open: &OpenAdoption, machine: &Machine<H>) -> Vec<Finding> {
    let listed = match machine.host.containers().await {
        Ok(listed) => listed,
        Err(finding) => return vec![finding],
    };
    let (node, mut findings) = (machine.name(), Vec::new());
    for part in NodePart::of_node(&machine.node) {
        let finding = |message: String| {
            Finding::error(Code::AdoptionUnfinished, message)
                .host(node)
                .remedy("Run `keelson adopt`, or `keelson adopt --undo`.")
        };
        let owner = open.owner(node, part);
        findings.extend(
            (owner == Owner::Changing).then(|| finding(format!("the move of {part} is not finished"))),
        );
        for name in part.rke_containers(&machine.node) {
            findings.extend(match (owner, listed.iter().find(|it| it.name == *name).map(|it| it.running)) {
                (Owner::Rke, None | Some(false)) => Some(rke_stopped(node, name)),
                (Owner::Keelson, Some(true)) => {
                    Some(finding(format!("RKE's {name} was started again, beside keelson's")))
                }
                (Owner::Keelson, None) => Some(way_back_gone(node, name).into_warning()),
                _ => None,
            });
        }
    }
    findings
}

fn control_planes(hosts: &[RkeHost]) -> impl Iterator<Item = &RkeHost> {
    hosts.iter().filter(|host| host.node.has(Role::ControlPlane))
}
