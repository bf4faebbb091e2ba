use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use keelson_core::Secret;
use rcgen::{KeyPair, PKCS_RSA_SHA256, RsaKeySize};
use serde::{Deserialize, Serialize};

use crate::ca::{ca_params, leaf_params, new_key, sign};
use crate::{Ca, Certificate, ImportError, PkiError, Request};

const CA_LIFETIME: i64 = 20 * 365 * 86_400;

/// The key that signs service-account tokens.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SigningKey {
    pub private: Secret,
    pub public: String,
}

/// Where all that is secret or random comes from. Deciding takes one, so that it can be repeated.
pub trait Keys {
    fn random(&self, length: usize) -> Result<Vec<u8>, PkiError>;

    fn signing_key(&self) -> Result<SigningKey, PkiError>;

    fn ca(&self, name: &str, now: i64) -> Result<Ca, PkiError>;

    /// The certificate expires after `lifetime` seconds, or with the CA.
    fn issue(&self, ca: &Ca, request: &Request, now: i64, lifetime: i64) -> Result<Certificate, PkiError>;

    /// `successor`'s name and key, signed by `ca`. A server that sends it along is accepted by clients that still
    /// trust only `ca`.
    fn cross_sign(&self, ca: &Ca, successor: &Ca, now: i64) -> Result<String, PkiError>;

    /// A CA that another tool made.
    fn import_ca(&self, pem: &str, key: &Secret) -> Result<Ca, ImportError> {
        Ca::import(pem, key)
    }

    fn import_signing_key(&self, private: &Secret) -> Result<SigningKey, ImportError> {
        SigningKey::import(private)
    }

    fn random_hex(&self, bytes: usize) -> Result<String, PkiError> {
        self.random(bytes).map(hex::encode)
    }

    fn random_base64(&self, bytes: usize) -> Result<Secret, PkiError> {
        Ok(Secret::new(STANDARD.encode(self.random(bytes)?)))
    }
}

/// Real keys, from the system's randomness.
#[derive(Debug, Clone, Copy)]
pub struct SystemKeys;

impl Keys for SystemKeys {
    fn random(&self, length: usize) -> Result<Vec<u8>, PkiError> {
        let mut bytes = vec![0; length];
        aws_lc_rs::rand::fill(&mut bytes).map_err(|_| PkiError::Random)?;
        Ok(bytes)
    }

    /// RSA, because outside verifiers of tokens (cloud IAM, Vault) all take RS256.
    fn signing_key(&self) -> Result<SigningKey, PkiError> {
        let key = KeyPair::generate_rsa_for(&PKCS_RSA_SHA256, RsaKeySize::_2048).map_err(PkiError::Key)?;
        Ok(SigningKey { private: Secret::new(key.serialize_pem()), public: key.public_key_pem() })
    }

    fn ca(&self, name: &str, now: i64) -> Result<Ca, PkiError> {
        // An old and a new CA are trusted side by side during a rotation, so their names differ.
        let name = format!("{name}-{}", self.random_hex(4)?);
        sign(&name, ca_params(&name), &new_key()?, now..now + CA_LIFETIME, None).map(Ca)
    }

    fn issue(&self, ca: &Ca, request: &Request, now: i64, lifetime: i64) -> Result<Certificate, PkiError> {
        let not_after = now.saturating_add(lifetime).min(ca.0.not_after);
        sign(&request.name, leaf_params(request)?, &new_key()?, now..not_after, Some(ca))
    }

    fn cross_sign(&self, ca: &Ca, successor: &Ca, now: i64) -> Result<String, PkiError> {
        let name = successor.name().ok_or(PkiError::Key(rcgen::Error::CouldNotParseCertificate))?;
        let key = KeyPair::from_pem(successor.0.key.expose()).map_err(PkiError::Key)?;
        Ok(sign(&name, ca_params(&name), &key, now..ca.0.not_after, Some(ca))?.pem)
    }
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}
