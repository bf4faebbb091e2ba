//! What the probe tells of a host's SELinux, and is asked of its policy.

use serde::{Deserialize, Serialize};

/// A security context: `user:role:type:level`.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Context(pub String);

impl Context {
    /// It comes from a host and goes into commands that someone will paste, so only a name's letters are kept.
    pub fn type_name(&self) -> String {
        let name = self.0.split(':').nth(2).unwrap_or_default();
        name.chars().filter(|letter| letter.is_ascii_alphanumeric() || "_.-".contains(*letter)).collect()
    }

    /// The same, but for the parts that are given.
    pub fn with(&self, type_name: Option<&str>, level: Option<&str>) -> Self {
        let mut parts: Vec<&str> = self.0.splitn(4, ':').collect();
        for (part, given) in parts.iter_mut().skip(2).zip([type_name, level]) {
            *part = given.unwrap_or(part);
        }
        Self(parts.join(":"))
    }
}

/// A host on which SELinux is on.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Selinux {
    pub enforcing: bool,
    /// The probe's, and so that of all keelson's containers and of what they start.
    pub own: Context,
    /// What Docker starts containers from.
    pub engine: Context,
    /// The host's first process.
    pub init: Context,
    /// What a confined container runs as. `None` if the policy does not provide for containers.
    pub pod: Option<Context>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Access {
    pub source: Context,
    pub target: Context,
    pub class: String,
    pub permissions: Vec<String>,
}

impl Access {
    /// `permissions` are separated by spaces, as in a policy.
    pub fn new(source: &Context, target: &Context, class: &str, permissions: &str) -> Self {
        Self {
            source: source.clone(),
            target: target.clone(),
            class: class.to_owned(),
            permissions: permissions.split(' ').map(str::to_owned).collect(),
        }
    }
}

/// A file, or where there is none, the nearest directory above it, whose label a new file inherits.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Labelled {
    pub exists: bool,
    pub context: Context,
    /// The policy's word for its kind: `dir`, `file`, `sock_file` and so on.
    pub class: String,
    pub mode: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_may_hold_colons_and_a_type_holds_no_shell() {
        let context = Context("system_u:system_r:container_t:s0-s0:c0.c1023".into());
        assert_eq!(context.with(None, Some("s0:c1,c2")).0, "system_u:system_r:container_t:s0:c1,c2");
        assert_eq!(context.with(Some("spc_t"), None).0, "system_u:system_r:spc_t:s0-s0:c0.c1023");
        assert_eq!(Context("u:r:a'; rm $x:s0".into()).type_name(), "armx");
    }
}
