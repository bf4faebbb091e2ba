use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use keelson_core::Secret;
use rcgen::{KeyPair, PKCS_RSA_SHA256, RsaKeySize};
use serde::{Deserialize, Serialize};

use crate::PkiError;

/// The key that signs service-account tokens.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SigningKey {
    pub private: Secret,
    pub public: String,
}

impl SigningKey {
    /// RSA, because outside verifiers of tokens (cloud IAM, Vault) all take RS256.
    pub fn generate() -> Result<Self, PkiError> {
        let key = KeyPair::generate_rsa_for(&PKCS_RSA_SHA256, RsaKeySize::_2048).map_err(PkiError::Key)?;
        Ok(Self { private: Secret::new(key.serialize_pem()), public: key.public_key_pem() })
    }
}

pub(crate) fn random(length: usize) -> Result<Vec<u8>, PkiError> {
    let mut bytes = vec![0; length];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| PkiError::Random)?;
    Ok(bytes)
}

pub fn random_hex(bytes: usize) -> Result<String, PkiError> {
    random(bytes).map(hex::encode)
}

pub fn random_base64(bytes: usize) -> Result<Secret, PkiError> {
    Ok(Secret::new(STANDARD.encode(random(bytes)?)))
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}
