//! `snapshot save` beside `etcdctl snapshot save`, alone and followed by `zip` as RKE does it.

use std::path::Path;
use std::process::Command;

use keelson_etcd_fixture::Etcd;
use keelson_tests::{Minio, fill_etcd, keelson, tool};
use tempfile::TempDir;

use crate::measure::{Cost, measure, typical};
use crate::report::{figure, ratio};
use crate::sidecar::RECIPIENT;

const ROUNDS: usize = 7;

struct Bench {
    etcd: Etcd,
    minio: Minio,
}

/// `snapshot`: time and size, at about 500 MB.
pub fn run() {
    let bench = Bench::with(390);
    let (mut bare, mut local, mut uploaded) = (Vec::new(), Vec::new(), Vec::new());
    let mut folder = scratch();
    for _ in 0..ROUNDS {
        folder = scratch();
        bare.push(bench.etcdctl(folder.path()));
        local.push(bench.save(&folder.path().join("keelson")));
        uploaded.push(bench.upload());
    }
    let [bare, local, uploaded] = [bare, local, uploaded].map(typical);
    let zip = measure(Command::new("zip").args(["-q", "db.zip", "db"]).current_dir(folder.path()));
    let size = |name| megabytes(&folder.path().join(name));

    figure("database", "MB", size("db"), None);
    ratio("save, beside etcdctl", "s", local.seconds, bare.seconds, Some(0.75));
    ratio("save, beside etcdctl and zip", "s", local.seconds, bare.seconds + zip.seconds, Some(0.2));
    ratio("save encrypted to S3, beside etcdctl", "s", uploaded.seconds, bare.seconds, Some(1.5));
    ratio("archive, beside the zip", "MB", size("keelson/bench.tar.zst"), size("db.zip"), Some(1.0));
    figure("memory of save", "MiB", local.mebibytes.max(uploaded.mebibytes), Some(100.0));
}

/// `snapshot-memory`: at about 200 MB and 2 GB.
pub fn memory() {
    for mebibytes in [160, 1560] {
        let (bench, folder) = (Bench::with(mebibytes), scratch());
        let (local, uploaded) = (bench.save(folder.path()), bench.upload());
        let size = megabytes(&bench.etcd.data_dir(0).join("member/snap/db"));
        figure(&format!("memory of save, at {size:.0} MB"), "MiB", local.mebibytes, Some(100.0));
        figure(
            &format!("memory of save encrypted to S3, at {size:.0} MB"),
            "MiB",
            uploaded.mebibytes,
            Some(100.0),
        );
    }
}

impl Bench {
    fn with(mebibytes: usize) -> Self {
        let etcd = tokio::runtime::Runtime::new().expect("threads").block_on(async {
            let etcd = Etcd::builder().flag("--quota-backend-bytes=8589934592").start().await;
            fill_etcd(&etcd.client().await, mebibytes).await;
            etcd
        });
        Self { etcd, minio: Minio::start() }
    }

    fn etcdctl(&self, folder: &Path) -> Cost {
        measure(
            Command::new(tool("etcdctl"))
                .args(self.etcd.flags())
                .args(["snapshot", "save"])
                .arg(folder.join("db")),
        )
    }

    fn save(&self, folder: &Path) -> Cost {
        measure(
            keelson()
                .args(["snapshot", "save", "--name", "bench", "--to"])
                .arg(folder)
                .args(self.etcd.flags()),
        )
    }

    fn upload(&self) -> Cost {
        let args = ["snapshot", "save", "--to", "s3://backups/bench", "--recipient", RECIPIENT];
        measure(keelson().args(args).args(self.etcd.flags()).envs(self.minio.variables()))
    }
}

fn scratch() -> TempDir {
    TempDir::new().expect("a directory")
}

fn megabytes(file: &Path) -> f64 {
    file.metadata().expect("a file that was just made").len() as f64 / 1e6
}
