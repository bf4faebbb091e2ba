//! A finding is what an operator reads when something is wrong.

use std::fmt;

use serde::Serialize;

use crate::Code;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

/// One cause, where it is, what shows it, and what to do about it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub code: Code,
    pub severity: Severity,
    pub host: Option<String>,
    pub component: Option<String>,
    pub message: String,
    pub evidence: String,
    pub remedy: String,
    /// The line of `cluster.yml`, or of the file that the message names.
    pub line: Option<usize>,
}

impl Finding {
    pub fn error(code: Code, message: impl Into<String>) -> Self {
        Self {
            code,
            severity: Severity::Error,
            host: None,
            component: None,
            message: message.into(),
            evidence: String::new(),
            remedy: String::new(),
            line: None,
        }
    }

    pub fn warning(code: Code, message: impl Into<String>) -> Self {
        Self::error(code, message).into_warning()
    }

    pub fn into_warning(self) -> Self {
        Self { severity: Severity::Warning, ..self }
    }

    pub fn host(self, host: impl Into<String>) -> Self {
        Self { host: Some(host.into()), ..self }
    }

    pub fn component(self, component: impl Into<String>) -> Self {
        Self { component: Some(component.into()), ..self }
    }

    pub fn evidence(self, evidence: impl Into<String>) -> Self {
        Self { evidence: evidence.into(), ..self }
    }

    /// Takes an error and all of its sources as the evidence.
    pub fn caused_by(self, error: &dyn std::error::Error) -> Self {
        self.evidence(cause_chain(error))
    }

    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: remedy.into(), ..self }
    }

    pub fn line(self, line: impl Into<Option<usize>>) -> Self {
        Self { line: line.into(), ..self }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let severity = if self.is_error() { "error" } else { "warning" };
        write!(f, "{severity}[{}]: ", self.code)?;
        if let Some(host) = &self.host {
            write!(f, "{host}: ")?;
        }
        if let Some(line) = self.line {
            write!(f, "line {line}: ")?;
        }
        write!(f, "{}", self.message)?;
        for (label, text) in [("evidence", &self.evidence), ("remedy", &self.remedy)] {
            if !text.is_empty() {
                write!(f, "\n  {label}: {}", text.trim_end().replace('\n', "\n    "))?;
            }
        }
        Ok(())
    }
}

impl std::error::Error for Finding {}

/// Why an operation did not finish: every host's findings, the root cause first.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Failure {
    pub findings: Vec<Finding>,
    /// The request itself is at fault and nothing was changed.
    pub bad_input: bool,
}

impl Failure {
    pub fn bad_input(failure: impl Into<Failure>) -> Self {
        Self { bad_input: true, ..failure.into() }
    }
}

impl From<Finding> for Failure {
    fn from(finding: Finding) -> Self {
        vec![finding].into()
    }
}

impl From<Vec<Finding>> for Failure {
    fn from(findings: Vec<Finding>) -> Self {
        Self { findings, bad_input: false }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let findings: Vec<_> = self.findings.iter().map(Finding::to_string).collect();
        f.write_str(&findings.join("\n"))
    }
}

impl std::error::Error for Failure {}

/// An error and its sources on one line. Some libraries repeat a source in their own text; it is given once.
pub fn cause_chain(error: &dyn std::error::Error) -> String {
    let mut text = error.to_string();
    let mut source = error.source();
    while let Some(cause) = source {
        let part = cause.to_string();
        if !text.contains(&part) {
            text = format!("{text}: {part}");
        }
        source = cause.source();
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_always_has_the_promised_fields() {
        let json = serde_json::to_value(Finding::error(Code::Internal, "it broke")).unwrap();
        for field in ["code", "severity", "host", "message", "evidence", "remedy", "line"] {
            assert!(json.get(field).is_some(), "{field}");
        }
        assert_eq!(json["severity"], "error");
    }

    #[test]
    fn text_names_host_line_evidence_and_remedy() {
        let finding = Finding::warning(Code::Internal, "odd").host("a").line(3).evidence("x\ny").remedy("z");
        assert_eq!(
            finding.to_string(),
            "warning[internal]: a: line 3: odd\n  evidence: x\n    y\n  remedy: z"
        );
    }
}
