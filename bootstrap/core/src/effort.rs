//! What the hosts are doing about a wait that shows no progress, and whether that is a reason to wait on.

use std::pin::Pin;
use std::time::Duration;

/// Looks at the hosts. That takes seconds, so a wait asks only when its deadline is about to lapse.
pub trait Lookout: Send + Sync {
    fn look<'a>(&'a self, subject: &'a Subject) -> Pin<Box<dyn Future<Output = Effort> + Send + 'a>>;
}

/// What a wait is for.
#[derive(Debug, Clone, Default)]
pub struct Subject {
    /// `None` for the cluster as a whole.
    pub host: Option<String>,
    pub container: Option<String>,
}

#[derive(Debug, Clone, Default)]
pub struct Effort {
    pub advance: Option<Advance>,
    /// The process in the subject's container.
    pub awaited: Option<Process>,
    /// The hosts on which the other components lack processor time.
    pub starved: Vec<StarvedHost>,
    /// What could not be looked at, and why.
    pub unseen: Vec<String>,
}

/// Progress that the wait's own looks do not show.
#[derive(Debug, Clone)]
pub struct Advance {
    pub ago: Duration,
    pub what: String,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Process {
    pub load: Load,
    /// Since it started.
    pub processor_time: Duration,
}

#[derive(Debug, Clone)]
pub struct StarvedHost {
    pub name: String,
    pub load: Load,
}

/// The mean numbers of threads that were on a processor, and in line for one, over a few seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Load {
    pub running: f64,
    pub waiting: f64,
}

impl Load {
    /// A component that only retries or answers probes wants a tenth of a processor at most.
    fn is_at_work(self) -> bool {
        self.running + self.waiting >= 0.5
    }

    /// Several threads stand in line, or one gets next to nothing. An idle node's components reach neither, even
    /// on a machine that others keep busy.
    pub fn is_starved(self) -> bool {
        (self.waiting >= 2.0 && self.waiting >= self.running)
            || (self.waiting >= 0.8 && self.waiting >= 10.0 * self.running)
    }
}

impl std::fmt::Display for Load {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "threads running {:.2}, in line {:.2}", self.running, self.waiting)
    }
}

/// A reason to wait on although nothing moves.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Excuse {
    /// The awaited process has not had a deadline's worth of processor time yet.
    Computing,
    /// Says who lacks processor time.
    Starved(String),
}

impl Effort {
    /// `has_time_left` is false once the awaited process has had a deadline's worth of processor time: it spins.
    pub(crate) fn excuse(&self, has_time_left: bool) -> Option<Excuse> {
        let own = self.awaited.map(|process| process.load);
        // One that has not even asked for a processor is frozen, and nobody else's load explains that.
        if own == Some(Load::default()) {
            return None;
        }
        let at_work = own.filter(|load| has_time_left && load.is_at_work());
        if let Some(load) = at_work.filter(|load| load.waiting > load.running) {
            return Some(Excuse::Starved(format!("it waits for a processor ({load})")));
        }
        match self.starved.first() {
            Some(StarvedHost { name, load }) => {
                Some(Excuse::Starved(format!("the components on {name} wait for a processor ({load})")))
            }
            None => at_work.map(|_| Excuse::Computing),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_node_on_a_loaded_machine_is_not_starved() {
        let is_starved = |running, waiting| Load { running, waiting }.is_starved();
        assert!(!is_starved(0.2, 1.0) && !is_starved(0.001, 0.05) && !is_starved(6.0, 2.5));
        assert!(is_starved(0.9, 3.0) && is_starved(0.02, 0.98));
    }
}
