//! A JSON Schema of `cluster.yml`, for editors.

use serde_json::{Value, json};

use crate::Role;
use crate::keys::{self, Key, Kind, Treatment};

/// Draft 7, which the YAML language server reads. It takes the wizard's empty values, and flags unknown keys.
pub fn schema() -> Value {
    let mut schema = section("");
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema["title"] = "keelson cluster.yml".into();
    schema["type"] = "object".into();
    schema["required"] = json!(["nodes"]);
    schema
}

fn section(scope: &str) -> Value {
    let properties: Value = keys::within(scope).iter().map(|key| (key.name(), property(key))).collect();
    let mut section = json!({
        "type": ["object", "null"],
        "properties": properties,
        "patternProperties": {"^x-": {}},
        "additionalProperties": false,
    });
    if scope == "nodes[]" {
        section["required"] = json!(["address", "role"]);
    }
    section
}

fn property(key: &Key) -> Value {
    let scalar = json!({"type": ["string", "number", "boolean", "null"]});
    let list = |items: &Value| json!({"type": ["array", "null"], "items": items});
    let list_or_one = |items: &Value| json!({"type": ["array", "string", "null"], "items": items});
    let map = |values: &Value| json!({"type": ["object", "null"], "additionalProperties": values});
    let number = |minimum: i64, maximum: i64| json!({"type": ["integer", "string", "null"], "minimum": minimum, "maximum": maximum, "pattern": "^-?[0-9]*$"});
    let mut property = match key.kind {
        Kind::Section => section(&key.path),
        Kind::Sections => list(&section(&key.inner_scope())),
        Kind::Text | Kind::Block | Kind::Credential => scalar,
        // Editors read YAML 1.2, in which RKE's `yes` and `no` are text.
        Kind::Flag => json!({"enum": [true, false, "true", "false", "yes", "no", "on", "off", "", null]}),
        Kind::Count => number(0, i32::MAX.into()),
        Kind::Integer => number(i32::MIN.into(), i32::MAX.into()),
        Kind::Port => number(0, 65_535),
        Kind::Duration => json!({
            "type": ["string", "integer", "null"],
            "pattern": "^(0|([0-9.]+(ns|us|µs|ms|s|m|h|d|w))*)$",
            "minimum": 0,
            "maximum": 0,
        }),
        Kind::OneOf(words) => {
            json!({"enum": words.split(' ').map(Some).chain([Some(""), None]).collect::<Vec<_>>()})
        }
        Kind::Roles => list_or_one(&json!({"enum": Role::ALL.map(Role::as_str)})),
        Kind::List => list_or_one(&scalar),
        Kind::Map => map(&scalar),
        Kind::MapOfLists => map(&list_or_one(&scalar)),
        Kind::Object => json!({"type": ["object", "null"]}),
        Kind::Objects => list(&json!({"type": "object"})),
        Kind::Any => json!({}),
    };
    let verdict = match key.treatment {
        Treatment::Honoured | Treatment::Added => "",
        Treatment::Ignored => "Ignored. ",
        Treatment::Refused => "Refused. ",
    };
    property["description"] = format!("{verdict}{}", key.text).trim_end().into();
    property
}
