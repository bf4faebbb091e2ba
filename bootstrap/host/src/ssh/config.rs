//! What `~/.ssh/config` says of a host. The cluster file wins wherever it speaks.

use std::io::ErrorKind;
use std::path::PathBuf;

use keelson_core::{Code, Events, Finding};
use keelson_spec::{Bastion, Login, Node};
use ssh2_config::{HostParams, ParseRule};

use super::{Environment, Hop, Route};

/// A jump host's own jumps may lead back to it.
const MOST_JUMPS: usize = 8;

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
        let parsed =
            match environment.home.as_ref().map(|home| keelson_core::text::read(&home.join(".ssh/config"))) {
                None => Ok(Default::default()),
                Some(Err(error)) if error.kind() == ErrorKind::NotFound => Ok(Default::default()),
                Some(Err(error)) => Err(error.to_string()),
                Some(Ok(text)) => ssh2_config::SshConfig::default()
                    .home_dir(&home)
                    .parse(&mut without_match_blocks(&text).as_bytes(), ParseRule::all())
                    .map_err(|error| error.to_string()),
            };
        let parsed = parsed
            .inspect_err(|why| events.warn(ignored("~/.ssh/config cannot be read".to_owned(), why.clone())));
        Self { parsed: parsed.unwrap_or_default(), home, events: events.clone() }
    }

    pub fn has_user_for(&self, address: &str) -> bool {
        self.settings(address).user.is_some()
    }

    fn settings(&self, address: &str) -> HostParams {
        let has_match = |host: &ssh2_config::Host| {
            host.params.ignored_fields.keys().any(|it| it.eq_ignore_ascii_case("match"))
        };
        if self.parsed.intersecting_hosts(address).any(has_match) {
            let why =
                "a file that it includes has a Match block, whose settings could be taken for this host's"
                    .to_owned();
            self.events.warn(ignored(format!("~/.ssh/config is not used for {address}"), why));
            return ssh2_config::SshConfig::default().query(address);
        }
        self.parsed.query(address)
    }

    /// The name that `address` stands for, if it is an alias.
    pub(crate) fn host_name(&self, address: &str) -> Option<String> {
        self.settings(address)
            .host_name
            .map(|name| name.replace("%h", address))
            .filter(|name| name != address)
    }

    pub(crate) fn route(&self, node: &Node, bastion: Option<&Bastion>) -> Route {
        let jumps = match bastion {
            Some(bastion) => {
                [self.jumps_to(&bastion.address, 0), vec![self.hop(&bastion.address, &bastion.login)]]
                    .concat()
            }
            None => self.jumps_to(&node.address, 0),
        };
        Route { jumps, end: Hop { node: Some(node.name.clone()), ..self.hop(&node.address, &node.login) } }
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

/// The parser knows no `Match`, and would give such a block's settings to the host above it.
fn without_match_blocks(text: &str) -> String {
    let line = |line| {
        let lower = str::to_ascii_lowercase(line);
        match Vec::from_iter(lower.split([' ', '\t', '=']).filter(|word| !word.is_empty()))[..] {
            ["match", "all"] => "Host *",
            ["match", ..] => "Host !*",
            _ => line,
        }
    };
    Vec::from_iter(text.lines().map(line)).join("\n")
}
