//! `snapshot restore --data-dir`

use std::process::Command;

use etcd_client::WatchOptions;
use keelson_etcd_fixture::Etcd;
use keelson_tests::{eventually, run, tool};

use super::{BUMP, Desk, files_under, revision};

#[tokio::test]
async fn three_members_restored_apart_form_one_cluster_that_tells_old_watches_to_list_again() {
    let (desk, source) = (Desk::new(), Etcd::start().await);
    for key in 0..300 {
        source.put(format!("/k/{}", key % 200), vec![key as u8; key * 20]).await;
    }
    desk.save(&source, "good");
    let (wanted, saved_at, seen) =
        (source.dump(0).await, revision(&source).await, source.put("later", "").await);

    let mut etcd = Etcd::builder().members(3).start().await;
    let members: Vec<_> = (0..3).map(|index| format!("m{index}={}", etcd.peer_url(index))).collect();
    for index in 0..3 {
        etcd.kill(index);
        let target = etcd.data_dir(index);
        let words = format!(
            "snapshot restore good --from backups --name m{index} --initial-cluster {} --data-dir {}",
            members.join(","),
            target.display()
        );
        let before = files_under(&target);
        desk.keelson(&words).exits(2).finding("data-dir-not-empty");
        assert_eq!(files_under(&target), before);
        std::fs::remove_dir_all(&target).unwrap();
        assert_eq!(desk.keelson(&words).exits(0).json()["new_revision"], saved_at + BUMP);
    }
    (0..3).for_each(|index| etcd.spawn(index));
    etcd.ready().await;
    assert!(etcd.dump(0).await == wanted);
    let mut watch = etcd
        .client()
        .await
        .watch("later", Some(WatchOptions::new().with_start_revision(seen + 1)))
        .await
        .unwrap();
    while watch.message().await.unwrap().unwrap().compact_revision() == 0 {}

    // etcd can go on changing the pages that keelson wrote.
    etcd.member(0).await.compact(etcd.put("/k/7", "new").await).await.unwrap();
    let flags = etcd.flags().join(" ");
    desk.keelson(&format!("etcd defrag {flags}")).ok();
    let status = desk
        .keelson(&format!("etcd status --cluster {}", &flags[..flags.find(',').unwrap()]))
        .exits(0)
        .json();
    let hashes: Vec<_> =
        status["members"].as_array().unwrap().iter().map(|member| member["hash"].as_str().unwrap()).collect();
    assert_eq!(hashes, [hashes[0]; 3]);
    etcd.kill(2);
    desk.keelson(&format!("etcd status {flags}")).exits(1).finding("etcd-refused");
    desk.keelson(&format!("etcd defrag {flags}")).exits(1).finding("etcd-refused");
}

#[tokio::test]
async fn other_tools_snapshots_are_restored_at_their_true_revision() {
    let (desk, old) = (Desk::new(), Etcd::builder().version_3_4().start().await);
    old.put("stays", "1").await;
    old.put("goes", "1").await;
    old.client().await.delete("goes", None).await.unwrap();
    // 3.4 now keeps no trace of its last revision among the keys.
    old.member(0).await.compact(revision(&old).await).await.unwrap();
    run(Command::new(tool("etcdctl")).args(old.flags()).args(["snapshot", "save"]).arg(desk.path("bare.db")))
        .ok();
    run(Command::new("zip").current_dir(desk.path("")).args(["-q", "rke.zip", "bare.db"])).ok();
    for (file, builder) in [("./bare.db", Etcd::builder().version_3_4()), ("./rke.zip", Etcd::builder())] {
        let (outcome, target) = desk.try_restore(file);
        outcome.ok();
        let restored = builder.data_dir(target).start().await;
        assert_eq!(restored.dump(0).await, old.dump(0).await);
        assert_eq!(restored.put("next", "").await, revision(&old).await + BUMP + 1);
    }

    let mut bytes = std::fs::read(desk.path("bare.db")).unwrap();
    bytes[9000] ^= 1;
    std::fs::write(desk.path("flipped.db"), bytes).unwrap();
    desk.refuses("./flipped.db", "snapshot-damaged");
    desk.refuses("./key", "not-a-snapshot");
    desk.refuses("./bare.db --at end", "outside-window");
    desk.try_restore("./bare.db --initial-cluster other=http://127.0.0.1:1")
        .0
        .exits(2)
        .finding("membership-invalid");

    // What a killed restore leaves does not count as data.
    std::fs::create_dir_all(desk.path("again/.keelson-restore/member-0")).unwrap();
    desk.keelson("snapshot restore ./bare.db --data-dir again").ok();
    assert_eq!(std::fs::read_dir(desk.path("again")).unwrap().count(), 1);
}

