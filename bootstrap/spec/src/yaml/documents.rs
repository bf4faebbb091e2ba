//! What follows a `---`: manifests that lost their indentation, or the rest of the cluster's own keys.
//!
//! It is sorted line by line, because a `---` in the middle of a block leaves a document that does not parse.

use keelson_core::{Code, Finding};

use super::Item;
use super::parse::lone_document;
use crate::report::{Edit, Fix, OnLoss, Report, shown_key};
use crate::stray::is_clusters_key;
use crate::{keys, protection};

const WHY_UNREAD: &str = "a `---` above starts a second YAML document, and like RKE keelson reads the first";
const REMEDY: &str = "Remove that `---`. If this is an addon, indent it and its `---` under `addons: |-`.";

#[derive(Default)]
struct Rest<'a> {
    /// Line for line, and empty where a line is not the cluster's own.
    own_lines: Vec<&'a str>,
    has_other_lines: bool,
    /// The first manifest's kind that forbids something.
    guard: Option<&'a str>,
}

/// `line` is where the second document's content starts. The tree has the later keys too, where they fit in.
pub(super) fn settle(first: Item, text: &str, line: usize, report: &mut Report) -> Item {
    let lines: Vec<&str> = text.lines().collect();
    let marker = lines.iter().take(line).rposition(|line| is_marker(line)).unwrap_or(0);
    let start =
        lines[..marker].iter().rposition(|line| !is_blank(unmarked(line))).map_or(marker, |last| last + 1);
    let mut rest = Rest::default();
    for document in lines[start..].chunk_by(|_, next| !is_marker(next)) {
        rest.add(&document.iter().map(|line| unmarked(line)).collect::<Vec<_>>());
    }
    let has_own = rest.own_lines.iter().any(|line| !is_blank(line));
    let loss = match rest.guard {
        _ if has_own => Some("a part of the cluster's own keys".to_owned()),
        Some(kind) => Some(format!("a manifest of the kind {}", shown_key(kind))),
        None => None,
    };
    let message = "the file is not read from here on";
    let mut note = |note: String| report.fixes.push(Fix { path: "---".into(), line, edit: Edit::Done, note });
    let Some(loss) = loss else {
        note("Removed all from here on: a second document is not read.".into());
        report.add(
            Finding::warning(Code::ConfigExtraDocument, message)
                .line(line)
                .evidence(WHY_UNREAD)
                .remedy(REMEDY),
        );
        return first;
    };
    let joined = if has_own { join(&first, &lines[..start], &rest.own_lines) } else { None };
    note(match (&joined, rest.has_other_lines) {
        (Some(_), false) => "Removed, so the keys below it take effect. They had none in RKE.".into(),
        (Some(_), true) => "Removed, so the cluster's keys below it take effect. They had none in RKE. \
                            Given up: the manifests and all else there, which belong under `addons`."
            .into(),
        (None, _) => format!("Given up: all from here on, with {loss}. It does not fit the first document."),
    });
    if !report.on_loss.is_migration() {
        let finding = Finding::error(Code::ConfigProtectionLost, message).line(line).remedy(REMEDY);
        report.lost(finding.evidence(format!("{WHY_UNREAD}; that drops {loss}")));
    }
    // A file that is refused is joined too, so that all its nodes and faults are listed.
    joined.filter(|_| report.on_loss != OnLoss::Warn).unwrap_or(first)
}

/// As if the markers were not there, or else, where both parts have a block such as `services`, by merging.
fn join(first: &Item, above: &[&str], below: &[&str]) -> Option<Item> {
    let below = below.join("\n");
    lone_document(&format!("{}\n{below}\n", above.join("\n")))
        .or_else(|| first.merged(&lone_document(&format!("{}{below}\n", "\n".repeat(above.len())))?))
}

impl<'a> Rest<'a> {
    fn add(&mut self, document: &[&'a str]) {
        let opening = document.iter().find(|line| !is_blank(line)).copied().unwrap_or_default();
        let margin = indentation(opening);
        let field = |name: &str| {
            let block =
                document.iter().copied().take_while(|line| is_blank(line) || indentation(line) >= margin);
            let mut outermost = block.filter(|line| indentation(line) == margin);
            outermost.find_map(|line| line[margin..].strip_prefix(name))
        };
        let kind = field("kind:").map(|kind| kind.trim().trim_matches(['"', '\'']));
        let is_manifest = kind.is_some() || field("apiVersion:").is_some();
        self.guard = self.guard.or(kind.filter(|kind| protection::is_guarding_kind(kind)));
        // A document that opens with indentation or a dash goes on with the block above it.
        let mut is_own =
            !is_manifest && (margin > 0 || document.iter().any(|line| keys_in(line).any(is_clusters_key)));
        for &line in document {
            // The cluster's keys may go on after a manifest. Further in, a line shares the fate of the one above.
            let depth = indentation(line);
            if is_manifest && !is_blank(line) && (depth < margin || depth == 0) {
                is_own = keys_in(line).next().is_some_and(is_top_level_key) || (is_own && depth > 0);
            }
            self.own_lines.push(if is_own { line } else { "" });
            self.has_other_lines |= !is_own && !is_blank(line);
        }
    }
}

/// Or a key of the cluster that no manifest has, such as `backup_config`.
fn is_top_level_key(name: &str) -> bool {
    keys::find("", name).is_some() || (name.contains('_') && is_clusters_key(name))
}

/// Each word before a colon.
fn keys_in(line: &str) -> impl Iterator<Item = &str> {
    let code = line.split('#').next().unwrap_or_default();
    code.split_inclusive(':').filter_map(|part| {
        let before = part.strip_suffix(':')?.trim_end_matches([' ', '"', '\'']);
        before.rsplit(|c: char| !c.is_alphanumeric() && c != '_' && c != '-').next()
    })
}

fn indentation(line: &str) -> usize {
    line.len() - line.trim_start_matches([' ', '-']).len()
}

fn is_marker(line: &str) -> bool {
    let after = line.strip_prefix("---").or_else(|| line.strip_prefix("..."));
    after.is_some_and(|after| after.is_empty() || after.starts_with([' ', '\t']))
}

fn unmarked(line: &str) -> &str {
    if is_marker(line) { line[3..].trim_start() } else { line }
}

fn is_blank(line: &str) -> bool {
    line.trim().is_empty() || line.trim_start().starts_with('#')
}
