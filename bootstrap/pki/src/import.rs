//! A CA and a signing key that another tool made.

use std::net::Ipv4Addr;

use keelson_core::Secret;
use rcgen::KeyPair;
use x509_parser::extensions::GeneralName;
use x509_parser::pem::parse_x509_pem;

use crate::{Ca, Certificate, SigningKey};

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImportError {
    #[error("its certificate is not one in PEM")]
    Certificate,
    #[error("its key is not an unencrypted RSA, ECDSA or Ed25519 key in PEM")]
    Key,
    #[error("its key is not that of its certificate")]
    OtherKey,
}

impl Ca {
    pub fn import(pem: &str, key: &Secret) -> Result<Self, ImportError> {
        let (_, block) = parse_x509_pem(pem.as_bytes()).map_err(|_| ImportError::Certificate)?;
        let certificate = block.parse_x509().map_err(|_| ImportError::Certificate)?;
        if *certificate.public_key().subject_public_key.data != *key_pair(key)?.public_key_raw() {
            return Err(ImportError::OtherKey);
        }
        Ok(Self(Certificate {
            // Certificates are joined into bundles.
            pem: format!("{}\n", pem.trim()),
            key: key.clone(),
            serial: hex::encode(certificate.raw_serial()),
            issued: certificate.validity().not_before.timestamp(),
            not_after: certificate.validity().not_after.timestamp(),
        }))
    }
}

impl SigningKey {
    pub fn import(private: &Secret) -> Result<Self, ImportError> {
        Ok(Self { private: private.clone(), public: key_pair(private)?.public_key_pem() })
    }
}

fn key_pair(key: &Secret) -> Result<KeyPair, ImportError> {
    KeyPair::from_pem(key.expose()).map_err(|_| ImportError::Key)
}

/// The DNS names and IPv4 addresses that a certificate is for. `None` if it cannot be read.
pub fn hosts_in(pem: &str) -> Option<Vec<String>> {
    let (_, block) = parse_x509_pem(pem.as_bytes()).ok()?;
    let certificate = block.parse_x509().ok()?;
    let host = |name: &GeneralName| match name {
        GeneralName::DNSName(name) => Some(name.to_ascii_lowercase()),
        GeneralName::IPAddress(bytes) => Some(Ipv4Addr::from(<[u8; 4]>::try_from(*bytes).ok()?).to_string()),
        _ => None,
    };
    Some(certificate.subject_alternative_name().ok()??.value.general_names.iter().filter_map(host).collect())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Keys, SystemKeys};

    #[test]
    fn a_ca_is_taken_only_with_its_own_key() {
        let [Ca(ours), Ca(other)] = ["ours", "other"].map(|name| SystemKeys.ca(name, 1_800_000_000).unwrap());
        let Ca(imported) = Ca::import(&format!("{}\n\n", ours.pem), &ours.key).unwrap();
        assert_eq!(Certificate { issued: ours.issued, ..imported }, ours);
        assert_eq!(Ca::import(&ours.pem, &other.key), Err(ImportError::OtherKey));
        assert_eq!(Ca::import(&ours.pem, &Secret::new("text")), Err(ImportError::Key));
        assert_eq!(Ca::import("text", &ours.key), Err(ImportError::Certificate));
    }
}
