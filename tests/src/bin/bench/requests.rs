//! The requests that a sidecar sends to S3 between snapshots, while etcd changes all the time.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use keelson_etcd_fixture::Etcd;
use keelson_tests::Minio;
use keelson_tests::front::front;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::report::figure;
use crate::sidecar::Sidecar;

/// Long enough for two merges.
const SPAN: Duration = Duration::from_secs(245);
const DAY: Duration = Duration::from_secs(24 * 3600);

pub fn run() {
    let (runtime, folder) = (Runtime::new().expect("threads"), TempDir::new().expect("a directory"));
    let (etcd, minio) = (runtime.block_on(Etcd::start()), Minio::start());
    let methods = Arc::new(Mutex::new(Vec::<String>::new()));
    let noted = methods.clone();
    let gateway = front(&minio, move |request| {
        let line = request.line();
        let is_listing = line.contains("list-type=") || line.contains("?uploads");
        let method = if is_listing { "LIST" } else { line.split(' ').next().unwrap_or_default() };
        noted.lock().expect("no panic").push(method.to_owned());
        request.pass()
    });
    let words = format!("--to s3://backups/bench --s3-endpoint {gateway} {}", etcd.flags()[0]);
    let sidecar = Sidecar::start(folder.path(), &words, Some(&minio));
    sidecar.until_recording();
    // The first snapshot's pruning is over by then.
    std::thread::sleep(Duration::from_secs(3));
    methods.lock().expect("no panic").clear();

    let started = Instant::now();
    runtime.block_on(async {
        let mut client = etcd.client().await;
        while started.elapsed() < SPAN {
            client.put("key", "value", None).await.expect("a put");
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    });
    let methods = methods.lock().expect("no panic").clone();
    for method in ["PUT", "DELETE", "LIST", "GET", "HEAD", "POST"] {
        let count = methods.iter().filter(|sent| *sent == method).count();
        figure(method, "a day", (count as f64 * DAY.div_duration_f64(SPAN)).round(), None);
    }
}
