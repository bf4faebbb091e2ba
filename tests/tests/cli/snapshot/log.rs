//! The change log under faults: it stays current, says when it is not, and stores nothing that is untrue.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use etcd_client::{DeleteOptions, PutOptions, Txn, TxnOp};
use jiff::Timestamp;
use keelson_etcd_fixture::Etcd;
use keelson_tests::front::{answer, front};
use keelson_tests::{Fault, Minio, Relay, tool};

use super::sidecar::Sidecar;
use super::{Desk, flags, signal};

const BOUND: Duration = Duration::from_secs(5);
const BUCKET: &str = "--to s3://backups/p --encryption none";

impl Desk {
    pub(super) fn with_tools(mut self) -> Self {
        let path = format!("{}:{}", tool("").display(), std::env::var("PATH").unwrap());
        self.variables.push(("PATH", path));
        self
    }

    pub(super) async fn restored(&self, words: &str) -> Etcd {
        let target = format!("restored-{}", fastrand::u32(..));
        self.json(&format!("restore {words} --data-dir {target}"));
        Etcd::builder().data_dir(self.path(&target)).start().await
    }

    fn windows(&self, store: &str) -> usize {
        self.json(&format!("list --from {store}"))["windows"].as_array().unwrap().len()
    }
}

/// How long a write takes to reach the store through `sidecar`.
async fn lag(etcd: &Etcd, sidecar: &Sidecar, value: Vec<u8>) -> Duration {
    let (revision, written) = (etcd.put("probe", value).await, Instant::now());
    while sidecar.metric("keelson_changes_stored_revision", "s3://") != Some(revision as f64) {
        assert!(written.elapsed() < BOUND * 4, "{}", sidecar.process.output());
        sleep(Duration::from_millis(50));
    }
    written.elapsed()
}

fn noise(length: usize) -> Vec<u8> {
    let mut value = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut value);
    value
}

#[tokio::test]
async fn the_bucket_stays_current_through_a_restart_a_freeze_and_a_death() {
    let (etcd, minio) = (Etcd::start().await, Minio::start());
    let desk = Desk::with(&minio).with_tools();
    let start = || Sidecar::start(&desk, &format!("{} {BUCKET}", flags(&etcd)));
    start().until_stored(1);
    let first = start();
    assert!(lag(&etcd, &first, "restart".into()).await < BOUND, "{}", first.process.output());

    let second = start();
    second.until("standing by", |it| it.process.output().contains("another sidecar"));
    signal(&first.process, "STOP");
    assert!(lag(&etcd, &second, "freeze".into()).await < BOUND, "{}", second.process.output());
    signal(&first.process, "CONT");
    first.until("one writer again", |it| it.metric("keelson_snapshot_writer", "s3://") == Some(0.0));

    drop(second);
    assert!(lag(&etcd, &first, "death".into()).await < BOUND, "{}", first.process.output());
    assert_eq!(desk.listed("s3://backups/p").len(), 1, "each went on with the same chain");
    let restored = desk.restored("latest --at end --from s3://backups/p").await;
    assert_eq!(restored.dump(0).await, etcd.dump(0).await);
}

#[tokio::test]
async fn a_request_that_hangs_is_sent_again() {
    let (etcd, minio, hang) = (Etcd::start().await, Minio::start(), Arc::new(AtomicBool::new(false)));
    let armed = hang.clone();
    let url = front(&minio, move |request| {
        if request.line().starts_with("PUT") && armed.swap(false, Ordering::Relaxed) {
            sleep(Duration::from_secs(600));
        }
        request.pass()
    });
    let desk = Desk::with(&minio);
    let sidecar = Sidecar::start(&desk, &format!("{} {BUCKET} --s3-endpoint {url}", flags(&etcd)));
    sidecar.until_stored(1);
    hang.store(true, Ordering::Relaxed);
    assert!(lag(&etcd, &sidecar, noise(300_000)).await < BOUND);
    assert!(!hang.load(Ordering::Relaxed));
}

#[tokio::test]
async fn a_writer_that_is_denied_is_unhealthy_and_another_takes_over() {
    let (etcd, minio, deny) = (Etcd::start().await, Minio::start(), Arc::new(AtomicBool::new(false)));
    let is_denied = deny.clone();
    let url = front(&minio, move |request| match is_denied.load(Ordering::Relaxed) {
        true => answer("403 Forbidden", "<Error><Code>AccessDenied</Code></Error>"),
        false => request.pass(),
    });
    let (desk, words) = (Desk::with(&minio), format!("{} {BUCKET}", flags(&etcd)));
    let first = Sidecar::start(&desk, &format!("{words} --s3-endpoint {url}"));
    first.until_stored(1);
    deny.store(true, Ordering::Relaxed);
    let revision = etcd.put("a", "1").await;
    first.until("a complaint", |it| it.get("healthz").contains("s3-denied"));
    deny.store(false, Ordering::Relaxed);
    first.until_stored(revision);
    first.until("health", |it| it.get("healthz") == "ok\n200");

    // A sidecar that has failed takes the seat again at its next beat.
    sleep(Duration::from_secs(1));
    let second = Sidecar::start(&desk, &words);
    second.until("standing by", |it| it.process.output().contains("another sidecar"));
    deny.store(true, Ordering::Relaxed);
    assert!(lag(&etcd, &second, "2".into()).await < BOUND, "{}", second.process.output());
}

