//! The memory of a sidecar that finds 450 MB of changes which it has missed.

use std::time::Instant;

use keelson_etcd_fixture::Etcd;
use keelson_tests::Minio;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::report::figure;
use crate::sidecar::Sidecar;

const MISSED_BYTES: usize = 450_000_000;
const WRITERS: usize = 10;

pub fn run() {
    let runtime = Runtime::new().expect("threads");
    for value_bytes in [1_000_000, 10_000] {
        let (etcd, minio) =
            (runtime.block_on(Etcd::builder().flag("--unsafe-no-fsync").start()), Minio::start());
        let folder = TempDir::new().expect("a directory");
        let start = |stores: &str| {
            Sidecar::start(folder.path(), &format!("{stores} {}", etcd.flags()[0]), Some(&minio))
        };
        let cases =
            [("a directory", "--to alone"), ("a directory and S3", "--to beside --to s3://backups/bench")];
        let count = |stores: &str| stores.matches("--to").count();
        let first = runtime.block_on(etcd.put("first", "1"));
        for (_, stores) in cases {
            let sidecar = start(stores);
            sidecar.until_stored(first, count(stores));
            sidecar.stop();
        }
        let last = runtime.block_on(write(&etcd, value_bytes));
        for (place, stores) in cases {
            let (started, sidecar) = (Instant::now(), start(stores));
            sidecar.until_stored(last, count(stores));
            let (seconds, peak) = (started.elapsed().as_secs_f64(), peak_mebibytes(sidecar.id()));
            let log = sidecar.stop();
            assert!(!log.contains("saved revision"), "it took a snapshot instead of the changes: {log}");
            let what = format!("memory, with values of {} kB, to {place}", value_bytes / 1000);
            figure(&what, "MiB", peak, Some(150.0));
            figure("its time", "s", seconds, None);
        }
    }
}

fn peak_mebibytes(process: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{process}/status")).expect("a running process");
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
    peak.and_then(|kibibytes| kibibytes.parse::<f64>().ok()).expect("a peak") / 1024.0
}

/// Values that do not compress. Gives the last revision.
async fn write(etcd: &Etcd, value_bytes: usize) -> i64 {
    let (client, mut writers) = (etcd.client().await, tokio::task::JoinSet::new());
    for writer in 0..WRITERS {
        let mut client = client.clone();
        writers.spawn(async move {
            for _ in 0..MISSED_BYTES / value_bytes / WRITERS {
                let mut value = vec![0; value_bytes];
                fastrand::fill(&mut value);
                client.put(format!("key-{writer}"), value, None).await.expect("a put");
            }
        });
    }
    writers.join_all().await;
    etcd.put("last", "1").await
}
