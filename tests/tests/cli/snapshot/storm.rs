//! Three sidecars beside three members under load write to MinIO through a proxy, while each part fails in turn.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use etcd_client::{Client, Txn, TxnOp};
use jiff::Timestamp;
use keelson_etcd_fixture::Etcd;
use keelson_tests::front::{answer, front};
use keelson_tests::{Fault, Minio, Relay, eventually};
use tokio::time::{sleep, timeout};

use super::sidecar::Sidecar;
use super::{Desk, holds, signal};

const STORE: &str = "s3://backups/storm";
const OUTAGE: Duration = Duration::from_secs(4);

struct Write {
    revision: i64,
    sent: Timestamp,
    acknowledged: Timestamp,
}

async fn load(mut clients: Vec<Client>, stop: Arc<AtomicBool>) -> Vec<Write> {
    let (mut writes, mut member, mut random) = (Vec::new(), 0, fastrand::Rng::with_seed(1));
    while !stop.load(Ordering::Relaxed) {
        let put = TxnOp::put(format!("k{}", random.u8(..30)), random.u64(..).to_string(), None);
        let delete = TxnOp::delete(format!("k{}", random.u8(30..60)), None);
        let revive = TxnOp::put(format!("k{}", random.u8(30..60)), "", None);
        let txn = Txn::new().and_then([put, if random.bool() { delete } else { revive }]);
        let sent = Timestamp::now();
        match timeout(Duration::from_millis(500), clients[member].txn(txn)).await {
            Ok(Ok(done)) => {
                writes.push(Write {
                    revision: done.header().unwrap().revision(),
                    sent,
                    acknowledged: Timestamp::now(),
                });
            }
            _ => member = (member + 1) % clients.len(),
        }
        sleep(Duration::from_millis(40)).await;
    }
    writes
}

/// Of every twenty writes, one is refused, one lands and is answered with an error, and one hangs.
fn faulty_proxy(minio: &Minio, is_down: Arc<AtomicBool>) -> String {
    let count = AtomicU32::new(0);
    front(minio, move |request| {
        let failure = answer("503 Service Unavailable", "<Error><Code>SlowDown</Code></Error>");
        let turn = request.line().starts_with("PUT").then(|| count.fetch_add(1, Ordering::Relaxed) % 20);
        if is_down.load(Ordering::Relaxed) || turn == Some(5) {
            return failure;
        } else if turn == Some(15) {
            std::thread::sleep(Duration::from_secs(3));
            return failure;
        }
        let reply = request.pass();
        if turn == Some(10) { failure } else { reply }
    })
}

fn writer(sidecars: &[Sidecar]) -> usize {
    eventually("one writer", 30, || {
        let is_writer =
            |index: &usize| sidecars[*index].metric("keelson_snapshot_writer", "s3://") == Some(1.0);
        let writers: Vec<_> = (0..sidecars.len()).filter(is_writer).collect();
        holds(writers.len() == 1, &writers).map(|()| writers[0])
    })
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn every_restore_is_exact_and_none_is_early_after_members_sidecars_and_the_store_have_failed() {
    let (mut etcd, mut minio) = (Etcd::builder().members(3).start().await, Minio::start());
    let (desk, is_down) = (Desk::with(&minio).with_tools(), Arc::new(AtomicBool::new(false)));
    let (proxy, recipient) = (faulty_proxy(&minio, is_down.clone()), desk.new_key("recovery.key"));
    let to_store = [(); 3].map(|()| Relay::to(&proxy, Fault::None));
    let to_member = [0, 1, 2].map(|index| Relay::to(&etcd.endpoint(index), Fault::None));
    let start = |index: usize| {
        let routes =
            format!("--endpoints {} --s3-endpoint {}", to_member[index].url(), to_store[index].url());
        Sidecar::start(
            &desk,
            &format!("{routes} --to {STORE} --recipient {recipient} --every 10s --keep last=99"),
        )
    };
    let mut sidecars = [0, 1, 2].map(&start);
    let until_stored = |sidecars: &[Sidecar], revision: i64| {
        eventually("the revision in the bucket", 30, || {
            let stored =
                |it: &Sidecar| it.metric("keelson_changes_stored_revision", "") == Some(revision as f64);
            let logs: Vec<_> = sidecars.iter().map(|it| it.process.output()).collect();
            if sidecars.iter().any(stored) { Ok(()) } else { Err(logs.join("\n---\n")) }
        })
    };
    until_stored(&sidecars, 1);
    let (stop, mut clients) = (Arc::new(AtomicBool::new(false)), Vec::new());
    for index in 0..3 {
        clients.push(etcd.member(index).await.client());
    }
    let load = tokio::spawn(load(clients, stop.clone()));
    // What `--at end` names at the end of each outage, and when that was asked.
    let mut ends = Vec::new();
    let mut note_end = || {
        let asked = Timestamp::now();
        let plan = desk.run(&format!("restore latest --at end --from {STORE} --data-dir never --dry-run"));
        ends.extend(plan.succeeded().then(|| (asked, plan.json()["revision"].as_i64().unwrap())));
    };

    let index = writer(&sidecars);
    signal(&sidecars[index].process, "KILL");
    sleep(OUTAGE).await;
    note_end();
    sidecars[index] = start(index);

    let index = writer(&sidecars);
    signal(&sidecars[index].process, "STOP");
    sleep(OUTAGE).await;
    note_end();
    signal(&sidecars[index].process, "CONT");

    for relays in [&to_store, &to_member] {
        let index = writer(&sidecars);
        relays[index].set(Fault::Stall(0));
        sleep(OUTAGE).await;
        note_end();
        relays[index].set(Fault::None);
    }

    let index = writer(&sidecars);
    etcd.kill(index);
    sleep(OUTAGE).await;
    note_end();
    etcd.spawn(index);
    etcd.ready().await;

    is_down.store(true, Ordering::Relaxed);
    minio.stop();
    sleep(OUTAGE / 2).await;
    minio.resume();
    is_down.store(false, Ordering::Relaxed);

    sleep(OUTAGE / 2).await;
    stop.store(true, Ordering::Relaxed);
    let (writes, last) = (load.await.unwrap(), etcd.put("last", "").await);
    until_stored(&sidecars, last);
    sidecars.into_iter().for_each(Sidecar::stop);

    // The proxy's faults come on top of each outage, so this is twice the bound for one.
    assert!(ends.len() >= 3, "{ends:?}");
    for (asked, revision) in &ends {
        let lacking = writes.iter().find(|write| write.revision > *revision);
        let lag = lacking.map_or(0, |write| asked.duration_since(write.acknowledged).as_secs());
        assert!(lag < 10, "{lag} s behind at {asked}");
    }
    let restored = desk.restored(&format!("latest --at end --from {STORE}")).await;
    assert_eq!(restored.dump(0).await, etcd.dump(last).await);
    for (_, revision) in &ends {
        let restored = desk.restored(&format!("latest --revision {revision} --from {STORE}")).await;
        assert_eq!(restored.dump(0).await, etcd.dump(*revision).await, "revision {revision}");
    }
    let mut timed = 0;
    for write in writes.iter().step_by(writes.len() / 8).skip(1) {
        let plan = desk
            .run(&format!("restore latest --at {} --from {STORE} --data-dir never --dry-run", write.sent));
        if plan.succeeded() {
            assert!(plan.json()["revision"].as_i64().unwrap() < write.revision, "{plan}");
            timed += 1;
        } else {
            plan.finding("changes-untimed");
        }
    }
    assert!(timed > 0);
}
