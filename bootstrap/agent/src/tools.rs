//! Running the runtime's programs, which need nothing of the host's.

use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::io::AsyncWriteExt;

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
        printed(program, args, &self.output(program, args, input).await?)
    }

    async fn output(&self, program: &str, args: &[&str], input: &str) -> Result<Output> {
        let failure = cannot_run(program, args);
        let mut command = tokio::process::Command::from(self.command(program));
        command.args(args).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.kill_on_drop(true).spawn().context(failure.clone())?;
        let stdin = child.stdin.take();
        let feed = async {
            if let Some(mut stdin) = stdin {
                // A program that stops reading says why in its own output.
                let _ = stdin.write_all(input.as_bytes()).await;
            }
        };
        let both = async { tokio::join!(feed, child.wait_with_output()).1 };
        tokio::time::timeout(LONGEST_RUN, both).await.context(failure.clone())?.context(failure)
    }

    /// One transaction: all of the script takes effect, or none.
    pub(crate) async fn nft(&self, script: &str) -> Result<()> {
        self.run("nft", &["-f", "-"], script).await.map(drop)
    }

    /// `None` if there is no such table.
    pub(crate) async fn nft_table(&self, table: &str) -> Result<Option<String>> {
        self.nft_list(&[&format!("list table {table}")]).await
    }

    /// The same without the elements of its sets.
    pub(crate) async fn nft_outline(&self, table: &str) -> Result<Option<String>> {
        self.nft_list(&["--terse", &format!("list table {table}")]).await
    }

    /// The outline, with the handle of each rule.
    pub(crate) async fn nft_handles(&self, table: &str) -> Result<Option<String>> {
        self.nft_list(&["--terse", "--handle", &format!("list table {table}")]).await
    }

    pub(crate) async fn nft_chain(&self, table: &str, chain: &str) -> Result<Option<String>> {
        self.nft_list(&["--terse", &format!("list chain {table} {chain}")]).await
    }

    async fn nft_list(&self, args: &[&str]) -> Result<Option<String>> {
        let output = self.output("nft", args, "").await?;
        if !output.status.success() && means_absent(&String::from_utf8_lossy(&output.stderr)) {
            return Ok(None);
        }
        printed("nft", args, &output).map(Some)
    }

    pub(crate) async fn delete_nft_table(&self, table: &str) -> Result<()> {
        match self.nft_outline(table).await? {
            Some(_) => self.nft(&format!("delete table {table}\n")).await,
            None => Ok(()),
        }
    }
}

fn cannot_run(program: &str, args: &[&str]) -> String {
    format!("cannot run `{program} {}`", args.join(" "))
}

fn printed(program: &str, args: &[&str], output: &Output) -> Result<String> {
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let said: String = String::from_utf8_lossy(&output.stderr).trim().chars().take(600).collect();
    Err(anyhow!("{}: {}: {said}", cannot_run(program, args), output.status))
}

/// `nft` has one exit code for every failure, and never translates its messages. A kernel without netfilter's
/// netlink interface holds no table either.
fn means_absent(complaint: &str) -> bool {
    complaint.starts_with("Error:") && complaint.contains("No such file or directory")
        || complaint.contains("Protocol not supported")
}

/// The iptables programs for `family` (`ip` or `ip6`) whose rules the kernel may hold.
///
/// Running a legacy one loads its tables, so it is named only where they are loaded already.
pub(crate) fn iptables_backends(family: &str) -> Vec<String> {
    let loaded = std::fs::read_to_string(format!("/proc/net/{family}_tables_names")).unwrap_or_default();
    let legacy = (!loaded.is_empty()).then(|| format!("{family}tables-legacy"));
    std::iter::once(format!("{family}tables")).chain(legacy).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_listing_that_failed_is_not_a_missing_table() {
        assert!(means_absent("Error: No such file or directory\nlist table ip keelson\n"));
        assert!(!means_absent("Error: cache initialization failed: Operation not permitted"));
        assert!(!means_absent("nft: error while loading shared libraries: No such file or directory"));
        assert!(!means_absent(""));
    }
}
