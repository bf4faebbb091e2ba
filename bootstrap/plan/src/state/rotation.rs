//! Changes that take several rolls. Each phase reaches every host before the next begins, and the
//! phase is in the state, so an interrupted rotation is finished by the next `up`.

use keelson_core::{Code, Finding, Secret};
use keelson_pki::{Keys, PkiError, SigningKey};
use keelson_spec::Cluster;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Adoption, Issuer, State, Trust};
use crate::Component;

/// What an operator can ask to have replaced.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Rotation {
    /// The certificates of these components, for so many seconds or the usual time.
    Leaves {
        components: Vec<Component>,
        lifetime: Option<i64>,
    },
    Ca,
    ServiceAccountKey,
    EncryptionKey,
    /// Nothing takes the place of this user's certificates.
    Revoke {
        user: String,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CaRotation {
    /// Everyone learns to trust the new authorities.
    Trusting,
    /// Everyone gets a certificate from them. The old ones are dropped after that.
    Signing,
    /// The old ones had expired, so there is no overlap. Whatever still has their certificates serves nobody.
    Replacing,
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
    /// For a key that came with another tool's data, and only reads. Ours are for `secretbox`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
}

impl EncryptionKey {
    pub(super) fn generate(keys: &dyn Keys) -> Result<Self, PkiError> {
        let name = format!("keelson-{}", keys.random_hex(4)?);
        Ok(Self { name, secret: keys.random_base64(32)?, provider: None })
    }
}

impl Rotation {
    /// Under the operator's own configuration, a new encryption key of ours would encrypt nothing.
    pub fn check(&self, cluster: &Cluster) -> Result<(), Finding> {
        let api = &cluster.api_server;
        let setting = match self {
            Self::Revoke { .. } => return check_can_revoke(cluster),
            Self::EncryptionKey if api.extras.args.contains_key("encryption-provider-config") => {
                "services.kube-api.extra_args.encryption-provider-config"
            }
            Self::EncryptionKey if api.custom_encryption.is_some() => {
                "services.kube-api.secrets_encryption_config.custom_config"
            }
            _ => return Ok(()),
        };
        Err(Finding::error(Code::EncryptionKeyNotOurs, "the cluster's encryption keys are your own")
            .line(cluster.lines.of(setting))
            .evidence(format!("the file sets {setting}"))
            .remedy("Add a key to that configuration, run `keelson up`, and store the Secrets again with kubectl."))
    }
}

pub(super) fn check_can_revoke(cluster: &Cluster) -> Result<(), Finding> {
    let Some(flag) = crate::access::own_authorization_flag(&cluster.api_server) else { return Ok(()) };
    Err(Finding::error(Code::UserRefused, "the API servers cannot refuse a revoked user")
        .line(cluster.lines.of(&format!("services.kube-api.extra_args.{flag}")))
        .evidence(format!("the file sets their flag `{flag}`"))
        .remedy("Remove that flag. `keelson cert rotate --ca` ends every certificate without it."))
}

impl State {
    /// The rotation of a key that is under way goes on, and no second one begins.
    pub fn begin(
        &mut self,
        rotation: &Rotation,
        cluster: &Cluster,
        keys: &dyn Keys,
        now: i64,
    ) -> Result<(), PkiError> {
        match rotation {
            Rotation::Leaves { components, lifetime } => self.renew(components, *lifetime, keys, now)?,
            Rotation::Ca if self.check_cas(now).is_err() => {
                for issuer in Issuer::ALL {
                    *self.trust_mut(issuer) = Trust::generate(issuer, keys, now)?;
                }
                self.ca_rotation = Some(CaRotation::Replacing);
                self.issue_leaves(cluster, keys, now, false)?;
            }
            Rotation::Ca if self.ca_rotation.is_none() => {
                for issuer in Issuer::ALL {
                    self.trust_mut(issuer).also_trusted = Some(keys.ca(issuer.name(), now)?);
                }
                self.ca_rotation = Some(CaRotation::Trusting);
            }
            Rotation::EncryptionKey if self.key_rotation.is_none() => {
                self.encryption_keys.push(EncryptionKey::generate(keys)?);
                self.key_rotation = Some(KeyRotation::Reading);
            }
            Rotation::ServiceAccountKey if self.token_key_rotation.is_none() => {
                self.token_key_rotation = Some(TokenKeyRotation::Trusting { successor: keys.signing_key()? });
            }
            Rotation::Revoke { user } => {
                drop(self.revoked_users.insert(user.clone(), self.kubernetes_ca.signer.0.serial.clone()))
            }
            Rotation::Ca | Rotation::EncryptionKey | Rotation::ServiceAccountKey => {}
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
        let cas = self.ca_rotation.map(|_| {
            "finish the rotation of the certificate authorities, which restarts every component and ends earlier kubeconfigs"
        });
        let tokens = self.token_key_rotation.as_ref().map(|_| {
            "finish the rotation of the service-account key, which restarts the API servers and kubelets and ends earlier tokens"
        });
        let secrets = self.key_rotation.map(|_| {
            "finish the rotation of the encryption key, which restarts the API servers and stores every Secret again"
        });
        let adoption = (self.adoption == Some(Adoption::Committed))
            .then_some("delete RKE's containers, keys and objects");
        [cas, tokens, secrets, adoption].into_iter().flatten().collect()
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
    pub fn advance(&mut self, cluster: &Cluster, keys: &dyn Keys, now: i64) -> Result<(), PkiError> {
        (self.upgrading_from, self.may_have_newer_clients) = (None, false);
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
        let phase = self.ca_rotation.take();
        if matches!(phase, Some(CaRotation::Signing | CaRotation::Replacing)) {
            // The others' certificates end with the old CA.
            self.revoked_users.retain(|_, serial| *serial == self.kubernetes_ca.signer.0.serial);
        }
        for issuer in Issuer::ALL {
            let trust = self.trust_mut(issuer);
            if let (Some(CaRotation::Trusting), Some(successor)) = (phase, trust.also_trusted.take()) {
                trust.bridges.push(keys.cross_sign(&trust.signer, &successor, now)?);
                trust.also_trusted = Some(std::mem::replace(&mut trust.signer, successor));
                self.ca_rotation = Some(CaRotation::Signing);
            }
        }
        self.issue_leaves(cluster, keys, now, false)
    }

    /// The API servers' EncryptionConfiguration. Under a custom one, our keys still read what they wrote.
    pub fn encryption_config(&self) -> Secret {
        let own_keys = Vec::from_iter(self.encryption_keys.iter().filter(|key| key.provider.is_none()));
        let inherited = self.encryption_keys.iter().filter_map(|key| {
            let provider = key.provider.as_deref()?;
            Some(json!({provider: {"keys": [{"name": key.name, "secret": key.secret}]}}))
        });
        let (secretbox, identity) = (json!({"secretbox": {"keys": own_keys}}), json!({"identity": {}}));
        let mut ours = Vec::from_iter([secretbox].into_iter().chain(inherited));
        // Until a commit, they write as RKE's servers do.
        let adoption = self.open_adoption();
        ours.rotate_left(adoption.is_some().into());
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
            Some(providers) => providers.extend(ours),
            None => {
                ours.insert(
                    if adoption.is_some_and(|it| it.writes_plain) { 0 } else { ours.len() },
                    identity,
                );
                entries.push(json!({"resources": ["secrets"], "providers": ours}));
            }
        }
        let config = json!({"apiVersion": "apiserver.config.k8s.io/v1", "kind": "EncryptionConfiguration", "resources": entries});
        Secret::new(format!("{config:#}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_our_own_encryption_key_is_rotated() {
        let check = |api: &str| {
            let node = "{address: 192.0.2.1, user: u, role: [controlplane, etcd, worker]}";
            let file = format!("nodes: [{node}]\nservices: {{kube-api: {{{api}}}}}");
            Rotation::EncryptionKey.check(&keelson_spec::read(file.as_bytes(), &[]).cluster.unwrap())
        };
        assert_eq!(check(""), Ok(()));
        let refusal = check("extra_args: {encryption-provider-config: /etc/keys.yaml}").unwrap_err();
        assert_eq!((refusal.code.as_str(), refusal.line), ("encryption-key-not-ours", Some(2)));
    }
}