#[tokio::test]
async fn an_etcd_with_passwords_is_rehearsed_without_them_and_restored_with_them() {
    let (desk, etcd) = (Desk::new(), Etcd::start().await);
    let mut client = etcd.client().await;
    etcd.put("k", "v").await;
    client.user_add("root", "word", None).await.unwrap();
    client.role_add("root").await.unwrap();
    client.user_grant_role("root", "root").await.unwrap();
    client.auth_enable().await.unwrap();
    desk.keelson(&format!("snapshot save --to backups --user root:word {}", etcd.flags()[0])).ok();
    assert_eq!(desk.keelson("snapshot rehearse latest --from backups").exits(0).json()["keys"], 1);
    let restored = desk.restore("latest").await;
    let latency = format!("etcd latency --duration 100ms {}", restored.flags()[0]);
    desk.keelson(&latency).exits(1).finding("etcd-auth");
    let measured = desk.keelson(&format!("{latency} --user root:word")).exits(0).json();
    assert!(measured["members"][0]["wal_fsync"]["samples"].as_u64().unwrap() > 0, "{measured}");
}

#[tokio::test]
async fn a_member_that_is_restored_to_another_point_is_kept_out() {
    let (desk, source) = (Desk::new(), Etcd::start().await);
    source.put("k", "older").await;
    desk.save(&source, "older");
    source.put("k", "newer").await;
    desk.save(&source, "newer");

    let mut etcd = Etcd::builder().members(3).start().await;
    let members: Vec<_> = (0..3).map(|index| format!("m{index}={}", etcd.peer_url(index))).collect();
    for (index, snapshot) in ["newer", "newer", "older"].into_iter().enumerate() {
        etcd.kill(index);
        std::fs::remove_dir_all(etcd.data_dir(index)).unwrap();
        desk.keelson(&format!(
            "snapshot restore {snapshot} --from backups --name m{index} --initial-cluster {} --data-dir {}",
            members.join(","),
            etcd.data_dir(index).display()
        ))
        .ok();
    }
    (0..2).for_each(|index| etcd.spawn(index));
    etcd.ready().await;
    assert_eq!(etcd.dump(0).await, source.dump(0).await);
    etcd.spawn(2);
    eventually("the refusal", 30, || {
        Some(etcd.log(2)).filter(|log| log.contains("cluster ID mismatch")).ok_or(etcd.log(2))
    });
}

#[tokio::test]
async fn data_is_made_to_fit_its_quota_or_refused_and_a_full_disk_is_named() {
    let (desk, source) = (Desk::new(), Etcd::start().await);
    for round in 0..20 {
        source.put("same", vec![round; 200_000]).await;
    }
    desk.save(&source, "large");
    let (outcome, target) = desk.try_restore("large --quota-backend-bytes 1000000");
    outcome.ok();
    let restored = Etcd::builder().flag("--quota-backend-bytes=1000000").data_dir(target).start().await;
    assert!(restored.dump(0).await == source.dump(0).await);
    restored.put("takes", "writes").await;
    desk.refuses("large --quota-backend-bytes 100000", "restore-over-quota");

    // Only root could mount a disk that is small enough to fill.
    let stand_in = desk.path("etcdutl");
    std::fs::write(&stand_in, "#!/bin/sh\necho 'Error: write 0.wal: no space left on device' >&2\nexit 1\n")
        .unwrap();
    run(Command::new("chmod").arg("+x").arg(&stand_in)).ok();
    let mut restore = desk.command("snapshot restore large --from backups --data-dir new --output=json");
    run(restore.env("PATH", desk.path(""))).exits(1).mentions("no space left").finding("data-dir-unwritable");
}

#[tokio::test]
async fn an_armored_snapshot_is_restored_and_a_key_that_cannot_open_it_is_named() {
    let (desk, source) = (Desk::new(), Etcd::start().await);
    source.put("k", "v").await;
    desk.save(&source, "plain");
    let mut age = Command::new("age");
    age.current_dir(desk.path("")).args(["--armor", "--recipient", desk.recipient.as_str()]);
    run(age.args(["--output", "armored", "backups/plain.tar.zst"])).ok();
    assert_eq!(desk.restore("./armored").await.dump(0).await, source.dump(0).await);

    std::fs::write(desk.path("plugin"), "AGE-PLUGIN-YUBIKEY-1QQQQ\n").unwrap();
    for (key, hint) in [("plugin", "age --decrypt"), ("armored", "KEELSON_IDENTITY_PASSPHRASE")] {
        desk.keelson(&format!("snapshot verify ./armored -i {key}"))
            .exits(1)
            .mentions(hint)
            .finding("identity-invalid");
    }
}
