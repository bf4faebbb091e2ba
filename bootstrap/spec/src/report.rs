//! Collects findings, and with them the edits by which `migrate` answers them.

use std::collections::HashSet;

use keelson_core::{Code, Finding};

use crate::cursor::At;
use crate::yaml::Item;

/// Of each severity. Nobody reads more, and a hostile file could cause millions.
const MAX_FINDINGS: usize = 1000;

/// What becomes of protection that the file asks for and would not get.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum OnLoss {
    #[default]
    Refuse,
    Warn,
    /// Stray keys are moved to where they belong, if that is clear.
    Mend,
    /// Stray keys are removed.
    GiveUp,
}

impl OnLoss {
    pub fn is_migration(self) -> bool {
        matches!(self, Self::Mend | Self::GiveUp)
    }
}

#[derive(Default)]
pub(crate) struct Report {
    pub on_loss: OnLoss,
    /// A standing cluster will say which version runs, if the file does not.
    pub is_for_hosts: bool,
    /// The unknown keys that have their finding already.
    pub stray_paths: HashSet<String>,
    findings: Vec<Finding>,
    /// An anchor used by many nodes has each of its faults reported once.
    seen: HashSet<(Option<usize>, String)>,
    errors: usize,
    warnings: usize,
    pub fixes: Vec<Fix>,
    pub missing_users: Vec<MissingUser>,
    /// How many keys held an empty value.
    pub empty_keys: usize,
}

#[derive(Debug, Clone)]
pub(crate) struct MissingUser {
    pub address: String,
    pub finding: Finding,
}

pub(crate) struct Fix {
    pub path: String,
    pub line: usize,
    pub edit: Edit,
    pub note: String,
}

pub(crate) enum Edit {
    /// The key never reached the normalised tree.
    Done,
    Remove,
    Set(Item),
}

impl Report {
    pub fn new(on_loss: OnLoss) -> Self {
        Self { on_loss, ..Self::default() }
    }

    pub fn for_hosts(self) -> Self {
        Self { is_for_hosts: true, ..self }
    }

    pub fn add(&mut self, finding: Finding) {
        let count = if finding.is_error() { &mut self.errors } else { &mut self.warnings };
        if *count > MAX_FINDINGS || !self.seen.insert((finding.line, finding.message.clone())) {
            return;
        }
        *count += 1;
        self.findings.push(if *count <= MAX_FINDINGS {
            finding
        } else {
            Finding::warning(Code::ConfigTooManyFindings, "further findings are left out")
                .line(finding.line)
                .evidence(format!("{MAX_FINDINGS} of one severity are listed"))
                .remedy("Mend those that are listed, then validate again.")
        });
    }

    pub fn has_errors(&self) -> bool {
        self.errors > 0
    }

    pub fn has_room_for_warnings(&self) -> bool {
        self.warnings <= MAX_FINDINGS
    }

    pub fn fix(&mut self, at: &At, edit: Edit, note: impl Into<String>) {
        self.fixes.push(Fix { path: at.path.clone(), line: at.line, edit, note: note.into() });
    }

    /// A value that is not what its key takes. It is quoted, so the key must not be one for secrets.
    pub fn invalid(&mut self, at: &At, expected: &str) {
        match at.text() {
            Some(text) if is_placeholder(text) => self.placeholder(at, expected),
            Some(text) => self.invalid_because(at, expected, format!("it is `{}`", shown(text))),
            None => self.invalid_because(at, expected, format!("it is {}", at.describe())),
        }
    }

    pub fn invalid_because(&mut self, at: &At, expected: &str, evidence: impl Into<String>) {
        self.add(
            Finding::error(Code::ConfigInvalidValue, format!("`{}` must be {expected}", at.name()))
                .line(at.line)
                .evidence(evidence)
                .remedy(format!("Write {expected} there.")),
        );
    }

    pub fn placeholder(&mut self, at: &At, expected: &str) {
        self.add(
            Finding::error(Code::ConfigPlaceholder, format!("`{}` is still a placeholder", at.name()))
                .line(at.line)
                .evidence(format!("it is `{}`", shown(at.text().unwrap_or_default())))
                .remedy(format!("Replace it with {expected}.")),
        );
    }