#[tokio::test]
async fn a_bucket_that_hangs_shows_its_lag_and_holds_up_no_directory() {
    let (etcd, minio) = (Etcd::start().await, Minio::start());
    let (desk, relay) = (Desk::with(&minio), Relay::to(&minio.address(), Fault::None));
    let stores = format!("--to out {BUCKET} --s3-endpoint {}", relay.url());
    let sidecar = Sidecar::start(&desk, &format!("{} {stores} --every 2s --keep last=99", flags(&etcd)));
    sidecar.until("recording", |it| it.metric("keelson_changes_stored_revision", "s3://") == Some(1.0));
    relay.set(Fault::Stall(0));
    let (before, revision, written) = (desk.listed("out").len(), etcd.put("a", "1").await, Instant::now());
    while !sidecar.get("healthz").contains("changes-behind") {
        assert!(written.elapsed() < Duration::from_secs(19), "{}", sidecar.get("metrics"));
        sleep(Duration::from_millis(200));
    }
    assert!(sidecar.metric("keelson_changes_lag_seconds", "s3://") > Some(15.0));
    assert_eq!(sidecar.metric("keelson_changes_lag_seconds", "/out"), Some(0.0));
    assert_eq!(sidecar.metric("keelson_changes_stored_revision", "/out"), Some(revision as f64));
    let local = desk.listed("out");
    assert!(local.len() >= before + 3, "{local:?}");

    relay.set(Fault::None);
    sidecar.until("health", |it| it.get("healthz") == "ok\n200");
    sidecar.until("what the bucket missed", |_| {
        let uploaded = desk.listed("s3://backups/p");
        local.iter().all(|name| uploaded.contains(name))
    });
}

#[tokio::test]
async fn leases_keep_their_own_ttl_though_etcd_dies_before_the_flush() {
    let (mut etcd, desk) = (Etcd::start().await, Desk::new().with_tools());
    let sidecar = Sidecar::start(&desk, &format!("{} --to out", flags(&etcd)));
    sidecar.until_stored(1);
    let (mut client, mut leases) = (etcd.client().await, Vec::new());
    sidecar.until_stored(etcd.put("first", "").await);
    for ttl in [2_592_000, 40] {
        let id = client.lease_grant(ttl, None).await.unwrap().id();
        client.put(ttl.to_string(), "", Some(PutOptions::new().with_lease(id))).await.unwrap();
        leases.push((id, ttl));
    }
    sleep(Duration::from_millis(400));
    etcd.kill(0);
    sidecar.until("the end of the watch", |it| it.get("healthz").ends_with("503"));
    let restored = desk.restored("latest --at end --from out").await;
    for (id, ttl) in leases {
        assert_eq!(restored.client().await.lease_time_to_live(id, None).await.unwrap().granted_ttl(), ttl);
    }
}

#[tokio::test]
async fn a_wiped_etcd_with_the_same_last_write_is_not_joined_to_the_one_before() {
    let (mut etcd, desk) = (Etcd::start().await, Desk::new().with_tools());
    let words = format!("{} --to out", flags(&etcd));
    let sidecar = Sidecar::start(&desk, &words);
    sidecar.until_stored(1);
    etcd.put("password", "old").await;
    sidecar.until_stored(etcd.put("ready", "yes").await);
    drop(sidecar);

    etcd.kill(0);
    fs::remove_dir_all(etcd.data_dir(0)).unwrap();
    etcd.spawn(0);
    etcd.ready().await;
    etcd.put("password", "new").await;
    let same = etcd.put("ready", "yes").await;
    let sidecar = Sidecar::start(&desk, &words);
    sidecar.until_stored(same);
    sidecar.until_stored(etcd.put("more", "1").await);
    assert_eq!(desk.restored("latest --at end --from out").await.dump(0).await, etcd.dump(0).await);
}

