//! Opening an SSH session: the way there, the handshake and the login.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use keelson_core::{Code, Events, Finding, cause_chain, units};
use keelson_spec::{Bastion, Login, Node};
use russh::client::{self, AuthResult, Config, Handle};
use russh::keys::{HashAlg, PrivateKeyWithHashAlg, PublicKeyOrCertificate};
use russh::{MethodKind, Preferred, cipher};
use tokio::sync::OnceCell;
use tokio::time::{sleep, timeout};

use super::host_keys::HostKeys;
use super::identities::{self, Identities, Identity};
use super::{Environment, Hop, Route, SshConfig, reach};
use crate::locked;

const HANDSHAKE: Duration = Duration::from_secs(10);
/// Leaves time for a directory service behind sshd, or to touch a security key.
const LOGIN: Duration = Duration::from_secs(60);
/// Three unanswered ones end the session.
const KEEPALIVE: Duration = Duration::from_secs(5);
/// sshd sheds connections at random beyond `MaxStartups`.
const HANDSHAKE_ATTEMPTS: u32 = 3;
/// Hosts that queue up behind a dead bastion share one failure, and do not each wait for their own.
const BASTION_FAILURE_HOLDS: Duration = Duration::from_secs(3);
/// One sshd process carries a connection's hosts, and may be allowed only 1,024 open files.
const HOSTS_PER_BASTION_CONNECTION: usize = 250;

pub(super) type Session = Handle<Checker>;
type SharedBastion = Option<(Instant, Result<Arc<Session>, Finding>)>;

#[derive(PartialEq)]
struct KeySources {
    login: Login,
    key_files: Vec<String>,
}

pub(crate) struct Client {
    environment: Environment,
    pub(crate) config: SshConfig,
    bastion: Option<Bastion>,
    /// By the way that leads to each.
    shared_bastions: Mutex<BTreeMap<String, Arc<tokio::sync::Mutex<SharedBastion>>>>,
    shared_uses: AtomicUsize,
    identities: Mutex<Vec<(KeySources, Arc<OnceCell<Identities>>)>>,
    pub(crate) host_keys: Arc<HostKeys>,
}

/// A logged-in session, with the bastions' that carry it.
pub(super) struct Connection {
    pub session: Session,
    _bastions: Vec<Arc<Session>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sharing {
    SharedBastion,
    OwnBastion,
}

impl Client {
    pub(crate) fn new(
        environment: Environment,
        bastion: Option<&Bastion>,
        recorded: BTreeMap<String, String>,
        events: &Events,
    ) -> Self {
        Self {
            host_keys: Arc::new(HostKeys::new(&environment, recorded, events)),
            config: SshConfig::read(&environment, events),
            environment,
            bastion: bastion.cloned(),
            shared_bastions: Default::default(),
            shared_uses: AtomicUsize::new(0),
            identities: Mutex::default(),
        }
    }

    pub(crate) fn has_bastion(&self) -> bool {
        self.bastion.is_some()
    }

    pub(crate) fn route(&self, node: &Node) -> Route {
        self.config.route(node, self.bastion.as_ref())
    }

    pub(super) async fn connect(&self, route: &Route, sharing: Sharing) -> Result<Connection, Finding> {
        let earlier_uses =
            self.shared_uses.fetch_add((sharing == Sharing::SharedBastion).into(), Ordering::Relaxed);
        let mut way = format!("{}: ", earlier_uses / HOSTS_PER_BASTION_CONNECTION);
        let mut bastions = Vec::<Arc<Session>>::new();
        for (place, hop) in route.jumps.iter().enumerate() {
            let via = bastions.last().map(Arc::as_ref).zip(route.jumps[..place].last());
            way += &format!("{:?} at {hop}, ", hop.login.user);
            bastions.push(match sharing {
                Sharing::SharedBastion => self.shared_bastion(&way, hop, via).await?,
                Sharing::OwnBastion => Arc::new(self.log_in(hop, via).await?),
            });
        }
        let session =
            self.log_in(&route.end, bastions.last().map(Arc::as_ref).zip(route.jumps.last())).await?;
        Ok(Connection { session, _bastions: bastions })
    }

