//! Streams a lineage's snapshots and segments, and shows the tracker what they hold of one object.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use keelson_core::{Code, Events, Finding};
use keelson_format::changes::{Name, Segment};
use keelson_format::mvcc::{self, Change};
use keelson_format::{Authenticity, Record, Unpack, Verified};

use super::at_rest::key_name;
use super::lineage::{Held, Leg, Lineage, Position};
use super::metadata::Metadata;
use super::scope::Namesakes;
use super::tracker::{Moment, Tracker, Version};
use super::{AtRestKeys, Gap, GapReason, Log, Mark, Row, Scope, Span};
use crate::{Located, blocking, changes, open};

const READS_AT_ONCE: usize = 4;
/// What no second try would mend. The record has a gap there, and goes on.
const DAMAGE: [Code; 11] = [
    Code::ChangesDamaged,
    Code::ChangesForged,
    Code::ChangesMoved,
    Code::ChangesOtherHistory,
    Code::DatabaseDamaged,
    Code::NotASnapshot,
    Code::SnapshotDamaged,
    Code::SnapshotForged,
    Code::SnapshotMismatch,
    Code::SnapshotNotFound,
    Code::SnapshotTruncated,
];

pub(super) struct Reader<'a> {
    log: &'a Log,
    scope: &'a Scope,
    events: &'a Events,
    keys: AtRestKeys,
    /// Names of keys for which other snapshots have been opened.
    sought: BTreeSet<String>,
    pub lacks_key: bool,
    pub tracker: Tracker,
    namesakes: Namesakes,
    first: Option<Mark>,
    reached: Option<Reached>,
    /// The place of the lineage that is being read.
    lineage: usize,
    position: Position,
    /// The fingerprint of the position's revision.
    tip: Option<String>,
    /// The last snapshot had a MAC, so the segments after it must.
    is_authentic: bool,
}

#[derive(Clone, Copy)]
struct Reached {
    lineage: usize,
    mark: Mark,
}

/// A put, as etcd has it.
struct Stored {
    value: Vec<u8>,
    /// Still without its metadata.
    version: Version,
}

impl Stored {
    fn of(change: &Change<'_>) -> Option<Self> {
        let Change { revision, create_revision, version: number, .. } = *change;
        let version = Version { revision, create_revision, number, metadata: None };
        (!change.deleted).then(|| Self { value: change.value.to_vec(), version })
    }
}

struct Unread {
    segment: Held<Name>,
    finding: Finding,
}

impl<'a> Reader<'a> {
    pub fn new(log: &'a Log, scope: &'a Scope, keys: AtRestKeys, events: &'a Events) -> Self {
        Self {
            log,
            scope,
            events,
            keys,
            sought: BTreeSet::new(),
            lacks_key: false,
            tracker: Tracker::default(),
            namesakes: Namesakes::default(),
            first: None,
            reached: None,
            lineage: 0,
            position: Position::default(),
            tip: None,
            is_authentic: false,
        }
    }

    pub fn span(&self) -> Span {
        let until = self.reached.map(|reached| self.log.lineages[reached.lineage].last_seen(reached.mark));
        Span { from: self.first.unwrap_or_default(), until: until.unwrap_or_default() }
    }

    pub fn require_object(&self) -> Result<(), Finding> {
        match self.tracker.objects().next() {
            Some(_) => Ok(()),
            None => Err(self.scope.not_found(&format!("in the record {}", self.span()), &self.namesakes)),
        }
    }

    /// Reads the lineage at `place` from `start` to its end.
    pub async fn read(
        &mut self,
        place: usize,
        start: Position,
        show: &mut dyn FnMut(&[Row]),
    ) -> Result<(), Finding> {
        (self.lineage, self.position, self.tip, self.is_authentic) = (place, start, None, false);
        let (mut lineage, mut failed) = (self.log.lineages[place].clone(), Vec::new());
        while let Some(leg) = lineage.next_leg(self.position) {
            match leg {
                Leg::Snapshot(held) => match self.open(&held).await {
                    Ok(snapshot) => self.take_snapshot(snapshot, &held.item).await?,
                    Err(finding) => {
                        lineage.snapshots.retain(|other| *other != *held);
                        let is_copy =
                            |other: &Held<Record>| other.item.summary.name == held.item.summary.name;
                        self.pass_over(finding, lineage.snapshots.iter().any(is_copy))?;
                    }
                },
                Leg::Changes { segments, through } => {
                    if let Some(unread) = self.follow(segments, through, show).await? {
                        self.go_round(unread, &mut lineage, &mut failed).await?;
                    }
                }
            }
            self.hand_on(show);
        }
        // Its last snapshot or segments could not be read.
        if self.position.revision < lineage.end().revision {
            self.arrive(lineage.end());
            self.hand_on(show);
        }
        Ok(())
    }