#[tokio::test]
async fn a_watch_that_lags_into_a_compaction_of_an_old_etcd_loses_no_delete() {
    let (etcd, desk) = (Etcd::builder().version_3_4().start().await, Desk::new().with_tools());
    let first = etcd.put("doomed", "1").await;
    let sidecar = Sidecar::start(&desk, &format!("{} --to out", flags(&etcd)));
    sidecar.until_stored(first);
    signal(&sidecar.process, "STOP");
    let (mut client, filler) = (etcd.client().await, noise(100_000));
    let is_behind = format!(
        "curl -s --noproxy '*' {}/metrics | grep '^etcd_debugging_mvcc_slow_watcher_total'",
        etcd.endpoint(0)
    );
    // The transaction must be the first revision that the watch has missed. etcd buffers over a hundred.
    for count in 0.. {
        client.put("filler", filler.clone(), None).await.unwrap();
        if count > 100 && !desk.sh(&is_behind).ends_with(" 0") {
            break;
        }
        assert!(count < 3000, "the watch never fell behind");
    }
    let moved = Txn::new().and_then([TxnOp::put("moved", "1", None), TxnOp::delete("doomed", None)]);
    let revision = client.txn(moved).await.unwrap().header().unwrap().revision();
    etcd.member(0).await.compact(revision).await.unwrap();
    let last = etcd.put("last", "").await;
    signal(&sidecar.process, "CONT");
    sidecar.until_stored(last);
    assert!(desk.restored("latest --at end --from out").await.dump(0).await == etcd.dump(0).await);
}

#[tokio::test]
async fn catching_up_takes_little_memory_and_keeps_a_revision_of_many_fragments_whole() {
    let (etcd, desk) = (Etcd::start().await, Desk::new().with_tools());
    let words = format!("{} --to out", flags(&etcd));
    Sidecar::start(&desk, &words).until_stored(1);
    let (mut client, value) = (etcd.client().await, noise(1_000_000));
    for _ in 0..150 {
        client.put("big", value.clone(), None).await.unwrap();
    }
    for number in 0..6 {
        client.put(format!("long/{number}{}", "k".repeat(900_000)), "", None).await.unwrap();
    }
    client.delete("long/", Some(DeleteOptions::new().with_prefix())).await.unwrap();
    let (last, sidecar) = (etcd.put("last", "").await, Sidecar::start(&desk, &words));
    sidecar.until_stored(last);
    let peak =
        desk.sh(&format!("awk '/VmHWM/ {{print int($2 / 1024)}}' /proc/{}/status", sidecar.process.id()));
    assert!(peak.parse::<u32>().unwrap() < 200, "{peak} MiB");
    assert_eq!(desk.listed("out").len(), 1);
    assert!(desk.restored("latest --at end --from out").await.dump(0).await == etcd.dump(0).await);
}

#[tokio::test]
async fn a_new_recipient_alone_restores_the_end() {
    let (etcd, desk) = (Etcd::start().await, Desk::new().with_tools());
    for key in ["old", "new"] {
        let revision = etcd.put(key, "1").await;
        let sidecar =
            Sidecar::start(&desk, &format!("{} --to out --recipient {}", flags(&etcd), desk.new_key(key)));
        sidecar.until_stored(revision);
        sidecar.until_stored(etcd.put(key, "2").await);
    }
    assert_eq!(desk.restored("latest --at end --from out -i new").await.dump(0).await, etcd.dump(0).await);
}

#[tokio::test]
async fn a_successor_keeps_one_window_whether_the_old_chain_ends_before_or_after_the_newest_snapshot() {
    for is_logged_past_it in [false, true] {
        let (etcd, desk) = (Etcd::start().await, Desk::new().with_tools());
        let words = format!("{} --to out", flags(&etcd));
        let first = Sidecar::start(&desk, &words);
        first.until_stored(1);
        first.until_stored(etcd.put("a", "1").await);
        let first = is_logged_past_it.then_some(first);
        let between = etcd.put("a", "2").await;
        etcd.put("a", "3").await;
        let other = Sidecar::start(&desk, &format!("{words} --no-changes --every 1s"));
        other.until("a second snapshot", |it| it.saves() > 0);
        other.stop();
        let after = etcd.put("a", "4").await;
        if let Some(first) = first {
            first.until_stored(after);
        }

        let successor = Sidecar::start(&desk, &words);
        successor.until_stored(after);
        successor.until_stored(etcd.put("a", "5").await);
        assert_eq!(desk.windows("out"), 1, "{}", desk.json("list --from out"));
        let restored = desk.restored(&format!("latest --revision {between} --from out")).await;
        assert_eq!(restored.dump(0).await, etcd.dump(between).await);
    }
}

#[tokio::test]
async fn a_snapshot_is_dated_after_every_write_that_it_holds() {
    let (etcd, desk) = (Etcd::start().await, Desk::new());
    let relay = Relay::to(&etcd.endpoint(0), Fault::Stall(0));
    let save = desk.start(&format!("save --endpoints {} --to out", relay.url()));
    sleep(Duration::from_secs(2));
    let (before, revision) = (Timestamp::now(), etcd.put("late", "1").await);
    relay.set(Fault::None);
    let saved = save.finish().exits(0).json();
    assert_eq!(saved["revision"], revision);
    assert!(saved["created"].as_str().unwrap().parse::<Timestamp>().unwrap() > before, "{saved}");
}
