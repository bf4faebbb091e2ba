//! Who can read a snapshot (age), and who wrote it (a MAC).

// age prefers its post-quantum keys, which the `age` program of most distributions cannot read yet.
#![allow(deprecated)]

use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, BufRead, Read, Write};
use std::path::Path;

use age::secrecy::ExposeSecret;
use aws_lc_rs::hmac;
use keelson_core::{Code, Finding, Secret};
use serde::{Deserialize, Serialize};

use crate::Form;

const PASSPHRASE_VARIABLE: &str = "KEELSON_IDENTITY_PASSPHRASE";

/// A cluster's age identity. The hosts hold only [`Self::recipient`] and [`Self::mac_key`].
#[derive(Clone)]
pub struct RecoveryKey(age::x25519::Identity);

impl RecoveryKey {
    pub fn generate() -> Self {
        Self(age::x25519::Identity::generate())
    }

    /// Reads the key alone, or an identity file with comments around it.
    pub fn parse(text: &str) -> Result<Self, Finding> {
        let mut lines = key_lines(text);
        match (lines.next(), lines.next()) {
            (Some((number, line)), None) => {
                line.parse().map(Self).map_err(|why| bad_identity(why).line(number))
            }
            (None, _) => Err(bad_identity("it holds no key")),
            (Some(_), Some(_)) => Err(bad_identity("it holds more than one line that is not a comment")),
        }
    }

    /// `AGE-SECRET-KEY-1…`, without a line break.
    pub fn expose(&self) -> Secret {
        Secret::new(self.0.to_string().expose_secret())
    }

    /// `age1…`
    pub fn recipient(&self) -> String {
        self.0.to_public().to_string()
    }

    /// Signs snapshots, and opens none: the recovery key cannot be worked out from it.
    pub fn mac_key(&self) -> Secret {
        let key = hmac::Key::new(hmac::HMAC_SHA256, self.expose().expose().as_bytes());
        Secret::new(hex::encode(hmac::sign(&key, b"keelson snapshot mac key 1")))
    }
}

impl fmt::Debug for RecoveryKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RecoveryKey({})", self.recipient())
    }
}

fn key_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
}

fn bad_identity(why: impl Into<String>) -> Finding {
    Finding::error(Code::IdentityInvalid, "this is not an age identity")
        .evidence(why)
        .remedy("Give the cluster's recovery.key, or a file from age-keygen. The key starts AGE-SECRET-KEY-.")
}

fn identity_text(mut bytes: Vec<u8>, passphrase: Option<&Secret>) -> Result<String, Finding> {
    if Form::of(&bytes) == Some(Form::Encrypted) {
        let locked = |why: String| {
            bad_identity(why).remedy(format!("Set {PASSPHRASE_VARIABLE} to the passphrase that protects it."))
        };
        let passphrase = passphrase.ok_or_else(|| locked("it is encrypted".to_owned()))?;
        let mut identity = age::scrypt::Identity::new(passphrase.expose().to_owned().into());
        // The limit of the `age` program. The library's own follows this machine's speed.
        identity.set_max_work_factor(22);
        bytes = age::decrypt(&identity, &bytes).map_err(|error| locked(error.to_string()))?;
    }
    let text = String::from_utf8(bytes).map_err(|_| bad_identity("it is not text"))?;
    let is_foreign = |line: &str| line.starts_with("AGE-PLUGIN-") || line.ends_with("PRIVATE KEY-----");
    if key_lines(&text).any(|(_, line)| is_foreign(line)) {
        return Err(bad_identity("it is an SSH key or a plugin's, and keelson encrypts to neither").remedy(
            "Give recovery.key, or a recipient's file from age-keygen. Open a file that was encrypted to this key by \
             other means with `age --decrypt`, and give the result.",
        ));
    }
    Ok(text)
}

/// A signature, and which key made it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mac {
    pub key_id: String,
    pub hmac_sha256: String,
}

#[derive(Clone)]
pub struct MacKey(hmac::Key);

