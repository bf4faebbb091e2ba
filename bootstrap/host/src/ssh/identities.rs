//! Which keys a login offers, and in what order.

use std::path::Path;
use std::sync::Arc;

use keelson_core::{Code, Finding, Secret};
use keelson_spec::Credential;
use russh::keys::agent::AgentIdentity;
use russh::keys::agent::client::AgentClient;
use russh::keys::{Certificate, PrivateKey, PublicKey};
use tokio::net::UnixStream;

use super::host_keys::{describe, same};
use super::{Environment, Hop};

const USUAL_KEYS: [&str; 3] = ["~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa"];
const MOUNT_HINT: &str =
    "In a container, mount it: `-v ~/.ssh:/root/.ssh:ro` serves paths that start with `~/.ssh`.";

#[derive(Clone)]
pub(super) struct Identity {
    /// Where it comes from, for findings.
    pub source: String,
    pub public: PublicKey,
    /// `None` is signed for by the agent.
    pub private: Option<Arc<PrivateKey>>,
    pub certificate: Option<Certificate>,
}

impl Identity {
    pub fn describe(&self) -> String {
        let certificate = self.certificate.as_ref().map(|certificate| {
            let now = u64::try_from(jiff::Timestamp::now().as_second()).unwrap_or(0);
            let state = match now {
                now if now >= certificate.valid_before() => "an expired",
                now if now < certificate.valid_after() => "a not yet valid",
                _ => "a",
            };
            format!(" with {state} certificate for [{}]", certificate.valid_principals().join(", "))
        });
        format!("{} ({}){}", self.source, describe(&self.public), certificate.unwrap_or_default())
    }

    /// First with the certificate, if it is this key's, and then without.
    fn with(self, certificate: Option<&Certificate>) -> Vec<Self> {
        let fitting = certificate.filter(|certificate| certificate.public_key() == self.public.key_data());
        let certified =
            fitting.map(|certificate| Self { certificate: Some(certificate.clone()), ..self.clone() });
        certified.into_iter().chain([self]).collect()
    }
}

/// What can be offered, and why the rest cannot.
#[derive(Default)]
pub(super) struct Identities {
    pub usable: Vec<Identity>,
    pub unusable: Vec<Finding>,
}

pub(super) async fn agent(environment: &Environment) -> Result<AgentClient<UnixStream>, Finding> {
    let socket =
        environment.agent_socket.as_ref().ok_or_else(|| no_agent("SSH_AUTH_SOCK is not set".into()))?;
    AgentClient::connect_uds(socket).await.map_err(|error| no_agent(format!("{}: {error}", socket.display())))
}

fn no_agent(evidence: String) -> Finding {
    Finding::error(Code::SshAgent, "the SSH agent offers no key").evidence(evidence).remedy(
        "Load the key with `ssh-add`. In a container, pass the agent on: \
         `-v \"$SSH_AUTH_SOCK\":/agent -e SSH_AUTH_SOCK=/agent`, as the script from `keelson wrapper` does.",
    )
}

async fn agent_identities(environment: &Environment) -> Result<Vec<Identity>, Finding> {
    let held = agent(environment).await?.request_identities().await.map_err(|e| no_agent(e.to_string()))?;
    if held.is_empty() {
        return Err(no_agent("the agent is empty".into()));
    }
    let identity = |held: AgentIdentity| Identity {
        source: format!("the agent's key {}", held.comment()),
        public: held.public_key().into_owned(),
        private: None,
        certificate: match held {
            AgentIdentity::Certificate { certificate, .. } => Some(certificate),
            AgentIdentity::PublicKey { .. } => None,
        },
    };
    Ok(held.into_iter().map(identity).collect())
}

impl Identities {
    pub async fn gather(environment: &Environment, hop: &Hop) -> Self {
        let in_agent = agent_identities(environment).await;
        let (environment, hop) = (environment.clone(), hop.clone());
        // Deciphering a key is slow by design.
        let gathering = tokio::task::spawn_blocking(move || Self::from_files(&environment, &hop, in_agent));
        gathering.await.unwrap_or_default()
    }

    fn from_files(
        environment: &Environment,
        Hop { login, key_files, .. }: &Hop,
        in_agent: Result<Vec<Identity>, Finding>,
    ) -> Self {
        let mut found = Self::default();
        let named = login.certificate.as_ref().map(|certificate| load_certificate(environment, certificate));
        let certificate = match named.transpose() {
            Ok(certificate) => certificate,
            Err(finding) => return Self { usable: Vec::new(), unusable: vec![finding] },
        };
        let held = in_agent.clone().unwrap_or_default();
        found.unusable.extend(in_agent.err().filter(|_| login.agent));
        let add_file = |found: &mut Self, key: &Credential| match load_key(environment, key, &held) {
            Ok(identities) => {
                let beside = match key {
                    Credential::Path(path) => {
                        load_certificate(environment, &Credential::Path(format!("{path}-cert.pub"))).ok()
                    }
                    Credential::Inline(_) => None,
                };
                found.add(identities, certificate.as_ref().or(beside.as_ref()));
            }
            Err(finding) => found.unusable.push(finding),
        };
        if let Some(key) = &login.key {
            add_file(&mut found, key);
        }
        for path in key_files.iter().filter(|_| login.key.is_none()) {
            add_file(&mut found, &Credential::Path(path.clone()));
        }
        if login.agent || login.key.is_none() {
            found.add(held.clone(), certificate.as_ref());
        }
        if login.key.is_none() {
            for path in USUAL_KEYS.into_iter().filter(|path| environment.expand(path).exists()) {
                add_file(&mut found, &Credential::Path(path.into()));
            }
        }
        found
    }

