//! What was being done, and why it failed.

use std::fmt::Display;

type Cause = Box<dyn std::error::Error + Send + Sync>;

#[derive(Debug, thiserror::Error)]
#[error("cannot {doing}")]
pub(crate) struct Error {
    doing: String,
    #[source]
    cause: Cause,
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn new(doing: impl Display, cause: impl Into<Cause>) -> Self {
        Self { doing: doing.to_string(), cause: cause.into() }
    }

    pub(crate) fn text(&self) -> String {
        keelson_core::cause_chain(self)
    }
}

pub(crate) trait Doing<T> {
    /// `doing` completes "cannot …".
    fn doing(self, doing: impl Display) -> Result<T>;
}

impl<T, E: Into<Cause>> Doing<T> for Result<T, E> {
    fn doing(self, doing: impl Display) -> Result<T> {
        self.map_err(|cause| Error::new(doing, cause))
    }
}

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