impl MacKey {
    /// From [`RecoveryKey::mac_key`].
    pub fn new(key: &Secret) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, key.expose().trim().as_bytes()))
    }

    /// `purpose` keeps a signature on one kind of file from passing for another.
    pub fn sign(&self, purpose: &str, message: &[u8]) -> Mac {
        Mac { key_id: self.id(), hmac_sha256: hex::encode(self.tag(purpose, message)) }
    }

    fn id(&self) -> String {
        hex::encode(&self.tag("key id", b"").as_ref()[..8])
    }

    fn tag(&self, purpose: &str, message: &[u8]) -> hmac::Tag {
        let mut context = hmac::Context::with_key(&self.0);
        for part in [purpose.as_bytes(), b"\0", message] {
            context.update(part);
        }
        context.sign()
    }

    fn signed(&self, purpose: &str, message: &[u8], mac: &Mac) -> bool {
        let given = hex::decode(&mac.hmac_sha256).unwrap_or_default();
        aws_lc_rs::constant_time::verify_slices_are_equal(self.tag(purpose, message).as_ref(), &given).is_ok()
    }
}

impl fmt::Debug for MacKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MacKey({})", self.id())
    }
}

/// What is known of who wrote a file. Anyone with a recipient's public key can make all but the first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Authenticity {
    /// Signed by a key in hand.
    Authentic,
    Unsigned,
    /// Signed, by a key that is not in hand.
    UnknownKey,
}

#[derive(Clone)]
enum Identity {
    Classic(age::x25519::Identity),
    PostQuantum(Box<age::pq::Identity>),
}

/// The keys in hand, to open files and to check who wrote them.
#[derive(Clone, Default)]
pub struct Keyring {
    identities: Vec<Identity>,
    mac_keys: Vec<MacKey>,
}

impl Keyring {
    /// Reads age identity files.
    pub fn from_files(paths: &[impl AsRef<Path>]) -> Result<Self, Finding> {
        Self::from_protected_files(paths, None)
    }

    /// `passphrase` opens those that `age --passphrase` has encrypted.
    pub fn from_protected_files(
        paths: &[impl AsRef<Path>],
        passphrase: Option<&Secret>,
    ) -> Result<Self, Finding> {
        let mut keyring = Self::default();
        for path in paths.iter().map(AsRef::as_ref) {
            let named = |finding| Finding {
                message: format!("cannot read {} as an age identity", path.display()),
                ..finding
            };
            let mut bytes = Vec::new();
            std::fs::File::open(path)
                .and_then(|file| file.take(1 << 20).read_to_end(&mut bytes))
                .map_err(|error| named(bad_identity(error.to_string())))?;
            let text = identity_text(bytes, passphrase).map_err(named)?;
            keyring = keyring.with_identities(&text).map_err(named)?;
        }
        Ok(keyring)
    }

    fn with_identities(mut self, text: &str) -> Result<Self, Finding> {
        if key_lines(text).next().is_none() {
            return Err(bad_identity("it holds no key"));
        }
        for (number, line) in key_lines(text) {
            match (line.parse(), line.parse()) {
                (Ok(classic), _) => self = self.with_recovery_key(&RecoveryKey(classic)),
                (_, Ok(other)) => self.identities.push(Identity::PostQuantum(Box::new(other))),
                (Err(why), Err(_)) => return Err(bad_identity(why).line(number)),
            }
        }
        Ok(self)
    }

    pub fn with_recovery_key(mut self, key: &RecoveryKey) -> Self {
        self.identities.push(Identity::Classic(key.0.clone()));
        self.with_mac_key(MacKey::new(&key.mac_key()))
    }

    pub fn with_mac_key(mut self, key: MacKey) -> Self {
        self.mac_keys.push(key);
        self
    }

    /// Fails if `mac` names a key in hand that did not make it.
    pub fn check(&self, purpose: &str, message: &[u8], mac: Option<&Mac>) -> Result<Authenticity, Finding> {
        let Some(mac) = mac else { return Ok(Authenticity::Unsigned) };
        match self.mac_keys.iter().find(|key| key.id() == mac.key_id) {
            None => Ok(Authenticity::UnknownKey),
            Some(key) if key.signed(purpose, message, mac) => Ok(Authenticity::Authentic),
            Some(_) => {
                Err(Finding::error(Code::SnapshotForged, format!("the {purpose} was altered or forged"))
                    .evidence(format!(
                        "its MAC does not match, under the recovery key with id {}",
                        mac.key_id
                    ))
                    .remedy(
                        "Do not restore it. Use another snapshot, and find out who can write to the store.",
                    ))
            }
        }
    }

