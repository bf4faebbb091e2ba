//! Local snapshots that a shared store missed. Whichever sidecar has them uploads them, elected or not.

use jiff::Timestamp;
use keelson_core::{Events, Finding};

use crate::catalog::{self, Listing};
use crate::store::{body_from, reader_of};
use crate::{Destination, Keyring, Located, Origin, Recipients, Record, Unpack, open};

/// The records in `local` that `to` is owed, newest first, each with whether its retention would keep it.
pub(super) fn owed<'a>(local: &'a Listing, to: &Destination, cluster_id: &str) -> Vec<(&'a Record, bool)> {
    let location = to.store.location();
    let is_owed =
        |record: &&Record| record.summary.cluster_id == cluster_id && record.owed_to.contains(&location);
    let (scheduled, manual): (Vec<_>, Vec<_>) =
        local.records.iter().filter(is_owed).partition(|record| record.summary.origin == Origin::Scheduled);
    let times: Vec<_> = scheduled.iter().map(|record| record.summary.created).collect();
    let kept = to.retention.reasons(&times, Timestamp::now()).into_iter().map(|reasons| !reasons.is_empty());
    let mut all: Vec<_> =
        scheduled.into_iter().zip(kept).chain(manual.into_iter().map(|it| (it, true))).collect();
    all.sort_by_key(|(record, _)| std::cmp::Reverse(record.summary.created));
    all
}

/// Uploads one snapshot unless `to` has it. One that has gone bad on disk draws a warning, and is not sent.
pub(super) async fn pay(
    from: &Destination,
    record: &Record,
    to: &Destination,
    events: &Events,
) -> Result<(), Finding> {
    let (copy, name) = (Located::of(&from.store, record), &record.summary.name);
    if to.store.list("").await?.iter().any(|object| object.name == crate::naming::record(name)) {
        return Ok(());
    }
    if !record.encrypted {
        match open(&copy, &Keyring::default(), Unpack::Temporary).await {
            Err(finding) if finding.code == "scratch-failed" => return Err(finding),
            Err(finding) => {
                events.warn(finding);
                return Ok(());
            }
            Ok(_) => {}
        }
    }
    let recipients = if record.encrypted { Recipients::default() } else { to.recipients.clone() };
    let encrypted = record.encrypted || !recipients.is_empty();
    let mut uploaded = Record { encrypted, owed_to: Vec::new(), ..record.clone() };
    let body = || async {
        let body = from.store.get(&copy.object).await?;
        let mut input =
            reader_of(body.ok_or_else(|| crate::resolve::not_found(name, "it was just removed"))?);
        let recipients = recipients.clone();
        Ok(body_from(move |output| recipients.encrypt(&mut input, output)))
    };
    uploaded.size = to.put_archive(&uploaded.archive(), body).await?;
    catalog::write_record(to.store.as_ref(), &uploaded).await?;
    events.step(format!("uploaded {name} to {}, which had missed it", to.store.location()));
    Ok(())
}

pub(super) async fn strike(from: &Destination, record: &Record, to: &Destination) -> Result<(), Finding> {
    let mut record = record.clone();
    record.owed_to.retain(|location| *location != to.store.location());
    catalog::write_record(from.store.as_ref(), &record).await
}
