//! Registries: which one to ask, with what login and what trust, and what to try again.

mod fetch;
mod login;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use keelson_core::{Code, Finding, Secret, cause_chain};
use keelson_images::Reference;
use keelson_spec::Registry;
use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError, OciErrorCode};
use oci_client::secrets::RegistryAuth;

/// Registries limit parallel requests, and more would not fill a link any better.
pub(crate) const REQUESTS_AT_ONCE: usize = 4;

/// How registries are reached. A login comes from `private_registries`, else from Docker's credential file.
#[derive(Clone, Default)]
pub struct Registries {
    private: Vec<Registry>,
    mirrors: HashMap<String, String>,
    authorities: Vec<String>,
    plain_http: Vec<String>,
    /// By host and by the entry of `private` that applies.
    connections: Arc<Mutex<HashMap<(String, String), Connection>>>,
}

#[derive(Clone)]
pub(crate) struct Connection {
    pub client: oci_client::Client,
    pub auth: RegistryAuth,
}

impl Registries {
    pub fn new(private: &[Registry]) -> Self {
        let plain_http = private.iter().filter(|it| it.plain_http).map(|it| it.host().to_owned()).collect();
        Self { private: private.to_vec(), plain_http, ..Self::default() }
    }

    /// Asks `location`, a `host[:port][/path]`, in place of `registry`.
    pub fn mirror(&mut self, registry: &str, location: &str) {
        self.mirrors.insert(registry.to_owned(), location.to_owned());
    }

    /// Trusts these PEM certificates besides the system's.
    pub fn trust(&mut self, pem: String) {
        self.authorities.push(pem);
    }

    /// Speaks to `host[:port]` without TLS.
    pub fn allow_plain_http(&mut self, host: &str) {
        self.plain_http.push(host.to_owned());
    }

    pub fn default_registry(&self) -> Option<&Registry> {
        self.private.iter().find(|registry| registry.is_default)
    }

    /// The entry of `private_registries` that covers most of the name.
    pub(crate) fn private(&self, name: &Reference) -> Option<&Registry> {
        let path = format!("{}/{}/", name.registry(), name.repository());
        let covers = |registry: &&Registry| path.starts_with(&format!("{}/", registry.url));
        self.private.iter().filter(covers).max_by_key(|registry| registry.url.len())
    }

    pub(crate) fn location(&self, name: &Reference) -> Result<Reference, Finding> {
        self.mirrors.get(name.registry()).map_or(Ok(name.clone()), |mirror| moved(name, mirror))
    }

    pub(crate) async fn connect(&self, at: &Reference) -> Result<Connection, Fault> {
        let private = self.private(at);
        let key =
            (at.registry().to_owned(), private.map(|registry| registry.url.clone()).unwrap_or_default());
        if let Some(known) = self.connections.lock().unwrap_or_else(PoisonError::into_inner).get(&key) {
            return Ok(known.clone());
        }
        let login = match private.and_then(|registry| registry.login.clone()) {
            Some(login) => Some(login),
            None => login::from_docker(at.registry()).await.map_err(Fault::Login)?,
        };
        let basic =
            |(user, password): (String, Secret)| RegistryAuth::Basic(user, password.expose().to_owned());
        let auth = login.map_or(RegistryAuth::Anonymous, basic);
        let authorities =
            self.authorities.iter().chain(private.and_then(|registry| registry.custom_ca.as_ref()));
        let client = oci_client::Client::try_from(ClientConfig {
            protocol: ClientProtocol::HttpsExcept(self.plain_http.clone()),
            extra_root_certificates: authorities.flat_map(|pem| certificates(pem)).collect(),
            connect_timeout: Some(Duration::from_secs(15)),
            // It also runs while a chunk is uploaded, and while the registry stores a finished blob.
            read_timeout: Some(Duration::from_secs(300)),
            user_agent: concat!("keelson/", env!("CARGO_PKG_VERSION")),
            ..Default::default()
        })?;
        client.store_auth_if_needed(wire_name(at).resolve_registry(), &auth).await;
        let connection = Connection { client, auth };
        self.connections.lock().unwrap_or_else(PoisonError::into_inner).insert(key, connection.clone());
        Ok(connection)
    }
}

pub(crate) fn moved(name: &Reference, location: &str) -> Result<Reference, Finding> {
    name.moved_to(location).map_err(|error| {
        Finding::error(Code::RegistryName, format!("{location:?} is not a registry"))
            .caused_by(&error)
            .remedy("Write it as host[:port][/path], without https://.")
    })
}

/// The client takes one certificate at a time.
fn certificates(pem: &str) -> Vec<Certificate> {
    let blocks = pem
        .split_inclusive("-----END CERTIFICATE-----")
        .filter(|block| block.contains("-----BEGIN CERTIFICATE"));
    blocks.map(|block| Certificate { encoding: CertificateEncoding::Pem, data: block.into() }).collect()
}

pub(crate) fn wire_name(name: &Reference) -> oci_client::Reference {
    let (registry, repository) = (name.registry().to_owned(), name.repository().to_owned());
    match name.digest() {
        Some(digest) => oci_client::Reference::with_digest(registry, repository, digest.to_owned()),
        None => {
            oci_client::Reference::with_tag(registry, repository, name.tag().unwrap_or("latest").to_owned())
        }
    }
}

