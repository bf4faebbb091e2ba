//! What is saved, and what can be read.

use std::fs;

use keelson_etcd_fixture::Etcd;
use keelson_tests::{fill_etcd, tool};
use serde_json::json;

use super::{Desk, flags};

#[tokio::test]
async fn what_stock_tools_unpack_restores_with_stock_etcdutl() {
    for builder in [Etcd::builder().tls(), Etcd::builder().version_3_4()] {
        let (etcd, desk) = (builder.start().await, Desk::new());
        let keys = fill_etcd(&etcd.client().await, 2).await;
        let revision = etcd.put("last", "word").await;
        desk.sh("mkdir -p pki/etcd && echo secret > pki/etcd/ca.key");
        let (recipient, _) = (desk.new_key("ours.key"), desk.new_key("other.key"));

        let save = format!("save {} --name n --to out --include pki --recipient {recipient}", flags(&etcd));
        let saved = desk.json(&save);
        assert_eq!((&saved["name"], &saved["revision"]), (&json!("n"), &json!(revision)));
        assert_eq!(saved["locations"], json!([desk.path("out/n.tar.zst.age")]));
        assert_eq!(desk.sh("stat -c '%a %n' out out/*"), "700 out\n600 out/n.json\n600 out/n.tar.zst.age");
        desk.run(&save).exits(2).finding("snapshot-exists");

        let members = desk.sh("age -d -i ours.key out/n.tar.zst.age | zstd -d | tar -xv");
        let included = format!("files{}", desk.path("pki/etcd/ca.key").display());
        assert_eq!(members, format!("snapshot.db\n{included}\nmanifest.json"));
        assert_eq!(desk.sh(&format!("cat {included}")), "secret");
        desk.sh(&format!("{} snapshot restore snapshot.db --data-dir restored", tool("etcdutl").display()));
        let restored = Etcd::builder().data_dir(desk.path("restored")).start().await;
        assert!(restored.dump(0).await == etcd.dump(0).await);

        assert_eq!(desk.json("inspect latest --from out --identity ours.key")["keys"], keys + 1);
        desk.run("verify n --from out").exits(1).finding("identity-needed");
        desk.run("verify n --from out --identity other.key").exits(1).finding("wrong-key");
        desk.sh("rm out/n.json");
        assert_eq!(desk.listed("out"), [""; 0]);
        assert_eq!(desk.json("verify n --from out --identity ours.key")["revision"], revision);
    }
}

#[tokio::test]
async fn the_revision_is_the_true_one_when_the_last_changes_were_compacted_away() {
    let (etcd, desk) = (Etcd::builder().version_3_4().start().await, Desk::new());
    assert_eq!(desk.json(&format!("save {} --to out", flags(&etcd)))["revision"], 1);
    etcd.put("stays", "").await;
    let revision = etcd.put("goes", "").await + 1;
    etcd.client().await.delete("goes", None).await.unwrap();
    etcd.member(0).await.compact(revision).await.unwrap();
    assert_eq!(desk.json(&format!("save {} --to out", flags(&etcd)))["revision"], revision);
}

#[tokio::test]
async fn other_tools_snapshots_are_told_by_content_and_bad_files_are_refused_with_the_cause() {
    let (etcd, desk) = (Etcd::start().await, Desk::new());
    for (key, size) in
        [("pods/a/1", 500), ("pods/a/1", 10), ("pods/b/2", 20), ("secrets/a/s", 9000), ("pods/b/3", 7)]
    {
        etcd.put(format!("/registry/{key}"), vec![b'x'; size]).await;
    }
    etcd.client().await.delete("/registry/pods/b/3", None).await.unwrap();
    desk.json(&format!("save {} --to out --name ours", flags(&etcd)));
    desk.sh(&format!("{} {} snapshot save db", tool("etcdctl").display(), flags(&etcd)));
    // RKE's members start with a slash, which zip will not write. Names of equal length can be patched.
    desk.sh("mkdir Xbackup Xetc && cp db Xbackup/n && echo {} > Xetc/n.rkestate
        zip -qD - Xetc/n.rkestate Xbackup/n | LC_ALL=C sed 's,Xbackup/,/backup/,g; s,Xetc/,/etc/,g' > out/rke.zip
        zip -q k3s.zip db && mv k3s.zip out/k3s && cp db out/bare.zip && cp db out/cut.part");

    for (name, form) in [("ours", "archive"), ("rke", "zip"), ("k3s", "zip"), ("bare.zip", "bare")] {
        let found = desk.json(&format!("inspect {name} --from out"));
        assert_eq!(
            (&found["form"], &found["revision"], &found["keys"]),
            (&json!(form), &json!(7), &json!(3))
        );
        let secrets = json!({"kind": "secrets", "count": 1, "bytes": 9000, "history_bytes": 0});
        let pods = json!({"kind": "pods", "count": 2, "bytes": 30, "history_bytes": 507});
        assert_eq!(found["kinds"], json!([secrets, pods]));
        assert_eq!(found["namespaces"][0], json!({"namespace": "a", "count": 2, "bytes": 9010}));
        assert_eq!(found["largest"][0], json!({"key": "/registry/secrets/a/s", "bytes": 9000}));
    }
    assert_eq!(desk.listed("out"), ["ours"]);
    assert_eq!(desk.json("list --from out")["unverified"].as_array().unwrap().len(), 3);

    let mut flipped = fs::read(desk.path("db")).unwrap();
    flipped[9000] ^= 1;
    fs::write(desk.path("flipped"), flipped).unwrap();
    desk.sh("touch empty && echo hello > text && head -c -32 db > unhashed && head -c 9000 db > short
        head -c -100 out/ours.tar.zst > short.zst && head -c -100 out/k3s > short.zip");
    for (file, code, cause) in [
        ("empty", "not-a-snapshot", "empty"),
        ("text", "not-a-snapshot", "text file"),
        ("flipped", "snapshot-damaged", "checksum mismatch"),
        ("unhashed", "snapshot-without-hash", "SHA-256"),
        ("short", "snapshot-truncated", "truncated"),
        ("short.zst", "snapshot-truncated", "truncated"),
        ("short.zip", "snapshot-damaged", "truncated"),
        ("absent", "snapshot-not-found", "no such file"),
    ] {
        for verb in ["verify", "inspect"] {
            desk.run(&format!("{verb} {file}")).exits(1).mentions(cause).finding(code);
        }
    }
    assert_eq!(desk.files("tmp"), [""; 0]);
}
