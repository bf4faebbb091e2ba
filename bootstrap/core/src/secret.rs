use std::fmt;

use serde::{Deserialize, Serialize};

/// Text that cannot be printed: it has no `Display`, and `Debug` hides it.
///
/// It does serialise, for the state on the hosts. Keep it out of types that are shown as JSON.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn debug_hides_the_text() {
        assert_eq!(format!("{:?}", Some(super::Secret::new("hunter2"))), "Some(<secret>)");
    }
}
