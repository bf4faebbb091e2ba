//! Whether a server is the one it was before.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use keelson_core::{Events, Finding};
use russh::Preferred;
use russh::keys::ssh_key::certificate::CertType;
use russh::keys::{Algorithm, Certificate, HashAlg, PublicKey, PublicKeyOrCertificate};

use super::known_hosts::{Kind, Known, entries, entry_name, glob};
use super::{Environment, Hop};
use crate::locked;

const FILE: &str = "~/.ssh/known_hosts";
const RECORD: &str = "the cluster's record";

pub(crate) struct HostKeys {
    path: std::path::PathBuf,
    file: OnceLock<Result<String, Finding>>,
    recorded: BTreeMap<String, String>,
    seen: Mutex<BTreeMap<String, Seen>>,
    deferred: AtomicBool,
    events: Events,
}

struct Seen {
    hop: Hop,
    key: PublicKey,
    /// By `known_hosts`, which is how a user accepts a key that differs from the recorded one.
    vouched: bool,
    shown: bool,
}

impl HostKeys {
    pub(super) fn new(
        environment: &Environment,
        recorded: BTreeMap<String, String>,
        events: &Events,
    ) -> Self {
        Self {
            path: environment.expand(FILE),
            file: OnceLock::new(),
            recorded,
            seen: Mutex::default(),
            deferred: false.into(),
            events: events.clone(),
        }
    }

    pub(crate) fn defer(&self) {
        self.deferred.store(true, Ordering::Relaxed);
    }

    pub(crate) fn seen(&self) -> BTreeMap<String, String> {
        let seen = locked(&self.seen);
        seen.iter().filter_map(|(name, seen)| Some((name.clone(), seen.key.to_openssh().ok()?))).collect()
    }

    pub(crate) fn review(&self, recorded: &BTreeMap<String, String>) -> Vec<Finding> {
        let mut findings = Vec::new();
        for seen in locked(&self.seen).values_mut().filter(|seen| !seen.vouched) {
            match recorded_key(recorded, &seen.hop) {
                Some(old) if same(&old, &seen.key) => {}
                Some(old) => {
                    let finding = changed(&seen.hop, &seen.key, &old, RECORD);
                    findings.push(Finding { host: seen.hop.node.clone(), ..finding });
                }
                None => self.show(seen),
            }
        }
        findings
    }

    fn known(&self, hop: &Hop) -> Result<Vec<Known>, Finding> {
        let text = self.file.get_or_init(|| match std::fs::read(&self.path) {
            Ok(bytes) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                Ok(String::new())
            }
            Err(error) => {
                Err(Finding::error("ssh-known-hosts", format!("cannot read {}", self.path.display()))
                    .caused_by(&error)
                    .remedy("Make the file readable: without it, host keys cannot be checked."))
            }
        });
        Ok(entries(text.as_ref().map_err(Finding::clone)?, &hop.address, hop.login.port))
    }

    /// Asks first for the kinds of key that are known, so that a server with several shows one of those.
    pub(super) fn preferences(&self, hop: &Hop) -> Result<Preferred, Finding> {
        let known = self.known(hop)?;
        let recorded = recorded_key(&self.recorded, hop);
        let mut algorithms = Preferred::DEFAULT.key.into_owned();
        algorithms.sort_by_key(|algorithm| {
            let fits = |key: &PublicKey| match (key.algorithm(), algorithm) {
                (Algorithm::Rsa { .. }, Algorithm::Rsa { .. }) => true,
                (theirs, ours) => theirs == *ours,
            };
            (
                !known.iter().any(|entry| entry.kind == Kind::Key && fits(&entry.key)),
                !recorded.iter().any(fits),
            )
        });
        let has_authority = known.iter().any(|entry| entry.kind == Kind::Authority);
        let certificates = if has_authority { algorithms.clone() } else { Vec::new() };
        Ok(Preferred {
            key: Cow::Owned(algorithms),
            host_key_certificates: Cow::Owned(certificates),
            ..Preferred::DEFAULT
        })
    }

    pub(super) fn check(&self, hop: &Hop, offered: &PublicKeyOrCertificate) -> Result<(), Finding> {
        let key = offered.public_key();
        let vouched = vouches(&self.known(hop)?, hop, offered)?;
        let mut seen = locked(&self.seen);
        let (old, source) = match seen.get(&hop.endpoint()) {
            Some(earlier) => (Some(earlier.key.clone()), "an earlier connection of this run"),
            None => (recorded_key(&self.recorded, hop), RECORD),
        };
        if let Some(old) = old.as_ref().filter(|old| !vouched && !same(old, &key)) {
            return Err(changed(hop, &key, old, source));
        }
        let new = Seen { hop: hop.clone(), key, vouched, shown: vouched || old.is_some() };
        let entry = seen.entry(hop.endpoint()).or_insert(new);
        if !self.deferred.load(Ordering::Relaxed) {
            self.show(entry);
        }
        Ok(())
    }

    fn show(&self, seen: &mut Seen) {
        if !std::mem::replace(&mut seen.shown, true) {
            let events =
                seen.hop.node.as_ref().map_or_else(|| self.events.clone(), |node| self.events.on(node));
            events.step(format!("accepted the new host key of {}: {}", seen.hop, describe(&seen.key)));
        }
    }
}

