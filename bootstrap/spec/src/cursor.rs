//! A place in the tree, whether or not the file has anything there.

use std::collections::BTreeMap;
use std::time::Duration;

use keelson_core::{Secret, units};

use crate::report::shown_key;
use crate::yaml::{Item, Value, boolean};

#[derive(Clone)]
pub(crate) struct At<'a> {
    pub item: Option<&'a Item>,
    /// Dotted, as in `nodes.0.address`.
    pub path: String,
    /// Of the key, or of the nearest one above it that the file has.
    pub line: usize,
}

impl<'a> At<'a> {
    pub fn root(item: &'a Item) -> Self {
        Self { item: Some(item), path: String::new(), line: item.line }
    }

    pub fn child(&self, name: &str, item: Option<&'a Item>) -> Self {
        let path = if self.path.is_empty() { name.to_owned() } else { format!("{}.{name}", self.path) };
        Self { item, path, line: item.map_or(self.line, |item| item.line) }
    }

    pub fn get(&self, path: &str) -> Self {
        path.split('.').fold(self.clone(), |at, name| at.child(name, at.item.and_then(|item| item.get(name))))
    }

    /// This place if it is set, else the other.
    pub fn or(self, other: Self) -> Self {
        if self.is_set() || !other.is_set() { self } else { other }
    }

    /// The path as the reference spells it: `nodes[].address`.
    pub fn name(&self) -> String {
        let mut name = String::new();
        for part in self.path.split('.') {
            if part.parse::<usize>().is_ok() {
                name.push_str("[]");
                continue;
            }
            let part = shown_key(part);
            name = if name.is_empty() { part } else { format!("{name}.{part}") };
            if name.ends_with('…') {
                break;
            }
        }
        name
    }

    pub fn is_set(&self) -> bool {
        self.item.is_some()
    }

    /// Whether a finding about this value has been made already.
    pub fn is_faulty(&self) -> bool {
        matches!(self.value(), Some(Value::Faulty))
    }

    fn value(&self) -> Option<&'a Value> {
        self.item.map(|item| &item.value)
    }

    pub fn describe(&self) -> &'static str {
        match self.value() {
            Some(Value::Scalar { .. }) => "a single value",
            Some(Value::List(_)) => "a list",
            Some(Value::Map(_)) => "a map of keys",
            _ => "empty",
        }
    }

    pub fn text(&self) -> Option<&'a str> {
        self.item?.text()
    }

    pub fn string(&self) -> Option<String> {
        self.text().map(str::to_owned)
    }

    pub fn secret(&self) -> Option<Secret> {
        self.text().map(Secret::new)
    }

    pub fn flag(&self) -> Option<bool> {
        boolean(self.text()?)
    }

    pub fn is_true(&self) -> bool {
        self.flag() == Some(true)
    }

    pub fn number<T: std::str::FromStr>(&self) -> Option<T> {
        self.text()?.parse().ok()
    }

    pub fn duration(&self) -> Option<Duration> {
        units::parse_duration(self.text()?)
    }

    pub fn json(&self) -> Option<serde_json::Value> {
        self.item.map(Item::to_json)
    }

    pub fn items(&self) -> Vec<Self> {
        let Some(Value::List(items)) = self.value() else { return Vec::new() };
        items.iter().enumerate().map(|(index, item)| self.child(&index.to_string(), Some(item))).collect()
    }

    pub fn entries(&self) -> Vec<(&'a str, Self)> {
        let Some(Value::Map(entries)) = self.value() else { return Vec::new() };
        entries.iter().map(|(key, item)| (&**key, self.child(key, Some(item)))).collect()
    }

    pub fn strings(&self) -> Vec<String> {
        self.items().iter().filter_map(At::string).collect()
    }

    pub fn string_map(&self) -> BTreeMap<String, String> {
        self.entries().into_iter().filter_map(|(key, at)| Some((key.to_owned(), at.string()?))).collect()
    }
}
