//! An archive on its way to several stores. Each follows the file at its own pace, so a slow store holds up
//! neither etcd nor the others, and can start again. The file has no name, so a kill leaves nothing.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use keelson_format::Summary;

pub(crate) struct Spool {
    file: File,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    length: u64,
    verified: Option<Summary>,
    failed: bool,
}

impl Spool {
    pub fn new(file: File) -> Arc<Self> {
        Arc::new(Self { file, state: Mutex::default(), changed: Condvar::new() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state());
        self.changed.notify_all();
    }

    pub fn writer(self: &Arc<Self>) -> impl Write + Send + use<> {
        Writer(self.clone())
    }

    /// Only after this do followers reach an end.
    pub fn complete(&self, summary: Summary) {
        self.change(|state| state.verified = Some(summary));
    }

    pub fn summary(&self) -> Option<Summary> {
        self.state().verified.clone()
    }

    /// Ends every follower in an error.
    pub fn fail(&self) {
        self.change(|state| state.failed = true);
    }

    pub fn follow(self: &Arc<Self>) -> impl BufRead + Send + use<> {
        BufReader::with_capacity(256 << 10, Follower { spool: self.clone(), offset: 0 })
    }
}

struct Writer(Arc<Spool>);

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = (&self.0.file).write(bytes)?;
        self.0.change(|state| state.length += written as u64);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Follower {
    spool: Arc<Spool>,
    offset: u64,
}

impl Read for Follower {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let idle =
            |state: &mut State| state.length == self.offset && state.verified.is_none() && !state.failed;
        let state =
            self.spool.changed.wait_while(self.spool.state(), idle).unwrap_or_else(PoisonError::into_inner);
        if state.failed {
            return Err(io::Error::other("the snapshot was abandoned"));
        }
        let length = (state.length - self.offset).min(buffer.len() as u64) as usize;
        drop(state);
        self.spool.file.read_exact_at(&mut buffer[..length], self.offset)?;
        self.offset += length as u64;
        Ok(length)
    }
}