/// Whether `known_hosts` lists the key or its authority. An error if it speaks against it.
fn vouches(known: &[Known], hop: &Hop, offered: &PublicKeyOrCertificate) -> Result<bool, Finding> {
    let key = offered.public_key();
    let certificate = match offered {
        PublicKeyOrCertificate::Certificate(certificate) => Some(certificate),
        PublicKeyOrCertificate::PublicKey { .. } => None,
    };
    let signed = |entry: &Known| certificate.is_some_and(|c| c.signature_key() == entry.key.key_data());
    let of_kind = |kind| known.iter().filter(move |entry| entry.kind == kind);
    if let Some(entry) = of_kind(Kind::Revoked).find(|entry| same(&entry.key, &key) || signed(entry)) {
        return Err(Finding::error("ssh-host-key-revoked", format!("the host key of {hop} is revoked"))
            .evidence(format!("{FILE} line {} revokes {}", entry.line, describe(&entry.key)))
            .remedy("Give the host a new key. If it should have one already, this is not that host."));
    }
    if of_kind(Kind::Key).any(|entry| same(&entry.key, &key)) {
        return Ok(true);
    }
    if let Some((certificate, authority)) =
        certificate.zip(of_kind(Kind::Authority).find(|entry| signed(entry)))
    {
        return check_certificate(certificate, &authority.key, hop).map(|()| true);
    }
    match of_kind(Kind::Key).min_by_key(|entry| entry.key.algorithm() != key.algorithm()) {
        Some(entry) => Err(changed(hop, &key, &entry.key, &format!("{FILE} line {}", entry.line))),
        None => Ok(false),
    }
}

fn check_certificate(certificate: &Certificate, authority: &PublicKey, hop: &Hop) -> Result<(), Finding> {
    let names = certificate.valid_principals();
    let address = hop.address.to_lowercase();
    let fault = if certificate.validate([&authority.fingerprint(HashAlg::Sha256)]).is_err() {
        "it has expired, is not valid yet, or has a bad signature".to_owned()
    } else if certificate.cert_type() != CertType::Host || !certificate.critical_options().is_empty() {
        "it is not a plain host certificate".to_owned()
    } else if !names.is_empty() && !names.iter().any(|name| glob(name, &address)) {
        format!("it is for {}", names.join(", "))
    } else {
        return Ok(());
    };
    Err(Finding::error("ssh-host-certificate", format!("the host certificate of {hop} is not valid"))
        .evidence(fault)
        .remedy(format!("Sign the host's key again, with {address} among its principals.")))
}

fn changed(hop: &Hop, new: &PublicKey, old: &PublicKey, source: &str) -> Finding {
    let (address, port) = (&hop.address, hop.login.port);
    Finding::error("ssh-host-key-changed", format!("the host key of {hop} has changed"))
        .evidence(format!("it shows {}\n{source} has {}", describe(new), describe(old)))
        .remedy(format!(
            "Another machine may be answering there. If the host was reinstalled, compare the key on its console, \
             then put it in {FILE}: `ssh-keygen -R '{}'; ssh-keyscan -p {port} {address} >> {FILE}`.",
            entry_name(address, port)
        ))
}

fn recorded_key(recorded: &BTreeMap<String, String>, hop: &Hop) -> Option<PublicKey> {
    PublicKey::from_openssh(recorded.get(&hop.endpoint())?).ok()
}

/// Comments aside.
pub(super) fn same(one: &PublicKey, other: &PublicKey) -> bool {
    one.key_data() == other.key_data()
}

pub(super) fn describe(key: &PublicKey) -> String {
    format!("{} {}", key.algorithm(), key.fingerprint(HashAlg::Sha256))
}
