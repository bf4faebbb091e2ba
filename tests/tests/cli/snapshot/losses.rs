//! Nothing is deleted, overwritten or left out by mistake.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use etcd_client::{AlarmAction, AlarmType};
use keelson_etcd_fixture::Etcd;
use keelson_tests::front::{answer, front};
use keelson_tests::{Fault, Minio, Relay, eventually, tool};

use super::sidecar::Sidecar;
use super::{Desk, flags, holds};

#[tokio::test]
async fn a_listing_that_is_cut_or_leaves_things_out_deletes_nothing() {
    let (etcd, minio) = (Etcd::start().await, Minio::start());
    let desk = Desk::with(&minio);
    let sidecar = Sidecar::start(&desk, &format!("{} --to s3://backups/p --encryption none", flags(&etcd)));
    sidecar.until_stored(1);
    sidecar.until_stored(etcd.put("later", "x").await);
    sidecar.stop();
    let before = minio.keys();
    assert!(before.iter().any(|key| key.ends_with(".seg")), "{before:?}");

    for (xml, is_refused) in [
        ("<ListBucketResult><IsTruncated>false</IsTruncated>", true),
        ("<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>", true),
        ("<ListBucketResult><IsTruncated>false</IsTruncated></ListBucketResult>", false),
    ] {
        let url = front(&minio, move |it| if it.is_listing() { answer("200 OK", xml) } else { it.pass() });
        let pruned =
            desk.run(&format!("prune --from s3://backups/p --keep last=1 --yes --s3-endpoint {url}"));
        assert_eq!(minio.keys(), before, "{xml}");
        if is_refused {
            pruned.exits(1).finding("listing-incomplete");
        }
    }
}

#[tokio::test]
async fn of_two_saves_of_one_name_the_first_to_finish_stays_whole() {
    let (etcd, minio) = (Etcd::start().await, Minio::start());
    let desk = Desk::with(&minio);
    let encrypted = format!("--recipient {}", desk.new_key("recovery.key"));
    let relay = Relay::to(&etcd.endpoint(0), Fault::None);
    let clear = "--encryption none";
    for (name, winner, loser, has_conditions) in [
        ("alike", clear, clear, true),
        ("unlike", encrypted.as_str(), clear, true),
        ("alike-on-an-old-server", clear, clear, false),
        ("unlike-on-an-old-server", clear, encrypted.as_str(), false),
    ] {
        let has_looked = Arc::new(AtomicBool::new(false));
        let note = has_looked.clone();
        let url = front(&minio, move |request| {
            if request.is_conditional() && !has_conditions {
                return answer("501 Not Implemented", "<Error><Code>NotImplemented</Code></Error>");
            }
            let reply = request.pass();
            note.fetch_or(request.is_listing(), Ordering::Relaxed);
            reply
        });
        let save = format!("save --name {name} --to out --to s3://backups --s3-endpoint {url}");
        relay.set(Fault::Stall(0));
        let slow = desk.start(&format!("{save} --endpoints {} {loser}", relay.url()));
        eventually("the name found free", 30, || holds(has_looked.load(Ordering::Relaxed), slow.output()));
        let won = desk.json(&format!("{save} {} {winner}", flags(&etcd)));
        let before = (desk.sh("sha256sum out/*"), minio.keys());

        etcd.put(name, "later").await;
        relay.set(Fault::None);
        slow.finish().exits(1).finding("snapshot-exists");
        assert_eq!((desk.sh("sha256sum out/*"), minio.keys()), before, "{name}");
        let verified = desk.json(&format!("verify {name} --from out --from s3://backups"));
        assert_eq!((&verified["revision"], &verified["locations"]), (&won["revision"], &won["locations"]));
    }
}

#[tokio::test]
async fn an_upload_whose_answer_is_lost_does_not_collide_with_itself() {
    let (etcd, minio) = (Etcd::start().await, Minio::start());
    let desk = Desk::with(&minio);
    let recipient = desk.new_key("recovery.key");
    // The archive then needs a multipart upload, and the record does not.
    for number in 0..6 {
        let mut value = vec![0; 1 << 20];
        fastrand::Rng::with_seed(number).fill(&mut value);
        etcd.put(number.to_string(), value).await;
    }
    let written = Arc::new(Mutex::new(BTreeSet::new()));
    let seen = written.clone();
    let url = front(&minio, move |request| {
        let reply = request.pass();
        if request.is_conditional() && seen.lock().unwrap().insert(request.line().to_owned()) {
            return answer("503 Service Unavailable", "<Error><Code>SlowDown</Code></Error>");
        }
        reply
    });
    let save = format!("save {} --name n --to s3://backups --recipient {recipient}", flags(&etcd));
    desk.json(&format!("{save} --s3-endpoint {url}"));
    assert_eq!(written.lock().unwrap().len(), 2);
    assert_eq!(minio.keys(), ["n.json", "n.tar.zst.age"]);
    desk.json("verify n --from s3://backups");
}

