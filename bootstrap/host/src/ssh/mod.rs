//! SSH, as far as reaching a Docker socket and a few ports needs it.

mod client;
mod config;
mod host_keys;
mod identities;
mod known_hosts;
mod link;
mod reach;

use std::fmt;
use std::path::PathBuf;

pub(crate) use client::Client;
pub use config::SshConfig;
use keelson_core::Secret;
use keelson_spec::Login;
pub(crate) use link::Link;
pub(crate) use reach::resolve;

/// What SSH takes from the user's surroundings.
#[derive(Debug, Clone, Default)]
pub struct Environment {
    /// Holds `.ssh`.
    pub home: Option<PathBuf>,
    /// Holds `ssh_known_hosts`.
    pub system_directory: Option<PathBuf>,
    pub agent_socket: Option<PathBuf>,
    pub passphrase: Option<Secret>,
}

impl Environment {
    /// From `HOME`, `SSH_AUTH_SOCK` and `KEELSON_SSH_PASSPHRASE`.
    pub fn of_process() -> Self {
        Self {
            home: std::env::home_dir(),
            system_directory: Some("/etc/ssh".into()),
            agent_socket: std::env::var_os("SSH_AUTH_SOCK").filter(|path| !path.is_empty()).map(Into::into),
            passphrase: std::env::var("KEELSON_SSH_PASSPHRASE")
                .ok()
                .filter(|s| !s.is_empty())
                .map(Secret::new),
        }
    }

    /// The files that OpenSSH reads by default.
    fn known_hosts_files(&self) -> Vec<PathBuf> {
        let own = self.home.iter().map(|home| home.join(".ssh/known_hosts"));
        let system = self.system_directory.iter().map(|directory| directory.join("ssh_known_hosts"));
        let with_older_name = |file: PathBuf| {
            let mut older = file.clone().into_os_string();
            older.push("2");
            [file, PathBuf::from(older)]
        };
        own.chain(system).flat_map(with_older_name).collect()
    }

    fn expand(&self, path: &str) -> PathBuf {
        match (path.strip_prefix("~/"), &self.home) {
            (Some(rest), Some(home)) => home.join(rest),
            _ => path.into(),
        }
    }
}

#[derive(Debug, Clone)]
pub(crate) struct Route {
    jumps: Vec<Hop>,
    end: Hop,
}

impl Route {
    pub(crate) fn has_jumps(&self) -> bool {
        !self.jumps.is_empty()
    }

    pub(crate) fn port(&self) -> u16 {
        self.end.login.port
    }
}

/// One SSH server on the way to a host.
#[derive(Debug, Clone)]
pub(crate) struct Hop {
    /// `None` for a bastion.
    node: Option<String>,
    /// `address:port` as the cluster file has them. The state records its host key under this.
    endpoint: String,
    /// What is dialled, and looked up in `known_hosts`.
    address: String,
    login: Login,
    /// Tried first, unless the login names a key.
    key_files: Vec<String>,
}

impl fmt::Display for Hop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}{}:{}",
            if self.node.is_none() { "the bastion " } else { "" },
            self.address,
            self.login.port
        )
    }
}
