//! A set of hosts, made by `tests/lab/lab`.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;

use crate::{Host, Outcome, run};

pub const EVERY_ROLE: &str = "controlplane, etcd, worker";

/// Hosts on a network with no way out. They go when this is dropped, unless `KEELSON_KEEP` is set.
///
/// One lab exists at a time: a second `start` waits until the first lab is dropped.
pub struct Lab {
    hosts: Vec<Host>,
    started: Instant,
    failed: Mutex<Vec<String>>,
    _turn: File,
}

impl Lab {
    /// Starts hosts such as `node1:appliance`, `node2` and `node3:bookworm`. With `appliance`, the image
    /// `keelson` is there, made of `KEELSON_BINARY`.
    pub fn start<const N: usize>(hosts: [&str; N]) -> (Self, [Host; N]) {
        let turn = File::create(std::env::temp_dir().join(format!("{}.lock", name()))).expect("a lock file");
        turn.lock().expect("the lab's lock");
        script(&["destroy"]).ok();
        if hosts.iter().any(|host| host.contains(":appliance") || host.contains(":loaded")) {
            script(&["image"]).ok();
        }
        let mut lab =
            Self { hosts: Vec::new(), started: Instant::now(), failed: Mutex::default(), _turn: turn };
        let hosts = lab.add(hosts);
        (lab, hosts)
    }

    /// Starts more hosts, or fresh ones in the place of destroyed ones.
    pub fn add<const N: usize>(&mut self, hosts: [&str; N]) -> [Host; N] {
        script(&[&["start"], &hosts[..]].concat()).ok();
        let hosts = hosts.map(|host| Host::named(host.split(':').next().unwrap_or(host)));
        self.hosts.retain(|old| hosts.iter().all(|new| new.name != old.name));
        self.hosts.extend(hosts.clone());
        hosts
    }

    /// The Docker network, for a container that is not a host.
    pub fn network(&self) -> String {
        name()
    }

    /// Runs `tests/lab/lab ARGS` on this lab.
    pub fn script(&self, args: &[&str]) -> Outcome {
        script(args)
    }

    /// Marks the next part of a chained scenario in the test's log.
    pub fn step(&self, title: &str) {
        eprintln!("[{:>5.1} s] {title}", self.started.elapsed().as_secs_f64());
    }

    /// A part that the later ones do not depend on. If it fails they still run, and the test fails at its end.
    pub fn check(&self, title: &str, part: impl FnOnce()) {
        self.step(title);
        if catch_unwind(AssertUnwindSafe(part)).is_err() {
            self.failed.lock().expect("nothing panics with it").push(title.to_owned());
        }
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let failed = self.failed.lock().expect("nothing panics with it").clone();
        if std::thread::panicking() || !failed.is_empty() {
            for host in &self.hosts {
                eprintln!("===== {}\n{}", host.name, host.try_sh("/lab/guest/describe 2>&1").stdout);
            }
        }
        if std::env::var_os("KEELSON_KEEP").is_some() {
            eprintln!("The hosts are kept. Remove them with: KEELSON_LAB={} tests/lab/lab destroy", name());
        } else if let Err(error) = script(&["destroy"]).result() {
            eprintln!("The hosts were not removed: {error}");
        }
        assert!(std::thread::panicking() || failed.is_empty(), "these parts failed: {failed:#?}");
    }
}

/// A `cluster.yml` for hosts and their roles, such as `(&node2, "worker")`. More top-level keys can follow it.
pub fn cluster_file(nodes: &[(&Host, &str)]) -> String {
    let mut file = "ssh_key_path: ~/.ssh/id_ed25519\nnodes:\n".to_owned();
    for (Host { name, address }, roles) in nodes {
        file += &format!(
            "  - {{address: {address}, hostname_override: {name}, user: deploy, role: [{roles}]}}\n"
        );
    }
    file
}

pub(crate) fn name() -> String {
    std::env::var("KEELSON_LAB").unwrap_or_else(|_| "keelson-test".to_owned())
}

pub(crate) fn script(args: &[&str]) -> Outcome {
    run(Command::new(script_path()).args(args).env("KEELSON_LAB", name()))
}

fn script_path() -> PathBuf {
    let here = std::env::current_dir().expect("a working directory");
    let found = here.ancestors().map(|directory| directory.join("tests/lab/lab")).find(|path| path.exists());
    found.expect("the working directory must be inside the repository")
}