#[derive(Debug)]
pub(crate) enum Fault {
    Registry(OciDistributionError),
    /// A body that broke off, or was not what its digest says.
    Transfer(io::Error),
    /// The registry's documents make no usable image.
    Unusable(io::Error),
    Disk(io::Error),
    Login(String),
}

impl From<OciDistributionError> for Fault {
    fn from(error: OciDistributionError) -> Self {
        Fault::Registry(error)
    }
}

impl Fault {
    /// The HTTP status, or the one that the registry's own error code stands for.
    pub fn status(&self) -> Option<u16> {
        use OciDistributionError as E;
        let Fault::Registry(error) = self else { return None };
        match error {
            E::AuthenticationFailure(_) | E::UnauthorizedError { .. } => Some(401),
            E::ImageManifestNotFoundError(_) => Some(404),
            E::ServerError { code, .. } => Some(*code),
            E::RequestError(error) => error.status().map(|status| status.as_u16()),
            E::RegistryError { envelope, .. } => {
                Some(match envelope.errors.first().map(|error| &error.code) {
                    Some(OciErrorCode::Unauthorized | OciErrorCode::Denied) => 401,
                    Some(
                        OciErrorCode::ManifestUnknown | OciErrorCode::NameUnknown | OciErrorCode::NotFound,
                    ) => 404,
                    Some(OciErrorCode::Toomanyrequests) => 429,
                    _ => 400,
                })
            }
            _ => None,
        }
    }

    fn evidence(&self) -> String {
        match self {
            Fault::Registry(error) => cause_chain(error),
            Fault::Transfer(error) | Fault::Unusable(error) | Fault::Disk(error) => cause_chain(error),
            Fault::Login(why) => why.clone(),
        }
    }

    /// The HTTP client keeps the TLS error's type to itself.
    fn is_distrust(&self) -> bool {
        self.evidence().contains("invalid peer certificate")
    }

    fn may_pass(&self) -> bool {
        match (self, self.status()) {
            (_, Some(status)) => matches!(status, 408 | 429 | 500..),
            (Fault::Registry(OciDistributionError::RequestError(error)), _) => {
                !error.is_builder() && !self.is_distrust()
            }
            (fault, _) => matches!(fault, Fault::Transfer(_)),
        }
    }

    /// `doing` completes "cannot …".
    pub fn finding(&self, doing: &str, at: &Reference) -> Finding {
        let registry = at.registry();
        match (self, self.status()) {
            (_, Some(401 | 403)) => Finding::error(Code::RegistryDenied, format!("cannot {doing}: {registry} refuses access"))
                .remedy(format!("Check the name, and give a login by `docker login {registry}` or in `private_registries`.")),
            (_, Some(404)) => Finding::error(Code::ImageNotFound, format!("cannot {doing}: {registry} does not have it"))
                .remedy("Check the name and the tag."),
            (Fault::Login(_), _) => Finding::error(Code::RegistryLoginUnreadable, format!("cannot {doing}: the login for {registry} cannot be read"))
                .remedy("Mend Docker's config.json, or give the login in `private_registries`."),
            (Fault::Unusable(_), _) => Finding::error(Code::ImageUnusable, format!("cannot {doing}"))
                .remedy("Choose a platform that the image has with --platform, or build the image again."),
            (Fault::Disk(_), _) => Finding::error(Code::ImageFileFailed, format!("cannot {doing}: a local file failed"))
                .remedy("Check the disk's free space and permissions, then run the command again: it goes on from here."),
            _ if self.is_distrust() => Finding::error(Code::RegistryUntrusted, format!("cannot {doing}: the certificate of {registry} is not trusted"))
                .remedy("Give its authority with --registry-ca, or as `custom_ca` in `private_registries`."),
            _ => Finding::error(Code::RegistryFailed, format!("cannot {doing}: the request to {registry} failed"))
                .remedy("Check the route, HTTPS_PROXY, and --plain-http for a registry without TLS. Running the command again goes on from here."),
        }
        .evidence(self.evidence())
    }
}

/// Tries again, for about four seconds, after what may pass by itself.
pub(crate) async fn retrying<T, F>(attempt: impl FnMut() -> F) -> Result<T, Fault>
where
    F: Future<Output = Result<T, Fault>>,
{
    let pauses = ExponentialBuilder::default().with_min_delay(Duration::from_millis(250)).with_max_times(4);
    attempt.retry(pauses).when(Fault::may_pass).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_login_goes_only_to_the_registry_and_path_that_it_is_for() {
        let entry = |url: &str| Registry {
            url: url.to_owned(),
            plain_http: false,
            login: None,
            is_default: false,
            custom_ca: None,
        };
        let registries = Registries::new(&[entry("site.lan"), entry("site.lan/team"), entry("docker.io")]);
        for (name, url) in [
            ("site.lan/team/app", Some("site.lan/team")),
            ("site.lan/teammate/app", Some("site.lan")),
            ("nginx", Some("docker.io")),
            ("site.lan.example/app", None),
            ("site.lan:5000/app", None),
        ] {
            let found = registries.private(&name.parse().unwrap());
            assert_eq!(found.map(|registry| registry.url.as_str()), url, "{name}");
        }
    }
}
