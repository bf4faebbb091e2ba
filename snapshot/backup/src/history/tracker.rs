//! What each write did to an object, and where its last deletion began. Pure.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelson_format::kubernetes::{Place, classify};
use serde::Serialize;

use super::Mark;
use super::metadata::Metadata;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Created,
    Changed,
    /// Its deletionTimestamp was set.
    DeletionBegan,
    Deleted,
    /// A snapshot has it in a version whose write is not recorded.
    Found,
    /// It was deleted in a gap.
    Gone,
}

impl std::fmt::Display for Action {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Action::Created => "created",
            Action::Changed => "changed",
            Action::DeletionBegan => "deletion-began",
            Action::Deleted => "deleted",
            Action::Found => "found",
            Action::Gone => "gone",
        })
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Entry {
    /// Not known of what is gone.
    pub revision: Option<i64>,
    /// `None` if nothing watched etcd then.
    pub time: Option<Timestamp>,
    /// It had happened by then.
    pub seen: Timestamp,
    pub action: Action,
    /// A kind that is typed without its group may be several.
    pub kind: String,
    pub manager: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum GapReason {
    NotRecorded,
    NewHistory,
}

/// The record breaks off after `from`, and goes on from `until`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
pub struct Gap {
    pub from: Mark,
    pub until: Mark,
    pub reason: GapReason,
    /// The place of the lineage that `from` is in.
    #[serde(skip)]
    pub(super) lineage: usize,
}

impl std::fmt::Display for Gap {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let why = match self.reason {
            GapReason::NotRecorded => "the stores have no readable changes",
            GapReason::NewHistory => "etcd was restored or came back empty",
        };
        write!(f, "{why} between {} and {}", self.from, self.until)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Row {
    Entry(Entry),
    Gap(Gap),
}

/// An object as one put left it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Version {
    pub revision: i64,
    /// Tells an object from a later one of its name.
    pub create_revision: i64,
    /// 1 at its creation, and one more with each put.
    pub number: i64,
    /// `None` if it cannot be read.
    pub metadata: Option<Metadata>,
}

impl Version {
    fn is_terminating(&self) -> Option<bool> {
        // Nothing is created with a deletionTimestamp.
        self.metadata.as_ref().map(|it| it.is_terminating).or((self.number == 1).then_some(false))
    }
}

/// When a recorded write happened.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Moment {
    pub lineage: usize,
    pub mark: Mark,
    /// Otherwise it was read only afterwards, and happened by that time.
    pub is_timed: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Deletion {
    Began(Moment),
    /// The object stood at the gap's start, and is not seen standing after it.
    InGap(Gap),
    /// It began then, but the object may have been made and deleted again in this later gap.
    BeforeGap(Moment, Gap),
    /// The object was never seen before its deletion began.
    BeforeRecord,
    /// The versions that would tell cannot be read.
    Unreadable,
}

#[derive(Debug)]
pub(super) struct Object {
    pub place: Place,
    /// `None` while it does not exist.
    last: Option<Version>,
    /// All that is unrecorded since `last` was seen.
    gap: Option<Gap>,
    deletion: Option<Deletion>,
}

#[derive(Debug, Default)]
pub(super) struct Tracker {
    objects: BTreeMap<Vec<u8>, Object>,
    /// Those that have not been handed on.
    pub rows: Vec<Row>,
}

impl Tracker {
    pub fn objects(&self) -> impl Iterator<Item = &Object> {
        self.objects.values()
    }

    pub fn gap(&mut self, gap: Gap) {
        for object in self.objects.values_mut() {
            object.gap = Some(object.gap.map_or(gap, |first| Gap { until: gap.until, ..first }));
            if let (None, Some(Deletion::Began(moment)), GapReason::NotRecorded) =
                (&object.last, object.deletion, gap.reason)
            {
                object.deletion = Some(Deletion::BeforeGap(moment, gap));
            }
        }
        self.rows.push(Row::Gap(gap));
    }

    /// A put, or without `version` a delete.
    pub fn write(&mut self, key: Vec<u8>, version: Option<Version>, moment: Moment) {
        let object = self.objects.entry(key).or_insert_with_key(|key| Object::under(key));
        match version {
            Some(version) => object.put(version, Some(moment), moment.mark.time, &mut self.rows),
            None => object.delete(moment, &mut self.rows),
        }
    }

    /// All that a snapshot of the time `seen` has of the scope.
    pub fn snapshot(&mut self, mut found: BTreeMap<Vec<u8>, Version>, seen: Timestamp) {
        for key in found.keys() {
            self.objects.entry(key.clone()).or_insert_with(|| Object::under(key));
        }
        for (key, object) in &mut self.objects {
            let known = object.last.as_ref().map(|last| (last.create_revision, last.revision));
            match found.remove(key) {
                Some(version) if known == Some((version.create_revision, version.revision)) => {}
                Some(version) => object.put(version, None, seen, &mut self.rows),
                None => object.vanish(seen, &mut self.rows),
            }
            object.gap = None;
        }
    }
}

impl Object {
    fn under(key: &[u8]) -> Self {
        Self { place: classify(key), last: None, gap: None, deletion: None }
    }

    /// Its last deletion, whether or not that has ended, and whether or not it was made again.
    pub fn deletion(&self) -> Option<Deletion> {
        match self.last.as_ref().map(Version::is_terminating) {
            Some(None) => Some(Deletion::Unreadable),
            Some(Some(false)) => self.gap.map(Deletion::InGap).or(self.deletion),
            Some(Some(true)) | None => self.deletion,
        }
    }

    /// Without `moment`, it was found in a snapshot.
    fn put(&mut self, version: Version, moment: Option<Moment>, seen: Timestamp, rows: &mut Vec<Row>) {
        if self.last.as_ref().is_some_and(|last| last.create_revision != version.create_revision) {
            self.vanish(seen, rows);
        }
        let previous = self.last.as_ref().filter(|last| last.number.checked_add(1) == Some(version.number));
        let is_terminating = version.is_terminating() == Some(true);
        let begins = is_terminating && previous.and_then(Version::is_terminating) == Some(false);
        let before = previous.and_then(|last| last.metadata.as_ref());
        let writer = version.metadata.as_ref().and_then(|it| it.writer(before, self.place.kind == "pods"));
        let action = match moment {
            None => Action::Found,
            Some(_) if begins => Action::DeletionBegan,
            Some(_) if version.number == 1 => Action::Created,
            Some(_) => Action::Changed,
        };
        match moment {
            Some(moment) if begins => self.deletion = Some(Deletion::Began(moment)),
            _ if is_terminating => self.note_unseen_deletion(),
            _ => {}
        }
        rows.push(Row::Entry(Entry {
            revision: Some(version.revision),
            time: moment.filter(|moment| moment.is_timed).map(|_| seen),
            manager: writer.filter(|_| !begins),
            ..self.entry(action, seen)
        }));
        (self.last, self.gap) = (Some(version), None);
    }

    fn delete(&mut self, moment: Moment, rows: &mut Vec<Row>) {
        match self.gap.is_none() && self.last.as_ref().and_then(Version::is_terminating) == Some(false) {
            true => self.deletion = Some(Deletion::Began(moment)),
            false => self.note_unseen_deletion(),
        }
        let Mark { revision, time } = moment.mark;
        let entry = self.entry(Action::Deleted, time);
        rows.push(Row::Entry(Entry {
            revision: Some(revision),
            time: moment.is_timed.then_some(time),
            ..entry
        }));
        (self.last, self.gap) = (None, None);
    }

    fn vanish(&mut self, seen: Timestamp, rows: &mut Vec<Row>) {
        if self.last.is_some() {
            self.note_unseen_deletion();
            rows.push(Row::Entry(self.entry(Action::Gone, seen)));
            self.last = None;
        }
    }

    /// It is being deleted or gone, and this is not the write that began it.
    fn note_unseen_deletion(&mut self) {
        self.deletion = match (self.last.as_ref().map(Version::is_terminating), self.gap) {
            (Some(Some(true)), _) => self.deletion,
            (Some(None), _) => Some(Deletion::Unreadable),
            (Some(Some(false)), Some(gap)) => Some(Deletion::InGap(gap)),
            (Some(Some(false)), None) | (None, _) => Some(Deletion::BeforeRecord),
        };
    }

    fn entry(&self, action: Action, seen: Timestamp) -> Entry {
        Entry { revision: None, time: None, seen, action, kind: self.place.kind.clone(), manager: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &[u8] = b"/registry/namespaces/shop";

    /// Each word is one revision, from 1: `put`, `terminate`, `sealed` (a put that cannot be read), `delete`, or
    /// `snapshot`. One that starts with `?` happens in a gap. Gives the actions, and the verdict on the deletion.
    fn play(script: &str) -> (String, String) {
        let (mut tracker, mut stored) = (Tracker::default(), None::<Version>);
        let mark = |revision| Mark { revision, ..Mark::default() };
        for (revision, word) in (1..).zip(script.split(' ')) {
            let verb = word.trim_start_matches('?');
            if verb == "snapshot" {
                let found = stored.iter().map(|version| (KEY.to_vec(), version.clone()));
                tracker.snapshot(found.collect(), Timestamp::UNIX_EPOCH);
                continue;
            }
            let metadata = Metadata { is_terminating: verb == "terminate", ..Metadata::default() };
            let version = Version {
                revision,
                create_revision: stored.as_ref().map_or(revision, |it| it.create_revision),
                number: stored.as_ref().map_or(1, |it| it.number + 1),
                metadata: (verb != "sealed").then_some(metadata),
            };
            stored = (verb != "delete").then_some(version);
            if verb == word {
                let moment = Moment { lineage: 0, mark: mark(revision), is_timed: true };
                tracker.write(KEY.to_vec(), stored.clone(), moment);
            } else {
                let (from, until) = (mark(revision - 1), mark(revision));
                tracker.gap(Gap { from, until, reason: GapReason::NotRecorded, lineage: 0 });
            }
        }
        let actions = tracker.rows.iter().map(|row| match row {
            Row::Entry(entry) => entry.action.to_string(),
            Row::Gap(_) => "gap".to_owned(),
        });
        let verdict = match tracker.objects().next().and_then(Object::deletion) {
            Some(Deletion::Began(moment)) => format!("at {}", moment.mark.revision),
            Some(Deletion::InGap(gap)) => format!("after {}", gap.from.revision),
            Some(Deletion::BeforeGap(moment, gap)) => {
                format!("at {}, or after {}", moment.mark.revision, gap.from.revision)
            }
            other => format!("{other:?}"),
        };
        (actions.collect::<Vec<_>>().join(" "), verdict)
    }

    #[test]
    fn a_deletion_begins_with_its_timestamp_and_the_last_one_counts() {
        for (script, actions, verdict) in [
            ("put put", "created changed", "None"),
            ("put put delete", "created changed deleted", "at 3"),
            ("put terminate terminate delete", "created deletion-began changed deleted", "at 2"),
            ("put terminate", "created deletion-began", "at 2"),
            ("put delete put", "created deleted created", "at 2"),
            ("put delete put delete", "created deleted created deleted", "at 4"),
            ("put terminate ?delete snapshot", "created deletion-began gap gone", "at 2"),
            ("put ?put snapshot delete", "created gap found deleted", "at 4"),
            ("sealed delete", "created deleted", "at 2"),
        ] {
            assert_eq!(play(script), (actions.to_owned(), verdict.to_owned()), "{script}");
        }
    }

    #[test]
    fn a_deletion_that_was_not_seen_to_begin_is_never_passed_over_for_an_earlier_one() {
        for (script, verdict) in [
            ("put delete put ?delete snapshot", "after 3"),
            ("put delete put ?delete ?put snapshot", "after 3"),
            ("put delete put ?terminate snapshot delete", "after 3"),
            ("put delete put ?terminate terminate", "after 3"),
            ("put delete put ?terminate delete", "after 3"),
            ("put delete put ?delete", "after 3"),
            ("put delete ?put ?delete snapshot", "at 2, or after 2"),
            ("put delete ?put ?terminate snapshot delete", "Some(BeforeRecord)"),
            ("put delete sealed sealed delete", "Some(Unreadable)"),
        ] {
            assert_eq!(play(script).1, verdict, "{script}");
        }
    }
}