    fn hand_on(&mut self, show: &mut dyn FnMut(&[Row])) {
        if !self.tracker.rows.is_empty() {
            show(&std::mem::take(&mut self.tracker.rows));
        }
    }

    /// Goes to where the next thing to read starts, over a gap if that is not where the last one ended.
    fn arrive(&mut self, next: Mark) {
        if let Some(Reached { lineage, mark }) = self.reached {
            let reason = match lineage == self.lineage {
                true if next.revision <= mark.revision => return,
                true => GapReason::NotRecorded,
                false => GapReason::NewHistory,
            };
            let from = self.log.lineages[lineage].last_seen(mark);
            self.tracker.gap(Gap { from, until: next, reason, lineage });
        }
        self.first = self.first.or(Some(next));
        self.reached = Some(Reached { lineage: self.lineage, mark: next });
        (self.position, self.tip) = (Position { revision: next.revision, is_whole: false }, None);
    }

    fn pass_over(&self, finding: Finding, has_copy: bool) -> Result<(), Finding> {
        if !has_copy && !DAMAGE.contains(&finding.code) {
            return Err(finding);
        }
        self.events.warn(finding.into_warning());
        Ok(())
    }

    async fn open(&self, held: &Held<Record>) -> Result<Verified, Finding> {
        let copy = Located::of(&self.log.stores[held.store], &held.item);
        self.events.status(format!("reading {}", copy.location()));
        open(&copy, &self.log.keyring, Unpack::Temporary).await
    }

    async fn take_snapshot(&mut self, snapshot: Verified, record: &Record) -> Result<(), Finding> {
        self.keys.learn(&snapshot)?;
        let (tip, authenticity) = (snapshot.contents.tip.clone(), snapshot.authenticity);
        let (scope, mut namesakes) = (self.scope.clone(), std::mem::take(&mut self.namesakes));
        let (last_writes, namesakes) = blocking(move || {
            let mut last_writes = BTreeMap::new();
            mvcc::for_each_change(&snapshot.database, |change| {
                if scope.takes(change.key, &mut namesakes) {
                    last_writes.insert(change.key.to_vec(), Stored::of(&change));
                }
            })?;
            Ok((last_writes, namesakes))
        })
        .await?;
        self.namesakes = namesakes;

        let mark = Mark { revision: record.summary.revision, time: record.summary.created };
        self.arrive(mark);
        let mut found = BTreeMap::new();
        for (key, stored) in last_writes {
            if let Some(stored) = stored {
                let version = self.decode(&key, stored).await?;
                found.insert(key, version);
            }
        }
        self.tracker.snapshot(found, mark.time);
        self.position = Position { revision: mark.revision, is_whole: true };
        (self.tip, self.is_authentic) = (tip, authenticity == Authenticity::Authentic);
        Ok(())
    }

    /// Stops at the first segment that cannot be used, and gives it.
    async fn follow(
        &mut self,
        segments: Vec<Held<Name>>,
        through: i64,
        show: &mut dyn FnMut(&[Row]),
    ) -> Result<Option<Unread>, Finding> {
        let log = self.log;
        let fetch = |held: Held<Name>| async move {
            let answer =
                changes::fetch_segment(log.stores[held.store].as_ref(), &held.item, &log.keyring).await;
            (held, answer)
        };
        let mut answers = stream::iter(segments).map(fetch).buffered(READS_AT_ONCE);
        while let Some((held, answer)) = answers.next().await {
            match answer.and_then(|(segment, authenticity)| self.check(segment, authenticity)) {
                Ok(segment) => self.take_segment(&segment, through).await?,
                Err(finding) => return Ok(Some(Unread { segment: held, finding })),
            }
            self.hand_on(show);
            self.events.status(format!("reading changes: revision {}", self.position.revision));
        }
        Ok(None)
    }

