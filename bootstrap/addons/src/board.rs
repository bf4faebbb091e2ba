//! What else is going on in a run. Addons name no dependencies, so whatever is still coming up may be
//! what a crashing pod or a refused object is waiting for.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Activity {
    /// Held up by something. It excuses nobody, so two broken things cannot wait for each other.
    Blocked,
    Coming,
    /// A Job runs or an image is pulled.
    Working,
}

#[derive(Default)]
pub(crate) struct Board {
    tasks: Mutex<HashMap<usize, Activity>>,
    next: AtomicUsize,
}

impl Board {
    pub fn enter(&self, activity: Activity) -> Task<'_> {
        let task = Task { board: self, key: self.next.fetch_add(1, Ordering::Relaxed) };
        task.set(activity);
        task
    }

    fn tasks(&self) -> MutexGuard<'_, HashMap<usize, Activity>> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The pause for each task that gives about one request every `pause` in all.
    pub fn share(&self, pause: Duration) -> Duration {
        pause
            .saturating_mul(u32::try_from(self.tasks().len()).unwrap_or(u32::MAX))
            .min(Duration::from_secs(3))
    }
}

/// A place on the board, given up when dropped.
pub(crate) struct Task<'a> {
    board: &'a Board,
    key: usize,
}

impl Task<'_> {
    pub fn set(&self, activity: Activity) {
        self.board.tasks().insert(self.key, activity);
    }

    /// The busiest of the other tasks.
    pub fn others(&self) -> Activity {
        let tasks = self.board.tasks();
        let others = tasks.iter().filter(|(key, _)| **key != self.key);
        others.map(|(_, activity)| *activity).max().unwrap_or(Activity::Blocked)
    }
}

impl Drop for Task<'_> {
    fn drop(&mut self) {
        self.board.tasks().remove(&self.key);
    }
}
