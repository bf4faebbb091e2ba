//! What a store gives away, and what is believed of it.

use std::fs;

use keelson_etcd_fixture::Etcd;
use keelson_tests::{Minio, keelson, run, tool};
use serde_json::{Value, json};

use super::sidecar::Sidecar;
use super::{Desk, flags};

#[tokio::test]
async fn nothing_is_uploaded_in_the_clear_unless_that_is_chosen() {
    let (etcd, minio) = (Etcd::start().await, Minio::start());
    let desk = Desk::with(&minio);
    let bucket = format!("{} --to s3://backups", flags(&etcd));
    for command in ["save", "schedule"] {
        desk.run(&format!("{command} {bucket}")).exits(2).finding("upload-unencrypted");
    }
    desk.run(&format!("save {bucket} --to out --name n")).exits(1).finding("upload-unencrypted");
    assert_eq!(desk.listed("out"), ["n"]);

    let sidecar = Sidecar::start(&desk, &format!("{bucket} --to local --keep-in s3://backups last=3"));
    sidecar.until_stored(1);
    sidecar.until_stored(etcd.put("secret", "canary").await);
    let health = sidecar.get("healthz");
    assert!(health.contains("s3://backups: upload-unencrypted") && health.ends_with("503"), "{health}");
    assert_eq!(sidecar.metric("keelson_snapshot_writer", "s3://"), Some(0.0));
    sidecar.stop();
    assert_eq!((desk.listed("local").len(), minio.keys().len()), (1, 0));

    desk.json(&format!("save {bucket} --name flag --encryption none"));
    run(desk.command(&format!("save {bucket} --name variable")).env("KEELSON_ENCRYPTION", "none")).exits(0);
    assert_eq!(desk.listed("s3://backups"), ["flag", "variable"]);
}

#[tokio::test]
async fn a_store_shows_no_plain_hash_of_the_data() {
    let (etcd, desk) = (Etcd::start().await, Desk::new());
    let recipient = desk.new_key("recovery.key");
    let hashes = || {
        let saved = desk.json(&format!("save {} --to elsewhere", flags(&etcd)));
        ["tip", "database_sha256"].map(|field| saved[field].as_str().unwrap().to_owned())
    };
    let first = etcd.put("password", "first").await;
    let mut plain = Vec::from(hashes());
    let sidecar = Sidecar::start(&desk, &format!("{} --to out --recipient {recipient}", flags(&etcd)));
    sidecar.until_stored(first);
    for value in ["second", "third"] {
        sidecar.until_stored(etcd.put("password", value).await);
        plain.extend(hashes());
    }
    sidecar.stop();
    plain.push(desk.json("verify latest --from out")["database_sha256"].as_str().unwrap().to_owned());
    let shown = desk.sh("find out && find out -type f -exec cat {} +");
    assert!(shown.contains(".seg") && !plain.iter().any(|hash| shown.contains(hash)), "{plain:?} {shown}");
}

#[tokio::test]
async fn the_log_goes_on_from_a_record_of_format_1() {
    let (etcd, mut desk) = (Etcd::start().await, Desk::new());
    desk.variables.push(("PATH", tool("").display().to_string()));
    let words = format!("{} --to out --recipient {}", flags(&etcd), desk.new_key("recovery.key"));
    let first = etcd.put("a", "1").await;
    let sidecar = Sidecar::start(&desk, &words);
    sidecar.until_stored(first);
    sidecar.stop();

    let manifest = desk.json("verify latest --from out");
    let path = desk.path(&format!("out/{}.json", manifest["name"].as_str().unwrap()));
    let mut record: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    record["format"] = json!(1);
    for field in ["tip", "database_sha256"] {
        record[field] = manifest[field].clone();
    }
    fs::write(path, record.to_string()).unwrap();
    desk.sh("rm -rf out/changes");

    let unwatched = etcd.put("b", "2").await;
    let sidecar = Sidecar::start(&desk, &words);
    sidecar.until_stored(unwatched);
    sidecar.stop();
    assert_eq!(desk.listed("out").len(), 1);
    desk.json("restore latest --at end --from out --data-dir restored");
    let restored = Etcd::builder().data_dir(desk.path("restored")).start().await;
    assert_eq!(restored.dump(0).await, etcd.dump(0).await);
}

#[tokio::test]
async fn a_cluster_file_that_anyone_could_have_written_is_exported_only_with_consent() {
    let (etcd, desk) = (Etcd::start().await, Desk::new());
    let state = include_str!("../../../../bootstrap/plan/tests/planner/state-1.json");
    desk.json(&format!("save {} --to out --name n", flags(&etcd)));
    desk.sh("zstd -dc out/n.tar.zst | tar -x");
    fs::write(desk.path("state.json"), state).unwrap();
    let mut manifest: Value = serde_json::from_slice(&fs::read(desk.path("manifest.json")).unwrap()).unwrap();
    let sha256 = desk.sh("sha256sum state.json | cut -c-64");
    manifest["files"] = json!([{"path": "state.json", "size": state.len(), "sha256": sha256}]);
    fs::write(desk.path("manifest.json"), manifest.to_string()).unwrap();
    // The checksum at an archive's end needs no key: it is a skippable zstd frame of 32 bytes.
    desk.sh(r#"tar -c snapshot.db state.json manifest.json | zstd -q > unsigned
        seal=$(echo 5b2a4d1820000000$(sha256sum unsigned | cut -c-64) | sed 's/../\\x&/g')
        printf "$seal" >> unsigned"#);

    let export = |more: &[&str]| {
        let words = ["config", "export", "./unsigned", "--output", "json"];
        run(keelson().current_dir(desk.path("")).args(words).args(more))
    };
    let refused = export(&["--yes"]);
    refused.exits(1).finding("snapshot-unauthenticated");
    assert_eq!(refused.json()["file"], Value::Null);
    let file = serde_json::from_str::<Value>(state).unwrap()["applied_file"].clone();
    assert_eq!(export(&["--allow-unverified"]).exits(0).json()["file"], file);
}