#[tokio::test]
async fn a_file_that_cannot_be_included_costs_no_snapshot_and_is_not_passed_over() {
    let (etcd, desk) = (Etcd::start().await, Desk::new());
    desk.sh("mkdir pki && echo a > pki/ca.crt && ln -s ../elsewhere pki/ca.key");
    let words = format!("{} --include pki --to out", flags(&etcd));
    desk.run(&format!("save {words} --name n")).exits(1).finding("include-skipped");
    assert_eq!(desk.json("verify n --from out")["files"].as_array().unwrap().len(), 1);

    let sidecar = Sidecar::start(&desk, &format!("{words} --every 1s --no-changes"));
    sidecar.until("a snapshot", |it| it.saves() > 0);
    let health = sidecar.get("healthz");
    assert!(health.contains("include-skipped") && health.ends_with("503"), "{health}");
    desk.sh("echo b > elsewhere");
    sidecar.until("health", |it| it.get("healthz") == "ok\n200");
    sidecar.stop();
}

#[tokio::test]
async fn snapshots_of_a_corrupt_etcd_are_marked_and_push_out_no_good_one() {
    let (etcd, desk) = (Etcd::start().await, Desk::new());
    let sidecar = Sidecar::start(&desk, &format!("{} --to out --every 1s --keep last=1", flags(&etcd)));
    sidecar.until("a snapshot", |it| it.saves() > 0);
    etcd.client().await.alarm(AlarmAction::Activate, AlarmType::Corrupt, None).await.unwrap();
    let saves = sidecar.saves();
    sidecar.until("more snapshots than are kept", |it| it.saves() > saves + 2);
    let health = sidecar.get("healthz");
    assert!(health.contains("etcd-corrupt") && health.ends_with("503"), "{health}");
    sidecar.stop();

    desk.json("prune --from out --keep last=1 --yes");
    desk.run(&format!("save {} --to out", flags(&etcd))).exits(1).finding("etcd-corrupt");
    let listed = desk.json("list --from out");
    let marks: Vec<_> =
        listed["snapshots"].as_array().unwrap().iter().map(|it| it["corrupt"] == true).collect();
    assert_eq!(marks, [false, true, true], "{listed}");
}

#[tokio::test]
async fn an_etcd_that_came_back_empty_pushes_out_neither_the_last_snapshot_nor_its_changes() {
    let (mut etcd, mut desk) = (Etcd::start().await, Desk::new());
    desk.variables.push(("PATH", tool("").display().to_string()));
    let words = format!("{} --to out --keep last=1", flags(&etcd));
    let sidecar = Sidecar::start(&desk, &words);
    sidecar.until_stored(1);
    for number in 0..10 {
        etcd.put(format!("old-{number}"), "x").await;
    }
    sidecar.until_stored(11);
    sidecar.stop();
    let (good, data) = (desk.listed("out").remove(0), etcd.dump(0).await);

    etcd.kill(0);
    std::fs::remove_dir_all(etcd.data_dir(0)).unwrap();
    etcd.spawn(0);
    etcd.ready().await;
    let sidecar = Sidecar::start(&desk, &format!("{words} --every 1s"));
    sidecar.until("a snapshot of the empty etcd", |it| it.saves() > 0);
    for number in 0..20 {
        etcd.put(format!("new-{number}"), "x").await;
    }
    let saves = sidecar.saves();
    sidecar.until("snapshots past the old revision", |it| it.saves() > saves + 2);
    sidecar.stop();

    desk.json("prune --from out --keep last=1 --yes");
    assert_eq!(desk.listed("out").len(), 3, "the last before, the first after, and the newest");
    desk.json(&format!("restore {good} --revision 11 --from out --data-dir restored"));
    assert_eq!(Etcd::builder().data_dir(desk.path("restored")).start().await.dump(0).await, data);
}
