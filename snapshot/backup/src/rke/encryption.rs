//! An EncryptionConfiguration, as far as two servers must agree on it to share their data.

use std::collections::BTreeMap;

use keelson_core::Secret;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::history::ConfiguredKey;
use crate::history::at_rest::configured_keys;

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Encryption {
    pub keys: Vec<ConfiguredKey>,
    rules: Vec<Rule>,
}

#[derive(Debug, Clone, PartialEq, Deserialize)]
struct Rule {
    resources: Vec<String>,
    providers: Vec<BTreeMap<String, Option<IgnoredAny>>>,
}

impl Rule {
    fn provider_names(&self) -> impl Iterator<Item = &str> {
        self.providers
            .iter()
            .flatten()
            .filter(|(_, settings)| settings.is_some())
            .map(|(name, _)| name.as_str())
    }
}

impl Encryption {
    pub fn parse(config: &Secret) -> Option<Self> {
        #[derive(Deserialize)]
        struct Config {
            resources: Vec<Rule>,
        }
        let Config { resources } = serde_saphyr::from_str(config.expose()).ok()?;
        Some(Self { keys: configured_keys(config)?, rules: resources })
    }

    /// Whether it covers Secrets alone, with keys that are all in it.
    pub fn is_of_secrets_alone(&self) -> bool {
        self.rules
            .iter()
            .all(|rule| rule.resources == ["secrets"] && rule.provider_names().all(|name| name != "kms"))
    }

    pub fn writes_plain(&self) -> bool {
        self.rules.first().and_then(|rule| rule.provider_names().next()).is_none_or(|name| name == "identity")
    }
}
