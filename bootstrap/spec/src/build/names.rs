//! What names, addresses and paths may look like. They end up in certificates, rules and file names.

use std::net::{IpAddr, Ipv4Addr};

use crate::cursor::At;
use crate::report::Report;

/// As Kubernetes has it: RFC 1123, in lower case.
pub(super) fn is_subdomain(name: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty()
            && !label.starts_with('-')
            && !label.ends_with('-')
            && label.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
    };
    name.len() <= 253 && name.split('.').all(is_label)
}

/// An IPv4 address or a name, in lower case. Resolvers take underscores; a name never ends in a number.
pub(super) fn is_host(host: &str) -> bool {
    let last_label = host.rsplit('.').next().unwrap_or_default();
    host.parse::<Ipv4Addr>().is_ok()
        || (is_subdomain(&host.replace('_', "a")) && !last_label.bytes().all(|b| b.is_ascii_digit()))
}

pub(super) fn is_host_and_port(text: &str) -> bool {
    match text.split_once(':') {
        Some((host, port)) => is_host(host) && port.parse::<u16>().is_ok_and(|port| port > 0),
        None => is_host(text),
    }
}

pub(super) fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// What guides write for an address: `<ip>`, `10.0.x.x`, `NODE_IP`.
pub(super) fn is_placeholder_address(text: &str) -> bool {
    let lower = text.to_ascii_lowercase();
    let is_mask = |label: &str| label.bytes().all(|b| b.is_ascii_digit() || b"xyz*?#".contains(&b));
    let labels: Vec<_> = lower.split('.').collect();
    let is_masked_ip = labels.len() == 4
        && (labels.iter().all(|label| is_mask(label)) || labels.iter().all(|label| label.len() == 1))
        && labels.iter().any(|label| label.contains(|c: char| !c.is_ascii_digit()));
    let words: Vec<_> = lower.split(['_', '-']).map(|word| word.trim_end_matches(char::is_numeric)).collect();
    // `ip-10-0-0-1` is a real name on AWS.
    let is_variable = labels.len() == 1
        && (words
            .iter()
            .rfind(|word| !word.is_empty())
            .is_some_and(|word| ["ip", "address", "ipaddress"].contains(word))
            && words.len() <= 4
            || words.iter().any(|word| ["changeme", "your", "todo", "xxx", "xxxx"].contains(word)));
    crate::report::is_placeholder(text) || is_masked_ip || is_variable || ["0.0.0.0", "..."].contains(&text)
}

pub(super) fn is_label_value(text: &str) -> bool {
    let is_end = |c: char| c.is_ascii_alphanumeric();
    text.is_empty()
        || (text.len() <= 63
            && text.starts_with(is_end)
            && text.ends_with(is_end)
            && text.chars().all(|c| is_end(c) || "-_.".contains(c)))
}

pub(super) fn is_label_key(key: &str) -> bool {
    let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_subdomain) && !name.is_empty() && is_label_value(name)
}

/// An absolute path without a trailing slash, so empty for the root. A colon would split a Docker bind.
pub(super) fn host_path(at: &At, report: &mut Report) -> Option<String> {
    let text = at.text()?;
    let parts: Vec<_> = text.split('/').filter(|part| !part.is_empty() && *part != ".").collect();
    if !text.starts_with('/') || text.contains(':') || parts.contains(&"..") {
        report.invalid(at, "an absolute path, with no `..` and no colon");
        return None;
    }
    Some(parts.iter().map(|part| format!("/{part}")).collect())
}

pub(super) fn certificates(at: &At, report: &mut Report) -> Option<String> {
    let text = at.text()?;
    if !text.contains("-----BEGIN CERTIFICATE-----") {
        report.invalid_because(at, "the certificate itself, as PEM", "it has no `BEGIN CERTIFICATE` line");
    }
    Some(text.to_owned())
}
