//! A running `snapshot schedule`.

use std::path::Path;
use std::process::Command;

use keelson_tests::{Minio, Running, eventually, free_port, keelson, run};

/// Nobody has the secret key, so what is encrypted to it is not read back.
pub const RECIPIENT: &str = "age18rkus9trfuqj2pamm9l3rhcgh9mjwwh4gck6hw4rpygpy9h3rqjshqn9ad";

/// Dropping it kills it.
pub struct Sidecar {
    process: Running,
    port: u16,
}

impl Sidecar {
    /// With `minio`, it has that server's credentials and encrypts.
    pub fn start(folder: &Path, words: &str, minio: Option<&Minio>) -> Self {
        let (mut command, port) = (keelson(), free_port());
        command.current_dir(folder).args(["snapshot", "schedule", "--listen", &format!("127.0.0.1:{port}")]);
        if let Some(minio) = minio {
            command.envs(minio.variables()).args(["--recipient", RECIPIENT]);
        }
        Self { process: Running::start(command.args(words.split_whitespace())), port }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// One value for each store that reports it.
    pub fn metric(&self, name: &str) -> Vec<f64> {
        let url = format!("http://127.0.0.1:{}/metrics", self.port);
        let text = run(Command::new("curl").args(["-s", "--noproxy", "*", &url])).stdout;
        let series = text.lines().filter(|line| line.starts_with(name));
        series.filter_map(|line| line.rsplit(' ').next()?.parse().ok()).collect()
    }

    pub fn until_recording(&self) {
        eventually("recording", 60, || {
            let output = self.process.output();
            if output.contains("recording changes") { Ok(()) } else { Err(output) }
        });
    }

    pub fn until_stored(&self, revision: i64, stores: usize) {
        eventually("the revision in every store", 600, || {
            let is_stored = self.metric("keelson_changes_stored_revision") == vec![revision as f64; stores];
            if is_stored { Ok(()) } else { Err(self.process.output()) }
        });
    }

    pub fn signal(&self, name: &str) {
        run(Command::new("kill").arg(format!("-{name}")).arg(self.id().to_string())).ok();
    }

    /// Gives its log.
    pub fn stop(self) -> String {
        self.signal("TERM");
        self.process.finish().exits(0).to_string()
    }
}
