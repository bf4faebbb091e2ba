//! One member's data directory, for any etcd.
//!
//! The work is done inside the directory, which may be a mount point. `member` appears by one rename.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keelson_core::{Code, Events, Failure, Finding, units};
use keelson_format::{BUMP, CorruptAlarm};
use serde::Serialize;

use super::salvage::{LocalDirectory, Salvaged};
use super::{Fetched, Membership, Provenance, Shape, Source, fetch, require_etcdutl};
use crate::blocking;

const WORK: &str = ".keelson-restore";
const DEFAULT_QUOTA: u64 = 2 << 30;

#[derive(Debug, Clone)]
pub struct DataDir {
    pub path: PathBuf,
    pub membership: Membership,
    /// See [`Shape::bump`]. Every member needs the same. `None` leaves it to keelson.
    pub bump: Option<i64>,
    /// The `--quota-backend-bytes` that etcd will run with, if it is known.
    pub quota: Option<u64>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Restored {
    #[serde(flatten)]
    pub provenance: Provenance,
    /// The revision at which etcd will start.
    pub new_revision: i64,
    pub data_dir: PathBuf,
    /// Other members have to be restored to the same point.
    #[serde(skip)]
    pub has_peers: bool,
}

impl DataDir {
    /// Never overwrites data. If it fails, the directory is as it was.
    pub async fn restore(
        &self,
        source: &Source,
        consent: impl Fn(&CorruptAlarm) -> Result<(), Failure>,
        events: &Events,
    ) -> Result<Restored, Failure> {
        let claim = self.claim()?;
        let work = claim.path.join(WORK);
        let fetched = tokio::select! {
            fetched = Box::pin(fetch(source, &work, events)) => fetched.map_err(|finding| self.blame(finding))?,
            error = write_behind(work.join("snapshot.db")), if source.point.is_none() => {
                return Err(unwritable(&self.path, &error).into());
            }
        };
        require_etcdutl()?;
        let bump = self.bump_for(source, &fetched, events).await?;
        fetched.snapshot.corrupt_alarm().iter().try_for_each(consent)?;
        Ok(self.fill(fetched, bump, events).await.map_err(|finding| self.blame(finding))?)
    }

    /// The bump that a restore of `fetched` would take, or its refusal.
    pub async fn bump_for(
        &self,
        source: &Source,
        fetched: &Fetched,
        events: &Events,
    ) -> Result<i64, Finding> {
        if self.bump == Some(0) {
            return Ok(0);
        }
        let known = source.known(&fetched.snapshot).await?;
        let bump = known.bump(fetched.revision(), self.bump, self.membership.is_alone())?;
        known.failures.into_iter().for_each(|finding| events.warn(finding));
        Ok(bump)
    }

    /// The same from the data directory of a member that is stopped, which is only read. `wal` is the folder of its
    /// log, absolute or within `old`; with `None`, the writes that only the log has are given up.
    pub async fn salvage(
        &self,
        old: &Path,
        wal: Option<&str>,
        consent: impl Fn(&CorruptAlarm) -> Result<(), Failure>,
        events: &Events,
    ) -> Result<Restored, Failure> {
        let (claim, member) = (self.claim()?, LocalDirectory::open(old)?);
        let salvaged = Salvaged::copy(&member, wal, &claim.path.join(WORK), events).await;
        let fetched = salvaged.map_err(|finding| self.blame(finding))?.fetched;
        fetched.snapshot.corrupt_alarm().iter().try_for_each(consent)?;
        Ok(self
            .fill(fetched, self.bump.unwrap_or(BUMP), events)
            .await
            .map_err(|finding| self.blame(finding))?)
    }

    /// The working copies lie in the directory itself, so `TMPDIR` is no remedy.
    fn blame(&self, finding: Finding) -> Finding {
        match finding.code {
            Code::ScratchFailed => cannot_write(&self.path).evidence(finding.evidence),
            _ => finding,
        }
    }

    fn claim(&self) -> Result<Claim, Failure> {
        self.membership.check().map_err(Failure::bad_input)?;
        Claim::of(&self.path)
    }

    async fn fill(&self, fetched: Fetched, bump: i64, events: &Events) -> Result<Restored, Finding> {
        let (mut membership, has_peers) = (self.membership.clone(), !self.membership.is_alone());
        if has_peers {
            // The token makes the cluster's ID, and etcd talks to no member that has another.
            membership.initial_cluster_token += &format!("-{}-{bump}", fetched.fingerprint()?);
        }
        let shrink = self.quota.is_some_and(|quota| fetched.snapshot.database.size() >= quota);
        let prepared = fetched.prepare(Shape { bump, shrink, ..Shape::default() }, events).await?;
        match over_quota(prepared.size, self.quota) {
            Some(refusal) if refusal.is_error() => return Err(refusal),
            Some(warning) => events.warn(warning),
            None => {}
        }
        let (provenance, new_revision) = (prepared.provenance.clone(), prepared.revision);
        let (made, path) = (prepared.into_data_dir(&membership).await?, self.path.clone());
        blocking(move || publish(&made, &path).map_err(|error| unwritable(&path, &error))).await?;
        Ok(Restored { provenance, new_revision, data_dir: self.path.clone(), has_peers })
    }

