//! `snapshot history` over a million recorded revisions.
//!
//! etcd takes minutes for so many writes. So the snapshot is a sidecar's, and the segments are sealed here.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use keelson_etcd_fixture::Etcd;
use keelson_format::Recipients;
use keelson_format::changes::{Entry, Name, Revision, Segment};
use keelson_format::mvcc::Change;
use keelson_format::tip::TipKey;
use keelson_tests::{keelson, run, tool};
use serde_json::json;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::measure::measure;
use crate::report::figure;
use crate::sidecar::Sidecar;

const REVISIONS: i64 = 1_000_000;
/// Two minutes of a cluster that writes eight times a second.
const IN_A_SEGMENT: i64 = 1000;
const WIDGETS: &str = "/registry/example.io/widgets/default";
const DELETED: &str = "quiet-1";

pub fn a_million_revisions() {
    let (runtime, folder) = (Runtime::new().expect("threads"), TempDir::new().expect("a directory"));
    let command = |words: &str| {
        let mut command = keelson();
        command.current_dir(&folder).env("PATH", tool("")).args(words.split_whitespace());
        command
    };
    run(Command::new("age-keygen").args(["-o", "key"]).current_dir(&folder)).ok();
    let recipient = run(Command::new("age-keygen").args(["-y", "key"]).current_dir(&folder)).ok();
    let etcd = runtime.block_on(Etcd::start());
    let words = format!("--to store --recipient {recipient} {}", etcd.flags()[0]);
    Sidecar::start(folder.path(), &words, None).until_recording();
    drop(etcd);
    let list = || run(&mut command("snapshot list --from store --output json")).exits(0).json();
    let snapshot = list()["snapshots"][0]["name"].as_str().expect("a snapshot").to_owned();
    record(&folder.path().join("store"), &snapshot, &Recipients::parse(&[recipient]).expect("a recipient"));
    assert_eq!(list()["windows"][0]["last_revision"], REVISIONS + 1);

    for (what, words) in [
        ("history of an object with 500 of a million revisions", "history widget/quiet-1"),
        ("history of an object with half of them, as JSON", "history widget/busy --output json"),
        ("extract --before-deletion-of, at their end", "extract --before-deletion-of widget/quiet-1"),
    ] {
        let cost = measure(&mut command(&format!("snapshot {words} --from store --identity key")));
        let has_target = words.starts_with("history");
        figure(what, "s", cost.seconds, has_target.then_some(20.0));
        figure("its memory", "MiB", cost.mebibytes, has_target.then_some(200.0));
    }
}

/// Writes the chain of a snapshot of an empty etcd.
fn record(store: &Path, snapshot: &str, recipients: &Recipients) {
    let (key, start) = (TipKey::new(None, recipients), jiff::Timestamp::now().as_millisecond());
    let (mut widgets, mut previous) = (Widgets::default(), None);
    for first in (2..REVISIONS + 2).step_by(IN_A_SEGMENT as usize) {
        let (last, time) = (first + IN_A_SEGMENT - 1, start + first / IN_A_SEGMENT);
        let revision = |number| Arc::new(Revision { number, time, entries: vec![widgets.change(number)] });
        let revisions: Vec<_> = (first..=last).map(revision).collect();
        let tip = revisions.last().map(|revision| revision.tip());
        let name = Name {
            snapshot: snapshot.to_owned(),
            first,
            last,
            from: time,
            until: time,
            history: "0000beef".to_owned(),
            tip: tip.as_deref().map(|tip| key.conceal(tip)),
            late: false,
        };
        let (path, previous) = (store.join(name.to_string()), std::mem::replace(&mut previous, tip));
        let segment = Segment { name, previous, leases: BTreeMap::new(), revisions };
        std::fs::create_dir_all(path.parent().expect("a folder")).expect("a folder");
        std::fs::write(path, segment.seal_with(None, recipients, None).expect("a segment")).expect("room");
    }
}

struct Life {
    create_revision: i64,
    version: i64,
}

#[derive(Default)]
struct Widgets(BTreeMap<String, Life>);

impl Widgets {
    /// Every other put goes to one object, and the rest to a thousand. The last revision deletes one.
    fn change(&mut self, revision: i64) -> Entry {
        let deleted = revision == REVISIONS + 1;
        let name = match revision % 2 {
            _ if deleted => DELETED.to_owned(),
            0 => "busy".to_owned(),
            _ => format!("quiet-{}", revision / 2 % 1000),
        };
        let managers =
            json!([{ "manager": format!("writer-{}", revision % 100), "fieldsV1": { "f:spec": {} } }]);
        let spec: String = std::iter::repeat_with(|| fastrand::digit(8)).take(400).collect();
        let value =
            json!({ "metadata": { "name": name, "managedFields": managers }, "spec": spec }).to_string();
        let key = format!("{WIDGETS}/{name}");
        let life = self.0.entry(name).or_insert(Life { create_revision: revision, version: 0 });
        life.version += 1;
        Entry::of(&Change {
            revision,
            deleted,
            key: key.as_bytes(),
            value: value.as_bytes(),
            create_revision: life.create_revision,
            version: life.version,
            lease: 0,
        })
    }
}
