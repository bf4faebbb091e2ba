//! OpenSSH's `known_hosts`, with hashed names, wildcards, negation, `@cert-authority` and `@revoked`.

use std::io::ErrorKind;
use std::path::Path;

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keelson_core::{Code, Finding};
use russh::keys::{Certificate, PublicKey};

/// How the Base64 of every key starts.
const KEY_START: &str = "AAAA";
/// Over how many lines a wrapped list of names is followed.
const MAX_WRAPPED_LINES: usize = 16;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Key,
    /// Of the same address on port 22. OpenSSH accepts it on another port, but holds no other key against
    /// the host, since a forwarded port may lead to another machine.
    DefaultPortKey,
    Authority,
    Revoked,
}

#[derive(Debug, Clone)]
pub(super) struct Known {
    pub kind: Kind,
    /// `None` for a line that may be about the host, and cannot be read.
    pub key: Option<PublicKey>,
    /// The file and the line.
    pub place: String,
}

pub(super) struct KnownHosts {
    name: String,
    text: String,
}

/// How OpenSSH writes a host in the file.
pub(super) fn entry_name(address: &str, port: u16) -> String {
    let address = address.to_lowercase();
    if port == 22 { address } else { format!("[{address}]:{port}") }
}

impl KnownHosts {
    /// A file that does not exist is empty.
    pub fn read(path: &Path) -> Result<Self, Finding> {
        let name = path.display().to_string();
        let error = match std::fs::read(path) {
            Ok(bytes) => return Ok(Self::decode(name, &bytes)),
            Err(error) => error,
        };
        let remedy = match error.kind() {
            // A link into a directory that the container lacks is not an absent file.
            ErrorKind::NotFound if path.is_symlink() => {
                "It is a link that leads nowhere from here. Mount its target, or put a copy in its place."
            }
            ErrorKind::NotFound | ErrorKind::NotADirectory => return Ok(Self::decode(name, &[])),
            _ => "Make the file readable: without it, host keys cannot be checked.",
        };
        Err(Finding::error(Code::SshKnownHosts, format!("cannot read {name}"))
            .caused_by(&error)
            .remedy(remedy))
    }

    /// All that counts in the file is ASCII, which UTF-16 and UTF-32 only pad with zeros. Dropping those also
    /// reads a file in which PowerShell's `>>` and `ssh` have each written lines in their own encoding.
    fn decode(name: String, bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes)
            .replace('\0', "")
            .replace(|c: char| !c.is_ascii() || c == '"' || c == '\'', " ")
            .replace("\r\n", "\n")
            .replace('\r', "\n");
        Self { name, text }
    }

    /// The lines about one host.
    pub fn entries(&self, address: &str, port: u16) -> Vec<Known> {
        let host = Host { name: entry_name(address, port), address: address.to_lowercase(), port };
        let lines: Vec<&str> = self.text.lines().collect();
        let entry = |(index, line): (usize, &&str)| {
            let (kind, key) = host.entry(line, &lines[index + 1..])?;
            Some(Known { kind, key, place: format!("{} line {}", self.name, index + 1) })
        };
        lines.iter().enumerate().filter_map(entry).collect()
    }
}

struct Host {
    name: String,
    address: String,
    port: u16,
}

impl Host {
    fn entry(&self, line: &str, following: &[&str]) -> Option<(Kind, Option<PublicKey>)> {
        let words: Vec<&str> = line.split_whitespace().collect();
        let (kind, fields) = match *words.first()? {
            "@cert-authority" => (Kind::Authority, &words[1..]),
            "@revoked" => (Kind::Revoked, &words[1..]),
            first if first.starts_with('#') => return None,
            // A marker that is not known may be a misspelt revocation.
            first if first.starts_with('@') => {
                return self
                    .is_mentioned(Kind::Revoked, &words[1..], following)
                    .then_some((Kind::Revoked, None));
            }
            _ => (Kind::Key, &words[..]),
        };
        if let [hosts, algorithm, encoded, comment @ ..] = fields
            && let Some(key) = parse_key(kind, algorithm, encoded)
        {
            if self.is_among(kind, hosts) {
                return Some((kind, Some(key)));
            }
            if matches(hosts, &self.address) {
                return Some((Kind::DefaultPortKey, Some(key)));
            }
            let holds_another_line = comment.iter().any(|word| word.starts_with(KEY_START));
            if !holds_another_line && !is_damaged_hash(hosts) {
                return None;
            }
        }
        self.is_mentioned(kind, fields, following).then_some((kind, None))
    }

