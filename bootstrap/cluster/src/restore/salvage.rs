//! Restores from members' own files: those kept by the last restore, or those of a lost quorum's survivors.
//!
//! Both are restores like any other, so revisions only ever go up, and the members may have changed.

use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use keelson_backup::restore::{Fetched, MemberDirectory, Salvaged, WAL, private_directory};
use keelson_core::{Code, Consent, Failure, Finding};
use keelson_plan::{Component, State};
use keelson_spec::Role;

use super::journal::{self, BEFORE, Journal, UNDONE, in_etcd};
use super::stage::local;
use super::{Replacement, Terms, identity, members, on_each, replace, resume, swap};
use crate::{Machine, Site, observe};

/// After this long the restored cluster counts as in use, and its data as what the next restore replaces.
const RETRY_WITHIN: SignedDuration = SignedDuration::from_hours(1);

/// Returns to the data that the last restore replaced. False if that had been done, or only a swap was cut off.
pub async fn undo(site: &mut Site, terms: Terms<'_>) -> Result<bool, Failure> {
    members(site)?;
    let unfinished = swap::find_unfinished(site, terms).await?;
    if unfinished.is_none() {
        site.check_orphans_are_of(None)?;
    }
    if let Some(journal) = unfinished.as_ref().filter(|_| !terms.dry_run) {
        note_undone(site, journal).await?;
        swap::take_back(site, journal).await?;
    }
    let Directories { kept: names, listed } = directories(site).await?;
    let last = names.iter().filter_map(|name| name.strip_prefix(BEFORE)).max();
    let is_done = match &unfinished {
        Some(journal) => journal.kept.starts_with(BEFORE),
        None => is_undone(last, &names, &listed),
    };
    if is_done {
        if site.state().is_some() && !terms.dry_run {
            resume(site, terms.agreement).await?;
        }
        return Ok(false);
    }
    let (time, scratch) =
        (last.ok_or_else(|| nothing_kept("no host keeps data from before a restore"))?, private_directory()?);
    let kept = format!("{BEFORE}{time}");
    let fetched = best_copy(site, &format!("etcd/{kept}"), Some(WAL), scratch.path()).await?;
    let fetched =
        fetched.ok_or_else(|| nothing_kept("the hosts had no usable etcd data before the last restore"))?;
    let before = journal::state_before(site, &kept).await?;
    let next = identity::merge(
        site.state(),
        before.as_ref(),
        &site.cluster,
        &site.images.system_images(site.state().map(|state| &state.images)),
    )?;
    let highest =
        highest_now(site, scratch.path()).await?.max(unfinished.map_or(0, |journal| journal.revision));
    let replacement = Replacement { fetched, next, highest, kept: format!("{UNDONE}{time}") };
    Box::pin(replace(site, replacement, terms)).await?;
    Ok(true)
}

/// The kept directory of the last restore, if that was cut off a moment ago with its data in place.
/// What it replaced is then still what an undo must return to.
pub(super) async fn cut_off_after_swap(site: &Site, now: Timestamp) -> Result<Option<String>, Failure> {
    let Directories { kept, listed } = directories(site).await?;
    Ok(match recent_restore(&kept, &listed, now) {
        Some(kept) if journal::was_cut_off(site, &kept).await? => Some(kept),
        _ => None,
    })
}

fn recent_restore(kept: &[String], listed: &[String], now: Timestamp) -> Option<String> {
    let time = kept.iter().filter_map(|name| name.strip_prefix(BEFORE)).max()?;
    let is_recent = *time >= *journal::kept_name("", now - RETRY_WITHIN);
    (is_recent && !is_undone(Some(time), kept, listed)).then(|| format!("{BEFORE}{time}"))
}

/// Taking a swap back leaves no trace of it. Without this one, the same undo run again would go on to the
/// restore before.
async fn note_undone(site: &Site, journal: &Journal) -> Result<(), Failure> {
    let Some(time) = journal.kept.strip_prefix(BEFORE) else { return Ok(()) };
    let name = format!("{UNDONE}{time}");
    for machine in members(site)? {
        machine.probe.make_dir(&in_etcd(machine, &name)).await?;
    }
    Ok(())
}

/// `last` is the time of the last swap that stands. Of the `listed` directories, the `kept` hold data.
fn is_undone(last: Option<&str>, kept: &[String], listed: &[String]) -> bool {
    let newest = listed.iter().filter_map(|name| name.strip_prefix(UNDONE)).max();
    newest > last || last.is_some_and(|time| kept.contains(&format!("{UNDONE}{time}")))
}

