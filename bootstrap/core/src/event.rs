//! How libraries report progress without printing.

use std::sync::Arc;

use crate::Finding;

#[derive(Debug, Clone, PartialEq)]
pub enum Event {
    /// Something began or ended: worth a line in a log.
    Step { host: Option<String>, text: String },
    /// What is going on right now. The next event of the same host replaces it.
    Status { host: Option<String>, text: String },
    /// A status with a measure: `done` of `total` bytes.
    Transfer { host: Option<String>, what: String, done: u64, total: u64 },
    /// A finding that does not stop the run.
    Warning(Finding),
}

/// Where events go. Cheap to clone.
#[derive(Clone)]
pub struct Events {
    sink: Arc<dyn Fn(Event) + Send + Sync>,
    host: Option<String>,
}

impl Events {
    pub fn new(sink: impl Fn(Event) + Send + Sync + 'static) -> Self {
        Self { sink: Arc::new(sink), host: None }
    }

    pub fn discard() -> Self {
        Self::new(|_| {})
    }

    /// The same sink, with events attributed to one host.
    pub fn on(&self, host: &str) -> Self {
        Self { sink: self.sink.clone(), host: Some(host.to_owned()) }
    }

    pub fn host(&self) -> Option<&str> {
        self.host.as_deref()
    }

    pub fn step(&self, text: impl Into<String>) {
        (self.sink)(Event::Step { host: self.host.clone(), text: text.into() });
    }

    pub fn status(&self, text: impl Into<String>) {
        (self.sink)(Event::Status { host: self.host.clone(), text: text.into() });
    }

    pub fn transfer(&self, what: &str, done: u64, total: u64) {
        (self.sink)(Event::Transfer {
            host: self.host.clone(),
            what: what.to_owned(),
            done,
            total: total.max(done),
        });
    }

    pub fn warn(&self, finding: Finding) {
        (self.sink)(Event::Warning(finding.into_warning()));
    }
}
