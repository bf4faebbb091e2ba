//! The data of a member that has stopped: its database, and the writes that only its log has yet.
//!
//! etcd itself applies those, to a copy. It is given a new log with the clients' requests alone, so it learns of none
//! of its old peers. Its only peer does not exist, so it never leads, and no lease expires meanwhile.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keelson_core::{Code, Events, Finding};
use keelson_format::bolt::{self, Database};
use keelson_format::scratch_failed;
use tokio::io::AsyncWriteExt;

use super::pages::{Buckets, Pages};
use super::prepare::entries;
use super::scratch::{Etcd, Server};
use super::wal::{self, Log, Position};
use super::{Fetched, Prepared};
use crate::blocking;

/// Where a member keeps its log, unless it runs with `--wal-dir`.
pub const WAL: &str = "member/wal";
const SNAP: &str = "member/snap";
const DATABASE: &str = "member/snap/db";
const PIECE: u64 = 2 << 20;
/// The last request raises an alarm for a member of this ID. Once the database has it, it has all the others.
const MARKER_ID: u64 = 1;
/// That alarm's key.
const MARKER: &str = "\x08\x01\x10\x01";

/// A member's data directory, on any host. Paths are relative to it.
pub trait MemberDirectory {
    fn locate(&self, path: &str) -> String;
    /// Empty if there is no such folder.
    fn list(&self, folder: &str) -> impl Future<Output = Result<Vec<String>, Finding>>;
    /// Shorter than `length` only at the end of the file.
    fn read(&self, path: &str, offset: u64, length: u64) -> impl Future<Output = Result<Vec<u8>, Finding>>;
}

#[derive(Debug)]
pub struct Salvaged {
    pub fetched: Fetched,
    log: Option<LogEnd>,
}

#[derive(Debug, Clone, Copy)]
struct LogEnd {
    cluster_id: u64,
    position: Position,
}

impl Salvaged {
    /// `wal` is the folder of its log, or `None` for the database alone. `scratch` is an empty private directory
    /// that outlives the result.
    pub async fn copy(
        member: &impl MemberDirectory,
        wal: Option<&str>,
        scratch: &Path,
        events: &Events,
    ) -> Result<Self, Finding> {
        let (copy, location) = (scratch.join("snapshot.db"), member.locate(DATABASE));
        events.status(format!("copying {location}"));
        let mut fetched = download(member, DATABASE, &copy).await?;
        let Some(wal) = wal else { return Ok(Self { fetched, log: None }) };
        let applied = applied_index(&fetched.snapshot.database)?;
        let log = read_log(member, wal, applied).await?;

        // It had been sent a newer database by its leader, and stopped before it had put that in place.
        let sent = format!("{:016x}.snap.db", log.snapshot.index);
        if log.snapshot.index > applied && member.list(SNAP).await?.contains(&sent) {
            fetched = download(member, &format!("{SNAP}/{sent}"), &copy).await?;
        }
        let end = LogEnd { cluster_id: log.cluster_id, position: log.end() };
        let requests = log.requests_after(applied_index(&fetched.snapshot.database)?);
        let requests = requests.map_err(|why| unusable_log(&member.locate(wal), why))?;
        if !requests.is_empty() {
            events.status(format!("replaying {} requests from {}", requests.len(), member.locate(wal)));
            Box::pin(apply(fetched, requests, &scratch.join("replay"), events)).await?;
            fetched = Fetched::from_member(&copy, &location).await?;
        }
        Ok(Self { fetched, log: Some(end) })
    }

    /// Raft's rule, within one cluster: a deposed leader's log may be longer, and lack acknowledged writes.
    pub fn is_ahead_of(&self, other: &Self) -> bool {
        match self.log.zip(other.log) {
            Some((ours, theirs)) if ours.cluster_id == theirs.cluster_id => ours.position > theirs.position,
            _ => self.fetched.revision() > other.fetched.revision(),
        }
    }
}

async fn download(member: &impl MemberDirectory, path: &str, to: &Path) -> Result<Fetched, Finding> {
    let local = |error: io::Error| scratch_failed(&error);
    let (mut file, mut offset) = (tokio::fs::File::create(to).await.map_err(local)?, 0);
    loop {
        let piece = member.read(path, offset, PIECE).await?;
        if piece.is_empty() {
            file.flush().await.map_err(local)?;
            return Fetched::from_member(to, &member.locate(path)).await;
        }
        file.write_all(&piece).await.map_err(local)?;
        offset += piece.len() as u64;
    }
}

fn applied_index(database: &Database) -> Result<u64, bolt::Error> {
    match database.get("meta", "consistent_index")?.map(<[u8; 8]>::try_from) {
        None => Ok(0),
        Some(Ok(index)) => Ok(u64::from_be_bytes(index)),
        Some(Err(_)) => bolt::damaged("its consistent index is malformed"),
    }
}

async fn read_log(member: &impl MemberDirectory, folder: &str, applied: u64) -> Result<Log, Finding> {
    let (names, mut log) = (wal::files_from(member.list(folder).await?, applied), Log::after(applied));
    if names.is_empty() {
        return Err(unusable_log(&member.locate(folder), "it holds no file of a log".to_owned()));
    }
    for name in &names {
        let (path, mut bytes) = (format!("{folder}/{name}"), Vec::new());
        // Most of the last file is only reserved.
        while !wal::has_end(&bytes) {
            let piece = member.read(&path, bytes.len() as u64, PIECE).await?;
            if piece.is_empty() {
                break;
            }
            bytes.extend(piece);
        }
        log.read(&bytes, names.last() == Some(name))
            .map_err(|why| unusable_log(&member.locate(&path), why))?;
    }
    Ok(log)
}

