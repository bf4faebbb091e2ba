//! Running the runtime's programs, which need nothing of the host's.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use tokio::io::AsyncWriteExt;

use crate::error::{Doing, Error, Result};

/// A link to the programs of the agent's runtime, at a path that people can remember too.
pub(crate) const BIN: &str = "/run/keelson/bin";
/// Comes after the runtime's own programs, for `modprobe`, `mkfs`, `mount.nfs` and the like.
const HOST_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// Far more than any of these needs; it keeps one that hangs from stopping repairs for good.
const LONGEST_RUN: Duration = Duration::from_secs(60);

#[derive(Debug, Clone)]
pub(crate) struct Tools {
    /// The runtime's path under `/run`, which its programs are linked for.
    pub home: PathBuf,
}

impl Tools {
    pub(crate) fn command(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env("PATH", format!("{}/bin:{HOST_PATH}", self.home.display()));
        command.env("XTABLES_LIBDIR", self.home.join("lib/xtables"));
        command
    }

    /// Gives the program's output, or what it complained of.
    pub(crate) async fn run(&self, program: &str, args: &[&str], input: &str) -> Result<String> {
        let doing = format!("run `{program} {}`", args.join(" "));
        let mut command = tokio::process::Command::from(self.command(program));
        command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().doing(&doing)?;
        let stdin = child.stdin.take();
        let feed = async {
            if let Some(mut stdin) = stdin {
                // A program that stops reading says why in its own output.
                let _ = stdin.write_all(input.as_bytes()).await;
            }
        };
        let both = async { tokio::join!(feed, child.wait_with_output()).1 };
        let output = tokio::time::timeout(LONGEST_RUN, both).await.doing(&doing)?.doing(&doing)?;
        if output.status.success() {
            return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
        }
        let said: String = String::from_utf8_lossy(&output.stderr).trim().chars().take(600).collect();
        Err(Error::new(doing, format!("{}: {said}", output.status)))
    }

    /// One transaction: all of the script takes effect, or none.
    pub(crate) async fn nft(&self, script: &str) -> Result<()> {
        self.run("nft", &["-f", "-"], script).await.map(drop)
    }

    /// A table without the elements of its sets, or `None` if it cannot be listed.
    pub(crate) async fn nft_outline(&self, table: &str) -> Option<String> {
        self.run("nft", &["--terse", &format!("list table {table}")], "").await.ok()
    }

    pub(crate) async fn delete_nft_table(&self, table: &str) -> Result<()> {
        match self.nft_outline(table).await {
            Some(_) => self.nft(&format!("delete table {table}\n")).await,
            None => Ok(()),
        }
    }
}

/// The iptables programs for `family` (`ip` or `ip6`) whose rules the kernel may hold.
///
/// Running a legacy one loads its tables, so it is named only where they are loaded already.
pub(crate) fn iptables_backends(family: &str) -> Vec<String> {
    let loaded = std::fs::read_to_string(format!("/proc/net/{family}_tables_names")).unwrap_or_default();
    let legacy = (!loaded.is_empty()).then(|| format!("{family}tables-legacy"));
    std::iter::once(format!("{family}tables")).chain(legacy).collect()
}
