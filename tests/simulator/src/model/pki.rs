//! Certificates that are only words: who signed them, and until when they hold.

use std::cell::RefCell;

use keelson_core::Secret;
use keelson_pki::{Ca, Certificate, ImportError, Keys, PkiError, Request, SigningKey};

use super::EPOCH;

const CA_LIFETIME: i64 = 20 * 365 * 86_400;

pub struct SeededKeys(RefCell<fastrand::Rng>);

impl SeededKeys {
    pub fn new(seed: u64) -> Self {
        Self(RefCell::new(fastrand::Rng::with_seed(seed)))
    }

    fn serial(&self) -> String {
        format!("{:016x}", self.0.borrow_mut().u64(..))
    }
}

impl Keys for SeededKeys {
    fn random(&self, length: usize) -> Result<Vec<u8>, PkiError> {
        let mut bytes = vec![0; length];
        self.0.borrow_mut().fill(&mut bytes);
        Ok(bytes)
    }

    fn signing_key(&self) -> Result<SigningKey, PkiError> {
        let public = self.serial();
        Ok(SigningKey { private: Secret::new(public.clone()), public })
    }

    fn ca(&self, _: &str, now: i64) -> Result<Ca, PkiError> {
        let (serial, not_after) = (self.serial(), now + CA_LIFETIME);
        Ok(Ca(Certificate {
            pem: format!("{serial}\n"),
            key: Secret::default(),
            serial,
            issued: now,
            not_after,
        }))
    }

    fn issue(&self, ca: &Ca, _: &Request, now: i64, lifetime: i64) -> Result<Certificate, PkiError> {
        let (serial, not_after) = (self.serial(), now.saturating_add(lifetime).min(ca.0.not_after));
        let pem = format!("{serial} {} {not_after}\n", ca.0.serial);
        Ok(Certificate { pem, key: Secret::default(), serial, issued: now, not_after })
    }

    fn import_ca(&self, pem: &str, _: &Secret) -> Result<Ca, ImportError> {
        let (serial, not_after) = (pem.trim().to_owned(), EPOCH + CA_LIFETIME / 2);
        Ok(Ca(Certificate { pem: pem.to_owned(), key: Secret::default(), serial, issued: EPOCH, not_after }))
    }

    fn import_signing_key(&self, private: &Secret) -> Result<SigningKey, ImportError> {
        Ok(SigningKey { private: private.clone(), public: private.expose().to_owned() })
    }

    fn cross_sign(&self, _: &Ca, _: &Ca, _: i64) -> Result<String, PkiError> {
        Ok("bridge\n".to_owned())
    }
}

/// What one side brings to a handshake.
#[derive(Debug, Clone, Default)]
pub struct Credentials {
    pub serial: String,
    issuer: String,
    not_after: i64,
    trusted: Vec<String>,
}

impl Credentials {
    pub fn parse(certificate: &str, trusted: &str) -> Self {
        let mut words = certificate.split_whitespace();
        let mut word = || words.next().unwrap_or_default().to_owned();
        let (serial, issuer, not_after) = (word(), word(), word().parse().unwrap_or(0));
        Self { serial, issuer, not_after, trusted: trusted.lines().map(str::to_owned).collect() }
    }

    pub fn trusts(&self, ca: &str) -> bool {
        self.trusted.iter().any(|trusted| trusted == ca)
    }

    /// The errors are in rustls's words.
    pub fn accepts(&self, peer: &Self, now: i64) -> Result<(), &'static str> {
        if peer.not_after <= now {
            Err("invalid peer certificate: certificate expired")
        } else if !self.trusted.contains(&peer.issuer) {
            Err("invalid peer certificate: UnknownIssuer")
        } else {
            Ok(())
        }
    }

    pub fn handshake(&self, server: &Self, now: i64) -> Result<(), &'static str> {
        self.accepts(server, now)?;
        server.accepts(self, now).map_err(|_| "received fatal alert: BadCertificate")
    }
}
