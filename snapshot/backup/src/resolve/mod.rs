//! What a SNAPSHOT argument means.

mod form;
mod holdings;

use std::path::Path;
use std::sync::Arc;

use futures::future::join_all;
use keelson_core::{Events, Finding};
use keelson_format::catalog::Listing;
use keelson_format::resolve::not_found;
use keelson_format::{Record, naming};

pub use self::form::SnapshotForm;
pub(crate) use self::holdings::Holdings;
use crate::catalog;
use crate::store::{Address, Directory, S3, S3Settings, Store};

pub(crate) const LATEST: &str = "latest";

/// One copy of a snapshot.
#[derive(Clone)]
pub struct Located {
    pub store: Arc<dyn Store>,
    pub object: String,
    /// What the archive must turn out to be. A path, a URL and other tools' files have none.
    pub record: Option<Record>,
    /// keelson chose it for `latest`, so it is refused if it carries the alarm CORRUPT.
    pub is_latest: bool,
}

impl Located {
    pub fn of(store: &Arc<dyn Store>, record: &Record) -> Self {
        Self {
            store: store.clone(),
            object: record.archive(),
            record: Some(record.clone()),
            is_latest: false,
        }
    }

    pub fn file(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let object = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let store = Arc::new(Directory::new(path.parent().unwrap_or(&path)));
        Self { store, object, record: None, is_latest: false }
    }

    pub fn location(&self) -> String {
        self.store.locate(&self.object)
    }
}

impl std::fmt::Debug for Located {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.location())
    }
}

/// Every copy of the snapshot, in the order of `stores`, and never none.
///
/// `cluster_id` says whose `latest` is meant, which needs every store to answer. For a name, a store that cannot
/// be listed draws a warning if another has a copy.
pub async fn resolve(
    argument: &str,
    stores: &[Arc<dyn Store>],
    cluster_id: Option<&str>,
    s3: &S3Settings,
    events: &Events,
) -> Result<Vec<Located>, Finding> {
    match interpret(argument, stores, s3).await? {
        Meaning::Object(located) => Ok(vec![*located]),
        Meaning::Name { name, stores } if name == LATEST => latest(&stores, cluster_id, events).await,
        Meaning::Name { name, stores } => look_up(&name, &stores, events).await,
    }
}

pub(crate) enum Meaning {
    /// A path or URL of an object that is there.
    Object(Box<Located>),
    /// A snapshot's name or `latest`, and where to look for it.
    Name { name: String, stores: Vec<Arc<dyn Store>> },
}

pub(crate) async fn interpret(
    argument: &str,
    stores: &[Arc<dyn Store>],
    s3: &S3Settings,
) -> Result<Meaning, Finding> {
    if !SnapshotForm::of(argument, !stores.is_empty()).is_direct() {
        return Ok(Meaning::Name { name: argument.to_owned(), stores: stores.to_vec() });
    }
    let located = match Address::parse(argument)? {
        Address::Directory(path) if path.is_dir() => {
            return Err(not_found(
                argument,
                "it is a directory; for the newest in it, give `latest --from DIR`",
            ));
        }
        Address::Directory(path) => Located::file(&path),
        Address::S3 { bucket, prefix } => {
            let (folder, object) = prefix.rsplit_once('/').unwrap_or(("", &prefix));
            if object.is_empty() {
                return Err(not_found(
                    argument,
                    "it is a bucket; for the newest in it, give `latest --from URL`",
                ));
            }
            Located {
                store: Arc::new(S3::new(&bucket, folder, s3)?),
                object: object.to_owned(),
                record: None,
                is_latest: false,
            }
        }
    };
    // `/backups/latest`, `s3://bucket/NAME` and `NAME.json` are names in that store.
    if naming::of_record(&located.object).is_none() && located.store.get(&located.object).await?.is_some() {
        return Ok(Meaning::Object(Box::new(located)));
    }
    Ok(Meaning::Name { name: located.object, stores: vec![located.store] })
}

async fn latest(
    stores: &[Arc<dyn Store>],
    cluster_id: Option<&str>,
    events: &Events,
) -> Result<Vec<Located>, Finding> {
    let holdings = Holdings::read(stores).await;
    let choice = holdings.choice_for_latest(cluster_id, events)?;
    let name = &choice.latest()?.summary.name;
    holdings.require_all(name)?;
    Ok(holdings.copies(name, true))
}

pub(crate) async fn look_up(
    name: &str,
    stores: &[Arc<dyn Store>],
    events: &Events,
) -> Result<Vec<Located>, Finding> {
    let name = naming::of_record(name).unwrap_or(name);
    let (mut copies, mut failures) = (Vec::new(), Vec::new());
    let answers = join_all(stores.iter().map(|store| catalog::list(store.as_ref()))).await;
    for (store, answer) in stores.iter().zip(answers) {
        match answer {
            Ok(listing) => copies.extend(copy_in(store, &listing, name)),
            Err(finding) => failures.push(finding),
        }
    }
    if copies.is_empty() {
        let places = stores.iter().map(|store| store.location()).collect();
        return Err(failures.into_iter().next().unwrap_or(not_in(&format!("the snapshot {name}"), places)));
    }
    failures.into_iter().for_each(|finding| events.warn(finding));
    Ok(copies)
}

fn not_in(what: &str, places: Vec<String>) -> Finding {
    match places.is_empty() {
        true => not_found(what, "there is no such file, and no store was given with --from"),
        false => not_found(what, format!("looked in {}", places.join(", "))),
    }
}

fn copy_in(store: &Arc<dyn Store>, listing: &Listing, name: &str) -> Option<Located> {
    let is_it = |record: &&Record| record.summary.name == name || record.archive() == name;
    if let Some(record) = listing.records.iter().find(is_it) {
        return Some(Located::of(store, record));
    }
    // RKE's users type a snapshot's name with and without its ending.
    let names =
        [name.to_owned(), naming::archive(name, false), naming::archive(name, true), format!("{name}.zip")];
    let object = names.into_iter().find(|name| listing.unlisted.iter().any(|object| object.name == *name))?;
    Some(Located { store: store.clone(), object, record: None, is_latest: false })
}
