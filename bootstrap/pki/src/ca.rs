use std::collections::BTreeSet;
use std::ops::Range;

use keelson_core::Secret;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, SerialNumber,
};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use crate::{Keys, PkiError, SystemKeys, groups};

/// Hosts' clocks disagree, and a certificate from the future is refused.
const BACKDATE: i64 = 3600;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Certificate {
    pub pem: String,
    pub key: Secret,
    /// Lower-case hex.
    pub serial: String,
    pub issued: i64,
    pub not_after: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Usage {
    Client,
    Server,
    Both,
}

/// Who a certificate is for.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Request {
    pub name: String,
    pub group: Option<String>,
    /// Only people are in several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub more_groups: Vec<String>,
    /// IP addresses and DNS names.
    pub hosts: BTreeSet<String>,
    pub usage: Usage,
}

impl Request {
    pub fn client(name: impl Into<String>, group: Option<&str>) -> Self {
        Self {
            name: name.into(),
            group: group.map(str::to_owned),
            more_groups: Vec::new(),
            hosts: BTreeSet::new(),
            usage: Usage::Client,
        }
    }

    pub fn server(name: impl Into<String>, hosts: impl IntoIterator<Item = String>) -> Self {
        Self {
            name: name.into(),
            group: None,
            more_groups: Vec::new(),
            hosts: hosts.into_iter().collect(),
            usage: Usage::Server,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Ca(pub Certificate);

impl Ca {
    pub(crate) fn name(&self) -> Option<String> {
        let (_, pem) = x509_parser::pem::parse_x509_pem(self.0.pem.as_bytes()).ok()?;
        let certificate = pem.parse_x509().ok()?;
        let name = certificate.subject().iter_common_name().next()?;
        name.as_str().ok().map(str::to_owned)
    }
}

pub(crate) fn leaf_params(request: &Request) -> Result<CertificateParams, PkiError> {
    let failed = |source| PkiError::Certificate { name: request.name.clone(), source };
    let mut params = CertificateParams::new(Vec::from_iter(request.hosts.iter().cloned())).map_err(failed)?;
    params.is_ca = IsCa::ExplicitNoCa;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages = match request.usage {
        Usage::Client => vec![ExtendedKeyUsagePurpose::ClientAuth],
        Usage::Server => vec![ExtendedKeyUsagePurpose::ServerAuth],
        Usage::Both => vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth],
    };
    params.distinguished_name = subject(&request.name, request.group.as_deref());
    groups::add(&mut params.distinguished_name, &request.more_groups).map_err(failed)?;
    Ok(params)
}

pub(crate) fn ca_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyCertSign];
    params.distinguished_name = subject(name, None);
    params
}

fn subject(name: &str, group: Option<&str>) -> DistinguishedName {
    let mut subject = DistinguishedName::new();
    if let Some(group) = group {
        subject.push(DnType::OrganizationName, group);
    }
    subject.push(DnType::CommonName, name);
    subject
}

/// Go has assembly for P-256 alone. With rcgen's default, P-384, handshakes are a fifth of etcd's work as a cluster starts.
pub(crate) fn new_key() -> Result<KeyPair, PkiError> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).map_err(PkiError::Key)
}

pub(crate) fn sign(
    name: &str,
    mut params: CertificateParams,
    key: &KeyPair,
    validity: Range<i64>,
    issuer: Option<&Ca>,
) -> Result<Certificate, PkiError> {
    let time = |seconds| OffsetDateTime::from_unix_timestamp(seconds).map_err(|_| PkiError::Time(seconds));
    let mut serial = SystemKeys.random(16)?;
    // Positive and of full length, so that it reads the same in DER.
    serial[0] = serial[0] & 0x7f | 0x40;
    params.serial_number = Some(SerialNumber::from_slice(&serial));
    params.not_before = time(validity.start - BACKDATE)?;
    params.not_after = time(validity.end)?;
    params.use_authority_key_identifier_extension = issuer.is_some();
    let signed = match issuer {
        None => params.self_signed(key).map(|certificate| certificate.pem()),
        Some(Ca(issuer)) => KeyPair::from_pem(issuer.key.expose())
            .and_then(|issuer_key| groups::sign(&params, key, &issuer.pem, issuer_key)),
    };
    Ok(Certificate {
        pem: signed.map_err(|source| PkiError::Certificate { name: name.into(), source })?,
        key: Secret::new(key.serialize_pem()),
        serial: hex::encode(serial),
        issued: validity.start,
        not_after: validity.end,
    })
}

/// The serial number of a certificate that a server presented.
pub fn serial_of(der: &[u8]) -> Option<String> {
    let (_, certificate) = x509_parser::parse_x509_certificate(der).ok()?;
    Some(hex::encode(certificate.raw_serial()))
}

#[cfg(test)]
mod tests {
    use x509_parser::pem::parse_x509_pem;

    use super::*;

    const NOW: i64 = 1_800_000_000;

    #[test]
    fn a_leaf_is_signed_by_its_authority_alone_and_says_who_it_is() {
        let [ours, other] = ["ours", "other"].map(|name| SystemKeys.ca(name, NOW).unwrap());
        let leaf = SystemKeys
            .issue(&ours, &Request::client("system:node:a", Some("system:nodes")), NOW, 600)
            .unwrap();
        let pems =
            [&leaf.pem, &ours.0.pem, &other.0.pem].map(|pem| parse_x509_pem(pem.as_bytes()).unwrap().1);
        let [parsed, ours, other] = [0, 1, 2].map(|index| pems[index].parse_x509().unwrap());
        assert!(parsed.verify_signature(Some(ours.public_key())).is_ok());
        assert!(parsed.verify_signature(Some(other.public_key())).is_err());
        assert_eq!(parsed.subject().to_string(), "O=system:nodes, CN=system:node:a");
        assert!(!parsed.is_ca());
        assert_eq!([&parsed, &ours].map(|it| it.public_key().parsed().unwrap().key_size()), [256, 256]);
        assert_eq!(parsed.validity().not_before.timestamp(), NOW - 3600);
        assert_eq!(parsed.validity().not_after.timestamp(), NOW + 600);
        assert_eq!(serial_of(&pems[0].contents), Some(leaf.serial));
    }

    #[test]
    fn a_leaf_does_not_outlive_its_authority() {
        let authority = SystemKeys.ca("ours", NOW).unwrap();
        let leaf = SystemKeys
            .issue(&authority, &Request::server("a", ["10.0.0.1".to_owned()]), NOW, i64::MAX)
            .unwrap();
        assert_eq!(leaf.not_after, authority.0.not_after);
    }
}
