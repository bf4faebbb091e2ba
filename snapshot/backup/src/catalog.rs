//! What a store holds.

use std::collections::{BTreeMap, BTreeSet};

use futures::{FutureExt, StreamExt, stream};
use keelson_core::Finding;

use crate::open::HEAD;
use crate::store::{Object, Store};
use crate::{Form, Record, Summary, naming};

const READS_AT_ONCE: usize = 16;
const LARGEST_RECORD: usize = 64 << 10;

#[derive(Debug, Clone, Default)]
pub struct Listing {
    /// The snapshots of every cluster, oldest first. Each was verified when made, and its archive is there.
    pub records: Vec<Record>,
    /// Everything else but records.
    pub unlisted: Vec<Object>,
    /// Records that cannot be read, or whose archive is missing or of another size.
    pub warnings: Vec<Finding>,
}

pub async fn list(store: &dyn Store) -> Result<Listing, Finding> {
    let mut objects: BTreeMap<_, _> =
        store.list("").await?.into_iter().map(|object| (object.name.clone(), object)).collect();
    let with_archive: BTreeSet<_> =
        objects.keys().filter_map(|name| naming::of_archive(name)).map(str::to_owned).collect();
    let candidates = objects.extract_if(.., |name, object| {
        naming::of_record(name).is_some() && object.size <= LARGEST_RECORD as u64
    });
    let names: Vec<_> = candidates.map(|(name, _)| name).collect();
    let reads = names
        .into_iter()
        .map(|name| async move { (store.get_bytes(&name, LARGEST_RECORD).await, name) }.boxed());
    let mut read = stream::iter(reads.collect::<Vec<_>>()).buffered(READS_AT_ONCE);

    let mut listing = Listing::default();
    while let Some((answer, object)) = read.next().await {
        let json = match answer {
            Ok(Some(json)) => json,
            // It was pruned meanwhile.
            Ok(None) => continue,
            // Another user's or another cluster's file must not close the whole store.
            Err(finding) if finding.code == "s3-denied" || finding.evidence.contains("Permission denied") => {
                listing.warnings.push(finding.into_warning());
                continue;
            }
            Err(finding) => return Err(finding),
        };
        let name = naming::of_record(&object).unwrap_or_default();
        let fault = match Record::from_json(&json) {
            Ok(record) if record.summary.name != name => format!("it describes {:?}", record.summary.name),
            Ok(record) => match objects.get(&record.archive()).map(|archive| archive.size) {
                Some(size) if size == record.size => {
                    objects.remove(&record.archive());
                    listing.records.push(record);
                    continue;
                }
                Some(size) => {
                    format!("the archive has {size} bytes, and had {} when it was made", record.size)
                }
                None => "its archive is missing".to_owned(),
            },
            Err(finding) if with_archive.contains(name) => finding.evidence,
            // Somebody else's JSON.
            Err(_) => continue,
        };
        listing.warnings.push(
            Finding::warning(
                "record-unusable",
                format!("{} is not counted as a snapshot", store.locate(&object)),
            )
            .evidence(fault)
            .remedy("Run `keelson snapshot verify` on the archive's path. If it is bad, delete both files."),
        );
    }
    listing.records.sort_by_key(|record| (record.summary.created, record.summary.revision));
    listing.unlisted = objects.into_values().collect();
    Ok(listing)
}

/// Those of `objects` that start like a snapshot: other tools' files, and archives that lost their record.
pub async fn recognise(store: &dyn Store, objects: &[Object]) -> Vec<(Object, Form)> {
    let looks =
        objects.iter().map(|object| async move { Some((object.clone(), form_of(store, object).await?)) });
    let looks: Vec<_> = looks.map(FutureExt::boxed).collect();
    stream::iter(looks).buffered(READS_AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten().collect()
}

async fn form_of(store: &dyn Store, object: &Object) -> Option<Form> {
    // `.part` is what etcdctl leaves when it is interrupted.
    if object.size < 256 || object.name.ends_with(".part") {
        return None;
    }
    let (mut body, mut head) = (store.get(&object.name).await.ok()??, Vec::new());
    while head.len() < HEAD {
        head.extend(body.next().await?.ok()?.iter().take(HEAD));
    }
    Form::of(&head).filter(|form| *form != Form::Bare || object.size % 512 == 32)
}

pub(crate) async fn write_record(store: &dyn Store, record: &Record) -> Result<(), Finding> {
    let json = format!("{:#}\n", serde_json::json!(record));
    store.put_bytes(&naming::record(&record.summary.name), json).await
}

/// The cluster that is meant: the one given, or else the only one that has snapshots here.
pub fn whose<'a>(
    snapshots: impl IntoIterator<Item = &'a Summary>,
    given: Option<&str>,
) -> Result<Option<String>, Finding> {
    let clusters: BTreeMap<_, _> =
        snapshots.into_iter().map(|summary| (&summary.cluster_id, summary)).collect();
    if given.is_some() || clusters.len() < 2 {
        return Ok(given.map(str::to_owned).or_else(|| clusters.into_keys().next().cloned()));
    }
    let describe = |summary: &Summary| {
        format!(
            "{} {} (such as {})",
            summary.cluster_id,
            summary.cluster_name.as_deref().unwrap_or("-"),
            summary.name
        )
    };
    Err(Finding::error("cluster-ambiguous", "there are snapshots of several clusters here")
        .evidence(clusters.into_values().map(describe).collect::<Vec<_>>().join("\n"))
        .remedy("Say which is meant with --cluster-id, or name a snapshot."))
}
