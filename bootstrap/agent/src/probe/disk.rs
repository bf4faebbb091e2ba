//! The size and speed of the file system under a path.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use keelson_host::{Disk, FsyncLatency};
use nix::fcntl::OFlag;
use nix::sys::statvfs::{FsFlags, statvfs};

/// A typical entry of etcd's log.
const RECORD: [u8; 2300] = [0x6b; 2300];
/// A throttled disk serves a burst at full speed, so a few samples would flatter it.
const SAMPLES: u32 = 40;
/// A disk that is clearly fast enough is not measured for longer.
const BRIEFLY: Duration = Duration::from_millis(150);
const CLEARLY_FAST: Duration = Duration::from_millis(5);
const AT_MOST: Duration = Duration::from_millis(1500);

fn nearest_directory(path: &Path) -> &Path {
    path.ancestors().find(|ancestor| ancestor.is_dir()).unwrap_or(path)
}

#[allow(clippy::useless_conversion, reason = "these are narrower on some targets")]
pub fn describe(path: &Path) -> io::Result<Disk> {
    let directory = nearest_directory(path);
    let stat = statvfs(directory)?;
    let block = u64::from(stat.fragment_size());
    Ok(Disk {
        device: directory.metadata()?.dev(),
        free: u64::from(stat.blocks_available()).saturating_mul(block),
        total: u64::from(stat.blocks()).saturating_mul(block),
        free_inodes: stat.files_available().into(),
        total_inodes: stat.files().into(),
        read_only: stat.flags().contains(FsFlags::ST_RDONLY),
        no_exec: stat.flags().contains(FsFlags::ST_NOEXEC),
    })
}

pub fn fsync_latency(path: &Path) -> io::Result<FsyncLatency> {
    let mut file = nameless_file(nearest_directory(path))?;
    // The first sync also pays for making the file, and for what others left in the journal.
    file.write_all(&RECORD)?;
    file.sync_data()?;
    let started = Instant::now();
    let mut latency = FsyncLatency::default();
    loop {
        let before = Instant::now();
        file.write_all(&RECORD)?;
        file.sync_data()?;
        latency.worst = latency.worst.max(before.elapsed());
        latency.samples += 1;
        let elapsed = started.elapsed();
        latency.mean = elapsed / latency.samples;
        let budget = if latency.mean < CLEARLY_FAST { BRIEFLY } else { AT_MOST };
        if latency.samples >= SAMPLES || elapsed > budget {
            return Ok(latency);
        }
    }
}

fn nameless_file(directory: &Path) -> io::Result<File> {
    let options = || OpenOptions::new().write(true).mode(0o600).clone();
    options().custom_flags(OFlag::O_TMPFILE.bits()).open(directory).or_else(|_| {
        let path = directory.join(format!(".keelson-fsync-{:08x}", fastrand::u32(..)));
        let file = options().create_new(true).open(&path)?;
        std::fs::remove_file(path).map(|()| file)
    })
}
