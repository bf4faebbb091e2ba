//! What `~/.ssh/config` says of a host. The cluster file wins wherever it speaks.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use keelson_core::{Code, Events, Finding};
use keelson_spec::{Bastion, Credential, Login, Node};
use ssh2_config::{HostParams, ParseRule};

use super::{Environment, Hop, Route};

/// A jump host's own jumps may lead back to it.
const MOST_JUMPS: usize = 8;
const DEEPEST_INCLUDE: usize = 8;
const EVERY_HOST: &str = "Host *\n";
const NO_HOST: &str = "Host !*\n";

pub struct SshConfig {
    parsed: ssh2_config::SshConfig,
    home: PathBuf,
    events: Events,
}

fn ignored(message: String, evidence: String) -> Finding {
    Finding::warning(Code::SshConfigIgnored, message)
        .evidence(evidence)
        .remedy("Correct it, or give the host's `address`, `user`, `port`, `ssh_key_path` and `bastion_host` in the cluster file.")
}

impl SshConfig {
    /// One that cannot be read is passed over with a warning, since the cluster file may need nothing from it.
    pub fn read(environment: &Environment, events: &Events) -> Self {
        let home = environment.home.clone().unwrap_or_default();
        let text = environment
            .home
            .as_ref()
            .map_or(Ok(String::new()), |home| lines_in_use(&home.join(".ssh/config"), home, 0));
        let parsed = text.map_err(|error| error.to_string()).and_then(|text| {
            let parser = ssh2_config::SshConfig::default().home_dir(&home);
            parser.parse(&mut text.as_bytes(), ParseRule::all()).map_err(|error| error.to_string())
        });
        let parsed = parsed
            .inspect_err(|why| events.warn(ignored("~/.ssh/config cannot be read".to_owned(), why.clone())));
        Self { parsed: parsed.unwrap_or_default(), home, events: events.clone() }
    }

    pub fn has_user_for(&self, address: &str) -> bool {
        self.settings(address).user.is_some()
    }

    fn settings(&self, address: &str) -> HostParams {
        self.parsed.query(address.to_ascii_lowercase())
    }

    /// Whether the way to this address leads through another machine. A jump for every host counts only for an alias.
    pub(crate) fn leads_elsewhere(&self, address: &str) -> bool {
        let way = |it: HostParams| {
            let jumps = it.proxy_jump.filter(|jumps| jumps != &["none"]);
            jumps.or_else(|| it.unsupported_fields.get("proxycommand").cloned())
        };
        let own = way(self.settings(address));
        own.is_some() && (self.host_name(address).is_some() || own != way(self.settings("")))
    }

    pub(crate) fn has_own_port(&self, address: &str) -> bool {
        self.settings(address).port != self.settings("").port
    }

    /// The name that `address` stands for, if it is an alias.
    pub(crate) fn host_name(&self, address: &str) -> Option<String> {
        self.settings(address)
            .host_name
            .map(|name| name.replace("%h", address))
            .filter(|name| name != address)
    }

    pub(crate) fn route(&self, node: &Node, bastion: Option<&Bastion>) -> Route {
        let end = Hop { node: Some(node.name.clone()), ..self.hop(&node.address, &node.login) };
        let mut jumps = match bastion {
            Some(bastion) => {
                [self.jumps_to(&bastion.address, 0), vec![self.hop(&bastion.address, &bastion.login)]]
                    .concat()
            }
            None => self.jumps_to(&node.address, 0),
        };
        for jump in &mut jumps {
            // OpenSSH would take the local user, who in a container is always root.
            jump.login.user = jump.login.user.take().or_else(|| end.login.user.clone());
            if let Some(Credential::Path(key)) = &end.login.key {
                jump.key_files.push(key.clone());
            }
        }
        Route { jumps, end }
    }

