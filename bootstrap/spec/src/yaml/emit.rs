//! Writes a tree as block YAML. Whatever a scalar holds, it reads back as the same scalar.

use super::{Item, Value, is_null, typed_value};

pub(crate) fn emit(item: &Item) -> String {
    let mut out = String::new();
    block(item, 0, false, &mut out);
    out
}

/// Writes a non-empty map or list. With `continued`, its first line follows a `- `.
fn block(item: &Item, indent: usize, mut continued: bool, out: &mut String) {
    let mut start_line = |out: &mut String| {
        if !std::mem::take(&mut continued) {
            out.push_str(&" ".repeat(indent));
        }
    };
    match &item.value {
        Value::Map(entries) => {
            for (key, item) in entries.iter() {
                start_line(out);
                let key = string(key);
                // YAML looks only so far ahead for a key's colon, unless the key is announced.
                if key.len() > 1000 {
                    out.push_str(&format!("? {key}\n{}:", " ".repeat(indent)));
                } else {
                    out.push_str(&format!("{key}:"));
                }
                if let Some(text) = leaf(item, indent + 2) {
                    out.push_str(&format!(" {text}\n"));
                } else {
                    out.push('\n');
                    block(item, indent + 2, false, out);
                }
            }
        }
        Value::List(items) => {
            for item in items.iter() {
                start_line(out);
                out.push_str("- ");
                match leaf(item, indent + 2) {
                    Some(text) => out.push_str(&format!("{text}\n")),
                    None => block(item, indent + 2, true, out),
                }
            }
        }
        _ => {}
    }
}

/// What follows a key or a dash on the same line, if the value can.
fn leaf(item: &Item, indent: usize) -> Option<String> {
    match &item.value {
        Value::Null | Value::Faulty => Some("null".into()),
        Value::Scalar { text, typed: true } => Some(text.to_string()),
        Value::Scalar { text, .. } => Some(literal(text, indent).unwrap_or_else(|| string(text))),
        Value::Map(entries) => entries.is_empty().then(|| "{}".into()),
        Value::List(items) => {
            let word =
                |item: &Item| item.text().filter(|text| !text.contains('\n')).and_then(|_| leaf(item, 0));
            let words = items.iter().map(word).collect::<Option<Vec<_>>>()?.join(", ");
            let fits = words.len() <= 60
                && !words.contains([':', '"'])
                && words.matches(',').count() < items.len().max(1);
            fits.then(|| format!("[{words}]"))
        }
    }
}

fn is_printable(c: char) -> bool {
    !c.is_control() && !matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

fn literal(text: &str, indent: usize) -> Option<String> {
    let (header, body) = text.strip_suffix('\n').map_or(("|-", text), |body| ("|", body));
    let last_line = body.rsplit('\n').next().unwrap_or_default();
    let fits = text.contains('\n')
        && !body.trim_start_matches('\n').starts_with([' ', '\t'])
        && !last_line.trim().is_empty()
        && body.chars().all(|c| c == '\n' || c == '\t' || is_printable(c));
    let margin = " ".repeat(indent);
    let line = |line: &str| if line.is_empty() { "\n".to_owned() } else { format!("\n{margin}{line}") };
    fits.then(|| header.to_owned() + &body.split('\n').map(line).collect::<String>())
}

fn string(text: &str) -> String {
    // Other YAML 1.1 readers take `12:30` for a number and `2025-01-01` for a date.
    let looks_typed = text.chars().all(|c| c.is_ascii_digit() || c == ':' || c == '-');
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphanumeric() || "/~_".contains(c))
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "/~_.-=:,@%+".contains(c))
        && !text.ends_with(':')
        && !looks_typed
        && !is_null(text)
        && typed_value(text).is_none();
    if is_plain {
        return text.to_owned();
    }
    let escaped = text.chars().map(|c| match c {
        '"' | '\\' => format!("\\{c}"),
        '\n' => "\\n".into(),
        _ if is_printable(c) => c.into(),
        _ => format!("\\u{:04x}", u32::from(c)),
    });
    format!("\"{}\"", escaped.collect::<String>())
}
