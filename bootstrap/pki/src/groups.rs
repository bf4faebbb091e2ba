//! Kubernetes takes each organization of a subject for a group, and rcgen keeps one value of each attribute.
//!
//! So further groups are written as attributes that nobody uses, and get their true type just before signing.

use rcgen::{
    CertificateParams, DistinguishedName, DnType, DnValue, Error, Issuer, KeyPair, PublicKeyData,
    SignatureAlgorithm, SigningKey,
};

/// The last arcs of the stand-ins' identifiers. Each takes one byte, as the organization's does.
const STAND_INS: std::ops::Range<u8> = 108..128;
const ORGANIZATION: u8 = 10;
const UTF8_STRING: u8 = 12;

pub const MOST_GROUPS: usize = (STAND_INS.end - STAND_INS.start) as usize;

fn attribute(arc: u8) -> DnType {
    DnType::CustomDnType(vec![2, 5, 4, arc.into()])
}

pub(crate) fn add(subject: &mut DistinguishedName, groups: &[String]) -> Result<(), Error> {
    if groups.len() > MOST_GROUPS {
        return Err(Error::InvalidNameType);
    }
    STAND_INS
        .zip(groups)
        .for_each(|(arc, group)| subject.push(attribute(arc), DnValue::Utf8String(group.clone())));
    Ok(())
}

/// Gives the certificate as PEM.
pub(crate) fn sign(
    params: &CertificateParams,
    key: &KeyPair,
    ca: &str,
    ca_key: KeyPair,
) -> Result<String, Error> {
    let stand_ins: Vec<_> =
        STAND_INS.filter(|arc| params.distinguished_name.get(&attribute(*arc)).is_some()).collect();
    let issuer = Issuer::from_ca_cert_pem(ca, Signer { key: ca_key, stand_ins: &stand_ins })?;
    let der = with_true_types(params.signed_by(key, &issuer)?.der(), &stand_ins);
    let unix_lines = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    Ok(pem::encode_config(&pem::Pem::new("CERTIFICATE", der), unix_lines))
}

fn with_true_types(der: &[u8], stand_ins: &[u8]) -> Vec<u8> {
    let mut der = der.to_vec();
    for arc in stand_ins {
        let encoded = [6, 3, 0x55, 4, *arc, UTF8_STRING];
        if let Some(start) = der.windows(encoded.len()).position(|bytes| bytes == encoded) {
            der[start + 4] = ORGANIZATION;
        }
    }
    der
}

struct Signer<'a> {
    key: KeyPair,
    stand_ins: &'a [u8],
}

impl SigningKey for Signer<'_> {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        self.key.sign(&with_true_types(message, self.stand_ins))
    }
}

impl PublicKeyData for Signer<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.key.der_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        self.key.algorithm()
    }
}

#[cfg(test)]
mod tests {
    use x509_parser::pem::parse_x509_pem;

    use crate::{Keys, Request, SystemKeys};

    #[test]
    fn every_group_is_an_organization_under_a_valid_signature() {
        let ca = SystemKeys.ca("ca", 0).unwrap();
        let request = Request {
            more_groups: vec!["qa".into(), "bereitschaft-süd".into()],
            ..Request::client("alice", Some("dev"))
        };
        let issued = SystemKeys.issue(&ca, &request, 0, 60).unwrap();
        let [leaf, ca] = [&issued.pem, &ca.0.pem].map(|pem| parse_x509_pem(pem.as_bytes()).unwrap().1);
        let (leaf, ca) = (leaf.parse_x509().unwrap(), ca.parse_x509().unwrap());
        let groups: Vec<_> = leaf.subject().iter_organization().map(|it| it.as_str().unwrap()).collect();
        assert_eq!(groups, ["dev", "qa", "bereitschaft-süd"]);
        leaf.verify_signature(Some(ca.public_key())).unwrap();
    }
}