    fn hop(&self, address: &str, given: &Login) -> Hop {
        let settings = self.settings(address);
        let host_name = self.host_name(address).unwrap_or_else(|| address.to_owned());
        let login = Login {
            user: given.user.clone().or(settings.user),
            port: settings.port.filter(|_| !given.is_port_given).unwrap_or(given.port),
            ..given.clone()
        };
        let expand = |file: PathBuf| {
            let (home, user) = (self.home.to_string_lossy(), login.user.as_deref().unwrap_or_default());
            file.to_string_lossy()
                .replace("%d", &home)
                .replace("%h", &host_name)
                .replace("%n", address)
                .replace("%r", user)
        };
        let key_files = settings.identity_file.into_iter().flatten().map(expand).collect();
        Hop {
            node: None,
            endpoint: format!("{address}:{}", given.port),
            address: host_name,
            login,
            key_files,
        }
    }

    fn jumps_to(&self, address: &str, depth: usize) -> Vec<Hop> {
        let settings = self.settings(address);
        if settings.proxy_jump.is_none() && settings.unsupported_fields.contains_key("proxycommand") {
            let why = "keelson runs no ProxyCommand, and follows ProxyJump".to_owned();
            self.events.warn(ignored(format!("{address} is dialled without its ProxyCommand"), why));
        }
        let mut hops = Vec::new();
        for jump in settings.proxy_jump.iter().flatten().filter(|jump| *jump != "none" && depth < MOST_JUMPS)
        {
            let (name, login) = parse_jump(jump);
            // `Host *` names the jump host's jump too.
            if name == address {
                break;
            } else if hops.is_empty() {
                hops = self.jumps_to(name, depth + 1);
            }
            hops.push(self.hop(name, &login));
        }
        hops
    }
}

/// `[ssh://][user@]host[:port]`
fn parse_jump(jump: &str) -> (&str, Login) {
    let jump = jump.trim().trim_start_matches("ssh://");
    let (user, place) =
        jump.rsplit_once('@').map_or((None, jump), |(user, place)| (Some(user.to_owned()), place));
    let with_port = place.rsplit_once(':').and_then(|(name, port)| Some((name, port.parse::<u16>().ok()?)));
    let (name, port) = with_port.unwrap_or((place, 22));
    (
        name.trim_matches(['[', ']']),
        Login { user, port, is_port_given: with_port.is_some(), key: None, certificate: None, agent: false },
    )
}

/// Only the lines that keelson uses, with included files in their places. The parser refuses newer values of other
/// keywords, and would give a Match block's settings to the host above it.
fn lines_in_use(file: &Path, home: &Path, depth: usize) -> io::Result<String> {
    let text = match keelson_core::text::read(file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(String::new()),
        _ if depth > DEEPEST_INCLUDE => return Err(io::Error::other("its files include each other")),
        text => text?,
    };
    let (mut kept, mut block) = (String::new(), EVERY_HOST.to_owned());
    for line in text.lines().map(str::trim) {
        let (keyword, value) = line.split_once([' ', '\t', '=']).unwrap_or((line, ""));
        let value = value.trim_start_matches([' ', '\t', '=']);
        kept += &match keyword.to_ascii_lowercase().as_str() {
            "host" => {
                // The cluster file's addresses are in lower case by now.
                block = format!("Host {}\n", value.to_ascii_lowercase());
                block.clone()
            }
            "match" => {
                block = if value.eq_ignore_ascii_case("all") { EVERY_HOST } else { NO_HOST }.to_owned();
                block.clone()
            }
            "include" if block != NO_HOST => {
                let files = included(value, home)?.into_iter();
                files
                    .map(|file| Ok(lines_in_use(&file, home, depth + 1)? + &block))
                    .collect::<io::Result<String>>()?
            }
            "hostname" | "user" | "port" | "identityfile" | "proxyjump" => format!("{line}\n"),
            "proxycommand" if !value.eq_ignore_ascii_case("none") => "ProxyCommand given\n".to_owned(),
            _ => continue,
        };
    }
    Ok(kept)
}

fn included(patterns: &str, home: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for pattern in
        patterns.split_whitespace().take_while(|word| !word.starts_with('#')).map(|it| it.trim_matches('"'))
    {
        let pattern = pattern
            .strip_prefix("~/")
            .map_or_else(|| home.join(".ssh").join(pattern), |rest| home.join(rest));
        files.extend(
            glob::glob(&pattern.to_string_lossy())
                .map_err(io::Error::other)?
                .flatten()
                .filter(|it| it.is_file()),
        );
    }
    Ok(files)
}
