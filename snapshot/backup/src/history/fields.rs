//! The fields in which two versions of an object differ, with Secrets' values hidden. Pure.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;

const HIDDEN: &str = "(hidden)";
/// They change with every write, and say nothing of the object.
const BOOKKEEPING: [&str; 2] = ["metadata.resourceVersion", "metadata.managedFields"];
/// A copy of the whole manifest as it was applied, with whatever that embeds.
const LAST_APPLIED: &str = r#"metadata.annotations["kubectl.kubernetes.io/last-applied-configuration"]"#;
/// All that is shown of a Secret. Many tools copy its data into annotations of their own, so those are not.
const PUBLIC: [&str; 10] = [
    "type",
    "immutable",
    "metadata.uid",
    "metadata.generation",
    "metadata.labels",
    "metadata.finalizers",
    "metadata.ownerReferences",
    "metadata.creationTimestamp",
    "metadata.deletionTimestamp",
    "metadata.deletionGracePeriodSeconds",
];

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct FieldDifference {
    /// Such as `spec.containers[web].image`.
    pub path: String,
    /// `None` where the field is absent.
    pub from: Option<Value>,
    pub to: Option<Value>,
    /// `from` and `to` only tell whether it is there.
    pub hidden: bool,
}

pub(super) fn compare(from: &Value, to: &Value, is_secret: bool) -> Vec<FieldDifference> {
    let mut found = Vec::new();
    descend(String::new(), Some(from), Some(to), &mut found);
    for field in &mut found {
        let is_under = |parent: &&str| {
            field
                .path
                .strip_prefix(*parent)
                .is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
        };
        if field.path == LAST_APPLIED || (is_secret && !PUBLIC.iter().any(is_under)) {
            field.hidden = true;
            field.from.iter_mut().chain(&mut field.to).for_each(|value| *value = HIDDEN.into());
        }
    }
    found
}

fn descend(path: String, from: Option<&Value>, to: Option<&Value>, found: &mut Vec<FieldDifference>) {
    if from == to || BOOKKEEPING.contains(&path.as_str()) {
        return;
    }
    let sides = || [from, to].into_iter().flatten();
    let keys: BTreeSet<&String> = sides().filter_map(Value::as_object).flat_map(|map| map.keys()).collect();
    let [old, new] = [from, to].map(|side| side.and_then(Value::as_array).map_or(&[][..], Vec::as_slice));
    let length = old.len().max(new.len());
    if sides().all(Value::is_object) && !keys.is_empty() {
        for key in keys {
            let [from, to] = [from, to].map(|side| side.and_then(|side| side.get(key)));
            descend(child(&path, key), from, to, found);
        }
    } else if !sides().all(Value::is_array) || length == 0 {
        found.push(FieldDifference { path, from: from.cloned(), to: to.cloned(), hidden: false });
    } else if let Some(names) = names_of_both(old, new) {
        for name in names {
            let [from, to] = [old, new].map(|items| items.iter().find(|item| item["name"] == name));
            descend(format!("{path}[{name}]"), from, to, found);
        }
    } else {
        (0..length)
            .for_each(|index| descend(format!("{path}[{index}]"), old.get(index), new.get(index), found));
    }
}

fn child(path: &str, key: &str) -> String {
    let is_plain = !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    match (is_plain, path) {
        (true, "") => key.to_owned(),
        (true, _) => format!("{path}.{key}"),
        (false, _) => format!("{path}[{}]", Value::from(key)),
    }
}

/// Items are paired by name, so that one that is put in front does not change all the others. That takes a name of
/// its own for each, and the same order on both sides, or a change of order would go unseen.
fn names_of_both<'a>(old: &'a [Value], new: &'a [Value]) -> Option<Vec<&'a str>> {
    let (old, new) = (names(old)?, names(new)?);
    let is_in_order =
        old.iter().filter(|name| new.contains(name)).eq(new.iter().filter(|name| old.contains(name)));
    is_in_order.then(|| old.iter().chain(new.iter().filter(|name| !old.contains(name))).copied().collect())
}

fn names(items: &[Value]) -> Option<Vec<&str>> {
    let names: Vec<&str> = items.iter().map(|item| item["name"].as_str()).collect::<Option<_>>()?;
    let is_distinct = BTreeSet::from_iter(&names).len() == names.len();
    is_distinct.then_some(names)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn lines(from: Value, to: Value, is_secret: bool) -> Vec<String> {
        let line = |it: &FieldDifference| format!("{} {} {}", it.path, json!(it.from), json!(it.to));
        compare(&from, &to, is_secret).iter().map(line).collect()
    }

    #[test]
    fn fields_are_named_by_their_path_and_items_by_their_name() {
        let from = json!({ "metadata": { "resourceVersion": "1" }, "args": [1, 2], "env": [{ "name": "b", "v": 1 }] });
        let to = json!({ "a.b": {}, "args": [1], "env": [{ "name": "a" }, { "name": "b", "v": 2 }] });
        assert_eq!(
            lines(from, to, false),
            [r#"["a.b"] null {}"#, "args[1] 2 null", "env[b].v 1 2", r#"env[a].name null "a""#]
        );
        let (a, b) = (json!({ "name": "a" }), json!({ "name": "b" }));
        assert_eq!(lines(json!({ "env": [a, b] }), json!({ "env": [b, a] }), false).len(), 2);
    }

    #[test]
    fn of_a_secret_only_what_is_known_to_be_harmless_is_shown() {
        let secret = |word: &str| {
            let annotations =
                json!({ "kubectl.kubernetes.io/last-applied-configuration": word, "other/copy": word });
            json!({ "data": { "k": word }, "typed": [word], "metadata": { "annotations": annotations } })
        };
        let labelled = json!({ "type": "Opaque", "metadata": { "labels": { "team": "blue" } } });
        let changed = lines(secret("hunter2"), secret("hunter3"), true);
        assert_eq!((changed.len(), changed[0].as_str()), (4, r#"data.k "(hidden)" "(hidden)""#));
        let replaced = lines(secret("hunter2"), labelled, true).join("\n");
        assert!(
            !changed.join("\n").contains("hunter") && !replaced.contains("hunter"),
            "{changed:?} {replaced}"
        );
        assert!(replaced.contains("blue") && replaced.contains("Opaque"), "{replaced}");
    }
}
