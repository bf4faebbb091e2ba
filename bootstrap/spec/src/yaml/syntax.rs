//! Names what happened to a file that does not parse. No value is ever quoted: any may be a secret.

use keelson_core::{Code, Finding};
use serde_saphyr::granit_parser::{ErrorKind, ScanError};

const TYPOGRAPHIC_QUOTES: [char; 9] = ['“', '”', '‘', '’', '„', '‟', '«', '»', '″'];
const ODD_SPACES: [char; 9] = [
    '\u{a0}', '\u{2002}', '\u{2003}', '\u{2007}', '\u{2009}', '\u{200b}', '\u{202f}', '\u{3000}', '\u{feff}',
];

/// What a web page or a wrong encoding did to a scalar that parses all the same.
pub(super) fn damage(text: &str, plain: bool) -> Option<Finding> {
    if text.is_ascii() {
        return None;
    }
    if text.contains(char::REPLACEMENT_CHARACTER) {
        return Some(
            Finding::error(Code::ConfigEncoding, "a value is not valid UTF-8")
                .evidence("it holds bytes of another encoding, such as Windows-1252")
                .remedy("Save the file as UTF-8, and retype any quotes or accented letters there."),
        );
    }
    if !plain {
        return None;
    }
    if text.starts_with(TYPOGRAPHIC_QUOTES) {
        return Some(typographic_quotes());
    }
    let is_marker = text.starts_with(['–', '—', '•']);
    let odd = text.chars().find(|c| ODD_SPACES.contains(c)).or(text.chars().next().filter(|_| is_marker));
    odd.map(pasted_character)
}

fn typographic_quotes() -> Finding {
    Finding::error(Code::ConfigTypographicQuotes, "typographic quotes stand where plain ones belong")
        .evidence("YAML takes “ ” and ‘ ’, as web pages and word processors write them, for part of the text")
        .remedy("Replace them with straight quotes: \" or '.")
}

fn pasted_character(character: char) -> Finding {
    let (name, plain) = match character {
        '：' => ("a full-width colon", "a plain `:` and a space"),
        '–' | '—' | '•' => ("a typographic dash or bullet", "a plain `-`"),
        _ => ("a non-breaking or invisible space", "ordinary spaces"),
    };
    Finding::error(Code::ConfigPastedCharacter, format!("{name} stands where YAML needs {plain}"))
        .evidence(format!(
            "the line holds U+{:04X}, as text pasted from a web page does",
            u32::from(character)
        ))
        .remedy(format!("Retype it with {plain}, or put the value in straight quotes if it is meant."))
}

fn template() -> Finding {
    Finding::error(Code::ConfigPlaceholder, "this is a template that has not been filled in")
        .evidence("the line holds a placeholder or directive such as {{ … }}, ${ … } or {% … %}")
        .remedy("Render the template, or write the real values in.")
}

/// A key that is not text. `{{ name }}` parses as a map whose key is a map.
pub(super) fn odd_key(is_map: bool) -> Finding {
    if is_map {
        return template();
    }
    Finding::error(Code::ConfigSyntax, "a key is not a name")
        .evidence("it is empty, a list, or very long")
        .remedy("Write `name: value`.")
}