    fn is_among(&self, kind: Kind, hosts: &str) -> bool {
        // `[host]:22` and `host:port` are not OpenSSH's spellings, but can mean nothing else.
        let is_spelt_otherwise = |name: &str| {
            name.rsplit_once(':').is_some_and(|(address, port)| {
                address.trim_matches(['[', ']']).eq_ignore_ascii_case(&self.address)
                    && port.parse::<u16>() == Ok(self.port)
            })
        };
        // An authority or a revocation that names no port holds for every port.
        matches(hosts, &self.name)
            || hosts.split(',').any(is_spelt_otherwise)
            || (kind != Kind::Key && matches(hosts, &self.address))
    }

    /// Whether a line that cannot be read may be about this host.
    fn is_mentioned(&self, kind: Kind, fields: &[&str], following: &[&str]) -> bool {
        // Where a line break was lost, the name sticks to the end of the word before it.
        let is_joined_on = |word: &&str| word.to_lowercase().ends_with(&self.name);
        fields.iter().any(|word| self.is_among(kind, word) || is_damaged_hash(word))
            || fields.iter().skip(2).any(is_joined_on)
            || (fields.len() <= 1 && self.is_among(kind, &unwrapped(fields.concat(), following)))
    }
}

/// A list of names at which a line ends, with the rest of it from the lines that follow.
fn unwrapped(mut hosts: String, following: &[&str]) -> String {
    for line in following.iter().take(MAX_WRAPPED_LINES) {
        let mut words = line.split_whitespace();
        hosts.push_str(words.next().unwrap_or_default());
        if words.next().is_some() {
            break;
        }
    }
    hosts
}

fn parse_key(kind: Kind, algorithm: &str, encoded: &str) -> Option<PublicKey> {
    let algorithm = if matches!(algorithm, "rsa-sha2-256" | "rsa-sha2-512") { "ssh-rsa" } else { algorithm };
    let text = format!("{algorithm} {encoded}");
    // As in OpenSSH, revoking a certificate revokes the key in it.
    if kind == Kind::Revoked
        && let Ok(certificate) = Certificate::from_openssh(&text)
    {
        return Some(PublicKey::new(certificate.public_key().clone(), ""));
    }
    PublicKey::from_openssh(&text).ok()
}

struct HashedName {
    salt: Vec<u8>,
    hash: Vec<u8>,
}

fn hashed_name(hosts: &str) -> Option<HashedName> {
    const SHA1_BYTES: usize = 20;
    let (salt, hash) = hosts.strip_prefix("|1|")?.split_once('|')?;
    let decode = |text: &str| BASE64_STANDARD.decode(text).ok().filter(|bytes| bytes.len() == SHA1_BYTES);
    Some(HashedName { salt: decode(salt)?, hash: decode(hash)? })
}

/// Such a name may be any host's.
fn is_damaged_hash(hosts: &str) -> bool {
    hosts.contains("|1|") && hashed_name(hosts).is_none()
}

fn matches(hosts: &str, name: &str) -> bool {
    if let Some(HashedName { salt, hash }) = hashed_name(hosts) {
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, &salt);
        return hmac::verify(&key, name.as_bytes(), &hash).is_ok();
    }
    let hosts = hosts.to_lowercase();
    let excluded = hosts.split(',').filter_map(|pattern| pattern.strip_prefix('!')).any(|p| glob(p, name));
    !excluded && hosts.split(',').any(|pattern| glob(pattern, name))
}