fn nothing_kept(why: &str) -> Finding {
    Finding::error(Code::NothingToUndo, "there is no restore to undo")
        .evidence(why)
        .remedy("Restore a snapshot instead.")
}

/// The names in the hosts' etcd directories.
struct Directories {
    /// Those into which a swap has moved old data.
    kept: Vec<String>,
    listed: Vec<String>,
}

async fn directories(site: &Site) -> Result<Directories, Failure> {
    let list = async |machine: &Machine| {
        let (mut kept, mut listed) = (Vec::new(), Vec::new());
        for entry in machine.probe.list(&machine.path("etcd")).await? {
            let is_kept = [BEFORE, UNDONE].iter().any(|start| entry.name.starts_with(start));
            if is_kept && machine.probe.exists(&in_etcd(machine, &format!("{}/member", entry.name))).await? {
                kept.push(entry.name.clone());
            }
            listed.push(entry.name);
        }
        Ok((kept, listed))
    };
    let (kept, listed): (Vec<_>, Vec<_>) = on_each(site.holders(), list).await?.into_iter().unzip();
    Ok(Directories { kept: kept.concat(), listed: listed.concat() })
}

/// A running member is asked later. If none runs, their files say how far the restored data got.
async fn highest_now(site: &Site, scratch: &Path) -> Result<i64, Failure> {
    if super::loss::most_advanced(site).await.is_some() {
        return Ok(0);
    }
    let scratch = scratch.join("now");
    std::fs::create_dir(&scratch).map_err(local)?;
    // The bump is far more than a log can add.
    Ok(best_copy(site, "etcd", None, &scratch).await?.map_or(0, |fetched| fetched.provenance().revision))
}

/// Whether a swap was made and the cluster has not been seen to work since. A full etcd needs room first.
async fn has_swap_to_finish(site: &Site) -> Result<bool, Failure> {
    for kept in directories(site).await?.kept {
        if journal::was_cut_off(site, &kept).await? {
            let alarms = keelson_etcd::survey(&site.etcd_connection()).await.alarms;
            return Ok(alarms.iter().all(|alarm| alarm.kind != keelson_etcd::AlarmKind::NoSpace));
        }
    }
    Ok(false)
}

/// What `etcd recover` did about etcd's quorum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Recovered {
    NothingNeeded,
    /// etcd had quorum. What an earlier run had left stopped runs again.
    Resumed,
    Rebuilt,
}

/// Looks more than once, since during an election no member has a leader.
async fn has_quorum(site: &Site) -> Result<bool, Failure> {
    const LOOKS: usize = 3;
    for _ in 1..LOOKS {
        if observe::etcd_when_known(site).await?.seen.members().is_some() {
            return Ok(true);
        }
        observe::await_election(site).await?;
    }
    Ok(observe::etcd_when_known(site).await?.seen.members().is_some())
}

/// Without quorum, makes a new etcd cluster of the file's etcd hosts from the survivor whose log goes furthest.
pub async fn recover_quorum(site: &mut Site, terms: Terms<'_>) -> Result<Recovered, Failure> {
    if site.has_unfinished_restore().await? {
        members(site)?;
    }
    let unfinished = swap::take_back_unfinished(site, terms).await?;
    if has_quorum(site).await? {
        if unfinished.is_none() && !has_swap_to_finish(site).await? {
            return Ok(Recovered::NothingNeeded);
        }
        resume(site, terms.agreement).await?;
        return Ok(Recovered::Resumed);
    }
    members(site)?;
    let next = identity::merge(Some(site.standing()?), None, &site.cluster, &[])?;
    terms.agreement.require(&[Consent::RebuildQuorum])?;
    let (highest, kept) =
        (unfinished.map_or(0, |journal| journal.revision), journal::kept_name(BEFORE, Timestamp::now()));
    let Err(failure) = Box::pin(replace_from_survivor(site, next, highest, &kept, terms)).await else {
        return Ok(Recovered::Rebuilt);
    };
    // Once a swap has begun, it alone knows what may run.
    let is_untouched = matches!(site.has_unfinished_restore().await, Ok(false))
        && directories(site).await.is_ok_and(|found| !found.kept.contains(&kept));
    if is_untouched && let Err(more) = on_each(swap::servers(site), swap::start_again).await {
        return Err([failure.findings, more.findings].concat().into());
    }
    Err(failure)
}

