//! The run's lock on one host: an `flock`, which the kernel frees when the probe dies.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use keelson_host::Lock;

use super::locked;

/// The probe of a run that was just killed needs a moment to notice.
const PATIENCE: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(20);

pub struct RunLock {
    path: PathBuf,
    held: Mutex<Option<File>>,
}

impl RunLock {
    pub fn at(path: &Path) -> Self {
        Self { path: path.into(), held: Mutex::default() }
    }

    pub fn take(&self, holder: &str) -> io::Result<Lock> {
        let mut held = locked(&self.held);
        let started = Instant::now();
        while held.is_none() {
            let mut file = OpenOptions::new().append(true).create(true).mode(0o600).open(&self.path)?;
            match file.try_lock() {
                // The last holder unlinks the file, and a lock on an unlinked one excludes nobody.
                Ok(()) if file.metadata()?.nlink() == 0 => {}
                Ok(()) => {
                    file.set_len(0)?;
                    file.write_all(holder.as_bytes())?;
                    *held = Some(file);
                }
                Err(TryLockError::WouldBlock) if started.elapsed() < PATIENCE => std::thread::sleep(PAUSE),
                Err(TryLockError::WouldBlock) => {
                    let holder = fs::read_to_string(&self.path).ok().filter(|holder| !holder.is_empty());
                    return Ok(Lock::Busy { holder: holder.unwrap_or_else(|| "another run".into()) });
                }
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
        Ok(Lock::Held)
    }

    pub fn release(&self) {
        if let Some(_file) = locked(&self.held).take() {
            fs::remove_file(&self.path).ok();
        }
    }
}
