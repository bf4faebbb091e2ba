//! Builds the tree from the parser's events: anchors, merge keys, duplicates and limits.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use keelson_core::{Code, Finding};
use serde_saphyr::granit_parser::{ErrorKind, Event, Options, Parser};

use super::{Item, Value, decode::decode, documents, is_null, syntax, typed_value};
use crate::report::{Report, shown_key};

const MAX_DEPTH: usize = 64;
/// With every alias written out. A thousand nodes as RKE's wizard writes them have 40,000.
const MAX_VALUES: usize = 1_000_000;
const MAX_TEXT_BYTES: usize = 2 * crate::MAX_FILE_BYTES;
/// Paths are built from keys, once for every value below them. YAML's own limit for a plain key.
const MAX_KEY_BYTES: usize = 1024;

/// What a value amounts to with its aliases written out.
#[derive(Clone, Copy, Default)]
struct Weight {
    values: usize,
    bytes: usize,
    depth: usize,
}

/// A list or map whose end has not come yet. A map's children are its keys and values in turn.
struct Open {
    is_map: bool,
    line: usize,
    anchor: usize,
    children: Vec<Item>,
    total_before: Weight,
    depth_below: usize,
}

struct Builder<'a> {
    report: &'a mut Report,
    open: Vec<Open>,
    anchors: HashMap<usize, (Value, Weight)>,
    total: Weight,
    root: Option<Item>,
    second_document: Option<usize>,
}

struct Document {
    tree: Item,
    /// The line on which the next document's content starts.
    next: Option<usize>,
}

/// The error is the part of the first document that came before the fault.
pub(crate) fn parse(bytes: &[u8], report: &mut Report) -> Result<Item, Item> {
    let text = decode(bytes).map_err(|finding| {
        report.add(finding);
        Value::Null.at(1)
    })?;
    let Document { tree, next } = first_document(&text, report)?;
    Ok(match next {
        Some(line) => documents::settle(tree, &text, line, report),
        None => tree,
    })
}

/// `None` unless the text is one document without a fault.
pub(super) fn lone_document(text: &str) -> Option<Item> {
    let mut report = Report::default();
    let Document { tree, next } = first_document(text, &mut report).ok()?;
    (next.is_none() && !report.has_errors()).then_some(tree)
}

/// The first that holds anything.
fn first_document(text: &str, report: &mut Report) -> Result<Document, Item> {
    let mut builder = Builder {
        report,
        open: Vec::new(),
        anchors: HashMap::new(),
        total: Weight::default(),
        root: None,
        second_document: None,
    };
    match builder.run(text) {
        Ok(()) => {
            Ok(Document { tree: builder.root.unwrap_or(Value::Null.at(1)), next: builder.second_document })
        }
        Err(finding) => {
            if finding.code == Code::ConfigTooLarge {
                // Walking even the part that was read would take long.
                builder.open.clear();
            }
            builder.report.add(finding);
            let mut part = None;
            while let Some(mut open) = builder.open.pop() {
                open.children.extend(part);
                part = Some(close(open, &mut Report::default()));
            }
            Err(part.unwrap_or(Value::Null.at(1)))
        }
    }
}

