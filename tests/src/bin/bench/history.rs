//! `snapshot history` over a million recorded revisions.

use std::process::Command;

use keelson_etcd_fixture::Etcd;
use keelson_tests::{Running, eventually, free_port, keelson, run, tool};
use serde_json::json;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::measure::measure;
use crate::report::figure;

const REVISIONS: usize = 1_000_000;
const WRITERS: usize = 100;
const WIDGETS: &str = "/registry/example.io/widgets/default";

pub fn a_million_revisions() {
    let (runtime, folder) = (Runtime::new().expect("threads"), TempDir::new().expect("a directory"));
    let command = |words: &str| {
        let mut command = keelson();
        command.current_dir(&folder).env("PATH", tool("")).args(words.split_whitespace());
        command
    };
    let etcd = runtime.block_on(Etcd::builder().flag("--unsafe-no-fsync").start());
    let words = format!("snapshot schedule --to . --listen 127.0.0.1:{} {}", free_port(), etcd.flags()[0]);
    let sidecar = Running::start(&mut command(&words));
    eventually("recording", 60, || {
        sidecar.output().contains("recording changes").then_some(()).ok_or(sidecar.output())
    });
    let last = runtime.block_on(write(&etcd));
    eventually("the last revision in the store", 600, || {
        let list = run(&mut command("snapshot list --from . --output json")).exits(0).json();
        let windows = list["windows"].as_array().expect("windows");
        if windows.iter().any(|window| window["last_revision"] == last) { Ok(()) } else { Err(list) }
    });
    run(Command::new("kill").arg(sidecar.id().to_string())).ok();
    sidecar.finish().ok();
    drop(etcd);

    for (what, words) in [
        ("history of an object with 500 of a million revisions", "history widget/quiet-1"),
        ("history of an object with half of them, as JSON", "history widget/busy --output json"),
        ("extract --before-deletion-of, at their end", "extract --before-deletion-of widget/quiet-1"),
    ] {
        let cost = measure(&mut command(&format!("snapshot {words} --from .")));
        let has_target = words.starts_with("history");
        figure(what, "s", cost.seconds, has_target.then_some(20.0));
        figure("its memory", "MiB", cost.mebibytes, has_target.then_some(200.0));
    }
}

/// Every other put goes to one object, and the rest to a thousand. Then one is deleted. Gives the last revision.
async fn write(etcd: &Etcd) -> i64 {
    let (mut client, mut writers) = (etcd.client().await, tokio::task::JoinSet::new());
    for writer in 0..WRITERS {
        let mut client = client.clone();
        writers.spawn(async move {
            for number in (writer..REVISIONS).step_by(WRITERS) {
                let name = match number.is_multiple_of(2) {
                    true => "busy".to_owned(),
                    false => format!("quiet-{}", number / 2 % 1000),
                };
                let managers =
                    json!([{ "manager": format!("writer-{writer}"), "fieldsV1": { "f:spec": {} } }]);
                let spec: String = std::iter::repeat_with(|| fastrand::digit(8)).take(400).collect();
                let widget = json!({ "metadata": { "name": name, "managedFields": managers }, "spec": spec });
                client.put(format!("{WIDGETS}/{name}"), widget.to_string(), None).await.expect("a put");
            }
        });
    }
    writers.join_all().await;
    let deleted = client.delete(format!("{WIDGETS}/quiet-1"), None).await.expect("a delete");
    deleted.header().expect("a header").revision()
}
