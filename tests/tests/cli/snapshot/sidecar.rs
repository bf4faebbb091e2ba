//! `snapshot schedule`, and `snapshot prune` on what it makes.

use std::process::Command;

use keelson_etcd_fixture::Etcd;
use keelson_tests::{Minio, Running, eventually, free_port, run};
use serde_json::json;

use super::{Desk, flags, signal};

pub(super) struct Sidecar {
    pub process: Running,
    port: u16,
}

impl Sidecar {
    pub fn start(desk: &Desk, words: &str) -> Self {
        let port = free_port();
        Self { process: desk.start(&format!("schedule {words} --listen 127.0.0.1:{port}")), port }
    }

    /// The body, and then the status.
    pub fn get(&self, path: &str) -> String {
        let url = format!("http://127.0.0.1:{}/{path}", self.port);
        run(Command::new("curl").args(["-s", "--noproxy", "*", "-w", "%{http_code}", &url])).stdout
    }

    /// The value of the first series that has this name and text in its labels.
    pub fn metric(&self, name: &str, label: &str) -> Option<f64> {
        let text = self.get("metrics");
        text.lines()
            .find(|line| line.starts_with(name) && line.contains(label))?
            .rsplit(' ')
            .next()?
            .parse()
            .ok()
    }

    #[track_caller]
    pub fn until(&self, what: &str, condition: impl Fn(&Self) -> bool) {
        eventually(what, 60, || if condition(self) { Ok(()) } else { Err(self.process.output()) });
    }

    #[track_caller]
    pub fn until_stored(&self, revision: i64) {
        let stored = |it: &Self| it.metric("keelson_changes_stored_revision", "") == Some(revision as f64);
        self.until("the revision in the store", stored);
    }

    pub fn saves(&self) -> usize {
        self.process.output().matches("saved revision").count()
    }

    #[track_caller]
    pub fn stop(self) {
        signal(&self.process, "TERM");
        self.process.finish().exits(0);
    }
}

#[tokio::test]
async fn an_outage_of_s3_past_the_retention_window_loses_nothing_and_is_made_up_for() {
    let (etcd, mut minio) = (Etcd::start().await, Minio::start());
    let desk = Desk::with(&minio);
    let recipient = desk.new_key("recovery.key");
    let stores = format!("{} --to out --to s3://backups/prod --recipient {recipient}", flags(&etcd));
    desk.json(&format!("save {stores} --name manual"));
    let keep = "--keep within=1s --keep-in s3://backups/prod/ last=100";
    let sidecar = Sidecar::start(&desk, &format!("{stores} --every 1s {keep} --no-changes"));
    sidecar.until("a pruned snapshot", |it| it.process.output().contains("pruned"));
    sidecar.until("health", |it| it.get("healthz") == "ok\n200");
    assert!(sidecar.metric("keelson_snapshot_size_bytes", "s3://").unwrap() > 500.0);

    let before = desk.listed("s3://backups/prod");
    minio.stop();
    desk.run(&format!("save {stores} --name during")).exits(1);
    sidecar.until("a backlog", |it| it.metric("keelson_snapshot_uploads_pending", "s3://") >= Some(3.0));
    assert!(sidecar.get("healthz").ends_with("503"));
    assert!(sidecar.metric("keelson_snapshot_failures_total", "s3://").unwrap() >= 2.0);
    assert_eq!(sidecar.metric("keelson_snapshot_failures_total", "/out"), Some(0.0));
    let local = desk.listed("out");
    assert!(local.len() >= 4, "what is not uploaded outlasts the local window: {local:?}");

    minio.resume();
    sidecar.until("no backlog", |it| it.metric("keelson_snapshot_uploads_pending", "s3://") == Some(0.0));
    sidecar.until("health", |it| it.get("healthz") == "ok\n200");
    sidecar.until("the backlog pruned", |_| desk.listed("out").len() <= 4);
    sidecar.stop();
    let after = desk.listed("s3://backups/prod");
    assert!(before.iter().chain(&local).all(|name| after.contains(name)), "{before:?} {local:?} {after:?}");
    assert_eq!(desk.json("verify during --from s3://backups/prod")["encrypted"], true);
    assert_eq!(desk.listed("out")[..2], ["manual", "during"]);

    let prune = "prune --from s3://backups/prod --keep last=1";
    let plan = desk.json(&format!("{prune} --dry-run"));
    assert_eq!(plan["stores"][0]["snapshots"][0]["reasons"], json!(["manual"]));
    desk.run(prune).exits(2).finding("consent-needed");
    assert_eq!(desk.listed("s3://backups/prod"), after);
    desk.json(&format!("{prune} --yes"));
    assert_eq!(desk.listed("s3://backups/prod"), ["manual", "during", after.last().unwrap()]);
}