impl Builder<'_> {
    fn run(&mut self, text: &str) -> Result<(), Finding> {
        let mut options = Options::default();
        options.set_emit_comments(false);
        for event in Parser::new_from_str_with_options(text, options) {
            let (event, span) = event.map_err(|error| match error.kind() {
                ErrorKind::RecursionLimitExceeded => too_deep(error.marker().line()),
                _ => syntax::explain(text, &error),
            })?;
            let line = span.start.line();
            let is_empty = event.scalar().is_some_and(|(text, _)| is_null(text));
            if event.is_node() && self.open.is_empty() {
                if is_empty {
                    continue;
                }
                if self.root.is_some() {
                    self.second_document = Some(line);
                    break;
                }
            }
            match event {
                Event::Scalar { value, style, anchor_id, tag, .. } => {
                    let is_string = tag.is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                    let weight = Weight { values: 1, bytes: value.len(), depth: 0 };
                    self.count(weight, line)?;
                    let value = self.scalar(&value, style.is_plain() && !is_string, line);
                    self.place(value.at(line), anchor_id, weight);
                }
                Event::Alias { anchor_id, .. } => {
                    // An anchor is missing only while its own value is being read.
                    let (value, weight) =
                        self.anchors.get(&anchor_id).cloned().ok_or_else(|| too_deep(line))?;
                    self.count(weight, line)?;
                    self.place(value.at(line), 0, weight);
                }
                Event::SequenceStart { anchor_id, .. } => self.start(false, anchor_id, line)?,
                Event::MappingStart { anchor_id, .. } => self.start(true, anchor_id, line)?,
                Event::SequenceEnd { .. } | Event::MappingEnd { .. } => self.end(),
                _ => {}
            }
        }
        Ok(())
    }

    fn scalar(&mut self, text: &str, plain: bool, line: usize) -> Value {
        if let Some(finding) = syntax::damage(text, plain) {
            self.report.add(finding.line(line));
            Value::Faulty
        } else if plain && is_null(text) {
            Value::Null
        } else {
            Value::Scalar { text: text.into(), typed: plain && typed_value(text).is_some() }
        }
    }

    fn count(&mut self, weight: Weight, line: usize) -> Result<(), Finding> {
        self.total.values += weight.values;
        self.total.bytes += weight.bytes;
        if self.open.len() + weight.depth > MAX_DEPTH {
            return Err(too_deep(line));
        }
        if self.total.values > MAX_VALUES || self.total.bytes > MAX_TEXT_BYTES {
            return Err(Finding::error(
                Code::ConfigTooLarge,
                "the file is too large with its aliases written out",
            )
            .line(line)
            .evidence(format!("the limit is {MAX_VALUES} values and {} MiB", MAX_TEXT_BYTES >> 20))
            .remedy("Do not build anchors out of many aliases of other anchors."));
        }
        Ok(())
    }

    fn start(&mut self, is_map: bool, anchor: usize, line: usize) -> Result<(), Finding> {
        let total_before = self.total;
        self.count(Weight { values: 1, bytes: 0, depth: 1 }, line)?;
        self.open.push(Open { is_map, line, anchor, children: Vec::new(), total_before, depth_below: 0 });
        Ok(())
    }

    fn end(&mut self) {
        let Some(open) = self.open.pop() else { return };
        let weight = Weight {
            values: self.total.values - open.total_before.values,
            bytes: self.total.bytes - open.total_before.bytes,
            depth: open.depth_below + 1,
        };
        let anchor = open.anchor;
        let item = close(open, self.report);
        self.place(item, anchor, weight);
    }

    fn place(&mut self, item: Item, anchor: usize, weight: Weight) {
        if anchor != 0 {
            self.anchors.insert(anchor, (item.value.clone(), weight));
        }
        match self.open.last_mut() {
            Some(parent) => {
                parent.depth_below = parent.depth_below.max(weight.depth);
                parent.children.push(item);
            }
            None => self.root = Some(item),
        }
    }
}

fn too_deep(line: usize) -> Finding {
    Finding::error(Code::ConfigTooDeep, "the file is nested too deeply")
        .line(line)
        .evidence(format!("the limit is {MAX_DEPTH} levels, with aliases written out"))
        .remedy("Look for unclosed brackets, or for an alias inside its own anchor.")
}

fn close(open: Open, report: &mut Report) -> Item {
    if !open.is_map {
        return Value::List(Rc::new(open.children)).at(open.line);
    }
    let mut entries: Vec<(Rc<str>, Item)> = Vec::new();
    let mut positions = HashMap::new();
    let mut merged = Vec::new();
    for [key, item] in open.children.as_chunks().0 {
        let item = item.value.clone().at(key.line);
        match &key.value {
            Value::Scalar { text, .. } if &**text == "<<" => merged.push(item),
            Value::Scalar { text, .. } if text.len() <= MAX_KEY_BYTES => {
                let position = *positions.entry(text.clone()).or_insert(entries.len());
                if let Some((_, earlier)) = entries.get_mut(position) {
                    report.add(duplicate(text, earlier.line, item.line));
                    *earlier = item;
                } else {
                    entries.push((text.clone(), item));
                }
            }
            Value::Faulty => return Value::Faulty.at(open.line),
            other => {
                report.add(syntax::odd_key(matches!(other, Value::Map(_))).line(key.line));
                return Value::Faulty.at(open.line);
            }
        }
    }
    let mut present: HashSet<_> = positions.into_keys().collect();
    for item in &merged {
        let sources = match &item.value {
            Value::List(items) => items.as_slice(),
            _ => std::slice::from_ref(item),
        };
        for source in sources {
            match &source.value {
                Value::Map(more) => {
                    entries.extend(more.iter().filter(|(key, _)| present.insert(key.clone())).cloned())
                }
                Value::Faulty => return Value::Faulty.at(open.line),
                _ => report.add(
                    Finding::error(Code::ConfigSyntax, "`<<` merges something that is not a map")
                        .line(item.line)
                        .evidence("a merge key takes a map, or a list of maps")
                        .remedy("Write `<<: *name`, where `&name` marks a map of keys."),
                ),
            }
        }
    }
    Value::Map(Rc::new(entries)).at(open.line)
}

fn duplicate(key: &str, first: usize, second: usize) -> Finding {
    let key = shown_key(key);
    Finding::error(Code::ConfigDuplicateKey, format!("`{key}` is given twice, on lines {first} and {second}"))
        .line(second)
        .evidence(format!("RKE lets line {second} override line {first} without a word"))
        .remedy(
            "Join the two into one. If they belong to different blocks, restore the lost indentation or `-`.",
        )
}
