//! Saves that go wrong. A full disk is tested on a lab host, which can mount a small one.

use keelson_etcd_fixture::Etcd;
use keelson_tests::{Fault, Minio, Relay, eventually};
use serde_json::json;

use super::{Desk, flags, holds, signal};

#[tokio::test]
async fn a_broken_save_leaves_earlier_snapshots_and_nothing_else() {
    let (etcd, mut minio) = (Etcd::start().await, Minio::start());
    let desk = Desk::with(&minio);
    let stores = "--to out --to s3://backups/prod --encryption none";
    desk.json(&format!("save {} {stores} --name first", flags(&etcd)));
    // It must not compress, so that a multipart upload is under way well before the stream's end.
    for number in 0..24 {
        let mut value = vec![0; 1 << 20];
        fastrand::Rng::with_seed(number).fill(&mut value);
        etcd.put(number.to_string(), value).await;
    }
    let late = etcd.member(0).await.status().await.unwrap().db_size as usize - (1 << 20);
    let relay = Relay::to(&etcd.endpoint(0), Fault::None);
    let save = format!("save --endpoints {} {stores}", relay.url());
    let contents = || (desk.files("out"), minio.keys(), minio.open_uploads(), desk.files("tmp"));
    let before = contents();
    let stalled_save = || {
        relay.set(Fault::Stall(late));
        let save = desk.start(&save);
        eventually("an upload under way", 60, || holds(minio.open_uploads() == 1, save.output()));
        save
    };

    for (fault, code) in [(Fault::Cut(late), "snapshot-stream-cut"), (Fault::Flip(late), "snapshot-damaged")]
    {
        relay.set(fault);
        desk.run(&save).exits(1).finding(code);
        assert_eq!(contents(), before, "{fault:?}");
    }

    let interrupted = stalled_save();
    signal(&interrupted, "TERM");
    interrupted.finish().exits(1).finding("snapshot-interrupted");
    assert_eq!(contents(), before);

    drop(stalled_save());
    assert_eq!((desk.files("out").len(), minio.open_uploads()), (3, 1), "a kill leaves something to clear");
    assert_eq!([desk.listed("out"), desk.listed("s3://backups/prod")], [["first"]; 2]);
    desk.json(&format!("save {} {stores} --name second", flags(&etcd)));
    assert_eq!((desk.files("out").len(), minio.keys().len(), minio.open_uploads()), (4, 4, 0));

    // The clearing also hits a save that is only slow, which then starts its upload again.
    let slow = stalled_save();
    desk.json(&format!("save {} {stores} --name third", flags(&etcd)));
    relay.set(Fault::None);
    let name = slow.finish().exits(0).json()["name"].as_str().unwrap().to_owned();
    assert_eq!((desk.files("out").len(), minio.keys().len(), minio.open_uploads()), (8, 8, 0));
    for name in ["first", &name] {
        let verified = desk.json(&format!("verify {name} --from out --from s3://backups/prod"));
        assert_eq!(verified["locations"].as_array().unwrap().len(), 2);
    }

    minio.stop();
    let outcome = desk.run(&format!("save {} {stores} --name fourth", flags(&etcd)));
    outcome.exits(1).finding("s3-unreachable");
    assert_eq!(outcome.json()["locations"], json!([desk.path("out/fourth.tar.zst")]));
    assert_eq!(desk.json("verify latest --from out")["name"], "fourth");
}

#[tokio::test]
async fn only_a_member_with_quorum_is_saved_from() {
    let (mut etcd, desk) = (Etcd::builder().members(3).start().await, Desk::new());
    let revision = etcd.put("a", "b").await;
    etcd.kill(0);
    etcd.ready().await;
    assert_eq!(desk.json(&format!("save {} --to out", flags(&etcd)))["revision"], revision);
    etcd.kill(1);
    desk.run(&format!("save {} --to out", flags(&etcd))).exits(1).mentions("quorum");
    assert_eq!(desk.files("out").len(), 2);
}