fn unusable_log(location: &str, why: String) -> Finding {
    Finding::error(Code::MemberDataUnusable, format!("cannot read the member's last writes from {location}"))
        .evidence(why)
        .remedy(
            "Use another member, or restore `latest --at end`. With --from-data-dir, --wal-dir names a log that lies \
             elsewhere, and --without-wal gives those writes up.",
        )
}

/// Leaves the database in its place, with the requests applied.
async fn apply(
    fetched: Fetched,
    mut requests: Vec<Vec<u8>>,
    work: &Path,
    events: &Events,
) -> Result<(), Finding> {
    let local = |error: io::Error| scratch_failed(&error);
    let work = std::path::absolute(work).map_err(local)?;
    let size =
        fetched.snapshot.database.size() + requests.iter().map(|request| request.len() as u64).sum::<u64>();
    // Alarms and users stay as they are, since they decide which requests etcd refused.
    let unedited = Prepared {
        provenance: fetched.provenance(),
        revision: fetched.revision(),
        size,
        path: work.join("snapshot.db"),
    };
    fs::create_dir(&work).and_then(|()| fs::rename(&fetched.path, &unedited.path)).map_err(local)?;
    let data_dir = unedited.into_data_dir(&Etcd::membership_without_quorum()).await?;
    requests.push(wal::alarm_request(MARKER_ID));
    let (wal, database) = (data_dir.join(WAL), data_dir.join(DATABASE));
    blocking(move || append(&wal, &requests).map_err(local)).await?;

    let server = Server::start("etcd", Etcd::command(&data_dir, size)?, &work)?;
    let is_done = || std::future::ready(progress(&database));
    let outcome = server.until(is_done, Duration::from_secs(size >> 20), events).await;
    server.stop().await?;
    outcome?;
    take_marker_out(&database)?;
    fs::rename(&database, &fetched.path).and_then(|()| fs::remove_dir_all(&work)).map_err(local)
}

/// To the log that etcdutl has made.
fn append(folder: &Path, requests: &[Vec<u8>]) -> io::Result<()> {
    let path = folder.join(format!("{0:016x}-{0:016x}.wal", 0));
    let (file, mut start) = (File::options().read(true).write(true).open(path)?, Vec::new());
    (&file).take(PIECE).read_to_end(&mut start)?;
    let mut log = Log::after(0);
    log.read(&start, false).map_err(io::Error::other)?;
    file.write_all_at(&log.continuation(requests), log.length as u64)
}

/// etcd writes to the file meanwhile, so a look may fail, and the next succeed.
fn progress(database: &Path) -> Result<(), String> {
    let look = || -> Result<(bool, u64), bolt::Error> {
        let database = Database::open(File::open(database)?)?;
        Ok((database.get("alarm", MARKER)?.is_some(), applied_index(&database)?))
    };
    match look().map_err(|error| error.to_string())? {
        (true, _) => Ok(()),
        (false, index) => Err(format!("it has applied entry {index}")),
    }
}

fn take_marker_out(path: &Path) -> Result<(), bolt::Error> {
    let database = Database::open(File::options().read(true).write(true).open(path)?)?;
    let mut alarms = entries(&database, "alarm")?;
    if alarms.remove(MARKER.as_bytes()).is_none() {
        return Err(io::Error::other("etcd stopped before it had stored the last request").into());
    }
    let mut buckets: Buckets = database.buckets()?.into_iter().collect();
    let mut pages = Pages::after(database.file(), database.page_size(), database.size());
    buckets.insert(b"alarm".to_vec(), pages.bucket(&alarms)?);
    Ok(pages.commit(&buckets)?)
}

/// On this machine. While it lives, no etcd can start on the directory.
pub(super) struct LocalDirectory {
    root: PathBuf,
    _lock: File,
}

impl LocalDirectory {
    pub fn open(root: &Path) -> Result<Self, Finding> {
        let path = root.join(DATABASE);
        let lock = File::open(&path).map_err(|error| unreadable(&path, error.to_string()))?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock_shared() {
            return Err(unreadable(root, "etcd is running on it".to_owned()));
        }
        Ok(Self { root: root.to_owned(), _lock: lock })
    }
}

impl MemberDirectory for LocalDirectory {
    fn locate(&self, path: &str) -> String {
        self.root.join(path).display().to_string()
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>, Finding> {
        let folder = self.root.join(folder);
        let name =
            |entry: io::Result<fs::DirEntry>| entry.map(|it| it.file_name().to_string_lossy().into_owned());
        let names: io::Result<Vec<String>> =
            fs::read_dir(&folder).and_then(|found| found.map(name).collect());
        match names {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            other => other.map_err(|error| unreadable(&folder, error.to_string())),
        }
    }

    async fn read(&self, path: &str, offset: u64, length: u64) -> Result<Vec<u8>, Finding> {
        let path = self.root.join(path);
        blocking(move || {
            read_range(&path, offset, length).map_err(|error| unreadable(&path, error.to_string()))
        })
        .await
    }
}

fn read_range(path: &Path, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    let (mut file, mut piece) = (File::open(path)?, Vec::new());
    file.seek(SeekFrom::Start(offset))?;
    file.take(length).read_to_end(&mut piece)?;
    Ok(piece)
}

fn unreadable(path: &Path, why: String) -> Finding {
    Finding::error(Code::MemberDataUnusable, format!("cannot take the data in {}", path.display()))
        .evidence(why)
        .remedy("Give a member's data directory, and stop that member first.")
}
