//! Reads of Kubernetes objects by JSON pointer, where a missing field is its zero value, as in Go.

use serde_json::Value;

pub(crate) trait Fields {
    fn text(&self, pointer: &str) -> &str;
    fn count(&self, pointer: &str) -> u64;
    fn list(&self, pointer: &str) -> &[Value];
    fn has(&self, pointer: &str) -> bool;

    fn name(&self) -> &str {
        self.text("/metadata/name")
    }

    fn is_deleting(&self) -> bool {
        self.has("/metadata/deletionTimestamp")
    }

    /// The condition of that type, if it has that status.
    fn condition(&self, kind: &str, status: &str) -> Option<&Value> {
        self.list("/status/conditions")
            .iter()
            .find(|found| found["type"] == kind && found["status"] == status)
    }
}

impl Fields for Value {
    fn text(&self, pointer: &str) -> &str {
        self.pointer(pointer).and_then(Value::as_str).unwrap_or_default()
    }

    fn count(&self, pointer: &str) -> u64 {
        self.pointer(pointer).and_then(Value::as_u64).unwrap_or_default()
    }

    fn list(&self, pointer: &str) -> &[Value] {
        self.pointer(pointer).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    fn has(&self, pointer: &str) -> bool {
        self.pointer(pointer).is_some_and(|value| !value.is_null())
    }
}

pub(crate) fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes.as_ref()))
}

/// "1 object", "3 objects".
pub(crate) fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
