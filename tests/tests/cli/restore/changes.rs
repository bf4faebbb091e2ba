//! Point in time.

use std::time::{Duration, Instant};

use etcd_client::{Client, DeleteOptions, PutOptions, Txn, TxnOp};
use keelson_etcd_fixture::Etcd;
use keelson_tests::eventually;
use tokio::time::sleep;

use super::{Desk, files_under, revision, stop};

async fn random_load(client: &mut Client, random: &mut fastrand::Rng, steps: usize) {
    let mut leases: Vec<i64> = Vec::new();
    for _ in 0..steps {
        let key = format!("/k/{}/{}", random.u8(..8), random.u8(..30));
        let length = random.choice([0, 10, 300, 40_000]).unwrap();
        let value = vec![random.u8(..); length];
        match random.u8(..20) {
            0 => drop(client.delete(&key[..5], Some(DeleteOptions::new().with_prefix())).await.unwrap()),
            1 | 2 => drop(client.delete(key, None).await.unwrap()),
            3 => leases.push(client.lease_grant(random.i64(500..900), None).await.unwrap().id()),
            4 if leases.len() > 2 => drop(client.lease_revoke(leases.remove(0)).await.unwrap()),
            5..8 => {
                let lease = PutOptions::new().with_lease(random.choice(&leases).copied().unwrap_or(0));
                client.put(key, value, Some(lease)).await.unwrap();
            }
            8 | 9 => {
                let puts = (0..random.u8(2..6)).map(|part| TxnOp::put(format!("{key}/{part}"), [part], None));
                let all: Vec<_> = puts.chain([TxnOp::delete(key.clone(), None)]).collect();
                client.txn(Txn::new().and_then(all)).await.unwrap();
            }
            10 => {
                // One revision that puts a key and deletes it again.
                let nested = [TxnOp::put(key.clone(), value, None), TxnOp::delete(key, None)];
                let nested = nested.map(|it| TxnOp::txn(Txn::new().and_then([it])));
                client.txn(Txn::new().and_then(nested)).await.unwrap();
            }
            _ => drop(client.put(key, value, None).await.unwrap()),
        }
    }
}

#[tokio::test]
async fn every_revision_of_a_random_load_is_restored_key_for_key() {
    for (seed, builder, samples) in [(1, Etcd::builder(), 20), (2, Etcd::builder().version_3_4(), 4)] {
        let (desk, etcd, mut random) = (Desk::new(), builder.start().await, fastrand::Rng::with_seed(seed));
        let mut client = etcd.client().await;
        random_load(&mut client, &mut random, 100).await;
        let (first, sidecar) = (revision(&etcd).await, desk.sidecar(&etcd, "--every 2s --keep last=100"));
        desk.save(&etcd, "by-hand");
        for _ in 0..5 {
            random_load(&mut client, &mut random, 120).await;
            sleep(Duration::from_millis(600)).await;
        }
        let lease = client.lease_grant(777, None).await.unwrap().id();
        client.put("leased", "", Some(PutOptions::new().with_lease(lease))).await.unwrap();
        let last = revision(&etcd).await;
        stop(sidecar);
        let list = desk.list();
        assert!(
            list["windows"].as_array().unwrap().len() == 1 && list["snapshots"].as_array().unwrap().len() > 2,
            "{list}"
        );

        for target in [first, first + 1].into_iter().chain((0..samples).map(|_| random.i64(first..last))) {
            let restored = desk.restore(&format!("latest --revision {target}")).await;
            assert!(restored.dump(0).await == etcd.dump(target).await, "seed {seed}, revision {target}");
        }
        // From the oldest snapshot through every chain, and with history: even etcd's own hash agrees.
        let whole = desk.restore("by-hand --at end --bump-revision 0").await;
        assert_eq!(
            whole.member(0).await.hash(last).await.unwrap().value,
            etcd.member(0).await.hash(last).await.unwrap().value
        );
        assert_eq!(whole.client().await.lease_time_to_live(lease, None).await.unwrap().granted_ttl(), 777);

        // Versions and create revisions go on from where they were.
        let restored = desk.restore("by-hand --at end").await;
        for (key, _, created, _, version, _) in etcd.dump(last).await.into_iter().take(20) {
            restored.put(key.clone(), "next").await;
            let now = restored.client().await.get(key, None).await.unwrap().take_kvs().remove(0);
            assert_eq!((now.create_revision(), now.version()), (created, version + 1));
        }
        assert_eq!(
            desk.keelson("snapshot rehearse by-hand --at end --from backups -i key").exits(0).json()["revision"],
            last
        );
    }
}