    /// Reports `at` unless it is set. Its line is then that of the nearest key above it.
    pub fn require(&mut self, at: &At, remedy: &str) {
        if !at.is_set() {
            self.add(
                Finding::error(Code::ConfigMissingKey, format!("`{}` is missing", at.name()))
                    .line(at.line)
                    .evidence("the key is absent or empty")
                    .remedy(remedy),
            );
        }
    }

    pub fn require_user(&mut self, at: &At, address: &str) {
        let reported = self.findings.len();
        self.require(at, "Name the SSH user, who needs access to the Docker socket.");
        let finding = self.findings.get(reported).cloned();
        self.missing_users
            .extend(finding.map(|finding| MissingUser { address: address.to_owned(), finding }));
    }

    /// A key that has no effect. `instead` says what happens.
    pub fn ignored(&mut self, at: &At, instead: &str) {
        self.warn_ignored(at, instead);
        self.fix(at, Edit::Remove, format!("Removed. {instead}"));
    }

    pub fn warn_ignored(&mut self, at: &At, instead: &str) {
        self.add(
            Finding::warning(Code::ConfigKeyIgnored, format!("`{}` is ignored", at.name()))
                .line(at.line)
                .evidence(instead)
                .remedy("Remove the key, or let `keelson config migrate` do so."),
        );
    }

    pub fn lost(&mut self, finding: Finding) {
        self.add(if self.on_loss == OnLoss::Warn { finding.into_warning() } else { finding });
    }

    /// A key that asks for protection, `what`, and has no effect.
    pub fn not_given(&mut self, at: &At, what: &str, why: &str, remedy: &str) {
        let message = format!("`{}` asks for {what}, which the cluster would not get", at.name());
        self.lost(
            Finding::error(Code::ConfigProtectionLost, message).line(at.line).evidence(why).remedy(remedy),
        );
    }

    /// The same where a migration can only go without. `edit` takes the key away.
    pub fn give_up(&mut self, at: &At, edit: Edit, what: &str, why: &str) {
        self.not_given(at, what, why, "To go without, remove it, or let `keelson config migrate` do so.");
        self.fix(at, edit, format!("Given up: {what}. {why}"));
    }

    pub fn into_findings(mut self) -> Vec<Finding> {
        self.findings.sort_by_key(|finding| finding.line);
        self.findings
    }
}

/// Text that a template engine or the reader of a guide was meant to replace.
pub(crate) fn is_placeholder(text: &str) -> bool {
    ["${", "{{", "%{", "$("].iter().any(|mark| text.contains(mark))
        || text.starts_with('$')
        || (text.len() > 2 && text.starts_with('%') && text.ends_with('%'))
        || (text.contains('<') && text.contains('>'))
}

/// A value as a finding may quote it: its first word, since a slip in indentation joins the next lines to
/// it, and without the password that a URL may hold.
pub(crate) fn shown(text: &str) -> String {
    const MAX_CHARS: usize = 64;
    let bracketed = [("<", ">"), ("{{", "}}")]
        .iter()
        .find_map(|(open, close)| text.starts_with(open).then(|| Some(text.find(close)? + close.len()))?);
    let (hidden, text) = match text.rsplit_once('@') {
        Some((_, host)) if bracketed.is_none() => ("…@", host),
        _ => ("", text),
    };
    let end = bracketed.or_else(|| text.find(char::is_whitespace)).unwrap_or(text.len());
    let word: String = text[..end].chars().take(MAX_CHARS).take_while(|c| !c.is_control()).collect();
    format!("{hidden}{word}{}", if word.len() < text.len() { "…" } else { "" })
}

/// A key as a finding may quote it. With a space missing, `password:text` is all key.
pub(crate) fn shown_key(key: &str) -> String {
    const MAX_CHARS: usize = 63;
    let name: String =
        key.chars().take(MAX_CHARS).take_while(|c| c.is_alphanumeric() || "_-./".contains(*c)).collect();
    if name.len() < key.len() { format!("{name}…") } else { name }
}