    /// The plain text of an age file. Damage past the header shows as an error in reading.
    pub fn decrypt<R: BufRead>(&self, input: R) -> Result<impl Read + use<R>, Finding> {
        let identities = self.identities.iter().map(|identity| match identity {
            Identity::Classic(identity) => identity as &dyn age::Identity,
            Identity::PostQuantum(identity) => identity.as_ref(),
        });
        let remedy = "Give the cluster's recovery.key, or another recipient's key, with --identity FILE.";
        age::Decryptor::new_buffered(input).and_then(|file| file.decrypt(identities)).map_err(|error| {
            match error {
                age::DecryptError::NoMatchingKeys if self.identities.is_empty() => {
                    Finding::error(Code::IdentityNeeded, "it is encrypted, and no key was given")
                        .evidence("it is an age file")
                        .remedy(remedy)
                }
                age::DecryptError::NoMatchingKeys => {
                    Finding::error(Code::WrongKey, "wrong key: it is not encrypted to any identity given")
                        .evidence(format!("tried {self:?}; a damaged age header looks the same"))
                        .remedy(remedy)
                }
                other => {
                    Finding::error(Code::SnapshotDamaged, "its encryption header is damaged or truncated")
                        .evidence(other.to_string())
                        .remedy("Use another copy of it, or an earlier snapshot.")
                }
            }
        })
    }
}

impl fmt::Debug for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let public = self.identities.iter().map(|identity| match identity {
            Identity::Classic(identity) => identity.to_public().to_string(),
            Identity::PostQuantum(_) => "a post-quantum key".to_owned(),
        });
        f.write_str(&public.collect::<Vec<_>>().join(", "))
    }
}

/// The age public keys to encrypt to. With none, nothing is encrypted.
#[derive(Clone, Default)]
pub struct Recipients {
    classic: Vec<age::x25519::Recipient>,
    post_quantum: Vec<age::pq::Recipient>,
    /// All of them, as text.
    spelt: BTreeSet<String>,
}

impl Recipients {
    pub fn parse(keys: &[impl AsRef<str>]) -> Result<Self, Finding> {
        // A secret key given by mistake must not be echoed, so a bad one is named by its place.
        let invalid = |why: String| {
            Finding::error(Code::RecipientInvalid, "cannot encrypt to these recipients")
                .evidence(why)
                .remedy("Give age public keys of one kind (age1…), as `age-keygen -y KEYFILE` prints them.")
        };
        let mut recipients = Self::default();
        for (place, key) in (1..).zip(keys.iter().map(|key| key.as_ref().trim())) {
            match (key.parse(), key.parse()) {
                (Ok(classic), _) => recipients.classic.push(classic),
                (_, Ok(other)) => recipients.post_quantum.push(other),
                _ if key.starts_with("AGE-SECRET-KEY") => {
                    return Err(invalid(format!("recipient {place} is a secret key")));
                }
                (Err(why), Err(_)) => {
                    return Err(invalid(format!("recipient {place} is not an age key: {why}")));
                }
            }
            recipients.spelt.insert(key.to_ascii_lowercase());
        }
        if !recipients.classic.is_empty() && !recipients.post_quantum.is_empty() {
            return Err(invalid("age does not mix post-quantum and classic recipients".to_owned()));
        }
        Ok(recipients)
    }

    pub fn is_empty(&self) -> bool {
        self.classic.is_empty() && self.post_quantum.is_empty()
    }

    /// A key for those who know all of these recipients, in whatever order.
    pub fn as_key(&self) -> MacKey {
        let all: Vec<_> = self.spelt.iter().map(String::as_str).collect();
        MacKey::new(&Secret::new(format!("recipients {}", all.join(" "))))
    }

