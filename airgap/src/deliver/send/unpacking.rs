//! Sees whether a host is still unpacking images. Docker's own stream is silent about that when its images are in
//! containerd, so this goes by the bytes that the two write.

use std::pin::Pin;
use std::time::Duration;

use futures::future::join_all;
use keelson_core::{Advance, Effort, Finding, Lookout, Subject};
use keelson_host::Probe;

const UNPACKERS: [&str; 2] = ["dockerd", "containerd"];
const WINDOW: Duration = Duration::from_secs(4);
/// Within the window. Their logs and their answers to us are far less.
const LEAST_BYTES: u64 = 128 << 10;
/// The probe works on each request in a thread of its own.
const READS_AT_ONCE: usize = 32;

pub struct Unpacking(pub Probe);

impl Lookout for Unpacking {
    fn look<'a>(&'a self, _: &'a Subject) -> Pin<Box<dyn Future<Output = Effort> + Send + 'a>> {
        Box::pin(self.effort())
    }
}

impl Unpacking {
    async fn effort(&self) -> Effort {
        let mut effort = Effort::default();
        match self.written_in_window().await {
            Ok(bytes) if bytes >= LEAST_BYTES => {
                effort.advance =
                    Some(Advance { ago: Duration::ZERO, what: "the host is unpacking".to_owned() });
            }
            Ok(_) => {}
            Err(finding) => {
                effort.unseen.push(format!("whether the host unpacks is unknown: {}", finding.message))
            }
        }
        effort
    }

    async fn written_in_window(&self) -> Result<u64, Finding> {
        let mut entries = self.0.list("/proc").await?;
        entries.retain(|entry| entry.name.parse::<u32>().is_ok());
        let mut measures = Vec::new();
        for batch in entries.chunks(READS_AT_ONCE) {
            let mut reads = Vec::new();
            for entry in batch {
                reads.push(self.if_unpacker(entry.name.clone()));
            }
            let unpackers = join_all(reads).await;
            for pid in unpackers.into_iter().flatten() {
                measures.push(self.growth(pid));
            }
        }
        let grown = join_all(measures).await;
        grown.into_iter().try_fold(0, |sum: u64, bytes| Ok(sum.saturating_add(bytes?)))
    }

    /// A process whose name cannot be read has ended.
    async fn if_unpacker(&self, pid: String) -> Option<String> {
        let name = self.0.read(&format!("/proc/{pid}/comm")).await.ok()??;
        let is_unpacker = UNPACKERS.iter().any(|unpacker| unpacker.as_bytes() == name.trim_ascii_end());
        is_unpacker.then_some(pid)
    }

    async fn growth(&self, pid: String) -> Result<u64, Finding> {
        let path = format!("/proc/{pid}/io");
        let before = self.0.read(&path).await?.unwrap_or_default();
        tokio::time::sleep(WINDOW).await;
        let after = self.0.read(&path).await?.unwrap_or_default();
        Ok(written_between(&before, &after).unwrap_or(0))
    }
}

/// Takes two readings of `/proc/PID/io`. `None` if the process was gone at either.
fn written_between(before: &[u8], after: &[u8]) -> Option<u64> {
    let written = |io: &[u8]| {
        std::str::from_utf8(io)
            .ok()?
            .lines()
            .find_map(|line| line.strip_prefix("wchar: ")?.parse::<u64>().ok())
    };
    written(after)?.checked_sub(written(before)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bytes_written_between_two_readings_count() {
        let (before, after) = (b"rchar: 1\nwchar: 700\nsyscr: 2\n", b"rchar: 9000\nwchar: 1000\nsyscr: 3\n");
        assert_eq!(written_between(before, after), Some(300));
        assert_eq!([written_between(b"", after), written_between(before, b"")], [None, None]);
    }
}