#[tokio::test]
async fn a_kill_of_sidecar_and_etcd_loses_under_five_seconds_of_writes() {
    let (desk, mut etcd) = (Desk::new(), Etcd::start().await);
    let (sidecar, started, mut acknowledged) = (desk.sidecar(&etcd, ""), Instant::now(), Vec::new());
    while started.elapsed() < Duration::from_millis(7900) {
        acknowledged.push((etcd.put(format!("{:06}", acknowledged.len()), "x").await, Instant::now()));
        sleep(Duration::from_millis(20)).await;
    }
    drop(sidecar);
    etcd.kill(0);
    let killed = Instant::now();
    let variables = [
        ("$STORE", "backups"),
        ("$KEY", "key"),
        ("$NAME", "m0"),
        ("$MEMBERS", "m0=http://127.0.0.1:1"),
        ("/var/lib/", ""),
    ];
    desk.follow("snapshot restore latest --at end --from $STORE", &variables).ok();
    let kept = Etcd::builder().data_dir(desk.path("etcd-new")).start().await.dump(0).await.len();
    let oldest_lost = acknowledged.get(kept).map_or(Duration::ZERO, |(_, at)| killed - *at);
    assert!(oldest_lost < Duration::from_secs(5), "{oldest_lost:?}");
}

#[tokio::test]
async fn a_time_is_restored_and_what_cannot_be_is_refused() {
    let (desk, etcd) = (Desk::new(), Etcd::start().await);
    let (sidecar, mut moments) = (desk.sidecar(&etcd, ""), Vec::new());
    for value in ["1", "2", "3"] {
        let revision = etcd.put("k", value).await;
        desk.await_stored(revision);
        moments.push((jiff::Timestamp::now(), revision));
    }
    let segments = files_under(&desk.path("backups/changes"));
    sleep(Duration::from_millis(2500)).await;
    assert_eq!(
        files_under(&desk.path("backups/changes")),
        segments,
        "nothing is written while nothing changes"
    );
    stop(sidecar);
    for (time, revision) in &moments {
        assert_eq!(
            desk.restore(&format!("latest --at {time}")).await.dump(0).await,
            etcd.dump(*revision).await
        );
    }
    desk.refuses("latest --at 2001-01-01T00:00:00Z", "outside-window");
    desk.refuses("latest --at 2999-01-01T00:00:00Z", "outside-window");
    desk.refuses("latest --revision 99", "outside-window");

    let mut bytes = std::fs::read(&segments[1]).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(&segments[1], bytes).unwrap();
    desk.refuses("latest --at end", "changes-damaged");
    std::fs::remove_file(&segments[1]).unwrap();
    desk.refuses("latest --at end", "changes-missing");
    assert!(desk.list()["gaps"][0]["reason"].as_str().unwrap().contains("missing"));
    desk.try_restore(&format!("latest --revision {}", moments[0].1)).0.ok();
    std::fs::copy(Desk::new().path("key"), desk.path("key")).unwrap();
    desk.refuses("latest", "wrong-key");
}

