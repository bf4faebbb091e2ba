//! The last point at which an object stood, before its deletion began.

use keelson_core::{Code, Events, Finding};
use keelson_format::changes::Point;
use keelson_format::kubernetes::Place;
use keelson_format::naming;

use super::at_rest::no_key;
use super::lineage::Position;
use super::reader::Reader;
use super::tracker::{Deletion, Moment, Object};
use super::{AtRestKeys, Gap, Log, Row, Scope};
use crate::resolve::{LATEST, Meaning, interpret};
use crate::restore::Source;

const BY_HAND: &str =
    "`keelson snapshot history` shows what is on record. Choose the point with --revision or --at.";

/// `source`, at the revision before the last deletion of the object that `scope` names began.
///
/// A snapshot that `source` names stays the one to start from, and only its history is searched. `latest` becomes a
/// name, since a revision alone could be taken from another history that has it too.
pub async fn before_deletion(
    source: Source,
    scope: &Scope,
    keys: AtRestKeys,
    events: &Events,
) -> Result<Source, Finding> {
    let meaning = interpret(&source.snapshot, &source.stores, &source.s3).await?;
    let stores = source.stores_with(&meaning);
    let (named, searched) = match meaning {
        Meaning::Name { name, stores } if name == LATEST => (None, stores),
        Meaning::Name { name, .. } => (Some(name), stores.clone()),
        Meaning::Object(copy) => (Some(copy.object.clone()), stores.clone()),
    };
    let named = named.as_deref().map(|it| naming::of_archive(it).or(naming::of_record(it)).unwrap_or(it));
    let log =
        Log::list(searched, source.cluster_id.as_deref(), named, source.keyring.clone(), events).await?;
    if named.is_none() && !log.failures.is_empty() {
        let causes: Vec<_> =
            log.failures.iter().map(|it| format!("{}: {}", it.message, it.evidence)).collect();
        return Err(Finding::error(
            Code::LatestUnknown,
            "a store that may hold a later deletion cannot be listed",
        )
        .evidence(causes.join("\n"))
        .remedy("Mend the store, or name the stores that count with --from."));
    }

    let (place, moment) = search(&log, scope, keys, events).await?;
    let revision = moment.mark.revision - 1;
    let Some(base) = log.lineages[moment.lineage].base_for(revision) else {
        return Err(Finding::error(Code::DeletionInGap, format!("the deletion of {place} began in a gap"))
            .evidence(format!("it began at {}, and no snapshot and changes lead there", moment.mark))
            .remedy(BY_HAND));
    };
    events.step(format!("the deletion of {place} began at {}", moment.mark));
    let snapshot = if named.is_some() { source.snapshot.clone() } else { base.to_owned() };
    Ok(Source { snapshot, point: Some(Point::Revision(revision)), stores, ..source })
}

async fn search(
    log: &Log,
    scope: &Scope,
    keys: AtRestKeys,
    events: &Events,
) -> Result<(Place, Moment), Finding> {
    let mut ignore = |_: &[Row]| {};
    // Most deletions are recent, and every snapshot beyond a gap would have to be downloaded.
    let newest = log.lineages.len() - 1;
    let start = log.lineages[newest].last_start();
    if newest > 0 || log.lineages[newest].snapshots.iter().any(|it| it.item.summary.revision < start.revision)
    {
        let mut reader = Reader::new(log, scope, keys.clone(), events);
        reader.read(newest, start, &mut ignore).await?;
        if let Ok((place, moment)) = conclude(&reader, log, scope)
            && is_sole_meaning(scope, &place)
        {
            return Ok((place, moment));
        }
    }
    let mut reader = Reader::new(log, scope, keys, events);
    for lineage in 0..log.lineages.len() {
        reader.read(lineage, Position::default(), &mut ignore).await?;
    }
    conclude(&reader, log, scope)
}

/// As with kubectl, a kind without a group is the built-in one if there is one.
fn is_sole_meaning(scope: &Scope, place: &Place) -> bool {
    !place.kind.contains('.') || scope.kind.as_ref().is_some_and(|kind| kind.contains('.'))
}

fn conclude(reader: &Reader<'_>, log: &Log, scope: &Scope) -> Result<(Place, Moment), Finding> {
    reader.require_object()?;
    let mut objects: Vec<&Object> = reader.tracker.objects().collect();
    if objects.iter().any(|object| is_sole_meaning(scope, &object.place)) {
        objects.retain(|object| is_sole_meaning(scope, &object.place));
    }
    let [object] = objects.as_slice() else {
        let places: Vec<_> = objects.iter().map(|object| object.place.to_string()).collect();
        return Err(Finding::error(Code::ObjectAmbiguous, format!("{scope} names several objects"))
            .evidence(places.join("\n"))
            .remedy("Give the kind with its group."));
    };
    let place = &object.place;
    Err(match object.deletion() {
        Some(Deletion::Began(moment)) => return Ok((place.clone(), moment)),
        Some(Deletion::InGap(gap)) => in_gap(place, &gap, log),
        Some(Deletion::BeforeGap(moment, gap)) => Finding::error(
            Code::DeletionInGap,
            format!("{place} may have been made and deleted again in a gap"),
        )
        .evidence(format!("its last recorded deletion began at {}, and {gap}", moment.mark))
        .remedy(format!(
            "If that deletion is the one you mean, give {} in place of --before-deletion-of. Otherwise add a \
                     store that has those changes with --from.",
            arguments(log, moment.lineage, moment.mark.revision - 1)
        )),
        Some(Deletion::BeforeRecord) => Finding::error(
            Code::DeletionInGap,
            format!("the deletion of {place} began in a gap, or before the record"),
        )
        .evidence(format!("the record {} shows it only once it was being deleted", reader.span()))
        .remedy("Add a store that reaches further back with --from, or restore an older snapshot."),
        Some(Deletion::Unreadable) if reader.lacks_key => {
            no_key(place, "the start of its deletion cannot be told")
        }
        Some(Deletion::Unreadable) => {
            Finding::error(Code::ObjectUndecodable, format!("cannot decode {place}"))
                .evidence("its metadata is neither valid JSON nor valid protobuf")
                .remedy(BY_HAND)
        }
        None => Finding::error(Code::DeletionNotRecorded, format!("no deletion of {place} is on record"))
            .evidence(format!("it still stands at the end of the record, which runs {}", reader.span()))
            .remedy(format!(
                "If it was deleted after that, give {} in place of --before-deletion-of.",
                arguments(log, log.lineages.len() - 1, reader.span().until.revision)
            )),
    })
}

fn in_gap(place: &Place, gap: &Gap, log: &Log) -> Finding {
    Finding::error(Code::DeletionInGap, format!("{place} was last seen standing before a gap in the record"))
        .evidence(gap.to_string())
        .remedy(format!(
            "Add a store that has those changes with --from. Or go back to before the gap, and lose what was written \
             in it: give {} in place of --before-deletion-of.",
            arguments(log, gap.lineage, gap.from.revision)
        ))
}

fn arguments(log: &Log, lineage: usize, revision: i64) -> String {
    match log.lineages[lineage].base_for(revision) {
        Some(base) => format!("`{base} --revision {revision}`"),
        None => format!("a point up to revision {revision} from `keelson snapshot list`"),
    }
}
