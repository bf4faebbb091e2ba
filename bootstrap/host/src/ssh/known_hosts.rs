//! OpenSSH's `known_hosts`, with hashed names, wildcards, negation, `@cert-authority` and `@revoked`.

use aws_lc_rs::hmac;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use russh::keys::PublicKey;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Key,
    Authority,
    Revoked,
}

#[derive(Debug, Clone)]
pub(super) struct Known {
    pub kind: Kind,
    pub key: PublicKey,
    pub line: usize,
}

/// How OpenSSH writes a host in the file.
pub(super) fn entry_name(address: &str, port: u16) -> String {
    let address = address.to_lowercase();
    if port == 22 { address } else { format!("[{address}]:{port}") }
}

/// The lines about one host. Those that do not parse are passed over, as OpenSSH does.
pub(super) fn entries(text: &str, address: &str, port: u16) -> Vec<Known> {
    let name = entry_name(address, port);
    let entry = |(index, line): (usize, &str)| {
        let mut fields = line.split_whitespace();
        let (kind, hosts) = match fields.next()? {
            "@cert-authority" => (Kind::Authority, fields.next()?),
            "@revoked" => (Kind::Revoked, fields.next()?),
            other if other.starts_with(['#', '@']) => return None,
            hosts => (Kind::Key, hosts),
        };
        // An authority or a revocation that names no port holds for every port.
        let applies = matches(hosts, &name) || (kind != Kind::Key && matches(hosts, &address.to_lowercase()));
        let encoded = fields.nth(1).filter(|_| applies)?;
        Some(Known { kind, key: russh::keys::parse_public_key_base64(encoded).ok()?, line: index + 1 })
    };
    text.lines().enumerate().filter_map(entry).collect()
}

fn matches(hosts: &str, name: &str) -> bool {
    if let Some((salt, hash)) = hosts.strip_prefix("|1|").and_then(|rest| rest.split_once('|')) {
        let (Ok(salt), Ok(hash)) = (BASE64_STANDARD.decode(salt), BASE64_STANDARD.decode(hash)) else {
            return false;
        };
        let key = hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, &salt);
        return hmac::verify(&key, name.as_bytes(), &hash).is_ok();
    }
    let hosts = hosts.to_lowercase();
    let excluded = hosts.split(',').filter_map(|pattern| pattern.strip_prefix('!')).any(|p| glob(p, name));
    !excluded && hosts.split(',').any(|pattern| glob(pattern, name))
}

/// `*` and `?` only: brackets are literal, as in `[host]:port`.
pub(super) fn glob(pattern: &str, name: &str) -> bool {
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

    #[test]
    fn patterns_ports_and_markers() {
        let text = format!(
            "# a.example {KEY}\nA.example,b.example\t {KEY} a comment\n*.example,!b.example {KEY}\n\
             [a.example]:2222 {KEY}\n@cert-authority *.example {KEY}\n@revoked * {KEY}\na.example ssh-rsa junk\n"
        );
        let lines = |address, port| entries(&text, address, port).iter().map(|e| e.line).collect::<Vec<_>>();
        assert_eq!(lines("a.example", 22), [2, 3, 5, 6]);
        assert_eq!(lines("b.example", 22), [2, 5, 6]);
        assert_eq!(lines("a.example", 2222), [4, 5, 6]);
        assert_eq!(entries(&text, "other", 22)[0].kind, Kind::Revoked);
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
