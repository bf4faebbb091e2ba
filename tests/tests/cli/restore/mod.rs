//! Restores, the change log and upkeep, against real etcd.

mod changes;
mod data_dir;
mod extract;
mod history;
mod latest;
mod times;
mod upkeep;

use std::path::{Path, PathBuf};
use std::process::Command;

use keelson_etcd_fixture::Etcd;
use keelson_tests::{Outcome, Running, eventually, free_port, keelson, run, runbook, tool};
use serde_json::Value;
use tempfile::TempDir;

const BUMP: i64 = 1_000_000_000;

/// A working directory, with a store in `backups` and an age key in `key`.
struct Desk {
    directory: TempDir,
    recipient: String,
}

impl Desk {
    fn new() -> Self {
        let (directory, key) = (TempDir::new().unwrap(), run(&mut Command::new("age-keygen")).ok());
        std::fs::write(directory.path().join("key"), &key).unwrap();
        std::fs::create_dir(directory.path().join("backups")).unwrap();
        let recipient = key.lines().find_map(|line| line.strip_prefix("# public key: ")).unwrap().to_owned();
        Self { directory, recipient }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn command(&self, words: &str) -> Command {
        let mut command = keelson();
        command.current_dir(&self.directory).env("PATH", tool("")).args(words.split_whitespace());
        command
    }

    fn keelson(&self, words: &str) -> Outcome {
        run(self.command(words).arg("--output=json"))
    }

    /// One of the runbook's commands, with its variables filled in.
    fn follow(&self, start: &str, variables: &[(&str, &str)]) -> Outcome {
        let words = variables.iter().fold(runbook(start), |words, (name, value)| words.replace(name, value));
        self.keelson(&format!("{words} --yes"))
    }

    fn save(&self, etcd: &Etcd, name: &str) {
        self.keelson(&format!("snapshot save --to backups --name {name} {}", etcd.flags().join(" "))).ok();
    }

    /// Returns once it records.
    fn sidecar(&self, etcd: &Etcd, more: &str) -> Running {
        let (flags, port) = (etcd.flags().join(" "), free_port());
        let words = format!("snapshot schedule --to backups --listen 127.0.0.1:{port} {flags} {more}");
        let sidecar = Running::start(self.command(&words).args(["--recipient", &self.recipient]));
        eventually("recording", 30, || {
            Some(sidecar.output()).filter(|it| it.contains("recording changes")).ok_or(sidecar.output())
        });
        sidecar
    }

    fn list(&self) -> Value {
        self.keelson("snapshot list --from backups").exits(0).json()
    }

    fn await_stored(&self, revision: i64) {
        eventually("the revision in the store", 30, || {
            let list = self.list();
            let last =
                list["windows"].as_array().unwrap().last().map(|window| window["last_revision"].clone());
            if last == Some(revision.into()) { Ok(()) } else { Err(list) }
        });
    }

    fn try_restore(&self, words: &str) -> (Outcome, PathBuf) {
        let target = self.path(&format!("restored-{}", fastrand::u32(..)));
        let words = format!("snapshot restore {words} --from backups -i key --data-dir {}", target.display());
        (self.keelson(&words), target)
    }

    async fn restore(&self, words: &str) -> Etcd {
        let (outcome, target) = self.try_restore(words);
        outcome.ok();
        Etcd::builder().data_dir(target).start().await
    }

    #[track_caller]
    fn refuses(&self, words: &str, code: &str) {
        let (outcome, target) = self.try_restore(words);
        outcome.exits(1).finding(code);
        assert!(!target.exists());
    }
}

fn stop(sidecar: Running) {
    run(Command::new("kill").arg(sidecar.id().to_string())).ok();
    sidecar.finish().ok();
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

async fn revision(etcd: &Etcd) -> i64 {
    etcd.member(0).await.revision().await.unwrap()
}
