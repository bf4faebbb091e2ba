//! Changes that take several rolls. Each phase reaches every host before the next begins, and the
//! phase is in the state, so an interrupted rotation is finished by the next `up`.

use keelson_core::Secret;
use keelson_pki::{Authority, PkiError, SigningKey, random_base64, random_hex};
use keelson_spec::Cluster;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Issuer, State};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AuthorityRotation {
    /// Everyone learns to trust the new authorities.
    Trusting,
    /// Everyone gets a certificate from them. The old ones are dropped after that.
    Signing,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum KeyRotation {
    /// Every API server learns to read with the new key.
    Reading,
    /// They write with it. Every Secret is written again before the old key is dropped.
    Writing,
}

/// Of the key that signs service-account tokens.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "phase", rename_all = "kebab-case")]
pub enum TokenKeyRotation {
    /// Every API server learns to accept tokens of the new key.
    Trusting { successor: SigningKey },
    /// They sign with it, and the kubelets restart to fetch new tokens. The old key is dropped after that.
    Signing { predecessor: String },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct EncryptionKey {
    pub name: String,
    pub secret: Secret,
}

impl EncryptionKey {
    pub(super) fn generate() -> Result<Self, PkiError> {
        Ok(Self { name: format!("keelson-{}", random_hex(4)?), secret: random_base64(32)? })
    }
}

impl State {
    /// Does nothing while one is under way.
    pub fn begin_authority_rotation(&mut self, now: i64) -> Result<(), PkiError> {
        if self.authority_rotation.is_none() {
            for issuer in Issuer::ALL {
                self.trust_mut(issuer).also_trusted = Some(Authority::generate(issuer.name(), now)?);
            }
            self.authority_rotation = Some(AuthorityRotation::Trusting);
        }
        Ok(())
    }

    /// Does nothing while one is under way.
    pub fn begin_key_rotation(&mut self) -> Result<(), PkiError> {
        if self.key_rotation.is_none() {
            self.encryption_keys.push(EncryptionKey::generate()?);
            self.key_rotation = Some(KeyRotation::Reading);
        }
        Ok(())
    }

    /// Does nothing while one is under way.
    pub fn begin_token_key_rotation(&mut self) -> Result<(), PkiError> {
        if self.token_key_rotation.is_none() {
            self.token_key_rotation = Some(TokenKeyRotation::Trusting { successor: SigningKey::generate()? });
        }
        Ok(())
    }

    /// The public keys whose tokens are accepted, as PEM.
    pub fn token_verifiers(&self) -> impl Iterator<Item = &str> {
        let other = self.token_key_rotation.as_ref().map(|rotation| match rotation {
            TokenKeyRotation::Trusting { successor } => successor.public.as_str(),
            TokenKeyRotation::Signing { predecessor } => predecessor.as_str(),
        });
        [self.service_account.public.as_str()].into_iter().chain(other)
    }

    /// Whether the two descend from one cluster, whatever either has rotated since.
    pub fn has_same_origin(&self, other: &Self) -> bool {
        let first_key =
            |state: &Self| state.earlier_token_keys.first().unwrap_or(&state.service_account.public).clone();
        first_key(self) == first_key(other)
    }

    /// What the rotations under way have still to do, in words.
    pub fn rotations_left(&self) -> Vec<&'static str> {
        let authorities = self.authority_rotation.map(|_| {
            "finish the rotation of the certificate authorities, which restarts every component and ends earlier kubeconfigs"
        });
        let tokens = self.token_key_rotation.as_ref().map(|_| {
            "finish the rotation of the service-account key, which restarts the API servers and kubelets and ends earlier tokens"
        });
        let secrets = self.key_rotation.map(|_| {
            "finish the rotation of the encryption key, which restarts the API servers and stores every Secret again"
        });
        [authorities, tokens, secrets].into_iter().flatten().collect()
    }

    /// Notes that the nodes which left the file are gone.
    pub fn forget_departed(&mut self, cluster: &Cluster) {
        self.note_former_holders(cluster);
        let wanted: std::collections::BTreeSet<_> = cluster.nodes.iter().map(|node| &node.name).collect();
        for (_, node) in self.nodes.extract_if(.., |name, _| !wanted.contains(name)) {
            self.host_keys.remove(&format!("{}:{}", node.address, node.port));
        }
    }

    /// Moves on to the next phase of whatever is under way. Call it only when every host matches this
    /// state and, in [`KeyRotation::Writing`], the Secrets have been written again.
    pub fn advance(&mut self, cluster: &Cluster, now: i64) -> Result<(), PkiError> {
        self.upgrading_from = None;
        self.key_rotation = match self.key_rotation {
            Some(KeyRotation::Reading) => {
                self.encryption_keys.reverse();
                Some(KeyRotation::Writing)
            }
            Some(KeyRotation::Writing) | None => {
                self.encryption_keys.truncate(1);
                None
            }
        };
        if let Some(TokenKeyRotation::Trusting { successor }) = self.token_key_rotation.take() {
            let predecessor = std::mem::replace(&mut self.service_account, successor).public;
            self.earlier_token_keys.push(predecessor.clone());
            self.token_key_rotation = Some(TokenKeyRotation::Signing { predecessor });
        }
        let phase = self.authority_rotation.take();
        for issuer in Issuer::ALL {
            let trust = self.trust_mut(issuer);
            if let (Some(AuthorityRotation::Trusting), Some(successor)) = (phase, trust.also_trusted.take()) {
                trust.bridges.push(trust.signer.vouch_for(&successor, now)?);
                trust.also_trusted = Some(std::mem::replace(&mut trust.signer, successor));
                self.authority_rotation = Some(AuthorityRotation::Signing);
            }
        }
        self.issue_leaves(cluster, now, false)
    }

    /// The API servers' EncryptionConfiguration. Under a custom one, our keys still read what they wrote.
    pub fn encryption_config(&self) -> Secret {
        let ours = json!({"secretbox": {"keys": self.encryption_keys}});
        let custom = self
            .custom_encryption
            .as_ref()
            .and_then(|text| serde_json::from_str::<Value>(text.expose()).ok());
        let mut entries =
            custom.and_then(|config| config["resources"].as_array().cloned()).unwrap_or_default();
        let covers_secrets = |entry: &&mut Value| {
            let mut names = entry["resources"].as_array().into_iter().flatten();
            names.any(|name| matches!(name.as_str(), Some("secrets" | "*." | "*.*")))
        };
        match entries.iter_mut().find(covers_secrets).and_then(|entry| entry["providers"].as_array_mut()) {
            Some(providers) => providers.push(ours),
            None => entries.push(json!({"resources": ["secrets"], "providers": [ours, {"identity": {}}]})),
        }
        let config = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": entries});
        Secret::new(format!("{config:#}"))
    }
}