    /// Copies `input` to `output`, encrypted if there is a recipient.
    pub fn encrypt(&self, input: &mut dyn BufRead, output: &mut dyn Write) -> io::Result<()> {
        if self.is_empty() {
            return pour(input, output);
        }
        let classic = self.classic.iter().map(|key| key as &dyn age::Recipient);
        let all = classic.chain(self.post_quantum.iter().map(|key| key as &dyn age::Recipient));
        let mut writer =
            age::Encryptor::with_recipients(all).map_err(io::Error::other)?.wrap_output(output)?;
        pour(input, &mut writer)?;
        writer.finish().map(drop)
    }
}

/// `io::copy`, in pieces as large as the reader's own.
fn pour(input: &mut dyn BufRead, output: &mut dyn Write) -> io::Result<()> {
    loop {
        let piece = input.fill_buf()?;
        if piece.is_empty() {
            return Ok(());
        }
        output.write_all(piece)?;
        let length = piece.len();
        input.consume(length);
    }
}

impl fmt::Debug for Recipients {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} recipients", self.classic.len() + self.post_quantum.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn code<T>(result: Result<T, Finding>) -> &'static str {
        result.err().unwrap().code.as_str()
    }

    #[test]
    fn a_recovery_key_reads_back_from_an_identity_file_and_is_never_shown() {
        let key = RecoveryKey::generate();
        let file = format!("# public key: {}\r\n\r\n{}\r\n", key.recipient(), key.expose().expose());
        assert_eq!(RecoveryKey::parse(&file).unwrap().mac_key(), key.mac_key());
        assert_ne!(RecoveryKey::generate().mac_key(), key.mac_key());

        let mistyped = RecoveryKey::parse(&format!("{}X", key.expose().expose())).unwrap_err();
        let misplaced = Recipients::parse(&[key.expose().expose()]).unwrap_err();
        let keyring = Keyring::default().with_recovery_key(&key);
        let shown = format!("{key:?} {keyring:?} {mistyped} {misplaced}");
        assert!(!shown.contains(&key.expose().expose()[16..]), "{shown}");
    }

    #[test]
    fn each_recipient_decrypts_and_nobody_else() {
        let [first, second, stranger] = [(); 3].map(|()| RecoveryKey::generate());
        let mut sealed = Vec::new();
        let recipients = Recipients::parse(&[first.recipient(), second.recipient()]).unwrap();
        recipients.encrypt(&mut &b"hello"[..], &mut sealed).unwrap();
        for key in [first, second] {
            let reader = Keyring::default().with_recovery_key(&key).decrypt(&sealed[..]).unwrap();
            assert_eq!(io::read_to_string(reader).unwrap(), "hello");
        }
        assert_eq!(code(Keyring::default().with_recovery_key(&stranger).decrypt(&sealed[..])), "wrong-key");
        assert_eq!(code(Keyring::default().decrypt(&sealed[..])), "identity-needed");
    }

    #[test]
    fn a_mac_binds_key_purpose_and_message() {
        let key = RecoveryKey::generate();
        let mac = MacKey::new(&key.mac_key()).sign("manifest", b"a");
        let keyring = Keyring::default().with_recovery_key(&key);
        assert_eq!(keyring.check("manifest", b"a", Some(&mac)), Ok(Authenticity::Authentic));
        assert_eq!(keyring.check("manifest", b"a", None), Ok(Authenticity::Unsigned));
        assert_eq!(Keyring::default().check("manifest", b"a", Some(&mac)), Ok(Authenticity::UnknownKey));
        assert_eq!(code(keyring.check("manifest", b"b", Some(&mac))), "snapshot-forged");
        assert_eq!(code(keyring.check("segment", b"a", Some(&mac))), "snapshot-forged");
    }

    #[test]
    fn a_passphrase_opens_a_protected_identity() {
        let mut lock = age::scrypt::Recipient::new("right".to_owned().into());
        lock.set_work_factor(2);
        let binary = age::encrypt(&lock, b"the key").unwrap();
        for file in [binary, age::encrypt_and_armor(&lock, b"the key").unwrap().into_bytes()] {
            assert_eq!(identity_text(file.clone(), Some(&Secret::new("right"))).unwrap(), "the key");
            for passphrase in [None, Some(Secret::new("wrong"))] {
                let refusal = identity_text(file.clone(), passphrase.as_ref()).unwrap_err();
                assert!(refusal.remedy.contains(PASSPHRASE_VARIABLE), "{refusal}");
            }
        }
    }
}