    /// Whether [`DataDir::restore`] would take the directory. It changes nothing.
    pub fn check(&self) -> Result<(), Failure> {
        self.membership.check().map_err(Failure::bad_input)?;
        if self.path.exists() { refuse_data(&self.path) } else { Ok(()) }
    }
}

impl Membership {
    fn is_alone(&self) -> bool {
        let peers = self.initial_cluster.split(',').filter_map(|peer| peer.split_once('='));
        peers.map(|(name, _)| name).collect::<BTreeSet<_>>().len() == 1
    }

    /// etcdutl checks the rest, but only after the snapshot has been read.
    fn check(&self) -> Result<(), Finding> {
        if self
            .initial_cluster
            .split(',')
            .any(|peer| peer.split_once('=').is_some_and(|(name, _)| name == self.name))
        {
            return Ok(());
        }
        Err(Finding::error(
            Code::MembershipInvalid,
            format!("--initial-cluster has no member named {}", self.name),
        )
        .evidence(&self.initial_cluster)
        .remedy("Give it as NAME=PEER_URL,… with this member's --name among them."))
    }
}

/// Lets the disk work while the snapshot is still being unpacked, so that the last sync has little to do.
/// It ends only if a write fails, which the kernel reports once.
async fn write_behind(path: PathBuf) -> io::Error {
    loop {
        tokio::time::sleep(Duration::from_millis(20)).await;
        if let Ok(file) = tokio::fs::File::open(&path).await
            && let Err(error) = file.sync_data().await
        {
            return error;
        }
    }
}

fn publish(made: &Path, data_dir: &Path) -> io::Result<()> {
    for part in ["member/snap/db", "member/snap", "member"] {
        File::open(made.join(part))?.sync_all()?;
    }
    fs::rename(made.join("member"), data_dir.join("member"))?;
    std::path::absolute(data_dir)?.ancestors().take(2).try_for_each(|folder| File::open(folder)?.sync_all())
}

/// The right to fill a directory. Dropping it clears the work away.
struct Claim {
    path: PathBuf,
    created: bool,
    _lock: File,
}

impl Claim {
    fn of(path: &Path) -> Result<Self, Failure> {
        let failed = |error: io::Error| unwritable(path, &error);
        let created = !path.exists();
        let mut private = DirBuilder::new();
        private.recursive(true).mode(0o700).create(path).map_err(failed)?;
        let lock = File::open(path).map_err(failed)?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(holds_data(path, "another restore is writing to it"));
        }
        refuse_data(path)?;
        // What a killed restore left.
        let _ = fs::remove_dir_all(path.join(WORK));
        private.create(path.join(WORK)).map_err(failed)?;
        Ok(Self { path: path.to_owned(), created, _lock: lock })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.path.join(WORK));
        if self.created {
            let _ = fs::remove_dir(&self.path);
        }
    }
}

fn refuse_data(path: &Path) -> Result<(), Failure> {
    let names: io::Result<Vec<_>> =
        fs::read_dir(path).and_then(|entries| entries.map(|entry| entry.map(|it| it.file_name())).collect());
    let names = names.map_err(|error| unwritable(path, &error))?;
    match names.iter().find(|name| *name != WORK && *name != "lost+found") {
        Some(name) => Err(holds_data(path, &format!("it holds {}", name.display()))),
        None => Ok(()),
    }
}

fn holds_data(path: &Path, why: &str) -> Failure {
    Failure::bad_input(
        Finding::error(
            Code::DataDirNotEmpty,
            format!("{} is not empty, and is never overwritten", path.display()),
        )
        .evidence(why)
        .remedy("Restore into a new directory. Then stop etcd, move the old one aside and the new one in."),
    )
}

fn unwritable(path: &Path, error: &io::Error) -> Finding {
    cannot_write(path).caused_by(error)
}

fn cannot_write(path: &Path) -> Finding {
    Finding::error(Code::DataDirUnwritable, format!("cannot write to {}", path.display()))
        .remedy("Give a directory that this user can write to, on a disk with room for twice the database and 256 MiB.")
}

/// Only a quota that is known can refuse: an etcd that held this much has most likely been given a larger one.
fn over_quota(size: u64, quota: Option<u64>) -> Option<Finding> {
    let limit = quota.unwrap_or(DEFAULT_QUOTA);
    let finding = match quota {
        Some(_) => Finding::error(
            Code::RestoreOverQuota,
            "the data does not fit in etcd's quota, so nothing was changed",
        ),
        None => Finding::warning(
            Code::RestoreOverQuota,
            "with its default quota, etcd would refuse writes to this data",
        ),
    };
    (size >= limit).then(|| {
        finding
            .evidence(format!("it has {}, and the quota is {}", units::bytes(size), units::bytes(limit)))
            .remedy(format!("Start etcd with --quota-backend-bytes={}, or more.", size.saturating_mul(2)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_quota_warns_and_a_known_one_refuses() {
        let is_error =
            |size: u64, quota: Option<u64>| over_quota(size, quota).map(|finding| finding.is_error());
        assert_eq!([is_error(1 << 30, None), is_error(3 << 30, Some(8 << 30))], [None, None]);
        assert_eq!([is_error(3 << 30, None), is_error(3 << 30, Some(2 << 30))], [Some(false), Some(true)]);
    }
}
