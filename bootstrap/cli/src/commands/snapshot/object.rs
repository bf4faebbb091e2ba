//! The KIND/NAME argument, and the keys that open objects which are encrypted at rest.

use std::path::Path;

use keelson_backup::history::{AtRestKeys, Scope};
use keelson_core::Failure;

use super::extract::read;

/// A kind in kubectl's words, and perhaps one object of it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Object {
    pub kind: String,
    pub name: Option<String>,
}

impl Object {
    /// KIND or KIND/NAME.
    pub fn parse(text: &str) -> Result<Self, String> {
        match text.split('/').collect::<Vec<_>>().as_slice() {
            words if words.contains(&"") => Err("a kind or a name is empty".to_owned()),
            [kind] => Ok(Self { kind: (*kind).to_owned(), name: None }),
            [kind, name] => Ok(Self { kind: (*kind).to_owned(), name: Some((*name).to_owned()) }),
            _ => Err("give KIND/NAME, and the namespace with --namespace".to_owned()),
        }
    }

    pub fn parse_named(text: &str) -> Result<Self, String> {
        let object = Self::parse(text)?;
        if object.name.is_some() {
            Ok(object)
        } else {
            Err("give KIND/NAME, such as deployment/web".to_owned())
        }
    }

    /// As with kubectl, a name without a namespace is looked for in `default`.
    pub fn scope(&self, namespace: Option<&str>) -> Scope {
        let namespace = namespace.or(self.name.as_ref().map(|_| "default")).map(str::to_owned);
        Scope { kind: Some(self.kind.clone()), name: self.name.clone(), namespace }
    }
}

/// Those of `--encryption-provider-config`. The snapshots' own are added as they are opened.
pub fn at_rest_keys(config: Option<&Path>) -> Result<AtRestKeys, Failure> {
    let given = config.map(read).transpose().map_err(Failure::bad_input)?;
    AtRestKeys::new(given.as_ref(), keelson_cluster::snapshots::encryption_config).map_err(Failure::bad_input)
}
