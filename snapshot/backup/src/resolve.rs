//! What a SNAPSHOT argument means.

use std::path::Path;
use std::sync::Arc;

use futures::future::join_all;
use keelson_core::{Events, Finding};

use crate::catalog::{self, Listing};
use crate::store::{Address, Directory, S3, S3Settings, Store};
use crate::{Record, Summary, misdated, naming};

/// One copy of a snapshot.
#[derive(Clone)]
pub struct Located {
    pub store: Arc<dyn Store>,
    pub object: String,
    /// What the archive must turn out to be. A path, a URL and other tools' files have none.
    pub record: Option<Record>,
}

impl Located {
    pub fn of(store: &Arc<dyn Store>, record: &Record) -> Self {
        Self { store: store.clone(), object: record.archive(), record: Some(record.clone()) }
    }

    pub fn file(path: &Path) -> Self {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
        let object = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        Self { store: Arc::new(Directory::new(path.parent().unwrap_or(&path))), object, record: None }
    }

    /// Whether `argument` needs no store to be looked up in.
    pub fn is_direct(argument: &str) -> bool {
        argument.contains('/') || (argument != "latest" && Path::new(argument).is_file())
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

pub(crate) fn not_found(what: &str, why: impl Into<String>) -> Finding {
    Finding::error("snapshot-not-found", format!("cannot find {what}")).evidence(why).remedy(
        "`keelson snapshot list` shows what there is. Give a name from it, `latest`, a path or an s3:// URL.",
    )
}

/// Every copy of the snapshot, in the order of `stores`, and never none.
///
/// `cluster_id` says whose `latest` is meant. A store that cannot be listed draws a warning if another has a copy.
pub async fn resolve(
    argument: &str,
    stores: &[Arc<dyn Store>],
    cluster_id: Option<&str>,
    s3: &S3Settings,
    events: &Events,
) -> Result<Vec<Located>, Finding> {
    let is_direct = if stores.is_empty() { Located::is_direct(argument) } else { argument.contains('/') };
    if !is_direct {
        return look_up(argument, stores, cluster_id, events).await;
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
            }
        }
    };
    // `/backups/latest`, `s3://bucket/NAME` and `NAME.json` are names in that store.
    if naming::of_record(&located.object).is_none() && located.store.get(&located.object).await?.is_some() {
        return Ok(vec![located]);
    }
    look_up(&located.object, &[located.store], cluster_id, events).await
}

async fn look_up(
    name: &str,
    stores: &[Arc<dyn Store>],
    cluster_id: Option<&str>,
    events: &Events,
) -> Result<Vec<Located>, Finding> {
    let (mut listings, mut failures) = (Vec::new(), Vec::new());
    let answers = join_all(stores.iter().map(|store| catalog::list(store.as_ref()))).await;
    for (store, answer) in stores.iter().zip(answers) {
        match answer {
            Ok(listing) => listings.push((store, listing)),
            Err(finding) => failures.push(finding),
        }
    }
    let name = match name {
        "latest" => {
            listings
                .iter()
                .flat_map(|(_, listing)| &listing.warnings)
                .for_each(|bad| events.warn(bad.clone()));
            latest(listings.iter().flat_map(|(_, listing)| &listing.records), cluster_id)?
        }
        _ => Some(naming::of_record(name).unwrap_or(name).to_owned()),
    };
    let copies: Vec<_> =
        listings.iter().filter_map(|(store, listing)| copy_in(store, listing, name.as_deref()?)).collect();
    if copies.is_empty() {
        let places: Vec<_> = stores.iter().map(|store| store.location()).collect();
        let what = name.map_or("any snapshot".to_owned(), |name| format!("the snapshot {name}"));
        let missing = match places.is_empty() {
            true => not_found(&what, "there is no such file, and no store was given with --from"),
            false => not_found(&what, format!("looked in {}", places.join(", "))),
        };
        return Err(failures.into_iter().next().unwrap_or(missing));
    }
    failures.into_iter().for_each(|finding| events.warn(finding));
    Ok(copies)
}

fn latest<'a>(
    records: impl Iterator<Item = &'a Record>,
    cluster_id: Option<&str>,
) -> Result<Option<String>, Finding> {
    let summaries: Vec<_> = records.map(|record| &record.summary).collect();
    let cluster_id = catalog::whose(summaries.iter().copied(), cluster_id)?;
    let own = summaries.into_iter().filter(|summary| Some(&summary.cluster_id) == cluster_id.as_ref());
    let place = |summary: &Summary| (summary.created, summary.revision);
    let is_misdated = misdated::among(own.clone().map(place), jiff::Timestamp::now());
    let believed = own.filter(|summary| !is_misdated(place(summary)));
    Ok(believed.max_by_key(|summary| place(summary)).map(|summary| summary.name.clone()))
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
    Some(Located { store: store.clone(), object, record: None })
}
