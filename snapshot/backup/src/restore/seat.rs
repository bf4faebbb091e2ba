//! Gives a database its members.
//!
//! `etcdutl snapshot restore` knows each version's log and membership formats, but copies and hashes the
//! whole database. So it is given a stand-in without the keys, and what it writes there is carried over.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use keelson_core::Finding;
use keelson_format::bolt::{self, Database};
use keelson_format::scratch_failed;

use super::pages::{Buckets, Entries, Pages};
use super::prepare::{create, entries};
use super::{Prepared, program};
use crate::blocking;

/// The buckets that say who the members are, and where their log stands.
const MEMBERSHIP: [&str; 4] = ["cluster", "members", "members_removed", "meta"];
const DATABASE: &str = "member/snap/db";

/// etcdutl's flags of the same names.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Membership {
    pub name: String,
    pub initial_advertise_peer_urls: String,
    pub initial_cluster: String,
    pub initial_cluster_token: String,
}

/// A member's data directory, as files on this machine. The members of one restore share the database.
#[derive(Debug, Clone)]
pub struct MemberFiles {
    /// Each file's path within the data directory, and where it is.
    pub files: Vec<(String, PathBuf)>,
}

impl Prepared {
    /// All of `members` must name the same cluster. Their files lie beside the database.
    pub async fn seat(&self, members: &[Membership]) -> Result<Vec<MemberFiles>, Finding> {
        let (database, stand_in) = (self.path.clone(), self.path.with_file_name("stand-in.db"));
        carry_over(&database, &stand_in).await?;
        let mut seated = Vec::new();
        for (place, member) in members.iter().enumerate() {
            let folder = self.folder(place);
            etcdutl(&stand_in, member, &folder).await?;
            if place == 0 {
                carry_over(&folder.join(DATABASE), &database).await?;
            }
            let mut files = logs(&folder).map_err(|error| scratch_failed(&error))?;
            files.push((DATABASE.to_owned(), database.clone()));
            seated.push(MemberFiles { files });
        }
        Ok(seated)
    }

    /// Makes a whole data directory beside the database, which moves into it. The database is not synced.
    pub(super) async fn into_data_dir(self, member: &Membership) -> Result<PathBuf, Finding> {
        self.seat(std::slice::from_ref(member)).await?;
        let folder = self.folder(0);
        fs::rename(&self.path, folder.join(DATABASE)).map_err(|error| scratch_failed(&error))?;
        Ok(folder)
    }

    fn folder(&self, place: usize) -> PathBuf {
        self.path.with_file_name(format!("member-{place}"))
    }
}

async fn etcdutl(snapshot: &Path, member: &Membership, data_dir: &Path) -> Result<(), Finding> {
    let mut command = program::etcdutl()?;
    command.args(["snapshot", "restore", "--skip-hash-check", "--data-dir"]).arg(data_dir);
    command.arg(format!("--name={}", member.name));
    command.arg(format!("--initial-advertise-peer-urls={}", member.initial_advertise_peer_urls));
    command.arg(format!("--initial-cluster={}", member.initial_cluster));
    command.arg(format!("--initial-cluster-token={}", member.initial_cluster_token));
    match command.arg(snapshot).output().await {
        Ok(output) if output.status.success() => Ok(()),
        Ok(output) => Err(program::failed("etcdutl", &String::from_utf8_lossy(&output.stderr))),
        Err(error) => Err(program::failed("etcdutl", &error.to_string())),
    }
}

/// Copies the membership from one database into another, which is made if it does not exist.
async fn carry_over(from: &Path, to: &Path) -> Result<(), Finding> {
    let (from, to) = (from.to_owned(), to.to_owned());
    let copy = move || -> Result<(), bolt::Error> {
        let from = Database::open(File::open(from)?)?;
        let existing = to.exists().then(|| File::open(&to)).transpose()?.map(Database::open).transpose()?;
        let file = if existing.is_some() { File::options().write(true).open(&to)? } else { create(&to)? };
        let (mut pages, mut buckets) = match &existing {
            Some(to) => (Pages::after(&file, to.page_size(), to.size()), to.buckets()?.into_iter().collect()),
            None => (Pages::after(&file, from.page_size(), 0), Buckets::new()),
        };
        if existing.is_none() {
            buckets.insert(b"key".to_vec(), pages.bucket(&Entries::new())?);
        }
        for name in MEMBERSHIP {
            buckets.insert(name.into(), pages.bucket(&entries(&from, name)?)?);
        }
        Ok(pages.commit(&buckets)?)
    };
    blocking(move || Ok(copy()?)).await
}

fn logs(data_dir: &Path) -> std::io::Result<Vec<(String, PathBuf)>> {
    let mut files = Vec::new();
    for (folder, ending) in [("member/snap", ".snap"), ("member/wal", ".wal")] {
        for entry in fs::read_dir(data_dir.join(folder))? {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_str().filter(|name| name.ends_with(ending)) {
                files.push((format!("{folder}/{name}"), entry.path()));
            }
        }
    }
    Ok(files)
}