    async fn shared_bastion(
        &self,
        way: &str,
        hop: &Hop,
        via: Option<(&Session, &Hop)>,
    ) -> Result<Arc<Session>, Finding> {
        let shared = locked(&self.shared_bastions).entry(way.to_owned()).or_default().clone();
        let mut shared = shared.lock().await;
        match &*shared {
            Some((_, Ok(session))) if !session.is_closed() => return Ok(session.clone()),
            Some((when, Err(finding))) if when.elapsed() < BASTION_FAILURE_HOLDS => {
                return Err(finding.clone());
            }
            _ => {}
        }
        let outcome = self.log_in(hop, via).await.map(Arc::new);
        *shared = Some((Instant::now(), outcome.clone()));
        outcome
    }

    fn identities_of(&self, hop: &Hop) -> Arc<OnceCell<Identities>> {
        let login = Login { user: None, port: 0, is_port_given: false, ..hop.login.clone() };
        let keys_only = KeySources { login, key_files: hop.key_files.clone() };
        let mut all = locked(&self.identities);
        if let Some((_, cell)) = all.iter().find(|(known, _)| *known == keys_only) {
            return cell.clone();
        }
        let cell = Arc::new(OnceCell::new());
        all.push((keys_only, cell.clone()));
        cell
    }

    async fn log_in(&self, hop: &Hop, via: Option<(&Session, &Hop)>) -> Result<Session, Finding> {
        let user = hop.login.user.as_deref().ok_or_else(|| {
            Finding::error(Code::SshNoUser, format!("{hop} needs SSH, and has no `user`"))
                .evidence(format!("{} is on no interface here", hop.address))
                .remedy("Set `user`. If this is the host that keelson runs on, start its container with `--net=host`.")
        })?;
        let cell = self.identities_of(hop);
        let identities = cell.get_or_init(|| Identities::gather(&self.environment, hop)).await;
        if identities.usable.is_empty() {
            let finding = identities.unusable.first().cloned().unwrap_or_else(identities::no_key);
            return Err(Finding {
                message: format!("cannot log in to {hop}: {}", finding.message),
                ..finding
            });
        }
        let mut session = self.handshake(hop, via).await?;
        let mut evidence = Vec::new();
        for identity in &identities.usable {
            // sshd hangs up after `MaxAuthTries`, which a full agent exceeds.
            let mut answer = self.offer(&mut session, user, identity).await;
            if answer == Answer::HungUp && !evidence.is_empty() {
                session = self.handshake(hop, via).await?;
                answer = self.offer(&mut session, user, identity).await;
            }
            let why = match answer {
                Answer::Accepted => return Ok(session),
                Answer::Refused => "refused".to_owned(),
                Answer::HungUp => "the server hung up".to_owned(),
                Answer::Other(why) => why,
            };
            evidence.push(format!("{}: {why}", identity.describe()));
        }
        evidence
            .extend(identities.unusable.iter().map(|f| format!("not tried: {} ({})", f.message, f.evidence)));
        Err(Finding::error(Code::SshLoginRefused, format!("{hop} accepts no key for the user {user}"))
            .evidence(evidence.join("\n"))
            .remedy(format!(
                "Correct `user` or `ssh_key_path`, or add the public key to ~{user}/.ssh/authorized_keys there. \
                 sshd's log gives its reason."
            )))
    }

    async fn offer(&self, session: &mut Session, user: &str, identity: &Identity) -> Answer {
        let offering = async {
            let hash = match identity.public.algorithm().is_rsa() {
                // A server that lists no algorithms is given SHA-2 all the same.
                true => {
                    session.best_supported_rsa_hash().await.ok().flatten().unwrap_or(Some(HashAlg::Sha256))
                }
                false => None,
            };
            let Some(private) = identity.private.clone() else {
                let mut agent =
                    identities::agent(&self.environment).await.map_err(|f| Answer::Other(f.evidence))?;
                let signed = match identity.certificate.clone() {
                    Some(certificate) => {
                        session.authenticate_certificate_with(user, certificate, hash, &mut agent).await
                    }
                    None => {
                        session
                            .authenticate_publickey_with(user, identity.public.clone(), hash, &mut agent)
                            .await
                    }
                };
                return signed.map_err(|error| match error {
                    russh::AgentAuthError::Send(_) => Answer::HungUp,
                    error => Answer::Other(format!("the agent did not sign: {error}")),
                });
            };
            let key = PrivateKeyWithHashAlg::new(private, hash);
            let signed = match identity.certificate.clone() {
                Some(certificate) => session.authenticate_openssh_cert(user, key, certificate).await,
                None => session.authenticate_publickey(user, key).await,
            };
            signed.map_err(|_| Answer::HungUp)
        };
        match timeout(LOGIN, offering).await {
            Ok(Ok(AuthResult::Success)) => Answer::Accepted,
            Ok(Ok(AuthResult::Failure { partial_success: true, .. })) => {
                Answer::Other("accepted, but the server asks for a second factor".into())
            }
            Ok(Ok(AuthResult::Failure { remaining_methods, .. })) if remaining_methods.is_empty() => {
                Answer::HungUp
            }
            Ok(Ok(AuthResult::Failure { remaining_methods, .. })) => {
                match remaining_methods.contains(&MethodKind::PublicKey) {
                    true => Answer::Refused,
                    false => Answer::Other("the server has `PubkeyAuthentication no`".into()),
                }
            }
            Ok(Err(answer)) => answer,
            Err(_) => Answer::Other(format!("no answer in {}", units::duration(LOGIN))),
        }
    }

