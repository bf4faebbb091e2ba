//! Reads from a stored object whether it is being deleted, and who wrote it. Every kind has its metadata in the same
//! place, so this needs no schema and no API server. Pure.

use std::hash::{DefaultHasher, Hasher};

use jiff::Timestamp;
use prost::Message;
use serde::Deserialize;
use serde::de::IgnoredAny;

const PROTOBUF: &[u8] = b"k8s\0";
const CBOR: &[u8] = b"\xd9\xd9\xf7";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Encoding {
    Json,
    Protobuf,
    Cbor,
}

impl Encoding {
    /// `None` for a value that Kubernetes did not write.
    pub fn of(plain: &[u8]) -> Option<Self> {
        match plain {
            [b'{', ..] => Some(Self::Json),
            _ if plain.starts_with(PROTOBUF) => Some(Self::Protobuf),
            _ if plain.starts_with(CBOR) => Some(Self::Cbor),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Metadata {
    /// It has a deletionTimestamp.
    pub is_terminating: bool,
    pub managers: Vec<Manager>,
    /// Of the whole object. It stays the same when the object is only encrypted anew.
    pub hash: u64,
}

/// An entry of managedFields.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Manager {
    pub name: String,
    pub operation: String,
    pub subresource: String,
    /// Of its last write, in Unix seconds.
    pub time: Option<i64>,
    /// The length of the list of fields that it owns.
    pub owned: usize,
}

impl Metadata {
    /// `None` if it is an object, and cannot be read.
    pub fn read(plain: &[u8]) -> Option<Self> {
        let metadata = match Encoding::of(plain) {
            Some(Encoding::Json) => from_json(plain)?,
            Some(Encoding::Protobuf) => from_protobuf(plain.strip_prefix(PROTOBUF)?)?,
            Some(Encoding::Cbor) => return None,
            None => Self::default(),
        };
        let mut hasher = DefaultHasher::new();
        hasher.write(plain);
        Some(Self { hash: hasher.finish(), ..metadata })
    }

    /// The field manager whose write made this out of `before`, or several if they wrote within one second.
    ///
    /// A write that only removes fields, or that sets the deletionTimestamp, leaves no name. Nor does the binding of a
    /// pod, for whose sake `may_be_unsigned` stops the last writer from being taken for this one.
    pub fn writer(&self, before: Option<&Self>, may_be_unsigned: bool) -> Option<String> {
        let Some(before) = before else { return newest(self.managers.iter()) };
        let earlier = |now: &Manager| {
            let is_same = |it: &&Manager| {
                it.name == now.name && it.operation == now.operation && it.subresource == now.subresource
            };
            before.managers.iter().find(is_same)
        };
        let has_written =
            |now: &&Manager| earlier(now).is_none_or(|it| it.time != now.time || it.owned < now.owned);
        // Times are whole seconds, so a manager that changes its own field twice in one leaves its entry as it was.
        let wrote_again = self.managers == before.managers
            && self.hash != before.hash
            && !self.is_terminating
            && !may_be_unsigned;
        match wrote_again {
            true => newest(self.managers.iter()),
            false => newest(self.managers.iter().filter(has_written)),
        }
    }
}

fn newest<'a>(managers: impl Iterator<Item = &'a Manager>) -> Option<String> {
    let managers: Vec<_> = managers.collect();
    let time = managers.iter().map(|it| it.time).max()?;
    let mut names: Vec<_> = managers.iter().filter(|it| it.time == time).map(|it| it.name.as_str()).collect();
    names.sort_unstable();
    names.dedup();
    Some(names.join(" or "))
}

#[derive(Deserialize)]
struct JsonObject {
    metadata: Option<JsonMetadata>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct JsonMetadata {
    deletion_timestamp: Option<IgnoredAny>,
    managed_fields: Option<Vec<JsonManager>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct JsonManager {
    manager: String,
    operation: String,
    subresource: String,
    time: Option<Timestamp>,
    fields_v1: serde_json::Value,
}

fn from_json(plain: &[u8]) -> Option<Metadata> {
    let metadata = serde_json::from_slice::<JsonObject>(plain).ok()?.metadata.unwrap_or_default();
    let manager = |it: JsonManager| Manager {
        name: it.manager,
        operation: it.operation,
        subresource: it.subresource,
        time: it.time.map(|time| time.as_second()),
        owned: it.fields_v1.to_string().len(),
    };
    Some(Metadata {
        is_terminating: metadata.deletion_timestamp.is_some(),
        managers: metadata.managed_fields.into_iter().flatten().map(manager).collect(),
        hash: 0,
    })
}

/// Kubernetes' `runtime.Unknown`. Of this and the messages in it, only the fields that are needed are declared.
#[derive(Clone, PartialEq, Message)]
struct Envelope {
    #[prost(message, optional, tag = "2")]
    object: Option<Object>,
}

#[derive(Clone, PartialEq, Message)]
struct Object {
    #[prost(message, optional, tag = "1")]
    metadata: Option<ObjectMeta>,
}

#[derive(Clone, PartialEq, Message)]
struct ObjectMeta {
    #[prost(message, optional, tag = "9")]
    deletion_timestamp: Option<Time>,
    #[prost(message, repeated, tag = "17")]
    managed_fields: Vec<ManagedFieldsEntry>,
}

#[derive(Clone, PartialEq, Message)]
struct ManagedFieldsEntry {
    #[prost(string, tag = "1")]
    manager: String,
    #[prost(string, tag = "2")]
    operation: String,
    #[prost(message, optional, tag = "4")]
    time: Option<Time>,
    #[prost(bytes = "vec", tag = "7")]
    fields_v1: Vec<u8>,
    #[prost(string, tag = "8")]
    subresource: String,
}

#[derive(Clone, PartialEq, Message)]
struct Time {
    #[prost(int64, tag = "1")]
    seconds: i64,
}

fn from_protobuf(envelope: &[u8]) -> Option<Metadata> {
    let metadata = Envelope::decode(envelope).ok()?.object?.metadata?;
    let manager = |it: ManagedFieldsEntry| Manager {
        name: it.manager,
        operation: it.operation,
        subresource: it.subresource,
        time: it.time.map(|time| time.seconds),
        owned: it.fields_v1.len(),
    };
    Some(Metadata {
        is_terminating: metadata.deletion_timestamp.is_some(),
        managers: metadata.managed_fields.into_iter().map(manager).collect(),
        hash: 0,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_encodings_tell_the_deletion_and_the_manager() {
        let json = br#"{"metadata": {"deletionTimestamp": "2026-01-02T03:04:05Z",
            "managedFields": [{"manager": "m", "time": "1970-01-01T00:00:05Z"}]}}"#;
        let protobuf = b"k8s\0\x12\x10\x0a\x0e\x4a\x02\x08\x09\x8a\x01\x07\x0a\x01m\x22\x02\x08\x05";
        for plain in [&json[..], &protobuf[..]] {
            let Metadata { is_terminating, managers, .. } = Metadata::read(plain).unwrap();
            assert_eq!((is_terminating, managers[0].name.as_str(), managers[0].time), (true, "m", Some(5)));
            for length in PROTOBUF.len()..plain.len() {
                assert_eq!(Metadata::read(&plain[..length]), None, "{length}");
            }
        }
        assert!(!Metadata::read(br#"{"metadata": {"deletionTimestamp": null}}"#).unwrap().is_terminating);
    }

    #[test]
    fn the_writer_is_the_manager_whose_entry_moved() {
        let version = |hash, managers: &[(&str, i64, usize)]| {
            let manager = |&(name, time, owned): &(&str, i64, usize)| Manager {
                name: name.to_owned(),
                time: Some(time),
                owned,
                ..Manager::default()
            };
            Metadata { is_terminating: false, managers: managers.iter().map(manager).collect(), hash }
        };
        let before = version(1, &[("a", 5, 20), ("b", 9, 20)]);
        for (after, writer) in [
            (version(2, &[("a", 9, 20), ("b", 9, 20)]), Some("a")),
            (version(2, &[("a", 5, 20), ("b", 9, 10), ("c", 9, 10)]), Some("c")),
            (version(2, &[("a", 5, 20), ("b", 9, 30)]), Some("b")),
            (version(2, &[("a", 5, 20), ("b", 9, 20)]), Some("b")),
            (version(2, &[("a", 5, 10), ("b", 9, 20)]), None),
            (before.clone(), None),
            (Metadata { is_terminating: true, hash: 2, ..before.clone() }, None),
        ] {
            assert_eq!(after.writer(Some(&before), false).as_deref(), writer, "{after:?}");
        }
        assert_eq!(Metadata { hash: 2, ..before.clone() }.writer(Some(&before), true), None);
        assert_eq!(version(1, &[("b", 9, 1), ("a", 9, 1)]).writer(None, false).as_deref(), Some("a or b"));
    }
}
