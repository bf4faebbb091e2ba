//! Why a call to etcd failed, in terms that decide what to do next.

use keelson_core::{Code, Failure, Finding, cause_chain};
use tonic::Code as GrpcCode;

/// Ordered by how much each says about a cluster: of several members' errors, the greatest is reported.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// Nothing listens on the port.
    Refused,
    /// No route, no such name, or the connection broke.
    Unreachable,
    /// It took the call and did not answer in time.
    Silent,
    /// Not now: a learner that lags, or a change of members that would endanger quorum.
    NotReady,
    /// etcd understood the request and said no.
    Rejected,
    Compacted,
    NoSpace,
    NoQuorum,
    Tls,
    Auth,
    /// The endpoint or the PEM cannot be used.
    Settings,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("etcd at {endpoint} {}: {detail}", .cause.phrase())]
pub struct Error {
    pub endpoint: String,
    pub cause: Cause,
    pub detail: String,
}

impl Cause {
    fn phrase(self) -> &'static str {
        match self {
            Cause::Refused => "refuses connections",
            Cause::Unreachable => "cannot be reached",
            Cause::Silent => "does not answer",
            Cause::NotReady => "is not ready for this yet",
            Cause::Rejected => "rejected the request",
            Cause::Compacted => "has compacted that revision",
            Cause::NoSpace => "has reached its quota",
            Cause::NoQuorum => "has no quorum",
            Cause::Tls => "failed the TLS handshake",
            Cause::Auth => "denies access",
            Cause::Settings => "cannot be used with these settings",
        }
    }

    /// etcd gives many errors the same gRPC code, so its fixed texts tell them apart.
    fn of(code: GrpcCode, text: &str) -> Self {
        let has = |parts: &[&str]| parts.iter().any(|part| text.contains(part));
        if has(&["etcdserver:", "mvcc:", "auth:"]) {
            if has(&["no leader", "leader changed", "request timed out"]) {
                Cause::NoQuorum
            } else if has(&["space exceeded"]) {
                Cause::NoSpace
            } else if has(&["has been compacted"]) {
                Cause::Compacted
            } else if has(&["auth", "permission denied", "user name"]) {
                Cause::Auth
            } else if has(&[
                "learner",
                "unhealthy cluster",
                "not enough started",
                "too many requests",
                "not capable",
            ]) {
                Cause::NotReady
            } else if has(&["server stopped"]) {
                Cause::Unreachable
            } else {
                Cause::Rejected
            }
        } else if has(&["Connection refused"]) {
            Cause::Refused
        } else if has(&["certificate", "fatal alert", "corrupt message", "handshake eof"]) {
            Cause::Tls
        } else {
            match code {
                GrpcCode::Unauthenticated | GrpcCode::PermissionDenied => Cause::Auth,
                GrpcCode::DeadlineExceeded => Cause::Silent,
                GrpcCode::Unavailable | GrpcCode::Unknown | GrpcCode::Cancelled | GrpcCode::Internal => {
                    Cause::Unreachable
                }
                _ => Cause::Rejected,
            }
        }
    }
}

impl Error {
    /// Whether the member's own certificate has run out. rustls says so only in words by the time it gets here.
    pub fn is_certificate_expired(&self) -> bool {
        self.cause == Cause::Tls && self.detail.contains("invalid peer certificate: certificate expired")
    }

    pub fn new(endpoint: &str, cause: Cause, detail: impl Into<String>) -> Self {
        Self { endpoint: endpoint.to_owned(), cause, detail: detail.into() }
    }

    /// Classifies an error from a call made directly on [`crate::Member::client`].
    pub fn from_client(endpoint: &str, error: &etcd_client::Error) -> Self {
        let (code, detail) = match error {
            etcd_client::Error::GRpcStatus(status) => match std::error::Error::source(status) {
                Some(source) => (status.code(), cause_chain(source)),
                None => (status.code(), status.message().to_owned()),
            },
            etcd_client::Error::TransportError(error) => (GrpcCode::Unavailable, cause_chain(error)),
            other => (GrpcCode::Unknown, other.to_string()),
        };
        Self::new(endpoint, Cause::of(code, &detail), detail)
    }

    pub(crate) fn from_http(endpoint: &str, error: &reqwest::Error) -> Self {
        let detail = cause_chain(error);
        Self::new(endpoint, Cause::of(GrpcCode::Unavailable, &detail), detail)
    }

    pub(crate) fn settings(endpoint: &str, error: &dyn std::error::Error) -> Self {
        Self::new(endpoint, Cause::Settings, cause_chain(error))
    }

    /// One error for a whole cluster, with the other members' as further evidence.
    pub(crate) fn most_telling(mut errors: Vec<Error>) -> Self {
        errors.sort_by_key(|error| error.cause);
        let Some(mut first) = errors.pop() else {
            return Self::new("no address", Cause::Settings, "no endpoint was given");
        };
        for other in errors {
            first.detail = format!("{}\n{other}", first.detail);
        }
        first
    }

    /// Whether the same call may work a little later.
    pub fn is_transient(&self) -> bool {
        use Cause::*;
        matches!(self.cause, Refused | Unreachable | Silent | NotReady | NoQuorum)
    }
}

impl From<Error> for Finding {
    fn from(error: Error) -> Self {
        let message = format!("etcd at {} {}", error.endpoint, error.cause.phrase());
        let finding = match error.cause {
            Cause::Refused => Finding::error(Code::EtcdRefused, message)
                .remedy("Check that etcd runs, and listens on this address and port."),
            Cause::Unreachable => Finding::error(Code::EtcdUnreachable, message)
                .remedy("Check the address and firewalls. An etcd that serves TLS needs https:// and --cacert."),
            Cause::Silent => Finding::error(Code::EtcdSilent, message)
                .remedy("Read the member's log: it may be starting without its peers, or stuck on its disk."),
            Cause::NotReady => Finding::error(Code::EtcdNotReady, message)
                .remedy("Run the command again once `keelson etcd status` shows every member healthy."),
            Cause::Rejected | Cause::Compacted => {
                Finding::error(Code::EtcdRejected, message).remedy("See etcd's reason above, and the member's log.")
            }
            Cause::NoSpace => Finding::error(Code::EtcdNoSpace, message).remedy("Run `keelson etcd recover`."),
            Cause::NoQuorum => Finding::error(Code::EtcdNoQuorum, message)
                .remedy("Bring back a majority of the members. If they are gone for good, run `keelson etcd recover`."),
            Cause::Tls => Finding::error(Code::EtcdTls, message).remedy(
                "Give etcd's own authority as --cacert and a client certificate from it as --cert and --key, \
                 and use an address that the server's certificate names.",
            ),
            Cause::Auth => Finding::error(Code::EtcdAuth, message)
                .remedy("Give --user NAME:PASSWORD, or a client certificate, of a user with the root role."),
            Cause::Settings => Finding::error(Code::EtcdSettings, message)
                .remedy("Correct --endpoints, --cacert, --cert and --key, or their ETCDCTL_* variables."),
        };
        finding.component("etcd").evidence(error.detail)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Failure { bad_input: error.cause == Cause::Settings, findings: vec![error.into()] }
    }
}