#[tokio::test]
async fn one_sidecar_uploads_and_another_takes_over_when_it_dies() {
    let (etcd, minio) = (Etcd::start().await, Minio::start());
    let mut desk = Desk::with(&minio);
    desk.variables.push(("KEELSON_ENCRYPTION", "none".into()));
    let revision = etcd.put("a", "b").await;
    let start = |folder| {
        Sidecar::start(
            &desk,
            &format!("{} --to {folder} --to s3://backups/a --every 2s --keep last=99", flags(&etcd)),
        )
    };
    let first = start("first");
    first.until("an upload", |it| it.saves() > 0);
    let second = start("second");
    second.until("local snapshots", |it| it.saves() > 1);
    let uploaded_from =
        |folder| desk.listed("s3://backups/a").iter().any(|name| desk.listed(folder).contains(name));
    assert!(uploaded_from("first") && !uploaded_from("second"));
    assert_eq!(second.metric("keelson_snapshot_writer", "s3://"), Some(0.0));

    drop(first);
    second.until("the takeover", |_| uploaded_from("second"));
    assert_eq!(etcd.member(0).await.revision().await, Ok(revision), "the election writes no key");

    let other = Etcd::start().await;
    let foreign = Sidecar::start(&desk, &format!("{} --to s3://backups/a --keep last=1", flags(&other)));
    foreign.until("a snapshot of another cluster", |it| it.saves() > 0);
    foreign.stop();
    second.stop();
    let own = |etcd| desk.listed(&format!("s3://backups/a {}", flags(etcd))).len();
    assert!(own(&etcd) > 2 && own(&other) == 1);
    desk.run("verify latest --from s3://backups/a").exits(1).finding("cluster-ambiguous");
    desk.run("prune --from s3://backups/a --keep last=1 --yes").exits(2).finding("cluster-ambiguous");
    desk.json(&format!("prune --from s3://backups/a --keep last=1 --yes {}", flags(&etcd)));
    assert_eq!((own(&etcd), own(&other)), (1, 1));
}

#[tokio::test]
async fn it_waits_for_etcd_and_takes_a_first_snapshot_only_if_one_is_overdue() {
    let (mut etcd, desk) = (Etcd::start().await, Desk::new());
    let words = format!("{} --to out --cron @yearly --no-changes", flags(&etcd));
    etcd.kill(0);
    let sidecar = Sidecar::start(&desk, &words);
    sidecar.until("a complaint", |it| it.get("healthz").ends_with("503"));
    etcd.spawn(0);
    sidecar.until("a first snapshot", |it| it.saves() == 1);
    sidecar.stop();

    let sidecar = Sidecar::start(&desk, &words);
    sidecar.until("the last one found", |it| it.metric("keelson_snapshot_size_bytes", "").is_some());
    std::thread::sleep(std::time::Duration::from_secs(1));
    sidecar.stop();
    assert_eq!(desk.listed("out").len(), 1);

    for bad in
        ["--every 0", "--cron 0", "--keep monthly=1", "--keep-in b last=1", "--include c", "--recipient d"]
    {
        desk.run(&format!("schedule {} --to out {bad}", flags(&etcd))).exits(2);
    }
}

#[tokio::test]
async fn renewed_certificates_are_picked_up() {
    let (etcd, stranger) = tokio::join!(Etcd::builder().tls().start(), Etcd::builder().tls().start());
    let desk = Desk::new();
    let install = |from: &Etcd| desk.sh(&format!("cp {0}/ca.crt {0}/client.* .", from.pki().display()));
    install(&stranger);
    let files = "--cacert ca.crt --cert client.crt --key client.key";
    let sidecar = Sidecar::start(&desk, &format!("--endpoints {} {files} --to out", etcd.endpoint(0)));
    sidecar.until("a refusal", |it| it.get("healthz").contains("etcd-tls"));
    install(&etcd);
    sidecar.until("a snapshot", |it| it.saves() > 0 && it.get("healthz") == "ok\n200");
    sidecar.stop();
}
