//! Whether a server is the one it was before.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, OnceLock};

use keelson_core::{Code, Events, Finding};
use russh::Preferred;
use russh::keys::ssh_key::certificate::CertType;
use russh::keys::{Algorithm, Certificate, HashAlg, PublicKey, PublicKeyOrCertificate};

use super::known_hosts::{Kind, Known, KnownHosts, entry_name};
use super::{Environment, Hop};
use crate::locked;

const FILE: &str = "~/.ssh/known_hosts";
const RECORD: &str = "the cluster's record";
/// OpenSSH takes no such signature, from a host or from an authority.
const RSA_WITH_SHA1: Algorithm = Algorithm::Rsa { hash: None };

pub(crate) struct HostKeys {
    paths: Vec<PathBuf>,
    files: OnceLock<Result<Vec<KnownHosts>, Finding>>,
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
    /// A review found that it differs from the recorded one, so it must not be recorded in its turn.
    refused: bool,
}

impl HostKeys {
    pub(super) fn new(
        environment: &Environment,
        recorded: BTreeMap<String, String>,
        events: &Events,
    ) -> Self {
        Self {
            paths: environment.known_hosts_files(),
            files: OnceLock::new(),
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
        let accepted = seen.iter().filter(|(_, seen)| !seen.refused);
        accepted.filter_map(|(name, seen)| Some((name.clone(), seen.key.to_openssh().ok()?))).collect()
    }

    pub(crate) fn changed_hosts(&self, recorded: &BTreeMap<String, String>) -> Vec<String> {
        let has_changed =
            |seen: &&Seen| !seen.vouched && is_recorded(recorded, &seen.hop, &seen.key).is_err();
        locked(&self.seen).values().filter(has_changed).filter_map(|seen| seen.hop.node.clone()).collect()
    }

    pub(crate) fn review(&self, recorded: &BTreeMap<String, String>) -> Vec<Finding> {
        let mut findings = Vec::new();
        for seen in locked(&self.seen).values_mut().filter(|seen| !seen.vouched) {
            match is_recorded(recorded, &seen.hop, &seen.key) {
                Ok(true) => {}
                Ok(false) => self.show(seen),
                Err(finding) => {
                    seen.refused = true;
                    findings.push(Finding { host: seen.hop.node.clone(), ..finding });
                }
            }
        }
        findings
    }

    fn known(&self, hop: &Hop) -> Result<Vec<Known>, Finding> {
        let files = self.files.get_or_init(|| self.paths.iter().map(|path| KnownHosts::read(path)).collect());
        let files = files.as_ref().map_err(Finding::clone)?;
        Ok(files.iter().flat_map(|file| file.entries(&hop.address, hop.login.port)).collect())
    }

    /// Asks first for the kinds of key that are known, so that a server with several shows one of those.
    pub(super) fn preferences(&self, hop: &Hop) -> Result<Preferred, Finding> {
        let known = self.known(hop)?;
        let recorded = recorded_key(&self.recorded, hop);
        let is_listed = |algorithm: &Algorithm| keys(&known, Kind::Key).any(|(key, _)| fits(key, algorithm));
        let mut algorithms = Preferred::DEFAULT.key.into_owned();
        algorithms.retain(|algorithm| *algorithm != RSA_WITH_SHA1);
        algorithms.sort_by_key(|algorithm| {
            (!is_listed(algorithm), !recorded.iter().any(|key| fits(key, algorithm)))
        });
        let has = |kind: Kind| known.iter().any(|entry| entry.kind == kind);
        // Only its certificate tells that a host's authority is revoked.
        let wants_certificate = |algorithm: &&Algorithm| {
            has(Kind::Authority) || (has(Kind::Revoked) && (!has(Kind::Key) || is_listed(algorithm)))
        };
        let certificates: Vec<Algorithm> = algorithms.iter().filter(wants_certificate).cloned().collect();
        Ok(Preferred {
            key: Cow::Owned(algorithms),
            host_key_certificates: Cow::Owned(certificates),
            ..Preferred::DEFAULT
        })
    }

    /// `known_hosts` is asked first, so no record outranks its refusal.
    pub(super) fn check(&self, hop: &Hop, offered: &PublicKeyOrCertificate) -> Result<(), Finding> {
        let key = offered.public_key();
        let vouched = vouches(&self.known(hop)?, hop, offered)?;
        let mut seen = locked(&self.seen);
        let is_familiar = match seen.get(&hop.endpoint) {
            _ if vouched => true,
            Some(earlier) if same(&earlier.key, &key) => true,
            Some(earlier) => {
                return Err(changed(hop, &key, &describe(&earlier.key), "an earlier connection of this run"));
            }
            None => is_recorded(&self.recorded, hop, &key)?,
        };
        let new = Seen { hop: hop.clone(), key, vouched, shown: is_familiar, refused: false };
        let entry = seen.entry(hop.endpoint.clone()).or_insert(new);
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

fn fits(key: &PublicKey, algorithm: &Algorithm) -> bool {
    match (key.algorithm(), algorithm) {
        (Algorithm::Rsa { .. }, Algorithm::Rsa { .. }) => true,
        (theirs, ours) => theirs == *ours,
    }
}

/// The keys of one kind, each with its place.
fn keys(known: &[Known], kind: Kind) -> impl Iterator<Item = (&PublicKey, &str)> {
    let of_kind = known.iter().filter(move |entry| entry.kind == kind);
    of_kind.filter_map(|entry| Some((entry.key.as_ref()?, entry.place.as_str())))
}

/// Whether `known_hosts` lists the key or its authority. An error if it expects anything else of the host.
fn vouches(known: &[Known], hop: &Hop, offered: &PublicKeyOrCertificate) -> Result<bool, Finding> {
    let key = offered.public_key();
    let certificate = match offered {
        PublicKeyOrCertificate::Certificate(certificate) => Some(certificate),
        PublicKeyOrCertificate::PublicKey { .. } => None,
    };
    let signed_by = |signer: &PublicKey| certificate.is_some_and(|c| c.signature_key() == signer.key_data());
    if let Some((revoked, place)) =
        keys(known, Kind::Revoked).find(|(revoked, _)| same(revoked, &key) || signed_by(revoked))
    {
        return Err(Finding::error(Code::SshHostKeyRevoked, format!("the host key of {hop} is revoked"))
            .evidence(format!("{place} revokes {}", describe(revoked)))
            .remedy("Give the host a new key. If it should have one already, this is not that host."));
    }
    if let Some(entry) = known.iter().find(|entry| entry.kind == Kind::Revoked && entry.key.is_none()) {
        return Err(unreadable(hop, &key, entry));
    }
    let listing =
        if known.iter().any(|entry| entry.kind == Kind::Key) { Kind::Key } else { Kind::DefaultPortKey };
    if keys(known, listing).any(|(listed, _)| same(listed, &key)) {
        return Ok(true);
    }
    if let Some((certificate, (authority, _))) =
        certificate.zip(keys(known, Kind::Authority).find(|(authority, _)| signed_by(authority)))
    {
        return check_certificate(certificate, authority, hop).map(|()| true);
    }
    if let Some((old, place)) =
        keys(known, Kind::Key).min_by_key(|(old, _)| old.algorithm() != key.algorithm())
    {
        return Err(changed(hop, &key, &describe(old), place));
    }
    if let Some(entry) = known.iter().find(|entry| entry.key.is_none()) {
        return Err(unreadable(hop, &key, entry));
    }
    if let Some((authority, place)) = keys(known, Kind::Authority).next() {
        return Err(Finding::error(
            Code::SshHostCertificate,
            format!("{hop} shows no certificate from its authority"),
        )
        .evidence(format!(
            "it shows {}\n{place} trusts the authority {}",
            describe(&key),
            describe(authority)
        ))
        .remedy(format!(
            "Another machine may be answering there. Have that authority sign the host's key, or {}",
            how_to_list(hop)
        )));
    }
    Ok(false)
}

fn check_certificate(certificate: &Certificate, authority: &PublicKey, hop: &Hop) -> Result<(), Finding> {
    let names = certificate.valid_principals();
    let address = hop.address.to_lowercase();
    let fault = if certificate.signature().algorithm() == RSA_WITH_SHA1 {
        "it is signed with SHA-1".to_owned()
    } else if certificate.validate([&authority.fingerprint(HashAlg::Sha256)]).is_err() {
        "it has expired, is not valid yet, or has a bad signature".to_owned()
    } else if certificate.cert_type() != CertType::Host || !certificate.critical_options().is_empty() {
        "it is not a plain host certificate".to_owned()
    } else if !names.is_empty() && !names.contains(&address) {
        format!("it is for {}", names.join(", "))
    } else {
        return Ok(());
    };
    Err(Finding::error(Code::SshHostCertificate, format!("the host certificate of {hop} is not valid"))
        .evidence(fault)
        .remedy(format!("Sign the host's key again, with {address} among its principals.")))
}

fn unreadable(hop: &Hop, key: &PublicKey, entry: &Known) -> Finding {
    Finding::error(Code::SshKnownHosts, format!("the host key of {hop} cannot be checked"))
        .evidence(format!("it shows {}\n{} may be about it, and cannot be read", describe(key), entry.place))
        .remedy(
            "Mend or remove that line. An entry is one unbroken line: the names, the key's type, the key.",
        )
}

fn changed(hop: &Hop, new: &PublicKey, old: &str, source: &str) -> Finding {
    Finding::error(Code::SshHostKeyChanged, format!("the host key of {hop} has changed"))
        .evidence(format!("it shows {}\n{source} has {old}", describe(new)))
        .remedy(format!(
            "Another machine may be answering there. If the host was reinstalled, {}",
            how_to_list(hop)
        ))
}

fn how_to_list(hop: &Hop) -> String {
    let (address, port) = (&hop.address, hop.login.port);
    format!(
        "compare the key on its console, then put it in {FILE}: \
         `ssh-keygen -R '{}'; ssh-keyscan -p {port} {address} >> {FILE}`.",
        entry_name(address, port)
    )
}

/// An error if the record has anything else for the host, even what cannot be read.
fn is_recorded(recorded: &BTreeMap<String, String>, hop: &Hop, key: &PublicKey) -> Result<bool, Finding> {
    match recorded_key(recorded, hop) {
        Some(old) if same(&old, key) => Ok(true),
        Some(old) => Err(changed(hop, key, &describe(&old), RECORD)),
        None if recorded.contains_key(&hop.endpoint) => Err(changed(hop, key, "a damaged key", RECORD)),
        None => Ok(false),
    }
}

fn recorded_key(recorded: &BTreeMap<String, String>, hop: &Hop) -> Option<PublicKey> {
    PublicKey::from_openssh(recorded.get(&hop.endpoint)?).ok()
}

/// Comments aside.
pub(super) fn same(one: &PublicKey, other: &PublicKey) -> bool {
    one.key_data() == other.key_data()
}

pub(super) fn describe(key: &PublicKey) -> String {
    format!("{} {}", key.algorithm(), key.fingerprint(HashAlg::Sha256))
}