pub(super) fn explain(text: &str, error: &ScanError) -> Finding {
    let number = error.marker().line().clamp(1, text.lines().count().max(1));
    let is_content =
        |(_, line): &(usize, &str)| !line.trim().is_empty() && !line.trim_start().starts_with('#');
    let content = || (1..).zip(text.lines()).filter(is_content);
    // The parser often notices a fault one line after it.
    let (mut before, mut last) = (None, None);
    for line in content().take_while(|(at, _)| *at <= number) {
        before = last.replace(line);
    }
    if let Some(finding) =
        [last, before].into_iter().flatten().find_map(|(at, line)| Some(cause_in(line)?.line(at)))
    {
        return finding;
    }
    let evidence = format!("{} (column {})", reason(error), error.marker().col() + 1);
    let syntax = |message: &str, remedy: &str| Finding::error(Code::ConfigSyntax, message).remedy(remedy);
    let line = last.map_or("", |(_, line)| line);
    let unspaced = [before, last].into_iter().flatten().find(|(_, line)| lacks_space_after_colon(line));
    let finding = match error.kind() {
        ErrorKind::TabNotAllowed
        | ErrorKind::TabInBlockIndentation
        | ErrorKind::TabAtBlockScalarStart
        | ErrorKind::TabInIndentation
        | ErrorKind::TabInPlainScalar => {
            let next = content().skip_while(|(at, _)| *at < number).find(|(_, line)| line.contains('\t'));
            return tab().line(next.map_or(number, |(at, _)| at));
        }
        ErrorKind::UnknownAnchor => syntax(
            "an alias names no anchor",
            "Put `&name` before its first use as `*name`. A value that starts with `*` needs quotes.",
        ),
        ErrorKind::UnexpectedCharacter { .. } => {
            syntax("a value starts with a character that YAML reserves", "Put the value in quotes.")
        }
        _ if unspaced.is_some() => {
            return syntax("a colon has no space after it", "Write `key: value`, with the space.")
                .evidence(evidence)
                .line(unspaced.map(|(at, _)| at));
        }
        _ if content().count() > 2 && content().all(|(_, line)| !line.starts_with(' ')) => Finding::error(
            Code::ConfigIndentation,
            "the file has lost its indentation",
        )
        .remedy(
            "No line is indented, as after a paste from a web page. Copy the raw text, or indent it again.",
        ),
        ErrorKind::MappingValueNotAllowed | ErrorKind::InvalidColonPlacement
            if line.matches(": ").count() > 1 =>
        {
            syntax("a line holds two keys", "Give each key its own line, or quote a value that holds `: `.")
        }
        ErrorKind::ExpectedBlockMappingKey
        | ErrorKind::ExpectedBlockSequenceEntry
        | ErrorKind::BlockSequenceEntryNotAllowed
        | ErrorKind::InvalidBlockScalarIndent
        | ErrorKind::InvalidIndentation
        | ErrorKind::InvalidColonPlacement
        | ErrorKind::MappingValueNotAllowed
        | ErrorKind::SimpleKeyExpected => {
            Finding::error(Code::ConfigIndentation, "the indentation does not fit the lines above").remedy(
                "Line up the keys of one block, end each with a colon, and indent text under its `|`.",
            )
        }
        _ => syntax(
            "the file is not valid YAML",
            "Check the quotes and brackets on this line and those above.",
        ),
    };
    finding.evidence(evidence).line(number)
}

fn reason(error: &ScanError) -> String {
    match error.kind() {
        // The parser's own text would quote the first character of what may be a password.
        ErrorKind::UnexpectedCharacter { .. } => "unexpected character".into(),
        kind => kind.to_string(),
    }
}

fn tab() -> Finding {
    Finding::error(Code::ConfigTab, "a tab is used for indentation")
        .evidence("YAML is indented with spaces only")
        .remedy("Replace the tabs with spaces, throughout the file.")
}

fn cause_in(line: &str) -> Option<Finding> {
    let line = line.split(" #").next().unwrap_or(line);
    let indentation = &line[..line.len() - line.trim_start_matches([' ', '\t']).len()];
    if line.trim_start().starts_with("```") {
        Some(
            Finding::error(Code::ConfigSyntax, "a Markdown code fence was copied with the text")
                .evidence("the line starts with ```")
                .remedy("Remove the lines that start with ```."),
        )
    } else if indentation.contains('\t') {
        Some(tab())
    } else if let Some(odd) =
        line.chars().find(|c| ODD_SPACES.contains(c) || ['：', '–', '—', '•'].contains(c))
    {
        Some(pasted_character(odd))
    } else if line.contains(TYPOGRAPHIC_QUOTES) {
        Some(typographic_quotes())
    } else {
        let is_directive = line.trim_start().starts_with("${");
        let is_marked = ["{{", "{%", "%{", "<%"].iter().any(|mark| line.contains(mark));
        let is_between_percents = line.contains(": %") && line.trim_end().ends_with('%');
        (is_directive || is_marked || is_between_percents).then(template)
    }
}

fn lacks_space_after_colon(line: &str) -> bool {
    line.trim().split_once(':').is_some_and(|(key, value)| {
        key.chars().all(|c| c.is_ascii_lowercase() || c == '_' || c == '-')
            && !value.is_empty()
            && !value.starts_with([' ', '\t'])
    })
}