/// etcd stays stopped from the copy to the swap. Started again it might find its quorum, and acknowledge
/// writes that the copy lacks.
async fn replace_from_survivor(
    site: &mut Site,
    next: State,
    highest: i64,
    kept: &str,
    terms: Terms<'_>,
) -> Result<(), Failure> {
    let scratch = private_directory()?;
    on_each(swap::servers(site), async |machine| swap::halt(machine, &[Component::Etcd], 2).await).await?;
    let fetched = best_copy(site, "etcd", Some(WAL), scratch.path()).await?.ok_or_else(|| {
        Finding::error(Code::EtcdNoSurvivor, "no host that answered has usable etcd data")
            .evidence(format!(
                "looked on the cluster's etcd hosts for {}/etcd/member/snap/db",
                site.cluster.data_dir()
            ))
            .remedy("Run `keelson snapshot restore latest --at end`.")
    })?;
    Box::pin(replace(site, Replacement { fetched, next, highest, kept: kept.to_owned() }, terms)).await
}

/// Of the data under `folder` on the hosts that are on record as members, the sound copy that goes furthest.
/// `wal` is the folder of the logs that are replayed.
async fn best_copy(
    site: &Site,
    folder: &str,
    wal: Option<&str>,
    scratch: &Path,
) -> Result<Option<Fetched>, Finding> {
    let mut best: Option<(Salvaged, std::path::PathBuf)> = None;
    let on_record = site.holders().filter(|machine| machine.recorded_roles.contains(&Role::Etcd));
    for (place, machine) in on_record.enumerate() {
        let (member, copy) = (OnHost { machine, folder }, scratch.join(format!("copy-{place}")));
        if !machine.probe.exists(&member.path("member/snap/db")).await? {
            continue;
        }
        std::fs::create_dir(&copy).map_err(local)?;
        let events = site.events.on(machine.name());
        let salvaged = Box::pin(Salvaged::copy(&member, wal, &copy, &events)).await;
        let spare = match salvaged {
            Ok(found) if best.as_ref().is_none_or(|(best, _)| found.is_ahead_of(best)) => {
                best.replace((found, copy)).map(|(_, path)| path)
            }
            Ok(_) => Some(copy),
            Err(finding) if matches!(finding.code, Code::DatabaseDamaged | Code::MemberDataUnusable) => {
                site.events.warn(finding.host(machine.name()));
                Some(copy)
            }
            // A copy that could not be made may have been the best.
            Err(finding) => return Err(finding),
        };
        spare.map_or(Ok(()), std::fs::remove_dir_all).map_err(local)?;
    }
    Ok(best.map(|(salvaged, _)| salvaged.fetched))
}

struct OnHost<'a> {
    machine: &'a Machine,
    folder: &'a str,
}

impl OnHost<'_> {
    fn path(&self, within: &str) -> String {
        self.machine.path(&format!("{}/{within}", self.folder))
    }
}

impl MemberDirectory for OnHost<'_> {
    fn locate(&self, path: &str) -> String {
        format!("{}:{}", self.machine.name(), self.path(path))
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>, Finding> {
        Ok(self.machine.probe.list(&self.path(folder)).await?.into_iter().map(|entry| entry.name).collect())
    }

    async fn read(&self, path: &str, offset: u64, length: u64) -> Result<Vec<u8>, Finding> {
        self.machine.probe.read_range(&self.path(path), offset, length).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_restore_that_stands_and_is_recent_can_be_retried() {
        let names = ["before-20260101T000000.000Z", "before-20260102T030000.000Z"].map(String::from);
        let at = |names: &[String], now: &str| recent_restore(names, names, now.parse().unwrap());
        assert_eq!(at(&names, "2026-01-02T03:59:00Z"), Some(names[1].clone()));
        assert_eq!(at(&names, "2026-01-02T04:01:00Z"), None);
        let undone = [names[1].clone(), names[1].replace(BEFORE, UNDONE)];
        assert_eq!(at(&undone, "2026-01-02T03:59:00Z"), None);
        assert_eq!(at(&[], "2026-01-02T03:59:00Z"), None);
    }

    #[test]
    fn an_undo_that_is_run_again_goes_no_further_back() {
        let (before, undone) = (["before-2".to_owned()], ["undone-2".to_owned()]);
        assert!(!is_undone(None, &[], &[]));
        assert!(!is_undone(Some("2"), &before, &before));
        assert!(is_undone(Some("2"), &undone, &undone));
        // An undo that was cut off before it moved any data.
        assert!(!is_undone(Some("2"), &before, &undone));
        // A later restore was cut off, and undone.
        assert!(is_undone(Some("1"), &[], &undone));
        assert!(is_undone(None, &[], &undone));
        assert!(!is_undone(Some("3"), &[], &undone));
    }
}
