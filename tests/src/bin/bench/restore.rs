//! `snapshot restore` beside `unzip` and `etcdutl`, the change log's cost, and a cluster's downtime.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use keelson_etcd_fixture::Etcd;
use keelson_tests::{EVERY_ROLE, Lab, cluster_file, fill_etcd, keelson, run, tool};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::measure::{Cost, measure, median, typical};
use crate::report::{figure, ratio};
use crate::sidecar::Sidecar;

const ROUNDS: usize = 5;
/// Like bursts differ by more than the cost that is looked for.
const PAIRS: usize = 15;
const WRITERS: usize = 16;
const BURST: Duration = Duration::from_secs(3);

fn command(folder: &Path, words: &str) -> Command {
    let mut command = keelson();
    command.current_dir(folder).env("PATH", tool("")).args(words.split_whitespace());
    command
}

/// `restore`: one member's directory at about 500 MB.
pub fn one_member() {
    let runtime = Runtime::new().expect("threads");
    let folder = TempDir::new().expect("a directory");
    let folder = folder.path();
    let program = |name: &Path, words: &str| {
        measure(Command::new(name).current_dir(folder).args(words.split_whitespace()))
    };
    runtime.block_on(async {
        let etcd = Etcd::start().await;
        fill_etcd(&etcd.client().await, 375).await;
        program(&tool("etcdctl"), &format!("{} snapshot save db", etcd.flags()[0]));
        measure(&mut command(folder, &format!("snapshot save --to . --name bench {}", etcd.flags()[0])));
    });
    program("zip".as_ref(), "-qm db.zip db");
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        ours.push(measure(&mut command(folder, "snapshot restore ./bench.tar.zst --data-dir ours")));
        let unzip = program("unzip".as_ref(), "-q db.zip");
        let restore = program(&tool("etcdutl"), "snapshot restore db --data-dir theirs");
        theirs.push(Cost { seconds: unzip.seconds + restore.seconds, ..restore });
        program("rm".as_ref(), "-r ours theirs db");
    }
    let [ours, theirs] = [ours, theirs].map(typical);
    ratio("restore --data-dir, beside unzip and etcdutl", "s", ours.seconds, theirs.seconds, Some(0.25));
    figure("memory of restore --data-dir", "MiB", ours.mebibytes, Some(100.0));
}

/// `recording`: bursts with and without the sidecar take turns, each pair on a new etcd, and in alternating order.
pub fn change_log() {
    let runtime = Runtime::new().expect("threads");
    let (mut alone, mut recorded, mut shares, mut replays) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for round in 0..PAIRS {
        let (etcd, folder) = (runtime.block_on(Etcd::start()), TempDir::new().expect("a directory"));
        if round % 2 == 0 {
            alone.push(runtime.block_on(burst(&etcd)));
        }
        let sidecar = Sidecar::start(folder.path(), &format!("--to . {}", etcd.flags()[0]), None);
        sidecar.until_recording();
        let idle = processor_seconds(sidecar.id());
        recorded.push(runtime.block_on(burst(&etcd)));
        shares.push((processor_seconds(sidecar.id()) - idle) / BURST.as_secs_f64() * 100.0);
        sidecar.stop();
        if round % 2 == 1 {
            alone.push(runtime.block_on(burst(&etcd)));
        }
        let replay = run(&mut command(
            folder.path(),
            "snapshot restore latest --at end --from . --data-dir new --output json",
        ));
        replays
            .push(replay.exits(0).json()["replayed"].as_f64().expect("a count") / replay.took.as_secs_f64());
    }
    let costs = recorded.iter().zip(&alone).map(|(recorded, alone)| (1.0 - recorded / alone) * 100.0);
    let costs: Vec<_> = costs.collect();
    eprintln!("the cost in each pair: {costs:.0?}");
    figure("etcd's writes, not recorded", "a second", median(alone), None);
    figure("cost of recording to etcd's writes", "%", median(costs), Some(5.0));
    figure("the sidecar's own work meanwhile", "% of a core", median(shares), None);
    figure("replay, with the whole restore's time", "revisions a second", median(replays), None);
}

fn processor_seconds(process: u32) -> f64 {
    let stat = std::fs::read_to_string(format!("/proc/{process}/stat")).expect("a running process");
    let ticks = stat.split(' ').skip(13).take(2).map(|field| field.parse::<f64>().expect("a number"));
    ticks.sum::<f64>() / 100.0
}

/// Puts of 1 KiB a second.
async fn burst(etcd: &Etcd) -> f64 {
    let (client, started, mut writers) = (etcd.client().await, Instant::now(), tokio::task::JoinSet::new());
    for writer in 0..WRITERS {
        let mut client = client.clone();
        writers.spawn(async move {
            let mut count = 0;
            while started.elapsed() < BURST {
                let value: String = std::iter::repeat_with(|| fastrand::digit(8)).take(1024).collect();
                client
                    .put(format!("/registry/configmaps/{writer}/{}", count % 500), value, None)
                    .await
                    .expect("a put");
                count += 1;
            }
            count
        });
    }
    f64::from(writers.join_all().await.into_iter().sum::<u32>()) / started.elapsed().as_secs_f64()
}

/// `restore-cluster`: three members.
pub fn cluster() {
    let (_lab, [a, b, c]) = Lab::start(["node1:loaded", "node2:loaded", "node3:loaded"]);
    a.up(&cluster_file(&[(&a, EVERY_ROLE), (&b, "etcd"), (&c, "etcd")]));
    a.keelson("snapshot save --name bench").exits(0);
    let restore = a.keelson("snapshot restore bench --yes --output json");
    let downtime = restore.exits(0).json()["downtime_seconds"].as_f64().expect("a downtime");
    figure("API downtime in a restore of three members", "s", downtime, None);
    figure("the whole restore", "s", restore.took.as_secs_f64(), None);
}
