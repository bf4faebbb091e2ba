//! Logging for loops that try again.

/// A problem that a loop meets again and again, logged only when it comes, changes or goes.
#[derive(Debug, Default)]
pub(crate) struct Trouble(Option<String>);

impl Trouble {
    pub(crate) fn note(&mut self, subject: &str, now: Option<String>) {
        match &now {
            _ if now == self.0 => {}
            Some(problem) => tracing::warn!(target: "keelson_agent", "{subject}: {problem}"),
            None => tracing::info!(target: "keelson_agent", "{subject}: working"),
        }
        self.0 = now;
    }
}
