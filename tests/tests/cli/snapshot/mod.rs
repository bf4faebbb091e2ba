//! `snapshot save`, `list`, `prune`, `verify`, `inspect` and `schedule`, against real etcd and MinIO.

mod faults;
mod forms;
mod leaks;
mod log;
mod losses;
mod s3;
mod sidecar;
mod storm;

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use keelson_etcd_fixture::Etcd;
use keelson_tests::{Minio, Outcome, Running, keelson, run};
use serde_json::Value;
use tempfile::TempDir;

/// An operator's working directory and environment.
struct Desk {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
}

impl Desk {
    fn new() -> Self {
        let desk = Self { folder: TempDir::new().unwrap(), variables: Vec::new() };
        fs::create_dir(desk.path("tmp")).unwrap();
        desk
    }

    fn with(minio: &Minio) -> Self {
        Self { variables: minio.variables().into(), ..Self::new() }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `keelson snapshot WORDS --output json`.
    fn command(&self, words: &str) -> Command {
        let mut command = keelson();
        command.arg("snapshot").args(words.split_whitespace()).args(["--output", "json"]);
        for proxy in ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"] {
            command.env_remove(proxy).env_remove(proxy.to_lowercase());
        }
        command.current_dir(&self.folder).env("HOME", self.folder.path()).env("TMPDIR", self.path("tmp"));
        command.envs(self.variables.clone());
        command
    }

    fn run(&self, words: &str) -> Outcome {
        run(&mut self.command(words))
    }

    fn start(&self, words: &str) -> Running {
        Running::start(&mut self.command(words))
    }

    #[track_caller]
    fn json(&self, words: &str) -> Value {
        self.run(words).exits(0).json()
    }

    #[track_caller]
    fn sh(&self, script: &str) -> String {
        let mut shell = Command::new("bash");
        run(shell.args(["-euo", "pipefail", "-c", script]).current_dir(&self.folder)).ok()
    }

    /// Makes an identity file with the stock program, and gives its recipient.
    fn new_key(&self, file: &str) -> String {
        self.sh(&format!("age-keygen -o {file} && age-keygen -y {file}"))
    }

    /// Oldest first.
    #[track_caller]
    fn listed(&self, store: &str) -> Vec<String> {
        let report = self.json(&format!("list --from {store}"));
        report["snapshots"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["name"].as_str().unwrap().to_owned())
            .collect()
    }

    fn files(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).into_iter().flatten();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}

fn flags(etcd: &Etcd) -> String {
    etcd.flags().join(" ")
}

fn signal(process: &Running, name: &str) {
    run(Command::new("bash").args(["-c", &format!("kill -{name} {}", process.id())])).ok();
}

fn holds(condition: bool, otherwise: impl std::fmt::Debug) -> Result<(), String> {
    if condition { Ok(()) } else { Err(format!("{otherwise:?}")) }
}