    async fn handshake(&self, hop: &Hop, via: Option<(&Session, &Hop)>) -> Result<Session, Finding> {
        let mut ciphers = Preferred::DEFAULT.cipher.into_owned();
        // Hardware does AES, and sshd is the bottleneck when images are sent.
        ciphers.sort_by_key(|name| *name != cipher::AES_256_GCM);
        let config = Arc::new(Config {
            preferred: Preferred { cipher: Cow::Owned(ciphers), ..self.host_keys.preferences(hop)? },
            keepalive_interval: Some(KEEPALIVE),
            keepalive_max: 3,
            // A full channel stalls its whole session. This is at most 16 MiB.
            channel_buffer_size: 512,
            ..Config::default()
        });
        let mut evidence = String::new();
        for attempt in 0..HANDSHAKE_ATTEMPTS {
            if attempt > 0 {
                sleep(Duration::from_millis(fastrand::u64(100..400)) * attempt).await;
            }
            let stream = match via {
                Some((bastion, via)) => reach::through(bastion, via, hop).await?,
                None => reach::directly(hop).await?,
            };
            let checker = Checker { hop: hop.clone(), host_keys: self.host_keys.clone() };
            match timeout(HANDSHAKE, Box::pin(client::connect_stream(config.clone(), stream, checker))).await
            {
                Ok(Ok(session)) => return Ok(session),
                Ok(Err(Fault::HostKey(finding))) => return Err(*finding),
                // russh turns this one down before it asks for a check of the key.
                Ok(Err(Fault::Protocol(russh::Error::UnknownKey))) => {
                    return Err(Finding::error(
                        Code::SshHostCertificate,
                        format!("the host certificate of {hop} is not valid"),
                    )
                    .evidence("it is a user's certificate")
                    .remedy("Sign the host's key again, with `ssh-keygen -h`."));
                }
                Ok(Err(Fault::Protocol(error))) => evidence = cause_chain(&error),
                Err(_) => {
                    evidence = format!("connected, then nothing for {}", units::duration(HANDSHAKE));
                    break;
                }
            }
        }
        Err(Finding::error(Code::SshHandshake, format!("{hop} does not complete an SSH handshake"))
            .evidence(evidence)
            .remedy(
                "Check that `port` is sshd's, and read its log: `MaxStartups`, `PerSourcePenalties` and fail2ban \
                 turn clients away here. A stall can also be a link that drops large packets.",
            ))
    }
}

#[derive(PartialEq)]
enum Answer {
    Accepted,
    Refused,
    HungUp,
    Other(String),
}

pub(super) struct Checker {
    hop: Hop,
    host_keys: Arc<HostKeys>,
}

#[derive(Debug)]
pub(super) enum Fault {
    HostKey(Box<Finding>),
    Protocol(russh::Error),
}

impl From<russh::Error> for Fault {
    fn from(error: russh::Error) -> Self {
        Self::Protocol(error)
    }
}

impl client::Handler for Checker {
    type Error = Fault;

    async fn check_server_key(&mut self, offered: &PublicKeyOrCertificate) -> Result<bool, Fault> {
        self.host_keys
            .check(&self.hop, offered)
            .map(|()| true)
            .map_err(|finding| Fault::HostKey(finding.into()))
    }
}
