//! How far a bucket falls behind three members of etcd, while one part fails.
//!
//! A write's lag runs from etcd's answer until MinIO has accepted a segment that holds it. A gateway sees that, so
//! nothing rests on what the sidecars report.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use etcd_client::Client;
use keelson_etcd_fixture::Etcd;
use keelson_format::changes::{FOLDER, Name};
use keelson_tests::front::{Request, front};
use keelson_tests::{Minio, eventually};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::report::figure;
use crate::sidecar::Sidecar;

const MEMBERS: usize = 3;
const ROUNDS: usize = 3;
/// Longer than the target, so that only a way round the fault can meet that.
const OUTAGE: Duration = Duration::from_secs(7);
const WRITE_EVERY: Duration = Duration::from_millis(50);

struct Write {
    revision: i64,
    acknowledged: Instant,
}

struct Upload {
    segment: Name,
    accepted: Instant,
}

#[derive(Default)]
struct Observed {
    writes: Mutex<Vec<Write>>,
    uploads: Mutex<Vec<Upload>>,
    hangs_next_upload: AtomicBool,
}

pub fn run() {
    let (runtime, folder) = (Runtime::new().expect("threads"), TempDir::new().expect("a directory"));
    let (mut etcd, minio) = (runtime.block_on(Etcd::builder().members(MEMBERS).start()), Minio::start());
    let observed = Arc::new(Observed::default());
    let observer = observed.clone();
    let gateway = front(&minio, move |request| observer.pass(request));
    let endpoints = etcd.connection().endpoints;
    let start = |member: usize| {
        let words =
            format!("--to s3://backups/bench --s3-endpoint {gateway} --endpoints {}", endpoints[member]);
        Sidecar::start(folder.path(), &words, Some(&minio))
    };
    let mut sidecars = vec![start(0)];
    sidecars[0].until_recording();
    let clients = (0..MEMBERS).map(|member| runtime.block_on(etcd.member(member)).client()).collect();
    runtime.spawn(observed.clone().write(clients));

    observed.report("no fault", || sleep(OUTAGE));
    observed.report("a request that hangs", || {
        observed.hangs_next_upload.store(true, Ordering::Relaxed);
        sleep(OUTAGE);
    });
    observed.report("a lone sidecar that is killed and started again", || {
        sidecars[0].signal("KILL");
        sidecars[0] = start(0);
        sleep(OUTAGE);
    });
    sidecars.extend((1..MEMBERS).map(start));
    observed.report("the writer's death", || {
        let writer = writer_among(&sidecars);
        sidecars[writer].signal("KILL");
        sleep(OUTAGE);
        sidecars[writer] = start(writer);
    });
    observed.report("a frozen writer", || {
        let writer = &sidecars[writer_among(&sidecars)];
        writer.signal("STOP");
        sleep(OUTAGE);
        writer.signal("CONT");
    });
    observed.report("the death of the writer and its member", || {
        let writer = writer_among(&sidecars);
        sidecars[writer].signal("KILL");
        etcd.kill(writer);
        sleep(OUTAGE);
        etcd.spawn(writer);
        runtime.block_on(etcd.ready());
        sidecars[writer] = start(writer);
    });
}

fn writer_among(sidecars: &[Sidecar]) -> usize {
    eventually("one writer", 30, || {
        let roles: Vec<_> =
            sidecars.iter().map(|sidecar| sidecar.metric("keelson_snapshot_writer")).collect();
        let standing_by = roles.iter().filter(|role| **role == [0.0]).count();
        let writer = roles.iter().position(|role| *role == [1.0]);
        writer.filter(|_| standing_by + 1 == sidecars.len()).ok_or(format!("{roles:?}"))
    })
}

impl Observed {
    async fn write(self: Arc<Self>, mut clients: Vec<Client>) {
        loop {
            let put =
                tokio::time::timeout(Duration::from_millis(500), clients[0].put("key", "value", None)).await;
            match put.ok().and_then(|answer| Some(answer.ok()?.header()?.revision())) {
                Some(revision) => self
                    .writes
                    .lock()
                    .expect("no panic")
                    .push(Write { revision, acknowledged: Instant::now() }),
                None => clients.rotate_left(1),
            }
            tokio::time::sleep(WRITE_EVERY).await;
        }
    }

    fn pass(&self, request: &Request) -> Vec<u8> {
        let path = request.line().strip_prefix("PUT ").and_then(|rest| rest.split(['?', ' ']).next());
        let Some(segment) = path.and_then(|path| Name::parse(&path[path.find(FOLDER)?..])) else {
            return request.pass();
        };
        if self.hangs_next_upload.swap(false, Ordering::Relaxed) {
            sleep(OUTAGE * 10);
            return Vec::new();
        }
        let answer = request.pass();
        if answer.starts_with(b"HTTP/1.1 200") {
            self.uploads.lock().expect("no panic").push(Upload { segment, accepted: Instant::now() });
        }
        answer
    }

    /// Prints the longest lag of any write during the rounds of `fault`.
    fn report(&self, what: &str, mut fault: impl FnMut()) {
        let first = self.writes.lock().expect("no panic").len();
        for _ in 0..ROUNDS {
            // Each fault meets the sidecar at another place in its second.
            sleep(Duration::from_millis(fastrand::u64(1000..2000)));
            fault();
        }
        let last = self.writes.lock().expect("no panic").len();
        let longest = eventually("every write in the bucket", 60, || {
            let (writes, uploads) =
                (self.writes.lock().expect("no panic"), self.uploads.lock().expect("no panic"));
            let lag = |write: &Write| {
                let holds_it =
                    |upload: &&Upload| (upload.segment.first..=upload.segment.last).contains(&write.revision);
                Some(uploads.iter().find(holds_it)?.accepted.saturating_duration_since(write.acknowledged))
            };
            let lags: Option<Vec<_>> = writes[first..last].iter().map(lag).collect();
            lags.and_then(|lags| lags.into_iter().max()).ok_or("some are missing, or none was made")
        });
        figure(&format!("longest lag, with {what}"), "s", longest.as_secs_f64(), Some(5.0));
    }
}