    /// What a replay would refuse is not shown as history either.
    fn check(&self, segment: Segment, authenticity: Authenticity) -> Result<Segment, Finding> {
        let name = &segment.name;
        if self.is_authentic && authenticity != Authenticity::Authentic {
            return Err(Finding::error(
                Code::ChangesForged,
                "a segment of the change log was altered or forged",
            )
            .evidence(format!("{name} lacks the MAC that its snapshot has"))
            .remedy("Find out who can write to the store."));
        }
        let at = self.position.revision;
        let theirs = match name.first - 1 == at {
            true => segment.previous.clone(),
            false => segment.revisions.iter().find(|it| it.number == at).map(|it| it.tip()),
        };
        if self.tip.as_ref().zip(theirs).is_some_and(|(ours, theirs)| *ours != theirs) {
            return Err(Finding::error(
                Code::ChangesOtherHistory,
                "some recorded changes do not follow from the others",
            )
            .evidence(format!("{name} is of another history at revision {at}"))
            .remedy("etcd was restored in between. Give one store at a time with --from."));
        }
        Ok(segment)
    }

    async fn take_segment(&mut self, segment: &Segment, through: i64) -> Result<(), Finding> {
        let time = |unix_ms: i64| Timestamp::from_millisecond(unix_ms).unwrap_or(Timestamp::MAX);
        let after = self.position.revision;
        let unread: Vec<_> =
            segment.revisions.iter().filter(|it| after < it.number && it.number <= through).collect();
        let (Some(first), Some(last)) = (unread.first(), unread.last()) else { return Ok(()) };
        self.arrive(Mark { revision: first.number - 1, time: time(first.time) });
        for revision in &unread {
            for (place, entry) in revision.keyed() {
                let change = mvcc::decode(&place, &entry.stored)?;
                if !self.scope.takes(change.key, &mut self.namesakes) {
                    continue;
                }
                let version = match Stored::of(&change) {
                    Some(stored) => Some(self.decode(change.key, stored).await?),
                    None => None,
                };
                let mark = Mark { revision: revision.number, time: time(revision.time) };
                let moment = Moment { lineage: self.lineage, mark, is_timed: !segment.name.late };
                self.tracker.write(change.key.to_vec(), version, moment);
            }
        }
        let mark = Mark { revision: last.number, time: time(last.time) };
        self.reached = Some(Reached { lineage: self.lineage, mark });
        (self.position.revision, self.tip) = (last.number, Some(last.tip()));
        Ok(())
    }

    /// Takes a segment out of `lineage`. `failed` are those that were taken out before.
    async fn go_round(
        &self,
        Unread { segment, finding }: Unread,
        lineage: &mut Lineage,
        failed: &mut Vec<Held<Name>>,
    ) -> Result<(), Finding> {
        let (store, wanted) = (segment.store, segment.item.first.max(self.position.revision + 1));
        // A sidecar that is running merges small segments, so the same changes are under a new name.
        let has_moved = finding.code == Code::ChangesMoved;
        if has_moved {
            let is_sibling = |name: &Name| name.snapshot == segment.item.snapshot;
            let listed = changes::segments(self.log.stores[store].as_ref()).await?;
            lineage.segments.retain(|held| held.store != store || !is_sibling(&held.item));
            lineage.segments.extend(listed.into_iter().filter(is_sibling).map(|item| Held { store, item }));
        }
        failed.push(segment);
        lineage.segments.retain(|held| !failed.contains(held));
        let has_copy =
            lineage.segments.iter().any(|held| (held.item.first..=held.item.last).contains(&wanted));
        if has_moved && has_copy { Ok(()) } else { self.pass_over(finding, has_copy) }
    }

    async fn decode(&mut self, key: &[u8], Stored { value, version }: Stored) -> Result<Version, Finding> {
        let mut plain = self.keys.open(key, &value);
        // A key that was rotated in since the last snapshot that was read is in one of the others.
        if plain.is_none() && self.sought.insert(key_name(&value)) {
            let log = self.log;
            let snapshots = &log.lineages[self.lineage].snapshots;
            let revision = |held: &&Held<Record>| held.item.summary.revision;
            let next =
                snapshots.iter().filter(|held| revision(held) >= version.revision).min_by_key(revision);
            let newest = snapshots.iter().max_by_key(revision).filter(|newest| Some(*newest) != next);
            for held in next.into_iter().chain(newest) {
                match self.open(held).await {
                    Ok(snapshot) => self.keys.learn(&snapshot)?,
                    Err(finding) => self.events.warn(finding.into_warning()),
                }
                plain = self.keys.open(key, &value);
                if plain.is_some() {
                    break;
                }
            }
        }
        self.lacks_key |= plain.is_none();
        Ok(Version { metadata: plain.and_then(|plain| Metadata::read(&plain)), ..version })
    }
}
