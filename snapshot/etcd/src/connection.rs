//! Where an etcd is, and what lets us in.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use keelson_core::Secret;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::{Cause, Error, Member};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long an endpoint has to itself before the next one is asked too.
const HEAD_START: Duration = Duration::from_millis(500);
const SYSTEM_ROOTS: [&str; 3] =
    ["/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem"];

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Connection {
    /// URLs, or `host:port`, which means HTTPS when there is `tls`.
    pub endpoints: Vec<String>,
    pub tls: Option<Tls>,
    pub user: Option<User>,
}

/// PEM. An empty `ca` means the system's authorities, and an empty `cert` no client certificate.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Tls {
    pub ca: String,
    pub cert: String,
    pub key: Secret,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct User {
    pub name: String,
    pub password: Secret,
}

impl Connection {
    /// A member that has quorum, and the revision that it proved it with. Earlier endpoints are preferred.
    pub async fn member_with_quorum(&self) -> Result<(Member, i64), Error> {
        let mut attempts: FuturesUnordered<_> = (0u32..)
            .zip(&self.endpoints)
            .map(|(place, endpoint)| async move {
                tokio::time::sleep(HEAD_START * place).await;
                let member = Member::connect(endpoint, self).await?;
                let revision = member.revision().await?;
                Ok((member, revision))
            })
            .collect();
        let mut errors: Vec<Error> = Vec::new();
        while let Some(attempt) = attempts.next().await {
            match attempt {
                Ok(found) => return Ok(found),
                Err(error) => errors.push(error),
            }
        }
        Err(Error::most_telling(errors))
    }

    /// Checks the endpoints and the PEM without reaching anything.
    pub fn validate(&self) -> Result<(), Error> {
        if self.endpoints.is_empty() {
            return Err(Error::most_telling(Vec::new()));
        }
        self.endpoints.iter().try_for_each(|endpoint| self.endpoint(&self.url(endpoint)?).map(drop))
    }

    pub(crate) fn url(&self, endpoint: &str) -> Result<String, Error> {
        // What comes before an @ may be a password.
        let bad =
            |why: &str| Error::new(endpoint.rsplit('@').next().unwrap_or(endpoint), Cause::Settings, why);
        let default_scheme = if self.tls.is_some() { "https" } else { "http" };
        let (scheme, rest) = endpoint.trim().split_once("://").unwrap_or((default_scheme, endpoint.trim()));
        if scheme == "unix" && rest.starts_with('/') {
            return Ok(endpoint.trim().to_owned());
        }
        if !matches!(scheme, "http" | "https") {
            return Err(bad("an endpoint starts with http://, https:// or unix:///"));
        }
        let authority = rest.trim_end_matches('/');
        let url = format!("{scheme}://{authority}");
        if authority.contains(['/', '@', '?', '#']) || reqwest::Url::parse(&url).is_err() {
            return Err(bad("an endpoint is a host and a port, such as https://127.0.0.1:2379"));
        }
        Ok(url)
    }

    /// Connects on first use, and again on the next use after a failure.
    pub(crate) fn channel(&self, url: &str) -> Result<Channel, Error> {
        Ok(self.endpoint(url)?.connect_lazy())
    }

    fn endpoint(&self, url: &str) -> Result<Endpoint, Error> {
        let bad = |error: tonic::transport::Error| Error::settings(url, &error);
        let endpoint = Endpoint::from_shared(url.to_owned())
            .map_err(bad)?
            .connect_timeout(CONNECT_TIMEOUT)
            .tcp_nodelay(true)
            // etcd hangs up on clients that ping more often than every five seconds.
            .http2_keep_alive_interval(Duration::from_secs(10))
            .keep_alive_timeout(Duration::from_secs(20))
            .initial_stream_window_size(4 << 20)
            .initial_connection_window_size(8 << 20);
        let Some(tls) = self.tls_for(url)? else { return Ok(endpoint) };
        let mut config =
            ClientTlsConfig::new().ca_certificate(Certificate::from_pem(&tls.ca)).timeout(CONNECT_TIMEOUT);
        if !tls.cert.is_empty() {
            config = config.identity(Identity::from_pem(&tls.cert, tls.key.expose()));
        }
        endpoint.tls_config(config).map_err(bad)
    }

    /// For `/metrics`, which etcd serves on its client port.
    pub(crate) fn http(&self, url: &str) -> Result<reqwest::Client, Error> {
        let bad = |error: reqwest::Error| Error::settings(url, &error);
        let tls = self.tls_for(url)?.unwrap_or_default();
        let mut builder = reqwest::Client::builder()
            .no_proxy()
            .http1_only()
            .redirect(reqwest::redirect::Policy::none())
            .timeout(CONNECT_TIMEOUT)
            .tls_certs_only(reqwest::Certificate::from_pem_bundle(tls.ca.as_bytes()).map_err(bad)?);
        if !tls.cert.is_empty() {
            let pem = format!("{}\n{}", tls.cert, tls.key.expose());
            builder = builder.identity(reqwest::Identity::from_pem(pem.as_bytes()).map_err(bad)?);
        }
        builder.build().map_err(bad)
    }

    fn tls_for(&self, url: &str) -> Result<Option<Tls>, Error> {
        if !url.starts_with("https:") {
            return Ok(None);
        }
        let mut tls = self.tls.clone().unwrap_or_default();
        if tls.ca.is_empty() {
            tls.ca =
                SYSTEM_ROOTS.iter().find_map(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
        }
        let holds_certificate = |pem: &str| pem.contains("-----BEGIN CERTIFICATE-----");
        if !holds_certificate(&tls.ca) {
            return Err(Error::new(
                url,
                Cause::Settings,
                "there is no PEM certificate of an authority to trust",
            ));
        }
        if !tls.cert.is_empty() && !holds_certificate(&tls.cert) {
            return Err(Error::new(url, Cause::Settings, "the client certificate is not PEM"));
        }
        Ok(Some(tls))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_address_takes_its_scheme_from_the_credentials() {
        let secure = Connection { tls: Some(Tls::default()), ..Connection::default() };
        assert_eq!(Connection::default().url("a:2379").unwrap(), "http://a:2379");
        assert_eq!(secure.url("a:2379").unwrap(), "https://a:2379");
        assert_eq!(secure.url(" http://[::1]:2379/").unwrap(), "http://[::1]:2379");
        for bad in ["", "unix://a", "http://a/v3", "http://u:p@a", "a:port", "a b"] {
            assert_eq!(secure.url(bad).unwrap_err().cause, Cause::Settings, "{bad}");
        }
        assert!(!format!("{:?}", secure.url("https://root:hunter2@a:2379")).contains("hunter2"));
    }
}
