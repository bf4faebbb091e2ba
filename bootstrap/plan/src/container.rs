//! A component's container, as data. All of it is in its hash.

use std::collections::BTreeMap;

use keelson_core::Secret;
use keelson_spec::Account;

use crate::{Component, HostTraits};

/// Where a container that does not run in the host's file system finds its files.
pub const FILES_MOUNT: &str = "/etc/keelson";

/// Among an API server's files: the keys to what it stores.
pub const ENCRYPTION_FILE: &str = "encryption.json";
pub const AGENT_FILE: &str = "agent.json";

/// The digests of the settings that standing clusters run under hashes which leave them out. Any others are hashed.
const UNHASHED_SETTINGS: [&str; 7] =
    ["00f2723e", "13757642", "555a10ab", "7411b2b7", "8eecab5a", "bc683683", "cac882a9"];

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Container {
    pub component: Component,
    pub image: String,
    /// The program and its arguments; the image's entry point is not used.
    pub command: Vec<String>,
    pub env: Vec<String>,
    pub binds: Vec<String>,
    /// Docker does not start the container while the host lacks this directory.
    pub required_directory: Option<String>,
    /// By file name. All that is secret travels here.
    pub files: BTreeMap<String, Secret>,
    pub docker: DockerSettings,
}

/// How Docker runs a container.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DockerSettings {
    pub account: Account,
    pub network_mode: &'static str,
    pub userns_mode: &'static str,
    pub restarts_always: bool,
    pub log_driver: &'static str,
    pub log_options: BTreeMap<&'static str, &'static str>,
    pub security_options: Vec<&'static str>,
    /// Its processes, host name, IPC and cgroups are the host's.
    pub shares_host_namespaces: bool,
    pub is_privileged: bool,
    pub open_files: Option<i64>,
    pub oom_score: Option<i64>,
}

impl DockerSettings {
    pub fn of(component: Component, host: &HostTraits) -> Self {
        // Relabelling would change the host's own directories.
        let mut security_options = vec!["label=disable"];
        // Pods would inherit the engine's default, and their setuid programs would stop working.
        security_options.extend(component.enters_host().then_some("no-new-privileges=false"));
        Self {
            // Its files are root's alone, whichever user a vendor's image names.
            account: Account::ROOT,
            network_mode: "host",
            userns_mode: "host",
            restarts_always: true,
            log_driver: "json-file",
            log_options: [("max-size", "50m"), ("max-file", "3")].into(),
            security_options,
            shares_host_namespaces: component.enters_host(),
            is_privileged: Component::NODE.contains(&component) || component == Component::Keepalived,
            // Engines' defaults range from 1,024 to a billion, and pods inherit containerd's.
            open_files: host.can_lower_oom_score.then_some(1 << 20),
            oom_score: (host.can_lower_oom_score && component != Component::Snapshots).then_some(-997),
        }
    }

    fn digest(&self) -> String {
        // Taken apart, so that a new field cannot be forgotten here.
        let Self {
            account,
            network_mode,
            userns_mode,
            restarts_always,
            log_driver,
            log_options,
            security_options,
            shares_host_namespaces,
            is_privileged,
            open_files,
            oom_score,
        } = self;
        let mut words = vec![format!("user={account} network={network_mode} userns={userns_mode}")];
        words.extend(restarts_always.then(|| "restart=always".to_owned()));
        words.push(format!("log={log_driver}"));
        words.extend(log_options.iter().rev().map(|(name, value)| format!("{name}={value}")));
        words.extend(security_options.iter().map(ToString::to_string));
        words.extend(shares_host_namespaces.then(|| "namespaces=host".to_owned()));
        words.extend(is_privileged.then(|| "privileged".to_owned()));
        words.extend(open_files.map(|limit| format!("nofile={limit}")));
        words.extend(oom_score.map(|score| format!("oom={score}")));
        keelson_pki::sha256_hex(words.join(" ").as_bytes())[..8].to_owned()
    }
}

impl Container {
    /// Changes when anything does, the files included.
    pub fn hash(&self) -> String {
        let files = self.files.iter().flat_map(|(name, text)| [name.as_str(), text.expose()]);
        let lists =
            [&self.command, &self.env, &self.binds].map(|list| list.iter().map(String::as_str).collect());
        let required = self.required_directory.as_deref().map(|directory| vec![directory]);
        let identity = [vec![self.component.as_str(), &self.image], files.collect()];
        let digest = self.docker.digest();
        let docker = (!UNHASHED_SETTINGS.contains(&digest.as_str())).then(|| vec!["docker", &digest]);
        let mut all = String::new();
        for list in identity.into_iter().chain(lists).chain(required).chain(docker) {
            // With lengths, so that no two containers read the same.
            for text in list {
                all.extend([&text.len().to_string(), ":", text]);
            }
            all.push(';');
        }
        keelson_pki::sha256_hex(all.as_bytes())[..16].to_owned()
    }

    /// With these `NAME=value` entries, in the place of any of the same names.
    pub fn with_env(&self, entries: &[String]) -> Self {
        let is_given = |own: &String| entries.iter().any(|it| it.split('=').next() == own.split('=').next());
        let env = self.env.iter().filter(|own| !is_given(own)).chain(entries).cloned().collect();
        Self { env, ..self.clone() }
    }

    /// The value that a flag was last given.
    pub fn flag(&self, name: &str) -> Option<&str> {
        flag(&self.command, name)
    }
}

/// The value that a flag is last given in a command.
pub fn flag<'a>(command: &'a [String], name: &str) -> Option<&'a str> {
    command
        .iter()
        .rev()
        .find_map(|argument| argument.strip_prefix("--")?.strip_prefix(name)?.strip_prefix('='))
}