#[tokio::test]
async fn the_log_resumes_but_never_across_a_compaction_or_into_another_history() {
    let (desk, mut etcd) = (Desk::new(), Etcd::start().await);
    let snapshots = || desk.list()["snapshots"].as_array().unwrap().len();
    etcd.put("base", "").await;
    stop(desk.sidecar(&etcd, ""));
    let unwatched = etcd.put("while", "down").await;
    let sidecar = desk.sidecar(&etcd, "");
    desk.await_stored(unwatched);
    assert_eq!(snapshots(), 1);
    stop(sidecar);

    // The same revision with another change, under the same cluster ID, as after a restore without a bump.
    let (outcome, older) = desk.try_restore(&format!(
        "latest --bump-revision 0 --name m0 --initial-cluster m0={}",
        etcd.peer_url(0)
    ));
    outcome.ok();
    etcd.kill(0);
    std::fs::remove_dir_all(etcd.data_dir(0)).unwrap();
    std::fs::rename(older, etcd.data_dir(0)).unwrap();
    etcd.spawn(0);
    etcd.ready().await;
    assert_eq!(etcd.put("while", "DOWN").await, unwatched);
    let sidecar = desk.sidecar(&etcd, "");
    desk.await_stored(etcd.put("later", "").await);
    assert_eq!((snapshots(), desk.list()["windows"].as_array().unwrap().len()), (2, 2));
    assert_eq!(desk.restore("latest --at end").await.dump(0).await, etcd.dump(0).await);
    stop(sidecar);

    etcd.put("lost", "1").await;
    etcd.member(0).await.compact(etcd.put("lost", "2").await).await.unwrap();
    let sidecar = desk.sidecar(&etcd, "--keep last=1");
    desk.await_stored(etcd.put("after", "compaction").await);
    assert_eq!(desk.restore("latest --at end").await.dump(0).await, etcd.dump(0).await);
    eventually("one snapshot, with only its own changes", 10, || {
        let chains = std::fs::read_dir(desk.path("backups/changes")).unwrap().count();
        if (snapshots(), chains) == (1, 1) { Ok(()) } else { Err(sidecar.output()) }
    });
}

#[tokio::test]
async fn a_gap_in_one_store_is_filled_from_another() {
    let (desk, etcd) = (Desk::new(), Etcd::start().await);
    let (sidecar, mut moments) = (desk.sidecar(&etcd, "--to second"), Vec::new());
    let segment = |store: &str, revision: i64| {
        let start = format!("/{revision:012}-{revision:012}-");
        let files = files_under(&desk.path(store).join("changes"));
        files
            .into_iter()
            .find(|file| file.to_string_lossy().contains(&start) && file.extension().unwrap() == "seg")
    };
    eventually("recording to both", 30, || {
        (sidecar.output().matches("recording changes").count() == 2).then_some(()).ok_or(sidecar.output())
    });
    for revision in 2..=7 {
        assert_eq!(etcd.put(format!("k{revision}"), "x").await, revision);
        for store in ["backups", "second"] {
            eventually("its segment", 30, || segment(store, revision).ok_or(sidecar.output()));
        }
        moments.push(jiff::Timestamp::now());
    }
    stop(sidecar);
    let lose = |store, revision| std::fs::remove_file(segment(store, revision).unwrap()).unwrap();
    lose("backups", 3);
    lose("second", 4);
    desk.refuses("latest --at end", "changes-missing");
    let at_five = format!("--at {}", moments[3]);
    for (point, revision) in [("--at end", 7), ("--revision 6", 6), (&at_five, 5)] {
        let restored = desk.restore(&format!("latest {point} --from second")).await;
        assert_eq!(restored.dump(0).await, etcd.dump(revision).await, "{point}");
    }

    std::fs::write(segment("backups", 5).unwrap(), "cut").unwrap();
    std::fs::write(segment("second", 7).unwrap(), "cut").unwrap();
    assert_eq!(desk.restore("latest --at end --from second").await.dump(0).await, etcd.dump(7).await);

    lose("backups", 6);
    lose("second", 6);
    let (outcome, _) = desk.try_restore("latest --at end --from second");
    outcome.exits(1).mentions("--revision 5,").finding("changes-missing");
}