    /// Each offer counts against the server's `MaxAuthTries`, so none is made twice.
    fn add(&mut self, identities: Vec<Identity>, certificate: Option<&Certificate>) {
        for new in identities.into_iter().flat_map(|identity| identity.with(certificate)) {
            if !self
                .usable
                .iter()
                .any(|old| same(&old.public, &new.public) && old.certificate == new.certificate)
            {
                self.usable.push(new);
            }
        }
    }
}

fn read(environment: &Environment, credential: &Credential, key: &str) -> Result<(String, Secret), Finding> {
    match credential {
        Credential::Inline(text) => Ok((format!("`{key}` in the cluster file"), text.clone())),
        Credential::Path(path) => match std::fs::read(environment.expand(path)) {
            Ok(bytes) => Ok((path.clone(), Secret::new(String::from_utf8_lossy(&bytes)))),
            Err(error) => Err(Finding::error(Code::SshKeyUnreadable, format!("cannot read {path}"))
                .evidence(format!("{}: {error}", environment.expand(path).display()))
                .remedy(format!("Correct `{key}_path`. {MOUNT_HINT}"))),
        },
    }
}

fn load_certificate(environment: &Environment, credential: &Credential) -> Result<Certificate, Finding> {
    let (source, text) = read(environment, credential, "ssh_cert")?;
    Certificate::from_openssh(text.expose().trim()).map_err(|error| {
        Finding::error(Code::SshKeyInvalid, format!("{source} is not an SSH certificate"))
            .caused_by(&error)
            .remedy("Name the `-cert.pub` file that `ssh-keygen -s` wrote.")
    })
}

fn load_key(
    environment: &Environment,
    key: &Credential,
    held: &[Identity],
) -> Result<Vec<Identity>, Finding> {
    let (source, text) = read(environment, key, "ssh_key")?;
    let text = text.expose().trim();
    let identity = |private: PrivateKey| {
        let public = private.public_key().clone();
        vec![Identity { source: source.clone(), public, private: Some(Arc::new(private)), certificate: None }]
    };
    let error = match russh::keys::decode_secret_key(text, None) {
        Ok(private) if !private.algorithm().as_str().starts_with("sk-") => return Ok(identity(private)),
        Ok(_) => "it lives on a security key, which only the agent can use".to_owned(),
        Err(error) => error.to_string(),
    };
    let sealed = PrivateKey::from_openssh(text).ok();
    let encrypted = sealed.as_ref().is_some_and(PrivateKey::is_encrypted) || text.contains("ENCRYPTED");
    let public = sealed
        .map(|sealed| sealed.public_key().clone())
        .or_else(|| PublicKey::from_openssh(text).ok())
        .or_else(|| public_key_beside(environment, key));
    // Where an old format hides which key it is, any of the agent's may be the one.
    let fits = |held: &&Identity| public.as_ref().map_or(encrypted, |public| same(public, &held.public));
    let mut usable: Vec<_> = held.iter().filter(fits).cloned().collect();
    if encrypted
        && (usable.is_empty() || public.is_none())
        && let Some(passphrase) = &environment.passphrase
        && let Ok(private) = russh::keys::decode_secret_key(text, Some(passphrase.expose()))
    {
        usable = identity(private);
    }
    match (usable.is_empty(), encrypted) {
        (false, _) => Ok(usable),
        (true, true) => Err(Finding::error(Code::SshKeyEncrypted, format!("{source} needs its passphrase"))
            .evidence(match environment.passphrase {
                Some(_) => "KEELSON_SSH_PASSPHRASE does not open it, and no agent holds it",
                None => "KEELSON_SSH_PASSPHRASE is not set, and no agent holds it",
            })
            .remedy(
                "Load it with `ssh-add` (the script from `keelson wrapper` passes the agent into the container), \
                 or set KEELSON_SSH_PASSPHRASE.",
            )),
        (true, false) => Err(Finding::error(Code::SshKeyInvalid, format!("{source} is not a usable private key"))
            .evidence(if text.contains("PRIVATE KEY") { error } else { "it has no PRIVATE KEY block".into() })
            .remedy("Name the private key, not its `.pub`: RSA, ECDSA or Ed25519, in OpenSSH or PEM format.")),
    }
}

fn public_key_beside(environment: &Environment, key: &Credential) -> Option<PublicKey> {
    let Credential::Path(path) = key else { return None };
    let path = environment.expand(&format!("{path}.pub"));
    PublicKey::from_openssh(std::fs::read_to_string(Path::new(&path)).ok()?.trim()).ok()
}

pub(super) fn no_key() -> Finding {
    Finding::error(Code::SshNoKey, "there is no SSH key to log in with")
        .evidence(format!(
            "the cluster file names none, no agent holds one, and none of {} exists",
            USUAL_KEYS.join(", ")
        ))
        .remedy(format!("Set `ssh_key_path`. {MOUNT_HINT}"))
}