/// `*` and `?` only: brackets are literal, as in `[host]:port`.
fn glob(pattern: &str, name: &str) -> bool {
    let (pattern, name) = (pattern.as_bytes(), name.as_bytes());
    let (mut p, mut n, mut last_star) = (0, 0, None);
    while n < name.len() {
        match (pattern.get(p), last_star) {
            (Some(b'*'), _) => (p, last_star) = (p + 1, Some((p + 1, n))),
            (Some(&byte), _) if byte == b'?' || byte == name[n] => (p, n) = (p + 1, n + 1),
            (_, Some((after, from))) => (p, n, last_star) = (after, from + 1, Some((after, from + 1))),
            (_, None) => return false,
        }
    }
    pattern[p..].iter().all(|byte| *byte == b'*')
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB";

    fn entries(bytes: &[u8], address: &str, port: u16) -> Vec<Known> {
        KnownHosts::decode("file".into(), bytes).entries(address, port)
    }

    #[test]
    fn patterns_ports_and_markers() {
        let text = format!(
            "# a.example {KEY}\nA.example,b.example\t {KEY} a comment\n*.example,!b.example {KEY}\n\
             [a.example]:2222 {KEY}\n@cert-authority *.example {KEY}\n@revoked * {KEY}\n[b.example]:22 {KEY}\n"
        );
        let lines = |address: &str, port: u16| {
            let all = entries(text.as_bytes(), address, port);
            let binding = all.iter().filter(|entry| entry.kind != Kind::DefaultPortKey);
            binding.map(|entry| entry.place.replace("file line ", "")).collect::<Vec<_>>().join(" ")
        };
        assert_eq!(lines("a.example", 22), "2 3 5 6");
        assert_eq!(lines("b.example", 22), "2 5 6 7");
        assert_eq!(lines("a.example", 2222), "4 5 6");
        assert_eq!(entries(text.as_bytes(), "other", 22)[0].kind, Kind::Revoked);
    }

    #[test]
    fn a_line_is_read_however_it_was_saved() {
        let line = format!("\u{feff}a.example {KEY}\r\n");
        let little: Vec<u8> = line.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let big: Vec<u8> = line.encode_utf16().skip(1).flat_map(u16::to_be_bytes).collect();
        let mixed = [format!("b.example {KEY}\n").into_bytes(), little.clone()].concat();
        let quoted = format!("# old\r\"a.example {KEY}\"\r").into_bytes();
        for bytes in [line.into_bytes(), little, big, mixed, quoted] {
            let found = entries(&bytes, "a.example", 22);
            assert!(matches!(&found[..], [only] if only.key.is_some()), "{found:?}");
        }
    }

    #[test]
    fn a_line_that_cannot_be_read_counts_for_the_hosts_that_it_may_be_about() {
        for (text, kind, is_about_others) in [
            ("a.example ssh-rsa junk".to_owned(), Kind::Key, false),
            (format!("b.example, a.example {KEY}"), Kind::Key, false),
            (format!("b.example,a.exa\nmple {KEY}"), Kind::Key, false),
            (format!("b.example {KEY}a.example {KEY}"), Kind::Key, false),
            (format!("b.example {KEY} root@ba.example {KEY}"), Kind::Key, false),
            (format!("@revoke a.example {KEY}"), Kind::Revoked, false),
            (format!("@revoked\na.example {KEY}"), Kind::Revoked, false),
            (format!("|1|cut|short {KEY}"), Kind::Key, true),
        ] {
            let found = entries(text.as_bytes(), "a.example", 22);
            assert_eq!((found[0].kind, found[0].key.is_none()), (kind, true), "{text}");
            assert_eq!(!entries(text.as_bytes(), "c.example", 22).is_empty(), is_about_others, "{text}");
        }
    }

    #[test]
    fn globs() {
        for (pattern, name, hit) in [
            ("10.0.?.*", "10.0.1.25", true),
            ("*a*b", "aab", true),
            ("*a*b", "aaba", false),
            ("a", "", false),
        ] {
            assert_eq!(glob(pattern, name), hit, "{pattern} {name}");
        }
    }
}
