//! Lists what a store holds.

use std::collections::BTreeMap;

use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;
use keelson_core::{Code, Finding};
use keelson_format::catalog::{Listing, Unusable};
use keelson_format::store::Object;
use keelson_format::{Form, HEAD, Record, naming};

use crate::store::Store;

const READS_AT_ONCE: usize = 16;
const LARGEST_RECORD: usize = 64 << 10;

pub async fn list(store: &dyn Store) -> Result<Listing, Finding> {
    let mut objects: BTreeMap<_, _> =
        store.list("").await?.into_iter().map(|object| (object.name.clone(), object)).collect();
    let mut archives: BTreeMap<_, _> = (objects.values())
        .filter_map(|object| Some((naming::of_archive(&object.name)?.to_owned(), object.modified)))
        .collect();
    let candidates = objects.extract_if(.., |name, object| {
        naming::of_record(name).is_some() && object.size <= LARGEST_RECORD as u64
    });
    let names: Vec<_> = candidates.map(|(name, _)| name).collect();
    let reads = names
        .into_iter()
        .map(|name| async move { (store.get_bytes(&name, LARGEST_RECORD).await, name) }.boxed());
    let mut read = stream::iter(reads.collect::<Vec<_>>()).buffered(READS_AT_ONCE);

    let unusable =
        |name: &str, modified: Option<Timestamp>, fault: String, record: Option<Record>| Unusable {
            name: name.to_owned(),
            location: store.locate(name),
            fault,
            record,
            made: naming::generated_at(name).or(modified.filter(|time| *time != Timestamp::UNIX_EPOCH)),
        };
    let mut listing = Listing::default();
    while let Some((answer, object)) = read.next().await {
        let name = naming::of_record(&object).unwrap_or_default();
        let modified = archives.remove(name);
        let is_snapshot = modified.is_some() || naming::generated_at(name).is_some();
        let json = match answer {
            Ok(Some(json)) => json,
            // It was pruned meanwhile.
            Ok(None) => continue,
            // Another user's or another cluster's file must not close the whole store.
            Err(finding) if matches!(finding.code, Code::S3Denied | Code::StoreDenied) => {
                if is_snapshot {
                    let fault = "access to its record is denied".to_owned();
                    listing.unusable.push(unusable(name, modified, fault, None));
                }
                listing.warnings.push(finding.into_warning());
                continue;
            }
            Err(finding) => return Err(finding),
        };
        let (fault, record) = match Record::from_json(&json) {
            Ok(record) if record.summary.name != name => {
                (format!("its record describes {:?}", record.summary.name), None)
            }
            Ok(record) => match objects.get(&record.archive()).map(|archive| archive.size) {
                Some(size) if size == record.size => {
                    objects.remove(&record.archive());
                    listing.records.push(record);
                    continue;
                }
                Some(size) => {
                    let fault =
                        format!("the archive has {size} bytes, and had {} when it was made", record.size);
                    (fault, Some(record))
                }
                None => ("its archive is missing".to_owned(), Some(record)),
            },
            Err(finding) if is_snapshot => (finding.evidence, None),
            // Somebody else's JSON.
            Err(_) => continue,
        };
        listing.warnings.push(
            Finding::warning(
                Code::RecordUnusable,
                format!("{} is not counted as a snapshot", store.locate(&object)),
            )
            .evidence(&fault)
            .remedy(
                "Copy both files from a store that has them whole, or take a new snapshot. Delete nothing: \
                 `--at` still reaches the changes recorded after it, and retention removes it in its time.",
            ),
        );
        if is_snapshot || record.is_some() {
            listing.unusable.push(unusable(name, modified, fault, record));
        }
    }
    for (name, modified) in archives {
        listing.unusable.push(unusable(&name, Some(modified), "it has no record".to_owned(), None));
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
