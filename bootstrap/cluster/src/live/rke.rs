//! Gives an RKE cluster's snapshot the state that a snapshot of keelson's would carry.

use keelson_backup::restore::Fetched;
use keelson_backup::rke::Survey;
use keelson_core::{Code, Failure, Finding};
use keelson_format::RKE_STATE_FILE;
use keelson_plan::state::Inputs;
use keelson_plan::{State, version};

use super::SnapshotRequest;
use super::loss::thread_ended;
use crate::Fleet;
use crate::hosts::{Delivery, Hosts};
use crate::rke::{StateFile, Succession, Successor};

/// Hands `fetched` back. There is no successor if it is not RKE's.
pub(super) async fn succeed(
    fleet: &Fleet,
    request: &SnapshotRequest,
    fetched: Fetched,
) -> Result<(Fetched, Option<Successor>), Failure> {
    let own = fetched
        .snapshot
        .state()
        .map(|bytes| State::parse(bytes).ok().filter(|it| it.open_adoption().is_some()));
    let mid_adoption = match own {
        Some(_) if request.rkestate.is_some() => return Err(Failure::bad_input(needs_no_rkestate())),
        Some(None) => return Ok((fetched, None)),
        state => state.flatten(),
    };
    let surveying = tokio::task::spawn_blocking(move || Survey::of(&fetched).map(|survey| (fetched, survey)));
    let (fetched, survey) = surveying.await.map_err(thread_ended)??;
    if let Some(state) = mid_adoption {
        let state = state.without_adoption(fleet.hosts.keys(), fleet.now()).map_err(Finding::from)?;
        return Ok((fetched, Some(Successor::new(state, &survey, &fleet.cluster))));
    }
    let given = request
        .rkestate
        .as_ref()
        .map(|text| StateFile { bytes: text.expose().as_bytes(), origin: "--rkestate" });
    let included = fetched.snapshot.files.iter().find(|file| file.path == RKE_STATE_FILE);
    let file = given.or(included.map(|file| StateFile { bytes: &file.bytes, origin: "the zip's rkestate" }));
    if file.is_none() && !survey.is_of_rke() {
        return Ok((fetched, None));
    }

    let cluster = &fleet.cluster;
    let succession = Succession::read(&survey, file, cluster)?;
    let running = fleet.state().map(|state| &state.images);
    let at_hand = fleet.hosts.system_images(running);
    let images = version::for_data(succession.kubernetes, cluster.kubernetes_version, running, &at_hand)?;
    let inputs = Inputs::of_new_cluster(cluster, images, fleet.hosts.keys(), fleet.now());
    let fresh = State::create(&inputs, fleet.hosts.create_recovery(false)?).map_err(Finding::from)?;
    let mut successor = succession.complete(fresh, &survey, cluster)?;
    // Last, so that a snapshot which is refused leaves no key file behind.
    successor.state.recovery = match fleet.state() {
        Some(ours) => ours.recovery.clone(),
        None => fleet.hosts.recovery_for_new_cluster(!request.is_dry_run)?,
    };
    Ok((fetched, Some(successor)))
}

fn needs_no_rkestate() -> Finding {
    Finding::error(Code::Usage, "--rkestate is for RKE's snapshots")
        .evidence("this one is of a keelson cluster, and carries its own state")
        .remedy("Leave the flag out.")
}
