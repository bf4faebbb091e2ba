//! Ctrl-C and `docker stop`.

use std::sync::atomic::{AtomicBool, Ordering};

use tokio::signal::unix::{SignalKind, signal};

static LEFT_TO_COMMAND: AtomicBool = AtomicBool::new(false);

/// For a command that listens itself, to finish what it is writing.
pub fn leave_to_command() {
    LEFT_TO_COMMAND.store(true, Ordering::Relaxed);
}

/// The kernel drops a signal for a container's first process unless that listens for it. This gives
/// it the usual end, which every command survives: it is run again.
pub fn end_as_usual() {
    for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
        if let Some(mut listener) = (std::process::id() == 1).then(|| signal(kind).ok()).flatten() {
            tokio::spawn(async move {
                if listener.recv().await.is_some() && !LEFT_TO_COMMAND.load(Ordering::Relaxed) {
                    std::process::exit(128 + kind.as_raw_value());
                }
            });
        }
    }
}
